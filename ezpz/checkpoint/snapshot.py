"""What one rank has to save, in a form that needs neither the model nor a process group."""

import dataclasses
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import rank_state, replicas
from ezpz.checkpoint.host_buffers import HostBuffers
from ezpz.checkpoint_io.reader import per_rank_tensor_key
from ezpz.checkpoint_io.tensors import (
    Tensors,
    pickle_to_tensor,
    shard_offsets,
    subclass_inner_tensors,
    tensor_digest,
)
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.devices import synchronize
from ezpz.distributed.seeds import get_random_state

# Kept for the next save: fresh memory takes longer to touch than to fill.
_buffers: HostBuffers | None = None


class StateSnapshot:
    """One rank's tensors and pickled state at the moment when a checkpoint is saved.

    `shared` has the tensors that torch can reshard, and `own` each object's other state, to pickle.
    `broadcast` names the buffers that DDP overwrites with rank 0's.
    """

    def __init__(
        self, shared: Tensors, own: Mapping[str, object], ranks: int, broadcast: set[str]
    ) -> None:
        self._plan = create_default_local_save_plan(shared, is_coordinator=True)
        self.tensors = {
            name: tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensor in shared.items()
        }
        self._own = {k: rank_state.split_off_large_tensors(v) for k, v in own.items()}
        self._random = get_random_state()
        self._stage = replicas.pipeline_stage()
        compared = own if ranks > 1 else {}
        self._hashes = {k: rank_state.hash_without_large_tensors(v) for k, v in compared.items()}
        self._replicated = {
            name: shard_offsets(tensor)
            for name, tensor in shared.items()
            if replicas.has_replicas(tensor, ranks)
        }
        self._interchangeable = broadcast | {
            name for name, tensor in shared.items() if replicas.has_replica_placement(tensor, ranks)
        }

    @torch.no_grad()
    def copy_to_host(self) -> None:
        """Copy the tensors to host memory, so that training may change them during the save."""
        global _buffers
        places = []
        for group in (self.tensors, *self._own.values()):
            for name, tensor in group.items():
                if subclass_inner_tensors(tensor):  # A buffer would lose a quantised weight's form.
                    group[name] = tensor.clone() if tensor.is_cpu else tensor.cpu()
                elif name != rank_state.PICKLED_PIECE:  # A pickle is a copy already.
                    places.append((group, name))
        tensors = [group[name] for group, name in places]
        if _buffers is None or not _buffers.fit(tensors):
            _buffers = None  # So that the old and the new are never held together.
            _buffers = HostBuffers(tensors)
        for (group, name), buffer in zip(places, _buffers.tensors, strict=True):
            group[name] = buffer.copy_(group[name], non_blocking=group[name].is_cuda)
        for device in {tensor.device for tensor in tensors}:
            synchronize(device)

    def find_rank_differences(self, collective: AllRanksRunner) -> list[str]:
        """Name the tensors and objects that differ by rank. All ranks call it before the save."""

        def digests() -> dict[replicas.ShardKey, bytes]:
            self._piece_names, self._pieces = rank_state.name_tensors_by_hash(self._own)
            found = {key: tensor_digest(self.tensors[key[0]]) for key in self._replicated.items()}
            for label, fingerprint in self._hashes.items():
                large = [name for path, name in self._piece_names[label].items() if path]
                # Stages hold different objects, so each is compared with its own kind.
                found[label, (self._stage,)] = fingerprint + "".join(large).encode()
            return found

        own, differences = replicas.compare_replicas(collective, digests, self._interchangeable)
        first, per_rank, not_on_all_ranks = differences
        names = {name for name, _ in first}
        self._differing = {name: at for name, at in self._replicated.items() if name in names}
        self._absent = sorted(not_on_all_ranks - self.tensors.keys())
        for name, offsets in self._differing.items():
            if (name, offsets) in first and first[name, offsets] != own[name, offsets]:
                self._pieces[per_rank_tensor_key(collective.rank, name)] = self.tensors[name]
        return per_rank

    def make_save_plan(self, rank: int) -> SavePlan:
        """Return this rank's torch `SavePlan`, and add its per-rank state to `self.tensors`."""
        entry = {
            "parts": self._piece_names,
            "random": self._random,
            "differing": self._differing,
            "absent": self._absent,
        }
        pieces = {**self._pieces, f"rank-{rank}": pickle_to_tensor(entry)}
        self.tensors |= pieces
        items = self._plan.items + create_default_local_save_plan(pieces, True).items
        paths = {item.index.fqn: (item.index.fqn,) for item in items}
        return dataclasses.replace(self._plan, items=items, planner_data=paths)
