"""ezpz's own messages between ranks, over a binary tree of TCP connections.

A rank has at most three connections, whatever the world's size. No torch group is used, so
these messages take no GPU memory, and another thread may send them while the program trains.
"""

import collections
import contextlib
import json
import os
import pickle
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.network import interface_address
from ezpz.common.errors import EzpzError
from ezpz.torch_private import default_rendezvous_store

T = TypeVar("T")
R = TypeVar("R")

_LENGTH = struct.Struct("<Q")
_HELLO = struct.Struct("<32sQ")
_HELLO_SECONDS = 10
_ROLL_CALL_SECONDS = 1.5

finished_exchanges = 0
"""The observer of `ezpz launch` reads this, and takes a change for progress."""

is_told_to_end = False
"""Set by a handler of SIGTERM. A launcher is then waiting to restart, so an error must not wait."""

_trees: dict[str, "TcpTree"] = {}
_generations: collections.Counter[str] = collections.Counter()
_all_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class RankSkippedCall(EzpzError):
    """Raised when some rank did not make a call that all ranks must make."""


class _Notice(NamedTuple):
    value: Any


def tree_neighbours(rank: int, size: int) -> tuple[int | None, dict[int, range]]:
    """Return a rank's parent in the binary tree of ranks, and the ranks under each of its children.

    Those are consecutive ranks, which tend to share a node.
    """
    parent, below = None, range(size)
    while True:
        middle = below.start + 1 + len(below) // 2
        halves = [range(below.start + 1, middle), range(middle, below.stop)]
        if below.start == rank:
            return parent, {half.start: half for half in halves if half}
        parent, below = below.start, halves[rank >= middle]


