"""Initialises a model that was made on the meta device, one unit at a time.

Each unit is made whole from plain tensors, with the same random numbers on every rank, while the
rest of the model is meta. So any initialiser works, and the weights do not depend on the ranks.
"""

import collections
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from ezpz.common.errors import EzpzError
from ezpz.distributed.seeds import random_state_kept, seed_this_device
from ezpz.distributed.slots import Slot, find_slots, own_part, swapped

Initialiser = Callable[[nn.Module], object]

_UNSET_BYTE = 0xA5


@torch.no_grad()
def initialise(
    model: nn.Module,
    wanted: Sequence[Slot],
    units: Sequence[nn.Module],
    init: Initialiser | None,
    seed: int,
    device: torch.device,
) -> list[Slot]:
    """Return the slots that no initialiser set. They hold values for which `is_unset` is true."""
    unit_of = {module: unit for unit in reversed(units) for module in unit.modules()}
    batches: dict[nn.Module | None, list[Slot]] = collections.defaultdict(list)
    for slot in wanted:
        batches[unit_of.get(slot.places[0][0])].append(slot)
    targets = {slot: slot.tensor for slot in wanted}
    hollow = {slot: _like(slot.tensor, torch.device("meta")) for slot in find_slots(model)}
    unset = []
    with random_state_kept(), swapped(hollow):
        seed_this_device(seed)
        for batch in batches.values():
            with swapped({slot: _blank(targets[slot]) for slot in batch}):
                with device:
                    _run_initialisers(model, [name for s in batch for name in s.names], init)
                for slot in batch:
                    local, box = own_part(targets[slot])
                    if local.numel():
                        local.copy_(slot.tensor[box])
                    if is_unset(slot.tensor):
                        unset.append(slot)
        if init and (attributes := meta_attributes(model)):
            with device:
                _run_initialisers(model, attributes, init)
    return unset


def meta_attributes(model: nn.Module) -> list[str]:
    """Name the meta tensors that are neither parameters nor buffers. torch ignores them in sums."""
    names = []
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            # Recurrent layers and the older weight norms renew these in each forward pass.
            is_renewed = key == "_flat_weights" or {f"{key}_g", f"{key}_orig"} & {
                *module._parameters
            }
            if key not in ("_parameters", "_buffers", "_modules") and not is_renewed:
                leaves = pytree.tree_leaves(value)
                if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves):
                    names.append(f"{path}.{key}".lstrip("."))
    return names


def _like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = _like(tensor, tensor.device)
    if blank.is_floating_point():
        return blank.fill_(torch.nan)
    blank.flatten().view(torch.uint8).fill_(_UNSET_BYTE)
    return blank


def is_unset(tensor: torch.Tensor) -> bool:
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point():
        return bool(local.max().isnan())
    return bool((local.flatten().view(torch.uint8) == _UNSET_BYTE).all())


def _run_initialisers(model: nn.Module, names: Sequence[str], init: Initialiser | None) -> None:
    """In the order of a model's construction: the layers' own, the library's, the user's."""
    paths = {""}
    for name in names:
        while name := name.rpartition(".")[0]:
            paths.add(name)
    modules = list(_children_first(model, "", paths, None))
    for module, _ in modules:
        for method in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(module), method):
                getattr(module, method)()
                break
    for module, pretrained in modules:
        if pretrained is not None:
            pretrained._init_weights(module)
    for module, _ in modules:
        if hasattr(type(module), "reset_lora_parameters"):
            owner: Any = next(m for m, _ in modules if hasattr(m, "peft_config"))
            for adapter, config in owner.peft_config.items():
                module.reset_lora_parameters(adapter, config.init_lora_weights)
    for module, _ in modules if init else ():
        init(module)  # type: ignore[misc]


def _children_first(
    module: nn.Module, path: str, paths: set[str], pretrained: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield the modules on these paths, each with the nearest owner of `_init_weights(module)`."""
    method = getattr(type(module), "_init_weights", None)
    if method and len(inspect.signature(module._init_weights).parameters) == 1:  # type: ignore[arg-type]
        pretrained = module
    for name, child in module.named_children():
        if (child_path := f"{path}.{name}".lstrip(".")) in paths:
            yield from _children_first(child, child_path, paths, pretrained)
    yield module, pretrained


def unset_error(names: Sequence[str]) -> EzpzError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return EzpzError(
        f"nothing has set {names[0]}{more} since the model left the meta device; set it in "
        "wrap_model's init=, or make it a parameter or buffer that is loaded or reset"
    )


def refuse_to_run_unset(model: nn.Module, unset: Sequence[Slot]) -> None:
    """The program may yet load or set them itself, until the first forward pass."""

    @_disable_dynamo
    def check(*_: object) -> None:
        if names := [slot.name for slot in unset if is_unset(slot.tensor)] + meta_attributes(model):
            raise unset_error(names)
        handle.remove()

    handle = model.register_forward_pre_hook(check, prepend=True)
