"""A broadcast of any size in simulated time: the real routing and meters, on a model of links.

Each node has a link of one speed in each direction, which its connections share evenly. A chunk
goes on only when it has arrived whole. Messages take one step, which is two chunks' time.
"""

import collections
from dataclasses import dataclass, field

import numpy as np

from ezpz.control.events import ClockTick, NodeConnected, NodeDisconnected, NodeMessage
from ezpz.control.gathering import AgentRequest, ReplyGatherer
from ezpz.control.messages import BROADCAST_SOURCE, BroadcastReceived, BroadcastServing, Heartbeat
from ezpz.yeet import chunks
from ezpz.yeet.meter import SAMPLE_SECONDS, TransferCounters, TransferRateMeter
from ezpz.yeet.routing import BroadcastRouter, BroadcastStatus
from ezpz.yeet.tcp import SILENCE_SECONDS

LOOPBACK_SPEED = 20
NOBODY = -2


@dataclass
class Scenario:
    starts: list
    """When each node is ready. Node 0 shares the source's machine, if `has_root`."""
    size: int = 128 << 20
    link_seconds: float = 11.2
    slow_down: dict = field(default_factory=dict)
    slow_up: dict = field(default_factory=dict)
    """Shares of the usual speed, by node."""
    killed: dict = field(default_factory=dict)
    cut_off: dict = field(default_factory=dict)
    """Times, by node. The CLI hears of the killed at once, and of the others never."""
    warm: frozenset = frozenset()
    has_root: bool = True

    @property
    def healthy(self):
        unwell = {*self.slow_down, *self.slow_up, *self.killed, *self.cut_off}
        return [node for node in range(len(self.starts)) if node not in unwell]


