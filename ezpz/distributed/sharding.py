"""Applies FSDP2 to a model, unit by unit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from ezpz.cluster.hostlist import brief
from ezpz.distributed import hooks, precision
from ezpz.distributed.mesh import making_groups
from ezpz.distributed.scalars import scalars_of
from ezpz.distributed.units import routed_lists
from ezpz.log import get_logger

logger = get_logger(__name__)

# oneCCL lacks the average in some of its algorithms.
_SUMS_ONLY = ("xccl", "ccl")


def shard_in_place(
    model: nn.Module,
    mesh: DeviceMesh,
    units: Sequence[nn.Module],
    policy: MixedPrecisionPolicy,
    keep_dtype: bool,
    options: Mapping[str, Any],
) -> None:
    """`options` go to `fully_shard`."""
    # Without a type to compute in, wider weights would change the computation.
    widens = not keep_dtype and policy.param_dtype is not None
    if widens and (narrow := precision.narrow_type(model)):
        logger.info(
            "The trainable weights were %s, and their shards are now float32, so that small "
            "updates count. keep_dtype=True keeps 16 bits.",
            narrow,
        )
    elif not keep_dtype:
        precision.warn_if_narrow(model)
    needs_sums = dist.get_backend(mesh.get_group(0)).rpartition(":")[2] in _SUMS_ONLY

    def shard(module: Any, policy: MixedPrecisionPolicy) -> None:
        if widens:  # One unit at a time, so that the whole never takes twice its size.
            precision.widen(module)
        ignored = scalars_of(module) | set(options.get("ignored_params") or ())
        own = {**options, "ignored_params": ignored or None}
        with making_groups(mesh.device_type):  # Resharding to a smaller group makes a mesh.
            fully_shard(module, mesh=mesh, mp_policy=policy, **own)
        if needs_sums:
            module.set_force_sum_reduction_for_comms(True)

    for parent, experts in routed_lists(model):
        if set(experts.modules()).isdisjoint(units):
            hooks.give_every_expert_a_gradient(parent, experts)
    is_mixed = policy.param_dtype not in (None, torch.float32)
    for norm in model.modules() if is_mixed else ():
        # Its weights must have the type of its running statistics, which stay in fp32.
        if isinstance(norm, precision.BATCH_NORM) and norm.affine and norm is not model:
            shard(norm, MixedPrecisionPolicy(reduce_dtype=torch.float32))
    for unit in units:
        if not isinstance(unit, FSDPModule):
            hooks.return_no_view(unit)
            shard(unit, policy)
    input_dtype = policy.param_dtype if is_mixed and policy.cast_forward_inputs else None
    hooks.let_parts_run_alone(model, input_dtype)
    if input_dtype:
        hooks.cast_stray_inputs(model, input_dtype)
    shard(model, policy)
    hooks.generate_in_step(model)
    names = [name for name, part in model.named_modules() if name and isinstance(part, FSDPModule)]
    logger.info(
        "FSDP's units: %s.", f"{brief(names)}, and the rest" if names else "the whole model"
    )
