"""Parameters with no dimension, which FSDP cannot shard. Every rank keeps a copy."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup


def keep_in_step(model: nn.Module, groups: Sequence[ProcessGroup], device: torch.device) -> None:
    """Average each gradient as it arises, so the copies take the same steps."""

    def average(gradient: torch.Tensor) -> torch.Tensor:
        mean = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
        for group in groups:
            dist.all_reduce(mean, group=group)
            mean /= group.size()
        return mean.to(gradient.dtype)

    for scalar in scalars_of(model):
        scalar.data = scalar.data.to(device)
        if scalar.is_floating_point():
            # One that is frozen now may be trained later.
            is_trainable = scalar.requires_grad
            scalar.requires_grad_(True).register_hook(average)
            scalar.requires_grad_(is_trainable)


def scalars_of(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in model.parameters() if parameter.ndim == 0}
