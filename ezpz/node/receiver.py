"""Runs on each node. It speaks with ezpz.yeet.routing:

    down: a task           up: done, if the node is warm; else ready, with its address
    down: its ancestors    up: how much it holds, at intervals; then done, or error

It relays until the CLI hangs up. In place of a task, it may get a function of ezpz to call.
"""

import importlib
import os
import queue
import sys
import threading
import time
from typing import Any

from ezpz.cluster.interfaces import address_of
from ezpz.control import Message
from ezpz.control.link import Link, in_background
from ezpz.errors import EzpzError
from ezpz.yeet import tcp, topology
from ezpz.yeet.chunks import Abandoned, ChunkStore
from ezpz.yeet.destination import Destination, Task, explain

_FAST_INTERFACES = ("hsn0", "ib0")
_MPI_END_SECONDS = 2
_DISK_SECONDS = 60


def main(arguments: list[str]) -> int:
    rank_variable, *mpi_nodes = arguments
    try:
        link = Link(int(os.environ[rank_variable]))
    except EzpzError as error:
        print(f"ezpz: {error}", file=sys.stderr)
        return 1
    _Agent(link, int(mpi_nodes[0]) if mpi_nodes else 0).run()
    return 0


class _Agent:
    def __init__(self, link: Link, mpi_nodes: int) -> None:
        self._link, self._mpi_nodes = link, mpi_nodes
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._store: ChunkStore | None = None
        self._world: Any = None
        self._is_routed = False
        self._hung_up = threading.Event()

    def run(self) -> None:
        in_background(self._listen)
        order = self._inbox.get()
        in_background(self._report, order["interval"])
        try:
            if "call" in order:
                module, name = order["call"]
                function = getattr(importlib.import_module(module), name)
                self._link.send(done=True, answer=function(*order["arguments"]))
            else:
                self._start_mpi()
                self._receive(Task(*order["task"]), order["interface"])
        except (EzpzError, OSError) as error:
            if self._store:
                self._store.abandon(error)
            self._link.send(error=explain(error))
        self._hung_up.wait()

    def _listen(self) -> None:
        while message := self._link.receive():
            self._inbox.put(message)
        self._hung_up.set()
        # Whatever the other threads are stuck in. What has arrived stays, for the next run.
        time.sleep(_MPI_END_SECONDS if self._world else 0)
        os._exit(0)

    def _report(self, interval: float) -> None:
        while not self._hung_up.wait(interval):
            store = self._store
            self._link.send(held=store.held if store else 0)
            # Waiting for a peer counts as activity, so only this node's own disk is so quiet.
            is_filling = store and self._is_routed and store.held < store.size
            if store and is_filling and time.monotonic() - store.last_active > _DISK_SECONDS:
                self._link.send(error=f"its disk took nothing for {_DISK_SECONDS} s; check it")
                return

    def _start_mpi(self) -> None:
        if self._mpi_nodes:
            from ezpz.yeet import mpi

            try:
                self._world = mpi.start(self._mpi_nodes)
            except (ImportError, RuntimeError) as error:
                self._link.send(mpi_failed=str(error).partition("\n")[0])

    def _receive(self, task: Task, interface: str | None) -> None:
        destination = Destination(task)
        try:
            self._store = store = destination.open()
            if not store:
                self._link.send(done=True, received=0, warm=True)
                return
            address = self._own_address(interface)
            self._link.send(ready=[address, tcp.Server(store, self._link.secret, address).port])
            route = self._inbox.get()
            store.last_active, self._is_routed = time.monotonic(), True
            if "mpi" in route:
                in_background(self._fill_by_mpi, store, route)
            else:
                self._pull(store, route)
            destination.finish(store)
            self._link.send(done=True, received=store.received)
        except OSError as error:
            if self._store:
                destination.discard(error)
            raise
        finally:
            destination.release()

    def _own_address(self, interface: str | None) -> str:
        for name in [interface] if interface else _FAST_INTERFACES:
            if address := address_of(name):
                return address
        if interface:
            raise EzpzError(f"the node has no interface {interface}; correct EZPZ_YEET_INTERFACE")
        return str(self._link.socket.getsockname()[0])

    def _pull(
        self, store: ChunkStore, route: Message, trees: range = range(topology.TREES)
    ) -> None:
        source = (self._link.socket.getpeername()[0], route["source_port"])

        def accuse(address: tcp.Address) -> None:
            self._link.send(corrupt=address)

        for number, lane in enumerate(topology.lanes(store.size)):
            if (tree := number % topology.TREES) in trees:
                ancestors = list(map(tuple, route["ancestors"][tree]))
                in_background(tcp.pull, store, lane, ancestors, source, self._link.secret, accuse)

    def _fill_by_mpi(self, store: ChunkStore, route: Message) -> None:
        from ezpz.yeet import mpi

        parents = [
            None if not ancestors else ancestors[0] for ancestors in route["mpi"]["ancestors"]
        ]
        trees = [range(tree, tree + 1) for tree in range(topology.TREES)]
        # The top of a tree reads from the CLI, which is no MPI process.
        for tree in (tree for tree in trees if parents[tree.start] is None):
            self._pull(store, route, tree)
        try:
            mpi.relay(self._world, store, parents, route["mpi"]["children"])
        except Abandoned:
            pass
        except (OSError, RuntimeError) as error:
            self._link.send(mpi_failed=str(error))
            for tree in (tree for tree in trees if parents[tree.start] is not None):
                self._pull(store, route, tree)
