"""Runs one attempt of a launch: readies the nodes, starts the ranks, and sees them out.

This file does the I/O. While the ranks run, `supervisor.py` makes the decisions.
"""

import collections
import itertools
import math
import os
import re
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.hosts import HostnameMatcher, abbreviate_hosts, summarize_host_errors
from ezpz.cluster.launchers import LocalLauncher
from ezpz.cluster.schedulers import scheduler_named
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask
from ezpz.common.processes import ENDING_SIGNALS, Interrupted, deferred_signals
from ezpz.control import events, messages
from ezpz.control.gathering import AGENT_DIED, AgentRequest, HostResults, start_timeout_reason
from ezpz.control.messages import Message, NodeReady, RelayOutput
from ezpz.control.server import signal_of_event
from ezpz.launch import diagnosis
from ezpz.launch.console import LaunchLog, StdinForwarder
from ezpz.launch.diagnosis import LaunchOutcome, NodesFailed
from ezpz.launch.launcher_run import LauncherRun
from ezpz.launch.live import LiveStatus
from ezpz.launch.plan import LaunchPlan, dropped_variables_message
from ezpz.launch.request import RunOptions
from ezpz.launch.resources import explain_image_gpu_mismatch, explain_missing_gpus
from ezpz.launch.supervisor import PrintLogLine, PublishStacks, RankSupervisor, ShowFilteredLines
from ezpz.launch.walltime import WalltimeWarning
from ezpz.launch.watchdog import report_interval
from ezpz.store import Store

if TYPE_CHECKING:
    from ezpz.launch.kept_nodes import KeptNodes

# With more ranks than this, any line that they share on stderr is shown once, not only errors.
_FEW_RANKS = 16
_OUTPUT_BYTES_IN_FLIGHT = 32 << 20
_MESSAGES_PER_SECOND = 10_000
_MIN_TRIAL_SECONDS = 0.1
_CONNECT_SECONDS = 30


