"""On a login node: job scripts."""
