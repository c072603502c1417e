"""Keeps a wrapped model's collectives in one order on all ranks, whatever path each rank takes.

Collectives are matched by their order alone. If ranks skip different layers, or only one evaluates,
torch would gather one layer's weights into another. So a rank announces each collective with
`wait_for_turn`, and a rank that does not need it *joins* it: it takes part, with its shard or with
zeros, and goes on. The ranks agree over a `TcpTree`, which the GPU never waits for.

A forward or backward pass that has made the same collectives twice in a row follows them as a
*plan* the next time. Its ranks then talk only as it begins and ends.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.deadlock_detector import DeadlockDetector, deadlock_message
from ezpz.distributed.process_groups import MeshGroups, get_collective_timeout
from ezpz.distributed.replica_check import (
    ChecksumRanges,
    ReplicaCheck,
    ReplicaMismatch,
    find_replica_mismatch,
    merge_checksum_ranges,
)
from ezpz.distributed.tcp_tree import TcpTree
from ezpz.torch_private import call_after_backward, is_autograd_running

P = ParamSpec("P")
R = TypeVar("R")

_SAME_STEPS = "give all ranks equally many batches, and skip a step on all of them or on none"
_DELETED = "another rank uses a wrapped model that this rank has deleted; keep it"


class ScheduledCollective(NamedTuple):
    """Describes one collective of a wrapped model well enough for any rank to take part in it."""

    participant: int
    kind: str
    detail: tuple[Any, ...] = ()
    order: int = 0
    """When ranks wait for different collectives, the lowest goes first."""


class StepPhase(enum.IntEnum):
    """Where a rank is in a training step. Ranks that are ahead join the others' collectives."""

    EVALUATION = enum.auto()
    COLLECTIVE = enum.auto()
    STATE_DICT = enum.auto()
    EVALUATION_BACKWARD = enum.auto()
    """A backward pass through a model in evaluation mode, as for a saliency map."""
    PASSING_BY = enum.auto()
    """A point that the other ranks need never come to."""
    TRAINING = enum.auto()
    BACKWARD = enum.auto()
    SHARD_ARITHMETIC = enum.auto()
    STEP = enum.auto()
    WAITING = enum.auto()
    END_OF_PASS = enum.auto()


class _Position(NamedTuple):
    """What a rank wants to do next. The lowest position of any rank goes first."""

    phase: StepPhase
    detail: tuple[Any, ...] = ()
    collective: ScheduledCollective | None = None


_READING_PASSES = (
    StepPhase.EVALUATION,
    StepPhase.EVALUATION_BACKWARD,
    StepPhase.TRAINING,
)
_END_OF_PASS = _Position(StepPhase.END_OF_PASS)
_ABOUT_TO_WRITE = _Position(StepPhase.PASSING_BY, ("a write",))


class _Counts(NamedTuple):
    """What has happened on a rank, for comparing with the others."""

    write_hash: int
    cleared_gradients: int
    training_forwards: int
    zero_grads: int
    last_model: int
    collectives: int
    has_failed: int


class _Summary(NamedTuple):
    """What some ranks did in a pass. `needed` and `invalid` have a bit for each collective."""

    needed: int
    invalid: int
    gradients: dict[int, int]
    checksums: ChecksumRanges
    mismatch: ReplicaMismatch | None = None


class _Votes(NamedTuple):
    """The message of an exchange: the extremes of some ranks' positions and counts."""

    first: tuple[_Position, int]
    """The lowest position, and a rank that is at it."""
    last: tuple[_Position, int]
    lowest: _Counts
    highest: _Counts
    summary: _Summary | None

    def merged(self, other: "_Votes") -> "_Votes":
        one, two, summary = self.summary, other.summary, None
        if one and two:
            keys = one.gradients.keys() | two.gradients.keys()
            masks = {k: one.gradients.get(k, 0) | two.gradients.get(k, 0) for k in keys}
            checksums = merge_checksum_ranges(one.checksums, two.checksums)
            summary = _Summary(one.needed | two.needed, one.invalid | two.invalid, masks, checksums)
        return _Votes(
            min(self.first, other.first),
            max(self.last, other.last),
            _Counts(*map(min, self.lowest, other.lowest)),
            _Counts(*map(max, self.highest, other.highest)),
            summary,
        )

    def decided(self) -> "_Votes":
        if not self.summary:
            return self
        mismatch = find_replica_mismatch(self.summary.checksums)
        return self._replace(summary=self.summary._replace(checksums={}, mismatch=mismatch))


