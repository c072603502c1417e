"""Starts srun or mpiexec with an agent on each node, and ends them again."""

import contextlib
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence

from ezpz.common.files import work_folder
from ezpz.common.processes import ENDING_SIGNALS, deferred_signals
from ezpz.control import events, messages
from ezpz.control.server import AgentGroup, ControlServer, signal_of_event
from ezpz.launch.console import JobConsole, LaunchLog, StdinForwarder
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.request import RunOptions

# Besides the time that a launcher may take, the CLI may need this long between two launchers.
_BETWEEN_LAUNCHERS_SECONDS = 120
_CLEANUP_SECONDS, _WRITING_SECONDS = 30, 0.1


class LauncherRun:
    """One run of the launcher, which may serve several attempts. It lasts until `close`.

    `check` is called at every event while the nodes get ready, and may raise to give up.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        options: RunOptions,
        relay: messages.RelayOutput | None,
        log: LaunchLog,
        check: Callable[[], None],
    ) -> None:
        self.run_id, self.planned_hosts = plan.run_id, plan.layout.hosts
        self.hosts: Sequence[str] = self.planned_hosts
        """The hosts in the launcher's order, which is known once the ranks have started."""
        self.has_run_ranks, self._may_retry = False, options.may_retry
        self.idle_nodes: dict[int, messages.NodeIdle] = {}
        self.emptied_hosts: set[str] = set()
        """The hosts whose agents have said that they left nothing in the node's memory."""
        self.late_signal = 0
        """An ending signal that came while no ranks ran."""
        tasks = plan.tasks_per_node
        console = self.console = JobConsole(relay, len(self.hosts), tasks, log)
        gives_stdin = not relay and StdinForwarder(is_enabled=not log.capture).has_input
        stdio = [None if gives_stdin else subprocess.DEVNULL, *console.launcher_streams]
        self.server = ControlServer(self.hosts, plan.allocation.local_host, plan.argv, stdio, tasks)
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(work_folder("runs", plan.run_id))
            (self.folder / "hosts").write_text(plan.hostfile_text)
            server = stack.enter_context(self.server)
            server.patience = 1
            if options.may_retry:
                patience = plan.start_timeout + _BETWEEN_LAUNCHERS_SECONDS
                server.greet_with(messages.HoldMemoryFolder(options.launch_id, patience))
            console.start(server)
            self.agents = AgentGroup(server, options.kill_after, log.say, check)
            self._cleanup = stack.pop_all()

    def obstacle_to_restart(self) -> str:
        """Return why this launcher and its agents cannot run the ranks again, or else ""."""
        if len(self.idle_nodes.keys() & self.server.connected_nodes) < len(self.hosts):
            return "an agent is lost"
        if reported := max(idle.obstacle for idle in self.idle_nodes.values()):
            return reported
        return "" if self.server.is_launcher_running else "it has ended"

    def start_ranks(self, hosts: Sequence[str], env: Mapping[str, str | None]) -> None:
        """Tell the agents, which are on `hosts`, to start their ranks."""
        self.hosts, self.has_run_ranks, self.idle_nodes = hosts, True, {}
        for node, host in enumerate(hosts):
            self.server.send(events.SendToNodes([node], [messages.StartRanks(host, env)]))

    def note(self, event: events.Event) -> None:
        """Take note of what an agent says after its ranks have ended."""
        match event:
            case events.NodeMessage(node, messages.NodeIdle() as idle):
                self.idle_nodes[node] = idle
            case events.NodeMessage(node, messages.MemoryFolderRemoved()):
                self.emptied_hosts.add(self.hosts[node])

    def serve_event(self) -> None:
        """Wait for the next event while no ranks run. A signal is kept for whoever acts next."""
        event = next(self.server.events)
        self.note(event)
        if (number := signal_of_event(event)) in ENDING_SIGNALS:
            self.late_signal = number
        elif number:
            deferred_signals.add(number)

    def finish_output(self, log: LaunchLog, in_a_hurry: bool) -> None:
        """Write an attempt's last output, and go on with `log`. A signal ends the wait for that."""
        is_written = self.console.end_attempt(log)
        while not (is_written.wait(_WRITING_SECONDS) or in_a_hurry or self.late_signal):
            self.serve_event()

    def close(self, outcome: LaunchOutcome | None, keeps_memory_on: Collection[str] = ()) -> None:
        """End the agents and the launcher. `outcome` is None if the last start has failed."""
        try:
            with self._cleanup:
                if self._may_retry:
                    self._dismiss_agents(keeps_memory_on)
        finally:
            self.late_signal = self.late_signal or self.server.late_signal
            in_a_hurry = not outcome or outcome.signal > 0 or self.late_signal > 0
            self.console.finish(has_started=bool(outcome), in_a_hurry=in_a_hurry)

    def _dismiss_agents(self, keeps_memory_on: Collection[str]) -> None:
        """Only idle agents are waited for. The others end when the server hangs up."""
        server, kept = self.server, set(keeps_memory_on)
        for node, host in enumerate(self.hosts):
            server.send(events.SendToNodes([node], [messages.EndJob(host in kept)]))
        waiting, deadline = list(self.idle_nodes), server.now + _CLEANUP_SECONDS
        signal_before = self.late_signal
        while waiting and server.now < deadline and self.late_signal == signal_before:
            if waiting[-1] in server.connected_nodes:
                self.serve_event()
            else:
                waiting.pop()
                deadline = server.now + _CLEANUP_SECONDS
