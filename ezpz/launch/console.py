"""Connects a job to the user's stdin, stdout and stderr, and writes its log files.

The ranks' output comes over the control connection, so it outlives the launcher. Given the user's
streams directly, srun runs on when its reader is gone, and Open MPI crashes then.
"""

import collections
import contextlib
import itertools
import math
import os
import queue
import select
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

from ezpz.common.output import format_log_line, is_log_level_shown, print_log_line
from ezpz.common.processes import start_daemon_thread
from ezpz.control.events import OutputWriteFailed, SendToNodes
from ezpz.control.messages import AckRankOutput, RankOutput, RelayOutput, StdinData
from ezpz.control.server import ControlServer
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.stderr_dedup import StderrDeduplicator
from ezpz.node.output_folding import LineFilter, output_batch_size, prefix_lines

_READ_BYTES = 1 << 16
_BATCH_BYTES = 1 << 17
_MAX_WAITING_BYTES = 32 << 20
_DRAIN_SECONDS, _HURRIED_SECONDS = 1, 3
_COUNT_SECONDS, _BACKLOG_SECONDS, _STDIN_POLL_SECONDS = 0.5, 0.5, 0.1
_LAUNCHER = 0  # The key under which the line filter keeps the launcher's hidden lines.
_log_warning = partial(print_log_line, level="W")


class LogFile(contextlib.AbstractContextManager["LogFile"]):
    """A launch's log file. If its disk is full, lines wait in memory and the job goes on."""

    def __init__(self, file: BinaryIO, warn: Callable[[str], None] = _log_warning) -> None:
        self.name = file.name
        self._file, self._warn = file, warn
        self._waiting = bytearray()
        self._dropped = 0
        self._is_failing = False

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self._catch_up():
                lost = len(self._waiting) + self._dropped
                self._warn(f"{self.name} lacks its last {lost:,} bytes. Check its disk.")

    def write(self, data: bytes) -> None:
        """Append to the log. Once too much is waiting, drop the data and mark the gap later."""
        if self._file.closed:  # After Ctrl-C, the console's thread may outlast the launch.
            return
        if self._is_failing and not self._catch_up() and len(self._waiting) >= _MAX_WAITING_BYTES:
            self._dropped += len(data)
            return
        if self._dropped:  # The disk took only a part, and the gap comes before this.
            self._mark_gap()
        self._waiting += data
        self._catch_up()

    def _mark_gap(self) -> None:
        self._waiting += f"[ezpz] {self._dropped:,} bytes are missing here.\n".encode()
        self._dropped = 0

    def _catch_up(self) -> bool:
        """Write what is waiting, and return whether the disk took it all."""
        try:
            while self._waiting:
                del self._waiting[: self._file.write(self._waiting)]
                if self._dropped and not self._waiting:
                    self._mark_gap()
        except OSError as error:
            if not self._is_failing:
                self._warn(f"{self.name}: {error.strerror}. Its lines wait until there is room.")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing


class LaunchLog(NamedTuple):
    """Where a launch's messages go: to stderr and log files, or in a network test to callbacks."""

    files: Sequence[LogFile] = ()
    capture: Callable[[int, str], None] | None = None
    """Gets the ranks' stdout and stderr as streams 1 and 2, and the job's warnings as stream 0."""
    on_message: Callable[[str], None] | None = None
    """Gets the lines that `say` would print."""

    def say(self, text: str, level: str = "I") -> None:
        """Print and log one of ezpz's own lines. While ranks run, use `JobConsole.say` instead."""
        if not self.on_message:
            print_log_line(text, level)
            self.write_to_files(text)
        elif is_log_level_shown(level):
            self.on_message(text)

    def print_plan_warnings(self, plan: LaunchPlan) -> None:
        """Print and log a launch plan's warnings, and the paths that it binds automatically."""
        for note in plan.notes:
            self.say(note, "W")
        if plan.auto_bind_message:
            self.say(plan.auto_bind_message)

    def write_to_files(self, text: str) -> None:
        """Add one of ezpz's own lines to the log files, without printing it."""
        for file in self.files:
            file.write(f"[ezpz] {text}\n".encode(errors="replace"))


