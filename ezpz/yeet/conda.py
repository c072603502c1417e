"""The files into which conda wrote an environment's path when it installed them."""

import contextlib
import mmap
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ezpz.text import InputError, LimitError, read_json

# A package is built under a path this long, so its binaries have room for any other as long.
_PLACEHOLDER_BYTES = 255


def files_with_prefix(root: Path) -> set[Path]:
    """Never a file behind a link, which could lead out of the folder."""
    real = root.resolve()
    names = (name for record in root.glob("conda-meta/*.json") for name in _rewritten(record))
    inside = (name for name in names if not name.is_absolute())
    plain = (name for name in inside if (root / name).resolve() == real / name)
    return {root / name for name in plain if (root / name).is_file()}


def _rewritten(record: Path) -> Iterator[Path]:
    # A record in another form leaves its package as it is.
    try:
        content = read_json(record)
    except LimitError:
        raise
    except InputError:
        return
    with contextlib.suppress(LookupError, TypeError):
        for entry in content["paths_data"]["paths"]:
            # conda names the placeholder; mamba only shows that the file changed.
            digests = {entry[key] for key in ("sha256", "sha256_in_prefix") if key in entry}
            if "prefix_placeholder" in entry or len(digests) > 1:
                yield Path(entry["_path"])


def repoint_binary(file: Path, old: re.Pattern[bytes], new: bytes) -> None:
    """Rewrite each C string that holds the old path, within the zeros that conda padded it with."""
    status = file.stat()
    # macOS kills a program that no longer matches its signature.
    if len(new) > _PLACEHOLDER_BYTES or not status.st_size or sys.platform == "darwin":
        return
    file.chmod(0o600)
    with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as content:
        spans = [found.span() for found in re.finditer(old.pattern + rb"[^\0]*\0+", content)]
        for start, end in spans:
            string = old.sub(lambda _: new, content[start:end].rstrip(b"\0"))
            if len(string) < end - start:
                content[start:end] = string.ljust(end - start, b"\0")
    file.chmod(status.st_mode)
