"""Shows a broadcast: a bar on a terminal, a line every so often in a log."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.network import bulk_transfer_address
from ezpz.common.errors import EzpzError
from ezpz.control.events import ClockTick, Event, SendToNodes
from ezpz.control.gathering import HostResults
from ezpz.control.messages import BroadcastReceived, ReceiveBroadcast, RequestFailed
from ezpz.control.remote_calls import HostGroup, run_with_agent_restarts
from ezpz.control.server import AgentGroup
from ezpz.yeet import chunks, tcp
from ezpz.yeet.chunks import ChunkStore, CopyAbandoned
from ezpz.yeet.destination import CopyDestination, CopyTask, explain_copy_error, was_replaced
from ezpz.yeet.routing import BroadcastRouter, BroadcastStatus
from ezpz.yeet.sources import BroadcastSource

Show = Callable[[BroadcastStatus], None]
Say = Callable[[str], None]

_REPLACED = RequestFailed("another broadcast replaced the copy meanwhile; give each its own --dst")


def broadcast(
    source: BroadcastSource,
    task: CopyTask,
    fleet: HostGroup,
    use_mpi: bool = False,
    show: Show = lambda _: None,
) -> BroadcastStatus:
    """With agents of its own."""
    if fleet.is_only_local_host:
        return copy_to_this_node(source, task, fleet.hosts[0], show)
    sending = _Sending(source, task, show, fleet.say)
    delivery = sending.delivery

    def by_tcp(crew: AgentGroup) -> None:
        sending.run(crew, crew.hosts)

    def by_mpi(crew: AgentGroup) -> None:
        sending.run(crew, crew.hosts, uses_mpi=True)
        if delivery.unsettled(crew.hosts):
            delivery.mpi_failure = delivery.mpi_failure or "its agents were lost"

    run_with_agent_restarts(fleet, delivery, by_tcp, by_mpi if use_mpi else None)
    if delivery.mpi_failure:
        fleet.say(f"MPI failed ({delivery.mpi_failure}), so TCP did the rest.")
    if sending.reopen_suspects(fleet.hosts):
        run_with_agent_restarts(
            fleet, delivery, lambda crew: sending.run(crew, crew.hosts, verify=True)
        )
    return delivery


def broadcast_with_agents(
    crew: AgentGroup,
    hosts: Sequence[str],
    source: BroadcastSource,
    task: CopyTask,
    say: Say,
    show: Show,
    spares: int = 0,
) -> BroadcastStatus:
    """With the agents of a launch. Slow nodes count as failed if `spares` can replace them all."""
    sending = _Sending(source, task, show, say, spares)
    sending.run(crew, hosts)
    if suspects := sending.reopen_suspects(hosts):
        sending.run(crew, suspects, verify=True)
    return sending.delivery


class _Sending:
    def __init__(
        self, source: BroadcastSource, task: CopyTask, show: Show, say: Say, spares: int = 0
    ) -> None:
        self._source, self._task, self._spares = source, task, spares
        self._show, self._say = show, say
        self.delivery = BroadcastStatus()
        self._named: set[str] = set()

    def run(
        self, crew: AgentGroup, hosts: Sequence[str], uses_mpi: bool = False, verify: bool = False
    ) -> None:
        """`verify` has the copies hashed that are already there."""
        hub, source, delivery = crew.hub, self._source, self.delivery
        server = tcp.ChunkServer(source, hub.secret, hub.interface)
        interface = os.environ.get("EZPZ_YEET_INTERFACE")
        order = ReceiveBroadcast(
            task=self._task._replace(verify=verify or self._task.verify)._asdict(),
            interface=interface,
            source_port=server.port,
            fast_source=None if hub.interface else bulk_transfer_address(interface),
            mpi_nodes=len(hosts) if uses_mpi else 0,
            heartbeat_seconds=crew.heartbeat_seconds,
        )
        root = crew.hosts.index(hub.local_host) if hub.local_host in crew.hosts else None
        routing = BroadcastRouter(
            crew.gathering, crew.hosts, root, source.size, delivery, uses_mpi, hub.now
        )

        def listen(event: Event, now: float) -> list[SendToNodes]:
            if source.failure:
                raise source.failure
            if isinstance(event, ClockTick):
                self._show(delivery)
                self._deal_with_slow(crew, routing.only_slow_ones_left())
            routes = routing.handle(event, now)
            source.is_suspect = delivery.source_is_suspect or server.has_failed_to_read
            return routes

        try:
            crew.gather(crew.watched(order), hosts, delivery, listen)
        finally:
            server.close()
        if source.failure:
            raise source.failure
        self._name([host for host in delivery.slow if host in delivery.done])
        if self._task.kind != "image":  # An image's path has its digest.
            self._confirm(crew, [host for host in hosts if host in delivery.done])

    def _deal_with_slow(self, crew: AgentGroup, left: dict[int, RequestFailed]) -> None:
        if len(left) + len(crew.gathering.failures) > self._spares:
            self._name([crew.hosts[node] for node in left], " Only slow nodes are still receiving.")
            return
        for node, failure in left.items():
            crew.gathering.fail(node, failure)

    def _name(self, hosts: Sequence[str], ending: str = "") -> None:
        if new := sorted(set(hosts) - self._named):
            self._named.update(new)
            example = f" For example, {new[0]}:" if len(new) > 1 else ""
            verb = "are slow." if len(new) > 1 else "is slow:"
            self._say(
                f"{compress_hostlist(new)} {verb}{example} {self.delivery.slow[new[0]]}.{ending}"
            )

    def _confirm(self, crew: AgentGroup, hosts: Sequence[str]) -> None:
        """Two broadcasts to one path take turns on each node, but not in the same order."""
        tally = HostResults()
        crew.call(hosts, tally, was_replaced, self._task._asdict())
        for host, is_replaced in tally.values_of(hosts).items():
            if is_replaced:
                del self.delivery.done[host]
                self.delivery.failures[host] = _REPLACED

    def reopen_suspects(self, hosts: Sequence[str]) -> list[str]:
        delivery = self.delivery
        suspects = [host for host in hosts if host in delivery.suspects and host in delivery.done]
        if suspects:
            self._say(
                f"A damaged chunk came from {compress_hostlist(suspects)}; checking that copy."
            )
        for host in suspects:
            del delivery.done[host]
        return suspects


def copy_to_this_node(
    source: BroadcastSource, task: CopyTask, host: str, show: Show
) -> BroadcastStatus:
    delivery, destination = BroadcastStatus(), CopyDestination(task)

    def fill(store: ChunkStore, lane: range) -> None:
        try:
            for index in store.missing(lane):
                while not store.put(index, source.get(index)):
                    source.is_suspect = True  # Now it checks for itself, and says what is wrong.
                delivery.held[host] = store.held
                if lane.start == 0:
                    show(delivery)
        except (EzpzError, OSError, CopyAbandoned) as error:
            store.abandon(error)

    try:
        if not (store := destination.open()):
            delivery.done[host] = BroadcastReceived(0, was_warm=True)
            return delivery
        for lane in chunks.split_into_lanes(task.size):
            threading.Thread(target=fill, args=(store, lane), daemon=True).start()
        destination.finish(store)
        delivery.done[host] = BroadcastReceived(store.received)
    except (EzpzError, OSError) as error:
        if source.failure:
            raise source.failure from None
        if isinstance(error, OSError):
            destination.discard(error)
        delivery.failures[host] = RequestFailed(explain_copy_error(error))
    finally:
        destination.release()
    return delivery


_LOG_SECONDS = 10


@contextlib.contextmanager
def broadcast_progress(size: int, nodes: int) -> Iterator[Callable[[BroadcastStatus], None]]:
    started = last_shown = time.monotonic()
    with contextlib.ExitStack() as stack:
        draw: Callable[[float, str], None] | None = None

        def show(delivery: BroadcastStatus) -> None:
            nonlocal last_shown, draw
            now, on_terminal = time.monotonic(), sys.stderr.isatty()
            if now - last_shown < (0.5 if on_terminal else max(_LOG_SECONDS, (now - started) / 4)):
                return
            last_shown = now
            settled = delivery.done.keys() | delivery.failures.keys()
            held = sum(count for host, count in list(delivery.held.items()) if host not in settled)
            share = (held / max(size, 1) + len(delivery.done)) / max(
                1, nodes - len(delivery.failures)
            )
            rate = share * size / 1e6 / (now - started)
            done = len(delivery.done)
            text = f"{share:.0%}, {rate:,.1f} MB/s per node, {done} of {nodes} nodes done"
            if on_terminal:
                draw = draw or stack.enter_context(_bar())
                draw(share, text)
            else:
                print(f"yeet: {text}", file=sys.stderr, flush=True)

        yield show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("yeet", BarColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=1)
        yield lambda share, text: display.update(task, completed=share, description=text)
