"""Follows a job's progress, and decides when a pause is worth a word and when it is a hang.

Progress is an optimizer's step or a collective on any rank. Output counts only for a program of
which neither is known. The deadlines are learned from the run. Nothing here does I/O.
"""

import math
from collections.abc import Sequence

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.control.messages import NodeProgress, RankGroup, StepFacts
from ezpz.launch.diagnosis import LaunchOutcome, RunningJob
from ezpz.launch.hangs import NO_ANSWER, Holdup, Stall, find_holdup
from ezpz.launch.request import RunOptions

IDLE_SECONDS = 5
"""A job that is quiet for less time is not looked into."""

# With the nodes' reports and the stacks, a stall is then told within 30 s or 10 steps.
_REPORT_SECONDS, _REPORT_STEPS = 20, 8
_END_SECONDS = 60
_LONGEST_SECONDS = 1800
# A hang may last this much longer for each reason to think that it is none.
_DOUBT_FACTOR = 3
_BUSY_FACTOR, _COMPUTING_FACTOR = 10, 30
_REPORTS_PER_SECOND, _NODES_SWEPT_PER_SECOND = 2000, 4000


def report_interval(nodes: int, timeout: float) -> tuple[float, float]:
    """Return the seconds between two looks of a node at its ranks, and between its reports."""
    look = min(1, timeout / 4) if timeout else 1
    return max(look, 0.1), max(look, nodes / _REPORTS_PER_SECOND)


