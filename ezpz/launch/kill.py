"""Ends the user's own launches and their ranks, for `ezpz kill`."""

import socket
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.hosts import summarize_host_errors
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_to_stderr
from ezpz.control.remote_calls import call_on_hosts, hosts_with_launcher
from ezpz.node.kill import kill_runs


def kill_launches(
    text: str | None,
    signal_number: int,
    grace: float,
    dry_run: bool,
    all_nodes: bool,
    hostfile: Path | None,
    env: Mapping[str, str],
) -> tuple[list[str], str]:
    """Signal the runs whose command holds `text`. Return a line per process, and any errors."""
    if not Path("/proc/self").exists():
        raise EzpzError("finding runs needs Linux's /proc; end the `ezpz launch` process instead")
    arguments, answers, errors = (text, signal_number, grace, dry_run), {}, {}
    allocation = discover_allocation(env, hostfile) if all_nodes or hostfile else None
    if allocation:
        group = hosts_with_launcher(allocation, None, print_to_stderr)
        results = call_on_hosts(group, kill_runs, *arguments)
        answers, errors = results.return_values_of(group.hosts), results.failed
    if not allocation or (all_nodes and not allocation.local_host):
        answers[socket.gethostname()] = kill_runs(*arguments)
    lines = []
    for host, answer in answers.items():
        lines += [f"{host} {pid} {command}" for pid, command in answer["matches"]]
        if answer["survivors"]:
            errors[host] = "processes survived SIGKILL, as on a hung disk or GPU; tell the site"
    return lines, summarize_host_errors(list(answers), errors)
