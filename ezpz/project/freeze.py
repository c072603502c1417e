"""Chooses the files that `--freeze` copies into an image, which may well be published."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.common import secrets
from ezpz.common.commands import run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above, owner_only_files
from ezpz.project.code import PROJECT_FILE, importable_files, matches_path_pattern

_CODE = (".py", ".pyi", ".so")  # Kept even if git ignores them, as it does a built `_version.py`.
_CHARACTERS_AT_ONCE = 16 << 20


class FilesFrozenInImage(NamedTuple):
    """The project's files that `--freeze` copies into an image, and those that it leaves out."""

    files: dict[Path, Path]  # By their paths in the image.
    left_out: list[str]


def choose_files_to_freeze(
    root: Path, asked_for: Sequence[str], env: Mapping[str, str] = os.environ
) -> FilesFrozenInImage:
    """Choose which of a project's files `ezpz image build --freeze` copies into the image.

    Unless it is `asked_for`, a private or ignored file is left out, and one with a secret refused.
    """
    found = importable_files(root)
    names = {os.path.relpath(file, root): inside for inside, file in found.items()}
    unasked = [k for k in names if not any(matches_path_pattern(k, one) for one in asked_for)]
    left_out = owner_only_files(root, unasked) | set(filter(secrets.is_secret_file, unasked))
    left_out |= {name for name in _ignored(root, unasked) if not name.endswith(_CODE)}
    known = secrets.collect_secret_values(env)
    for name in unasked if known else ():
        if name not in left_out and (finding := _find_secret(root / name, known)):
            raise EzpzError(
                f"{name}:{finding.line} holds {finding.what}, which --freeze would put in the "
                f"image; remove it, or list the file under freeze_also in {PROJECT_FILE}"
            )
    kept = {inside: found[inside] for name, inside in names.items() if name not in left_out}
    return FilesFrozenInImage(kept, sorted(left_out))


def _find_secret(file: Path, known: Collection[str]) -> secrets.SecretFinding | None:
    """Search a file of any size, in pieces that overlap by the longest secret."""
    overlap, text, lines_before = max(map(len, known)), "", 0
    with file.open(encoding="utf-8", errors="replace") as stream:
        while piece := stream.read(_CHARACTERS_AT_ONCE):
            lines_before += text[:-overlap].count("\n")
            text = text[-overlap:] + piece
            if finding := secrets.find_known_secret(text, known):
                return finding._replace(line=lines_before + finding.line)
    return None


def _ignored(root: Path, names: Sequence[str]) -> list[str]:
    top = run_git(root, "rev-parse", "--show-toplevel")
    if not top or is_home_or_above(Path(os.fsdecode(top[:-1]))):
        return []  # A repository of dotfiles ignores everything else.
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = {name.rstrip("/") for name in split_git_names(run_git(root, "ls-files", *options))}
    return [name for name in names if ignored & {name, *map(str, Path(name).parents[:-1])}]
