"""Takes a submitted run's snapshot: chooses the user's files, and copies them into the store.

Each file gets a kind, by which `node.hook.snapshot` later decides whether a change to it is the
user's edit or the run's own work. Nothing shows who changed a file while a shell was running, so
the kind holds a guess at whether the run's scripts write it. The job's log says what was decided,
and `--live-path` overrules that.
"""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.arguments import SHELL_PATTERN, runs_python, split_shell_commands
from ezpz.common.errors import EzpzError
from ezpz.common.secrets import is_secret_file, paths_of_secret_files
from ezpz.common.text import SCRIPT_LIMIT, read_text
from ezpz.node.hook import snapshot as hook
from ezpz.project.code import PROGRAM_SUFFIXES, Checkout, collect_run_files, matches_path_pattern
from ezpz.runs.inputs import paths_in_command
from ezpz.store import Store, submitted_run_folder

_MOST_FILES, _MOST_BYTES = 50_000, 1 << 30
_SNIFFED_BYTES = 8000

_WRITE_ALL_ARGUMENTS = frozenset({"mv", "rm", "tee", "touch", "truncate", "curl", "wget", "dd"})
_WRITE_LAST_ARGUMENT = frozenset({"cp", "ln", "install", "rsync", "scp"})
_EDITORS = frozenset({"sed", "perl", "yq"})
_WRITES_ANYTHING = (
    r"(^| )(git( -C \S+)? (checkout|switch|pull|merge|rebase|reset|restore|stash|apply|clean)"
    r"|patch|make|unzip|tar -?\w*x\w*)( |$)"
)
_DATA_FILES = ("*.json*", "*.y*ml", "*.toml", "*.txt", "*.[ct]sv")
_EXPANSION = r"\$\{(\w+)[^}]*\}|\$(\w+)|\$\([^)]*\)?|`[^`]*`?|\$."


class SnapshotFiles(NamedTuple):
    """The files to copy at submission, each with its kind (such as text), and those too large."""

    kinds: dict[Path, str]
    too_large: list[Path]


class JobCommands(NamedTuple):
    """What a submitted job runs, as far as that decides which files it reads and writes."""

    command: Sequence[str] = ()
    scripts: Sequence[str] = ()  # The texts of the user's own job script or set-up.
    options: Sequence[str] = ()  # Those of the launch, which may name files too.
    has_dependency: bool = False  # Its inputs may then be the results of the other job.
    import_folders: Sequence[Path] = ()


def choose_snapshot_files(
    checkout: Checkout, job: JobCommands, live_paths: Sequence[str], env: Mapping[str, str]
) -> SnapshotFiles:
    """Return the code and small input files to copy at submission, so later edits change no job."""
    cwd, command = Path.cwd(), job.command
    in_scripts = dict.fromkeys(word.strip("\"';") for word in " ".join(job.scripts).split())
    words = [*command, *job.options, *(word for word in in_scripts if "." in word or "/" in word)]
    named = paths_in_command(words, cwd)
    files = collect_run_files(checkout, cwd, command, named, job.import_folders, Store().home)
    # A key is read where it is, so that it has no second copy, and can be renewed.
    keys = {cwd / name for name in paths_of_secret_files(env, command)}
    patterns = [os.path.join(cwd, pattern) for pattern in live_paths]  # noqa: PTH118 (a pattern)
    inputs = [file for file in files.inputs if not job.has_dependency or file in files.tracked]
    chosen = [
        file
        for file in (*sorted(files.code), *inputs)
        if os.access(file, os.R_OK)
        and not (file in keys or is_secret_file(file.name))
        and not any(matches_path_pattern(str(file), pattern) for pattern in patterns)
    ]
    if len(chosen) > _MOST_FILES or sum(file.stat().st_size for file in chosen) > _MOST_BYTES:
        raise EzpzError(
            f"the code of {checkout['root']} has over {_MOST_FILES:,} files or 1 GiB, "
            "too much to copy; leave a folder out with --live-path, or add --live"
        )
    scripted = files_written_by_shell(chosen, command, job.scripts)
    return SnapshotFiles({file: _kind(file, file in scripted) for file in chosen}, files.too_large)


def _kind(file: Path, is_scripted: bool) -> str:
    with file.open("rb") as stream:
        if b"\0" in stream.read(_SNIFFED_BYTES):
            return hook.BINARY
    return hook.SCRIPTED if is_scripted else hook.TEXT


def take_snapshot(folder: Path, root: Path, kinds: Mapping[Path, str]) -> None:
    """Copy the chosen files of the project at `root` into `folder`, for a submitted run's jobs."""
    taken, copied = time.time(), {}
    (folder / "files").mkdir(parents=True)
    for file, kind in kinds.items():
        with contextlib.suppress(FileNotFoundError):  # Another job may be at work here.
            modified = _copy_in(file, folder, file).stat().st_mtime
            copied[str(file)] = kind
            # Lustre keeps whole seconds, and would not show another edit in the same one.
            if modified == time.time() // 1:
                time.sleep(max(0, modified + 1 - time.time()))
                _copy_in(file, folder, file)
    _write_index(folder, root, taken, copied)


