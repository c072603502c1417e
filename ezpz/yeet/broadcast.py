"""Runs a broadcast from the head node: serves the source, directs the nodes, and shows progress."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.network import fast_network_address
from ezpz.common import output
from ezpz.common.errors import EzpzError
from ezpz.common.processes import start_daemon_thread
from ezpz.control.events import ClockTick, Event, SendToNodes
from ezpz.control.gathering import HostResults
from ezpz.control.messages import BroadcastReceived, ReceiveBroadcast, RequestFailed
from ezpz.control.remote_calls import HostGroup, run_with_agent_restarts
from ezpz.control.server import AgentGroup
from ezpz.yeet import chunks, tcp
from ezpz.yeet.chunks import BroadcastAborted, ChunkStore
from ezpz.yeet.destination import CopyDestination, CopyTask, explain_copy_error, was_copy_replaced
from ezpz.yeet.routing import BroadcastRouter, BroadcastStatus
from ezpz.yeet.sources import BroadcastSource

Show = Callable[[BroadcastStatus], None]
Say = Callable[[str], None]

_LOG_SECONDS = 10
_REPLACED = RequestFailed("another broadcast replaced the copy meanwhile; give each its own --dst")


def broadcast_to_hosts(
    source: BroadcastSource,
    task: CopyTask,
    group: HostGroup,
    use_mpi: bool = False,
    show: Show = lambda _: None,
) -> BroadcastStatus:
    """Copy an image, file or folder to all hosts of a group, starting a helper process on each."""
    if group.is_only_local_host:
        return copy_to_this_node(source, task, group.hosts[0], show)
    sender = _Sender(source, task, show, group.say)
    status = sender.status

    def by_mpi(agents: AgentGroup) -> None:
        sender.run(agents, uses_mpi=True)
        if status.pending_hosts(agents.hosts):
            status.mpi_failure = status.mpi_failure or "its agents were lost"

    run_with_agent_restarts(group, status, sender.run, by_mpi if use_mpi else None)
    if status.mpi_failure:
        group.say(f"MPI failed ({status.mpi_failure}), so TCP did the rest.")
    if sender.reopen_suspects(group.hosts):
        run_with_agent_restarts(group, status, sender.run)
    return status


def broadcast_via_agents(
    agents: AgentGroup,
    hosts: Sequence[str],
    source: BroadcastSource,
    task: CopyTask,
    say: Say,
    show: Show,
    spares: int = 0,
) -> BroadcastStatus:
    """Copy an image, file or folder to hosts, through ezpz's already running per-node agents.

    Slow nodes count as failed if there are enough `spares` to replace them all.
    """
    sender = _Sender(source, task, show, say, spares)
    sender.run(agents, hosts)
    if suspects := sender.reopen_suspects(hosts):
        sender.run(agents, suspects)
    return sender.status


class _Sender:
    """The head node's side of one broadcast, which may take several rounds."""

    def __init__(
        self, source: BroadcastSource, task: CopyTask, show: Show, say: Say, spares: int = 0
    ) -> None:
        self._source, self._task, self._spares = source, task, spares
        self._show, self._say = show, say
        self.status = BroadcastStatus()
        self._reported: set[str] = set()

    def run(
        self, agents: AgentGroup, hosts: Sequence[str] | None = None, uses_mpi: bool = False
    ) -> None:
        """Run one round on `hosts`, or else on all that have agents."""
        hosts = agents.hosts if hosts is None else hosts
        server, source, status = agents.server, self._source, self.status
        chunk_server = tcp.ChunkServer(source, server.secret, server.interface)
        interface = os.environ.get("EZPZ_YEET_INTERFACE")
        request = ReceiveBroadcast(
            task=self._task._asdict(),
            interface=interface,
            source_port=chunk_server.port,
            fast_source=None if server.interface else fast_network_address(interface),
            mpi_nodes=len(hosts) if uses_mpi else 0,
            heartbeat_seconds=agents.heartbeat_seconds,
        )
        root = agents.hosts.index(server.local_host) if server.local_host in agents.hosts else None
        router = BroadcastRouter(
            agents.gathering, agents.hosts, root, source.size, status, uses_mpi, server.now
        )

        def listen(event: Event, now: float) -> list[SendToNodes]:
            if source.failure:
                raise source.failure
            if isinstance(event, ClockTick):
                self._show(status)
                self._replace_or_report_slow(agents, router.slow_nodes_if_rest_done())
            routes = router.handle(event, now)
            source.is_suspect = status.source_is_suspect or chunk_server.has_failed_to_read
            return routes

        try:
            agents.gather(agents.heartbeat_request(request), hosts, status, listen)
        finally:
            chunk_server.close()
        if source.failure:
            raise source.failure
        self._report_slow([host for host in status.slow if host in status.done])
        if self._task.kind != "image":  # An image's path has its digest.
            self._confirm(agents, [host for host in hosts if host in status.done])

    def _replace_or_report_slow(self, agents: AgentGroup, left: dict[int, RequestFailed]) -> None:
        if len(left) + len(agents.gathering.failures) > self._spares:
            hosts = [agents.hosts[node] for node in left]
            self._report_slow(hosts, " Only slow nodes are still receiving.")
            return
        for node, failure in left.items():
            agents.gathering.fail_node(node, failure)

    def _report_slow(self, hosts: Sequence[str], ending: str = "") -> None:
        if new := sorted(set(hosts) - self._reported):
            self._reported.update(new)
            example = f" For example, {new[0]}:" if len(new) > 1 else ""
            verb = "are slow." if len(new) > 1 else "is slow:"
            how_slow = self.status.slow[new[0]]
            self._say(f"{compress_hostlist(new)} {verb}{example} {how_slow}.{ending}")

    def _confirm(self, agents: AgentGroup, hosts: Sequence[str]) -> None:
        """Fail the hosts on which another broadcast to the same path came later."""
        results = HostResults()
        agents.call(hosts, results, was_copy_replaced, self._task._asdict())
        for host, is_replaced in results.return_values_of(hosts).items():
            if is_replaced:
                del self.status.done[host]
                self.status.failures[host] = _REPLACED

    def reopen_suspects(self, hosts: Sequence[str]) -> list[str]:
        """Return the hosts that relayed a damaged chunk. The next round checks their copies."""
        status = self.status
        suspects = [host for host in hosts if host in status.suspects and host in status.done]
        if suspects:
            self._task, names = self._task._replace(verify=True), compress_hostlist(suspects)
            self._say(f"A damaged chunk came from {names}; checking that copy.")
        for host in suspects:
            del status.done[host]
        return suspects


