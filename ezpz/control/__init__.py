"""The control connection between the CLI and the agent on each node. Standard library only.

The CLI listens on a TCP port and starts a launcher, whose agents connect back. The run's secret
reaches them in the launcher's environment, and is never sent or put on a command line.

`messages` lists what the two ends say, and `channel` carries it and has the agent's end. `server`
is the CLI's end, which turns all that happens into `events`. `gathering` decides when each node has
replied or failed. `remote_calls` uses agents outside a launch, at worst through `ssh_launcher`.
"""
