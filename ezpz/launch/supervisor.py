"""Follows the running ranks, and decides when to end them. Events go in, and actions come out.

This state machine does no I/O. It checks deadlines only at a `ClockTick`, when all that had arrived
has been handled. A wait for nodes starts again whenever one of them answers, so it holds for any
number of nodes. A "notice" is a signal that asks the program to save, without ending it.
"""

import collections
import math
import signal
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ezpz.common.processes import ECHO_WAIT_SECONDS, ENDING_SIGNALS, WARNING_SIGNALS
from ezpz.control import events, messages
from ezpz.control.events import SendToNodes
from ezpz.launch import diagnosis
from ezpz.launch.diagnosis import HUNG_STATUS, FailureEvidence, LaunchOutcome, RankError, RunningJob
from ezpz.launch.hangs import HangInvestigation, Stall
from ezpz.launch.request import RunOptions
from ezpz.launch.watchdog import IDLE_SECONDS, Watchdog
from ezpz.node.rank_errors import is_lost_peer_error

_FAILURE_GRACE_SECONDS = 5
_HUNG_GRACE_SECONDS = 10
_STACKS_SECONDS = 6
_KILL_SECONDS = 5
_CLEANUP_SECONDS = 60
# How long an error about a lost peer waits for its cause, which another node may report.
_CAUSE_SECONDS = 1.5
# Before a node is blamed, the others get this long to fail in the same way.
_ALIKE_SECONDS = 2
_MAX_ALIKE_SECONDS = 30
# A terminal that closes fails the output, and sends its signal a moment later.
_HANG_UP_SECONDS = 0.5
# A launcher that ends this soon after a signal died of it.
_SIGNAL_DEATH_SECONDS = 10
# A program that runs on for longer than this did not take a notice as a request to stop.
_NOTICE_SECONDS = 900
# After a notice from outside, a rank's end or silence leaves the others this long to save.
_SAVE_SECONDS = 300
# Ranks that get a notice at different times may save at different steps. So one that has just
# installed its handler waits this long for the others to do so.
_HANDLERS_SECONDS = 10
_REPORTS_SECONDS = 0.5


class PrintLogLine(NamedTuple):
    """An action that the code supervising the ranks returns: print one of ezpz's own log lines."""

    text: str
    level: str = "I"
    details: str = ""


class ShowFilteredLines(NamedTuple):
    """An action: print a failed rank's lines that `--filter` hid, or with None the launcher's."""

    lines: bytes | None


class PublishStacks(NamedTuple):
    """An action: give `ezpz top` each distinct stack, with its ranks and their description."""

    stacks: Sequence[tuple[str, Sequence[int], str]]


SupervisorAction = SendToNodes | PrintLogLine | ShowFilteredLines | PublishStacks


