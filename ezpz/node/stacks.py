"""Collects the Python stacks of a node's ranks."""

import re
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

_ANSWER_SECONDS = 2
_MAX_FRAMES = 40
_HELPERS = re.compile(
    r"torch/distributed/run\.py|accelerate/commands/|deepspeed/launcher/|_inductor/compile_worker"
    r"|multiprocessing/(resource_tracker|forkserver)\.py|torch/utils/data/_utils/worker\.py"
)


def install_hook(folder: Path) -> str:
    """Return the entry for PYTHONPATH."""
    (folder / "hook/stacks").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("hook") / "sitecustomize.py", folder / "hook")
    return str(folder / "hook")


def collect(folder: Path, signal_all: Callable[[int], None]) -> dict[str, str]:
    """Return the main thread's stack by rank, innermost call last."""
    files = sorted((folder / "hook/stacks").iterdir(), key=lambda file: int(file.suffix[1:]))
    signal_all(signal.SIGURG)
    deadline, texts = time.monotonic() + _ANSWER_SECONDS, ["(not yet)"]
    while True:
        time.sleep(0.1)
        earlier, texts = texts, [_read(file) for file in files]
        if (texts == earlier and all(texts)) or time.monotonic() > deadline:
            break
    stacks: dict[str, str] = {}
    for file, text in zip(files, texts, strict=True):
        # The main thread is the oldest, and so the last.
        frames = [line for line in text.strip().split("\n\n")[-1].splitlines() if line[:2] == "  "]
        if frames and not _HELPERS.search("".join(frames)):
            stack = "".join(f"{line}\n" for line in reversed(frames[:_MAX_FRAMES]))
            stacks[file.stem] = stacks.get(file.stem, "") + stack
    return stacks


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except FileNotFoundError:
        return "(ended)"
