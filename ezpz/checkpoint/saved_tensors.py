"""What an object's checkpointer may ask of its saved tensors, whether on disk or in memory."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch

from ezpz.checkpoint_io.tensors import Tensors


class SavedTensors(Protocol):
    """The saved tensors of one object, such as the optimizer, by their names."""

    @property
    def layouts(self) -> Mapping[str, Any]:
        """Each tensor's whole `.size`, and its type as `.properties.dtype`."""

    def read(self, names: Iterable[str]) -> Tensors:
        """Load the named tensors onto the CPU."""

    def dtype_of(self, parameter: str) -> torch.dtype | None:
        """Return the type in which a parameter, such as `model.bias`, was saved."""
