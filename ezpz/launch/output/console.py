"""Stands between the job and the user's stdin, stdout and stderr.

The ranks' output comes over the control connection, so it outlives the launcher. Given the user's
streams directly, Hydra aborts on a large input, srun copies input to every task and runs on when
its reader is gone, and Open MPI crashes then.
"""

import collections
import contextlib
import os
import queue
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ezpz.control.hub import Hub, Input, OutputFailed, Written
from ezpz.control.link import in_background
from ezpz.launch.output.transcript import LAUNCHER, Transcript, as_wire_text

_BLOCK = 1 << 16
_MAX_BYTES_ON_THEIR_WAY = 32 << 20
_DRAIN_SECONDS = 1
_IMPATIENT_SECONDS = 3
_COUNT_SECONDS = 0.5


def log_line(text: str, level: str = "I") -> str:
    return f"[{time.strftime('%Y-%m-%d %H:%M:%S')}][{level}][ezpz/launch] {text}\n"


class Console:
    """One thread does all the writing, so a reader as slow as a pager delays no signal."""

    def __init__(
        self,
        transcript: Transcript,
        is_direct: bool,
        capture: Callable[[int, str], None] | None,
        launcher_shows_output: bool,
    ) -> None:
        """A lone rank on this machine `is_direct`: it keeps the terminal. `capture` takes the
        ranks' output in place of the user's streams, and as stream 0 what ezpz says."""
        self.transcript, self._capture = transcript, capture
        self._launcher_shows_output = launcher_shows_output
        self._pipes = {} if is_direct else {sink: os.pipe() for sink in (1, 2)}
        share = _MAX_BYTES_ON_THEIR_WAY // len(transcript.hosts)
        self.window = 0 if is_direct else min(max(share, 1 << 13), 1 << 20)
        self._has_input = not capture and _may_read_stdin()
        self._may_send = threading.Semaphore()
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: list[threading.Thread] = []
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._owed: collections.Counter[int] = collections.Counter()
        self._closed: set[int] = set()
        self.is_writing = False
        self.last_output = time.monotonic()
        self.failure: OSError | None = None

    @property
    def stdio(self) -> list[int | None]:
        if not self._pipes:
            return [None if self._has_input else subprocess.DEVNULL, None, None]
        return [subprocess.DEVNULL, self._pipes[1][1], self._pipes[2][1]]

    @property
    def carries_input(self) -> bool:
        return bool(self._pipes) and self._has_input

    def start_output(self, hub: Hub) -> None:
        self._hub = hub
        self._writer.start()
        for sink, (source, launchers_end) in self._pipes.items():
            os.close(launchers_end)
            self._readers.append(
                threading.Thread(target=self._read, args=(source, sink), daemon=True)
            )
            self._readers[-1].start()

    def _read(self, source: int, sink: int) -> None:
        with open(source, encoding="latin-1", newline="\n") as lines:
            for line in iter(partial(lines.readline, _BLOCK), ""):
                self._work.put(partial(self._show, LAUNCHER, sink, line, False))

    def relay(
        self, node: int, first_rank: int, pieces: Sequence[tuple[int, int, str, bool]]
    ) -> None:
        def show() -> None:
            for local_rank, sink, text, is_traceback in pieces:
                self._show(first_rank + local_rank, sink, text, is_traceback)
                self._owed[node] += len(text)
            if self._owed[node] >= self.window // 2:
                self._hub.post(Written(node, self._owed.pop(node)))

        self.last_output = time.monotonic()
        self._work.put(show)

    def say(self, text: str, level: str = "I", details: str = "") -> None:
        def show() -> None:
            if self._capture:
                return self._capture(0, f"{text}\n{details}")
            self.transcript.log("ezpz", as_wire_text(f"{text}\n{details}"))
            self._write(2, as_wire_text(log_line(text, level) + details))

        self._work.put(show)

    def show_last_words(self, rank: int) -> None:
        self._work.put(lambda: self._write(2, self.transcript.last_words(rank)))

    def _show(self, rank: int, sink: int, text: str, is_traceback: bool) -> None:
        if rank == LAUNCHER or not self._launcher_shows_output:
            self._write(sink, self.transcript.take(rank, sink, text, is_traceback))
        else:
            self.transcript.note(rank, text, is_traceback)

    def _write_all(self) -> None:
        next_count = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if not (work := self._work.get(timeout=_COUNT_SECONDS)):
                    break
                work()
            if time.monotonic() > next_count:
                self._write_counts(is_final=False)
                next_count = time.monotonic() + _COUNT_SECONDS
        self._write_counts(is_final=True)

    def _write_counts(self, is_final: bool) -> None:
        for line in self.transcript.counts(is_final):
            self._write(2, as_wire_text(log_line(line)))
        if error := self.transcript.log_failure:
            self.transcript.log_failure = None
            self._write(2, log_line(f"The log ends here: {error.strerror}. Check its disk.", "W"))

    def _write(self, sink: int, text: str) -> None:
        data = text.encode("latin-1")
        if self._capture:
            return self._capture(sink, data.decode(errors="replace"))
        self.is_writing = True
        try:
            while data and sink not in self._closed:
                select.select([], [sink], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(sink, data) :]
        except OSError as error:
            self._closed.add(sink)
            self.failure = self.failure or error
            self._hub.post(OutputFailed(error))
        self.is_writing = False

    def finish(self, has_started: bool, is_impatient: bool) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            reader.join(max(0, deadline - time.monotonic()))
        if not has_started:
            self.show_last_words(LAUNCHER)
        if self._writer.is_alive():
            self._work.put(None)
            self._writer.join(_IMPATIENT_SECONDS if is_impatient else None)

    def start_input(self) -> None:
        if self.carries_input:
            in_background(self._read_input)

    def _read_input(self) -> None:
        data = b"start"
        while data and self._may_send.acquire():
            try:
                while not select.select([0], [], [], _COUNT_SECONDS)[0]:
                    if not self._writer.is_alive():  # What is typed next is for the next attempt.
                        return
                data = os.read(0, _BLOCK)
            except OSError:
                data = b""
            self._hub.post(Input(data))

    def input_was_taken(self) -> None:
        self._may_send.release()


def _may_read_stdin() -> bool:
    """A background job must leave the terminal's keys to the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
