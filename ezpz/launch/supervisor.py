"""Watches over running ranks, and ends them. A pure state machine: events in, actions out.

Deadlines are judged only at a `ClockTick`, when all that had arrived has been handled. A wait for nodes
starts again whenever one of them answers, so it holds for any number of nodes.
"""

import collections
import math
import signal
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ezpz.common.processes import ECHO_WAIT_SECONDS, ENDING_SIGNALS, WARNING_SIGNALS
from ezpz.control.events import (
    CliSignalled,
    ClockTick,
    Event,
    LauncherExited,
    NodeDisconnected,
    NodeMessage,
    OutputBackedUp,
    OutputFailed,
    SendToNodes,
    WalltimeWarningDue,
)
from ezpz.control.messages import (
    CollectStacks,
    DebuggerLine,
    Message,
    NodeSignalled,
    NodeWarning,
    NoticeReport,
    RankOutput,
    RanksExited,
    RankStacks,
    ReleaseNotice,
    ReleaseStdin,
    RequestDebuggerLine,
    RequestFailed,
    SignalRanks,
    WarnOfWalltime,
)
from ezpz.launch import diagnosis
from ezpz.launch.diagnosis import FailureEvidence, LaunchOutcome, RankError, RunningJob
from ezpz.launch.request import RunOptions
from ezpz.node import rank_errors

# MERGED ezpz.launch.running.notices
# Follows a notice's delivery on all nodes, for the supervisor. See `node/notices.py`.


class _NoticeTracker:
    """What the nodes have reported of one notice."""

    def __init__(self, number: int, warn_signal: int, ranks_per_node: int) -> None:
        """`number` came from outside, and is 0 for ezpz's own warning."""
        self.number, self._warn_signal, self._ranks_per_node = number, warn_signal, ranks_per_node
        self._reports: dict[int, NoticeReport] = {}
        self._had_handlers = False
        self.sent: set[int] = set()
        """The signals that some program has got for it."""
        self._last_line: tuple[str, str] | None = None

    def add(self, node: int, report: NoticeReport) -> None:
        self._had_handlers |= bool(report.held) and node not in self._reports
        self._reports[node] = report
        self.sent.update(report.sent)

    def may_be_released(self, nodes: Collection[int]) -> bool:
        """Whether all have reported, and no rank is expected to install a handler soon.

        If some ranks had theirs when the notice came, the others are taken to have none.
        """
        reports = self._reports
        return all(
            node in reports and (self._had_handlers or not reports[node].unready) for node in nodes
        )

    def news(self) -> tuple[str, str] | None:
        """Return a line for the user and its level, unless the last one still holds."""
        if not self._reports or (line := self._describe()) == self._last_line:
            return None
        self._last_line = line
        return line

    def _describe(self) -> tuple[str, str]:
        ranks = len(self._reports) * self._ranks_per_node
        unready = sum(report.unready for report in self._reports.values())
        if self.sent and unready in (0, ranks):
            return f"The ranks got {_names(sorted(self.sent), 'and')}.", "I"
        if self.sent:
            return (
                f"{ranks - unready} of {ranks} ranks got {_names(sorted(self.sent), 'and')}. "
                "The others have no handler, and go on.",
                "I",
            )
        if self.number not in (0, signal.SIGUSR1):
            wanted = [self.number]
        else:
            wanted = [self.number, *([self._warn_signal] if self._warn_signal else WARNING_SIGNALS)]
        return (
            f"The program has no handler for {_names(filter(None, wanted), 'or')}, so it goes on"
            f"{'' if self.number else ' until the wall time'}. It gets the signal if it installs "
            "one; see ezpz.should_stop() and --warn-signal.",
            "W",
        )


def _names(numbers: Iterable[int], joint: str) -> str:
    *first, last = (signal.Signals(number).name for number in dict.fromkeys(numbers))
    return f"{', '.join(first)} {joint} {last}" if first else last


# MERGED ezpz.launch.running.supervisor
# Watches over running ranks, and ends them. A pure state machine: events in, actions out.
#
# Deadlines are judged only at a `ClockTick`, when all that had arrived has been handled. A wait for nodes
# starts again whenever one of them answers, so it holds for any number of nodes.

