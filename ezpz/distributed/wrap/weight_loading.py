"""Loads `wrap_model`'s `weights`: matches a model's tensors to a file's, and reads the shards."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ezpz.checkpoint_io.safetensors_format import TensorLayout
from ezpz.checkpoint_io.weights import open_weights
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import TensorSlot, strip_wrapper_prefixes
from ezpz.distributed.parallel_mesh import pipeline_rank_if_any
from ezpz.log import get_logger

logger = get_logger(__name__)

# What PEFT's adapters add to the name of a layer's weight.
_ADAPTER_NAMES = re.compile(
    r"\.base(_layer)?(?=\.[^.]+$)|\.(original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)"
)


@torch.no_grad()
def load_weights(
    model: nn.Module,
    slots: Sequence[TensorSlot],
    path: Path,
    strict: bool,
    groups: Sequence[ProcessGroup],
) -> set[TensorSlot]:
    """Load this rank's shards from the weight files at `path`. Return the tensors they filled."""
    weights = open_weights(path, groups, pipeline_rank_if_any())
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    found: dict[TensorSlot, str] = {}
    known = set()
    for slot in slots:
        names = [name for name in _possible_names(slot, prefix) if name in weights.layouts]
        known.update(names)
        if names and slot.in_state_dict:
            found[slot] = names[0]
            _check_fit(path, names[0], weights.layouts[names[0]], slot.tensor)

    # A trainable copy of a tied layer is in the file only under the name that it is tied to.
    sources = {_ADAPTER_NAMES.sub("", name): found[slot] for slot in found for name in slot.names}
    for slot in slots:
        source = sources.get(_ADAPTER_NAMES.sub("", slot.name))
        if source and slot not in found:
            found[slot] = source
    absent = [
        s.name for s in slots if s.in_state_dict and s not in found and ".lora_" not in s.name
    ]
    if absent and (strict or not found):
        raise EzpzError(
            f"{path} has no {_first_of(absent)}; pass strict=False if that is new. If the file "
            "names it otherwise, load the model on rank 0, and make it on the meta device on the "
            "others"
        )
    if absent:
        logger.warning("%s has no %s, which therefore starts afresh.", path, _first_of(absent))
    if unused := [name for name in weights.layouts if name not in known]:
        logger.warning("The model has no place for %s of %s.", _first_of(unused), path)
    # PEFT's copy of a layer has its original's name in the file, so such slots take turns.
    unread = dict(found)
    while unread:
        turn = {name: slot for slot, name in unread.items()}
        weights.read_into({name: slot.tensor for name, slot in turn.items()})
        for slot in turn.values():
            del unread[slot]
    logger.info("Loaded %d tensors from %s.", len(found), path)
    return set(found)


def _possible_names(slot: TensorSlot, prefix: str) -> Iterator[str]:
    """Yield the names that a file may have for a slot, with or without Hugging Face's prefixes."""
    names = [strip_wrapper_prefixes(name) for name in slot.names]
    yield from names
    for name in (_ADAPTER_NAMES.sub("", name) for name in names):
        for inner in (name.removeprefix("base_model.model."), name.removeprefix("base_model.")):
            yield from (inner, inner.removeprefix(prefix), prefix + inner)


def _check_fit(path: Path, name: str, layout: TensorLayout, tensor: torch.Tensor) -> None:
    if layout.shape != tensor.shape:
        raise EzpzError(
            f"{name} is {layout.shape} in {path}, and {tuple(tensor.shape)} in the model; "
            "build the model as it was saved"
        )
    is_quantised = layout.dtype.itemsize == 1 or not layout.dtype.is_floating_point
    if tensor.is_floating_point() and is_quantised and layout.dtype != tensor.dtype:
        raise EzpzError(f"{name} is {layout.dtype} in {path}; use weights that are not quantised")


def _first_of(names: Sequence[str]) -> str:
    return f"{names[0]} (and {len(names) - 1} more)" if len(names) > 1 else names[0]
