"""Manages a directory of checkpoints: which `step-N/` to load, and how one is added or removed.

A checkpoint's `.complete` record has the checksum of its index, which has the sizes and checksums
of its data files. Nothing here needs torch, so that the CLI can use it.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pickletools
import re
import shutil
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ezpz.checkpoint_io.checksums import CheckpointDamaged, ChecksumLocation, verify_checksums
from ezpz.checkpoint_io.index import DATA_FILE_NAME, CheckpointIndex
from ezpz.common.errors import EzpzError
from ezpz.common.files import HeldLock, try_hold_lock
from ezpz.common.text import JSON_LIMIT, LimitError, parse_json, read_bytes

T = TypeVar("T")

FORMAT = 4

_RECORD = ".complete"
_INDEX = ".metadata"
_LOCK = ".saving"
_THREADS = 4
# A step that is saved again stands aside as step-N.old until its replacement is in place.
_STEP_FOLDER = re.compile(r"step-([0-9]+)(\.old)?")


@dataclasses.dataclass
class CheckpointFiles:
    """A checkpoint's folder, with its validated `.complete` record and its index."""

    folder: Path
    record: dict[str, Any]
    metadata: bytes  # The encoded `CheckpointIndex`, or before format 4 torch's pickled index.

    @functools.cached_property
    def index(self) -> CheckpointIndex:
        """The index of a checkpoint of format 4."""
        return CheckpointIndex.decode(self.metadata)

    @functools.cached_property
    def data_sizes(self) -> dict[str, int]:
        """The size of each data file, by name."""
        if self.record["format"] < 4:
            return {name: size for name, size in self.record["files"].items() if name != _INDEX}
        return {DATA_FILE_NAME.format(rank): x.size for rank, x in enumerate(self.index.files)}

    @functools.cached_property
    def checksum_locations(self) -> dict[str, ChecksumLocation]:
        """The offset and hash of the block checksums in each data file that has them, by name."""
        if self.record["format"] < 4:
            return self.record.get("hashes", {})  # type: ignore[no-any-return]
        files = zip(self.data_sizes, self.index.files, strict=True)
        return {name: file.checksums for name, file in files if file.checksums}

    def check_sizes(self, share: int = 0, shares: int = 1) -> None:
        """Raise if a file is missing or has another size. It looks at one in every `shares`."""
        for name, size in list(self.data_sizes.items())[share::shares]:
            check_file_size(self.folder / name, size)

    def verify(self, ranges: Mapping[str, Sequence[range]] | None = None) -> None:
        """Verify the checksums of these byte ranges of a checkpoint's files, by default all."""
        tables = self.checksum_locations
        if ranges is None:
            ranges = {
                name: [range(tables[name]["offset"] if name in tables else size)]
                for name, size in self.data_sizes.items()
            }
        paths = [self.folder / name for name in ranges]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(verify_checksums, paths, map(tables.get, ranges), ranges.values()))


def check_file_size(path: Path, size: int) -> None:
    """Raise `CheckpointDamaged` if a checkpoint's file is missing or has another size."""
    if not path.exists():
        raise CheckpointDamaged(f"{path.name} is missing")
    if (found := path.stat().st_size) != size:
        fault = "cut short" if found < size else "too long"
        raise CheckpointDamaged(f"{path.name} is {fault}: {found} bytes, not {size}")


def read_checkpoint_index(folder: Path) -> CheckpointFiles:
    """Return a checkpoint's record and index, or raise if they are damaged."""
    record = _read_record(folder)
    if _INDEX in record["files"]:
        check_file_size(folder / _INDEX, record["files"][_INDEX])
    index = (folder / _INDEX).read_bytes()
    if not (zlib.crc32(index) == record["index_crc"] if "crc" in record else _is_pickle(index)):
        raise CheckpointDamaged(f"{_INDEX} is not as it was written")
    return CheckpointFiles(folder, record, index[record.get("index_offset", 0) :])


def read_checkpoint_manifest(folder: Path, share: int = 0, shares: int = 1) -> CheckpointFiles:
    """Return a checkpoint's record and index, and check the sizes of its files or of a share."""
    checkpoint = read_checkpoint_index(folder)
    checkpoint.check_sizes(share, shares)
    return checkpoint


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        data = read_bytes(folder / _RECORD, JSON_LIMIT)
        record = parse_json(data, _RECORD)
        if "crc" in record or "index_crc" in record:
            # A changed last digit of a float can parse to the same number.
            is_intact = record["crc"] == _record_crc(record) and data == json.dumps(record).encode()
        else:
            is_intact = record["format"] > FORMAT or _is_plausible(record, folder)
    except FileNotFoundError:
        raise CheckpointDamaged(
            f"{_RECORD} is missing, as after a copy that left out dot files"
        ) from None
    except LimitError as error:
        raise CheckpointDamaged(str(error).rpartition(";")[0]) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise CheckpointDamaged(f"{_RECORD} is not as save_checkpoint writes it")
    if record["format"] > FORMAT:
        raise EzpzError(f"{folder} was written by a newer ezpz; upgrade this one")
    return record  # type: ignore[no-any-return]


