"""Where a sharded tensor comes from, so that one rank alone can have the whole of it.

The other ranks must then find their shards of the same tensor. A weight, its gradient and its
optimizer's state have a key. A short computation on those is repeated on their wholes. Anything
else is found by its identity, a hash of how it came about, if the other ranks have kept theirs.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DisableTorchFunctionSubclass
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import ScheduledCollective, StepPhase

Key = tuple[Any, ...]
"""Names a tensor that every rank has a shard of: a `weight`, `gradient` or `state`, and which."""

# An operand that is used twice is computed twice.
_MOST_OPERATIONS = 8


@dataclasses.dataclass(eq=False)
class ShardOrigin:
    """The origin of one tensor and of its aliases."""

    sharding: Any
    key: Key | None = None
    shard: torch.Tensor | None = None
    """Its storage. If the tensor of `key` has that too, this is that tensor or an alias."""
    compute: Callable[[], torch.Tensor] | None = None
    """For a result, what computes it again from gathered tensors."""
    operations: int = 0
    sources: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """The versions of those tensors, when it was computed."""
    identity: str | None = None
    layout: Any = None
    """The spec of its DTensor, if it has an identity."""

    @property
    def is_alias(self) -> bool:
        original = self.key and self.sharding.look_up(self.key)
        return isinstance(original, DTensor) and original._local_tensor is self.shard

    @property
    def version(self) -> Any:
        """What changes whenever its values do."""
        return self.sharding.version_of(self.key) if self.is_alias else self.identity

    def snapshot(self) -> "ShardOrigin":
        """Return the origin of its present values."""
        sharding = self.sharding
        if self.key and self.is_alias:
            compute = functools.partial(_gather_by_key, sharding, self.key)
            sources = {self.key: sharding.version_of(self.key)}
            return ShardOrigin(sharding, None, None, compute, 1, sources, _hash(sources))
        is_current = all(sharding.version_of(key) == then for key, then in self.sources.items())
        own = self.compute if is_current else None
        return ShardOrigin(sharding, None, None, own, self.operations, self.sources, self.identity)

    def keep(self, tensor: DTensor, identity: str | None) -> "ShardOrigin":
        self.shard, self.layout, self.identity = tensor._local_tensor, tensor._spec, identity
        if identity:
            self.sharding.kept.add(self)
        return self

    def become(self, other: "ShardOrigin") -> None:
        """Follow a change in place that `other` can compute."""
        self.compute, self.operations, self.sources = other.compute, other.operations, other.sources
        self.identity = other.identity

    def rewrite(self, tensor: DTensor, count: int) -> None:
        """Note the `count`-th change in place of any such tensor, which all ranks make alike."""
        self.compute = None
        self.keep(tensor, f"write {count}")


def _hash(*facts: Any) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()


def origin_of_result(
    sharding: Any, result: DTensor, func: Any, args: list[Any], kwargs: dict[str, Any]
) -> ShardOrigin:
    """In `args` and `kwargs`, a snapshot stands for each sharded operand, which may be freed."""
    values = (*args, *kwargs.values())
    origins = [value for value in values if isinstance(value, ShardOrigin)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    origin = ShardOrigin(sharding, operations=1 + sum(each.operations for each in origins))

    def compute() -> Any:
        def whole(value: Any) -> Any:
            return value.compute() if isinstance(value, ShardOrigin) and value.compute else value

        return func(*map(whole, args), **{name: whole(value) for name, value in kwargs.items()})

    is_known = all(each.compute for each in origins) and DTensor not in map(type, tensors)
    if is_known and origin.operations <= _MOST_OPERATIONS:
        origin.compute = compute
        origin.sources = {key: then for each in origins for key, then in each.sources.items()}
    if tensors or not all(each.identity for each in origins):
        return origin
    # Not the device, whose number differs by rank.
    facts = [
        value.identity if isinstance(value, ShardOrigin) else value
        for value in values
        if not isinstance(value, torch.device | str) and func.__name__ not in ("to", "cuda", "xpu")
    ]
    return origin.keep(result, _hash(func.__name__, origins[0].identity, facts, result.dtype))


def operation_for(sharding: Any, key: Key, name: str = "") -> ScheduledCollective:
    """Return the gather of a tensor. With a `name`, ranks that all ask may do that in its place."""
    kind, *which = key
    return ScheduledCollective(sharding.number, kind, (name, *which))


def like(model: Any, local: torch.Tensor) -> DTensor:
    """Return a DTensor that is laid out as `model` is."""
    return DTensor.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


@waiting_for_ranks
@torch.no_grad()
def gather_now(tensor: Any, device: torch.device) -> torch.Tensor:
    """Return the whole of a DTensor. The ranks must have agreed on this collective."""
    with DisableTorchFunctionSubclass():
        whole = like(tensor, tensor._local_tensor.detach().to(device)).full_tensor()
        whole = whole.wait() if hasattr(whole, "wait") else whole
        # With one shard, it may be that very tensor.
        return whole.clone() if tensor.device_mesh.size(-1) == 1 else whole.detach()


def _gather_by_key(sharding: Any, key: Key) -> torch.Tensor:
    sharding.schedule.reach(operation_for(sharding, key))
    tensor = sharding.look_up(key)
    return gather_now(tensor, sharding.device).to(tensor._local_tensor.device)


def gather_by_identity(
    sharding: Any, identity: str, own: ShardOrigin | None
) -> torch.Tensor | None:
    """Return the whole of a tensor, such as the best weights so far, if all ranks have kept it."""
    own = own or next((kept for kept in sharding.kept if kept.identity == identity), None)
    is_everywhere = torch.tensor(int(own is not None), device=sharding.device)
    dist.all_reduce(is_everywhere, dist.ReduceOp.MIN, sharding.groups[-1])
    if own is None or own.shard is None or not is_everywhere:
        return None
    return gather_now(DTensor(own.shard, own.layout, requires_grad=False), sharding.device)


def gather_values(tensor: Any, origin: ShardOrigin, name: str) -> torch.Tensor:
    """Return all the values of a tensor, for the function `name`."""
    sharding, compute = origin.sharding, origin.snapshot().compute
    sharding.schedule.check_thread()
    if compute:
        return compute()
    if origin.identity:
        sharding.schedule.reach(ScheduledCollective(sharding.number, "copy", (origin.identity,)))
        if (whole := gather_by_identity(sharding, origin.identity, origin)) is None:
            raise EzpzError(
                f"this rank calls {name} on a sharded tensor that other ranks do not have; compute "
                "and keep it on every rank, or take a state_dict on this rank alone, which is whole"
            )
    else:
        sharding.schedule.meet(StepPhase.SHARD_ARITHMETIC, name, tensor.numel())
        whole = gather_now(tensor, sharding.device)
    return whole.to(tensor._local_tensor.device)
