"""How a broadcast's data is cut into chunks, and how a node keeps them as they arrive.

Even and odd chunks form the two stripes, each of which travels down its own tree. A lane is the
part of a stripe that one connection and one thread carry.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

STRIPES = 2

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 4 << 20
# A piece stays in a core's cache from the socket through the hash to the file.
_LARGEST_PIECE = 256 << 10
_BYTES_PER_LANE = 64 << 20
_MOST_LANES_PER_STRIPE = 8


def chunk_size(size: int) -> int:
    """Return the size of the chunks for data of `size` bytes: about 1/1024 of the whole.

    That is small enough for the pipeline of relaying nodes to fill in a sliver of the time.
    """
    return min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, 1 << (max(size - 1, 0) >> 10).bit_length()))


def chunk_count(size: int) -> int:
    """Return how many chunks data of `size` bytes is cut into."""
    return -(-size // chunk_size(size))


def chunk_span(size: int, index: int) -> tuple[int, int]:
    """Return a chunk's offset and length, in data of `size` bytes."""
    offset = index * chunk_size(size)
    return offset, min(chunk_size(size), size - offset)


def io_block_size(size: int) -> int:
    """Return how many bytes of a chunk are received, hashed and written at a time."""
    return min(chunk_size(size), _LARGEST_PIECE)


def chunk_indexes_by_connection(size: int, cores: int | None = None) -> list[range]:
    """Return the indexes of the chunks that each parallel connection of a file broadcast carries.

    Connection n is in tree n % 2. Each hashes on one thread, so a fast link needs several.
    """
    by_cores, by_size = (cores or os.cpu_count() or 1) // 4, size // _BYTES_PER_LANE // STRIPES
    count = STRIPES * max(1, min(by_cores, by_size, _MOST_LANES_PER_STRIPE))
    return [range(lane, chunk_count(size), count) for lane in range(count)]


DIGEST_BYTES = 32


class FileSpan(NamedTuple):
    """A range of bytes in an open file, which the kernel can send without copying."""

    descriptor: int
    offset: int
    length: int


class Chunk(NamedTuple):
    """One chunk of a broadcast's data, with its SHA-256."""

    content: bytes | memoryview | FileSpan
    digest: bytes

    @property
    def data(self) -> bytes | memoryview:
        """The chunk's bytes, read from the file if need be."""
        if isinstance(span := self.content, FileSpan):
            return os.pread(span.descriptor, span.length, span.offset)
        return span


class ChunkProvider(Protocol):
    """Anything that can serve the chunks of a broadcast file: the original, or a node's copy."""

    size: int

    def get_chunk(self, index: int, patience: float) -> Chunk | None:
        """Return a chunk, or None if it has not come within `patience` seconds but still may."""

    def chunk_digests(self) -> bytes:
        """Return the digests of all chunks, joined, or nothing if they are not known beforehand."""
        return b""


class BroadcastAborted(Exception):
    """Raised on using a node's partial copy of a broadcast file after its transfer has failed."""


class ChunkStore(ChunkProvider):
    """A node's partial copy of a broadcast file, on disk with the digest of each verified chunk.

    An interrupted broadcast resumes from the digests. Chunks are relayed to other nodes from here.
    """

    def __init__(self, data: Path, digests: Path, size: int, is_whole: bool = False) -> None:
        """With `is_whole`, the copy is only read. Its digests are checked by those who get it."""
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

    def load_earlier_chunks(self) -> None:
        """Keep the chunks from an interrupted broadcast that still match their digests."""
        for index, digest in self._recorded():
            if hashlib.sha256(self._chunk(index, digest).data).digest() == digest:
                self._have[index] = digest

    def _chunk(self, index: int, digest: bytes) -> Chunk:
        return Chunk(FileSpan(self._data, *chunk_span(self.size, index)), digest)

    def missing(self, indexes: Iterable[int]) -> list[int]:
        """Return those of the given chunks that have not arrived yet."""
        return [index for index in indexes if index not in self._have]

    @property
    def bytes_held(self) -> int:
        """The number of bytes that have arrived and been verified."""
        return min(self.size, len(self._have) * chunk_size(self.size))

    def put(self, index: int, chunk: Chunk) -> bool:
        """Verify and store a chunk. Return False, storing nothing, if its digest does not match."""
        (offset, length), data = chunk_span(self.size, index), chunk.data
        if len(data) != length or hashlib.sha256(data).digest() != chunk.digest:
            return False
        self.write(offset, data)
        self.mark_verified(index, chunk.digest)
        return True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write part of a chunk. The chunk counts as present only after `mark_verified`."""
        self._write(self._data, offset, data)
        self.last_active = time.monotonic()

    def _write(self, descriptor: int, offset: int, data: bytes | memoryview) -> None:
        try:
            while (count := os.pwrite(descriptor, data, offset)) < len(data):
                data, offset = data[count:], offset + count
        except OSError as error:
            self.abandon(error)
            raise BroadcastAborted from error

    def mark_verified(self, index: int, digest: bytes) -> None:
        """Record that a chunk is written and matches its digest, and wake those who wait for it."""
        self._write(self._digests, index * DIGEST_BYTES, digest)
        with self._counting:
            self._have[index] = digest
            self.received += chunk_span(self.size, index)[1]
            arrival = self._awaited.pop(index, None)
        if arrival:
            arrival.set()
        if len(self._have) == self._count:
            self._settled.set()

    def get_chunk(self, index: int, patience: float | None) -> Chunk | None:
        if index not in self._have:
            with self._counting:
                is_due = index not in self._have and not self.failure
                arrival = self._awaited.setdefault(index, threading.Event()) if is_due else None
            if arrival:
                arrival.wait(patience)
        if digest := self._have.get(index):
            return self._chunk(index, digest)
        if self.failure:
            raise BroadcastAborted
        return None

    def wait_for_all_chunks(self) -> None:
        """Wait until every chunk of the file has arrived, or raise the error that stopped it."""
        if len(self._have) < self._count:
            self._settled.wait()
        if self.failure and len(self._have) < self._count:
            raise self.failure

    def abandon(self, why: Exception) -> None:
        """Mark the file's transfer as failed, and wake all threads that wait for chunks."""
        with self._counting:
            self.failure = self.failure or why
            awaited, self._awaited = self._awaited, {}
        self._settled.set()
        for arrival in awaited.values():
            arrival.set()

    def close(self) -> None:
        """Close the data and digest files. No thread may be using this object any more."""
        os.close(self._data)
        os.close(self._digests)


class ChunkReader:
    """Reads a file that is being broadcast to this node as a stream, while its chunks arrive."""

    def __init__(self, store: ChunkStore) -> None:
        self._store, self._next, self._rest = store, 0, memoryview(b"")

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, waiting for their chunks if need be."""
        while len(self._rest) < size and self._next < chunk_count(self._store.size):
            chunk = self._store.get_chunk(self._next, None)
            assert chunk
            self._rest, self._next = memoryview(bytes(self._rest) + chunk.data), self._next + 1
        data, self._rest = self._rest[:size], self._rest[size:]
        return bytes(data)
