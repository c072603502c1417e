"""The cores of a node, of which a launcher may have given this task only a few."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ezpz.cluster.binding import Binding, format_ranges
from ezpz.common.errors import EzpzError

_CPUS = Path("/sys/devices/system/cpu")
_GROUP_FILES = {
    "core": "topology/thread_siblings_list",
    "socket": "topology/core_siblings_list",
    "numa": "node[0-9]*/cpulist",
}


def own_cpus() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0))


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """What starts in this block, such as the image's file server, may use the whole node."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _groups(cpus: Collection[int], kind: str) -> list[list[int]]:
    """Return `cpus` by core, socket or NUMA domain. Where Linux does not tell, each is alone."""
    groups: dict[object, list[int]] = {}
    for cpu in cpus:
        file = next((_CPUS / f"cpu{cpu}").glob(_GROUP_FILES[kind]), None)
        groups.setdefault(file.read_text() if file else cpu, []).append(cpu)
    return list(groups.values())


def threads_per_rank(ranks: int, cpus: Collection[int]) -> int:
    """Return a rank's share of the node's cores, but no more than it has in `cpus`."""
    with on_all_cores():
        share = len(_groups(own_cpus(), "core")) // ranks
    return max(1, min(share, len(_groups(cpus, "core"))))


def assign_cpus(binding: Binding, ranks: int) -> list[Sequence[int]]:
    """Return each rank's CPUs. The entries are used in turn, and again if there are more ranks."""
    with on_all_cores():
        allowed = own_cpus()
    entries: Sequence[Sequence[int]]
    if binding.kind == "list":
        entries = binding.cpus[:ranks]
        if absent := {cpu for entry in entries for cpu in entry} - set(allowed):
            raise EzpzError(
                f"The ranks are not bound: the binding names CPUs {format_ranges(absent)}, and "
                f"this job has {format_ranges(allowed)}. Correct --cpu-bind, or ask for more."
            )
    elif binding.kind in ("depth", "thread"):
        depth = 1 if binding.kind == "thread" else binding.depth or max(1, len(allowed) // ranks)
        entries = [allowed[start : start + depth] for start in range(0, len(allowed), depth)]
    else:
        entries = _groups(allowed, binding.kind)
    if not shutil.which("taskset"):
        raise EzpzError("The ranks are not bound: --cpu-bind needs taskset, from util-linux.")
    return [entries[rank % len(entries)] for rank in range(ranks)]
