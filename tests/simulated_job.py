"""A job in simulated time: the real supervisor and folding, with random delays between them."""

import collections
import heapq
import itertools
import math
import random
import signal

from ezpz.control.events import (
    ClockTick,
    LauncherExited,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
)
from ezpz.control.messages import CollectStacks, RelayOutput, SignalRanks
from ezpz.launch.diagnosis import RunningJob
from ezpz.launch.request import RunOptions
from ezpz.launch.supervisor import PrintLogLine, RankSupervisor
from ezpz.node import stacks
from ezpz.node.output_folding import STDERR, STDOUT, OutputBatcher

WAITING = '  File "/venv/torch/distributed/distributed_c10d.py", line 9 in all_reduce\n'
LOADING = '  File "train.py", line 12 in load_batch\n'


def traceback(error):
    return f'Traceback (most recent call last):\n  File "train.py", line 1\n    f()\n{error}\n'


class SimulatedJob:
    """The seed decides the job's size, the delays, and how slow and how often away the CLI is."""

    def __init__(self, seed, **options):
        self.rng = rng = random.Random(seed)
        self.nodes, self.per_node = rng.randint(4, 12), rng.randint(1, 4)
        self.ranks = range(self.nodes * self.per_node)
        self.hosts = [f"n{node}" for node in range(self.nodes)]
        self.stuck_ranks, self.frozen_nodes, self.deaf_ranks = set(), set(), set()
        self.lingering_nodes = set()
        self.seconds_to_end = lambda: rng.uniform(0, 1)
        self.status_when_signalled = None
        self.said, self.signals_received, self.killed = [], collections.Counter(), set()
        # At the slowest, one sweep takes as long as it would on many thousands of nodes.
        self._cost, self._absences = rng.choice([0, 0.01, 0.3]), rng.choice([0, 0.03])
        self._time = self._clock = 0.0
        self._agenda, self._numbers = [], itertools.count()
        self._running = set(self.ranks)
        self._inboxes = collections.defaultdict(list)
        self._last_arrival = collections.defaultdict(float)
        self._gone = set()
        rules = RelayOutput(interval=rng.choice([0, 1]), looks_for_progress=True)
        self._foldings = [
            OutputBatcher(rules, host, node * self.per_node, self.per_node)
            for node, host in enumerate(self.hosts)
        ]
        roster = RunningJob(self.hosts, self.per_node, self.per_node)
        self._supervisor = RankSupervisor(
            roster, RunOptions(observer=False, **options), self._clock
        )

    def host_of(self, rank):
        return self.hosts[rank // self.per_node]

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._numbers), action, arguments))

    def print_every_second(self, until):
        for rank in self.ranks:
            for second in range(until):
                self.at(second + self.rng.random(), self.write, rank, STDOUT, f"step={second}\n")

    def write(self, rank, sink, text):
        node, local_rank = divmod(rank, self.per_node)
        if rank in self._running:
            self._foldings[node].write(local_rank, sink, text.encode(), self._time)
            self._send_due(node)

    def exit(self, rank, status, last_words=""):
        node, local_rank = divmod(rank, self.per_node)
        if rank in self._running and node not in self.frozen_nodes:
            self.write(rank, STDERR, last_words)
            self._running.remove(rank)
            self._foldings[node].end_rank(local_rank, status, self._time)
            self._send_due(node)
            if not self._own_ranks(node) and node not in self.lingering_nodes:
                self.lose(node)

    def lose(self, node):
        self._running -= set(self._own_ranks(node))
        self._carry(node, NodeDisconnected(node), direction="up")
        self._gone.add(node)
        if len(self._gone) == self.nodes:
            self.at(self._time + 1, self.happen, LauncherExited(0))

    def happen(self, event):
        self._inboxes["head node"].append(event)

    def run(self):
        while not self._supervisor.outcome:
            assert self._time < 5000, "the job never ended"
            if self.rng.random() < self._absences:  # Stopped, and so is its clock.
                self._pass(self.rng.uniform(5, 20))
            self._pass(0.1, is_counted=True)
            began, inboxes = self._clock, list(self._inboxes.values())
            self._inboxes.clear()
            self.rng.shuffle(inboxes)
            for event in itertools.chain(*inboxes):
                self._pass(self._cost, is_counted=True)
                self._handle(event)
            self._handle(ClockTick(began))
        return self._supervisor.outcome

    def _pass(self, seconds, is_counted=False):
        end = self._time + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self._time, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        self._time = end
        self._clock += seconds if is_counted else 0

    def _handle(self, event):
        for action in self._supervisor.handle(event, self._clock):
            if isinstance(action, PrintLogLine):
                self.said.append(action.text + action.details)
            elif isinstance(action, SendToNodes):
                for node in range(self.nodes) if action.nodes is None else action.nodes:
                    self._carry(node, *action.messages, direction="down")

    def _carry(self, node, item, direction):
        """A connection keeps the order of its own messages, and no other."""
        if node in self._gone or node in self.frozen_nodes:
            return
        arrival = max(self._last_arrival[node, direction], self._time + self.rng.uniform(0, 0.3))
        self._last_arrival[node, direction] = arrival
        if direction == "up":
            self.at(arrival, lambda: self._inboxes[node].append(item))
        else:
            self.at(arrival, self._obey, node, item)

    def _send_due(self, node):
        for message in self._foldings[node].messages_due(self._time):
            self._carry(node, NodeMessage(node, message), direction="up")
        if (next_send_time := self._foldings[node].next_send_time) < math.inf:
            self.at(next_send_time, self._send_due, node)

    def _own_ranks(self, node):
        return [rank for rank in self._running if rank // self.per_node == node]

    def _obey(self, node, order):
        ranks = self._own_ranks(node)
        if isinstance(order, CollectStacks):
            answer = {rank: LOADING if rank in self.stuck_ranks else WAITING for rank in ranks}
            said = NodeMessage(node, stacks.group_ranks_by_stack(answer))
            self.at(self._time + self.rng.uniform(0, 2), self._carry, node, said, "up")
        elif isinstance(order, SignalRanks):
            for rank in ranks:
                self._signal(rank, order.number)

    def _signal(self, rank, number):
        self.signals_received[rank, number] += 1
        if number == signal.SIGKILL:
            self.killed.add(rank)
            self.exit(rank, 128 + number)
        elif number != signal.SIGUSR1 and rank not in self.deaf_ranks:
            status = self.status_when_signalled
            ends = self._time + self.seconds_to_end()
            self.at(ends, self.exit, rank, 128 + number if status is None else status)
