"""`ezpz submit`: queues a run with Slurm or PBS, and drives it from inside its jobs.

On the login node, `checks` refuses a launch that would fail, and `submission` stores the run and
queues it. `script` and `job_setup` write its job script, and `snapshot` copies the user's files.
`resume` queues a run again.

That script calls `ezpz launch`, which `job` wraps: `chain` queues the next job, and `job_snapshot`
makes the ranks read the copies. They all share the run's folder, which is `runs.submitted`.
"""
