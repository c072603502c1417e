"""Batch norm over the joined batch of all ranks, on any device and to any order of derivative."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import CollectiveIssuer, ScheduledCollective
from ezpz.distributed.process_groups import all_reduce_over_groups
from ezpz.distributed.replica_check import ReplicaCheck
from ezpz.torch_private import BatchNormBase, disable_dynamo, is_autograd_running, tensor_version

# Backward passes come to the latest call first.
_LATEST_FIRST = 2**30

_UNWRAPPED = (
    "a batch norm in a model that is not wrapped runs in training mode, on each rank's batch "
    "alone; give that model to wrap_model too, or call its eval()"
)

layers_with_buffer_rule = weakref.WeakSet[nn.Module]()
"""The wrapped layers whose buffers have a rule of the user's, and so use one rank's batch."""


class CrossRankBatchNorm(CollectiveIssuer):
    """Makes one batch norm layer use the statistics of all ranks' batches, like SyncBatchNorm."""

    def __init__(self, layer: Any, name: str, manager: Any) -> None:
        """With a `layer` of None, it stands for all copies of wrapped layers."""
        super().__init__(manager.schedule, None if layer is None else manager)
        self.layer, self._name = layer, name
        self._groups, self.device = manager.groups, manager.device
        self._calls_with_gradient: set[int] = set()
        if layer is not None:
            if self.schedule.copied_batch_norms is None:
                self.schedule.copied_batch_norms = CrossRankBatchNorm(None, "of a copy", manager)
            vars(layer)["forward"] = _Forward(layer, self)

    def normalise(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        """Compute `torch.nn.functional.batch_norm` in training mode, over all ranks' batches."""
        sums = _AllReduce.apply(_LocalSums.apply(input), self, None)
        count, mean, variance = _moments(sums)
        _update(running_mean, running_var, count, mean, variance, momentum)
        scale = (variance + eps).rsqrt()
        scale = scale if weight is None else scale * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        dtype = torch.promote_types(input.dtype, torch.float32)
        shift, scale = (_by_channel(values.to(dtype), input) for values in (shift, scale))
        return torch.addcmul(shift, input, scale).to(input.dtype)

    def all_reduce(self, sums: torch.Tensor, gradient_of: int | None, needs_grad: bool) -> int:
        """Sum batch norm statistics over the ranks in place, and return this call's number.

        In a backward pass, `sums` holds the gradients of the call whose number is `gradient_of`.
        """
        kind, order = "statistics", 1
        if gradient_of is not None:
            kind, order = "slopes", _LATEST_FIRST - gradient_of
        self.schedule.wait_for_turn(ScheduledCollective(self.number, kind, (len(sums[0]),), order))
        if gradient_of is not None:
            self._calls_with_gradient.discard(gradient_of)
        call = self._add_up(sums)
        if needs_grad:
            self._calls_with_gradient.add(call)
        return call

    @waiting_for_ranks
    def _add_up(self, sums: torch.Tensor) -> int:
        all_reduce_over_groups(sums, self._groups)
        return self.schedule.next_collective_number()

    def join_collective(self, collective: ScheduledCollective) -> bool:
        sums = torch.zeros(3, *collective.detail, dtype=_widest(self.device), device=self.device)
        self._calls_with_gradient.discard(self._add_up(sums))
        if collective.kind == "slopes":
            return _LATEST_FIRST - collective.order not in self._calls_with_gradient
        layer = self.layer
        if isinstance(layer, BatchNormBase) and layer.track_running_stats:
            count, mean, variance = _moments(sums)
            layer.num_batches_tracked.add_(count[0] > 0)
            momentum = layer.momentum
            if momentum is None:
                momentum = 1 / max(int(layer.num_batches_tracked), 1)
            _update(layer.running_mean, layer.running_var, count, mean, variance, momentum)
        return True

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        return (
            f"the ranks use the batch norm {self._name} in different orders, or only some train "
            "through it; use it alike on all ranks, or give wrap_model buffers='first' to "
            "normalise each rank's batch alone"
        )


class _Forward:
    """Stands in for one layer's `forward`. A pickle of the layer gets the plain method."""

    def __init__(self, layer: nn.Module, joined: CrossRankBatchNorm) -> None:
        self._layer, self.joined = layer, joined
        self.__wrapped__ = type(layer).forward.__get__(layer)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, str]]:
        return getattr, (self._layer, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        """A copy that runs in training mode, as a mean teacher does, needs the joined batch too."""
        return _Forward(copy.deepcopy(self._layer, memo), self.joined.schedule.copied_batch_norms)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer.training:
            return self._call_joined(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @disable_dynamo
    def _call_joined(self, *args: Any, **kwargs: Any) -> Any:
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if is_tracing or self.joined.schedule.world is not dist.group.WORLD:
            return self.__wrapped__(*args, **kwargs)
        with _InterceptBatchNorm(self.joined, isinstance(self._layer, BatchNormBase)):
            return self.__wrapped__(*args, **kwargs)


class _InterceptBatchNorm(TorchFunctionMode):
    def __init__(self, joined: CrossRankBatchNorm, is_torchs_layer: bool) -> None:
        super().__init__()
        self._joined, self._is_torchs_layer = joined, is_torchs_layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs["training"]:
            x, running_mean, *_ = args
            # Other layers standardise a weight or an instance by calling it a batch of one.
            is_batch = self._is_torchs_layer or len(x) != 1 or running_mean is not None
            if is_batch and x.device == self._joined.device:
                return self._joined.normalise(*args, **kwargs)
        return func(*args, **kwargs)


class _LocalSums(torch.autograd.Function):
    """Each channel's count, sum and sum of squares. Only the input is kept for the gradient."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(input)
        dtype = _widest(input.device)
        if not input.numel():
            return input.new_zeros(3, input.shape[1], dtype=dtype)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
        mean = mean.to(dtype)
        per_value = torch.stack([torch.ones_like(mean), mean, mean.square() + variance])
        return per_value * (input.numel() // input.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        (input,) = ctx.saved_tensors
        dtype = torch.promote_types(input.dtype, torch.float32)
        _, of_sum, of_squares = (_by_channel(row, input) for row in gradient.to(dtype))
        return torch.addcmul(of_sum, input, of_squares, value=2).to(input.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sums: torch.Tensor, joined: CrossRankBatchNorm, gradient_of: int | None
    ) -> torch.Tensor:
        total = sums.clone(memory_format=torch.contiguous_format)
        # A pass that is run again for activation checkpointing may have no gradient of its own.
        needs_grad = ctx.needs_input_grad[0] and not is_autograd_running()
        ctx.joined, ctx.call = joined, joined.all_reduce(total, gradient_of, needs_grad)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _AllReduce.apply(gradient, ctx.joined, ctx.call), None, None


def _moments(sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    count, total, squares = sums
    mean = total / count.clamp(min=1)
    return count, mean, (squares / count.clamp(min=1) - mean.square()).clamp(min=0)


@torch.no_grad()
def _update(
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    count: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
) -> None:
    if running_mean is not None and running_var is not None:
        share = (count > 1) * count.new_full((), momentum)
        unbiased = variance * count / (count - 1).clamp(min=1)
        # Through `.data`, as an earlier call in evaluation mode may have saved them for autograd.
        for running, new in ((running_mean.data, mean), (running_var.data, unbiased)):
            running.copy_(running + share * (new - running))


def _by_channel(values: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (input.ndim - 2))


@functools.cache
def _widest(device: torch.device) -> torch.dtype:
    """A variance from sums of squares needs the digits."""
    lacks_double = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks_double else torch.float64


class UnwrappedBatchNormCheck:
    """Detects a batch norm that trains in a model not given to `wrap_model`, such as a teacher."""

    def __init__(self) -> None:
        self._versions = weakref.WeakKeyDictionary[Any, int]()
        self._has_searched = False

    def sample_running_stats(self, check: ReplicaCheck) -> None:
        """Have ranks compare the running statistics of unsynchronised batch norms that just ran."""
        if not self._has_searched:  # By the first backward pass, a program has built its models.
            self._has_searched = True
            for layer in gc.get_objects():
                is_batch_norm = issubclass(type(layer), BatchNormBase)
                batches = layer.num_batches_tracked if is_batch_norm else None
                if batches is not None and not batches.is_inference():
                    self._versions[layer] = tensor_version(batches)
        totals = []
        for layer, version in list(self._versions.items()):
            self._versions[layer] = tensor_version(layer.num_batches_tracked)
            is_joined = isinstance(vars(layer).get("forward"), _Forward)
            is_wrapped = is_joined or layer in layers_with_buffer_rule
            if not is_wrapped and self._versions[layer] != version:
                totals.append((layer.running_mean.abs() + layer.running_var).float().sum())
        if totals:  # A sum, as the ranks may have found them in another order.
            total = torch.stack([each.to(totals[0].device) for each in totals]).sum()
            key = ("unwrapped batch norms", len(totals))
            check.sample_tensors(key, [total], lambda _: _UNWRAPPED)


def needs_cross_rank_batch_norm(module: nn.Module) -> bool:
    """Say whether a layer may call `batch_norm`, and does not yet use all ranks' statistics."""
    own_forward = vars(module).get("forward")
    if isinstance(own_forward, _Forward) and own_forward.joined.layer is not None:
        return False
    if isinstance(module, BatchNormBase):
        return not isinstance(module, nn.SyncBatchNorm)
    # A layer that is wrongly taken for one only runs a little slower.
    code = getattr(type(module).forward, "__code__", None)
    mentions_it = code is not None and "batch_norm" in code.co_names
    is_plain = own_forward is None or isinstance(own_forward, _Forward | MethodType)
    return mentions_it and is_plain and not hasattr(module, "batch_norm")
