"""Hooks a sharded model's forward passes, so that any part of it can be called on any rank.

The hooks gather what the call needs, turn autocast on, and see to it that each unit is gathered
again before the backward pass comes to it.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import is_hook_from_package, view_as_original_class
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.fsdp_units import FsdpUnit
from ezpz.torch_private import (
    disable_dynamo,
    forward_hooks,
    is_autograd_running,
    next_autograd_node_number,
    pytree,
)

# This runs in C, which matters since it is asked of every attribute in every call.
_IS_TENSOR = type.__instancecheck__.__get__(torch.Tensor)


class _Call(NamedTuple):
    part: int
    stack: contextlib.ExitStack
    has_autocast: bool


class FsdpForwardHooks:
    """The hooks that run around each call of a sharded model, or of one of its submodules."""

    def __init__(
        self,
        manager: Any,
        units: Mapping[nn.Module, list[FsdpUnit]],
        dtype: torch.dtype | None,
        returns_fp32: bool,
    ) -> None:
        self._manager, self._model = manager, manager.model
        self._dtype, self._returns_fp32 = dtype, returns_fp32
        self._root_units = units[self._model]
        self._outermost: _Call | None = None
        self._recursion = 0
        self._autocast_parts: set[int] = set()
        inside_units: set[nn.Module] = set()
        for part, module in enumerate(self._model.modules()):
            if module in manager.foreign_modules:
                inside_units.update(module.modules())
            elif module in units:
                vars(module)["apply"] = functools.partial(_apply_as_original_class, module)
                self._hook_unit(module, part, units[module])
                inside_units.update(() if module is self._model else module.modules())
            elif module not in inside_units and next(module.parameters(), None) is not None:
                self._hook_part(module, part)
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = functools.partial(self._generate, module, part)

    @property
    def is_in_forward(self) -> bool:
        """Whether a call of the model, or of a part of it, is under way."""
        return self._outermost is not None

    def _hook_unit(self, module: nn.Module, part: int, units: list[FsdpUnit]) -> None:
        side_outputs = _SideOutputs(module) if units and module is not self._model else None

        @disable_dynamo
        def enter(_: nn.Module, args: Any) -> None:
            self._enter(module, part, gathers_root=False)
            for unit in units:
                unit.before_forward()
                unit.first_node = next_autograd_node_number()
            if side_outputs and torch.is_grad_enabled():
                side_outputs.before_forward()

        @disable_dynamo
        def prepare_backward(_: nn.Module, args: Any, output: Any) -> Any:
            if not torch.is_grad_enabled() or is_autograd_running():
                return None
            if side_outputs:
                side_outputs.after_forward()
            return _mark_for_backward(output, units)

        @disable_dynamo
        def leave(_: nn.Module, args: Any, output: Any) -> Any:
            return self._leave(part, output)

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(prepare_backward)
        # FSDP's own hook goes last, so that the program's hooks see the whole weights.
        for key, hook in list(forward_hooks(module).items()):
            if is_hook_from_package(hook, "torch.distributed.fsdp"):
                forward_hooks(module).move_to_end(key)
        module.register_forward_hook(leave, always_call=True)

    def _hook_part(self, module: nn.Module, part: int) -> None:
        """Let a call such as `model.decoder(z)` work as one of the whole model does."""

        # Within another call these do nothing, and so leave torch.compile's graph whole.
        def enter(_: nn.Module, args: Any) -> None:
            if self._outermost is None:
                self._enter(module, part, gathers_root=True)

        def leave(_: nn.Module, args: Any, output: Any) -> Any:
            is_outermost = self._outermost is not None and self._outermost[0] == part
            return self._leave(part, output) if is_outermost else None

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave, always_call=True)

    def _generate(self, module: Any, part: int, *args: Any, **kwargs: Any) -> Any:
        """Run Hugging Face's `generate` as one call, in which a rank that has finished helps."""
        generate = type(module).generate
        if "synced_gpus" in inspect.signature(generate).parameters:
            kwargs.setdefault("synced_gpus", False)
        if self._outermost:
            return generate(module, *args, **kwargs)
        try:
            self._enter(module, -1 - part, gathers_root=True)
            return generate(module, *args, **kwargs)
        finally:
            self._leave(-1 - part, None)

    @disable_dynamo
    def _enter(self, module: nn.Module, part: int, gathers_root: bool) -> None:
        if self._outermost:
            if self._outermost.part == part:
                self._recursion += 1
            return
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise EzpzError("a sharded model cannot be traced; trace copy.deepcopy(model)")
        manager, is_recomputing = self._manager, is_autograd_running()
        kind = manager.device.type
        casts = self._dtype in precision.HALF_DTYPES and not torch.is_autocast_enabled(kind)
        if is_recomputing:  # Activation checkpointing must get what the first call got.
            casts = casts and part in self._autocast_parts
        elif casts:
            self._autocast_parts.add(part)
        stack = contextlib.ExitStack()
        self._outermost = _Call(part, stack, casts)
        stack.callback(manager.leave_forward)
        manager.enter_forward(module, part, expects_backward=True)
        if not is_recomputing:
            manager.initialise_fsdp()
            torch_private.reset_fsdp_backward_state(self._model)
            manager.after_optimizer_step()  # The last step may have raised.
            manager.registry.copy_assigned_edits(manager.registry.weights)
        if casts:
            stack.enter_context(precision.uncached_autocast(kind, self._dtype))
        if gathers_root:
            for unit in self._root_units:
                unit.unshard_and_keep()

    @disable_dynamo
    def _leave(self, part: int, output: Any) -> Any:
        call = self._outermost
        if not call or call.part != part:
            return None
        if self._recursion:
            self._recursion -= 1
            return None
        self._outermost, error = None, sys.exception()
        if call.has_autocast and output is None and type(error) is RuntimeError:
            error.add_note(
                f"ezpz: the model runs under autocast in {self._dtype}. If that is the cause, give "
                "wrap_model dtype='fp32'."
            )
        with call.stack:
            if not is_autograd_running():
                torch_private.reset_fsdp_forward_state(self._model)
                self._manager.use_sharded_params()
                if not torch.is_grad_enabled():
                    self._free_root()
        return _to_fp32(output, self._dtype) if call.has_autocast and self._returns_fp32 else None

    def _free_root(self) -> None:
        if not any(unit.awaits_backward for unit in self._root_units):
            for unit in self._root_units:
                if unit.reshards_after_forward:
                    unit.free_unsharded_params()


