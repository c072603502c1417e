"""Waits until every node can start its ranks, agrees where they meet, and lets them go."""

import collections
import os
import re
import socket
import subprocess
from collections.abc import Callable, Sequence

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.hosts import HostnameMatcher, abbreviate_hosts, summarize_host_errors
from ezpz.cluster.launchers import LocalLauncher, start_timeout
from ezpz.cluster.schedulers import scheduler_named
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask, work_folder
from ezpz.common.processes import ENDING_SIGNALS, Interrupted, deferred_signals
from ezpz.common.secrets import redact_command
from ezpz.control.events import (
    CliSignalled,
    ClockTick,
    Event,
    NodeMessage,
    OutputBackedUp,
    SendToNodes,
    WalltimeWarningDue,
)
from ezpz.control.gathering import AGENT_DIED, AgentRequest, HostResults, start_timeout_reason
from ezpz.control.messages import (
    MasterAddressReached,
    Message,
    NodeReady,
    PrepareJob,
    RankOutput,
    RelayOutput,
    SaveKernelCache,
    StartRanks,
    StdinAcknowledged,
    TryMasterAddresses,
    UseGpus,
)
from ezpz.control.server import AgentGroup, ControlServer, signal_of_event
from ezpz.launch.console import JobConsole, LaunchLog, StdinForwarder, may_read_stdin
from ezpz.launch.diagnosis import (
    FabricLibrariesMissing,
    LaunchOutcome,
    NodesFailed,
    RunningJob,
    launcher_start_failure,
    output_failure,
    require_all,
)
from ezpz.launch.plan import LaunchPlan, dropped_variables_message
from ezpz.launch.request import RunOptions
from ezpz.launch.resources import explain_image_gpu_mismatch, explain_missing_gpus
from ezpz.launch.supervisor import PrintMessage, RankSupervisor, ShowFilteredLines
from ezpz.launch.walltime import WalltimeWarning
from ezpz.store import Store

# MERGED ezpz.launch.running.attempt
# One attempt: starts the launcher, stages the image, lets the ranks go, and sees them out.
#
# All its I/O is here. The decisions are those of `control.gathering` and `supervisor`.

# With more ranks than this, any line that they share on stderr is folded, not only errors.
_FEW_RANKS = 16
_BYTES_ON_THEIR_WAY = 32 << 20
_MESSAGES_PER_SECOND = 10_000
_LEAST_SECONDS = 0.1


def run_attempt(
    plan: LaunchPlan, options: RunOptions, voice: LaunchLog, warning: WalltimeWarning | None = None
) -> LaunchOutcome:
    """Raise NodesFailed if the ranks could not go, and OutOfTime if the warning came first.

    A trial has no `warning`. It holds any notice for the program's own attempt.
    """
    stages_on_nodes = False
    if plan.container:
        from ezpz.launch import staging, staging as kernels

        stages_on_nodes = not staging.try_staging_locally(plan, voice)

    if not (plan.container and plan.container.image.sha256):
        options = options._replace(kernel_bytes=0)  # They are kept by the image's digest.
    rules = _output_rules(plan, options, voice)
    console = JobConsole(rules, len(plan.layout.hosts), plan.tasks_per_node, voice)
    stdin = StdinForwarder()
    has_input = not voice.capture and may_read_stdin()
    stdio = [None if has_input and not rules else subprocess.DEVNULL, *console.launcher_streams]
    hub = ControlServer(
        plan.layout.hosts, plan.allocation.local_host, plan.argv, stdio, plan.tasks_per_node
    )
    outcome = None
    try:
        with work_folder("runs", plan.run_id) as folder:
            (folder / "hosts").write_text(plan.hostfile_text)
            with hub:
                hub.patience = 1
                console.start(hub)
                check = warning.require_time if warning else lambda: None
                crew, began = AgentGroup(hub, options.kill_after, voice.say, check), hub.now
                if stages_on_nodes:
                    staging.stage_image_on_nodes(plan, crew, voice, options.spares_left)
                if options.kernel_bytes:
                    kernels.send_compiled_kernels(plan, crew, folder, voice.say)
                roster = start_ranks(crew, plan, options, rules, console.say)
                if rules:
                    stdin.start(hub, has_input)
                if options.kill_after:
                    left = options.kill_after - (hub.now - began)
                    options = options._replace(kill_after=max(left, _LEAST_SECONDS))
                outcome = _supervise(hub, roster, options, console, stdin, warning)
    finally:
        stdin.stop()
        console.finish(has_started=bool(outcome), is_impatient=not outcome or bool(outcome.signal))
        if hub.late_signal and not outcome:
            raise Interrupted(hub.late_signal)
    if not outcome.status and console.failure and not isinstance(console.failure, BrokenPipeError):
        outcome = output_failure(console.failure)._replace(signal=outcome.signal)
    return outcome._replace(signal=outcome.signal or hub.late_signal)


