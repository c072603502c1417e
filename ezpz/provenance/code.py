"""The user's code at the time of a launch: a commit, and what had not been committed."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.programs import find_program
from ezpz.errors import EzpzError
from ezpz.images.checkout import find_root, importable_files

MAX_CHANGES_BYTES = 1 << 20

_GIT_SECONDS = 30
# Not .json or .txt, which is what runs leave behind, nor .env, which holds secrets.
SOURCE = re.compile(r".*\.(py|pyi|sh|toml|ya?ml|cfg|ini|c|cc|cpp|cu|h|hpp)|(.*/)?ezpz\.lock")
_LEFT_OUT = re.compile(
    r"(.*/)?(outputs|logs|wandb|mlruns|\.?venv|site-packages)/.*|(.*/)?\.(ezpz-|env\.).*"
)
# Whatever the user's settings are, `git apply` must be able to read it.
_DIFF = (
    *("diff", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3", "--ignore-submodules", "HEAD"),
    # A committed template may have been filled in with secrets.
    *("--", ":(exclude,glob)**/.env", ":(exclude,glob)**/.env.*"),
)


def _git(folder: Path, *arguments: str, limit: int = -1, given: bytes = b"") -> bytes | None:
    """Return at most `limit` bytes of its output, or None if it failed."""
    if not (git := find_program("git")):
        return None
    argv = [git, "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(argv, input=given, capture_output=True, timeout=_GIT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if result.returncode else result.stdout[:limit] if limit >= 0 else result.stdout


def describe_code(cwd: Path, command: Sequence[str]) -> dict[str, Any]:
    """Texts are file names' encoding, so that any bytes survive JSON."""
    head = _git(cwd, "rev-parse", "--show-toplevel", "HEAD")
    top, _, commit = os.fsdecode(head or b"").rstrip("\n").rpartition("\n")
    project = find_root(cwd)
    root = Path(top) if head else project or cwd
    named = [os.path.relpath(path, root) for path in _named_files(cwd, command)]
    named = [name for name in named if not name.startswith("../")]
    patch: bytes | None = b""
    if head:
        patch = _git(root, *_DIFF, limit=MAX_CHANGES_BYTES + 1)
        listing = _git(root, "ls-files", "-z", "--others", "--exclude-standard")
        names = os.fsdecode(listing or b"").split("\0")
        patch = None if listing is None else patch
    else:  # The scripts that the command names, the modules beside them, and a project's code.
        folders = {Path(name).parent for name in named if name.endswith(".py")}
        names = [
            *named,
            *(str(f.relative_to(root)) for d in folders for f in (root / d).glob("*.py")),
        ]
        if project:
            files_of_project = (*root.glob("ezpz.*"), *importable_files(root).values())
            names += [str(file.relative_to(root)) for file in files_of_project]
    wanted = (
        n for n in names if (n in named or SOURCE.fullmatch(n)) and not _LEFT_OUT.fullmatch(n)
    )
    files = None if patch is None else _read_files(root, wanted, MAX_CHANGES_BYTES - len(patch))
    changes = None if files is None else {"patch": os.fsdecode(patch or b""), "files": files}
    return {"root": str(root), "commit": commit or None, "changes": changes}


def _named_files(cwd: Path, command: Sequence[str]) -> list[Path]:
    values = (part for word in command[:200] for part in (word, word.partition("=")[2]))
    is_text = re.compile(rf"{SOURCE.pattern}|.*\.json").fullmatch
    return [cwd / value for value in values if is_text(value) and os.path.isfile(cwd / value)]  # noqa: PTH113


def _read_files(root: Path, names: Iterable[str], room: int) -> dict[str, Any] | None:
    files = {}
    for name in sorted({*names}):
        try:
            status = (root / name).stat()
            if (room := room - status.st_size) < 0:
                return None
            text = os.fsdecode((root / name).read_bytes())
        except OSError:
            continue
        files[name] = {"text": text, "is_executable": bool(status.st_mode & 0o100)}
    return files if room >= 0 else None


def summarize(code: dict[str, Any]) -> dict[str, str]:
    changes = code["changes"]
    if changes is None:
        state = "too large to keep"
    elif changes["patch"] or changes["files"]:
        state = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:12]
    else:
        state = "none"
    return {"git commit": code["commit"] or "none", "uncommitted changes": state}


def restore_code(code: dict[str, Any], target: Path) -> list[str]:
    """Write the code as it was into the new folder `target`. Return what is missing from it."""
    if (changes := code["changes"]) is None:
        raise EzpzError(
            f"the run's uncommitted changes were over {MAX_CHANGES_BYTES >> 20} MiB, so its record "
            "lacks them; commit them and run again, or export the image alone"
        )
    if commit := code["commit"]:
        root = Path(code["root"])
        _check_out(root, commit, target)
    else:
        target.mkdir()
    if changes["patch"]:
        # As a repository of its own, or git would apply it to one that the folder lies in.
        patch = ["--git-dir=/dev/null", "apply", "--whitespace=nowarn"]
        if _git(target, *patch, given=os.fsencode(changes["patch"])) is None:
            raise EzpzError("the record's changes do not apply to its commit; check the record")
    for name, file in changes["files"].items():
        if not (path := target / name).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's file {name!r} leads out of its folder; check the record")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(file["text"]))
        path.chmod(0o755 if file["is_executable"] else 0o644)
    return ["its git submodules"] if (target / ".gitmodules").exists() else []


def _check_out(root: Path, commit: str, target: Path) -> None:
    """Not `git archive`, which leaves out and rewrites what .gitattributes tells it to."""
    target.mkdir()
    env = {**os.environ, "GIT_INDEX_FILE": str(target.with_name("index"))}
    git = [find_program("git") or "git", "-C", str(root)]
    for step in (
        ["read-tree", "--end-of-options", commit],
        ["checkout-index", "--all", f"--prefix={target}/"],
    ):
        if (
            not root.is_dir()
            or subprocess.run([*git, *step], env=env, capture_output=True).returncode
        ):
            raise EzpzError(
                f"commit {commit[:12]} is not in {root}; put the checkout back, or fetch the commit"
            )
