"""Turns the usual ways to save a model that cannot work here into errors that say what does."""

import collections
import functools
import sys
import traceback
from typing import Any

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.distributed.fsdp import FullyShardedDataParallel

from ezpz.distributed.wrap.saving import state_dicts_for_names_only
from ezpz.errors import EzpzError


class _Registry(collections.OrderedDict[str, Any]):
    """FSDP1 looks into a module's registry as its `state_dict_type` block begins."""

    def __contains__(self, key: object) -> bool:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_qualname == "FullyShardedDataParallel.state_dict_type":
                modules = frame.f_locals["module"].modules()
                if not any(isinstance(module, FullyShardedDataParallel) for module in modules):
                    raise EzpzError(
                        "state_dict_type is FSDP1's, which wrap_model does not use; save with "
                        "ezpz.save_checkpoint, or wrap with ezpz.wrap_model_for_fsdp"
                    )
        return super().__contains__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (list(self.items()),)


def refuse_state_dict_type(model: nn.Module) -> None:
    vars(model)[REGISTRY_KEY] = _Registry(vars(model).get(REGISTRY_KEY, {}))


def refuse_save_pretrained(sharded: nn.Module) -> None:
    for module in sharded.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_save_if_gathered, module)


def _save_if_gathered(model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise EzpzError(
            "this model is sharded, so its own save_pretrained lacks the other ranks' weights; "
            "call ezpz.save_pretrained(model, directory) on every rank"
        )
    with state_dicts_for_names_only():
        return type(model).save_pretrained(model, *args, **kwargs)
