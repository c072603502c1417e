"""The training loop that saves and resumes by itself: `ezpz.steps`."""

import collections
import contextlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ezpz import torch_private
from ezpz.checkpoint import loop_checks
from ezpz.checkpoint.autosave import AutoSaver
from ezpz.checkpoint.data.base import DataPosition, is_position
from ezpz.checkpoint.data.tracking import position_for_steps
from ezpz.common.errors import EzpzError
from ezpz.distributed.seeds import get_random_state, restore_random_state
from ezpz.distributed.setup import TrainingStopped
from ezpz.log import get_logger

logger = get_logger(__name__)

_OWN_PART = "ezpz-steps"


def steps(
    directory: str | os.PathLike[str] | None,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    loader: Iterable[Any] | None = None,
    *,
    total: int,
    accumulate: int | None = None,
    save_every: int | None = None,
    keep: int | None = 3,
    resume: bool = True,
    data_version: str | int | None = None,
    allow_nonfinite: str | Iterable[str] = (),
    **others: Any,
) -> "TrainingLoop":
    """Resume from `directory`, and return a loop that yields `(step, batch)` up to `total` steps.

    Every rank must call this. The loop crosses epochs and saves by itself. When the job is about to
    end, it saves and ends the program with status 0, so code after it runs only once training is
    done. `accumulate=N` makes `batch` a list of N batches. `save_every` fixes the steps between
    saves to disk, of which the newest `keep` stay. A new `data_version` starts the loader from its
    beginning. Each further keyword is another object with a `state_dict`, as in `ema=ema`.
    """
    loop_checks.check_counts(total, accumulate=accumulate, save_every=save_every, keep=keep)
    loop_checks.check_types(model, optimizer, loader)
    torch_private.fix_ddp_buckets(model)
    position = None if loader is None else position_for_steps(loader)
    loop = TrainingLoop(position, operator.index(total), accumulate)
    if directory is not None:
        objects = {"model": model, "optimizer": optimizer, **others}
        loop_checks.require_schedulers_named(objects)
        saver = AutoSaver(Path(directory), objects, save_every, keep, allow_nonfinite)
        if not resume:
            saver.start_afresh()
        loop.resume(saver, "loader" if data_version is None else f"loader-{data_version}")
    return loop


class TrainingLoop:
    """The loop that `ezpz.steps` returns. `start` is the step at which this job begins."""

    def __init__(self, position: DataPosition | None, total: int, accumulate: int | None) -> None:
        self.start, self.total = 0, total
        self._position, self._accumulate = position, accumulate
        self._batches = position.for_ever() if position else itertools.repeat(None)
        self._saver: AutoSaver | None = None
        self._own = _Notes({"total": total, "is_stopped": False})
        self._resumed_random_state: dict[str, Any] | None = None
        self._has_run = False

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return self._position.epoch if self._position else 0

    def save(self) -> None:
        """Have this step saved to disk as it ends, and kept. Every rank must call this."""
        if self._saver:
            self._saver.request_save()

    def stop(self) -> None:
        """End the training with this step, in later jobs too. Every rank must call this."""
        self._own.now["is_stopped"] = True

    def __len__(self) -> int:
        return 0 if self._own.now["is_stopped"] else max(self.total - self.start, 0)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._has_run:
            raise EzpzError("this loop has run already; call ezpz.steps again to resume it")
        self._has_run, saver, done = True, self._saver, self.start
        if self._resumed_random_state:  # The program may have drawn numbers since the load.
            restore_random_state(self._resumed_random_state)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.persistent_workers_seeded_apart())
            if self._position:
                stack.enter_context(contextlib.closing(self._batches))  # type: ignore[type-var]
                stack.callback(setattr, self._position, "sets_epoch", False)
            if saver:
                stack.enter_context(saver.in_loop(self.start))
            while done < self.total and not self._own.now["is_stopped"]:
                batches = [next(self._batches) for _ in range(self._accumulate or 1)]
                try:
                    yield done, batches if self._accumulate else batches.pop()
                except GeneratorExit:  # A `break`, or an error, perhaps in the middle of the step.
                    if not self._own.now["is_stopped"]:
                        if saver:
                            saver.after_break(done + 1)
                        raise
                done += 1
                is_last = done == self.total or self._own.now["is_stopped"]
                if saver and not is_last and saver.after_step(done):
                    logger.info("Saved step %d of %d, and stopping.", done, self.total)
                    raise TrainingStopped
            if saver:
                saver.finish(done)

    def resume(self, saver: AutoSaver, label: str) -> None:
        """Load the latest state through `saver`, which saves the loader's position as `label`."""
        position = _NotedPosition(self._position) if self._position else None
        self._own.now["settings"] = loop_checks.optimizer_settings(saver.objects)
        saver.objects |= {label: position, _OWN_PART: self._own}
        self._saver = saver
        self.start, saved_labels = saver.resume(self.total, optional=[label, _OWN_PART])
        if not self.start:
            return
        self._resumed_random_state, saved = get_random_state(), self._own.saved
        if saved.get("is_stopped") and saved["total"] == self.total:
            logger.info("The training stopped at step %d. To go on, change total=.", self.start)
            self.stop()
        for warning in loop_checks.describe_changes(saved, self._own.now, self.start):
            logger.warning(warning)
        if not position or position.was_loaded or not len(self):
            return
        if label != "loader" or any(other.startswith("loader-") for other in saved_labels):
            logger.info("The data_version is new, so the loader starts from its beginning.")
            return
        count = self.start * (self._accumulate or 1)
        logger.warning("The checkpoint has no data position; going on after batch %d.", count)
        if not position.position.jump_to(count):
            collections.deque(itertools.islice(self._batches, count), maxlen=0)


class _Notes:
    """What the loop saves of itself: how things are `now`, and how they were in the checkpoint."""

    def __init__(self, now: dict[str, Any]) -> None:
        self.now, self.saved = now, dict[str, Any]()

    def state_dict(self) -> dict[str, Any]:
        # The optimizer keeps the settings of the run's first job, whatever later ones pass.
        return {**self.now, "settings": self.saved.get("settings", self.now["settings"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state


class _NotedPosition:
    """A loader's position that knows whether a checkpoint had it."""

    def __init__(self, position: DataPosition) -> None:
        self.position, self.was_loaded = position, False
        self.state_dict = position.state_dict

    def load_state_dict(self, state: Any) -> None:
        # `save_checkpoint` stores the bare state of a loader that has one, and not its epoch.
        if is_position(state) or self.position.takes_loaders_own_state:
            self.position.load_state_dict(state)
        self.was_loaded = is_position(state)
