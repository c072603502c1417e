"""An agent's ranks, from the moment they may go until nothing of theirs is left."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ezpz.common import processes
from ezpz.common.files import private_write
from ezpz.common.processes import (
    ECHO_WAIT_SECONDS,
    ENDING_SIGNALS,
    JOB_SIGNALS,
    on_all_cores,
    run_marker_entry,
    shell_status,
    start_daemon_thread,
)
from ezpz.control.channel import AgentInbox, ControlClient
from ezpz.control.messages import (
    CollectStacks,
    DebuggerLine,
    NodeSignalled,
    NoticeReport,
    OutputCredit,
    PrepareJob,
    RanksExited,
    ReleaseNotice,
    ReleaseStdin,
    RequestDebuggerLine,
    SignalRanks,
    StdinData,
    WarnOfWalltime,
)
from ezpz.engines.base import ContainerEntry
from ezpz.node import SIGNAL_SUFFIX, signals, stacks
from ezpz.node.signals import Delivery, NoticeDelivery, ending_signal_targets
from ezpz.node.stdio import Debuggers, Keyboard, OutputRelay

# MERGED ezpz.node.tasks
# The agent's side of task.sh: a node's other launcher tasks check in, and wait at a gate.

# Longer than task.sh sleeps between two looks for the gate.
_LINGER_SECONDS = 0.3


class TaskReport(NamedTuple):
    kind: str
    """task or rank, with a pid; exit, with a status; or signal, with its number."""
    local_rank: int
    value: int


class TaskGate:
    def __init__(self, folder: Path) -> None:
        self.reports: queue.SimpleQueue[object] = queue.SimpleQueue()
        """The scripts' reports. The agent adds its own events, to wait for all in one place."""
        self._checked_in: set[int] = set()
        self._arrival = threading.Condition()
        self._is_open = False
        start_daemon_thread(self._read, _open_pipe(folder / "events"))
        self._gate = _open_pipe(folder / "gate")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_open:
            time.sleep(_LINGER_SECONDS)  # A task gives up once it has seen the gate come and go.
        os.close(self._gate)

    def wait_for(self, count: int, hung_up: threading.Event) -> None:
        with self._arrival:
            while len(self._checked_in) < count and not hung_up.is_set():
                self._arrival.wait(_LINGER_SECONDS)

    def open_gate(self) -> None:
        self._is_open = True
        os.write(self._gate, b"\n" * len(self._checked_in))

    def report_signals(self, pipe: int, link: ControlClient) -> None:
        """Take the signals that the first task got. Before there are ranks, the CLI must act."""
        while data := os.read(pipe, 1):
            is_open = self._is_open
            # A notice waits here too, since the CLI may already have let the ranks go.
            if is_open or data[0] not in ENDING_SIGNALS:
                self.reports.put(TaskReport("signal", 0, data[0]))
            if not is_open:
                link.send(NodeSignalled(data[0], is_schedulers=True))

    def _read(self, descriptor: int) -> None:
        for line in os.fdopen(descriptor, "rb"):
            kind, rank, value = line.split()
            self.reports.put(TaskReport(kind.decode(), int(rank), int(value)))
            if not self._is_open:
                with self._arrival:
                    self._checked_in.add(int(rank))
                    self._arrival.notify()


def _open_pipe(path: Path) -> int:
    """It appears only when it is open, since a task would take a closed one for our end."""
    os.mkfifo(draft := path.with_suffix(".new"))
    descriptor = os.open(draft, os.O_RDWR)
    draft.rename(path)
    return descriptor


# MERGED ezpz.node.copies
# Tells a new signal from another copy of the last, since a second would interrupt its handler.

_SAME_SIGNAL_SECONDS = 3


