"""Converts tensors, arrays and settings into plain Python values, without importing torch."""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ezpz.common.secrets import redact_settings, secrets_of_this_process


def grab_tensor(x: Any) -> Any:
    """Convert a tensor, or a list of them, to NumPy. For a DTensor, every rank must call this."""
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach()
        x = (x.full_tensor() if hasattr(x, "full_tensor") else x).cpu()
        has_no_numpy_type = x.is_floating_point() and x.element_size() < 4
        return (x.float() if has_no_numpy_type else x).numpy()
    if isinstance(x, list | tuple):
        return np.array([grab_tensor(item) for item in x])
    return x


def tensors_to_cpu(value: Any) -> Any:
    """Return a nested value with its tensors on the CPU, waiting only once for each device.

    A DTensor is gathered, which is a collective.
    """
    if (torch := sys.modules.get("torch")) is None:
        return value
    by_device = collections.defaultdict(list)

    def prepare(tensor: Any) -> Any:
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if tensor.device.type != "cpu" and tensor.numel():
            by_device[tensor.device].append(tensor)
        return tensor

    value = _map_tensors(prepare, value, torch.Tensor)
    copies = {}
    for tensors in by_device.values():
        # As bytes, which keeps each value's type. That needs a stride of 1, which neither
        # `contiguous()` nor a plain `clone()` gives to a tensor of one element.
        packed = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
        pieces = [tensor.flatten().view(torch.uint8) for tensor in packed]
        arrived = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
        for tensor, piece in zip(tensors, arrived, strict=True):
            copies[id(tensor)] = piece.clone().view(tensor.dtype).view(tensor.shape)
    return _map_tensors(lambda tensor: copies.get(id(tensor), tensor), value, torch.Tensor)


def has_dtensor(value: Any) -> bool:
    """Return whether a value, or anything nested in it, is a DTensor."""
    found: list[Any] = []
    if module := sys.modules.get("torch.distributed.tensor"):
        _map_tensors(found.append, value, module.DTensor)
    return bool(found)


def _map_tensors(function: Callable[[Any], Any], value: Any, tensor_type: type) -> Any:
    if isinstance(value, tensor_type):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(function, item, tensor_type) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item, tensor_type) for item in value)
    return value


def to_metric_value(value: Any) -> Any:
    """Return a logged value as a number, a string, None, or a new array of numbers."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    try:
        array = np.array(grab_tensor(value))
    except ValueError:  # Ragged.
        return str(_with_all_digits(value))
    if array.dtype.kind not in "fiub":
        return str(_with_all_digits(value))
    if array.size == 1 and (array.ndim == 0 or hasattr(value, "detach")):
        return float(array.item()) if array.dtype.kind == "f" else array.item()
    return array


def _with_all_digits(value: Any) -> Any:
    """Turn arrays into lists, since an array's text rounds and leaves out numbers."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_all_digits, value))
    return value.tolist() if hasattr(value, "tolist") else value


def flatten_dict(mapping: Mapping[Any, Any], separator: str) -> dict[str, Any]:
    """Flatten nested dicts into one, joining their keys with `separator`."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{k}": v for k, v in flatten_dict(value, separator).items()}
        else:
            flat[str(key)] = value
    return flat


def to_config_dict(config: Any) -> dict[str, Any] | None:
    """Return any object that holds settings as a dict, with its secrets hidden."""
    plain = to_json_value(config)
    if isinstance(plain, str) and hasattr(config, "__dict__"):
        plain = to_json_value({k: v for k, v in vars(config).items() if not k.startswith("_")})
    plain = redact_settings(plain, secrets_of_this_process())
    return plain if plain is None or isinstance(plain, dict) else {"value": plain}


def to_json_value(value: Any) -> Any:
    """Convert a value to types that JSON can hold. A sharded tensor is only described."""
    if hasattr(type(value), "full_tensor"):
        is_whole = all(placement.is_replicate() for placement in value.placements)
        value = value.to_local() if is_whole else f"a sharded tensor of {tuple(value.shape)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif type(value).__name__ in ("Namespace", "SimpleNamespace"):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    plain = str(value) if isinstance(value, enum.Enum) else to_metric_value(value)
    return plain.tolist() if isinstance(plain, np.ndarray) else plain