class TcpTree:
    """A binary tree of TCP connections over which ranks combine values and share the result.

    It connects `ranks`, or else all ranks. `purpose` names the user's call in error messages.
    """

    def __init__(self, purpose: str, ranks: Sequence[int] | None = None) -> None:
        self.world = dist.group.WORLD
        self.rank, size = (dist.get_rank(), dist.get_world_size()) if self.world else (0, 1)
        members = ranks or range(size)
        self.size = len(members)
        self._purpose = purpose
        parent, children = tree_neighbours(members.index(self.rank), self.size)
        self._parent = None if parent is None else members[parent]
        self._children = {members[child]: below for child, below in children.items()}
        self._in_use = threading.Lock()
        self._sockets: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        self._failure: RankSkippedCall | None = None
        self._has_met = False
        self._awaited: list[int] = []
        if self.size > 1:
            name = f"{purpose}/{hash(tuple(ranks))}" if ranks else purpose
            _generations[name] += 1
            prefix = f"ezpz/{name}/{_generations[name]}"
            self._store: Any = dist.PrefixStore(prefix, default_rendezvous_store())  # type: ignore[attr-defined]

    def exchange(
        self,
        own: T,
        combine: Callable[[T, T], T],
        decide: Callable[[T], R],
        timeout: float,
        narrow: Callable[[R, range], R] = lambda result, _: result,
        on_notice: Callable[[int, Any], None] = lambda rank, value: None,
    ) -> R:
        """Reduce all ranks' values in rank order with `combine`, and return `decide(total)`.

        The first rank runs `decide`. `narrow` cuts the result down to what a range of ranks needs.
        `on_notice` gets what a neighbour sent with `notify_neighbours` since the last exchange.
        """
        if self._failure:
            raise self._failure
        started = time.monotonic()
        deadline = started + timeout
        try:
            with self._in_use:
                if self.size > 1 and not self._has_met:
                    self._connect(deadline)
                for value in self._receive(self._children, deadline, on_notice):
                    own = combine(own, value)
                if self._parent is None:
                    result = decide(own)
                else:
                    self._send(self._parent, own, deadline)
                    (result,) = self._receive([self._parent], deadline, on_notice)
                for child, ranks in self._children.items():
                    self._send(child, narrow(result, ranks), deadline)
        except (OSError, dist.DistError) as error:
            timed_out = time.monotonic() - started >= 0.9 * timeout
            self._failure = self._explain(timeout if timed_out else None)
            raise self._failure from error
        global finished_exchanges
        finished_exchanges += 1
        self._has_met = True
        return result

    def notify_neighbours(self, value: Any) -> None:
        """Send a value to this rank's parent and children, unless `exchange` runs in a thread."""
        if self._in_use.acquire(blocking=False):
            with contextlib.suppress(OSError):  # The next exchange reports a broken connection.
                for rank in self._sockets:
                    self._send(rank, _Notice(value), time.monotonic() + _HELLO_SECONDS)
            self._in_use.release()

    def _connect(self, deadline: float) -> None:
        with contextlib.ExitStack() as stack:
            token, place = secrets.token_hex(16), None
            if self._children:
                family, bound, host = own_address()
                listener = stack.enter_context(socket.create_server((bound, 0), family=family))
                place = (host, listener.getsockname()[1], token)
            self._store.set(f"address/{self.rank}", json.dumps(place))
            if self._parent is not None:
                self._join(self._parent, deadline)
            while absent := [child for child in self._children if child not in self._sockets]:
                self._awaited = absent
                listener.settimeout(_time_left(deadline))
                self._admit(listener.accept()[0], token, absent)

    def _join(self, parent: int, deadline: float) -> None:
        self._awaited = [parent]
        self._store.wait([f"address/{parent}"], timedelta(seconds=_time_left(deadline)))
        host, port, token = json.loads(self._store.get(f"address/{parent}"))
        try:
            sock = socket.create_connection((host, port), _time_left(deadline))
        except OSError as error:
            raise EzpzError(
                f"in {self._purpose}, rank {self.rank} cannot reach rank {parent} at {host} "
                f"({error}); set GLOO_SOCKET_IFNAME to an interface that joins the nodes"
            ) from None
        sock.sendall(_HELLO.pack(token.encode(), self.rank))
        self._keep(parent, sock)

    def _admit(self, sock: socket.socket, token: str, expected: list[int]) -> None:
        sock.settimeout(_HELLO_SECONDS)
        with contextlib.suppress(OSError):
            given, rank = _HELLO.unpack(read_exactly(sock, _HELLO.size))
            if secrets.compare_digest(given, token.encode()) and rank in expected:
                self._keep(rank, sock)
                return
        sock.close()

    def _keep(self, rank: int, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[rank] = sock
        self._selector.register(sock, selectors.EVENT_READ, rank)
        close_in_children(sock)

    def _send(self, rank: int, value: Any, deadline: float) -> None:
        self._awaited = [rank]
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._sockets[rank].settimeout(_time_left(deadline))
        self._sockets[rank].sendall(_LENGTH.pack(len(data)) + data)

    def _receive(
        self, ranks: Iterable[int], deadline: float, on_notice: Callable[[int, Any], None]
    ) -> list[Any]:
        """Return a value from each rank. All sockets are watched, so a failure spreads at once."""
        values: dict[int, Any] = {}
        while absent := [rank for rank in ranks if rank not in values]:
            self._awaited = absent
            ready = self._selector.select(_time_left(deadline))
            if not ready:
                raise TimeoutError
            for key, _ in ready:
                self._awaited, sock = [key.data], self._sockets[key.data]
                sock.settimeout(_time_left(deadline))
                (length,) = _LENGTH.unpack(read_exactly(sock, _LENGTH.size))
                value = pickle.loads(read_exactly(sock, length))
                if isinstance(value, _Notice):
                    on_notice(key.data, value.value)
                else:
                    values[key.data] = value
        return [values[rank] for rank in ranks]

    def _explain(self, timeout: float | None) -> RankSkippedCall:
        """Name the ranks at fault. A silent one may itself be waiting, and says so in the store."""
        self.close()
        absent = self._awaited
        with contextlib.suppress(RuntimeError):  # The store ends with rank 0.
            self._store.set(f"waiting/{self.rank}", "")
            _wait_for_roll_call(_ROLL_CALL_SECONDS)
            sign = "waiting" if self._has_met else "address"
            own = [rank for rank in self._awaited if not self._store.check([f"{sign}/{rank}"])]
            self._store.append("absent", " ".join(["", *map(str, own), ""]))
            _wait_for_roll_call(_ROLL_CALL_SECONDS / 3)
            absent = sorted(set(map(int, self._store.get("absent").split())))
        names = compress_hostlist(map(str, absent)).strip("[]")
        who = f"{'ranks' if len(absent) > 1 else 'rank'} {names}" if absent else "another rank"
        why = f"did not call it within {timeout:g} s" if timeout else "failed or ended first"
        return RankSkippedCall(f"every rank must call {self._purpose}, but {who} skipped it: {why}")

    def close(self) -> None:
        """Close this rank's connections, which makes its neighbours' exchanges fail."""
        for sock in self._sockets.values():
            sock.close()


def _wait_for_roll_call(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not is_told_to_end:
        time.sleep(0.05)


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


def read_exactly(sock: socket.socket, size: int) -> bytearray:
    """Return so many bytes from a socket, or raise `ConnectionResetError` if it ends first."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = sock.recv_into(rest)
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
    return data


def own_address() -> tuple[socket.AddressFamily, str, str]:
    """Return the family and address to listen on, and the name by which others reach it."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    address = interface_address(interface) if interface else None
    if address:
        return socket.AF_INET, address, address
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, target = min(socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing, and chooses the route.
        address = probe.getsockname()[0]
    # On the first node, its name may mean loopback, though not on the others.
    if address.startswith(("127.", "::1")) and not master.startswith(("127.", "::1", "localhost")):
        return family, "", master
    return family, address, address


def get_tcp_tree(purpose: str) -> TcpTree:
    """Return the cached tree of TCP connections among all ranks for `purpose`, or make it."""
    tree = _trees.get(purpose)
    if tree is None or tree.world is not dist.group.WORLD:
        tree = _trees[purpose] = TcpTree(purpose)
    return tree


def close_tcp_trees() -> None:
    """Close the TCP connections between ranks that `get_tcp_tree` has opened."""
    while _trees:
        _trees.popitem()[1].close()


def close_in_children(sock: socket.socket) -> None:
    """Have each process that this one forks close its copy of a socket."""
    _all_sockets.add(sock)


def _close_sockets_in_child() -> None:
    """A DataLoader's worker would otherwise hide that its rank has died."""
    for sock in _all_sockets:
        sock.close()


os.register_at_fork(after_in_child=_close_sockets_in_child)
