"""Writes a checkpoint with torch's planner and writer, which talk over ezpz's tree."""

import contextlib
import fnmatch
import operator
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.optim import Optimizer

from ezpz.checkpoint import loading
from ezpz.checkpoint.collective_step import CollectiveStep
from ezpz.checkpoint.optimizer_state import OptimizerPart
from ezpz.checkpoint.parts import CheckpointPart, ModelPart, make_checkpoint_parts
from ezpz.checkpoint.replicas import rank_of_each_stage, stage_count_if_names_collide, stage_prefix
from ezpz.checkpoint.snapshot import StateSnapshot
from ezpz.checkpoint_io import background, checksums, folders
from ezpz.checkpoint_io.checksums import ChecksumTable, ChecksumWriter
from ezpz.checkpoint_io.tensors import Tensors, find_nonfinite_tensors
from ezpz.common.errors import EzpzError
from ezpz.common.files import HeldLock
from ezpz.distributed.collective_schedule import called_on_all_ranks
from ezpz.log import get_logger
from ezpz.utils.run_identity import ensure_run_id

logger = get_logger(__name__)

_CALL = "save_checkpoint"


@called_on_all_ranks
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
    """Write `directory/step-N` and return it. Every rank must call this.

    `step` is the number of steps that are done. `keep` removes all but the last so many.
    With `wait=False` this returns once the state is copied; see `wait_for_checkpoint`.
    State that is not finite is an error, unless `allow_nonfinite` has a pattern for its name.
    Each further keyword names one more object with a `state_dict`, as in `ema=ema`.
    """
    step, root = operator.index(step), Path(directory)
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    parts = make_checkpoint_parts({"model": model, "optimizer": optimizer, **others})
    background.wait_for_checkpoint()
    together = CollectiveStep(_CALL, f"cannot write to {root}")
    _agree_on_opaque_shards(together, parts)
    shared: Tensors = {}
    own: dict[str, Any] = {}

    def collect() -> None:
        for label, part in parts.items():
            tensors, own[label] = part.state()
            shared.update({f"{label}.{name}": tensor for name, tensor in tensors.items()})
        if names := _diverged(parts, shared, allow_nonfinite):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise EzpzError(
                f"step {step} was not saved: there is a NaN or an infinity in {names[0]}{more}, "
                f"so training has diverged. Earlier checkpoints in {root} are intact; resume with "
                f"safer settings, or pass allow_nonfinite={names[0]!r} if such values are meant"
            )

    together.on_each(collect)
    stages = stage_count_if_names_collide(together, shared)
    stage = stage_prefix(stages)
    broadcast = {
        f"{stage}{label}.{name}"
        for label, part in parts.items()
        if isinstance(part, ModelPart)
        for name in part.broadcast_buffers()
    }
    staged = {stage + name: tensor for name, tensor in shared.items()}
    snapshot = StateSnapshot(staged, own, together.size, broadcast)
    if not wait:
        snapshot.copy_to_host()

    record = {
        "step": step,
        "world_size": together.size,
        "parts": list(parts),
        "stages": stages,
        "stage_ranks": rank_of_each_stage(),
        "run": ensure_run_id(),
        "time": time.time(),
    }
    save = _Save(snapshot, root.absolute(), keep, record, model)
    save.partial = together.on_first(save.begin)
    if wait:
        save.write()
    else:
        background.start_background_save(save.write)
    return root / f"step-{step}"


def _agree_on_opaque_shards(together: CollectiveStep, parts: Mapping[str, CheckpointPart]) -> None:
    """A shard's size can decide whether it is quantised, so one rank's may be and another's not."""
    optimizers = {label: part for label, part in parts.items() if isinstance(part, OptimizerPart)}
    opaque = together.reduce(
        lambda: {label for label, part in optimizers.items() if part.has_opaque_shards()},
        operator.or_,
        lambda labels: labels,
    )
    for label, part in optimizers.items():
        part.keeps_shards_local = label in opaque


def _diverged(
    parts: Mapping[str, CheckpointPart], tensors: Tensors, allowed: str | Iterable[str]
) -> list[str]:
    """Return what is not finite. What is not trained may be infinite, as a mask is."""
    trainable = {
        f"{label}.{name}"
        for label, part in parts.items()
        if isinstance(part, ModelPart)
        for name in part.trainable()
    }
    optimizers = tuple(f"{k}." for k, part in parts.items() if isinstance(part, OptimizerPart))
    untrained = {name for name in tensors.keys() - trainable if not name.startswith(optimizers)}
    patterns = [allowed] if isinstance(allowed, str) else list(allowed)
    return [
        name
        for name in find_nonfinite_tensors(tensors, may_be_infinite=untrained)
        if name not in patterns and not any(fnmatch.fnmatchcase(name, each) for each in patterns)
    ]


class _HashingFileSystem(FileSystem):
    """Notes each data file that torch's writer writes, and gives it a table of hashes."""

    def __init__(self) -> None:
        self.tables: dict[str, ChecksumTable | None] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        path = Path(path)
        is_data = path.suffix == ".distcp"
        with ChecksumWriter(path) if is_data and checksums.xxh3_64 else path.open(mode) as stream:
            yield stream
        if is_data:
            self.tables[path.name] = stream.table if isinstance(stream, ChecksumWriter) else None


class _Save(DefaultSavePlanner):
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
        self._hold: HeldLock | None = None
        self._metadata: Metadata | None = None
        failure = f"step {self._step} was not saved, and earlier checkpoints in {root} are intact"
        self._together = CollectiveStep(_CALL, failure)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._snapshot.tensors[write_item.index.fqn]

    def begin(self) -> Path:
        partial, self._hold = folders.create_partial_folder(self._root, self._step)
        return partial

    def write(self) -> None:
        together = self._together
        self._writer = FileSystemWriter(self.partial)
        self._writer.fs = files = _HashingFileSystem()
        if threading.current_thread() is not threading.main_thread():
            # Copying ahead uses a stream of the thread's GPU, which in a new thread is GPU 0.
            self._writer.per_thread_copy_ahead = 0
        try:
            self._record["per_rank"] = self._snapshot.find_differences(together)
            plan = together.scatter(lambda: self._snapshot.plan(together.rank), self._share_out)
            together.gather(
                lambda: (self._writer.write_data(plan, self).wait(), files.tables),
                self._finish,
            )
        except EzpzError:
            if together.rank == 0:
                shutil.rmtree(self.partial, ignore_errors=True)
            raise
        finally:
            self._hold = None
        loading.forget_loaded_step(self._model, self._root)

    def _share_out(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._writer.set_up_storage_writer(True, rank=0)
        plans, self._metadata = self.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def _finish(self, results: list[tuple[Any, dict[str, ChecksumTable | None]]]) -> None:
        assert self._metadata
        self._writer.finish(self._metadata, [written for written, _ in results])
        tables = {name: table for _, files in results for name, table in files.items()}
        folders.write_completion_record(self.partial, self._record, tables)
        resumed_from = loading.step_loaded_from(self._model, self._root)
        if moved := folders.abandon_later_steps(self._root, self._step, resumed_from):
            logger.warning(
                "Moved %s to %s, since step %d does not continue from there. No run resumes "
                "from that folder, and keep= leaves it alone.",
                ", ".join(folder.name for folder in moved),
                moved[0].parent,
                self._step,
            )
        folders.publish_checkpoint(self.partial, self._step)
        if self._keep:
            folders.prune_checkpoints(self._root, self._keep)
