"""Trainable weights of 16 bits, which an optimizer's small steps do not move."""

import torch
from torch import nn

from ezpz.distributed.slots import Slot, find_slots
from ezpz.distributed.start import sharded_parameters
from ezpz.log import get_logger

logger = get_logger(__name__)

BATCH_NORM = nn.modules.batchnorm._BatchNorm

_NARROW = (torch.bfloat16, torch.float16)


def narrow_type(model: nn.Module) -> str | None:
    """Return the name of the first 16-bit type among the trainable parameters."""
    types = (p.dtype for p in model.parameters() if p.requires_grad and p.dtype in _NARROW)
    return next((str(dtype).removeprefix("torch.") for dtype in types), None)


def warn_if_narrow(model: nn.Module) -> None:
    if name := narrow_type(model):
        logger.warning(
            "The trainable weights are %s, so small updates are rounded away. Load the model in "
            "float32 and compute under torch.autocast, or pass keep_dtype=True to accept that.",
            name,
        )


def widen(module: nn.Module) -> None:
    """Make fp32 of what is trainable and not yet sharded."""
    sharded = sharded_parameters(module)

    def is_due(slot: Slot) -> bool:
        owner, _ = slot.places[0]
        if slot.is_parameter:
            return slot.tensor.requires_grad and id(slot.tensor) not in sharded
        # Running statistics must have the type of their weights.
        return isinstance(owner, BATCH_NORM) and owner.affine and owner.weight.requires_grad

    for slot in find_slots(module):
        if slot.tensor.dtype in _NARROW and is_due(slot):
            slot.put(slot.tensor.detach().float())
