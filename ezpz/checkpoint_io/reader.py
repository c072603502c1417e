"""Reads tensors from a checkpoint. Each rank reads and verifies its shards, with no collective."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io.earlier_formats import EarlierStoredTensors
from ezpz.checkpoint_io.folders import CheckpointFiles
from ezpz.checkpoint_io.index import RANK_KEY
from ezpz.checkpoint_io.shards import is_partial
from ezpz.checkpoint_io.stored_tensors import StoredTensors
from ezpz.checkpoint_io.tensors import Tensors, unpickle_from_tensor
from ezpz.common.errors import EzpzError
from ezpz.torch_private import local_tensor

StoredLayouts = dict[str, TensorStorageMetadata]


def per_rank_tensor_key(rank: int, name: str) -> str:
    """Return the key under which a checkpoint stores one rank's own copy of a tensor."""
    return f"{RANK_KEY.format(rank)}.{name}"


def pipeline_key_prefix(stages: int | None, stage: int) -> str:
    """Return `stageN.`, the prefix of a pipeline stage's checkpoint keys; "" without `stages`."""
    return f"stage{stage}." if stages else ""


class CheckpointReader:
    """Reads and verifies a checkpoint's tensors, for a rank in pipeline `stage` on `device()`.

    Where ranks saved different values, it gives the lowest rank's until `read_as_saved_rank` picks
    one. A read that meets damage raises `CheckpointDamaged`, and may have filled some tensors.
    """

    def __init__(
        self,
        checkpoint: CheckpointFiles,
        stage: int = 0,
        device: Callable[[], object] = lambda: "cpu",
    ) -> None:
        self.folder, self.record = checkpoint.folder, checkpoint.record
        self.pipeline_key_prefix = pipeline_key_prefix(self.record["stages"], stage)
        self._device = device
        kind = StoredTensors if self.record["format"] >= 4 else EarlierStoredTensors
        self.stored = kind(checkpoint)
        self._rank: int | None = None
        self._positions: dict[str, Any] = {}  # Of the chosen rank's shards that differ by rank.
        self.absent_names: set[str] = set()  # Tensors that other ranks had, but not the chosen one.

    def rank_rng_and_keys(self, rank: int) -> dict[str, Any]:
        """Return a rank's saved RNG state, and the checkpoint keys of its other per-rank state."""
        (data,) = self.read([RANK_KEY.format(rank)]).values()
        return unpickle_from_tensor(data, self._device)  # type: ignore[no-any-return]

    def read_as_saved_rank(self, rank: int) -> dict[str, Any]:
        """Read `rank`'s copy of tensors that differ by rank from now on; return its metadata."""
        entry = self.rank_rng_and_keys(rank)
        self._rank, self._positions = rank, entry.get("differing", {})
        self.absent_names = set(entry.get("absent", ()))
        return entry

    def rank_specific_names(self, names: Iterable[str]) -> list[str]:
        """Return the tensor names whose saved values differ by rank; [] once a rank is chosen."""
        per_rank = set(self.record.get("per_rank", ()) if self._rank is None else ())
        return [name for name in names if name in per_rank]

    def _key(self, name: str) -> str:
        own = name if self._rank is None else per_rank_tensor_key(self._rank, name)
        return own if self.stored.layout(own) else name

    def layout(self, name: str) -> TensorStorageMetadata | None:
        """Return a stored tensor's size and type, or None if the checkpoint lacks it."""
        is_plain = self._positions.get(name) is None  # A rank's own shard has no whole size.
        return self.stored.layout(self._key(name) if is_plain else name)

    def layouts(self, prefix: str) -> StoredLayouts:
        """Return shape and dtype of the stored tensors under `prefix`, by the rest of the name."""
        found = {name: self.layout(name) for name in self.stored.layouts if name.startswith(prefix)}
        return {name.removeprefix(prefix): layout for name, layout in found.items() if layout}

    def _is_split_as_saved(self, name: str, tensor: torch.Tensor) -> bool:
        if name not in self._positions:
            return True
        return bool(self._positions[name] == self.stored.shard_position(name, tensor))

    def require_sharding_as_saved(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Raise if a tensor that differs by rank is not sharded as it was when it was saved."""
        for name in self.record.get("per_rank", ()):
            if name in targets and not self._is_split_as_saved(name, targets[name]):
                raise EzpzError(
                    f"{name} differs from rank to rank in {self.folder}, and cannot be split "
                    "anew; load it into a model that is wrapped as the saved one was"
                )
        for name, tensor in targets.items() if self.record["format"] >= 4 else ():
            if name not in self._positions and is_partial(tensor):
                raise EzpzError(
                    f"{name} is a partial DTensor here, but not in {self.folder}; "
                    "redistribute it to Shard or Replicate before the load"
                )

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Load each tensor in `targets`, or this rank's shard of it, from the checkpoint."""
        self.require_sharding_as_saved(targets)
        by_key = {}
        for name, tensor in targets.items():
            key = self._key(name) if self._is_split_as_saved(name, tensor) else name
            if key != name and isinstance(tensor, DTensor):
                tensor = local_tensor(tensor)
            by_key[key] = tensor
        if by_key:
            self.stored.read_into(by_key)

    def read(self, names: Iterable[str]) -> Tensors:
        """Load the named tensors from the checkpoint, unsharded, and return them on the CPU."""
        tensors = {}
        for name in names:
            layout = self.layout(name) or self.stored.layouts[name]
            tensors[name] = torch.empty(layout.size, dtype=layout.properties.dtype, device="cpu")
        self.read_into(tensors)
        return tensors

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn whatever a read raises into a one-line `EzpzError`."""
        try:
            yield
        except EzpzError:
            raise
        except Exception as error:  # noqa: BLE001 (whatever the disk or unpickling meets)
            cause = str(error).partition("\n")[0]
            raise EzpzError(f"cannot read {self.folder} ({cause}); name another step") from None


class SavedObjectReader:
    """Reads the tensors of one object in a checkpoint, such as the optimizer, by their names."""

    def __init__(self, reader: CheckpointReader, label: str) -> None:
        self._reader, self._prefix = reader, f"{reader.pipeline_key_prefix}{label}."
        layouts, absent = reader.layouts(self._prefix), reader.absent_names
        self.layouts = {name: x for name, x in layouts.items() if self._prefix + name not in absent}

    def read(self, names: Iterable[str]) -> Tensors:
        """Load the named tensors of this checkpointed object, unsharded, onto the CPU."""
        found = self._reader.read(self._prefix + name for name in names)
        return {name.removeprefix(self._prefix): tensor for name, tensor in found.items()}

    def dtype_of(self, parameter: str) -> torch.dtype | None:
        """Return the type in which a parameter, such as `model.bias`, was saved."""
        layout = self._reader.layout(self._reader.pipeline_key_prefix + parameter)
        return layout.properties.dtype if layout else None