class _PastPass(NamedTuple):
    """What the last pass of one kind needed. It keeps its participants alive, for joining."""

    collectives: list[ScheduledCollective]
    participants: list["CollectiveIssuer"]
    has_repeated: bool


@dataclasses.dataclass
class _Pass:
    """The forward or backward pass that is under way. The masks have a bit for each of `done`."""

    position: _Position
    past_passes: dict[_Position, _PastPass]
    plan: Sequence[ScheduledCollective]
    is_on_all_ranks: bool
    done: list[ScheduledCollective] = dataclasses.field(default_factory=list)
    needed: int = 0
    invalid: int = 0
    joined: dict[ScheduledCollective, int] = dataclasses.field(default_factory=dict)
    checksums: ChecksumRanges = dataclasses.field(default_factory=dict)
    has_failed: bool = False


class CollectiveIssuer:
    """A model's part that issues collectives. All ranks create such parts in the same order."""

    def __init__(
        self, schedule: "CollectiveSchedule", owner: "CollectiveIssuer | None" = None
    ) -> None:
        self.schedule = schedule
        self.owner = owner or self
        """The participant that stands for the whole model."""
        self.gradients_made = 0
        """A mask of the gradients that this rank has computed in the present backward pass."""
        self.number = schedule.add_issuer(self)
        self.past_passes: dict[_Position, _PastPass] = {}

    def join_collective(self, collective: ScheduledCollective) -> bool:
        """Take part in a collective that other ranks need. Return False if lacking valid data."""
        raise NotImplementedError

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        """Return the error message for a collective that some rank joined without valid data."""
        raise NotImplementedError

    def start_last_reductions(self) -> None:
        """Start to reduce the gradients that are still unreduced as a backward pass ends."""

    def abandon_backward(self) -> None:
        """Discard the gradient state of a backward pass that raised. `finish_backward` follows."""

    def sample_replicated_tensors(self) -> None:
        """Sample the tensors that must be equal on all ranks, for a comparison of checksums."""

    def finish_backward(self, gradients: int) -> None:
        """End a backward pass. `gradients` is a bit mask of the gradients that any rank made."""


