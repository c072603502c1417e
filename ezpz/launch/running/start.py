"""Waits until every node can start its ranks, agrees where they meet, and lets them go."""

import collections
import os
import socket
from collections.abc import Callable, Sequence

from ezpz.cluster.gpus import Gpus
from ezpz.cluster.hostlist import brief
from ezpz.cluster.hostnames import HostIndex
from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.secrecy import hide_words
from ezpz.cluster.startup import fold_errors, start_timeout
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask
from ezpz.control.crew import Crew, Tally
from ezpz.control.events import Send
from ezpz.control.gathering import AGENT_DIED, Order, no_answer
from ezpz.control.messages import (
    Go,
    Job,
    KeepKernels,
    Message,
    Reached,
    Ready,
    RelayOutput,
    TryAddresses,
    UseGpus,
)
from ezpz.images.store import Store
from ezpz.launch.options import RunOptions
from ezpz.launch.output.unseen import about_unseen
from ezpz.launch.planning.gpus import why_too_few, why_unfit
from ezpz.launch.planning.plan import Plan
from ezpz.launch.running.verdict import Roster

_REACH_SECONDS = 30


class NodesFailed(EzpzError):
    """Some nodes could not start the job. Others may be able to."""

    def __init__(self, message: str, hosts: Sequence[str], status: int = 1) -> None:
        super().__init__(message)
        self.hosts, self.exit_status = hosts, status


class LauncherAborted(NodesFailed):
    """It had started some agents, so it may work again. `hosts` are those that it had not."""


class FabricLacking(NodesFailed):
    """The recipe's libraries do not resolve in these nodes' containers."""


