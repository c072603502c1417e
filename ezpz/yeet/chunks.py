"""A node's copy while it arrives. Both transports write here, and relay from here."""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

STRIPES = 2

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 4 << 20
# It stays in a core's cache from the socket through the hash to the file.
_LARGEST_PIECE = 256 << 10
_BYTES_PER_LANE = 64 << 20
_MOST_LANES_PER_STRIPE = 8


def chunk_size(size: int) -> int:
    """Small enough that the pipeline fills in a sliver of the time: about 1/1024 of the whole."""
    return min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, 1 << (max(size - 1, 0) >> 10).bit_length()))


def chunk_count(size: int) -> int:
    return -(-size // chunk_size(size))


def chunk_span(size: int, index: int) -> tuple[int, int]:
    """Return the chunk's offset and length."""
    offset = index * chunk_size(size)
    return offset, min(chunk_size(size), size - offset)


def piece_size(size: int) -> int:
    """So much is received, hashed and written at a time."""
    return min(chunk_size(size), _LARGEST_PIECE)


def split_into_lanes(size: int, cores: int | None = None) -> list[range]:
    """Return the chunks of each connection. Lane n is in stripe n % 2, and has its own thread.

    One thread hashes no faster than one core, so a fast link needs several.
    """
    by_cores, by_size = (cores or os.cpu_count() or 1) // 4, size // _BYTES_PER_LANE // STRIPES
    count = STRIPES * max(1, min(by_cores, by_size, _MOST_LANES_PER_STRIPE))
    return [range(lane, chunk_count(size), count) for lane in range(count)]


DIGEST_BYTES = 32


class FileSpan(NamedTuple):
    """Bytes of an open file, which the kernel can send without showing them to us."""

    descriptor: int
    offset: int
    length: int


class Chunk(NamedTuple):
    content: bytes | memoryview | FileSpan
    digest: bytes

    @property
    def data(self) -> bytes | memoryview:
        if isinstance(span := self.content, FileSpan):
            return os.pread(span.descriptor, span.length, span.offset)
        return span


class ChunkProvider(Protocol):
    size: int

    def get(self, index: int, patience: float) -> Chunk | None:
        """Return None if the chunk has not come within `patience` seconds, but still may."""

    def manifest(self) -> bytes:
        """Return every chunk's digest, or nothing if they are not known beforehand."""


class CopyAbandoned(Exception):
    """This node will get no more chunks."""


class ChunkStore:
    """The data file, and beside it each verified chunk's digest, from which a later run resumes."""

    def __init__(self, data: Path, digests: Path, size: int, is_whole: bool = False) -> None:
        """A whole copy is only read. Its digests are trusted here, and checked by its children."""
        self.size = size
        self.received = 0
        self.last_active = time.monotonic()
        self.failure: Exception | None = None
        flags = os.O_RDONLY if is_whole else os.O_RDWR | os.O_CREAT
        self._data = os.open(data, flags, 0o600)
        self._digests = os.open(digests, flags, 0o600)
        self._count = chunk_count(size)
        self._settled = threading.Event()
        self._counting = threading.Lock()
        self._have: dict[int, bytes] = dict(self._recorded()) if is_whole else {}
        self._awaited: dict[int, threading.Event] = {}

    def _recorded(self) -> Iterable[tuple[int, bytes]]:
        recorded = os.pread(self._digests, self._count * DIGEST_BYTES, 0)
        for index in range(len(recorded) // DIGEST_BYTES):
            if any(digest := recorded[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]):
                yield index, digest

    def recover(self) -> None:
        """Take over the chunks on disk that still match their digests."""
        for index, digest in self._recorded():
            if hashlib.sha256(self._chunk(index, digest).data).digest() == digest:
                self._have[index] = digest

    def _chunk(self, index: int, digest: bytes) -> Chunk:
        return Chunk(FileSpan(self._data, *chunk_span(self.size, index)), digest)

    def missing(self, indexes: Iterable[int]) -> list[int]:
        return [index for index in indexes if index not in self._have]

    @property
    def held(self) -> int:
        return min(self.size, len(self._have) * chunk_size(self.size))

    def put(self, index: int, chunk: Chunk) -> bool:
        """Return False, storing nothing, if the data does not match the digest."""
        (offset, length), data = chunk_span(self.size, index), chunk.data
        if len(data) != length or hashlib.sha256(data).digest() != chunk.digest:
            return False
        self.write(offset, data)
        self.vouch(index, chunk.digest)
        return True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """It counts for nothing until `vouch`."""
        self._write(self._data, offset, data)
        self.last_active = time.monotonic()

    def _write(self, descriptor: int, offset: int, data: bytes | memoryview) -> None:
        try:
            while (count := os.pwrite(descriptor, data, offset)) < len(data):
                data, offset = data[count:], offset + count
        except OSError as error:
            self.abandon(error)
            raise CopyAbandoned from error

    def vouch(self, index: int, digest: bytes) -> None:
        """The chunk has been written, and has this digest."""
        self._write(self._digests, index * DIGEST_BYTES, digest)
        with self._counting:
            self._have[index] = digest
            self.received += chunk_span(self.size, index)[1]
            arrival = self._awaited.pop(index, None)
        if arrival:
            arrival.set()
        if len(self._have) == self._count:
            self._settled.set()

    def get(self, index: int, patience: float | None) -> Chunk | None:
        if index not in self._have:
            with self._counting:
                is_due = index not in self._have and not self.failure
                arrival = self._awaited.setdefault(index, threading.Event()) if is_due else None
            if arrival:
                arrival.wait(patience)
        if digest := self._have.get(index):
            return self._chunk(index, digest)
        if self.failure:
            raise CopyAbandoned
        return None

    def manifest(self) -> bytes:
        return b""

    def wait(self) -> None:
        """Return when the copy is whole, or raise what stopped it."""
        if len(self._have) < self._count:
            self._settled.wait()
        if self.failure and len(self._have) < self._count:
            raise self.failure

    def abandon(self, why: Exception) -> None:
        with self._counting:
            self.failure = self.failure or why
            awaited, self._awaited = self._awaited, {}
        self._settled.set()
        for arrival in awaited.values():
            arrival.set()

    def close(self) -> None:
        """No thread may be using it any more."""
        os.close(self._data)
        os.close(self._digests)


class ChunkReader:
    """The copy as a stream, whose reads wait for the chunks."""

    def __init__(self, store: ChunkStore) -> None:
        self._store, self._next, self._rest = store, 0, memoryview(b"")

    def read(self, size: int) -> bytes:
        while len(self._rest) < size and self._next < chunk_count(self._store.size):
            chunk = self._store.get(self._next, None)
            assert chunk
            self._rest, self._next = memoryview(bytes(self._rest) + chunk.data), self._next + 1
        data, self._rest = self._rest[:size], self._rest[size:]
        return bytes(data)
