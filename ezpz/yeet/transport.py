"""How a node's chunks arrive, by the routes that the CLI gives it. TCP is the default."""

import contextlib
import hashlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ezpz.control.link import in_background
from ezpz.control.messages import THE_SOURCE, Address, LostParent, Message, Route
from ezpz.errors import EzpzError
from ezpz.yeet import tcp, topology
from ezpz.yeet.chunks import Abandoned, ChunkStore
from ezpz.yeet.meter import LOOK_SECONDS, Count, Meter

_SOURCE_ATTEMPTS = 3
_NO_ROUTE = -1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Transport(Protocol):
    def follow(self, route: Route) -> None:
        """Fill the store by this route from now on. It returns at once."""


class TcpTransport:
    def __init__(
        self,
        store: ChunkStore,
        secret: str,
        source: Sequence[Address],
        tell: Callable[[Message], None],
    ) -> None:
        """`source` has its addresses, of which the best is first."""
        self.store, self.secret, self.source, self.tell = store, secret, source, tell
        self._lanes = [
            _Lane(self, number % topology.STRIPES, indexes)
            for number, indexes in enumerate(topology.lanes(store.size))
        ]
        self.route = 0

    def follow(self, route: Route) -> None:
        is_first, self.route = not self.route, route.number
        self.store.last_active = time.monotonic()
        for lane in self._lanes:
            lane.turn_to(route.parents[lane.stripe], route.number)
            if is_first:
                in_background(lane.fill)
        if is_first and not route.mpi_parents:
            in_background(self._report_pace)

    def _report_pace(self) -> None:
        meter, store = Meter(topology.piece_size(self.store.size)), self.store
        stripes = [self._lanes[stripe :: topology.STRIPES] for stripe in range(topology.STRIPES)]
        while store.held < store.size and not store.failure:
            now = time.monotonic()
            counts = [
                Count(
                    sum(lane.received for lane in lanes),
                    sum(lane.waited(now) for lane in lanes) / len(lanes),
                )
                for lanes in stripes
            ]
            if pace := meter.look(now, self.route, counts):
                self.tell(pace)
            time.sleep(LOOK_SECONDS)


class _Corrupt(ConnectionError):
    pass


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

    def _wait(self, longest: float) -> None:
        self._waits = (self.waited(now := time.monotonic()), now, longest)

    def _work(self) -> None:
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
        buffer = memoryview(bytearray(topology.piece_size(self._store.size)))
        source, failures = self._transport.source, 0
        while wanted := self._store.missing(self._indexes):
            parent, connection = self._next_parent()
            is_source = parent == THE_SOURCE
            address = source[failures % len(source)] if is_source else parent
            try:
                with connection:
                    self._pull(connection, address, is_source, wanted, buffer)
            except Abandoned:
                return
            except OSError as error:
                if not self._has_lost(parent, error) or not is_source:
                    continue
                if (failures := failures + 1) == _SOURCE_ATTEMPTS * len(source):
                    cause = "timed out" if isinstance(error, BlockingIOError) else error
                    remedy = "check the node's network"
                    self._store.abandon(
                        EzpzError(f"no peer could send the data ({cause}); {remedy}")
                    )
                    return
        self._wait(float("inf"))

    def _next_parent(self) -> tuple[Address, socket.socket]:
        with self._turning:
            while self._parent is None:
                self._wait(float("inf"))
                self._store.last_active = time.monotonic()
                self._turning.wait(tcp.STALL_SECONDS)
            self._connection = socket.socket()
            return self._parent, self._connection

    def _has_lost(self, parent: Address, error: OSError) -> bool:
        """If so, the CLI hears of it, and names the next. Otherwise it has done that already."""
        corrupt_from = parent if isinstance(error, _Corrupt) else None
        with self._turning:
            has_lost, self._connection = bool(self._connection), None
            if has_lost:
                self._parent = None
            if has_lost or corrupt_from:
                route = self._route if has_lost else _NO_ROUTE
                self._transport.tell(LostParent(route, self.stripe, corrupt_from))
        return has_lost

    def _pull(
        self,
        connection: socket.socket,
        address: Address,
        is_source: bool,
        wanted: list[int],
        buffer: memoryview,
    ) -> None:
        store, frame = self._store, memoryview(bytearray(tcp.FRAME.size))
        # A parent that has been left must not go on sending what it has queued.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._wait(tcp.SILENCE_SECONDS)
        tcp.open_to(connection, address, self._transport.secret, tcp.STALL_SECONDS)
        if self._connection is not connection:  # A shutdown before the connect does nothing.
            raise ConnectionError("it has another parent")
        tcp.ask_for(connection, wanted)
        for index in wanted:
            sent = tcp.BEAT
            while sent == tcp.BEAT:
                self._wait(float("inf") if is_source else tcp.SILENCE_SECONDS)
                if is_source:
                    self._wait_for_source(connection)
                sent, digest = tcp.FRAME.unpack(tcp.read_into(connection, frame))
                store.last_active = time.monotonic()
            self._work()
            (offset, length), found = topology.chunk_span(store.size, index), hashlib.sha256()
            for start in range(0, length, len(buffer)):
                piece = tcp.read_into(connection, buffer[: length - start])
                found.update(piece)
                store.write(offset + start, piece)
                self.received += len(piece)
            if sent != index or found.digest() != digest:
                raise _Corrupt(f"chunk {index} arrived damaged")
            store.vouch(index, digest)

    def _wait_for_source(self, connection: socket.socket) -> None:
        for _ in range(tcp.SOURCE_SECONDS // tcp.STALL_SECONDS):
            with contextlib.suppress(BlockingIOError):
                connection.recv(1, socket.MSG_PEEK)
                return
            self._store.last_active = time.monotonic()
