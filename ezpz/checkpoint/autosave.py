"""Saves and resumes the objects of `ezpz.steps`, in the nodes' memory and on disk."""

import contextlib
import operator
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ezpz import torch_private
from ezpz.checkpoint import saving
from ezpz.checkpoint.loading import load_parts
from ezpz.checkpoint.memory.room import spare_memory
from ezpz.checkpoint.memory.state_file import RankState
from ezpz.checkpoint.memory.store import MemoryCheckpoints, open_memory_checkpoints
from ezpz.checkpoint.pacing import Decision, SavePacer, Vote
from ezpz.checkpoint.parts import Parts, make_checkpointers
from ezpz.checkpoint_io import background, folders
from ezpz.common import environment
from ezpz.common.errors import EzpzError
from ezpz.distributed import stop_signals
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.seeds import preserve_random_state
from ezpz.distributed.world import ranks_per_node
from ezpz.log import get_logger
from ezpz.utils.run_identity import run_id_from_env

logger = get_logger(__name__)

_CALL = "ezpz.steps"
_STARTED_BY = ".started-by"


class AutoSaver:
    """Resumes a training's objects, and after its steps saves them to memory and to disk."""

    def __init__(
        self,
        root: Path,
        objects: dict[str, Any],
        save_every: int | None,
        keep: int | None,
        allow_nonfinite: str | Iterable[str],
    ) -> None:
        # The program may change its working directory in the loop.
        self.objects, self._given_root, self._root = objects, root, root.absolute()
        self._save_every, self._keep = save_every, keep
        self._allowed = (
            [allow_nonfinite] if isinstance(allow_nonfinite, str) else [*allow_nonfinite]
        )
        self._collective = AllRanksRunner(_CALL, f"cannot keep checkpoints in {root}")
        self._memory: MemoryCheckpoints | None = None
        self._step_on_disk = 0
        self._disk_cost, self._vote_cost, self._next_vote = 0.0, 0.0, 0
        self._watched: list[Any] = []
        self._was_asked_after_update = False
        self._has_stepped = self._has_copied = self._is_save_requested = False
        with preserve_random_state():  # What cannot be saved should fail now, and not in an hour.
            RankState(self._parts())

    def _parts(self) -> Parts:
        return make_checkpointers(self.objects)

    @join_collectives_first
    def start_afresh(self) -> None:
        """Set the directory's checkpoints aside, unless an earlier start of this run has."""
        run = run_id_from_env() or os.environ.get(environment.FIRST_LAUNCH_VARIABLE)
        note = self._root / _STARTED_BY

        def set_aside() -> None:
            self._newest_on_disk()
            if run and note.exists() and note.read_text() == run:
                return
            if moved := folders.abandon_later_checkpoints(self._root, -1, None):
                logger.warning("Moved the earlier checkpoints to %s.", moved[0].parent)
            if run:
                self._root.mkdir(parents=True, exist_ok=True)
                note.write_text(run)

        self._collective.on_rank_zero(set_aside)

    def _newest_on_disk(self) -> int:
        if folders.find_checkpoints(self._root, None) == [self._root]:
            raise EzpzError(f"{self._root} is one checkpoint; name the folder that has it")
        return max(folders.checkpoint_dirs_by_step(self._root), default=0)

    @join_collectives_first
    def resume(self, total: int, optional: list[str]) -> tuple[int, list[str]]:
        """Load the latest state, and return its step, and its parts' names if it was on disk."""
        newest = self._collective.on_rank_zero(self._newest_on_disk)
        if newest < total:  # Otherwise what is in memory belongs to a later loop.
            self._memory = open_memory_checkpoints(self._root, self._collective)
        if self._memory and (step := self._memory.resume(self._parts(), newest)):
            return step, []
        record = load_parts(self._given_root, self.objects["model"], self._parts(), None, optional)
        self._step_on_disk = record["step"] if record else 0
        return self._step_on_disk, record["parts"] if record else []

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
            stack.enter_context(saving.reserved_for_a_loop(self._root))
            stack.enter_context(stop_signals.listening_for_stop())
            if self._memory:
                stack.callback(self._memory.close)
            yield

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def request_save(self) -> None:
        """Save to disk, for good, after this step or the next in which the optimizer steps."""
        self._is_save_requested, self._next_vote = True, 0
        self._was_asked_after_update = self._has_stepped or not self._watched

    def after_break(self, step: int) -> None:
        """Make the save that was requested in a step, if the optimizer had taken it by then."""
        if self._is_save_requested and self._was_asked_after_update:
            self.after_step(step)

    def after_step(self, step: int) -> bool:
        """Save as far as it is due, now that `step` steps are done. Return whether to stop."""
        is_accumulating, self._has_stepped = bool(self._watched) and not self._has_stepped, False
        return step >= self._next_vote and self._vote_and_save(step, is_accumulating)

    @join_collectives_first
    def _vote_and_save(self, step: int, is_accumulating: bool) -> bool:
        began = time.perf_counter()
        vote = Vote(stop_signals.own_stop_signal(), is_accumulating, disk_cost=self._disk_cost)
        vote = vote._replace(last_vote_cost=self._vote_cost)
        vote = vote._replace(is_asked=self._is_save_requested, is_writing=background.is_saving())
        if memory := self._memory:
            memory.watch_room()
            vote = vote._replace(is_sending=memory.is_sending)  # First, as it ends the cost.
            vote = vote._replace(memory_cost=memory.cost, memory_problem=memory.problem)
        decision: Decision = self._collective.run_and_reduce(
            lambda: vote, Vote.merged, lambda all_: self._pacer.decide(step, time.monotonic(), all_)
        )
        self._next_vote, self._vote_cost = decision.next_vote, time.perf_counter() - began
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
        if decision.stop_signal:
            self._discard_memory()  # First, since the scheduler may not wait for the save.
            self.finish(step)
            _leave_note(environment.UNFINISHED_PREFIX, str(decision.stop_signal))
        elif decision.saves_to_disk:
            self._save_to_disk(step, wait=not self._has_room_for_a_copy())
        return bool(decision.stop_signal)

    def _has_room_for_a_copy(self) -> bool:
        """Return whether all nodes can hold the copy of the state that a background save takes."""
        if not self._has_copied:  # The copy's memory is kept from one save to the next.
            size, ranks = RankState(self._parts()).size, ranks_per_node()
            self._has_copied = self._collective.run_and_reduce(
                lambda: size * ranks <= spare_memory(), operator.and_, bool
            )
        return self._has_copied

    def _save_to_disk(self, step: int, wait: bool) -> None:
        began, is_automatic = time.monotonic(), not self._is_save_requested
        options = self._keep if is_automatic else None, wait, self._allowed, is_automatic
        saving.save_parts(self._root, self.objects["model"], self._parts(), step, *options)
        self._step_on_disk, self._disk_cost = step, time.monotonic() - began
        self._is_save_requested = False

    @join_collectives_first
    def finish(self, step: int) -> None:
        """Save the last step to disk, unless the run was resumed there, and free the memory."""
        if step != self._step_on_disk:
            self._save_to_disk(step, wait=True)
        self._discard_memory()

    def _discard_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.discard()


@contextlib.contextmanager
def _known_as_resumable() -> Iterator[None]:
    """Tell `ezpz launch` that this rank cannot save alone, so a grace after a failure is no use."""
    note = _leave_note(environment.RESUMABLE_PREFIX)
    try:
        yield
    finally:
        if note:
            note.unlink(missing_ok=True)


def _leave_note(prefix: str, text: str = "") -> Path | None:
    """Write a file for this rank's agent, if it has one."""
    with contextlib.suppress(KeyError, OSError):
        note = Path(os.environ[environment.NOTES_VARIABLE], prefix + os.environ["LOCAL_RANK"])
        note.write_text(text)
        return note
    return None
