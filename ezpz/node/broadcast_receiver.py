"""A node's part in the broadcast of an image or other files (see `ezpz.yeet`)."""

import os
import threading
import time
from typing import Any

from ezpz.cluster.network import fast_network_address
from ezpz.common.errors import EzpzError
from ezpz.control import messages
from ezpz.control.channel import AgentInbox
from ezpz.control.messages import Address, Message, ReceiveBroadcast
from ezpz.yeet import tcp
from ezpz.yeet.chunks import BroadcastAborted, ChunkStore
from ezpz.yeet.destination import CopyDestination, CopyTask, explain_copy_error

_MPI_END_SECONDS = 2
_DISK_SECONDS = 60


class BroadcastReceiver:
    """Receives a file or folder that is broadcast to all nodes, and serves it on until closed."""

    def __init__(self, inbox: AgentInbox) -> None:
        self._client, self._inbox = inbox.client, inbox
        self._store: ChunkStore | None = None
        self._server: tcp.ChunkServer | None = None
        self._tcp: tcp.TcpTransport | None = None
        self._world: Any = None

    def receive(self, request: ReceiveBroadcast) -> Message:
        """Download the broadcast file or folder to this node, and return the node's reply."""
        if request.mpi_nodes:
            self._start_mpi(request.mpi_nodes)
        destination = CopyDestination(CopyTask(**request.task))
        try:
            return self._fill(destination, request)
        except (EzpzError, OSError) as error:
            if self._store:
                self._store.abandon(error)
                if isinstance(error, OSError):
                    destination.delete_if_disk_full(error)
            return messages.RequestFailed(explain_copy_error(error))
        finally:
            destination.release_lock()

    def heartbeat(self) -> Message:
        """Return a heartbeat with the bytes received so far, or a failure if the disk stalls."""
        store = self._store
        if not store:
            return messages.Heartbeat(0)
        # Waiting for a peer counts as activity, so only this node's disk can be so silent.
        is_filling = self._tcp and self._tcp.route and store.bytes_held < store.size
        if is_filling and time.monotonic() - store.last_active > _DISK_SECONDS:
            return messages.RequestFailed(f"its disk took nothing for {_DISK_SECONDS} s; check it")
        return messages.Heartbeat(store.bytes_held)

    def close(self) -> None:
        """Stop serving the broadcast's data to other nodes."""
        self._inbox.on_route = None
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
            self._client.send(messages.MpiBroadcastFailed(str(error).partition("\n")[0]))

    def _fill(self, destination: CopyDestination, request: ReceiveBroadcast) -> Message:
        store = destination.open()
        if not store:
            self._store = destination.open_up_to_date_copy()
            address = self._serve(self._store, request.interface) if self._store else None
            return messages.BroadcastReceived(0, was_warm=True, address=address)
        self._store, source = store, (self._client.server_address, request.source_port)
        reused = self._reuse(destination, store, source)
        address = self._serve(store, request.interface)
        is_on_fast = request.fast_source and address[0] != self._client.own_address
        fast = [(str(request.fast_source), request.source_port)] if is_on_fast else []
        self._tcp = tcp.TcpTransport(store, self._client.secret, [*fast, source], self._client.send)
        transport: tcp.ChunkTransport = self._tcp
        if self._world:
            from ezpz.yeet.mpi import MpiTransport

            transport = MpiTransport(self._world, self._tcp)
        self._inbox.on_route = transport.follow_route
        self._client.send(messages.BroadcastServing(address))
        destination.finish(store)
        return messages.BroadcastReceived(store.received - reused, address=address, reused=reused)

    def _reuse(self, destination: CopyDestination, store: ChunkStore, source: Address) -> int:
        """Return how many bytes the node's other images had in common with this one."""
        if not (images := destination.cached_images()):
            return 0
        from ezpz.yeet.reuse import reuse_image_chunks

        try:
            manifest = tcp.fetch_chunk_digests(source, self._client.secret, store.size)
        except OSError:  # The broadcast itself finds out why.
            return 0
        try:
            reuse_image_chunks(images, store, manifest, destination.task.file_system_offset)
        except BroadcastAborted:
            store.wait_for_all_chunks()
        return store.received

    def _serve(self, store: ChunkStore, interface: str | None) -> Address:
        address = fast_network_address(interface)
        if interface and not address:
            raise EzpzError(f"the node has no interface {interface}; correct EZPZ_YEET_INTERFACE")
        address = address or self._client.own_address
        self._server = tcp.ChunkServer(store, self._client.secret, address)
        return address, self._server.port
