"""Carries a broadcast's chunks over TCP, which is the default transport.

The source and every node run a server. A child connects to its parent, both prove that they hold
the run's secret, and the child lists the chunks that it lacks. The parent sends each as it gets it,
and a beat while it waits, so that silence means trouble.
"""

import contextlib
import errno
import hashlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ezpz.common.errors import EzpzError
from ezpz.common.processes import start_daemon_thread
from ezpz.control import channel, messages
from ezpz.control.messages import Address, BroadcastRoute, Message
from ezpz.yeet import chunks
from ezpz.yeet.chunks import (
    DIGEST_BYTES,
    BroadcastAborted,
    Chunk,
    ChunkProvider,
    ChunkStore,
    FileSpan,
)
from ezpz.yeet.meter import SAMPLE_SECONDS, TransferCounters, TransferRateMeter

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 0.6
"""After so long with no beat, a parent is not waiting, but stuck."""
STALL_SECONDS = 4
# A slow shared file system is no reason to give up: there is nowhere else to turn.
SOURCE_SECONDS = 600
FRAME = struct.Struct("!i32s")  # The index decides the length, so no frame can ask for more.
BEAT = -1

_SERVICE = "chunks"
_COUNT = struct.Struct("!i")
_MANIFEST = -1
_MORE_FOLLOWS = getattr(socket, "MSG_MORE", 0)
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ECONNABORTED)
_UNREADABLE = (errno.EIO, errno.ESTALE)


