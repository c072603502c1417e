"""Chunks over TCP: the server that every node and the source have, and one request to one.

Both sides prove that they hold the run's secret. The child lists the chunks that it lacks. The
parent sends each as it gets it, and a beat while it waits, so that silence means trouble.
"""

import contextlib
import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence

from ezpz.control import handshake
from ezpz.control.messages import Address
from ezpz.errors import EzpzError
from ezpz.yeet import topology
from ezpz.yeet.chunks import DIGEST_BYTES, Abandoned, Chunk, Provider, Span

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
_OUT_OF_FILES_SECONDS = 0.1


def set_patience(connection: socket.socket, seconds: int) -> None:
    """Time out in the kernel. Python's own timeouts poll, and wake the thread for every packet."""
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def read_into(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return buffer


def _read(connection: socket.socket, count: int) -> bytes:
    return bytes(read_into(connection, memoryview(bytearray(count))))


def open_to(connection: socket.socket, address: Address, secret: str, patience: int) -> None:
    connection.settimeout(STALL_SECONDS)
    connection.connect(address)
    set_patience(connection, patience)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    handshake.as_caller(connection, secret, _SERVICE)


def ask_for(connection: socket.socket, wanted: Sequence[int]) -> None:
    connection.sendall(struct.pack(f"!{len(wanted) + 1}i", len(wanted), *wanted))


def fetch_manifest(address: Address, secret: str, size: int) -> bytes:
    with socket.socket() as connection:
        open_to(connection, address, secret, SOURCE_SECONDS)
        connection.sendall(_COUNT.pack(_MANIFEST))
        return _read(connection, topology.chunk_count(size) * DIGEST_BYTES)


class Server:
    def __init__(self, provider: Provider, secret: str, interface: str = "") -> None:
        self._provider, self._secret = provider, secret
        self._listener = socket.socket()
        self._listener.bind((interface, 0))
        self._listener.listen(socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self.has_failed_to_read = False
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> bool:
        """Return whether nobody was being served, so that the provider is free."""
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
                time.sleep(_OUT_OF_FILES_SECONDS)  # Until a child is done.
                continue
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Abandoned, EzpzError):
            set_patience(connection, STALL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handshake.as_listener(connection, self._secret, _SERVICE)
            self._answer(connection)
        self._connections.discard(connection)

    def _answer(self, connection: socket.socket) -> None:
        limit = topology.chunk_count(self._provider.size)
        (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
        if count == _MANIFEST:
            connection.sendall(self._provider.manifest())
        if not 0 < count <= limit:
            return
        wanted = struct.unpack(f"!{count}i", _read(connection, count * _COUNT.size))
        if min(wanted) < 0 or max(wanted) >= limit:
            return
        set_patience(connection, SOURCE_SECONDS)
        for index in wanted:
            while not (chunk := self._provider.get(index, BEAT_SECONDS)):
                connection.sendall(FRAME.pack(BEAT, b""))
            try:
                _send(connection, index, chunk)
            except OSError as error:
                self.has_failed_to_read |= error.errno in _UNREADABLE
                raise


def _send(connection: socket.socket, index: int, chunk: Chunk) -> None:
    connection.sendall(FRAME.pack(index, chunk.digest), _MORE_FOLLOWS)
    if not isinstance(chunk.content, Span):
        connection.sendall(chunk.content)
        return
    descriptor, offset, length = chunk.content
    while length:
        if not (count := os.sendfile(connection.fileno(), descriptor, offset, length)):
            raise ConnectionError("the file is cut short")
        offset, length = offset + count, length - count
