"""Tells each node of a broadcast where its chunks come from, as nodes arrive, fail and slow down.

It is a pure state machine: events and the time go in, and messages come out.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from ezpz.control import events, messages
from ezpz.control.gathering import HostResults, ReplyGatherer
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
    """What the head node knows of each host in a broadcast: done, failed, slow or receiving."""

    held: dict[str, int] = field(default_factory=dict)
    suspects: set[str] = field(default_factory=set)
    """The hosts that relayed a damaged chunk, and so may hold one."""
    slow: dict[str, str] = field(default_factory=dict)
    """The slow hosts, each with a phrase that says how slow it is."""
    mpi_failure: str | None = None
    source_is_suspect: bool = False

    @property
    def final_reports(self) -> dict[str, messages.BroadcastReceived]:
        """The final report of each host that has the whole copy."""
        replies = self.done.items()
        return {host: one for host, one in replies if isinstance(one, messages.BroadcastReceived)}

    @property
    def progress(self) -> int:
        return super().progress + sum(self.held.values())


class BroadcastRouter:
    """Tells each node of a broadcast which nodes to receive from, and replaces failed or slow ones.

    It sees each event after `gathering`, which knows who is done and who has failed.
    """

    def __init__(
        self,
        gathering: ReplyGatherer,
        hosts: Sequence[str],
        root: int | None,
        size: int,
        status: BroadcastStatus,
        uses_mpi: bool,
        now: float,
    ) -> None:
        self._gathering, self._hosts, self._root = gathering, hosts, root
        self._status, self._uses_mpi = status, uses_mpi
        self._trees = BroadcastTrees(root)
        self._detector = SlowNodeDetector(self._trees, root)
        self._source_check = SourceSpeedCheck(self._trees, self._detector, root, size)
        self._addresses: dict[int, messages.Address] = {}
        self._arrivals: dict[int, float] = {}
        """The nodes that are ready and have no parents yet."""
        self._sent: dict[int, tuple[int, list[int | None]]] = {}
        """Each node's latest route: its number and its parents."""
        self._lost_parents: dict[int, list[Edge]] = collections.defaultdict(list)
        """The parents that each node has lost since it last received anything of that stripe."""
        self._slow_nodes: dict[int, tuple[SlowNode, float]] = {}
        self._readmitted: set[int] = set()
        self._failures_seen = 0
        self._last_news = self._next_judging = now

    def handle(self, event: events.Event, now: float) -> list[events.SendToNodes]:
        """Process a node's message or a clock tick, and return messages that assign new senders."""
        match event:
            case events.NodeConnected():
                self._last_news = now
            case events.NodeMessage(node, message) if node not in self._gathering.failures:
                self._hear(node, message, now)
            case events.NodeDisconnected(node):
                self._remove(node)
            case events.ClockTick(time):
                if self._uses_mpi:
                    return self._start_mpi_if_due(time)
                self._place_arrivals(time)
                if time >= self._next_judging:
                    self._next_judging = time + _JUDGING_SECONDS
                    self._judge(time)
                routes = self._new_routes()
                return [events.SendToNodes([node], [route]) for node, route in routes.items()]
        return []

    def _hear(self, node: int, message: messages.Message, now: float) -> None:
        status, host, trees = self._status, self._hosts[node], self._trees
        match message:
            case messages.BroadcastServing(address) if node in self._gathering.pending:
                self._addresses[node], self._last_news = address, now
                if node == self._root:
                    trees.add_head_node(node)
                else:
                    self._arrivals[node] = now
            case messages.Heartbeat(bytes_held):
                status.held[host] = max(bytes_held, status.held.get(host, 0))
            case messages.BroadcastReceived():
                status.done[host] = message
                self._note_whole(node, message)
            case messages.BroadcastRates(route) if self._is_current(node, route):
                if (lost := self._lost_parents.get(node)) and not self._is_cut_off(node):
                    lost[:] = (edge for edge in lost if not message.rates[edge[1]])
                if not self._source_check.record_if_test_result(node, message, now):
                    self._detector.record_rates(node, message, now)
            case messages.BroadcastParentLost(route, stripe, corrupt_from):
                if corrupt_from:
                    self._suspect(corrupt_from)
                if self._is_current(node, route):
                    self._note_lost_parent(node, stripe, now)
            case messages.MpiBroadcastFailed(reason):
                status.mpi_failure = status.mpi_failure or reason

    def _is_current(self, node: int, route: int) -> bool:
        return node in self._trees.unfinished and self._sent.get(node, (0,))[0] == route

    def _note_whole(self, node: int, receipt: messages.BroadcastReceived) -> None:
        self._arrivals.pop(node, None)
        self._detector.discard_rates(node)
        if node in self._trees.members:
            self._trees.mark_node_complete(node)
        elif receipt.address and not self._uses_mpi:
            self._addresses[node] = receipt.address
            self._trees.add_complete_node(node)

    def _suspect(self, sender: messages.Address) -> None:
        self._status.source_is_suspect |= sender == messages.BROADCAST_SOURCE
        senders = (node for node, address in self._addresses.items() if address == sender)
        self._status.suspects.update(self._hosts[node] for node in senders)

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
        self._status.slow[self._hosts[node]] = "it cannot reach other nodes"
        for accused, _ in self._lost_parents[node]:
            if accused in self._trees.demoted and accused not in self._slow_nodes:
                self._readmit(accused, now)

    def _is_cut_off(self, node: int) -> bool:
        return len(self._lost_parents.get(node, ())) >= _MOST_LOST_PARENTS

    def _demote(self, node: int) -> None:
        self._arrivals.pop(node, None)
        self._trees.stop_relaying(node)

    def _remove(self, node: int) -> None:
        self._arrivals.pop(node, None)
        self._slow_nodes.pop(node, None)
        self._detector.discard_rates(node)
        if node in self._trees.members:
            self._trees.remove(node)

    def _place_arrivals(self, time: float) -> None:
        if not self._arrivals:
            return
        patience = _GATHER_SECONDS + _GATHER_SECONDS_PER_NODE * len(self._trees.unfinished)
        waited = time - next(iter(self._arrivals.values()))
        is_due = waited >= min(patience, _LONGEST_GATHER_SECONDS) or self._are_all_here()
        if is_due or (waited >= _GATHER_SECONDS and self._trees.can_feed_now(len(self._arrivals))):
            self._trees.add_nodes(sorted(self._arrivals))
            self._arrivals.clear()

    def _are_all_here(self) -> bool:
        return len(self._arrivals) + len(self._trees.unfinished) >= len(self._gathering.pending)

    def _judge(self, time: float) -> None:
        failures = self._gathering.failures
        if len(failures) > self._failures_seen:
            self._failures_seen = len(failures)
            for node in failures:
                self._remove(node)
        most_slow = max(_FEW_SLOW, _MOST_SLOW_SHARE * len(self._addresses))
        for suspect in self._detector.find_slow_nodes(time):
            if len(self._slow_nodes) <= most_slow and suspect.node not in self._slow_nodes:
                self._slow_nodes[suspect.node] = (suspect, time)
                self._demote(suspect.node)
        self._review_slow_nodes(time)
        self._source_check.start_or_end_test(time)
        self._trees.attach_slow_nodes()

    def _review_slow_nodes(self, time: float) -> None:
        """Name a node that stays slow with other parents, or that was slow to send."""
        detector, named = self._detector, self._status.slow
        for node, (suspect, since) in list(self._slow_nodes.items()):
            host, report = self._hosts[node], detector.reports.get(node)
            if not suspect.is_sending and detector.has_recovered(node):
                named.pop(host, None)
                del self._slow_nodes[node]
                self._readmit(node, time)
                continue
            taken = sum(report.rates) if report and any(report.is_busy) else 0
            rate = suspect.rate if suspect.is_sending else taken
            if rate and time - since >= _NAMING_SECONDS:
                verb = "sends" if suspect.is_sending else "takes"
                usual = f"where others reach {detector.usual_rate / 1e6:.3g}"
                named[host] = f"it {verb} {rate / 1e6:.2g} MB/s, {usual}"

    def _readmit(self, node: int, time: float) -> None:
        """Let a demoted node relay again, but only once: it may be slow now and then."""
        if node not in self._readmitted and node != self._root and not self._is_cut_off(node):
            self._readmitted.add(node)
            self._trees.detach_slow_node(node)
            self._arrivals[node] = time

    def slow_nodes_if_rest_done(self) -> dict[int, messages.RequestFailed]:
        """Return the slow nodes with their reasons if all other nodes are done, or else none."""
        pending, slow = self._gathering.pending, self._status.slow
        if len(pending) > len(slow) or any(self._hosts[node] not in slow for node in pending):
            return {}
        reasons = {node: f"{slow[self._hosts[node]]}; check the node" for node in pending}
        return {node: messages.RequestFailed(reason) for node, reason in reasons.items()}

    def _new_routes(self) -> dict[int, messages.BroadcastRoute]:
        trees, routes = self._trees, {}
        for node in trees.changed & trees.unfinished:
            parents = self._source_check.parents_of(node)
            if node in self._arrivals:  # It keeps its parents until its batch is placed.
                continue
            if self._is_cut_off(node):
                parents = [SOURCE] * STRIPES
            number, earlier = self._sent.get(node, (0, []))
            if parents != earlier:
                self._sent[node] = (number + 1, parents)
                self._detector.discard_rates(node)
                addresses = [None if one is None else self._address_of(one) for one in parents]
                routes[node] = messages.BroadcastRoute(number + 1, addresses)
        trees.changed.clear()
        return routes

    def _address_of(self, parent: int) -> messages.Address:
        return messages.BROADCAST_SOURCE if parent == SOURCE else self._addresses[parent]

    def _start_mpi_if_due(self, time: float) -> list[events.SendToNodes]:
        """Return all routes at once when every node is ready, since MPI's trees never change."""
        gathering = self._gathering
        if gathering.heard:
            # An agent cannot speak while it is inside MPI_Init, which may hang.
            gathering.reset_silence_timeouts(time)
            if time - self._last_news > _MPI_START_SECONDS:
                self._status.mpi_failure = f"it did not start within {_MPI_START_SECONDS} s"
                gathering.give_up_on_launcher()
        if not self._addresses or not self._are_all_here():
            return []
        self._uses_mpi = False
        self._place_arrivals(time)
        routes = self._new_routes()
        if not self._status.mpi_failure:
            for node, route in routes.items():
                member = self._trees.members[node]
                routes[node] = route._replace(
                    mpi_parents=[None if one == SOURCE else one for one in member.parents],
                    mpi_children=sorted(member.children),
                )
        return [events.SendToNodes([node], [route]) for node, route in routes.items()]
