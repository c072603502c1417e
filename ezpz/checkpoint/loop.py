"""The training loop that saves and resumes by itself: `ezpz.steps`."""

import collections
import contextlib
import itertools
import operator
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ezpz import torch_private
from ezpz.checkpoint.data.base import DataPosition, is_position
from ezpz.checkpoint.data.tracking import position_for_steps
from ezpz.checkpoint.loading import load_parts
from ezpz.checkpoint.memory.room import spare_memory
from ezpz.checkpoint.memory.state_file import RankState
from ezpz.checkpoint.memory.store import MemoryCheckpoints, open_memory_checkpoints
from ezpz.checkpoint.pacing import Decision, SavePacer, Vote
from ezpz.checkpoint.parts import Parts, make_checkpointers
from ezpz.checkpoint.saving import save_parts
from ezpz.checkpoint_io import background, folders
from ezpz.common.environment import NOTES_VARIABLE, RESUMABLE_PREFIX
from ezpz.common.errors import EzpzError
from ezpz.distributed import stop_signals
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.seeds import get_random_state, restore_random_state
from ezpz.distributed.world import ranks_per_node
from ezpz.log import get_logger

logger = get_logger(__name__)

_CALL = "ezpz.steps"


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
    counts = {"accumulate": accumulate, "save_every": save_every, "keep": keep}
    for name, count in {"total": total, **counts}.items():
        least = 0 if name == "total" else 1
        is_whole = hasattr(count, "__index__") and not isinstance(count, bool)
        if not (operator.index(count) >= least if is_whole else count is None and least):  # type: ignore[arg-type]
            raise ValueError(f"{name} must be a whole number of {least} or more, not {count!r}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not (loader is None or isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"the loader must be iterable or None, not {type(loader).__name__}")
    position = None if loader is None else position_for_steps(loader)
    torch_private.fix_ddp_buckets(model)
    loop = TrainingLoop(position, operator.index(total), accumulate)
    if directory is not None:
        label = "loader" if data_version is None else f"loader-{data_version}"
        objects = {"model": model, "optimizer": optimizer, **others}
        saver = _Saver(Path(directory), objects, save_every, keep, allow_nonfinite)
        loop.attach(saver, label, resume)
    return loop


class TrainingLoop:
    """The loop that `ezpz.steps` returns. `start` is the step at which this job begins."""

    def __init__(self, position: DataPosition | None, total: int, accumulate: int | None) -> None:
        self.start, self.total = 0, total
        self._position, self._accumulate = position, accumulate
        self._batches = position.for_ever() if position else itertools.repeat(None)
        self._saver: _Saver | None = None
        self._resumed_random_state: dict[str, Any] | None = None
        self._step: int | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return self._position.epoch if self._position else 0

    def attach(self, saver: "_Saver", label: str, resume: bool) -> None:
        """Have the loop save through `saver`, with its position as `label`, and resume first."""
        self._saver, position = saver, _NotedPosition(self._position) if self._position else None
        saver.objects[label] = position
        saved_labels = saver.resume(label) if resume else ()
        self.start = saver.saved_step or 0
        if self.start:
            self._resumed_random_state = get_random_state()
        if not position or position.was_loaded or not 0 < self.start < self.total:
            return
        is_other_data = label != "loader" or any(x.startswith("loader-") for x in saved_labels)
        if is_other_data:
            logger.info("The data_version is new, so the loader starts from its beginning.")
        else:
            count = self.start * (self._accumulate or 1)
            logger.warning("The checkpoint has no data position; going on after batch %d.", count)
            if not position.position.jump_to(count):
                collections.deque(itertools.islice(self._batches, count), maxlen=0)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._step is not None:
            raise EzpzError("this loop has run already; call ezpz.steps again to resume it")
        self._step = self.start
        if self._resumed_random_state:  # The program may have drawn numbers since the load.
            restore_random_state(self._resumed_random_state)
        saver = self._saver
        with contextlib.ExitStack() as stack:
            if self._position:
                stack.enter_context(contextlib.closing(self._batches))  # type: ignore[type-var]
                stack.callback(setattr, self._position, "sets_epoch", False)
            if saver:
                stack.enter_context(saver.in_loop(self.start))
            for step in range(self.start, self.total):
                batches = [next(self._batches) for _ in range(self._accumulate or 1)]
                self._step = step + 1
                yield step, batches if self._accumulate else batches.pop()
                if saver and self._step < self.total and saver.after_step(self._step):
                    logger.info("Saved step %d of %d, and stopping.", self._step, self.total)
                    raise SystemExit(0)
            if saver:
                saver.finish(self._step)

    def save(self) -> None:
        """Save to disk now, as before a `break`. All ranks must call it, at the end of a step."""
        if self._saver and self._step is not None:
            self._saver.save_now(self._step)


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


class _Saver:
    """Resumes a training's objects, and after its steps saves them to memory and to disk."""

    def __init__(
        self,
        root: Path,
        objects: dict[str, Any],
        save_every: int | None,
        keep: int | None,
        allow_nonfinite: str | Iterable[str],
    ) -> None:
        self.objects, self._root = objects, root.absolute()
        self._save_every, self._keep = save_every, keep
        self._allowed = (
            [allow_nonfinite] if isinstance(allow_nonfinite, str) else [*allow_nonfinite]
        )
        self._collective = AllRanksRunner(_CALL, f"cannot keep checkpoints in {root}")
        self._memory: MemoryCheckpoints | None = None
        self.saved_step: int | None = None
        """The step that was resumed, if any."""
        self._step_on_disk: int | None = None
        self._disk_cost, self._has_stepped = 0.0, False
        self._has_copied = False
        self._parts()  # An object that cannot be saved should fail now, and not after an hour.
        stop_signals.listen_for_stop()

    def _parts(self) -> Parts:
        return make_checkpointers(self.objects)

    @join_collectives_first
    def resume(self, optional: str) -> list[str]:
        """Load the latest state in memory or on disk, and return the names of the parts on disk."""
        root, collective = self._root, self._collective

        def newest_on_disk() -> int:
            if folders.find_checkpoints(root, None) == [root]:
                raise EzpzError(f"{root} is one checkpoint; name the folder that has it")
            return max(folders.checkpoint_dirs_by_step(root), default=0)

        newest = collective.on_rank_zero(newest_on_disk)
        self._memory = open_memory_checkpoints(root, collective)
        if self._memory and (step := self._memory.resume(self._parts(), newest)):
            self.saved_step = step
            return []
        record = load_parts(root, self.objects["model"], self._parts(), None, [optional])
        self.saved_step = self._step_on_disk = record["step"] if record else None
        return record["parts"] if record else []

    @contextlib.contextmanager
    def in_loop(self, step: int) -> Iterator[None]:
        """Watch the optimizer for the length of a block, in which the steps follow `step`."""
        self._pacer = SavePacer(step, time.monotonic(), bool(self._memory), self._save_every)
        self._next_vote = step + 1
        optimizer = self.objects["optimizer"]
        # A wrapper passes the step on to an optimizer that it holds.
        held = [optimizer, *getattr(optimizer, "__dict__", {}).values()]
        self._watched = [x for x in held if torch_private.accepts_step_hooks(x)]
        with contextlib.ExitStack() as stack:
            for each in self._watched:
                stack.enter_context(each.register_step_post_hook(self._note_step))
            stack.enter_context(_known_as_resumable())
            if self._memory:
                stack.callback(self._memory.close)
            yield

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def after_step(self, step: int) -> bool:
        """Save as far as it is due, now that `step` steps are done. Return whether to stop."""
        is_accumulating, self._has_stepped = bool(self._watched) and not self._has_stepped, False
        return step >= self._next_vote and self._vote_and_save(step, is_accumulating)

    @join_collectives_first
    def _vote_and_save(self, step: int, is_accumulating: bool) -> bool:
        vote = Vote(stop_signals.is_signalled(), is_accumulating, disk_cost=self._disk_cost)
        vote = vote._replace(is_writing=background.is_saving())
        if memory := self._memory:
            memory.watch_room()
            vote = vote._replace(is_sending=memory.is_sending)  # First, as it ends the cost.
            vote = vote._replace(memory_cost=memory.cost, memory_problem=memory.problem)
        decision: Decision = self._collective.run_and_reduce(
            lambda: vote, Vote.merged, lambda all_: self._pacer.decide(step, time.monotonic(), all_)
        )
        self._next_vote = decision.next_vote
        if not decision.is_writing:
            background.wait_for_checkpoint()  # A failed save raises now, on every rank.
        if decision.is_overdue:
            logger.warning(
                "Nothing is being saved, since the optimizer of ezpz.steps takes no step; give it "
                "the one that does."
            )
        if decision.memory_problem:
            why = decision.memory_problem
            logger.warning("The state is not kept in memory, since %s. Saving to disk.", why)
            self._discard_memory()
        if memory and decision.saves_to_memory:
            memory.save(self._parts(), step, self._allowed)
        if decision.stops:
            self.finish(step)
        elif decision.saves_to_disk:
            self._save_to_disk(step, wait=not self._has_room_for_a_copy())
        return decision.stops

    def _has_room_for_a_copy(self) -> bool:
        """Return whether all nodes can hold the copy of the state that a background save takes."""
        if not self._has_copied:  # The copy's memory is kept from one save to the next.
            size, ranks = RankState(self._parts()).size, ranks_per_node()
            self._has_copied = self._collective.run_and_reduce(
                lambda: size * ranks <= spare_memory(), operator.and_, bool
            )
        return self._has_copied

    def _save_to_disk(self, step: int, wait: bool) -> None:
        began, model = time.monotonic(), self.objects["model"]
        save_parts(self._root, model, self._parts(), step, self._keep, wait, self._allowed, True)
        self._step_on_disk, self._disk_cost = step, time.monotonic() - began

    @join_collectives_first
    def save_now(self, step: int) -> None:
        """Save to disk unless this step is there already, and wait until it is."""
        background.wait_for_checkpoint()
        if step != (self._step_on_disk or 0):
            self._save_to_disk(step, wait=True)

    @join_collectives_first
    def finish(self, step: int) -> None:
        """Save the last step to disk, and free the memory."""
        self.save_now(step)
        self._discard_memory()

    def _discard_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.discard()


@contextlib.contextmanager
def _known_as_resumable() -> Iterator[None]:
    """Tell `ezpz launch` that this rank cannot save alone, so a grace after a failure is no use."""
    folder, rank = os.environ.get(NOTES_VARIABLE), os.environ.get("LOCAL_RANK", "0")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if folder:
                note = Path(folder, RESUMABLE_PREFIX + rank)
                note.touch()
                stack.callback(note.unlink, missing_ok=True)
        yield
