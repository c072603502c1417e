"""On the head node: gets a source to every host."""

import os
import threading
from collections.abc import Callable, Sequence

from ezpz.cluster.hostlist import fold
from ezpz.control.calls import Fleet, until_settled
from ezpz.control.crew import Crew
from ezpz.control.events import Event, Send, Tick
from ezpz.control.messages import Failed, Receive, Received
from ezpz.errors import EzpzError
from ezpz.yeet import tcp, topology
from ezpz.yeet.chunks import Abandoned, ChunkStore
from ezpz.yeet.destination import Destination, Task, explain
from ezpz.yeet.routing import Delivery, Routing
from ezpz.yeet.sources import Source

Show = Callable[[Delivery], None]


def broadcast(
    source: Source, task: Task, fleet: Fleet, use_mpi: bool = False, show: Show = lambda _: None
) -> Delivery:
    """With agents of its own."""
    if fleet.is_only_here:
        return copy_here(source, task, fleet.hosts[0], show)
    delivery = Delivery()

    def by_tcp(crew: Crew) -> None:
        _send(crew, crew.hosts, source, task, delivery, show)

    def by_mpi(crew: Crew) -> None:
        _send(crew, crew.hosts, source, task, delivery, show, uses_mpi=True)
        if delivery.unsettled(crew.hosts):
            delivery.mpi_failure = delivery.mpi_failure or "its agents were lost"

    until_settled(fleet, delivery, by_tcp, by_mpi if use_mpi else None)
    if delivery.mpi_failure:
        fleet.say(f"MPI failed ({delivery.mpi_failure}), so TCP did the rest.")
    if _reopen_suspects(delivery, fleet.hosts, fleet.say):
        task = task._replace(verify=True)
        until_settled(fleet, delivery, by_tcp)
    return delivery


def broadcast_with(
    crew: Crew,
    hosts: Sequence[str],
    source: Source,
    task: Task,
    say: Callable[[str], None],
    show: Show,
) -> Delivery:
    """With the agents of a launch."""
    delivery = Delivery()
    _send(crew, hosts, source, task, delivery, show)
    if suspects := _reopen_suspects(delivery, hosts, say):
        _send(crew, suspects, source, task._replace(verify=True), delivery, show)
    return delivery


def _reopen_suspects(
    delivery: Delivery, hosts: Sequence[str], say: Callable[[str], None]
) -> list[str]:
    suspects = [host for host in hosts if host in delivery.suspects and host in delivery.done]
    if suspects:
        say(f"A damaged chunk came from {fold(suspects)}; checking that copy.")
    for host in suspects:
        del delivery.done[host]
    return suspects


def _send(
    crew: Crew,
    hosts: Sequence[str],
    source: Source,
    task: Task,
    delivery: Delivery,
    show: Show,
    uses_mpi: bool = False,
) -> None:
    hub, interface = crew.hub, os.environ.get("EZPZ_YEET_INTERFACE")
    mpi_nodes = len(hosts) if uses_mpi else 0
    order = crew.watched(Receive(task._asdict(), interface, mpi_nodes, crew.heartbeat_seconds))
    root = crew.hosts.index(hub.local_host) if hub.local_host in crew.hosts else None
    server = tcp.Server(source, hub.secret, hub.interface)
    routing = Routing(crew.gathering, crew.hosts, root, server.port, delivery, uses_mpi, hub.now)

    def listen(event: Event, now: float) -> list[Send]:
        if source.failure:
            raise source.failure
        if isinstance(event, Tick):
            show(delivery)
        return routing.handle(event, now)

    try:
        crew.gather(order, hosts, delivery, listen)
    finally:
        server.close()


def copy_here(source: Source, task: Task, host: str, show: Show) -> Delivery:
    delivery, destination = Delivery(), Destination(task)

    def fill(store: ChunkStore, lane: range) -> None:
        try:
            for index in store.missing(lane):
                store.put(index, source.get(index))
                delivery.held[host] = store.held
                if lane.start == 0:
                    show(delivery)
        except (EzpzError, Abandoned) as error:
            store.abandon(error)

    try:
        if not (store := destination.open()):
            delivery.done[host] = Received(0, was_warm=True)
            return delivery
        for lane in topology.lanes(task.size):
            threading.Thread(target=fill, args=(store, lane), daemon=True).start()
        destination.finish(store)
        delivery.done[host] = Received(store.received)
    except (EzpzError, OSError) as error:
        if source.failure:
            raise source.failure from None
        if isinstance(error, OSError):
            destination.discard(error)
        delivery.failures[host] = Failed(explain(error))
    finally:
        destination.release()
    return delivery
