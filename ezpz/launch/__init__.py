"""Runs a command on every rank of a job. This is `ezpz launch`, on the node where you type it.

`run.py` drives a launch through these files, in order:

1. `request.py` holds what the user asked for. To add a flag, start there.
2. `prepare.py` inspects the machine and finds the image. `resources.py` chooses the nodes and GPUs,
   and `binds.py` the folders that the container sees.
3. `plan.py` turns that into command lines and variables, with no I/O.
4. `launcher_run.py` starts an agent on each node (see `ezpz.node`), and `attempt.py` the ranks.
   `staging.py` copies the image, and `console.py` and `stderr_dedup.py` show the output.
5. `supervisor.py` follows the running ranks, and decides when to end them.
6. `diagnosis.py` explains a failure and chooses the bad nodes, and `retry.py` tries again.
   `kept_nodes.py` holds the agents meanwhile, and `errands.py` sees to the nodes not in use.

`recorder.py` writes the run record, and `fabric_trial.py` tests the fast network. The other files
serve one flag or command each: `walltime.py`, `claims.py`, `rerun.py`, `shell.py` and `kill.py`.
"""
