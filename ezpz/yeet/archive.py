"""Unpacks a tar stream so that nothing in it can write outside its folder."""

import errno
import gzip
import os
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import MIB

_BLOCK = 1 << 18
_HEADER_TYPES = b"LKxgX"  # Long names, and the extended headers of POSIX and Solaris.
_MOST_LEVELS = 200


class SizeLimitedTarInfo(tarfile.TarInfo):
    """A tar entry whose extended header has a limit, since tarfile reads that into memory whole."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses.
        if self.type in _HEADER_TYPES and self.size > MIB:
            raise tarfile.ReadError("an entry's header is over 1 MiB, the limit")
        return super()._proc_member(archive)  # type: ignore[misc]


def unpack_tar(stream: Any, root: Path, is_gzip: bool) -> dict[str, int]:
    """Unpack a tar stream into a new folder, and return its folders' modes to apply afterwards.

    Links, times and files' modes are kept. Links may point anywhere, but nothing is written through
    one.
    """
    root.mkdir()
    folders, files = {"": 0o755}, set()
    # tarfile's own gzip checks no CRC, and stops after the first member.
    stream = gzip.GzipFile(fileobj=stream) if is_gzip else stream
    try:
        with tarfile.open(
            fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=SizeLimitedTarInfo
        ) as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                name = _inside(entry.name)
                _make_folders(root, name if entry.isdir() else name.rpartition("/")[0], folders)
                path = root / name
                if entry.isdir():
                    folders[name] = entry.mode
                    continue
                path.unlink(missing_ok=True)
                files.discard(name)
                if entry.issym():
                    os.symlink(entry.linkname, path)  # noqa: PTH211 (verbatim)
                elif entry.islnk():
                    if (original := _inside(entry.linkname)) not in files:
                        raise _escapes(entry.name)
                    path.hardlink_to(root / original)
                elif entry.isfile():
                    if entry.size > _BLOCK and entry.size > shutil.disk_usage(root).free:
                        cause = f"{entry.name[:80]} alone has {entry.size / 1e9:,.1f} GB"
                        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {cause}")
                    _write(archive.extractfile(entry), path, entry)
                    files.add(name)
        while stream.read(_BLOCK):
            pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, RecursionError) as error:
        raise EzpzError(f"the archive is damaged ({error}); make it again") from None
    return folders


def _escapes(name: str) -> EzpzError:
    return EzpzError(f"the archive's entry {name!r} leads out of its folder; pack it with tar-env")


def _inside(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _escapes(name)
    if len(parts) > _MOST_LEVELS:
        raise EzpzError(
            f"the archive's entry {name[:40]!r}... is over {_MOST_LEVELS} folders deep; flatten it"
        )
    return "/".join(parts)


def _make_folders(root: Path, name: str, made: dict[str, int]) -> None:
    if name not in made:
        _make_folders(root, name.rpartition("/")[0], made)
        try:
            (root / name).mkdir()
        except FileExistsError:  # A link or a file of this same archive.
            raise _escapes(name) from None
        made[name] = 0o755


def _write(content: Any, path: Path, entry: tarfile.TarInfo) -> None:
    with path.open("xb") as file:
        shutil.copyfileobj(content, file, _BLOCK)
    path.chmod(entry.mode & 0o777)
    # Bytecode is valid only while its source keeps its time.
    os.utime(path, (entry.mtime, entry.mtime))
