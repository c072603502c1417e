"""The batch schedulers, Slurm and PBS, behind one interface.

`base.Scheduler` says what ezpz asks of one: what a running job owns, how a request is spelt, and
how jobs are submitted, listed and cancelled. No other package tells them apart.
"""

from collections.abc import Mapping, Sequence

from ezpz.cluster.rank_env import parse_task_counts
from ezpz.cluster.schedulers.base import Scheduler
from ezpz.cluster.schedulers.pbs import PbsScheduler
from ezpz.cluster.schedulers.slurm import SlurmScheduler
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError

__all__ = [
    "PBS",
    "SCHEDULERS",
    "SLURM",
    "active_scheduler",
    "installed_scheduler",
    "parse_task_counts",
    "scheduler_named",
    "scheduler_with_job",
]

PBS, SLURM = PbsScheduler(), SlurmScheduler()
SCHEDULERS = (PBS, SLURM)


def scheduler_named(name: str | None) -> Scheduler | None:
    return next((scheduler for scheduler in SCHEDULERS if scheduler.name == name), None)


def scheduler_with_job_id(
    env: Mapping[str, str], among: Sequence[Scheduler] = SCHEDULERS
) -> Scheduler | None:
    return next((scheduler for scheduler in among if scheduler.job_id(env)), None)


def installed_scheduler() -> Scheduler | None:
    # Slurm can bring a qsub of its own.
    return next((one for one in (SLURM, PBS) if find_program(one.submitter)), None)


def active_scheduler(env: Mapping[str, str]) -> Scheduler | None:
    """Return the scheduler whose job this is. `EZPZ_SCHEDULER` narrows the choice."""
    wanted = env.get("EZPZ_SCHEDULER", "").lower()
    if wanted not in ("", PBS.name, SLURM.name, "none", "unknown"):
        raise EzpzError(f"EZPZ_SCHEDULER={wanted!r} is no scheduler; use pbs, slurm or none")
    candidates = [scheduler for scheduler in SCHEDULERS if wanted in ("", scheduler.name)]
    by_nodes = (one for one in candidates if any(map(env.get, one.nodes_variables)))
    return scheduler_with_job_id(env, candidates) or next(by_nodes, None)
