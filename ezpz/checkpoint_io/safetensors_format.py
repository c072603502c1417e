"""Reads and writes the safetensors format, a tensor or a slice at a time.

The library does not serve. It either maps whole files, which is slow on parallel file systems, or
with `backend="pread"` reads a whole tensor to give a slice. And it writes only from memory.
"""

import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ezpz.common.errors import EzpzError
from ezpz.common.text import JSON_LIMIT, open_bytes, parse_json, too_large_error

_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorLayout(NamedTuple):
    """A stored tensor's shape and type."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def read_safetensors_header(path: Path) -> dict[str, tuple[TensorLayout, int]]:
    """Return the shape, dtype and byte offset of each tensor in a safetensors file."""
    remedy = "download or copy it again"
    with open_bytes(path) as file:
        start = file.read(_LENGTH.size).ljust(_LENGTH.size, b"\xff")
        (length,) = _LENGTH.unpack(start)
        if start == b"version ":
            raise EzpzError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        try:
            if length > JSON_LIMIT:
                raise too_large_error("its header", JSON_LIMIT)
            header = parse_json(file.read(length), "its header")
            header.pop("__metadata__", None)
            tensors = {
                name: (
                    _layout(path, name, entry),
                    _LENGTH.size + length + int(entry["data_offsets"][0]),
                )
                for name, entry in header.items()
            }
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            cause = str(error).partition("; ")[0]
            raise EzpzError(f"{path} cannot be read as safetensors ({cause}); {remedy}") from None
    size = path.stat().st_size
    if any(offset + layout.nbytes > size for layout, offset in tensors.values()):
        raise EzpzError(f"{path} is cut short; {remedy}")
    return tensors


def _layout(path: Path, name: str, entry: Mapping[str, Any]) -> TensorLayout:
    shape, code = tuple(map(int, entry["shape"])), entry["dtype"]
    if code not in _DTYPES:
        raise EzpzError(f"{name} is {code} in {path}, a type that torch lacks; use other weights")
    if code == "F4":  # The file counts values, and torch counts pairs of them.
        shape = (*shape[:-1], shape[-1] // 2)
    return TensorLayout(shape, _DTYPES[code])


def read_tensor_slice(
    file: BinaryIO, layout: TensorLayout, offset: int, slices: tuple[slice, ...]
) -> torch.Tensor:
    """Return `tensor[slices]` of the tensor at `offset` in a file, reading only those rows."""
    if slices:
        row = TensorLayout(layout.shape[1:], layout.dtype)
        offset += slices[0].start * row.nbytes
        layout = TensorLayout((slices[0].stop - slices[0].start, *row.shape), layout.dtype)
    data = torch.empty(layout.nbytes, dtype=torch.uint8, device="cpu")
    file.seek(offset)
    if file.readinto(data.numpy()) != layout.nbytes:  # type: ignore[attr-defined]
        raise EzpzError(f"{file.name} was cut short while it was read; copy it again")
    tensor = data.view(layout.dtype).view(layout.shape)
    return tensor[(slice(None), *slices[1:])] if slices else tensor


def write_safetensors(
    path: Path, layouts: Mapping[str, TensorLayout], get: Callable[[str], torch.Tensor]
) -> None:
    """Write a safetensors file, calling `get(name)` for one tensor at a time."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    # The widest types first, so that every tensor is aligned.
    names = sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, dtype = layouts[name]
        if dtype not in codes:
            raise EzpzError(f"safetensors cannot hold {name}, which is {dtype}; export a .pt file")
        if codes[dtype] == "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        start, end = end, end + layouts[name].nbytes
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for name in names:
            if layouts[name].nbytes:
                file.write(get(name).flatten().view(torch.uint8).numpy().data)
