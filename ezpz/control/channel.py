"""One authenticated connection between the CLI and an agent: its protocol, and the agent's end.

First both ends prove that they hold the run's secret. The caller sends a random challenge. The
listener sends one too, with its proof. The caller sends its proof. A proof covers both challenges,
the role and the service, so it serves nowhere else.

Each message is then a length, the number of its kind, and its marshalled fields. Both ends run the
same ezpz, and nothing is decoded before the handshake has succeeded.
"""

import contextlib
import hmac
import marshal
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.processes import start_daemon_thread
from ezpz.control import messages
from ezpz.control.messages import Message

CONTROL_SERVICE = "control"
CHALLENGE_BYTES = 16
PROOF_BYTES = 32

_HEADER = struct.Struct("!IB")
_KINDS: list[Any] = [kind for kind in vars(messages).values() if hasattr(kind, "_fields")]
_KIND_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_MAX_MESSAGE_BYTES = 256 << 20
_CONNECT_SECONDS = 10
# The kernel turns callers away while the CLI's backlog is full, and that may hold only so many.
_SMALLEST_BACKLOG = 128


def _proof(secret: str, service: str, role: str, challenges: bytes) -> bytes:
    return hmac.digest(secret.encode(), f"{service} {role} ".encode() + challenges, "sha256")


def answer_handshake(secret: str, service: str, challenge: bytes) -> tuple[bytes, bytes]:
    """Return a server's reply to a client's HMAC challenge, and the proof that the client owes."""
    own = os.urandom(CHALLENGE_BYTES)
    reply = own + _proof(secret, service, "listener", challenge + own)
    return reply, _proof(secret, service, "caller", challenge + own)


def answer_server_proof(secret: str, service: str, challenge: bytes, reply: bytes) -> bytes:
    """Check a server's HMAC proof of the run's secret, and return the client's own proof."""
    challenges = challenge + reply[:CHALLENGE_BYTES]
    check_auth_proof(reply[CHALLENGE_BYTES:], _proof(secret, service, "listener", challenges))
    return _proof(secret, service, "caller", challenges)


def check_auth_proof(offered: bytes, expected: bytes) -> None:
    """Raise PermissionError unless a peer's HMAC proves that it knows the run's shared secret."""
    if not hmac.compare_digest(offered, expected):
        raise PermissionError("the other end is not part of this run")


def handshake_as_client(connection: socket.socket, secret: str, service: str) -> None:
    """Authenticate both ends of a blocking socket, as the end that connected."""
    challenge = os.urandom(CHALLENGE_BYTES)
    connection.sendall(challenge)
    reply = _receive_exactly(connection, CHALLENGE_BYTES + PROOF_BYTES)
    connection.sendall(answer_server_proof(secret, service, challenge, reply))


def handshake_as_server(connection: socket.socket, secret: str, service: str) -> None:
    """Authenticate both ends of a blocking socket, as the end that accepted."""
    challenge = _receive_exactly(connection, CHALLENGE_BYTES)
    reply, expected = answer_handshake(secret, service, challenge)
    connection.sendall(reply)
    check_auth_proof(_receive_exactly(connection, PROOF_BYTES), expected)


def _receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data


def encode_message(message: Message) -> bytes:
    """Serialize a message between ezpz's CLI and its agent on a node into the bytes to send."""
    body = marshal.dumps(tuple(message))
    return _HEADER.pack(len(body), _KIND_NUMBERS[type(message)]) + body


def decode_messages(data: bytes) -> tuple[list[Message], bytes]:
    """Return the whole messages in `data`, and the bytes left. Raise ValueError for garbage."""
    decoded, start = [], 0
    while len(data) - start >= _HEADER.size:
        length, number = _HEADER.unpack_from(data, start)
        if length > _MAX_MESSAGE_BYTES or number >= len(_KINDS):
            raise ValueError("no message begins so")
        end = start + _HEADER.size + length
        if end > len(data):
            break
        try:
            decoded.append(_KINDS[number]._make(marshal.loads(data[end - length : end])))
        except (EOFError, TypeError) as error:
            raise ValueError(error) from None
        start = end
    return decoded, data[start:]


class ControlAddress(NamedTuple):
    """Where agents find the ezpz CLI, and the run's secret. It reaches them as `EZPZ_CONTROL`."""

    secret: str
    port: int
    nodes: int
    hosts: list[str]
    """The head node's addresses and names, to try in turn."""

    def __str__(self) -> str:
        return " ".join([self.secret, str(self.port), str(self.nodes), *self.hosts])

    @classmethod
    def parse(cls, text: str) -> "ControlAddress":
        """Read the ezpz CLI's address from the value of `EZPZ_CONTROL`."""
        secret, port, nodes, *hosts = text.split()
        return cls(secret, int(port), int(nodes), hosts)


