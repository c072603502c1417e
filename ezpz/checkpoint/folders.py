"""A directory of checkpoints: `step-N/`, which counts once it holds `.complete`."""

import contextlib
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from ezpz.errors import EzpzError
from ezpz.utils.holding import Hold, hold

FORMAT = 2

_MARKER = ".complete"
_LOCK = ".saving"
# A step that is saved again stands aside as step-N.old until its replacement is in place.
_NAME = re.compile(r"step-([0-9]+)(\.old)?")


def complete_steps(directory: Path) -> dict[int, Path]:
    folders = sorted(directory.glob("step-*"), reverse=True)
    matches = ((_NAME.fullmatch(folder.name), folder) for folder in folders)
    return {int(match[1]): f for match, f in matches if match and (f / _MARKER).exists()}


def find(directory: Path, step: int | None) -> tuple[Path, dict[str, Any]] | None:
    """Return the folder to load and its record, or None if the run has not saved any yet."""
    steps = complete_steps(directory)
    if (directory / _MARKER).exists() and (step is None or directory.name == f"step-{step}"):
        folder = directory
    elif step is not None and step not in steps:
        there = ", ".join(map(str, sorted(steps))) or "none"
        raise EzpzError(f"{directory} has no checkpoint of step {step}; its steps: {there}")
    elif steps:
        folder = steps[max(steps) if step is None else step]
    elif _NAME.fullmatch(directory.name) or directory.is_file():
        raise EzpzError(f"{directory} is not a complete checkpoint; name the folder that has them")
    else:
        return None
    try:
        record = json.loads((folder / _MARKER).read_bytes())
    except ValueError:
        raise EzpzError(
            f"{folder} was not written by save_checkpoint; load it with "
            "torch.distributed.checkpoint, or move it away"
        ) from None
    if record["format"] > FORMAT:
        raise EzpzError(f"{folder} was written by a newer ezpz; upgrade this one")
    for name, size in record["files"].items():
        if not (folder / name).exists() or (folder / name).stat().st_size != size:
            raise EzpzError(
                f"{folder / name} is missing or cut short; restore it, or pass an earlier step="
            )
    return folder, record


def require(directory: Path, step: int | None) -> tuple[Path, dict[str, Any]]:
    if not (found := find(directory, step)):
        raise EzpzError(f"{directory} has no checkpoint; name a folder that has a step-N")
    return found


def describe(directory: Path) -> list[dict[str, Any]]:
    """Return a row for each checkpoint, those that cannot be loaded too."""
    if not directory.is_dir():
        raise EzpzError(f"{directory} is no folder; name the one that save_checkpoint was given")
    rows = []
    for folder in [directory] if (directory / _MARKER).exists() else directory.iterdir():
        if folder.is_dir() and (name := _NAME.fullmatch(folder.name.removeprefix(".partial-"))):
            row: dict[str, Any] = {"step": int(name[1]), "path": str(folder), "state": "unfinished"}
            with contextlib.suppress(FileNotFoundError):  # A live job renames and removes them.
                files = [file.stat() for file in folder.iterdir()]
                modified = max(file.st_mtime for file in (files or [folder.stat()]))
                row["bytes"] = sum(file.st_size for file in files)
                row["saved"] = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(modified))
                rows.append(row | _facts(folder))
    return sorted(rows, key=lambda row: (row["step"], row["path"]))


def _facts(folder: Path) -> dict[str, Any]:
    if folder.name.startswith(".") or not (folder / _MARKER).exists():
        return {}
    try:
        _, record = require(folder, None)
    except EzpzError as error:
        return {"state": "unusable", "problem": str(error)}
    facts = {"ranks": record["world_size"], "parts": record["parts"], "run": record.get("run")}
    return {"state": "complete", **facts}


def begin(directory: Path, step: int) -> tuple[Path, Hold | None]:
    """Return the folder to write in, which no other save removes while the hold lasts."""
    directory.mkdir(parents=True, exist_ok=True)
    for leftover in directory.glob(".partial-step-*"):
        with contextlib.suppress(FileNotFoundError):
            if hold(leftover / _LOCK):
                shutil.rmtree(leftover)
    partial = directory / f".partial-step-{step}"
    if partial.exists():
        raise EzpzError(f"another job is saving step {step} in {directory}; give each its own")
    partial.mkdir()
    return partial, hold(partial / _LOCK)


def publish(partial: Path, step: int, record: dict[str, Any]) -> None:
    files = {file.name: file.stat().st_size for file in partial.iterdir() if file.name != _LOCK}
    with (partial / _MARKER).open("w") as marker:
        json.dump({"format": FORMAT, "step": step, **record, "files": files}, marker)
        marker.flush()
        os.fsync(marker.fileno())
    final, aside = partial.with_name(f"step-{step}"), partial.with_name(f"step-{step}.old")
    if final.exists():
        _remove(aside)
        final.rename(aside)
    partial.rename(final)
    (final / _LOCK).unlink(missing_ok=True)
    _remove(aside)


def prune(directory: Path, step: int, keep: int) -> None:
    """Keep the last `keep` up to `step`. Later steps are another run's, and stay."""
    steps = complete_steps(directory)
    for old in sorted(number for number in steps if number <= step)[:-keep]:
        _remove(steps[old])


def _remove(folder: Path) -> None:
    # The marker first, so that a folder that is half removed is never offered.
    (folder / _MARKER).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