def _record_crc(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: record[key] for key in record if key != "crc"}).encode())


def _is_plausible(record: Mapping[str, Any], folder: Path) -> bool:
    """Formats 1 and 2 have no checksum of their record, so compare what is known twice."""
    name = _STEP_FOLDER.fullmatch(folder.name)
    return (
        record["format"] in (1, 2)
        and {"step", "parts", "stages"} <= record.keys()
        and (not name or int(name[1]) == record["step"])
        and len(record["files"].keys() - {_INDEX}) == record["world_size"]
    )


def _is_pickle(data: bytes) -> bool:
    try:
        return max(position or 0 for _, _, position in pickletools.genops(data)) == len(data) - 1
    except (ValueError, MemoryError):
        return False


def _step_folders(directory: Path) -> list[tuple[int, Path]]:
    # Unlike `glob`, this fails on a directory that may not be read, which is not an empty one.
    with contextlib.suppress(FileNotFoundError):
        matches = [(_STEP_FOLDER.fullmatch(path.name), path) for path in directory.iterdir()]
        return [(int(match[1]), path) for match, path in matches if match and not path.is_file()]
    return []


def checkpoint_dirs_by_step(directory: Path) -> dict[int, Path]:
    """Return a directory's `step-N` checkpoint folders by step, damaged or not, newest first."""
    return dict(sorted(_step_folders(directory), reverse=True))


def _is_checkpoint(folder: Path) -> bool:
    return (folder / _RECORD).exists() or any(folder.glob("__*.distcp"))


def find_checkpoints(directory: Path, step: int | None) -> list[Path]:
    """Return the checkpoint folders that a load may try, newest first. A new run has none."""
    if directory.is_file():
        raise EzpzError(f"{directory} is not a complete checkpoint; name the folder that has them")
    if _is_checkpoint(directory) and (step is None or directory.name == f"step-{step}"):
        return [directory]
    steps = checkpoint_dirs_by_step(directory)
    if step is not None:
        if step not in steps:
            there = ", ".join(map(str, sorted(steps))) or "none"
            raise EzpzError(f"{directory} has no checkpoint of step {step}; its steps: {there}")
        return [steps[step]]
    if not steps and _STEP_FOLDER.fullmatch(directory.name):
        raise EzpzError(f"{directory} is not a complete checkpoint; name the folder that has them")
    return list(steps.values())


def require_checkpoints(directory: Path, step: int | None) -> list[Path]:
    """Return the checkpoint folders that a load may try, or raise if there are none."""
    if not (found := find_checkpoints(directory, step)):
        raise EzpzError(f"{directory} has no checkpoint; name a folder that has a step-N")
    return found


def use_intact_checkpoint(
    folders: Sequence[Path], use: Callable[[Path], T], warn: Callable[[str], object]
) -> T:
    """Call `use(folder)` on checkpoints in turn, skipping damaged ones, and return its result."""
    damaged: list[str] = []
    for folder in folders:
        try:
            result = use(folder)
        except CheckpointDamaged as error:
            damaged.append(f"{folder} is damaged ({error})")
            continue
        for line in damaged:
            warn(f"{line}; using {folder.name} instead.")
        return result
    if len(damaged) > 1:
        raise EzpzError(
            f"{damaged[0]}, and so is every earlier step; restore one from a copy, "
            "or move them away to start afresh"
        )
    raise EzpzError(f"{damaged[0]}; restore it from a copy, name another step, or move it away")


def checkpoint_statuses(directory: Path, reads_data: bool = True) -> list[dict[str, Any]]:
    """Return the step, state and size of each checkpoint in a directory, even unusable ones."""
    if not directory.is_dir():
        raise EzpzError(f"{directory} is no folder; name the one that save_checkpoint was given")
    states = {directory: "complete"}
    if not _is_checkpoint(directory):
        states = {
            **dict.fromkeys(directory.glob(".partial-step-*"), "unfinished"),
            **dict.fromkeys(directory.glob("abandoned-*/step-*"), "abandoned"),
            **{folder: "complete" for _, folder in _step_folders(directory)},
        }
    rows = []
    for folder, state in states.items():
        name = _STEP_FOLDER.fullmatch(folder.name.removeprefix(".partial-"))
        if name and folder.is_dir():
            row: dict[str, Any] = {"step": int(name[1]), "path": str(folder), "state": state}
            with contextlib.suppress(FileNotFoundError):  # A live job renames and removes them.
                files = [file.stat() for file in folder.iterdir()]
                modified = max(file.st_mtime for file in (files or [folder.stat()]))
                row["bytes"] = sum(file.st_size for file in files)
                row["saved"] = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(modified))
                rows.append(row if state == "unfinished" else row | _inspect(folder, reads_data))
    return sorted(rows, key=lambda row: (row["step"], row["path"]))


