"""Makes FSDP1's usual way of saving, a `state_dict_type` block, either safe or an error."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from ezpz.common.errors import EzpzError
from ezpz.torch_private import decorate_fsdp1_state_dict_type

_wrapped_without_fsdp1 = weakref.WeakSet[nn.Module]()


class Fsdp1(FullyShardedDataParallel):
    """torch's FSDP1, whose ranks leave a `state_dict_type` block together if they saved in it.

    Programs save on rank 0 inside that block and load on all ranks after it, with no barrier.
    """

    took_state_dict = False

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state dict, and make the open `state_dict_type` block end in a barrier."""
        self.took_state_dict = True
        return super().state_dict(*args, **kwargs)


def refuse_state_dict_type(model: nn.Module) -> None:
    """Make FSDP1's `state_dict_type` block an error on a model, where it would gather nothing."""
    _wrapped_without_fsdp1.add(model)


def _guarded(state_dict_type: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(state_dict_type)
    @contextlib.contextmanager
    def guarded(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
        parts = list(module.modules())
        # By their attributes, which a model shares with its `.module`.
        refused = {id(vars(model)) for model in _wrapped_without_fsdp1}
        has_fsdp1 = any(isinstance(part, FullyShardedDataParallel) for part in parts)
        if not has_fsdp1 and any(id(vars(part)) in refused for part in parts):
            raise EzpzError(
                "state_dict_type is FSDP1's, which wrap_model does not use; save with "
                "ezpz.save_checkpoint, or wrap with ezpz.wrap_model_for_fsdp"
            )
        models = [part for part in parts if isinstance(part, Fsdp1)]
        for model in models:
            model.took_state_dict = False
        with state_dict_type(module, *args, **kwargs):
            yield
        for model in models:
            if model.took_state_dict:
                dist.barrier(model.process_group)

    return guarded


decorate_fsdp1_state_dict_type(_guarded)
