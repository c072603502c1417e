"""Facts about the cluster that ezpz runs on: its nodes, GPUs, scheduler and launcher.

Start at `allocation`, which gathers them for a job from `schedulers` (Slurm and PBS), `sites` (a
TOML file for each known cluster), `launchers` (mpiexec), `hosts`, `gpus` and `network`.
`cuda_driver` asks libcuda what /sys does not tell of the GPUs, and `modules` runs `module load`.

Agents and ranks import this package, so it needs only the standard library (`sites.to_toml` apart).
`rank_env`, `hosts`, `network` and `cpu_binding` are on their start-up path and must import little.
"""