class CollectiveSchedule:
    """Keeps a model's collectives in one order on all its data parallel ranks."""

    def __init__(self, groups: MeshGroups, ranks: Sequence[int]) -> None:
        self.world = dist.group.WORLD
        self.replica_check = ReplicaCheck()
        self.write_hash = 0
        """A hash of the program's own changes to sharded tensors, which all ranks must make."""
        self.cleared_gradients = self.steps = self.backward_passes = 0
        self.training_forwards = self.zero_grads = 0
        """Since the last backward pass: the calls that expect one, and those of `zero_grad`."""
        self.dropped_gradients: dict[Hashable, torch.Tensor] = {}
        """Gradients that this rank is done with, and others may read until the ranks next meet."""
        self.forward_needs_ranks = False
        """Whether a forward pass or a read of a weight can need the other ranks."""
        self.copied_batch_norms: Any = None
        """The participant for all unwrapped copies of the models' batch norms."""
        self.last_model = -1
        """The number of the model that last ran with gradients."""
        self._tree = TcpTree("the wrapped model's step", ranks)
        self._deadlocks = DeadlockDetector(groups, self._tree)
        self._numbers = itertools.count()
        self._participants = weakref.WeakValueDictionary[int, CollectiveIssuer]()
        self._used_models = weakref.WeakValueDictionary[int, CollectiveIssuer]()
        self._forwards: list[_Position] = []
        self._is_in_backward = False
        self._in_backward: dict[int, CollectiveIssuer] = {}
        self._pass: _Pass | None = None
        self._passes_in_forward = self._serial = 0
        self._last_chosen = _END_OF_PASS
        self._modes_with_grad: set[bool] = set()
        """Whether the calls since the last backward pass were in training mode."""
        self._written: set[Hashable] = set()
        self._thread = threading.get_ident()
        self._thread_error: EzpzError | None = None
        self.sync_ranks(StepPhase.WAITING, "wrap_model")

    def add_issuer(self, participant: CollectiveIssuer) -> int:
        """Add a model's part that issues collectives. Return its id, the same on all ranks."""
        number = next(self._numbers)
        self._participants[number] = participant
        return number

    @property
    def is_in_forward(self) -> bool:
        """Whether a forward pass of a model from `wrap_model` is running."""
        return bool(self._forwards)

    @property
    def is_in_backward(self) -> bool:
        """Whether a backward pass is running, and has reached a model from `wrap_model`."""
        return self._is_in_backward and is_autograd_running()

    @property
    def ran_expected_collectives(self) -> bool:
        """Whether this forward or backward pass has run all the collectives of its last run."""
        return bool(self._pass and self._pass.plan and len(self._pass.done) == len(self._pass.plan))

    @property
    def is_training_thread(self) -> bool:
        """Whether the calling thread is the one that runs the model, or autograd's."""
        return threading.get_ident() == self._thread or is_autograd_running()

    def require_training_thread(self) -> None:
        """Raise if this is not the training thread, and make that one fail too."""
        if not self.is_training_thread:
            self._thread_error = EzpzError(
                "another thread needs the whole of a sharded tensor, whose gather would mix with "
                "the training's; give it a state_dict that only this rank took, which is whole, or "
                "use ezpz.save_checkpoint(wait=False)"
            )
            raise self._thread_error

    def next_collective_number(self) -> int:
        """Return the next collective's number within a training step, the same on all ranks."""
        self._serial += 1
        return self._serial

    def enter_forward(
        self, model: CollectiveIssuer, part: int, is_training: bool, expects_backward: bool
    ) -> None:
        """Record that a model's submodule number `part` is being called. Calls may nest."""
        self._end_failed_backward()
        self._used_models[model.number] = model
        is_training = is_training and torch.is_grad_enabled()
        if not self._forwards and not self._is_in_backward:
            self._passes_in_forward, self._thread = 0, threading.get_ident()
            if torch.is_grad_enabled():
                self.last_model = model.number
                self._modes_with_grad.add(is_training)
            if is_training and expects_backward and part == 0:
                self.training_forwards += 1
        phase = StepPhase.TRAINING if is_training else StepPhase.EVALUATION
        self._forwards.append(_Position(phase, (model.number, part, torch.is_grad_enabled())))

    def leave_forward(self) -> None:
        """End a forward call. After the outermost, join the collectives that other ranks need."""
        self._forwards.pop()
        if not self._forwards and not self._is_in_backward:
            self._end_pass()

    def enter_backward(self, participant: CollectiveIssuer) -> None:
        """Record that the running backward pass has reached `participant`, a part of a model."""
        if not self._is_in_backward:
            self._end_pass()  # A forward pass may call autograd.
            self._is_in_backward = True
            # Queued twice, so that it comes after FSDP's own callback.
            call_after_backward(lambda: call_after_backward(self._leave_backward))
        self._in_backward[participant.number] = participant

    @contextlib.contextmanager
    def treat_as_backward_pass(self, *participants: CollectiveIssuer) -> Iterator[None]:
        """Treat a block that reduces gradients outside autograd as a backward pass."""
        self._end_failed_backward()
        self._end_pass()
        self._is_in_backward = True
        self._in_backward = {participant.number: participant for participant in participants}
        yield
        self._leave_backward()

    def sync_pass_start(self) -> None:
        """Sync with other ranks on this forward or backward pass before its first collective."""
        if self._pass:
            return
        if not self._is_in_backward:
            outermost = self._forwards[0]
            position = _Position(outermost.phase, (*outermost.detail, self._passes_in_forward))
            self._passes_in_forward += 1
        elif self._modes_with_grad == {False}:
            position = _Position(StepPhase.EVALUATION_BACKWARD)
        else:
            position = _Position(StepPhase.BACKWARD)
        last_model = self._participants.get(self.last_model)  # Kept alive, for its plan.
        self._begin_pass(self._agree(position))
        del last_model

    def wait_for_turn(self, collective: ScheduledCollective) -> None:
        """Return once all ranks are ready for this collective. The caller then makes it."""
        if is_autograd_running():
            self.enter_backward(self._participants[collective.participant])
        if not self._forwards and not self._is_in_backward:
            self._agree(_Position(StepPhase.COLLECTIVE, (), collective))
            return
        self.sync_pass_start()
        current = self._pass
        assert current
        if not self._follow_plan(current, collective):
            # Gradients flow from the last participant to the first.
            place = -collective.participant if self._is_in_backward else collective.participant
            self._agree(_Position(StepPhase.COLLECTIVE, (collective.order, place), collective))
        if collective.order and not self._is_in_backward:
            # Its result may depend on which calls of the ranks were paired.
            current.invalid |= current.joined.pop(collective, 0)
        current.needed |= 1 << len(current.done)
        current.done.append(collective)

    def wait_and_check_all_asked(self, collective: ScheduledCollective) -> bool:
        """Wait until all ranks are ready for a collective. Return whether all asked for it."""
        if self._forwards or self._is_in_backward or is_autograd_running():
            self.wait_for_turn(collective)
            return False
        votes = self._agree(_Position(StepPhase.COLLECTIVE, (), collective))
        return votes.first[0] == votes.last[0]

    def sync_ranks(self, phase: StepPhase, *detail: Any) -> bool:
        """Join slower ranks' collectives until they reach `phase`. Return whether all are at it."""
        if self.is_in_backward:
            return True
        self._end_failed_backward()
        self._end_pass()
        # Where all ranks wait in any case, the host may wait for the device too.
        checksums = self.replica_check.checksums(wait=True) if phase == StepPhase.WAITING else {}
        votes = self._agree(_Position(phase, detail), lambda: _Summary(0, 0, {}, checksums))
        if votes.summary and votes.summary.mismatch:
            raise EzpzError(self.replica_check.explain_mismatch(votes.summary.mismatch))
        return votes.first[0] == votes.last[0]

    def before_shard_write(self, weight: int | None, is_clearing: bool = False) -> None:
        """Before a series of writes to FSDP shards, join the all-gathers of ranks that read them.

        A new series begins where a weight is changed again, and where gradients are first cleared.
        """
        is_new = weight in self._written or (is_clearing and "gradients" not in self._written)
        is_idle = not self._forwards and not is_autograd_running()
        is_due = is_new or self._last_chosen != _ABOUT_TO_WRITE
        if is_idle and is_due and self.world is dist.group.WORLD:
            self.sync_ranks(StepPhase.PASSING_BY, *_ABOUT_TO_WRITE.detail)
            self._written.clear()
        if is_clearing or weight is not None:
            self._written.add("gradients" if is_clearing else weight)

    def close(self) -> None:
        """Stop the deadlock detector's thread, and close the TCP connections to other ranks."""
        self._deadlocks.close()
        self._tree.close()

    def _agree(self, own: _Position, summarise: Callable[[], _Summary] | None = None) -> _Votes:
        """Join whatever the ranks at lower positions need, until this rank's is the lowest."""
        if self._thread_error:  # An error in another thread ends only that thread.
            raise self._thread_error
        while True:
            # A model that was dropped is freed at another moment on each rank.
            last_model = self._participants.get(self.last_model)
            if last_model is None:
                self.last_model = -1
            votes = self._exchange(own, summarise() if summarise else None)
            error = None if self._pass else _disagreement(votes, self._deadlocks.is_exact)
            if error:
                self.write_hash = self.cleared_gradients = 0
                self.training_forwards = self.zero_grads = 0
                raise EzpzError(error)
            chosen = self._last_chosen = votes.first[0]
            if chosen == own:
                self.dropped_gradients.clear()
                return votes
            if chosen.collective:
                self._join(chosen.collective)
            elif chosen.phase in _READING_PASSES:
                self._begin_pass(votes)
                self._end_pass()
            elif chosen.phase == StepPhase.BACKWARD:
                self._is_in_backward = True
                self._begin_pass(votes)
                self._leave_backward()

    def _exchange(self, position: _Position, summary: _Summary | None) -> _Votes:
        counts = _Counts(
            self.write_hash,
            self.cleared_gradients,
            self.training_forwards if self.steps else 0,
            self.zero_grads,
            self.last_model,
            self._deadlocks.collectives_since_sync(),
            bool(self._pass and self._pass.has_failed),
        )
        own = (position, self._tree.rank)
        votes = _Votes(own, own, counts, counts, summary)
        seconds = get_collective_timeout().total_seconds()
        with waiting_for_ranks, self._deadlocks.watch_for_deadlock() as on_notice:
            return self._tree.exchange(
                votes, _Votes.merged, _Votes.decided, seconds, on_notice=on_notice
            )

    def _begin_pass(self, votes: _Votes) -> None:
        position = votes.first[0]
        # A forward pass names its model. A backward pass belongs to the model that ran last.
        number = position.detail[0] if position.detail else votes.lowest.last_model
        is_agreed = bool(position.detail) or number == votes.highest.last_model
        model = self._participants.get(number) if is_agreed else None
        if model is None and position.detail:
            raise EzpzError(_DELETED)
        past_passes = model.past_passes if model else {}
        past = past_passes.get(position)
        plan = past.collectives if past and past.has_repeated else ()
        self._pass = _Pass(position, past_passes, plan, is_on_all_ranks=position == votes.last[0])

    def _follow_plan(self, current: _Pass, goal: ScheduledCollective | None) -> bool:
        """Join the plan's collectives up to `goal`. Return False if it is not among them."""
        while len(current.done) < len(current.plan):
            collective = current.plan[len(current.done)]
            if collective == goal:
                return True
            self._join(collective)
        return False

    def _join(self, collective: ScheduledCollective) -> None:
        participant = self._participants.get(collective.participant)
        if participant is None:
            raise EzpzError(_DELETED)
        if self._is_in_backward:
            self._in_backward[participant.number] = participant
        with waiting_for_ranks, torch.inference_mode(False), torch.no_grad():
            is_valid = participant.join_collective(collective)
        if current := self._pass:
            bit = 1 << len(current.done)
            current.invalid |= 0 if is_valid else bit
            current.joined[collective] = bit
            current.done.append(collective)

    def _end_pass(self) -> _Summary | None:
        current = self._pass
        if not current:
            return None

        def summarise() -> _Summary:
            gradients = {number: part.gradients_made for number, part in self._in_backward.items()}
            return _Summary(current.needed, current.invalid, gradients, current.checksums)

        try:
            self._follow_plan(current, None)
            votes = self._agree(_END_OF_PASS, summarise)
        finally:
            self._pass = None
        summary = votes.summary
        assert summary
        needed = [one for index, one in enumerate(current.done) if summary.needed >> index & 1]
        past = current.past_passes.get(current.position)
        participants = [self._participants[collective.participant] for collective in needed]
        has_repeated = past is not None and past.collectives == needed
        current.past_passes[current.position] = _PastPass(needed, participants, has_repeated)
        if invalid := summary.needed & summary.invalid:
            collective = current.done[invalid.bit_length() - 1]
            participant = self._participants[collective.participant]
            raise EzpzError(participant.explain_skipped_call(collective))
        if _is_evaluation_backward_of_some(current) and any(summary.gradients.values()):
            self.training_forwards = self.zero_grads = 0
            self._modes_with_grad.clear()
            raise EzpzError(
                "only some ranks call backward on the model in evaluation mode, which would add to "
                "the others' gradients; for an input's gradient use torch.autograd.grad(output, x)"
            )
        if votes.lowest.has_failed != votes.highest.has_failed:
            raise EzpzError(
                "a backward pass failed on some ranks only, which went on without it; let that "
                "error end the program"
            )
        return summary

    def _leave_backward(self, has_failed: bool = False) -> None:
        participants, is_counted = self._in_backward, False
        try:
            for number in sorted(participants, reverse=True):
                if has_failed:
                    participants[number].abandon_backward()
                else:
                    participants[number].start_last_reductions()
            if self._pass and not _is_evaluation_backward_of_some(self._pass):
                owners = {participant.owner for participant in participants.values()}
                for model in {*self._used_models.values(), *owners}:
                    model.sample_replicated_tensors()
                self._used_models.clear()
                self._pass.checksums = self.replica_check.checksums(wait=False)
                self.replica_check.shift_sampled_elements()
                self.backward_passes += 1
                is_counted = True
            summary = self._end_pass()
        finally:
            self._is_in_backward, self._in_backward, self._pass = False, {}, None
        for number, participant in participants.items():
            participant.finish_backward(summary.gradients.get(number, 0) if summary else 0)
        self._modes_with_grad.clear()
        if is_counted:  # Only now, as a rank may have joined collectives until the end.
            self._serial = 0
        if summary:
            self.training_forwards = self.zero_grads = 0
            if summary.mismatch:
                raise EzpzError(self.replica_check.explain_mismatch(summary.mismatch))

    def _end_failed_backward(self) -> None:
        """Autograd runs no callback after an exception, which the program may have caught."""
        if self._is_in_backward and not is_autograd_running():
            if self._pass:
                self._pass.has_failed = True
            self._leave_backward(has_failed=True)


