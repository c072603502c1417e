"""Stands between the job and the user's stdout and stderr, and writes the logs.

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
from collections.abc import Callable
from functools import partial

from ezpz.control.events import OutputFailed, Send
from ezpz.control.hub import Hub
from ezpz.control.messages import Credit, Output, RelayOutput
from ezpz.launch.output.transcript import Transcript
from ezpz.launch.output.voice import Voice, is_shown, log_line
from ezpz.node.sieve import Sieve
from ezpz.node.streams import labelled

_BLOCK = 1 << 16
_BATCH_BYTES = 1 << 17
_DRAIN_SECONDS = 1
_IMPATIENT_SECONDS = 3
_COUNT_SECONDS = 0.5
_LAUNCHER = 0


class Console:
    """One thread does all the writing, so a reader as slow as a pager delays no signal."""

    def __init__(self, rules: RelayOutput | None, nodes: int, per_node: int, voice: Voice) -> None:
        """With no rules, the job is one rank on this machine, which keeps the terminal."""
        self._pipes = {sink: os.pipe() for sink in (1, 2)} if rules else {}
        self._rules = rules or RelayOutput()
        self._transcript = Transcript(nodes, per_node, self._rules.interval)
        self._sieve = Sieve(self._rules.unwanted)
        self._logs = voice.logs
        self._capture = voice.capture
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: list[threading.Thread] = []
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._batch: list[tuple[int, Output]] = []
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

    def start(self, hub: Hub) -> None:
        self._hub = hub
        self._writer.start()
        for sink, (source, launchers_end) in self._pipes.items():
            os.close(launchers_end)
            reader = threading.Thread(target=self._read_launcher, args=(source, sink), daemon=True)
            self._readers.append(reader)
            reader.start()

    def show(self, node: int, output: Output) -> None:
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
        lines = "".join(map(log_line, self._transcript.counts(now)))
        self._write(2, lines.encode(errors="replace"))

    def _write_batch(self, batch: list[tuple[int, Output]]) -> None:
        fold, now = self._transcript.fold, self._hub.now
        self._log_batch([output for _, output in batch])
        self._write(1, b"".join([output.stdout for _, output in batch]))
        self._write(2, b"".join([fold(node, one.stderr, now) for node, one in batch if one.stderr]))
        credits = []
        for node, output in batch:
            self._owed[node] += output.size
            if self._owed[node] >= self._rules.portion:
                credits.append(Send([node], [Credit(self._owed.pop(node))]))
        self._batches_written += 1
        if credits:
            self._hub.post(*credits)

    def _log_batch(self, outputs: list[Output]) -> None:
        for is_compressed, alike in itertools.groupby(outputs, lambda one: one.log_is_compressed):
            if is_compressed:
                for output in alike:
                    self._log(zlib.decompress(output.log, bufsize=_BLOCK))
            else:
                self._log(b"".join([output.log for output in alike]))

    def _write_launchers(self, sink: int, line: bytes) -> None:
        self._log(labelled("launcher", line))
        self._write(sink, self._sieve.sift(_LAUNCHER, line, is_stderr=sink == 2))

    def _write_own(self, text: str, level: str, details: str) -> None:
        if self._capture:
            if level != "D":
                self._capture(0, f"{text}\n{details}")
            return
        self._log(labelled("ezpz", f"{text}\n{details}".encode(errors="replace")))
        if is_shown(level):
            self._write(2, (log_line(text, level) + details).encode(errors="replace"))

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