_FAILURE_GRACE_SECONDS = 5
_HUNG_GRACE_SECONDS = 10
_STACKS_SECONDS = 6
_KILL_SECONDS = 5
_CLEANUP_SECONDS = 60
# How long an effect waits for its cause, which another connection may bring.
_CAUSE_SECONDS = 1.5
# Before a node is replaced, the others may show for so long that they fail alike.
_ALIKE_SECONDS = 2
_MOST_ALIKE_SECONDS = 30
# A terminal that closes fails the output, and sends its signal a moment later.
_HANG_UP_SECONDS = 0.5
# A launcher that ends this soon after a signal died of it.
_CASUALTY_SECONDS = 10
# A program that goes on for longer took the signal for something else than a warning.
_NOTICE_SECONDS = 900
# After a notice from outside, a rank's end or silence leaves the others so long to save.
_SAVE_SECONDS = 300
# Ranks that get a notice at different times may save at different steps. So one that has just
# installed its handler waits so long for the others to do so.
_HANDLERS_SECONDS = 10
_REPORTS_SECONDS = 0.5


class PrintMessage(NamedTuple):
    text: str
    level: str = "I"
    details: str = ""


class ShowFilteredLines(NamedTuple):
    lines: bytes | None
    """None: the launcher's."""


SupervisorAction = SendToNodes | PrintMessage | ShowFilteredLines


