"""Notices that one rank is stuck in a collective of torch's while another needs it for a model.

That happens when rank 0 alone evaluates a sharded model and the others go on to
`torch.distributed.barrier()`. The blocked rank cannot speak, so a thread tells its neighbours how
many collectives it has begun. A neighbour that waits for it, and has begun fewer, raises an error.
"""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from ezpz.common.errors import EzpzError
from ezpz.distributed.tcp_tree import TcpTree
from ezpz.torch_private import started_collective_count

_TICK_SECONDS = 1.0
# A notice that arrives sooner may have been sent before this rank began to wait.
_FRESH_AFTER_SECONDS = 1.5
# Notices must fit into a socket's buffer, should the ranks never meet again.
_MAX_NOTICES = 1000


class DeadlockDetector:
    """Detects a rank that is blocked in a torch collective which the other ranks never began."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], tree: TcpTree) -> None:
        self._groups = [group for group in {*groups, dist.group.WORLD} if _has_count(group)]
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
        return sum(map(started_collective_count, self._groups))

    def collectives_since_sync(self) -> int:
        """Return how many torch collectives this rank has begun since the ranks last synced."""
        return self._total() - self._total_when_met

    @contextlib.contextmanager
    def watch_for_deadlock(self) -> Iterator[Callable[[int, int], None]]:
        """Yield a callback that raises if another rank reports being blocked in a collective."""
        began = time.monotonic()

        def on_notice(rank: int, count: int) -> None:
            is_behind = count > self.collectives_since_sync()
            if is_behind and time.monotonic() - began > _FRESH_AFTER_SECONDS:
                self._tree.close()  # The ranks that wait for this one then fail too.
                raise EzpzError(deadlock_message(self._tree.rank, rank))

        yield on_notice
        self._total_when_met = self._total()
        self._meetings += 1

    def _tell_neighbours(self) -> None:
        last_meetings = last_count = notices = 0
        while not self._closed.wait(_TICK_SECONDS) and dist.group.WORLD is self._tree.world:
            meetings, count = self._meetings, self.collectives_since_sync()
            if meetings != last_meetings:
                notices = 0
            is_stuck = count and (meetings, count) == (last_meetings, last_count)
            if is_stuck and (self.is_exact or _is_in_collective()) and notices < _MAX_NOTICES:
                self._tree.notify_neighbours(count)
                notices += 1
            last_meetings, last_count = meetings, count
        self._groups = []

    def close(self) -> None:
        """End the watching thread, and let go of the process groups."""
        atexit.unregister(self.close)
        self._closed.set()
        self._thread.join()
        self._groups = []


def deadlock_message(rank: int, other: int) -> str:
    """Return the error text for `rank` waiting on rank `other`, which is in another collective."""
    return (
        f"rank {rank} needs all ranks for its wrapped model, but rank {other} is in one of "
        "torch's collectives; run the model and take its state_dict on every rank, equally "
        "often, or let the others wait in ezpz.barrier(), where they can help"
    )


def _has_count(group: dist.ProcessGroup | None) -> bool:
    try:
        return started_collective_count(group) >= 0
    except RuntimeError:  # Not every backend keeps one.
        return False


def _is_in_collective() -> bool:
    """Say whether the main thread is inside torch.distributed, and not in a send or a receive."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    is_in_torch = frame.f_globals.get("__name__", "").startswith("torch.distributed")
    return is_in_torch and frame.f_code.co_name not in ("send", "recv")
