"""Reads this process's rank and world size from the variables of torchrun, mpiexec or srun."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError

# torchrun's name comes first, so that what ezpz launch or the user exported wins.
_RANK = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMIX_RANK", "SLURM_PROCID")
_SIZE = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_LOCAL_RANK = (
    *("LOCAL_RANK", "PALS_LOCAL_RANKID", "PMIX_LOCAL_RANK", "PMI_LOCAL_RANK"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MPICH_LOCALRANKID", "SLURM_LOCALID"),
)
_LOCAL_SIZE = (
    *("LOCAL_WORLD_SIZE", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
)
_MPI_RANK = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMIX_RANK")
# Slurm numbers a job's batch script and interactive shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class RankInfo(NamedTuple):
    """A process's rank and world size, globally and on its node. A field is None if unknown."""

    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None


def read_int_variable(env: Mapping[str, str], *names: str) -> int | None:
    """Return the whole number in the first of these environment variables that is set, or None."""
    for name in names:
        # LOCAL_RANK=-1 is a common way to say "not distributed".
        text = env.get(name, "").strip()
        if text not in ("", "-1"):
            if not text.isdecimal():
                raise EzpzError(f"{name}={text!r} is not a whole number; correct it or unset it")
            return int(text)
    return None


def started_by_mpi(env: Mapping[str, str]) -> bool:
    """Return whether an MPI launcher, such as mpiexec, started this process."""
    return any(name in env for name in _MPI_RANK)


def started_by_srun(env: Mapping[str, str]) -> bool:
    """Return whether srun started this process as a task of a job step.

    SLURM_NTASKS does not tell: the job's shell has it too, and mpiexec's tasks inherit it.
    """
    if any(name in env for name in ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")):
        return False
    step = read_int_variable(env, "SLURM_STEP_ID", "SLURM_STEPID")
    if step is not None:
        return step < _FIRST_SPECIAL_STEP
    return "SLURM_JOB_ID" not in env or env.get("SLURM_PROCID", "0") != "0"


def read_rank_info(env: Mapping[str, str]) -> RankInfo:
    """Return this process's ranks and sizes from the environment. torchrun's variables win."""
    if env.get("EZPZ_INDEPENDENT_RANKS") == "1":
        return RankInfo(0, 1, read_int_variable(env, *_LOCAL_RANK), 1)
    in_step = started_by_srun(env)

    def first(names: tuple[str, ...]) -> int | None:
        return read_int_variable(env, *(name for name in names if in_step or "SLURM" not in name))

    local_size = first(_LOCAL_SIZE)
    if local_size is None and in_step:
        counts = parse_task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = read_int_variable(env, "SLURM_NODEID") or 0
        local_size = counts[node] if node < len(counts) else None
    return RankInfo(first(_RANK), first(_SIZE), first(_LOCAL_RANK), local_size)


def rank_info_from_launcher(env: Mapping[str, str]) -> RankInfo:
    """Return the ranks and sizes that srun or mpiexec gave, ignoring torchrun's variables."""
    overrides = (_RANK[0], _SIZE[0], _LOCAL_RANK[0], _LOCAL_SIZE[0])
    return read_rank_info({name: value for name, value in env.items() if name not in overrides})


def _initialized_dist() -> Any:
    """Return `torch.distributed` if it has a process group. It never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and hasattr(dist, "is_initialized") and dist.is_initialized() else None


def get_rank() -> int:
    """Return this process's global rank, or 0 if it has none. It works before `setup_torch`."""
    dist = _initialized_dist()
    return dist.get_rank() if dist else read_rank_info(os.environ).rank or 0


def known_world_size() -> int | None:
    """Return the number of ranks, from torch's process group or else the environment, or None."""
    dist = _initialized_dist()
    return dist.get_world_size() if dist else read_rank_info(os.environ).size


def parse_task_counts(text: str) -> list[int]:
    """Expand Slurm's counts for each node, such as `2(x3),1`, into `[2, 2, 2, 1]`."""
    runs = re.findall(r"(\d+)(?:\(x(\d{1,7})\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
