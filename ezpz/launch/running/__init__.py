"""On the head node: one attempt, from the launcher's start to a verdict."""
