"""Waits until every node can start its ranks, agrees where they meet, and lets them go."""

import collections
import os
import time
from collections.abc import Mapping, Sequence

from ezpz.cluster.hostlist import brief
from ezpz.cluster.hostnames import HostIndex
from ezpz.cluster.startup import fold_errors, start_timeout
from ezpz.control import ENDING_SIGNALS, Message
from ezpz.control.hub import Hub, Joined, LauncherExited, Left, Said, Signalled
from ezpz.errors import EzpzError
from ezpz.launch.output.console import Console
from ezpz.launch.planning.plan import Plan

# Lets the other nodes report the same error, so that it is said once for all of them.
_ERROR_GATHER_SECONDS = 2
# A node that has not been heard of for this long is asked whether it is up at all.
_PROBE_SECONDS = 10
_REACH_SECONDS = 30


class NodesFailed(EzpzError):
    """Some nodes could not start the job. Others may be able to."""

    def __init__(self, message: str, hosts: Sequence[str], status: int = 1) -> None:
        super().__init__(message)
        self.hosts, self.exit_status = hosts, status


def start(hub: Hub, plan: Plan, console: Console, wants_stacks: bool) -> Sequence[str]:
    """Return the hosts in the order in which the launcher used them."""
    answers = _wait_until_ready(hub, plan, _job_message(plan, console.window, wants_stacks))
    hosts = _hosts_in_use(plan, [answer["host"] for answer in answers])
    for note, where in _by_text(hosts, [answer["notes"] for answer in answers]).items():
        console.say(
            note if len(where) == len(hosts) or where == hosts[:1] else f"{brief(where)}: {note}",
            "W",
        )

    lacking = _by_text(hosts, [answer["fabric_lacks"] for answer in answers])
    if lacking:
        nodes = brief(next(iter(lacking.values())))
        cause = f"its libraries lack {', '.join(lacking)} in the container on {nodes}"
        console.say(plan.fabric.fall_back(cause), "W")
    env = {
        **(plan.fabric.fallback if lacking else plan.fabric.variables),
        "MASTER_ADDR": _master_address(hub, plan, hosts, answers[0]),
        "MASTER_PORT": str(answers[0]["port"]),
    }
    hub.send_all(env=env, uses_fabric=not lacking, stdin=console.carries_input)
    return hosts


def _job_message(plan: Plan, window: int, wants_stacks: bool) -> Message:
    fabric, binding = plan.fabric, plan.binding
    return {
        "cwd": plan.cwd,
        "env": dict(plan.env),
        # sh drops these on the way; bash's exported functions are among them.
        "odd_env": {name: value for name, value in os.environ.items() if not name.isidentifier()},
        "nodes": len(plan.layout.hosts),
        "per_node": plan.layout.per_node,
        "tasks": plan.tasks_per_node,
        "nested": plan.nested,
        "binding": binding if binding and binding.kind != "none" else None,
        "window": window,
        "launcher_shows_output": plan.launcher_shows_output,
        "wants_stacks": wants_stacks,
        "port_is_fixed": "MASTER_PORT" in plan.fixed,
        "container": plan.container and plan.container.message(),
        "fabric": fabric.needed
        and {"needed": fabric.needed, "bound": list(fabric.files.libraries)},
    }


