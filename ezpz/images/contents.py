"""Lists the files and packages in a finished image, to verify it or compare it with another."""

import contextlib
import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_shared, work_folder
from ezpz.common.text import read_json, read_text
from ezpz.sif import unsquashfs_command
from ezpz.store import SifImage, sha256_of

_CACHE_FORMAT = 1
# The engine's own metadata, and the files that it replaces with the node's. The manual lists them.
_LEFT_OUT = re.compile(
    r"/(dev/.*|\.dockerenv|run/\.containerenv|etc/(hostname|hosts|resolv\.conf)"
    r"|\.singularity\.d/(labels\.json|Singularity|bootstrap_history.*))"
)
_DIST_INFO = re.compile(r"(?:.*-packages|/env|/ezpz)/([^/-]+)-([^/]+)\.dist-info")


class ImageFileIndex(NamedTuple):
    """Every file in an image with its hash, and the image's Debian packages."""

    entries: Mapping[str, str]  # By path: kind, mode, and a file's SHA-256 or a link's target.
    system_packages: Mapping[str, str]

    @property
    def digest(self) -> str:
        """One hash of all the image's files, which ignores their times and the compression."""
        whole = hashlib.sha256()
        for path in sorted(self.entries, key=os.fsencode):
            whole.update(os.fsencode(f"{path}\0{self.entries[path]}\0"))
        return whole.hexdigest()

    @property
    def python_packages(self) -> dict[str, str]:
        """The version of each Python package that is installed in the image."""
        # A project's packages, in /env, hide the image's.
        paths = sorted(self.entries, key=lambda path: (path.startswith("/env/"), path))
        return {found[1].lower(): found[2] for found in map(_DIST_INFO.fullmatch, paths) if found}

    def diff(self, new: "ImageFileIndex") -> dict[str, dict[str, list[object]]]:
        """Return the Python packages, system packages and files that differ in another image."""
        return {
            "python_packages": diff_mappings(self.python_packages, new.python_packages),
            "system_packages": diff_mappings(self.system_packages, new.system_packages),
            "files": diff_mappings(self.entries, new.entries),
        }


def index_image_files(
    image: SifImage, cache: Path, scratch: Path, unsquashfs: Callable[[], str], use_cache: bool
) -> ImageFileIndex:
    """Unpack an image and hash its files. That is slow, so the result is cached."""
    cached = cache / "contents" / f"{image.sha256}-{_CACHE_FORMAT}.json"
    if use_cache:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return ImageFileIndex(*read_json(cached))
    with work_folder("builds", parent=scratch) as folder:
        argv = unsquashfs_command(unsquashfs(), image.path, str(folder / "root"))
        result = run_command(argv, umask=0)
        if result.returncode:
            cause = (result.stderr.strip().splitlines() or ["no message"])[0]
            raise EzpzError(
                f"cannot unpack {image.name} ({cause}); free some space in {scratch}, "
                "or copy or build the image again"
            )
        entries = {k: v for k, v in _walk(folder / "root", "") if not _LEFT_OUT.fullmatch(k)}
        contents = ImageFileIndex(entries, read_system_packages(folder / "root"))
    # The store may be read-only.
    with contextlib.suppress(OSError), atomic_write_shared(cached, top=cache.parent) as partial:
        partial.write_text(json.dumps(contents))
    return contents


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
    """Return the version of each Debian or Ubuntu package in an unpacked image."""
    status = root / "var/lib/dpkg/status"
    if not status.is_file() or status.is_symlink():
        return {}
    paragraphs = read_text(status, errors="replace").split("\n\n")
    records = (dict(re.findall(r"^(\S+): (.*)", text, re.MULTILINE)) for text in paragraphs)
    installed = (record for record in records if record.get("Status", "").endswith(" installed"))
    return {record["Package"]: record["Version"] for record in installed}


def diff_mappings(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, list[object]]:
    """Return `[old, new]` for each key whose value differs. None stands for a missing key."""
    pairs = {name: [old.get(name), new.get(name)] for name in sorted(old.keys() | new.keys())}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe_changes(diff: Mapping[str, list[object]]) -> list[str]:
    """Return a line `name: old -> new` for each entry of a mapping of names to `[old, new]`."""
    return [f"{name}: {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in diff.items()]
