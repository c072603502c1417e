"""A stand-in for torch's XCCL, which needs an Intel GPU: the backend "oneccl", on CPU tensors.

The collectives, the transports and the log are those of the real oneCCL.
"""

import ctypes

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


class OneCcl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.library = ctypes.CDLL("/env/libcollectives.so")
        address = ctypes.create_string_buffer(
            ctypes.c_int.in_dll(self.library, "ADDRESS_BYTES").value
        )
        if rank == 0:
            self.library.listen_at(address)
            store.set("address", address.raw)
        self.library.join(rank, size, store.get("address"))

    def call(self, name, tensors, count, *more):
        """oneCCL gets float32 copies, of which the last holds the result."""
        copies = [tensor.float().contiguous() for tensor in tensors]
        pointers = [ctypes.c_void_p(copy.data_ptr()) for copy in copies]
        getattr(self.library, name)(*pointers, ctypes.c_size_t(count), *more)
        tensors[-1].copy_(copies[-1])
        (future := torch.futures.Future()).set_result(tensors[-1:])
        return _create_work_from_future(future)

    def allreduce(self, tensors, options=None):
        return self.call("all_reduce", tensors, tensors[0].numel())

    def broadcast(self, tensors, options):
        return self.call("broadcast", tensors, tensors[0].numel(), options.rootRank)

    def all_gather_single(self, whole, own, options=None):
        return self.call("all_gather", [own, whole], own.numel())

    def reduce_scatter_single(self, own, whole, options=None):
        return self.call("reduce_scatter", [whole, own], own.numel())

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def getBackendName(self):
        return "oneccl"


dist.Backend.register_backend("oneccl", OneCcl, devices=["cpu"])
