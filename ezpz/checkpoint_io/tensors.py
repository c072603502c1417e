"""The values of any kind of tensor: whether they are finite, their hash, and making them NaN."""

import collections
import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io.checksums import xxh3_64

Tensors = dict[str, torch.Tensor]

NAN_FILLED_MESSAGE = (
    "The half-loaded tensors are now NaN, so load or initialise them again before any use"
)


def inner_tensors(tensor: Any) -> Tensors:
    """Return what a wrapper subclass, such as a quantised tensor, consists of, by attribute."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def _plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(tensor, DTensor):
        yield from _plain_tensors(tensor._local_tensor)
    elif inner := inner_tensors(tensor):
        for each in inner.values():
            yield from _plain_tensors(each)
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif not tensor.is_meta:
        yield tensor.int_repr() if tensor.is_quantized else tensor.detach().resolve_conj()


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """Return a hash of this rank's values, which is the same on any device."""
    found = (xxh3_64 or hashlib.sha256)()
    for plain in _plain_tensors(tensor):
        found.update(f"{plain.dtype} {tuple(plain.shape)}".encode())
        if plain.numel():
            # `flatten` would leave the stride of a single element as it is.
            flat = plain.cpu().contiguous().as_strided((plain.numel(),), (1,))
            found.update(flat.view(torch.uint8).numpy().data)
    return bytes(found.digest())


def _can_hold_nan(plain: torch.Tensor) -> bool:
    return plain.is_floating_point() and plain.dtype != torch.float4_e2m1fn_x2


@torch.inference_mode()
def fill_with_nan(tensors: Iterable[torch.Tensor]) -> None:
    """Mark what was half loaded, so that a program cannot train on it, or save it, unawares."""
    for tensor in tensors:
        for plain in _plain_tensors(tensor):
            if plain.is_complex() or _can_hold_nan(plain):
                plain.fill_(torch.nan)


def find_nonfinite_tensors(
    tensors: Mapping[str, torch.Tensor], may_be_infinite: Container[str]
) -> list[str]:
    """Return the names of those that hold a NaN, or an infinity that they may not hold."""
    flags = collections.defaultdict(list)
    for name, tensor in tensors.items():
        for plain in _plain_tensors(tensor):
            plain = torch.view_as_real(plain) if plain.is_complex() else plain
            if _can_hold_nan(plain) and plain.numel():
                # These pass a NaN on, and unlike `isfinite` need no memory of the tensor's size.
                ends = torch.stack(torch.aminmax(plain.float() if plain.itemsize == 1 else plain))
                is_bad = ends.isnan() if name in may_be_infinite else ~ends.isfinite()
                flags[plain.device].append((name, is_bad))
    bad = set()
    for pairs in flags.values():  # One wait for each device.
        answers = torch.stack([is_bad for _, is_bad in pairs]).any(1).tolist()
        bad |= {name for (name, _), answer in zip(pairs, answers, strict=True) if answer}
    return [name for name in tensors if name in bad]