class Watchdog:
    """Keeps the nodes' latest reports of one attempt, and says when the job has stalled."""

    def __init__(self, job: RunningJob, options: RunOptions, now: float) -> None:
        self._job, self._options = job, options
        self.reports: dict[int, NodeProgress] = {}
        self.training = StepFacts()
        self.holdup: Holdup | None = None
        """Whom the job waited for at the last check, if it had been quiet for some seconds."""
        self.idle_seconds = 0.0
        """For how long, at the last check, the job had shown no sign of life at all."""
        self.progressed_at = self._excused_at = self._printed_at = self._sweep_at = now
        self._heard_at = dict.fromkeys(range(len(job.hosts)) if options.observer else (), now)
        self._silence = 5 + 2 * report_interval(len(job.hosts), options.timeout)[1]
        self._worlds: dict[int, Sequence[int]] = {}
        self._is_observed = self._has_collectives = self._has_printed_a_step = False
        self._stall_began: float | None = None
        self._stall_place, self._tell_at, self._longest_idle = "", math.inf, 0.0
        self._idle_in_stall = 0.0
        self._stall_step, self._stalls = 0, dict[int, float]()
        self._pauses: dict[str, float] = {}
        """The length of each stall that has ended by itself, by the stack where it was."""

    def add_report(self, node: int, report: NodeProgress, now: float) -> None:
        """Take a node's report. This runs thousands of times a second in a large job."""
        self.reports[node], self._heard_at[node] = report, now
        if now - report.quiet_seconds > self.progressed_at:
            self.progressed_at = now - report.quiet_seconds
        if node == 0 or report.steps[0] > self.training.steps:
            self.training = self.training.merged(StepFacts._make(report.steps))
        self._is_observed |= report.is_observed
        self._has_collectives |= report.has_collectives
        if report.worlds or node in self._worlds:
            self._worlds[node] = report.worlds

    def forget_node(self, node: int) -> None:
        """Stop expecting reports from a node whose ranks have all ended."""
        self._heard_at.pop(node, None)

    def note_output(self, now: float, shows_a_step: bool) -> None:
        """Note that a rank has printed something, which may look like `step=5`."""
        self._printed_at = now
        self._has_printed_a_step |= shows_a_step

    def excuse_until(self, moment: float) -> None:
        """Count no time before this towards a stall, as while a debugger waits for input."""
        self._excused_at = max(self._excused_at, moment)

    @property
    def made_progress(self) -> bool:
        """Whether the program has begun to train. Only one with no observer is judged by text."""
        if self._is_observed or self.training.steps:
            return bool(self.training.steps or self._has_collectives)
        return self._has_printed_a_step

    @property
    def is_stalled(self) -> bool:
        """Whether the job is in a pause that has been long enough to tell of."""
        return self._stall_began is not None

    def stalls_by_step(self, now: float) -> dict[int, float]:
        """Return the seconds lost to stalls, by the number of steps taken before each."""
        stalls = dict(self._stalls)
        if self._stall_began is not None:
            stalls[self._stall_step] = stalls.get(self._stall_step, 0) + now - self._stall_began
        return stalls

    def silent_nodes(self, now: float) -> set[int]:
        """Return the nodes that should be reporting, and have not for some time."""
        return {node for node, heard in self._heard_at.items() if now - heard > self._silence}

    def separate_worlds(self) -> LaunchOutcome | None:
        """Return the failure of a job whose ranks train apart from each other, if they do."""
        if self._job.is_independent or sum(map(len, self._worlds.values())) < 2:
            return None
        hosts = abbreviate_hosts(
            [self._job.hosts[n] for n in sorted(self._worlds) if self._worlds[n]]
        )
        largest = max(max(own, default=0) for own in self._worlds.values())
        how = "each trains alone" if largest == 1 else f"they are in worlds of {largest}"
        remedy = (
            "call init_process_group; or add --per-node if the command starts its own ranks, as "
            "trl does, --gpu none for Accelerate on CPUs"
        )
        if self._job.nested:
            remedy = (
                "call init_process_group, and leave the nodes of torchrun or Accelerate to ezpz; "
                "or add --no-per-node if the command starts no ranks"
            )
        why = f"the ranks on {hosts} form separate worlds ({how}), so their gradients never meet"
        return LaunchOutcome(1, f"{why}; {remedy}, or --independent if that is meant", "worlds")

    def check(self, now: float, has_ended_ranks: bool, may_end: bool) -> Stall | str | None:
        """Return a stall that is to be shown now, or the line to print when a shown one is over.

        `may_end` is false while the ranks have been asked to save.
        """
        quiet = now - self.progressed_at
        if quiet < min(IDLE_SECONDS, self._options.timeout or math.inf):
            self.holdup, self.idle_seconds = None, 0
            return self._end_stall(self.progressed_at)
        if now < self._sweep_at:
            return None
        self._sweep_at = now + len(self._heard_at) / _NODES_SWEPT_PER_SECOND
        holdup = self.holdup = find_holdup(self._current_reports(now))
        trains = holdup.has_waiting_ranks or (holdup.is_observed and self.training.steps > 0)
        quiet = min(quiet, holdup.since_working, math.inf if trains else now - self._printed_at)
        self.idle_seconds = min(quiet, holdup.since_busy)
        if self._stall_began is not None:
            self._idle_in_stall = max(self._idle_in_stall, self.idle_seconds)
        quiet = min(quiet, now - self._excused_at)
        if self._stall_began is not None and quiet < _REPORT_SECONDS / 2:
            return self._end_stall(now - max(quiet, 0))
        limit = self._limit(holdup, trains, has_ended_ranks)
        ends_job = may_end and quiet >= limit and _has_lasted(holdup, limit)
        is_due = self._stall_began is None or now >= self._tell_at
        if not (ends_job or (is_due and self._is_worth_telling(holdup, quiet))):
            return None
        if self._stall_began is None:
            self._stall_began, self._stall_step = now - quiet, self.training.steps
        self._tell_at = math.inf
        is_timeout = ends_job and self._options.timeout and quiet < limit + _REPORT_SECONDS / 2
        seconds = f"{limit:g} s (--timeout)" if is_timeout else f"{quiet:.0f} s"
        return Stall(f"no {'progress' if trains else 'output'} for {seconds}", holdup, ends_job)

    def is_news(self, place: str, now: float) -> bool:
        """Return whether to show the present stall: not if one there has lasted so and ended."""
        if self._stall_began is None:
            return False
        usual_end = self._stall_began + 2 * self._pauses.get(place, 0)
        self._stall_place, self._tell_at = place, usual_end if now < usual_end else math.inf
        return now >= usual_end

    def _end_stall(self, moment: float) -> str | None:
        if self._stall_began is None:
            return None
        seconds, place = moment - self._stall_began, self._stall_place
        was_shown = place and self._tell_at == math.inf
        self._stalls, self._stall_began, self._stall_place = self.stalls_by_step(moment), None, ""
        self._pauses[place] = max(seconds, self._pauses.get(place, 0))
        self._longest_idle = max(self._longest_idle, self._idle_in_stall)
        return f"The job goes on, after {seconds:.0f} s." if was_shown else None

    def _current_reports(self, now: float) -> list[NodeProgress]:
        reports, job = [], self._job
        for node, heard_at in self._heard_at.items():
            report, age = self.reports.get(node), now - heard_at
            if report and age <= self._silence:
                reports.append(report)
                continue
            first = node * job.ranks_per_node
            ranks = [rank for group in report.groups for rank in group[0]] if report else []
            ranks = ranks or list(range(first, first + job.tasks_per_node))
            group = RankGroup(ranks, "is starting", "", 0, 0, 0)
            if age > self._silence:
                group = RankGroup(ranks, NO_ANSWER, "", age, age, age)
            is_observed = bool(report and report.is_observed)
            reports.append(NodeProgress(age, is_observed, groups=[group]))
        return reports

    @property
    def _report_after(self) -> float:
        return max(_REPORT_SECONDS, _REPORT_STEPS * self.training.seconds)

    def _is_worth_telling(self, holdup: Holdup, quiet: float) -> bool:
        if quiet < self._report_after:
            return False
        if holdup.has_waiting_ranks or holdup.culprits:
            return True
        if self.training.steps:
            return holdup.is_observed and holdup.since_computing >= self._report_after
        return self._job.relays_output and holdup.is_observed and self.idle_seconds >= quiet - 1

    def _limit(self, holdup: Holdup, trains: bool, has_ended_ranks: bool) -> float:
        """Return for how long the job may show no sign of life."""
        options, count = self._options, self.training.steps
        if options.timeout or not options.ends_hangs:
            return options.timeout or math.inf
        if not trains:  # It may be a server, which is right to be idle.
            return _LONGEST_SECONDS if options.auto_retry else math.inf
        least = max(_END_SECONDS, _DOUBT_FACTOR * max(self._report_after, self._longest_idle))
        is_finishing = has_ended_ranks and not holdup.has_waiting_ranks
        doubts = [not count, not holdup.culprits, is_finishing].count(True)
        doubts += options.hangs_in_a_row if count <= options.steps_to_last_hang else 0
        return max(least, min(least * _DOUBT_FACTOR**doubts, _LONGEST_SECONDS))


def _has_lasted(holdup: Holdup, limit: float) -> bool:
    """Whether the ranks have been without a sign of life for long enough, given its strength."""

    def stretched(factor: int) -> float:
        return max(limit, min(factor * limit, _LONGEST_SECONDS))

    if holdup.since_any_working < limit and holdup.since_working < stretched(_BUSY_FACTOR):
        return False
    # Without an observer, a program that computes cannot be told from one that spins in MPI.
    if holdup.is_observed and holdup.since_busy < limit:
        if holdup.since_computing >= stretched(_BUSY_FACTOR):
            return True
    elif holdup.since_computing >= limit:
        return True
    return holdup.has_waiting_ranks and holdup.since_working >= stretched(_COMPUTING_FACTOR)
