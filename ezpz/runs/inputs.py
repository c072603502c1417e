"""Describes the files that a launch reads, for the `code` and `inputs` of its record.

The code is kept whole, as a commit and the uncommitted changes. Other files get only a
fingerprint: their size, time and perhaps SHA-256. Names are relative to the code's root, or
absolute if they lie outside it.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.common import secrets
from ezpz.common.arguments import paths_in_argument
from ezpz.common.commands import run_git, split_git_names
from ezpz.common.files import is_home_or_above, owner_only_files
from ezpz.project import code as project
from ezpz.store import sha256_of

Code = dict[str, Any]
Inputs = dict[str, Any]
Fingerprint = dict[str, Any]

MAX_CHANGES_BYTES = 1 << 20
PRIVATE, HOLDS_SECRET = "private", "holds a secret"
"""The reasons why a record goes without a file's text."""

# On Lustre each file costs a round trip, and a launch must not wait for a data set.
MOST_IN_FOLDER = 1000
_MOST_FILES, _MOST_FOLDERS, _MOST_HASHED = 1500, 100, 300
_LARGEST_HASHED, _MOST_HASHED_BYTES = 16 << 20, 48 << 20
_MOST_ENTRIES, _MOST_WORDS = 10_000, 200

_LITTER = r"\.(git|cache|DS_Store|nfs\w+|.*\.swp|ezpz-.*)|__pycache__|.*\.pyc"
# Whatever the user's git settings are, `git apply` must be able to read the diff.
_DIFF = (
    *("diff", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames"),
    *("--unified=3", "--ignore-submodules", "HEAD"),
)


def capture_git_state(
    cwd: Path, command: Sequence[str], env: Mapping[str, str], root: Path | None = None
) -> Code:
    """Return a project's git commit and secret-free uncommitted changes, for a run's record.

    Texts are decoded like file names, so that any bytes survive JSON. Give `root` for someone
    else's folder, where git must not run, since it would obey that folder's settings.
    """
    code = project.find_root_and_commit(cwd, root)
    root = Path(code["root"])
    changed = project.list_git_files(code, *_DIFF, "--name-only", "-z")
    untracked = project.untracked_code_files(code, cwd, command)

    names = [*(untracked or ()), *(changed or ())]
    given = set(project.file_args_under(root, cwd, secrets.paths_of_secret_files(env, command)))
    private = owner_only_files(root, names)
    private |= {name for name in names if name in given or secrets.is_secret_file(name)}
    code |= {"changes": None, "left_out": dict.fromkeys(sorted(private), PRIVATE)}
    known = secrets.collect_secret_values(env, command)
    if changed is not None and untracked is not None:
        code["changes"] = _read_changes(code, changed, untracked, known)
    return code | {"secret_lines": _find_secret_lines(code, known)}


def _read_changes(
    code: Code, changed: Sequence[str], untracked: Sequence[str], known: Sequence[str]
) -> dict[str, Any] | None:
    """Return the patch and the new files, or None if they are too large or git fails.

    Files that show a secret are added to the code's `left_out` instead.
    """
    patch, files = "", {}
    for repository in project.repository_commits(code):
        own = [name for name in changed if _repository_of(code, name) == repository]
        part = _patch_without_secrets(code, repository, own, known) if own else ""
        if part is None or len(patch + part) > MAX_CHANGES_BYTES:
            return None
        patch += part
    room = MAX_CHANGES_BYTES - len(patch)
    for name in untracked:
        if name in code["left_out"]:
            continue
        with contextlib.suppress(OSError):
            status = Path(code["root"], name).stat()
            room -= status.st_size
            if room < 0:
                return None
            text = os.fsdecode(Path(code["root"], name).read_bytes())
            if _holds_secret(text, name, known):
                code["left_out"][name] = HOLDS_SECRET
            else:
                files[name] = {"text": text, "is_executable": bool(status.st_mode & 0o100)}
    return {"patch": patch, "files": files}


def _patch_without_secrets(
    code: Code, repository: str, changed: Sequence[str], known: Sequence[str]
) -> str | None:
    def diff(paths: Iterable[str], *options: str) -> str | None:
        prefixes = (f"--src-prefix=a/{repository}", f"--dst-prefix=b/{repository}")
        text = run_git(Path(code["root"], repository), *_DIFF, *prefixes, *options, "--", *paths)
        return None if text is None else os.fsdecode(text)

    def kept_paths() -> list[str]:
        left_out = (name.removeprefix(repository) for name in changed if name in code["left_out"])
        return [".", *(f":(exclude,literal){name}" for name in left_out)]

    def shows_secret(paths: Sequence[str], name: str) -> bool:
        # A secret's name may stand far above its value, and the diff's signs would part the two.
        rows = (diff(paths, "--text", f"--unified={secrets.MOST_LINES_BELOW}") or "").split("\n")
        before = "\n".join(row[1:] for row in rows if not row.startswith("+"))
        after = "\n".join(row[1:] for row in rows if not row.startswith("-"))
        return _holds_secret(before, name, known) or _holds_secret(after, name, known)

    patch = diff(kept_paths())
    if not patch or len(patch) > MAX_CHANGES_BYTES or not shows_secret(kept_paths(), ""):
        return patch
    for name in changed:
        inside = name.removeprefix(repository)
        if name not in code["left_out"] and shows_secret([f":(literal){inside}"], inside):
            code["left_out"][name] = HOLDS_SECRET
    return diff(kept_paths())


def _holds_secret(text: str, name: str, known: Sequence[str]) -> bool:
    text = text.replace("\0", "")  # Without its zeros, UTF-16 reads like ASCII.
    finding = secrets.find_known_secret(text, known) or secrets.find_likely_secret(text, name)
    return bool(finding or secrets.contains_access_token(text))


def _find_secret_lines(code: Code, known: Sequence[str]) -> dict[str, int]:
    """Find the run's secrets in the code now, since the exporting shell may not have them."""
    if not known:
        return {}
    contents = []
    patterns = os.fsencode("\n".join(max(secret.splitlines(), key=len) for secret in known))
    search = ("grep", "--no-color", "--no-recurse-submodules", "-lzFf", "-", "HEAD")
    for repository in project.repository_commits(code):
        listing = run_git(Path(code["root"], repository), *search, given=patterns)
        for match in split_git_names(listing):
            name = repository + match.removeprefix("HEAD:")
            contents.append((name, read_committed_file(code, name)))
    for name, why in code["left_out"].items():
        if why == HOLDS_SECRET:
            with contextlib.suppress(OSError):
                contents.append((name, Path(code["root"], name).read_bytes()))
    lines = {}
    for name, content in contents:
        if finding := secrets.find_known_secret(os.fsdecode(content), known):
            lines[name] = finding.line
    return lines


def _repository_of(code: Code, name: str) -> str:
    """Return the folder of the submodule that holds a file, or "" for the top repository."""
    return max(filter(name.startswith, project.repository_commits(code)), key=len, default="")


def read_committed_file(code: Code, name: str) -> bytes:
    """Return a file's content in the git commit that a run used, or b"" if it is not there."""
    if not code["commit"]:
        return b""
    repository = _repository_of(code, name)
    blob = f"{project.repository_commits(code)[repository]}:{name.removeprefix(repository)}"
    return run_git(Path(code["root"], repository), "cat-file", "blob", blob) or b""


def git_changes_by_file(code: Code) -> dict[str, Any]:
    """Return the uncommitted git changes that were recorded for a run, keyed by file name."""
    changes = code["changes"] or {"patch": "", "files": {}}
    parts = re.split(r'(?m)^diff --git (?:"?a/.*) "?b/(.*)\n', changes["patch"])
    return {**dict(zip(parts[1::2], parts[2::2], strict=True)), **changes["files"]}


def code_versions(code: Code) -> dict[str, str]:
    """Return a run's git commits and a short hash of its uncommitted changes, keyed by label."""
    changes = code["changes"]
    if "summary" in code:  # An archive's record has no changes, since its folder has them applied.
        state = str(code["summary"])
    elif changes is None:
        state = "too large to keep"
    elif changes["patch"] or changes["files"]:
        state = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:12]
    else:
        state = "none"
    commits = {f"submodule {path}": one for path, one in code.get("submodules", {}).items()}
    return {"git commit": code["commit"] or "none", **commits, "uncommitted changes": state}


