"""MERGED"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ezpz.cluster.allocation import Allocation, find_launcher
from ezpz.cluster.gpus import NodeGpus
from ezpz.launch.request import LaunchRequest

# MERGED from ezpz.launch.planning.gpu_survey

# A job's nodes are alike as a rule, and each reports again before its ranks start.
MAX_QUERIED_NODES = 8


def query_node_gpus(allocation: Allocation, request: LaunchRequest) -> NodeGpus | None:
    """Return the GPUs that the first nodes have in common, or None if none of them answers."""
    from ezpz.cluster.cuda_driver import report_node_gpus

    answers = call_on_first_nodes(
        allocation, request, report_node_gpus, request.gpu, dict(request.exports)
    )
    return _in_common([NodeGpus(*fields) for fields in answers]) if answers else None


def call_on_first_nodes(
    allocation: Allocation,
    request: LaunchRequest,
    function: Callable[..., object],
    *arguments: object,
) -> list[Any]:
    """Return what a function gives on each of the job's first nodes that answers."""
    from ezpz.control.remote_calls import HostGroup, call_on_hosts

    hosts = (request.claimed_hosts or allocation.hosts)[:MAX_QUERIED_NODES]
    fleet = HostGroup(hosts, allocation.local_host, _say)
    if not fleet.is_only_local_host:
        fleet = replace(fleet, launcher=find_launcher(allocation, hosts, request.launcher))
    return list(call_on_hosts(fleet, function, *arguments).values_of(hosts).values())


def _say(text: str) -> None:
    print(f"ezpz: {text}", file=sys.stderr)


def _in_common(reports: Sequence[NodeGpus]) -> NodeGpus:
    """Return the GPUs that all the reporting nodes have.

    A node that shows none is left out, so that it fails by name and does not change the plan.
    """
    having = [one for one in reports if one.count]
    if not having:
        return reports[0]
    alike = [one for one in having if one.vendor == having[0].vendor]
    architectures = tuple(sorted({name for one in alike for name in one.architectures}))
    count = min(one.count for one in alike)
    return replace(alike[0], count=count, architectures=architectures, error=None)