class RankSupervisor:
    """Tracks the ranks of one attempt, and ends them after a failure, a signal or a hang."""

    def __init__(self, job: RunningJob, options: RunOptions, now: float) -> None:
        self.outcome: LaunchOutcome | None = None
        """How the job ended. None until it has."""
        self._job, self._options, self._now = job, options, now
        nodes = range(len(job.hosts))
        self._connected = set(nodes)
        self._busy = set(nodes)
        """The connected nodes that have not yet said that they are idle."""
        self._running = dict.fromkeys(nodes, (1 << job.tasks_per_node) - 1)
        """A bit for each of a node's tasks that has not ended. A node with none is left out."""
        self._evidence = FailureEvidence()
        self._timers: dict[Callable[[], None], float] = {}
        self._last_tick = now
        self._actions: list[SupervisorAction] = []
        self.watchdog = Watchdog(job, options, now)
        self._debugger_queue: collections.deque[int] = collections.deque()
        self._hang: HangInvestigation | None = None
        self._hang_found_at, self._has_ended_ranks, self._owes_stacks = now, False, False
        self._failed_at, self._failure_is_secondary = now, False
        self._signal, self._signalled_at, self._cli_was_signalled = 0, -math.inf, False
        self._notices: dict[int, _NoticeTracker] = {}
        """Each kind of notice by its signal, with 0 for the walltime warning."""
        self._notice, self._notice_counts_until, self._may_save_until = 0, now, now
        self._held_notices: set[int] = set()
        """The notices that some nodes hold back until the other ranks have handlers too."""
        self._is_stopping, self._grace = False, options.grace
        if options.time_limit:
            why = f"no end after {options.time_limit:g} s (--time-limit)"
            self._after(options.time_limit, lambda: self._ask_for_stacks(Stall(why, ends_job=True)))
        if options.kill_after:
            self._after(options.kill_after, self._kill_trial)

    @property
    def undelivered_signals(self) -> list[int]:
        """The signals from outside, such as SIGUSR1, that no rank has had a handler for yet."""
        return [number for number, notice in self._notices.items() if number and not notice.sent]

    @property
    def next_deadline(self) -> float:
        """The time at which a `ClockTick` is next needed."""
        return min(self._timers.values(), default=math.inf)

    def handle(self, event: events.Event, now: float) -> Sequence[SupervisorAction]:
        """Process an event, such as a rank's exit, and return the messages to send or print."""
        self._now = now
        match event:
            case events.NodeMessage(_, messages.RankOutput() as output):
                self.watchdog.note_output(now, output.shows_progress)
                return ()
            case events.NodeMessage(node, messages.NodeProgress() as news) if node in self._running:
                self.watchdog.add_report(node, news, now)
                if news.worlds and (failure := self.watchdog.separate_worlds()):
                    self._fail(failure)
            case events.NodeMessage(node, message) if node in self._connected:
                self._handle_message(node, message)
            case events.ClockTick(time):
                self._run_due_timers(time)
                self._check_progress()
            case events.OutputBackedUp():
                self.watchdog.excuse_until(now)
            case events.StacksWanted() if not self._owes_stacks:
                self._owes_stacks = True
                self._ask_for_stacks(Stall(""))
            case events.NodeDisconnected(node) if node in self._connected:
                self._node_left(node)
            case events.CliSignalled(number):
                self._signalled(number, reached_cli=True, is_schedulers=self._options.is_job_script)
            case events.WalltimeWarningDue() if self._running and not self._is_stopping:
                self._actions.append(PrintLogLine("The job's time is nearly over."))
                self._tracker_for(0)
                self._send_all(messages.WarnOfWalltime())
            case events.OutputWriteFailed(error) if not self._is_stopping:
                self._after(_HANG_UP_SECONDS, lambda: self._output_failed(error))
            case events.LauncherExited(status):
                self._evidence.launcher_status = status
                self._after(_CAUSE_SECONDS, self._launcher_ended_early)
        if not self._connected and self._evidence.launcher_status is not None:
            self._end()
        actions, self._actions = self._actions, []
        return actions

    def _handle_message(self, node: int, message: messages.Message) -> None:
        match message:
            case messages.RanksExited() if node in self._running:
                self._ranks_ended(node, message)
            case messages.NodeIdle() if node not in self._running:
                self._extend_wait_for_nodes()
                self._node_is_done(node)
            case messages.RanksByStack() if self._hang and self._report_hang in self._timers:
                self._hang.add_stacks(node, message)
                self._after(_STACKS_SECONDS, self._report_hang)
            case messages.NodeSignalled(number, is_schedulers):
                self._signalled(number, reached_cli=False, is_schedulers=is_schedulers)
            case messages.WarningSignalStatus():
                self._notice_reported(node, message)
            case messages.RequestFailed(reason):
                host = self._job.hosts[node]
                self._fail(LaunchOutcome(1, f"{host}: {reason}", "rank", [host]))
            case messages.RequestDebuggerLine():
                self._debugger_queue.append(node)
                self._actions.append(SendToNodes([0], [message]))
            case messages.DebuggerLine() if self._debugger_queue:
                self._actions.append(SendToNodes([self._debugger_queue.popleft()], [message]))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = self._now + seconds

    def _run_due_timers(self, time: float) -> None:
        self._last_tick = time
        if self._hang and self._report_hang in self._timers:
            unanswered = self._running.keys() - self._hang.stacks_by_node.keys()
            if unanswered <= self.watchdog.silent_nodes(time):
                self._timers[self._report_hang] = time
        is_in_grace = self._evidence.failure and not self._signal and self._kill in self._timers
        if (
            is_in_grace
            and self._running
            and self._running.keys() <= self.watchdog.silent_nodes(time)
        ):
            self._timers[self._kill] = time  # A grace is of no use to nodes that hear nothing.
        for action in sorted(self._timers, key=self._timers.__getitem__):
            if self._timers[action] <= time:
                del self._timers[action]
                action()

    def _send_all(self, message: messages.Message) -> None:
        self._actions.append(SendToNodes(None, [message]))

    # Ranks and nodes that end.

    def _ranks_ended(self, node: int, exited: messages.RanksExited) -> None:
        self._has_ended_ranks = True
        for rank in exited.local_ranks:
            self._running[node] &= ~(1 << rank)
        if not self._running[node]:
            self._stop_waiting_for(node)
        if not exited.status:
            return
        was_ended = self._is_stopping and exited.status - 128 in (signal.SIGTERM, signal.SIGKILL)
        error = RankError(None if was_ended else exited.status, exited.error_without_numbers)
        is_first_there = node not in self._evidence.errors_by_node
        self._evidence.errors_by_node.setdefault(node, set()).add(error)
        if self._would_be_the_cause(exited.error):
            failure = diagnosis.rank_error_outcome(self._job, node, exited, error)
            self._fail(failure, is_secondary=is_lost_peer_error(exited.error))
            if exited.hidden_lines:
                self._actions.append(ShowFilteredLines(exited.hidden_lines))
        elif is_first_there and self._options.auto_retry and not self._is_stopping:
            self._wait_for_more_alike(error)

    def _wait_for_more_alike(self, error: RankError) -> None:
        first = self._evidence.failure and self._evidence.failure.rank_error
        is_early = self._now - self._failed_at < _MAX_ALIKE_SECONDS
        if first and is_early and first.is_repeated_by(error):
            self._after(_ALIKE_SECONDS, self._stop_after_failure)

    def _stop_waiting_for(self, node: int) -> None:
        del self._running[node]
        self.watchdog.forget_node(node)
        if self._give_up in self._timers:
            self._after(_KILL_SECONDS, self._give_up)
        if not self._running:
            self._actions.append(SendToNodes([0], [messages.StdinNoLongerNeeded()]))
            if not self._is_stopping:
                # A program may still be saving after its wrapper has ended.
                self._after(max(_CLEANUP_SECONDS, self._seconds_to_save), self._end)

    def _node_left(self, node: int) -> None:
        self._connected.remove(node)
        if node in self._running:
            self._mark_lost(node)
        else:
            self._extend_wait_for_nodes()
        self._node_is_done(node)
        if not self._connected:
            # A launcher would wait for a node that is gone.
            self._after(_CAUSE_SECONDS if self._evidence.failure else _CLEANUP_SECONDS, self._end)

    def _extend_wait_for_nodes(self) -> None:
        if self._give_up in self._timers:
            self._after(_KILL_SECONDS, self._give_up)
        elif self._end in self._timers:
            self._after(max(_CLEANUP_SECONDS, self._seconds_to_save), self._end)

    def _node_is_done(self, node: int) -> None:
        """Once all are, a failed attempt leaves the idle agents to the next. Others end them."""
        was_last = self._busy == {node}
        self._busy.discard(node)
        if was_last and self._connected and self._evidence.failure:
            self._end()
        elif was_last and self._connected:
            self._send_all(messages.EndJob())

    def _mark_lost(self, node: int) -> None:
        self._stop_waiting_for(node)
        self._evidence.lost.append(self._job.hosts[node])
        if self._failure_is_secondary:
            self._evidence.failure = None
        self._fail(LaunchOutcome(1, cause="lost"))
        if self._seconds_to_save > 0:
            self._after(0, self._stop_after_failure)

    # The first failure.

    def _would_be_the_cause(self, error: str) -> bool:
        if not self._evidence.failure:
            return True
        is_open = self._failure_is_secondary and not self._is_stopping
        return is_open and not is_lost_peer_error(error)

    def _fail(self, failure: LaunchOutcome, is_secondary: bool = False) -> None:
        """Record a failure, if it is the first. A secondary one only says that a peer is gone."""
        if not self._would_be_the_cause(""):
            return
        self._evidence.failure, self._failure_is_secondary = failure, is_secondary
        self._failed_at, wait = self._now, _CAUSE_SECONDS if is_secondary else 0
        if self._options.auto_retry and diagnosis.depends_on_other_nodes(self._job, failure):
            wait = _ALIKE_SECONDS
        self._after(wait, self._stop_after_failure)

    def _stop_after_failure(self) -> None:
        rank_failed = self._evidence.failure and self._evidence.failure.rank_error
        if rank_failed and not self._evidence.lost and self._seconds_to_save > 0:
            # A rank that has saved may exit with any status, while others are still saving.
            self._after(self._seconds_to_save, self._stop_after_failure)
        elif not self._is_stopping:
            grace = 0 if self._options.kill_after else _FAILURE_GRACE_SECONDS
            self._stop(grace, follows_failure=True)

    def _output_failed(self, error: OSError) -> None:
        if self._is_undisturbed():
            self._evidence.failure = diagnosis.output_error_outcome(error)
            self._stop(self._options.grace)

    def _launcher_ended_early(self) -> None:
        """Fail the job, unless the launcher only died of a signal that was meant for the ranks."""
        # The ranks can finish without their launcher, unless they use MPI.
        self._ignore_signalled_launcher()
        if self._running and not self._follows_a_signal():
            self._fail(diagnosis.launcher_exit_outcome(self._job, self._evidence.launcher_status))

    def _follows_a_signal(self) -> bool:
        return bool(self._signal) or self._now - self._signalled_at < _SIGNAL_DEATH_SECONDS

    def _ignore_signalled_launcher(self) -> None:
        if self._evidence.launcher_status and self._follows_a_signal():
            self._evidence.launcher_status = 0

    # Signals from outside.

    def _signalled(self, number: int, reached_cli: bool, is_schedulers: bool) -> None:
        """Handle a signal that reached the CLI, or that the scheduler sent to the nodes."""
        self._signalled_at, grace = self._now, self._options.grace
        if is_schedulers and number == signal.SIGTERM:
            grace = self._options.scheduler_grace or grace
        if number not in ENDING_SIGNALS:
            self._tracker_for(number)
            if reached_cli:
                self._send_all(messages.SignalRanks(number, is_echo=True))
        elif not self._is_stopping:
            self._signal, self._cli_was_signalled, self._grace = number, reached_cli, grace
            self._stop(grace + ECHO_WAIT_SECONDS, number, is_echo=True)
            self._actions.append(PrintLogLine(self._grace_message(number)))
        elif self._signal == number and grace > self._grace and self._kill in self._timers:
            self._grace = grace  # The first copy did not show that the scheduler sent it.
            self._after(grace, self._kill)
            self._actions.append(PrintLogLine(self._grace_message(number)))
        elif reached_cli and number == signal.SIGINT and self._cli_was_signalled:
            self._kill()
        else:
            self._signal = self._signal or number
            self._cli_was_signalled |= reached_cli

    def _grace_message(self, number: int) -> str:
        passing = f"Passing {signal.Signals(number).name} to the ranks"
        delay = self._job.kill_delay
        if number == signal.SIGTERM and delay and delay < self._grace:
            return f"{passing}. The scheduler may kill them in {delay:g} s."
        if self._grace > self._options.grace:
            return f"{passing}, which have until the scheduler kills them."
        return f"{passing}, which have {self._grace:g} s to end."

    # Notices, which the nodes deliver only to programs that have a handler.

    @property
    def _seconds_to_save(self) -> float:
        return self._may_save_until - self._now

    def _tracker_for(self, number: int) -> "_NoticeTracker":
        if number not in self._notices:
            ranks = self._job.ranks_per_node
            self._notices[number] = _NoticeTracker(number, self._options.warn_signal, ranks)
        return self._notices[number]

    def _notice_reported(self, node: int, report: messages.WarningSignalStatus) -> None:
        notice = self._tracker_for(report.notice)
        notice.add(node, report)
        if report.sent:
            is_warning = not report.notice
            counts = math.inf if is_warning else _NOTICE_SECONDS
            saves = max(self._options.warn_before if is_warning else 0, _SAVE_SECONDS)
            self._notice = report.sent[0]
            self._notice_counts_until = max(self._notice_counts_until, self._now + counts)
            self._may_save_until = max(self._may_save_until, self._now + saves)
        if report.held:
            self._held_notices.add(report.notice)
            self._timers.setdefault(self._release_notices, self._now + _HANDLERS_SECONDS)
        if report.notice in self._held_notices and notice.may_be_released(self._running):
            self._after(0, self._release_notices)
        self._timers.setdefault(self._describe_notices, self._now + _REPORTS_SECONDS)

    def _release_notices(self) -> None:
        while self._held_notices:
            self._send_all(messages.SendHeldWarningSignal(self._held_notices.pop()))

    def _describe_notices(self) -> None:
        for notice in self._notices.values():
            line = None if notice.number in self._held_notices else notice.new_message()
            if line:
                self._actions.append(PrintLogLine(*line))

    # Hangs.

    def _check_progress(self) -> None:
        if self._debugger_queue:  # Someone is thinking at a debugger's prompt.
            self.watchdog.excuse_until(self._now)
        if self._is_undisturbed() and not self._hang:
            may_end = self._seconds_to_save <= 0
            match self.watchdog.check(self._last_tick, self._has_ended_ranks, may_end):
                case Stall() as stall:
                    self._ask_for_stacks(stall)
                case str(line):
                    self._actions.append(PrintLogLine(line))

    def _kill_trial(self) -> None:
        if not self._running:
            self._end()
            return
        if not self._evidence.failure:
            self._evidence.failure = LaunchOutcome(HUNG_STATUS, "it did not end in time", "hung")
        self._is_stopping = True
        self._kill()

    def _is_undisturbed(self) -> bool:
        return bool(self._running) and not self._evidence.failure and not self._is_stopping

    def _ask_for_stacks(self, stall: Stall) -> None:
        if self._running and (not self._hang or stall.ends_job):
            self._hang, self._hang_found_at = HangInvestigation(self._job, stall), self._now
            self._send_all(messages.CollectStacks())
            self._after(_STACKS_SECONDS, self._report_hang)

    def _report_hang(self) -> None:
        hang, self._hang = self._hang, None
        if hang and self._owes_stacks:
            self._owes_stacks, groups = False, hang.ranks_by_stack(self._running)
            stacks = [(stack, ranks, hang.describe_ranks(ranks)) for stack, ranks in groups]
            self._actions.append(PublishStacks(stacks))
        if not (hang and hang.stall.why and self._is_undisturbed()):
            return
        if hang.stall.holdup and self.watchdog.progressed_at > self._hang_found_at:
            return  # It has gone on while the stacks were collected.
        report = hang.conclude(self._running)
        if hang.stall.ends_job or self.watchdog.is_news(report.place, self._now):
            text = f"{report.summary} The ranks are here:"
            self._actions.append(PrintLogLine(text, "W", report.stacks))
        if hang.stall.ends_job:
            self._evidence.failure = report.outcome
            # At --time-limit the ranks may be well, and can still save together.
            self._stop(_HUNG_GRACE_SECONDS, follows_failure=bool(hang.stall.holdup))

    # The end.

    def _stop(
        self,
        grace: float,
        number: int = signal.SIGTERM,
        is_echo: bool = False,
        follows_failure: bool = False,
    ) -> None:
        self._is_stopping = True
        self._send_all(messages.SignalRanks(int(number), is_echo, follows_failure))
        self._after(grace, self._kill)

    def _kill(self) -> None:
        if self._running and not self._evidence.failure:
            too_slow = "the ranks did not end in time and were killed; see --grace"
            self._evidence.failure = LaunchOutcome(128 + signal.SIGKILL, too_slow, "rank")
        self._send_all(messages.SignalRanks(signal.SIGKILL.value))
        self._after(_KILL_SECONDS, self._give_up)

    def _give_up(self) -> None:
        for node in list(self._running):
            self._mark_lost(node)
        self._end()

    def _end(self) -> None:
        if self.outcome:
            return
        evidence, outcome = self._evidence, LaunchOutcome(0)
        if not evidence.failure:
            self._ignore_signalled_launcher()
        if evidence.failure or evidence.launcher_status:
            outcome = diagnosis.diagnose_failure(self._job, evidence)
        if outcome.cause == "launcher":
            self._actions.append(ShowFilteredLines(None))
        self._describe_notices()
        notice = self._notice if self._now < self._notice_counts_until else 0
        watchdog, training = self.watchdog, self.watchdog.training
        self.outcome = outcome._replace(
            signal=self._signal,
            notice=notice,
            made_progress=watchdog.made_progress,
            steps=training.steps,
            total_steps=training.total if training.resumed_from >= 0 else None,
            stalled_seconds=sum(watchdog.stalls_by_step(self._now).values()),
            ended_idle=watchdog.idle_seconds >= IDLE_SECONDS,
        )


