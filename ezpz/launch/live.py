"""Keeps a running launch's status in the store, for `ezpz top`, and times its attempts.

The status is a small private file, rewritten every few seconds and whenever `ezpz top` asks. So
any login node can see it, and it outlives a launch that is killed.
"""

import contextlib
import json
import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ezpz.cluster.hosts import compress_hostlist
from ezpz.common.files import atomic_write_private
from ezpz.common.processes import start_daemon_thread
from ezpz.control.messages import NodeProgress, RankGroup, StepFacts
from ezpz.launch.diagnosis import RunningJob
from ezpz.launch.hangs import NO_ANSWER, HangInvestigation, Stall
from ezpz.launch.watchdog import Watchdog
from ezpz.runs import live
from ezpz.runs.time_spent import AttemptTimes

_POLL_SECONDS, _FIRST_WRITE_SECONDS, _WRITE_SECONDS = 0.5, 1, 10
_MAX_NODES_LISTED = 16
# A rank is the slowest if it waits less than the others by this share of its time, beyond chance.
_SLOW_MARGIN, _MAX_SHARE_SAMPLES = 0.1, 200


class LiveStatus:
    """The status of one launch. Only its own thread touches the store, whose disk may hang."""

    def __init__(self, launch_id: str, began: float) -> None:
        self._file, self._request_file = live.status_file(launch_id), live.request_file(launch_id)
        self.attempts: list[AttemptTimes] = []
        self._first_began = began
        self._job: dict[str, Any] = {}
        self._request = self._answered = ""
        self._write_at = 0.0
        self._text: str | None = None
        self._has_text, self._writing = threading.Event(), threading.Lock()
        self._is_closed = False
        start_daemon_thread(self._serve)

    def begin_attempt(self) -> None:
        """Start the clock of another attempt. Until `note_staged`, its time is staging."""
        now = time.time()
        self.attempts.append(AttemptTimes(now if self.attempts else self._first_began, now))
        self._staging_began, self._staged_at, self._ranks_began = now, math.inf, math.inf
        self._training, self._stalls = StepFacts(), dict[int, float]()
        self._job, self._write_at = {}, now + _FIRST_WRITE_SECONDS

    def note_staged(self) -> None:
        """Note that the image is on the nodes."""
        self._staged_at = time.time()

    def note_ranks_start(self, job: RunningJob, attempt_id: str) -> None:
        """Note that the ranks have been told to start. `attempt_id` names the agents' folders."""
        self._ranks_began = time.time()
        self._job = {
            "attempt_id": attempt_id,
            "hosts": compress_hostlist(job.hosts),
            "ranks_per_node": job.ranks_per_node,
            "ranks": len(job.hosts) * job.ranks_per_node,
        }

    @property
    def wants_stacks(self) -> bool:
        """Whether `ezpz top --stacks` is waiting for an answer."""
        return self._request != self._answered and self._request.endswith(live.STACKS_REQUEST)

    @property
    def is_due(self) -> bool:
        """Whether `publish` should be called now."""
        is_asked = self._request != self._answered and not self.wants_stacks
        return is_asked or time.time() >= self._write_at

    def publish(
        self,
        job: RunningJob,
        watchdog: Watchdog,
        now: float,
        stacks: Sequence[tuple[str, Sequence[int], str]] | None = None,
    ) -> None:
        """Describe the running ranks as the status, and pass it to the thread that writes it."""
        facts = self._job | _describe_job(job, watchdog, now)
        if stacks is not None:
            facts["stacks"] = [{"ranks": one[1], "who": one[2], "stack": one[0]} for one in stacks]
        if stacks is not None or not self.wants_stacks:
            self._answered = self._request
        self.note_training(watchdog, now)
        self._write_at, self._text = time.time() + _WRITE_SECONDS, self._as_json(facts)
        self._has_text.set()

    def _as_json(self, facts: Mapping[str, Any]) -> str:
        attempts = [attempt._asdict() for attempt in self.attempts]
        status = {"written": time.time(), "answers": self._answered, "attempt_times": attempts}
        return json.dumps({"format": live.STATUS_FORMAT, **status, **facts})

    def note_training(self, watchdog: Watchdog, now: float) -> None:
        """Take the present attempt's steps and stalls from its watchdog."""
        self._training, self._stalls = watchdog.training, watchdog.stalls_by_step(now)
        self._time_attempt(has_failed=False)

    def end_attempt(self, has_failed: bool) -> None:
        """Stop the present attempt's clock."""
        self._time_attempt(has_failed)
        self._job = {}

    def _time_attempt(self, has_failed: bool) -> None:
        training, stalls = self._training, self._stalls
        began, now = self.attempts[-1].began, time.time()
        staging = min(self._staged_at, now) - self._staging_began
        trained_from = trained_to = min(self._ranks_began, now)
        if training.steps:  # The clamps allow for a node whose clock is off.
            trained_from = min(max(training.first_at - training.seconds, trained_from), now)
            trained_to = min(max(training.last_at, trained_from), now)
        between = sum(seconds for step, seconds in stalls.items() if 0 < step < training.steps)
        before = stalls.get(0, 0) if training.steps else 0
        self.attempts[-1] = AttemptTimes(
            began=began,
            ended=now,
            has_failed=has_failed,
            staging=staging,
            startup=max(0, trained_from - began - staging - before),
            training=max(0, trained_to - trained_from - training.saving_by_last_step - between),
            saving=training.saving,
            stalls=sum(stalls.values()),
            steps=training.steps,
            resumed_from=training.resumed_from if training.resumed_from >= 0 else None,
            unsaved_steps=training.steps - training.saved_steps,
        )

    def close(self) -> None:
        """Write no more, so that the file can be deleted."""
        self._is_closed = True
        if self._writing.acquire(timeout=5):
            self._writing.release()

    def _serve(self) -> None:
        while not self._is_closed:
            self._has_text.wait(_POLL_SECONDS)
            self._has_text.clear()
            text, self._text = self._text, None
            with self._writing, contextlib.suppress(OSError):
                if text and not self._is_closed:
                    with atomic_write_private(self._file) as partial:
                        partial.write_text(text)
            self._request = live.read_own_file(self._request_file) or self._request
            if self._request != self._answered and not self._job:  # No ranks run just now.
                self._answered = self._request
                self._text = self._as_json({})
                self._has_text.set()