def _by_text(hosts: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    grouped = collections.defaultdict(list)
    for host, own in zip(hosts, texts, strict=True):
        for text in own:
            grouped[text].append(host)
    return grouped


def _wait_until_ready(hub: Hub, plan: Plan, job: Message) -> list[Message]:
    hosts, timeout = plan.layout.hosts, start_timeout()
    deadline = time.monotonic() + timeout
    probe_at: float | None = time.monotonic() + _PROBE_SECONDS
    answers: dict[int, Message] = {}
    joined: set[int] = set()
    failed = False
    while len(answers) < len(hosts):
        event = hub.next_event(min(deadline, probe_at or deadline))
        match event:
            case Joined(node):
                joined.add(node)
                hub.send(node, **job)
            case Said(node, message):
                answers[node] = message
            case Left(node) if "error" not in answers.get(node, {}):
                answers[node] = {"error": "lost while starting; check the node", "status": 1}
            case Signalled(number) if number in ENDING_SIGNALS:
                raise SystemExit(128 + number)
            case LauncherExited() | None if failed and (event or time.monotonic() >= deadline):
                break
            case LauncherExited() | None:
                probe_at = None
                _refuse_dead_hosts(hosts, joined)
                absent = [host for node, host in enumerate(hosts) if node not in joined]
                silent = absent or [host for node, host in enumerate(hosts) if node not in answers]
                if event:
                    raise NodesFailed(
                        f"{plan.launcher.name} exited with {event.status} before ezpz was ready "
                        f"on {brief(silent)}; see its message above, and check that "
                        "those nodes are up and share the folder where ezpz is installed",
                        silent,
                    )
                if time.monotonic() >= deadline:
                    raise NodesFailed(
                        f"no answer from {brief(silent)} within {timeout:g} s; "
                        "check those nodes, or raise EZPZ_START_TIMEOUT",
                        silent,
                    )
        if not failed and isinstance(event, Said | Left) and "error" in answers[event.node]:
            failed, deadline = True, time.monotonic() + _ERROR_GATHER_SECONDS

    if errors := {
        hosts[node]: answer["error"] for node, answer in answers.items() if "error" in answer
    }:
        first = min(node for node, answer in answers.items() if "error" in answer)
        raise NodesFailed(fold_errors(hosts, errors), list(errors), answers[first]["status"])
    return [answers[node] for node in range(len(hosts))]


def _refuse_dead_hosts(hosts: Sequence[str], joined: set[int]) -> None:
    from ezpz.yeet.routing import UNREACHABLE, unreachable

    absent = [host for node, host in enumerate(hosts) if node not in joined]
    if len(hosts) > 1 and (down := unreachable(absent, [hosts[node] for node in joined])):
        raise NodesFailed(f"{brief(down)}: {UNREACHABLE}", down)


def _hosts_in_use(plan: Plan, reported: Sequence[str]) -> list[str]:
    """A host may be listed under an alias, so only a name that ezpz knows can be a wrong one."""
    index = HostIndex(plan.allocation.hosts, plan.allocation.suffixes)
    found, chosen = [index.find(name) for name in reported], set(plan.layout.hosts)
    known = [host for host in found if host]
    if set(known) == chosen:
        return known
    if set(known) - chosen or len(known) == len(found):
        raise EzpzError(
            f"{plan.launcher.name} started the ranks on {brief(reported)}, not on "
            f"{brief(plan.layout.hosts)}; drop the launcher's flags and variables that place ranks"
        )
    return list(plan.layout.hosts)


def _master_address(hub: Hub, plan: Plan, hosts: Sequence[str], first: Mapping[str, str]) -> str:
    """Return the first of rank 0's names and addresses that the last node can connect to."""
    planned = plan.env["MASTER_ADDR"]
    if len(hosts) == 1:
        return planned
    is_fixed = "MASTER_ADDR" in plan.fixed
    # Open MPI 4 moves the node that it was started on to the front.
    named = planned if hosts[0] == plan.layout.hosts[0] else hosts[0]
    candidates = [planned] if is_fixed else [named, first["host"], first["address"]]
    hub.send(len(hosts) - 1, **{"try": list(dict.fromkeys(candidates)), "port": first["port"]})
    deadline = time.monotonic() + _REACH_SECONDS
    while True:
        match hub.next_event(deadline):
            case Said(_, {"reached": str(address)}):
                return address
            case Said(_, {"reached": None}) | None:
                remedy = (
                    "unset MASTER_ADDR"
                    if is_fixed
                    else "check their firewalls, or set MASTER_PORT to an open port"
                )
                raise EzpzError(
                    f"{hosts[-1]} cannot connect to rank 0 on {hosts[0]} at "
                    f"{' or '.join(dict.fromkeys(candidates))}, port {first['port']}; {remedy}"
                )
            case Left(node):
                raise NodesFailed(
                    f"{hosts[node]}: lost while starting; check the node", [hosts[node]]
                )
            case Signalled(number) if number in ENDING_SIGNALS:
                raise SystemExit(128 + number)
            case LauncherExited(status):
                raise EzpzError(
                    f"{plan.launcher.name} exited with {status} at the start; see its message above"
                )
