"""Which names mean the same node. `suffixes` are a site's patterns for its networks' names."""

import collections
import re
import socket
from collections.abc import Iterable, Mapping, Sequence

from ezpz.common.errors import EzpzError


def node_name(host: str, suffixes: Sequence[str] = ()) -> str:
    name = host.rpartition("@")[2].lower().removesuffix(".")
    for suffix in suffixes:
        name = re.sub(f"(?:{suffix})$", "", name)
    return name


def is_address(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def short_name(host: str, suffixes: Sequence[str] = ()) -> str:
    name = node_name(host, suffixes)
    return name if is_address(name) else name.partition(".")[0]


class HostIndex:
    """Finds a name among hosts: as it is, or else by a short name that only one of them has."""

    def __init__(self, hosts: Iterable[str], suffixes: Sequence[str] = ()) -> None:
        self._suffixes = suffixes
        self._by_name = {node_name(host, suffixes): host for host in hosts}
        self._by_short_name = collections.defaultdict(list)
        for name, host in self._by_name.items():
            self._by_short_name[short_name(name)].append(host)

    def find(self, host: str) -> str | None:
        name = node_name(host, self._suffixes)
        if name in self._by_name:
            return self._by_name[name]
        namesakes = self._by_short_name.get(short_name(name), [])
        return namesakes[0] if len(namesakes) == 1 else None

    def this_machine(self) -> str | None:
        own = node_name(socket.gethostname(), self._suffixes)
        if host := self.find(own):
            name = node_name(host, self._suffixes)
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


def merge_spellings(slots: Mapping[str, int], suffixes: Sequence[str] = ()) -> dict[str, int]:
    """Count each node once, under its first spelling. A bare name is its one longer form."""
    names = {host: node_name(host, suffixes) for host in slots}
    longer = collections.defaultdict(set)
    for name in names.values():
        if name != (short := short_name(name)):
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


def address_towards(host: str) -> str | None:
    """Return this machine's address on the route to `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host.rpartition("@")[2], 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    return node_name(host) in ("localhost", "127.0.0.1")
