"""Saves a checkpoint: each rank writes a data file, and rank 0 the index and the record."""

import contextlib
import operator
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ezpz.checkpoint import replicas
from ezpz.checkpoint.loading import resumed_steps
from ezpz.checkpoint.optimizer_state import OptimizerCheckpointer
from ezpz.checkpoint.parts import ModelCheckpointer, Parts, make_checkpointers, require_finite
from ezpz.checkpoint.pruning import prune_checkpoints
from ezpz.checkpoint.snapshot import StateSnapshot
from ezpz.checkpoint_io import background, folders
from ezpz.checkpoint_io.data_files import write_data_file
from ezpz.checkpoint_io.index import DATA_FILE_NAME, CheckpointIndex, WrittenFiles
from ezpz.checkpoint_io.reader import pipeline_key_prefix
from ezpz.checkpoint_io.shards import LocalShard, describe_shards
from ezpz.checkpoint_io.tensors import Tensors
from ezpz.checkpoint_io.torch_index import pickle_torch_index
from ezpz.common.errors import EzpzError
from ezpz.common.files import HeldLock
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.model_tensors import unwrap_model
from ezpz.log import get_logger
from ezpz.utils.run_identity import ensure_run_id

logger = get_logger(__name__)

_CALL = "save_checkpoint"
_loop_directories: list[Path] = []


@join_collectives_first
def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int,
    keep: int | None = None,
    wait: bool = True,
    allow_nonfinite: str | Iterable[str] = (),
    **others: Any,
) -> Path:
    """Save a model and its optimizer in `directory/step-N`, and return that folder.

    Every rank must call this. `step` is the number of finished steps, and `keep` removes all but
    the newest so many checkpoints. With `wait=False` this returns once the state is copied; see
    `wait_for_checkpoint`. A NaN or infinity is an error, unless `allow_nonfinite` has a pattern for
    its name. Each further keyword is another object with a `state_dict`, as in `ema=ema`.
    """
    if Path(directory).resolve() in _loop_directories:
        raise EzpzError(
            f"ezpz.steps resumes from {directory}, and would take this checkpoint for its own; "
            "call the loop's save(), or use another directory"
        )
    parts = make_checkpointers({"model": model, "optimizer": optimizer, **others})
    return save_parts(Path(directory), model, parts, step, keep, wait, allow_nonfinite)


@contextlib.contextmanager
def reserved_for_a_loop(directory: Path) -> Iterator[None]:
    """Have `save_checkpoint` refuse a directory for the length of a block."""
    _loop_directories.append(resolved := directory.resolve())
    try:
        yield
    finally:
        _loop_directories.remove(resolved)


def save_parts(
    root: Path,
    model: nn.Module,
    parts: Parts,
    step: int,
    keep: int | None,
    wait: bool,
    allow_nonfinite: str | Iterable[str],
    is_automatic: bool = False,
) -> Path:
    """Do the work of `save_checkpoint`. An automatic save prunes only other automatic ones."""
    step = operator.index(step)
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    background.wait_for_checkpoint()
    collective = AllRanksRunner(_CALL, f"cannot write to {root}")
    _agree_on_opaque_shards(collective, parts)
    shared: Tensors = {}
    own: dict[str, Any] = {}

    def collect() -> dict[str, LocalShard]:
        for label, part in parts.items():
            tensors, own[label] = part.state_to_save()
            shared.update({f"{label}.{name}": tensor for name, tensor in tensors.items()})
        require_finite(parts, shared, allow_nonfinite, step, root)
        return describe_shards(shared, collective.rank)

    shards = collective.on_every_rank(collect)
    stages = replicas.stage_count_if_keys_collide(collective, shared)
    stage = pipeline_key_prefix(stages, replicas.pipeline_stage())
    broadcast = {
        f"{stage}{label}.{name}"
        for label, part in parts.items()
        if isinstance(part, ModelCheckpointer)
        for name in part.ddp_broadcast_buffer_names()
    }
    staged = {stage + name: tensor for name, tensor in shared.items()}
    shards = {stage + name: shard for name, shard in shards.items()}
    snapshot = StateSnapshot(staged, shards, own, collective.size, broadcast)
    if not wait:
        snapshot.copy_to_host()

    record = {
        "step": step,
        "world_size": collective.size,
        "parts": list(parts),
        "stages": stages,
        "stage_ranks": replicas.ranks_in_own_pipeline(),
        "run": ensure_run_id(),
        "time": time.time(),
        "automatic": is_automatic,
    }
    save = _Save(snapshot, root.absolute(), keep, record, unwrap_model(model))
    save.partial = collective.on_rank_zero(save.begin)
    if wait:
        save.write()
    else:
        background.run_save_in_thread(save.write)
    return root / f"step-{step}"


