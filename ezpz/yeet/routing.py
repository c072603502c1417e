"""Tells each node of a broadcast where its chunks come from. A pure state machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ezpz.control.crew import Tally
from ezpz.control.events import Event, Joined, Said, Send, Tick
from ezpz.control.gathering import Gathering
from ezpz.control.messages import (
    Address,
    Corrupt,
    Heartbeat,
    Listening,
    Message,
    MpiFailed,
    Received,
    Route,
)
from ezpz.yeet import topology

# With no news for this long, the nodes that are ready start without the rest.
_QUIET_SECONDS = 2
_MPI_START_SECONDS = 60


@dataclass
class Delivery(Tally):
    """What is known of each host, over all rounds."""

    held: dict[str, int] = field(default_factory=dict)
    suspects: set[str] = field(default_factory=set)
    """Those that relayed a damaged chunk, and so may hold one."""
    mpi_failure: str | None = None

    @property
    def receipts(self) -> dict[str, Received]:
        return {host: one for host, one in self.done.items() if isinstance(one, Received)}

    @property
    def progress(self) -> int:
        return super().progress + sum(self.held.values())


class Routing:
    """It sees each event after `gathering`, which knows who is done and who has failed."""

    def __init__(
        self,
        gathering: Gathering,
        hosts: Sequence[str],
        root: int | None,
        source_port: int,
        delivery: Delivery,
        uses_mpi: bool,
        now: float,
    ) -> None:
        self._gathering, self._hosts, self._root = gathering, hosts, root
        self._source_port, self._delivery, self._uses_mpi = source_port, delivery, uses_mpi
        self._addresses: dict[int, Address] = {}
        self._routes: dict[int, list[list[int]]] = {}
        self._fosters: list[int] = []
        self._last_news = now

    def handle(self, event: Event, now: float) -> list[Send]:
        match event:
            case Joined():
                self._last_news = now
            case Said(node, Listening(address)) if node in self._gathering.pending:
                self._addresses[node], self._last_news = address, now
                if self._routes:
                    return [self._attach_latecomer(node)]
            case Said(node, message) if node not in self._gathering.failures:
                self._note(self._hosts[node], message)
            case Tick(time) if not self._routes:
                return self._start_if_due(time)
        return []

    def _note(self, host: str, message: Message) -> None:
        delivery = self._delivery
        match message:
            case Heartbeat(bytes_held):
                delivery.held[host] = max(bytes_held, delivery.held.get(host, 0))
            case Received():
                delivery.done[host] = message
            case MpiFailed(reason):
                delivery.mpi_failure = delivery.mpi_failure or reason
            case Corrupt(sender):
                accused = (node for node, at in self._addresses.items() if at == sender)
                delivery.suspects.update(self._hosts[node] for node in accused)

    def _start_if_due(self, time: float) -> list[Send]:
        quiet_for = time - self._last_news
        if self._uses_mpi and self._gathering.heard:
            # An agent cannot speak while it is inside MPI_Init, which may hang.
            self._gathering.excuse_silence(time)
            if quiet_for > _MPI_START_SECONDS:
                self._delivery.mpi_failure = f"it did not start within {_MPI_START_SECONDS} s"
                self._gathering.give_up_on_launcher()
        if not self._addresses:
            return []
        if quiet_for < _QUIET_SECONDS and not self._addresses.keys() >= self._gathering.pending:
            return []
        self._routes = topology.routes(sorted(self._addresses), self._root)
        self._fosters = list(self._routes)
        routes = {node: self._route(trees) for node, trees in self._routes.items()}
        if self._uses_mpi and not self._delivery.mpi_failure:
            for node, children in topology.children_of(self._routes).items():
                parents = [tree[0] if tree else None for tree in self._routes[node]]
                routes[node] = routes[node]._replace(mpi_parents=parents, mpi_children=children)
        return [Send([node], [route]) for node, route in routes.items()]

    def _attach_latecomer(self, node: int) -> Send:
        foster = self._fosters[node % len(self._fosters)]
        trees = [[foster, *ancestors] for ancestors in self._routes[foster]]
        return Send([node], [self._route(trees)])

    def _route(self, trees: list[list[int]]) -> Route:
        ancestors = [[self._addresses[ancestor] for ancestor in tree] for tree in trees]
        return Route(ancestors, self._source_port)
