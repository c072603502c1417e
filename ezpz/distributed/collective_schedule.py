"""Keeps a wrapped model's collectives in one order on all ranks, whatever path each rank takes.

Collectives are matched by their order alone. If ranks skip different layers, or only one evaluates,
torch would gather one layer's weights into another. So each collective is an `ScheduledCollective` that a
rank announces with `reach`, and a rank that does not need it *serves* it: it takes part, with its
shard or with zeros, and goes on. The ranks agree over a `TcpTree`, which the GPU never waits for.

A forward or backward *pass* that has made the same operations twice in a row follows that *plan*
the next time. Its ranks then talk only as it begins and ends.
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
from ezpz.distributed import replica_check
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.deadlock_detector import DeadlockDetector
from ezpz.distributed.process_groups import get_collective_timeout
from ezpz.distributed.tcp_tree import TcpTree

P = ParamSpec("P")
R = TypeVar("R")

_PURPOSE = "the wrapped model's step"
_SAME_STEPS = "give all ranks equally many batches, and skip a step on all of them or on none"


class ScheduledCollective(NamedTuple):
    """One collective. When ranks wait for different ones, the lowest `order` goes first."""

    participant: int
    kind: str
    detail: tuple[Any, ...] = ()
    order: int = 0


class StepPhase(enum.IntEnum):
    """Where a rank is, between passes. Ranks in a later phase serve those in an earlier one."""

    EVALUATION = enum.auto()
    OPERATION = enum.auto()
    STATE_DICT = enum.auto()
    PROBE = enum.auto()
    """A backward pass through a model in evaluation mode, as for a saliency map."""
    PASSING_BY = enum.auto()
    TRAINING = enum.auto()
    BACKWARD = enum.auto()
    SHARD_ARITHMETIC = enum.auto()
    STEP = enum.auto()
    WAITING = enum.auto()
    END_OF_PASS = enum.auto()


class _Wish(NamedTuple):
    phase: StepPhase
    detail: tuple[Any, ...] = ()
    operation: ScheduledCollective | None = None


_DELETED = "another rank uses a wrapped model that this rank has deleted; keep it"
_END_OF_PASS = _Wish(StepPhase.END_OF_PASS)
_ABOUT_TO_WRITE = _Wish(StepPhase.PASSING_BY, ("a write",))


class _Counts(NamedTuple):
    """What has happened on a rank, for comparing with the others."""

    writes: int
    cleared_gradients: int
    training_forwards: int
    zero_grads: int
    last_forward: int
    collectives: int
    has_failed: int


class _Summary(NamedTuple):
    """What some ranks did in a pass. The masks have a bit for each of its operations."""

    needed: int
    spoilt: int
    gradients: dict[int, int]
    spreads: replica_check.Spreads
    difference: replica_check.Difference | None = None


class _Votes(NamedTuple):
    first: tuple[_Wish, int]
    """The earliest wish, and a rank that has it."""
    last: tuple[_Wish, int]
    lowest: _Counts
    highest: _Counts
    summary: _Summary | None

    def merged(self, other: "_Votes") -> "_Votes":
        summary = None
        if (one := self.summary) and (two := other.summary):
            keys = one.gradients.keys() | two.gradients.keys()
            gradients = {k: one.gradients.get(k, 0) | two.gradients.get(k, 0) for k in keys}
            spreads = replica_check.merge(one.spreads, two.spreads)
            summary = _Summary(one.needed | two.needed, one.spoilt | two.spoilt, gradients, spreads)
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
        difference = replica_check.find_difference(self.summary.spreads)
        return self._replace(summary=self.summary._replace(spreads={}, difference=difference))


@dataclasses.dataclass
class _History:
    """What the last pass of one kind needed. It keeps the participants alive, to serve them."""

    operations: list[ScheduledCollective]
    participants: list["ScheduleParticipant"]
    has_repeated: bool


@dataclasses.dataclass
class _Pass:
    wish: _Wish
    histories: dict[_Wish, _History]
    plan: Sequence[ScheduledCollective]
    is_common: bool
    """Whether it is every rank's own pass."""
    done: list[ScheduledCollective] = dataclasses.field(default_factory=list)
    needed: int = 0
    spoilt: int = 0
    served: dict[ScheduledCollective, int] = dataclasses.field(default_factory=dict)
    spreads: replica_check.Spreads = dataclasses.field(default_factory=dict)
    has_failed: bool = False