def _is_evaluation_backward_of_some(current: _Pass) -> bool:
    return current.position.phase == StepPhase.EVALUATION_BACKWARD and not current.is_on_all_ranks


def _disagreement(votes: _Votes, counts_are_exact: bool) -> str | None:
    """Return why the ranks cannot go on together, if they cannot."""
    (first, rank), (last, other) = votes.first, votes.last
    lowest, highest = votes.lowest, votes.highest
    if first.phase == StepPhase.PASSING_BY:
        return None
    if lowest.write_hash != highest.write_hash:
        return (
            "the ranks changed the sharded weights or gradients differently; each holds a part, so "
            "load, scale or change them on every rank, and by the same numbers"
        )
    is_backward = first.phase == StepPhase.BACKWARD
    if first == last:
        # More calls alone may be a longer rollout.
        has_more_calls = lowest.training_forwards != highest.training_forwards
        if is_backward and has_more_calls and lowest.zero_grads != highest.zero_grads:
            return (
                f"some ranks skipped a backward pass and went on to the next batch; {_SAME_STEPS}"
            )
        return None
    if first.phase == StepPhase.SHARD_ARITHMETIC:
        return (
            f"rank {rank} calls {first.detail[0]} on a tensor that is sharded, and rank "
            f"{other} does not; compute that on every rank, and then use it where you like"
        )
    if first.phase == last.phase == StepPhase.STEP and first.detail[:2] == last.detail[:2]:
        return _different_optimizers(first, rank, last, other)
    if first.phase > StepPhase.BACKWARD or (is_backward and last.phase > StepPhase.STEP):
        return f"rank {rank} is {_doing(first)} while rank {other} is {_doing(last)}; {_SAME_STEPS}"
    if counts_are_exact and lowest.collectives != highest.collectives:
        return deadlock_message(rank, other)
    reads_gradient = first.collective and first.collective.kind == "gradient"
    if reads_gradient and lowest.cleared_gradients != highest.cleared_gradients:
        return f"rank {rank} reads a gradient that others have cleared; read it on every rank"
    return None


