"""The identity of the run that this process belongs to, which may span several jobs.

Checkpoints carry it from job to job, and a metrics file is continued only by the run that wrote it.
A program that uses neither ezpz's checkpoints nor `EZPZ_RUN_ID` has no identity.
"""

import os

from ezpz.output_paths import safe_file_name

_own_run_id: str | None = None
_loaded_run_ids: set[str] = set()
_resumed_save_time: float | None = None


def run_id_from_env() -> str | None:
    """Return `EZPZ_RUN_ID`, which all jobs of a submitted run share, or None."""
    return os.environ.get("EZPZ_RUN_ID") or None


def current_run_id() -> str | None:
    """Return the id that all jobs of this training run share, or None if it has none yet."""
    return run_id_from_env() or _own_run_id


def run_folder_name() -> str | None:
    """Return `EZPZ_RUN_ID` as a file name, for the folder that all jobs of a run share."""
    given = run_id_from_env()
    return safe_file_name(given) if given else None


def ensure_run_id() -> str:
    """Return the id that all jobs of this training run share, choosing a random one if needed."""
    global _own_run_id
    _own_run_id = current_run_id() or os.urandom(8).hex()
    return _own_run_id


def remember_loaded_run_id(loaded: str | None, resumes: bool, saved_at: float | None) -> None:
    """Remember a loaded checkpoint's run id; if `resumes`, adopt it and note the save time."""
    global _own_run_id, _resumed_save_time
    if loaded:
        _loaded_run_ids.add(loaded)
    if resumes:  # Weights alone may be another run's, such as a teacher's.
        _own_run_id, _resumed_save_time = loaded or _own_run_id, saved_at
    ensure_run_id()


def resumed_checkpoint_time() -> float | None:
    """Return when the checkpoint that this process resumed was saved, if that is known."""
    return _resumed_save_time


def matches_this_run(runs: set[str]) -> bool:
    """Return whether a metrics file's run ids are empty or have this or a loaded checkpoint's."""
    return not runs or not runs.isdisjoint({current_run_id(), *_loaded_run_ids})