def _set_timeout(connection: socket.socket, seconds: int) -> None:
    """Time out in the kernel. Python's own timeouts poll, and wake the thread for every packet."""
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def _read_into(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return buffer


def _read(connection: socket.socket, count: int) -> bytes:
    return bytes(_read_into(connection, memoryview(bytearray(count))))


def _connect(connection: socket.socket, address: Address, secret: str, patience: int) -> None:
    connection.settimeout(STALL_SECONDS)
    connection.connect(address)
    _set_timeout(connection, patience)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.handshake_as_client(connection, secret, _SERVICE)


def fetch_chunk_digests(address: Address, secret: str, size: int) -> bytes:
    """Download the SHA-256 digests of all of a broadcast's chunks from the head node."""
    with socket.socket() as connection:
        _connect(connection, address, secret, SOURCE_SECONDS)
        connection.sendall(_COUNT.pack(_MANIFEST))
        return _read(connection, chunks.chunk_count(size) * DIGEST_BYTES)


class ChunkServer:
    """A TCP server that sends a broadcast's chunks to other nodes, from the original or a copy."""

    def __init__(self, provider: ChunkProvider, secret: str, interface: str = "") -> None:
        self._provider, self._secret = provider, secret
        self._listener = socket.socket()
        self._listener.bind((interface, 0))
        self._listener.listen(socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self.has_failed_to_read = False
        self._connections: set[socket.socket] = set()
        start_daemon_thread(self._accept)

    def close(self) -> bool:
        """Stop serving. Return whether no node was connected, so that the data may be closed."""
        for one in (self._listener, *self._connections.copy()):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        return not self._connections

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()[0]
            except OSError as error:
                if error.errno not in _OUT_OF_FILES:
                    return
                time.sleep(0.1)  # Until a child is done.
                continue
            self._connections.add(connection)
            start_daemon_thread(self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, BroadcastAborted, EzpzError):
            _set_timeout(connection, STALL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel.handshake_as_server(connection, self._secret, _SERVICE)
            self._answer(connection)
        self._connections.discard(connection)

    def _answer(self, connection: socket.socket) -> None:
        limit = chunks.chunk_count(self._provider.size)
        (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
        if count == _MANIFEST:
            connection.sendall(self._provider.chunk_digests())
        if not 0 < count <= limit:
            return
        wanted = struct.unpack(f"!{count}i", _read(connection, count * _COUNT.size))
        if min(wanted) < 0 or max(wanted) >= limit:
            return
        _set_timeout(connection, SOURCE_SECONDS)
        for index in wanted:
            while not (chunk := self._provider.get_chunk(index, BEAT_SECONDS)):
                connection.sendall(FRAME.pack(BEAT, b""))
            try:
                _send(connection, index, chunk)
            except OSError as error:
                self.has_failed_to_read |= error.errno in _UNREADABLE
                raise


def _send(connection: socket.socket, index: int, chunk: Chunk) -> None:
    connection.sendall(FRAME.pack(index, chunk.digest), _MORE_FOLLOWS)
    if not isinstance(chunk.content, FileSpan):
        connection.sendall(chunk.content)
        return
    descriptor, offset, length = chunk.content
    while length:
        count = os.sendfile(connection.fileno(), descriptor, offset, length)
        if not count:
            raise ConnectionError("the file is cut short")
        offset, length = offset + count, length - count


_SOURCE_ATTEMPTS = 3
_NO_ROUTE = -1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class ChunkTransport(Protocol):
    """A way for a node to receive a broadcast's chunks: TCP or MPI."""

    def follow_route(self, route: BroadcastRoute) -> None:
        """Switch to receiving chunks from the nodes that `route` names, without blocking."""


class TcpTransport(ChunkTransport):
    """Downloads a broadcast's chunks from other nodes by TCP, and tells the head node its rates."""

    def __init__(
        self,
        store: ChunkStore,
        secret: str,
        source: Sequence[Address],
        tell: Callable[[Message], None],
    ) -> None:
        """`source` lists the head node's addresses, the best first. `tell` sends it a message."""
        self.store, self.secret, self.source, self.tell = store, secret, source, tell
        self._lanes = [
            _Lane(self, number % chunks.STRIPES, indexes)
            for number, indexes in enumerate(chunks.chunk_indexes_by_connection(store.size))
        ]
        self.route = 0

    def follow_route(self, route: BroadcastRoute) -> None:
        is_first, self.route = not self.route, route.number
        self.store.last_active = time.monotonic()
        for lane in self._lanes:
            lane.turn_to(route.parents[lane.stripe], route.number)
            if is_first:
                start_daemon_thread(lane.fill)
        if is_first and not route.mpi_parents:
            start_daemon_thread(self._report_rates)

    def _report_rates(self) -> None:
        meter, store = TransferRateMeter(chunks.io_block_size(self.store.size)), self.store
        stripes = [self._lanes[stripe :: chunks.STRIPES] for stripe in range(chunks.STRIPES)]
        while store.bytes_held < store.size and not store.failure:
            now = time.monotonic()
            counts = []
            for lanes in stripes:
                waited = sum(lane.waited(now) for lane in lanes) / len(lanes)
                counts.append(TransferCounters(sum(lane.received for lane in lanes), waited))
            if report := meter.sample(now, self.route, counts):
                self.tell(report)
            time.sleep(SAMPLE_SECONDS)


class _Corrupt(ConnectionError):
    """A chunk has arrived that does not match its digest."""


class _Lane:
    """One connection at a time, and one thread, for some of a stripe's chunks."""

    def __init__(self, transport: TcpTransport, stripe: int, indexes: range) -> None:
        self._transport, self._store = transport, transport.store
        self.stripe, self._indexes = stripe, indexes
        self.received = 0
        self._turning = threading.Condition()
        self._parent: Address | None = None
        self._route = 0
        self._connection: socket.socket | None = None
        self._waits: tuple[float, float | None, float] = (0, time.monotonic(), float("inf"))
        """The seconds so far; since when it is waiting, if it is; and for how long that counts."""

    def waited(self, now: float) -> float:
        before, since, longest = self._waits
        return before if since is None else before + min(now - since, longest)

    def _start_waiting(self, longest: float) -> None:
        now = time.monotonic()
        self._waits = (self.waited(now), now, longest)

    def _stop_waiting(self) -> None:
        self._waits = (self.waited(time.monotonic()), None, 0)

    def turn_to(self, parent: Address | None, route: int) -> None:
        with self._turning:
            if parent != self._parent and self._connection:
                with contextlib.suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)
                self._connection = None
            self._parent, self._route = parent, route
            self._turning.notify()

    def fill(self) -> None:
        source, failures = self._transport.source, 0
        while wanted := self._store.missing(self._indexes):
            parent, connection = self._next_parent()
            is_source = parent == messages.BROADCAST_SOURCE
            address = source[failures % len(source)] if is_source else parent
            try:
                with connection:
                    self._pull(connection, address, is_source, wanted)
            except BroadcastAborted:
                return
            except OSError as error:
                if not self._has_lost(parent, error) or not is_source:
                    continue
                failures += 1
                if failures == _SOURCE_ATTEMPTS * len(source):
                    cause = "timed out" if isinstance(error, BlockingIOError) else error
                    why = f"no peer could send the data ({cause}); check the node's network"
                    self._store.abandon(EzpzError(why))
                    return
        self._start_waiting(float("inf"))

    def _next_parent(self) -> tuple[Address, socket.socket]:
        with self._turning:
            while self._parent is None:
                self._start_waiting(float("inf"))
                self._store.last_active = time.monotonic()
                self._turning.wait(STALL_SECONDS)
            self._connection = socket.socket()
            return self._parent, self._connection

    def _has_lost(self, parent: Address, error: OSError) -> bool:
        """Whether the parent, and not a new route, broke the connection. If so, report it."""
        corrupt_from = parent if isinstance(error, _Corrupt) else None
        with self._turning:
            has_lost, self._connection = bool(self._connection), None
            if has_lost:
                self._parent = None
            if has_lost or corrupt_from:
                route = self._route if has_lost else _NO_ROUTE
                self._transport.tell(messages.BroadcastParentLost(route, self.stripe, corrupt_from))
        return has_lost

    def _pull(
        self, connection: socket.socket, address: Address, is_source: bool, wanted: list[int]
    ) -> None:
        store, frame = self._store, memoryview(bytearray(FRAME.size))
        buffer = memoryview(bytearray(chunks.io_block_size(store.size)))
        # A parent that has been left must not go on sending what it has queued.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._start_waiting(SILENCE_SECONDS)
        _connect(connection, address, self._transport.secret, STALL_SECONDS)
        if self._connection is not connection:  # A shutdown before the connect does nothing.
            raise ConnectionError("it has another parent")
        connection.sendall(struct.pack(f"!{len(wanted) + 1}i", len(wanted), *wanted))
        for index in wanted:
            sent = BEAT
            while sent == BEAT:
                self._start_waiting(float("inf") if is_source else SILENCE_SECONDS)
                if is_source:
                    self._wait_for_source(connection)
                sent, digest = FRAME.unpack(_read_into(connection, frame))
                store.last_active = time.monotonic()
            self._stop_waiting()
            (offset, length), found = chunks.chunk_span(store.size, index), hashlib.sha256()
            for start in range(0, length, len(buffer)):
                piece = _read_into(connection, buffer[: length - start])
                found.update(piece)
                store.write(offset + start, piece)
                self.received += len(piece)
            if sent != index or found.digest() != digest:
                raise _Corrupt(f"chunk {index} arrived damaged")
            store.mark_verified(index, digest)

    def _wait_for_source(self, connection: socket.socket) -> None:
        for _ in range(SOURCE_SECONDS // STALL_SECONDS):
            with contextlib.suppress(BlockingIOError):
                connection.recv(1, socket.MSG_PEEK)
                return
            self._store.last_active = time.monotonic()