def _supervise(
    hub: ControlServer,
    roster: RunningJob,
    options: RunOptions,
    console: JobConsole,
    stdin: StdinForwarder,
    warning: WalltimeWarning | None,
) -> LaunchOutcome:
    supervisor = RankSupervisor(roster, options, hub.now)

    def handle(event: Event) -> None:
        for action in supervisor.handle(event, hub.now):
            match action:
                case SendToNodes():
                    hub.send(action)
                case PrintMessage(text, level, details):
                    console.say(text, level, details)
                case ShowFilteredLines(lines):
                    console.show_hidden(lines)

    while warning and deferred_signals:
        handle(CliSignalled(deferred_signals.pop()))
    has_warned = False
    while not supervisor.outcome:
        event = next(hub.events)
        match event:
            case NodeMessage(node, RankOutput() as output):
                console.show(node, output)
            case NodeMessage(_, StdinAcknowledged()):
                stdin.was_taken()
            case ClockTick():
                console.flush()
                if console.is_behind:
                    handle(OutputBackedUp())
                if warning and not has_warned and warning.is_due():
                    has_warned = True
                    handle(WalltimeWarningDue())
            case _ if signal_of_event(event) in ENDING_SIGNALS:
                options.on_end_signal()
            case _ if not warning and signal_of_event(event) not in (0, *ENDING_SIGNALS):
                deferred_signals.add(signal_of_event(event))
        handle(event)
    deferred_signals.update(supervisor.undelivered)
    return supervisor.outcome


