"""What an agent hears from the CLI, and its heartbeat while it works."""

import collections
import contextlib
import hmac
import marshal
import os
import queue
import socket
import struct
import threading
import time
import typing
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.processes import start_daemon_thread
from ezpz.control.messages import AgentHello, BroadcastRoute, Heartbeat, Message

# MERGED ezpz.control.handshake
# How both ends of a connection prove that they hold the run's secret.
#
# The caller sends a random challenge. The listener sends one too, with its proof. The caller sends
# its proof. A proof covers both challenges, the role and the service, so it serves nowhere else.

CHALLENGE_BYTES = 16
PROOF_BYTES = 32


def _proof(secret: str, service: str, role: str, challenges: bytes) -> bytes:
    return hmac.digest(secret.encode(), f"{service} {role} ".encode() + challenges, "sha256")


def answer_challenge(secret: str, service: str, challenge: bytes) -> tuple[bytes, bytes]:
    """Return the listener's reply to a challenge, and the proof that must come back."""
    own = os.urandom(CHALLENGE_BYTES)
    reply = own + _proof(secret, service, "listener", challenge + own)
    return reply, _proof(secret, service, "caller", challenge + own)


def prove_to_listener(secret: str, service: str, challenge: bytes, reply: bytes) -> bytes:
    """Check the listener's reply, and return the caller's proof."""
    challenges = challenge + reply[:CHALLENGE_BYTES]
    check_proof(reply[CHALLENGE_BYTES:], _proof(secret, service, "listener", challenges))
    return _proof(secret, service, "caller", challenges)


def check_proof(offered: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(offered, expected):
        raise PermissionError("the other end is not part of this run")


def handshake_as_caller(connection: socket.socket, secret: str, service: str) -> None:
    connection.sendall(challenge := os.urandom(CHALLENGE_BYTES))
    reply = _read(connection, CHALLENGE_BYTES + PROOF_BYTES)
    connection.sendall(prove_to_listener(secret, service, challenge, reply))


def handshake_as_listener(connection: socket.socket, secret: str, service: str) -> None:
    reply, expected = answer_challenge(secret, service, _read(connection, CHALLENGE_BYTES))
    connection.sendall(reply)
    check_proof(_read(connection, PROOF_BYTES), expected)


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data


# MERGED ezpz.control.wire
# Messages as bytes: a length, the kind's number, and the marshalled fields.
#
# Both ends run the same ezpz, and nothing is decoded before the handshake has succeeded.

MESSAGE_HEADER = struct.Struct("!IB")

_KINDS = typing.get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_MAX_BYTES = 256 << 20


def encode_message(message: Message) -> bytes:
    fields: tuple[typing.Any, ...] = tuple(message)
    body = marshal.dumps(fields)
    return MESSAGE_HEADER.pack(len(body), _NUMBERS[type(message)]) + body


def decode_messages(data: bytes) -> tuple[list[Message], bytes]:
    """Return the whole messages in `data`, and the rest. Raise ValueError for garbage."""
    messages, start = [], 0
    while len(data) - start >= MESSAGE_HEADER.size:
        length, number = MESSAGE_HEADER.unpack_from(data, start)
        if length > _MAX_BYTES or number >= len(_KINDS):
            raise ValueError("no message begins so")
        end = start + MESSAGE_HEADER.size + length
        if end > len(data):
            break
        try:
            messages.append(_KINDS[number]._make(marshal.loads(data[end - length : end])))
        except (EOFError, TypeError) as error:
            raise ValueError(error) from None
        start = end
    return messages, data[start:]


# MERGED ezpz.control.link
# A node's end of the control connection.

CONTROL_SERVICE = "control"

_CONNECT_SECONDS = 10
# The kernel turns callers away while the CLI's queue is full, and that may hold only so many.
_SMALLEST_QUEUE = 128


class ControlAddress(NamedTuple):
    """What the launcher's environment tells the nodes."""

    secret: str
    port: int
    nodes: int
    hosts: list[str]
    """The head node's addresses and names, to try in turn."""

    def __str__(self) -> str:
        return " ".join([self.secret, str(self.port), str(self.nodes), *self.hosts])

    @classmethod
    def parse(cls, text: str) -> "ControlAddress":
        secret, port, nodes, *hosts = text.split()
        return cls(secret, int(port), int(nodes), hosts)


def node_timeout() -> float:
    return min(read_positive_number(os.environ, "EZPZ_NODE_TIMEOUT", 60), 86400)


def enable_keepalive(connection: socket.socket, even_while_sending: bool = False) -> None:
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


class ControlClient:
    """Any thread may send. One receives."""

    def __init__(self, hub: ControlAddress, node: int) -> None:
        self.secret = hub.secret
        self._socket = _connect(hub)
        self.own_address: str = self._socket.getsockname()[0]
        self.server_address: str = self._socket.getpeername()[0]
        self._sending = threading.Lock()
        self._arrived: collections.deque[Message] = collections.deque()
        self._rest = b""
        self.send(AgentHello(node))

    def send(self, *messages: Message) -> None:
        data = b"".join(map(encode_message, messages))
        # `receive` is where a lost connection shows.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def receive(self) -> Message | None:
        """Return the next message, or None once the CLI is gone."""
        try:
            while not self._arrived:
                if not (data := self._socket.recv(1 << 16)):
                    return None
                messages, self._rest = decode_messages(self._rest + data)
                self._arrived.extend(messages)
        except (OSError, ValueError):
            return None
        return self._arrived.popleft()

    def finish_sending(self) -> None:
        """Receive until the end after this. To close first could discard what is still unread."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


def _connect(hub: ControlAddress) -> socket.socket:
    failures: dict[str, OSError] = {}
    candidates = hub.hosts
    for _ in range(2 + hub.nodes // _SMALLEST_QUEUE):
        for host in candidates:
            connection = socket.socket()
            try:
                connection.settimeout(_CONNECT_SECONDS)
                connection.connect((host, hub.port))
                connection.settimeout(None)  # The CLI may be busy, or stopped.
                enable_keepalive(connection)
                handshake_as_caller(connection, hub.secret, CONTROL_SERVICE)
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


# MERGED ezpz.node.orders
# What an agent hears from the CLI, and its heartbeat while it works.

_LOOK_SECONDS = 0.1


class AgentInbox:
    def __init__(self, link: ControlClient) -> None:
        self._link = link
        self._waiting: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._is_working = False
        self.on_route: Callable[[BroadcastRoute], None] | None = None
        """Routes come in the middle of a broadcast, and sometimes just after it."""
        self.hung_up = threading.Event()
        start_daemon_thread(self._listen)

    def take(self) -> Message | None:
        """Return the next order, or None once the CLI is gone."""
        if (order := self._waiting.get()) is None:
            self._waiting.put(None)
        return order

    @contextlib.contextmanager
    def working(
        self, interval: float, heartbeat: Callable[[], Message] = lambda: Heartbeat(0)
    ) -> Iterator[None]:
        """If the CLI hangs up within this block, the agent exits, whatever it is stuck in."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(interval):
                self._link.send(heartbeat())

        start_daemon_thread(beat)
        self._is_working = True
        try:
            yield
        finally:
            self._is_working = False
            done.set()

    def _listen(self) -> None:
        while (order := self._link.receive()) is not None:
            if not isinstance(order, BroadcastRoute):
                self._waiting.put(order)
            elif follow := self.on_route:
                follow(order)
        self._waiting.put(None)
        self.hung_up.set()
        while not self._is_working:  # Orders that had already come may still be taken.
            time.sleep(_LOOK_SECONDS)
        os._exit(0)  # What has arrived of a broadcast stays, for the next run.
