"""The CLI's end of the control connection: one launcher, its nodes and our signals, as events."""

import collections
import contextlib
import json
import os
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from ezpz.cluster.hostnames import HostIndex, address_towards, is_loopback
from ezpz.control import (
    ADDRESS_VARIABLE,
    JOB_SIGNALS,
    MAX_MESSAGE_BYTES,
    Message,
    encode,
    is_proof,
    proof,
    shell_status,
)
from ezpz.control.link import keep_alive, node_timeout
from ezpz.errors import EzpzError

_MAX_HELLO_BYTES = 1024
_SEND_SECONDS = 30
_EXIT_SECONDS = 5
_LONGEST_WAIT_SECONDS = 3600
_NO_PROGRAM = (subprocess.DEVNULL, 2, None)


@dataclass(frozen=True)
class Joined:
    node: int


@dataclass(frozen=True)
class Said:
    node: int
    message: Message


@dataclass(frozen=True)
class Left:
    node: int


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class LauncherExited:
    status: int


@dataclass(frozen=True)
class Input:
    data: bytes


@dataclass(frozen=True)
class OutputFailed:
    error: OSError


@dataclass(frozen=True)
class Written:
    """So many bytes of a node's output have left."""

    node: int
    size: int


Event = Joined | Said | Left | Signalled | LauncherExited | Input | OutputFailed | Written


@dataclass(eq=False)
class _Peer:
    socket: socket.socket
    challenge: str = field(default_factory=lambda: secrets.token_hex(16))
    buffer: bytes = b""
    node: int | None = None


class Hub:
    """Starts a launcher on entry. On exit it hangs up, which makes every node clean itself."""

    def __init__(
        self, hosts: Sequence[str], argv: Sequence[str], stdio: Sequence[int | None] = _NO_PROGRAM
    ) -> None:
        """`stdio` are the launcher's stdin, stdout and stderr; None inherits."""
        node_timeout()  # A bad value is refused before anything starts.
        self._hosts, self._argv, self._stdio = hosts, argv, stdio
        self.secret = secrets.token_hex(16)
        self._nodes: dict[int, _Peer] = {}
        self._events: collections.deque[Event] = collections.deque()
        self._reported_exit = False
        self.patience: float = _EXIT_SECONDS

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._catch_signals(stack)
            addresses = _own_addresses(self._hosts)
            self.interface = "127.0.0.1" if addresses == ["127.0.0.1"] else ""
            self._listener = socket.create_server(
                (self.interface, 0), backlog=len(self._hosts) + 128
            )
            self._selector.register(stack.enter_context(self._listener), selectors.EVENT_READ)
            _allow_descriptors(len(self._hosts) + 256)
            port = str(self._listener.getsockname()[1])
            self._launcher = subprocess.Popen(
                self._argv,
                env={**os.environ, ADDRESS_VARIABLE: " ".join([self.secret, port, *addresses])},
                stdin=self._stdio[0],
                stdout=self._stdio[1],
                stderr=self._stdio[2],
                # Ctrl-C must reach ezpz alone: srun answers a signal by killing its tasks.
                start_new_session=True,
            )
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._listener.close()
            for key in list(self._selector.get_map().values()):
                if key.data:
                    key.data.socket.close()
            for number in (0, signal.SIGTERM, signal.SIGKILL):
                if self._launcher.poll() is None:
                    os.killpg(self._launcher.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._launcher.wait(self.patience)

    def _catch_signals(self, stack: contextlib.ExitStack) -> None:
        self._signals, self._waker = map(stack.enter_context, socket.socketpair())
        self._waker.setblocking(False)
        self._selector.register(self._signals, selectors.EVENT_READ)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._waker.fileno()))
        for number in (*JOB_SIGNALS, signal.SIGCHLD):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))

    @property
    def connected(self) -> Collection[int]:
        return self._nodes.keys()

    def post(self, event: Event) -> None:
        """Add an event from another thread."""
        self._events.append(event)
        with contextlib.suppress(OSError):
            self._waker.send(bytes([signal.SIGCHLD]))

    def send(self, node: int, **message: object) -> None:
        if peer := self._nodes.get(node):
            self._send(peer, message)

    def send_all(self, **message: object) -> None:
        for peer in list(self._nodes.values()):
            self._send(peer, message)

    def next_event(self, deadline: float | None = None) -> Event | None:
        """Return the next event, or None when `time.monotonic()` passes `deadline`."""
        while not self._events:
            exited = not self._reported_exit and self._launcher.poll() is not None
            left = _LONGEST_WAIT_SECONDS if deadline is None else deadline - time.monotonic()
            wait = max(0, min(left, _LONGEST_WAIT_SECONDS))
            ready = self._selector.select(0 if exited else wait)
            for key, _ in ready:
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj is self._signals:
                    numbers = self._signals.recv(256)
                    self._events.extend(Signalled(n) for n in numbers if n != signal.SIGCHLD)
                else:
                    self._read(key.data)
            # The nodes' last words come before the launcher's end.
            if exited and not ready:
                self._reported_exit = True
                return LauncherExited(shell_status(self._launcher.returncode))
            if wait == 0 and not self._events:
                return None
        return self._events.popleft()

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            peer = _Peer(self._listener.accept()[0])
            peer.socket.settimeout(_SEND_SECONDS)
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)
            keep_alive(peer.socket, even_while_sending=True)
            self._send(peer, {"challenge": peer.challenge})

    def _read(self, peer: _Peer) -> None:
        try:
            data = peer.socket.recv(1 << 16)
            *lines, peer.buffer = (peer.buffer + data).split(b"\n")
            for line in lines:
                if peer.node is not None:
                    self._events.append(Said(peer.node, json.loads(line)))
                elif len(line) > _MAX_HELLO_BYTES or not self._admit(peer, json.loads(line)):
                    return self._drop(peer)
        except (OSError, ValueError, RecursionError):
            return self._drop(peer)
        limit = _MAX_HELLO_BYTES if peer.node is None else MAX_MESSAGE_BYTES
        if not data or len(peer.buffer) > limit:
            self._drop(peer)

    def _admit(self, peer: _Peer, hello: object) -> bool:
        if not isinstance(hello, dict):
            return False
        if not is_proof(hello.get("proof"), self.secret, "node", peer.challenge):
            return False
        node = hello["node"]
        if node in self._nodes or node not in range(len(self._hosts)):
            return False
        peer.node, self._nodes[node] = node, peer
        self._events.append(Joined(node))
        self._send(peer, {"proof": proof(self.secret, "hub", hello["challenge"])})
        return True

    def _send(self, peer: _Peer, message: Message) -> None:
        try:
            peer.socket.sendall(encode(message))
        except OSError:
            with contextlib.suppress(OSError):  # The next read then ends, and drops the peer.
                peer.socket.shutdown(socket.SHUT_RDWR)

    def _drop(self, peer: _Peer) -> None:
        self._selector.unregister(peer.socket)
        peer.socket.close()
        if peer.node is not None:
            del self._nodes[peer.node]
            self._events.append(Left(peer.node))


def _own_addresses(hosts: Sequence[str]) -> list[str]:
    here = HostIndex(hosts).this_machine()
    if not (remote := next((h for h in hosts if h != here and not is_loopback(h)), None)):
        return ["127.0.0.1"]
    return [*filter(None, [address_towards(remote)]), socket.gethostname()]


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < count:
        raise EzpzError(
            f"this many nodes need {count} open files and the limit is {hard}; "
            "raise `ulimit -Hn`, or use fewer nodes"
        )
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
