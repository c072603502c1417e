"""Reads tensors from a checkpoint. Each rank reads and verifies its shards, with no collective."""

import collections
import contextlib
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io import checksums
from ezpz.checkpoint_io.checksums import CheckpointDamaged, ChecksumLocation, open_with_checksums
from ezpz.checkpoint_io.folders import CheckpointFiles
from ezpz.checkpoint_io.tensors import ShardOffsets, Tensors, shard_offsets, unpickle_from_tensor
from ezpz.common.errors import EzpzError
from ezpz.torch_private import local_tensor

StoredLayouts = dict[str, TensorStorageMetadata]


def per_rank_tensor_key(rank: int, name: str) -> str:
    """Return the key under which a checkpoint stores one rank's own copy of a tensor."""
    return f"rank-{rank}.{name}"


def pipeline_key_prefix(stages: int | None, stage: int) -> str:
    """Return `stageN.`, the prefix of a pipeline stage's checkpoint keys; "" without `stages`."""
    return f"stage{stage}." if stages else ""


class VerifyingFileSystem(FileSystem):
    """A file system for torch's checkpoint reader that checks each block against its hash."""

    def __init__(self, tables: Mapping[str, ChecksumLocation]) -> None:
        self._tables = tables

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        """Open a checkpoint's data file so that each block is verified as it is read."""
        return open_with_checksums(Path(path), self._tables[Path(path).name])


class CheckpointReader(FileSystemReader):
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
        super().__init__(checkpoint.folder)
        self.folder, self.record = checkpoint.folder, checkpoint.record
        self.pipeline_key_prefix = pipeline_key_prefix(self.record["stages"], stage)
        self._checkpoint, self._device = checkpoint, device
        self._uses_crcs = not (checksums.xxh3_64 and checkpoint.has_checksum_tables)
        if not self._uses_crcs:
            self.fs = VerifyingFileSystem(checkpoint.checksum_locations)
        self._metadata = _parse_index(checkpoint)
        self._layouts: StoredLayouts = self._metadata.state_dict_metadata  # type: ignore[assignment]
        self._rank: int | None = None
        self._offsets: dict[str, ShardOffsets] = {}
        self.absent_names: set[str] = set()  # Tensors that other ranks had, but not the chosen one.

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """Return the checkpoint's torch `Metadata`, which was verified when it was opened."""
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        """Read this rank's part of the checkpoint, verifying its checksums."""
        if self._uses_crcs:
            self.verify({item.storage_index for item in plan.items})
        return super().read_data(plan, planner)

    def shard_indices(self) -> list[MetadataIndex]:
        """Return torch's `MetadataIndex` of every tensor shard stored in the checkpoint."""
        return list(self._metadata.storage_data)

    def verify(self, chunks: Iterable[MetadataIndex]) -> None:
        """Verify the checksums of these stored tensor shards, without loading them as tensors."""
        places = [self._metadata.storage_data[chunk] for chunk in chunks]
        ranges = collections.defaultdict(list)
        for place in sorted(places, key=lambda place: (place.relative_path, place.offset)):
            ranges[place.relative_path].append(range(place.offset, place.offset + place.length))
        self._checkpoint.verify(ranges)

    def rank_rng_and_keys(self, rank: int) -> dict[str, Any]:
        """Return a rank's saved RNG state, and the checkpoint keys of its other per-rank state."""
        (data,) = self.read([f"rank-{rank}"]).values()
        return unpickle_from_tensor(data, self._device)  # type: ignore[no-any-return]

    def read_as_saved_rank(self, rank: int) -> dict[str, Any]:
        """Read `rank`'s copy of tensors that differ by rank from now on; return its metadata."""
        entry = self.rank_rng_and_keys(rank)
        self._rank, self._offsets = rank, entry.get("differing", {})
        self.absent_names = set(entry.get("absent", ()))
        return entry

    def rank_specific_names(self, names: Iterable[str]) -> list[str]:
        """Return the tensor names whose saved values differ by rank; [] once a rank is chosen."""
        per_rank = set(self.record.get("per_rank", ()) if self._rank is None else ())
        return [name for name in names if name in per_rank]

    def _key(self, name: str) -> str:
        own = name if self._rank is None else per_rank_tensor_key(self._rank, name)
        return own if own in self._layouts else name

    def layout(self, name: str) -> TensorStorageMetadata | None:
        """Return a stored tensor's size and type, or None if the checkpoint lacks it."""
        is_plain = self._offsets.get(name) is None  # A rank's own shard has no whole size.
        return self._layouts.get(self._key(name) if is_plain else name)

    def layouts(self, prefix: str) -> StoredLayouts:
        """Return shape and dtype of the stored tensors under `prefix`, by the rest of the name."""
        found = {name: self.layout(name) for name in self._layouts if name.startswith(prefix)}
        return {name.removeprefix(prefix): layout for name, layout in found.items() if layout}

    def _is_split_as_saved(self, name: str, tensor: torch.Tensor) -> bool:
        return name not in self._offsets or self._offsets[name] == shard_offsets(tensor)

    def require_sharding_as_saved(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Raise if a tensor that differs by rank is not sharded as it was when it was saved."""
        for name in self.record.get("per_rank", ()):
            if name in targets and not self._is_split_as_saved(name, targets[name]):
                raise EzpzError(
                    f"{name} differs from rank to rank in {self.folder}, and cannot be split "
                    "anew; load it into a model that is wrapped as the saved one was"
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
        if not by_key:
            return
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load(by_key, storage_reader=self, no_dist=True)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, CheckpointDamaged):
                raise cause from None
            raise

    def read(self, names: Iterable[str]) -> Tensors:
        """Load the named tensors from the checkpoint, unsharded, and return them on the CPU."""
        tensors = {}
        for name in names:
            layout = self.layout(name) or self._layouts[name]
            tensors[name] = torch.empty(layout.size, dtype=layout.properties.dtype, device="cpu")
        self.read_into(tensors)
        return tensors

    @contextlib.contextmanager
    def translate_torch_errors(self) -> Iterator[None]:
        """Turn torch's `CheckpointException` into a one-line `EzpzError`."""
        try:
            yield
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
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


def _parse_index(checkpoint: CheckpointFiles) -> Metadata:
    if checkpoint.record["format"] > 2:
        return pickle.loads(checkpoint.metadata)  # type: ignore[no-any-return]
    # Earlier formats have no checksum of the index, so it has to agree with itself and the files.
    with contextlib.suppress(Exception):
        metadata: Metadata = pickle.loads(checkpoint.metadata)
        if _is_consistent(metadata, checkpoint.record["files"]):
            return metadata
    raise CheckpointDamaged(".metadata is not as it was written")


def _is_consistent(metadata: Any, files: Mapping[str, int]) -> bool:
    """Return whether the chunks fill their tensors, and their bytes fill the files."""
    places = collections.defaultdict(list)
    for name, layout in metadata.state_dict_metadata.items():
        if sum(math.prod(chunk.sizes) for chunk in layout.chunks) != math.prod(layout.size):
            return False
        for chunk in layout.chunks:
            ends = zip(chunk.offsets, chunk.sizes, layout.size, strict=True)
            if all(chunk.sizes) and any(start + size > whole for start, size, whole in ends):
                return False
            place = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
            places[place.relative_path].append((place.offset, place.offset + place.length))
    for file, ranges in places.items():
        starts, stops = zip(*sorted(ranges), strict=True)
        if (*starts, files[file]) != (0, *stops):
            return False
    return True
