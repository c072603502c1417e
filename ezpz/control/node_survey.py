"""Asks the first few nodes of a job about their hardware, before anything runs on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ezpz.cluster.allocation import Allocation, find_launcher
from ezpz.cluster.gpus import NodeGpus
from ezpz.common.output import say

# A job's nodes are alike as a rule, and each reports again before its ranks start.
MAX_QUERIED_NODES = 8


def run_on_sample_nodes(
    allocation: Allocation,
    hosts: Sequence[str],
    launcher_name: str | None,
    function: Callable[..., object],
    *arguments: object,
) -> list[Any]:
    """Call a function on the first few of `hosts`, and return the results of those that answer."""
    from ezpz.control.remote_calls import HostGroup, call_on_hosts

    hosts = hosts[:MAX_QUERIED_NODES]
    group = HostGroup(hosts, allocation.local_host, say)
    if not group.is_only_local_host:
        group = replace(group, launcher=find_launcher(allocation, hosts, launcher_name))
    return list(call_on_hosts(group, function, *arguments).return_values_of(hosts).values())


def query_node_gpus(
    allocation: Allocation,
    hosts: Sequence[str],
    launcher_name: str | None = None,
    vendor: str | None = None,
    exports: Mapping[str, str] = {},
) -> NodeGpus | None:
    """Return the GPUs that the first few of `hosts` have in common, or None if none answers."""
    from ezpz.cluster.cuda_driver import detect_gpus_as_tuple

    arguments = (vendor, dict(exports))
    rows = run_on_sample_nodes(allocation, hosts, launcher_name, detect_gpus_as_tuple, *arguments)
    return _in_common([NodeGpus(*fields) for fields in rows]) if rows else None


def _in_common(reports: Sequence[NodeGpus]) -> NodeGpus:
    # A node that shows no GPU is left out, so that it fails by name and does not change the plan.
    with_gpus = [report for report in reports if report.count]
    if not with_gpus:
        return reports[0]
    alike = [report for report in with_gpus if report.vendor == with_gpus[0].vendor]
    architectures = tuple(sorted({name for report in alike for name in report.architectures}))
    count = min(report.count for report in alike)
    return replace(alike[0], count=count, architectures=architectures, error=None)
