"""Gives a wrapped model the interface of torch's DistributedDataParallel.

Files from `torch.save(model)` name `ReplicatedModel` and `_accept_plain_names` in this module, and
the attribute `parallelism`, so those names must stay.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ezpz import torch_private
from ezpz.distributed.model_tensors import reduce_ex_as_original_class, view_as_original_class
from ezpz.distributed.wrap.gradient_reducer import BUCKET_BYTES
from ezpz.log import get_logger

logger = get_logger(__name__)


class ReplicatedModel(torch_private.DdpWithoutStaticGraph, DistributedDataParallel):
    """A DistributedDataParallel that averages gradients with ezpz's hooks, not DDP's C++ reducer.

    An attribute that it lacks is looked up on the wrapped module.
    """

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        self.process_group = group
        self.device, self.device_type = device, device.type
        self.device_ids = None if device.type == "cpu" else [device.index]
        self.bucket_bytes_cap = BUCKET_BYTES  # torch.compile splits its graphs by this.
        self.require_backward_grad_sync = True
        self.parallelism: Any = None
        """The model's `DataParallelManager`. A copy of this wrapper has none."""
        torch_private.add_load_state_dict_pre_hook(self, _accept_plain_names)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and (args or kwargs):
            args, kwargs = torch_private.inputs_to_device(args, kwargs, self.device)
        output = None
        try:
            self._enter()
            with torch_private.inside_ddp_forward(self):
                output = self.module(*args, **kwargs)
        finally:
            self._leave(output)
        return output

    @torch_private.disable_dynamo
    def _enter(self) -> None:
        if self.parallelism:
            if torch.is_grad_enabled():
                self.parallelism.reducer.is_deferring = not self.require_backward_grad_sync
            self.parallelism.enter_forward(self.module, 0, self.require_backward_grad_sync)

    @torch_private.disable_dynamo
    def _leave(self, output: Any) -> None:
        if not self.parallelism:
            return
        self.parallelism.leave_forward()
        reducer = self.parallelism.reducer
        # A reentrant checkpoint runs backward passes of its own, which must count as one.
        for leaf in torch_private.pytree.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: reducer.schedule.enter_backward(reducer))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients add up on each rank, until a backward pass outside this block."""
        was_syncing, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = was_syncing
            if self.parallelism:
                self.parallelism.reducer.is_deferring = not was_syncing

    def train(self, mode: bool = True) -> Any:
        """Set training or evaluation mode, as for any module."""
        return nn.Module.train(self, mode)

    def __getattr__(self, name: str) -> Any:
        if name in torch_private.DDP_REDUCER_ATTRIBUTES and vars(self).get("parallelism"):
            return getattr(self._use_torchs_reducer(), name)
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**nn.Module.__getstate__(self), "parallelism": None, "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """Turn into a plain DistributedDataParallel, and register a communication hook on it."""
        self._use_torchs_reducer().register_comm_hook(state, hook)

    def join_hook(self, **options: Any) -> Any:
        """Turn into a plain DistributedDataParallel, and return its hook for uneven inputs."""
        return self._use_torchs_reducer().join_hook(**options)

    def _use_torchs_reducer(self) -> DistributedDataParallel:
        """Become torch's own DistributedDataParallel, for what only its reducer can do."""
        logger.info("This program uses torch's own DDP reducer, so torch's rules apply to it.")
        self.parallelism.remove_hooks()
        module, group, device_ids = self.module, self.process_group, self.device_ids
        vars(self).clear()
        self.__class__ = DistributedDataParallel  # type: ignore[assignment]
        DistributedDataParallel.__init__(self, module, device_ids, process_group=group)
        return self


def _accept_plain_names(state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load a file of the model itself, which `strict=False` would otherwise skip in silence."""
    names = [name for name in state if name.startswith(prefix)]
    if not any(name.startswith(f"{prefix}module.") for name in names):
        for name in names:
            state[f"{prefix}module.{name.removeprefix(prefix)}"] = state.pop(name)


def add_ddp_interface(model: nn.Module) -> None:
    """Give DDP's `.module` and `no_sync()` to a model outside DDP, unless it has such names."""
    if not hasattr(model, "_ezpz_plain_class"):
        missing = tuple(name for name in ("module", "no_sync") if not hasattr(model, name))
        model.__class__ = _subclass(type(model), missing)  # type: ignore[arg-type]


@functools.cache
def _subclass(plain: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    # `.module` is not the model itself: libraries unwrap with `while hasattr(model, "module")`.
    members = {"module": property(view_as_original_class), "no_sync": _no_sync}
    namespace = {
        **{name: members[name] for name in names},
        "_ezpz_plain_class": plain,
        "__module__": plain.__module__,
        "__reduce_ex__": reduce_ex_as_original_class,
        "__jit_unused_properties__": [*getattr(plain, "__jit_unused_properties__", ()), "module"],
    }
    return type(plain.__name__, (plain,), namespace)


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """Let gradients add up on each rank, until a backward pass outside this block."""
    set_sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    set_sync(False)
    try:
        yield
    finally:
        set_sync(True)
