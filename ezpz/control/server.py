"""The agents of one start of a launcher: runs a `ReplyGatherer` on a hub, and keeps the results."""

import collections
import contextlib
import errno
import os
import secrets
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from ezpz.cluster.hosts import abbreviate_hosts, is_loopback, local_address_towards
from ezpz.cluster.launchers import start_timeout
from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import (
    ENDING_SIGNALS,
    JOB_SIGNALS,
    USER_SIGNALS,
    Interrupted,
    allow_open_files,
    deferred_signals,
    open_files_needed,
    shell_status,
    start_daemon_thread,
)
from ezpz.control import channel
from ezpz.control.channel import (
    CONTROL_SERVICE,
    ControlAddress,
    decode_messages,
    enable_keepalive,
    encode_message,
    node_timeout,
)
from ezpz.control.events import (
    CliSignalled,
    ClockTick,
    Event,
    HostsProbed,
    LauncherExited,
    NodeConnected,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
)
from ezpz.control.gathering import UNREACHABLE, AgentRequest, HostResults, ProbeHosts, ReplyGatherer
from ezpz.control.messages import AgentHello, CallFunction, Message, NodeSignalled, RequestFailed

# MERGED ezpz.control.clock
# The head node's clock, which counts only the time in which the CLI could run.

_WAKING_SECONDS = 0.01


