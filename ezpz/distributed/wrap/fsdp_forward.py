"""What leaves a unit of a sharded model, and how the backward pass finds its way back in."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ezpz.distributed.wrap import fsdp_units
from ezpz.distributed.wrap.fsdp_units import FsdpUnit

# In C, since it is asked of every attribute in every call.
_IS_TENSOR = type.__instancecheck__.__get__(torch.Tensor)


class SideOutputs:
    """Has a unit gathered for the backward pass of tensors that leave it by another way."""

    def __init__(self, unit: nn.Module) -> None:
        self._parts = list(unit.modules())
        self._gather = fsdp_units.backward_hook(unit)
        self._hook_counts = [0] * len(self._parts)

    def follow_hooks(self) -> None:
        """Call this before the forward pass. A program's hook may keep what it sees."""
        for index, part in enumerate(self._parts[1:], 1):
            hooks = part._forward_hooks
            if len(hooks) != self._hook_counts[index]:
                is_followed = self._follow_call in hooks.values()
                if not is_followed and not all(map(_is_built_in, hooks.values())):
                    part.register_forward_hook(self._follow_call)
                self._hook_counts[index] = len(hooks)

    def _follow_call(self, _: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._follow(pytree.tree_leaves((args, output), is_leaf=_is_leaf))

    def follow_attributes(self) -> None:
        """Call this after the forward pass."""
        values = itertools.chain.from_iterable(vars(part).values() for part in self._parts)
        self._follow(filter(_IS_TENSOR, values))

    def _follow(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is torch.Tensor and value.grad_fn:
                value.register_hook(self._gather)


def _is_built_in(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "ezpz."))


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict)


def next_node() -> int:
    """Return the number that this thread's next autograd node will have."""
    return torch._C._autograd._get_sequence_nr()


def mark_for_backward(output: Any, units: list[FsdpUnit]) -> Any:
    """See to it that a unit is whole again before any of its backward pass runs.

    FSDP gathers it in a hook on its outputs. An in-place operation on a view drops that hook, and
    what the unit computed after its output, such as an auxiliary loss, would come before it.
    """
    leaves, structure = pytree.tree_flatten(output, is_leaf=_is_leaf)
    hooked = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.grad_fn]
    for unit in (unit for unit in units if unit.first_node != next_node()):
        unit.awaits_backward = True
        # The root is needed first in any case, and a program may use anything that it computed.
        if unit.is_root or (not hooked and any(map(_may_hide_tensors, leaves))):
            unit.pin()
    newest = max((leaves[index].grad_fn._sequence_nr() for index in hooked), default=0)
    is_overtaken = newest < next_node() - 1
    needs_hook = any(not unit.is_pinned for unit in units)
    copied = [i for i in hooked if leaves[i]._is_view() or (is_overtaken and needs_hook)]
    for index in copied:
        leaves[index] = leaves[index].clone()
    return pytree.tree_unflatten(leaves, structure) if copied else None


def _may_hide_tensors(leaf: Any) -> bool:
    return not isinstance(leaf, torch.Tensor | int | float | str)


def widened(output: Any, dtype: torch.dtype | None) -> Any:
    """Return the output in fp32, as a program that knows nothing of autocast expects it."""
    leaves, structure = pytree.tree_flatten(output, is_leaf=_is_leaf)
    is_narrow = [torch.is_tensor(leaf) and leaf.dtype == dtype for leaf in leaves]
    wide = [
        leaf.float() if narrow else leaf for leaf, narrow in zip(leaves, is_narrow, strict=True)
    ]
    return pytree.tree_unflatten(wide, structure) if any(is_narrow) else None