def _describe_job(job: RunningJob, watchdog: Watchdog, now: float) -> dict[str, Any]:
    """Return what `ezpz top` shows of the running ranks."""
    training, holdup, reports = watchdog.training, watchdog.holdup, watchdog.reports
    names, stuck = HangInvestigation(job, Stall("")), None
    if holdup and (holdup.culprits or holdup.has_waiting_ranks):
        who = names.describe_ranks(holdup.culprits) if holdup.culprits else ""
        stuck = {"ranks": holdup.culprits[:1000], "finding": holdup.finding.replace("{}", who)}
    silent = watchdog.silent_nodes(now)
    by_memory = sorted(reports, key=lambda node: (node not in silent, -reports[node].memory))
    return {
        "is_observed": any(report.is_observed for report in reports.values()),
        "step": training.total if training.steps else None,
        "step_seconds": training.seconds or None,
        "seconds_without_progress": round(max(0, now - watchdog.progressed_at), 1),
        "is_stalled": watchdog.is_stalled,
        "memory_bytes": max((report.memory for report in reports.values()), default=0),
        "gpu_memory_bytes": max((report.gpu_memory for report in reports.values()), default=0),
        "slowest": _slowest_rank(job, reports),
        "stuck": stuck,
        "nodes": [
            _describe_node(job.hosts[node], reports[node], node in silent)
            for node in sorted(by_memory[:_MAX_NODES_LISTED])
        ],
    }


def _describe_node(host: str, report: NodeProgress, is_silent: bool) -> dict[str, Any]:
    training, groups = StepFacts._make(report.steps), map(RankGroup._make, report.groups)
    return {
        "host": host,
        "step": training.total if training.steps else None,
        "memory_bytes": report.memory,
        "gpu_memory_bytes": report.gpu_memory,
        "ranks": [{"ranks": one.ranks, "doing": _doing(one, is_silent)} for one in groups],
    }


def _doing(group: RankGroup, is_silent: bool) -> str:
    if is_silent:
        return NO_ANSWER
    # In a healthy step, each rank is in a collective at some moments.
    return f"waits in {group.waits_in}" if group.waits_in and group.since_busy else group.doing


def _slowest_rank(job: RunningJob, reports: Mapping[int, NodeProgress]) -> dict[str, Any] | None:
    """All ranks' steps take equally long, so the slowest is the one that waits least."""
    shares: dict[int, Sequence[float]] = {n: r.waiting for n, r in reports.items() if r.waiting}
    ranks = sum(own[3] for own in shares.values())
    if ranks < 2:
        return None
    node = min(shares, key=lambda node: shares[node][0])
    least, rank, _, _, samples = shares[node]
    others = (sum(own[2] for own in shares.values()) - least) / (ranks - 1)
    if others - least < _SLOW_MARGIN + 1 / math.sqrt(min(samples, _MAX_SHARE_SAMPLES)):
        return None
    waits = {"waiting_share": round(least, 2), "others_waiting_share": round(others, 2)}
    return {"rank": rank, "host": job.hosts[node], **waits}