class RunningClock:
    """It counts waits, up to their planned length, and between them CPU time.

    So it stands still while the CLI is stopped, and slows down when it is starved. Nodes wait for
    the CLI then, and must not be blamed for it.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def count_work(self) -> float:
        wall, cpu = time.monotonic(), time.process_time()
        self.now += min(wall - self._wall, cpu - self._cpu)
        self._wall, self._cpu = wall, cpu
        return self.now

    @contextlib.contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        self.count_work()
        yield
        wall = time.monotonic()
        self.now += min(wall - self._wall, seconds + _WAKING_SECONDS)
        self._wall, self._cpu = wall, time.process_time()


# MERGED ezpz.control.connections
# The hub's sockets: admits nodes, drops strangers, and reads and writes without ever waiting.

_BLOCK = 1 << 16
# More than a node's window, so one read takes all that it has sent.
_MOST_BLOCKS = 64
_STRANGER_SECONDS = 30


class Peer:
    __slots__ = ("expected_proof", "is_proved", "node", "socket", "unread", "unsent")

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = self.unsent = self.expected_proof = b""
        self.is_proved = False
        self.node: int | None = None


class Connections:
    def __init__(
        self, selector: selectors.BaseSelector, interface: str, nodes: int, most_sockets: int
    ) -> None:
        self.secret = secrets.token_hex(16)
        self.nodes: dict[int, Peer] = {}
        self._selector, self._count, self._most_sockets = selector, nodes, most_sockets
        self._strangers: dict[Peer, float] = {}
        """Each with its deadline, the oldest first."""
        self.listener = socket.create_server((interface, 0), backlog=nodes + 128)
        self.listener.setblocking(False)
        enable_keepalive(self.listener, even_while_sending=True)  # Its connections inherit this.
        selector.register(self.listener, selectors.EVENT_READ)

    def close(self) -> None:
        self.listener.close()
        for peer in (*self.nodes.values(), *self._strangers):
            peer.socket.close()

    def accept(self, now: float) -> None:
        # Not without end, since those that have come need reading too.
        for _ in range(self._count + 128):
            try:
                peer = Peer(self.listener.accept()[0])
            except OSError as error:
                if error.errno == errno.EMFILE and self._strangers:
                    self._drop(next(iter(self._strangers)))
                return
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)
            self._strangers[peer] = now + _STRANGER_SECONDS
            if len(self._strangers) + len(self.nodes) > self._most_sockets:
                self._drop(next(iter(self._strangers)))

    def drop_strangers(self, now: float) -> None:
        while self._strangers and next(iter(self._strangers.values())) < now:
            self._drop(next(iter(self._strangers)))

    def read(self, peer: Peer) -> list[Event]:
        if peer.node is None and peer not in self._strangers:  # It was dropped in this sweep.
            return []
        events: list[Event] = []
        is_open = self._receive(peer)
        try:
            if peer.is_proved or self._shake_hands(peer):
                messages, peer.unread = decode_messages(peer.unread)
                for message in messages:
                    if peer.node is not None:
                        events.append(NodeMessage(peer.node, message))
                    else:
                        events.append(self._admit(peer, message))
        except (PermissionError, ValueError):
            is_open = False
        if not is_open:
            self._drop(peer)
            if peer.node is not None:
                events.append(NodeDisconnected(peer.node))
        return events

    def _receive(self, peer: Peer) -> bool:
        """Return whether the connection is still open."""
        blocks, is_open = [peer.unread], True
        try:
            for _ in range(_MOST_BLOCKS if peer.is_proved else 1):
                blocks.append(block := peer.socket.recv(_BLOCK, socket.MSG_DONTWAIT))
                if len(block) < _BLOCK:
                    is_open = bool(block)
                    break
        except BlockingIOError:
            pass
        except OSError:
            is_open = False
        peer.unread = b"".join(blocks)
        return is_open

    def _shake_hands(self, peer: Peer) -> bool:
        """Return whether the peer has now proved itself."""
        if not peer.expected_proof and len(peer.unread) >= channel.CHALLENGE_BYTES:
            challenge = peer.unread[: channel.CHALLENGE_BYTES]
            peer.unread = peer.unread[channel.CHALLENGE_BYTES :]
            reply, peer.expected_proof = channel.answer_challenge(
                self.secret, CONTROL_SERVICE, challenge
            )
            self.send(peer, reply)
        if peer.expected_proof and len(peer.unread) >= channel.PROOF_BYTES:
            channel.check_proof(peer.unread[: channel.PROOF_BYTES], peer.expected_proof)
            peer.unread, peer.is_proved = peer.unread[channel.PROOF_BYTES :], True
        return peer.is_proved

    def _admit(self, peer: Peer, hello: object) -> NodeConnected:
        if not isinstance(hello, AgentHello) or hello.node in self.nodes:
            raise ValueError("no new node")
        if hello.node not in range(self._count):
            raise ValueError("no node of this job")
        del self._strangers[peer]
        peer.node, self.nodes[hello.node] = hello.node, peer
        return NodeConnected(hello.node)

    def send(self, peer: Peer, data: bytes) -> None:
        if peer.unsent:
            peer.unsent += data
            return
        peer.unsent = _send_some(peer.socket, data)
        if peer.unsent:
            self._selector.modify(peer.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, peer)

    def send_more(self, peer: Peer) -> None:
        if peer.unsent:
            peer.unsent = _send_some(peer.socket, peer.unsent)
            if not peer.unsent:
                self._selector.modify(peer.socket, selectors.EVENT_READ, peer)

    def _drop(self, peer: Peer) -> None:
        self._selector.unregister(peer.socket)
        peer.socket.close()
        peer.unsent = b""
        if peer.node is None:
            del self._strangers[peer]
        else:
            del self.nodes[peer.node]


def _send_some(connection: socket.socket, data: bytes) -> bytes:
    """Return what is left to send."""
    try:
        return data[connection.send(data, socket.MSG_DONTWAIT) :]
    except BlockingIOError:
        return data
    except OSError:  # The next read finds the connection broken.
        return b""


# MERGED ezpz.control.hub
# The CLI's end of the control connection: one launcher, its nodes and our signals, as events.

_TICK_SECONDS = 0.1
# A pause before each sweep lets it read many nodes, where otherwise each would wake the CLI.
_PAUSE_SECONDS, _PAUSING_NODES = 0.04, 256
_EXIT_SECONDS = 5
_OWN_FILES = 256
# A launcher holds some pipes for each task on its own machine, and inherits our limit.
_FILES_PER_TASK = 4
_NO_PROGRAM = (subprocess.DEVNULL, 2, None)


class ControlServer:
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
        self._posted: collections.deque[Event | SendToNodes] = collections.deque()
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
            address = ControlAddress(self.secret, port, nodes, addresses)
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
                return [*filter(None, [local_address_towards(host)]), socket.gethostname()]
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

    def post(self, *items: Event | SendToNodes) -> None:
        """From another thread: add events, or send."""
        self._posted.extend(items)
        with contextlib.suppress(OSError):  # If it is full, the hub is awake.
            self._waker.send(b"!")

    def send(self, action: SendToNodes) -> None:
        data, peers = b"".join(map(encode_message, action.messages)), self._connections.nodes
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
            yield ClockTick(began)

    def _read_all(self, ready: list[tuple[selectors.SelectorKey, int]]) -> Iterator[Event]:
        """Each socket is read only when the last one's events have been dealt with."""
        self._read_signals()
        while self._unread_signals:
            yield CliSignalled(self._unread_signals.popleft())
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
            if isinstance(item := self._posted.popleft(), SendToNodes):
                self.send(item)
            else:
                yield item


# MERGED ezpz.control.probe
# Asks hosts whether they are up at all, by knocking at their ssh port.

# If more are missing, the launcher or the network is at fault, and asking would take minutes.
MOST_HOSTS = 512

_PROBE_SECONDS = 2
_THREADS = 64


