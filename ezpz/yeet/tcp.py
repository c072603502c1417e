"""The default transport. A node asks its parent for a lane's chunks, or else a higher ancestor.

Both sides prove that they hold the run's secret. The child lists the chunks that it lacks. The
parent sends each as it gets it, and a beat while it waits, so that silence means trouble.
"""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from ezpz.control import handshake
from ezpz.control.messages import Address
from ezpz.errors import EzpzError
from ezpz.yeet import topology
from ezpz.yeet.chunks import Abandoned, Chunk, ChunkStore, Provider

STALL_SECONDS = 4

_SERVICE = "chunks"
_COUNT = struct.Struct("!I")
_FRAME = struct.Struct("!i32s")  # The index decides the length, so no frame can ask for more.
_BEAT = -1
# A slow shared file system is no reason to give up: there is nowhere else to turn.
_SOURCE_SECONDS = 600
_SOURCE_ATTEMPTS = 3


class _Corrupt(ConnectionError):
    pass


def _set_patience(connection: socket.socket, seconds: int) -> None:
    """Time out in the kernel. Python's own timeouts poll, and wake the thread for every packet."""
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def _read(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return buffer


def _read_bytes(connection: socket.socket, count: int) -> bytes:
    return bytes(_read(connection, memoryview(bytearray(count))))


class Server:
    def __init__(self, provider: Provider, secret: str, interface: str = "") -> None:
        self._provider, self._secret = provider, secret
        self._listener = socket.create_server((interface, 0), backlog=128)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Abandoned, EzpzError):
            _set_patience(connection, STALL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handshake.as_listener(connection, self._secret, _SERVICE)
            limit = topology.chunk_count(self._provider.size)
            (count,) = _COUNT.unpack(_read_bytes(connection, _COUNT.size))
            if count > limit:
                return
            wanted = struct.unpack(f"!{count}I", _read_bytes(connection, count * _COUNT.size))
            if max(wanted, default=0) >= limit:
                return
            _set_patience(connection, _SOURCE_SECONDS)
            for index in wanted:
                while not (chunk := self._provider.get(index, STALL_SECONDS / 4)):
                    # If its own disk hangs, a relay must let its children go.
                    idle = time.monotonic() - getattr(self._provider, "last_active", 0)
                    if idle > 3 * STALL_SECONDS:
                        return
                    connection.sendall(_FRAME.pack(_BEAT, b""))
                connection.sendall(_FRAME.pack(index, chunk.digest) + chunk.data)


def pull(
    store: ChunkStore,
    lane: range,
    ancestors: Sequence[Address],
    source: Address,
    secret: str,
    on_corruption: Callable[[Address], None],
) -> None:
    """Fill one lane of the store, or abandon the store."""
    failure: Exception = ConnectionError()
    for address in (*ancestors, *[source] * _SOURCE_ATTEMPTS):
        try:
            if wanted := store.missing(lane):
                _pull_from(address, store, wanted, secret, is_source=address == source)
            return
        except Abandoned:
            return
        except OSError as error:
            failure = TimeoutError("timed out") if isinstance(error, BlockingIOError) else error
            if isinstance(error, _Corrupt):
                on_corruption(address)
    store.abandon(EzpzError(f"no peer could send the data ({failure}); check the node's network"))


def _pull_from(
    address: Address, store: ChunkStore, wanted: list[int], secret: str, is_source: bool
) -> None:
    store.last_active = time.monotonic()
    buffer = memoryview(bytearray(topology.chunk_size(store.size)))
    with socket.socket() as connection:
        connection.settimeout(STALL_SECONDS)
        connection.connect(address)
        _set_patience(connection, STALL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handshake.as_caller(connection, secret, _SERVICE)
        connection.sendall(struct.pack(f"!{len(wanted) + 1}I", len(wanted), *wanted))
        for index in wanted:
            sent = _BEAT
            while sent == _BEAT:
                if is_source:
                    _wait_for_source(connection, store)
                sent, digest = _FRAME.unpack(_read_bytes(connection, _FRAME.size))
                store.last_active = time.monotonic()
            data = _read(connection, buffer[: topology.chunk_span(store.size, index)[1]])
            if sent != index or not store.put(index, Chunk(data, digest)):
                raise _Corrupt(f"chunk {index} arrived damaged")


def _wait_for_source(connection: socket.socket, store: ChunkStore) -> None:
    for _ in range(_SOURCE_SECONDS // STALL_SECONDS):
        with contextlib.suppress(BlockingIOError):
            connection.recv(1, socket.MSG_PEEK)
            return
        store.last_active = time.monotonic()