def dead_node_timeout(env: Mapping[str, str]) -> float:
    """Return the seconds after which a host that answers no packets counts as gone."""
    return min(read_positive_number(env, "EZPZ_NODE_TIMEOUT", 60), 86400)


def enable_keepalive(connection: socket.socket, seconds: float, while_sending: bool) -> None:
    """Make a socket send at once, and fail when the other host has been gone for `seconds`."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, max(1, int(seconds) // 5))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)
        if while_sending:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


class ControlClient:
    """A node's agent's connection to the CLI. Any thread may send, but only one may receive."""

    def __init__(self, server: ControlAddress, node: int, env: Mapping[str, str]) -> None:
        self.secret = server.secret
        self._socket = _connect(server, dead_node_timeout(env))
        self.own_address: str = self._socket.getsockname()[0]
        self.server_address: str = self._socket.getpeername()[0]
        self._sending = threading.Lock()
        self.send(messages.AgentHello(node))

    def send(self, *batch: Message) -> None:
        """Send messages to the ezpz CLI. A lost connection shows only in `incoming`."""
        data = b"".join(map(encode_message, batch))
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def incoming(self) -> Iterator[Message]:
        """Yield the ezpz CLI's messages until it is gone. Call this only once."""
        undecoded = b""
        with contextlib.suppress(OSError, ValueError):
            while data := self._socket.recv(1 << 16):
                decoded, undecoded = decode_messages(undecoded + data)
                yield from decoded

    def finish_sending(self) -> None:
        """Tell the CLI that no more messages follow. Closing instead could discard unread ones."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


def _connect(server: ControlAddress, timeout: float) -> socket.socket:
    failures: dict[str, OSError] = {}
    candidates = server.hosts
    for _ in range(2 + server.nodes // _SMALLEST_BACKLOG):
        for host in candidates:
            connection = socket.socket()
            try:
                connection.settimeout(_CONNECT_SECONDS)
                connection.connect((host, server.port))
                connection.settimeout(None)  # The CLI may be busy, or stopped.
                # A timeout while sending would end a job whose CLI is only suspended with Ctrl-Z.
                enable_keepalive(connection, timeout, while_sending=False)
                handshake_as_client(connection, server.secret, CONTROL_SERVICE)
                return connection
            except OSError as error:
                connection.close()
                failures[host] = error
        overloaded = (TimeoutError, ConnectionResetError)
        candidates = [host for host in candidates if isinstance(failures[host], overloaded)]
    causes = "; ".join(f"{host}: {error}" for host, error in failures.items())
    raise EzpzError(
        f"{socket.gethostname()} cannot reach ezpz on port {server.port} ({causes}); "
        "unless it has just ended, run it on one of the job's nodes"
    )


class AgentInbox:
    """The queue of messages that a node's agent has from the CLI, which a thread keeps filled.

    That thread first shows each message to `overhear`, which returns whether it has dealt with it.
    It calls `before_exit` if it ends the process, because the CLI has hung up during some work.
    """

    def __init__(
        self,
        client: ControlClient,
        overhear: Callable[[Message], bool] = lambda _: False,
        before_exit: Callable[[], object] = lambda: None,
    ) -> None:
        self.client, self._overhear, self._before_exit = client, overhear, before_exit
        self._waiting: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._is_working = False
        self.on_route: Callable[[messages.BroadcastRoute], None] | None = None
        """Gets the routes, which skip the queue since they come in the middle of a broadcast."""
        self.hung_up = threading.Event()
        start_daemon_thread(self._listen)

    def next_message(self) -> Message | None:
        """Wait for the ezpz CLI's next message. Return None once the CLI is gone."""
        message = self._waiting.get()
        if message is None:
            self._waiting.put(None)
        return message

    @contextlib.contextmanager
    def sending_heartbeats(
        self, interval: float, heartbeat: Callable[[], Message] = lambda: messages.Heartbeat(0)
    ) -> Iterator[None]:
        """Send heartbeats while a block runs, and exit the process if the CLI hangs up in it."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(interval):
                self.client.send(heartbeat())

        start_daemon_thread(beat)
        self._is_working = True
        try:
            yield
        finally:
            self._is_working = False
            done.set()

    def _listen(self) -> None:
        for message in self.client.incoming():
            if self._overhear(message):
                continue
            if not isinstance(message, messages.BroadcastRoute):
                self._waiting.put(message)
            elif follow := self.on_route:
                follow(message)
        self._waiting.put(None)
        self.hung_up.set()
        while not self._is_working:  # Messages that had already come may still be taken.
            time.sleep(0.1)
        self._before_exit()
        os._exit(0)  # What has arrived of a broadcast stays, for the next run.
