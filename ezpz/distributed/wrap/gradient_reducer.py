"""Replicated parameters: their gradients are averaged in every backward pass that makes any.

torch's own reducer expects each backward pass to follow one call of the model, and to use exactly
the parameters that were trainable when it was built. This one watches the parameters themselves.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import (
    ScheduledCollective,
    ScheduleParticipant,
    is_autograd_running,
)

BUCKET_BYTES = 25 * 2**20

_UNREDUCED_GRADIENTS = (
    "the gradients of a backward pass inside no_sync() were changed before they were averaged; "
    "run the last backward pass before each step outside no_sync()"
)


@dataclasses.dataclass
class _Average:
    """An all-reduce that is under way."""

    indices: tuple[int, ...]
    flat: torch.Tensor
    work: Any


def weak_hook(method: Callable[..., None], *args: Any) -> Callable[[torch.Tensor], None]:
    """Return a post-accumulate hook that does not keep the method's object alive.

    Python's collector cannot see through such a hook, so its model would never be freed. The hook
    of `AutogradGrad`, which it can see through, keeps the object for as long as the parameter.
    """
    reference = weakref.WeakMethod(method)

    @_disable_dynamo
    def hook(parameter: torch.Tensor) -> None:
        if live := reference():
            live(*args, parameter)

    return hook


class GradientReducer(ScheduleParticipant):
    """Averages gradients in buckets, while the backward pass goes on.

    Averaging what is equal already changes nothing, so a bucket may be reduced again at any time.
    """

    def __init__(
        self, owner: ScheduleParticipant, groups: Sequence[dist.ProcessGroup], device: torch.device
    ) -> None:
        super().__init__(owner.schedule, owner)
        self.parameters: list[torch.Tensor] = []
        self.is_deferring = False
        self._groups, self._device = groups, device
        self._indices: dict[int, int] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._buckets: list[tuple[int, ...]] = []
        self._bucket_of: dict[int, int] = {}
        self._awaited: dict[int, set[int]] = {}
        """By bucket, the parameters that this backward pass has not yet come to."""
        self._local: dict[int, tuple[int, int]] = {}
        """The gradients that are not yet averaged, each with its id and version."""
        self._averages: list[_Average] = []
        self._stepped = 0
        self._has_failed = False

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        """Look after more parameters. One that is frozen now may be trained later."""
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                hook = weak_hook(self._on_gradient, len(self.parameters))
                self._indices[id(parameter)] = len(self.parameters)
                self.parameters.append(parameter)
                is_trainable = parameter.requires_grad
                parameter.requires_grad_(True)
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(is_trainable)
                if parameter.grad is not None:
                    self._note_local(len(self.parameters) - 1)
        self._fill_buckets(i for i, p in enumerate(self.parameters) if p.requires_grad)

    def retire(self, parameter: torch.Tensor) -> None:
        """Forget a parameter. An empty tensor keeps its place in its bucket."""
        if (index := self._indices.pop(id(parameter), None)) is not None:
            self._handles.pop(id(parameter)).remove()
            self._local.pop(index, None)
            self.parameters[index] = parameter.new_empty(0)

    def remove_hooks(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    def _fill_buckets(self, indices: Iterable[int]) -> None:
        """Make buckets of the parameters that have none yet, in the order of a backward pass."""
        for bucket in self._packed(set(indices) - self._bucket_of.keys()):
            self._bucket_of.update(dict.fromkeys(bucket, len(self._buckets)))
            self._buckets.append(bucket)

    def _packed(self, indices: Iterable[int]) -> Iterator[tuple[int, ...]]:
        open_buckets: dict[torch.dtype, tuple[list[int], int]] = {}
        for index in sorted(indices, reverse=True):
            parameter = self.parameters[index]
            members, size = open_buckets.pop(parameter.dtype, ([], 0))
            members.append(index)
            size += parameter.numel() * parameter.element_size()
            if size >= BUCKET_BYTES:
                yield tuple(members)
            else:
                open_buckets[parameter.dtype] = members, size
        yield from (tuple(members) for members, _ in open_buckets.values())

    def _note_local(self, index: int) -> None:
        if (gradient := self.parameters[index].grad) is not None:
            self._local[index] = id(gradient), gradient._version

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        self._note_local(index)
        if self.is_deferring:
            return
        self.schedule.enter_backward(self)
        if (bucket := self._bucket_of.get(index)) is None:
            return
        if bucket not in self._awaited:
            members = self._buckets[bucket]
            self._awaited[bucket] = {i for i in members if self.parameters[i].requires_grad}
        if index in (awaited := self._awaited[bucket]):
            awaited.remove(index)
            if not awaited:
                self._reach(self._buckets[bucket])

    def _reach(self, indices: tuple[int, ...]) -> None:
        self.schedule.reach(ScheduledCollective(self.number, "average", indices))
        self._begin_average(indices)

    def serve(self, operation: ScheduledCollective) -> bool:
        self._begin_average(operation.detail)
        return True

    @torch.no_grad()
    def _begin_average(self, indices: tuple[int, ...]) -> None:
        parts = []
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if self._local.pop(index, None) and gradient is not None:
                # A second bit tells the ranks that lack this gradient to make it sparse too.
                self.gradients_made |= (3 if gradient.is_sparse else 1) << 2 * index
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            elif gradient.is_sparse:
                gradient = gradient.to_dense()
            parts.append(gradient if gradient.device == self._device else gradient.to(self._device))
        flat = torch._utils._flatten_dense_tensors(parts)
        # One tensor is flattened without a copy.
        flat = (flat.clone() if len(parts) == 1 else flat).div_(
            math.prod(group.size() for group in self._groups)
        )
        *earlier, last = self._groups
        for group in earlier:
            dist.all_reduce(flat, group=group)
        work = dist.all_reduce(flat, group=last, async_op=True)
        self._averages.append(_Average(indices, flat, work))

    def flush_gradients(self) -> None:
        if not self.is_deferring:
            local = [index for index in self._local if self.parameters[index].grad is not None]
            buckets = {self._bucket_of[index] for index in local if index in self._bucket_of}
            unfrozen = self._packed(index for index in local if index not in self._bucket_of)
            for indices in (*(self._buckets[bucket] for bucket in sorted(buckets)), *unfrozen):
                if not self._local.keys().isdisjoint(indices):  # It may have been served since.
                    self._reach(indices)

    def abandon_backward(self) -> None:
        """The program may have cleared the gradients since, so no average is copied back."""
        for average in self._averages:
            for index in average.indices:
                self._note_local(index)
        self._has_failed = True

    def finish_backward(self, gradients: int) -> None:
        averages, self._averages = self._averages, []
        for average in averages:
            self._copy_back(average, 0 if self._has_failed else gradients & ~self._stepped)
        self._fill_buckets(i for a in averages for i in a.indices if gradients >> 2 * i & 1)
        self._awaited, self._has_failed = {}, False
        self.gradients_made = self._stepped = 0

    @torch.no_grad()
    def _copy_back(self, average: _Average, gradients: int) -> None:
        """A parameter that no rank used gets no gradient, so that weight decay leaves it alone."""
        with waiting_for_ranks:
            average.work.wait()
        members = [self.parameters[index] for index in average.indices]
        parts = torch._utils._unflatten_dense_tensors(average.flat, members)
        targets, means = [], []
        for index, parameter, mean in zip(average.indices, members, parts, strict=True):
            if not (bits := gradients >> 2 * index & 3):
                continue
            if bits == 3:
                parameter.grad = mean.to(parameter).to_sparse(1)
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            targets.append(parameter.grad)
            means.append(mean)
        if targets:
            torch._foreach_copy_(targets, means)

    def reduce_before_step(self, parameters: set[int]) -> None:
        """Average what is still this rank's own, of the parameters with these ids."""
        if is_autograd_running():
            self._reduce_at_once(parameters)
            return
        is_left = False
        for index, (identity, version) in list(self._local.items()):
            gradient = self.parameters[index].grad
            if gradient is None:
                del self._local[index]
            elif id(self.parameters[index]) in parameters:
                is_left = True
                if (id(gradient), gradient._version) != (identity, version) and gradient.any():
                    raise EzpzError(_UNREDUCED_GRADIENTS)
        if is_left:
            with self.schedule.backward_by_hand(self):
                self.is_deferring = False

    def _reduce_at_once(self, parameters: set[int]) -> None:
        """For an optimizer that steps from a hook, in the middle of the backward pass."""
        indices = sorted(self._indices[key] for key in parameters if key in self._indices)
        for index in indices:
            self._note_local(index)
        if indices := [index for index in indices if index in self._local]:
            self._reach(tuple(indices))
            self._copy_back(self._averages.pop(), self.gradients_made)
            self._stepped |= sum(3 << 2 * index for index in indices)
