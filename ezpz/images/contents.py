"""What is in a finished image, read back from its file."""

import contextlib
import hashlib
import json
import os
import re
import stat
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.files import shared_write, work_folder
from ezpz.common.text import read_json, read_text
from ezpz.sif import unsquashfs_command
from ezpz.store import SifImage, sha256_of

_MEMO_FORMAT = 1
# The engine's own metadata, and the files that it binds the node's over. The manual lists them.
_LEFT_OUT = re.compile(
    r"/(dev/.*|\.dockerenv|run/\.containerenv|etc/(hostname|hosts|resolv\.conf)"
    r"|\.singularity\.d/(labels\.json|Singularity|bootstrap_history.*))"
)
_DIST_INFO = re.compile(r"(?:.*-packages|/env|/ezpz)/([^/-]+)-([^/]+)\.dist-info")


class ImageContents(NamedTuple):
    entries: Mapping[str, str]
    """By path: the kind, the mode, and a file's SHA-256 or a link's target."""
    system_packages: Mapping[str, str]

    @property
    def digest(self) -> str:
        whole = hashlib.sha256()
        for path in sorted(self.entries, key=os.fsencode):
            whole.update(os.fsencode(f"{path}\0{self.entries[path]}\0"))
        return whole.hexdigest()

    @property
    def python_packages(self) -> dict[str, str]:
        # A project's packages, in /env, hide the image's.
        paths = sorted(self.entries, key=lambda path: (path.startswith("/env/"), path))
        return {found[1].lower(): found[2] for found in map(_DIST_INFO.fullmatch, paths) if found}


def read_image_contents(
    image: SifImage,
    cache: Path,
    scratch: Path,
    unsquashfs: Callable[[], str],
    trust_memo: bool = True,
) -> ImageContents:
    """It takes as long as unpacking the image, so the answer is kept."""
    memo = cache / "contents" / f"{image.sha256}-{_MEMO_FORMAT}.json"
    if trust_memo:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return ImageContents(*read_json(memo))
    with work_folder("builds", parent=scratch) as folder:
        argv = unsquashfs_command(unsquashfs(), image.path, str(folder / "root"))
        result = subprocess.run(argv, capture_output=True, errors="replace", umask=0)
        if result.returncode:
            cause = (result.stderr.strip().splitlines() or ["no message"])[0]
            raise EzpzError(
                f"cannot unpack {image.name} ({cause}); free some space in {scratch}, "
                "or copy or build the image again"
            )
        contents = read_tree(folder / "root")
    # The store may be read-only.
    with contextlib.suppress(OSError), shared_write(memo, top=cache.parent) as partial:
        partial.write_text(json.dumps(contents))
    return contents


def read_tree(root: Path) -> ImageContents:
    entries = {path: entry for path, entry in _walk(root, "") if not _LEFT_OUT.fullmatch(path)}
    return ImageContents(entries, read_system_packages(root))


def _walk(root: Path, folder: str) -> Iterator[tuple[str, str]]:
    for entry in os.scandir(f"{root}{folder}"):
        path, mode = f"{folder}/{entry.name}", entry.stat(follow_symlinks=False).st_mode
        # Without setuid and setgid, which only root can unpack and no container honours.
        permissions = f"{mode & 0o1777:o}"
        if stat.S_ISLNK(mode):
            yield path, f"link {os.readlink(entry.path)}"  # noqa: PTH115 (verbatim)
        elif stat.S_ISDIR(mode):
            Path(entry.path).chmod(0o700)
            yield path, f"folder {permissions}"
            yield from _walk(root, path)
        elif stat.S_ISREG(mode):
            if not mode & stat.S_IRUSR:
                Path(entry.path).chmod(0o400)
            yield path, f"file {permissions} {sha256_of(Path(entry.path))}"


def read_system_packages(root: Path) -> dict[str, str]:
    """Return Debian's or Ubuntu's packages, with their versions."""
    status = root / "var/lib/dpkg/status"
    text = (
        read_text(status, errors="replace") if status.is_file() and not status.is_symlink() else ""
    )
    records = (dict(re.findall(r"^(\S+): (.*)", part, re.MULTILINE)) for part in text.split("\n\n"))
    return {
        record["Package"]: record["Version"]
        for record in records
        if record.get("Status", "").endswith(" installed")
    }


def diff_mappings(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, list[object]]:
    """Return each name that differs with both its values, of which None means absent."""
    names = sorted(old.keys() | new.keys())
    return {
        name: [old.get(name), new.get(name)] for name in names if old.get(name) != new.get(name)
    }


def describe_changes(changed: Mapping[str, list[object]]) -> list[str]:
    return [
        f"{name}: {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in changed.items()
    ]
