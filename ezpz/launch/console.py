"""Sends the user's standard input to the first node, a block at a time.

Given it directly, Hydra aborts on a large input, and srun copies it to every task.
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
from typing import BinaryIO, NamedTuple, Self

from ezpz.common.output import format_log_line, is_level_shown, print_log_line
from ezpz.common.processes import start_daemon_thread
from ezpz.control.events import OutputFailed, SendToNodes
from ezpz.control.messages import OutputCredit, RankOutput, RelayOutput, StdinData
from ezpz.control.server import ControlServer
from ezpz.launch.stderr_dedup import StderrDeduplicator
from ezpz.node.output_folding import LineFilter, label_lines

# MERGED ezpz.launch.output.log_file
# A launch's log file, which neither ends the job nor loses lines when its disk fills up.

_MOST_WAITING = 32 << 20


class LogFile:
    """Appends to an unbuffered file. What the disk refuses waits in memory for the next write."""

    def __init__(self, file: BinaryIO, warn: Callable[[str], None]) -> None:
        self.name = file.name
        self._file, self._warn = file, warn
        self._waiting = bytearray()
        self._dropped = 0
        self._is_failing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self._catch_up():
                lost = len(self._waiting) + self._dropped
                self._warn(f"{self.name} lacks its last {lost:,} bytes. Check its disk.")

    def write(self, data: bytes) -> None:
        if self._file.closed:  # After Ctrl-C, the console's thread may outlast the launch.
            return
        if self._is_failing and not self._catch_up() and len(self._waiting) >= _MOST_WAITING:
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


# MERGED ezpz.launch.output.voice
# What ezpz itself says: on stderr, which leaves stdout to the program, and in the logs.


class LaunchLog(NamedTuple):
    logs: Sequence[LogFile] = ()
    capture: Callable[[int, str], None] | None = None
    """Takes the ranks' output in place of streams 1 and 2, and as stream 0 the job's warnings."""
    own: Callable[[str], None] | None = None
    """Takes what `say` would write."""

    def say(self, text: str, level: str = "I") -> None:
        """Between attempts. During one, the console does the writing."""
        if self.own:
            if is_level_shown(level):
                self.own(text)
            return
        print_log_line(text, level)
        self.log(text)

    def log(self, text: str) -> None:
        for log in self.logs:
            log.write(f"[ezpz] {text}\n".encode(errors="replace"))


# MERGED ezpz.launch.output.console
# Stands between the job and the user's stdout and stderr, and writes the logs.
#
# The ranks' output comes over the control connection, so it outlives the launcher. Given the user's
# streams directly, srun runs on when its reader is gone, and Open MPI crashes then.

_BLOCK = 1 << 16
_BATCH_BYTES = 1 << 17
_DRAIN_SECONDS = 1
_IMPATIENT_SECONDS = 3
_COUNT_SECONDS = 0.5
_LAUNCHER = 0


class JobConsole:
    """One thread does all the writing, so a reader as slow as a pager delays no signal."""

    def __init__(
        self, rules: RelayOutput | None, nodes: int, per_node: int, voice: LaunchLog
    ) -> None:
        """With no rules, the job is one rank on this machine, which keeps the terminal."""
        self._pipes = {sink: os.pipe() for sink in (1, 2)} if rules else {}
        self._rules = rules or RelayOutput()
        self._transcript = StderrDeduplicator(nodes, per_node, self._rules.interval)
        self._sieve = LineFilter(self._rules.unwanted)
        self._logs = voice.logs
        self._capture = voice.capture
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: list[threading.Thread] = []
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._batch: list[tuple[int, RankOutput]] = []
        self._batch_bytes = self._batches_queued = self._batches_written = 0
        self._owed: collections.Counter[int] = collections.Counter()
        self._closed: set[int] = set()
        self.failure: OSError | None = None

    @property
    def launcher_streams(self) -> list[int | None]:
        return [self._pipes[sink][1] if self._pipes else None for sink in (1, 2)]

    @property
    def is_behind(self) -> bool:
        return self._batches_written < self._batches_queued

    def start(self, hub: ControlServer) -> None:
        self._hub = hub
        self._writer.start()
        for sink, (source, launchers_end) in self._pipes.items():
            os.close(launchers_end)
            reader = threading.Thread(target=self._read_launcher, args=(source, sink), daemon=True)
            self._readers.append(reader)
            reader.start()

    def show(self, node: int, output: RankOutput) -> None:
        """It is written after the next `flush`."""
        self._batch.append((node, output))
        self._batch_bytes += output.size
        if self._batch_bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._batch:
            self._batches_queued += 1
            self._work.put(partial(self._write_batch, self._batch))
            self._batch, self._batch_bytes = [], 0

    def say(self, text: str, level: str = "I", details: str = "") -> None:
        self.flush()
        self._work.put(partial(self._write_own, text, level, details))

    def show_hidden(self, lines: bytes | None) -> None:
        """Show the last lines that filters took from a failed rank, or with None the launcher."""
        self.flush()
        self._work.put(lambda: self._write(2, lines or self._sieve.take_hidden(_LAUNCHER)))

    def finish(self, has_started: bool, is_impatient: bool) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            reader.join(max(0, deadline - time.monotonic()))
        self.flush()
        if not has_started:
            self.show_hidden(None)
        if self._writer.is_alive():
            self._work.put(None)
            self._writer.join(_IMPATIENT_SECONDS if is_impatient else None)

    def _read_launcher(self, source: int, sink: int) -> None:
        with open(source, "rb") as lines:
            while line := lines.readline(_BLOCK):
                self._work.put(partial(self._write_launchers, sink, line))

    # All below runs in the writer's thread.

    def _write_all(self) -> None:
        next_count = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if not (work := self._work.get(timeout=_COUNT_SECONDS)):
                    break
                work()
                del work
            if self._hub.now >= next_count:
                self._write_counts(self._hub.now)
                next_count = self._hub.now + _COUNT_SECONDS
        self._write_counts(math.inf)

    def _write_counts(self, now: float) -> None:
        lines = "".join(map(format_log_line, self._transcript.counts(now)))
        self._write(2, lines.encode(errors="replace"))

    def _write_batch(self, batch: list[tuple[int, RankOutput]]) -> None:
        fold, now = self._transcript.fold, self._hub.now
        self._log_batch([output for _, output in batch])
        self._write(1, b"".join([output.stdout for _, output in batch]))
        self._write(2, b"".join([fold(node, one.stderr, now) for node, one in batch if one.stderr]))
        credits = []
        for node, output in batch:
            self._owed[node] += output.size
            if self._owed[node] >= self._rules.portion:
                credits.append(SendToNodes([node], [OutputCredit(self._owed.pop(node))]))
        self._batches_written += 1
        if credits:
            self._hub.post(*credits)

    def _log_batch(self, outputs: list[RankOutput]) -> None:
        for is_compressed, alike in itertools.groupby(outputs, lambda one: one.log_is_compressed):
            if is_compressed:
                for output in alike:
                    self._log(zlib.decompress(output.log, bufsize=_BLOCK))
            else:
                self._log(b"".join([output.log for output in alike]))

    def _write_launchers(self, sink: int, line: bytes) -> None:
        self._log(label_lines("launcher", line))
        self._write(sink, self._sieve.filter_lines(_LAUNCHER, line, is_stderr=sink == 2))

    def _write_own(self, text: str, level: str, details: str) -> None:
        if self._capture:
            if level != "D":
                self._capture(0, f"{text}\n{details}")
            return
        self._log(label_lines("ezpz", f"{text}\n{details}".encode(errors="replace")))
        if is_level_shown(level):
            self._write(2, (format_log_line(text, level) + details).encode(errors="replace"))

    def _log(self, data: bytes) -> None:
        for log in self._logs:
            log.write(data)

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
            self.failure = self.failure or error
            self._hub.post(OutputFailed(error))


# MERGED ezpz.launch.running.stdin
# Sends the user's standard input to the first node, a block at a time.
#
# Given it directly, Hydra aborts on a large input, and srun copies it to every task.

_STDIN_BLOCK = 1 << 16
_LOOK_SECONDS = 0.1


def may_read_stdin() -> bool:
    """A background job must leave the terminal's keys to the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


class StdinForwarder:
    def __init__(self) -> None:
        self._may_send = threading.Semaphore()
        self._is_over = False

    def start(self, hub: ControlServer, has_input: bool) -> None:
        if has_input:
            start_daemon_thread(self._send_all, hub)
        else:
            hub.send(SendToNodes([0], [StdinData(b"")]))

    def was_taken(self) -> None:
        self._may_send.release()

    def stop(self) -> None:
        """What is typed next is for the next attempt."""
        self._is_over = True

    def _send_all(self, hub: ControlServer) -> None:
        while self._may_send.acquire() and (data := self._read()) is not None:
            hub.post(SendToNodes([0], [StdinData(data)]))
            if not data:
                return

    def _read(self) -> bytes | None:
        try:
            while not self._is_over:
                if select.select([0], [], [], _LOOK_SECONDS)[0] and not self._is_over:
                    return os.read(0, _STDIN_BLOCK)
        except OSError:
            return b""
        return None
