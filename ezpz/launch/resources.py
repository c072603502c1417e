"""Finds out, before planning, which GPUs a job's nodes have. A login node's own do not count."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation, resolve_node_gpus
from ezpz.cluster.gpus import (
    GPU_MASK_VARIABLES,
    VENDOR_NAMES,
    NodeGpus,
    detect_gpus,
    explain_gpu_mismatch,
    supports_gpu_architecture,
)
from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.rank_env import read_int_variable
from ezpz.common.errors import EzpzError
from ezpz.control.node_survey import MAX_QUERIED_NODES, query_node_gpus
from ezpz.images.toolkits import cuda_torch_for_gpus
from ezpz.launch.request import EngineImage, LaunchRequest, RankCounts
from ezpz.store import SifImage

# MERGED ezpz.launch.planning.gpus
# The GPUs' part of a plan: what the ranks are to run on, and whether a node's report bears it out.
#
# What is found out before planning is in `gpu_survey`.


class GpuPlan(NamedTuple):
    """Of a job whose ranks must see a GPU."""

    vendor: str | None
    """None if only the scheduler knows of the GPUs."""
    needed: int
    """How many each node must show. 0 if the user has overruled what they show."""
    masks: Mapping[str, str]
    """This machine's masks that the launcher must not carry, since each node has its own."""
    claimed: Sequence[int]
    """Which of each node's GPUs to use. Empty: all."""


def wants_gpus(
    request: LaunchRequest, image: SifImage | EngineImage | None, env: Mapping[str, str]
) -> bool:
    """Whether the job is to use whatever GPUs its nodes have."""
    device = request.exports.get("TORCH_DEVICE") or env.get("TORCH_DEVICE")
    return device != "cpu" and request.gpu != "none" and not (image and image.vendor == "cpu")


def explain_missing_gpus(plan: GpuPlan, found: NodeGpus) -> str | None:
    """Say why a node that reports `found` has no GPUs for its ranks."""
    if not (plan.vendor and plan.needed):
        return None
    name, way_out = VENDOR_NAMES[plan.vendor], "or run on the CPU with --gpu none"
    if found.error:
        return f"{name}'s driver does not start ({found.error}); use other nodes, {way_out}"
    if found.masked and not found.count:
        return f"{' or '.join(GPU_MASK_VARIABLES[plan.vendor])} hides every {name} GPU; unset it, {way_out}"
    if not found.count:
        return f"there is no {name} GPU; check the driver and the job's request, {way_out}"
    # Under a mask, each task may have a GPU of its own. Only NVIDIA's count is sure.
    if plan.vendor == "cuda" and not found.masked and found.count < plan.needed:
        return (
            f"only {found.count} of {plan.needed} {name} GPUs show; "
            f"use other nodes, or -ppn {found.count}"
        )
    return None


def explain_image_gpu_mismatch(
    image: SifImage | EngineImage, built_for: Sequence[str], gpus: NodeGpus
) -> str | None:
    """Say why an image, whose torch has code for those architectures, cannot use these GPUs."""
    torch = cuda_torch_for_gpus(gpus) if gpus.vendor == "cuda" == (image.vendor or "cuda") else None
    hint = f", such as {torch}" if torch else ""
    if why := explain_gpu_mismatch(image.vendor, image.metadata.get("cuda"), gpus):
        return f"{image.name} {why}{hint}"
    own = [name for name in built_for if name.startswith("gfx") == (gpus.vendor == "rocm")]
    # One is enough, since a workstation may have an old card for its screen.
    if (
        own
        and gpus.architectures
        and not any(supports_gpu_architecture(own, a) for a in gpus.architectures)
    ):
        return (
            f"{image.name} has no code for these GPUs ({' '.join(gpus.architectures)}), only for "
            f"{' '.join(own)}; use an image with another torch{hint}"
        )
    return None


