"""Tells each node of a broadcast where its chunks come from. A pure state machine."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from ezpz.control.events import (
    ClockTick,
    Event,
    NodeConnected,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
)
from ezpz.control.gathering import HostResults, ReplyGatherer
from ezpz.control.messages import (
    BROADCAST_SOURCE,
    Address,
    BroadcastListening,
    BroadcastParentLost,
    BroadcastRates,
    BroadcastReceived,
    BroadcastRoute,
    Heartbeat,
    Message,
    MpiFailed,
    RequestFailed,
)
from ezpz.yeet.chunks import STRIPES
from ezpz.yeet.slow_nodes import SlowNode, SlowNodeDetector, SourceSpeedCheck
from ezpz.yeet.trees import SOURCE, BroadcastTrees, Edge

# A batch's last node is some hops behind its first, so the next batch must come that much later.
_GATHER_SECONDS, _GATHER_SECONDS_PER_NODE, _LONGEST_GATHER_SECONDS = 0.1, 0.005, 0.75
_JUDGING_SECONDS = 0.1
_MPI_START_SECONDS = 60
# A node that reaches so few of its peers gets its chunks from the source.
_MOST_LOST_PARENTS = 3
# If more seem slow than both of these, it is the others that are fast.
_FEW_SLOW, _MOST_SLOW_SHARE = 6, 0.25
_NAMING_SECONDS = 1.5


@dataclass
class BroadcastStatus(HostResults):
    """What is known of each host, over all rounds."""

    held: dict[str, int] = field(default_factory=dict)
    suspects: set[str] = field(default_factory=set)
    """Those that relayed a damaged chunk, and so may hold one."""
    slow: dict[str, str] = field(default_factory=dict)
    """With how slow."""
    mpi_failure: str | None = None
    source_is_suspect: bool = False

    @property
    def receipts(self) -> dict[str, BroadcastReceived]:
        return {host: one for host, one in self.done.items() if isinstance(one, BroadcastReceived)}

    @property
    def progress(self) -> int:
        return super().progress + sum(self.held.values())


class BroadcastRouter:
    """It sees each event after `gathering`, which knows who is done and who has failed."""

    def __init__(
        self,
        gathering: ReplyGatherer,
        hosts: Sequence[str],
        root: int | None,
        size: int,
        delivery: BroadcastStatus,
        uses_mpi: bool,
        now: float,
    ) -> None:
        self._gathering, self._hosts, self._root = gathering, hosts, root
        self._delivery, self._uses_mpi = delivery, uses_mpi
        self._trees = BroadcastTrees(root)
        self._slowness = SlowNodeDetector(self._trees, root)
        self._spot_check = SourceSpeedCheck(self._trees, self._slowness, root, size)
        self._addresses: dict[int, Address] = {}
        self._arrivals: dict[int, float] = {}
        """The nodes that are ready and have no parents yet."""
        self._sent: dict[int, tuple[int, list[int | None]]] = {}
        """Each node's latest route: its number and its parents."""
        self._lost_parents: dict[int, list[Edge]] = collections.defaultdict(list)
        """Since each node last got anything of the stripe."""
        self._blames: dict[int, tuple[SlowNode, float]] = {}
        self._readmitted: set[int] = set()
        self._failures_seen = 0
        self._last_news = self._next_judging = now

    def handle(self, event: Event, now: float) -> list[SendToNodes]:
        match event:
            case NodeConnected():
                self._last_news = now
            case NodeMessage(node, message) if node not in self._gathering.failures:
                self._hear(node, message, now)
            case NodeDisconnected(node):
                self._remove(node)
            case ClockTick(time):
                if self._uses_mpi:
                    return self._start_mpi_if_due(time)
                self._place_arrivals(time)
                if time >= self._next_judging:
                    self._next_judging = time + _JUDGING_SECONDS
                    self._judge(time)
                return [SendToNodes([node], [route]) for node, route in self._new_routes().items()]
        return []

    def _hear(self, node: int, message: Message, now: float) -> None:
        delivery, host, trees = self._delivery, self._hosts[node], self._trees
        match message:
            case BroadcastListening(address) if node in self._gathering.pending:
                self._addresses[node], self._last_news = address, now
                if node == self._root:
                    trees.add_root(node)
                else:
                    self._arrivals[node] = now
            case Heartbeat(bytes_held):
                delivery.held[host] = max(bytes_held, delivery.held.get(host, 0))
            case BroadcastReceived():
                delivery.done[host] = message
                self._note_whole(node, message)
            case BroadcastRates(route) if self._is_current(node, route):
                if (lost := self._lost_parents.get(node)) and not self._is_cut_off(node):
                    lost[:] = (edge for edge in lost if not message.rates[edge[1]])
                if not self._spot_check.takes(node, message, now):
                    self._slowness.hear(node, message, now)
            case BroadcastParentLost(route, stripe, corrupt_from):
                if corrupt_from:
                    self._suspect(corrupt_from)
                if self._is_current(node, route):
                    self._note_lost_parent(node, stripe, now)
            case MpiFailed(reason):
                delivery.mpi_failure = delivery.mpi_failure or reason

    def _is_current(self, node: int, route: int) -> bool:
        return node in self._trees.unfinished and self._sent.get(node, (0,))[0] == route

    def _note_whole(self, node: int, receipt: BroadcastReceived) -> None:
        self._arrivals.pop(node, None)
        self._slowness.forget(node)
        if node in self._trees.members:
            self._trees.finish(node)
        elif receipt.address and not self._uses_mpi:
            self._addresses[node] = receipt.address
            self._trees.add_whole(node)

    def _suspect(self, sender: Address) -> None:
        self._delivery.source_is_suspect |= sender == BROADCAST_SOURCE
        senders = (node for node, address in self._addresses.items() if address == sender)
        self._delivery.suspects.update(self._hosts[node] for node in senders)

    def _note_lost_parent(self, node: int, stripe: int, now: float) -> None:
        number, parents = self._sent[node]
        self._sent[node] = (number, [])  # Whatever its parents now are, it must hear them anew.
        self._trees.changed.add(node)
        parent = parents[stripe] if parents else None
        if parent is None or parent == SOURCE or parent not in self._trees.members:
            return
        self._lost_parents[node].append((parent, stripe))
        if not self._is_cut_off(node):
            self._demote(parent)
            return
        self._demote(node)
        self._delivery.slow[self._hosts[node]] = "it cannot reach other nodes"
        for accused, _ in self._lost_parents[node]:
            if accused in self._trees.guests and accused not in self._blames:
                self._readmit(accused, now)

    def _is_cut_off(self, node: int) -> bool:
        return len(self._lost_parents.get(node, ())) >= _MOST_LOST_PARENTS

    def _demote(self, node: int) -> None:
        self._arrivals.pop(node, None)
        self._trees.demote(node)

    def _remove(self, node: int) -> None:
        self._arrivals.pop(node, None)
        self._blames.pop(node, None)
        self._slowness.forget(node)
        if node in self._trees.members:
            self._trees.remove(node)

    def _place_arrivals(self, time: float) -> None:
        if not self._arrivals:
            return
        patience = _GATHER_SECONDS + _GATHER_SECONDS_PER_NODE * len(self._trees.unfinished)
        waited = time - next(iter(self._arrivals.values()))
        is_due = waited >= min(patience, _LONGEST_GATHER_SECONDS) or self._are_all_here()
        if is_due or (waited >= _GATHER_SECONDS and self._trees.has_room_for(len(self._arrivals))):
            self._trees.add_batch(sorted(self._arrivals))
            self._arrivals.clear()

    def _are_all_here(self) -> bool:
        return len(self._arrivals) + len(self._trees.unfinished) >= len(self._gathering.pending)

    def _judge(self, time: float) -> None:
        failures = self._gathering.failures
        if len(failures) > self._failures_seen:
            self._failures_seen = len(failures)
            for node in failures:
                self._remove(node)
        for blame in self._slowness.find(time):
            has_room = len(self._blames) <= max(_FEW_SLOW, _MOST_SLOW_SHARE * len(self._addresses))
            if has_room and blame.node not in self._blames:
                self._blames[blame.node] = (blame, time)
                self._demote(blame.node)
        self._review_blames(time)
        self._spot_check.advance(time)
        self._trees.seat_guests()

    def _review_blames(self, time: float) -> None:
        """Name a node that stays slow with other parents, or that was slow to send."""
        slowness, named = self._slowness, self._delivery.slow
        for node, (blame, since) in list(self._blames.items()):
            host, pace = self._hosts[node], slowness.paces.get(node)
            if not blame.is_sending and slowness.acquits(node):
                named.pop(host, None)
                del self._blames[node]
                self._readmit(node, time)
                continue
            taken = sum(pace.rates) if pace and any(pace.is_busy) else 0
            rate = blame.rate if blame.is_sending else taken
            if rate and time - since >= _NAMING_SECONDS:
                verb = "sends" if blame.is_sending else "takes"
                usual = f"where others reach {slowness.usual / 1e6:.3g}"
                named[host] = f"it {verb} {rate / 1e6:.2g} MB/s, {usual}"

    def _readmit(self, node: int, time: float) -> None:
        """Only once, since a node that is slow now and then would keep holding others up."""
        if node not in self._readmitted and node != self._root and not self._is_cut_off(node):
            self._readmitted.add(node)
            self._trees.unseat(node)
            self._arrivals[node] = time

    def only_slow_ones_left(self) -> dict[int, RequestFailed]:
        """Return them with their reasons, if all the other nodes are done."""
        pending, slow = self._gathering.pending, self._delivery.slow
        if len(pending) > len(slow) or any(self._hosts[node] not in slow for node in pending):
            return {}
        return {
            node: RequestFailed(f"{slow[self._hosts[node]]}; check the node") for node in pending
        }

    def _new_routes(self) -> dict[int, BroadcastRoute]:
        trees, routes = self._trees, {}
        for node in trees.changed & trees.unfinished:
            parents = self._spot_check.parents_of(node)
            if node in self._arrivals:  # It may as well go on as a guest until then.
                continue
            if self._is_cut_off(node):
                parents = [SOURCE] * STRIPES
            number, earlier = self._sent.get(node, (0, []))
            if parents != earlier:
                self._sent[node] = (number + 1, parents)
                self._slowness.forget(node)
                routes[node] = BroadcastRoute(
                    number + 1, [self._address_of(one) for one in parents]
                )
        trees.changed.clear()
        return routes

    def _address_of(self, parent: int | None) -> Address | None:
        if parent is None:
            return None
        return BROADCAST_SOURCE if parent == SOURCE else self._addresses[parent]

    def _start_mpi_if_due(self, time: float) -> list[SendToNodes]:
        """MPI's start brings all nodes together, and its trees never change."""
        gathering = self._gathering
        if gathering.heard:
            # An agent cannot speak while it is inside MPI_Init, which may hang.
            gathering.excuse_silence(time)
            if time - self._last_news > _MPI_START_SECONDS:
                self._delivery.mpi_failure = f"it did not start within {_MPI_START_SECONDS} s"
                gathering.give_up_on_launcher()
        if not self._addresses or not self._are_all_here():
            return []
        self._uses_mpi = False
        self._place_arrivals(time)
        routes = self._new_routes()
        if not self._delivery.mpi_failure:
            for node, route in routes.items():
                member = self._trees.members[node]
                routes[node] = route._replace(
                    mpi_parents=[None if one == SOURCE else one for one in member.parents],
                    mpi_children=sorted(member.children),
                )
        return [SendToNodes([node], [route]) for node, route in routes.items()]
