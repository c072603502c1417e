"""Notices that one rank waits in a collective of the program's while another needs it for a model.

That is a deadlock, as when rank 0 alone evaluates a sharded model and the others go on to
`torch.distributed.barrier()`. The blocked rank cannot speak, so a thread tells its neighbours how
many collectives it has begun. A neighbour that waits for it, and has begun fewer, raises an error.
"""

import atexit
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ezpz.common.errors import EzpzError
from ezpz.distributed.tcp_tree import TcpTree

_TICK_SECONDS = 1.0
# A notice that arrives sooner may have been sent before this rank began to wait.
_FRESH_AFTER_SECONDS = 1.5
# So that they fit into a socket's buffer, should the ranks never meet again.
_MOST_NOTICES = 1000


class DeadlockDetector:
    """Counts the collectives that this rank has begun since the ranks last met on `tree`."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], tree: TcpTree) -> None:
        self._groups: list[Any] = list(filter(_has_count, {*groups, dist.group.WORLD}))
        self._tree = tree
        self._total_when_met = self._total()
        self._meetings = 0
        self.is_exact = all("gloo" not in dist.get_backend(group) for group in self._groups)
        """False for gloo, which counts sends and receives too."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tell_neighbours, name="ezpz", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch as Python ends aborts the process.
        atexit.register(self.close)

    def _total(self) -> int:
        return sum(group._get_sequence_number_for_group() for group in self._groups)

    def count(self) -> int:
        return self._total() - self._total_when_met

    @contextlib.contextmanager
    def watching(self) -> Iterator[Callable[[int, int], None]]:
        """Put this around an exchange, and give the tree's notices to the function."""
        began = time.monotonic()

        def on_notice(rank: int, count: int) -> None:
            if count > self.count() and time.monotonic() - began > _FRESH_AFTER_SECONDS:
                self._tree.close()  # The ranks that wait for this one then fail too.
                raise EzpzError(self.explain(self._tree.rank, rank))

        yield on_notice
        self._total_when_met = self._total()
        self._meetings += 1

    @staticmethod
    def explain(rank: int, other: int) -> str:
        return (
            f"rank {rank} needs all ranks for its wrapped model, but rank {other} is in one of "
            "torch's collectives; run the model and take its state_dict on every rank, equally "
            "often, or let the others wait in ezpz.barrier(), where they can help"
        )

    def _tell_neighbours(self) -> None:
        last, notices = (0, 0), 0
        while not self._closed.wait(_TICK_SECONDS) and dist.group.WORLD is self._tree.world:
            now = (self._meetings, self.count())
            if now[0] != last[0]:
                notices = 0
            is_stuck = now == last and now[1] and (self.is_exact or _is_in_collective())
            if is_stuck and notices < _MOST_NOTICES:
                self._tree.notify(now[1])
                notices += 1
            last = now
        self._groups = []

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        self._thread.join()
        self._groups = []


def _has_count(group: Any) -> bool:
    try:
        return bool(group._get_sequence_number_for_group() >= 0)
    except RuntimeError:  # Not every backend keeps one.
        return False


def _is_in_collective() -> bool:
    """Say whether the main thread is inside torch.distributed, and not in a send or a receive."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    innermost, _ = next(traceback.walk_stack(frame))
    module = innermost.f_globals.get("__name__", "")
    return module.startswith("torch.distributed") and innermost.f_code.co_name not in (
        "send",
        "recv",
    )
