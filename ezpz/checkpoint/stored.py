"""Reads tensors from a checkpoint. Each rank reads its own parts, and talks to no other."""

import pickle
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load


def read_index(folder: Path) -> bytes:
    return (folder / ".metadata").read_bytes()


class Stored(FileSystemReader):
    def __init__(self, folder: Path, index: bytes) -> None:
        super().__init__(folder)
        self._metadata: Metadata = pickle.loads(index)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata

    def layouts(self, prefix: str) -> dict[str, TensorStorageMetadata]:
        """Return the tensors whose names start so, without that start."""
        return {
            name.removeprefix(prefix): layout
            for name, layout in self._metadata.state_dict_metadata.items()
            if name.startswith(prefix) and isinstance(layout, TensorStorageMetadata)
        }

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(dict(targets), storage_reader=self, no_dist=True)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Return these tensors whole, on the CPU."""
        tensors = {}
        for name in names:
            layout: Any = self._metadata.state_dict_metadata[name]
            tensors[name] = torch.empty(layout.size, dtype=layout.properties.dtype, device="cpu")
        self.read_into(tensors)
        return tensors
