"""Counts the matrix, convolution and attention FLOPs that this rank performs."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from ezpz import torch_private

try:
    _DispatchMode: Any = torch_private.TorchDispatchMode
except (ImportError, AttributeError) as error:
    _DispatchMode = contextlib.nullcontext
    torch_private.warn_metric_dropped("FLOPs", error)


class FlopCounter(_DispatchMode):  # type: ignore[misc]
    """Counts this rank's FLOPs in a `with` block; read `total` afterwards.

    Under tensor parallelism that is this rank's share, which is what `compute_mfu` takes. What
    activation checkpointing computes again is left out. If torch's internals are not as
    expected, the step runs all the same, with one warning, and `total` is 0.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self._has_failed = False
        self._settings: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        settings = contextlib.ExitStack()
        self._settings.append(settings)
        # In evaluation, torch's transformer layers otherwise run as one opaque kernel.
        mha = torch.backends.mha
        settings.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Code that meets the compiler under a dispatch mode is never compiled again.
        if len(self._settings) == 1 and torch_private.is_compiler_imported():
            settings.enter_context(torch.compiler.set_stance("force_eager"))
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._settings.pop().close()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # It comes back as operations on the local shards.
        operation = getattr(func, "overloadpacket", func)
        # In inference mode, `linear` and the like arrive whole.
        if torch.is_inference_mode_enabled() and self._try(_is_composite, func, operation):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        flops = self._try(_count_if_real, operation, args, kwargs, result)
        self.total += flops
        return result

    def _try(self, function: Callable[..., int], *arguments: Any) -> int:
        """Return what a part of the counting does, or 0 once any part has failed."""
        try:
            return 0 if self._has_failed else function(*arguments)
        except Exception as error:  # noqa: BLE001 (no metric is worth a training)
            self._has_failed, self.total = True, 0
            torch_private.warn_metric_dropped("FLOPs", error)
            return 0


def _is_composite(func: Any, operation: Any) -> bool:
    is_aten = getattr(func, "namespace", None) == "aten" and operation not in flop_registry
    return is_aten and torch_private.is_composite_operator(func)


def _count_if_real(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    # DTensor works out shapes by running each new operation once on fake tensors.
    if torch_private.is_fake_mode_active():
        return 0
    flops = _count(operation, args, kwargs, result)
    return 0 if flops and torch_private.is_recomputing_forward(sys._getframe()) else flops


def _count(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    name = operation.__name__
    # One formula for every device's kernel. torch's own counter misses the CPU's, Intel's and
    # Apple's, and adds the flash kernel's recomputation, which is no work of the model's.
    if name.startswith(torch_private.ATTENTION_KERNEL_PREFIX):
        return 2 * _attention(*args[1:4]) if name.endswith("backward") else _attention(*args[:3])
    if name.removesuffix("_backward") in torch_private.FUSED_RECURRENT_KERNELS:
        # These take the input and then the weights, and apply each matrix to each token once.
        weights = args[1:3] if name.startswith("mkldnn") else args[1]
        forward = 2 * math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)
        return 2 * forward if name.endswith("_backward") else forward
    if name in ("mv", "addmv", "dot"):
        return 2 * int(args[1 if name == "addmv" else 0].numel())
    if formula := flop_registry.get(operation):
        return int(formula(*args, **kwargs, out_val=result))
    return 0


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (query.shape[-1] + value.shape[-1])
