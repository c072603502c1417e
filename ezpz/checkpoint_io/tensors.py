"""Inspects, hashes and pickles tensors of any kind: plain, sharded, sparse or quantised."""

import collections
import hashlib
import io
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io.checksums import xxh3_64
from ezpz.torch_private import local_shard_and_slices, local_tensor

Tensors = dict[str, torch.Tensor]

ShardOffsets = tuple[int, ...] | None

NAN_FILLED_MESSAGE = (
    "The half-loaded tensors are now NaN, so load or initialise them again before any use"
)


def shard_offsets(tensor: torch.Tensor) -> ShardOffsets:
    """Return where this rank's shard begins in each dimension of a DTensor; None for others."""
    if not isinstance(tensor, DTensor):
        return None
    return tuple(rows.start for rows in local_shard_and_slices(tensor)[1])


def pickle_to_tensor(value: Any) -> torch.Tensor:
    """Return any object as a tensor of bytes, which torch's checkpoint writer can store."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


class _MapLocation(dict[str, Any]):
    """A `map_location` that is a dict, since with a tensor subclass torch takes no function."""

    def get(self, saved_on: Any, _: Any = None) -> Any:
        return saved_on if str(saved_on) in ("cpu", "meta") else str(self["get_device"]())


def unpickle_from_tensor(data: torch.Tensor, get_device: Callable[[], object]) -> Any:
    """Return the object that `pickle_to_tensor` stored. GPU tensors go to `get_device()`."""
    location = _MapLocation(get_device=get_device)  # Lazily, as asking would initialise the GPU.
    return torch.load(io.BytesIO(data.numpy().tobytes()), location, weights_only=False)


def subclass_inner_tensors(tensor: Any) -> Tensors:
    """Return the tensors inside a wrapper subclass, such as a quantised tensor, by attribute."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def _plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(tensor, DTensor):
        yield from _plain_tensors(local_tensor(tensor))
    elif inner := subclass_inner_tensors(tensor):
        for each in inner.values():
            yield from _plain_tensors(each)
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif not tensor.is_meta:
        yield tensor.int_repr() if tensor.is_quantized else tensor.detach().resolve_conj()


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """Return a hash of this rank's values of a tensor, which is the same on any device."""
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
    """Overwrite half-loaded tensors with NaN, so that nobody trains on them or saves them."""
    for tensor in tensors:
        for plain in _plain_tensors(tensor):
            if plain.is_complex() or _can_hold_nan(plain):
                plain.fill_(torch.nan)


def find_nonfinite_tensors(
    tensors: Mapping[str, torch.Tensor], may_be_infinite: Container[str]
) -> list[str]:
    """Return the names of the tensors with a NaN, or with an infinity that is not allowed."""
    flags = collections.defaultdict(list)
    for name, tensor in tensors.items():
        for plain in _plain_tensors(tensor):
            plain = torch.view_as_real(plain) if plain.is_complex() else plain
            if _can_hold_nan(plain) and plain.numel():
                # `aminmax` passes a NaN on, and unlike `isfinite` needs no tensor-sized memory.
                ends = torch.stack(torch.aminmax(plain.float() if plain.itemsize == 1 else plain))
                is_bad = ends.isnan() if name in may_be_infinite else ~ends.isfinite()
                flags[plain.device].append((name, is_bad))
    bad = set()
    for pairs in flags.values():  # One wait for each device.
        answers = torch.stack([is_bad for _, is_bad in pairs]).any(1).tolist()
        bad |= {name for (name, _), answer in zip(pairs, answers, strict=True) if answer}
    return [name for name in tensors if name in bad]
