"""Who feeds whom in a broadcast, as nodes come, finish, fail and turn out to be slow.

Even chunks are one stripe and odd chunks the other. A node has two slots, each of which feeds one
child with one stripe at half of its link's speed, and it takes one slot for each stripe. So there
are always two slots to spare, and two more for each node that has the whole.

Nodes that come together are a batch. Half of them relay one stripe down a binary tree, and half
the other, so a batch takes only those two spare slots, and leaves two for the next.
"""

import collections
import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ezpz.yeet.chunks import STRIPES

SOURCE = -1

_SLOTS = 2
# Two copies. Only a node that nobody else can feed gets more.
_MOST_TURNS = 4

Edge = tuple[int, int]
"""A node, and one of its stripes."""


@dataclass
class TreeNode:
    """One node's place in the broadcast's trees: its parents, its children and its free slots."""

    batch: int
    slots: int = _SLOTS
    is_whole: bool = False
    parents: list[int | None] = field(default_factory=lambda: [None] * STRIPES)
    children: set[Edge] = field(default_factory=set)
    demoted: set[Edge] = field(default_factory=set)
    turns: int = 0
    """How many children it has been given."""

    @property
    def free_child_slots(self) -> int:
        """The number of further children that the node can feed."""
        return self.slots - len(self.children)


