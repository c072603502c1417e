"""PBS nodefiles and MPI hostfiles."""

import collections
import itertools
import math
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import MIB, open_text, read_lines, too_large_error

# MERGED ezpz.cluster.hostlist
# Slurm's bracket notation for lists of hosts (`n[01-04,07],gpu5`).

MAX_HOSTS = 1_000_000

_LONGEST_BRIEF, _MOST_BRACKETS = 300, 100
_ITEM = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_NUMBERED = re.compile(r"(.*?)([0-9]+)")


def count_hosts(hostlist: str) -> int:
    """Return how many names `hostlist` has, without making them."""
    if _NAME.fullmatch(hostlist):
        return 1
    if _ITEM.sub("", hostlist).strip(","):
        raise EzpzError(f"unbalanced brackets in {hostlist[:80]!r}; write a list as n[1-4,7],gpu5")
    if any(item.count("[") > _MOST_BRACKETS for item in _ITEM.findall(hostlist)):
        raise EzpzError(
            f"{hostlist[:80]!r} has over {_MOST_BRACKETS} ranges in a name, the limit; list it"
        )
    return sum(
        math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in _split_item(item)[1])
        for item in _ITEM.findall(hostlist)
    )


def expand_hostlist(hostlist: str) -> list[str]:
    """Return the names in `hostlist`, in order. Several brackets in one name multiply."""
    if _NAME.fullmatch(hostlist):
        return [hostlist]
    if (total := count_hosts(hostlist)) > MAX_HOSTS:
        raise EzpzError(
            f"{hostlist[:80]!r} names {total:,} hosts and the limit is {MAX_HOSTS:,}; "
            "check its ranges"
        )
    names = []
    for literals, brackets in map(_split_item, _ITEM.findall(hostlist)):
        choices = [
            [f"{number:0{width}}" for numbers, width in ranges for number in numbers]
            for ranges in brackets
        ]
        for chosen in itertools.product(*choices):
            names.append("".join(a + b for a, b in zip(literals, (*chosen, ""), strict=True)))
    return names


def _split_item(item: str) -> tuple[list[str], list[list[tuple[range, int]]]]:
    pieces = re.split(r"[\[\]]", item)
    literals, brackets = pieces[::2], pieces[1::2]
    if not _NAME.fullmatch("0".join(literals)):
        raise EzpzError(f"{item[:80]!r} is not a host name; use letters, digits, '.', '-' and '_'")
    return literals, [[_parse_range(text) for text in inside.split(",")] for inside in brackets]


