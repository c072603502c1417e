"""Gets a source to every host, starting the agents again for as long as that helps."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.hostlist import fold
from ezpz.cluster.hostnames import HostIndex
from ezpz.cluster.launchers import Launcher, Step, find_launcher
from ezpz.cluster.programs import find_program
from ezpz.cluster.scratch import work_folder
from ezpz.cluster.startup import start_timeout
from ezpz.control import Message, node_program
from ezpz.control.hub import Hub
from ezpz.control.ssh import Ssh
from ezpz.errors import EzpzError
from ezpz.yeet import topology
from ezpz.yeet.chunks import Abandoned, ChunkStore
from ezpz.yeet.destination import Destination, Task, explain
from ezpz.yeet.routing import UNREACHABLE, Round, Tally, unreachable
from ezpz.yeet.sources import Source

# A launcher must not take one agent's death for the end of all.
_SHIELD = ["/bin/sh", "-c", '"$@"; exit 0', "sh"]
_MAX_ROUNDS = 5


@dataclass(frozen=True)
class Fleet:
    hosts: Sequence[str]
    launcher: Launcher | None
    """None: ssh."""
    say: Callable[[str], None]
    show: Callable[[Tally], None] = lambda _: None
    needs_pmi2: bool = False
    launcher_flags: Sequence[str] = ()

    @property
    def is_only_here(self) -> bool:
        return len(self.hosts) == 1 and bool(HostIndex(self.hosts).this_machine())


def find_fleet(allocation: Allocation, launcher: str | None, say: Callable[[str], None]) -> Fleet:
    start_timeout()  # A bad value is refused before anything starts.
    # On the known sites, the default PMI is the one that the host's MPI speaks.
    fleet = Fleet(allocation.hosts, None, say, needs_pmi2=allocation.site is None)
    if launcher == "ssh" or fleet.is_only_here:
        return fleet
    try:
        return replace(fleet, launcher=find_launcher(allocation, fleet.hosts, launcher))
    except EzpzError:
        if launcher:
            raise
        say("there is no srun or mpiexec, so the agents start through ssh")
        return fleet


def broadcast(source: Source, task: Task, fleet: Fleet, use_mpi: bool = False) -> Tally:
    tally = Tally()
    if fleet.is_only_here:
        _copy_here(source, task, fleet, tally)
        return tally
    order = {"task": task, "interface": os.environ.get("EZPZ_YEET_INTERFACE")}
    _until_settled(order, source, fleet, tally, use_mpi)
    if tally.mpi_failure:
        fleet.say(f"MPI failed ({tally.mpi_failure}), so TCP did the rest.")
    if suspects := [host for host in fleet.hosts if host in tally.suspects & tally.done.keys()]:
        fleet.say(f"A damaged chunk came from {fold(suspects)}; checking that copy.")
        for host in suspects:
            del tally.done[host]
        recheck = task._replace(verify=True)
        _until_settled(order | {"task": recheck}, source, fleet, tally, use_mpi=False)
    return tally


def ask(fleet: Fleet, function: Callable[..., object], *arguments: object) -> Tally:
    """Call a function on every host that is up. Each result is under "answer", by way of JSON."""
    tally = Tally()
    if fleet.is_only_here:
        tally.done[fleet.hosts[0]] = {"answer": function(*arguments)}
    else:
        order = {"call": (function.__module__, function.__name__), "arguments": arguments}
        _until_settled(order, None, fleet, tally, use_mpi=False)
    return tally


def _until_settled(
    order: Message, source: Source | None, fleet: Fleet, tally: Tally, use_mpi: bool
) -> None:
    def unsettled() -> list[str]:
        return [host for host in fleet.hosts if host not in tally.done and host not in tally.failed]

    launcher = fleet.launcher or _ssh()
    why = "no launcher could start ezpz there; install MPI or ssh"
    for _ in range(_MAX_ROUNDS):
        hosts, progress = unsettled(), sum(tally.held.values())
        if not hosts or not launcher:
            break
        status = _run_round(order, source, hosts, launcher, fleet, tally, use_mpi)
        if not (left := unsettled()):
            break
        if status is not None:
            alive = sorted(tally.joined, key=lambda host: host not in tally.done)
            tally.failed |= dict.fromkeys(unreachable(left, alive), UNREACHABLE)
        why = f"{launcher.name} kept losing its agent; see its messages above"
        has_helped = len(unsettled()) < len(hosts) or sum(tally.held.values()) > progress
        if use_mpi:
            tally.mpi_failure, use_mpi = tally.mpi_failure or "its agents were lost", False
        elif not has_helped:
            launcher = None if isinstance(launcher, Ssh) else _ssh()
        if launcher and unsettled():
            fleet.say(f"Starting again on {fold(unsettled())}, with {launcher.name}.")
    tally.failed |= dict.fromkeys(unsettled(), why)


def _ssh() -> Launcher | None:
    return Ssh(program) if (program := find_program("ssh")) else None


def _run_round(
    order: Message,
    source: Source | None,
    hosts: Sequence[str],
    launcher: Launcher,
    fleet: Fleet,
    tally: Tally,
    use_mpi: bool,
) -> int | None:
    """Return the launcher's exit status, if it ended by itself."""
    agent = [*node_program("ezpz.node.receiver"), launcher.rank_variable]
    if use_mpi:
        agent.remove("-S")  # mpi4py is in site-packages.
        agent.append(str(len(hosts)))
    here = HostIndex(hosts).this_machine()
    root = hosts.index(here) if here else None
    with work_folder("runs") as folder:
        wants_pmi2 = use_mpi and fleet.needs_pmi2
        step = Step(hosts, 1, str(folder / "hosts"), list(os.environ), wants_pmi2=wants_pmi2)
        Path(folder, "hosts").write_text(launcher.hostfile_text(step))
        flags = fleet.launcher_flags if launcher is fleet.launcher else ()
        argv = [*launcher.argv(step), *flags, *_SHIELD, *agent]
        with Hub(hosts, argv) as hub:
            round_ = Round(hub, hosts, root, tally, use_mpi)
            round_.run(order, source, lambda: fleet.show(tally))
            if any(host not in tally.done for host in hosts):
                hub.patience = 0.5  # It would wait for the nodes that are gone.
    return round_.launcher_status


def _copy_here(source: Source, task: Task, fleet: Fleet, tally: Tally) -> None:
    (host,), destination = fleet.hosts, Destination(task)

    def fill(store: ChunkStore, lane: range) -> None:
        try:
            for index in store.missing(lane):
                store.put(index, source.get(index))
                tally.held[host] = store.held
                if lane.start == 0:
                    fleet.show(tally)
        except (EzpzError, Abandoned) as error:
            store.abandon(error)

    try:
        if not (store := destination.open()):
            tally.done[host] = {"received": 0, "warm": True}
            return
        for lane in topology.lanes(task.size):
            threading.Thread(target=fill, args=(store, lane), daemon=True).start()
        destination.finish(store)
        tally.done[host] = {"received": store.received}
    except (EzpzError, OSError) as error:
        if source.failure:
            raise source.failure from None
        if isinstance(error, OSError):
            destination.discard(error)
        tally.failed[host] = explain(error)
    finally:
        destination.release()