class ScheduleParticipant:
    """A part of a wrapped model that has collectives. All ranks make these in the same order."""

    def __init__(
        self, schedule: "CollectiveSchedule", owner: "ScheduleParticipant | None" = None
    ) -> None:
        self.schedule = schedule
        self.owner = owner or self
        """The participant that stands for the whole model."""
        self.gradients_made = 0
        """A mask of the gradients that this rank has brought to the present backward pass."""
        self.number = schedule.register(self)
        self.histories: dict[_Wish, _History] = {}

    def serve(self, operation: ScheduledCollective) -> bool:
        """Take part in an operation for other ranks. Return False if this rank's part is wrong."""
        raise NotImplementedError

    def explain_spoilt(self, operation: ScheduledCollective) -> str:
        """Return the error for an operation that one rank needed and another served wrongly."""
        raise NotImplementedError

    def flush_gradients(self) -> None:
        """Reach the operations that this backward pass still needs."""

    def abandon_backward(self) -> None:
        """Drop what a failed backward pass has left. `finish_backward` follows."""

    def note_replicas(self) -> None:
        """Give the schedule's `ReplicaCheck` what must be equal on all ranks."""

    def finish_backward(self, gradients: int) -> None:
        """End a backward pass, in which some rank made the gradients in the mask."""