def _parse_range(text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not match or not numbers:
        raise EzpzError(f"[{text[:80]}] is not a range of hosts; write it low to high, as n[1-4]")
    return numbers, len(match[1])


def compress_hostlist(hosts: Iterable[str]) -> str:
    """Return a short list that `expand` turns back into `hosts`, order included."""
    items = []
    for (prefix, numbered), group in itertools.groupby(hosts, key=_prefix):
        names = list(group)
        if numbered and len(names) > 1:
            items.append(f"{prefix}[{_fold_numbers([name[len(prefix) :] for name in names])}]")
        else:
            items += names
    return ",".join(items)


def abbreviate_hosts(hosts: Sequence[str]) -> str:
    """Fold for a message. Names that do not fold, such as Aurora's, would fill a screen."""
    if len(folded := compress_hostlist(hosts)) <= _LONGEST_BRIEF:
        return folded
    return (
        f"{compress_hostlist(hosts[:8])} and {len(hosts) - 8:,} more" if len(hosts) > 8 else folded
    )


def _prefix(host: str) -> tuple[str, bool]:
    match = _NUMBERED.fullmatch(host)
    return (match[1], True) if match else (host, False)


def _fold_numbers(numbers: Sequence[str]) -> str:
    runs = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        first, last = runs[-1]
        if number == f"{int(last) + 1:0{len(first)}}":
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


# MERGED ezpz.cluster.hostnames
# Which names mean the same node. `suffixes` are a site's patterns for its networks' names.


def normalize_hostname(host: str, suffixes: Sequence[str] = ()) -> str:
    name = host.rpartition("@")[2].lower().removesuffix(".")
    for suffix in suffixes:
        name = re.sub(f"(?:{suffix})$", "", name)
    return name


def is_ip_address(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def short_hostname(host: str, suffixes: Sequence[str] = ()) -> str:
    name = normalize_hostname(host, suffixes)
    return name if is_ip_address(name) else name.partition(".")[0]


class HostnameMatcher:
    """Finds a name among hosts: as it is, or else by a short name that only one of them has."""

    def __init__(self, hosts: Iterable[str], suffixes: Sequence[str] = ()) -> None:
        self._suffixes = suffixes
        self._by_name = {normalize_hostname(host, suffixes): host for host in hosts}
        self._by_short_name = collections.defaultdict(list)
        for name, host in self._by_name.items():
            self._by_short_name[short_hostname(name)].append(host)

    def find(self, host: str) -> str | None:
        name = normalize_hostname(host, self._suffixes)
        if name in self._by_name:
            return self._by_name[name]
        namesakes = self._by_short_name.get(short_hostname(name), [])
        return namesakes[0] if len(namesakes) == 1 else None

    def find_local_host(self) -> str | None:
        own = normalize_hostname(socket.gethostname(), self._suffixes)
        if host := self.find(own):
            name = normalize_hostname(host, self._suffixes)
            # a.one.example is not a.two.example, unless its address says so.
            if name == own or "." not in name or "." not in own or _has_own_address(name):
                return host
        return self._by_name.get("localhost") or self._by_name.get("127.0.0.1")


def _has_own_address(name: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((name, 0))
        except OSError:
            return False
    return True


def merge_host_aliases(slots: Mapping[str, int], suffixes: Sequence[str] = ()) -> dict[str, int]:
    """Count each node once, under its first spelling. A bare name is its one longer form."""
    names = {host: normalize_hostname(host, suffixes) for host in slots}
    longer = collections.defaultdict(set)
    for name in names.values():
        if name != (short := short_hostname(name)):
            longer[short].add(name)
    first_spelling: dict[str, str] = {}
    merged: dict[str, int] = {}
    for host, name in names.items():
        forms = sorted(longer.get(name, [name]))
        if len(forms) > 1:
            raise EzpzError(f"the host {host} may be {forms[0]} or {forms[1]}; write it in full")
        spelling = first_spelling.setdefault(forms[0], host)
        merged[spelling] = merged.get(spelling, 0) + slots[host]
    return merged


def local_address_towards(host: str) -> str | None:
    """Return this machine's address on the route to `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host.rpartition("@")[2], 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    return normalize_hostname(host) in ("localhost", "127.0.0.1")


# MERGED ezpz.cluster.hostfile
# PBS nodefiles and MPI hostfiles.

# All of Aurora, with a line for each of its hardware threads, takes 90 MB.
_LARGEST_FILE, _MOST_LINES, _LONGEST_LINE = 128 * MIB, 10_000_000, 4 * MIB
_LINE = re.compile(
    r"""(?P<hosts>[^\s:]+)
        (?: (?: \s*:\s* | \s+ (?: (?:slots|cpus?|count) \s*=\s* )? ) (?P<slots>[1-9][0-9]{0,8}) )?
        (?: [\s:]+ (?:max[-_]slots|ifhn|binding|user) \s*=\s* [^\s]+ )*""",
    re.VERBOSE | re.IGNORECASE,
)
_HOSTFILE_ITEM = re.compile(r"(?:[^,\[]++|\[[0-9,-]*+\]?)++")  # Up to a comma outside brackets.


class Hostfile(NamedTuple):
    slots: dict[str, int]
    """Each name once, in order. A repeated line adds to its slots."""
    has_slot_counts: bool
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
                named += 0 if entry in entries else count_hosts(entry[0])
                entries[entry] += repeats
        except EzpzError as error:
            raise EzpzError(f"{path}, line {numbers[line]}: {error}") from None
        if named > MAX_HOSTS:
            raise _too_many_hosts(path)
    if not entries:
        raise EzpzError(f"the hostfile {path} names no host; list one host per line")

    slots: dict[str, int] = {}
    for (hosts, each), repeats in entries.items():
        for host in expand_hostlist(hosts):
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
    items = [line] if "binding" in line else _HOSTFILE_ITEM.findall(line)
    if len(items) > 1 and not any(" " in item.strip() or ":" in item for item in items[:-1]):
        items = [",".join(item.strip() for item in items if item.strip())]  # a,b:4 is 4 for both.
    for item in filter(None, map(str.strip, items)):
        if not (match := _LINE.fullmatch(item)):
            raise EzpzError(f"cannot read {item[:80]!r}; write HOST, HOST:N or HOST slots=N")
        yield match["hosts"], int(match["slots"]) if match["slots"] else None


# MERGED from ezpz.cluster.startup


def summarize_host_errors(hosts: Sequence[str], errors: Mapping[str, str]) -> str:
    """Say each distinct error once, with its hosts."""
    hosts_by_error = collections.defaultdict(list)
    for host in [*filter(errors.__contains__, hosts), *errors.keys() - {*hosts}]:
        hosts_by_error[errors[host]].append(host)
    return " | ".join(
        f"{abbreviate_hosts(names)}: {error}" for error, names in hosts_by_error.items()
    )
