"""On the head node: `ezpz benchmark` launches the examples one after another, and compares them.

`packages` and `plots` run where the ranks do. The rest runs on the host.
"""