def copy_to_this_node(
    source: BroadcastSource, task: CopyTask, host: str, show: Show
) -> BroadcastStatus:
    """Copy an image, file or folder to its target on this machine, without using the network."""
    status, destination = BroadcastStatus(), CopyDestination(task)

    def fill(store: ChunkStore, lane: range) -> None:
        try:
            for index in store.missing(lane):
                while not store.put(index, source.get_chunk(index)):
                    source.is_suspect = True  # The source then hashes, and raises the cause.
                status.held[host] = store.bytes_held
                if lane.start == 0:
                    show(status)
        except (EzpzError, OSError, BroadcastAborted) as error:
            store.abandon(error)

    try:
        store = destination.open()
        if not store:
            status.done[host] = BroadcastReceived(0, was_warm=True)
            return status
        for lane in chunks.chunk_indexes_by_connection(task.size):
            start_daemon_thread(fill, store, lane)
        destination.finish(store)
        status.done[host] = BroadcastReceived(store.received)
    except (EzpzError, OSError) as error:
        if source.failure:
            raise source.failure from None
        if isinstance(error, OSError):
            destination.delete_if_disk_full(error)
        status.failures[host] = RequestFailed(explain_copy_error(error))
    finally:
        destination.release_lock()
    return status


@contextlib.contextmanager
def broadcast_progress(size: int, nodes: int) -> Iterator[Show]:
    """Yield a function that shows a broadcast's progress: as a bar, or as lines in a log."""
    started = last_shown = time.monotonic()
    with contextlib.ExitStack() as stack:
        draw: Callable[[float, str], None] | None = None

        def show(status: BroadcastStatus) -> None:
            nonlocal last_shown, draw
            now, on_terminal = time.monotonic(), sys.stderr.isatty()
            if now - last_shown < (0.5 if on_terminal else max(_LOG_SECONDS, (now - started) / 4)):
                return
            last_shown = now
            settled = status.done.keys() | status.failures.keys()
            held = sum(count for host, count in list(status.held.items()) if host not in settled)
            done, healthy = len(status.done), max(1, nodes - len(status.failures))
            share = (held / max(size, 1) + done) / healthy
            rate = share * size / 1e6 / (now - started)
            text = f"{share:.0%}, {rate:,.1f} MB/s per node, {done} of {nodes} nodes done"
            if on_terminal:
                draw = draw or stack.enter_context(_bar())
                draw(share, text)
            else:
                output.say(text, "yeet")

        yield show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("yeet", BarColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=1)
        yield lambda share, text: display.update(task, completed=share, description=text)