class CollectiveSchedule:
    """The order of collectives among the ranks that hold the same part of a model."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], ranks: Sequence[int]) -> None:
        self.world = dist.group.WORLD
        self.replicas = replica_check.ReplicaCheck()
        self.writes = 0
        """A hash of the program's own changes to sharded tensors, which all ranks must make."""
        self.cleared_gradients = self.steps = self.backward_passes = 0
        self.training_forwards = 0
        """How many calls since the last backward pass expect one."""
        self.dropped: dict[Hashable, torch.Tensor] = {}
        """What this rank is done with, and others may need until the ranks next meet."""
        self.zero_grads = 0
        """How often an optimizer's `zero_grad` has been called since then."""
        self.has_shared_forward = False
        """Whether a forward pass or a read of a weight can need the other ranks."""
        self.for_copies: Any = None
        """The participant that serves unwrapped copies of the models' batch norms."""
        self._tree = TcpTree(_PURPOSE, ranks)
        self._others = DeadlockDetector(groups, self._tree)
        self._numbers = itertools.count()
        self._participants = weakref.WeakValueDictionary[int, ScheduleParticipant]()
        self._forwards: list[_Wish] = []
        self._is_in_backward = False
        self._in_backward: dict[int, ScheduleParticipant] = {}
        self._pass: _Pass | None = None
        self._used = weakref.WeakValueDictionary[int, ScheduleParticipant]()
        self._passes_in_forward = self._serial = 0
        self.last_forward = -1
        """The number of the model that last ran with gradients."""
        self._last_chosen = _END_OF_PASS
        self._modes_with_grad: set[bool] = set()
        """Whether the calls since the last backward pass were in training mode."""
        self._written: set[Hashable] = set()
        self._thread = threading.get_ident()
        self._thread_error: EzpzError | None = None
        self.meet(StepPhase.WAITING, "wrap_model")

    def register(self, participant: ScheduleParticipant) -> int:
        number = next(self._numbers)
        self._participants[number] = participant
        return number

    @property
    def is_in_forward(self) -> bool:
        return bool(self._forwards)

    @property
    def is_in_backward(self) -> bool:
        return self._is_in_backward and is_autograd_running()

    @property
    def has_finished_plan(self) -> bool:
        """Whether the present pass has a plan, and is expected to need nothing more."""
        return bool(self._pass and self._pass.plan and len(self._pass.done) == len(self._pass.plan))

    def enter_forward(
        self, model: ScheduleParticipant, part: int, is_training: bool, expects_backward: bool
    ) -> None:
        """Begin a call of a model's `part`. Calls may nest."""
        self._end_failed_backward()
        self._used[model.number] = model
        is_training = is_training and torch.is_grad_enabled()
        if not self._forwards and not self._is_in_backward:
            self._passes_in_forward, self._thread = 0, threading.get_ident()
            if torch.is_grad_enabled():
                self.last_forward = model.number
                self._modes_with_grad.add(is_training)
            self.training_forwards += is_training and expects_backward and not part
        phase = StepPhase.TRAINING if is_training else StepPhase.EVALUATION
        self._forwards.append(_Wish(phase, (model.number, part, torch.is_grad_enabled())))

    def leave_forward(self) -> None:
        self._forwards.pop()
        if not self._forwards and not self._is_in_backward:
            self._end_pass()

    def enter_backward(self, participant: ScheduleParticipant) -> None:
        """Say that the running backward pass has come to `participant`."""
        if not self._is_in_backward:
            self._end_pass()  # A forward pass may call autograd.
            self._is_in_backward = True
            # Queued twice, so that it comes after FSDP's own callback.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: engine.queue_callback(self._leave_backward))
        self._in_backward[participant.number] = participant

    @contextlib.contextmanager
    def backward_by_hand(self, *participants: ScheduleParticipant) -> Iterator[None]:
        """Make a backward pass of a block that reduces gradients outside autograd."""
        self._end_failed_backward()
        self._end_pass()
        self._is_in_backward = True
        self._in_backward = {participant.number: participant for participant in participants}
        yield
        self._leave_backward()

    def open_pass(self) -> None:
        """Begin the present pass now. Otherwise its first operation does, if it has any."""
        if self._pass:
            return
        if self._is_in_backward:
            wish = _Wish(
                StepPhase.PROBE if self._modes_with_grad == {False} else StepPhase.BACKWARD
            )
        else:
            outermost = self._forwards[0]
            wish = _Wish(outermost.phase, (*outermost.detail, self._passes_in_forward))
            self._passes_in_forward += 1
        last_model = self._participants.get(self.last_forward)  # Its plan may be needed.
        self._begin_pass(self._agree(wish))
        del last_model

    def reach(self, operation: ScheduledCollective) -> None:
        """Return once it is this operation's turn. The caller then makes its collective."""
        if is_autograd_running():
            self.enter_backward(self._participants[operation.participant])
        if not self._forwards and not self._is_in_backward:
            self._agree(_Wish(StepPhase.OPERATION, (), operation))
            return
        self.open_pass()
        current = self._pass
        assert current
        if not self._follow_plan(current, operation):
            # Gradients flow from the last participant to the first.
            position = -operation.participant if self._is_in_backward else operation.participant
            self._agree(_Wish(StepPhase.OPERATION, (operation.order, position), operation))
        if operation.order and not self._is_in_backward:
            # Its result may depend on which calls of the ranks were paired.
            current.spoilt |= current.served.pop(operation, 0)
        current.needed |= 1 << len(current.done)
        current.done.append(operation)

    def reach_together(self, operation: ScheduledCollective) -> bool:
        """Like `reach`, but return whether all ranks are at this operation, and none serves it."""
        if self._forwards or self._is_in_backward or is_autograd_running():
            self.reach(operation)
            return False
        votes = self._agree(_Wish(StepPhase.OPERATION, (), operation))
        return votes.first[0] == votes.last[0]

    def meet(self, phase: StepPhase, *detail: Any) -> bool:
        """Serve other ranks until they have come as far. Return whether all are at this point."""
        if self.is_in_backward:
            return True
        self._end_failed_backward()
        self._end_pass()
        # All ranks come here, and the host waits in any case.
        spreads = self.replicas.report(waits=True) if phase == StepPhase.WAITING else {}
        votes = self._agree(_Wish(phase, detail), lambda: _Summary(0, 0, {}, spreads))
        if votes.summary and votes.summary.difference:
            raise EzpzError(self.replicas.explain(votes.summary.difference))
        return votes.first[0] == votes.last[0]

    def pass_by_to_write(self, weight: int | None, is_clearing: bool = False) -> None:
        """Before a sweep of changes to shards, serve the ranks that still read them.

        A new sweep begins where a weight is changed again, and where gradients are first cleared.
        """
        is_new = weight in self._written or (is_clearing and "gradients" not in self._written)
        is_idle = not self._forwards and not is_autograd_running()
        is_due = is_new or self._last_chosen != _ABOUT_TO_WRITE
        if is_idle and is_due and self.world is dist.group.WORLD:
            self.meet(StepPhase.PASSING_BY, *_ABOUT_TO_WRITE.detail)
            self._written.clear()
        if is_clearing or weight is not None:
            self._written.add("gradients" if is_clearing else weight)

    @property
    def is_own_thread(self) -> bool:
        """Whether this is the thread that runs the model, or autograd's."""
        return threading.get_ident() == self._thread or is_autograd_running()

    def check_thread(self) -> None:
        if not self.is_own_thread:
            self._thread_error = EzpzError(
                "another thread needs the whole of a sharded tensor, whose gather would mix with "
                "the training's; give it a state_dict that only this rank took, which is whole, or "
                "use ezpz.save_checkpoint(wait=False)"
            )
            raise self._thread_error

    def next_serial(self) -> int:
        """Number an operation, alike on all ranks and in every step."""
        self._serial += 1
        return self._serial

    def _agree(self, wish: _Wish, summarise: Callable[[], _Summary] | None = None) -> _Votes:
        if self._thread_error:  # An error in another thread ends only that thread.
            raise self._thread_error
        while True:
            # A model that was dropped is freed at another moment on each rank.
            last_model = self._participants.get(self.last_forward)
            if last_model is None:
                self.last_forward = -1
            votes = self._exchange(wish, summarise() if summarise else None)
            if self._pass is None and (error := _disagreement(votes, self._others.is_exact)):
                self.writes = self.cleared_gradients = self.training_forwards = self.zero_grads = 0
                raise EzpzError(error)
            chosen = votes.first[0]
            self._last_chosen = chosen
            if chosen == wish:
                self.dropped.clear()
                return votes
            if chosen.operation:
                self._serve(chosen.operation)
            elif chosen.phase in (StepPhase.EVALUATION, StepPhase.PROBE, StepPhase.TRAINING):
                self._begin_pass(votes)
                self._end_pass()
            elif chosen.phase == StepPhase.BACKWARD:
                self._is_in_backward = True
                self._begin_pass(votes)
                self._leave_backward()

    def _exchange(self, wish: _Wish, summary: _Summary | None) -> _Votes:
        counts = _Counts(
            self.writes,
            self.cleared_gradients,
            self.training_forwards if self.steps else 0,
            self.zero_grads,
            self.last_forward,
            self._others.count(),
            bool(self._pass and self._pass.has_failed),
        )
        own = (wish, self._tree.rank)
        with waiting_for_ranks, self._others.watching() as on_notice:
            return self._tree.exchange(
                _Votes(own, own, counts, counts, summary),
                _Votes.merged,
                _Votes.decided,
                get_collective_timeout().total_seconds(),
                on_notice=on_notice,
            )

    def _begin_pass(self, votes: _Votes) -> None:
        wish = votes.first[0]
        number = wish.detail[0] if wish.detail else votes.lowest.last_forward
        is_agreed = bool(wish.detail) or number == votes.highest.last_forward
        keeper = self._participants.get(number) if is_agreed else None
        if keeper is None and wish.detail:
            raise EzpzError(_DELETED)
        histories = keeper.histories if keeper else {}
        history = histories.get(wish)
        plan = history.operations if history and history.has_repeated else ()
        self._pass = _Pass(wish, histories, plan, is_common=wish == votes.last[0])

    def _follow_plan(self, current: _Pass, goal: ScheduledCollective | None) -> bool:
        """Serve the plan's operations up to `goal`. Return False if it is not among them."""
        while len(current.done) < len(current.plan):
            operation = current.plan[len(current.done)]
            if operation == goal:
                return True
            self._serve(operation)
        return False

    def _serve(self, operation: ScheduledCollective) -> None:
        participant = self._participants.get(operation.participant)
        if participant is None:
            raise EzpzError(_DELETED)
        if self._is_in_backward:
            self._in_backward[participant.number] = participant
        with waiting_for_ranks, torch.inference_mode(False), torch.no_grad():
            is_right = participant.serve(operation)
        if current := self._pass:
            bit = 1 << len(current.done)
            current.spoilt |= 0 if is_right else bit
            current.served[operation] = bit
            current.done.append(operation)

    def _end_pass(self) -> _Summary | None:
        if not (current := self._pass):
            return None

        def summarise() -> _Summary:
            gradients = {number: part.gradients_made for number, part in self._in_backward.items()}
            return _Summary(current.needed, current.spoilt, gradients, current.spreads)

        try:
            self._follow_plan(current, None)
            votes = self._agree(_END_OF_PASS, summarise)
        finally:
            self._pass = None
        summary = votes.summary
        assert summary
        needed = [op for index, op in enumerate(current.done) if summary.needed >> index & 1]
        last = current.histories.get(current.wish)
        participants = [self._participants[operation.participant] for operation in needed]
        has_repeated = last is not None and last.operations == needed
        current.histories[current.wish] = _History(needed, participants, has_repeated)
        if wrong := summary.needed & summary.spoilt:
            operation = current.done[wrong.bit_length() - 1]
            raise EzpzError(self._participants[operation.participant].explain_spoilt(operation))
        is_lone_probe = current.wish.phase == StepPhase.PROBE and not current.is_common
        if is_lone_probe and any(summary.gradients.values()):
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
                    participants[number].flush_gradients()
            if self._pass and (self._pass.is_common or self._pass.wish.phase != StepPhase.PROBE):
                for participant in {
                    *self._used.values(),
                    *(p.owner for p in participants.values()),
                }:
                    participant.note_replicas()
                self._used.clear()
                self._pass.spreads = self.replicas.report(waits=False)
                self.replicas.next_round()
                self.backward_passes += 1
                is_counted = True
            summary = self._end_pass()
        finally:
            self._is_in_backward, self._in_backward, self._pass = False, {}, None
        for number, participant in participants.items():
            participant.finish_backward(summary.gradients.get(number, 0) if summary else 0)
        self._modes_with_grad.clear()
        if is_counted:  # Only now, as a rank may have served until the end.
            self._serial = 0
        if summary:
            self.training_forwards = self.zero_grads = 0
            if summary.difference:
                raise EzpzError(self.replicas.explain(summary.difference))

    def _end_failed_backward(self) -> None:
        """Autograd runs no callback after an exception, which the program may have caught."""
        if self._is_in_backward and not is_autograd_running():
            if self._pass:
                self._pass.has_failed = True
            self._leave_backward(has_failed=True)

    def close(self) -> None:
        self._others.close()
        self._tree.close()


