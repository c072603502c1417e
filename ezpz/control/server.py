"""The CLI's end of the control connection: starts a launcher, and talks to the agents it starts.

`ControlServer` serves all nodes from one thread that never blocks, and turns what happens into
events. `AgentGroup` builds on it to send a request and wait for every reply.
"""

import collections
import contextlib
import errno
import math
import os
import secrets
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Self

from ezpz.cluster.hosts import abbreviate_hosts, is_loopback, local_address_towards
from ezpz.cluster.launchers import start_timeout
from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import ENDING_SIGNALS, USER_SIGNALS, deferred_signals
from ezpz.control import channel, events
from ezpz.control.events import Event, SendToNodes
from ezpz.control.gathering import UNREACHABLE, AgentRequest, HostResults, ProbeHosts, ReplyGatherer
from ezpz.control.messages import AgentHello, CallFunction, Message, NodeSignalled, RequestFailed

RemoteFunction = Callable[..., object]
"""A top-level function of ezpz's whose arguments and result are Python's plain types."""

_BLOCK = 1 << 16
# More than a node's window of output, so one read takes all that it has sent.
_MAX_BLOCKS = 64
_HANDSHAKE_SECONDS = 30
_TICK_SECONDS = 0.1
_WAKING_SECONDS = 0.01
# With this many nodes, a pause before each poll lets it read many, where each would wake the CLI.
_PAUSE_SECONDS, _PAUSING_NODES = 0.04, 256
_OWN_FILES = 256
# A launcher holds some pipes for each task on its own machine, and inherits our limit.
_FILES_PER_TASK = 4
_SILENCE_SECONDS = 8
_LATE_SECONDS = 20
_HEARTBEATS_PER_SECOND = 2000
# If more hosts are missing, the launcher or the network is at fault, and probing takes minutes.
_MAX_PROBED_HOSTS = 512
_PROBE_SECONDS, _PROBE_THREADS = 2, 64


