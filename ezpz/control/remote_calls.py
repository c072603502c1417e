"""Runs work on many hosts outside a launch, as `ezpz yeet` and `ezpz kill` do."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ezpz.cluster.allocation import Allocation, find_launcher
from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.launchers import Launcher, LauncherStep, start_timeout
from ezpz.common.commands import find_program, node_module_argv
from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.processes import Interrupted
from ezpz.control.gathering import HostResults
from ezpz.control.messages import CallResult, RequestFailed
from ezpz.control.server import AgentGroup, ControlServer, RemoteFunction
from ezpz.control.ssh_launcher import SshLauncher

# A launcher must not take one agent's death for the end of all.
_IGNORE_EXIT_STATUS = ["/bin/sh", "-c", '"$@"; exit 0', "sh"]
_MAX_ROUNDS = 5

AgentWork = Callable[[AgentGroup], None]
"""A function that sends one request to all the agents of a group, and records their replies."""


@dataclass(frozen=True)
class HostGroup:
    """Hosts on which ezpz works outside a launch, and the launcher or ssh that reaches them."""

    hosts: Sequence[str]
    local_host: str | None
    say: Callable[[str], None]
    launcher: Launcher | None = None
    """None means ssh."""
    needs_pmi2: bool = False
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)

    @property
    def is_only_local_host(self) -> bool:
        """Whether this machine is the only host, so that no agent is needed."""
        return list(self.hosts) == [self.local_host]


def hosts_with_launcher(
    allocation: Allocation, launcher: str | None, say: Callable[[str], None]
) -> HostGroup:
    """Return an allocation's hosts with the launcher to reach them. ssh is the last resort."""
    start_timeout(allocation.env)  # A bad value is refused before anything starts.
    # On the known sites, the default PMI is the one that the host's MPI speaks.
    needs_pmi2 = allocation.site is None
    group = HostGroup(allocation.hosts, allocation.local_host, say, needs_pmi2=needs_pmi2)
    if launcher == "ssh" or group.is_only_local_host:
        return group
    try:
        return replace(group, launcher=find_launcher(allocation, group.hosts, launcher))
    except EzpzError:
        if launcher:
            raise
        say("there is no srun or mpiexec, so the agents start through ssh")
        return group


def call_on_hosts(group: HostGroup, function: RemoteFunction, *arguments: object) -> HostResults:
    """Call a function on every host that is up, and return the results and the failures."""
    if group.is_only_local_host:
        return HostResults({group.hosts[0]: CallResult(function(*arguments))})
    results = HostResults()

    def call(agents: AgentGroup) -> None:
        agents.call(agents.hosts, results, function, *arguments)

    run_with_agent_restarts(group, results, call)
    return results


def run_with_agent_restarts(
    group: HostGroup, results: HostResults, work: AgentWork, with_mpi: AgentWork | None = None
) -> None:
    """Start agents and do `work`, again and again, until each host has replied or failed.

    `with_mpi` replaces `work` in the first round, whose agents can then use MPI.
    """
    launcher = group.launcher or _find_ssh()
    why = "no launcher could start ezpz there; install MPI or ssh"
    for _ in range(_MAX_ROUNDS):
        if not launcher:
            break
        progress, hosts = results.progress, results.pending_hosts(group.hosts)
        with _start_agents(group, launcher, hosts, uses_mpi=bool(with_mpi)) as server:
            (with_mpi or work)(AgentGroup(server))
            if any(host not in results.done for host in hosts):
                server.patience = 0.5  # The launcher would wait for the nodes that are gone.
        if server.late_signal:
            raise Interrupted(server.late_signal)
        if not (rest := results.pending_hosts(group.hosts)):
            break
        why = f"{launcher.name} kept losing its agent; see its messages above"
        if with_mpi:
            with_mpi = None
        elif results.progress <= progress:
            launcher = None if isinstance(launcher, SshLauncher) else _find_ssh()
        if launcher:
            group.say(f"Starting again on {compress_hostlist(rest)}, with {launcher.name}.")
    for host in results.pending_hosts(group.hosts):
        results.failures[host] = RequestFailed(why)


def _find_ssh() -> Launcher | None:
    program = find_program("ssh")
    return SshLauncher(program) if program else None


@contextlib.contextmanager
def _start_agents(
    group: HostGroup, launcher: Launcher, hosts: Sequence[str], uses_mpi: bool
) -> Iterator[ControlServer]:
    agent = [*node_module_argv("ezpz.node.agent", needs_packages=uses_mpi), launcher.rank_variable]
    with work_folder("runs") as folder:
        hostfile, wants_pmi2 = folder / "hosts", uses_mpi and group.needs_pmi2
        step = LauncherStep(hosts, 1, str(hostfile), list(group.env), wants_pmi2=wants_pmi2)
        hostfile.write_text(launcher.hostfile_text(step))
        argv = [*launcher.argv(step), *_IGNORE_EXIT_STATUS, *agent]
        with ControlServer(hosts, group.local_host, argv, env=group.env) as server:
            yield server
