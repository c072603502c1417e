"""What one rank has to write, in a form that needs neither the model nor a process group."""

import dataclasses
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import own_state
from ezpz.checkpoint.own_state import Tensors
from ezpz.distributed.devices import GPU_TYPES, synchronize
from ezpz.distributed.seeds import random_state

# Kept for the next save: fresh memory takes longer to touch than to fill.
_buffers: dict[tuple[str, str], torch.Tensor] = {}


class Snapshot:
    def __init__(self, shared: Tensors, own: Mapping[str, object]) -> None:
        self._plan = create_default_local_save_plan(shared, is_coordinator=True)
        self.tensors = {
            name: tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensor in shared.items()
        }
        self._own = {label: own_state.split(state) for label, state in own.items()}
        self._random = random_state()

    @torch.no_grad()
    def copy_to_host(self) -> None:
        """After this, training may change the tensors."""
        earlier = dict(_buffers)
        _buffers.clear()
        devices = set()
        for label, tensors in {"": self.tensors, **self._own}.items():
            for name, tensor in tensors.items():
                is_on_gpu = tensor.device.type in GPU_TYPES
                buffer = earlier.pop((label, name), None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty(
                        tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_on_gpu
                    )
                tensors[name] = _buffers[label, name] = buffer.copy_(tensor, non_blocking=is_on_gpu)
                devices.add(tensor.device)
        for device in devices:
            synchronize(device)

    def plan(self, rank: int) -> SavePlan:
        """Return what this rank could write. `tensors` then has all of it."""
        names, pieces = own_state.name_pieces(self._own)
        pieces[f"rank-{rank}"] = own_state.to_bytes({"parts": names, "random": self._random})
        self.tensors |= pieces
        items = self._plan.items + create_default_local_save_plan(pieces, True).items
        paths = {item.index.fqn: (item.index.fqn,) for item in items}
        return dataclasses.replace(self._plan, items=items, planner_data=paths)