def find_unreachable_hosts(hosts: Sequence[str], witness: str | None) -> list[str]:
    """Return the hosts that do not answer, unless `witness`, which is up, does not either."""
    if len(hosts) > MOST_HOSTS:
        return []
    waiting, silent = iter([*filter(None, [witness]), *hosts]), set()

    def knock() -> None:
        silent.update([host for host in waiting if not _answers(host)])

    count = min(_THREADS, len(hosts) + 1)
    threads = [threading.Thread(target=knock, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    down = [host for host in hosts if host in silent]
    is_credible = witness not in silent if witness else len(down) < max(2, len(hosts) / 2)
    return down if is_credible else []


def _answers(host: str) -> bool:
    try:
        socket.create_connection((host.rpartition("@")[2], 22), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


# MERGED ezpz.control.crew
# The agents of one start of a launcher: runs a `ReplyGatherer` on a hub, and keeps the results.

_SILENCE_SECONDS = 8
_LATE_SECONDS = 20
_HEARTBEATS_PER_SECOND = 2000

EventListener = Callable[[Event, float], Iterable[SendToNodes]]


class AgentGroup:
    def __init__(
        self,
        hub: ControlServer,
        patience: float = 0,
        say: Callable[[str], None] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`patience` is for the nodes' arrival. 0: the user's start timeout.

        `check` is called at every event, and may raise to give up.
        """
        self.hub, self.hosts, self._check = hub, hub.hosts, check
        self._patience, self._began, self._say = patience or start_timeout(), hub.now, say
        self.gathering = ReplyGatherer(hub.hosts, self._patience, hub.now)
        self.heartbeat_seconds = max(0.5, len(hub.hosts) / _HEARTBEATS_PER_SECOND)

    def watched(self, message: Message) -> AgentRequest:
        """Return an order that may take any time, for as long as the node's heart beats."""
        patience = _SILENCE_SECONDS + 2 * self.heartbeat_seconds
        return AgentRequest(
            [message], patience, "it stopped answering; check the node and its network"
        )

    def call(
        self,
        hosts: Sequence[str],
        tally: HostResults,
        function: Callable[..., object],
        *arguments: object,
    ) -> None:
        call = CallFunction(
            function.__module__, function.__name__, arguments, self.heartbeat_seconds
        )
        self.gather(self.watched(call), hosts, tally)

    def gather(
        self,
        order: AgentRequest,
        hosts: Sequence[str],
        tally: HostResults,
        listener: EventListener | None = None,
    ) -> None:
        """Hosts stay unsettled if the launcher is lost, or if a failure ends the order."""
        hub, gathering, wanted = self.hub, self.gathering, set(hosts)
        nodes = [node for node, host in enumerate(self.hosts) if host in wanted]
        hub.send(gathering.give(order, nodes, hub.now))
        while not gathering.is_over:
            event = next(hub.events)
            if (number := signal_of_event(event)) in ENDING_SIGNALS:
                raise Interrupted(number)
            if number:
                deferred_signals.add(number)
            self._check()
            for action in gathering.handle(event, hub.now):
                if isinstance(action, ProbeHosts):
                    start_daemon_thread(self._probe, action.hosts, self._witness())
                    self._name_the_late(action.hosts)
                else:
                    hub.send(action)
            for action in listener(event, hub.now) if listener else ():
                hub.send(action)
        tally.done.update({self.hosts[node]: one for node, one in gathering.answers.items()})
        tally.failures.update({self.hosts[n]: one for n, one in sorted(gathering.failures.items())})
        if gathering.launcher_status is not None and (rest := tally.unsettled(hosts)):
            suspects = [host for host in rest if host != hub.local_host]
            down = find_unreachable_hosts(suspects, self._witness())
            tally.failures.update(dict.fromkeys(down, RequestFailed(UNREACHABLE)))

    def _name_the_late(self, hosts: Sequence[str]) -> None:
        """Once, since the job's time may be over before the wait is."""
        if self._say and self.hub.now - self._began > _LATE_SECONDS:
            self._say(
                f"Still waiting for {abbreviate_hosts(hosts)} to start, for up to {self._patience:g} s."
            )
            self._say = None

    def _probe(self, hosts: Sequence[str], witness: str | None) -> None:
        others = [host for host in hosts if host != self.hub.local_host]
        self.hub.post(HostsProbed(find_unreachable_hosts(others, witness)))

    def _witness(self) -> str | None:
        """Return another machine that has been heard from, at best one that has answered."""
        for node in (*self.gathering.answers, *self.gathering.heard):
            if self.hosts[node] != self.hub.local_host and not is_loopback(self.hosts[node]):
                return self.hosts[node]
        return None


# MERGED from ezpz.control.events


def signal_of_event(event: Event) -> int:
    """Return the signal from outside that this event tells of, or 0."""
    match event:
        case CliSignalled(number) | NodeMessage(_, NodeSignalled(number)):
            return number
    return 0
