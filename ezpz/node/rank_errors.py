"""Reads why a rank failed: from its Python's uncaught exception, or from the end of its stderr."""

import contextlib
import itertools
import re
import time
from pathlib import Path

from ezpz.node.hook import py_hook_folder

TAIL_BYTES = 1 << 16
"""How much of a rank's stderr to keep: a dozen workers' tracebacks, and torchrun's report."""

# An earlier traceback was handled, and did not end the rank.
_RECENT_BYTES, _RECENT_SECONDS = 8192, 60
_CHILD_FAILED = "subprocess.CalledProcessError"
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Interrupt)\b")
_FATAL = re.compile(r"(fatal|error)\b", re.IGNORECASE)
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited"
    r"|DistNetworkError|ncclRemoteError|skipped it: failed or ended first"
)
_PEER_IS_LATE = re.compile(
    r"collective operation timeout|Timed out waiting \d+ms for (recv|send)"
    r"|skipped it: did not call it within"
)
_CPP_FRAME = re.compile(r"^(frame #\d+: |Exception raised from ).*", re.MULTILINE)
# How an exception in a C++ thread, such as NCCL's watchdog, ends a process.
_UNCAUGHT = re.compile(
    r"^  what\(\): +(?:.* thread terminated with exception: )?(.+)", re.MULTILINE
)
_KILLED_WORKER = re.compile(r"^Root Cause .*\n.*\n(?:  .*\n)*? .* Signal \d+ \((SIG\w+)\)", re.M)
_NUMBER = re.compile(r"0x[0-9a-f]+|\d[\d.]*( [KMG]iB| bytes)?")


def zero_out_numbers(error: str) -> str:
    """Replace an error's numbers with 0, since ranks with one error differ in sizes and pids."""
    return _NUMBER.sub("0", error)


def is_exception_line(error: str) -> bool:
    """Whether a line begins with the name of a Python exception, such as `ValueError`."""
    return bool(_EXCEPTION.match(error))


def is_lost_peer_error(error: str) -> bool:
    """Whether a rank's error says only that another rank is gone."""
    return bool(_PEER_IS_GONE.search(error))


def is_collective_timeout(error: str) -> bool:
    """Whether a rank's error says only that another rank did not join a collective in time."""
    return bool(_PEER_IS_LATE.search(error))


def uncaught_exception(folder: Path, task: int) -> str:
    """Return the exception that has just ended a task's Python, as the hook noted it, or ""."""
    notes = []
    for file in py_hook_folder(folder).glob(f"exceptions/{task}.*"):
        with contextlib.suppress(OSError):
            notes.append((file.stat().st_mtime, file.read_text(errors="replace")))
    # A process that has raised may take long to exit, but a helper's old error explains nothing.
    recent = [text for noted, text in sorted(notes) if time.time() - noted < _RECENT_SECONDS]
    # A program that only ran the one that failed has nothing to add.
    own = [text for text in recent if not find_last_error(text).startswith(_CHILD_FAILED)]
    return find_last_error("".join(own or recent))


def find_last_error(text: str) -> str:
    """Return the exception of the last traceback in a rank's stderr, or else its last line."""
    text = _CPP_FRAME.sub("", text)
    return (_workers_error(text) or _own_error(text[-_RECENT_BYTES:])).strip()[:300]


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def _raised(text: str) -> list[str]:
    pairs = itertools.pairwise(_lines(text))
    return [line for before, line in pairs if before.startswith("  ") and is_exception_line(line)]


def _own_error(text: str) -> str:
    if not (lines := _lines(text)):
        return ""
    if _FATAL.match(lines[-1]):
        return lines[-1]
    # A traceback comes before the abort that it leads to, so it says more.
    candidates = _raised(text) or _UNCAUGHT.findall(text) or lines
    return candidates[-1]


def _workers_error(text: str) -> str:
    """torchrun and Accelerate end with one and the same exception, whatever a worker's was."""
    wrappers: tuple[str, ...] = ("torch.distributed.elastic.multiprocessing.",)
    if "accelerate/commands/launch.py" in text:
        wrappers += (_CHILD_FAILED,)
    raised = _raised(text)
    if not raised or not raised[-1].startswith(wrappers):
        return ""
    if killed := _KILLED_WORKER.search(text):
        return f"a worker ended with {killed[1]}"
    errors = [error for error in raised if not error.startswith(wrappers)]
    causes = [error for error in errors if not is_lost_peer_error(error)] or errors
    return causes[-1] if causes else ""
