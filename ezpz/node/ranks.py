"""Runs a node's ranks, from their start until no process of theirs is left."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ezpz.common import processes
from ezpz.common.commands import run_command
from ezpz.common.environment import RESUMABLE_PREFIX, UNFINISHED_PREFIX
from ezpz.common.files import atomic_write_private
from ezpz.common.processes import ECHO_WAIT_SECONDS, ENDING_SIGNALS, start_daemon_thread
from ezpz.control import messages
from ezpz.control.channel import AgentInbox, ControlClient
from ezpz.engines.base import ContainerEntry
from ezpz.node import SIGNAL_SUFFIX, signals, stacks
from ezpz.node.rank_errors import uncaught_exception
from ezpz.node.rank_monitor import RankMonitor, TaskView
from ezpz.node.stdio import InputRelay, OutputRelay

# Longer than task.sh sleeps between two searches for the gate.
_LINGER_SECONDS = 0.3
_SAME_SIGNAL_SECONDS = 3
_GRACE_SECONDS = 5
# Where Slurm signals every process, the agent's own copy comes this soon after the task's.
_TASK_WAIT_SECONDS = 0.1
_HELPERS_SECONDS = 3
_JOB_KILL_SECONDS = 1
_RETURN_SECONDS, _POLL_SECONDS = 5, 0.02
# The polls for a signal handler slow down, since a program may never install one.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS, _SLOWING = 0.1, 2, 1.05
# This process frees the shared memory of torch's tensors, 2 s after their last user has ended.
_SHM_MANAGER = "torch_shm_manag"


class _TaskReport(NamedTuple):
    kind: str
    """task or rank, with a pid; exit, with a status; or signal or job, with a signal's number."""
    local_rank: int
    value: int


class RankStartBarrier:
    """Holds back a node's other srun or mpiexec tasks until the node is ready to start ranks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports: queue.SimpleQueue[object] = queue.SimpleQueue()
        """What the tasks report. `RankRunner` adds its own work, to wait for both in one place."""
        self._waiting: dict[int, int] = {}
        """The pid of each task that is at the gate, by its local rank."""
        self._released: dict[int, int] = {}
        self._arrival = threading.Condition()
        self.are_ranks_running = False
        start_daemon_thread(self._read_reports, _make_open_fifo(folder / "events"))
        self._gates, self._starts = [_make_open_fifo(folder / "gate")], 0

    def close(self) -> None:
        """End the srun or mpiexec tasks that are still waiting to start their ranks."""
        if not self._starts:
            time.sleep(_LINGER_SECONDS)  # A task gives up once it has seen the gate come and go.
        for gate in self._gates:
            os.close(gate)

    def wait_for_tasks(self, count: int, hung_up: threading.Event) -> None:
        """Called by a node's agent: wait for `count` of that node's own tasks, or a CLI hang-up."""
        with self._arrival:
            while len(self._waiting) < count and not hung_up.is_set():
                self._arrival.wait(_LINGER_SECONDS)

    def release_ranks(self, may_return: bool = False) -> None:
        """Let every waiting task start its rank. If they `may_return`, they get another gate."""
        gate = self._gates[-1]
        self.are_ranks_running, self._starts = True, self._starts + 1
        if may_return:
            self._gates.append(_make_open_fifo(self.folder / f"gate{self._starts}"))
        if len(self._gates) > 2:
            os.close(self._gates.pop(0))
        self._released, self._waiting = self._waiting, {}
        for rank, pid in self._released.items():
            self.reports.put(_TaskReport("task", rank, pid))
        os.write(gate, b"\n" * len(self._released))

    def wait_for_return(self) -> bool:
        """Return whether all tasks come back to the gate, now that their ranks have ended."""
        deadline = time.monotonic() + _RETURN_SECONDS
        with self._arrival:
            while all(map(processes.is_alive, self._released.values())):
                if self._waiting == self._released:
                    return True
                if time.monotonic() > deadline:
                    break
                self._arrival.wait(_POLL_SECONDS)
        return False

    def forget_reports(self) -> None:
        """Begin a new queue of reports, which the last attempt's timers cannot reach."""
        self.reports = queue.SimpleQueue()

    def report_job_state(self, number: int) -> None:
        """Have the ranks stopped, continued or killed, since the scheduler did so to the job."""
        self.reports.put(_TaskReport("job", 0, number))

    def forward_slurm_signals(self, pipe: int, client: ControlClient) -> None:
        """Pass on the signals that Slurm sends to the first task: to the ranks, or else the CLI."""
        while data := os.read(pipe, 1):
            are_running = self.are_ranks_running
            # A warning waits for the ranks too, since the CLI may already have let them start.
            if are_running or data[0] not in ENDING_SIGNALS:
                self.reports.put(_TaskReport("signal", 0, data[0]))
            if not are_running:
                client.send(messages.NodeSignalled(data[0], is_schedulers=True))

    def _read_reports(self, descriptor: int) -> None:
        for line in os.fdopen(descriptor, "rb"):
            kind, rank, value = line.split()
            if kind == b"waits":
                with self._arrival:
                    self._waiting[int(rank)] = int(value)
                    self._arrival.notify()
            else:
                self.reports.put(_TaskReport(kind.decode(), int(rank), int(value)))


