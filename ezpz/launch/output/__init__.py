"""On the head node: the user's terminal and the logs."""