def uneven(count, random, **facts):
    """Starts spread over a minute, 1% of the nodes at a tenth of the speed, and 0.1% lost."""
    starts = [0, *(random.uniform(0, 60) for _ in range(count - 1))]
    unwell = random.sample(range(1, count), count // 100 + count // 1000)
    slow, lost = dict.fromkeys(unwell[: count // 100], 0.1), unwell[count // 100 :]
    ends = [(node, starts[node] + random.uniform(0, 11)) for node in lost]
    lost = {"killed": dict(ends[::2]), "cut_off": dict(ends[1::2])}
    return Scenario(starts, slow_down=slow, slow_up=slow, **lost, **facts)


class Broadcast:
    def __init__(self, scenario):
        self.scenario, count = scenario, len(scenario.starts)
        self.hosts = [f"n{node}" for node in range(count)]
        self.gathering, self.delivery = ReplyGatherer(self.hosts, 1e9, 0), BroadcastStatus()
        self.gathering.ask_nodes(AgentRequest((), 9, "silent"), range(count), 0)
        self.root = 0 if scenario.has_root else None
        self.routing = BroadcastRouter(
            self.gathering, self.hosts, self.root, scenario.size, self.delivery, False, 0
        )
        self.speed, self.half = scenario.size / scenario.link_seconds, scenario.size / 2
        self.step = 2 * chunks.chunk_size(scenario.size) / self.speed
        # The last entry is the source's.
        self.up, self.down = np.full(count + 1, self.speed), np.full(count + 1, self.speed)
        for shares, speeds in ((scenario.slow_up, self.up), (scenario.slow_down, self.down)):
            speeds[list(shares)] *= list(shares.values())
        self.held = np.zeros((count + 1, 2))
        self.held[[-1, *scenario.warm]] = self.half
        self.parents = np.full((count, 2), NOBODY)
        self.waited, self.silent_for = np.zeros((count, 2)), np.zeros((count, 2))
        self.is_gone = np.zeros(count + 1, bool)
        self.sent = np.zeros(count + 1)
        self.routes, self.meters, self.finished = {}, {}, {}
        self.messages = 0
        self.now = 0.0
        events = [(time, node, "start") for node, time in enumerate(scenario.starts)]
        events += [(time, node, "kill") for node, time in scenario.killed.items()]
        events += [(time, node, "cut") for node, time in scenario.cut_off.items()]
        self.agenda = collections.deque(sorted(events))

    def tell(self, event):
        self.messages += not isinstance(event, ClockTick)
        self.gathering.handle(event, self.now)
        for (node,), (route,) in self.routing.handle(event, self.now):
            self.routes[node] = route.number
            self.silent_for[node] = 0
            self.parents[node] = [self.index_of(address) for address in route.parents]

    @staticmethod
    def index_of(address):
        if address is None:
            return NOBODY
        return -1 if address == BROADCAST_SOURCE else address[1]

    def run(self, limit=400):
        """Go on until the healthy nodes have the whole, or until `limit`."""
        agenda, waiting = self.agenda, set(self.scenario.healthy) - self.finished.keys()
        next_look = next_beat = self.now
        while waiting and self.now < limit:
            self.now += self.step
            while agenda and agenda[0][0] <= self.now:
                self.happen(*agenda.popleft()[1:])
            self.flow()
            if self.now >= next_look:
                next_look += SAMPLE_SECONDS
                self.sample(is_beat_due := self.now >= next_beat)
                next_beat += 4 * is_beat_due
                waiting -= self.finished.keys()
            self.tell(ClockTick(self.now))
        return self

    def happen(self, node, what):
        if what != "start":
            self.is_gone[node] = True
            self.meters.pop(node, None)
            if what == "kill":
                self.tell(NodeDisconnected(node))
        elif not self.is_gone[node]:
            self.tell(NodeConnected(node))
            if node in self.scenario.warm:
                self.finished[node] = self.now
                self.tell(NodeMessage(node, BroadcastReceived(0, True, ("node", node))))
            else:
                self.meters[node] = TransferRateMeter(chunks.io_block_size(self.scenario.size))
                self.tell(NodeMessage(node, BroadcastServing(("node", node))))

    def flow(self):
        lacks = (self.held[:-1] < self.half) & ~self.is_gone[:-1, None]
        nodes, stripes = np.nonzero(lacks & (self.parents != NOBODY))
        senders = self.parents[nodes, stripes] % len(self.held)
        is_silent = self.is_gone[senders]
        ready = (self.held[senders, stripes] - self.held[nodes, stripes]).clip(0) * ~is_silent
        is_local = (nodes == self.root) & (senders == len(self.held) - 1)
        links = np.where(senders == self.root, len(self.held) - 1, senders)
        moved = np.where(is_local, ready.clip(0, self.local_speed * self.step), 0.0)
        up, down = self.up * self.step, self.down * self.step
        for _ in range(4):  # Even shares, of which what one leaves goes to the others.
            wants = ~is_local & (ready - moved > 1) & (up[links] > 1) & (down[nodes] > 1)
            ups = np.bincount(links, wants, len(up)).clip(1)
            downs = np.bincount(nodes, wants, len(up)).clip(1)
            share = np.minimum((up / ups)[links], (down / downs)[nodes])
            more = np.minimum(share, ready - moved) * wants
            moved += more
            up = up - np.bincount(links, more, len(up))
            down = down - np.bincount(nodes, more, len(up))
        self.held[nodes, stripes] += moved
        self.held[self.held > self.half - 2] = self.half
        self.sent += np.bincount(links, moved * ~is_local, len(up))

        # A connection that has caught up has waited for as long as its links had time to spare.
        spare = np.minimum(up[links] / self.up[links], down[nodes] / self.down[nodes])
        self.silent_for[nodes, stripes] = (self.silent_for[nodes, stripes] + self.step) * is_silent
        idle = np.where(ready - moved > 1, 0, np.where(moved > 0, spare, self.step))
        idle[self.silent_for[nodes, stripes] > SILENCE_SECONDS] = 0
        self.waited += self.step
        self.waited[nodes, stripes] -= self.step - idle

    @property
    def local_speed(self):
        return self.down[0] / 2 * (1 if 0 in self.scenario.slow_down else LOOPBACK_SPEED)

    def sample(self, is_beat_due):
        held, waited = self.held.tolist(), self.waited.tolist()
        for node, meter in list(self.meters.items()):
            if min(held[node]) >= self.half:
                del self.meters[node]
                self.finished[node] = self.now
                self.tell(NodeMessage(node, BroadcastReceived(self.scenario.size)))
            elif node in self.routes:
                counts = list(map(TransferCounters, held[node], waited[node]))
                if pace := meter.sample(self.now, self.routes[node], counts):
                    self.tell(NodeMessage(node, pace))
            if is_beat_due and node in self.meters:
                self.tell(NodeMessage(node, Heartbeat(int(sum(held[node])))))

    def ratios(self):
        """Return each healthy node's time from its own start, in units of one link's time."""
        starts, link = self.scenario.starts, self.scenario.link_seconds
        return [(self.finished.get(n, np.inf) - starts[n]) / link for n in self.scenario.healthy]

    @property
    def most_copies(self):
        return self.sent.max() / self.scenario.size
