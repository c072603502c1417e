"""Whatever nodes report, and in whatever order, each one's parents lead to a whole copy."""

import random

import pytest

from ezpz.control.events import ClockTick, NodeConnected, NodeDisconnected, NodeMessage
from ezpz.control.gathering import AgentRequest, ReplyGatherer
from ezpz.control.messages import (
    BROADCAST_SOURCE,
    BroadcastParentLost,
    BroadcastRates,
    BroadcastReceived,
    BroadcastServing,
)
from ezpz.yeet.routing import BroadcastRouter, BroadcastStatus


class Nodes:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hosts = [f"n{node}" for node in range(self.random.randint(2, 12))]
        self.gathering = ReplyGatherer(self.hosts, 1e9, 0)
        self.gathering.ask_nodes(AgentRequest((), 1e9, "silent"), range(len(self.hosts)), 0)
        root = self.random.choice([0, None])
        self.routing = BroadcastRouter(
            self.gathering, self.hosts, root, 1 << 20, BroadcastStatus(), False, 0
        )
        self.now, self.routes, self.whole, self.started = 0, {}, set(), set()

    def tell(self, event):
        self.gathering.handle(event, self.now)
        for (node,), (route,) in self.routing.handle(event, self.now):
            self.routes[node] = route

    def wait(self, seconds):
        self.now += seconds
        self.tell(ClockTick(self.now))

    def finish(self, node):
        self.whole.add(node)
        self.routes.pop(node, None)
        self.tell(NodeMessage(node, BroadcastReceived(1, address=("node", node))))

    def act(self):
        node, chance = self.random.randrange(len(self.hosts)), self.random.random()
        if node not in self.started:
            self.started.add(node)
            self.tell(NodeConnected(node))
            if chance < 0.1:
                self.finish(node)
            else:
                self.tell(NodeMessage(node, BroadcastServing(("node", node))))
        elif chance < 0.03:
            self.whole.discard(node)
            self.routes.pop(node, None)
            self.tell(NodeDisconnected(node))
        elif node in self.routes and chance < 0.08:
            self.finish(node)
        elif node in self.routes and chance < 0.2:
            self.tell(
                NodeMessage(
                    node, BroadcastParentLost(self.routes[node].number, self.random.randrange(2))
                )
            )
        elif node in self.routes:
            rates, is_busy = self.random.choices([0, 1, 50, 50], k=2), [chance < 0.8] * 2
            self.tell(NodeMessage(node, BroadcastRates(self.routes[node].number, rates, is_busy)))

    def is_fed(self, node, stripe):
        for _ in self.hosts:
            parent = self.routes[node].parents[stripe] if node in self.routes else None
            if parent is None or parent == BROADCAST_SOURCE or parent[1] in self.whole:
                return parent is not None
            node = parent[1]
        return False


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 20_000), marks=pytest.mark.heavy)]
)
def test_every_node_is_fed_in_the_end(seeds):
    for seed in seeds:
        nodes = Nodes(seed)
        for _ in range(90):
            nodes.act()
            if nodes.random.random() < 0.6:
                nodes.wait(nodes.random.choice([0.05, 0.2, 0.5]))
        for _ in range(8):
            nodes.wait(1)
        receiving = nodes.started - nodes.whole - nodes.gathering.left.keys()
        assert all(nodes.is_fed(node, stripe) for node in receiving for stripe in (0, 1)), seed