def _output_rules(plan: LaunchPlan, options: RunOptions, voice: LaunchLog) -> RelayOutput | None:
    """Return None for a lone rank on this machine, which keeps the terminal if it can."""
    is_alone = plan.tasks_per_node == 1 and isinstance(plan.launcher, LocalLauncher)
    if is_alone and not (options.timeout or options.filters or voice.logs or voice.capture):
        return None
    nodes, site = len(plan.layout.hosts), plan.allocation.site
    unwanted = [re.escape(os.fsencode(text)) for text in options.filters if text]
    if site:
        unwanted += [pattern.encode() for pattern in site.launch.noise]
    return RelayOutput(
        window=min(max(_BYTES_ON_THEIR_WAY // nodes, 1 << 13), 1 << 20),
        interval=nodes / _MESSAGES_PER_SECOND,
        unwanted=unwanted,
        folds_every_line=nodes * plan.tasks_per_node > _FEW_RANKS,
        is_logged=bool(voice.logs),
        looks_for_progress=options.auto_retry,
        uses_launcher_stdio=plan.launcher_shows_output,
    )


# MERGED ezpz.launch.running.start
# Waits until every node can start its ranks, agrees where they meet, and lets them go.

_REACH_SECONDS = 30


def start_ranks(
    crew: AgentGroup,
    plan: LaunchPlan,
    options: RunOptions,
    rules: RelayOutput | None,
    say: Callable[[str, str], None],
) -> RunningJob:
    messages: list[Message] = []
    if container := plan.container:
        messages.append(container.order())
        if options.kernel_bytes:
            messages.append(
                SaveKernelCache(str(container.kernel_stem(Store())), options.kernel_bytes)
            )
    if gpus := plan.gpus:
        is_listed = not container or container.image.metadata.get("architectures")
        # That takes an import of torch, for which the fabric's timed trials have no time.
        asks_torch = not (is_listed or options.kill_after)
        here = socket.gethostname()
        messages.append(UseGpus(gpus.vendor, gpus.masks, here, gpus.claimed, asks_torch))
    if rules:
        messages.append(rules)
    messages.append(_job(plan, options))
    patience = options.kill_after or start_timeout()
    order = AgentRequest(messages, patience, start_timeout_reason(patience), ends_on_failure=True)
    crew.gather(order, crew.hosts, tally := HostResults())
    require_all(crew, plan, tally, crew.hosts)
    answers = [one for host in crew.hosts if isinstance(one := tally.done[host], NodeReady)]

    hosts = _hosts_in_use(plan, [answer.host for answer in answers])
    _require_gpus(plan, hosts, answers)
    # A program that finds no checkpoint or no data may well go on without, and exit with 0.
    if unbound := answers[0].unbound:
        raise EzpzError(redact_command(unbound[:1], plan.secrets)[0])
    for note, where in _by_text(hosts, [answer.notes for answer in answers]).items():
        is_general = len(where) == len(hosts) or where == hosts[:1]
        say(note if is_general else f"{abbreviate_hosts(where)}: {note}", "W")
    if lacking := _by_text(hosts, [answer.missing_fabric_libraries for answer in answers]):
        nodes = [
            host
            for host, answer in zip(hosts, answers, strict=True)
            if answer.missing_fabric_libraries
        ]
        cause = (
            f"its libraries lack {', '.join(lacking)} in the container on {abbreviate_hosts(nodes)}"
        )
        raise FabricLibrariesMissing(cause, nodes)
    if plan.fabric.announcement:
        say(plan.fabric.announcement, "I")
    hidden = answers[0].hidden
    if plan.unseen or hidden:
        say(*dropped_variables_message(plan.unseen, hidden, plan.secrets))
    address, port = _meeting_place(crew, plan, hosts, answers[0])
    _require_still_there(crew, plan)

    env = {**hidden, **plan.fabric.variables, "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    options.on_start()
    for node, host in enumerate(hosts):
        crew.hub.send(SendToNodes([node], [StartRanks(host, env)]))
    return RunningJob(
        hosts,
        plan.tasks_per_node,
        plan.layout.per_node,
        nested=plan.nested.name if plan.nested else None,
        launcher=plan.launcher.program or "the launcher",
        secrets=plan.secrets,
        kill_delay=scheduler.kill_delay
        if (scheduler := scheduler_named(plan.allocation.scheduler))
        else None,
    )


def _require_gpus(plan: LaunchPlan, hosts: Sequence[str], answers: Sequence[NodeReady]) -> None:
    """Raise unless each node has reported GPUs for its ranks, which the image can use."""
    if not plan.gpus:
        return
    image = plan.container and plan.container.image
    built_for = (image and image.metadata.get("architectures")) or answers[0].architectures
    reports = {host: NodeGpus(*answer.gpus) for host, answer in zip(hosts, answers, strict=True)}
    too_few = {one: explain_missing_gpus(plan.gpus, one) for one in set(reports.values())}
    unfit = {
        one: explain_image_gpu_mismatch(image, built_for, one) if image else None for one in too_few
    }
    errors = {host: why for host, one in reports.items() if (why := too_few[one] or unfit[one])}
    if all(unfit.values()):  # The image's fault, so a chain's next job would fare no better.
        raise EzpzError(summarize_host_errors(hosts, errors))
    if errors:
        raise NodesFailed(summarize_host_errors(hosts, errors), list(errors))


def _require_still_there(crew: AgentGroup, plan: LaunchPlan) -> None:
    gathering = crew.gathering
    if gone := [crew.hosts[node] for node in sorted(gathering.left)]:
        raise NodesFailed(f"{abbreviate_hosts(gone)}: {AGENT_DIED}", gone)
    if gathering.is_launcher_lost:
        raise launcher_start_failure(crew, plan, crew.hosts)


def _job(plan: LaunchPlan, options: RunOptions) -> PrepareJob:
    binding, nested = plan.binding, plan.nested
    scheduler = scheduler_named(plan.allocation.scheduler)
    return PrepareJob(
        cwd=plan.cwd,
        env=dict(plan.env),
        unset=list(plan.unset),
        non_shell_env={
            name: value for name, value in os.environ.items() if not name.isidentifier()
        },
        nodes=len(plan.layout.hosts),
        per_node=plan.layout.per_node,
        tasks=plan.tasks_per_node,
        nested=(nested.name, nested.options_at, nested.confined_by) if nested else None,
        binding=binding.text if binding and binding.kind != "none" else None,
        depth=binding.depth if binding else None,
        wants_stacks=bool(options.timeout or options.time_limit),
        port_is_fixed="MASTER_PORT" in plan.fixed,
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
    )


def _by_text(hosts: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    grouped = collections.defaultdict(list)
    for host, own in zip(hosts, texts, strict=True):
        for text in own:
            grouped[text].append(host)
    return grouped


def _hosts_in_use(plan: LaunchPlan, reported: Sequence[str]) -> list[str]:
    """Return the hosts in the launcher's order.

    A host may be listed under an alias, so only a name that ezpz knows can be a wrong one.
    """
    index = HostnameMatcher(plan.allocation.hosts, plan.allocation.suffixes)
    known = [host for host in map(index.find, reported) if host]
    used, chosen = set(known), set(plan.layout.hosts)
    if used == chosen:
        return known
    if used - chosen or len(known) == len(reported):
        raise EzpzError(
            f"{plan.launcher.name} started the ranks on {abbreviate_hosts(reported)}, not on "
            f"{abbreviate_hosts(plan.layout.hosts)}; drop the launcher's flags and variables that place ranks"
        )
    return list(plan.layout.hosts)


def _meeting_place(
    crew: AgentGroup, plan: LaunchPlan, hosts: Sequence[str], first: NodeReady
) -> tuple[str, int]:
    """Return the first of rank 0's names and addresses that the last node reaches, and the port."""
    assert first.rendezvous
    planned, (own_address, port) = plan.env["MASTER_ADDR"], first.rendezvous
    if len(hosts) == 1:
        return planned, port
    if "MASTER_ADDR" in plan.fixed:
        candidates, remedy = [planned], "unset MASTER_ADDR"
    else:
        # Open MPI 4 moves the node that it was started on to the front.
        named = planned if hosts[0] == plan.layout.hosts[0] else hosts[0]
        candidates = list(dict.fromkeys([named, first.host, own_address]))
        remedy = "check their firewalls, or set MASTER_PORT to an open port"
    silence_reason = f"it did not try rank 0's address within {_REACH_SECONDS} s; check the node"
    last = crew.hosts[-1:]
    order = AgentRequest([TryMasterAddresses(candidates, port)], _REACH_SECONDS, silence_reason)
    crew.gather(order, last, tally := HostResults())
    require_all(crew, plan, tally, last)
    if isinstance(answer := tally.done[last[0]], MasterAddressReached) and answer.address:
        return answer.address, port
    raise EzpzError(
        f"{hosts[-1]} cannot connect to rank 0 on {hosts[0]} at {' or '.join(candidates)}, "
        f"port {port}; {remedy}"
    )
