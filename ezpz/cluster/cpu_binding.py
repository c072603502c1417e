"""Parses `--cpu-bind`, which pins ranks to CPUs, in the spellings of both PALS and srun."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ezpz.common.errors import EzpzError

_KEYWORDS = ("none", "thread", "core", "numa", "socket", "depth")
_ALIASES = {"no": "none", "ldoms": "numa", **{f"{k}s": k for k in ("thread", "core", "socket")}}
_MAX_CPUS = 8192
CPU_BINDING_FORMS = "list:0-7:8-15, mask:0xff,0xff00, depth, thread, core, numa, socket or none"


class CpuBinding(NamedTuple):
    """A parsed `--cpu-bind`. For the kind `list`, `cpus` has the CPUs of each local rank."""

    kind: str
    """A keyword, `list`, or `other` for what only the launcher may understand."""
    text: str
    """The binding as PALS's mpiexec spells it."""
    cpus: Sequence[Sequence[int]] = ()
    depth: int | None = None


def parse_cpu_binding(spec: str, depth: int | None = None) -> CpuBinding:
    """Parse a value of `--cpu-bind`, such as `core` or `list:0-7:8-15`."""
    spec = spec.strip().removeprefix("--cpu-bind=")
    match = re.fullmatch(r"(?:(verbose|v|quiet|q),)?([^:]*):?(.*)", spec, re.DOTALL)
    assert match
    prefix = "verbose," if match[1] in ("verbose", "v") else ""
    keyword, entries = _ALIASES.get(match[2], match[2]), match[3]
    if keyword in _KEYWORDS and not entries:
        return CpuBinding(keyword, prefix + keyword, depth=depth)
    try:
        if keyword in ("list", "map_cpu"):
            items = entries.split(":") if keyword == "list" else _repeated(entries)
            cpus = [parse_cpu_ranges(item) for item in items]
        elif keyword in ("mask", "mask_cpu"):
            masks = [int(item, 16) for item in _repeated(entries)]
            cpus = [[n for n in range(mask.bit_length()) if mask >> n & 1] for mask in masks]
        else:
            return CpuBinding("other", spec)
    except ValueError:
        cpus = [[]]
    if not cpus or not all(cpus):
        raise EzpzError(f"cannot read the CPU binding {spec[:80]!r}; write {CPU_BINDING_FORMS}")
    return CpuBinding("list", f"{prefix}list:{':'.join(map(format_cpu_ranges, cpus))}", cpus)


def _repeated(entries: str) -> list[str]:
    """Expand srun's `a*2,b`."""
    pairs = (entry.partition("*")[::2] for entry in entries.split(","))
    return [item for item, times in pairs for _ in range(min(int(times or 1), _MAX_CPUS))]


def parse_cpu_ranges(text: str) -> list[int]:
    """Return the CPU numbers in a text such as `0-2,8`."""
    cpus: set[int] = set()
    for item in text.split(","):
        low, dash, high = item.partition("-")
        first, last = int(low), int(high if dash else low)
        if not first <= last < _MAX_CPUS:
            raise ValueError(item)
        cpus.update(range(first, last + 1))
    return sorted(cpus)


def format_cpu_ranges(numbers: Iterable[int]) -> str:
    """Return CPU numbers as a text such as `0-2,8`."""
    return format_number_ranges(map(str, sorted(numbers)))


def format_number_ranges(numbers: Iterable[str]) -> str:
    """Return numbers as a text such as `08-10,3`, keeping their order and their leading zeros."""
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
