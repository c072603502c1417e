"""A node's end of the control connection."""

import collections
import contextlib
import os
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.control import handshake
from ezpz.control.messages import Hello, Message
from ezpz.control.wire import decode, encode

SERVICE = "control"

_CONNECT_SECONDS = 10
# The kernel turns callers away while the CLI's queue is full, and that may hold only so many.
_SMALLEST_QUEUE = 128


class HubAddress(NamedTuple):
    """What the launcher's environment tells the nodes."""

    secret: str
    port: int
    nodes: int
    hosts: list[str]
    """The head node's addresses and names, to try in turn."""

    def __str__(self) -> str:
        return " ".join([self.secret, str(self.port), str(self.nodes), *self.hosts])

    @classmethod
    def parse(cls, text: str) -> "HubAddress":
        secret, port, nodes, *hosts = text.split()
        return cls(secret, int(port), int(nodes), hosts)


def node_timeout() -> float:
    return min(read_positive_number(os.environ, "EZPZ_NODE_TIMEOUT", 60), 86400)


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
    """Any thread may send. One receives."""

    def __init__(self, hub: HubAddress, node: int) -> None:
        self.secret = hub.secret
        self._socket = _connect(hub)
        self.own_address: str = self._socket.getsockname()[0]
        self.hub_address: str = self._socket.getpeername()[0]
        self._sending = threading.Lock()
        self._arrived: collections.deque[Message] = collections.deque()
        self._rest = b""
        self.send(Hello(node))

    def send(self, *messages: Message) -> None:
        data = b"".join(map(encode, messages))
        # `receive` is where a lost connection shows.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def receive(self) -> Message | None:
        """Return the next message, or None once the CLI is gone."""
        try:
            while not self._arrived:
                if not (data := self._socket.recv(1 << 16)):
                    return None
                messages, self._rest = decode(self._rest + data)
                self._arrived.extend(messages)
        except (OSError, ValueError):
            return None
        return self._arrived.popleft()

    def finish_sending(self) -> None:
        """Receive until the end after this. To close first could discard what is still unread."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


def _connect(hub: HubAddress) -> socket.socket:
    failures: dict[str, OSError] = {}
    candidates = hub.hosts
    for _ in range(2 + hub.nodes // _SMALLEST_QUEUE):
        for host in candidates:
            connection = socket.socket()
            try:
                connection.settimeout(_CONNECT_SECONDS)
                connection.connect((host, hub.port))
                connection.settimeout(None)  # The CLI may be busy, or stopped.
                keep_alive(connection)
                handshake.as_caller(connection, hub.secret, SERVICE)
                return connection
            except OSError as error:
                connection.close()
                failures[host] = error
        overloaded = (TimeoutError, ConnectionResetError)
        candidates = [host for host in candidates if isinstance(failures[host], overloaded)]
    causes = "; ".join(f"{host}: {error}" for host, error in failures.items())
    raise EzpzError(
        f"{socket.gethostname()} cannot reach ezpz on port {hub.port} ({causes}); "
        "unless it has just ended, run it on one of the job's nodes"
    )
