"""Takes a submitted run's snapshot: chooses the files, and copies them into the store.

`node/hook/snapshot.py` has the rule for when a job reads a copy.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.secrecy import is_secret_file, secret_files
from ezpz.common.errors import EzpzError
from ezpz.images.freezing import matches
from ezpz.images.project.code import PROGRAMS, Checkout, run_files
from ezpz.images.store import Store, run_folder
from ezpz.launch.submit.shell_writes import files_written
from ezpz.node.hook import snapshot as hook
from ezpz.provenance.inputs import paths_named

_MOST_FILES, _MOST_BYTES = 50_000, 1 << 30
_SNIFFED_BYTES = 8000


class Choice(NamedTuple):
    """What goes into a snapshot."""

    kinds: dict[Path, str]
    too_large: list[Path]


class Job(NamedTuple):
    """What a run's jobs do, as far as that decides which files they read and write."""

    command: Sequence[str] = ()
    scripts: Sequence[str] = ()
    """The texts of the user's own job script or set-up."""
    options: Sequence[str] = ()
    """The launch's, which may name files too."""
    waits: bool = False
    """Whether it waits for another job, whose results its inputs may be."""
    import_folders: Sequence[Path] = ()
    """Where its Python finds the user's other code."""


def choose(checkout: Checkout, job: Job, live_paths: Sequence[str]) -> Choice:
    cwd, command = Path.cwd(), job.command
    in_scripts = (word.strip("\"';") for text in job.scripts for word in text.split())
    words = [*command, *job.options, *dict.fromkeys(w for w in in_scripts if {*"./"} & {*w})]
    files = run_files(
        checkout, cwd, command, paths_named(words, cwd), job.import_folders, Store().home
    )
    # A key is read where it is, so that it has no second copy, and can be renewed.
    secrets = {cwd.resolve() / name for name in secret_files(os.environ, command)}
    patterns = [os.path.join(cwd.resolve(), pattern) for pattern in live_paths]  # noqa: PTH118 (a pattern)
    inputs = [file for file in files.inputs if not job.waits or file in files.tracked]
    chosen = [
        file
        for file in (*sorted(files.code), *inputs)
        if os.access(file, os.R_OK)
        and not (file in secrets or is_secret_file(file.name))
        and not any(matches(str(file), pattern) for pattern in patterns)
    ]
    if len(chosen) > _MOST_FILES or sum(file.stat().st_size for file in chosen) > _MOST_BYTES:
        raise EzpzError(
            f"the code of {checkout['root']} has over {_MOST_FILES:,} files or 1 GiB, "
            "too much to copy; leave a folder out with --live-path, or add --live"
        )
    scripted = files_written(chosen, command, job.scripts)
    return Choice({file: _kind_of(file, file in scripted) for file in chosen}, files.too_large)


def _kind_of(file: Path, is_scripted: bool) -> str:
    with file.open("rb") as stream:
        is_binary = b"\0" in stream.read(_SNIFFED_BYTES)
    return hook.BINARY if is_binary else hook.SCRIPTED if is_scripted else hook.TEXT


def take(folder: Path, root: Path, kinds: Mapping[Path, str]) -> None:
    """Copy the files into a new folder, which is inside the run's private one."""
    taken, copied = time.time(), {}
    (folder / "files").mkdir(parents=True)
    for file, kind in kinds.items():
        (copy := Path(f"{folder}/files{file}")).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another job may be at work here.
            shutil.copy2(file, copy)
            copied[str(file)] = kind
            # Lustre keeps whole seconds, and would not show another edit in the same one.
            if (modified := copy.stat().st_mtime) == time.time() // 1:
                time.sleep(max(0, modified + 1 - time.time()))
                shutil.copy2(file, copy)
    _write_index(folder, root, taken, copied)


def _write_index(folder: Path, root: Path, taken: float, kinds: dict[str, str]) -> None:
    (mine := folder.parent.with_name(f".shared-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    # What a run writes for the runs that it submits, such as their settings, is not shared.
    project = hashlib.sha256(os.fsencode(f"{root.resolve()} {run_folder()}")).hexdigest()[:16]
    hook.write_index(str(folder), str(root.resolve()), str(mine / project), taken, kinds)


def migrate(folder: Path, facts: Mapping[str, Any], has_run: bool) -> None:
    """Make a snapshot from the copy of the code that a run of format 1 has in its project.

    Its jobs ran the copy itself, so what they wrote beside their code moves to the project. With
    no image they opened settings in the project, and may have written those that have changed.
    """
    old, root, submitted = Path(facts["snapshot"]), Path(facts["root"]), facts["submitted"]
    kinds = {}
    for parent, folders, names in os.walk(old):
        folders[:] = [name for name in folders if name != "__pycache__"]
        files = (Path(parent, name) for name in names if name != ".gitignore")
        for file in itertools.filterfalse(Path.is_symlink, files):
            original = root.resolve() / file.relative_to(old)
            is_written = file.stat().st_mtime > submitted
            if is_written and not os.path.lexists(original):
                original.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, original)
                continue
            is_program = file.name.endswith(PROGRAMS)
            was_live = has_run and not (facts["image"] or file.name in str(facts["command"]))
            if is_program or not (
                is_written or (was_live and bytes_of(original) != file.read_bytes())
            ):
                copy = Path(f"{folder}/files{original}")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
                kinds[str(original)] = _kind_of(copy, is_scripted=not is_program)
    _write_index(folder, root, submitted, kinds)


def bytes_of(file: Path) -> bytes:
    """Return a file's content, or nothing if it is gone."""
    return file.read_bytes() if file.exists() else b""