class _NoticeTracker:
    """Sums up the nodes' reports of one notice. `number` is 0 for the walltime warning."""

    def __init__(self, number: int, warn_signal: int, ranks_per_node: int) -> None:
        self.number, self._warn_signal, self._ranks_per_node = number, warn_signal, ranks_per_node
        self._reports: dict[int, messages.WarningSignalStatus] = {}
        self._had_handlers = False
        self.sent: set[int] = set()
        """The signals that ranks have received for this notice."""
        self._last_line: tuple[str, str] | None = None

    def add(self, node: int, report: messages.WarningSignalStatus) -> None:
        self._had_handlers |= bool(report.held) and node not in self._reports
        self._reports[node] = report
        self.sent.update(report.sent)

    def may_be_released(self, nodes: Collection[int]) -> bool:
        """Return whether all nodes have reported, and no rank is about to install a handler.

        If some ranks had theirs when the notice came, the others are taken to have none.
        """
        reports, is_settled = self._reports, self._had_handlers
        return all(node in reports and (is_settled or not reports[node].unready) for node in nodes)

    def new_message(self) -> tuple[str, str] | None:
        """Return a line for the user and its level, unless the last one still holds."""
        line = self._describe() if self._reports else None
        if line == self._last_line:
            return None
        self._last_line = line
        return line

    def _describe(self) -> tuple[str, str]:
        ranks = len(self._reports) * self._ranks_per_node
        unready = sum(report.unready for report in self._reports.values())
        if self.sent:
            got = f"got {_signal_names(sorted(self.sent), 'and')}"
            if unready in (0, ranks):
                return f"The ranks {got}.", "I"
            others = "The others have no handler, and go on."
            return f"{ranks - unready} of {ranks} ranks {got}. {others}", "I"
        wanted = [self.number] if self.number else []
        if self.number in (0, signal.SIGUSR1):
            wanted += [self._warn_signal] if self._warn_signal else WARNING_SIGNALS
        names, until = _signal_names(wanted, "or"), "" if self.number else " until the wall time"
        remedy = "It gets the signal if it installs one; see ezpz.should_stop() and --warn-signal."
        return f"The program has no handler for {names}, so it goes on{until}. {remedy}", "W"


def _signal_names(numbers: Iterable[int], conjunction: str) -> str:
    *first, last = (signal.Signals(number).name for number in dict.fromkeys(numbers))
    return f"{', '.join(first)} {conjunction} {last}" if first else last
