"""On the head node: turns a request into a plan."""
