"""Which run this process belongs to. Checkpoints carry that from job to job, and metrics show it.

A program that uses neither ezpz's checkpoints nor `EZPZ_RUN_ID` has no identity.
"""

import os

_own: str | None = None
_loaded: set[str] = set()


def run_id() -> str | None:
    return os.environ.get("EZPZ_RUN_ID") or _own


def ensure_run_id() -> str:
    global _own
    _own = run_id() or os.urandom(8).hex()
    return _own


def note_loaded(loaded: str | None, resumes: bool) -> None:
    """Weights alone may be another run's, such as a teacher's, so only a resume takes its name."""
    global _own
    if loaded:
        _loaded.add(loaded)
        if resumes:
            _own = loaded
    ensure_run_id()


def may_continue(runs: set[str]) -> bool:
    """Return whether a file that these runs wrote may be this run's. Without any, it may."""
    return not runs or not runs.isdisjoint({run_id(), *_loaded})
