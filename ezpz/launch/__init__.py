"""On the head node: plans a launch, runs it, and recovers from its failures."""
