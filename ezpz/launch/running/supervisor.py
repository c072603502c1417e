"""Runs a plan. The launcher only starts tasks; ezpz lets the ranks go, and ends them."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from ezpz.cluster.hostlist import brief
from ezpz.cluster.launchers import Local
from ezpz.cluster.scratch import work_folder
from ezpz.control import ECHO_WAIT_SECONDS, ENDING_SIGNALS
from ezpz.control.hub import (
    Event,
    Hub,
    Input,
    LauncherExited,
    Left,
    OutputFailed,
    Said,
    Signalled,
    Written,
)
from ezpz.launch.output.console import Console
from ezpz.launch.output.transcript import LAUNCHER, Transcript
from ezpz.launch.planning.plan import Plan
from ezpz.launch.running import hangs
from ezpz.launch.running.blame import RankError, Symptom, is_on_most_nodes, symptom_of
from ezpz.launch.running.start import start
from ezpz.node import reasons

HUNG_STATUS = 124

_FAILURE_GRACE_SECONDS = 5
_HUNG_GRACE_SECONDS = 10
_STACKS_SECONDS = 6
_KILL_SECONDS = 5
_CLEANUP_SECONDS = 60
# How long an effect waits for its cause, which another connection may bring.
_CAUSE_SECONDS = 1.5
# A launcher that ends this soon after a signal died of it.
_CASUALTY_SECONDS = 10


@dataclass(frozen=True)
class Watch:
    """How to watch over a job."""

    grace: float = 30
    """How long the ranks may go on after SIGINT or SIGTERM from outside."""
    timeout: float = 0
    """How long they may print nothing."""
    filters: Sequence[str] = ()
    logs: Sequence[BinaryIO] = ()
    capture: Callable[[int, str], None] | None = None
    time_limit: float = 0
    """How long they may run."""
    wait_after_failure: float = 0
    """How long the others may go on after a rank has failed, to show whether they fail alike."""


@dataclass(frozen=True)
class Outcome:
    status: int
    failure: str | None = None
    cause: str = ""
    """rank, lost, hung, launcher or output."""
    blamed: Sequence[str] = ()
    """The hosts that the ranks' records point at."""
    signal: int = 0
    """What came from outside to end the job."""
    made_progress: bool = False
    rank_error: RankError | None = None
    symptom: Symptom | None = None


def supervise(plan: Plan, watch: Watch) -> Outcome:
    site, hosts = plan.allocation.site, plan.layout.hosts
    noise = site.launch.noise if site else ()
    transcript = Transcript(hosts, plan.tasks_per_node, watch.filters, noise, watch.logs)
    needs_output = watch.timeout or watch.filters or watch.logs or watch.capture
    is_alone = plan.tasks_per_node == 1 and isinstance(plan.launcher, Local)
    console = Console(
        transcript, is_alone and not needs_output, watch.capture, plan.launcher_shows_output
    )
    job = outcome = None
    with work_folder("runs", plan.run_id) as folder:
        (folder / "hosts").write_text(plan.hostfile_text)
        try:
            with Hub(hosts, plan.argv, console.stdio) as hub:
                console.start_output(hub)
                hub.patience = 1
                transcript.hosts = start(
                    hub, plan, console, bool(watch.timeout or watch.time_limit)
                )
                console.start_input()
                outcome = (job := _Job(hub, console, plan, watch)).run()
        finally:
            console.finish(has_started=bool(job), is_impatient=not outcome or bool(outcome.signal))
    if not outcome.status and console.failure and not isinstance(console.failure, BrokenPipeError):
        return _output_failure(console.failure)
    return replace(outcome, made_progress=transcript.saw_progress)


def _output_failure(error: OSError) -> Outcome:
    if isinstance(error, BrokenPipeError):
        return Outcome(128 + signal.SIGPIPE, cause="output")
    why = f"the ranks' output could not be written ({error.strerror}); check its disk"
    return Outcome(1, why, "output")


