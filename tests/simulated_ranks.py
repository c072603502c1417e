"""Ranks in simulated time, watched by the real monitors, watchdog and supervisor.

Only the facts are made up: what each observer would publish, and what the kernel would count.
"""

import collections
import random
from pathlib import Path

from ezpz.control.events import ClockTick, NodeMessage, SendToNodes
from ezpz.control.messages import CollectStacks, PrepareJob, RankOutput, SignalRanks
from ezpz.launch.diagnosis import RunningJob
from ezpz.launch.request import RunOptions
from ezpz.launch.supervisor import PrintLogLine, RankSupervisor
from ezpz.launch.watchdog import report_interval
from ezpz.node import activity, rank_monitor, stacks

# For each thing that a rank may do: its observer's facts, and what it uses in a second.
DOINGS = {
    "train": ({"is_in_model": True}, {"own_cpu": 1, "moves": 4}),
    "save": ({"phase": "saving"}, {"own_cpu": 0.1, "written": 5e7, "own_written": 5e7}),
    "save slowly": ({"phase": "saving"}, {"written": 900, "own_written": 900}),
    "load": ({}, {"own_cpu": 0.02, "memory": 3e7}),
    "download": ({}, {"threads_cpu": 0.02, "written": 1e6}),
    "compile": ({"phase": "compiling"}, {"children_cpu": 4}),
    "evaluate": ({"phase": "evaluating", "is_in_model": True}, {"own_cpu": 1, "moves": 4}),
    "compute": ({}, {"own_cpu": 1, "moves": 3}),
    "one long call": ({}, {"own_cpu": 1, "threads_cpu": 3}),
    "sleep": ({}, {}),
    "poll": ({}, {"own_cpu": 0.001, "moves": 0.2}),
    "stop": ({}, {"samples": 0}),
    "lock with the GIL": ({}, {"samples": 0}),
    "spin with the GIL": ({}, {"own_cpu": 1, "samples": 0}),
    "spin": ({}, {"own_cpu": 1}),
    "freeze the node": ({}, {"samples": 0}),
    "barrier": ({"waits_in": "barrier", "is_pending": True}, {}),
    "wait and write": ({"is_pending": True}, {"written": 2e6}),
    "wait": ({"is_pending": True}, {}),
    "wait on a GPU": ({"is_pending": True}, {"own_cpu": 1, "threads_cpu": 1}),
}


class _Monitor(rank_monitor.RankMonitor):
    def _published(self):
        return ((pid, self.job.facts(pid - 1)) for pid in self._tasks.running().values())

    def _check_alive(self, process, ended_task):
        process.is_visible = True


