"""Decides which nodes and GPUs the ranks of a launch run on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation, resolve_node_gpus
from ezpz.cluster.gpus import (
    GPU_MASK_VARIABLES,
    VENDOR_NAMES,
    NodeGpus,
    detect_gpus,
    explain_gpu_mismatch,
    is_uuid_mask,
    supports_gpu_architecture,
)
from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.rank_env import read_int_variable
from ezpz.common.errors import EzpzError
from ezpz.control.node_survey import MAX_QUERIED_NODES, query_node_gpus
from ezpz.images.toolkits import cuda_torch_for_gpus
from ezpz.launch.request import AnyImage, LaunchContext, LaunchRequest, RankCounts

MAX_RANKS_PER_NODE = 1024
_OR_USE_CPU = "or run on the CPU with --gpu none"


class RankLayout(NamedTuple):
    """The hosts that a launch uses, and the number of ranks on each."""

    hosts: tuple[str, ...]
    per_node: int

    @property
    def ranks(self) -> int:
        """The total number of ranks, which torch calls the world size."""
        return len(self.hosts) * self.per_node


def choose_layout(
    allocation: Allocation, asked: RankCounts, env: Mapping[str, str], uses_gpus: bool = True
) -> RankLayout:
    """Spread the ranks evenly over the job's first hosts, or refuse counts that do not fit."""
    ranks, per_node, nodes = asked.ranks, asked.per_node, asked.nodes
    if any(count is not None and count < 1 for count in (ranks, per_node, nodes)):
        raise EzpzError(f"{asked} asks for nothing to run; give counts of 1 or more")
    is_standalone, available = allocation.is_standalone_machine, len(allocation.hosts)
    if is_standalone and not (ranks or per_node):
        ranks = read_int_variable(env, "WORLD_SIZE")
        if ranks == 0:
            raise EzpzError("WORLD_SIZE='0' is not a number of ranks; unset it, or pass -np")

    if ranks and per_node and nodes and ranks != per_node * nodes:
        raise EzpzError(f"{asked} disagree ({per_node} x {nodes} is not {ranks}); drop one")
    if asked.fills_nodes and ranks and not (per_node or nodes or is_standalone):
        per_node = min(ranks, _default_per_node(allocation, allocation.hosts))
    if ranks and per_node:
        if ranks % per_node:
            raise EzpzError(f"{asked} do not fill whole nodes; make -np a multiple of -ppn")
        nodes = ranks // per_node
    nodes = nodes or min(available, ranks or available)
    if nodes > available:
        limit = "this machine is the only one" if is_standalone else f"there are {available}"
        raise EzpzError(
            f"{asked} needs {nodes} nodes but {limit} ({abbreviate_hosts(allocation.hosts)}); "
            "ask for fewer, or use a larger job or --hostfile"
        )
    hosts = allocation.hosts[:nodes]
    if ranks and ranks % nodes:
        raise EzpzError(
            f"{ranks} ranks do not spread evenly over {nodes} nodes; "
            f"make -np a multiple of {nodes}, or change --nhosts"
        )
    if ranks:
        per_node = ranks // nodes
    elif not per_node:
        _require_even_gpus(allocation, hosts, env)
        per_node = _default_per_node(allocation, hosts)
    _check_capacity(allocation, hosts, per_node, uses_gpus)
    return RankLayout(hosts, per_node)


def _require_even_gpus(
    allocation: Allocation, hosts: Sequence[str], env: Mapping[str, str]
) -> None:
    """Refuse to leave GPUs idle unasked, which would change the training's batch size."""
    # `ezpz_setup_env` exports the fewest GPUs that a node has, which overrules nothing.
    fewest, owned = str(allocation.min_gpus_per_node), allocation.resources.gpus
    if allocation.has_slot_counts or env.get("NGPU_PER_HOST", "") not in ("", fewest):
        return
    counts = {owned[host] for host in hosts if host in owned}
    if len(counts) > 1:
        raise EzpzError(
            f"the job's nodes have from {min(counts)} to {max(counts)} GPUs, and ezpz runs the "
            "same number of ranks on each; ask for --gpus-per-node, or choose it with -ppn"
        )


