"""In the ranks: checkpoints, the same two calls for plain, DDP and FSDP2 models of any size."""

import contextlib
import io
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from ezpz import tp
from ezpz.checkpoint import folders
from ezpz.checkpoint.parts import (
    Part,
    Saved,
    Tensors,
    make_parts,
    random_state,
    restore_random_state,
)
from ezpz.errors import EzpzError
from ezpz.log import get_logger

__all__ = ["load_checkpoint", "save_checkpoint"]

logger = get_logger(__name__)

T = TypeVar("T")


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int,
    keep: int | None = None,
    **others: Any,
) -> Path:
    """Write `directory/step-N` and return it. Every rank must call this.

    `step` is the number of steps that are done. `keep` removes all but the last so many.
    Each keyword names one more object with a `state_dict`, as in `scheduler=scheduler`.
    """
    step, root = operator.index(step), Path(directory)
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    rank, size = _place()
    parts = make_parts({"model": model, "optimizer": optimizer, **others})
    shared: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for label, part in parts.items():
        tensors, own[label] = part.state()
        shared |= {f"{label}.{name}": tensor for name, tensor in tensors.items()}
    stages = _stages_with_like_names(shared)
    shared = {_stage_prefix(stages) + name: tensor for name, tensor in shared.items()}
    buffer = io.BytesIO()
    torch.save({"parts": own, "random": random_state()}, buffer)
    shared[f"rank-{rank}"] = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)

    partial = _on_rank_zero(lambda: folders.begin(root, step), f"cannot write to {root}")
    with _explained(f"step {step} was not saved, and earlier checkpoints in {root} are intact"):
        # Rank 0's copy of what is replicated: DDP's buffers differ between ranks until a forward.
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        save(shared, checkpoint_id=partial, planner=planner)

    def finish() -> Path:
        final = folders.publish(
            partial, step, {"world_size": size, "parts": list(parts), "stages": stages}
        )
        if keep:
            folders.prune(root, step, keep)
        if (latest := max(folders.complete_steps(root))) > step:
            logger.warning("%s also has step %d, which load_checkpoint will prefer.", root, latest)
        return final

    return _on_rank_zero(finish, f"cannot finish the checkpoint in {root}")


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
    if not (found := _on_rank_zero(lambda: folders.find(root, step), f"cannot read {root}")):
        logger.info("No checkpoint in %s; starting from step 0.", root)
        return 0
    folder, record = found
    if absent := [label for label in parts if label not in record["parts"]]:
        raise EzpzError(
            f"{folder} holds {', '.join(record['parts'])} but no {absent[0]}; leave it out"
        )

    rank, size = _place()
    layouts = FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {k: v for k, v in layouts.items() if isinstance(v, TensorStorageMetadata)}
    if record["stages"] not in (None, _pipeline_stages()):
        raise EzpzError(f"{folder} has {record['stages']} pipeline stages; load it with as many")
    stage = _stage_prefix(record["stages"])
    targets = {label: _targets(folder, stage + label, part, saved) for label, part in parts.items()}
    own_name = f"rank-{rank % record['world_size']}"
    flat = {f"{stage}{label}.{name}": t for label in parts for name, t in targets[label].items()}
    flat[own_name] = torch.empty(saved[own_name].size, dtype=torch.uint8)
    with _explained(f"cannot load {folder}"):
        load(flat, checkpoint_id=folder)

    own = torch.load(io.BytesIO(flat[own_name].numpy().tobytes()), "cpu", weights_only=False)
    for label, part in parts.items():
        part.restore(targets[label], own["parts"][label])
    # A new rank keeps its own stream instead of repeating another's.
    if rank < record["world_size"]:
        restore_random_state(own["random"])
    resized = f" (saved by {record['world_size']} ranks)" if record["world_size"] != size else ""
    logger.info("Loaded %s%s.", folder, resized)
    return int(record["step"])


def _targets(folder: Path, label: str, part: Part, everything: Saved) -> Tensors:
    prefix = f"{label}."
    saved = {k.removeprefix(prefix): v for k, v in everything.items() if k.startswith(prefix)}
    targets = part.targets(saved)
    has_stages = _pipeline_stages() > 1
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


def _pipeline_stages() -> int:
    return tp.get_pipeline_parallel_world_size() if tp.tensor_parallel_is_initialized() else 1


def _stages_with_like_names(tensors: Mapping[str, Any]) -> int | None:
    """Return the number of stages if they must be kept apart: one name would mean one tensor."""
    if (stages := _pipeline_stages()) == 1:
        return None
    names: list[Any] = [None] * stages
    dist.all_gather_object(names, set(tensors), tp.get_pipeline_parallel_group())
    return stages if len(set().union(*names)) < sum(map(len, names)) else None


def _stage_prefix(stages: int | None) -> str:
    return f"stage{tp.get_pipeline_parallel_rank()}." if stages else ""


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _on_rank_zero(action: Callable[[], T], failure: str) -> T:
    """Give every rank the result or the error, so that none is left waiting."""
    box: list[Any] = [None]
    rank, size = _place()
    if rank == 0:
        try:
            box[0] = action()
        except EzpzError as error:
            box[0] = error
        except OSError as error:
            box[0] = EzpzError(f"{failure} ({error}); check its permissions and quota")
    if size > 1:
        dist.broadcast_object_list(box, 0)
    if isinstance(box[0], EzpzError):
        raise box[0]
    return box[0]  # type: ignore[no-any-return]


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise EzpzError(
                f"{failure} (rank {rank}: {cause}); check that the disk has room and that "
                "every node sees it"
            ) from error
