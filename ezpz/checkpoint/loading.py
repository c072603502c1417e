"""Loads a checkpoint on all ranks, at any world size."""

import gc
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from ezpz.checkpoint import rank_state
from ezpz.checkpoint.parts import ModelCheckpointer, Parts, make_checkpointers
from ezpz.checkpoint.replicas import pipeline_stage, pipeline_stage_count
from ezpz.checkpoint_io import background, folders
from ezpz.checkpoint_io.folders import CheckpointFiles
from ezpz.checkpoint_io.reader import CheckpointReader, SavedObjectReader, StoredLayouts
from ezpz.checkpoint_io.tensors import NAN_FILLED_MESSAGE, Tensors, fill_with_nan
from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.devices import current_device
from ezpz.distributed.model_tensors import unwrap_model
from ezpz.distributed.seeds import restore_random_state
from ezpz.log import get_logger
from ezpz.utils.run_identity import ensure_run_id, remember_loaded_run_id

logger = get_logger(__name__)

_CALL = "load_checkpoint"

resumed_steps: "WeakKeyDictionary[nn.Module, tuple[Path, int]]" = WeakKeyDictionary()
"""The directory and step that each model was loaded from, until it is next saved there. If that
step was not the newest, the run has rolled back, and that save abandons the later steps."""


class _PreparedLoad(NamedTuple):
    reader: CheckpointReader
    targets: dict[str, Tensors]  # Each part's tensors to read into.
    own: dict[str, Any]  # Each part's unpickled state.
    random_state: Any


@join_collectives_first
def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int | None = None,
    **others: Any,
) -> int:
    """Load the newest undamaged checkpoint, or `step`'s, in place. Return its step, or 0 if none.

    Every rank must call this. Like `torch.load`, it unpickles: load only what you trust. If it
    fails after it has begun to overwrite tensors, it leaves them NaN.
    """
    parts = make_checkpointers({"model": model, "optimizer": optimizer, **others})
    record = load_parts(Path(directory), model, parts, step)
    return int(record["step"]) if record else 0


def load_parts(
    root: Path, model: nn.Module, parts: Parts, step: int | None, optional: Container[str] = ()
) -> dict[str, Any] | None:
    """Do the work of `load_checkpoint`, and return the checkpoint's record, or None.

    The parts in `optional` are left as they are if the checkpoint lacks them.
    """
    background.wait_for_checkpoint()
    collective = AllRanksRunner(_CALL, f"cannot read {root}")
    candidates = collective.on_rank_zero(lambda: folders.find_checkpoints(root, step))
    if not candidates:
        logger.info("No checkpoint in %s; starting from step 0.", root)
        ensure_run_id()
        return None
    # A `state_dict` may be a collective, so take them before anything that can fail on one rank.
    current = {label: part.state_to_save()[0] for label, part in parts.items()}
    is_overwritten = False

    def read(folder: Path) -> _PreparedLoad:
        """Read one checkpoint. If any rank finds damage, all raise `CheckpointDamaged`."""
        nonlocal is_overwritten
        if folder != candidates[0]:
            gc.collect()  # The last attempt's traceback holds the tensors that it allocated.
        collective = AllRanksRunner(_CALL, f"cannot load {folder}")
        checkpoint = collective.on_rank_zero(lambda: folders.read_checkpoint_index(folder))
        collective.on_every_rank(lambda: checkpoint.check_sizes(collective.rank, collective.size))
        # Nothing is changed until every rank has found that the checkpoint fits.
        held = checkpoint.record["parts"]
        wanted = {k: part for k, part in parts.items() if k in held or k not in optional}
        load = collective.on_every_rank(lambda: _prepare(checkpoint, wanted, current, collective))
        by_name = _by_stored_name(load.reader, load.targets)
        try:
            collective.on_every_rank(lambda: load.reader.read_into(by_name))
        except EzpzError:
            is_overwritten = True
            fill_with_nan(by_name.values())
            raise
        return load

    try:
        load = folders.use_intact_checkpoint(candidates, read, logger.warning)
    except EzpzError as error:
        if is_overwritten:
            raise EzpzError(f"{error}. {NAN_FILLED_MESSAGE}") from error.__cause__
        raise
    folder, record = load.reader.folder, load.reader.record
    for label, tensors in load.targets.items():
        parts[label].restore(tensors, load.own[label])
    if load.random_state:
        restore_random_state(load.random_state)
    resumed_steps[unwrap_model(model)] = folder.absolute().parent.resolve(), record["step"]
    remember_loaded_run_id(record.get("run"), "optimizer" in parts, record.get("time"))
    saved_by = record["world_size"]
    resized = f" (saved by {saved_by} ranks)" if saved_by != collective.size else ""
    logger.info("Loaded %s%s.", folder, resized)
    return record