def paths_in_command(words: Sequence[str], cwd: Path) -> list[Path]:
    """Return the existing files and folders that a command line names, except system paths."""
    paths = (path for word in words[:_MOST_WORDS] for path in paths_in_argument(word, cwd))
    unique = dict.fromkeys(map(os.path.normpath, paths))
    users = itertools.filterfalse(project.SYSTEM_PATH.fullmatch, unique)
    return list(map(Path, filter(os.path.exists, users)))


def fingerprint_inputs(
    code: Code,
    named: Sequence[Path],
    outputs: Collection[str],
    secret_files: Collection[str] = (),
    known_secrets: Sequence[str] = (),
) -> Inputs:
    """Return the size, time and hash of a run's untracked input files, `named` paths first.

    `outputs`, which the run itself writes, are skipped. `secret_files` are listed by name only.
    """
    scanner = _InputScanner(code, outputs, secret_files, known_secrets)
    for name, why in code.get("left_out", {}).items():
        if why == HOLDS_SECRET:
            scanner.add_file(name)
    root = scanner.root
    names = [name for name in map(scanner.name_of, named) if scanner.may_be_untracked(name)]
    names = [name for name in names if not project.is_results_folder(root / name)]
    scanner.walk(sorted(names, key=lambda name: (root / name).is_dir()), is_named=True)
    folders = dict(scanner.listings)  # A rerun reports the files that were added to these.
    scanner.walk(scanner.untracked_to_scan(), is_named=False)
    return {
        "named": [name for name in names if name in scanner.files or (root / name).is_dir()],
        "files": dict(sorted(scanner.files.items())),
        "folders": folders,
        "unlisted": sorted(scanner.unlisted),
        "private": sorted(scanner.private),
        "skipped": sorted(scanner.skipped),
        "secret_lines": scanner.secret_lines,
    }


