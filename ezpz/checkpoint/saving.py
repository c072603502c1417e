"""Saves a checkpoint with torch's planner and writer, but over ezpz's own connections."""

import contextlib
import operator
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.optim import Optimizer

from ezpz.checkpoint import replicas
from ezpz.checkpoint.loading import resumed_steps
from ezpz.checkpoint.optimizer_state import OptimizerCheckpointer
from ezpz.checkpoint.parts import ModelCheckpointer, Parts, make_checkpointers, require_finite
from ezpz.checkpoint.snapshot import StateSnapshot
from ezpz.checkpoint_io import background, checksums, folders
from ezpz.checkpoint_io.checksums import ChecksumLocation, ChecksumWriter
from ezpz.checkpoint_io.reader import pipeline_key_prefix
from ezpz.checkpoint_io.tensors import Tensors
from ezpz.common.errors import EzpzError
from ezpz.common.files import HeldLock
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.model_tensors import unwrap_model
from ezpz.log import get_logger
from ezpz.utils.run_identity import ensure_run_id

logger = get_logger(__name__)

_CALL = "save_checkpoint"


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
    parts = make_checkpointers({"model": model, "optimizer": optimizer, **others})
    return save_parts(Path(directory), model, parts, step, keep, wait, allow_nonfinite)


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

    def collect() -> None:
        for label, part in parts.items():
            tensors, own[label] = part.state_to_save()
            shared.update({f"{label}.{name}": tensor for name, tensor in tensors.items()})
        require_finite(parts, shared, allow_nonfinite, step, root)

    collective.on_every_rank(collect)
    stages = replicas.stage_count_if_keys_collide(collective, shared)
    stage = pipeline_key_prefix(stages, replicas.pipeline_stage())
    broadcast = {
        f"{stage}{label}.{name}"
        for label, part in parts.items()
        if isinstance(part, ModelCheckpointer)
        for name in part.ddp_broadcast_buffer_names()
    }
    staged = {stage + name: tensor for name, tensor in shared.items()}
    snapshot = StateSnapshot(staged, own, collective.size, broadcast)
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


class _ChecksumFileSystem(FileSystem):
    """A file system for torch's writer that gives each data file a checksum table."""

    def __init__(self) -> None:
        self.tables: dict[str, ChecksumLocation | None] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        path = Path(path)
        is_data = path.suffix == ".distcp"
        with ChecksumWriter(path) if is_data and checksums.xxh3_64 else path.open(mode) as stream:
            yield stream
        if is_data:
            self.tables[path.name] = stream.table if isinstance(stream, ChecksumWriter) else None


class _Save(DefaultSavePlanner):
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
        # The other ranks compare their copies with the lowest rank's.
        super().__init__(dedup_save_to_lowest_rank=True)
        self._snapshot, self._root, self._keep, self._model = snapshot, root, keep, model
        self._record, self._step = record, record["step"]
        self._lock: HeldLock | None = None
        failure = f"step {self._step} was not saved, and earlier checkpoints in {root} are intact"
        self._collective = AllRanksRunner(_CALL, failure)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._snapshot.tensors[write_item.index.fqn]

    def begin(self) -> Path:
        partial, self._lock = folders.create_temp_checkpoint_dir(self._root, self._step)
        return partial

    def write(self) -> None:
        collective, snapshot = self._collective, self._snapshot
        self._writer = FileSystemWriter(self.partial)
        self._writer.fs = self._files = _ChecksumFileSystem()
        if threading.current_thread() is not threading.main_thread():
            # Copying ahead uses a stream of the thread's GPU, which in a new thread is GPU 0.
            self._writer.per_thread_copy_ahead = 0
        try:
            self._record["per_rank"] = snapshot.find_rank_differences(collective)
            plan = collective.run_and_scatter(
                lambda: snapshot.make_save_plan(collective.rank), self._plan_all_ranks
            )
            collective.run_and_reduce(lambda: [self._write_data(plan)], operator.add, self._finish)
        except EzpzError:
            if collective.rank == 0:
                shutil.rmtree(self.partial, ignore_errors=True)
            raise
        finally:
            self._lock = None
        if self._resumed_step() is not None:
            del resumed_steps[self._model]

    def _resumed_step(self) -> int | None:
        directory, step = resumed_steps.get(self._model, (None, None))
        return step if directory == self._root.resolve() else None

    def _plan_all_ranks(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._writer.set_up_storage_writer(True, rank=0)
        plans, self._metadata = self.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def _write_data(self, plan: SavePlan) -> tuple[Any, dict[str, ChecksumLocation | None]]:
        return self._writer.write_data(plan, self).wait(), self._files.tables

    def _finish(self, results: list[tuple[Any, dict[str, ChecksumLocation | None]]]) -> None:
        self._writer.finish(self._metadata, [written for written, _ in results])
        tables = {name: table for _, files in results for name, table in files.items()}
        folders.mark_checkpoint_complete(self.partial, self._record, tables)
        if moved := folders.abandon_later_checkpoints(self._root, self._step, self._resumed_step()):
            logger.warning(
                "Moved %s to %s, since step %d does not continue from there. No run resumes "
                "from that folder, and keep= leaves it alone.",
                ", ".join(folder.name for folder in moved),
                moved[0].parent,
                self._step,
            )
        folders.commit_checkpoint(self.partial, self._step)
        if self._keep:
            folders.prune_checkpoints(self._root, self._keep, self._record["automatic"])
