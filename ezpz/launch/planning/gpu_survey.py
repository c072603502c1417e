"""Finds out, before planning, which GPUs a job's nodes have. A login node's own do not count."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ezpz.cluster.allocation import Allocation, gpus_per_node
from ezpz.cluster.gpus import MASKS, VENDOR_NAMES, Gpus, detect_gpus, misfit
from ezpz.cluster.hostlist import brief
from ezpz.cluster.launchers import find_launcher
from ezpz.common.errors import EzpzError
from ezpz.images.store import Image
from ezpz.launch.planning.references import EngineImage
from ezpz.launch.planning.request import Request

# A job's nodes are alike as a rule, and each reports again before its ranks start.
_MOST_ASKED = 8


def ask_nodes(allocation: Allocation, request: Request) -> Gpus | None:
    """Return the GPUs that the first nodes have in common, or None if none of them answers."""
    from ezpz.cluster.cuda_driver import report_gpus

    answers = call_on_nodes(allocation, request, report_gpus, request.gpu, dict(request.exports))
    return _in_common([Gpus(*fields) for fields in answers]) if answers else None


def call_on_nodes(
    allocation: Allocation, request: Request, function: Callable[..., object], *arguments: object
) -> list[Any]:
    """Return what a function gives on each of the job's first nodes that answers."""
    from ezpz.control.calls import Fleet, ask

    hosts = (request.claimed_hosts or allocation.hosts)[:_MOST_ASKED]
    fleet = Fleet(hosts, allocation.local_host, _say)
    if not fleet.is_only_here:
        fleet = replace(fleet, launcher=find_launcher(allocation, hosts, request.launcher))
    return list(ask(fleet, function, *arguments).values_of(hosts).values())


def _say(text: str) -> None:
    print(f"ezpz: {text}", file=sys.stderr)


def _in_common(reports: Sequence[Gpus]) -> Gpus:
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


def find_gpus(
    allocation: Allocation,
    request: Request,
    image: Image | EngineImage | None,
    env: Mapping[str, str],
) -> tuple[Gpus, bool]:
    """Return each node's GPUs, for a job that wants them, and whether any node has been seen."""
    images = image.vendor if image and image.vendor in VENDOR_NAMES else None
    ranks_env = {**env, **request.exports}
    seen = _look_here(allocation, request, image, ranks_env) if allocation.local_host else None
    # This node may be the one whose driver is broken.
    site, expected = allocation.site, request.gpu or images
    should_have_some = expected or (site and site.gpus.per_node)
    is_in_doubt = seen == Gpus() and should_have_some and len(allocation.hosts) > 1
    if request.asks_nodes and (seen is None or is_in_doubt):
        seen = ask_nodes(allocation, request) or seen
    gpus = gpus_per_node(env, allocation, seen, request.gpu)
    gpus = replace(gpus, vendor=gpus.vendor or images)

    hosts = brief(allocation.hosts[:_MOST_ASKED])
    if seen is None and request.asks_nodes and request.image and not gpus.vendor:
        raise EzpzError(
            f"{hosts} did not say which GPUs there are for {request.image}; "
            "check the nodes, or name the vendor with --gpu"
        )
    # `ezpz shell` is for looking into an image, on a login node too.
    if expected and seen is not None and not gpus.count and not request.only_here:
        whose = f"{image.name} is built" if image and images else "--gpu asks"
        why = f"there is none on {hosts}; ask for some"
        if seen.masked:
            why = f"{' or '.join(MASKS[str(seen.vendor)])} hides them; unset it"
        raise EzpzError(
            f"{whose} for {VENDOR_NAMES[expected]} GPUs, and {why}, "
            "or run on the CPU with --gpu none"
        )
    return gpus, seen is not None


def _look_here(
    allocation: Allocation,
    request: Request,
    image: Image | EngineImage | None,
    env: Mapping[str, str],
) -> Gpus:
    expected = request.gpu or (image.vendor if image else None)
    seen = detect_gpus(env, wanted=expected)
    # The driver is slow, so it is asked only if the kernel's files are not as they should be.
    is_missing = not seen.vendor and (expected or allocation.gpus.count)
    if is_missing or (image and misfit(image.vendor, image.metadata.get("cuda"), seen)):
        from ezpz.cluster.cuda_driver import probe_gpus

        seen = probe_gpus(env, expected)
    return detect_gpus(env) if expected and not (seen.vendor or request.gpu) else seen