class _Job:
    def __init__(self, hub: Hub, console: Console, plan: Plan, watch: Watch) -> None:
        self._hub, self._console, self._plan, self._watch = hub, console, plan, watch
        self._hosts, self._tasks = console.transcript.hosts, plan.tasks_per_node
        self._running = {node: set(range(self._tasks)) for node in range(len(self._hosts))}
        self._timers: dict[Callable[[], None], float] = {}
        self._failure: Outcome | None = None
        self._is_an_effect = False
        """Whether that failure only says that another rank is gone."""
        self._errors: list[set[RankError]] = [set() for _ in self._hosts]
        self._lost: list[str] = []
        self._stacks: dict[int, dict[str, str]] = {}
        self._why_hung = ""
        self._launcher_status: int | None = None
        self._signal, self._signalled_at = 0, -1e9
        self._stopping = self._is_over = self._was_told = False

    def run(self) -> Outcome:
        self._console.last_output = time.monotonic()
        if self._watch.timeout:
            self._after(self._watch.timeout, self._check_silence)
        if limit := self._watch.time_limit:
            self._after(
                limit, lambda: self._ask_for_stacks(f"no end after {limit:g} s (--time-limit)")
            )
        while not self._is_over and (
            self._hub.connected or self._launcher_status is None or self._running
        ):
            due = min(self._timers, key=self._timers.__getitem__, default=None)
            if due and self._timers[due] <= time.monotonic():
                del self._timers[due]
                due()
            elif event := self._hub.next_event(self._timers[due] if due else None):
                self._handle(event)
        return replace(self._outcome(), signal=self._signal)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = time.monotonic() + seconds

    def _handle(self, event: Event) -> None:
        match event:
            case Said(node, {"output": pieces}):
                self._console.relay(node, node * self._tasks, pieces)
            case Written(node, size):
                self._hub.send(node, credit=size)
            case Said(node, {"exit": status, "local_rank": local_rank, "said": said}):
                self._rank_ended(node, local_rank, status, said)
            case Said(node, {"stacks": stacks}) if self._report_hang in self._timers:
                self._stacks[node] = stacks
                if self._stacks.keys() >= self._running.keys():
                    self._after(0, self._report_hang)
            case Said(_, {"took_input": _}):
                self._console.input_was_taken()
            case Input(data):
                self._hub.send(0, input=data.hex())
            case OutputFailed(error) if not self._stopping:
                self._fail(_output_failure(error))
            case Said(node, {"error": error}):
                self._fail(Outcome(1, f"{self._hosts[node]}: {error}", "rank", [self._hosts[node]]))
            case Left(node):
                self._node_left(node)
            case Signalled(number):
                self._signalled(number, is_ours=True)
            case Said(_, {"heard": number}):
                self._signalled(number, is_ours=False)
            case LauncherExited(status):
                self._launcher_status = status
                if self._running:
                    self._after(_CAUSE_SECONDS, self._launcher_ended_early)

    def _rank_ended(self, node: int, local_rank: int, status: int, said: str) -> None:
        self._running[node].discard(local_rank)
        if not self._running[node]:
            del self._running[node]
        if status:
            rank, host = node * self._tasks + local_rank, self._hosts[node]
            was_ended = self._stopping and status - 128 in (signal.SIGTERM, signal.SIGKILL)
            error = RankError(None if was_ended else status, said)
            self._errors[node].add(error)
            who = self._plan.nested.name if self._plan.nested else f"rank {rank}"
            said = self._plan.shown([said])[0]
            failure = f"{who} on {host} {_how_it_ended(status)}" + (f": {said}" if said else "")
            outcome = Outcome(status, failure, "rank", [host], rank_error=error)
            if self._fail(outcome, reasons.is_an_effect(said)):
                self._console.show_last_words(rank)

    def _node_left(self, node: int) -> None:
        if self._running.pop(node, None):
            self._lose([self._hosts[node]])
        if not self._hub.connected:
            # A launcher would wait for a node that is gone.
            is_clean = not self._failure and not self._lost
            self._after(_CLEANUP_SECONDS if is_clean else _CAUSE_SECONDS, self._end)

    def _lose(self, hosts: Sequence[str]) -> None:
        self._lost += hosts
        if self._is_an_effect:
            self._failure = None
        self._fail(Outcome(1, cause="lost"))

    def _fail(self, failure: Outcome, is_an_effect: bool = False) -> bool:
        """Return whether this is, so far, the failure to report."""
        is_cause = self._is_an_effect and not is_an_effect and not self._stopping
        if is_first := self._failure is None or is_cause:
            self._failure, self._is_an_effect = failure, is_an_effect
            wait = self._watch.wait_after_failure if failure.rank_error else 0
            self._after(max(wait, _CAUSE_SECONDS * is_an_effect), self._stop_after_failure)
        return is_first

    def _stop_after_failure(self) -> None:
        if not self._stopping:
            self._stop(_FAILURE_GRACE_SECONDS, signal=signal.SIGTERM)

    def _launcher_ended_early(self) -> None:
        """The ranks need it only for MPI, so they go on if it died of a signal meant for them."""
        if self._running and not self._launcher_is_a_casualty():
            self._fail(self._launcher_failure())

    def _launcher_is_a_casualty(self) -> bool:
        if self._signal or time.monotonic() - self._signalled_at < _CASUALTY_SECONDS:
            self._launcher_status = 0 if self._launcher_status is not None else None
            return True
        return False

    def _launcher_failure(self) -> Outcome:
        self._console.show_last_words(LAUNCHER)
        why = f"{self._plan.launcher.program or 'the launcher'} exited with {self._launcher_status}"
        return Outcome(self._launcher_status or 1, why, "launcher")

    def _signalled(self, number: int, is_ours: bool) -> None:
        """A node that heard a signal itself has it already; the scheduler sent it to all."""
        self._signalled_at = time.monotonic()
        if number not in ENDING_SIGNALS:
            if is_ours:
                self._hub.send_all(echo=number)
        elif not self._stopping:
            self._signal, self._was_told = number, is_ours
            self._stop(self._watch.grace + ECHO_WAIT_SECONDS, echo=number)
            name = signal.Signals(number).name
            self._console.say(
                f"Passing {name} to the ranks, which have {self._watch.grace:g} s to end."
            )
        elif is_ours and number == signal.SIGINT and self._was_told:
            self._kill()
        else:
            self._signal = self._signal or number
            self._was_told |= is_ours

    def _check_silence(self) -> None:
        if self._console.is_writing:  # The ranks may be waiting for the reader.
            self._console.last_output = time.monotonic()
        left = self._console.last_output + self._watch.timeout - time.monotonic()
        if left > 0:
            self._after(left, self._check_silence)
        else:
            self._ask_for_stacks(f"no output for {self._watch.timeout:g} s (--timeout)")

    def _ask_for_stacks(self, why: str) -> None:
        if self._running and not self._failure and not self._stopping:
            self._why_hung = why
            self._hub.send_all(stacks=True)
            self._after(_STACKS_SECONDS, self._report_hang)

    def _report_hang(self) -> None:
        if self._failure or self._stopping or not self._running:
            return
        per_node = self._plan.layout.per_node
        stacks: dict[int, str | None] = {}
        for node, running in self._running.items():
            answer = {
                int(r): text for r, text in self._stacks.get(node, {}).items() if r.isdecimal()
            }
            ranks = [node * per_node + rank for rank in sorted(running)]
            stacks |= {
                rank: answer.get(rank)
                for rank in (answer if self._plan.nested and answer else ranks)
            }
        hang = hangs.read_hang(stacks, self._hosts, per_node)
        why = self._why_hung
        self._console.say(f"There was {why}. The ranks are here:", "W", hang.report)
        if hang.odd_ranks:
            why += f"; the odd one out is {hangs.where(hang.odd_ranks, self._hosts, per_node)}"
        elif ended := len(self._hosts) * self._tasks - sum(map(len, self._running.values())):
            why += f"; {ended} of the ranks had already ended, with 0"
        blamed = hangs.hosts_of(hang.odd_ranks, self._hosts, per_node)
        symptom = Symptom(frozenset(hang.odd_ranks), "hung") if blamed else None
        self._failure = Outcome(HUNG_STATUS, why, "hung", blamed, symptom=symptom)
        self._stop(_HUNG_GRACE_SECONDS, signal=signal.SIGTERM)

    def _stop(self, grace: float, **message: int) -> None:
        self._stopping = True
        self._hub.send_all(**message)
        self._after(grace, self._kill)

    def _kill(self) -> None:
        if self._running and not self._failure:
            too_slow = "the ranks did not end in time and were killed; see --grace"
            self._failure = Outcome(128 + signal.SIGKILL, too_slow, "rank")
        self._hub.send_all(signal=signal.SIGKILL)
        self._after(_KILL_SECONDS, self._give_up)

    def _give_up(self) -> None:
        if self._running:
            self._lose([self._hosts[node] for node in self._running])
        self._end()

    def _end(self) -> None:
        self._is_over = True

    def _outcome(self) -> Outcome:
        failure = self._failure
        if not failure:
            has_failed = self._launcher_status and not self._launcher_is_a_casualty()
            return self._launcher_failure() if has_failed else Outcome(0)
        if failure.cause == "lost":
            why = f"lost {brief(self._lost)}: the node failed, or its ranks were killed at once"
            # After MPI_Abort srun kills every keeper, and only it knows the status.
            if len(self._lost) == len(self._hosts) > 1:
                self._console.show_last_words(LAUNCHER)
                return Outcome(self._launcher_status or 1, why, "launcher")
            status = self._launcher_status if len(self._hosts) == 1 else None
            return replace(failure, status=status or 1, failure=why, blamed=self._lost)
        if 0 < len(self._lost) < len(self._hosts) - 1 or self._lost == list(failure.blamed):
            return replace(failure, blamed=self._lost, symptom=None)
        if not failure.rank_error:
            return failure
        if reasons.is_a_timeout(failure.rank_error.said):
            hint = "it was waiting for another rank, which a --timeout below that limit would name"
            return replace(
                failure, failure=f"{str(failure.failure).rstrip('.')}; {hint}", blamed=()
            )
        symptom = symptom_of(failure.rank_error, self._hosts.index(failure.blamed[0]), self._errors)
        if is_on_most_nodes(symptom, len(self._hosts)):
            return replace(failure, blamed=())
        return replace(failure, symptom=symptom)


def _how_it_ended(status: int) -> str:
    if status - 128 in range(1, 32):
        hint = ", often a sign of no memory left" if status - 128 == signal.SIGKILL else ""
        return f"ended with {status} ({signal.Signals(status - 128).name}{hint})"
    return f"exited with {status}"