def _disagreement(votes: _Votes, counts_are_exact: bool) -> str | None:
    """Return why the ranks cannot go on together, if they cannot."""
    (first, rank), (last, other) = votes.first, votes.last
    lowest, highest = votes.lowest, votes.highest
    if first.phase == StepPhase.PASSING_BY:
        return None
    if lowest.writes != highest.writes:
        return (
            "the ranks changed the sharded weights or gradients differently; each holds a part, so "
            "load, scale or change them on every rank, and by the same numbers"
        )
    if first == last:
        # More calls alone may be a longer rollout.
        has_skipped = (
            lowest.training_forwards != highest.training_forwards
            and lowest.zero_grads != highest.zero_grads
        )
        if first.phase == StepPhase.BACKWARD and has_skipped:
            return (
                f"some ranks skipped a backward pass and went on to the next batch; {_SAME_STEPS}"
            )
        return None
    if first.phase > StepPhase.BACKWARD or (
        first.phase == StepPhase.BACKWARD and last.phase > StepPhase.STEP
    ):
        if first.phase == StepPhase.SHARD_ARITHMETIC:
            return (
                f"rank {rank} calls {first.detail[0]} on a tensor that is sharded, and rank "
                f"{other} does not; compute that on every rank, and then use it where you like"
            )
        if first.phase == last.phase == StepPhase.STEP and first.detail[:2] == last.detail[:2]:
            return _different_steps(first, rank, last, other)
        return f"rank {rank} is {_doing(first)} while rank {other} is {_doing(last)}; {_SAME_STEPS}"
    if counts_are_exact and lowest.collectives != highest.collectives:
        return DeadlockDetector.explain(rank, other)
    reads_gradient = first.operation and first.operation.kind == "gradient"
    if reads_gradient and lowest.cleared_gradients != highest.cleared_gradients:
        return f"rank {rank} reads a gradient that others have cleared; read it on every rank"
    return None


