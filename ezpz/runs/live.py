"""Reads the status that a running launch keeps in the store, and asks it for a fresh one."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from ezpz.common import text
from ezpz.common.files import atomic_write_private
from ezpz.runs.metrics import (
    REQUEST_SUFFIX,
    STATUS_SUFFIX,
    last_logged_loss,
    metrics_file_list_path,
    read_launch_status,
)

STATUS_FORMAT = 1
STACKS_REQUEST = " stacks"
"""Ends a request that wants the ranks' stacks too. The rest of it only tells it from the last."""

_ANSWER_SECONDS, _STACKS_SECONDS = 5, 20
_PASSED_ON = (
    *("hosts", "ranks", "is_observed", "step", "step_seconds", "seconds_without_progress"),
    *("memory_bytes", "gpu_memory_bytes", "slowest", "stuck"),
)


def status_file(launch_id: str) -> Path:
    """Return the file in which a launch keeps its status while it runs."""
    return metrics_file_list_path(launch_id).with_suffix(STATUS_SUFFIX)


def request_file(launch_id: str) -> Path:
    """Return the file through which `ezpz top` asks a launch for a fresh status."""
    return metrics_file_list_path(launch_id).with_suffix(REQUEST_SUFFIX)


def read_own_file(file: Path) -> str:
    """Return the text of a file that another machine replaces, or "" unless it is this user's."""
    with contextlib.suppress(OSError, text.InputError):
        os.close(os.open(file.parent, os.O_RDONLY))  # This makes NFS look for new names.
        if file.lstat().st_uid == os.getuid():
            return text.read_text(file, text.JSON_LIMIT)
    return ""


def read_status(launch_id: str) -> dict[str, Any]:
    """Return a launch's last status. It is empty if there is none that this ezpz can read."""
    with contextlib.suppress(text.InputError):
        status = text.parse_json(read_own_file(status_file(launch_id)), "a launch's status")
        if text.read_format_number(status) == STATUS_FORMAT:
            return dict(status)
    return {}


def ask_for_status(launch_id: str, wants_stacks: bool = False) -> dict[str, Any]:
    """Return a running launch's status as of now, or its last one if it does not answer soon."""
    request = os.urandom(6).hex() + (STACKS_REQUEST if wants_stacks else "")
    deadline = time.monotonic() + (_STACKS_SECONDS if wants_stacks else _ANSWER_SECONDS)
    file, status = request_file(launch_id), read_status(launch_id)
    with contextlib.suppress(OSError):  # On a full disk, the last status has to do.
        while status.get("answers") != request and time.monotonic() < deadline:
            # Another `ezpz top` may have asked since, and has had its answer.
            if read_own_file(file) in ("", status.get("answers")):
                with atomic_write_private(file) as partial:
                    partial.write_text(request)
            time.sleep(0.1)
            earlier, status = status, read_status(launch_id)
            if earlier and not status:  # The launch has ended.
                break
        if read_own_file(file) == request:
            file.unlink()
    return status


def describe_launch(run_id: str, launch_id: str, wants_stacks: bool) -> dict[str, Any]:
    """Return a running launch as `ezpz top --json` prints it, or nothing if it has no status."""
    if not (status := ask_for_status(launch_id, wants_stacks)):
        return {}
    state, seconds = "starting", status.get("step_seconds")
    if "attempt_id" in status:
        state = "stalled" if status["is_stalled"] else "training" if status["step"] else "running"
    return {
        "run": run_id,
        "launch": launch_id,
        "state": state,
        "attempt": len(status["attempt_times"]),
        "age_seconds": round(max(0, time.time() - status["written"]), 1),
        **{name: status.get(name) for name in _PASSED_ON},
        "steps_per_second": 1 / seconds if seconds else None,
        "loss": last_logged_loss(read_launch_status(launch_id)[0]),
        "nodes": status.get("nodes", []),
        **({"stacks": status.get("stacks", [])} if wants_stacks else {}),
    }