class _InputScanner:
    """Fingerprints the files that git does not track, breadth first, until a limit is reached."""

    def __init__(
        self, code: Code, outputs: Iterable[str], secret_files: Iterable[str], known: Sequence[str]
    ) -> None:
        self.root = Path(code["root"])
        self.files: dict[str, Fingerprint] = {}
        self.listings: dict[str, list[str]] = {}
        self.unlisted: set[str] = set()  # Folders with too many files.
        self.private: set[str] = set()
        self.skipped: set[str] = set()  # Logs, environments and hidden folders in named ones.
        self.secret_lines: dict[str, int] = {}
        self._known_secrets = known
        self._secret_files = {self.name_of(Path(path)) for path in secret_files}
        self._excluded = {*(code["changes"] or {"files": {}})["files"], *code.get("left_out", {})}
        self._excluded |= {self.name_of(Path(path)) for path in outputs if path}
        self._untracked: set[str] | None = None  # None if there is no commit.
        if code["commit"]:  # This lists ignored files too, and a wholly untracked folder once.
            names = project.list_git_files(code, "ls-files", "-z", "--others", "--directory")
            self._untracked = {name.removesuffix("/") for name in names or ()}
            if names is None:
                self.unlisted.add(".")
        self._visited: set[tuple[int, int]] = set()
        self._hashed_files = self._hashed_bytes = self._entries = 0

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def may_be_untracked(self, name: str) -> bool:
        """Return whether a path that the command names may hold something that is not committed."""
        path = self.root / name
        if name == "." or is_home_or_above(path):
            return False
        return self._is_untracked(name) or path.is_dir()

    def _is_untracked(self, name: str) -> bool:
        if self._untracked is None or name.startswith("/"):
            return True
        if not self._untracked.isdisjoint(_with_parents(name)):
            return True
        return os.path.realpath(self.root / name) != str(self.root / name)  # It is behind a link.

    def untracked_to_scan(self) -> list[str]:
        """Return the project's untracked files and folders, without those in crowded folders."""
        if self._untracked is None:
            is_shared = is_home_or_above(self.root) or project.SYSTEM_PATH.fullmatch(str(self.root))
            return [] if is_shared else ["."]
        by_folder = collections.defaultdict(list)
        for name in self._untracked:
            by_folder[name.rpartition("/")[0]].append(name)
        found, room = [], _MOST_FILES
        for folder, names in sorted(by_folder.items(), key=lambda item: (len(item[1]), item[0])):
            if folder and any(map(self._is_excluded, _with_parents(folder))):
                continue
            if len(names) > min(MOST_IN_FOLDER, room):
                self.unlisted.add(folder or ".")
            else:
                found += names
            room -= len(names)
        return sorted(name for name in found if not self._is_excluded(name))

    def _is_excluded(self, name: str) -> bool:
        return project.is_not_a_run_input(self.root / name)

    def walk(self, tops: Sequence[str], is_named: bool) -> None:
        waiting = collections.deque((top, top) for top in tops)
        while waiting:
            name, top = waiting.popleft()
            if name in self.files or name in self._excluded:
                continue
            if secrets.is_secret_file(name) or name in self._secret_files:
                if self.may_be_untracked(name):
                    self.private.add(name)
                continue
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self.root, name))  # noqa: PTH116, PTH118 (a Path costs more)
                if stat.S_ISDIR(status.st_mode):
                    entries = self._list_folder(name, top, status, len(waiting), is_named)
                    waiting += ((entry, top) for entry in entries)
                elif stat.S_ISREG(status.st_mode) and self._is_untracked(name):
                    self.add_file(name, status)

    def _list_folder(
        self, name: str, top: str, status: os.stat_result, waiting: int, is_named: bool
    ) -> list[str]:
        if (status.st_dev, status.st_ino) in self._visited:
            return []
        room = _MOST_FILES - len(self.files) - waiting
        if len(self._visited) >= _MOST_FOLDERS or room <= 0 or self._entries >= _MOST_ENTRIES:
            self.unlisted.add(top)
            return []
        self._visited.add((status.st_dev, status.st_ino))
        entries = _first_entries(self.root / name)
        self._entries += len(entries)
        if name != "." and not project.FOREIGN_FOLDER_MARKERS.isdisjoint(entries):
            if is_named:
                self.skipped.add(name)
            return []
        if len(entries) > min(MOST_IN_FOLDER, room):
            self.unlisted.add(name if len(entries) > MOST_IN_FOLDER else top)
            return []
        prefix = "" if name == "." else f"{name}/"
        self.listings[name] = _possible_inputs(self.root / name, entries)
        found = [prefix + entry for entry in self.listings[name]]
        if not is_named:
            return found
        for entry in sorted({*entries} - {*self.listings[name]}):
            if re.fullmatch(_LITTER, entry) or not self.may_be_untracked(prefix + entry):
                continue
            # A checkpoint's .metadata and a zarr array's .zarray are part of the data.
            if entry.startswith(".") and (self.root / name / entry).is_file():
                found.append(prefix + entry)
            else:
                self.skipped.add(prefix + entry)
        return found

    def add_file(self, name: str, status: os.stat_result | None = None) -> None:
        with contextlib.suppress(OSError):
            status = status or (self.root / name).stat()
            self.files[name] = {"size": status.st_size, "mtime": status.st_mtime}
            room = min(_LARGEST_HASHED, _MOST_HASHED_BYTES - self._hashed_bytes)
            if status.st_size > room or self._hashed_files >= _MOST_HASHED:
                return
            self._hashed_files += 1
            self._hashed_bytes += status.st_size
            content = (self.root / name).read_bytes()
            self.files[name]["sha256"] = hashlib.sha256(content).hexdigest()
            held = [secret for secret in self._known_secrets if os.fsencode(secret) in content]
            if held and (finding := secrets.find_known_secret(os.fsdecode(content), held)):
                self.secret_lines[name] = finding.line


