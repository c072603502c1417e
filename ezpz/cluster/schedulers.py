"""What PBS and Slurm tell a job about itself."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.hostfile import read_hostfile
from ezpz.cluster.hostlist import expand
from ezpz.cluster.programs import find_program
from ezpz.errors import EzpzError

_PBS_NODEFILES = Path("/var/spool/pbs/aux")


class Scheduler(NamedTuple):
    name: str
    submitter: str
    job_id_variables: tuple[str, ...]
    nodes_variables: tuple[str, ...]
    read_tasks: Callable[[Mapping[str, str]], dict[str, int]]
    """Returns the job's nodes, each with the number of tasks that the job asked for."""

    def job_id(self, env: Mapping[str, str]) -> str | None:
        return next(filter(None, map(env.get, self.job_id_variables)), None)


def _pbs_tasks(env: Mapping[str, str]) -> dict[str, int]:
    nodefile = env.get("PBS_NODEFILE") or _PBS_NODEFILES / env["PBS_JOBID"]
    return read_hostfile(Path(nodefile)).slots


def _slurm_tasks(env: Mapping[str, str]) -> dict[str, int]:
    if not (nodelist := env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")):
        if "SLURM_JOB_NODELIST_HET_GROUP_0" in env:
            raise EzpzError(
                "heterogeneous Slurm jobs are not supported; ask for all nodes in one component, "
                "with no `:` between the options"
            )
        raise EzpzError(
            "SLURM_JOB_ID is set but SLURM_JOB_NODELIST is not; "
            "run from the job's own shell, or set EZPZ_SCHEDULER=none to use this machine"
        )
    hosts = expand(nodelist)
    # Unless tasks were asked for, SLURM_TASKS_PER_NODE merely counts cores.
    asked = env.get("SLURM_NTASKS") or env.get("SLURM_NTASKS_PER_NODE")
    counts = parse_task_counts(env.get("SLURM_TASKS_PER_NODE", "")) if asked else []
    if len(counts) != len(hosts):
        return dict.fromkeys(hosts, 1)
    return dict(zip(hosts, counts, strict=True))


def parse_task_counts(text: str) -> list[int]:
    """Expand Slurm's `2(x3),1` into `[2, 2, 2, 1]`."""
    runs = re.findall(r"(\d+)(?:\(x(\d{1,7})\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


PBS = Scheduler("pbs", "qsub", ("PBS_JOBID",), ("PBS_NODEFILE",), _pbs_tasks)
SLURM = Scheduler("slurm", "sbatch", ("SLURM_JOB_ID", "SLURM_JOBID"), (), _slurm_tasks)
SCHEDULERS = (PBS, SLURM)


def scheduler_with_job(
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
    return scheduler_with_job(env, candidates) or next(by_nodes, None)
