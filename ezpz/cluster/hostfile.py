"""PBS nodefiles and MPI hostfiles."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.hostlist import MAX_HOSTS, count, expand
from ezpz.errors import EzpzError

# All of Aurora, with a line for each of its hardware threads, takes 90 MB.
_MAX_CHARACTERS = 128 << 20
_LINE = re.compile(
    r"""(?P<hosts>[^\s:]+)
        (?: (?: \s*:\s* | \s+ (?: (?:slots|cpus?|count) \s*=\s* )? ) (?P<slots>[1-9][0-9]{0,8}) )?
        (?: [\s:]+ (?:max[-_]slots|ifhn|binding|user) \s*=\s* [^\s]+ )*""",
    re.VERBOSE | re.IGNORECASE,
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![0-9,-]*\])")


class Hostfile(NamedTuple):
    slots: dict[str, int]
    """Each name once, in order. A repeated line adds to its slots."""
    states_slots: bool
    """Whether the file gives counts, as opposed to only repeating names."""


def read_hostfile(path: Path) -> Hostfile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise EzpzError(
            f"cannot read the hostfile {path}: {error.strerror}; name a file with one host per line"
        ) from None
    except UnicodeDecodeError:
        raise EzpzError(f"the hostfile {path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_CHARACTERS:
        raise EzpzError(f"the hostfile {path} is over 128 MiB, the limit; name a list of hosts")
    lines = text.splitlines()

    # A PBS nodefile repeats each host, once per task.
    entries: dict[tuple[str, int | None], int] = collections.Counter()
    named = 0
    for line, repeats in collections.Counter(lines).items():
        try:
            for entry in _parse_line(line.partition("#")[0]):
                named += 0 if entry in entries else count(entry[0])
                entries[entry] += repeats
        except EzpzError as error:
            raise EzpzError(f"{path}, line {lines.index(line) + 1}: {error}") from None
        if named > MAX_HOSTS:
            raise EzpzError(f"{path} names over {MAX_HOSTS:,} hosts, the limit; check its ranges")
    if not entries:
        raise EzpzError(f"the hostfile {path} names no host; list one host per line")

    slots: dict[str, int] = {}
    for (hosts, each), repeats in entries.items():
        for host in expand(hosts):
            slots[host] = slots.get(host, 0) + (each or 1) * repeats
    return Hostfile(slots, any(each for _, each in entries))


def _parse_line(line: str) -> Iterator[tuple[str, int | None]]:
    """Yield each host list, with its slots."""
    items = [line] if "binding" in line else _COMMA_OUTSIDE_BRACKETS.split(line)
    if len(items) > 1 and not any(" " in item.strip() or ":" in item for item in items[:-1]):
        items = [",".join(item.strip() for item in items if item.strip())]  # a,b:4 is 4 for both.
    for item in filter(None, map(str.strip, items)):
        if not (match := _LINE.fullmatch(item)):
            raise EzpzError(f"cannot read {item[:80]!r}; write HOST, HOST:N or HOST slots=N")
        yield match["hosts"], int(match["slots"]) if match["slots"] else None
