"""Loads a checkpoint, at any world size."""

import gc
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ezpz.checkpoint import rank_state
from ezpz.checkpoint.collective_step import CollectiveStep
from ezpz.checkpoint.parts import CheckpointPart, ModelPart, make_checkpoint_parts
from ezpz.checkpoint.replicas import pipeline_stage, pipeline_stage_count, stage_prefix
from ezpz.checkpoint_io import background, folders
from ezpz.checkpoint_io.reader import CheckpointPartReader, CheckpointReader, StoredLayouts
from ezpz.checkpoint_io.tensors import NAN_FILLED_MESSAGE, Tensors, fill_with_nan
from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import called_on_all_ranks
from ezpz.distributed.model_tensors import unwrap_model
from ezpz.distributed.seeds import restore_random_state
from ezpz.log import get_logger
from ezpz.utils import run_identity

# MERGED ezpz.checkpoint.lineage
# Remembers the checkpoint that a model was loaded from, until the model is next saved beside it.
#
# If that was not the newest one, the run has rolled back, and that save sets the later ones aside.

_loaded: "weakref.WeakKeyDictionary[nn.Module, tuple[Path, int]]" = weakref.WeakKeyDictionary()


def note_load(model: nn.Module, folder: Path, step: int) -> None:
    _loaded[unwrap_model(model)] = folder.absolute().parent.resolve(), step


def step_loaded_from(model: nn.Module, directory: Path) -> int | None:
    source, step = _loaded.get(unwrap_model(model), (None, None))
    return step if source == directory.resolve() else None


def forget_loaded_step(model: nn.Module, directory: Path) -> None:
    if step_loaded_from(model, directory) is not None:
        del _loaded[unwrap_model(model)]


# MERGED ezpz.checkpoint.loading
# Loads a checkpoint, at any world size.

logger = get_logger(__name__)

_CALL = "load_checkpoint"


class _Load(NamedTuple):
    stored: CheckpointReader
    targets: dict[str, Tensors]
    """The tensors to read into, for each object."""
    own: dict[str, Any]
    """What is pickled of each object."""
    random_state: Any


@called_on_all_ranks
def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int | None = None,
    **others: Any,
) -> int:
    """Load the newest sound checkpoint, or `step`'s, in place. Return its step, or 0 if none.

    Every rank must call this. Like `torch.load`, it unpickles: load only what you trust.
    If it fails after it has begun to overwrite tensors, it leaves them NaN.
    """
    root = Path(directory)
    parts = make_checkpoint_parts({"model": model, "optimizer": optimizer, **others})
    background.wait_for_checkpoint()
    together = CollectiveStep(_CALL, f"cannot read {root}")
    if not (candidates := together.on_first(lambda: folders.find_checkpoints(root, step))):
        logger.info("No checkpoint in %s; starting from step 0.", root)
        run_identity.ensure_run_id()
        return 0
    # A `state_dict` may be a collective, so take them before anything that can fail on one rank.
    current = {label: part.state()[0] for label, part in parts.items()}
    is_overwritten = False

    def read(folder: Path) -> _Load:
        """If one rank finds damage, all raise `CheckpointDamaged`."""
        nonlocal is_overwritten
        if folder != candidates[0]:
            gc.collect()  # The last attempt's traceback holds the tensors that it allocated.
        together = CollectiveStep(_CALL, f"cannot load {folder}")
        checkpoint = together.on_first(lambda: folders.open_checkpoint(folder))
        # Nothing is changed until every rank has found that the checkpoint fits.
        load = together.on_each(
            lambda: _prepare(CheckpointReader(checkpoint), parts, current, together)
        )
        by_name = _by_stored_name(stage_prefix(checkpoint.record["stages"]), load.targets)
        try:
            together.on_each(lambda: load.stored.read_into(by_name))
        except EzpzError:
            is_overwritten = True
            fill_with_nan(by_name.values())
            raise
        return load

    try:
        stored, targets, own, random_state = folders.use_first_undamaged(
            candidates, read, logger.warning
        )
    except EzpzError as error:
        if is_overwritten:
            raise EzpzError(f"{error}. {NAN_FILLED_MESSAGE}") from error.__cause__
        raise
    folder, record = stored.folder, stored.record
    for label, part in parts.items():
        part.restore(targets[label], own[label])
    if random_state:
        restore_random_state(random_state)
    note_load(model, folder, record["step"])
    run_identity.record_loaded_checkpoint(
        record.get("run"), optimizer is not None, record.get("time")
    )
    saved_by = record["world_size"]
    resized = f" (saved by {saved_by} ranks)" if saved_by != together.size else ""
    logger.info("Loaded %s%s.", folder, resized)
    return int(record["step"])


