"""Mixed precision: weights that are trained are kept in fp32, whatever a model computes in."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots
from ezpz.distributed.wrap.initial_weights import sharded_parameters
from ezpz.log import get_logger

logger = get_logger(__name__)

BATCH_NORM = nn.modules.batchnorm._BatchNorm
NARROW = (torch.bfloat16, torch.float16)

# Autocast rounds these layers' weights to 16 bits in any case.
_MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm)
_LARGE_PARAMETER_COUNT = 1 << 18


def narrow_type(parameters: Iterable[torch.Tensor]) -> torch.dtype | None:
    """Return the first 16-bit type among the parameters."""
    return next((parameter.dtype for parameter in parameters if parameter.dtype in NARROW), None)


def say_widened(dtype: torch.dtype) -> None:
    logger.info(
        "The trainable weights were %s, and are now float32, so that small updates count. "
        "keep_dtype=True keeps 16 bits.",
        str(dtype).removeprefix("torch."),
    )


def widen(module: nn.Module) -> None:
    """Make fp32 of what is trainable and not yet sharded. An optimizer may hold it already."""
    sharded = sharded_parameters(module)

    def is_due(slot: TensorSlot) -> bool:
        owner, _ = slot.places[0]
        if slot.is_parameter:
            return slot.tensor.requires_grad and id(slot.tensor) not in sharded
        # Running statistics must have the type of their weights.
        return isinstance(owner, BATCH_NORM) and owner.affine and owner.weight.requires_grad

    for slot in find_tensor_slots(module):
        if slot.tensor.dtype in NARROW and is_due(slot):
            if isinstance(slot.tensor, DTensor):
                slot.put(slot.tensor.detach().float())
            else:
                slot.tensor.data = slot.tensor.data.float()


@torch.no_grad()
def widen_in_training(
    model: nn.Module,
    parameters: Iterable[torch.Tensor],
    optimizer: torch.optim.Optimizer,
    dtype: torch.dtype,
) -> None:
    """Make fp32 of 16-bit weights that were frozen at first, and that `optimizer` now steps."""
    say_widened(dtype)
    for parameter in parameters:
        gradient, parameter.grad = parameter.grad, None
        parameter.data = parameter.data.float()
        parameter.grad = None if gradient is None else gradient.float()
        state = optimizer.state.get(parameter, {})
        state |= {k: v.float() for k, v in state.items() if getattr(v, "dtype", None) in NARROW}
    for layer in model.modules():
        if isinstance(layer, BATCH_NORM) and layer.affine and layer.weight.dtype == torch.float32:
            for buffer in layer.buffers():
                buffer.data = buffer.data.float() if buffer.dtype in NARROW else buffer.data
    if not isinstance(model, FSDPModule):
        compute_under_autocast(model, dtype)


def may_compute_narrow(module: nn.Module, name: str, parameter: torch.Tensor) -> bool:
    """Say whether FSDP may gather a parameter in 16 bits.

    The others are small, and may need their digits: frequencies, decay rates, a norm's weights.
    """
    is_torchs_own = type(module).forward.__module__.startswith("torch.nn.")
    if is_torchs_own and isinstance(module, (*_MATRIX_LAYERS, nn.Embedding, nn.RMSNorm)):
        return name in ("weight", "bias")
    is_large = parameter.ndim > 1 and parameter.numel() >= _LARGE_PARAMETER_COUNT
    return isinstance(module, nn.MultiheadAttention) or (
        is_large and not isinstance(module, nn.RNNBase)
    )


def autocast(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """Its cache would reuse a weight that was first cast under `no_grad`, and lose its gradient."""
    return torch.autocast(device_type, dtype, cache_enabled=False)


def compute_under_autocast(model: nn.Module, dtype: torch.dtype) -> None:
    """Let a model whose trainable weights were widened go on computing in `dtype`."""
    if not isinstance(vars(model).get("forward"), _AutocastForward):
        vars(model)["forward"] = _AutocastForward(model, dtype)
        promote_where_types_meet(model)


class _AutocastForward:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._own_forward = vars(model).get("forward")

    def _forward(self) -> Any:
        return self._own_forward or type(self._model).forward.__get__(self._model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind = next(self._model.parameters()).device.type
        if torch.is_autocast_enabled(kind):
            return self._forward()(*args, **kwargs)
        with autocast(kind, self._dtype):
            return self._forward()(*args, **kwargs)


def promote_where_types_meet(model: nn.Module) -> None:
    """Where autocast does not reach, a layer computes in the wider of its input and its weight."""
    for layer in model.modules():
        if isinstance(layer, (*_MATRIX_LAYERS, *_NORM_LAYERS)):
            layer.register_forward_pre_hook(_promote)
            layer.register_forward_hook(_restore, always_call=True)


def _promote(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weight = layer._parameters.get("weight")
    if weight is None or not args or getattr(args[0], "dtype", weight.dtype) == weight.dtype:
        return None
    x = args[0]
    if weight.dtype not in NARROW and x.dtype not in NARROW:
        return None
    is_covered = isinstance(layer, _MATRIX_LAYERS) or weight.dtype not in NARROW or not x.is_cpu
    if not weight.is_floating_point() or (is_covered and torch.is_autocast_enabled(x.device.type)):
        return None
    dtype = torch.promote_types(x.dtype, weight.dtype)
    for name in ("weight", "bias"):
        if (parameter := layer._parameters.get(name)) is not None:
            vars(layer)[name] = parameter.to(dtype)  # It hides the parameter, for this call.
    return (x.to(dtype), *args[1:])


def _restore(layer: nn.Module, *_: Any) -> None:
    for name in ("weight", "bias"):
        if name in layer.__dict__ and name in layer._parameters:
            del layer.__dict__[name]