class JobConsole:
    """Writes a running job's output to the user's stdout, stderr and log files.

    One thread does all the writing, so a slow pager delays no signal. With no `relay`, the job is a
    single local rank that keeps the terminal.
    """

    def __init__(
        self, relay: RelayOutput | None, nodes: int, per_node: int, log: LaunchLog
    ) -> None:
        self._pipes = {sink: os.pipe() for sink in (1, 2)} if relay else {}
        self.launcher_streams = [self._pipes[sink][1] if relay else None for sink in (1, 2)]
        """The file descriptors to give the launcher as its stdout and stderr."""
        self._relay = relay or RelayOutput()
        self._new_deduplicator = partial(StderrDeduplicator, nodes, per_node, self._relay.interval)
        self._deduplicator = self._new_deduplicator()
        self._filter = LineFilter(self._relay.unwanted)
        self._files, self._capture = log.files, log.capture
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: list[threading.Thread] = []
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._batch: list[tuple[int, RankOutput]] = []
        self._batch_bytes = 0
        self._queued_at: collections.deque[float] = collections.deque()
        """When each batch that is not yet written was queued."""
        self._unacknowledged: collections.Counter[int] = collections.Counter()
        self._closed: set[int] = set()
        self.write_error: OSError | None = None

    @property
    def has_output_backlog(self) -> bool:
        """Whether some of the ranks' output has been waiting a while for a slow reader."""
        with contextlib.suppress(IndexError):  # The writing thread may take the last at any time.
            return time.monotonic() - self._queued_at[0] > _BACKLOG_SECONDS
        return False

    def start(self, server: ControlServer) -> None:
        """Start the threads that write the job's output and read the launcher's."""
        self._server = server
        self._writer.start()
        for sink, (source, write_end) in self._pipes.items():
            os.close(write_end)
            reader = threading.Thread(target=self._read_launcher, args=(source, sink), daemon=True)
            self._readers.append(reader)
            reader.start()

    def queue_output(self, node: int, output: RankOutput) -> None:
        """Queue a node's output, to be written at the next `flush`."""
        self._batch.append((node, output))
        self._batch_bytes += output.size
        if self._batch_bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Hand the queued output of the ranks to the writing thread."""
        if self._batch:
            self._queued_at.append(time.monotonic())
            self._work.put(partial(self._write_batch, self._batch))
            self._batch, self._batch_bytes = [], 0

    def say(self, text: str, level: str = "I", details: str = "") -> None:
        """Print one of ezpz's own lines, after all the ranks' output that has arrived so far."""
        self.flush()
        self._work.put(partial(self._write_message, text, level, details))

    def show_filtered_lines(self, lines: bytes | None) -> None:
        """Print a failed rank's last lines that `--filter` hid, or with None the launcher's."""
        self.flush()
        self._work.put(lambda: self._write(2, lines or self._filter.pop_dropped_lines(_LAUNCHER)))

    def end_attempt(self, log: LaunchLog) -> threading.Event:
        """Go on with `log` after the ranks' last output. The result is set once that is written."""
        is_written = threading.Event()
        self.flush()
        self._work.put(partial(self._switch_to, log))
        self._work.put(is_written.set)
        return is_written

    def begin_attempt(self, log: LaunchLog) -> None:
        """Write to `log` from now on, as if the launcher had only just been started."""
        self._closed, self.write_error = set(), None
        self._work.put(partial(self._switch_to, log))

    def finish(self, has_started: bool, in_a_hurry: bool) -> None:
        """Write the rest of the job's output. In a hurry, wait only briefly for the reader."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            reader.join(max(0, deadline - time.monotonic()))
        self.flush()
        if not has_started:
            self.show_filtered_lines(None)
        if self._writer.is_alive():
            self._work.put(None)
            self._writer.join(_HURRIED_SECONDS if in_a_hurry else None)

    def _read_launcher(self, source: int, sink: int) -> None:
        with open(source, "rb") as lines:
            while line := lines.readline(_READ_BYTES):
                self._work.put(partial(self._write_launcher_line, sink, line))

    # All below runs in the writer's thread.

    def _write_all(self) -> None:
        next_count = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                work = self._work.get(timeout=_COUNT_SECONDS)
                if not work:
                    break
                work()
                del work  # Free its batch of output now, not after the next wait.
            if self._server.now >= next_count:
                self._write_counts(self._server.now)
                next_count = self._server.now + _COUNT_SECONDS
        self._write_counts(math.inf)

    def _switch_to(self, log: LaunchLog) -> None:
        self._write_counts(math.inf)
        self._files, self._deduplicator = log.files, self._new_deduplicator()
        self._unacknowledged.clear()

    def _write_counts(self, now: float) -> None:
        lines = "".join(map(format_log_line, self._deduplicator.repeat_summaries(now)))
        self._write(2, lines.encode(errors="replace"))

    def _write_batch(self, batch: list[tuple[int, RankOutput]]) -> None:
        fold, now = self._deduplicator.drop_repeats, self._server.now
        self._log_batch([output for _, output in batch])
        self._write(1, b"".join([output.stdout for _, output in batch]))
        self._write(2, b"".join([fold(node, one.stderr, now) for node, one in batch if one.stderr]))
        credits = []
        for node, output in batch:
            self._unacknowledged[node] += output.size
            if self._unacknowledged[node] >= output_batch_size(self._relay):
                credits.append(SendToNodes([node], [AckRankOutput(self._unacknowledged.pop(node))]))
        self._queued_at.popleft()
        if credits:
            self._server.post(*credits)

    def _log_batch(self, outputs: list[RankOutput]) -> None:
        for is_compressed, alike in itertools.groupby(outputs, lambda one: one.log_is_compressed):
            if is_compressed:
                for output in alike:
                    self._log(zlib.decompress(output.log, bufsize=_READ_BYTES))
            else:
                self._log(b"".join([output.log for output in alike]))

    def _write_launcher_line(self, sink: int, line: bytes) -> None:
        self._log(prefix_lines("launcher", line))
        self._write(sink, self._filter.drop_matching(_LAUNCHER, line, is_stderr=sink == 2))

    def _write_message(self, text: str, level: str, details: str) -> None:
        if self._capture:
            if level != "D":
                self._capture(0, f"{text}\n{details}")
            return
        self._log(prefix_lines("ezpz", f"{text}\n{details}".encode(errors="replace")))
        if is_log_level_shown(level):
            self._write(2, (format_log_line(text, level) + details).encode(errors="replace"))

    def _log(self, data: bytes) -> None:
        for file in self._files:
            file.write(data)

    def _write(self, sink: int, data: bytes) -> None:
        if self._capture:
            self._capture(sink, data.decode(errors="replace"))
            return
        rest = memoryview(data)
        try:
            while rest and sink not in self._closed:
                try:
                    rest = rest[os.write(sink, rest) :]
                except BlockingIOError:
                    select.select([], [sink], [])
        except OSError as error:
            self._closed.add(sink)
            self.write_error = self.write_error or error
            self._server.post(OutputWriteFailed(error))


class StdinForwarder:
    """Sends the user's standard input to rank 0's node, one block at a time.

    Given it directly, Hydra aborts on a large input, and srun copies it to every task.
    """

    def __init__(self, is_enabled: bool) -> None:
        self._may_send, self._is_over = threading.Semaphore(), False
        self._reading = threading.Lock()
        self.has_input = is_enabled
        with contextlib.suppress(OSError):  # A background job must leave the keys to the shell.
            self.has_input &= os.tcgetpgrp(0) == os.getpgrp()

    def start(self, server: ControlServer) -> None:
        """Start forwarding stdin in a thread, or tell rank 0's node that there is no input."""
        if self.has_input:
            start_daemon_thread(self._send_all, server)
        else:
            server.send(SendToNodes([0], [StdinData(b"")]))

    def acknowledge(self) -> None:
        """Allow the next block of stdin to be sent, since the node has taken the last."""
        self._may_send.release()

    def stop(self) -> None:
        """Stop reading stdin, so that what is typed next is left for the next attempt."""
        self._is_over = True
        self._may_send.release()
        if self._reading.acquire(timeout=_DRAIN_SECONDS):
            self._reading.release()

    def _send_all(self, server: ControlServer) -> None:
        while self._may_send.acquire():
            self._wait_for_input()
            with self._reading:  # No block may be taken from the next attempt, or be sent to it.
                if self._is_over:
                    return
                try:
                    data = os.read(0, _READ_BYTES)
                except OSError:
                    data = b""
                server.post(SendToNodes([0], [StdinData(data)]))
            if not data:
                return

    def _wait_for_input(self) -> None:
        with contextlib.suppress(OSError):  # The read then fails too.
            while not (self._is_over or select.select([0], [], [], _STDIN_POLL_SECONDS)[0]):
                pass