class LaunchAttempt:
    """One try at running a job's ranks.

    `warning` is None without `--warn-before`, and `kept` unless the launch may retry.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        options: RunOptions,
        log: LaunchLog,
        warning: WalltimeWarning | None,
        status: LiveStatus | None = None,
        kept: "KeptNodes | None" = None,
    ) -> None:
        if not (plan.container and plan.container.image.sha256):
            options = options._replace(kernel_bytes=0)  # Kernels are kept by the image's digest.
        self._plan, self._options, self._log, self._warning = plan, options, log, warning
        self._scheduler = scheduler_named(plan.allocation.scheduler)
        self._relay, self._status, self._kept = self._output_relay(), status, kept

    def run(self) -> LaunchOutcome:
        """Run the ranks and return the outcome, or raise `NodesFailed` or `WalltimeNearlyOver`."""
        plan, options, log = self._plan, self._options, self._log
        if launcher := self._kept and self._kept.launcher_for(plan):
            launcher.console.begin_attempt(log)
            try:
                return self._run_under(launcher, is_staged=True)
            except NodesFailed as error:  # New agents will show whether a node is at fault.
                log.say(f"Starting the launcher anew, after this: {error}", "W")
        is_staged = True
        if plan.container:
            from ezpz.launch.staging import try_staging_locally

            is_staged = try_staging_locally(plan, log)
        check = self._warning.raise_if_too_late if self._warning else lambda: None
        return self._run_under(LauncherRun(plan, options, self._relay, log, check), is_staged)

    def _run_under(self, launcher: LauncherRun, is_staged: bool) -> LaunchOutcome:
        self._launcher, self._agents = launcher, launcher.agents
        self._server, self._console = launcher.server, launcher.console
        stdin, outcome, may_go_on = StdinForwarder(not self._log.capture), None, False
        try:
            outcome = self._start_and_supervise(is_staged, stdin)
            may_go_on = bool(outcome.status)
        except NodesFailed:
            may_go_on = True
            raise
        finally:
            stdin.stop()
            if self._kept:
                self._kept.end_attempt(launcher, outcome, may_go_on)
            else:
                launcher.close(outcome)
            if launcher.late_signal and not outcome:
                raise Interrupted(launcher.late_signal)
        error = launcher.console.write_error
        if not outcome.status and error and not isinstance(error, BrokenPipeError):
            outcome = diagnosis.output_error_outcome(error)._replace(signal=outcome.signal)
        return outcome._replace(signal=outcome.signal or launcher.late_signal)

    def _start_and_supervise(self, is_staged: bool, stdin: StdinForwarder) -> LaunchOutcome:
        options, server, began = self._options, self._server, self._server.now
        if self._plan.container:
            self._stage(is_staged)
        if self._status:
            self._status.note_staged()
        job = self._job = self._start_ranks()
        if self._status:
            self._status.note_ranks_start(job, self._launcher.run_id)
        if self._relay:
            stdin.start(server)
        if self._kept:
            self._kept.note_ranks_start(self._plan, options)
        if options.kill_after:
            left = options.kill_after - (server.now - began)
            options = options._replace(kill_after=max(left, _MIN_TRIAL_SECONDS))
        return self._supervise(RankSupervisor(job, options, server.now), stdin)

    def _stage(self, has_image: bool) -> None:
        from ezpz.launch.staging import NodeStager

        stager, hosts = NodeStager(self._plan, self._log, self._agents), self._plan.layout.hosts
        if not has_image:
            stager.stage_image(hosts, len(self._options.spares))
        new = [host for host in hosts if not (self._kept and host in self._kept.used_hosts)]
        if self._options.kernel_bytes and new:
            stager.send_compiled_kernels(new, self._launcher.folder)

    def _output_relay(self) -> RelayOutput | None:
        """Return how the nodes send output, or None for a lone rank that keeps the terminal."""
        plan, options, log = self._plan, self._options, self._log
        is_alone = plan.tasks_per_node == 1 and isinstance(plan.launcher, LocalLauncher)
        if is_alone and not (options.timeout or options.filters or log.files or log.capture):
            return None
        nodes, site = len(plan.layout.hosts), plan.allocation.site
        unwanted = [re.escape(os.fsencode(text)) for text in options.filters if text]
        if site:
            unwanted += [pattern.encode() for pattern in site.launch.noise]
        return RelayOutput(
            window=min(max(_OUTPUT_BYTES_IN_FLIGHT // nodes, 1 << 13), 1 << 20),
            interval=nodes / _MESSAGES_PER_SECOND,
            unwanted=unwanted,
            folds_every_line=nodes * plan.tasks_per_node > _FEW_RANKS,
            is_logged=bool(log.files),
            looks_for_progress=options.may_retry,
            uses_launcher_stdio=plan.launcher_shows_output,
        )

    def _start_ranks(self) -> diagnosis.RunningJob:
        """Wait until every node is ready, agree on MASTER_ADDR, and tell the ranks to start."""
        plan, agents, say = self._plan, self._agents, self._console.say
        timeout = self._options.kill_after or plan.start_timeout
        reason = start_timeout_reason(timeout)
        setup = [] if self._launcher.has_run_ranks else self._setup_messages()
        request = AgentRequest([*setup, self._job_message()], timeout, reason, ends_on_failure=True)
        answers = [one for one in self._ask(request, agents.hosts) if isinstance(one, NodeReady)]
        hosts = _hosts_in_use(plan, [answer.host for answer in answers])
        _require_gpus(plan, hosts, answers)
        first = answers[0]
        # A program that finds no checkpoint or no data may well go on without, and exit with 0.
        if first.unbound:
            raise EzpzError(plan.redact_words(first.unbound[:1])[0])
        hosts_by_note = collections.defaultdict(list)
        for host, answer in zip(hosts, answers, strict=True):
            for note in answer.notes:
                hosts_by_note[note].append(host)
        for note, where in hosts_by_note.items():
            is_general = len(where) == len(hosts) or where == hosts[:1]
            say(note if is_general else f"{abbreviate_hosts(where)}: {note}", "W")
        lacking = [answer.missing_fabric_libraries for answer in answers]
        if nodes := list(itertools.compress(hosts, lacking)):
            names = ", ".join(dict.fromkeys(itertools.chain(*lacking)))
            cause = f"its libraries lack {names} in the container on {abbreviate_hosts(nodes)}"
            raise diagnosis.FabricLibrariesMissing(cause, nodes)
        if plan.fabric.announcement:
            say(plan.fabric.announcement)
        if plan.host_only_variables or first.hidden:
            say(*dropped_variables_message(plan.host_only_variables, first.hidden, plan.user_env))
        master = self._choose_master(hosts, first)
        if gone := [agents.hosts[node] for node in sorted(agents.gathering.left)]:
            raise NodesFailed(f"{abbreviate_hosts(gone)}: {AGENT_DIED}", gone)
        if agents.gathering.is_launcher_lost:
            raise diagnosis.launcher_start_failure(plan.launcher.name, agents.gathering, hosts)

        env = {**first.hidden, **plan.fabric.variables, **master}
        if self._options.on_start:
            self._options.on_start()
        self._launcher.start_ranks(hosts, env)
        return diagnosis.RunningJob(
            hosts,
            plan.tasks_per_node,
            plan.layout.per_node,
            nested=plan.nested.name if plan.nested else None,
            launcher=plan.launcher.program or "the launcher",
            user_env=plan.user_env,
            kill_delay=self._scheduler.kill_delay if self._scheduler else None,
            is_independent=plan.is_independent,
            relays_output=bool(self._relay),
        )

    def _setup_messages(self) -> list[Message]:
        plan, options = self._plan, self._options
        container, gpus = plan.container, plan.gpus
        setup: list[Message] = []
        if container:
            setup.append(container.as_agent_message())
            if options.kernel_bytes:
                stem = container.kernel_archive_prefix(Store())
                setup.append(messages.SaveKernelCache(str(stem), options.kernel_bytes))
        if gpus:
            knows_architectures = not container or container.image.metadata.get("architectures")
            # Asking takes an import of torch, for which the fabric's timed trials have no time.
            asks_torch = not (knows_architectures or options.kill_after)
            here = socket.gethostname()
            setup.append(messages.UseGpus(gpus.vendor, gpus.masks, here, gpus.claimed, asks_torch))
        if self._relay:
            setup.append(self._relay)
        return setup

    def _job_message(self) -> messages.PrepareJob:
        plan, options, scheduler = self._plan, self._options, self._scheduler
        binding, nested = plan.binding, plan.nested
        look_seconds, report_seconds = report_interval(len(plan.layout.hosts), options.timeout)
        return messages.PrepareJob(
            cwd=plan.cwd,
            env=dict(plan.env),
            unset=list(plan.unset),
            non_shell_env={k: v for k, v in plan.user_env.items() if not k.isidentifier()},
            nodes=len(plan.layout.hosts),
            per_node=plan.layout.per_node,
            tasks=plan.tasks_per_node,
            nested=(nested.name, nested.options_at, nested.confined_by) if nested else None,
            binding=binding.text if binding and binding.kind != "none" else None,
            depth=binding.depth if binding else None,
            port_is_fixed=bool(plan.user_env.get("MASTER_PORT")),
            fabric_needs=list(plan.fabric.needed),
            fabric_binds=list(plan.fabric.libraries),
            fabric_preload=list(plan.fabric.preload),
            grace=options.grace,
            metrics_note=options.metrics_note,
            shows_slurm=plan.shows_slurm,
            scheduler_grace=options.scheduler_grace or options.grace,
            untracked_by=scheduler.name if scheduler and not scheduler.tracks_processes else "",
            max_threads=plan.max_threads,
            umask=current_umask(),
            warn_signal=int(options.warn_signal),
            wants_stacks=bool(options.observer or options.timeout or options.time_limit),
            look_seconds=look_seconds if options.observer else 0,
            report_seconds=report_seconds,
            launch_id=options.launch_id,
            may_retry=options.may_retry,
        )

    def _choose_master(self, hosts: Sequence[str], first: NodeReady) -> dict[str, str]:
        """Return MASTER_PORT, and as MASTER_ADDR a name of rank 0 that the last node reaches."""
        assert first.rendezvous
        planned, (own_address, port) = self._plan.env["MASTER_ADDR"], first.rendezvous
        if len(hosts) == 1:
            return {"MASTER_ADDR": planned, "MASTER_PORT": str(port)}
        if self._plan.user_env.get("MASTER_ADDR"):
            candidates, remedy = [planned], "unset MASTER_ADDR"
        else:
            # Open MPI 4 moves the node that it was started on to the front.
            named = planned if hosts[0] == self._plan.layout.hosts[0] else hosts[0]
            candidates = list(dict.fromkeys([named, first.host, own_address]))
            remedy = "check their firewalls, or set MASTER_PORT to an open port"
        reason = f"it did not try rank 0's address within {_CONNECT_SECONDS} s; check the node"
        probe = messages.TryMasterAddresses(candidates, port)
        request = AgentRequest([probe], _CONNECT_SECONDS, reason)
        (answer,) = self._ask(request, self._agents.hosts[-1:])
        if isinstance(answer, messages.MasterAddressReached) and answer.address:
            return {"MASTER_ADDR": answer.address, "MASTER_PORT": str(port)}
        raise EzpzError(
            f"{hosts[-1]} cannot connect to rank 0 on {hosts[0]} at {' or '.join(candidates)}, "
            f"port {port}; {remedy}"
        )

    def _ask(self, request: AgentRequest, hosts: Sequence[str]) -> list[Message]:
        results = HostResults()
        self._agents.gather(request, hosts, results)
        diagnosis.require_replies(self._plan.launcher.name, self._agents.gathering, results, hosts)
        return [results.done[host] for host in hosts]

    def _supervise(self, supervisor: RankSupervisor, stdin: StdinForwarder) -> LaunchOutcome:
        server, console, warning, status = self._server, self._console, self._warning, self._status

        def handle(event: events.Event) -> None:
            for action in supervisor.handle(event, server.now):
                match action:
                    case events.SendToNodes():
                        server.send(action)
                    case PrintLogLine(text, level, details):
                        console.say(text, level, details)
                    case ShowFilteredLines(lines):
                        console.show_filtered_lines(lines)
                    case PublishStacks(stacks) if status:
                        status.publish(self._job, supervisor.watchdog, server.now, stacks)

        # A probe, whose output is captured, leaves signals like SIGUSR1 to the user's program.
        is_probe = self._log.capture is not None
        while deferred_signals and not is_probe:
            handle(events.CliSignalled(deferred_signals.pop()))
        while not supervisor.outcome:
            event = next(server.events)
            match event:
                case events.NodeMessage(node, messages.RankOutput() as output):
                    console.queue_output(node, output)
                case events.NodeMessage(_, messages.StdinAcknowledged()):
                    stdin.acknowledge()
                case events.NodeMessage(_, messages.NodeIdle() | messages.MemoryFolderRemoved()):
                    self._launcher.note(event)
                case events.ClockTick():
                    console.flush()
                    if console.has_output_backlog:
                        handle(events.OutputBackedUp())
                    if warning and warning.is_due():
                        warning = None  # It is given only once.
                        handle(events.WalltimeWarningDue())
                    if status and status.wants_stacks:
                        handle(events.StacksWanted())
                    if status and status.is_due:
                        status.publish(self._job, supervisor.watchdog, server.now)
                case _ if signal_of_event(event) in ENDING_SIGNALS:
                    if self._options.on_end_signal:
                        self._options.on_end_signal()
                case _ if is_probe and signal_of_event(event):
                    deferred_signals.add(signal_of_event(event))
            handle(event)
            if isinstance(event, events.ClockTick):
                server.tick_at = supervisor.next_deadline
        server.tick_at = math.inf
        deferred_signals.update(supervisor.undelivered_signals)
        if status:
            status.note_training(supervisor.watchdog, server.now)
        return supervisor.outcome


def _hosts_in_use(plan: LaunchPlan, reported: Sequence[str]) -> list[str]:
    """Return the hosts in the launcher's order.

    A host may be listed under an alias, so only a name that ezpz knows can be a wrong one.
    """
    index = HostnameMatcher(plan.allocation.hosts, plan.allocation.host_suffixes)
    known = [host for host in map(index.find, reported) if host]
    used, chosen = set(known), set(plan.layout.hosts)
    if used == chosen:
        return known
    if used - chosen or len(known) == len(reported):
        where = f"on {abbreviate_hosts(reported)}, not on {abbreviate_hosts(plan.layout.hosts)}"
        remedy = "drop the launcher's flags and variables that place ranks"
        raise EzpzError(f"{plan.launcher.name} started the ranks {where}; {remedy}")
    return list(plan.layout.hosts)


def _require_gpus(plan: LaunchPlan, hosts: Sequence[str], answers: Sequence[NodeReady]) -> None:
    """Raise unless each node has reported GPUs for its ranks, which the image can use."""
    if not plan.gpus:
        return
    image = plan.container and plan.container.image
    built_for = (image and image.metadata.get("architectures")) or answers[0].architectures
    reports = {host: NodeGpus(*answer.gpus) for host, answer in zip(hosts, answers, strict=True)}
    mismatches, problems = {}, {}
    for gpus in set(reports.values()):
        mismatches[gpus] = explain_image_gpu_mismatch(image, built_for, gpus) if image else None
        problems[gpus] = explain_missing_gpus(plan.gpus, gpus) or mismatches[gpus] or ""
    errors = {host: problems[gpus] for host, gpus in reports.items() if problems[gpus]}
    if all(mismatches.values()):  # The image's fault, so a chain's next job would fare no better.
        raise EzpzError(summarize_host_errors(hosts, errors))
    if errors:
        raise NodesFailed(summarize_host_errors(hosts, errors), list(errors))
