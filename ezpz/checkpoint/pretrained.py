"""Saves a Hugging Face model or a PEFT adapter, sharded or not, for `from_pretrained`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ezpz.checkpoint.collective_step import CollectiveStep
from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import called_on_all_ranks
from ezpz.distributed.devices import to_dtype
from ezpz.distributed.model_tensors import (
    TensorSlot,
    find_tensor_slots,
    reshard_model,
    temporarily_replace_tensors,
    unwrap_model,
)
from ezpz.distributed.wrap.saving import skip_state_dict_gathering


@called_on_all_ranks
@torch.no_grad()
def save_pretrained(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> None:
    """Gather the weights on rank 0's CPU and save them there. Every rank must call this.

    `dtype` converts the parameters. `options` go to the model's own `save_pretrained`.
    """
    plain: Any = unwrap_model(model)
    if not hasattr(type(plain), "save_pretrained"):
        raise EzpzError(
            f"{type(plain).__name__} has no save_pretrained; pass the Hugging Face model in it, "
            "or use ezpz.save_checkpoint"
        )
    chosen = to_dtype(dtype) if dtype else None
    together = CollectiveStep("ezpz.save_pretrained", f"cannot save the model in {directory}")
    together.on_first(lambda: os.makedirs(directory, exist_ok=True))  # noqa: PTH103 (any path)
    reshard_model(plain)
    slots, whole = _worth_saving(plain), {}
    parameter_types = {s.tensor.dtype for s in slots if s.is_parameter}
    if not chosen and len({kind for kind in parameter_types if kind.is_floating_point}) > 1:
        chosen = torch.float32  # The configuration names one type, and loading rounds all to it.
    for slot in slots:
        tensor = slot.tensor.detach()
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if together.rank == 0:
            converts = chosen and slot.is_parameter and tensor.is_floating_point()
            whole[slot] = tensor.to("cpu", chosen if converts else tensor.dtype)

    def write() -> None:
        with temporarily_replace_tensors(whole), _uncompiled(plain), skip_state_dict_gathering():
            type(plain).save_pretrained(plain, os.fspath(directory), **options)

    together.on_first(write)


@contextlib.contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    """torch.compile's wrappers would put `_orig_mod` into the names."""
    wrappers = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if "_orig_mod" in child._modules
    ]
    try:
        for children, name, wrapper in wrappers:
            children[name] = wrapper._modules["_orig_mod"]
        yield
    finally:
        for children, name, wrapper in wrappers:
            children[name] = wrapper


def _worth_saving(model: Any) -> list[TensorSlot]:
    """An adapter's file leaves out the frozen model, except perhaps its embeddings and biases."""
    slots = find_tensor_slots(model)
    if not (adapters := getattr(model, "peft_config", None)):
        return slots
    getters = (getattr(model, f"get_{end}_embeddings", lambda: None) for end in ("input", "output"))
    embeddings = {id(p) for get in getters if (layer := get()) for p in layer.parameters()}
    return [
        slot
        for slot in slots
        if slot.tensor.requires_grad
        or slot.tensor.ndim < 2
        or id(slot.tensor) in embeddings
        or not adapters.keys().isdisjoint(slot.name.split("."))
    ]
