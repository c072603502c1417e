"""Reads, writes and compares the names of hosts.

They come as host lists in Slurm's bracket notation (`n[01-04,07],gpu5`) and as hostfiles. A node
may have a name on each network, and `suffixes` are always a site's patterns for those endings.
"""

import collections
import contextlib
import itertools
import math
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.cpu_binding import format_number_ranges
from ezpz.common.errors import EzpzError
from ezpz.common.text import MIB, open_text, read_lines, too_large_error

_MAX_HOSTS = 1_000_000
_ITEM = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_NUMBERED = re.compile(r"(.*?)([0-9]+)")


def _count_hosts(hostlist: str) -> int:
    """Return how many names `hostlist` has, without making them."""
    if _NAME.fullmatch(hostlist):
        return 1
    if _ITEM.sub("", hostlist).strip(","):
        raise EzpzError(f"unbalanced brackets in {hostlist[:80]!r}; write a list as n[1-4,7],gpu5")
    total = 0
    for item in _ITEM.findall(hostlist):
        if item.count("[") > 100:
            raise EzpzError(f"{hostlist[:80]!r} has over 100 ranges in a name, the limit; list it")
        brackets = _split_item(item)[1]
        total += math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
    return total


def expand_hostlist(hostlist: str) -> list[str]:
    """Return the names in a host list such as `n[1-4],gpu5`. A name may have several brackets."""
    if _NAME.fullmatch(hostlist):
        return [hostlist]
    total = _count_hosts(hostlist)
    if total > _MAX_HOSTS:
        cause = f"{hostlist[:80]!r} names {total:,} hosts and the limit is {_MAX_HOSTS:,}"
        raise EzpzError(f"{cause}; check its ranges")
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
    """Return hosts in bracket notation, such as `n[1-4]`, keeping their order."""
    items = []
    for (prefix, numbered), group in itertools.groupby(hosts, key=_prefix):
        names = list(group)
        if numbered and len(names) > 1:
            items.append(f"{prefix}[{format_number_ranges(name[len(prefix) :] for name in names)}]")
        else:
            items += names
    return ",".join(items)


def abbreviate_hosts(hosts: Sequence[str]) -> str:
    """Return hosts as a short text for a message: a host list, or the first few and a count."""
    hostlist = compress_hostlist(hosts)
    if len(hostlist) <= 300 or len(hosts) <= 8:
        return hostlist
    return f"{compress_hostlist(hosts[:8])} and {len(hosts) - 8:,} more"


def _prefix(host: str) -> tuple[str, bool]:
    match = _NUMBERED.fullmatch(host)
    return (match[1], True) if match else (host, False)


def _normalize(host: str, suffixes: Sequence[str] = ()) -> str:
    name = host.rpartition("@")[2].lower().removesuffix(".")
    for suffix in suffixes:
        name = re.sub(f"(?:{suffix})$", "", name)
    return name


def is_ip_address(name: str) -> bool:
    """Return whether a host is given as an IPv4 or IPv6 address, and not by name."""
    return ":" in name or name.replace(".", "").isdecimal()


def short_hostname(host: str, suffixes: Sequence[str] = ()) -> str:
    """Return a host's name in lower case, without its domain or its network's suffix."""
    name = _normalize(host, suffixes)
    return name if is_ip_address(name) else name.partition(".")[0]


class HostnameMatcher:
    """Finds which of a job's hosts a name means, though it may be spelt differently."""

    def __init__(self, hosts: Iterable[str], suffixes: Sequence[str] = ()) -> None:
        self._suffixes = suffixes
        self._by_name = {_normalize(host, suffixes): host for host in hosts}
        self._by_short_name = collections.defaultdict(list)
        for name, host in self._by_name.items():
            self._by_short_name[short_hostname(name)].append(host)

    def find(self, host: str) -> str | None:
        """Return the host with this name, or else the only one with the same short name."""
        name = _normalize(host, self._suffixes)
        if name in self._by_name:
            return self._by_name[name]
        namesakes = self._by_short_name.get(short_hostname(name), [])
        return namesakes[0] if len(namesakes) == 1 else None

    def find_local_host(self) -> str | None:
        """Return the host that is this machine, or None if it is not among them."""
        own = _normalize(socket.gethostname(), self._suffixes)
        if host := self.find(own):
            name = _normalize(host, self._suffixes)
            # a.one.example is not a.two.example, unless its address says so.
            if name == own or "." not in name or "." not in own or _has_own_address(name):
                return host
        return self._by_name.get("localhost") or self._by_name.get("127.0.0.1")


