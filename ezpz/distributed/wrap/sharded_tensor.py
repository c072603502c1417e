"""Lets a sharded parameter, its gradient and what is computed from them act as whole tensors.

A plain DTensor answers `.norm().item()` for its own shard, loses `weight[0] = 0`, and refuses to
meet an ordinary tensor. Here, what works value by value stays on the shards. For anything else the
tensor is gathered, and a change to the whole is copied back.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import StepPhase
from ezpz.distributed.wrap.shard_origin import (
    ShardOrigin,
    all_gather_dtensor,
    dtensor_like,
    gather_sharded_tensor,
    shard_origin_of_op_result,
)
from ezpz.torch_private import (
    FOREACH_PREFIX,
    DisableTorchFunctionSubclass,
    dtensor_from_spec,
    dtensor_spec,
    local_tensor,
    tensor_version,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These ask about the tensor and not its values, or DTensor handles them across the ranks.
_PASSED_THROUGH = _names("""
    __hash__ __len__ __dir__ size dim ndimension numel nelement stride storage_offset element_size
    is_floating_point is_complex is_contiguous is_inference is_conj is_neg is_pinned is_shared
    is_signed is_same_size get_device data_ptr untyped_storage storage record_stream dim_order
    requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook has_names
    result_type
""").union(torch_private.PRIVATE_FUNCTIONS_SAFE_ON_SHARDS)
_COPIES = _names("clone contiguous to cpu cuda xpu float double half bfloat16 to_dense")
_BLANKS = _names("zeros_like ones_like empty_like full_like")
_CLEARS = _names(f"zero_ {FOREACH_PREFIX}zero_")
# aten has no `pointwise` tag for these.
_ALSO_POINTWISE = _names("copy fill zero rsub rdiv rpow truediv itruediv ipow invert")
_REDUCTIONS = _names("norm linalg_norm linalg_vector_norm sum any all")
# Each rank may draw its own part.
_RANDOM_FILLS = _names("uniform_ normal_ kaiming_uniform_ bernoulli_ exponential_")
_VIEW_ATTRIBUTES = _names("T mT H mH real imag")
_GRAD: Any = torch.Tensor.grad


class ShardedTensor(DTensor):
    """A DTensor, such as an FSDP parameter, on which operations act as on the full tensor."""

    __slots__ = ()
    _origin: ShardOrigin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if func.__name__ in _PASSED_THROUGH or _is_plain_attribute(func):
                return func(*args, **(kwargs or {}))
        return _dispatch(func, args, kwargs or {})

    @property
    def grad(self) -> Any:
        """The gradient. Every step reads it, which through `__torch_function__` would be slow."""
        is_users_code = torch_private.is_torch_function_enabled()
        with DisableTorchFunctionSubclass():
            return _get_gradient(self) if is_users_code else _GRAD.__get__(self)

    @grad.setter
    def grad(self, values: torch.Tensor | None) -> None:
        is_users_code = torch_private.is_torch_function_enabled()
        with DisableTorchFunctionSubclass():
            (_set_gradient if is_users_code else _GRAD.__set__)(self, values)

    def full_tensor(self, **_: Any) -> torch.Tensor:
        """Gather the shards of all ranks, and return the whole tensor."""
        with DisableTorchFunctionSubclass():
            return _gather(self, self._origin, "full_tensor")

    def to_local(self, **options: Any) -> torch.Tensor:
        """Return this rank's shard as a plain tensor."""
        self._origin.registry.shards_lent += 1
        with DisableTorchFunctionSubclass():
            return super().to_local(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        clone = self.detach().clone()
        return nn.Parameter(clone, self.requires_grad) if isinstance(self, nn.Parameter) else clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the whole tensor, as an ordinary one."""
        whole = gather_detached(self).cpu()
        if isinstance(self, nn.Parameter):
            whole = nn.Parameter(whole, self.requires_grad)
        return whole.__reduce_ex__(protocol)


torch_private.allow_foreach_on(ShardedTensor)


def detach_as_dtensor(tensor: Any) -> DTensor:
    """Return `tensor.detach()` as a plain DTensor, which torch 2.9 refuses to do for a subclass."""
    return dtensor_from_spec(local_tensor(tensor).detach(), dtensor_spec(tensor))


def gather_detached(tensor: Any) -> torch.Tensor:
    """Return the whole of a sharded tensor, with no gradient."""
    whole: torch.Tensor = tensor.detach().full_tensor()
    return whole


def is_sharded_tensor(tensor: object) -> bool:
    """Say whether this is a `ShardedTensor`, as `wrap_model` makes. A plain DTensor is not."""
    return type(tensor) is ShardedTensor


def sharded_parameter_ids(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that are sharded already, by the user or another model."""
    ids = {id(parameter) for parameter in model.parameters() if is_sharded_tensor(parameter)}
    for part in model.modules():
        if isinstance(part, FSDPModule):
            ids.update(map(id, part.parameters()))
    return ids


def make_sharded_tensor(tensor: Any, origin: ShardOrigin) -> Any:
    """Turn a plain DTensor into a `ShardedTensor` in place, and return it."""
    tensor.__class__, tensor._origin = ShardedTensor, origin
    return tensor


def as_sharded_optimizer_state(tensor: DTensor, parameter: Any) -> DTensor:
    """Return a sharded `parameter`'s DTensor optimizer state, acting as the full tensor would."""
    state = detach_as_dtensor(tensor)
    make_sharded_tensor(state, ShardOrigin(parameter._origin.registry))
    return state


@dataclasses.dataclass
class _Gathered:
    """A sharded tensor, with the whole that stands in for it."""

    sharded: Any
    origin: ShardOrigin
    whole: torch.Tensor
    version: Any


class _GatheredView(torch.Tensor):
    """A view, such as `weight[0]`, of a gathered tensor. Writes to it reach the shards."""

    _gathered: _Gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if func.__name__ in _PASSED_THROUGH or _is_plain_attribute(func):
                return func(*args, **(kwargs or {}))
            return _on_wholes(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


class _GatheredArray(np.ndarray):
    """The `numpy()` of a sharded weight. It is read-only, as no write could reach the shards."""

    def __setitem__(self, index: Any, values: Any) -> None:
        self._check_writable()
        super().__setitem__(index, values)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(values: Any) -> tuple[Any, ...]:
            return tuple(np.asarray(x) if type(x) is _GatheredArray else x for x in values)

        if outputs := options.get("out"):
            for output in outputs:
                if type(output) is _GatheredArray:
                    output._check_writable()
            options["out"] = plain(outputs)
        if "where" in options:
            (options["where"],) = plain([options["where"]])
        return getattr(ufunc, method)(*plain(inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def _check_writable(self) -> None:
        if not self.flags.writeable:
            raise EzpzError(
                "a write to the NumPy array of a sharded weight would not reach its shards; change "
                "a .copy() of the array, and then call weight.data.copy_(torch.from_numpy(copy))"
            )


def _is_plain_attribute(func: Any) -> bool:
    if func.__name__ not in ("__get__", "__set__"):
        return False
    name = getattr(func.__self__, "__name__", "")
    return name not in ("data", "grad") and name not in _VIEW_ATTRIBUTES


@torch_private.disable_dynamo
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function on the shards if that gives the right result, and else on the wholes."""
    name = func.__name__
    with DisableTorchFunctionSubclass():
        if name in ("__get__", "__set__") and func.__self__.__name__ in ("data", "grad"):
            return _ATTRIBUTES[func.__self__.__name__, name](*args)
        if func is torch.autograd.grad:
            return _autograd_grad(*args, **kwargs)
        tensors = list(_tensors_in((args, kwargs)))
        first = next((tensor for tensor in tensors if type(tensor) is ShardedTensor), None)
        if first is None or any(_is_foreign(tensor, first) for tensor in tensors):
            return func(*args, **kwargs)
        key = first._origin.key
        if key and key[0] == "weight":
            first._origin.registry.find_tensor(key)  # This brings the shard up to date.
        if args and args[0] is first:
            if name == "detach":
                return _get_data(first)
            if name == "set_" and len(args) == 2 and torch.is_tensor(args[1]):
                _set_data(*args)
                return first
            if name in _BLANKS:
                return make_sharded_tensor(
                    func(*args, **kwargs), ShardOrigin(first._origin.registry)
                )
            if name.startswith("new_") or name == "new" or (name == "type" and len(args) == 1):
                return func(local_tensor(first), *args[1:], **kwargs)
        is_differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if (
            not is_differentiable
            and _GatheredView not in map(type, tensors)
            and "out" not in kwargs
        ):
            try:
                if name in _COPIES and len(tensors) == 1:
                    return _copy(func, args, kwargs)
                if name == f"{FOREACH_PREFIX}norm":
                    return _norms(first._origin, *args, **kwargs)
                if name in _REDUCTIONS and len(tensors) == 1:
                    return _reduce(func, args, kwargs)
                if _is_pointwise(name):
                    return _on_shards(func, first, args, kwargs)
            except _NeedsWhole:
                pass
        return _on_wholes(func, args, kwargs)


class _NeedsWhole(Exception):
    """The shards alone cannot give this result."""


def _is_foreign(tensor: torch.Tensor, sharded: ShardedTensor) -> bool:
    """Say whether the program has split `tensor` in its own way, as for tensor parallelism."""
    if type(tensor) is not DTensor:
        return False
    return tensor.device_mesh != sharded.device_mesh or tensor.placements != sharded.placements


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the tensors among a call's arguments, faster than a pytree does."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def _get_data(tensor: ShardedTensor) -> Any:
    return make_sharded_tensor(detach_as_dtensor(tensor), tensor._origin)


def _set_data(tensor: Any, values: torch.Tensor) -> None:
    """Do `tensor.data = values`. The program may hold the old storage, so that stays as it is."""
    if type(tensor) is not ShardedTensor:  # An ordinary parameter is given a sharded one's values.
        tensor.data = _gather(detach_as_dtensor(values), values._origin, "data")  # type: ignore[attr-defined]
        return
    origin = tensor._origin
    if values.shape != tensor.shape:
        raise EzpzError(
            f"a sharded weight of shape {list(tensor.shape)} cannot take values of shape "
            f"{list(values.shape)}; give its module a new nn.Parameter, or resize before wrap_model"
        )
    # The old storage is not written to, so its other aliases keep their origin.
    written = origin if origin.is_model_alias else ShardOrigin(origin.registry)
    _before_write(tensor, written, [values])
    registry, part = origin.registry, _part_for(tensor, values)
    local = part.clone(memory_format=torch.contiguous_format)
    key = origin.key if origin.key and registry.find_tensor(origin.key) is tensor else None
    if key and key[0] == "weight":
        registry.set_param_data(registry.weights[key[1]], local, part)
        return
    torch_private.set_dtensor_data(tensor, dtensor_like(tensor, local), local)
    tensor._origin = ShardOrigin(registry, key, local)
    if not key:
        tensor._origin.record_in_place_write(tensor)


def _get_gradient(tensor: ShardedTensor) -> Any:
    origin = tensor._origin
    origin.registry.manager.reduce_no_sync_gradients()
    gradient = _GRAD.__get__(tensor)
    if gradient is None or type(gradient) is ShardedTensor:
        return gradient
    is_parameter = origin.key and origin.registry.weights[origin.key[1]].sharded_param is tensor
    key = ("gradient", origin.key[1]) if origin.key and is_parameter else None
    return make_sharded_tensor(gradient, ShardOrigin(origin.registry, key, local_tensor(gradient)))


def _set_gradient(tensor: Any, values: torch.Tensor | None) -> None:
    if type(tensor) is not ShardedTensor:
        tensor.grad = _gather(values, values._origin, "grad")  # type: ignore[union-attr]
        return
    registry = tensor._origin.registry
    registry.manager.reduce_no_sync_gradients()
    if values is None:
        gradient = _GRAD.__get__(tensor)
        if gradient is not None:
            registry.keep_cleared_gradient(tensor._origin.key, gradient)
        _GRAD.__set__(tensor, None)
    elif values is not tensor.grad:
        _before_write(tensor, tensor._origin, [values])
        tensor.grad = dtensor_like(tensor, _part_for(tensor, values).contiguous())


_ATTRIBUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("data", "__get__"): _get_data,
    ("data", "__set__"): _set_data,
    ("grad", "__get__"): _get_gradient,
    ("grad", "__set__"): _set_gradient,
}


def _autograd_grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The gathered weights may have fewer bits than the parameters that the program knows."""
    gradients = torch.autograd.grad(outputs, map_tensors(_leaf_of, inputs), *args, **kwargs)
    return tuple(
        grad.to(tensor.dtype) if grad is not None and is_sharded_tensor(tensor) else grad
        for grad, tensor in zip(gradients, inputs, strict=True)
    )


def _leaf_of(tensor: Any) -> Any:
    """Return what stands for a parameter in autograd's graph."""
    weight = _weight_of(tensor)
    return weight.autograd_leaf() if weight else tensor


def _part_for(sharded: Any, values: torch.Tensor) -> torch.Tensor:
    """Return the part of `values` that lies where this rank's shard does."""
    if isinstance(values, DTensor):
        if values.shape != sharded.shape or values.placements != sharded.placements:
            raise _NeedsWhole
        return local_tensor(values).detach()
    local, slices = torch_private.local_shard_and_slices(sharded)
    return values.detach().expand(sharded.shape)[slices].reshape(local.shape)


def shard_like(parameter: torch.Tensor, whole: torch.Tensor) -> DTensor:
    """Return this rank's shard of a whole tensor, as a DTensor that is split as `parameter` is."""
    with DisableTorchFunctionSubclass():
        return dtensor_like(parameter, _part_for(parameter, whole).clone())


def _before_write(tensor: Any, origin: ShardOrigin, operands: list[Any], name: str = "") -> None:
    """Record a write. Its `operands` must be the same on all ranks, or the shards disagree."""
    key, registry = origin.key if origin.is_model_alias else None, origin.registry
    if key and key[0] == "gradient" and name in _CLEARS:
        registry.before_clearing_gradient()
        return
    numbers = [value for value in operands if isinstance(value, int | float)]
    wholes = [t for t in _tensors_in(operands) if not isinstance(t, DTensor)]
    registry.before_write(key, numbers, wholes)
    if not key:
        origin.record_in_place_write(tensor)


def _sharded_result(registry: Any, result: DTensor, func: Any, args: Any, kwargs: Any) -> Any:
    return make_sharded_tensor(result, _origin_of(registry, result, func, args, kwargs))


def _record_recomputable_write(func: Any, args: Any, kwargs: Any) -> bool:
    """Record a write to a temporary that can still be recomputed, as one rank alone may make.

    Return False for any other write.
    """
    origin = getattr(args[0], "_origin", None)
    if origin is None or origin.key or not origin.identity or not origin.snapshot().compute:
        return False
    changed = _origin_of(origin.registry, args[0], func, args, kwargs)
    if not changed.compute or not changed.identity:
        return False
    origin.compute, origin.operations = changed.compute, changed.operations
    origin.sources, origin.identity = changed.sources, changed.identity
    return True


def _origin_of(registry: Any, result: DTensor, func: Any, args: Any, kwargs: Any) -> ShardOrigin:
    own_args, own_kwargs = map_tensors(
        lambda t: t._origin.snapshot() if type(t) is ShardedTensor else t, [list(args), kwargs]
    )
    return shard_origin_of_op_result(registry, result, func, own_args, own_kwargs)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    local = func(local_tensor(tensor).detach(), *rest, **kwargs)
    if local.untyped_storage() is local_tensor(tensor).untyped_storage():
        return tensor
    # `from_local` would move it back to the mesh's device.
    result = dtensor_from_spec(local, dtensor_spec(dtensor_like(tensor, local.to("meta"))))
    return _sharded_result(tensor._origin.registry, result, func, args, kwargs)


@functools.cache
def _is_pointwise(name: str) -> bool:
    name = name.removeprefix(FOREACH_PREFIX).strip("_")
    if name in _ALSO_POINTWISE:
        return True
    packet: Any = getattr(torch.ops.aten, name, None)
    if name in ("max", "min", "where", "equal") or not hasattr(packet, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


@torch.no_grad()
def _on_shards(func: Any, first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply a function that works value by value, or its form for lists, to the shards alone."""
    name = func.__name__
    is_foreach = name.startswith(FOREACH_PREFIX)
    in_place = name.endswith("_")
    if name.startswith("__"):
        in_place = name.startswith("__i") and name != "__invert__"
    templates = list(args[0]) if is_foreach else [args[0] if in_place else first]

    def part(template: torch.Tensor, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not (value.ndim or isinstance(value, DTensor)):
            return value
        is_part = isinstance(value, DTensor)
        if isinstance(template, DTensor) and (is_part or in_place):
            return _part_for(template, value)
        if is_part or isinstance(template, DTensor):
            raise _NeedsWhole
        return value

    def parts(value: Any) -> Any:
        if is_foreach and isinstance(value, list | tuple):
            return [part(*pair) for pair in zip(templates, value, strict=True)]
        return value if is_foreach else part(templates[0], value)

    own_args, own_kwargs = list(map(parts, args)), {k: parts(v) for k, v in kwargs.items()}
    if in_place and not is_foreach and _record_recomputable_write(func, args, kwargs):
        func(*own_args, **own_kwargs)
        return args[0]
    if in_place:
        operands = [*args[1:], *kwargs.values()]
        for index, template in enumerate(templates):
            if type(template) is ShardedTensor:
                own = []
                for operand in operands:
                    if isinstance(operand, list | tuple):
                        own.append(operand[index])
                    elif index == 0:  # What all share is recorded once.
                        own.append(operand)
                _before_write(template, template._origin, own, name)
        func(*own_args, **own_kwargs)
        return args[0]
    result = func(*own_args, **own_kwargs)
    if result is NotImplemented:
        return result
    registry = first._origin.registry
    if not is_foreach:
        return _sharded_result(registry, dtensor_like(first, result), func, args, kwargs)
    return tuple(
        make_sharded_tensor(dtensor_like(template, local), ShardOrigin(registry))
        if isinstance(template, DTensor)
        else local
        for template, local in zip(templates, result, strict=True)
    )


@waiting_for_ranks
def _of_all_shards(origin: ShardOrigin, own: torch.Tensor) -> torch.Tensor:
    """Return each shard's result, along a new first dimension."""
    group = origin.registry.shard_group
    sent = own.to(origin.registry.device).contiguous()
    results = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(results, sent, group)
    return torch.stack(results).to(own.device)


def _flat_shard(tensor: DTensor) -> torch.Tensor:
    """Return the shard in 1-D, and a zero for an empty one, which has no infinity norm."""
    local = local_tensor(tensor)
    return local.reshape(-1) if local.numel() else local.new_zeros(1)


def _reduce(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute a sum or a norm of all values from those of the shards."""
    tensor, *rest = args or [None]
    options = {key: value for key, value in kwargs.items() if value is not None}
    if options.get("keepdim") is False:
        del options["keepdim"]
    is_norm = func.__name__.endswith("norm")
    orders = [*rest, *(options.pop(key) for key in ("p", "ord") if key in options)]
    options.pop("dtype", None)
    is_of_matrix = func.__name__ == "linalg_norm" and orders
    is_simple = all(
        order == "fro" or (isinstance(order, int | float) and order > 0) for order in orders
    )
    if tensor is None or options or len(orders) > is_norm or is_of_matrix or not is_simple:
        raise _NeedsWhole
    origin, name = tensor._origin, f"{func.__name__}{orders or ''}"
    registry, snapshot = origin.registry, origin.snapshot()
    registry.schedule.require_training_thread()
    if snapshot.compute:
        key = next(iter(snapshot.sources))
        if not registry.schedule.wait_and_check_all_asked(registry.all_gather_request(key, name)):
            # The ranks that did not ask for this reduction join a plain gather.
            whole = all_gather_dtensor(registry.find_tensor(key), registry.device)
            return func(whole if origin.is_model_alias else snapshot.compute(), *rest, **kwargs)
    else:
        registry.schedule.sync_ranks(StepPhase.SHARD_ARITHMETIC, name)
    shard = _flat_shard(tensor) if is_norm else local_tensor(tensor)
    return func(_of_all_shards(origin, func(shard, *rest, **kwargs)), *rest, **kwargs)


def _norms(origin: ShardOrigin, tensors: list[Any], ord: float = 2, dtype: Any = None) -> Any:
    """Return the norm of each tensor in a list, with one collective for all."""
    if ord <= 0:
        raise _NeedsWhole
    are_parts = [isinstance(tensor, DTensor) for tensor in tensors]
    own = [_flat_shard(t) if sharded else t for t, sharded in zip(tensors, are_parts, strict=True)]
    norms = torch_private.foreach_norm(own, ord, dtype)
    origin.registry.schedule.sync_ranks(
        StepPhase.SHARD_ARITHMETIC, "the norms of a list", len(tensors)
    )
    wholes = torch.linalg.vector_norm(_of_all_shards(origin, torch.stack(norms)), ord, dim=0)
    triples = zip(norms, wholes, are_parts, strict=True)
    return tuple(whole if sharded else norm for norm, whole, sharded in triples)


def _weight_of(tensor: Any) -> Any:
    """Return FSDP's record of a tensor, if it is a model's parameter itself."""
    origin = getattr(tensor, "_origin", None)
    if origin is None or not tensor.requires_grad:
        return None
    if origin.key and origin.registry.find_tensor(origin.key) is tensor:
        return origin.registry.weights[origin.key[1]]
    origin.compute = origin.identity = None  # It is trained, and no longer what it was made from.
    # `swap_tensors` gives a parameter another's contents, and with them the other's origin.
    weight = next((w for w in origin.registry.weights if w.sharded_param is tensor), None)
    if weight:
        weight.reset_sharded_param()
    return weight


def _gather(tensor: Any, origin: ShardOrigin, name: str) -> torch.Tensor:
    """Return the whole tensor, through which gradients flow back to the shards."""
    weight = _weight_of(tensor)
    whole = gather_sharded_tensor(tensor, tensor._origin if weight else origin, name)
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return whole
    if weight:
        return _GatheredWeight.apply(weight.autograd_leaf(), [whole], weight.unit)  # type: ignore[no-any-return]
    return _GatheredCopy.apply(tensor, [whole], origin.registry)  # type: ignore[no-any-return]


class _GatheredCopy(torch.autograd.Function):
    """Averages the gradient of a tensor that the program has made from a sharded one."""

    @staticmethod
    def forward(ctx: Any, sharded: Any, whole: list[torch.Tensor], registry: Any) -> torch.Tensor:
        ctx.sharded, ctx.manager = detach_as_dtensor(sharded), registry.manager
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mean = ctx.manager.autograd_grad.mean_over_ranks(gradient)
        return shard_like(ctx.sharded, mean), None, None


class _GatheredWeight(torch.autograd.Function):
    """Gives a gathered weight's gradient to its unit, which reduces it with the others."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, whole: list[torch.Tensor], unit: Any) -> torch.Tensor:
        ctx.unit, ctx.device = unit, leaf.device
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.unit.manager.enter_backward(ctx.unit)
        return gradient.to(ctx.device), None, None


@torch_private.disable_dynamo
def _on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply any function to gathered tensors, and copy back what it has changed."""
    name = func.__name__
    tensors = {id(tensor): tensor for tensor in _tensors_in((args, kwargs))}
    registry = next(
        (t._gathered.origin if type(t) is _GatheredView else t._origin).registry  # type: ignore[attr-defined]
        for t in tensors.values()
        if type(t) in (ShardedTensor, _GatheredView)
    )
    stand_ins: dict[int, tuple[torch.Tensor, _Gathered, int]] = {}
    for key, tensor in tensors.items():
        if type(tensor) is _GatheredView:
            gathered, plain = tensor._gathered, tensor.as_subclass(torch.Tensor)
            _refresh(gathered)
        elif isinstance(tensor, DTensor):
            origin = getattr(tensor, "_origin", None) or ShardOrigin(registry)
            is_recording = torch.is_grad_enabled()
            # An inference tensor has no version, by which a write is seen.
            with torch.inference_mode(False), torch.set_grad_enabled(is_recording):
                plain = _gather(tensor, origin, name)
            gathered = _Gathered(tensor, origin, plain, origin.write_version)
        else:
            continue
        stand_ins[key] = plain, gathered, tensor_version(plain)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return stand_ins[id(tensor)][0] if id(tensor) in stand_ins else tensor

    result = func(*map_tensors(stand_in, args), **map_tensors(stand_in, kwargs))
    is_collective = getattr(func, "__module__", None) == dist.all_reduce.__module__
    if is_collective and result is not None:
        result.wait()
    for plain, gathered, version in stand_ins.values():
        if is_collective or tensor_version(plain) != version:
            whole = gathered.whole.detach()
            operands = [] if name in _RANDOM_FILLS else [whole]
            _before_write(gathered.sharded, gathered.origin, operands)
            local_tensor(gathered.sharded).detach().copy_(_part_for(gathered.sharded, whole))
            gathered.version = gathered.origin.write_version

    def restore(tensor: Any) -> Any:
        for key, (plain, gathered, _) in stand_ins.items():
            if tensor is plain and name.endswith("_"):
                return tensors[key]
            if not plain.requires_grad and _shares_storage(tensor, gathered.whole):
                view = tensor.as_subclass(_GatheredView)
                view._gathered = gathered
                return view
        return tensor

    if isinstance(result, np.ndarray) and not result.flags.owndata:
        sources = (gathered for _, gathered, _ in stand_ins.values())
        if any(
            one.origin.is_model_alias and one.origin.key and one.whole.is_cpu for one in sources
        ):
            result.flags.writeable = False
            return result.view(_GatheredArray)
    return map_tensors(restore, result)


def _shares_storage(tensor: torch.Tensor, whole: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and tensor.untyped_storage() is whole.untyped_storage()


def _refresh(gathered: _Gathered) -> None:
    """A program may keep a view while the tensor changes."""
    if gathered.version != gathered.origin.write_version:
        with torch.no_grad():
            gathered.whole.data.copy_(_gather(gathered.sharded, gathered.origin, "a view"))
        gathered.version = gathered.origin.write_version
