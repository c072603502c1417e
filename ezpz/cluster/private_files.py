"""Tells which files their owner keeps from other people."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

_OTHERS_READ, _OTHERS_ENTER = 0o044, 0o011
_MOST_LOOKED_AT = 50


def is_home_or_above(folder: Path) -> bool:
    return Path(os.path.expanduser("~")).resolve().is_relative_to(folder)  # noqa: PTH111 (never raises)


def kept_private(root: Path, names: Iterable[str]) -> set[str]:
    """Return those that nobody else can read. Under umask 077 that is all, and means nothing."""
    names = list(names)
    closed = {name for name in names if _is_closed(root, name)}
    return closed if closed and (len(closed) < len(names) or _has_open_file(root)) else set()


def _is_closed(root: Path, name: str) -> bool:
    with contextlib.suppress(OSError):
        folders = (root / folder for folder in Path(name).parents[:-1])
        is_shut_in = not name.startswith("/") and any(
            not folder.stat().st_mode & _OTHERS_ENTER for folder in folders
        )
        return is_shut_in or not (root / name).stat().st_mode & _OTHERS_READ
    return False


def _has_open_file(root: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(root) as listing:
        files = (entry for entry in itertools.islice(listing, _MOST_LOOKED_AT) if entry.is_file())
        return any(file.stat().st_mode & _OTHERS_READ for file in files)
    return False
