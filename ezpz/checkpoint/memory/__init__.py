"""Keeps a training's most recent state in the nodes' memory, from where a restart takes it.

`ezpz launch` gives each node a folder in memory that outlives its ranks. `store` decides, with all
ranks, what is kept there and which step to resume. `state_file` writes and reads one rank's state,
`peers` copies it to another node and back, and `room` says how much memory there is.
"""
