"""Makes a sharded Hugging Face model's own `save_pretrained` method write whole weights."""

import functools
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

import ezpz
from ezpz.distributed.wrap.saving import skip_state_dict_gathering


def gather_in_save_pretrained(sharded: nn.Module) -> None:
    """Make the `save_pretrained` method of a sharded model, or of its parts, gather the weights."""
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
