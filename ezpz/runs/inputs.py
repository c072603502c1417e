"""The files that a run may have read and its record does not hold.

Their names are relative to the code's root, or absolute if they lie outside it.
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

from ezpz.common.arguments import paths_in_argument
from ezpz.common.commands import run_git, split_git_names
from ezpz.common.files import is_home_or_above, owner_only_files
from ezpz.common.secrets import (
    MOST_LINES_BELOW,
    collect_secret_values,
    contains_access_token,
    find_known_secret,
    find_secret_by_name,
    is_secret_file,
    paths_of_secret_files,
)
from ezpz.project.code import (
    FOREIGN_FOLDER_MARKERS,
    SYSTEM_PATH,
    files_named_under,
    find_checkout,
    is_excluded_from_inputs,
    is_results_folder,
    list_git_files,
    repository_commits,
    untracked_code_files,
)
from ezpz.store import sha256_of

# MERGED ezpz.provenance.code
# The user's code at the time of a launch: a commit, and what had not been committed.

MAX_CHANGES_BYTES = 1 << 20
PRIVATE, HOLDS_SECRET = "private", "holds a secret"
"""Why a record goes without a file's text."""

# Whatever the user's settings are, `git apply` must be able to read it.
_DIFF = (
    *("diff", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames"),
    *("--unified=3", "--ignore-submodules", "HEAD"),
)


def describe_code(
    cwd: Path, command: Sequence[str], exports: Mapping[str, str] = {}, root: Path | None = None
) -> dict[str, Any]:
    """Texts are file names' encoding, so that any bytes survive JSON.

    `root` is for someone else's folder, where git would run what its settings say.
    """
    code = find_checkout(cwd, root)
    root, env = Path(code["root"]), {**os.environ, **exports}
    changed = list_git_files(code, *_DIFF, "--name-only", "-z")
    found = untracked_code_files(code, cwd, command)
    new = found or []

    unstored = [*new, *(changed or ())]
    private = owner_only_files(root, unstored) | set(filter(is_secret_file, unstored))
    private |= {*files_named_under(root, cwd, paths_of_secret_files(env, command))} & {*unstored}
    left_out, known = dict.fromkeys(sorted(private), PRIVATE), collect_secret_values(env, command)
    changes = None
    patch = None if found is None or changed is None else _patch(code, changed, left_out, known)
    if patch is not None:
        files = _read_files(root, new, MAX_CHANGES_BYTES - len(patch), left_out, known)
        changes = None if files is None else {"patch": patch, "files": files}
    code |= {"changes": changes, "left_out": left_out}
    return code | {"secret_lines": _secret_lines(code, known)}


def _prefix_of(code: dict[str, Any], name: str) -> str:
    return max(filter(name.startswith, repository_commits(code)), key=len, default="")


def as_committed(code: dict[str, Any], name: str) -> bytes:
    if not code["commit"]:
        return b""
    prefix = _prefix_of(code, name)
    blob = f"{repository_commits(code)[prefix]}:{name.removeprefix(prefix)}"
    return run_git(Path(code["root"], prefix), "cat-file", "blob", blob) or b""


def _secret_lines(code: dict[str, Any], known: Sequence[str]) -> dict[str, int]:
    """Find the known values now, since the export may be typed in a shell that lacks them."""
    lines = {}
    patterns = os.fsencode("\n".join(max(secret.splitlines(), key=len) for secret in known))
    for prefix in repository_commits(code) if known else ():
        search = ("grep", "--no-color", "--no-recurse-submodules", "-lzFf", "-", "HEAD")
        for found in split_git_names(run_git(Path(code["root"], prefix), *search, given=patterns)):
            name = prefix + found.removeprefix("HEAD:")
            if finding := find_known_secret(os.fsdecode(as_committed(code, name)), known):
                lines[name] = finding.line
    for name in (name for name, why in code["left_out"].items() if why == HOLDS_SECRET):
        with contextlib.suppress(OSError):
            if finding := find_known_secret(
                os.fsdecode(Path(code["root"], name).read_bytes()), known
            ):
                lines[name] = finding.line
    return lines


def _diff(code: dict[str, Any], prefix: str, paths: Iterable[str], *options: str) -> str | None:
    prefixes = (f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}")
    text = run_git(Path(code["root"], prefix), *_DIFF, *prefixes, *options, "--", *paths)
    return None if text is None else os.fsdecode(text)


def _patch(
    code: dict[str, Any], changed: Sequence[str], left_out: dict[str, str], known: Sequence[str]
) -> str | None:
    """Return None if it is too large. Files whose changes show a secret are added to `left_out`."""
    patch = ""
    for prefix in repository_commits(code):
        own = [name.removeprefix(prefix) for name in changed if _prefix_of(code, name) == prefix]
        part = _patch_of_one(code, prefix, own, left_out, known) if own else ""
        if part is None or len(patch := patch + part) > MAX_CHANGES_BYTES:
            return None
    return patch


def _patch_of_one(
    code: dict[str, Any],
    prefix: str,
    changed: Sequence[str],
    left_out: dict[str, str],
    known: Sequence[str],
) -> str | None:
    def the_rest() -> list[str]:
        return [".", *(f":(exclude,literal){one}" for one in changed if prefix + one in left_out)]

    def shows_secret(paths: Sequence[str], name: str) -> bool:
        """A secret's name may stand far above it, and the signs of a diff would part the two."""
        rows = (_diff(code, prefix, paths, "--text", f"--unified={MOST_LINES_BELOW}") or "").split(
            "\n"
        )
        sides = ("\n".join(row[1:] for row in rows if row[:1] != other) for other in "+-")
        return any(_holds_secret(text, name, known) for text in sides)

    patch = _diff(code, prefix, the_rest())
    if not patch or len(patch) > MAX_CHANGES_BYTES or not shows_secret(the_rest(), ""):
        return patch
    for name in changed:
        if prefix + name not in left_out and shows_secret([f":(literal){name}"], name):
            left_out[prefix + name] = HOLDS_SECRET
    return _diff(code, prefix, the_rest())


def _holds_secret(text: str, name: str, known: Sequence[str]) -> bool:
    text = text.replace("\0", "")  # Then UTF-16 reads like the rest.
    return bool(
        find_known_secret(text, known)
        or find_secret_by_name(text, name)
        or contains_access_token(text)
    )


def _read_files(
    root: Path, names: Sequence[str], room: int, left_out: dict[str, str], known: Sequence[str]
) -> dict[str, Any] | None:
    files = {}
    for name in (name for name in names if name not in left_out):
        try:
            status = (root / name).stat()
            if (room := room - status.st_size) < 0:
                return None
            text = os.fsdecode((root / name).read_bytes())
        except OSError:
            continue
        if _holds_secret(text, name, known):
            left_out[name] = HOLDS_SECRET
        else:
            files[name] = {"text": text, "is_executable": bool(status.st_mode & 0o100)}
    return files


def changed_files(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the files whose uncommitted changes differ."""

    def by_file(code: dict[str, Any]) -> dict[str, Any]:
        changes = code["changes"] or {"patch": "", "files": {}}
        parts = re.split(
            r"^diff --git (?:\"?a/.*) \"?b/(.*)\n", changes["patch"], flags=re.MULTILINE
        )
        return {**dict(zip(parts[1::2], parts[2::2], strict=True)), **changes["files"]}

    then, now = by_file(old), by_file(new)
    return sorted(name for name in {*then, *now} if then.get(name) != now.get(name))


def summarize_code(code: dict[str, Any]) -> dict[str, str]:
    changes = code["changes"]
    if "summary" in code:  # An archive's, whose folder has the changes.
        state = str(code["summary"])
    elif changes is None:
        state = "too large to keep"
    elif changes["patch"] or changes["files"]:
        state = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:12]
    else:
        state = "none"
    commits = {f"submodule {path}": one for path, one in code.get("submodules", {}).items()}
    return {"git commit": code["commit"] or "none", **commits, "uncommitted changes": state}


# MERGED ezpz.provenance.inputs
# The files that a run may have read and its record does not hold.
#
# Their names are relative to the code's root, or absolute if they lie outside it.

Inputs = dict[str, Any]
Fingerprint = dict[str, Any]

# On Lustre each file costs a round trip, and a launch must not wait for a data set.
MOST_IN_FOLDER = 1000
_MOST_FILES, _MOST_FOLDERS, _MOST_HASHED = 1500, 100, 300
_LARGEST_HASHED, _MOST_HASHED_BYTES = 16 << 20, 48 << 20
_MOST_ENTRIES, _MOST_WORDS = 10_000, 200

_LITTER = re.compile(r"\.(git|cache|DS_Store|nfs\w+|.*\.swp|ezpz-.*)|__pycache__|.*\.pyc")


def paths_named(words: Sequence[str], cwd: Path) -> list[Path]:
    paths = (
        os.path.normpath(path)
        for word in words[:_MOST_WORDS]
        for path in paths_in_argument(word, cwd)
    )
    wanted = (path for path in paths if not SYSTEM_PATH.fullmatch(path) and os.path.exists(path))  # noqa: PTH110 (any text)
    return [Path(path) for path in dict.fromkeys(wanted)]


def describe_inputs(
    code: dict[str, Any],
    named: Sequence[Path],
    ours: Collection[str],
    private: Collection[str] = (),
    known: Sequence[str] = (),
) -> Inputs:
    """`named` are the command's paths, and `ours` the files that the launch itself writes.

    `private` are files that were given as those of secrets, and `known` the run's secrets.
    """
    survey = _Survey(code, ours, private, known)
    for name, why in code.get("left_out", {}).items():
        if why == HOLDS_SECRET:
            survey.add_file(name)
    names = [name for name in map(survey.name_of, named) if survey.is_unstored(name)]
    names = [name for name in names if not is_results_folder(survey.root / name)]
    survey.walk(sorted(names, key=lambda name: (survey.root / name).is_dir()), are_named=True)
    folders = dict(survey.listings)  # So that a file that is added to a named one shows.
    survey.walk(survey.unstored_tops())
    return {
        "named": [name for name in names if name in survey.files or (survey.root / name).is_dir()],
        "files": dict(sorted(survey.files.items())),
        "folders": folders,
        "unlisted": sorted(survey.unlisted),
        "private": sorted(survey.private),
        "skipped": sorted(survey.skipped),
        "secret_lines": survey.secret_lines,
    }


class _Survey:
    """It goes breadth first, until its budget is spent."""

    def __init__(
        self,
        code: dict[str, Any],
        ours: Collection[str],
        private: Collection[str],
        known: Sequence[str],
    ) -> None:
        self.root = Path(code["root"])
        self.files: dict[str, Fingerprint] = {}
        self.listings: dict[str, list[str]] = {}
        self.unlisted: set[str] = set()
        self.private: set[str] = set()
        self.skipped: set[str] = set()
        """The logs, environments and hidden folders among what the command names."""
        self.secret_lines: dict[str, int] = {}
        self._known, self._given_as_secret = known, {self.name_of(Path(one)) for one in private}
        self._no_inputs = {*(code["changes"] or {"files": {}})["files"], *code.get("left_out", {})}
        self._no_inputs |= {self.name_of(Path(path)) for path in ours if path}
        self._tops: set[str] | None = None
        if code["commit"]:  # With what git ignores. A folder that has nothing tracked is one line.
            names = list_git_files(code, "ls-files", "-z", "--others", "--directory")
            self._tops = {name.removesuffix("/") for name in names or ()}
            if names is None:
                self.unlisted.add(".")
        self._folders: set[tuple[int, int]] = set()
        self._hashed = self._hashed_bytes = 0
        self._entries_left = _MOST_ENTRIES

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def is_unstored(self, name: str) -> bool:
        path = Path(name)
        if name == "." or is_home_or_above(self.root / path):
            return False
        if self._tops is None or path.is_absolute() or (self.root / path).is_dir():
            return True
        is_behind_link = os.path.realpath(self.root / path) != str(self.root / path)
        return is_behind_link or not self._tops.isdisjoint(map(str, (path, *path.parents)))

    def unstored_tops(self) -> list[str]:
        if self._tops is None:
            is_a_project = not (
                is_home_or_above(self.root) or SYSTEM_PATH.fullmatch(str(self.root))
            )
            return ["."] if is_a_project else []
        counts = collections.Counter(top.rpartition("/")[0] for top in self._tops)
        wanted = {folder for folder in counts if not self._is_in_no_input(folder)}
        room = _MOST_FILES
        for folder in sorted(wanted, key=lambda folder: (counts[folder], folder)):
            if counts[folder] > min(MOST_IN_FOLDER, room):
                wanted.remove(folder)
                self.unlisted.add(folder or ".")
            room -= counts[folder]
        if not wanted:
            return []
        tops = (top for top in self._tops if top.rpartition("/")[0] in wanted)
        return sorted(top for top in tops if not is_excluded_from_inputs(self.root / top))

    def _is_in_no_input(self, folder: str) -> bool:
        above = itertools.accumulate(folder.split("/"), lambda a, b: f"{a}/{b}") if folder else ()
        return any(is_excluded_from_inputs(self.root / name) for name in above)

    def walk(self, tops: Sequence[str], are_named: bool = False) -> None:
        waiting = collections.deque((top, top) for top in tops)
        while waiting:
            name, top = waiting.popleft()
            if name in self.files or name in self._no_inputs:
                continue
            if is_secret_file(name) or name in self._given_as_secret:
                if self._is_new(name):
                    self.private.add(name)
                continue
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self.root, name))  # noqa: PTH116, PTH118 (a Path costs more)
                if stat.S_ISDIR(status.st_mode):
                    entries = self._list(name, top, status, len(waiting), are_named)
                    waiting += ((entry, top) for entry in entries)
                elif stat.S_ISREG(status.st_mode) and self._is_new(name):
                    self.add_file(name, status)

    def _is_new(self, name: str) -> bool:
        """A named folder may hold committed files."""
        if self._tops is None or name.startswith("/"):
            return True
        above = itertools.accumulate(name.split("/"), lambda a, b: f"{a}/{b}")
        return not self._tops.isdisjoint(above) or self.is_unstored(name)

    def _list(
        self, name: str, top: str, status: os.stat_result, waiting: int, is_named: bool
    ) -> list[str]:
        if (identity := (status.st_dev, status.st_ino)) in self._folders:
            return []
        room = _MOST_FILES - len(self.files) - waiting
        if len(self._folders) >= _MOST_FOLDERS or room <= 0 or self._entries_left <= 0:
            self.unlisted.add(top)
            return []
        self._folders.add(identity)
        entries = _entries_of(self.root / name)
        self._entries_left -= len(entries)
        if name != "." and not FOREIGN_FOLDER_MARKERS.isdisjoint(entries):
            if is_named:
                self.skipped.add(name)
            return []
        if len(entries) > min(MOST_IN_FOLDER, room):
            self.unlisted.add(name if len(entries) > MOST_IN_FOLDER else top)
            return []
        prefix = "" if name == "." else f"{name}/"
        self.listings[name] = _of_interest(self.root / name, entries)
        found = [prefix + entry for entry in self.listings[name]]
        for entry in sorted({*entries} - {*self.listings[name]}) if is_named else ():
            if _LITTER.fullmatch(entry) or not self._is_new(prefix + entry):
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
            is_small = status.st_size <= min(
                _LARGEST_HASHED, _MOST_HASHED_BYTES - self._hashed_bytes
            )
            if is_small and self._hashed < _MOST_HASHED:
                self._hashed, self._hashed_bytes = (
                    self._hashed + 1,
                    self._hashed_bytes + status.st_size,
                )
                content = (self.root / name).read_bytes()
                self.files[name]["sha256"] = hashlib.sha256(content).hexdigest()
                held = [secret for secret in self._known if os.fsencode(secret) in content]
                if held and (finding := find_known_secret(os.fsdecode(content), held)):
                    self.secret_lines[name] = finding.line


def without_results(inputs: Inputs, root: str, started: float) -> Inputs:
    """Drop what the run itself wrote. It may have read those that its command names, too."""

    def is_untouched(name: str) -> bool:
        with contextlib.suppress(OSError):
            now = os.stat(os.path.join(root, name)).st_mtime  # noqa: PTH116, PTH118 (a Path costs more)
            return bool(now == inputs["files"][name]["mtime"] and not started <= now <= time.time())
        return True

    files = {name: then for name, then in inputs["files"].items() if is_untouched(name)}
    rewritten = [name for name in inputs["named"] if name in inputs["files"] and name not in files]
    return inputs | {"files": files, "rewritten": rewritten}


def how_it_differs(then: Fingerprint, path: Path) -> str | None:
    if not os.path.isfile(path):  # noqa: PTH113 (any text)
        return "is missing"
    if not os.access(path, os.R_OK):
        return "cannot be read"
    status = path.stat()
    if status.st_size != then["size"]:
        return f"has changed: it had {then['size']:,} bytes, and has {status.st_size:,}"
    if "sha256" in then:
        return None if sha256_of(path) == then["sha256"] else "has changed"
    is_as_old = status.st_mtime // 1 == then["mtime"] // 1  # Copies keep whole seconds.
    return None if is_as_old else "may have changed: it has the same size, but another time"


def input_differences(inputs: Inputs, find: Callable[[str], Path]) -> list[str]:
    """`find` tells where a recorded name is now."""
    by_interest = sorted(inputs["files"].items(), key=lambda item: not is_named(inputs, item[0]))
    found = [
        f"{name} {how}" for name, then in by_interest if (how := how_it_differs(then, find(name)))
    ]
    for folder, then in inputs["folders"].items():
        with contextlib.suppress(OSError):
            now = _of_interest(find(folder), _entries_of(find(folder)))
            found += [f"{folder}/{name} is new" for name in now if name not in then]
    compared = {*inputs["files"], *inputs["folders"], *inputs.get("rewritten", ())}
    others = dict.fromkeys([*inputs["unlisted"], *inputs["named"]])
    missing = (name for name in others if name not in compared and not os.path.exists(find(name)))  # noqa: PTH110 (any text)
    return found + [f"{name} is missing" for name in missing]


def _entries_of(folder: Path) -> list[str]:
    with os.scandir(folder) as listing:
        return [entry.name for entry in itertools.islice(listing, MOST_IN_FOLDER + 1)]


def _of_interest(folder: Path, entries: Sequence[str]) -> list[str]:
    return [name for name in sorted(entries) if not is_excluded_from_inputs(folder / name)]


def is_named(inputs: Inputs, name: str) -> bool:
    return any(name == named or name.startswith(f"{named}/") for named in inputs["named"])