def _doing(wish: _Wish) -> str:
    return "in a backward pass" if wish.phase == StepPhase.BACKWARD else f"in {wish.detail[0]}"


def _different_steps(first: _Wish, rank: int, last: _Wish, other: int) -> str:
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


def is_autograd_running() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


_schedules: dict[tuple[Any, ...], CollectiveSchedule] = {}


def get_collective_schedule(
    groups: Sequence[dist.ProcessGroup], ranks: Sequence[int]
) -> CollectiveSchedule:
    """Return the schedule of these ranks, which all their models share. All of them must call."""
    key = (dist.group.WORLD, *sorted(ranks))
    if key in _schedules:
        _schedules[key].meet(StepPhase.WAITING, "wrap_model")
    else:
        _schedules[key] = CollectiveSchedule(groups, sorted(ranks))
    return _schedules[key]


def join_pending_collectives(call: str, phase: StepPhase = StepPhase.WAITING) -> None:
    """Before waiting for other ranks in `call`, help those that still use a wrapped model.

    If they may never come to that call, `phase` is `PASSING_BY`.
    """
    for (world, *_), schedule in list(_schedules.items()):
        is_needed = phase == StepPhase.WAITING or schedule.has_shared_forward
        is_free = schedule.is_own_thread and not schedule.is_in_forward
        if is_needed and is_free and world is dist.group.WORLD:
            schedule.meet(phase, call)


def called_on_all_ranks(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that all ranks call together."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with waiting_for_ranks:
            join_pending_collectives("a call of ezpz's that waits for all ranks")
            return function(*args, **kwargs)

    return call


def close_collective_schedules() -> None:
    while _schedules:
        _schedules.popitem()[1].close()