def _copy_in(source: Path, folder: Path, original: Path) -> Path:
    copy = Path(hook.snapshot_copy_path(str(folder), str(original)))
    copy.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy2(source, copy))


def _write_index(folder: Path, root: Path, taken: float, kinds: dict[str, str]) -> None:
    shared = folder.parent.with_name(f".shared-{os.getuid()}")
    shared.mkdir(0o700, exist_ok=True)
    # What a run writes for the runs that it submits, such as their settings, is not shared.
    project = os.fsencode(f"{root.resolve()} {submitted_run_folder()}")
    shared /= hashlib.sha256(project).hexdigest()[:16]
    hook.write_snapshot_index(str(folder), str(root.resolve()), str(shared), taken, kinds)


def upgrade_legacy_snapshot(folder: Path, facts: Mapping[str, Any], has_run: bool) -> None:
    """Convert the copy of the code that an older ezpz made at submission into today's snapshot.

    Its jobs ran the copy itself, so what they wrote beside their code moves to the project. With
    no image they opened settings in the project, and may have written those that have changed.
    """
    old, root, kinds = Path(facts["snapshot"]), Path(facts["root"]), {}
    if not old.is_dir():
        raise EzpzError(f"the run's code, {old}, is gone; submit it again")
    for parent, folders, names in os.walk(old):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for file in (Path(parent, name) for name in names if name != ".gitignore"):
            if file.is_symlink():
                continue
            original = root.resolve() / file.relative_to(old)
            is_written = file.stat().st_mtime > facts["submitted"]
            was_live = has_run and not (facts["image"] or file.name in str(facts["command"]))
            is_program = file.name.endswith(PROGRAM_SUFFIXES)
            if is_written and not os.path.lexists(original):
                original.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, original)
            elif is_program or not (is_written or (was_live and _differ(original, file))):
                kinds[str(original)] = _kind(_copy_in(file, folder, original), not is_program)
    _write_index(folder, root, facts["submitted"], kinds)


def _differ(original: Path, copy: Path) -> bool:
    return (original.read_bytes() if original.exists() else b"") != copy.read_bytes()


def read_script(file: Path) -> str:
    """Return the text of a shell script, whatever its encoding."""
    return read_text(file, SCRIPT_LIMIT, errors="replace")


def files_written_by_shell(
    files: Collection[Path], command: Sequence[str], scripts: Sequence[str]
) -> set[Path]:
    """Guess which of `files` a job writes other than through the Python of its command.

    `scripts` run before any launch, so ezpz does not even see what their Python writes.
    """
    patterns = set(_write_targets(scripts, files, python_writes=True))
    if not command or re.fullmatch(rf"{SHELL_PATTERN}|.*\.(sh|bash)", Path(command[0]).name):
        texts = [shlex.join(command), *(command[1:] if "-c" in command else ())]
        patterns.update(_write_targets(texts, files, python_writes=False))
    elif not any(runs_python([word]) for word in command):
        patterns.update(_DATA_FILES)  # A program that is no Python may write its own data.
    written = set()
    for file in files:
        parts = os.path.relpath(file).split("/")
        if any(fnmatchcase(part, pattern) for pattern in patterns for part in parts):
            written.add(file)
    return written


def _write_targets(
    texts: Sequence[str], files: Collection[Path], python_writes: bool
) -> Iterator[str]:
    """Yield a pattern for each name that these scripts, or those that they call, may write."""
    texts, unread = list(texts), {file for file in files if file.suffix in (".sh", ".bash")}
    for text in texts:
        called = {script for script in unread if script.name in text}
        unread -= called
        texts += map(read_script, sorted(called))
    values = dict(re.findall(r"\b(\w+)=[\"']?([^\s\"';]+)", "\n".join(texts)))
    for text in texts:
        for words in split_shell_commands(text):
            for target in _written_by(words, python_writes):
                path = re.sub(_EXPANSION, lambda one: values.get(one[1] or one[2], "*"), target)
                if not path.startswith("/dev/"):
                    yield Path(re.sub(_EXPANSION, "*", path)).name or "*"


def _written_by(words: list[str], python_writes: bool) -> Iterator[str]:
    redirected = {n + 1 for n, word in enumerate(words[:-1]) if re.fullmatch(r"[&<>|]+", word)}
    yield from (words[n] for n in redirected if re.fullmatch(r"&?>>?\|?", words[n - 1]))
    plain = [word for n, word in enumerate(words) if not {n, n + 1} & redirected]
    if re.search(_WRITES_ANYTHING, " ".join(plain[:4])):
        yield "*"
    for at, program in enumerate(Path(word).name for word in plain):
        options = [word for word in plain[at + 1 :] if word.startswith("-")]
        arguments = [word.removeprefix("of=") for word in plain[at + 1 :] if word not in options]
        if program in _WRITE_ALL_ARGUMENTS:
            yield from arguments
        elif program in _EDITORS and any(re.match(r"-\w*i|--in-?place", one) for one in options):
            yield from arguments[1:]  # The first is the editor's script.
        elif program in _WRITE_LAST_ARGUMENT:
            yield from arguments[-1:]
        elif python_writes and runs_python([program]) and not {"launch", "ezpz-launch"} & {*plain}:
            yield from () if "-c" in options and "open(" not in str(arguments) else _DATA_FILES