# MERGED ezpz.launch.planning.gpu_survey
# Finds out, before planning, which GPUs a job's nodes have. A login node's own do not count.


def find_gpus(
    allocation: Allocation,
    request: LaunchRequest,
    image: SifImage | EngineImage | None,
    env: Mapping[str, str],
) -> tuple[NodeGpus, bool]:
    """Return each node's GPUs, for a job that wants them, and whether any node has been seen."""
    images = image.vendor if image and image.vendor in VENDOR_NAMES else None
    ranks_env = {**env, **request.exports}
    seen = _look_here(allocation, request, image, ranks_env) if allocation.local_host else None
    # This node may be the one whose driver is broken.
    site, expected = allocation.site, request.gpu or images
    should_have_some = expected or (site and site.gpus.per_node)
    is_in_doubt = seen == NodeGpus() and should_have_some and len(allocation.hosts) > 1
    if request.may_query_nodes and (seen is None or is_in_doubt):
        seen = query_node_gpus(allocation, request) or seen
    gpus = resolve_node_gpus(env, allocation, seen, request.gpu)
    gpus = replace(gpus, vendor=gpus.vendor or images)

    hosts = abbreviate_hosts(allocation.hosts[:MAX_QUERIED_NODES])
    if seen is None and request.may_query_nodes and request.image and not gpus.vendor:
        raise EzpzError(
            f"{hosts} did not say which GPUs there are for {request.image}; "
            "check the nodes, or name the vendor with --gpu"
        )
    # `ezpz shell` is for looking into an image, on a login node too.
    if expected and seen is not None and not gpus.count and not request.ignores_job:
        whose = f"{image.name} is built" if image and images else "--gpu asks"
        why = f"there is none on {hosts}; ask for some"
        if seen.masked:
            why = f"{' or '.join(GPU_MASK_VARIABLES[str(seen.vendor)])} hides them; unset it"
        raise EzpzError(
            f"{whose} for {VENDOR_NAMES[expected]} GPUs, and {why}, "
            "or run on the CPU with --gpu none"
        )
    return gpus, seen is not None


def _look_here(
    allocation: Allocation,
    request: LaunchRequest,
    image: SifImage | EngineImage | None,
    env: Mapping[str, str],
) -> NodeGpus:
    expected = request.gpu or (image.vendor if image else None)
    seen = detect_gpus(env, wanted=expected)
    # The driver is slow, so it is asked only if the kernel's files are not as they should be.
    is_missing = not seen.vendor and (expected or allocation.gpus.count)
    if is_missing or (
        image and explain_gpu_mismatch(image.vendor, image.metadata.get("cuda"), seen)
    ):
        from ezpz.cluster.cuda_driver import detect_gpus_with_driver

        seen = detect_gpus_with_driver(env, expected)
    return detect_gpus(env) if expected and not (seen.vendor or request.gpu) else seen


# MERGED from ezpz.launch.planning.layout

MAX_RANKS_PER_NODE = 1024


class RankLayout(NamedTuple):
    hosts: tuple[str, ...]
    per_node: int

    @property
    def ranks(self) -> int:
        return len(self.hosts) * self.per_node