def _agree_on_opaque_shards(collective: AllRanksRunner, parts: Parts) -> None:
    """Make all ranks store an optimizer alike, though only some may have quantised shards."""
    optimizers = {
        label: part for label, part in parts.items() if isinstance(part, OptimizerCheckpointer)
    }
    opaque = collective.run_and_reduce(
        lambda: {label for label, part in optimizers.items() if part.has_tensor_subclass_shards()},
        operator.or_,
        lambda labels: labels,
    )
    for label, part in optimizers.items():
        part.keeps_shards_local = label in opaque


class _Save:
    """One save of a snapshot: `begin` runs on rank 0, and then `write` on every rank."""

    partial: Path

    def __init__(
        self,
        snapshot: StateSnapshot,
        root: Path,
        keep: int | None,
        record: dict[str, Any],
        model: nn.Module,
    ) -> None:
        self._snapshot, self._root, self._keep, self._model = snapshot, root, keep, model
        self._record, self._step = record, record["step"]
        self._lock: HeldLock | None = None
        failure = f"step {self._step} was not saved, and earlier checkpoints in {root} are intact"
        self._collective = AllRanksRunner(_CALL, failure)

    def begin(self) -> Path:
        partial, self._lock = folders.create_temp_checkpoint_dir(self._root, self._step)
        return partial

    def write(self) -> None:
        collective, snapshot = self._collective, self._snapshot
        path = self.partial / DATA_FILE_NAME.format(collective.rank)
        try:
            plan = snapshot.plan(collective)
            self._record["per_rank"] = plan.per_rank
            collective.run_and_reduce(
                lambda: write_data_file(path, snapshot.file_contents(plan, collective.rank)),
                WrittenFiles.merge,
                self._finish,
            )
        except EzpzError:
            if collective.rank == 0:
                shutil.rmtree(self.partial, ignore_errors=True)
            raise
        finally:
            self._lock = None
        if self._resumed_step() is not None:
            del resumed_steps[self._model]
        if self._keep:
            failure = (
                f"step {self._step} was saved, but older ones in {self._root} were not removed"
            )
            pruning = AllRanksRunner(_CALL, failure)
            prune_checkpoints(pruning, self._root, self._keep, self._record["automatic"])

    def _resumed_step(self) -> int | None:
        directory, step = resumed_steps.get(self._model, (None, None))
        return step if directory == self._root.resolve() else None

    def _finish(self, written: WrittenFiles) -> None:
        planner = self._snapshot.planner
        index = CheckpointIndex.build(planner.indexed_tensors, planner.rank_lists, written)
        folders.mark_checkpoint_complete(
            self.partial, self._record, pickle_torch_index(index), index.encode()
        )
        if moved := folders.abandon_later_checkpoints(self._root, self._step, self._resumed_step()):
            logger.warning(
                "Moved %s to %s, since step %d does not continue from there. No run resumes "
                "from that folder, and keep= leaves it alone.",
                ", ".join(folder.name for folder in moved),
                moved[0].parent,
                self._step,
            )
        folders.commit_checkpoint(self.partial, self._step)
