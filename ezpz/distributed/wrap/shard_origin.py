"""Records where a sharded tensor comes from, so that one rank alone can gather the whole of it.

The other ranks must then find their shards of the same tensor. A weight, its gradient and its
optimizer's state have a *key*. A short computation on those is repeated on the gathered tensors.
Anything else is found by its *identity*, a hash of how it came about, if the others have kept it.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import ScheduledCollective, StepPhase
from ezpz.torch_private import (
    DisableTorchFunctionSubclass,
    dtensor_from_spec,
    dtensor_spec,
    local_tensor,
)

ShardKey = tuple[Any, ...]
"""Names a tensor that every rank has a shard of: a `weight`, `gradient` or `state`, and which."""

# An operand that is used twice is computed twice.
_MAX_OPERATIONS = 8


@dataclasses.dataclass(eq=False)
class ShardOrigin:
    """Records which weight, gradient, optimizer state or computation a sharded tensor comes from.

    With it, one rank can have the others find or recompute their shards for an all-gather.
    """

    registry: Any
    """The model's `ShardRegistry`."""
    key: ShardKey | None = None
    shard: torch.Tensor | None = None
    """If the tensor that `key` names has this very shard, the two are aliases."""
    compute: Callable[[], torch.Tensor] | None = None
    """For a result, what computes it again from gathered tensors."""
    operations: int = 0
    sources: dict[ShardKey, Any] = dataclasses.field(default_factory=dict)
    """The versions that those tensors had when the result was computed."""
    identity: str | None = None
    spec: Any = None
    """The layout of the DTensor, if it has an identity."""

    @property
    def is_model_alias(self) -> bool:
        """Whether the tensor shares memory with a live weight, gradient or optimizer state."""
        original = self.key and self.registry.find_tensor(self.key)
        return isinstance(original, DTensor) and local_tensor(original) is self.shard

    @property
    def write_version(self) -> Any:
        """A token that changes whenever the sharded tensor's values do, to detect stale copies."""
        return self.registry.write_counters(self.key) if self.is_model_alias else self.identity

    def snapshot(self) -> "ShardOrigin":
        """Return a record of how to get the tensor's present values, unaffected by later writes."""
        registry = self.registry
        if self.key and self.is_model_alias:
            compute = functools.partial(_gather_by_key, registry, self.key)
            sources = {self.key: registry.write_counters(self.key)}
            return ShardOrigin(registry, None, None, compute, 1, sources, _hash(sources))
        is_current = all(registry.write_counters(key) == then for key, then in self.sources.items())
        own = self.compute if is_current else None
        return ShardOrigin(registry, None, None, own, self.operations, self.sources, self.identity)

    def set_tensor_id(self, tensor: DTensor, identity: str) -> None:
        """Register a sharded tensor under an id that all ranks share, so that any can gather it."""
        self.shard, self.spec, self.identity = local_tensor(tensor), dtensor_spec(tensor), identity
        self.registry.identified.add(self)

    def record_in_place_write(self, tensor: DTensor) -> None:
        """Record that all ranks changed the tensor in place, so that it cannot be recomputed."""
        self.compute = None
        self.set_tensor_id(tensor, f"write {self.registry.other_writes}")


def _hash(*facts: Any) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()


def shard_origin_of_op_result(
    registry: Any, result: DTensor, func: Any, args: list[Any], kwargs: dict[str, Any]
) -> ShardOrigin:
    """Record how `func(*args, **kwargs)` made a sharded tensor, so that ranks can recompute it.

    In `args` and `kwargs`, a `ShardOrigin` stands for each sharded operand, which may be freed.
    """
    values = (*args, *kwargs.values())
    origins = [value for value in values if isinstance(value, ShardOrigin)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    origin = ShardOrigin(registry, operations=1 + sum(each.operations for each in origins))

    def compute() -> Any:
        def whole(value: Any) -> Any:
            return value.compute() if isinstance(value, ShardOrigin) and value.compute else value

        return func(*map(whole, args), **{name: whole(value) for name, value in kwargs.items()})

    is_known = all(each.compute for each in origins) and DTensor not in map(type, tensors)
    if is_known and origin.operations <= _MAX_OPERATIONS:
        origin.compute = compute
        origin.sources = {key: then for each in origins for key, then in each.sources.items()}
    if tensors or not all(each.identity for each in origins):
        return origin
    # The device is left out, as its number differs by rank.
    facts = [
        value.identity if isinstance(value, ShardOrigin) else value
        for value in values
        if not isinstance(value, torch.device | str) and func.__name__ not in ("to", "cuda", "xpu")
    ]
    origin.set_tensor_id(result, _hash(func.__name__, origins[0].identity, facts, result.dtype))
    return origin


def dtensor_like(template: Any, local: torch.Tensor) -> DTensor:
    """Return a DTensor with the shard `local`, and the shape and placements of `template`."""
    mesh, placements = template.device_mesh, template.placements
    return DTensor.from_local(
        local, mesh, placements, shape=template.shape, stride=template.stride()
    )


@waiting_for_ranks
@torch.no_grad()
def all_gather_dtensor(tensor: Any, device: torch.device) -> torch.Tensor:
    """All-gather a DTensor into a full plain tensor. All ranks must be ready for the collective."""
    with DisableTorchFunctionSubclass():
        whole = dtensor_like(tensor, local_tensor(tensor).detach().to(device)).full_tensor()
        whole = whole.wait() if hasattr(whole, "wait") else whole
        # With one shard, it may be that very tensor.
        return whole.clone() if tensor.device_mesh.size(-1) == 1 else whole.detach()


def _gather_by_key(registry: Any, key: ShardKey) -> torch.Tensor:
    registry.schedule.wait_for_turn(registry.all_gather_request(key))
    tensor = registry.find_tensor(key)
    return all_gather_dtensor(tensor, registry.device).to(local_tensor(tensor).device)


def gather_tensor_by_id(
    registry: Any, identity: str, own: ShardOrigin | None
) -> torch.Tensor | None:
    """All-gather the sharded tensor with this id, or return None if some rank has not kept it."""
    own = own or next((kept for kept in registry.identified if kept.identity == identity), None)
    is_everywhere = torch.tensor(int(own is not None), device=registry.device)
    dist.all_reduce(is_everywhere, dist.ReduceOp.MIN, registry.shard_group)
    if own is None or own.shard is None or not is_everywhere:
        return None
    return all_gather_dtensor(dtensor_from_spec(own.shard, own.spec), registry.device)


def gather_sharded_tensor(tensor: Any, origin: ShardOrigin, name: str) -> torch.Tensor:
    """All-gather or recompute a sharded tensor in full. Errors name the torch function `name`."""
    registry, compute = origin.registry, origin.snapshot().compute
    registry.schedule.require_training_thread()
    if compute:
        return compute()
    if origin.identity:
        collective = ScheduledCollective(registry.number, "copy", (origin.identity,))
        registry.schedule.wait_for_turn(collective)
        whole = gather_tensor_by_id(registry, origin.identity, origin)
        if whole is None:
            raise EzpzError(
                f"this rank calls {name} on a sharded tensor that other ranks do not have; compute "
                "and keep it on every rank, or take a state_dict on this rank alone, which is whole"
            )
    else:
        registry.schedule.sync_ranks(StepPhase.SHARD_ARITHMETIC, name, tensor.numel())
        whole = all_gather_dtensor(tensor, registry.device)
    return whole.to(local_tensor(tensor).device)
