"""Keeps the books on one sharded model's tensors: which exist, and when the program changed one."""

import dataclasses
import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import ScheduledCollective
from ezpz.distributed.wrap.data_parallel import (
    CHANGE_ALIKE_ADVICE,
    NO_CHECK_ADVICE,
    DataParallelManager,
)
from ezpz.distributed.wrap.fsdp_units import FsdpWeight
from ezpz.distributed.wrap.shard_origin import (
    ShardKey,
    ShardOrigin,
    all_gather_dtensor,
    gather_tensor_by_id,
)
from ezpz.distributed.wrap.sharded_tensor import make_sharded_tensor
from ezpz.torch_private import DisableTorchFunctionSubclass, local_tensor


@dataclasses.dataclass
class _Assigned:
    """This rank's part of a tensor that was assigned to a weight's `.data`."""

    storage: "weakref.ref[torch.UntypedStorage]"
    place: tuple[int, torch.Size, tuple[int, ...]]
    values: torch.Tensor
    """What the part held when the weight was last brought up to date."""
    owner: torch.Tensor | None
    """Keeps the storage until the next step. After that, only the program's use of it does."""


class ShardRegistry:
    """Finds one model's sharded weights, gradients and optimizer state, and counts writes to them.

    The counts tell when a gathered copy is stale, and whether all ranks made the same changes.
    """

    def __init__(self, manager: DataParallelManager) -> None:
        self.manager, self.number, self.schedule = manager, manager.number, manager.schedule
        self.device, self.shard_group = manager.device, manager.groups[-1]
        self.weights: list[FsdpWeight] = []
        self.optimizers = weakref.WeakValueDictionary[str, torch.optim.Optimizer]()
        self.identified = weakref.WeakSet[ShardOrigin]()
        self.weight_version = self._gradient_version = self.other_writes = 0
        self.shards_lent = 0
        """How often the program has taken a shard with `to_local`, perhaps to write to it."""
        self._assigned: dict[FsdpWeight, _Assigned] = {}

    def wrap_parameter(self, weight: FsdpWeight) -> None:
        """Make a parameter a `ShardedTensor`. A tensor parallel one stays a plain DTensor."""
        shard = local_tensor(weight.sharded_param)
        if not weight.is_dtensor and type(shard) in (torch.Tensor, nn.Parameter):
            origin = ShardOrigin(self, ("weight", weight.number), shard)
            make_sharded_tensor(weight.sharded_param, origin)

    def find_tensor(self, key: ShardKey) -> torch.Tensor | None:
        """Return the sharded weight, gradient or optimizer state for a (kind, index, ...) key."""
        parameter: torch.Tensor = self.weights[key[1]].sharded_param
        if self._assigned and key[0] == "weight":
            self.copy_assigned_edits([self.weights[key[1]]])
        if key[0] == "state":
            optimizer = self.optimizers.get(key[2])
            return optimizer.state.get(parameter, {}).get(key[3]) if optimizer else None
        with DisableTorchFunctionSubclass():
            return parameter if key[0] == "weight" else parameter.grad

    def write_counters(self, key: ShardKey) -> tuple[int, ...]:
        """Return counters that change when this weight, gradient or optimizer state may have."""
        if key[0] == "gradient":
            return self._gradient_version, self.schedule.backward_passes
        return (self.weight_version,)

    def all_gather_request(self, key: ShardKey, shortcut: str = "") -> ScheduledCollective:
        """Return a request to gather a tensor. A `shortcut` op that all ranks name replaces it."""
        kind, *which = key
        return ScheduledCollective(self.number, kind, (shortcut, *which))

    def join_all_gather(self, collective: ScheduledCollective) -> bool:
        """Send this rank's shard to a rank that gathers. Return False if it has no such tensor."""
        if collective.kind == "copy":
            return gather_tensor_by_id(self, collective.detail[0], None) is not None
        _, *which = collective.detail
        tensor = self.find_tensor((collective.kind, *which))
        if tensor is None and collective.kind == "gradient":
            tensor = self.schedule.dropped_gradients.get((self.number, which[0]))
        stand_in = self.weights[which[0]].sharded_param
        all_gather_dtensor(stand_in if tensor is None else tensor, self.device)
        return tensor is not None

    def before_write(
        self, key: ShardKey | None, numbers: list[float], wholes: list[torch.Tensor]
    ) -> None:
        """Record a coming in-place write to a sharded tensor, to check that all ranks make it."""
        is_weight = key is not None and key[0] == "weight"
        self.schedule.before_shard_write(id(self.weights[key[1]]) if key and is_weight else None)
        self.count_and_hash_write(numbers, to_weights=key is not None and key[0] != "gradient")
        if key is None:
            self.other_writes += 1
            self.compare_write_across_ranks("a tensor that was computed from sharded ones", wholes)
            return
        if key[0] == "gradient":
            self._gradient_version += 1
        name = self.weights[key[1]].name
        self.compare_write_across_ranks(name if is_weight else f"the {key[0]} of {name}", wholes)

    def count_and_hash_write(self, numbers: Sequence[float] = (), to_weights: bool = True) -> None:
        """Count an in-place write to weights, and hash its scalars for the ranks to compare."""
        if to_weights:
            self.weight_version += 1
        if self.manager.options.check_replicas:
            comparable = [number for number in numbers if not math.isnan(number)]
            self.schedule.write_hash = hash((self.schedule.write_hash, *comparable))

    def compare_write_across_ranks(self, name: str, wholes: list[torch.Tensor]) -> None:
        """Have the ranks check that they wrote the same whole tensors to a sharded one."""

        def explain(_: int) -> str:
            advice = f"{CHANGE_ALIKE_ADVICE}. {NO_CHECK_ADVICE}"
            return f"the ranks wrote different values to {name}; {advice}"

        if self.manager.options.check_replicas:
            key = (self.number, name, *(tuple(whole.shape) for whole in wholes))
            self.schedule.replica_check.sample_tensors(key, wholes, explain, accumulate=True)

    def keep_cleared_gradient(self, key: ShardKey | None, gradient: torch.Tensor) -> None:
        """Keep a gradient that was set to None until ranks sync, as a slower one may read it."""
        self._gradient_version += 1
        if key:
            self.schedule.dropped_gradients[self.number, key[1]] = gradient

    def before_clearing_gradient(self) -> None:
        """Before a sharded gradient is zeroed, join the all-gathers of ranks that still read it."""
        self.schedule.before_shard_write(None, is_clearing=True)
        self.schedule.cleared_gradients += 1
        self._gradient_version += 1

    def before_step(self) -> None:
        """Record that an optimizer is about to change the weights."""
        self.weight_version += 1
        self.copy_assigned_edits(self.weights)
        for assigned in self._assigned.values():
            assigned.owner = None

    def set_param_data(self, weight: FsdpWeight, local: torch.Tensor, source: torch.Tensor) -> None:
        """Do `weight.data = ...` on a shard. `local` copies `source`, this rank's slice of it."""
        weight.replace_shard(local)
        storage = weakref.ref(source.untyped_storage())
        place = int(source.storage_offset()), source.shape, source.stride()
        self._assigned[weight] = _Assigned(storage, place, source.clone(), source)

    def copy_assigned_edits(self, weights: Iterable[FsdpWeight]) -> None:
        """After `weight.data = tensor`, copy later changes of `tensor` into the weight's shard.

        Without sharding, the two would share their memory.
        """
        if not self._assigned:
            return
        for weight in [weight for weight in weights if weight in self._assigned]:
            assigned = self._assigned[weight]
            storage = assigned.storage()
            if storage is None:
                del self._assigned[weight]
                continue
            source = assigned.values.new_empty(0).set_(storage, *assigned.place)
            if torch.equal(source, assigned.values):
                continue
            shard = weight.local_shard.detach()
            if not torch.equal(shard, assigned.values) and not torch.equal(shard, source):
                raise EzpzError(
                    f"{weight.name} and the tensor that was assigned to its .data have both "
                    "changed since, but a shard cannot share its memory; assign a clone, or tie "
                    "the parameters themselves before wrap_model"
                )
            shard.copy_(assigned.values.copy_(source))
            self.shards_lent += 1
