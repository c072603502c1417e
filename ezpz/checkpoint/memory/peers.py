"""Copies state files between nodes over TCP: to a peer for safety, and back to a spare.

Each rank listens. A connection starts with a secret that only the job's ranks have, and then
carries requests to store or to send a file of the listener's folder.
"""

import collections
import contextlib
import os
import secrets
import socket
import struct
import threading
from pathlib import Path
from typing import NamedTuple

from ezpz.checkpoint.memory.state_file import open_private
from ezpz.distributed.tcp_tree import close_in_children, own_address, read_exactly

WRITING_PREFIX = "unfinished-"
"""Starts the name of a file that is being written."""

_REQUEST = struct.Struct("<?64pQ")  # Whether to store, the file's name, and its size.
_SIZE = struct.Struct("<Q")
_CONNECT_SECONDS = 10
_BLOCK_BYTES = 4 << 20


class PeerAddress(NamedTuple):
    """Where a rank listens, and the secret that it asks for."""

    host: str
    port: int
    secret: bytes


class PeerServer:
    """Stores other nodes' state files in a folder, and sends that folder's files on request."""

    def __init__(self, folder: Path) -> None:
        family, bound, host = own_address()
        self._folder, self._listener = folder, socket.create_server((bound, 0), family=family)
        self.address = PeerAddress(host, self._listener.getsockname()[1], secrets.token_bytes(16))
        close_in_children(self._listener)
        threading.Thread(target=self._accept, name="ezpz-peers", daemon=True).start()

    def close(self) -> None:
        """Stop listening. Open connections end when their other side closes them."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                close_in_children(connection)
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        stored: collections.deque[Path] = collections.deque()
        with connection, contextlib.suppress(OSError):  # The other side reports a failure.
            connection.settimeout(_CONNECT_SECONDS)
            offered = read_exactly(connection, len(self.address.secret))
            if not secrets.compare_digest(offered, self.address.secret):
                return
            connection.settimeout(None)
            while True:
                stores, name, size = _REQUEST.unpack(read_exactly(connection, _REQUEST.size))
                path = self._folder / Path(name.decode()).name
                if stores:
                    # The sender goes on only once its last file is whole on every node.
                    oldest = stored.popleft() if len(stored) == 2 else None
                    _receive_file(connection, path, size, oldest)
                    stored.append(path)
                    connection.sendall(b"!")
                else:
                    with path.open("rb") as file:
                        connection.sendall(_SIZE.pack(os.fstat(file.fileno()).st_size))
                        connection.sendfile(file)


class PeerConnection:
    """A connection to another node's `PeerServer`."""

    def __init__(self, address: PeerAddress) -> None:
        self._socket = socket.create_connection(address[:2], _CONNECT_SECONDS)
        self._socket.settimeout(None)  # The job may be suspended. The launch notices a lost node.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        close_in_children(self._socket)
        self._socket.sendall(address.secret)

    def store(self, name: str, content: bytes | memoryview) -> None:
        """Have the peer keep a file, in place of the one before the last that it was sent."""
        self._socket.sendall(_REQUEST.pack(True, name.encode(), len(content)))
        self._socket.sendall(content)
        read_exactly(self._socket, 1)

    def fetch(self, path: Path) -> None:
        """Copy the peer's file of this name to the path."""
        self._socket.sendall(_REQUEST.pack(False, path.name.encode(), 0))
        (size,) = _SIZE.unpack(read_exactly(self._socket, _SIZE.size))
        _receive_file(self._socket, path, size, None)

    def close(self) -> None:
        """Close the connection."""
        self._socket.close()


def _receive_file(connection: socket.socket, path: Path, size: int, reused: Path | None) -> None:
    """Write a file from a connection. Filling a `reused` one is faster than taking new memory."""
    unfinished = path.with_name(WRITING_PREFIX + path.name)
    if reused:
        reused.rename(unfinished)
    with open(unfinished, "r+b" if reused else "wb", opener=open_private) as file:
        block = memoryview(bytearray(min(size, _BLOCK_BYTES)))
        while size:
            if not (count := connection.recv_into(block[:size])):
                raise ConnectionResetError
            size -= file.write(block[:count])
    unfinished.rename(path)