def _doing(position: _Position) -> str:
    is_backward = position.phase == StepPhase.BACKWARD
    return "in a backward pass" if is_backward else f"in {position.detail[0]}"


def _different_optimizers(first: _Position, rank: int, last: _Position, other: int) -> str:
    for one, two in zip(first.detail[2], last.detail[2], strict=False):
        if one != two:
            return (
                f"the optimizer has {one} on rank {rank}, and {two} on rank {other}; give a "
                "scheduler the same numbers on all ranks, such as ezpz.all_reduce(loss, 'mean')"
            )
    return (
        f"the optimizers of ranks {rank} and {other} hold different tensors; if that is meant, "
        "give wrap_model check_replicas=False"
    )


_schedules: dict[tuple[Any, ...], CollectiveSchedule] = {}


def get_collective_schedule(groups: MeshGroups, ranks: Sequence[int]) -> CollectiveSchedule:
    """Return the object that orders the collectives of these ranks' models. All must call this."""
    key = (dist.group.WORLD, *sorted(ranks))
    if key in _schedules:
        _schedules[key].sync_ranks(StepPhase.WAITING, "wrap_model")
    else:
        _schedules[key] = CollectiveSchedule(groups, sorted(ranks))
    return _schedules[key]


def join_pending_collectives(call: str, phase: StepPhase = StepPhase.WAITING) -> None:
    """Join the collectives that other ranks' models still need, before blocking in function `call`.

    If the other ranks may never call that function, `phase` is `PASSING_BY`.
    """
    for (world, *_), schedule in list(_schedules.items()):
        is_needed = phase == StepPhase.WAITING or schedule.forward_needs_ranks
        is_free = schedule.is_training_thread and not schedule.is_in_forward
        if is_needed and is_free and world is dist.group.WORLD:
            schedule.sync_ranks(phase, call)


def join_collectives_first(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that all ranks call, to first join slower ranks' model collectives."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with waiting_for_ranks:
            join_pending_collectives("a call of ezpz's that waits for all ranks")
            return function(*args, **kwargs)

    return call


def close_collective_schedules() -> None:
    """Close the threads and TCP connections by which ranks agree on the order of collectives."""
    while _schedules:
        _schedules.popitem()[1].close()