def _default_per_node(allocation: Allocation, hosts: Sequence[str]) -> int:
    usual = allocation.site.launch.ranks_per_node if allocation.site else 0
    limits = [count for count in (allocation.gpus.count, usual) if count]
    if limits and not allocation.has_slot_counts:
        return min(limits)
    slots = {allocation.slots[host] for host in hosts}
    if len(slots) > 1:
        raise EzpzError(
            f"the hosts have from {min(slots)} to {max(slots)} slots, and ezpz runs the same "
            "number of ranks on each; choose it with -ppn"
        )
    return slots.pop()


def _check_capacity(
    allocation: Allocation, hosts: Sequence[str], per_node: int, uses_gpus: bool
) -> None:
    limits = [(MAX_RANKS_PER_NODE, f"the limit of {MAX_RANKS_PER_NODE}", "")]
    gpus = allocation.gpus.count
    if allocation.has_slot_counts:
        slots = min(allocation.slots[host] for host in hosts)
        limits.append((slots, f"the {slots} slots in {allocation.hostfile}", ", or add slots"))
    if allocation.scheduler and uses_gpus and gpus:
        limits.append((gpus, f"a node's {gpus} GPUs", ", or set NGPU_PER_HOST to override"))
    for limit, what, remedy in limits:
        if per_node > limit:
            raise EzpzError(f"{per_node} ranks per node exceed {what}; lower -np or -ppn{remedy}")


def wants_gpus(request: LaunchRequest, image: AnyImage | None, env: Mapping[str, str]) -> bool:
    """Return whether a launch is to use whatever GPUs its nodes have."""
    device = request.exports.get("TORCH_DEVICE") or env.get("TORCH_DEVICE")
    return device != "cpu" and request.gpu != "none" and not (image and image.vendor == "cpu")


def find_gpus(
    allocation: Allocation, request: LaunchRequest, image: AnyImage | None, env: Mapping[str, str]
) -> tuple[NodeGpus, bool]:
    """Return the GPUs of each compute node, and whether they were detected rather than assumed."""
    image_vendor = image.vendor if image and image.vendor in VENDOR_NAMES else None
    site, expected = allocation.site, request.gpu or image_vendor
    seen = None
    if allocation.local_host:  # A login node's own GPUs do not count.
        seen = _detect_local_gpus(allocation, request, image, {**env, **request.exports})
    # This node may be the one whose driver is broken.
    should_have_some = expected or (site and site.gpus.per_node)
    is_in_doubt = seen == NodeGpus() and should_have_some and len(allocation.hosts) > 1
    if request.may_query_nodes and (seen is None or is_in_doubt):
        hosts = request.claimed_hosts or allocation.hosts
        answer = query_node_gpus(allocation, hosts, request.launcher, request.gpu, request.exports)
        seen = answer or seen
    gpus = resolve_node_gpus(env, allocation, seen, request.gpu)
    gpus = replace(gpus, vendor=gpus.vendor or image_vendor)

    queried = abbreviate_hosts(allocation.hosts[:MAX_QUERIED_NODES])
    if seen is None and request.may_query_nodes and request.image and not gpus.vendor:
        raise EzpzError(
            f"{queried} did not say which GPUs there are for {request.image}; "
            "check the nodes, or name the vendor with --gpu"
        )
    # `ezpz shell` ignores the job, and may look into a GPU image on a login node.
    if expected and seen is not None and not gpus.count and not request.ignores_job:
        asker = f"{image.name} is built" if image and image_vendor else "--gpu asks"
        why = f"there is none on {queried}; ask for some"
        if seen.masked:
            why = f"{' or '.join(GPU_MASK_VARIABLES[str(seen.vendor)])} hides them; unset it"
        raise EzpzError(f"{asker} for {VENDOR_NAMES[expected]} GPUs, and {why}, {_OR_USE_CPU}")
    return gpus, seen is not None


