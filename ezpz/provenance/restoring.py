"""Writes a record's code back into a folder."""

import os
import subprocess
from pathlib import Path
from typing import Any

from ezpz.common.commands import find_program, run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.images.project.code import repositories
from ezpz.provenance.code import MAX_CHANGES_BYTES

# As a repository of its own, or git would apply it to one that the folder lies in.
_APPLY = ("--git-dir=/dev/null", "apply", "--whitespace=nowarn")


def restore_code(code: dict[str, Any], target: Path) -> list[str]:
    """`target` is a new folder. Return the committed files that were changed."""
    if (changes := code["changes"]) is None:
        raise EzpzError(
            f"the run's uncommitted changes were over {MAX_CHANGES_BYTES >> 20} MiB, or git could "
            "not list them, so its record lacks them; commit them and run again, or export the "
            "image alone"
        )
    target.mkdir()
    for prefix, commit in repositories(code).items():
        if not (target / prefix).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's submodule {prefix!r} leads out of its folder; check it")
        _check_out(Path(code["root"], prefix), commit, target / prefix, target.with_name("index"))
    changed = []
    if patch := os.fsencode(changes["patch"]):
        counts = split_git_names(run_git(target, *_APPLY, "--numstat", "-z", given=patch))
        changed = [row.split("\t", 2)[-1] for row in counts]
        if run_git(target, *_APPLY, given=patch) is None:
            raise EzpzError("the record's changes do not apply to its commit; check the record")
    for name, file in changes["files"].items():
        if not (path := target / name).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's file {name!r} leads out of its folder; check the record")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(file["text"]))
        path.chmod(0o755 if file["is_executable"] else 0o644)
    return changed


def _check_out(root: Path, commit: str, target: Path, index: Path) -> None:
    """Not `git archive`, which leaves out and rewrites what .gitattributes tells it to."""
    env = {**os.environ, "GIT_INDEX_FILE": str(index)}
    program = [find_program("git") or "git", "-C", str(root)]
    for step in (
        ["read-tree", "--end-of-options", commit],
        ["checkout-index", "--all", f"--prefix={target}/"],
    ):
        if (
            not root.is_dir()
            or subprocess.run([*program, *step], env=env, capture_output=True).returncode
        ):
            raise EzpzError(
                f"commit {commit[:12]} is not in {root}; put the checkout back, or fetch the commit"
            )