def _with_parents(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("/"), "{}/{}".format)


def _first_entries(folder: Path) -> list[str]:
    with os.scandir(folder) as listing:
        return [entry.name for entry in itertools.islice(listing, MOST_IN_FOLDER + 1)]


def _possible_inputs(folder: Path, entries: Sequence[str]) -> list[str]:
    return [name for name in sorted(entries) if not project.is_not_a_run_input(folder / name)]


def drop_rewritten_inputs(inputs: Inputs, root: str, started: float) -> Inputs:
    """Return a run's recorded input files, without those that changed while it was running."""
    files = dict(inputs["files"])
    for name, fingerprint in inputs["files"].items():
        with contextlib.suppress(OSError):
            modified = os.stat(os.path.join(root, name)).st_mtime  # noqa: PTH116, PTH118 (a Path costs more)
            if modified != fingerprint["mtime"] or started <= modified <= time.time():
                del files[name]
    # The run may have read those that its command names, so their names are kept.
    rewritten = [name for name in inputs["named"] if name in inputs["files"] and name not in files]
    return inputs | {"files": files, "rewritten": rewritten}


def describe_file_change(recorded: Fingerprint, path: Path) -> str | None:
    """Say how a file differs from its recorded size, time or hash, as in "is missing", or None."""
    if not os.path.isfile(path):  # noqa: PTH113 (any text)
        return "is missing"
    if not os.access(path, os.R_OK):
        return "cannot be read"
    status = path.stat()
    if status.st_size != recorded["size"]:
        return f"has changed: it had {recorded['size']:,} bytes, and has {status.st_size:,}"
    if "sha256" in recorded:
        return None if sha256_of(path) == recorded["sha256"] else "has changed"
    is_as_old = status.st_mtime // 1 == recorded["mtime"] // 1  # Copies keep whole seconds.
    return None if is_as_old else "may have changed: it has the same size, but another time"


def input_differences(inputs: Inputs, locate: Callable[[str], Path]) -> list[str]:
    """List the input files changed, missing or new since a run. `locate` gives their paths."""
    lines = []
    for name in sorted(inputs["files"], key=lambda name: not is_input_in_command(inputs, name)):
        if change := describe_file_change(inputs["files"][name], locate(name)):
            lines.append(f"{name} {change}")
    for folder, recorded in inputs["folders"].items():
        with contextlib.suppress(OSError):
            present = _possible_inputs(locate(folder), _first_entries(locate(folder)))
            lines += [f"{folder}/{name} is new" for name in present if name not in recorded]
    compared = {*inputs["files"], *inputs["folders"], *inputs.get("rewritten", ())}
    for name in dict.fromkeys([*inputs["unlisted"], *inputs["named"]]):
        if name not in compared and not os.path.exists(locate(name)):  # noqa: PTH110 (any text)
            lines.append(f"{name} is missing")
    return lines


def is_input_in_command(inputs: Inputs, name: str) -> bool:
    """Return whether the run's command named this input, or a folder above it."""
    return any(name == named or name.startswith(f"{named}/") for named in inputs.get("named", ()))