def _prepare(
    files: CheckpointFiles, parts: Parts, current: Mapping[str, Tensors], ranks: AllRanksRunner
) -> _PreparedLoad:
    reader = CheckpointReader(files, pipeline_stage(), current_device)
    folder, record = reader.folder, reader.record
    if absent := [label for label in parts if label not in record["parts"]]:
        raise EzpzError(
            f"{folder} holds {', '.join(record['parts'])} but no {absent[0]}; leave it out"
        )
    if record["stages"] not in (None, pipeline_stage_count()):
        raise EzpzError(f"{folder} has {record['stages']} pipeline stages; load it with as many")
    own, random_state = _read_rank_state(reader, parts, ranks.rank, ranks.size)
    weights = {
        label: current[label] for label in parts if isinstance(parts[label], ModelCheckpointer)
    }
    if not reader.absent_names.isdisjoint(_by_stored_name(reader, weights)):
        reader.absent_names = set()  # This rank now has layers that were another's.
    targets = {}
    for label, part in parts.items():
        saved = SavedObjectReader(reader, label)
        targets[label] = part.tensors_to_load_into(current[label], saved, own[label])
        _check_fit(folder, label, targets[label], saved.layouts)
    reader.require_sharding_as_saved(_by_stored_name(reader, targets))
    return _PreparedLoad(reader, targets, own, random_state)


def _by_stored_name(reader: CheckpointReader, targets: Mapping[str, Tensors]) -> Tensors:
    stage = reader.pipeline_key_prefix
    return {f"{stage}{label}.{name}": x for label in targets for name, x in targets[label].items()}


def _read_rank_state(
    reader: CheckpointReader, parts: Parts, rank: int, size: int
) -> tuple[dict[str, Any], Any]:
    """Return each part's unpickled state for this rank, and its random state if it saved one."""
    record = reader.record
    if size == record["world_size"]:
        entry = reader.read_as_saved_rank(rank)
        rng_state = entry["random"]
    else:
        for label in parts:
            _refuse_per_rank(reader, label, size)
        sources = record.get("stage_ranks", ())
        has_stage = len(sources) == pipeline_stage_count()
        source = sources[pipeline_stage()] if has_stage else rank % record["world_size"]
        entry = reader.rank_rng_and_keys(source)
        # A new rank keeps its own stream instead of repeating another's.
        rng_state = (
            reader.rank_rng_and_keys(rank)["random"] if rank < record["world_size"] else None
        )
    if record["format"] == 1:  # That format has the state itself, not the names of pieces.
        return entry["parts"], rng_state
    small = entry.get("pieces", {})  # Since format 4, the entry itself has the small pieces.

    def read(names: Iterable[str]) -> Tensors:
        return {name: small[name] if name in small else reader.read([name])[name] for name in names}

    own = {label: rank_state.join_state_dict(entry["parts"][label], read) for label in parts}
    return own, rng_state


def _refuse_per_rank(reader: CheckpointReader, label: str, size: int) -> None:
    prefix = f"{reader.pipeline_key_prefix}{label}."
    names = [label, *(prefix + name for name in reader.layouts(prefix))]
    if differing := reader.rank_specific_names(names):
        other_way = f"leave {label}= out"
        if label.startswith("loader"):
            other_way += ", or give ezpz.steps a new data_version= to start the data again"
        if label == "model":
            other_way = "take one rank's weights with `ezpz checkpoint export --rank`"
        raise EzpzError(
            f"{differing[0]} differs from rank to rank in {reader.folder}, so it cannot be loaded "
            f"on {size}; resume on {reader.record['world_size']} ranks, or {other_way}"
        )


def _check_fit(folder: Path, label: str, targets: Tensors, saved: StoredLayouts) -> None:
    if any(tensor.is_meta for tensor in targets.values()):
        raise EzpzError(f"the {label} is on the meta device; give it to ezpz.wrap_model first")
    problems = [f"it has no {name}" for name in targets if name not in saved]
    if pipeline_stage_count() == 1:  # Otherwise the extra ones are other stages'.
        problems += [f"it has an extra {name}" for name in saved if name not in targets]
    for name, tensor in targets.items():
        if name in saved and saved[name].size != tensor.shape:
            problems.append(f"its {name} is {tuple(saved[name].size)}, not {tuple(tensor.shape)}")
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise EzpzError(
            f"{folder} does not fit this {label} ({problems[0]}{more}); "
            "build it as the saving run did, or use another directory"
        )
