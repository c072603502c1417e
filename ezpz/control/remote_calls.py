"""Work on every host outside a launch. The agents start again for as long as that helps."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ezpz.cluster.allocation import Allocation, find_launcher
from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.launchers import Launcher, LauncherStep, start_timeout
from ezpz.common.commands import find_program, node_module_argv
from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.processes import Interrupted
from ezpz.control.gathering import HostResults
from ezpz.control.messages import CallResult, RequestFailed
from ezpz.control.server import AgentGroup, ControlServer
from ezpz.control.ssh_launcher import SshLauncher

# A launcher must not take one agent's death for the end of all.
_SHIELD = ["/bin/sh", "-c", '"$@"; exit 0', "sh"]
_MAX_ROUNDS = 5

AgentWork = Callable[[AgentGroup], None]
"""Gives all of a crew an order, and puts the results into a tally."""


@dataclass(frozen=True)
class HostGroup:
    hosts: Sequence[str]
    local_host: str | None
    say: Callable[[str], None]
    launcher: Launcher | None = None
    """None: ssh."""
    needs_pmi2: bool = False

    @property
    def is_only_local_host(self) -> bool:
        return list(self.hosts) == [self.local_host]


def find_host_group(
    allocation: Allocation, launcher: str | None, say: Callable[[str], None]
) -> HostGroup:
    start_timeout()  # A bad value is refused before anything starts.
    # On the known sites, the default PMI is the one that the host's MPI speaks.
    fleet = HostGroup(
        allocation.hosts, allocation.local_host, say, needs_pmi2=allocation.site is None
    )
    if launcher == "ssh" or fleet.is_only_local_host:
        return fleet
    try:
        return replace(fleet, launcher=find_launcher(allocation, fleet.hosts, launcher))
    except EzpzError:
        if launcher:
            raise
        say("there is no srun or mpiexec, so the agents start through ssh")
        return fleet


def call_on_hosts(
    fleet: HostGroup, function: Callable[..., object], *arguments: object
) -> HostResults:
    """Call a function on every host that is up. Arguments and results are of plain types."""
    tally = HostResults()
    if fleet.is_only_local_host:
        tally.done[fleet.hosts[0]] = CallResult(function(*arguments))
    else:
        run_with_agent_restarts(
            fleet, tally, lambda crew: crew.call(crew.hosts, tally, function, *arguments)
        )
    return tally


def run_with_agent_restarts(
    fleet: HostGroup, tally: HostResults, work: AgentWork, with_mpi: AgentWork | None = None
) -> None:
    """`with_mpi` takes the place of `work` in the first round, whose agents can use MPI."""
    launcher = fleet.launcher or _ssh()
    why = "no launcher could start ezpz there; install MPI or ssh"
    for _ in range(_MAX_ROUNDS):
        if not launcher:
            break
        progress = tally.progress
        _run_round(fleet, launcher, tally, with_mpi or work, uses_mpi=bool(with_mpi))
        if not (rest := tally.unsettled(fleet.hosts)):
            break
        why = f"{launcher.name} kept losing its agent; see its messages above"
        if with_mpi:
            with_mpi = None
        elif tally.progress <= progress:
            launcher = None if isinstance(launcher, SshLauncher) else _ssh()
        if launcher:
            fleet.say(f"Starting again on {compress_hostlist(rest)}, with {launcher.name}.")
    tally.failures.update(dict.fromkeys(tally.unsettled(fleet.hosts), RequestFailed(why)))


def _ssh() -> Launcher | None:
    return SshLauncher(program) if (program := find_program("ssh")) else None


def _run_round(
    fleet: HostGroup, launcher: Launcher, tally: HostResults, work: AgentWork, uses_mpi: bool
) -> None:
    hosts = tally.unsettled(fleet.hosts)
    agent = [*node_module_argv("ezpz.node.agent", needs_packages=uses_mpi), launcher.rank_variable]
    with work_folder("runs") as folder:
        wants_pmi2 = uses_mpi and fleet.needs_pmi2
        step = LauncherStep(
            hosts, 1, str(folder / "hosts"), list(os.environ), wants_pmi2=wants_pmi2
        )
        (folder / "hosts").write_text(launcher.hostfile_text(step))
        with ControlServer(
            hosts, fleet.local_host, [*launcher.argv(step), *_SHIELD, *agent]
        ) as hub:
            work(AgentGroup(hub))
            if any(host not in tally.done for host in hosts):
                hub.patience = 0.5  # It would wait for the nodes that are gone.
    if hub.late_signal:
        raise Interrupted(hub.late_signal)
