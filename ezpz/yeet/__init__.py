"""Broadcasts an image, a file or a folder to the local disk of every node: `ezpz yeet`.

The data is cut into chunks, which the nodes relay to each other down two binary trees, so that
thousands of nodes take little longer than one. Every launch stages its image this way.

On the head node, `command` and `broadcast` run a broadcast and `sources` reads the data. `routing`,
`trees` and `slow_nodes` decide who sends to whom, with no I/O. On each node, `tcp` or `mpi` fills a
store of `chunks`, and `destination` puts the finished copy in place.
"""
