"""`ezpz benchmark`: launches the bundled examples one after another, and compares them.

`suite` lists the examples, `runner` launches them and `report` sums them up, on the head node.
`packages` and `plots` are programs that are launched where the ranks run.
"""
