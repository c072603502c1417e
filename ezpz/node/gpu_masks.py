"""Sets a node's GPU masks, such as CUDA_VISIBLE_DEVICES, and reports the GPUs that they show."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ezpz.cluster.cuda_driver import detect_gpus_with_driver
from ezpz.cluster.gpus import GPU_MASK_VARIABLES, detect_gpus, is_uuid_mask, parse_gpu_mask
from ezpz.cluster.schedulers import SCHEDULERS
from ezpz.control.messages import UseGpus


def gpu_mask_env(request: UseGpus, env: Mapping[str, str], is_cli_node: bool) -> dict[str, str]:
    """Return CUDA_VISIBLE_DEVICES and the like for this node, given the launcher's `env` there."""
    masks, from_scheduler = {}, {}
    for scheduler in SCHEDULERS:
        from_scheduler.update(scheduler.job_gpu_masks_on_this_node(env))
    for name, inherited in request.masks.items():
        own = env.get(name, from_scheduler.get(name))
        # Where the scheduler deals in UUIDs, a mask of numbers is the user's choice.
        numbers_apply = own is None or is_uuid_mask(own)
        applies_here = is_cli_node if is_uuid_mask(inherited) else numbers_apply
        if applies_here:
            masks[name] = inherited
        elif own is not None and name not in env:
            masks[name] = own
    return masks


def claimed_gpu_env(vendor: str, claimed: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
    """Return CUDA_VISIBLE_DEVICES or its like, narrowed to the GPUs that a launch has reserved."""
    # HIP takes CUDA's mask for its own, and counts within ROCR's.
    name, *aliases = (one for one in GPU_MASK_VARIABLES[vendor] if one != "ROCR_VISIBLE_DEVICES")
    shown = next((parse_gpu_mask(env[one]) for one in (name, *aliases) if one in env), None)
    chosen = map(str, claimed) if shown is None else (shown[n] for n in claimed if n < len(shown))
    return {name: ",".join(chosen)}


def report_gpus(vendor: str, env: Mapping[str, str], in_image: bool) -> tuple[Any, ...]:
    """Return this node's GPUs as a tuple of `NodeGpus` fields. Ask the slow driver if needed."""
    gpus = detect_gpus(env, wanted=vendor)
    if in_image or not gpus.count:
        gpus = detect_gpus_with_driver(env, vendor)
    return dataclasses.astuple(gpus)
