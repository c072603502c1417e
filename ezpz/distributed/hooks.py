"""Hooks that let a model which runs under DDP run under FSDP2."""

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from ezpz.errors import EzpzError

_NEEDS_ITS_WEIGHTS_DTYPE = (nn.Linear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.MultiheadAttention)


def return_no_view(unit: nn.Module) -> None:
    """An in-place operation on a view, as in ReLU(inplace=True), drops FSDP's backward hook."""

    def own(_: nn.Module, inputs: Any, output: Any) -> Any:
        is_view = torch.is_tensor(output) and output.requires_grad and output._is_view()
        return output.clone() if is_view else output

    unit.register_forward_hook(own)


class _Touch(torch.autograd.Function):
    """Passes a tensor on, and gives the weights a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.layouts = [(weight.shape, weight.dtype) for weight in weights]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        zeros = (gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts)
        return gradient, *zeros


def give_every_expert_a_gradient(parent: nn.Module, experts: nn.Module) -> None:
    """FSDP lines up the gradients that exist, so it would add one rank's expert to another's."""

    def touch(_: nn.Module, inputs: Any, output: Any) -> Any:
        weights = [
            p for p in experts.parameters() if p.requires_grad and not isinstance(p, DTensor)
        ]
        leaves, structure = pytree.tree_flatten(output)
        for index, leaf in enumerate(leaves if torch.is_grad_enabled() else ()):
            if torch.is_tensor(leaf) and leaf.is_floating_point():
                leaves[index] = _Touch.apply(leaf, *weights)
                return structure.unflatten(leaves)
        return None

    parent.register_forward_hook(touch)


def _cast_inputs(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def cast_stray_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    """A parent's own tensors, and sums with an fp32 buffer, would meet weights of another type."""

    def cast_all(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _cast_inputs(dtype, args, kwargs)

    modules = {child for child in model.children() if next(child.parameters(), None) is not None}
    if any(buffer.is_floating_point() for buffer in model.buffers()):
        modules |= {m for m in model.modules() if isinstance(m, _NEEDS_ITS_WEIGHTS_DTYPE)}
    for module in modules - {model}:
        if not isinstance(module, FSDPModule):
            module.register_forward_pre_hook(cast_all, with_kwargs=True, prepend=True)


def let_parts_run_alone(model: Any, dtype: torch.dtype | None) -> None:
    """Gather the root's weights for a call that goes round it, in inference.

    Such are `model.decoder(z)`, and PEFT's `generate`. `dtype` is what the root casts inputs to.
    """
    units: list[Any] = [part for part in model.modules() if isinstance(part, FSDPModule)]
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    gathered_for: list[nn.Module] = []

    def release(part: nn.Module, *_: Any) -> None:
        if part in gathered_for:
            gathered_for.clear()
            model.reshard()

    for name, part in model.named_modules():
        owners = (
            (module, key)
            for module in part.modules()
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.ndim and parameter not in in_units and not isinstance(parameter, DTensor)
        )
        if part is model or not (held_by_root := next(owners, None)):
            continue

        def gather(
            part: nn.Module, args: Any, kwargs: Any, name: str = name, probe: Any = held_by_root
        ) -> Any:
            if not isinstance(getattr(*probe), DTensor):
                return None
            if torch.is_grad_enabled():
                raise EzpzError(
                    f"model.{name} was called outside model(...), where FSDP cannot train it; "
                    "call it from forward or under torch.no_grad(), or use use_fsdp=False"
                )
            model._get_fsdp_state()._lazy_init()
            model.unshard()
            gathered_for.append(part)
            return _cast_inputs(dtype, args, kwargs) if dtype else None

        part.register_forward_pre_hook(gather, with_kwargs=True)
        part.register_forward_hook(release)


def generate_in_step(model: nn.Module) -> None:
    """A rank that has finished must go on gathering. Whisper's `generate` has to be told so."""
    for module in model.modules():
        if callable(generate := getattr(type(module), "generate", None)):
            option = inspect.signature(generate).parameters.get("synced_gpus")
            if option and option.default is False:
                vars(module)["generate"] = functools.partial(generate, module, synced_gpus=True)