class RankSupervisor:
    def __init__(self, roster: RunningJob, options: RunOptions, now: float) -> None:
        self.outcome: LaunchOutcome | None = None
        """Set when the job is over."""
        self._roster, self._options, self._now = roster, options, now
        nodes = range(len(roster.hosts))
        self._connected = set(nodes)
        self._running = dict.fromkeys(nodes, (1 << roster.tasks_per_node) - 1)
        """A bit for each of a node's tasks that has not ended. A node with none is left out."""
        self._evidence = FailureEvidence()
        self._timers: dict[Callable[[], None], float] = {}
        self._judged_time = now
        self._actions: list[SupervisorAction] = []
        self._last_output, self._made_progress = now, False
        self._wanting_lines: collections.deque[int] = collections.deque()
        self._hang: diagnosis.HangInvestigation | None = None
        self._failed_at, self._failure_is_an_effect = now, False
        self._signal, self._signalled_at, self._was_told = 0, -float("inf"), False
        self._notices: dict[int, _NoticeTracker] = {}
        """The latest of each kind, by its signal. 0 is the warning before the wall time."""
        self._notice, self._notice_counts_until, self._may_save_until = 0, now, now
        self._held: set[int] = set()
        """The notices that some ranks wait with for the others."""
        self._is_stopping, self._grace = False, options.grace
        if options.timeout:
            self._after(options.timeout, self._check_silence)
        if options.time_limit:
            self._after(options.time_limit, self._end_of_time)
        if options.kill_after:
            self._after(options.kill_after, self._cut_short)

    @property
    def undelivered(self) -> list[int]:
        """The notices from outside that no program has got."""
        return [number for number, notice in self._notices.items() if number and not notice.sent]

    def handle(self, event: Event, now: float) -> Sequence[SupervisorAction]:
        self._now = now
        match event:
            case NodeMessage(_, RankOutput() as output):
                self._last_output = now
                self._made_progress |= output.shows_progress
                return ()
            case NodeMessage(node, message) if node in self._connected:
                self._hear(node, message)
            case ClockTick(time):
                self._judge_deadlines(time)
            case OutputBackedUp():
                self._last_output = now
            case NodeDisconnected(node) if node in self._connected:
                self._node_left(node)
            case CliSignalled(number):
                self._signalled(number, is_ours=True, is_schedulers=self._options.is_job_script)
            case WalltimeWarningDue() if self._running and not self._is_stopping:
                self._actions.append(PrintMessage("The job's time is nearly over."))
                self._follow(0)
                self._send_all(WarnOfWalltime())
            case OutputFailed(error) if not self._is_stopping:
                self._after(_HANG_UP_SECONDS, lambda: self._output_failed(error))
            case LauncherExited(status):
                self._evidence.launcher_status = status
                self._after(_CAUSE_SECONDS, self._launcher_ended_early)
        if not self._connected and self._evidence.launcher_status is not None:
            self._end()
        actions, self._actions = self._actions, []
        return actions

    def _hear(self, node: int, message: Message) -> None:
        match message:
            case RanksExited() if node in self._running:
                self._ranks_ended(node, message)
            case RankStacks() if self._hang and self._report_hang in self._timers:
                self._hang.add(node, message)
                self._after(_STACKS_SECONDS, self._report_hang)
            case NodeSignalled(number, is_schedulers):
                self._signalled(number, is_ours=False, is_schedulers=is_schedulers)
            case NoticeReport():
                self._notified(node, message)
            case RequestFailed(reason):
                host = self._roster.hosts[node]
                self._fail(LaunchOutcome(1, f"{host}: {reason}", "rank", [host]))
            case NodeWarning(text):
                self._actions.append(PrintMessage(text, "W"))
            case RequestDebuggerLine():
                self._wanting_lines.append(node)
                self._actions.append(SendToNodes([0], [message]))
            case DebuggerLine() if self._wanting_lines:
                self._last_output = self._now
                self._actions.append(SendToNodes([self._wanting_lines.popleft()], [message]))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = self._now + seconds

    def _judge_deadlines(self, time: float) -> None:
        self._judged_time = time
        if self._hang and self._report_hang in self._timers and self._hang.has_all(self._running):
            self._timers[self._report_hang] = time
        for action in sorted(self._timers, key=self._timers.__getitem__):
            if self._timers[action] <= time:
                del self._timers[action]
                action()

    def _send_all(self, message: Message) -> None:
        self._actions.append(SendToNodes(None, [message]))

    # Ranks and nodes that end.

    def _ranks_ended(self, node: int, exited: RanksExited) -> None:
        for rank in exited.local_ranks:
            self._running[node] &= ~(1 << rank)
        if not self._running[node]:
            self._stop_waiting_for(node)
        if not exited.status:
            return
        was_ended = self._is_stopping and exited.status - 128 in (signal.SIGTERM, signal.SIGKILL)
        error = RankError(None if was_ended else exited.status, exited.error_without_numbers)
        is_first_there = node not in self._evidence.errors
        self._evidence.errors.setdefault(node, set()).add(error)
        if self._would_be_the_cause(exited.error):
            failure = diagnosis.rank_failure(self._roster, node, exited, error)
            self._fail(failure, is_an_effect=rank_errors.is_lost_peer_error(exited.error))
            if exited.hidden_lines:
                self._actions.append(ShowFilteredLines(exited.hidden_lines))
        elif is_first_there and self._options.auto_retry and not self._is_stopping:
            self._wait_for_more_alike(error)

    def _wait_for_more_alike(self, error: RankError) -> None:
        first = self._evidence.failure and self._evidence.failure.rank_error
        is_early = self._now - self._failed_at < _MOST_ALIKE_SECONDS
        if first and is_early and first.is_repeated_by(error):
            self._after(_ALIKE_SECONDS, self._stop_after_failure)

    def _stop_waiting_for(self, node: int) -> None:
        del self._running[node]
        if self._give_up in self._timers:
            self._after(_KILL_SECONDS, self._give_up)
        if not self._running:
            self._actions.append(SendToNodes([0], [ReleaseStdin()]))
            if not self._is_stopping:
                # A program may still be saving after its wrapper has ended.
                self._after(max(_CLEANUP_SECONDS, self._seconds_to_save), self._end)

    def _node_left(self, node: int) -> None:
        self._connected.remove(node)
        if node in self._running:
            self._lose(node)
        elif self._give_up in self._timers:
            self._after(_KILL_SECONDS, self._give_up)
        elif self._end in self._timers:
            self._after(max(_CLEANUP_SECONDS, self._seconds_to_save), self._end)
        if not self._connected:
            # A launcher would wait for a node that is gone.
            self._after(_CAUSE_SECONDS if self._evidence.failure else _CLEANUP_SECONDS, self._end)

    def _lose(self, node: int) -> None:
        self._stop_waiting_for(node)
        self._evidence.lost.append(self._roster.hosts[node])
        if self._failure_is_an_effect:
            self._evidence.failure = None
        self._fail(LaunchOutcome(1, cause="lost"))
        if self._seconds_to_save > 0:
            self._after(0, self._stop_after_failure)

    # The first failure.

    def _would_be_the_cause(self, error: str) -> bool:
        if not self._evidence.failure:
            return True
        is_open = self._failure_is_an_effect and not self._is_stopping
        return is_open and not rank_errors.is_lost_peer_error(error)

    def _fail(self, failure: LaunchOutcome, is_an_effect: bool = False) -> None:
        """An effect only says that another rank is gone."""
        if not self._would_be_the_cause(""):
            return
        self._evidence.failure, self._failure_is_an_effect = failure, is_an_effect
        self._failed_at, wait = self._now, _CAUSE_SECONDS if is_an_effect else 0
        if failure.rank_error and self._options.auto_retry:
            wait = _ALIKE_SECONDS
        self._after(wait, self._stop_after_failure)

    def _stop_after_failure(self) -> None:
        is_a_ranks = self._evidence.failure and self._evidence.failure.rank_error
        if is_a_ranks and not self._evidence.lost and self._seconds_to_save > 0:
            # A rank that has saved may exit with any status, while others are still saving.
            self._after(self._seconds_to_save, self._stop_after_failure)
        elif not self._is_stopping:
            grace = 0 if self._options.kill_after else _FAILURE_GRACE_SECONDS
            self._stop(grace, SignalRanks(signal.SIGTERM.value))

    def _output_failed(self, error: OSError) -> None:
        if self._running and not self._is_stopping and not self._evidence.failure:
            self._evidence.failure = diagnosis.output_failure(error)
            self._stop(self._options.grace, SignalRanks(signal.SIGTERM.value))

    def _launcher_ended_early(self) -> None:
        """The ranks need it only for MPI, so they go on if it died of a signal meant for them."""
        self._excuse_launcher()
        if self._running and not self._signal and not self._follows_a_signal():
            self._fail(diagnosis.launcher_failure(self._roster, self._evidence.launcher_status))

    def _follows_a_signal(self) -> bool:
        return self._now - self._signalled_at < _CASUALTY_SECONDS

    def _excuse_launcher(self) -> None:
        if self._evidence.launcher_status and (self._signal or self._follows_a_signal()):
            self._evidence.launcher_status = 0

    # Signals from outside.

    def _signalled(self, number: int, is_ours: bool, is_schedulers: bool) -> None:
        """A node that heard a signal itself has it already; the scheduler sent it to all."""
        self._signalled_at, grace = self._now, self._options.grace
        if is_schedulers and number == signal.SIGTERM:
            grace = self._options.scheduler_grace or grace
        if number not in ENDING_SIGNALS:
            self._follow(number)
            if is_ours:
                self._send_all(SignalRanks(number, is_echo=True))
        elif not self._is_stopping:
            self._signal, self._was_told, self._grace = number, is_ours, grace
            self._stop(grace + ECHO_WAIT_SECONDS, SignalRanks(number, is_echo=True))
            self._actions.append(PrintMessage(self._about_grace(number)))
        elif self._signal == number and grace > self._grace and self._kill in self._timers:
            self._grace = grace  # The first copy did not show that the scheduler sent it.
            self._after(grace, self._kill)
            self._actions.append(PrintMessage(self._about_grace(number)))
        elif is_ours and number == signal.SIGINT and self._was_told:
            self._kill()
        else:
            self._signal = self._signal or number
            self._was_told |= is_ours

    def _about_grace(self, number: int) -> str:
        passing, delay = (
            f"Passing {signal.Signals(number).name} to the ranks",
            self._roster.kill_delay,
        )
        if number == signal.SIGTERM and delay and delay < self._grace:
            return f"{passing}. The scheduler may kill them in {delay:g} s."
        if self._grace > self._options.grace:
            return f"{passing}, which have until the scheduler kills them."
        return f"{passing}, which have {self._grace:g} s to end."

    # Notices, which the nodes deliver only to programs that have a handler.

    @property
    def _seconds_to_save(self) -> float:
        return self._may_save_until - self._now

    def _follow(self, number: int) -> _NoticeTracker:
        if number not in self._notices:
            ranks = self._roster.ranks_per_node
            self._notices[number] = _NoticeTracker(number, self._options.warn_signal, ranks)
        return self._notices[number]

    def _notified(self, node: int, report: NoticeReport) -> None:
        notice = self._follow(report.notice)
        notice.add(node, report)
        if report.sent:
            is_warning = not report.notice
            counts = math.inf if is_warning else _NOTICE_SECONDS
            saves = max(self._options.warn_before if is_warning else 0, _SAVE_SECONDS)
            self._notice = report.sent[0]
            self._notice_counts_until = max(self._notice_counts_until, self._now + counts)
            self._may_save_until = max(self._may_save_until, self._now + saves)
        if report.held:
            self._held.add(report.notice)
            self._timers.setdefault(self._release, self._now + _HANDLERS_SECONDS)
        if report.notice in self._held and notice.may_be_released(self._running):
            self._after(0, self._release)
        self._timers.setdefault(self._describe_notices, self._now + _REPORTS_SECONDS)

    def _release(self) -> None:
        while self._held:
            self._send_all(ReleaseNotice(self._held.pop()))

    def _describe_notices(self) -> None:
        for notice in self._notices.values():
            if notice.number not in self._held and (line := notice.news()):
                self._actions.append(PrintMessage(*line))

    # Hangs.

    def _check_silence(self) -> None:
        if self._wanting_lines:  # Someone is thinking at a debugger's prompt.
            self._last_output = self._now
        deadline = max(self._last_output + self._options.timeout, self._may_save_until)
        if deadline > self._judged_time:
            self._timers[self._check_silence] = deadline
        else:
            self._ask_for_stacks(f"no output for {self._options.timeout:g} s (--timeout)")

    def _end_of_time(self) -> None:
        self._ask_for_stacks(f"no end after {self._options.time_limit:g} s (--time-limit)")

    def _cut_short(self) -> None:
        if not self._running:
            self._end()
            return
        if not self._evidence.failure:
            self._evidence.failure = LaunchOutcome(
                diagnosis.HUNG_STATUS, "it did not end in time", "hung"
            )
        self._is_stopping = True
        self._kill()

    def _is_undisturbed(self) -> bool:
        return bool(self._running) and not self._evidence.failure and not self._is_stopping

    def _ask_for_stacks(self, why: str) -> None:
        if self._is_undisturbed() and not self._hang:
            self._hang = diagnosis.HangInvestigation(self._roster, why)
            self._send_all(CollectStacks())
            self._after(_STACKS_SECONDS, self._report_hang)

    def _report_hang(self) -> None:
        if self._hang and self._is_undisturbed():
            self._evidence.failure, report = self._hang.conclude(self._running)
            self._actions.append(
                PrintMessage(f"There was {self._hang.why}. The ranks are here:", "W", report)
            )
            self._stop(_HUNG_GRACE_SECONDS, SignalRanks(signal.SIGTERM.value))

    # The end.

    def _stop(self, grace: float, order: SignalRanks) -> None:
        self._is_stopping = True
        self._send_all(order)
        self._after(grace, self._kill)

    def _kill(self) -> None:
        if self._running and not self._evidence.failure:
            too_slow = "the ranks did not end in time and were killed; see --grace"
            self._evidence.failure = LaunchOutcome(128 + signal.SIGKILL, too_slow, "rank")
        self._send_all(SignalRanks(signal.SIGKILL.value))
        self._after(_KILL_SECONDS, self._give_up)

    def _give_up(self) -> None:
        for node in list(self._running):
            self._lose(node)
        self._end()

    def _end(self) -> None:
        if self.outcome:
            return
        if not self._evidence.failure:
            self._excuse_launcher()
        outcome = diagnosis.diagnose_failure(self._roster, self._evidence)
        if outcome.cause == "launcher":
            self._actions.append(ShowFilteredLines(None))
        self._describe_notices()
        notice = self._notice if self._now < self._notice_counts_until else 0
        self.outcome = outcome._replace(
            signal=self._signal, notice=notice, made_progress=self._made_progress
        )