class BroadcastTrees:
    """Who sends to whom in a file broadcast: one tree of nodes for even chunks, and one for odd."""

    def __init__(self, root: int | None) -> None:
        """`root` is the node that shares a machine with the source, and so its link and slots."""
        self._root = root
        self.members = {SOURCE: TreeNode(batch=0, is_whole=True)}
        self.demoted: set[int] = set()
        """The demoted nodes. They relay to nobody, and use only slots that nobody else needs."""
        self.changed: set[int] = set()
        """The nodes whose parents have changed. The caller empties it."""
        self.unfinished: set[int] = set()
        self._open = {SOURCE}
        self._batches = itertools.count(1)

    def add_complete_node(self, node: int) -> None:
        """Add a node that already has all the data, and so can send to others at once."""
        self.members[node] = TreeNode(batch=0, is_whole=True)
        if node == self._root:
            self._take_the_sources_slots(node)
        self._note_room(node)

    def add_head_node(self, node: int) -> None:
        """Add the node on the machine that reads the data, which then sends in its place."""
        self.members[node] = TreeNode(batch=0, parents=[SOURCE] * STRIPES)
        self._take_the_sources_slots(node)
        self._note_room(node)
        self.unfinished.add(node)
        self.changed.add(node)

    def _take_the_sources_slots(self, node: int) -> None:
        source, root = self.members[SOURCE], self.members[node]
        if source.children:
            root.slots = 0
        else:
            source.slots, root.turns = 0, source.turns
            self._note_room(SOURCE)

    def add_nodes(self, nodes: Sequence[int]) -> None:
        """Add nodes that became ready together, as two binary trees below the best free senders."""
        for node in self.demoted.intersection(nodes):
            self.detach_slow_node(node)
        slots, batch = self._best_slots(len(nodes) * STRIPES), next(self._batches)
        for node in nodes:
            self.members[node] = TreeNode(batch, turns=self.members.get(node, TreeNode(0)).turns)
            self._open.add(node)
        self.unfinished.update(nodes)
        half = len(nodes) // 2
        halves, odd = (nodes[:half], nodes[len(nodes) - half :]), nodes[half : len(nodes) - half]
        for stripe in range(STRIPES):
            offered = collections.deque(slots[stripe::STRIPES] or slots or [SOURCE])
            order = ((halves[stripe], _SLOTS), (odd, 1), (halves[1 - stripe], 0))
            for node, own in ((node, own) for group, own in order for node in group):
                self._attach((node, stripe), offered.popleft())
                offered.extend([node] * own)

    def can_feed_now(self, count: int) -> bool:
        """Whether `count` new nodes can receive directly from nodes that have all the data."""
        slots = self._best_slots(count * STRIPES)
        return len(slots) == count * STRIPES and self.members[slots[-1]].is_whole

    def _best_slots(self, most: int) -> list[int]:
        """Return the owners of the best free slots. Nodes with the whole copy are preferred."""
        whole: list[tuple[int, int, int]] = []
        others: list[tuple[int, int, int]] = []
        for node in self._open:
            member = self.members[node]
            for turn in range(member.turns, member.turns + member.free_child_slots):
                slot = (turn, len(member.demoted), node)
                (whole if member.is_whole and turn < _MOST_TURNS else others).append(slot)
        chosen = sorted(whole)[:most]
        if len(chosen) < STRIPES:
            chosen += sorted(others)[: most - len(chosen)]
        return [node for *_, node in chosen]

    def mark_node_complete(self, node: int) -> None:
        """Record that a node has all the data, which frees its senders to serve other nodes."""
        self._detach_from_parents(node)
        self.members[node].is_whole = True
        self.unfinished.discard(node)
        self.demoted.discard(node)

    def stop_relaying(self, node: int) -> None:
        """Stop a node from relaying, and give its children other parents."""
        member = self.members[node]
        freed = self._detach_from_parents(node)
        if node == self._root and member.slots:
            self.members[SOURCE].slots = _SLOTS
            self._note_room(SOURCE)
            freed = [SOURCE] * STRIPES
        member.slots = 0
        orphans = sorted(member.children)
        for edge in (*orphans, *member.demoted):
            self._detach(edge)
        self._note_room(node)
        if not member.is_whole:
            self.demoted.add(node)
        self._adopt(orphans, freed)

    def detach_slow_node(self, node: int) -> None:
        """Detach a node that was barred from relaying, so that it can be added again as usual."""
        self._detach_from_parents(node)
        self.demoted.discard(node)

    def remove(self, node: int) -> None:
        """Remove a node that has failed, and give its children other parents."""
        self.stop_relaying(node)
        del self.members[node]
        for group in (self.demoted, self.unfinished, self.changed):
            group.discard(node)

    def _adopt(self, orphans: Sequence[Edge], freed: Sequence[int | None]) -> None:
        """Give orphans new parents. `freed` fed their old parent, and so have a slot each."""
        owners = [node for node in freed if node is not None]

        def feeds_an_owner(edge: Edge) -> bool:
            return any(self._top(owner, edge[1]) == edge[0] for owner in owners)

        # Once such an orphan has a parent, the slot below it can serve the other.
        for edge in sorted(orphans, key=feeds_an_owner, reverse=True):
            node, stripe = edge
            above = freed[stripe]
            near = [owner for owner in (above, *owners) if owner in self._open]
            whole = [one for one in self._best_slots(1) if self.members[one].is_whole]
            older = (n for n in self._open if self.members[n].batch <= self.members[node].batch)
            able = (n for n in itertools.chain(whole, near, older) if self._is_fed(n, stripe))
            self._attach(edge, next(able, SOURCE if above is None else above))

    def _top(self, node: int, stripe: int) -> int:
        while (parent := self.members[node].parents[stripe]) is not None:
            node = parent
        return node

    def _is_fed(self, node: int, stripe: int) -> bool:
        return self.members[self._top(node, stripe)].is_whole

    def attach_slow_nodes(self) -> None:
        """Give each node that is barred from relaying the best senders with spare capacity."""
        if not self.demoted:
            return

        def rank(node: int) -> tuple[bool, int, int]:
            member = self.members[node]
            is_fresh = member.is_whole and member.turns - len(member.demoted) < _MOST_TURNS - 1
            return not is_fresh, len(member.demoted), member.turns

        best = sorted((rank(node), node) for node in self._open)  # A heap.
        for edge in ((node, stripe) for node in sorted(self.demoted) for stripe in range(STRIPES)):
            node, stripe = edge
            host, new = self.members[node].parents[stripe], best[0][1] if best else None
            if node == self._root:
                new = SOURCE
            elif host in self._open and new is not None:
                is_waiting, demoted, _ = rank(host)
                if (is_waiting, demoted - STRIPES) <= rank(new)[:2]:
                    continue
            if new != host:
                self._detach(edge)
                if new is not None:
                    self.members[new].demoted.add(edge)
                    self.members[new].turns += self.members[new].is_whole
                    self.members[node].parents[stripe] = new
                    if best and new == best[0][1]:
                        heapq.heapreplace(best, (rank(new), new))

    def _attach(self, edge: Edge, parent: int) -> None:
        node, stripe = edge
        self.members[node].parents[stripe] = parent
        self.members[parent].children.add(edge)
        self.members[parent].turns += 1
        self._note_room(parent)
        self.changed.add(node)

    def _detach(self, edge: Edge) -> None:
        node, stripe = edge
        if (parent := self.members[node].parents[stripe]) is not None:
            self.members[parent].children.discard(edge)
            self.members[parent].demoted.discard(edge)
            self._note_room(parent)
        self.members[node].parents[stripe] = None
        self.changed.add(node)

    def _detach_from_parents(self, node: int) -> list[int | None]:
        parents = list(self.members[node].parents)
        for stripe in range(STRIPES):
            self._detach((node, stripe))
        return parents

    def _note_room(self, node: int) -> None:
        if self.members[node].free_child_slots > 0:
            self._open.add(node)
        else:
            self._open.discard(node)

    def children_of(self, nodes: Iterable[int | None]) -> list[Edge]:
        """Return the receivers of these nodes, each with 0 if it gets even chunks and 1 if odd."""
        present = (self.members[node] for node in nodes if node in self.members)
        return sorted(edge for member in present for edge in member.children)
