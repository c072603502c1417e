"""Profiles a block of code with torch's profiler or pyinstrument."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.errors import missing_extra_error
from ezpz.configs import PathLike
from ezpz.log import get_logger
from ezpz.output_paths import get_timestamp

__all__ = ["get_context_manager", "get_profiling_context", "profiling_context_from_args"]

logger = get_logger(__name__)

_SCHEDULE = ("wait", "warmup", "active", "repeat")
_DETAILS = ("record_shapes", "with_stack", "with_flops", "with_modules", "profile_memory")
_SWITCHES = (*_DETAILS, "acc_events", "rank_zero_only")


def get_profiling_context(
    profiler_type: str,
    wait: int = 1,
    warmup: int = 2,
    active: int = 3,
    repeat: int = 5,
    rank_zero_only: bool = True,
    record_shapes: bool = True,
    with_stack: bool = True,
    with_flops: bool = True,
    with_modules: bool = True,
    acc_events: bool = False,
    profile_memory: bool = False,
    outdir: PathLike | None = None,
    strict: bool | None = None,
) -> AbstractContextManager[Any]:
    """Return a context that profiles its block. Call its value's `step()` after each step.

    The value is None on ranks that do not profile. With `strict`, pyinstrument runs only if
    `PYINSTRUMENT_PROFILER` is set.
    """
    if profiler_type not in ("torch", "pt", "pytorch", "pyinstrument"):
        raise ValueError(f"unknown profiler {profiler_type!r}; use 'torch' or 'pyinstrument'")
    if rank_zero_only and get_rank() != 0:
        return contextlib.nullcontext()
    folder = Path(outdir or ".")
    if profiler_type == "pyinstrument":
        is_off = strict and not os.environ.get("PYINSTRUMENT_PROFILER")
        return contextlib.nullcontext() if is_off else _pyinstrument(folder)

    from torch import profiler

    def save_trace(profile: profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"torch-profiler-rank{get_rank()}-step{profile.step_num}-{get_timestamp()}.json"
        profile.export_chrome_trace(str(folder / name))
        logger.info("Saving the profiler's trace to %s", folder / name)

    return profiler.profile(
        schedule=profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat),
        on_trace_ready=save_trace,
        record_shapes=record_shapes,
        with_stack=with_stack,
        with_flops=with_flops,
        with_modules=with_modules,
        acc_events=acc_events,
        profile_memory=profile_memory,
    )


def get_context_manager(
    rank: int | None = None,
    outdir: PathLike | None = None,
    strict: bool | None = True,
    *,
    profiler_type: str = "pyinstrument",
    rank_zero_only: bool = True,
    **options: Any,
) -> AbstractContextManager[Any]:
    """Return a context that profiles, by default with pyinstrument. `rank` is the caller's."""
    if rank_zero_only and (get_rank() if rank is None else rank) != 0:
        return contextlib.nullcontext()
    return get_profiling_context(
        profiler_type, rank_zero_only=False, outdir=outdir, strict=strict, **options
    )


@contextlib.contextmanager
def _pyinstrument(folder: Path) -> Iterator[SimpleNamespace]:
    try:
        from pyinstrument import Profiler
    except ImportError as error:
        raise missing_extra_error(error, "profile") from None
    profiler = Profiler()
    profiler.start()
    try:
        yield SimpleNamespace(step=lambda: None)  # pyinstrument samples the whole block.
    finally:
        profiler.stop()
        folder.mkdir(parents=True, exist_ok=True)
        rank = f"-rank{get_rank()}" if get_rank() else ""
        stem = folder / f"pyinstrument-profile-{get_timestamp()}{rank}"
        stem.with_suffix(".html").write_text(profiler.output_html(), encoding="utf-8")
        stem.with_suffix(".txt").write_text(profiler.output_text(unicode=True), encoding="utf-8")
        logger.info("Saving pyinstrument's profile to %s.{html,txt}", stem)


def profiling_context_from_args(
    args: Any, outdir: PathLike | None = None
) -> AbstractContextManager[Any]:
    """Return the profiler that parsed flags ask for: `--profile` or `--pyinstrument-profiler`."""
    if getattr(args, "pytorch_profiler", False) or getattr(args, "profile", False):
        kind = "torch"
    elif getattr(args, "pyinstrument_profiler", False) or os.environ.get("PYINSTRUMENT_PROFILER"):
        kind = "pyinstrument"
    else:
        return contextlib.nullcontext()
    flags = {name: f"pytorch_profiler_{name}" for name in _SCHEDULE} | {n: n for n in _SWITCHES}
    options = {name: getattr(args, flag) for name, flag in flags.items() if hasattr(args, flag)}
    return get_profiling_context(kind, outdir=outdir, **options)
