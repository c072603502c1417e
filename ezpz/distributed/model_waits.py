"""Marks where a DDP or FSDP2 model waits for other ranks, whoever wrapped it."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from ezpz.distributed.waits import waiting

_IN_FSDP_STATE = ("_pre_backward", "_root_post_backward_final_callback")
_IN_FSDP_GROUP = ("pre_forward", "post_backward")


class _Wait:
    """Stands in for one object's method. A copy of that object gets the plain method."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._method = getattr(owner, name)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, str]]:
        return getattr, (self._owner, self._name)

    # torch.compile would otherwise trace this frame, between those that it skips.
    @_disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with waiting:
            return self._method(*args, **kwargs)


def _mark(owner: object, *names: str) -> None:
    for name in names:
        if name not in vars(owner):
            setattr(owner, name, _Wait(owner, name))


def _around_ddps_wait(_: torch.Tensor) -> None:
    """DDP waits in a callback that it queues later than this one. Callbacks run in order."""
    engine = torch.autograd.Variable._execution_engine

    def begin() -> None:
        waiting.pause()
        engine.queue_callback(waiting.resume)

    engine.queue_callback(begin)


def _watch_ddp(model: DistributedDataParallel) -> None:
    # wrap_model's own reducer marks its waits itself.
    if "_sync_buffers" not in vars(model) and "parallelism" not in vars(model):
        _mark(model, "_sync_buffers")
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # A few, since any one may go unused.
        for parameter in trainable[:: max(1, len(trainable) // 4)]:
            parameter.register_post_accumulate_grad_hook(_around_ddps_wait)


def _watch_fsdp(module: Any) -> None:
    state = module._get_fsdp_state()
    _mark(state, *_IN_FSDP_STATE)
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        _mark(group, *_IN_FSDP_GROUP)


def watch_models() -> bool:
    """Look through the process's objects, and return whether there is such a model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (DistributedDataParallel, fsdp.FSDPModule) if fsdp else DistributedDataParallel
    # By type, since `isinstance` wakes lazy proxies.
    models = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    for model in models:
        if isinstance(model, DistributedDataParallel):
            _watch_ddp(model)
        else:
            _watch_fsdp(model)
    return bool(models)