class _SideOutputs:
    """Has a unit gathered for the backward pass of tensors that it gives out, but does not return.

    Those are what the program's forward hooks see, and what a module keeps in an attribute.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._parts = list(unit.modules())
        self._gather = torch_private.fsdp_pre_backward_hook(unit)
        self._hook_counts = [0] * len(self._parts)

    def before_forward(self) -> None:
        for index, part in enumerate(self._parts[1:], 1):
            hooks = forward_hooks(part)
            if len(hooks) != self._hook_counts[index]:
                is_built_in = all(
                    is_hook_from_package(h, "torch.", "ezpz.") for h in hooks.values()
                )
                if not is_built_in and self._follow_call not in hooks.values():
                    part.register_forward_hook(self._follow_call)
                self._hook_counts[index] = len(hooks)

    def _follow_call(self, _: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._follow(pytree.tree_leaves((args, output), is_leaf=_is_leaf))

    def after_forward(self) -> None:
        values = itertools.chain.from_iterable(vars(part).values() for part in self._parts)
        self._follow(filter(_IS_TENSOR, values))

    def _follow(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is torch.Tensor and value.grad_fn:
                value.register_hook(self._gather)


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict)


def _mark_for_backward(output: Any, units: list[FsdpUnit]) -> Any:
    """See to it that a unit is whole again before any of its backward pass runs.

    FSDP gathers it in a hook on its outputs. An in-place operation on a view drops that hook, and
    what the unit computed after its output, such as an auxiliary loss, would come before it.
    """
    leaves, structure = pytree.tree_flatten(output, is_leaf=_is_leaf)
    hooked = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.grad_fn]
    may_hide_tensors = not hooked and not all(
        isinstance(leaf, torch.Tensor | int | float | str) for leaf in leaves
    )
    for unit in units:
        if unit.first_node != next_autograd_node_number():
            unit.awaits_backward = True
            # The root is needed first in any case, and a program may use anything it computed.
            if unit.is_root or may_hide_tensors:
                unit.keep_unsharded()
    newest = max((torch_private.autograd_node_number(leaves[i]) for i in hooked), default=0)
    is_overtaken = newest < next_autograd_node_number() - 1
    copies_all = is_overtaken and any(not unit.is_pinned for unit in units)
    copied = [i for i in hooked if copies_all or torch_private.is_view(leaves[i])]
    for index in copied:
        leaves[index] = leaves[index].clone()
    return pytree.tree_unflatten(leaves, structure) if copied else None


def _to_fp32(output: Any, dtype: torch.dtype | None) -> Any:
    """Return the output in fp32, as a program that knows nothing of autocast expects it."""
    leaves, structure = pytree.tree_flatten(output, is_leaf=_is_leaf)
    halves = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.dtype == dtype]
    for index in halves:
        leaves[index] = leaves[index].float()
    return pytree.tree_unflatten(leaves, structure) if halves else None


def _apply_as_original_class(unit: nn.Module, function: Callable[[nn.Module], None]) -> nn.Module:
    """FSDP changes a unit's class, which an initialiser may test by `type(m) == nn.Linear`."""
    for child in unit.children():
        child.apply(function)
    function(view_as_original_class(unit))
    return unit
