"""Saves a Hugging Face model or a PEFT adapter, sharded or not, for `from_pretrained`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed import model_tensors
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.devices import to_dtype
from ezpz.distributed.wrap.saving import skip_state_dict_gathering
from ezpz.torch_private import module_inside_compiled, own_children


@join_collectives_first
@torch.no_grad()
def save_pretrained(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> None:
    """Save a Hugging Face model, gathering its weights on rank 0's CPU. Every rank must call this.

    `dtype` converts the parameters. `options` go to the model's own `save_pretrained`.
    """
    plain: Any = model_tensors.unwrap_model(model)
    if not hasattr(type(plain), "save_pretrained"):
        raise EzpzError(
            f"{type(plain).__name__} has no save_pretrained; pass the Hugging Face model in it, "
            "or use ezpz.save_checkpoint"
        )
    wanted = to_dtype(dtype) if dtype else None
    collective = AllRanksRunner("ezpz.save_pretrained", f"cannot save the model in {directory}")
    collective.on_rank_zero(lambda: os.makedirs(directory, exist_ok=True))  # noqa: PTH103 (any path)
    model_tensors.reshard_model(plain)
    slots, whole = _tensors_to_save(plain), {}
    parameter_types = {s.tensor.dtype for s in slots if s.is_parameter}
    if not wanted and len({kind for kind in parameter_types if kind.is_floating_point}) > 1:
        wanted = torch.float32  # The configuration names one type, and loading rounds all to it.
    for slot in slots:
        tensor = slot.tensor.detach()
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if collective.rank == 0:
            converts = wanted and slot.is_parameter and tensor.is_floating_point()
            whole[slot] = tensor.to("cpu", wanted if converts else tensor.dtype)

    def write() -> None:
        gathered = model_tensors.temporarily_replace_tensors(whole)
        with gathered, _uncompiled(plain), skip_state_dict_gathering():
            type(plain).save_pretrained(plain, os.fspath(directory), **options)

    collective.on_rank_zero(write)


@contextlib.contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    """Remove torch.compile's wrappers for a while, since they add to the tensors' names."""
    wrappers = [
        (own_children(parent), name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if module_inside_compiled(child) is not None
    ]
    try:
        for children, name, wrapper in wrappers:
            children[name] = module_inside_compiled(wrapper)
        yield
    finally:
        for children, name, wrapper in wrappers:
            children[name] = wrapper


def _tensors_to_save(model: Any) -> list[model_tensors.TensorSlot]:
    """Return a model's tensors, without the frozen weights that an adapter's file leaves out."""
    slots = model_tensors.find_tensor_slots(model)
    adapters = getattr(model, "peft_config", None)
    if not adapters:
        return slots
    embeddings = set()  # PEFT may save these, and the biases, though they are frozen.
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        if hasattr(model, getter) and (layer := getattr(model, getter)()):
            embeddings |= {id(parameter) for parameter in layer.parameters()}
    return [
        slot
        for slot in slots
        if slot.tensor.requires_grad
        or slot.tensor.ndim < 2
        or id(slot.tensor) in embeddings
        or not adapters.keys().isdisjoint(slot.name.split("."))
    ]


def gather_in_save_pretrained(sharded: nn.Module) -> None:
    """Make the `save_pretrained` method of a sharded model, or of its parts, gather the weights."""
    for module in sharded.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_own_method, module)


def _own_method(model: Any, save_directory: Any, **options: Any) -> Any:
    if options.get("state_dict") is None:
        options["state_dict"] = state = model.state_dict()
        if any(isinstance(value, DTensor) for value in state.values()):  # All ranks are here.
            del options["state_dict"]
            return save_pretrained(model, save_directory, **options)
    with skip_state_dict_gathering():
        return type(model).save_pretrained(model, save_directory, **options)