def _inspect(folder: Path, reads_data: bool) -> dict[str, Any]:
    try:
        checkpoint = read_checkpoint_manifest(folder)
        if reads_data:
            checkpoint.verify()
    except EzpzError as error:
        return {"state": "unusable", "problem": str(error)}
    record = checkpoint.record
    return {"ranks": record["world_size"], "parts": record["parts"], "run": record.get("run")}


def create_temp_checkpoint_dir(directory: Path, step: int) -> tuple[Path, HeldLock | None]:
    """Create the temporary folder that a checkpoint is saved in, locked against other saves.

    This also removes the unlocked folders that killed saves have left.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for leftover in directory.glob(".partial-step-*"):
        with contextlib.suppress(FileNotFoundError):
            if try_hold_lock(leftover / _LOCK):
                shutil.rmtree(leftover)
    partial = directory / f".partial-step-{step}"
    if partial.exists():
        raise EzpzError(f"another job is saving step {step} in {directory}; give each its own")
    partial.mkdir()
    return partial, try_hold_lock(partial / _LOCK)


def mark_checkpoint_complete(
    partial: Path, record: Mapping[str, Any], torch_index: bytes, index: bytes
) -> None:
    """Write a checkpoint's `.metadata`, and then its `.complete` record.

    ezpz's index follows torch's pickle in the same file, where `pickle.load` does not look.
    """
    both = torch_index + index
    whole = {
        "format": FORMAT,
        **record,
        "files": {_INDEX: len(both)},
        "index_offset": len(torch_index),
        "index_crc": zlib.crc32(both),
    }
    text = json.dumps({**whole, "crc": _record_crc(whole)})
    for name, data in ((_INDEX, both), (_RECORD, text.encode())):
        with (partial / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def abandon_later_checkpoints(directory: Path, step: int, resumed_from: int | None) -> list[Path]:
    """Move checkpoints newer than the `step` being saved into `abandoned-N/`; return their paths.

    After a rollback to the older checkpoint `resumed_from`, all that are newer than that one move.
    """
    last_ancestor = step if resumed_from is None else min(step, resumed_from)
    abandoned = [
        folder
        for number, folder in sorted(_step_folders(directory))
        # An intact checkpoint of this very step is replaced. Anything else may be the user's.
        if number > last_ancestor or (number == step and not _passes_quick_checks(folder))
    ]
    if not abandoned:
        return []
    names = (directory / f"abandoned-{number}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    target.mkdir()
    return [folder.rename(target / folder.name) for folder in abandoned]


def commit_checkpoint(partial: Path, step: int) -> None:
    """Rename a fully written checkpoint's folder to `step-N`, replacing one of the same step."""
    final, aside = partial.with_name(f"step-{step}"), partial.with_name(f"step-{step}.old")
    if final.exists():
        _remove(aside)
        final.rename(aside)
    partial.rename(final)
    (final / _LOCK).unlink(missing_ok=True)
    _remove(aside)


def prunable_checkpoints(directory: Path, only_automatic: bool) -> list[Path]:
    """Return the checkpoints that `keep` counts and may remove, newest first.

    With `only_automatic`, that leaves out those that the program saved itself.
    """
    return [
        folder
        for folder in checkpoint_dirs_by_step(directory).values()
        if (_is_automatic(folder) if only_automatic else (folder / _RECORD).exists())
    ]


def _is_automatic(folder: Path) -> bool:
    try:
        return bool(_read_record(folder).get("automatic"))
    except (EzpzError, OSError):
        return False


def _passes_quick_checks(folder: Path) -> bool:
    try:
        read_checkpoint_manifest(folder)
    except (EzpzError, OSError):
        return False
    return True


def hide_checkpoint(folder: Path) -> Path | None:
    """Rename a checkpoint to be removed, and return the new path. A link is removed at once."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        # Under this name, one that is half removed is not taken for a damaged checkpoint.
        hidden = folder.with_name(f".partial-{folder.name}.removed-{os.urandom(4).hex()}")
        return folder.rename(hidden)
    return None


def _remove(folder: Path) -> None:
    if hidden := hide_checkpoint(folder):
        shutil.rmtree(hidden, ignore_errors=True)
