"""When this job ends, and the warning before that, which PBS does not give."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.schedulers.base import SchedulerUnavailable, retry_while_unavailable
from ezpz.common.errors import EzpzError

_LAST_LOOK_SECONDS = 10


def _stated_end(env: Mapping[str, str]) -> float | None:
    """Return when the job ends, if its variables say so."""
    names = ("EZPZ_JOB_ENDS", "SLURM_JOB_END_TIME")
    return min((float(env[name]) for name in names if env.get(name, "").isdecimal()), default=None)


def find_job_end_time(env: Mapping[str, str], say: Callable[[str], None]) -> float:
    """Take the earliest of what the scheduler and the job's variables say."""
    ends, cause = list(filter(None, [_stated_end(env)])), ""
    if (scheduler := active_scheduler(env)) and scheduler.job_id(env):
        ask = functools.partial(scheduler.job_end_time, env)
        try:
            ends += filter(None, [ask() if ends else retry_while_unavailable(ask, say)])
        except SchedulerUnavailable as error:
            cause = f", since {error.cause}"
    if not ends:
        raise EzpzError(
            f"--warn-before cannot tell when this job ends{cause}; use it in a job with a time "
            "limit, or set EZPZ_JOB_ENDS to that time, in seconds since 1970"
        )
    return min(ends)


def _schedulers_end() -> float | None:
    with contextlib.suppress(SchedulerUnavailable):
        if (scheduler := active_scheduler(os.environ)) and scheduler.job_id(os.environ):
            return scheduler.job_end_time(os.environ)
    return None


class WalltimeNearlyOver(Exception):
    """The warning came before the ranks had started."""


class WalltimeWarning:
    """When the ranks are to be warned. If the job is given more time, that comes as much later."""

    def __init__(self, moment: float) -> None:
        """`moment` is in seconds since 1970. 0: never."""
        self._moment, self._extension = moment, 0.0
        self._is_over = threading.Event()

    def __enter__(self) -> Self:
        if self._moment:  # In a thread, so that a slow scheduler cannot delay the warning.
            threading.Thread(target=self._follow_the_limit, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()

    def is_due(self) -> bool:
        return bool(self._moment) and self._seconds_left() <= 0

    def require_time(self) -> None:
        if self.is_due():
            raise WalltimeNearlyOver

    def _seconds_left(self) -> float:
        return self._moment + self._extension - time.time()

    def _follow_the_limit(self) -> None:
        first = _schedulers_end()
        while first and not self._is_over.wait(self._seconds_left() - _LAST_LOOK_SECONDS):
            more = (_schedulers_end() or first) - first
            if more < self._extension + _LAST_LOOK_SECONDS or self.is_due():
                return
            self._extension = more
