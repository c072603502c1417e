"""The CLI's end of the control connection: one launcher, its nodes and our signals, as events."""

import collections
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Self

from ezpz.cluster.hostnames import address_towards, is_loopback
from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import (
    ENDING_SIGNALS,
    JOB_SIGNALS,
    USER_SIGNALS,
    allow_open_files,
    deferred_signals,
    open_files_needed,
    shell_status,
)
from ezpz.control.clock import RunningClock
from ezpz.control.connections import Connections
from ezpz.control.events import Event, LauncherExited, Send, Signalled, Tick
from ezpz.control.link import HubAddress, node_timeout
from ezpz.control.wire import encode

_TICK_SECONDS = 0.1
# A pause before each sweep lets it read many nodes, where otherwise each would wake the CLI.
_PAUSE_SECONDS, _PAUSING_NODES = 0.04, 256
_EXIT_SECONDS = 5
_OWN_FILES = 256
# A launcher holds some pipes for each task on its own machine, and inherits our limit.
_FILES_PER_TASK = 4
_NO_PROGRAM = (subprocess.DEVNULL, 2, None)


class Hub:
    """Starts a launcher on entry. On exit it hangs up, which makes every node clean itself."""

    def __init__(
        self,
        hosts: Sequence[str],
        local_host: str | None,
        argv: Sequence[str],
        stdio: Sequence[int | None] = _NO_PROGRAM,
        tasks_per_node: int = 1,
    ) -> None:
        """`stdio` are the launcher's stdin, stdout and stderr; None inherits."""
        node_timeout()  # A bad value is refused before anything starts.
        self.hosts, self.local_host = hosts, local_host
        self._argv, self._stdio, self._tasks_per_node = argv, stdio, tasks_per_node
        self._clock = RunningClock()
        self._posted: collections.deque[Event | Send] = collections.deque()
        self.events = self._sweep_for_ever()
        """A loop over these may break, and another go on where it stopped."""
        self.patience: float = _EXIT_SECONDS
        """How long the launcher may take to end, and then to heed each signal."""
        self.late_signal = 0
        """After the exit: an ending signal that came too late to be an event."""

    @property
    def now(self) -> float:
        return self._clock.now

    @property
    def secret(self) -> str:
        return self._connections.secret

    def __enter__(self) -> Self:
        nodes = len(self.hosts)
        files = allow_open_files(open_files_needed(nodes + _FILES_PER_TASK * self._tasks_per_node))
        if files < nodes + _OWN_FILES:
            raise EzpzError(
                f"this many nodes need {nodes + _OWN_FILES} open files and the limit is {files}; "
                "raise `ulimit -Hn`, or use fewer nodes"
            )
        addresses = self._own_addresses()
        self.interface = "127.0.0.1" if addresses == ["127.0.0.1"] else ""
        with contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._wakings, self._waker = map(stack.enter_context, socket.socketpair())
            self._waker.setblocking(False)
            self._selector.register(self._wakings, selectors.EVENT_READ)
            self._catch_signals(stack)
            most_sockets = files - _OWN_FILES // 2
            self._connections = Connections(self._selector, self.interface, nodes, most_sockets)
            stack.callback(self._connections.listener.close)
            port = self._connections.listener.getsockname()[1]
            address = HubAddress(self.secret, port, nodes, addresses)
            self._launcher = subprocess.Popen(
                self._argv,
                env={**os.environ, ADDRESS_VARIABLE: str(address)},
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
            self._connections.close()
            ended_well = True
            for number in (0, signal.SIGTERM, signal.SIGKILL):
                if self._launcher.poll() is None:
                    ended_well = number == 0
                    os.killpg(self._launcher.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._launcher.wait(self.patience)
            if self._launcher.returncode or not ended_well:
                # Open MPI's ssh to a node that is cut off would hold the user's pipe for ever.
                processes.send_signal(processes.session_members(self._launcher.pid), signal.SIGKILL)

    def _own_addresses(self) -> list[str]:
        for host in self.hosts:
            if host != self.local_host and not is_loopback(host):
                return [*filter(None, [address_towards(host)]), socket.gethostname()]
        return ["127.0.0.1"]

    def _catch_signals(self, stack: contextlib.ExitStack) -> None:
        # A pipe that nothing else writes to, and which holds 65,536 signals.
        self._signals, sink = os.pipe()
        for end in (self._signals, sink):
            os.set_blocking(end, False)
            stack.callback(os.close, end)
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._unread_signals: collections.deque[int] = collections.deque()
        stack.callback(self._note_late_signal)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink))
        for number in (*JOB_SIGNALS, signal.SIGCHLD):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))

    def _read_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._signals, 1 << 16)
            self._unread_signals.extend(number for number in numbers if number != signal.SIGCHLD)

    def _note_late_signal(self) -> None:
        self._read_signals()
        self.late_signal = next((n for n in self._unread_signals if n in ENDING_SIGNALS), 0)
        deferred_signals.update(n for n in self._unread_signals if n in USER_SIGNALS)

    def post(self, *items: Event | Send) -> None:
        """From another thread: add events, or send."""
        self._posted.extend(items)
        with contextlib.suppress(OSError):  # If it is full, the hub is awake.
            self._waker.send(b"!")

    def send(self, action: Send) -> None:
        data, peers = b"".join(map(encode, action.messages)), self._connections.nodes
        for node in peers if action.nodes is None else action.nodes:
            if node in peers:
                self._connections.send(peers[node], data)

    def _sweep_for_ever(self) -> Iterator[Event]:
        has_reported_exit = False
        while True:
            is_exit_due = not has_reported_exit and self._launcher.poll() is not None
            if len(self.hosts) >= _PAUSING_NODES:
                with self._clock.waiting(_PAUSE_SECONDS):
                    time.sleep(_PAUSE_SECONDS)
            began, wait = self._clock.count_work(), 0 if is_exit_due else _TICK_SECONDS
            with self._clock.waiting(wait):
                ready = self._selector.select(wait)
            yield from self._read_all(ready)
            if is_exit_due:  # The nodes' last words have come before it.
                has_reported_exit = True
                yield LauncherExited(shell_status(self._launcher.returncode))
            self._connections.drop_strangers(began)
            yield Tick(began)

    def _read_all(self, ready: list[tuple[selectors.SelectorKey, int]]) -> Iterator[Event]:
        """Each socket is read only when the last one's events have been dealt with."""
        self._read_signals()
        while self._unread_signals:
            yield Signalled(self._unread_signals.popleft())
        for number, (key, readiness) in enumerate(ready, start=1):
            if key.data:
                if readiness & selectors.EVENT_WRITE:
                    self._connections.send_more(key.data)
                if readiness & selectors.EVENT_READ:
                    yield from self._connections.read(key.data)
            elif key.fileobj is self._connections.listener:
                self._connections.accept(self.now)
            elif key.fileobj is self._wakings:
                self._wakings.recv(1 << 12)
            if number % 256 == 0:
                self._clock.count_work()
        for _ in range(len(self._posted)):
            if isinstance(item := self._posted.popleft(), Send):
                self.send(item)
            else:
                yield item
