"""On the head node: tries the fabric's recipes on a few nodes, and remembers which works."""