class _RunningClock:
    """A clock that counts only waits, up to their planned length, and CPU time between them.

    So it stands still while the CLI is stopped, and slows down when the CLI is starved. Nodes wait
    for the CLI then, and must not be blamed for it.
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


class _Peer:
    __slots__ = ("expected_proof", "is_proved", "node", "socket", "unread", "unsent")

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = self.unsent = self.expected_proof = b""
        self.is_proved = False
        self.node: int | None = None


class _Connections:
    """The server's sockets. A peer is a stranger until it has proved itself and named its node."""

    def __init__(
        self, selector: selectors.BaseSelector, interface: str, nodes: int, max_sockets: int
    ) -> None:
        self.secret = secrets.token_hex(16)
        self.nodes: dict[int, _Peer] = {}
        self.greeting = b""
        self._selector, self._count, self._max_sockets = selector, nodes, max_sockets
        self._strangers: dict[_Peer, float] = {}
        """Each stranger's deadline, the oldest first."""
        self.listener = socket.create_server((interface, 0), backlog=nodes + 128)
        self.listener.setblocking(False)
        selector.register(self.listener, selectors.EVENT_READ)

    def close(self) -> None:
        self.listener.close()
        for peer in (*self.nodes.values(), *self._strangers):
            peer.socket.close()

    def accept(self, now: float) -> None:
        # The loop has an end, since the peers that have come need reading too.
        for _ in range(self._count + 128):
            try:
                peer = _Peer(self.listener.accept()[0])
            except OSError as error:
                if error.errno == errno.EMFILE and self._strangers:
                    self._drop(next(iter(self._strangers)))
                return
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)
            self._strangers[peer] = now + _HANDSHAKE_SECONDS
            if len(self._strangers) + len(self.nodes) > self._max_sockets:
                self._drop(next(iter(self._strangers)))

    def drop_late_strangers(self, now: float) -> None:
        while self._strangers and next(iter(self._strangers.values())) < now:
            self._drop(next(iter(self._strangers)))

    def read(self, peer: _Peer) -> list[Event]:
        if peer.node is None and peer not in self._strangers:  # It was dropped since the poll.
            return []
        found: list[Event] = []
        is_open = self._receive(peer)
        try:
            if peer.is_proved or self._shake_hands(peer):
                messages, peer.unread = channel.decode_messages(peer.unread)
                for message in messages:
                    if peer.node is not None:
                        found.append(events.NodeMessage(peer.node, message))
                    else:
                        found.append(self._admit(peer, message))
        except (PermissionError, ValueError):
            is_open = False
        if not is_open:
            self._drop(peer)
            if peer.node is not None:
                found.append(events.NodeDisconnected(peer.node))
        return found

    def _receive(self, peer: _Peer) -> bool:
        """Read what has arrived, and return whether the connection is still open."""
        blocks, is_open = [peer.unread], True
        try:
            for _ in range(_MAX_BLOCKS if peer.is_proved else 1):
                blocks.append(peer.socket.recv(_BLOCK, socket.MSG_DONTWAIT))
                if len(blocks[-1]) < _BLOCK:
                    is_open = bool(blocks[-1])
                    break
        except BlockingIOError:
            pass
        except OSError:
            is_open = False
        peer.unread = b"".join(blocks)
        return is_open

    def _shake_hands(self, peer: _Peer) -> bool:
        """Take the handshake as far as the data allows, and return whether it has succeeded."""
        if not peer.expected_proof and len(peer.unread) >= channel.CHALLENGE_BYTES:
            challenge = peer.unread[: channel.CHALLENGE_BYTES]
            peer.unread = peer.unread[channel.CHALLENGE_BYTES :]
            service = channel.CONTROL_SERVICE
            reply, peer.expected_proof = channel.answer_handshake(self.secret, service, challenge)
            self.send(peer, reply)
        if peer.expected_proof and len(peer.unread) >= channel.PROOF_BYTES:
            channel.check_auth_proof(peer.unread[: channel.PROOF_BYTES], peer.expected_proof)
            peer.unread, peer.is_proved = peer.unread[channel.PROOF_BYTES :], True
        return peer.is_proved

    def _admit(self, peer: _Peer, hello: Message) -> Event:
        node = hello.node if isinstance(hello, AgentHello) else -1
        if node in self.nodes or node not in range(self._count):
            raise ValueError("no new node of this job")
        del self._strangers[peer]
        peer.node, self.nodes[node] = node, peer
        self.send(peer, self.greeting)
        return events.NodeConnected(node)

    def send(self, peer: _Peer, data: bytes) -> None:
        is_backed_up = bool(peer.unsent)
        peer.unsent += data
        if not is_backed_up:
            self.flush(peer)

    def flush(self, peer: _Peer) -> None:
        """Send what fits without waiting, and have the selector tell when more does."""
        if not peer.unsent:  # It may have been dropped since the poll.
            return
        try:
            peer.unsent = peer.unsent[peer.socket.send(peer.unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except OSError:  # The next read finds the connection broken.
            peer.unsent = b""
        writing = selectors.EVENT_WRITE if peer.unsent else 0
        self._selector.modify(peer.socket, selectors.EVENT_READ | writing, peer)

    def _drop(self, peer: _Peer) -> None:
        self._selector.unregister(peer.socket)
        peer.socket.close()
        peer.unsent = b""
        if peer.node is None:
            del self._strangers[peer]
        else:
            del self.nodes[peer.node]


class ControlServer:
    """Runs a launcher for the length of a `with` block, and serves the agents that it starts.

    On exit it hangs up, which makes every agent clean its node. `stdio` are the launcher's stdin,
    stdout and stderr, where None inherits ours.
    """

    def __init__(
        self,
        hosts: Sequence[str],
        local_host: str | None,
        argv: Sequence[str],
        stdio: Sequence[int | None] = (subprocess.DEVNULL, 2, None),
        tasks_per_node: int = 1,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        self.hosts, self.local_host = hosts, local_host
        self._argv, self._stdio, self._tasks_per_node = argv, stdio, tasks_per_node
        self.env, self._node_timeout = env, channel.dead_node_timeout(env)
        self._clock = _RunningClock()
        self._posted: collections.deque[Event | SendToNodes] = collections.deque()
        self.events = self._poll_for_ever()
        """The endless stream of events. One loop over it may break, and another go on."""
        self.patience: float = 5
        """The seconds that the launcher may take to end, and then to heed each signal."""
        self.late_signal = 0
        """After the exit: an ending signal that came too late to be an event."""
        self.tick_at = math.inf
        """A time at which a `ClockTick` is wanted, if that is before the next regular one."""

    @property
    def now(self) -> float:
        """The server's time in seconds, which stands still while the ezpz CLI is stopped."""
        return self._clock.now

    @property
    def connected_nodes(self) -> Set[int]:
        """The nodes whose agents are connected, as far as the events have been read."""
        return self._connections.nodes.keys()

    @property
    def is_launcher_running(self) -> bool:
        """Whether srun or mpiexec has yet to exit."""
        return self._launcher.poll() is None

    def greet_with(self, message: Message) -> None:
        """Send this message to each agent as it connects, before any other."""
        self._connections.greeting = channel.encode_message(message)

    def __enter__(self) -> Self:
        nodes = len(self.hosts)
        needed = processes.open_file_limit_needed(nodes + _FILES_PER_TASK * self._tasks_per_node)
        files = processes.raise_open_file_limit(needed)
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
            max_sockets = files - _OWN_FILES // 2
            self._connections = _Connections(self._selector, self.interface, nodes, max_sockets)
            self.secret = self._connections.secret
            """The run's secret, with which the CLI and the nodes authenticate each other."""
            listener = stack.enter_context(self._connections.listener)
            # The accepted connections inherit this.
            channel.enable_keepalive(listener, self._node_timeout, while_sending=True)
            port = listener.getsockname()[1]
            address = channel.ControlAddress(self.secret, port, nodes, addresses)
            self._launcher = subprocess.Popen(
                self._argv,
                env={**self.env, ADDRESS_VARIABLE: str(address)},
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
                processes.send_signal(processes.pids_in_session(self._launcher.pid), signal.SIGKILL)

    def post(self, *items: Event | SendToNodes) -> None:
        """Queue events for the server's loop, or messages to the nodes, from another thread."""
        self._posted.extend(items)
        with contextlib.suppress(OSError):  # If the socket is full, the server is awake anyway.
            self._waker.send(b"!")

    def send(self, action: SendToNodes) -> None:
        """Send messages to agents without waiting. Nodes that are not connected are skipped."""
        data = b"".join(map(channel.encode_message, action.messages))
        peers = self._connections.nodes
        for node in peers if action.nodes is None else action.nodes:
            if node in peers:
                self._connections.send(peers[node], data)

    def _own_addresses(self) -> list[str]:
        for host in self.hosts:
            if host != self.local_host and not is_loopback(host):
                return [*filter(None, [local_address_towards(host)]), socket.gethostname()]
        return ["127.0.0.1"]

    def _catch_signals(self, stack: contextlib.ExitStack) -> None:
        # Signals get a pipe of their own, so that `post` cannot fill it. It holds 65,536.
        self._signals, sink = os.pipe()
        for end in (self._signals, sink):
            os.set_blocking(end, False)
            stack.callback(os.close, end)
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._unread_signals: collections.deque[int] = collections.deque()
        stack.callback(self._note_late_signal)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink))
        for number in (*processes.JOB_SIGNALS, signal.SIGCHLD):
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

    def _poll_for_ever(self) -> Iterator[Event]:
        has_reported_exit = False
        while True:
            is_exit_due = not has_reported_exit and self._launcher.poll() is not None
            if len(self.hosts) >= _PAUSING_NODES:
                with self._clock.waiting(_PAUSE_SECONDS):
                    time.sleep(_PAUSE_SECONDS)
            began = self._clock.count_work()
            wait = 0 if is_exit_due else min(_TICK_SECONDS, max(0, self.tick_at - began))
            with self._clock.waiting(wait):
                ready = self._selector.select(wait)
            yield from self._read_all(ready)
            if is_exit_due:  # Only now, after the nodes' last messages.
                has_reported_exit = True
                yield events.LauncherExited(processes.shell_exit_status(self._launcher.returncode))
            self._connections.drop_late_strangers(began)
            yield events.ClockTick(began)

    def _read_all(self, ready: list[tuple[selectors.SelectorKey, int]]) -> Iterator[Event]:
        """Yield one poll's events. A socket is read only once the last one's have been handled."""
        self._read_signals()
        while self._unread_signals:
            yield events.CliSignalled(self._unread_signals.popleft())
        for number, (key, readiness) in enumerate(ready, start=1):
            if key.data:
                if readiness & selectors.EVENT_WRITE:
                    self._connections.flush(key.data)
                if readiness & selectors.EVENT_READ:
                    yield from self._connections.read(key.data)
            elif key.fileobj is self._connections.listener:
                self._connections.accept(self.now)
            elif key.fileobj is self._wakings:
                self._wakings.recv(1 << 12)
            if number % 256 == 0:
                self._clock.count_work()
        for _ in range(len(self._posted)):
            item = self._posted.popleft()
            if isinstance(item, SendToNodes):
                self.send(item)
            else:
                yield item


def signal_of_event(event: Event) -> int:
    """Return the number of the signal that the CLI or an agent got in this event, or else 0."""
    match event:
        case events.CliSignalled(number) | events.NodeMessage(_, NodeSignalled(number)):
            return number
    return 0


class AgentGroup:
    """The agents that one launcher has started. It sends them requests and waits for the replies.

    `patience` is the time that they have to connect, or 0 for the user's start timeout. `check` is
    called at every event, and may raise to give up.
    """

    def __init__(
        self,
        server: ControlServer,
        patience: float = 0,
        say: Callable[[str], None] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.server, self.hosts, self._check = server, server.hosts, check
        self._patience = patience or start_timeout(server.env)
        self._began, self._say = server.now, say
        self.gathering = ReplyGatherer(server.hosts, self._patience, server.now)
        self.heartbeat_seconds = max(0.5, len(server.hosts) / _HEARTBEATS_PER_SECOND)

    def heartbeat_request(self, message: Message) -> AgentRequest:
        """Wrap a message as a request that times out only if a node stops sending heartbeats."""
        patience = _SILENCE_SECONDS + 2 * self.heartbeat_seconds
        reason = "it stopped answering; check the node and its network"
        return AgentRequest([message], patience, reason)

    def call(
        self, hosts: Sequence[str], results: HostResults, function: RemoteFunction, *args: object
    ) -> None:
        """Call one of ezpz's functions on each of these hosts, and add the replies to `results`."""
        module, name = function.__module__, function.__name__
        call = CallFunction(module, name, args, self.heartbeat_seconds)
        self.gather(self.heartbeat_request(call), hosts, results)

    def gather(
        self,
        request: AgentRequest,
        hosts: Sequence[str],
        results: HostResults,
        listener: Callable[[Event, float], Iterable[SendToNodes]] = lambda *_: (),
    ) -> None:
        """Send a request to these hosts' agents, and add their replies and failures to `results`.

        Some hosts get neither if the launcher is lost, or if one failure ends the request.
        """
        server, gathering, wanted = self.server, self.gathering, set(hosts)
        nodes = [node for node, host in enumerate(self.hosts) if host in wanted]
        server.send(gathering.ask_nodes(request, nodes, server.now))
        while not gathering.is_over:
            event = next(server.events)
            number = signal_of_event(event)
            if number in ENDING_SIGNALS:
                raise processes.Interrupted(number)
            if number:
                deferred_signals.add(number)
            self._check()
            for action in gathering.handle(event, server.now):
                if isinstance(action, ProbeHosts):
                    processes.start_daemon_thread(self._probe, action.hosts, self._witness())
                    self._name_late_hosts(action.hosts)
                else:
                    server.send(action)
            for action in listener(event, server.now):
                server.send(action)
        for node, reply in gathering.answers.items():
            results.done[self.hosts[node]] = reply
        for node, failure in sorted(gathering.failures.items()):
            results.failures[self.hosts[node]] = failure
        if gathering.launcher_status is not None and (rest := results.pending_hosts(hosts)):
            for host in self._find_unreachable(rest, self._witness()):
                results.failures[host] = RequestFailed(UNREACHABLE)

    def _name_late_hosts(self, hosts: Sequence[str]) -> None:
        """Say once whom the launch waits for, since the job's time may end before the wait does."""
        if self._say and self.server.now - self._began > _LATE_SECONDS:
            late = abbreviate_hosts(hosts)
            self._say(f"Still waiting for {late} to start, for up to {self._patience:g} s.")
            self._say = None

    def _probe(self, hosts: Sequence[str], witness: str | None) -> None:
        self.server.post(events.HostsProbed(self._find_unreachable(hosts, witness)))

    def _witness(self) -> str | None:
        """Return another machine that is known to be up, at best one that has replied."""
        for node in (*self.gathering.answers, *self.gathering.heard):
            if self.hosts[node] != self.server.local_host and not is_loopback(self.hosts[node]):
                return self.hosts[node]
        return None

    def _find_unreachable(self, hosts: Sequence[str], witness: str | None) -> list[str]:
        """Return the hosts whose ssh port is silent, unless the witness's is too: a firewall."""
        hosts = [host for host in hosts if host != self.server.local_host]
        if len(hosts) > _MAX_PROBED_HOSTS:
            return []
        waiting, silent = iter([witness, *hosts] if witness else hosts), set()

        def try_hosts() -> None:
            silent.update([host for host in waiting if not _ssh_port_answers(host)])

        count = min(_PROBE_THREADS, len(hosts) + 1)
        threads = [threading.Thread(target=try_hosts, daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        down = [host for host in hosts if host in silent]
        is_credible = witness not in silent if witness else len(down) < max(2, len(hosts) / 2)
        return down if is_credible else []


def _ssh_port_answers(host: str) -> bool:
    try:
        socket.create_connection((host.rpartition("@")[2], 22), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
