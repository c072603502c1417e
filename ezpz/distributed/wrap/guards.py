"""Other libraries' ways to save a model: Hugging Face's is made right, and FSDP1's is refused."""

import collections
import functools
import sys
import traceback
from typing import Any

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import ezpz
from ezpz.common.errors import EzpzError
from ezpz.distributed.wrap.saving import skip_state_dict_gathering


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


def gather_for_save_pretrained(sharded: nn.Module) -> None:
    """Make a Hugging Face model's own `save_pretrained` write whole weights."""
    for module in sharded.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_save_pretrained, module)


def _save_pretrained(model: Any, save_directory: Any, **options: Any) -> Any:
    if options.get("state_dict") is None:
        options["state_dict"] = state = model.state_dict()
        if any(isinstance(value, DTensor) for value in state.values()):  # All ranks are here.
            del options["state_dict"]
            return ezpz.save_pretrained(model, save_directory, **options)
    with skip_state_dict_gathering():
        return type(model).save_pretrained(model, save_directory, **options)
