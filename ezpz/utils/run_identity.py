"""Which run this process belongs to. Checkpoints carry that from job to job, and metrics show it.

A program that uses neither ezpz's checkpoints nor `EZPZ_RUN_ID` has no identity.
"""

import os

from ezpz.output_paths import safe_file_name

_own_run_id: str | None = None
_loaded_run_ids: set[str] = set()
_resumed_save_time: float | None = None


def run_id_from_env() -> str | None:
    """Return the name that all jobs of a submitted run have."""
    return os.environ.get("EZPZ_RUN_ID") or None


def current_run_id() -> str | None:
    return run_id_from_env() or _own_run_id


def run_folder_name() -> str | None:
    """Return what takes the place of the time in default folders, so that all jobs share one."""
    given = run_id_from_env()
    return safe_file_name(given) if given else None


def ensure_run_id() -> str:
    global _own_run_id
    _own_run_id = current_run_id() or os.urandom(8).hex()
    return _own_run_id


def record_loaded_checkpoint(loaded: str | None, resumes: bool, saved_at: float | None) -> None:
    """Weights alone may be another run's, such as a teacher's, so only a resume takes its name."""
    global _own_run_id, _resumed_save_time
    if resumes:
        _resumed_save_time = saved_at
    if loaded:
        _loaded_run_ids.add(loaded)
        if resumes:
            _own_run_id = loaded
    ensure_run_id()


def resumed_checkpoint_time() -> float | None:
    """Return when the checkpoint that this process resumed was saved, if that is known."""
    return _resumed_save_time


def may_continue_runs(runs: set[str]) -> bool:
    """Return whether a file that these runs wrote may be this run's. Without any, it may."""
    return not runs or not runs.isdisjoint({current_run_id(), *_loaded_run_ids})