def _detect_local_gpus(
    allocation: Allocation, request: LaunchRequest, image: AnyImage | None, env: Mapping[str, str]
) -> NodeGpus:
    expected = request.gpu or (image.vendor if image else None)
    seen = detect_gpus(env, wanted=expected)
    # The driver is slow, so it is asked only if the kernel's files are not as they should be.
    is_missing = not seen.vendor and (expected or allocation.gpus.count)
    is_wrong = image and explain_gpu_mismatch(image.vendor, image.metadata.get("cuda"), seen)
    if is_missing or is_wrong:
        from ezpz.cluster.cuda_driver import detect_gpus_with_driver

        seen = detect_gpus_with_driver(env, expected)
    return detect_gpus(env) if expected and not (seen.vendor or request.gpu) else seen


class GpuPlan(NamedTuple):
    """The GPUs that each node must give to the ranks of a launch."""

    vendor: str | None
    """None if only the scheduler knows of the GPUs."""
    needed: int
    """How many GPUs each node must show. 0 if the user has overruled what they show."""
    masks: Mapping[str, str]
    """The variables like CUDA_VISIBLE_DEVICES to keep here, since each node has its own."""
    claimed: Sequence[int]
    """Which of each node's GPUs to use. Empty means all."""


def plan_gpus(request: LaunchRequest, layout: RankLayout, context: LaunchContext) -> GpuPlan:
    """Work out what a launch that uses GPUs needs from each node."""
    allocation, gpus, env = context.allocation, context.allocation.gpus, context.env
    if request.gpu or not gpus.vendor:
        needed = 0
    else:
        needed = 1 if env.get("NGPU_PER_HOST") else min(layout.per_node, gpus.count)
    masks = {}
    if layout.hosts != (allocation.local_host,):
        for name in sorted(env.keys() & set(chain(*GPU_MASK_VARIABLES.values()))):
            if name not in request.exports and (allocation.scheduler or is_uuid_mask(env[name])):
                masks[name] = env[name]
    return GpuPlan(gpus.vendor, needed, masks, request.claimed_gpus)


def explain_missing_gpus(plan: GpuPlan, found: NodeGpus) -> str | None:
    """Return why a node that reports `found` has too few GPUs for the plan, or None."""
    if not (plan.vendor and plan.needed):
        return None
    name, masks = VENDOR_NAMES[plan.vendor], " or ".join(GPU_MASK_VARIABLES[plan.vendor])
    if found.error:
        return f"{name}'s driver does not start ({found.error}); use other nodes, {_OR_USE_CPU}"
    if found.masked and not found.count:
        return f"{masks} hides every {name} GPU; unset it, {_OR_USE_CPU}"
    if not found.count:
        return f"there is no {name} GPU; check the driver and the job's request, {_OR_USE_CPU}"
    # Under a mask, each task may have a GPU of its own. Only NVIDIA's count is sure.
    if plan.vendor == "cuda" and not found.masked and found.count < plan.needed:
        remedy = f"use other nodes, or -ppn {found.count}"
        return f"only {found.count} of {plan.needed} {name} GPUs show; {remedy}"
    return None


def explain_image_gpu_mismatch(
    image: AnyImage, built_for: Sequence[str], gpus: NodeGpus
) -> str | None:
    """Return why an image cannot use these GPUs, or None. `built_for` is as in `["sm_90"]`."""
    is_cuda = gpus.vendor == "cuda" and image.vendor in (None, "cuda")
    torch = cuda_torch_for_gpus(gpus) if is_cuda else None
    hint = f", such as {torch}" if torch else ""
    if why := explain_gpu_mismatch(image.vendor, image.metadata.get("cuda"), gpus):
        return f"{image.name} {why}{hint}"
    compiled = [name for name in built_for if name.startswith("gfx") == (gpus.vendor == "rocm")]
    if not (compiled and gpus.architectures):
        return None
    # One is enough, since a workstation may have an old card for its screen.
    if any(supports_gpu_architecture(compiled, name) for name in gpus.architectures):
        return None
    return (
        f"{image.name} has no code for these GPUs ({' '.join(gpus.architectures)}), only for "
        f"{' '.join(compiled)}; use an image with another torch{hint}"
    )
