"""Counts the matrix, convolution and attention FLOPs that this rank performs."""

import contextlib
import math
import sys
import traceback
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

# These kernels take the input and then the weights, and apply each matrix to each token once.
_FUSED_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")


class FlopCounter(TorchDispatchMode):
    """Counts this rank's FLOPs in a `with` block; read `total` afterwards.

    Under tensor parallelism that is this rank's share, which is what `compute_mfu` takes. What
    activation checkpointing computes again is left out.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self._settings: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        settings = contextlib.ExitStack()
        self._settings.append(settings)
        # In evaluation, torch's transformer layers otherwise run as one opaque kernel.
        mha = torch.backends.mha
        settings.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Code that meets the compiler under a dispatch mode is never compiled again.
        if len(self._settings) == 1 and "torch._dynamo" in sys.modules:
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
        if torch.is_inference_mode_enabled() and _is_composite(func, operation):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        # DTensor works out shapes by running each new operation once on fake tensors.
        if torch._guards.active_fake_mode() is None:
            flops = _count(operation, args, kwargs, result)
            if flops and not _is_recomputing():
                self.total += flops
        return result


def _is_recomputing() -> bool:
    """Return whether a backward pass has called the model's forward code."""
    if torch._C._current_graph_task_id() == -1:
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == "_engine_run_backward":
            break
        if module == "torch.utils.checkpoint" or function == "_call_impl":
            return True
    return False


def _is_composite(func: Any, operation: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_aten = getattr(func, "namespace", None) == "aten" and operation not in flop_registry
    return is_aten and bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def _count(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    name = operation.__name__
    # One formula for every device's kernel. torch's own counter misses the CPU's, Intel's and
    # Apple's, and adds the flash kernel's recomputation, which is no work of the model's.
    if name.startswith("_scaled_dot_product"):
        return 2 * _attention(*args[1:4]) if name.endswith("backward") else _attention(*args[:3])
    if name.removesuffix("_backward") in _FUSED_RECURRENT:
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