def _make_open_fifo(path: Path) -> int:
    """The pipe appears only once it is open, since to a task a closed one means no agent."""
    draft = path.with_suffix(".new")
    os.mkfifo(draft)
    descriptor = os.open(draft, os.O_RDWR)
    draft.rename(path)
    return descriptor


class SignalDeduplicator:
    """Tells a new signal from a second copy of the last, which would interrupt the ranks' handler.

    A signal can reach a node by three routes: to every process, to Slurm's task, and from the CLI.
    """

    def __init__(self) -> None:
        self._last: dict[int, tuple[str, float]] = {}

    def record_delivery(self, number: int, route: str, now: float) -> None:
        """Record that the ranks got a signal, and how: directly, from Slurm or from ezpz's CLI."""
        self._last[number] = (route, now)

    def is_new(self, number: int, route: str, now: float) -> bool:
        """Return whether the ranks should be sent this signal, and if so record that they were."""
        if number in self._last:
            first_route, first_time = self._last[number]
            # Schedulers repeat SIGTERM while they end a job, and its meaning does not change.
            if number == signal.SIGTERM:
                return False
            if route != first_route and now - first_time < _SAME_SIGNAL_SECONDS:
                return False
        self.record_delivery(number, route, now)
        return True


class RankRunner:
    """Starts a node's ranks, passes signals to them, reports their exits and cleans up after them.

    Other threads only queue work for the one that is in `run`.
    """

    def __init__(
        self,
        job: messages.PrepareJob,
        gate: RankStartBarrier,
        entry: ContainerEntry,
        inbox: AgentInbox,
        relay: OutputRelay | None,
        stdin: InputRelay | None,
    ) -> None:
        self._folder, self._job, self._gate, self._entry = gate.folder, job, gate, entry
        self._client, self._inbox, self._relay, self._stdin = inbox.client, inbox, relay, stdin
        self._marker, self._work = processes.run_env_marker(gate.folder), gate.reports
        self._running = set(range(job.tasks))
        self._task_pids: dict[int, int] = {}
        self._rank_pids: dict[int, int] = {}
        self._ending_signal = 0
        self._has_failed = False
        self._signalled: set[int] = set()
        self._deduplicator = SignalDeduplicator()
        self._is_in_vm = False
        """Whether the programs' pids are those of an engine's virtual machine."""
        self._notices: dict[int, signals.WarningSignalPlanner] = {}
        """The latest warning of each kind, by its signal. 0 is the one before the wall time."""
        self._grace_ends: float | None = None
        """Set by the first ending signal from outside."""
        self._monitor: RankMonitor | None = None
        self._requests: queue.SimpleQueue[messages.Message | None] = queue.SimpleQueue()
        self.has_left_nothing = True
        """After `run`: whether all processes have ended, other than torch's shm manager."""
        self.has_left_shm_manager = False
        self.on_ending_signal: Callable[[], None] = lambda: None
        """Called for each signal from outside that ends the job."""

    def run(
        self, env: Mapping[str, str], attached: threading.Event, on_success: Callable[[], None]
    ) -> None:
        """Start the ranks, and return when all their processes have ended.

        `attached` is set once the scheduler `job.untracked_by` can tell this node of the job's end.
        `on_success` runs before the CLI hears of the last rank's exit, and so before the job ends.
        """
        self._on_success, self._is_first_node = on_success, env["GROUP_RANK"] == "0"
        self._attached = attached
        handlers = {one: signal.signal(one, self._on_own_signal) for one in processes.JOB_SIGNALS}
        if self._job.look_seconds:
            printed = self._relay.printed if self._relay else [0] * self._job.tasks
            tasks, node = TaskView(self._running_tasks, printed), int(env["GROUP_RANK"])
            self._monitor = RankMonitor(self._folder, self._job, node, tasks, self._client.send)
        self._gate.release_ranks(may_return=self._job.may_retry)
        first = subprocess.Popen(
            ["/bin/sh", str(self._folder / "rank")],
            stdin=self._stdin.pipe if self._stdin else None,
            close_fds=False,  # The launcher's MPI descriptor must reach the rank.
        )
        with processes.without_cpu_binding():
            start_daemon_thread(lambda: self._work.put(_TaskReport("exit", 0, first.wait())))
            start_daemon_thread(self._serve_messages)
            if self._monitor:
                start_daemon_thread(self._monitor.run)
            self._wait_for_ranks()
            self._end_leftovers()
        if self._monitor:
            self._monitor.stop()
        if self._relay:
            self._relay.finish()
        self._gate.are_ranks_running = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while self._work_once(0):  # The CLI must hear of a signal that has only just come.
            pass

    def next_request(self) -> messages.Message | None:
        """After `run`, wait for the CLI's `PrepareJob` or `EndJob`. Return None if it is gone."""
        request = self._requests.get()
        if self._stdin:
            self._stdin.close()
        return request

    def _serve_messages(self) -> None:
        for message in iter(self._inbox.next_message, None):
            match message:
                case messages.PrepareJob():
                    self._requests.put(message)
                    return
                case messages.EndJob():
                    self._requests.put(message)
                case messages.AckRankOutput(size) if self._relay:
                    self._relay.grow_send_window(size)
                case messages.SignalRanks(number, is_echo=True):
                    self._note_outside_signal(number, self._job.grace)
                    self._later(ECHO_WAIT_SECONDS, partial(self._signal_if_new, number, "cli"))
                case messages.SignalRanks(number, follows_failure=True):
                    self._work.put(partial(self._end_after_failure, number))
                case messages.SignalRanks(number):
                    self._work.put(partial(self._signal, number))
                case messages.WarnOfWalltime():
                    self._work.put(partial(self._notify, 0))
                case messages.SendHeldWarningSignal(number):
                    self._work.put(partial(self._release_notice, number))
                case messages.CollectStacks():
                    start_daemon_thread(self._send_stacks)
                case _ if self._stdin:
                    self._stdin.handle(message)
        self._on_cli_gone()

    def _on_cli_gone(self) -> None:
        self._requests.put(None)
        if self._relay:
            self._relay.grow_send_window(math.inf)
        if self._stdin:
            self._stdin.released.set()
        if self._job.untracked_by and not self._attached.is_set():
            grace = 0.0  # The job may be over, and nothing else would end the ranks.
        elif self._grace_ends is not None:  # The ranks may be saving their work.
            grace = self._grace_ends - time.monotonic()
        else:
            grace = _GRACE_SECONDS
            if not self._ending_signal:
                self._work.put(partial(self._signal, signal.SIGTERM))
        self._later(grace, partial(self._signal, signal.SIGKILL))

    def _running_tasks(self) -> dict[int, int]:
        """Return the first process of each running task's command."""
        pids = {task: pid for task, pid in dict(self._rank_pids).items() if task in self._running}
        for task, client in pids.items() if self._entry.is_remote else ():
            with contextlib.suppress(OSError, ValueError):
                pids[task] = int((self._folder / f"{client}.pid").read_text())
        return pids

    def _send_stacks(self) -> None:
        sampled = self._monitor.stacks() if self._monitor else {}
        # A signal interrupts some system calls, so only those whose stack is not known get one.
        unsampled = {rank for rank, stack in sampled.items() if not stack}
        if unsampled or len(sampled) < len(self._running):
            known = sampled.keys() - unsampled
            sampled |= stacks.collect_stacks(self._folder, known, self._ask_for_stacks)
        self._client.send(stacks.group_ranks_by_stack(sampled))

    def _ask_for_stacks(self, pids: set[int]) -> None:
        self._send(pids & self._family(), signal.SIGURG)

    def _later(self, seconds: float, work: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, self._work.put, [work])
        timer.daemon = True
        timer.start()

    def _work_once(self, timeout: float) -> bool:
        try:
            work = self._work.get(timeout=timeout)
        except queue.Empty:
            return False
        match work:
            case _TaskReport("task", rank, pid):
                self._task_pids[rank] = pid
            case _TaskReport("rank", rank, pid):
                self._rank_pids[rank] = pid
                if self._ending_signal:
                    processes.send_signal([pid], self._ending_signal)
            case _TaskReport("exit", rank, returncode):
                self._on_rank_exit(rank, processes.shell_exit_status(returncode))
            case _TaskReport("signal", _, number):
                self._note_outside_signal(number, self._job.scheduler_grace)
                self._client.send(messages.NodeSignalled(number, is_schedulers=True))
                self._later(_TASK_WAIT_SECONDS, partial(self._signal_if_new, number, "task"))
            case _TaskReport("job", _, number):
                self._signal(number)
                if number == signal.SIGKILL:
                    # The CLI's own SIGKILL may come later, and it would record a rank's crash.
                    time.sleep(_JOB_KILL_SECONDS)
            case _ if callable(work):
                work()
        return True

    def _wait_for_ranks(self) -> None:
        vanished: set[int] = set()
        while self._running:
            if self._work_once(0.5):
                continue
            # A dead task counts only in the next round, so that its report has had time to arrive.
            for rank in vanished:
                self._on_rank_exit(rank, 128 + signal.SIGKILL)
            tasks = self._task_pids.items()
            vanished = {rank for rank, pid in tasks if not processes.is_alive(pid)}

    def _on_rank_exit(self, rank: int, status: int) -> None:
        if rank not in self._running:
            return
        self._running.remove(rank)
        self._has_failed |= status != 0
        self._report_unseen_signal()
        if not (self._running or self._has_failed or self._ending_signal):
            self._on_success()
        if self._monitor:
            self._monitor.report_before_exit(rank)
        error = uncaught_exception(self._folder, rank) if status else ""
        if self._relay:
            self._relay.end_rank(rank, status, error)
        else:  # A lone rank keeps the terminal, so nothing is known of its stderr.
            self._client.send(messages.RanksExited([rank], status, error))

    def _report_unseen_signal(self) -> None:
        """Tell the CLI of a signal that went straight to a rank, if that ended the training."""
        for note in self._folder.glob(f"{UNFINISHED_PREFIX}*"):
            with contextlib.suppress(OSError, ValueError):
                number = int(note.read_text())
                note.unlink()
                if not (self._ending_signal or self._signalled or self._notices):
                    self._client.send(messages.WarningSignalStatus(number, [number]))

    def _end_leftovers(self) -> None:
        """A program that outlives its wrapper shell keeps its grace, and helpers get a moment."""
        if not self._family():
            return
        self._wait_while(lambda: self._leftovers() & self._signalled, math.inf)
        if not self._ending_signal:
            self._wait_while(self._leftovers, _HELPERS_SECONDS)
        processes.send_signal(self._leftovers(), signal.SIGTERM)
        self._wait_while(self._leftovers, _GRACE_SECONDS)
        deadline = time.monotonic() + _HELPERS_SECONDS
        while (left := self._leftovers()) and time.monotonic() < deadline:
            processes.send_signal(left, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        self.has_left_nothing, self.has_left_shm_manager = not left, bool(self._family() - left)

    def _leftovers(self) -> set[int]:
        return _without_shm_manager(self._family())

    def _family(self) -> set[int]:
        return processes.process_tree((), self._marker)

    def _wait_while(self, are_left: Callable[[], set[int]], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._ending_signal != signal.SIGKILL and time.monotonic() < deadline and are_left():
            self._work_once(_POLL_SECONDS)

    def _on_own_signal(self, number: int, _: object) -> None:
        # This cannot wait in the queue, where the CLI's copy of the signal may be ahead of it.
        self._deduplicator.record_delivery(number, "process", time.monotonic())
        self._note_outside_signal(number, self._job.grace)
        self._work.put(partial(self._client.send, messages.NodeSignalled(number)))
        # The ranks have the signal too, unless they are the engine's children and not the job's.
        self._work.put(partial(self._signal, number, is_delivered=not self._entry.is_remote))

    def _note_outside_signal(self, number: int, grace: float) -> None:
        if number in ENDING_SIGNALS:
            ends = time.monotonic() + ECHO_WAIT_SECONDS + grace
            if not self._grace_ends and self._job.metrics_note and self._is_first_node:
                self._work.put(partial(self._record_signal, number))
            self._grace_ends = max(self._grace_ends or ends, ends)
            self._work.put(self.on_ending_signal)

    def _record_signal(self, number: int) -> None:
        """The scheduler may kill the CLI before it can record the outcome, so the node does."""
        target = Path(self._job.metrics_note).with_suffix(SIGNAL_SUFFIX)
        with contextlib.suppress(OSError), atomic_write_private(target) as file:
            file.write_text(signal.Signals(number).name)

    def _signal_if_new(self, number: int, route: str) -> None:
        if self._deduplicator.is_new(number, route, time.monotonic()):
            self._signal(number)

    def _signal(self, number: int, is_delivered: bool = False) -> None:
        if number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT):
            pids = _without_shm_manager(processes.process_tree(self._live_pids(), self._marker))
        elif number in ENDING_SIGNALS:
            pids = {pid for root in self._roots() for pid in signals.pids_to_signal_on_stop(root)}
        else:
            self._notify(number, is_delivered)
            return
        if not is_delivered:
            self._send(pids, number)
        if number in (*ENDING_SIGNALS, signal.SIGKILL) and self._ending_signal != signal.SIGKILL:
            self._ending_signal = number
            self._signalled |= pids

    def _end_after_failure(self, number: int) -> None:
        """Signal the ranks, but kill those that have said that they cannot save alone."""
        tasks, job = self._running_tasks(), self._job
        marks = [self._folder / f"{RESUMABLE_PREFIX}{rank}" for rank in range(job.per_node)]
        marked = [mark.exists() for mark in marks]
        is_nested = job.tasks < job.per_node
        done = [task for task in tasks if (all(marked) if is_nested else marked[task])]
        if any(marked) and len(done) == len(self._running):
            number = signal.SIGKILL
        elif done:
            roots = self._family().intersection(tasks[task] for task in done)
            processes.send_signal(
                _without_shm_manager(processes.process_tree(roots)), signal.SIGKILL
            )
        self._signal(number)

    def _live_pids(self) -> list[int]:
        return [self._rank_pids[rank] for rank in self._running if rank in self._rank_pids]

    def _roots(self) -> list[int]:
        """Return the first process of each rank's command."""
        return (
            processes.topmost_marked_pids(self._marker)
            if self._entry.is_remote
            else self._live_pids()
        )

    def _notify(self, number: int, is_delivered: bool = False) -> None:
        if is_delivered:
            self._client.send(messages.WarningSignalStatus(number, [number]))
            self._signalled |= {program.pid for program in self._find_programs()}
            return
        self._notices[number] = signals.WarningSignalPlanner(number, self._job.warn_signal)
        self._poll_notice(self._notices[number], None, _FIRST_POLL_SECONDS)

    def _release_notice(self, number: int) -> None:
        if notice := self._notices.get(number):
            due, report = notice.release_held()
            self._client.send(report)
            self._deliver(due)

    def _poll_notice(
        self,
        notice: signals.WarningSignalPlanner,
        reported: messages.WarningSignalStatus | None,
        pause: float,
    ) -> None:
        """Deliver a warning now, and again later for as long as it is the latest of its kind."""
        if self._notices[notice.number] is not notice or (reported and self._ending_signal):
            return
        ranks = self._job.per_node - (self._job.tasks - len(self._running))
        due, report = notice.signals_to_send(self._find_programs(), ranks)
        if report != reported:  # This goes first, or a rank's exit could overtake it.
            self._client.send(report)
        self._deliver(due)
        is_waiting = report.held or report.unready
        # The wall time's warning also goes to a program that a script starts later.
        if is_waiting or not notice.number:
            pause = pause if is_waiting else _LAST_POLL_SECONDS
            longer = min(pause * _SLOWING, _LAST_POLL_SECONDS)
            self._later(pause, partial(self._poll_notice, notice, report, longer))

    def _deliver(self, due: Sequence[signals.SignalToSend]) -> None:
        for number in {one.number for one in due}:
            pids = [one.pid for one in due if one.number == number]
            if self._is_in_vm:
                self._send_in_vm(pids, number)
            else:
                processes.send_signal(pids, number)
                self._signalled.update(pids)

    def _find_programs(self) -> list[signals.RankProgram]:
        roots, notes = self._roots(), signals.read_signal_handlers(self._folder)
        self._is_in_vm = self._entry.is_remote and not roots
        if self._is_in_vm:
            return signals.rank_programs_without_proc(self._roots_in_vm(), notes)
        if not Path("/proc/self").exists():
            notes = {pid: note for pid, note in notes.items() if processes.is_alive(pid)}
            return signals.rank_programs_without_proc(roots, notes)
        tree = signals.ProcessTree(notes)
        return [program for root in roots for program in tree.programs(root)]

    def _send(self, pids: set[int], number: int) -> None:
        if pids or not self._entry.is_remote:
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
        run_command([*self._entry.argv, "/bin/sh", "-c", script, "sh", *map(str, pids)])


def end_shm_manager(folder: Path) -> None:
    """Give torch's shared-memory manager its time to clean up after the ranks, and then end it."""
    marker, deadline = processes.run_env_marker(folder), time.monotonic() + _HELPERS_SECONDS
    while processes.process_tree((), marker) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    processes.kill_marked_processes(marker)


def _without_shm_manager(pids: set[int]) -> set[int]:
    if not pids:
        return pids
    table = processes.process_table()
    return pids - {process.pid for process in table.values() if process.name == _SHM_MANAGER}
