"""A node's end of the control connection."""

import contextlib
import json
import os
import select
import socket
import threading
from collections.abc import Callable

from ezpz.cluster.settings import read_positive
from ezpz.control import (
    ADDRESS_VARIABLE,
    MAX_MESSAGE_BYTES,
    Message,
    encode,
    is_proof,
    proof,
)
from ezpz.errors import EzpzError

_CONNECT_SECONDS = 10
_HANDSHAKE_SECONDS = 120


def node_timeout() -> float:
    return min(read_positive("EZPZ_NODE_TIMEOUT", 60), 86400)


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def keep_alive(connection: socket.socket, even_while_sending: bool = False) -> None:
    """Send each message at once, and notice when the other host is gone."""
    seconds = node_timeout()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, max(1, int(seconds) // 5))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)
        # Not for nodes: it would also end a job whose CLI is merely suspended with Ctrl-Z.
        if even_while_sending:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


class Link:
    def __init__(self, node: int) -> None:
        self.secret, port, *addresses = os.environ.pop(ADDRESS_VARIABLE).split()
        self._sending = threading.Lock()
        failures = []
        for address in addresses:
            try:
                self._connect(address, int(port), node)
                return
            except OSError as error:
                failures.append(f"{address}: {error}")
        raise EzpzError(
            f"{socket.gethostname()} cannot reach ezpz on port {port} ({'; '.join(failures)}); "
            "unless it has just ended, run it on one of the job's nodes"
        )

    def _connect(self, address: str, port: int, node: int) -> None:
        self.socket = socket.socket()
        self.socket.settimeout(_CONNECT_SECONDS)
        self.socket.connect((address, port))
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        keep_alive(self.socket)
        self._lines = self.socket.makefile("rb")
        ours, theirs = os.urandom(16).hex(), (self.receive() or {}).get("challenge")
        self.send(node=node, challenge=ours, proof=proof(self.secret, "node", theirs))
        if not is_proof((self.receive() or {}).get("proof"), self.secret, "hub", ours):
            raise ConnectionError("not this run's ezpz")
        self.socket.settimeout(None)

    def send(self, **message: object) -> None:
        # `receive` is where a lost connection shows.
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(encode(message))

    def hang_up(self) -> None:
        """Wait for the CLI to close first. A reset would discard what it has not read yet."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            while select.select([self.socket], [], [], _CONNECT_SECONDS)[0]:
                with contextlib.suppress(BlockingIOError):  # Another thread may have read it.
                    if not self.socket.recv(1 << 16, socket.MSG_DONTWAIT):
                        return

    def receive(self) -> Message | None:
        """Return the next message, or None once the CLI is gone."""
        try:
            return dict(json.loads(self._lines.readline(MAX_MESSAGE_BYTES)))
        except (OSError, ValueError, TypeError):
            return None
