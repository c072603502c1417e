"""What every rank of a training uses: its device, the process group, collectives and `wrap_model`.

The checkpoints and the metrics are built on this package. `__init__.pyi` lists its public names,
which are imported at first use.

- `setup` starts and ends the process group, with `rendezvous`, `devices`, `seeds` and `mpi`.
- `world` and `job_info` describe the job. `process_groups` and `parallel_mesh` divide its ranks.
- `collectives` and `stop_signals` are calls that all ranks make together.
- `tcp_tree` carries ezpz's own messages between ranks, apart from torch's groups.
  `collective_step` uses it to make an error on one rank an error on all.
- `wrap` is data parallelism. It rests on `collective_schedule`, `deadlock_detector`,
  `replica_check` and `model_tensors`.
- `busy_time` measures how long a rank computes, by which slow ranks are found.
"""

from ezpz._lazy import lazy_import_hooks

__getattr__, __dir__ = lazy_import_hooks(__name__)
