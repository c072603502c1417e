"""When this job ends, and the warning before that, which PBS does not give."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from ezpz.cluster.programs import find_program
from ezpz.cluster.schedulers import SLURM, active_scheduler
from ezpz.errors import EzpzError

_ANSWER_SECONDS = 30


def to_seconds(text: str) -> int | None:
    """Read `[DAYS-][HH:]MM:SS`."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    days, hours, minutes, seconds = (int(number or 0) for number in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def end_of_job(env: Mapping[str, str]) -> float:
    """Take the earliest of what the scheduler and `ezpz submit`'s script say."""
    names = ("EZPZ_JOB_ENDS", "SLURM_JOB_END_TIME")
    ends = [float(env[name]) for name in names if env.get(name, "").isdecimal()]
    if (scheduler := active_scheduler(env)) and (job := scheduler.job_id(env)):
        ends += filter(None, [_slurms_end(job) if scheduler is SLURM else _pbs_end(job)])
    if not ends:
        raise EzpzError(
            "--warn-before cannot tell when this job ends; use it in a job with a time limit, "
            "or set EZPZ_JOB_ENDS to that time, in seconds since 1970"
        )
    return min(ends)


def ask(name: str, *arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        argv = [find_program(name) or name, *arguments]
        return subprocess.run(
            argv, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        ).stdout
    return ""


def _slurms_end(job: str) -> float | None:
    # An array's id also names its other tasks.
    rows = (line.split() for line in ask("squeue", "-h", "-j", job, "-o", "%A %L").splitlines())
    left = next((to_seconds(row[1]) for row in rows if len(row) == 2 and row[0] == job), None)
    return None if left is None else time.time() + left


def _pbs_end(job: str) -> float | None:
    facts = dict(re.findall(r"^\s*(\S+) = (.*)", ask("qstat", "-f", job), re.MULTILINE))
    with contextlib.suppress(KeyError, ValueError):
        if limit := to_seconds(facts["Resource_List.walltime"]):
            return time.mktime(time.strptime(facts["stime"].strip())) + limit
    return None


@contextlib.contextmanager
def warning_at(moment: float, say: Callable[[str], None]) -> Iterator[threading.Event]:
    """Send ezpz a SIGUSR1, as a scheduler would. The event tells whether that happened."""
    has_warned = threading.Event()

    def warn() -> None:
        has_warned.set()
        say("The job's time is nearly over, so the ranks get SIGUSR1.")
        os.kill(os.getpid(), signal.SIGUSR1)

    timer = threading.Timer(moment - time.time(), warn)
    timer.daemon = True
    if moment:
        timer.start()
    try:
        yield has_warned
    finally:
        timer.cancel()
