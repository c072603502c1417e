"""A node's part in a broadcast. It goes on relaying until the agent's next order."""

import os
import threading
import time
from typing import Any

from ezpz.cluster.interfaces import address_of
from ezpz.control.link import Link, in_background
from ezpz.control.messages import (
    Address,
    Corrupt,
    Failed,
    Heartbeat,
    Listening,
    MpiFailed,
    Receive,
    Received,
    Route,
)
from ezpz.errors import EzpzError
from ezpz.node.orders import Orders
from ezpz.yeet import tcp, topology
from ezpz.yeet.chunks import Abandoned, ChunkStore
from ezpz.yeet.destination import Destination, Task, explain

_FAST_INTERFACES = ("hsn0", "ib0")
_MPI_END_SECONDS = 2
_DISK_SECONDS = 60


class Receiver:
    def __init__(self, link: Link, orders: Orders) -> None:
        self._link, self._orders = link, orders
        self._store: ChunkStore | None = None
        self._server: tcp.Server | None = None
        self._world: Any = None
        self._is_routed = False

    def receive(self, order: Receive) -> Received | Failed:
        if order.mpi_nodes:
            self._start_mpi(order.mpi_nodes)
        destination = Destination(Task(**order.task))
        try:
            return self._fill(destination, order.interface)
        except (EzpzError, OSError) as error:
            if self._store:
                self._store.abandon(error)
                if isinstance(error, OSError):
                    destination.discard(error)
            return Failed(explain(error))
        finally:
            destination.release()

    def heartbeat(self) -> Heartbeat | Failed:
        if not (store := self._store):
            return Heartbeat(0)
        # Waiting for a peer counts as activity, so only this node's own disk is so quiet.
        is_filling = self._is_routed and store.held < store.size
        if is_filling and time.monotonic() - store.last_active > _DISK_SECONDS:
            return Failed(f"its disk took nothing for {_DISK_SECONDS} s; check it")
        return Heartbeat(store.held)

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self._world:  # MPI's end waits for peers, which may be gone.
            timer = threading.Timer(_MPI_END_SECONDS, os._exit, [0])
            timer.daemon = True
            timer.start()

    def _start_mpi(self, nodes: int) -> None:
        from ezpz.yeet import mpi

        try:
            self._world = mpi.start(nodes)
        except (ImportError, RuntimeError) as error:
            self._link.send(MpiFailed(str(error).partition("\n")[0]))

    def _fill(self, destination: Destination, interface: str | None) -> Received:
        self._store = store = destination.open()
        if not store:
            return Received(0, was_warm=True)
        address = self._own_address(interface)
        self._server = tcp.Server(store, self._link.secret, address)
        self._link.send(Listening((address, self._server.port)))
        if not isinstance(route := self._orders.take(), Route):
            raise EzpzError("the broadcast was called off")
        store.last_active, self._is_routed = time.monotonic(), True
        if route.mpi_parents:
            in_background(self._fill_by_mpi, store, route)
        else:
            for tree in range(topology.TREES):
                self._pull(store, route, tree)
        destination.finish(store)
        return Received(store.received)

    def _own_address(self, interface: str | None) -> str:
        for name in [interface] if interface else _FAST_INTERFACES:
            if address := address_of(name):
                return address
        if interface:
            raise EzpzError(f"the node has no interface {interface}; correct EZPZ_YEET_INTERFACE")
        return self._link.own_address

    def _pull(self, store: ChunkStore, route: Route, tree: int) -> None:
        source, ancestors = (self._link.hub_address, route.source_port), route.ancestors[tree]

        def accuse(sender: Address) -> None:
            self._link.send(Corrupt(sender))

        for lane in topology.lanes(store.size)[tree :: topology.TREES]:
            in_background(tcp.pull, store, lane, ancestors, source, self._link.secret, accuse)

    def _fill_by_mpi(self, store: ChunkStore, route: Route) -> None:
        from ezpz.yeet import mpi

        # The top of a tree reads from the CLI, which is no MPI process.
        for tree, parent in enumerate(route.mpi_parents):
            if parent is None:
                self._pull(store, route, tree)
        try:
            mpi.relay(self._world, store, route.mpi_parents, route.mpi_children)
        except Abandoned:
            pass
        except (OSError, RuntimeError) as error:
            self._link.send(MpiFailed(str(error)))
            for tree, parent in enumerate(route.mpi_parents):
                if parent is not None:
                    self._pull(store, route, tree)
