"""Writes a checkpoint with torch's planner and writer, which talk over ezpz's tree."""

import operator
import os
import shutil
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.optim import Optimizer

from ezpz.checkpoint import background, folders
from ezpz.checkpoint.parts import make_parts
from ezpz.checkpoint.snapshot import Snapshot
from ezpz.checkpoint.stages import stage_prefix, stages_with_like_names
from ezpz.checkpoint.together import Together
from ezpz.distributed.waits import waiting
from ezpz.errors import EzpzError
from ezpz.log import get_logger
from ezpz.utils.holding import Hold
from ezpz.utils.identity import ensure_run_id

logger = get_logger(__name__)

_CALL = "save_checkpoint"


@waiting
def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int,
    keep: int | None = None,
    wait: bool = True,
    **others: Any,
) -> Path:
    """Write `directory/step-N` and return it. Every rank must call this.

    `step` is the number of steps that are done. `keep` removes all but the last so many.
    With `wait=False` this returns once the state is copied; see `wait_for_checkpoint`.
    Each keyword names one more object with a `state_dict`, as in `scheduler=scheduler`.
    """
    step, root = operator.index(step), Path(directory)
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    parts = make_parts({"model": model, "optimizer": optimizer, **others})
    background.wait_for_checkpoint()
    shared: dict[str, torch.Tensor] = {}
    own: dict[str, Any] = {}
    for label, part in parts.items():
        tensors, own[label] = part.state()
        shared |= {f"{label}.{name}": tensor for name, tensor in tensors.items()}
    together = Together(_CALL, f"cannot write to {root}")
    stages = stages_with_like_names(together, shared)
    snapshot = Snapshot({stage_prefix(stages) + name: t for name, t in shared.items()}, own)
    if not wait:
        snapshot.copy_to_host()

    record = {"world_size": together.size, "parts": list(parts), "stages": stages}
    save = _Save(snapshot, root.absolute(), step, keep, {**record, "run": ensure_run_id()})
    save.partial = together.on_first(save.begin)
    if wait:
        save.write()
    else:
        background.start(save.write)
    return root / f"step-{step}"


class _Save(DefaultSavePlanner):
    partial: Path

    def __init__(
        self, snapshot: Snapshot, root: Path, step: int, keep: int | None, record: dict[str, Any]
    ) -> None:
        # Rank 0's copy of what is replicated: DDP's buffers differ between ranks until a forward.
        super().__init__(dedup_save_to_lowest_rank=True)
        self._snapshot, self._root, self._step, self._keep = snapshot, root, step, keep
        self._record = record
        self._hold: Hold | None = None
        self._metadata: Metadata | None = None
        failure = f"step {step} was not saved, and earlier checkpoints in {root} are intact"
        self._together = Together(_CALL, failure)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._snapshot.tensors[write_item.index.fqn]

    def begin(self) -> Path:
        partial, self._hold = folders.begin(self._root, self._step)
        return partial

    def write(self) -> None:
        together = self._together
        self._writer = FileSystemWriter(self.partial)
        if threading.current_thread() is not threading.main_thread():
            # Copying ahead uses a stream of the thread's GPU, which in a new thread is GPU 0.
            self._writer.per_thread_copy_ahead = 0
        try:
            plan = together.scatter(lambda: self._snapshot.plan(together.rank), self._share_out)
            together.gather(lambda: self._writer.write_data(plan, self).wait(), self._finish)
        except EzpzError:
            if together.rank == 0:
                shutil.rmtree(self.partial, ignore_errors=True)
            raise
        finally:
            self._hold = None

    def _share_out(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._writer.set_up_storage_writer(True, rank=0)
        plans, self._metadata = self.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def _finish(self, results: list[Any]) -> None:
        assert self._metadata
        self._writer.finish(self._metadata, results)
        folders.publish(self.partial, self._step, self._record)
        if self._keep:
            folders.prune(self._root, self._step, self._keep)
        if (latest := max(folders.complete_steps(self._root))) > self._step:
            logger.warning(
                "%s also has step %d, which load_checkpoint will prefer.", self._root, latest
            )
