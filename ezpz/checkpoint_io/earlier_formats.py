"""Reads the tensors of a checkpoint of formats 1 to 3, whose only index is torch's."""

import collections
import contextlib
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load

from ezpz.checkpoint_io import checksums
from ezpz.checkpoint_io.checksums import CheckpointDamaged, ChecksumLocation, open_with_checksums
from ezpz.checkpoint_io.folders import CheckpointFiles
from ezpz.checkpoint_io.tensors import shard_offsets


class _VerifyingFileSystem(FileSystem):
    """A file system for torch's checkpoint reader that checks each block against its hash."""

    def __init__(self, tables: Mapping[str, ChecksumLocation]) -> None:
        self._tables = tables

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        """Open a checkpoint's data file so that each block is verified as it is read."""
        return open_with_checksums(Path(path), self._tables[Path(path).name])


class EarlierStoredTensors(FileSystemReader):
    """The tensors of a checkpoint of formats 1 to 3, with the methods of `StoredTensors`."""

    def __init__(self, checkpoint: CheckpointFiles) -> None:
        super().__init__(checkpoint.folder)
        self._checkpoint = checkpoint
        tables = checkpoint.checksum_locations
        self._uses_crcs = not (checksums.xxh3_64 and tables.keys() == checkpoint.data_sizes.keys())
        if not self._uses_crcs:
            self.fs = _VerifyingFileSystem(tables)
        self._metadata = _parse_index(checkpoint)
        self.layouts: dict[str, TensorStorageMetadata] = self._metadata.state_dict_metadata  # type: ignore[assignment]

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """Return the checkpoint's torch `Metadata`, which was verified when it was opened."""
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        """Read this rank's part of the checkpoint, verifying its checksums."""
        if self._uses_crcs:
            self._verify_chunks({item.storage_index for item in plan.items})
        return super().read_data(plan, planner)

    def layout(self, key: str) -> TensorStorageMetadata | None:
        """Return a stored tensor's size and type, or None."""
        return self.layouts.get(key)

    def shard_position(self, name: str, tensor: torch.Tensor) -> Any:
        """Return where this rank's shard lies, as a rank's entry has it for state that differs."""
        return shard_offsets(tensor)

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Load each tensor in `targets`, or this rank's shard of it, verifying what is read."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load(dict(targets), storage_reader=self, no_dist=True)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise cause from None

    def verify(self, is_wanted: Callable[[str], object], share: int, shares: int) -> None:
        """Verify one of `shares` parts of the tensors whose keys are wanted."""
        chunks = [chunk for chunk in self._metadata.storage_data if is_wanted(chunk.fqn)]
        self._verify_chunks(chunks[share::shares])

    def _verify_chunks(self, chunks: Iterable[MetadataIndex]) -> None:
        places = [self._metadata.storage_data[chunk] for chunk in chunks]
        ranges = collections.defaultdict(list)
        for place in sorted(places, key=lambda place: (place.relative_path, place.offset)):
            ranges[place.relative_path].append(range(place.offset, place.offset + place.length))
        self._checkpoint.verify(ranges)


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
