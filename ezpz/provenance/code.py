"""The user's code at the time of a launch: a commit, and what had not been committed."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.git import git, names_in
from ezpz.cluster.private_files import is_home_or_above, kept_private
from ezpz.cluster.secrecy import (
    find_known,
    find_named,
    is_secret_file,
    known_secrets,
    secret_values,
)
from ezpz.images.checkout import find_root, importable_files

MAX_CHANGES_BYTES = 1 << 20
PRIVATE, HOLDS_SECRET = "private", "holds a secret"
"""Why a record goes without a file's text."""

# Not .json or .txt, which is what runs leave behind.
_SUFFIXES = (
    *(".py", ".pyi", ".sh", ".toml", ".yml", ".yaml", ".cfg", ".ini"),
    *(".c", ".cc", ".cpp", ".cu", ".h", ".hpp", "ezpz.lock"),
)
SOURCE = re.compile(rf".*({'|'.join(map(re.escape, _SUFFIXES))})")
_LEFT_OUT = re.compile(r"(.*?/)??((outputs|logs|wandb|mlruns|\.?venv|site-packages)/|\.ezpz-)")
_LARGEST_SETTINGS = 64 << 10
# Whatever the user's settings are, `git apply` must be able to read it.
_DIFF = (
    *("diff", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3", "--ignore-submodules", "HEAD"),
)


def describe_code(
    cwd: Path, command: Sequence[str], exports: Mapping[str, str] = {}, root: Path | None = None
) -> dict[str, Any]:
    """Texts are file names' encoding, so that any bytes survive JSON.

    `root` is for someone else's folder, where git would run what its settings say.
    """
    top, commit = (None, None) if root else _find_commit(cwd)
    project = find_root(cwd)
    root = root or top or project or cwd
    env = {**os.environ, **exports}
    named = _names_of(root, cwd, (v for w in command[:200] for v in (w, w.partition("=")[2])))
    named = [name for name in named if SOURCE.fullmatch(name) or _is_settings(root / name)]
    changed = names_in(git(root, *_DIFF, "--name-only", "-z")) if commit else []
    found = _untracked(root, named) if commit else _beside(root, named, project == root)
    new = sorted({name for name in found or () if not _is_left_out(root, name)})

    private = kept_private(root, [*new, *changed]) | set(filter(is_secret_file, [*new, *changed]))
    private |= {*_names_of(root, cwd, secret_values(env, command))} & {*new, *changed}
    left_out, known = dict.fromkeys(sorted(private), PRIVATE), known_secrets(env, command)
    changes = None
    if found is not None and (patch := _patch(root, changed, left_out, known)) is not None:
        files = _read_files(root, new, MAX_CHANGES_BYTES - len(patch), left_out, known)
        changes = None if files is None else {"patch": patch, "files": files}
    code = {"root": str(root), "commit": commit, "changes": changes, "left_out": left_out}
    return code | {"secret_lines": _secret_lines(root, left_out, known)}


def _secret_lines(root: Path, left_out: dict[str, str], known: Sequence[str]) -> dict[str, int]:
    """The export may be typed in a shell that does not know these values."""
    lines = {}
    for name in (name for name, why in left_out.items() if why == HOLDS_SECRET):
        with contextlib.suppress(OSError):
            if finding := find_known(os.fsdecode((root / name).read_bytes()), known):
                lines[name] = finding.line
    return lines


def _is_settings(file: Path) -> bool:
    """A larger one is data."""
    return file.suffix == ".json" and file.stat().st_size <= _LARGEST_SETTINGS


def _is_left_out(root: Path, name: str) -> bool:
    """A package may well be named `logs`."""
    found = _LEFT_OUT.match(name)
    return found is not None and not (root / found[0] / "__init__.py").exists()


def _find_commit(cwd: Path) -> tuple[Path | None, str | None]:
    """A home that is a repository holds dotfiles, and is not the project."""
    if not (head := git(cwd, "rev-parse", "--show-toplevel", "HEAD")):
        return None, None
    top, _, commit = os.fsdecode(head).rstrip("\n").rpartition("\n")
    return (None, None) if is_home_or_above(Path(top)) else (Path(top), commit)


def _names_of(root: Path, cwd: Path, words: Iterable[str]) -> list[str]:
    files = (cwd / word for word in words if os.path.isfile(cwd / word))  # noqa: PTH113 (any text)
    names = (os.path.relpath(file, root) for file in files)
    return [name for name in names if not name.startswith("../")]


def _untracked(root: Path, named: Sequence[str]) -> list[str] | None:
    if (listing := git(root, "ls-files", "-z", "--others", "--exclude-standard")) is None:
        return None
    return [name for name in names_in(listing) if name.endswith(_SUFFIXES) or name in named]


def _beside(root: Path, named: Sequence[str], is_project: bool) -> list[str]:
    """With no commit: the command's scripts, their neighbours, and a project's code."""
    folders = {Path(name).parent for name in named if name.endswith(".py")}
    files = [file for folder in folders for file in (root / folder).glob("*.py")]
    if is_project:
        files += [*root.glob("ezpz.*"), *importable_files(root).values()]
    names = (os.path.relpath(file, root) for file in files if file.name.endswith(_SUFFIXES))
    return [*named, *(name for name in names if not name.startswith("../"))]


def _patch(
    root: Path, changed: Sequence[str], left_out: dict[str, str], known: Sequence[str]
) -> str | None:
    """Return None if it is too large. Files whose changes show a secret are added to `left_out`."""

    def diff(*paths: str) -> str | None:
        text = git(root, *_DIFF, "--", *paths)
        return None if text is None or len(text) > MAX_CHANGES_BYTES else os.fsdecode(text)

    def of_the_rest() -> str | None:
        return diff(".", *(f":(exclude,literal){name}" for name in changed if name in left_out))

    patch = of_the_rest() if changed else ""
    if not patch or not (find_known(patch, known) or find_named(patch, "")):
        return patch
    for name in (name for name in changed if name not in left_out):
        own = diff(f":(literal){name}") or ""
        if find_known(own, known) or find_named(own, name):
            left_out[name] = HOLDS_SECRET
    return of_the_rest()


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
        if find_known(text, known) or find_named(text, name):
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


def summarize(code: dict[str, Any]) -> dict[str, str]:
    changes = code["changes"]
    if "summary" in code:  # An archive's, whose folder has the changes.
        state = str(code["summary"])
    elif changes is None:
        state = "too large to keep"
    elif changes["patch"] or changes["files"]:
        state = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:12]
    else:
        state = "none"
    return {"git commit": code["commit"] or "none", "uncommitted changes": state}