def _has_own_address(name: str) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind((name, 0))
        return True
    return False


def sum_slots_by_node(slots: Mapping[str, int], suffixes: Sequence[str] = ()) -> dict[str, int]:
    """Add up the slots of names that mean one node, such as `a` and `a.lab`, under the first."""
    names = {host: _normalize(host, suffixes) for host in slots}
    longer = collections.defaultdict(set)
    for name in names.values():
        if name != short_hostname(name):
            longer[short_hostname(name)].add(name)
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
    """Return this machine's IP address on the route to `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((host.rpartition("@")[2], 9))
        return str(probe.getsockname()[0])
    return None


def is_loopback(host: str) -> bool:
    """Return whether a host is `localhost` or 127.0.0.1."""
    return _normalize(host) in ("localhost", "127.0.0.1")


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
    """The hosts in a PBS nodefile or an MPI hostfile."""

    slots: dict[str, int]
    """The hosts in order, each with its number of ranks. A repeated line adds to that."""
    has_slot_counts: bool
    """Whether the file gives counts, as opposed to only repeating names."""


def read_hostfile(path: Path) -> Hostfile:
    """Parse a PBS nodefile or an MPI hostfile, with lines like `HOST:N` or `HOST slots=N`."""
    if not os.path.exists(path):  # noqa: PTH110 (any text)
        raise EzpzError(f"cannot read the hostfile {path}; name a file with one host per line")
    # A PBS nodefile repeats each host, once per task.
    lines, numbers = _count_lines(path)
    entries: dict[tuple[str, int | None], int] = collections.Counter()
    named = 0
    for line, repeats in lines.items():
        try:
            for entry in _parse_line(line.partition("#")[0]):
                named += 0 if entry in entries else _count_hosts(entry[0])
                entries[entry] += repeats
        except EzpzError as error:
            raise EzpzError(f"{path}, line {numbers[line]}: {error}") from None
        if named > _MAX_HOSTS:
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
            size += len(block)
            if size > _LARGEST_FILE:
                raise too_large_error(f"the hostfile {path}", _LARGEST_FILE)
            lines = block.splitlines()
            counts.update(lines)
            if len(counts) > len(numbers):  # Some lines are new.
                for number, line in enumerate(lines, total + 1):
                    if numbers.setdefault(line, number) == number:
                        commas += line.count(",")
            total += len(lines)
            if total > _MOST_LINES:
                raise EzpzError(f"{path} has over {_MOST_LINES:,} lines, the limit; write HOST:N")
            if len(counts) + commas > _MAX_HOSTS:
                raise _too_many_hosts(path)
    return counts, numbers


def _too_many_hosts(path: Path) -> EzpzError:
    return EzpzError(f"{path} names over {_MAX_HOSTS:,} hosts, the limit; check its ranges")


def _parse_line(line: str) -> Iterator[tuple[str, int | None]]:
    """Yield each host list, with its slots."""
    items = [line] if "binding" in line else _HOSTFILE_ITEM.findall(line)
    if len(items) > 1 and not any(" " in item.strip() or ":" in item for item in items[:-1]):
        items = [",".join(item.strip() for item in items if item.strip())]  # a,b:4 is 4 for both.
    for item in filter(None, map(str.strip, items)):
        if not (match := _LINE.fullmatch(item)):
            raise EzpzError(f"cannot read {item[:80]!r}; write HOST, HOST:N or HOST slots=N")
        yield match["hosts"], int(match["slots"]) if match["slots"] else None


def summarize_host_errors(hosts: Sequence[str], errors: Mapping[str, str]) -> str:
    """Return the errors of several hosts on one line, each distinct one once with its hosts."""
    hosts_by_error = collections.defaultdict(list)
    for host in [*filter(errors.__contains__, hosts), *errors.keys() - {*hosts}]:
        hosts_by_error[errors[host]].append(host)
    parts = (f"{abbreviate_hosts(names)}: {error}" for error, names in hosts_by_error.items())
    return " | ".join(parts)
