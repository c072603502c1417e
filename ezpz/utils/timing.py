"""Timers that also report to a live W&B run."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from ezpz.cluster.rank_env import get_rank
from ezpz.log import get_logger
from ezpz.utils.measured_values import mark_as_perf_metric

logger = get_logger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


def active_wandb_run() -> Any | None:
    """Return the W&B run that this process has started, or None. This never imports wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _send(metrics: dict[str, float], commit: bool) -> None:
    if run := active_wandb_run():
        try:
            run.log(metrics, commit=commit)
        except Exception as error:  # noqa: BLE001 (no tracker may end a run)
            logger.warning("W&B did not take %s: %s", metrics, error)


def timeitlogit(
    rank: int | None = None, record: bool = True, verbose: bool = False, prefix: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that sends each call's seconds to W&B, as `timeit/FUNCTION`.

    `prefix` replaces `timeit`. `verbose` also logs the time if `rank`, the caller's rank, is 0.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            seconds = time.perf_counter() - started
            if record:
                _send({f"{prefix or 'timeit'}/{function.__qualname__}": seconds}, commit=False)
            if verbose and (get_rank() if rank is None else rank) == 0:
                logger.info("%s took %.4f seconds", function.__qualname__, seconds)
            return result

        return timed

    return decorate


class StopWatch(contextlib.ContextDecorator):
    """Times a `with` block or a function, and logs it. Afterwards `elapsed` has the seconds."""

    def __init__(
        self,
        msg: str,
        wbtag: str | None = None,
        iter: int | None = None,
        commit: bool | None = False,
        prefix: str = "StopWatch/",
        log_output: bool = True,
    ) -> None:
        self._message, self._tag, self._iteration = msg, wbtag, iter
        self._commit, self._prefix, self._log_output = bool(commit), prefix, log_output
        self._starts: list[float] = []
        self.elapsed = 0.0

    def __enter__(self) -> Self:
        self._starts.append(time.perf_counter())
        return self

    def __exit__(self, *_: object) -> None:
        self.elapsed = mark_as_perf_metric(time.perf_counter() - self._starts.pop())
        if self._log_output:
            logger.info("%s took %.3f seconds", self._message, self.elapsed)
        if self._tag:
            name = f"{self._prefix}{self._tag}"
            counter = {} if self._iteration is None else {f"{name}/iter": self._iteration}
            _send({f"{name}/dt": self.elapsed, **counter}, self._commit)
