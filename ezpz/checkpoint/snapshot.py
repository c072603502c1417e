"""What one rank has to write, in a form that needs neither the model nor a process group."""

import dataclasses
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import own_state, replicas
from ezpz.checkpoint.host_memory import HostBuffers
from ezpz.checkpoint.stages import pipeline_stage
from ezpz.checkpoint.tensors import Tensors, digest, inner_tensors
from ezpz.checkpoint.together import Together
from ezpz.distributed.devices import synchronize
from ezpz.distributed.seeds import random_state

# Kept for the next save: fresh memory takes longer to touch than to fill.
_buffers: HostBuffers | None = None


class Snapshot:
    def __init__(
        self, shared: Tensors, own: Mapping[str, object], ranks: int, broadcast: set[str]
    ) -> None:
        """`broadcast` names the tensors that the model itself replaces with rank 0's."""
        self._plan = create_default_local_save_plan(shared, is_coordinator=True)
        self.tensors = {
            name: tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensor in shared.items()
        }
        self._own = {label: own_state.split(state) for label, state in own.items()}
        self._random = random_state()
        self._stage = pipeline_stage()
        self._fingerprints = {k: own_state.fingerprint(v) for k, v in own.items() if ranks > 1}
        self._replicated = {
            name: replicas.offsets_of(tensor)
            for name, tensor in shared.items()
            if replicas.has_replicas(tensor, ranks)
        }
        self._interchangeable = broadcast | {
            name for name, tensor in shared.items() if replicas.is_described_whole(tensor, ranks)
        }

    @torch.no_grad()
    def copy_to_host(self) -> None:
        """After this, training may change the tensors."""
        global _buffers
        groups = self.tensors, *self._own.values()
        # A pickle is a copy already, and has another size each time.
        places = [(group, name) for group in groups for name in group if name != own_state.PICKLED]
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

    def find_differences(self, together: Together) -> list[str]:
        """Return the tensors and objects that are each rank's own. All call it, before `plan`."""

        def digests() -> dict[replicas.Key, bytes]:
            self._piece_names, self._pieces = own_state.name_pieces(self._own)
            found = {key: digest(self.tensors[key[0]]) for key in self._replicated.items()}
            for label, fingerprint in self._fingerprints.items():
                large = [name for path, name in self._piece_names[label].items() if path]
                # Stages hold different objects, so each is compared with its own kind.
                found[label, (self._stage,)] = fingerprint + "".join(large).encode()
            return found

        own, (first, per_rank, uneven) = replicas.compare(together, digests, self._interchangeable)
        names = {name for name, _ in first}
        self._differing = {name: at for name, at in self._replicated.items() if name in names}
        self._absent = sorted(uneven - self.tensors.keys())
        for name, at in self._differing.items():
            if (name, at) in first and first[name, at] != own[name, at]:
                self._pieces[replicas.own_name(together.rank, name)] = self.tensors[name]
        return per_rank

    def plan(self, rank: int) -> SavePlan:
        """Return what this rank could write. `tensors` then has all of it."""
        entry = {
            "parts": self._piece_names,
            "random": self._random,
            "differing": self._differing,
            "absent": self._absent,
        }
        pieces = {**self._pieces, f"rank-{rank}": own_state.to_bytes(entry)}
        self.tensors |= pieces
        items = self._plan.items + create_default_local_save_plan(pieces, True).items
        paths = {item.index.fqn: (item.index.fqn,) for item in items}
        return dataclasses.replace(self._plan, items=items, planner_data=paths)
