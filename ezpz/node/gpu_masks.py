"""A node's part in a job that is planned for GPUs: its own masks, and its report to the CLI."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ezpz.cluster.cuda_driver import detect_gpus_with_driver
from ezpz.cluster.gpus import GPU_MASK_VARIABLES, detect_gpus, is_uuid_mask, parse_gpu_mask
from ezpz.cluster.schedulers import PBS
from ezpz.control.messages import UseGpus


def own_masks(order: UseGpus, env: Mapping[str, str], is_cli_node: bool) -> dict[str, str]:
    """Return the masks to set on this node. `env` is what its launcher gave the agent."""
    masks, hooks = {}, PBS.node_gpu_masks(env)
    for name, inherited in order.masks.items():
        own = env.get(name, hooks.get(name))
        # Where the scheduler deals in UUIDs, numbers are the user's choice.
        if is_cli_node if is_uuid_mask(inherited) else (own is None or is_uuid_mask(own)):
            masks[name] = inherited
        elif own is not None and name not in env:
            masks[name] = own
    return masks


def claimed_mask(vendor: str, claimed: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
    """Return the mask that leaves only these of the GPUs that `env` shows."""
    # HIP takes CUDA's mask for its own, and counts within ROCR's.
    name, *aliases = (one for one in GPU_MASK_VARIABLES[vendor] if one != "ROCR_VISIBLE_DEVICES")
    shown = next((parse_gpu_mask(env[one]) for one in (name, *aliases) if one in env), None)
    chosen = map(str, claimed) if shown is None else (shown[n] for n in claimed if n < len(shown))
    return {name: ",".join(chosen)}


def report(vendor: str, env: Mapping[str, str], in_image: bool) -> tuple[Any, ...]:
    """Return the fields of this node's `Gpus`. The driver is slow, so it is asked only at need."""
    gpus = detect_gpus(env, wanted=vendor)
    if in_image or not gpus.count:
        gpus = detect_gpus_with_driver(env, vendor)
    return dataclasses.astuple(gpus)
