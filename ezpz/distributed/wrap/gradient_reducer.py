"""Averages the gradients of replicated parameters, in every backward pass that makes any.

torch's own reducer expects each backward pass to follow one call of the model, and to use exactly
the parameters that were trainable when it was built. This one watches the parameters themselves.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import CollectiveIssuer, ScheduledCollective
from ezpz.distributed.process_groups import MeshGroups, all_reduce_over_groups, count_ranks
from ezpz.torch_private import tensor_version

BUCKET_BYTES = 25 * 2**20

# A mask of gradients has two bits for each parameter: that it has one, and that this is sparse.
_DENSE, _SPARSE = 0b01, 0b11

_UNREDUCED_GRADIENTS = (
    "the gradients of a backward pass inside no_sync() were changed before they were averaged; "
    "run the last backward pass before each step outside no_sync()"
)


class _Average(NamedTuple):
    """An all-reduce that is under way."""

    indices: tuple[int, ...]
    flat: torch.Tensor
    work: Any


def add_post_accumulate_hook(
    parameter: torch.Tensor, method: Callable[..., None], *args: Any
) -> RemovableHandle:
    """Have `method(*args)` called whenever a parameter, even a frozen one, gets a gradient.

    The method is held weakly: Python's collector cannot see through such a hook, so the model would
    never be freed. `AutogradGradAverager`'s hook keeps its object for as long as the parameter.
    """
    reference = weakref.WeakMethod(method)

    @torch_private.disable_dynamo
    def hook(_: torch.Tensor) -> None:
        if live := reference():
            live(*args)

    is_trainable = parameter.requires_grad
    handle: RemovableHandle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trainable)
    return handle


class GradientReducer(CollectiveIssuer):
    """Averages gradients over the ranks in buckets, while the backward pass goes on.

    Averaging what is equal already changes nothing, so a bucket may be reduced again at any time.
    """

    def __init__(self, owner: CollectiveIssuer, groups: MeshGroups, device: torch.device) -> None:
        super().__init__(owner.schedule, owner)
        self.parameters: list[torch.Tensor] = []
        self.is_deferring = False
        """Whether gradients stay on their rank for now, as inside `no_sync`."""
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

    def add_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        """Average the gradients of more parameters. One that is frozen now may be trained later."""
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                index = self._indices[id(parameter)] = len(self.parameters)
                self.parameters.append(parameter)
                handle = add_post_accumulate_hook(parameter, self._on_gradient, index)
                self._handles[id(parameter)] = handle
                self._mark_local(index)
        self._fill_buckets(i for i, p in enumerate(self.parameters) if p.requires_grad)

    def remove_parameter(self, parameter: torch.Tensor) -> None:
        """Stop averaging a parameter's gradient. An empty tensor keeps its place in its bucket."""
        index = self._indices.pop(id(parameter), None)
        if index is not None:
            self._handles.pop(id(parameter)).remove()
            self._local.pop(index, None)
            self.parameters[index] = parameter.new_empty(0)

    def remove_hooks(self) -> None:
        """Take this reducer's hooks off all its parameters."""
        for handle in self._handles.values():
            handle.remove()

    def _fill_buckets(self, indices: Iterable[int]) -> None:
        """Make buckets of the parameters that have none yet, in the order of a backward pass."""
        for bucket in self._packed(set(indices) - self._bucket_of.keys()):
            for index in bucket:
                self._bucket_of[index] = len(self._buckets)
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

    def _mark_local(self, index: int) -> None:
        gradient = self.parameters[index].grad
        if gradient is not None:
            self._local[index] = id(gradient), tensor_version(gradient)

    def _on_gradient(self, index: int) -> None:
        self._mark_local(index)
        if self.is_deferring:
            return
        self.schedule.enter_backward(self)
        bucket = self._bucket_of.get(index)
        if bucket is None:
            return
        if bucket not in self._awaited:
            members = self._buckets[bucket]
            self._awaited[bucket] = {i for i in members if self.parameters[i].requires_grad}
        awaited = self._awaited[bucket]
        if index in awaited:
            awaited.remove(index)
            if not awaited:
                self._average_in_turn(self._buckets[bucket])

    def _average_in_turn(self, indices: tuple[int, ...]) -> None:
        self.schedule.wait_for_turn(ScheduledCollective(self.number, "average", indices))
        self._begin_average(indices)

    def join_collective(self, collective: ScheduledCollective) -> bool:
        self._begin_average(collective.detail)
        return True

    @torch.no_grad()
    def _begin_average(self, indices: tuple[int, ...]) -> None:
        parts = []
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if self._local.pop(index, None) and gradient is not None:
                self.gradients_made |= (_SPARSE if gradient.is_sparse else _DENSE) << 2 * index
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            elif gradient.is_sparse:
                gradient = gradient.to_dense()
            parts.append(gradient if gradient.device == self._device else gradient.to(self._device))
        flat = torch_private.flatten_tensors(parts)
        if len(parts) == 1:  # It is flattened without a copy.
            flat = flat.clone()
        all_reduce_over_groups(flat.div_(count_ranks(self._groups)), self._groups[:-1])
        work = dist.all_reduce(flat, group=self._groups[-1], async_op=True)
        self._averages.append(_Average(indices, flat, work))

    def start_last_reductions(self) -> None:
        if not self.is_deferring:
            local = [index for index in self._local if self.parameters[index].grad is not None]
            buckets = {self._bucket_of[index] for index in local if index in self._bucket_of}
            unfrozen = self._packed(index for index in local if index not in self._bucket_of)
            for indices in (*(self._buckets[bucket] for bucket in sorted(buckets)), *unfrozen):
                if not self._local.keys().isdisjoint(indices):  # Another rank may have come first.
                    self._average_in_turn(indices)

    def abandon_backward(self) -> None:
        # The program may have cleared the gradients since, so no average is copied back.
        for average in self._averages:
            for index in average.indices:
                self._mark_local(index)
        self._has_failed = True

    def finish_backward(self, gradients: int) -> None:
        averages, self._averages = self._averages, []
        for average in averages:
            self._copy_back(average, 0 if self._has_failed else gradients & ~self._stepped)
        self._fill_buckets(i for a in averages for i in a.indices if gradients >> 2 * i & _DENSE)
        self._awaited, self._has_failed = {}, False
        self.gradients_made = self._stepped = 0

    @torch.no_grad()
    def _copy_back(self, average: _Average, gradients: int) -> None:
        """A parameter that no rank used gets no gradient, so that weight decay leaves it alone."""
        with waiting_for_ranks:
            average.work.wait()
        members = [self.parameters[index] for index in average.indices]
        parts = torch_private.unflatten_tensors(average.flat, members)
        targets, means = [], []
        for index, parameter, mean in zip(average.indices, members, parts, strict=True):
            bits = gradients >> 2 * index & _SPARSE
            if bits == _SPARSE:
                parameter.grad = mean.to(parameter).to_sparse(1)
            elif bits:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                targets.append(parameter.grad)
                means.append(mean)
        if targets:
            torch_private.foreach_copy(targets, means)

    def reduce_before_step(self, parameter_ids: set[int]) -> None:
        """Before an optimizer's step, all-reduce these parameters' still unreduced gradients."""
        if torch_private.is_autograd_running():
            self._reduce_at_once(parameter_ids)
            return
        is_left = False
        for index, as_computed in list(self._local.items()):
            gradient = self.parameters[index].grad
            if gradient is None:
                del self._local[index]
            elif id(self.parameters[index]) in parameter_ids:
                is_left = True
                if (id(gradient), tensor_version(gradient)) != as_computed and gradient.any():
                    raise EzpzError(_UNREDUCED_GRADIENTS)
        if is_left:
            with self.schedule.treat_as_backward_pass(self):
                self.is_deferring = False

    def _reduce_at_once(self, parameter_ids: set[int]) -> None:
        """This is for an optimizer that steps from a hook, in the middle of the backward pass."""
        indices = sorted(self._indices[key] for key in parameter_ids if key in self._indices)
        for index in indices:
            self._mark_local(index)
        indices = [index for index in indices if index in self._local]
        if indices:
            self._average_in_turn(tuple(indices))
            self._copy_back(self._averages.pop(), self.gradients_made)
            self._stepped |= sum(_SPARSE << 2 * index for index in indices)
