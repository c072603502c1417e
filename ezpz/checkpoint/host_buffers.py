"""Host memory into which a rank copies its tensors, so that training can go on meanwhile."""

import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Sequence

import torch

_ALIGNMENT = 64


class HostBuffers:
    """A CPU tensor of the shape and type of each given one, all in one block of memory.

    The block is pinned if one of them is on a CUDA or ROCm GPU, which then copies faster.
    `pin_memory=True` would round each tensor up to a power of two, and never give it back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = [math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        is_pinned = any(tensor.is_cuda for tensor in tensors)
        # Shared, since a fork, as for a DataLoader's workers, copies private pages that are pinned.
        block = mmap.mmap(-1, sum(sizes) or 1, mmap.MAP_SHARED if is_pinned else mmap.MAP_PRIVATE)
        if is_pinned:
            self._pin(torch.frombuffer(block, dtype=torch.uint8))
        offsets = itertools.accumulate(sizes, initial=0)
        self.tensors = list(map(functools.partial(_tensor_at, block), offsets, tensors))

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return whether these buffers have the shapes and types of the tensors."""
        return [(t.shape, t.dtype) for t in tensors] == [(t.shape, t.dtype) for t in self.tensors]

    def _pin(self, memory: torch.Tensor) -> None:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        unpin = weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
        unpin.atexit = False  # Unpinning would wait for a GPU that may be stuck in a collective.


def _tensor_at(block: mmap.mmap, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor with a storage of exactly its size, since torch's writer copies any other."""
    if not like.numel():
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    flat = torch.frombuffer(block, dtype=like.dtype, count=like.numel(), offset=offset)
    return flat.view(like.shape)
