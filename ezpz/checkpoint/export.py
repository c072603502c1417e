"""Writes one part of a checkpoint as a single file of weights."""

from collections.abc import Callable
from pathlib import Path

import torch

from ezpz.checkpoint_io import folders, safetensors_format
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.safetensors_format import TensorLayout
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.distributed.devices import to_dtype


def export_weights(
    directory: Path,
    output: Path,
    step: int | None,
    part: str,
    dtype: str | None,
    rank: int | None = None,
    warn: Callable[[str], object] = print,
) -> tuple[Path, int]:
    """Return the checkpoint that was read, and the number of tensors."""
    return folders.use_first_undamaged(
        folders.require_checkpoints(directory, step),
        lambda folder: _export(
            CheckpointReader(folders.open_checkpoint(folder)), output, part, dtype, rank
        ),
        warn,
    )


def _export(
    stored: CheckpointReader, output: Path, part: str, dtype: str | None, rank: int | None
) -> tuple[Path, int]:
    folder, record = stored.folder, stored.record
    if rank:  # Rank 0's values are those under the plain names.
        if rank >= record["world_size"]:
            raise EzpzError(f"{folder} was saved by {record['world_size']} ranks; name a lower one")
        with stored.explaining():
            stored.choose_rank(rank)
    chosen = to_dtype(dtype) if dtype else None
    layouts = {}
    for name, layout in stored.layouts(f"{part}.").items():
        own = layout.properties.dtype
        layouts[name] = TensorLayout(
            tuple(layout.size), chosen if chosen and own.is_floating_point else own
        )
    if not layouts:
        stages = [f"stage{stage}." for stage in range(record["stages"] or 0)] or [""]
        parts = [stage + label for stage in stages for label in record["parts"]]
        there = ", ".join(label for label in parts if stored.layouts(f"{label}."))
        raise EzpzError(f"{folder} has no weights named {part}; choose --part from {there}")
    if rank is None and (differing := stored.per_rank(f"{part}.{name}" for name in layouts)):
        raise EzpzError(
            f"{differing[0]} differs from rank to rank in {folder}; choose one's with --rank"
        )

    def get(name: str) -> torch.Tensor:
        (tensor,) = stored.read([f"{part}.{name}"]).values()
        return tensor.to(layouts[name].dtype)

    try:
        with stored.explaining(), atomic_write(output) as partial:
            if output.suffix.lower() == ".safetensors":
                safetensors_format.write_safetensors(partial, layouts, get)
            else:
                with partial.open("wb") as file:
                    torch.save({name: get(name) for name in layouts}, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch.save hides the disk's error.
            raise error.__context__ from None
        raise
    return folder, len(layouts)