def start(
    crew: Crew,
    plan: Plan,
    options: RunOptions,
    rules: RelayOutput | None,
    say: Callable[[str, str], None],
) -> Roster:
    messages: list[Message] = []
    if container := plan.container:
        messages.append(container.order())
        if options.kernel_bytes:
            messages.append(KeepKernels(str(container.kernel_stem(Store())), options.kernel_bytes))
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
    order = Order(messages, patience, no_answer(patience), ends_on_failure=True)
    crew.gather(order, crew.hosts, tally := Tally())
    require_all(crew, plan, tally, crew.hosts)
    answers = [one for host in crew.hosts if isinstance(one := tally.done[host], Ready)]

    hosts = _hosts_in_use(plan, [answer.host for answer in answers])
    _require_gpus(plan, hosts, answers)
    # A program that finds no checkpoint or no data may well go on without, and exit with 0.
    if unbound := answers[0].unbound:
        raise EzpzError(hide_words(unbound[:1], plan.secrets)[0])
    for note, where in _by_text(hosts, [answer.notes for answer in answers]).items():
        is_general = len(where) == len(hosts) or where == hosts[:1]
        say(note if is_general else f"{brief(where)}: {note}", "W")
    if lacking := _by_text(hosts, [answer.fabric_lacks for answer in answers]):
        nodes = [host for host, answer in zip(hosts, answers, strict=True) if answer.fabric_lacks]
        cause = f"its libraries lack {', '.join(lacking)} in the container on {brief(nodes)}"
        raise FabricLacking(cause, nodes)
    if plan.fabric.announcement:
        say(plan.fabric.announcement, "I")
    hidden = answers[0].hidden
    if plan.unseen or hidden:
        say(*about_unseen(plan.unseen, hidden, plan.secrets))
    address, port = _meeting_place(crew, plan, hosts, answers[0])
    _require_still_there(crew, plan)

    env = {**hidden, **plan.fabric.variables, "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    options.on_start()
    for node, host in enumerate(hosts):
        crew.hub.send(Send([node], [Go(host, env)]))
    return Roster(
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


def require_all(
    crew: Crew, plan: Plan, tally: Tally, hosts: Sequence[str], doing: str = ""
) -> None:
    """Raise unless each of `hosts` has done its order."""
    if tally.failures:
        status = next(iter(tally.failures.values())).status
        raise NodesFailed(
            doing + fold_errors(crew.hosts, tally.failed), list(tally.failures), status
        )
    if unsettled := tally.unsettled(hosts):
        raise _launcher_failure(crew, plan, unsettled)


def _require_gpus(plan: Plan, hosts: Sequence[str], answers: Sequence[Ready]) -> None:
    """Raise unless each node has reported GPUs for its ranks, which the image can use."""
    if not plan.gpus:
        return
    image = plan.container and plan.container.image
    built_for = (image and image.metadata.get("architectures")) or answers[0].architectures
    reports = {host: Gpus(*answer.gpus) for host, answer in zip(hosts, answers, strict=True)}
    too_few = {one: why_too_few(plan.gpus, one) for one in set(reports.values())}
    unfit = {one: why_unfit(image, built_for, one) if image else None for one in too_few}
    errors = {host: why for host, one in reports.items() if (why := too_few[one] or unfit[one])}
    if all(unfit.values()):  # The image's fault, so a chain's next job would fare no better.
        raise EzpzError(fold_errors(hosts, errors))
    if errors:
        raise NodesFailed(fold_errors(hosts, errors), list(errors))


def _require_still_there(crew: Crew, plan: Plan) -> None:
    gathering = crew.gathering
    if gone := [crew.hosts[node] for node in sorted(gathering.left)]:
        raise NodesFailed(f"{brief(gone)}: {AGENT_DIED}", gone)
    if gathering.is_launcher_lost:
        raise _launcher_failure(crew, plan, crew.hosts)


def _launcher_failure(crew: Crew, plan: Plan, unsettled: Sequence[str]) -> NodesFailed:
    gathering = crew.gathering
    absent = [host for node, host in enumerate(crew.hosts) if node not in gathering.heard]
    status = gathering.launcher_status
    ended = "lost its agents" if status is None else f"exited with {status}"
    kind = LauncherAborted if gathering.heard else NodesFailed
    return kind(
        f"{plan.launcher.name} {ended} before ezpz was ready on {brief(absent or unsettled)}; see "
        "its message above, and check that those nodes are up and share the folder where ezpz is "
        "installed",
        absent,
    )


def _job(plan: Plan, options: RunOptions) -> Job:
    binding, nested = plan.binding, plan.nested
    scheduler = scheduler_named(plan.allocation.scheduler)
    return Job(
        cwd=plan.cwd,
        env=dict(plan.env),
        unset=list(plan.unset),
        odd_env={name: value for name, value in os.environ.items() if not name.isidentifier()},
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
        schedulers_grace=options.schedulers_grace or options.grace,
        untracked_by=scheduler.name if scheduler and not scheduler.tracks_processes else "",
        most_threads=plan.most_threads,
        umask=current_umask(),
        warn_signal=int(options.warn_signal),
    )


def _by_text(hosts: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    grouped = collections.defaultdict(list)
    for host, own in zip(hosts, texts, strict=True):
        for text in own:
            grouped[text].append(host)
    return grouped


def _hosts_in_use(plan: Plan, reported: Sequence[str]) -> list[str]:
    """Return the hosts in the launcher's order.

    A host may be listed under an alias, so only a name that ezpz knows can be a wrong one.
    """
    index = HostIndex(plan.allocation.hosts, plan.allocation.suffixes)
    known = [host for host in map(index.find, reported) if host]
    used, chosen = set(known), set(plan.layout.hosts)
    if used == chosen:
        return known
    if used - chosen or len(known) == len(reported):
        raise EzpzError(
            f"{plan.launcher.name} started the ranks on {brief(reported)}, not on "
            f"{brief(plan.layout.hosts)}; drop the launcher's flags and variables that place ranks"
        )
    return list(plan.layout.hosts)


def _meeting_place(crew: Crew, plan: Plan, hosts: Sequence[str], first: Ready) -> tuple[str, int]:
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
    why_silent = f"it did not try rank 0's address within {_REACH_SECONDS} s; check the node"
    last = crew.hosts[-1:]
    order = Order([TryAddresses(candidates, port)], _REACH_SECONDS, why_silent)
    crew.gather(order, last, tally := Tally())
    require_all(crew, plan, tally, last)
    if isinstance(answer := tally.done[last[0]], Reached) and answer.address:
        return answer.address, port
    raise EzpzError(
        f"{hosts[-1]} cannot connect to rank 0 on {hosts[0]} at {' or '.join(candidates)}, "
        f"port {port}; {remedy}"
    )
