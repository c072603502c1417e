"""Mixed precision: weights that are trained are kept in fp32, whatever a model computes in.

Files from `torch.save(model)` name `_AutocastForward` with its attributes, `_promote` and
`_restore` in this module, so those names must stay.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots
from ezpz.distributed.wrap.sharded_tensor import sharded_parameter_ids
from ezpz.log import get_logger
from ezpz.torch_private import BatchNormBase, ConvBase, own_parameters

logger = get_logger(__name__)

HALF_DTYPES = (torch.bfloat16, torch.float16)

# Autocast rounds these layers' weights to 16 bits in any case.
_MATRIX_LAYERS = (nn.Linear, ConvBase)
_NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm)
_LARGE_PARAMETER_COUNT = 1 << 18


def find_half_dtype(parameters: Iterable[torch.Tensor]) -> torch.dtype | None:
    """Return the first 16-bit dtype among the parameters, or None if there is none."""
    return next((p.dtype for p in parameters if p.dtype in HALF_DTYPES), None)


def log_upcast(dtype: torch.dtype) -> None:
    """Tell the user that trainable weights of this 16-bit dtype have been made fp32."""
    logger.info(
        "The trainable weights were %s, and are now float32, so that small updates count. "
        "keep_dtype=True keeps 16 bits.",
        str(dtype).removeprefix("torch."),
    )


def upcast_trainable_weights(module: nn.Module) -> None:
    """Convert a module's trainable 16-bit weights to fp32 in place, unless they are sharded."""
    sharded = sharded_parameter_ids(module)

    def is_due(slot: TensorSlot) -> bool:
        if slot.is_parameter:
            return slot.tensor.requires_grad and id(slot.tensor) not in sharded
        # Running statistics must have the type of their weights.
        layer = slot.module
        return isinstance(layer, BatchNormBase) and layer.affine and layer.weight.requires_grad

    for slot in find_tensor_slots(module):
        if slot.tensor.dtype in HALF_DTYPES and is_due(slot):
            if isinstance(slot.tensor, DTensor):
                slot.replace_tensor(slot.tensor.detach().float())
            else:
                slot.tensor.data = slot.tensor.data.float()


@torch.no_grad()
def upcast_unfrozen_weights(
    model: nn.Module,
    parameters: Iterable[torch.Tensor],
    optimizer: torch.optim.Optimizer,
    dtype: torch.dtype,
) -> None:
    """Convert to fp32 the 16-bit weights that were frozen at first, and that are now trained."""
    log_upcast(dtype)
    for parameter in parameters:
        gradient, parameter.grad = parameter.grad, None
        parameter.data = parameter.data.float()
        parameter.grad = None if gradient is None else gradient.float()
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if getattr(value, "dtype", None) in HALF_DTYPES:
                state[key] = value.float()
    for layer in model.modules():
        is_affine_norm = isinstance(layer, BatchNormBase) and layer.affine
        if is_affine_norm and layer.weight.dtype == torch.float32:
            for buffer in layer.buffers():
                buffer.data = buffer.data.float() if buffer.dtype in HALF_DTYPES else buffer.data
    if not isinstance(model, FSDPModule):
        compute_under_autocast(model, dtype)


def may_gather_in_16_bits(module: nn.Module, name: str, parameter: torch.Tensor) -> bool:
    """Say whether FSDP may all-gather a parameter in 16 bits, as it may large weight matrices.

    Other parameters are small, and may need fp32: frequencies, decay rates, a norm's weights.
    """
    is_torchs_own = type(module).forward.__module__.startswith("torch.nn.")
    if is_torchs_own and isinstance(module, (*_MATRIX_LAYERS, nn.Embedding, nn.RMSNorm)):
        return name in ("weight", "bias")
    if isinstance(module, nn.MultiheadAttention):
        return True
    is_large = parameter.ndim > 1 and parameter.numel() >= _LARGE_PARAMETER_COUNT
    return is_large and not isinstance(module, nn.RNNBase)


def uncached_autocast(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """Return `torch.autocast` without its cache, which would reuse casts made under `no_grad`."""
    return torch.autocast(device_type, dtype, cache_enabled=False)


def compute_under_autocast(model: nn.Module, dtype: torch.dtype) -> None:
    """Let a model whose trainable weights were made fp32 go on computing in `dtype`."""
    if not isinstance(vars(model).get("forward"), _AutocastForward):
        vars(model)["forward"] = _AutocastForward(model, dtype)
        add_dtype_promotion_hooks(model)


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
        with uncached_autocast(kind, self._dtype):
            return self._forward()(*args, **kwargs)


def add_dtype_promotion_hooks(model: nn.Module) -> None:
    """Have layers outside autocast compute in the wider dtype of their input and their weight."""
    for layer in model.modules():
        if isinstance(layer, (*_MATRIX_LAYERS, *_NORM_LAYERS)):
            layer.register_forward_pre_hook(_promote)
            layer.register_forward_hook(_restore, always_call=True)


def _promote(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weight = own_parameters(layer).get("weight")
    if weight is None or not args or getattr(args[0], "dtype", weight.dtype) == weight.dtype:
        return None
    x, is_half = args[0], weight.dtype in HALF_DTYPES
    if not is_half and x.dtype not in HALF_DTYPES:
        return None
    is_covered = isinstance(layer, _MATRIX_LAYERS) or not is_half or not x.is_cpu
    if not weight.is_floating_point() or (is_covered and torch.is_autocast_enabled(x.device.type)):
        return None
    dtype = torch.promote_types(x.dtype, weight.dtype)
    for name in ("weight", "bias"):
        parameter = own_parameters(layer).get(name)
        if parameter is not None:
            vars(layer)[name] = parameter.to(dtype)  # This hides the parameter, for one call.
    return (x.to(dtype), *args[1:])


def _restore(layer: nn.Module, *_: Any) -> None:
    for name in ("weight", "bias"):
        if name in layer.__dict__ and name in own_parameters(layer):
            del layer.__dict__[name]
