"""Gathers the facts about a node's ranks, and reports them to the CLI at a steady pace.

A process that has imported torch publishes its own through `hook/observer.py`. While none of them
takes a step or a collective, `activity.py` adds what the kernel knows. The CLI judges them.
"""

import collections
import contextlib
import functools
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common import processes
from ezpz.control.messages import Message, NodeProgress, PrepareJob, RankGroup, StepFacts
from ezpz.node import activity, hook
from ezpz.node.nested import find_nested_launcher
from ezpz.node.sockets import SocketTraffic

# The kernel is asked only after this many looks with no progress, so a training is not disturbed.
_QUIET_LOOKS = 2
_MUTE_SECONDS = 3
# A program may try an optimizer out, or start a helper, before it joins the others.
_TRIAL_STEPS, _TRIAL_SECONDS = 2, 3


class _Process:
    """A process that has imported torch, with the facts that its observer published last."""

    def __init__(self, pid: int, now: float) -> None:
        self.pid, self.facts = pid, dict[str, Any]()
        self.is_visible = self.has_ended = False
        """Whether it is in this node's /proc, as opposed to a virtual machine's."""
        self.sampled_at = now
        self._apart_since: float | None = None

    def stays_apart(self, now: float) -> bool:
        """Return whether it has been in a world of its own for longer than a trial would take."""
        facts = self.facts
        if not facts["world_size"]:
            seconds = facts["last_at"] - facts["first_at"]
            return bool(facts["steps"] > _TRIAL_STEPS and seconds > _TRIAL_SECONDS)
        self._apart_since = now if self._apart_since is None else self._apart_since
        return now - self._apart_since > _TRIAL_SECONDS

    @property
    def progress(self) -> tuple[int, ...]:
        facts = self.facts
        entered = sum(facts.get("entered", {}).values())
        return facts["steps"], entered, facts.get("finished", 0), facts.get("exchanges", 0)

    @property
    def world_size(self) -> int:
        """The size of the world that it has joined, which is 1 if it trains with none."""
        return int(self.facts["world_size"] or bool(self.facts["steps"]))

    @property
    def waits_in(self) -> str | None:
        """The collective in which it waits, which is empty if there is none, or None if unknown."""
        is_pending = self.facts.get("is_pending")
        if self.facts["waits_in"] or is_pending:
            return str(self.facts["waits_in"] or "a collective")
        return None if is_pending is None else ""

    @functools.cached_property
    def is_known_launcher(self) -> bool:
        return bool(find_nested_launcher(processes.read_procfs_list(self.pid, "cmdline")))


class _Rank(NamedTuple):
    task: int
    pid: int
    process: _Process | None = None


class TaskView(NamedTuple):
    """What the agent knows of the tasks that the launcher started on its node."""

    running: Callable[[], Mapping[int, int]]
    """Returns the first process of each task that still runs."""
    printed: Sequence[int]
    """How many bytes each has written to its stdout and stderr."""


