"""Keeps the parameters from before sharding usable, as FSDP2 replaces each with a new object."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ezpz.distributed.wrap.sharded_tensor import map_tensors
from ezpz.torch_private import copy_gradient_hooks


class _ReplacedParameter(nn.Parameter):
    """A parameter from before sharding, which an optimizer or a list may still hold."""

    _find: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__hash__":
            return id(args[0])
        return func(*map_tensors(_current, args), **map_tensors(_current, kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._find(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._find().__reduce_ex__(protocol)


def _current(tensor: Any) -> Any:
    return tensor._find() if type(tensor) is _ReplacedParameter else tensor


def redirect_replaced_parameter(old: Any, new: Any, find: Callable[[], torch.Tensor]) -> None:
    """Free a parameter that sharding has replaced, and have it act as what `find` returns."""
    vars(new).update(vars(old))
    copy_gradient_hooks(old, new)
    if type(old) is nn.Parameter:
        old.grad, old.data = None, old.new_empty(0)
        old.__class__ = _ReplacedParameter
        vars(old)["_find"] = find


def point_optimizer_at_sharded_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer that was made before sharding the model's present parameters."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if type(old) is _ReplacedParameter:
                new = group["params"][index] = old._find()
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
