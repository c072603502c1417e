"""Writes one model of a checkpoint as a single file of weights."""

import functools
from pathlib import Path

import torch

from ezpz.checkpoint_io import folders, safetensors_format
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.safetensors_format import TensorLayout
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.output import warn
from ezpz.distributed.devices import to_dtype


def export_weights(
    directory: Path,
    output: Path,
    step: int | None,
    part: str,
    dtype: str | None,
    rank: int | None = None,
) -> tuple[Path, int]:
    """Export a checkpoint's weights as one file; return the folder read and the tensor count."""
    export = functools.partial(_export, output=output, part=part, dtype=dtype, rank=rank)
    return folders.use_intact_checkpoint(folders.require_checkpoints(directory, step), export, warn)


def _export(
    folder: Path, output: Path, part: str, dtype: str | None, rank: int | None
) -> tuple[Path, int]:
    reader = CheckpointReader(folders.read_checkpoint_manifest(folder))
    record = reader.record
    if rank:  # Rank 0's values are those under the plain names.
        if rank >= record["world_size"]:
            raise EzpzError(f"{folder} was saved by {record['world_size']} ranks; name a lower one")
        with reader.translate_errors():
            reader.read_as_saved_rank(rank)
    wanted = to_dtype(dtype) if dtype else None
    layouts = {}
    for name, layout in reader.layouts(f"{part}.").items():
        saved = layout.properties.dtype
        exported = wanted if wanted and saved.is_floating_point else saved
        layouts[name] = TensorLayout(tuple(layout.size), exported)
    if not layouts:
        stages = [f"stage{stage}." for stage in range(record["stages"] or 0)] or [""]
        parts = [stage + label for stage in stages for label in record["parts"]]
        there = ", ".join(label for label in parts if reader.layouts(f"{label}."))
        raise EzpzError(f"{folder} has no weights named {part}; choose --part from {there}")
    differing = reader.rank_specific_names(f"{part}.{name}" for name in layouts)
    if rank is None and differing:
        raise EzpzError(
            f"{differing[0]} differs from rank to rank in {folder}; choose one's with --rank"
        )

    def get(name: str) -> torch.Tensor:
        with reader.translate_errors():
            (tensor,) = reader.read([f"{part}.{name}"]).values()
        return tensor.to(layouts[name].dtype)

    try:
        with atomic_write(output) as partial:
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
