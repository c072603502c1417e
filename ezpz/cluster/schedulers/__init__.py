"""The batch schedulers, behind one interface.

To add one, subclass `base.Scheduler` itself in a file beside `slurm.py`, and put an instance in
`SCHEDULERS`. Order matters: of several whose job variables are set, the first wins, and of several
whose submit commands are on PATH, the last. `request` describes a job in terms that suit them all.

Then add its variables and log names to the tables that spell out Slurm's and PBS's: in `node.binds`
(three patterns), `node.container_env` (`_ALWAYS_KEPT`, `_JOB_SCRATCH`), `runs.submitted`
(`_LOGIN_VARIABLE`), `project.code` (`_LITTER`) and `cluster.rank_env`, and the help in `cli`.
"""

from collections.abc import Sequence

from ezpz.cluster.schedulers import pbs, slurm
from ezpz.cluster.schedulers.base import Env, Scheduler
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError

PBS, SLURM = pbs.PbsScheduler(), slurm.SlurmScheduler()
SCHEDULERS: Sequence[Scheduler] = (PBS, SLURM)
SCHEDULER_NAMES = [scheduler.name for scheduler in SCHEDULERS]


def scheduler_named(name: str | None) -> Scheduler | None:
    """Return the scheduler with this lower-case name, such as "slurm", or None."""
    return next((one for one in SCHEDULERS if one.name == name), None)


def installed_scheduler() -> Scheduler | None:
    """Return the scheduler whose submit command is on PATH. Slurm wins, as it may bring a qsub."""
    return next((one for one in reversed(SCHEDULERS) if find_program(one.submitter)), None)


def scheduler_with_job_id(env: Env, among: Sequence[Scheduler] = SCHEDULERS) -> Scheduler | None:
    """Return the scheduler that has put a job id in `env`, whatever `EZPZ_SCHEDULER` says."""
    return next((one for one in among if any(map(env.get, one.job_id_variables))), None)


def active_scheduler(env: Env) -> Scheduler | None:
    """Return the scheduler whose job this process is in. `EZPZ_SCHEDULER` narrows the choice."""
    wanted = env.get("EZPZ_SCHEDULER", "").lower()
    if wanted not in ("", *SCHEDULER_NAMES, "none", "unknown"):
        names = ", ".join(SCHEDULER_NAMES)
        raise EzpzError(f"EZPZ_SCHEDULER={wanted!r} is no scheduler; use {names} or none")
    candidates = [one for one in SCHEDULERS if wanted in ("", one.name)]
    with_nodefile = (one for one in candidates if env.get(one.nodefile_variable))
    return scheduler_with_job_id(env, candidates) or next(with_nodefile, None)


def short_job_id(job: str) -> str:
    """Return the short form of any scheduler's job id, such as `123` for PBS's `123.server`."""
    return min((one.short_job_id(job) for one in SCHEDULERS), key=len)


def job_nodefile(env: Env) -> str | None:
    """Return the path of the file in which the scheduler lists this job's nodes, if it has one."""
    return next(filter(None, (env.get(one.nodefile_variable) for one in SCHEDULERS)), None)


def job_submit_dir(env: Env) -> str | None:
    """Return the directory from which this job was submitted, or None outside a job."""
    return next(filter(None, (env.get(one.submit_dir_variable) for one in SCHEDULERS)), None)