def choose_layout(
    allocation: Allocation, asked: RankCounts, env: Mapping[str, str], uses_gpus: bool = True
) -> RankLayout:
    """Put the same number of ranks on each of the leading hosts."""
    if any(count is not None and count < 1 for count in (asked.ranks, asked.per_node, asked.nodes)):
        raise EzpzError(f"{asked} asks for nothing to run; give counts of 1 or more")
    ranks, per_node, nodes = asked.ranks, asked.per_node, asked.nodes
    if allocation.is_standalone_machine and not (ranks or per_node):
        ranks = _world_size(env)

    available = len(allocation.hosts)
    if ranks and per_node and nodes and ranks != per_node * nodes:
        raise EzpzError(f"{asked} disagree ({per_node} x {nodes} is not {ranks}); drop one")
    if asked.fills_nodes and ranks and not (per_node or nodes or allocation.is_standalone_machine):
        per_node = min(ranks, _default_per_node(allocation, allocation.hosts))
    if ranks and per_node:
        if ranks % per_node:
            raise EzpzError(f"{asked} do not fill whole nodes; make -np a multiple of -ppn")
        nodes = ranks // per_node
    nodes = nodes or min(available, ranks or available)
    if nodes > available:
        where = "this machine is the only one" if allocation.is_standalone_machine else None
        raise EzpzError(
            f"{asked} needs {nodes} nodes but {where or f'there are {available}'} "
            f"({abbreviate_hosts(allocation.hosts)}); ask for fewer, or use a larger job or --hostfile"
        )
    hosts = allocation.hosts[:nodes]
    if ranks and ranks % nodes:
        raise EzpzError(
            f"{ranks} ranks do not spread evenly over {nodes} nodes; "
            f"make -np a multiple of {nodes}, or change --nhosts"
        )
    # `ezpz_setup_env` exports the fewest that a node has, which overrules nothing.
    fewest = str(allocation.resources.fewest_gpus)
    is_overruled = (env.get("NGPU_PER_HOST") or fewest) != fewest
    if not (ranks or per_node or allocation.has_slot_counts or is_overruled):
        _require_even_gpus(allocation, hosts)
    per_node = ranks // nodes if ranks else per_node or _default_per_node(allocation, hosts)
    _check_capacity(allocation, hosts, per_node, uses_gpus)
    return RankLayout(hosts, per_node)


def _require_even_gpus(allocation: Allocation, hosts: tuple[str, ...]) -> None:
    """Running on fewer GPUs than the job asked for would change the training's batch size."""
    owned = allocation.resources.gpus
    if len(counts := {owned[host] for host in hosts if host in owned}) > 1:
        raise EzpzError(
            f"the job's nodes have from {min(counts)} to {max(counts)} GPUs, and ezpz runs the "
            "same number of ranks on each; ask for --gpus-per-node, or choose it with -ppn"
        )


def _world_size(env: Mapping[str, str]) -> int | None:
    if (ranks := read_int_variable(env, "WORLD_SIZE")) == 0:
        raise EzpzError("WORLD_SIZE='0' is not a number of ranks; unset it, or pass -np")
    return ranks


def _default_per_node(allocation: Allocation, hosts: tuple[str, ...]) -> int:
    if allocation.gpus.count and not allocation.has_slot_counts:
        site, count = allocation.site, allocation.gpus.count
        return min(site.launch.ranks_per_node or count, count) if site else count
    if allocation.site and allocation.site.launch.ranks_per_node and not allocation.has_slot_counts:
        return allocation.site.launch.ranks_per_node
    slots = {allocation.slots[host] for host in hosts}
    if len(slots) > 1:
        raise EzpzError(
            f"the hosts have from {min(slots)} to {max(slots)} slots, and ezpz runs the same "
            "number of ranks on each; choose it with -ppn"
        )
    return slots.pop()


def _check_capacity(
    allocation: Allocation, hosts: tuple[str, ...], per_node: int, uses_gpus: bool
) -> None:
    limits = [(MAX_RANKS_PER_NODE, f"the limit of {MAX_RANKS_PER_NODE}", "")]
    if allocation.has_slot_counts:
        slots = min(allocation.slots[host] for host in hosts)
        limits.append((slots, f"the {slots} slots in {allocation.hostfile}", ", or add slots"))
    if allocation.scheduler and uses_gpus and (gpus := allocation.gpus.count):
        limits.append((gpus, f"a node's {gpus} GPUs", ", or set NGPU_PER_HOST to override"))
    for limit, what, other_remedy in limits:
        if per_node > limit:
            raise EzpzError(
                f"{per_node} ranks per node exceed {what}; lower -np or -ppn{other_remedy}"
            )
