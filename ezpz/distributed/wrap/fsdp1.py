"""FSDP1, made safe for the usual way of saving it."""

import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel


class Fsdp1(FullyShardedDataParallel):
    """The ranks leave a `state_dict_type` block together, if they took a state dict in it.

    Programs save on rank 0 inside that block and load on all ranks after it, with no barrier.
    """

    _took_state_dict = False

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._took_state_dict = True
        return super().state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The block restores this attribute as it ends.
        if name == "_state_dict_type" and self._took_state_dict:
            self._took_state_dict = False
            if sys.exception() is None:
                dist.barrier(self.process_group)