class SignalCopies:
    """One signal can reach a node by three routes: every process, Slurm's task, and the CLI."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[str, float]] = {}

    def note(self, number: int, route: str, now: float) -> None:
        """Note that the ranks have this signal."""
        self._last[number] = (route, now)

    def is_new(self, number: int, route: str, now: float) -> bool:
        """Return whether the ranks should get it, and if so note that they have."""
        if number in self._last:
            first_route, time = self._last[number]
            # Schedulers repeat SIGTERM while they end a job, and its meaning does not change.
            if number == signal.SIGTERM:
                return False
            if route != first_route and now - time < _SAME_SIGNAL_SECONDS:
                return False
        self.note(number, route, now)
        return True


# MERGED ezpz.node.ranks
# An agent's ranks, from the moment they may go until nothing of theirs is left.

_GRACE_SECONDS = 5
# Where Slurm signals every process, the agent's own copy comes this soon after the task's.
_TASK_WAIT_SECONDS = 0.1
_HELPERS_SECONDS = 3
# Between looks for a handler. They slow down, since a program may never install one.
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS, _SLOWING = 0.1, 2, 1.05
# It frees the shared memory of torch's tensors, 2 s after the last process that used them.
_CLEANER = "torch_shm_manag"


class RankRunner:
    """Other threads only queue work for the one in `run`."""

    def __init__(
        self,
        folder: Path,
        job: PrepareJob,
        tasks: TaskGate,
        entrance: ContainerEntry,
        link: ControlClient,
        orders: AgentInbox,
        relay: OutputRelay | None,
        keyboard: Keyboard | None,
        debuggers: Debuggers | None,
    ) -> None:
        self._folder, self._job, self._tasks, self._entrance = folder, job, tasks, entrance
        self._link, self._orders = link, orders
        self._relay, self._keyboard, self._debuggers = relay, keyboard, debuggers
        self._marker, self._work = run_marker_entry(folder), tasks.reports
        self._running = set(range(job.tasks))
        self._task_pids: dict[int, int] = {}
        self._rank_pids: dict[int, int] = {}
        self._ending_signal = 0
        self._has_failed = False
        self._signalled: set[int] = set()
        self._copies = SignalCopies()
        self._is_in_vm = False
        """Whether the programs' pids are those of an engine's virtual machine."""
        self._notices: dict[int, NoticeDelivery] = {}
        """The latest of each kind, by its signal. 0 is the warning before the wall time."""
        self._is_tied_to_job = not job.untracked_by
        self._grace_ends: float | None = None
        """Set by the first ending signal from outside."""

    def run(self, on_success: Callable[[], None]) -> None:
        """`on_success` comes before the CLI hears of the last rank's end, and so ends the job."""
        self._on_success = on_success
        for number in JOB_SIGNALS:
            signal.signal(number, self._hear)
        self._tasks.open_gate()
        first = subprocess.Popen(
            ["/bin/sh", str(self._folder / "rank")],
            stdin=self._keyboard.stdin if self._keyboard else None,
            close_fds=False,  # The launcher's MPI descriptor must reach the rank.
        )
        with on_all_cores():
            start_daemon_thread(lambda: self._work.put(TaskReport("exit", 0, first.wait())))
            start_daemon_thread(self._obey)
            if self._job.untracked_by:
                start_daemon_thread(self._follow_the_job)
            self._watch()
            self._end_stragglers()
        if self._relay:
            self._relay.finish()

    def _hear(self, number: int, _: object) -> None:
        # At once: an echo may be ahead of this work in the queue.
        self._copies.note(number, "process", time.monotonic())
        self._note_outside_signal(number, self._job.grace)
        self._work.put(partial(self._link.send, NodeSignalled(number)))
        # The ranks have it too, unless they are the engine's children and not the job's.
        self._work.put(partial(self._signal, number, is_delivered=not self._entrance.is_remote))

    def _hear_through_task(self, number: int) -> None:
        self._note_outside_signal(number, self._job.scheduler_grace)
        self._link.send(NodeSignalled(number, is_schedulers=True))
        self._later(_TASK_WAIT_SECONDS, partial(self._pass_on, number, "task"))

    def _note_outside_signal(self, number: int, grace: float) -> None:
        if number in ENDING_SIGNALS:
            ends = time.monotonic() + ECHO_WAIT_SECONDS + grace
            if not self._grace_ends and self._job.metrics_note and os.getenv("GROUP_RANK") == "0":
                self._work.put(partial(note_signal, self._job.metrics_note, number))
            self._grace_ends = max(self._grace_ends or ends, ends)

    def _follow_the_job(self) -> None:
        """Stop, continue and kill the ranks when the scheduler does so to the job."""
        from ezpz.node.pbs_sentinel import attach_sentinel, fate_of

        if sentinel := attach_sentinel(self._job.untracked_by):
            self._is_tied_to_job = True
            for number in fate_of(sentinel):
                self._work.put(partial(self._signal, number))

    def _obey(self) -> None:
        while (order := self._orders.take()) is not None:
            match order:
                case OutputCredit(size) if self._relay:
                    self._relay.add_credit(size)
                case SignalRanks(number, is_echo=True):
                    self._note_outside_signal(number, self._job.grace)
                    self._later(ECHO_WAIT_SECONDS, partial(self._pass_on, number, "cli"))
                case SignalRanks(number):
                    self._work.put(partial(self._signal, number))
                case WarnOfWalltime():
                    self._work.put(partial(self._notify, 0))
                case ReleaseNotice(number):
                    self._work.put(partial(self._release, number))
                case CollectStacks():
                    start_daemon_thread(self._show_stacks)
                case StdinData() | RequestDebuggerLine() | ReleaseStdin() if self._keyboard:
                    self._keyboard.obey(order)
                case DebuggerLine(data) if self._debuggers:
                    self._debuggers.give(data)
        self._go_on_alone()

    def _go_on_alone(self) -> None:
        if self._relay:
            self._relay.add_credit(math.inf)
        if self._keyboard:
            self._keyboard.obey(ReleaseStdin())
        if not self._is_tied_to_job:  # The job may be over, and nothing else would end them.
            grace = 0.0
        elif self._grace_ends is not None:  # The ranks may be saving their work.
            grace = self._grace_ends - time.monotonic()
        else:
            grace = _GRACE_SECONDS
            if not self._ending_signal:
                self._work.put(partial(self._signal, signal.SIGTERM))
        self._later(grace, partial(self._signal, signal.SIGKILL))

    def _later(self, seconds: float, work: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, self._work.put, [work])
        timer.daemon = True
        timer.start()

    def _show_stacks(self) -> None:
        def signal_everyone(number: int) -> None:
            self._send(processes.process_family((), self._marker), number)

        self._link.send(stacks.group_ranks_by_stack(stacks.collect(self._folder, signal_everyone)))

    def _work_once(self, timeout: float) -> bool:
        try:
            work = self._work.get(timeout=timeout)
        except queue.Empty:
            return False
        match work:
            case TaskReport("task", rank, pid):
                self._task_pids[rank] = pid
            case TaskReport("rank", rank, pid):
                self._rank_pids[rank] = pid
                if self._ending_signal:
                    processes.send_signal([pid], self._ending_signal)
            case TaskReport("exit", rank, returncode):
                self._rank_ended(rank, shell_status(returncode))
            case TaskReport("signal", _, number):
                self._hear_through_task(number)
            case _ if callable(work):
                work()
        return True

    def _rank_ended(self, rank: int, status: int) -> None:
        if rank in self._running:
            self._running.remove(rank)
            self._has_failed |= status != 0
            if not (self._running or self._has_failed or self._ending_signal):
                self._on_success()
            if self._relay:
                self._relay.end(rank, status)
            else:
                self._link.send(
                    RanksExited([rank], status, read_error_note(self._folder) if status else "")
                )

    def _watch(self) -> None:
        vanished: set[int] = set()
        while self._running:
            if self._work_once(0.5):
                continue
            # Seen twice, so that a task's last words have had time to arrive.
            for rank in vanished:
                self._rank_ended(rank, 128 + signal.SIGKILL)
            tasks = self._task_pids.items()
            vanished = {rank for rank, pid in tasks if not processes.is_alive(pid)}

    def _end_stragglers(self) -> None:
        """A program that outlives its wrapper shell keeps its grace, and helpers get a moment."""
        if not self._family():
            return
        self._wait_while(lambda: self._family() & self._signalled, math.inf)
        if not self._ending_signal:
            self._wait_while(self._family, _HELPERS_SECONDS)
        processes.send_signal(_without_cleaners(self._family()), signal.SIGTERM)
        self._wait_while(lambda: _without_cleaners(self._family()), _GRACE_SECONDS)
        processes.send_signal(_without_cleaners(self._family()), signal.SIGKILL)
        deadline = time.monotonic() + _HELPERS_SECONDS
        while self._family() and time.monotonic() < deadline:
            time.sleep(0.05)
        processes.kill_family(self._marker)

    def _family(self) -> set[int]:
        return processes.process_family((), self._marker)

    def _wait_while(self, are_left: Callable[[], set[int]], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._ending_signal != signal.SIGKILL and time.monotonic() < deadline and are_left():
            self._work_once(0.05)

    def _pass_on(self, number: int, route: str) -> None:
        if self._copies.is_new(number, route, time.monotonic()):
            self._signal(number)

    def _signal(self, number: int, is_delivered: bool = False) -> None:
        if number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT):
            pids = _without_cleaners(processes.process_family(self._rank_processes(), self._marker))
        elif number in ENDING_SIGNALS:
            pids = {pid for root in self._roots() for pid in ending_signal_targets(root)}
        else:
            self._notify(number, is_delivered)
            return
        if not is_delivered:
            self._send(pids, number)
        if number in (*ENDING_SIGNALS, signal.SIGKILL) and self._ending_signal != signal.SIGKILL:
            self._ending_signal = number
            self._signalled |= pids

    def _rank_processes(self) -> list[int]:
        return [self._rank_pids[rank] for rank in self._running if rank in self._rank_pids]

    def _roots(self) -> list[int]:
        """Return the first process of each rank's command."""
        is_remote = self._entrance.is_remote
        return processes.family_roots(self._marker) if is_remote else self._rank_processes()

    def _notify(self, number: int, is_delivered: bool = False) -> None:
        if is_delivered:
            self._link.send(NoticeReport(number, [number]))
            self._signalled |= {program.pid for program in self._find_programs()}
            return
        self._notices[number] = NoticeDelivery(number, self._job.warn_signal)
        self._follow(number, self._notices[number], None, _FIRST_LOOK_SECONDS)

    def _release(self, number: int) -> None:
        if notice := self._notices.get(number):
            deliveries, report = notice.release()
            self._link.send(report)
            self._deliver(deliveries)

    def _follow(
        self, number: int, notice: NoticeDelivery, last: NoticeReport | None, pause: float
    ) -> None:
        """Deliver a notice now, and again later for as long as it is the latest of its kind."""
        if self._notices[number] is not notice or (last and self._ending_signal):
            return
        ranks = self._job.per_node - (self._job.tasks - len(self._running))
        deliveries, report = notice.look(self._find_programs(), ranks)
        if report != last:  # First, or a rank's end could overtake it.
            self._link.send(report)
        self._deliver(deliveries)
        # The warning also goes to a program that a script starts later.
        pause = pause if report.held or report.unready else _LAST_LOOK_SECONDS
        if report.held or report.unready or not number:
            longer = min(pause * _SLOWING, _LAST_LOOK_SECONDS)
            self._later(pause, partial(self._follow, number, notice, report, longer))

    def _deliver(self, deliveries: Sequence[Delivery]) -> None:
        for number in {one.number for one in deliveries}:
            pids = [one.pid for one in deliveries if one.number == number]
            if self._is_in_vm:
                self._send_in_vm(pids, number)
            else:
                processes.send_signal(pids, number)
                self._signalled.update(pids)

    def _find_programs(self) -> list[signals.RankProgram]:
        roots, notes = self._roots(), signals.read_notes(self._folder)
        self._is_in_vm = self._entrance.is_remote and not roots
        if self._is_in_vm:
            return signals.programs_by_notes(self._roots_in_vm(), notes)
        if not Path("/proc/self").exists():
            notes = {pid: note for pid, note in notes.items() if processes.is_alive(pid)}
            return signals.programs_by_notes(roots, notes)
        tree = signals.ProcessTree(notes)
        return [program for root in roots for program in tree.programs(root)]

    def _send(self, pids: set[int], number: int) -> None:
        if pids or not self._entrance.is_remote:
            processes.send_signal(pids, number)
        else:  # The engine is in a virtual machine, whose processes do not show here.
            self._send_in_vm(self._roots_in_vm(), number)

    def _roots_in_vm(self) -> list[int]:
        pids = []
        for file in self._folder.glob("*.pid"):
            with contextlib.suppress(OSError, ValueError):
                pids.append(int(file.read_text()))
        return pids

    def _send_in_vm(self, pids: Sequence[int], number: int) -> None:
        script = f'for pid; do kill -{int(number)} "$pid"; done'
        argv = [*self._entrance.argv, "/bin/sh", "-c", script, "sh", *map(str, pids)]
        subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)


def _without_cleaners(pids: set[int]) -> set[int]:
    return pids - {
        process.pid for process in processes.process_table().values() if process.name == _CLEANER
    }


# MERGED from ezpz.node.notes


def read_error_note(folder: Path) -> str:
    """A lone rank keeps the terminal, so an image's Python writes its exception here."""
    with contextlib.suppress(OSError):
        return " ".join((folder / "error").read_text(errors="replace").split())[:300]
    return ""


def note_signal(metrics_note: str, number: int) -> None:
    """Write the name of the signal that ends the job into the store.

    The scheduler may kill the CLI before it can record the outcome, or even hear the signal.
    """
    target = Path(metrics_note).with_suffix(SIGNAL_SUFFIX)
    with contextlib.suppress(OSError), private_write(target) as partial:
        partial.write_text(signal.Signals(number).name)
