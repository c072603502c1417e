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
    """Return the identity of this training run, or None if it has none yet."""
    return run_id_from_env() or _own_run_id


def run_folder_name() -> str | None:
    """Return `EZPZ_RUN_ID` as a file name, for the folder that all jobs of a run share."""
    given = run_id_from_env()
    return safe_file_name(given) if given else None


def ensure_run_id() -> str:
    """Return the identity of this training run, choosing a random one if it has none."""
    global _own_run_id
    _own_run_id = current_run_id() or os.urandom(8).hex()
    return _own_run_id


def record_loaded_checkpoint(loaded: str | None, resumes: bool, saved_at: float | None) -> None:
    """Note the run that saved a checkpoint just loaded, and take its identity if `resumes`."""
    global _own_run_id, _resumed_save_time
    if loaded:
        _loaded_run_ids.add(loaded)
    if resumes:  # Weights alone may be another run's, such as a teacher's.
        _own_run_id, _resumed_save_time = loaded or _own_run_id, saved_at
    ensure_run_id()


def resumed_checkpoint_time() -> float | None:
    """Return when the checkpoint that this process resumed was saved, if that is known."""
    return _resumed_save_time


def may_continue_runs(runs: set[str]) -> bool:
    """Return whether this run may continue a metrics file with these run ids, or with none."""
    return not runs or not runs.isdisjoint({current_run_id(), *_loaded_run_ids})
