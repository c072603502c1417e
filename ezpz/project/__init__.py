"""On the head node: reads what a project needs, from `ezpz.toml` and the files that it has."""
