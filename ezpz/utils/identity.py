"""Which run this process belongs to. Checkpoints carry that from job to job, and metrics show it.

A program that uses neither ezpz's checkpoints nor `EZPZ_RUN_ID` has no identity.
"""

import os

from ezpz.utils.text import file_name

_own: str | None = None
_loaded: set[str] = set()
_saved_at: float | None = None


def given_run_id() -> str | None:
    """Return the name that all jobs of a submitted run have."""
    return os.environ.get("EZPZ_RUN_ID") or None


def run_id() -> str | None:
    return given_run_id() or _own


def folder_name() -> str | None:
    """Return what takes the place of the time in default folders, so that all jobs share one."""
    given = given_run_id()
    return file_name(given) if given else None


def ensure_run_id() -> str:
    global _own
    _own = run_id() or os.urandom(8).hex()
    return _own


def note_loaded(loaded: str | None, resumes: bool, saved_at: float | None) -> None:
    """Weights alone may be another run's, such as a teacher's, so only a resume takes its name."""
    global _own, _saved_at
    if resumes:
        _saved_at = saved_at
    if loaded:
        _loaded.add(loaded)
        if resumes:
            _own = loaded
    ensure_run_id()


def resumed_from_time() -> float | None:
    """Return when the checkpoint that this process resumed was saved, if that is known."""
    return _saved_at


def may_continue(runs: set[str]) -> bool:
    """Return whether a file that these runs wrote may be this run's. Without any, it may."""
    return not runs or not runs.isdisjoint({run_id(), *_loaded})
