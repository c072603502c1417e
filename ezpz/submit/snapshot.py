"""Guesses from a run's shell scripts which of its files they may write.

Nothing shows who changed a file while a shell was running. It counts as the shell's work only if
the time fits and this guess agrees. Either way the job's log has a line, and `--live-path`
overrules.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.arguments import PYTHON_PATTERN, SHELL_PATTERN, is_python, split_shell_commands
from ezpz.common.errors import EzpzError
from ezpz.common.secrets import is_secret_file, paths_of_secret_files
from ezpz.common.text import SCRIPT_LIMIT, read_text
from ezpz.node.hook import snapshot as hook
from ezpz.project.code import PROGRAM_SUFFIXES, Checkout, collect_run_files, matches_path_pattern
from ezpz.runs.inputs import paths_named
from ezpz.store import Store, submitted_run_folder

# MERGED ezpz.launch.submit.snapshot
# Takes a submitted run's snapshot: chooses the files, and copies them into the store.
#
# `node/hook/snapshot.py` has the rule for when a job reads a copy.

_MOST_FILES, _MOST_BYTES = 50_000, 1 << 30
_SNIFFED_BYTES = 8000


class SnapshotFiles(NamedTuple):
    """What goes into a snapshot."""

    kinds: dict[Path, str]
    too_large: list[Path]


class JobCommands(NamedTuple):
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


def choose_snapshot_files(
    checkout: Checkout, job: JobCommands, live_paths: Sequence[str]
) -> SnapshotFiles:
    cwd, command = Path.cwd(), job.command
    in_scripts = (word.strip("\"';") for text in job.scripts for word in text.split())
    words = [*command, *job.options, *dict.fromkeys(w for w in in_scripts if {*"./"} & {*w})]
    files = collect_run_files(
        checkout, cwd, command, paths_named(words, cwd), job.import_folders, Store().home
    )
    # A key is read where it is, so that it has no second copy, and can be renewed.
    secrets = {cwd.resolve() / name for name in paths_of_secret_files(os.environ, command)}
    patterns = [os.path.join(cwd.resolve(), pattern) for pattern in live_paths]  # noqa: PTH118 (a pattern)
    inputs = [file for file in files.inputs if not job.waits or file in files.tracked]
    chosen = [
        file
        for file in (*sorted(files.code), *inputs)
        if os.access(file, os.R_OK)
        and not (file in secrets or is_secret_file(file.name))
        and not any(matches_path_pattern(str(file), pattern) for pattern in patterns)
    ]
    if len(chosen) > _MOST_FILES or sum(file.stat().st_size for file in chosen) > _MOST_BYTES:
        raise EzpzError(
            f"the code of {checkout['root']} has over {_MOST_FILES:,} files or 1 GiB, "
            "too much to copy; leave a folder out with --live-path, or add --live"
        )
    scripted = files_written(chosen, command, job.scripts)
    return SnapshotFiles(
        {file: _kind_of(file, file in scripted) for file in chosen}, files.too_large
    )


def _kind_of(file: Path, is_scripted: bool) -> str:
    with file.open("rb") as stream:
        is_binary = b"\0" in stream.read(_SNIFFED_BYTES)
    return hook.BINARY if is_binary else hook.SCRIPTED if is_scripted else hook.TEXT


def take_snapshot(folder: Path, root: Path, kinds: Mapping[Path, str]) -> None:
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
    project = hashlib.sha256(os.fsencode(f"{root.resolve()} {submitted_run_folder()}")).hexdigest()[
        :16
    ]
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
            is_program = file.name.endswith(PROGRAM_SUFFIXES)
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


# MERGED ezpz.launch.submit.shell_writes
# Guesses from a run's shell scripts which of its files they may write.
#
# Nothing shows who changed a file while a shell was running. It counts as the shell's work only if
# the time fits and this guess agrees. Either way the job's log has a line, and `--live-path`
# overrules.

_WRITE_ALL_ARGUMENTS = frozenset({"mv", "rm", "tee", "touch", "truncate", "curl", "wget", "dd"})
_WRITE_LAST_ARGUMENT = frozenset({"cp", "ln", "install", "rsync", "scp"})
_EDITORS = frozenset({"sed", "perl", "yq"})
_WRITES_ANYTHING = re.compile(
    r"(^| )(git( -C \S+)? (checkout|switch|pull|merge|rebase|reset|restore|stash|apply|clean)"
    r"|patch|make|unzip|tar -?\w*x\w*)( |$)"
)
_DATA = ("*.json*", "*.y*ml", "*.toml", "*.txt", "*.[ct]sv")
_EXPANSION = re.compile(r"\$\{(\w+)[^}]*\}|\$(\w+)|\$\([^)]*\)?|`[^`]*`?|\$.")


def files_written(
    files: Collection[Path], command: Sequence[str], unwatched: Sequence[str]
) -> set[Path]:
    """Return those of `files` that the command may write, other than through its Python.

    `unwatched` are the scripts that run before any launch, so that even their Python is not seen.
    """
    program = Path(command[0]).name if command else "sh"
    is_shell = re.fullmatch(rf"{SHELL_PATTERN}|.*\.(sh|bash)", program)
    texts = [shlex.join(command), *(command[1:] if "-c" in command else ())] if is_shell else []
    patterns = {*_targets(_with_scripts(texts, files), python_writes=False)}
    if not (is_shell or any(is_python([word]) for word in command)):
        patterns.update(_DATA)  # A program that is no Python may write its own data.
    patterns |= {*_targets(_with_scripts(unwatched, files), python_writes=True)}
    below = {file: os.path.relpath(file).split("/") for file in files}
    return {
        file
        for file, parts in below.items()
        if any(fnmatchcase(part, pattern) for pattern in patterns for part in parts)
    }


def _with_scripts(texts: Sequence[str], files: Collection[Path]) -> list[str]:
    """Add the shell scripts that these texts name, and those that they name."""
    found, scripts = list(texts), {file for file in files if file.suffix in (".sh", ".bash")}
    for text in found:
        named = {script for script in scripts if script.name in text}
        scripts -= named
        found += (read_text(script, SCRIPT_LIMIT, errors="replace") for script in sorted(named))
    return found


def _targets(texts: Sequence[str], python_writes: bool) -> Iterator[str]:
    """Yield a pattern for the name of each file or folder that the scripts may write."""
    values = dict(re.findall(r"\b(\w+)=[\"']?([^\s\"';]+)", "\n".join(texts)))
    for words in (words for text in texts for words in split_shell_commands(text)):
        for target in _written_by(words, python_writes):
            known = _EXPANSION.sub(lambda match: values.get(match[1] or match[2], "*"), target)
            name = Path(_EXPANSION.sub("*", known)).name
            if not known.startswith("/dev/"):
                yield name or "*"


def _written_by(words: list[str], python_writes: bool) -> Iterator[str]:
    redirected = {n + 1 for n, word in enumerate(words[:-1]) if re.fullmatch(r"[&<>|]+", word)}
    yield from (words[n] for n in redirected if re.fullmatch(r"&?>>?\|?", words[n - 1]))
    plain = [word for n, word in enumerate(words) if not {n, n + 1} & redirected]
    if _WRITES_ANYTHING.search(" ".join(plain[:4])):
        yield "*"
    for at, word in enumerate(Path(word).name for word in plain):
        options = [one for one in plain[at + 1 :] if one.startswith("-")]
        arguments = [one.removeprefix("of=") for one in plain[at + 1 :] if one not in options]
        edits = word in _EDITORS and any(re.match(r"-\w*i|--in-?place", one) for one in options)
        if word in _WRITE_ALL_ARGUMENTS or edits:
            yield from arguments[edits:]
        elif word in _WRITE_LAST_ARGUMENT and arguments:
            yield arguments[-1]
        elif (
            python_writes
            and PYTHON_PATTERN.fullmatch(word)
            and not {"launch", "ezpz-launch"} & {*plain}
        ):
            yield from () if "-c" in options and "open(" not in str(arguments) else _DATA
