"""A node's part in a broadcast. It goes on relaying until the agent's next order."""

import os
import threading
import time
from typing import Any

from ezpz.cluster.network import bulk_transfer_address
from ezpz.common.errors import EzpzError
from ezpz.control.channel import AgentInbox, ControlClient
from ezpz.control.messages import (
    Address,
    BroadcastListening,
    BroadcastReceived,
    Heartbeat,
    MpiFailed,
    ReceiveBroadcast,
    RequestFailed,
)
from ezpz.yeet import tcp
from ezpz.yeet.chunks import ChunkStore, CopyAbandoned
from ezpz.yeet.destination import CopyDestination, CopyTask, explain_copy_error
from ezpz.yeet.tcp import ChunkTransport, TcpTransport

_MPI_END_SECONDS = 2
_DISK_SECONDS = 60


class Receiver:
    def __init__(self, link: ControlClient, orders: AgentInbox) -> None:
        self._link, self._orders = link, orders
        self._store: ChunkStore | None = None
        self._server: tcp.ChunkServer | None = None
        self._tcp: TcpTransport | None = None
        self._world: Any = None

    def receive(self, order: ReceiveBroadcast) -> BroadcastReceived | RequestFailed:
        if order.mpi_nodes:
            self._start_mpi(order.mpi_nodes)
        destination = CopyDestination(CopyTask(**order.task))
        try:
            return self._fill(destination, order)
        except (EzpzError, OSError) as error:
            if self._store:
                self._store.abandon(error)
                if isinstance(error, OSError):
                    destination.discard(error)
            return RequestFailed(explain_copy_error(error))
        finally:
            destination.release()

    def heartbeat(self) -> Heartbeat | RequestFailed:
        if not (store := self._store):
            return Heartbeat(0)
        # Waiting for a peer counts as activity, so only this node's own disk is so quiet.
        is_filling = self._tcp and self._tcp.route and store.held < store.size
        if is_filling and time.monotonic() - store.last_active > _DISK_SECONDS:
            return RequestFailed(f"its disk took nothing for {_DISK_SECONDS} s; check it")
        return Heartbeat(store.held)

    def close(self) -> None:
        self._orders.on_route = None
        is_idle = self._server and self._server.close()
        if self._world:  # MPI's end waits for peers, which may be gone.
            timer = threading.Timer(_MPI_END_SECONDS, os._exit, [0])
            timer.daemon = True
            timer.start()
        elif is_idle and self._store and not self._store.failure:
            self._store.close()

    def _start_mpi(self, nodes: int) -> None:
        from ezpz.yeet import mpi

        try:
            self._world = mpi.start_mpi(nodes)
        except (ImportError, RuntimeError) as error:
            self._link.send(MpiFailed(str(error).partition("\n")[0]))

    def _fill(self, destination: CopyDestination, order: ReceiveBroadcast) -> BroadcastReceived:
        if not (store := destination.open()):
            self._store = destination.current_copy()
            address = self._serve(self._store, order.interface) if self._store else None
            return BroadcastReceived(0, was_warm=True, address=address)
        self._store, source = store, (self._link.server_address, order.source_port)
        reused = self._reuse(destination, store, source)
        address = self._serve(store, order.interface)
        is_on_fast = order.fast_source and address[0] != self._link.own_address
        fast = [(str(order.fast_source), order.source_port)] if is_on_fast else []
        self._orders.on_route = self._transport(store, [*fast, source]).follow
        self._link.send(BroadcastListening(address))
        destination.finish(store)
        return BroadcastReceived(store.received - reused, address=address, reused=reused)

    def _reuse(self, destination: CopyDestination, store: ChunkStore, source: Address) -> int:
        """Return how many bytes the node's other images had in common with this one."""
        if not (images := destination.other_images()):
            return 0
        from ezpz.yeet.reuse import reuse_chunks

        try:
            manifest = tcp.fetch_manifest(source, self._link.secret, store.size)
        except OSError:  # The broadcast itself finds out why.
            return 0
        try:
            reuse_chunks(images, store, manifest, destination.task.file_system_offset)
        except CopyAbandoned:
            store.wait()
        return store.received

    def _serve(self, store: ChunkStore, interface: str | None) -> Address:
        address = bulk_transfer_address(interface)
        if interface and not address:
            raise EzpzError(f"the node has no interface {interface}; correct EZPZ_YEET_INTERFACE")
        address = address or self._link.own_address
        self._server = tcp.ChunkServer(store, self._link.secret, address)
        return address, self._server.port

    def _transport(self, store: ChunkStore, source: list[Address]) -> ChunkTransport:
        self._tcp = TcpTransport(store, self._link.secret, source, self._link.send)
        if not self._world:
            return self._tcp
        from ezpz.yeet.mpi import MpiTransport

        return MpiTransport(self._world, self._tcp)
