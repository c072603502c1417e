"""PBS nodefiles and MPI hostfiles."""

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.hostlist import MAX_HOSTS, count, expand
from ezpz.common.errors import EzpzError
from ezpz.common.text import MIB, open_text, read_lines, too_large_error

# All of Aurora, with a line for each of its hardware threads, takes 90 MB.
_LARGEST_FILE, _MOST_LINES, _LONGEST_LINE = 128 * MIB, 10_000_000, 4 * MIB
_LINE = re.compile(
    r"""(?P<hosts>[^\s:]+)
        (?: (?: \s*:\s* | \s+ (?: (?:slots|cpus?|count) \s*=\s* )? ) (?P<slots>[1-9][0-9]{0,8}) )?
        (?: [\s:]+ (?:max[-_]slots|ifhn|binding|user) \s*=\s* [^\s]+ )*""",
    re.VERBOSE | re.IGNORECASE,
)
_ITEM = re.compile(r"(?:[^,\[]++|\[[0-9,-]*+\]?)++")  # Up to a comma outside brackets.


class Hostfile(NamedTuple):
    slots: dict[str, int]
    """Each name once, in order. A repeated line adds to its slots."""
    states_slots: bool
    """Whether the file gives counts, as opposed to only repeating names."""


def read_hostfile(path: Path) -> Hostfile:
    if not os.path.exists(path):  # noqa: PTH110 (any text)
        raise EzpzError(f"cannot read the hostfile {path}; name a file with one host per line")
    # A PBS nodefile repeats each host, once per task.
    lines, numbers = _count_lines(path)
    entries: dict[tuple[str, int | None], int] = collections.Counter()
    named = 0
    for line, repeats in lines.items():
        try:
            for entry in _parse_line(line.partition("#")[0]):
                named += 0 if entry in entries else count(entry[0])
                entries[entry] += repeats
        except EzpzError as error:
            raise EzpzError(f"{path}, line {numbers[line]}: {error}") from None
        if named > MAX_HOSTS:
            raise _too_many_hosts(path)
    if not entries:
        raise EzpzError(f"the hostfile {path} names no host; list one host per line")

    slots: dict[str, int] = {}
    for (hosts, each), repeats in entries.items():
        for host in expand(hosts):
            slots[host] = slots.get(host, 0) + (each or 1) * repeats
    return Hostfile(slots, any(each for _, each in entries))


def _count_lines(path: Path) -> tuple[dict[str, int], dict[str, int]]:
    """Return how often each line occurs, and the number at which it first does."""
    counts, numbers = collections.Counter[str](), dict[str, int]()
    size = total = commas = 0
    with open_text(path) as file:
        if os.fstat(file.fileno()).st_size > _LARGEST_FILE:
            raise too_large_error(f"the hostfile {path}", _LARGEST_FILE)
        while block := file.read(MIB):
            block += next(read_lines(file, path, _LONGEST_LINE), "")
            if (size := size + len(block)) > _LARGEST_FILE:
                raise too_large_error(f"the hostfile {path}", _LARGEST_FILE)
            counts.update(lines := block.splitlines())
            for number, line in enumerate(lines, total + 1) if len(counts) > len(numbers) else ():
                if numbers.setdefault(line, number) == number:
                    commas += line.count(",")
            if (total := total + len(lines)) > _MOST_LINES:
                raise EzpzError(f"{path} has over {_MOST_LINES:,} lines, the limit; write HOST:N")
            if len(counts) + commas > MAX_HOSTS:
                raise _too_many_hosts(path)
    return counts, numbers


def _too_many_hosts(path: Path) -> EzpzError:
    return EzpzError(f"{path} names over {MAX_HOSTS:,} hosts, the limit; check its ranges")


def _parse_line(line: str) -> Iterator[tuple[str, int | None]]:
    """Yield each host list, with its slots."""
    items = [line] if "binding" in line else _ITEM.findall(line)
    if len(items) > 1 and not any(" " in item.strip() or ":" in item for item in items[:-1]):
        items = [",".join(item.strip() for item in items if item.strip())]  # a,b:4 is 4 for both.
    for item in filter(None, map(str.strip, items)):
        if not (match := _LINE.fullmatch(item)):
            raise EzpzError(f"cannot read {item[:80]!r}; write HOST, HOST:N or HOST slots=N")
        yield match["hosts"], int(match["slots"]) if match["slots"] else None
