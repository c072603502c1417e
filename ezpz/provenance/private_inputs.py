"""Tells the files that an author keeps from a reader from those that only have such a mode."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from ezpz.cluster.secret_names import secrecy_of
from ezpz.common.files import owner_only_files
from ezpz.launch.planning.data import paths_in
from ezpz.provenance.inputs import paths_named
from ezpz.provenance.record import Record

# Their libraries write them through a temporary file, whose mode is 0600.
_ALWAYS_CLOSED = (".safetensors", ".arrow")
_LARGEST_SECRET_FILE, _LONGEST_SECRET = 64 << 10, 300


def private_among(record: Record, names: Collection[str], with_inputs: bool) -> set[str]:
    """Return those that only their owner can read, except the data that the command names."""
    root = Path(record["code"]["root"])
    private = owner_only_files(root, names)
    if not (private and with_inputs):
        return private
    words = [*record["command"], *(f"{k}={v}" for k, v in record["exports"].items())]
    here = Path(record["directory"])
    suspects = set(_under_secret_names(words, here))
    for named in paths_named([*words, *record["binds"]], here):
        inside = {name for name in private if (root / name).is_relative_to(named)}
        if named.is_file():
            if named.suffix in _ALWAYS_CLOSED or not _may_be_secret(named, named in suspects):
                private -= inside
        elif not root.is_relative_to(named):
            # A folder that is closed as a whole singles out none of its files.
            files = [path for name in names if (path := root / name).is_relative_to(named)]
            closed = owner_only_files(named, [str(file.relative_to(named)) for file in files])
            for name in inside:
                file = root / name
                is_singled_out = str(file.relative_to(named)) in closed
                if file.suffix in _ALWAYS_CLOSED or not (
                    is_singled_out or _may_be_secret(file, named in suspects)
                ):
                    private.remove(name)
    return private


def _under_secret_names(words: list[str], here: Path) -> Iterator[Path]:
    pairs = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    for name, value in pairs:
        if "=" not in name and secrecy_of(name):
            yield from paths_named([str(path) for path in paths_in(value, here)], here)


def _may_be_secret(file: Path, is_given_as_one: bool) -> bool:
    """Whether it is small, and either named like a secret or no more than a line of text."""
    with contextlib.suppress(OSError):
        if file.stat().st_size > _LARGEST_SECRET_FILE:
            return False
        content = file.read_bytes().strip()
        is_a_line = len(content) <= _LONGEST_SECRET and b"\n" not in content
        return bool(is_given_as_one or is_a_line or secrecy_of(file.name))
    return True
