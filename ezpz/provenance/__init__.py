"""On the head node: what a paper's reader needs to run a job again, its record, code and image."""
