"""One start of the agents, until each is done, has failed, or was lost with the launcher."""

import itertools
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ezpz.cluster.hostnames import HostIndex
from ezpz.cluster.startup import start_timeout
from ezpz.control import ENDING_SIGNALS, Message
from ezpz.control.hub import (
    Hub,
    Joined,
    LauncherExited,
    Left,
    Said,
    Signalled,
)
from ezpz.yeet import tcp, topology
from ezpz.yeet.sources import Source

UNREACHABLE = "unreachable; check the node, or leave it out"

# With no news for this long, the nodes that are ready start without the rest.
_QUIET_SECONDS = 2
# If the others are still there this long after an agent went, the launcher did not abort.
_ABORT_SECONDS = 2
_SILENCE_SECONDS = 8
_MPI_START_SECONDS = 60
_PROBE_SECONDS = 2
_TICK_SECONDS = 0.2


@dataclass
class Tally:
    """What is known of each host, over all rounds."""

    done: dict[str, Message] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    held: dict[str, int] = field(default_factory=dict)
    joined: set[str] = field(default_factory=set)
    suspects: set[str] = field(default_factory=set)
    """Those that relayed a damaged chunk, and so may hold one."""
    mpi_failure: str | None = None


def unreachable(hosts: Iterable[str], alive: Iterable[str]) -> list[str]:
    """Return the hosts that do not answer, unless one that is known to be up does not either."""

    def is_down(host: str) -> bool:
        try:
            socket.create_connection((host.rpartition("@")[2], 22), _PROBE_SECONDS).close()
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)  # A refusal is an answer.
        return False

    hosts = list(hosts)
    witness = next((host for host in alive if not HostIndex([host]).this_machine()), None)
    with ThreadPoolExecutor(64) as pool:
        is_firewalled = pool.submit(is_down, witness) if witness else None
        down = list(itertools.compress(hosts, pool.map(is_down, hosts)))
    is_credible = (
        not is_firewalled.result() if is_firewalled else len(down) < max(2, len(hosts) / 2)
    )
    return down if is_credible else []


class Round:
    def __init__(
        self, hub: Hub, hosts: Sequence[str], root: int | None, tally: Tally, use_mpi: bool
    ) -> None:
        self._hub, self._hosts, self._root, self._tally = hub, hosts, root, tally
        self._use_mpi = use_mpi
        self._pending = set(range(len(hosts)))
        self._heard: dict[int, float] = {}
        self._left: dict[int, float] = {}
        self._addresses: dict[int, tcp.Address] = {}
        self._routes: dict[int, list[list[int]]] = {}
        self._began = self._last_news = time.monotonic()
        self._probe: Future[list[str]] | None = None
        self._source_port = 0
        # The CLI can read some thousands of messages a second.
        self._interval = max(0.5, len(hosts) / 500)
        self.launcher_status: int | None = None

    def run(self, order: Message, source: Source | None, show: Callable[[], None]) -> None:
        server = tcp.Server(source, self._hub.secret, self._hub.interface) if source else None
        self._source_port = server.port if server else 0
        try:
            next_tick = 0.0
            while self._pending and self.launcher_status is None:
                event = self._hub.next_event(next_tick)
                if source and source.failure:
                    raise source.failure
                self._handle(event, order)
                if not self._routes and self._addresses and self._addresses.keys() >= self._pending:
                    self._start()
                # Only when no message is waiting, so that a busy CLI blames no node for silence.
                if event is None:
                    if not self._tick():
                        return
                    show()
                    next_tick = time.monotonic() + _TICK_SECONDS
        finally:
            if server:
                server.close()

    def _handle(self, event: object, order: Message) -> None:
        now = time.monotonic()
        match event:
            case Joined(node) if node not in self._heard:
                self._heard[node] = self._last_news = now
                self._tally.joined.add(self._hosts[node])
                self._hub.send(node, **order, interval=self._interval)
            case Said(node, message) if node not in self._left:
                self._heard[node] = now
                self._note(node, message)
            case Left(node):
                self._left.setdefault(node, now)
            case Signalled(number) if number in ENDING_SIGNALS:
                raise SystemExit(128 + number)
            case LauncherExited(status):
                self.launcher_status = status

    def _note(self, node: int, message: Message) -> None:
        host, tally = self._hosts[node], self._tally
        if "mpi_failed" in message:
            tally.mpi_failure = tally.mpi_failure or message["mpi_failed"]
        elif "corrupt" in message:
            accused = (n for n, at in self._addresses.items() if list(at) == message["corrupt"])
            tally.suspects.update(self._hosts[n] for n in accused)
        elif node not in self._pending:
            return
        elif "held" in message:
            tally.held[host] = message["held"]
        elif "ready" in message:
            self._addresses[node], self._last_news = tuple(message["ready"]), time.monotonic()
            if self._routes:
                self._attach_latecomer(node)
        elif "error" in message:
            self._fail(node, message["error"])
        else:
            tally.done[host] = message
            self._pending.remove(node)

    def _fail(self, node: int, reason: str) -> None:
        self._tally.failed[self._hosts[node]] = reason
        self._pending.remove(node)

    def _start(self) -> None:
        self._routes = topology.routes(sorted(self._addresses), self._root)
        by_mpi = self._use_mpi and not self._tally.mpi_failure
        children = topology.children_of(self._routes)
        for node, trees in self._routes.items():
            mpi = {"mpi": {"ancestors": trees, "children": children[node]}} if by_mpi else {}
            self._send_route(node, trees, mpi)

    def _attach_latecomer(self, node: int) -> None:
        started = list(self._routes)
        foster = started[node % len(started)]
        self._send_route(node, [[foster, *ancestors] for ancestors in self._routes[foster]], {})

    def _send_route(self, node: int, trees: list[list[int]], more: Message) -> None:
        ancestors = [[self._addresses[ancestor] for ancestor in tree] for tree in trees]
        self._hub.send(node, ancestors=ancestors, source_port=self._source_port, **more)

    def _tick(self) -> bool:
        """Return False if the launcher should be started again."""
        now = time.monotonic()
        # An agent cannot speak while it is inside MPI_Init, which may hang.
        is_starting_mpi = self._use_mpi and not self._routes and bool(self._heard)
        if is_starting_mpi and now - self._last_news > _MPI_START_SECONDS:
            self._tally.mpi_failure = f"it did not start within {_MPI_START_SECONDS} s"
            return False
        for node in self._pending & self._heard.keys():
            if node in self._left:
                if now - self._left[node] > _ABORT_SECONDS:
                    if not self._hub.connected:
                        return False
                    self._fail(node, "its agent died; check the node")
            elif (
                not is_starting_mpi
                and now - self._heard[node] > _SILENCE_SECONDS + 2 * self._interval
            ):
                self._fail(node, "it stopped answering; check the node and its network")
        if now - self._last_news < _QUIET_SECONDS:
            return True
        if self._addresses and not self._routes:
            self._start()
        return self._look_for_absent(now)

    def _look_for_absent(self, now: float) -> bool:
        absent = {self._hosts[node]: node for node in self._pending - self._heard.keys()}
        if now - self._began > start_timeout():
            for node in absent.values():
                self._fail(node, "its agent never started; check it, or raise EZPZ_START_TIMEOUT")
        elif absent and self._probe is None:
            self._probe = ThreadPoolExecutor(1).submit(
                unreachable, absent, list(self._tally.joined)
            )
        elif self._probe and self._probe.done():
            down = [absent[host] for host in self._probe.result() if host in absent]
            if down:
                for node in down:
                    self._fail(node, UNREACHABLE)
                return False  # The launcher would wait for them, or abort later.
        return True
