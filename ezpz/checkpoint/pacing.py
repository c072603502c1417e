"""Decides when `ezpz.steps` saves, from what the saves have cost. Nothing here does I/O."""

import math
from typing import NamedTuple

# Shares of the time, which stay under 3% together. That of the memory includes the ranks' votes.
_MEMORY_SHARE, _DISK_SHARE_BESIDE_MEMORY, _DISK_SHARE_ALONE = 0.02, 0.003, 0.02
# A few slow saves, as on a busy node, should not leave a gap.
_MAX_CREDIT_SECONDS = 0.3
_FIRST_DISK_SECONDS, _DISK_SECONDS_BESIDE_MEMORY, _DISK_SECONDS_ALONE = 60, 600, 60
_VOTE_SECONDS, _MAX_STEPS_BETWEEN_VOTES = 0.2, 100


class Vote(NamedTuple):
    """How things stand on some ranks after a step. Merging takes the greatest of each field."""

    stop_signal: int = 0
    is_accumulating: bool = False
    """Whether the optimizer has yet to use this step's gradients, which no checkpoint has."""
    is_asked: bool = False
    """Whether the program has asked for a save to disk."""
    is_sending: bool = False
    is_writing: bool = False
    memory_cost: float = 0
    disk_cost: float = 0
    memory_problem: str = ""
    last_vote_cost: float = 0
    """The exception: only the shortest vote had no wait for a slower rank."""

    def merged(self, other: "Vote") -> "Vote":
        """Return the vote of both sets of ranks."""
        shortest = min(self.last_vote_cost, other.last_vote_cost)
        return Vote._make(map(max, self, other))._replace(last_vote_cost=shortest)


class Decision(NamedTuple):
    """What all ranks do after a step."""

    next_vote: int
    """The step after which they vote again."""
    saves_to_memory: bool = False
    saves_to_disk: bool = False
    stop_signal: int = 0
    memory_problem: str = ""
    """If this is set, they stop using memory."""
    is_writing: bool = False
    is_overdue: bool = False
    """Whether a save has long been waiting for the optimizer's step. This is said once."""


class SavePacer:
    """Turns the ranks' votes into decisions. `save_every` fixes the steps between disk saves."""

    def __init__(self, step: int, now: float, has_memory: bool, save_every: int | None) -> None:
        self._has_memory, self._save_every = has_memory, save_every
        self._step, self._now, self._stride = step, now, 1
        self._disk_step, self._disk_time, self._has_saved_to_disk = step, now, False
        self._credit, self._owes_last_save = _MAX_CREDIT_SECONDS, False
        self._could_save_at = now

    def decide(self, step: int, now: float, vote: Vote) -> Decision:
        """Return what to do now that `step` steps are done."""
        self._count_time(step, now, vote.last_vote_cost)
        if vote.is_accumulating:
            is_overdue = now - self._could_save_at > _DISK_SECONDS_BESIDE_MEMORY
            self._could_save_at = math.inf if is_overdue else self._could_save_at
            return Decision(step + 1, is_writing=vote.is_writing, is_overdue=is_overdue)
        self._could_save_at = max(now, self._could_save_at)
        problem = vote.memory_problem if self._has_memory and not vote.stop_signal else ""
        self._has_memory &= not problem
        if self._owes_last_save and not vote.is_sending:
            self._credit, self._owes_last_save = self._credit - vote.memory_cost, False
        to_disk = bool(vote.stop_signal or vote.is_asked or problem)
        to_disk |= self._is_disk_due(step, now, vote)
        if to_disk:
            self._disk_step, self._disk_time, self._has_saved_to_disk = step, now, True
        to_memory = self._has_memory and self._credit > 0 and not self._owes_last_save
        to_memory &= not vote.stop_signal
        self._owes_last_save |= to_memory
        next_vote = step + self._stride
        if self._save_every:
            next_vote = min(next_vote, step + self._save_every - step % self._save_every)
        return Decision(next_vote, to_memory, to_disk, vote.stop_signal, problem, vote.is_writing)

    def _count_time(self, step: int, now: float, vote_cost: float) -> None:
        seconds, steps = now - self._now, step - self._step
        allowed = _MEMORY_SHARE * seconds
        earned = max(allowed - vote_cost, allowed / 2)  # Slow votes must not stop the saves.
        self._credit = min(self._credit + earned, _MAX_CREDIT_SECONDS)
        # A vote after each very short step would be much of its time.
        wanted = int(_VOTE_SECONDS * steps / max(seconds, 1e-9))
        self._stride = max(1, min(wanted, 2 * self._stride, _MAX_STEPS_BETWEEN_VOTES))
        self._step, self._now = step, now

    def _is_disk_due(self, step: int, now: float, vote: Vote) -> bool:
        if self._save_every:
            return step // self._save_every > self._disk_step // self._save_every
        if not self._has_saved_to_disk:  # Early, so that a directory that will not do shows soon.
            interval: float = _FIRST_DISK_SECONDS
        elif self._has_memory:
            interval = max(_DISK_SECONDS_BESIDE_MEMORY, vote.disk_cost / _DISK_SHARE_BESIDE_MEMORY)
        else:
            interval = max(_DISK_SECONDS_ALONE, vote.disk_cost / _DISK_SHARE_ALONE)
        return now - self._disk_time >= interval and not vote.is_writing
