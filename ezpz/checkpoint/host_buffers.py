"""Host memory into which a rank copies its tensors, so that training can go on meanwhile."""

import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence

import torch

_ALIGNMENT = 64


class HostBuffers:
    """A CPU tensor of the shape and type of each given one, all in one block of memory.

    The block is pinned if one of them is on a CUDA or ROCm GPU, which then copies faster.
    `pin_memory=True` would round each tensor up to a power of two, and never give it back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = [aligned_size(tensor.nbytes) for tensor in tensors]
        is_pinned = any(tensor.is_cuda for tensor in tensors)
        # Shared, since a fork, as for a DataLoader's workers, copies private pages that are pinned.
        block = mmap.mmap(-1, sum(sizes) or 1, mmap.MAP_SHARED if is_pinned else mmap.MAP_PRIVATE)
        if is_pinned:
            pin_while_alive(self, block)
        places = zip(itertools.accumulate(sizes, initial=0), tensors, strict=False)
        self.tensors = [tensor_at(block, at, like.shape, like.dtype) for at, like in places]

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return whether these buffers have the shapes and types of the tensors."""
        return [(t.shape, t.dtype) for t in tensors] == [(t.shape, t.dtype) for t in self.tensors]


def aligned_size(size: int) -> int:
    """Round a tensor's bytes up, so that the next one in a block is aligned for any type."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def pin_while_alive(owner: object, block: mmap.mmap) -> Callable[[], object]:
    """Pin a block for CUDA or ROCm until `owner` is freed, or the returned function is called."""
    memory, runtime = torch.frombuffer(block, dtype=torch.uint8), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    unpin = weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
    unpin.atexit = False  # Unpinning would wait for a GPU that may be stuck in a collective.
    return unpin


def tensor_at(
    block: mmap.mmap, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Return a tensor with a storage of exactly its size, since torch's writer copies any other."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).view(shape)
