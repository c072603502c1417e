"""Reads, for the observer, what torch knows of a process's groups, collectives and optimizer.

The hook cannot import `ezpz.torch_private`, so its own calls to torch's private API are all here.
Any of them may raise in another release of torch, and the observer then goes without that fact.
"""

from __future__ import annotations

import sys
import time

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The flight recorders of gloo, of NCCL and RCCL, and of XCCL.
_RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace", "_dump_xccl_trace")
# A recorder's answer lists every rank of every group, so a large job asks less often.
_PAUSE_PER_SECOND_ASKING = 500
_LONGEST_PAUSE_SECONDS = 5


class ProcessGroupReader:
    """Reads which world a process has joined, and the collectives that it entered and finished."""

    def __init__(self) -> None:
        self._ask_at = 0.0

    def read(self, facts: dict[str, Any], may_ask_recorders: bool) -> None:
        """Update the observer's facts. `is_pending` is None if no recorder knows."""
        tree = sys.modules.get("ezpz.distributed.tcp_tree")
        facts["exchanges"] = getattr(tree, "finished_exchanges", 0)
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if not (c10d and c10d.is_initialized()):
            facts["is_pending"] = False
            return
        facts["rank"], facts["world_size"] = c10d.get_rank(), c10d.get_world_size()
        groups = list(c10d._world.pg_names.items())
        facts["entered"] = {name: count for group, name in groups if (count := _entered(group))}
        began = time.monotonic()
        if may_ask_recorders and began >= self._ask_at:
            statuses = _recorded_statuses()
            pause = _PAUSE_PER_SECOND_ASKING * (time.monotonic() - began)
            self._ask_at = began + min(pause, _LONGEST_PAUSE_SECONDS)
            facts["finished"] = sum(max(0, finished) for _, finished in statuses)
            is_pending = any(entered > finished for entered, finished in statuses)
            facts["is_pending"] = is_pending if statuses or not facts["entered"] else None


def _entered(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # Not every backend counts.
        return 0


def _recorded_statuses() -> list[tuple[int, int]]:
    """Return the numbers of the last collective that each group has entered, and has finished."""
    import pickle

    bindings, statuses = sys.modules["torch"]._C._distributed_c10d, []
    for dump in filter(None, (getattr(bindings, name, None) for name in _RECORDERS)):
        # The list of collectives is left out: making it would call the GPU from this thread.
        for status in pickle.loads(dump(False, False, True)).get("pg_status", {}).values():
            numbers = status["last_enqueued_collective"], status["last_completed_collective"]
            statuses.append((int(numbers[0]), int(numbers[1])))
    return statuses


def call_on_joining(callback: Callable[[], None]) -> None:
    """Have a function called whenever `init_process_group` sets the default group."""
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    set_default_group = c10d._update_default_pg

    def _update_default_pg(*args: Any, **kwargs: Any) -> None:
        set_default_group(*args, **kwargs)
        callback()

    c10d._update_default_pg = _update_default_pg


def other_world() -> tuple[int, int] | None:
    """Return the rank and size of an RPC, Horovod or MPI world that this process is in, if any."""
    rpc = sys.modules.get("torch.distributed.rpc.api")
    if rpc and rpc._is_current_rpc_agent_set():
        agent = rpc._get_current_rpc_agent()
        return agent.get_worker_info().id, len(agent.get_worker_infos())
    mpi, horovod = sys.modules.get("mpi4py.MPI"), sys.modules.get("horovod.torch")
    if horovod and horovod.is_initialized():
        return horovod.rank(), horovod.size()
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
    return None


def steps_before_this_one(optimizer: Any) -> int:
    """Return how many steps an optimizer's loaded state had, or -1 if it keeps no count, as SGD."""
    torch, state = sys.modules["torch"], next(iter(optimizer.state.values()), None) or {}
    step = state.get("step", optimizer.param_groups[0].get("step"))
    if type(step) is torch.Tensor and step.is_cuda and torch.cuda.is_current_stream_capturing():
        return -1
    return int(step) - 1 if type(step) in (int, torch.Tensor) else -1


def reserved_gpu_bytes(optimizer: Any) -> int:
    """Return the most memory that torch has held on the GPU of an optimizer's first weight."""
    device = optimizer.param_groups[0]["params"][0].device
    if device.type not in ("cuda", "xpu"):
        return 0
    return int(getattr(sys.modules["torch"], device.type).max_memory_reserved(device))
