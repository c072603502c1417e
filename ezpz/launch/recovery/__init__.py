"""On the head node: what follows a failed attempt."""
