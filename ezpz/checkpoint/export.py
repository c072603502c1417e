"""Writes one part of a checkpoint as a single file of weights."""

from pathlib import Path

import torch
from torch.distributed.checkpoint.api import CheckpointException

from ezpz.checkpoint import folders, safetensors_format
from ezpz.checkpoint.safetensors_format import Layout
from ezpz.checkpoint.stored import Stored, read_index
from ezpz.distributed.devices import to_dtype
from ezpz.errors import EzpzError
from ezpz.files import atomic_write


def export(
    directory: Path, output: Path, step: int | None, part: str, dtype: str | None
) -> tuple[Path, int]:
    """Return the checkpoint that was read, and the number of tensors."""
    folder, record = folders.require(directory, step)
    stored = Stored(folder, read_index(folder))
    chosen = to_dtype(dtype) if dtype else None
    layouts = {}
    for name, layout in stored.layouts(f"{part}.").items():
        own = layout.properties.dtype
        layouts[name] = Layout(
            tuple(layout.size), chosen if chosen and own.is_floating_point else own
        )
    if not layouts:
        stages = [f"stage{stage}." for stage in range(record["stages"] or 0)] or [""]
        parts = [stage + label for stage in stages for label in record["parts"]]
        there = ", ".join(label for label in parts if stored.layouts(f"{label}."))
        raise EzpzError(f"{folder} has no weights named {part}; choose --part from {there}")

    def get(name: str) -> torch.Tensor:
        (tensor,) = stored.read([f"{part}.{name}"]).values()
        return tensor.to(layouts[name].dtype)

    try:
        with atomic_write(output) as partial:
            if output.suffix.lower() == ".safetensors":
                safetensors_format.write(partial, layouts, get)
            else:
                with partial.open("wb") as file:
                    torch.save({name: get(name) for name in layouts}, file)
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise EzpzError(f"cannot read {folder} ({cause}); export another --step") from None
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch.save hides the disk's error.
            raise error.__context__ from None
        raise
    return folder, len(layouts)