class RankMonitor:
    """Watches a node's ranks. A *task* is one that the launcher started, and may hold several."""

    def __init__(
        self,
        folder: Path,
        job: PrepareJob,
        node: int,
        tasks: TaskView,
        send: Callable[[Message], None],
    ) -> None:
        self._folder, self._job, self._node = hook.py_hook_folder(folder) / "facts", job, node
        self._tasks, self._send = tasks, send
        self._lock = threading.Lock()
        self._now = self._progressed_at = 0.0
        """The monitor's clock stands still while the agent is stopped along with its ranks."""
        self._processes: dict[int, _Process] = {}
        self._training = StepFacts()
        self._has_collectives, self._report_at = False, 0.0
        self._meters: dict[tuple[int, int], activity.ActivityMeter] = {}
        self._worlds: dict[int, tuple[int, dict[str, bool]]] = {}
        """Each task's largest world so far: its size, and if it is smaller than the job, whether
        each of its ranks 0 is sure to stay apart."""
        self._traffic, self._is_stopped = SocketTraffic(), False

    def run(self) -> None:
        """Look at the ranks and report on them, until `stop`."""
        while not self._is_stopped:
            began = time.monotonic()
            time.sleep(self._job.look_seconds)
            try:
                self.look(time.monotonic() - began)
            except Exception:  # noqa: BLE001 (silence would be taken for a frozen node)
                self._send(NodeProgress(quiet_seconds=0))

    def stop(self) -> None:
        """Look no more, since the next ranks have a monitor of their own."""
        with self._lock:
            self._is_stopped = True

    def look(self, seconds: float) -> None:
        """Look at the ranks, this long after the last time, and report on them if that is due."""
        pause = self._job.look_seconds
        with self._lock:
            if self._is_stopped:
                return
            self._now += min(seconds, 2 * pause)
            has_news = self._read_facts()
            ranks = self._ranks()
            self._measure(ranks)
            if has_news or self._now >= self._report_at:
                self._report_at = self._now + self._job.report_seconds - pause / 2
                self._send(self._report(ranks))

    def report_before_exit(self, task: int) -> None:
        """Send what the CLI must know before it hears that a task has ended."""
        with self._lock, contextlib.suppress(Exception):  # Watching must never fail the job.
            has_news = self._read_facts(ended_task=task)
            if has_news or (self._node == 0 and self._training.steps):
                self._send(self._report(self._ranks()))

    def stacks(self) -> dict[int, str]:
        """Return each rank's last sampled stack. It is empty if the rank has none that holds."""
        with self._lock:
            self._read_facts()
            stacks = {}
            for number, (_, pid, process) in self._ranks().items():
                meter = self._meters.get((number, pid))
                is_stopped = meter and meter.description == "is stopped"
                holds = process and (is_stopped or not self._is_mute(process))
                stacks[number] = process.facts.get("stack", "") if process and holds else ""
            return stacks

    def _read_facts(self, ended_task: int | None = None) -> bool:
        """Read what the observers have published. Return whether the tasks' worlds have changed."""
        for pid, facts in self._published():
            process = self._processes.get(pid)
            if not process or (process.facts["started"] != facts["started"]):
                process = self._processes[pid] = _Process(pid, self._now)
            before = process.progress if process.facts else (0, 0, 0, 0)
            if facts["samples"] != process.facts.get("samples"):
                process.sampled_at = self._now
            process.facts = facts
            if process.progress != before:
                self._progressed_at = self._now
                self._has_collectives |= any(process.progress[1:])
            self._training = self._training.merged(
                StepFacts._make(map(facts.get, StepFacts._fields))
            )
        for process in self._processes.values():
            self._check_alive(process, ended_task)
        worlds = self._separate_worlds()
        self._update_worlds(ended_task)
        for process in [one for one in self._processes.values() if one.has_ended]:
            del self._processes[process.pid]
            (self._folder / str(process.pid)).unlink(missing_ok=True)
        return worlds != self._separate_worlds()

    def _published(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for file in self._folder.glob("[0-9]*"):
            import json  # A job with no torch starts sooner without it.

            with contextlib.suppress(OSError, ValueError):
                data = file.read_bytes()
                text = data[8 : 8 + int.from_bytes(data[4:8])]
                if zlib.crc32(text) == int.from_bytes(data[:4]):  # Or it is being written.
                    yield int(file.name), json.loads(text)

    def _check_alive(self, process: _Process, ended_task: int | None) -> None:
        started = process.facts["started"]
        is_here = bool(started) and processes.process_start_time(process.pid) == started
        process.is_visible |= is_here
        if process.is_visible:
            process.has_ended = not is_here
        else:
            is_silent = self._now - process.sampled_at > _MUTE_SECONDS
            process.has_ended = process.facts["is_stopped"] or is_silent
        # Once a cleaner of /tmp has taken its file, nothing more is known of it.
        has_file = (self._folder / str(process.pid)).exists()
        process.has_ended |= process.facts["task"] == ended_task or not has_file

    def _update_worlds(self, ended_task: int | None) -> None:
        by_task = collections.defaultdict(list)
        for process in self._processes.values():
            if process.world_size:
                by_task[process.facts["task"]].append(process)
        for task, own in by_task.items():
            if alone := [one.facts["launched_as"] for one in own if one.facts.get("ignores_world")]:
                self._worlds[task] = (1, dict.fromkeys(alone, True))
                continue
            # A rank's helper, such as an inference engine, may have a smaller world of its own.
            size = max(process.world_size for process in own)
            if size > self._worlds.get(task, (0, {}))[0]:
                self._worlds[task] = (size, {})
            if size != self._worlds[task][0] or size >= self._job.nodes * self._job.per_node > 1:
                continue
            for process in own:
                if process.world_size == size and (size == 1 or process.facts["rank"] == 0):
                    firsts, name = self._worlds[task][1], process.facts["launched_as"]
                    firsts[name] = firsts.get(name) or process.stays_apart(self._now)
        if ended_task in self._worlds:  # It has joined no larger world after all.
            firsts = self._worlds[ended_task][1]
            firsts.update(dict.fromkeys(firsts, True))

    def _separate_worlds(self) -> list[int]:
        worlds = self._worlds.values()
        return [size for size, firsts in worlds for is_sure in firsts.values() if is_sure]

    def _ranks(self) -> dict[int, _Rank]:
        """Return the process that stands for each rank, by the rank's number in the job."""
        job, ranks = self._job, dict[int, _Rank]()
        for task, pid in self._tasks.running().items():
            own = [one for one in self._processes.values() if one.facts["task"] == task]
            number = self._node * job.per_node + task
            for process in sorted(own, key=_likeness_to_a_rank):
                if not _starts_ranks(process, own):
                    # In a world that is smaller than the job, its own number would be ambiguous.
                    is_own = not 0 < process.facts["world_size"] < job.nodes * job.tasks
                    ranks[process.facts["rank"] if is_own else number] = _Rank(
                        task, process.pid, process
                    )
            if not any(rank.task == task for rank in ranks.values()):
                ranks[number] = _Rank(task, pid)
        return ranks

    def _is_mute(self, process: _Process) -> bool:
        return self._now - process.sampled_at > _MUTE_SECONDS and not process.facts["is_stopped"]

    def _measure(self, ranks: Mapping[int, _Rank]) -> None:
        quiet = self._now - self._progressed_at
        if quiet < (_QUIET_LOOKS - 0.5) * self._job.look_seconds:
            self._meters, self._traffic = {}, SocketTraffic()
            return
        self._traffic.look()
        children, pids = collections.defaultdict(list), {rank.pid for rank in ranks.values()}
        for pid, parent, _ in processes.process_table().values():
            if pid not in pids:  # Lightning's first rank starts the others.
                children[parent].append(pid)
        earlier, self._meters = self._meters, {}
        for number, (task, pid, process) in ranks.items():
            below = list(children[pid])
            for child in below:
                below += children[child]
            facts, usage = process.facts if process else {}, None
            if not process or process.is_visible:
                usage = activity.read_usage(pid, facts.get("thread", pid), below, quiet)
            usage = usage and usage._replace(just_sent=self._traffic.moved_by([pid, *below]))
            # A rank that goes on in a new process has just done something.
            meter = earlier.get((number, pid))
            meter = meter or activity.ActivityMeter(self._now if earlier else self._progressed_at)
            is_mute = bool(process and self._is_mute(process))
            meter.look(self._now, usage, self._tasks.printed[task], facts, is_mute)
            self._meters[number, pid] = meter

    def _report(self, ranks: Mapping[int, _Rank]) -> NodeProgress:
        observed = {number: rank.process.facts for number, rank in ranks.items() if rank.process}
        entered: dict[str, dict[int, list[int]]] = {}
        for number, facts in observed.items() if self._meters else ():
            for group, count in facts.get("entered", {}).items():
                entered.setdefault(group, {}).setdefault(count, []).append(number)
        return NodeProgress(
            quiet_seconds=self._now - self._progressed_at,
            is_observed=bool(observed),
            has_collectives=self._has_collectives,
            steps=tuple(self._training),
            groups=[tuple(group) for group in self._group(ranks)],
            entered=entered,
            worlds=self._separate_worlds(),
            memory=max((activity.resident_bytes(rank.pid) for rank in ranks.values()), default=0),
            gpu_memory=max((facts["gpu_bytes"] for facts in observed.values()), default=0),
            waiting=_summarize_waiting(observed),
        )

    def _group(self, ranks: Mapping[int, _Rank]) -> list[RankGroup]:
        groups: dict[tuple[str, str | None], RankGroup] = {}
        for number, (_, pid, process) in sorted(ranks.items()):
            meter = self._meters.get((number, pid))
            doing = meter.description if meter else "is running"
            seconds = meter.seconds_since(self._now) if meter else (0.0, 0.0, 0.0)
            waits_in = process.waits_in if process and doing != "is stopped" else ""
            group = groups.get((doing, waits_in), RankGroup([], doing, waits_in, *seconds))
            latest = map(min, group[3:], seconds)
            groups[doing, waits_in] = RankGroup([*group.ranks, number], doing, waits_in, *latest)
        return list(groups.values())


def _summarize_waiting(observed: Mapping[int, Mapping[str, Any]]) -> tuple[float, ...]:
    shares = [(facts["waiting_share"], rank) for rank, facts in observed.items() if facts["steps"]]
    samples = min((observed[rank]["share_samples"] for _, rank in shares), default=0)
    return (
        (*min(shares), sum(share for share, _ in shares), len(shares), samples) if samples else ()
    )


def _likeness_to_a_rank(process: _Process) -> tuple[int, bool, bool, int]:
    """Return a sort key by which a rank's own process outranks helpers that share its RANK."""
    facts = process.facts
    age = -int(facts["started"] or process.pid)
    return facts["world_size"], bool(facts["steps"]), bool(facts["waits_in"]), age


def _starts_ranks(process: _Process, others: list[_Process]) -> bool:
    """Whether a process is a launcher, such as torchrun, and no rank itself."""
    if process.world_size or process.facts["waits_in"]:
        return False
    children = [one for one in others if one.facts["parent"] == process.pid]
    has_ranks = any(
        one.world_size or one.facts["rank"] != process.facts["rank"] for one in children
    )
    return has_ranks or process.is_known_launcher
