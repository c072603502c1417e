"""Finds how much memory a node can spare, within the limits of the job's cgroup."""

import contextlib
import math
import re
from pathlib import Path
from typing import NamedTuple

# For each version of cgroups: the files with the limit and the use, and the keys of `memory.stat`
# for the page cache, which the kernel gives up when it must.
_CGROUP_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_CGROUP_V1 = (
    *("memory.limit_in_bytes", "memory.usage_in_bytes"),
    ("total_active_file", "total_inactive_file"),
)


class MemoryRoom(NamedTuple):
    """The bytes that programs can still take, and the most that they could ever have."""

    available: int
    total: int


def measure_memory_room(root: Path = Path("/")) -> MemoryRoom:
    """Return the room under the tightest limit: the machine's own, or that of a cgroup."""
    machine = _read_numbers(root / "proc/meminfo")
    rooms = [MemoryRoom(machine["MemAvailable"] << 10, machine["MemTotal"] << 10)]
    with contextlib.suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                top, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    rooms += _cgroup_room(top / group, _CGROUP_V1 if controllers else _CGROUP_V2)
    return min(rooms)


def spare_memory(held: int = 0) -> float:
    """Return how many bytes checkpoints may take, `held` included. The rest is the program's."""
    if not Path("/proc/meminfo").exists():  # macOS swaps rather than kill a program.
        return math.inf
    return (measure_memory_room().available + held) / 2


def _cgroup_room(folder: Path, names: tuple[str, str, tuple[str, ...]]) -> list[MemoryRoom]:
    try:
        limit, used = (int((folder / name).read_text()) for name in names[:2])
        statistics = _read_numbers(folder / "memory.stat")
    except (OSError, ValueError):  # A container hides some groups, and "max" is no limit.
        return []
    return [MemoryRoom(limit - used + sum(statistics.get(key, 0) for key in names[2]), limit)]


def _read_numbers(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(\S+?):? +(\d+)", path.read_text())}
