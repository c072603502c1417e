"""What is broadcast, as chunks that can be read in any order. Only the CLI reads a source."""

import bisect
import contextlib
import hashlib
import os
import stat
import threading
import weakref
from pathlib import Path

from ezpz.errors import EzpzError
from ezpz.files import shared_write
from ezpz.text import InputError, read_bytes
from ezpz.yeet import topology
from ezpz.yeet.chunks import DIGEST_BYTES, Chunk, Span
from ezpz.yeet.walk import Entry, Walk

_MANIFEST_HEADER = b"ezpz chunk digests, format 1\n"
_TAR_BLOCK = 512


class Source:
    size: int
    identity: str
    """Changes whenever the content may have."""

    def __init__(self) -> None:
        self.failure: EzpzError | None = None
        self.bytes_read = 0
        self.is_suspect = False
        """Set it when a chunk could not be read or was damaged, and it will find out why."""
        self._counting = threading.Lock()

    def _read(self, offset: int, length: int) -> bytes:
        raise NotImplementedError

    def _check(self, index: int, digest: bytes) -> None:
        pass

    def manifest(self) -> bytes:
        return b""

    def _chunk(self, index: int) -> Chunk:
        data = self._read(*topology.chunk_span(self.size, index))
        self._check(index, digest := hashlib.sha256(data).digest())
        return Chunk(data, digest)

    def get(self, index: int, patience: float = 0) -> Chunk:
        try:
            chunk = self._chunk(index)
        except (OSError, EzpzError) as error:
            unreadable = EzpzError(f"cannot read the source ({error}); check it, and run again")
            self.failure = error if isinstance(error, EzpzError) else unreadable
            raise self.failure from None
        with self._counting:
            self.bytes_read += topology.chunk_span(self.size, index)[1]
        return chunk


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_unchanged(path: str | Path, version: tuple[int, ...], offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, length, offset)
        if _version(os.fstat(descriptor)) != version or len(data) != length:
            raise EzpzError(f"{path} changed during the broadcast; run again when it is at rest")
    finally:
        os.close(descriptor)
    return data


class FileSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._version = path, _version(path.stat())
        self.size = self._version[0]
        self.identity = hashlib.sha256(repr((str(path), self._version)).encode()).hexdigest()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def _chunk(self, index: int) -> Chunk:
        if not self.is_suspect:
            digest = self._digest(index)
            if _version(os.fstat(self._descriptor)) == self._version:
                return Chunk(Span(self._descriptor, *topology.chunk_span(self.size, index)), digest)
        return super()._chunk(index)

    def _digest(self, index: int) -> bytes:
        (offset, length), piece = (
            topology.chunk_span(self.size, index),
            topology.piece_size(self.size),
        )
        digest = hashlib.sha256()
        for start in range(0, length, piece):
            digest.update(os.pread(self._descriptor, min(piece, length - start), offset + start))
        return digest.digest()

    def _read(self, offset: int, length: int) -> bytes:
        return _read_unchanged(self._path, self._version, offset, length)


class ImageSource(FileSource):
    """Its manifest vouches for the whole digest, so only those who receive it need hash."""

    def __init__(self, path: Path, sha256: str, cache: Path) -> None:
        super().__init__(path)
        self.identity = sha256
        self._file, self._store = cache / "manifests" / sha256, cache.parent
        self._manifest: bytes | None = None
        self._loading = threading.Lock()

    def _digest(self, index: int) -> bytes:
        return self.manifest()[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]

    def manifest(self) -> bytes:
        """A build makes it. For other images, the first broadcast does."""
        with self._loading:
            self._manifest = self._manifest or self._stored() or self._compute()
        return self._manifest

    def _stored(self) -> bytes | None:
        with contextlib.suppress(OSError, InputError):
            size = topology.chunk_count(self.size) * DIGEST_BYTES
            stored = read_bytes(self._file, len(_MANIFEST_HEADER) + size)
            if len(digests := stored.removeprefix(_MANIFEST_HEADER)) == size:
                return digests
        return None

    def _compute(self) -> bytes:
        whole, digests = hashlib.sha256(), bytearray()
        for index in range(topology.chunk_count(self.size)):
            whole.update(data := self._read(*topology.chunk_span(self.size, index)))
            digests += hashlib.sha256(data).digest()
        if whole.hexdigest() != self.identity:
            raise self._damaged()
        # The store may be read-only.
        with (
            contextlib.suppress(OSError),
            shared_write(self._file, self._store, is_durable=False) as partial,
        ):
            partial.write_bytes(_MANIFEST_HEADER + digests)
        return bytes(digests)

    def _check(self, index: int, digest: bytes) -> None:
        if not self.manifest().startswith(digest, index * DIGEST_BYTES):
            raise self._damaged()

    def _damaged(self) -> EzpzError:
        return EzpzError(
            f"{self._path} no longer matches its digest; copy it again, or build with --no-cache"
        )


class FolderSource(Source):
    """A folder as a tar file that is never written: headers in memory, contents read on demand."""

    def __init__(self, root: Path, top: str = ".", follows_folders: bool = False) -> None:
        super().__init__()
        self.walk = Walk(root, top, follows_folders)
        self._offsets: list[int] = []
        self._entries: list[tuple[bytes, str, tuple[int, int, int] | None]] = []
        self.size, identity = 0, hashlib.sha256(os.fsencode(root))
        for entry in self.walk:
            header, path, status = _tar_header(entry), entry.path, entry.status
            version = _version(status) if stat.S_ISREG(status.st_mode) else None
            identity.update(header + repr(version).encode())
            self._offsets.append(self.size)
            self._entries.append((header, path, version))
            self.size += len(header) + (-(-version[0] // _TAR_BLOCK) * _TAR_BLOCK if version else 0)
        self.size += 2 * _TAR_BLOCK
        self.identity = identity.hexdigest()

    def _read(self, offset: int, length: int) -> bytes:
        data, end = bytearray(length), offset + length
        first = bisect.bisect_right(self._offsets, offset) - 1
        for number in range(first, bisect.bisect_left(self._offsets, end)):
            (header, path, version), start = self._entries[number], self._offsets[number]
            body = start + len(header)
            if (low := max(start, offset)) < (high := min(body, end)):
                data[low - offset : high - offset] = header[low - start : high - start]
            if version and (low := max(body, offset)) < (high := min(body + version[0], end)):
                content = _read_unchanged(path, version, low - body, high - low)
                data[low - offset : high - offset] = content
        return bytes(data)

    def compress_to(self, file: Path, level: int) -> None:
        import gzip

        # No name and no time, so that the same folder gives the same bytes.
        with file.open("wb") as raw, gzip.GzipFile("", "wb", level, raw, mtime=0) as packed:
            for index in range(topology.chunk_count(self.size)):
                packed.write(self._read(*topology.chunk_span(self.size, index)))


def _tar_header(entry: Entry) -> bytes:
    import tarfile

    header, status = tarfile.TarInfo(entry.name), entry.status
    header.mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        header.type, header.linkname = tarfile.SYMTYPE, entry.target
    else:
        header.size, header.mtime = status.st_size, int(status.st_mtime)
    return header.tobuf(tarfile.GNU_FORMAT)
