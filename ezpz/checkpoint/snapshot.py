"""What one rank has to save, in a form that needs neither the model nor a process group."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import rank_state, replicas
from ezpz.checkpoint.host_buffers import HostBuffers
from ezpz.checkpoint.planning import PieceOwner, RankPlanner, SavePlan, SaveSummary
from ezpz.checkpoint_io.data_files import dtype_name
from ezpz.checkpoint_io.reader import per_rank_tensor_key
from ezpz.checkpoint_io.shards import LocalShard, is_partial
from ezpz.checkpoint_io.tensors import (
    Tensors,
    pickle_to_tensor,
    subclass_inner_tensors,
    tensor_digest,
)
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.devices import synchronize
from ezpz.distributed.seeds import get_random_state
from ezpz.torch_private import local_tensor

# Kept for the next save: fresh memory takes longer to touch than to fill.
_buffers: HostBuffers | None = None


class StateSnapshot:
    """One rank's tensors and pickled state at the moment when a checkpoint is saved.

    `shared` has the tensors that can be split anew, `shards` what this rank holds of them, and
    `own` each object's other state, to pickle. `broadcast` names the buffers that DDP overwrites
    with rank 0's.
    """

    planner: RankPlanner

    def __init__(
        self,
        shared: Tensors,
        shards: Mapping[str, LocalShard],
        own: Mapping[str, object],
        ranks: int,
        broadcast: set[str],
    ) -> None:
        self._shards = shards
        self.tensors = {name: _local_values(shared[name], shards[name]) for name in shards}
        self._own = {k: rank_state.split_off_large_tensors(v) for k, v in own.items()}
        self._random = get_random_state()
        self._stage = replicas.pipeline_stage()
        compared = own if ranks > 1 else {}
        self._hashes = {k: rank_state.hash_without_large_tensors(v) for k, v in compared.items()}
        self._replicated = [name for name in shards if replicas.has_replicas(shared[name], ranks)]
        self._partial = {name for name in shards if is_partial(shared[name])}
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

    def plan(self, collective: AllRanksRunner) -> SavePlan:
        """Compare the ranks' state and decide who writes what. All ranks call this."""

        def summarise() -> SaveSummary:
            self._piece_names, self._pieces = rank_state.name_tensors_by_hash(self._own)
            digests = {name: tensor_digest(self.tensors[name]) for name in self._replicated}
            for name in self._partial:  # Even equal terms of a sum belong to their ranks.
                digests[name] += str(collective.rank).encode()
            self.planner = RankPlanner(collective.rank, collective.size, self._shards, digests)
            objects = {}
            for label, fingerprint in self._hashes.items():
                large = [name for path, name in self._piece_names[label].items() if path]
                # Stages hold different objects, so each is compared with its own kind.
                objects[label, self._stage] = fingerprint + "".join(large).encode()
            return self.planner.summarise(self._interchangeable, objects, self._large_pieces())

        plan = collective.run_and_reduce(
            summarise, SaveSummary.merge, lambda summary: self.planner.decide(summary)
        )
        self._written_sums: set[int] = set()
        if plan.differing:
            self._written_sums = collective.run_and_reduce(
                lambda: self.planner.written_sums(plan), operator.or_, lambda sums: sums
            )
        return plan

    def _large_pieces(self) -> list[str]:
        return [name for name, x in self._pieces.items() if x.nbytes >= rank_state.LARGE_BYTES]

    def file_contents(self, plan: SavePlan, rank: int) -> list[list[tuple[Any, torch.Tensor]]]:
        """Return the tables of this rank's data file, for `write_data_file`."""
        shared = [(n, self.tensors[name]) for name, n in self.planner.shared_to_write(plan).items()]
        differing = self.planner.own_to_write(plan, self._written_sums)
        own = {f".{name}": self.tensors[name] for name in differing}
        # Pickles vary in length. In a table of their own, they leave the others alike on all ranks.
        pickles: Tensors = {}
        pickled = {names[rank_state.PICKLED_PIECE] for names in self._piece_names.values()}
        keys = {}
        for number, name in enumerate(self._large_pieces()):
            owner = plan.shared_pieces.get(name, PieceOwner(rank, number))
            keys[name] = per_rank_tensor_key(owner.rank, f"piece-{owner.number}")
            if owner.rank == rank:
                (pickles if name in pickled else own)[f".piece-{number}"] = self._pieces[name]
        pickles[""] = pickle_to_tensor(self._rank_entry(plan, keys))
        return [shared, _own_table(own), _own_table(pickles)]

    def _rank_entry(self, plan: SavePlan, keys: Mapping[str, str]) -> dict[str, Any]:
        """Return what is stored as `rank-N`, given the keys of the large pieces."""
        return {
            "parts": {
                label: {path: keys.get(name, name) for path, name in names.items()}
                for label, names in self._piece_names.items()
            },
            "pieces": {name: piece for name, piece in self._pieces.items() if name not in keys},
            "random": self._random,
            "differing": {
                name: None if shard.is_plain else (shard.box, name in self._partial)
                for name, shard in self._shards.items()
                if name in plan.differing
            },
            "absent": sorted(plan.not_on_all_ranks - self.tensors.keys()),
        }


def _local_values(tensor: torch.Tensor, shard: LocalShard) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    local = local_tensor(tensor).detach()
    return local if all(shard.tiling.shape) else local.new_empty(shard.tiling.shape)


def _own_table(tensors: Tensors) -> list[tuple[Any, torch.Tensor]]:
    return [((name, dtype_name(x.dtype), tuple(x.shape)), x) for name, x in tensors.items()]
