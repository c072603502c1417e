"""What one rank has to write, in a form that needs neither the model nor a process group."""

import dataclasses
import mmap
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import rank_state, replicas
from ezpz.checkpoint.collective_step import CollectiveStep
from ezpz.checkpoint.replicas import pipeline_stage
from ezpz.checkpoint_io.tensors import Tensors, inner_tensors, tensor_digest
from ezpz.distributed.devices import synchronize
from ezpz.distributed.seeds import get_random_state

# MERGED ezpz.checkpoint.host_memory
# The host memory that a background save copies its tensors into.

_ALIGNMENT = 64


class HostBuffers:
    """A CPU tensor of the shape and type of each given one, all in one block of memory.

    The block is pinned if one of them is on a CUDA or ROCm GPU, which then copies faster.
    `pin_memory=True` would round each tensor up to a power of two, and never give it back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        # Shared, since a fork, as for a DataLoader's workers, copies private pages that are pinned.
        is_pinned = any(tensor.is_cuda for tensor in tensors)
        block = mmap.mmap(-1, sum(sizes) or 1, mmap.MAP_SHARED if is_pinned else mmap.MAP_PRIVATE)
        if is_pinned:
            _pin(torch.frombuffer(block, dtype=torch.uint8), while_alive=self)
        self.tensors = []
        offset = 0
        for tensor, size in zip(tensors, sizes, strict=True):
            self.tensors.append(_tensor_at(block, offset, like=tensor))
            offset += size

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        return [(t.shape, t.dtype) for t in tensors] == [(t.shape, t.dtype) for t in self.tensors]


def _tensor_at(block: mmap.mmap, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Each gets a storage of its own size, since torch's writer first copies any other."""
    if not like.numel():
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    flat = torch.frombuffer(block, dtype=like.dtype, count=like.numel(), offset=offset)
    return flat.view(like.shape)


def _pin(memory: torch.Tensor, while_alive: object) -> None:
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    unpin = weakref.finalize(while_alive, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
    unpin.atexit = False  # It would wait for a GPU that may be stuck in a collective.


# MERGED ezpz.checkpoint.snapshot
# What one rank has to write, in a form that needs neither the model nor a process group.

# Kept for the next save: fresh memory takes longer to touch than to fill.
_buffers: HostBuffers | None = None


class StateSnapshot:
    def __init__(
        self, shared: Tensors, own: Mapping[str, object], ranks: int, broadcast: set[str]
    ) -> None:
        """`broadcast` names the tensors that the model itself replaces with rank 0's."""
        self._plan = create_default_local_save_plan(shared, is_coordinator=True)
        self.tensors = {
            name: tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensor in shared.items()
        }
        self._own = {label: rank_state.split_into_pieces(state) for label, state in own.items()}
        self._random = get_random_state()
        self._stage = pipeline_stage()
        self._fingerprints = {
            k: rank_state.state_fingerprint(v) for k, v in own.items() if ranks > 1
        }
        self._replicated = {
            name: replicas.shard_offsets(tensor)
            for name, tensor in shared.items()
            if replicas.has_replicas(tensor, ranks)
        }
        self._interchangeable = broadcast | {
            name for name, tensor in shared.items() if replicas.has_declared_replicas(tensor, ranks)
        }

    @torch.no_grad()
    def copy_to_host(self) -> None:
        """After this, training may change the tensors."""
        global _buffers
        groups = self.tensors, *self._own.values()
        # A pickle is a copy already, and has another size each time.
        places = [(group, name) for group in groups for name in group if name != rank_state.PICKLED]
        # A subclass, such as a quantised weight, would lose its form in a plain buffer.
        for name, tensor in self.tensors.items():
            if inner_tensors(tensor):
                self.tensors[name] = tensor.clone() if tensor.is_cpu else tensor.cpu()
        places = [(group, name) for group, name in places if not inner_tensors(group[name])]
        tensors = [group[name] for group, name in places]
        if not (_buffers and _buffers.fit(tensors)):
            _buffers = None  # So that the old and the new are never held together.
            _buffers = HostBuffers(tensors)
        for (group, name), buffer in zip(places, _buffers.tensors, strict=True):
            group[name] = buffer.copy_(group[name], non_blocking=group[name].is_cuda)
        for device in {tensor.device for tensor in tensors}:
            synchronize(device)

    def find_differences(self, together: CollectiveStep) -> list[str]:
        """Return the tensors and objects that are each rank's own. All call it, before `plan`."""

        def digests() -> dict[replicas.ShardKey, bytes]:
            self._piece_names, self._pieces = rank_state.name_pieces_by_content(self._own)
            found = {key: tensor_digest(self.tensors[key[0]]) for key in self._replicated.items()}
            for label, fingerprint in self._fingerprints.items():
                large = [name for path, name in self._piece_names[label].items() if path]
                # Stages hold different objects, so each is compared with its own kind.
                found[label, (self._stage,)] = fingerprint + "".join(large).encode()
            return found

        own, (first, per_rank, uneven) = replicas.compare_replicas(
            together, digests, self._interchangeable
        )
        names = {name for name, _ in first}
        self._differing = {name: at for name, at in self._replicated.items() if name in names}
        self._absent = sorted(uneven - self.tensors.keys())
        for name, at in self._differing.items():
            if (name, at) in first and first[name, at] != own[name, at]:
                self._pieces[replicas.per_rank_key(together.rank, name)] = self.tensors[name]
        return per_rank

    def plan(self, rank: int) -> SavePlan:
        """Return what this rank could write. `tensors` then has all of it."""
        entry = {
            "parts": self._piece_names,
            "random": self._random,
            "differing": self._differing,
            "absent": self._absent,
        }
        pieces = {**self._pieces, f"rank-{rank}": rank_state.pickle_to_tensor(entry)}
        self.tensors |= pieces
        items = self._plan.items + create_default_local_save_plan(pieces, True).items
        paths = {item.index.fqn: (item.index.fqn,) for item in items}
        return dataclasses.replace(self._plan, items=items, planner_data=paths)
