"""Collects the stacks that no observer can sample, which the hook writes on SIGURG instead.

Those are of a Python that has not imported torch, or whose main thread holds the GIL.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ezpz.control.messages import RanksByStack
from ezpz.node import hook

_MAX_FRAMES = 40
_HELPERS = re.compile(
    r"torch/distributed/run\.py|accelerate/commands/|deepspeed/launcher/|_inductor/compile_worker"
    r"|multiprocessing/(resource_tracker|forkserver)\.py|torch/utils/data/_utils/worker\.py"
)


def collect_stacks(
    folder: Path, known: Collection[int], send_sigurg: Callable[[set[int]], None]
) -> dict[int, str]:
    """Return the main thread's stack, innermost call last, of each rank but those `known`."""
    found = [file for file in hook.py_hook_folder(folder).glob("stacks/*") if file.stem.isdecimal()]
    files = [file for file in found if int(file.stem) not in known]
    files.sort(key=lambda file: int(file.suffix[1:]))
    if not files:
        return {}
    for file in files:
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
    send_sigurg({int(file.suffix[1:]) for file in files})
    deadline, texts = time.monotonic() + 2, ["(not yet)"]
    while True:
        time.sleep(0.1)
        earlier, texts = texts, [_read(file) for file in files]
        if (texts == earlier and all(texts)) or time.monotonic() > deadline:
            break
    stacks: dict[int, str] = {}
    for file, text in zip(files, texts, strict=True):
        # The main thread is the oldest, and so the last.
        frames = [line for line in text.strip().split("\n\n")[-1].splitlines() if line[:2] == "  "]
        if frames and not _HELPERS.search("".join(frames)):
            stack = "".join(f"{line}\n" for line in reversed(frames[:_MAX_FRAMES]))
            stacks[int(file.stem)] = stacks.get(int(file.stem), "") + stack
    return stacks


def group_ranks_by_stack(stacks: Mapping[int, str]) -> RanksByStack:
    """Return a message that lists each distinct Python stack trace once, with the ranks in it."""
    ranks_by_stack: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        ranks_by_stack.setdefault(stack, []).append(rank)
    return RanksByStack(ranks_by_stack)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except FileNotFoundError:
        return "(ended)"
