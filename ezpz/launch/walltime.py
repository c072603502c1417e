"""Times the warning of `--warn-before`, which asks the ranks to save before the job's time ends."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from ezpz.cluster.schedulers import SCHEDULERS, active_scheduler
from ezpz.cluster.schedulers.base import SchedulerUnavailable, retry_while_unavailable
from ezpz.common.errors import EzpzError

_LAST_CHECK_SECONDS = 10


def find_job_end_time(env: Mapping[str, str], say: Callable[[str], None]) -> float:
    """Return the Unix time when the job ends: the earliest that the scheduler or `env` states."""
    names = ["EZPZ_JOB_ENDS", *(one.end_time_variable for one in SCHEDULERS)]
    stated = [env.get(name, "") for name in names]
    first = min((float(text) for text in stated if text.isdecimal()), default=0)
    ends, cause, scheduler = [first] if first else [], "", active_scheduler(env)
    if scheduler and scheduler.job_id(env):
        ask = functools.partial(scheduler.job_end_time, env)
        try:
            ends += filter(None, [ask() if ends else retry_while_unavailable(ask, env, say)])
        except SchedulerUnavailable as error:
            cause = f", since {error.cause}"
    if not ends:
        raise EzpzError(
            f"--warn-before cannot tell when this job ends{cause}; use it in a job with a time "
            "limit, or set EZPZ_JOB_ENDS to that time, in seconds since 1970"
        )
    return min(ends)


class WalltimeNearlyOver(Exception):
    """Raised if the walltime warning is due before the ranks have started."""


class WalltimeWarning:
    """When to signal ranks that the wall time is near. Inside `with`, it follows job extensions."""

    def __init__(self, warn_at: float, env: Mapping[str, str]) -> None:
        self._warn_at, self._extension, self._env = warn_at, 0.0, env
        self._is_over = threading.Event()

    def __enter__(self) -> Self:
        # In a thread, so that a slow scheduler cannot delay the warning.
        threading.Thread(target=self._follow_time_limit, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()

    def is_due(self) -> bool:
        """Return whether the time for the walltime warning has come."""
        return self._seconds_left() <= 0

    def raise_if_too_late(self) -> None:
        """Raise `WalltimeNearlyOver` if it is too late in the job to start the ranks."""
        if self.is_due():
            raise WalltimeNearlyOver

    def _seconds_left(self) -> float:
        return self._warn_at + self._extension - time.time()

    def _follow_time_limit(self) -> None:
        first_end = self._ask_scheduler()
        while first_end and not self._is_over.wait(self._seconds_left() - _LAST_CHECK_SECONDS):
            extension = (self._ask_scheduler() or first_end) - first_end
            if extension < self._extension + _LAST_CHECK_SECONDS or self.is_due():
                return
            self._extension = extension

    def _ask_scheduler(self) -> float | None:
        with contextlib.suppress(SchedulerUnavailable):
            scheduler = active_scheduler(self._env)
            if scheduler and scheduler.job_id(self._env):
                return scheduler.job_end_time(self._env)
        return None
