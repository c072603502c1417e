"""Loads a checkpoint, at any world size."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ezpz.checkpoint import background, folders, own_state
from ezpz.checkpoint.parts import Part, Saved, Tensors, make_parts
from ezpz.checkpoint.stages import pipeline_stages, stage_prefix
from ezpz.checkpoint.stored import Stored, read_index
from ezpz.checkpoint.together import Together
from ezpz.distributed.seeds import restore_random_state
from ezpz.distributed.waits import waiting
from ezpz.errors import EzpzError
from ezpz.log import get_logger
from ezpz.utils import identity

logger = get_logger(__name__)

_CALL = "load_checkpoint"


@waiting
def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int | None = None,
    **others: Any,
) -> int:
    """Load the latest checkpoint, or `step`'s, in place and return its step; 0 if there is none.

    Every rank must call this. Like `torch.load`, it unpickles: load only what you trust.
    """
    root = Path(directory)
    parts = make_parts({"model": model, "optimizer": optimizer, **others})
    background.wait_for_checkpoint()
    if not (found := Together(_CALL, f"cannot read {root}").on_first(lambda: _find(root, step))):
        logger.info("No checkpoint in %s; starting from step 0.", root)
        identity.ensure_run_id()
        return 0
    folder, record, index = found
    if absent := [label for label in parts if label not in record["parts"]]:
        raise EzpzError(
            f"{folder} holds {', '.join(record['parts'])} but no {absent[0]}; leave it out"
        )
    if record["stages"] not in (None, pipeline_stages()):
        raise EzpzError(f"{folder} has {record['stages']} pipeline stages; load it with as many")

    together = Together(_CALL, f"cannot load {folder}")
    stored, stage = Stored(folder, index), stage_prefix(record["stages"])
    targets = {
        label: _targets(folder, label, part, stored.layouts(f"{stage}{label}."))
        for label, part in parts.items()
    }

    def read() -> dict[str, Any]:
        stored.read_into(
            {f"{stage}{label}.{name}": t for label in parts for name, t in targets[label].items()}
        )
        name = f"rank-{together.rank % record['world_size']}"
        own: dict[str, Any] = own_state.from_bytes(stored.read([name])[name])
        if record["format"] > 1:  # Format 1 has the state itself in place of its pieces' names.
            own["parts"] = {
                label: own_state.join(own["parts"][label], stored.read) for label in parts
            }
        return own

    own = together.on_each(read)
    for label, part in parts.items():
        part.restore(targets[label], own["parts"][label])
    # A new rank keeps its own stream instead of repeating another's.
    if together.rank < record["world_size"]:
        restore_random_state(own["random"])
    identity.note_loaded(record.get("run"), resumes=optimizer is not None)
    saved_by = record["world_size"]
    resized = f" (saved by {saved_by} ranks)" if saved_by != together.size else ""
    logger.info("Loaded %s%s.", folder, resized)
    return int(record["step"])


def _find(root: Path, step: int | None) -> tuple[Path, dict[str, Any], bytes] | None:
    found = folders.find(root, step)
    return (*found, read_index(found[0])) if found else None


def _targets(folder: Path, label: str, part: Part, saved: Saved) -> Tensors:
    targets = part.targets(saved)
    if any(tensor.is_meta for tensor in targets.values()):
        raise EzpzError(f"the {label} is on the meta device; give it to ezpz.wrap_model first")
    has_stages = pipeline_stages() > 1
    problems = [
        *(f"it has no {name}" for name in targets if name not in saved),
        *(f"it has an extra {name}" for name in saved if name not in targets and not has_stages),
        *_shape_problems(targets, saved),
    ]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise EzpzError(
            f"{folder} does not fit this {label} ({problems[0]}{more}); "
            "build it as the saving run did, or use another directory"
        )
    return targets


def _shape_problems(targets: Mapping[str, torch.Tensor], saved: Saved) -> Iterator[str]:
    for name, tensor in targets.items():
        if name in saved and saved[name].size != tensor.shape:
            yield f"its {name} is {tuple(saved[name].size)}, not {tuple(tensor.shape)}"
