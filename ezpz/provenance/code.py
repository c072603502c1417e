"""The user's code at the time of a launch: a commit, and what had not been committed."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.secrecy import (
    MOST_LINES_BELOW,
    find_known,
    find_named,
    has_token,
    is_secret_file,
    known_secrets,
    secret_files,
)
from ezpz.common.commands import run_git, split_git_names
from ezpz.common.files import owner_only_files
from ezpz.images.project.code import (
    find_checkout,
    list_files,
    names_of,
    repositories,
    uncommitted_code,
)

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
    changed = list_files(code, *_DIFF, "--name-only", "-z")
    found = uncommitted_code(code, cwd, command)
    new = found or []

    unstored = [*new, *(changed or ())]
    private = owner_only_files(root, unstored) | set(filter(is_secret_file, unstored))
    private |= {*names_of(root, cwd, secret_files(env, command))} & {*unstored}
    left_out, known = dict.fromkeys(sorted(private), PRIVATE), known_secrets(env, command)
    changes = None
    patch = None if found is None or changed is None else _patch(code, changed, left_out, known)
    if patch is not None:
        files = _read_files(root, new, MAX_CHANGES_BYTES - len(patch), left_out, known)
        changes = None if files is None else {"patch": patch, "files": files}
    code |= {"changes": changes, "left_out": left_out}
    return code | {"secret_lines": _secret_lines(code, known)}


def _prefix_of(code: dict[str, Any], name: str) -> str:
    return max(filter(name.startswith, repositories(code)), key=len, default="")


def as_committed(code: dict[str, Any], name: str) -> bytes:
    if not code["commit"]:
        return b""
    prefix = _prefix_of(code, name)
    blob = f"{repositories(code)[prefix]}:{name.removeprefix(prefix)}"
    return run_git(Path(code["root"], prefix), "cat-file", "blob", blob) or b""


def _secret_lines(code: dict[str, Any], known: Sequence[str]) -> dict[str, int]:
    """Find the known values now, since the export may be typed in a shell that lacks them."""
    lines = {}
    patterns = os.fsencode("\n".join(max(secret.splitlines(), key=len) for secret in known))
    for prefix in repositories(code) if known else ():
        search = ("grep", "--no-color", "--no-recurse-submodules", "-lzFf", "-", "HEAD")
        for found in split_git_names(run_git(Path(code["root"], prefix), *search, given=patterns)):
            name = prefix + found.removeprefix("HEAD:")
            if finding := find_known(os.fsdecode(as_committed(code, name)), known):
                lines[name] = finding.line
    for name in (name for name, why in code["left_out"].items() if why == HOLDS_SECRET):
        with contextlib.suppress(OSError):
            if finding := find_known(os.fsdecode(Path(code["root"], name).read_bytes()), known):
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
    for prefix in repositories(code):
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
    return bool(find_known(text, known) or find_named(text, name) or has_token(text))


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
    commits = {f"submodule {path}": one for path, one in code.get("submodules", {}).items()}
    return {"git commit": code["commit"] or "none", **commits, "uncommitted changes": state}