def _prepare(
    stored: CheckpointReader,
    parts: Mapping[str, CheckpointPart],
    current: Mapping[str, Tensors],
    together: CollectiveStep,
) -> _Load:
    folder, record = stored.folder, stored.record
    if absent := [label for label in parts if label not in record["parts"]]:
        raise EzpzError(
            f"{folder} holds {', '.join(record['parts'])} but no {absent[0]}; leave it out"
        )
    if record["stages"] not in (None, pipeline_stage_count()):
        raise EzpzError(f"{folder} has {record['stages']} pipeline stages; load it with as many")
    stage = stage_prefix(record["stages"])
    own, random_state = _own_state(stored, parts, together.rank, together.size)
    weights = {label: current[label] for label in parts if isinstance(parts[label], ModelPart)}
    if not stored.absent.isdisjoint(_by_stored_name(stage, weights)):
        stored.absent = set()  # This rank now has layers that were another's.
    targets = {}
    for label, part in parts.items():
        saved = CheckpointPartReader(stored, stage, label)
        targets[label] = part.targets(current[label], saved, own[label])
        _check_fit(folder, label, targets[label], saved.layouts)
    stored.check_sharding(_by_stored_name(stage, targets))
    return _Load(stored, targets, own, random_state)


def _by_stored_name(stage: str, targets: Mapping[str, Tensors]) -> Tensors:
    return {f"{stage}{label}.{name}": x for label in targets for name, x in targets[label].items()}


def _own_state(
    stored: CheckpointReader, parts: Mapping[str, CheckpointPart], rank: int, size: int
) -> tuple[dict[str, Any], Any]:
    """Return what is pickled of each object for this rank, and its random state if it has one."""
    record, stage = stored.record, stage_prefix(stored.record["stages"])
    if size == record["world_size"]:
        entry = stored.choose_rank(rank)
        random_state = entry["random"]
    else:
        for label in parts:
            _refuse_per_rank(stored, stage, label, size)
        sources = record.get("stage_ranks", ())
        has_stage = len(sources) == pipeline_stage_count()
        source = sources[pipeline_stage()] if has_stage else rank % record["world_size"]
        entry = stored.rank_entry(source)
        # A new rank keeps its own stream instead of repeating another's.
        random_state = stored.rank_entry(rank)["random"] if rank < record["world_size"] else None
    if record["format"] == 1:  # It has the state itself in place of its pieces' names.
        return entry["parts"], random_state
    own = {label: rank_state.join_pieces(entry["parts"][label], stored.read) for label in parts}
    return own, random_state


def _refuse_per_rank(stored: CheckpointReader, stage: str, label: str, size: int) -> None:
    prefix = f"{stage}{label}."
    if differing := stored.per_rank([label, *(prefix + name for name in stored.layouts(prefix))]):
        other_way = (
            "take one rank's weights with `ezpz checkpoint export --rank`"
            if label == "model"
            else f"leave {label}= out"
        )
        raise EzpzError(
            f"{differing[0]} differs from rank to rank in {stored.folder}, so it cannot be loaded "
            f"on {size}; resume on {stored.record['world_size']} ranks, or {other_way}"
        )


def _check_fit(folder: Path, label: str, targets: Tensors, saved: StoredLayouts) -> None:
    if any(tensor.is_meta for tensor in targets.values()):
        raise EzpzError(f"the {label} is on the meta device; give it to ezpz.wrap_model first")
    has_stages = pipeline_stage_count() > 1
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


def _shape_problems(targets: Mapping[str, torch.Tensor], saved: StoredLayouts) -> Iterator[str]:
    for name, tensor in targets.items():
        if name in saved and saved[name].size != tensor.shape:
            yield f"its {name} is {tuple(saved[name].size)}, not {tuple(tensor.shape)}"
