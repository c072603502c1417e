"""Carries a broadcast's chunks over MPI, down TCP's trees. TCP takes over if it stalls."""

import collections
import threading
import time
from typing import Any

from ezpz.common.processes import start_daemon_thread
from ezpz.control.messages import BroadcastRoute, MpiBroadcastFailed
from ezpz.yeet import chunks
from ezpz.yeet.chunks import DIGEST_BYTES, BroadcastAborted, Chunk, ChunkStore
from ezpz.yeet.tcp import ChunkTransport, TcpTransport

_STALL_SECONDS = 10
_IN_FLIGHT = 2
# MPI's own waits spin, which would take the cores that hashing needs.
_POLL_SECONDS = 0.002


def start_mpi(nodes: int) -> Any:
    """Start MPI and return its world communicator, which must have a rank on each node."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_size() != nodes:
        raise RuntimeError("mpi4py's MPI does not work with this launcher")
    return MPI.COMM_WORLD


class MpiTransport(ChunkTransport):
    """Receives broadcast chunks by MPI from fixed senders. Those from the head node use TCP."""

    def __init__(self, world: Any, tcp: TcpTransport) -> None:
        self._world, self._tcp = world, tcp
        self._turning = threading.Lock()
        self._latest: BroadcastRoute | None = None
        self._carried: set[int] = set()

    def follow_route(self, route: BroadcastRoute) -> None:
        with self._turning:
            if not self._latest and route.mpi_parents:
                # The top of a tree reads from the CLI, which is no MPI process.
                self._carried = {n for n, one in enumerate(route.mpi_parents) if one is not None}
                start_daemon_thread(self._relay, route)
            self._latest = route
            parents = [None if n in self._carried else one for n, one in enumerate(route.parents)]
            self._tcp.follow_route(route._replace(parents=parents))

    def _relay(self, route: BroadcastRoute) -> None:
        try:
            _relay(self._world, self._tcp.store, route)
        except BroadcastAborted:
            pass
        except (OSError, RuntimeError) as error:
            self._tcp.tell(MpiBroadcastFailed(str(error)))
            with self._turning:
                self._carried = set()
                self._tcp.follow_route(self._latest or route)


def _relay(world: Any, store: ChunkStore, route: BroadcastRoute) -> None:
    """Every chunk is sent, since a parent does not know what its children already have."""
    streams: list[_Inflow | _Outflow] = []
    for stripe, parent in enumerate(route.mpi_parents):
        if parent is not None:
            streams.append(_Inflow(world, store, parent, stripe))
    streams += [_Outflow(world, store, child, stripe) for child, stripe in route.mpi_children]
    last_progress = time.monotonic()
    while streams := [stream for stream in streams if stream.requests or stream.waiting]:
        if any([stream.advance() for stream in streams]):  # noqa: C419 (all must advance)
            last_progress = time.monotonic()
        elif time.monotonic() - max(last_progress, store.last_active) > _STALL_SECONDS:
            _unfinished.extend(streams)
            raise TimeoutError("MPI stalled")
        else:
            time.sleep(_POLL_SECONDS)


# MPI may still write into the buffers of requests that were given up.
_unfinished: list[object] = []


class _Stream:
    def __init__(self, world: Any, store: ChunkStore, peer: int, stripe: int) -> None:
        self.world, self.store, self.peer, self.tag = world, store, peer, stripe
        indexes = range(stripe, chunks.chunk_count(store.size), chunks.STRIPES)
        self.waiting = collections.deque(indexes)
        self.requests: collections.deque[tuple[Any, int, Any]] = collections.deque()


class _Inflow(_Stream):
    def advance(self) -> bool:
        while self.waiting and len(self.requests) < _IN_FLIGHT:
            index = self.waiting.popleft()
            buffer = bytearray(DIGEST_BYTES + chunks.chunk_span(self.store.size, index)[1])
            self.requests.append((self.world.Irecv(buffer, self.peer, self.tag), index, buffer))
        if not self.requests[0][0].Test():
            return False
        _, index, buffer = self.requests.popleft()
        chunk = Chunk(memoryview(buffer)[DIGEST_BYTES:], bytes(buffer[:DIGEST_BYTES]))
        if not self.store.put(index, chunk):
            _unfinished.append(self)
            raise ConnectionError(f"chunk {index} arrived damaged")
        return True


class _Outflow(_Stream):
    def advance(self) -> bool:
        has_room = self.waiting and len(self.requests) < _IN_FLIGHT
        if has_room and (chunk := self.store.get_chunk(self.waiting[0], 0)):
            message = chunk.digest + chunk.data
            request = self.world.Isend(message, self.peer, self.tag)
            self.requests.append((request, self.waiting.popleft(), message))
            return True
        if self.requests and self.requests[0][0].Test():
            self.requests.popleft()
            return True
        return False