class SimulatedRanks:
    """The seed decides the layout, the device, the steps' times, the load and who prints."""

    def __init__(self, seed, monkeypatch, **options):
        self.rng = rng = random.Random(seed)
        self.nodes, self.per_node = rng.choice([(1, 2), (2, 1), (1, 3), (3, 1), (2, 2), (4, 2)])
        self.ranks = range(self.nodes * self.per_node)
        self.step_seconds, self._cpu_share = rng.choice([0.1, 1, 2, 6]), rng.choice([1, 0.5, 0.15])
        self._waiting, self._has_recorder = (
            rng.choice(["wait", "wait on a GPU"]),
            rng.random() < 0.8,
        )
        self._printers = set(rng.sample(self.ranks, rng.randint(0, 2)))
        self.now, self.steps, self.said, self.ended_at = 0, 0, [], None
        self._doing = dict.fromkeys(self.ranks, "load")
        self._entered = dict.fromkeys(self.ranks, 0)
        self._used = [collections.Counter() for _ in self.ranks]
        hosts = [f"n{node}" for node in range(self.nodes)]
        job = RunningJob(hosts, self.per_node, self.per_node)
        self.supervisor = RankSupervisor(job, RunOptions(**options), 0)
        self._monitors = [
            self._monitor(node, options.get("timeout", 0)) for node in range(self.nodes)
        ]
        monkeypatch.setattr(activity, "read_usage", lambda pid, *_: self._usage(pid - 1))
        monkeypatch.setattr(rank_monitor.SocketTraffic, "look", lambda _: None)
        monkeypatch.setattr(activity, "resident_bytes", lambda pid: 0)
        monkeypatch.setattr(rank_monitor.processes, "process_table", dict)
        monkeypatch.setattr(rank_monitor._Process, "is_known_launcher", False)

    def _monitor(self, node, timeout):
        look, report = report_interval(self.nodes, timeout)
        job = PrepareJob(*[None] * 15)._replace(
            nodes=self.nodes, per_node=self.per_node, tasks=self.per_node
        )
        pids = {task: node * self.per_node + task + 1 for task in range(self.per_node)}
        monitor = _Monitor(
            Path(),
            job._replace(look_seconds=look, report_seconds=report),
            node,
            rank_monitor.TaskView(lambda: pids, [0] * self.per_node),
            lambda message: self._tell(NodeMessage(node, message)),
        )
        monitor.job = self
        return monitor

    def host_of(self, rank):
        return f"n{rank // self.per_node}"

    def facts(self, rank):
        used, doing = self._used[rank], self._doing[rank]
        facts = {
            "parent": 0,
            "started": "1",
            "thread": 0,
            "is_stopped": False,
            "gpu_bytes": 0,
            "task": rank % self.per_node,
            "rank": rank,
            "launched_as": str(rank),
            "world_size": len(self.ranks),
            "samples": used["samples"],
            "moves": int(used["moves"]),
            "stack": f"  {doing}\n",
            "steps": self.steps,
            "resumed_from": 0,
            "seconds": self.step_seconds,
            **dict.fromkeys(("first_at", "last_at", "saving", "saving_by_last_step"), 0),
            **dict.fromkeys(("saved_steps", "waiting_share", "share_samples"), 0),
            "entered": {"0": self._entered[rank]},
            "waits_in": "",
            "is_pending": False,
            **DOINGS[doing][0],
        }
        return facts if self._has_recorder else facts | {"is_pending": None}

    def _usage(self, rank):
        counts = [self._used[rank][name] for name in activity.Usage._fields[1:]]
        return activity.Usage("T" if self._doing[rank] == "stop" else "S", *counts)

    def train(self, steps):
        """Take steps of uneven lengths."""
        self._doing, owed = dict.fromkeys(self.ranks, "train"), 0
        for _ in range(steps):
            owed += self.step_seconds * self.rng.choice([0.5, 1, 1, 1, 4])
            self.steps += 1
            self._entered = dict.fromkeys(self.ranks, 2 * self.steps)
            self._pass(int(owed))
            owed %= 1
        self._pass(1)

    def pause(self, ranks, doing, seconds):
        """Let some ranks do something else, while the others wait in their next collective."""
        for rank in self.ranks:
            self._doing[rank] = doing if rank in ranks else self._waiting
            self._entered[rank] += rank not in ranks or doing == "barrier"
        self._pass(seconds)

    def _pass(self, seconds):
        for _ in range(seconds):
            if self.ended_at is not None:
                return
            self.now += 1
            for rank, used in enumerate(self._used):
                for name, amount in {"samples": 4, **DOINGS[self._doing[rank]][1]}.items():
                    used[name] += amount * (self._cpu_share if name.endswith("cpu") else 1)
                used["written"] += 3000  # A tracker's helper.
            for node, monitor in enumerate(self._monitors):
                # A loaded node's agent misses some of its turns.
                if not self._is_frozen(node) and self.rng.random() < 0.85 + self._cpu_share:
                    monitor.look(1)
            for rank in self._printers:
                warning = RankOutput(b"warning: step=1\n", [], b"", 0, True)
                self._tell(NodeMessage(rank // self.per_node, warning))
            self._tell(ClockTick(self.now))

    def _is_frozen(self, node):
        own = (doing for rank, doing in self._doing.items() if rank // self.per_node == node)
        return "freeze the node" in own

    def _tell(self, event):
        for action in self.supervisor.handle(event, self.now):
            match action:
                case PrintLogLine(text, _, details):
                    self.said.append((self.now, text, details))
                case SendToNodes(_, [SignalRanks()]):
                    self.ended_at = self.now
                case SendToNodes(_, [CollectStacks()]):
                    for node, monitor in enumerate(self._monitors):
                        if not self._is_frozen(node):
                            answer = stacks.group_ranks_by_stack(monitor.stacks())
                            self._tell(NodeMessage(node, answer))

    @property
    def failure(self):
        return self.supervisor._evidence.failure
