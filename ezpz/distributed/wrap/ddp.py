"""Replicated parameters: their gradients are averaged in every backward pass that makes any.

torch's own reducer expects each backward pass to follow one call of the model, and to use exactly
the parameters that were trainable when it was built. This one watches the parameters themselves.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from ezpz.distributed.schedule import Operation, Participant, is_autograd_running
from ezpz.distributed.waits import waiting
from ezpz.errors import EzpzError
from ezpz.log import get_logger

logger = get_logger(__name__)

_BUCKET_BYTES = 25 * 2**20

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


class GradientReducer(Participant):
    """Averages gradients in buckets, while the backward pass goes on.

    Averaging what is equal already changes nothing, so a bucket may be reduced again at any time.
    """

    def __init__(
        self, owner: Participant, groups: Sequence[dist.ProcessGroup], device: torch.device
    ) -> None:
        super().__init__(owner.schedule, owner)
        self.parameters: list[torch.Tensor] = []
        self.is_deferring = False
        self._groups, self._device = groups, device
        self._indices: dict[int, int] = {}
        self._handles: list[RemovableHandle] = []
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
                hook = functools.partial(self._on_gradient, len(self.parameters))
                self._indices[id(parameter)] = len(self.parameters)
                self.parameters.append(parameter)
                is_trainable = parameter.requires_grad
                parameter.requires_grad_(True)
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
                parameter.requires_grad_(is_trainable)
                if parameter.grad is not None:
                    self._note_local(len(self.parameters) - 1)
        self._fill_buckets(i for i, p in enumerate(self.parameters) if p.requires_grad)

    def remove_hooks(self) -> None:
        for handle in self._handles:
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
            if size >= _BUCKET_BYTES:
                yield tuple(members)
            else:
                open_buckets[parameter.dtype] = members, size
        yield from (tuple(members) for members, _ in open_buckets.values())

    def _note_local(self, index: int) -> None:
        if (gradient := self.parameters[index].grad) is not None:
            self._local[index] = id(gradient), gradient._version

    @_disable_dynamo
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
        self.schedule.reach(Operation(self.number, "average", indices))
        self._begin_average(indices)

    def serve(self, operation: Operation) -> bool:
        self._begin_average(operation.detail)
        return True

    def _begin_average(self, indices: tuple[int, ...]) -> None:
        parts = []
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if self._local.pop(index, None) and gradient is not None:
                # A second bit tells the ranks that lack this gradient to make it sparse too.
                self.gradients_made |= (3 if gradient.is_sparse else 1) << 2 * index
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            parts.append(dense.detach().reshape(-1).to(self._device))
        flat = torch.cat(parts).div_(math.prod(group.size() for group in self._groups))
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
        with waiting:
            average.work.wait()
        sizes = [self.parameters[index].numel() for index in average.indices]
        targets, means = [], []
        for index, part in zip(average.indices, average.flat.split(sizes), strict=True):
            if not (bits := gradients >> 2 * index & 3):
                continue
            parameter = self.parameters[index]
            mean = part.view(parameter.shape).to(parameter.device)
            if bits == 3:
                parameter.grad = mean.to(parameter.dtype).to_sparse(1)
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


class ReplicatedModel(DistributedDataParallel):
    """A DistributedDataParallel whose gradients are averaged by a `GradientReducer`.

    Attributes that it lacks are the model's own, as they are on one rank.
    """

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        self.process_group = group
        self.device, self.device_type = device, device.type
        self.device_ids = None if device.type == "cpu" else [device.index]
        self.bucket_bytes_cap = _BUCKET_BYTES  # torch.compile splits its graphs by this.
        self.require_backward_grad_sync = True
        self.parallelism: Any = None
        """The model's `DataParallelism`. A copy of this wrapper has none."""
        self._register_load_state_dict_pre_hook(_accept_plain_names)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and (args or kwargs):
            (args,), (kwargs,) = _to_kwargs(args, kwargs, self.device, False)
        output = None
        try:
            self._enter()
            with self._inside_ddp_forward():
                output = self.module(*args, **kwargs)
        finally:
            self._leave(output)
        return output

    @_disable_dynamo
    def _enter(self) -> None:
        if self.parallelism:
            if torch.is_grad_enabled():
                self.parallelism.reducer.is_deferring = not self.require_backward_grad_sync
            self.parallelism.enter_forward(self.module, 0, self.require_backward_grad_sync)

    @_disable_dynamo
    def _leave(self, output: Any) -> None:
        if not self.parallelism:
            return
        self.parallelism.leave_forward()
        reducer = self.parallelism.reducer
        # A reentrant checkpoint runs backward passes of its own, which must count as one.
        for leaf in pytree.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: reducer.schedule.enter_backward(reducer))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients add up on each rank, until a backward pass outside this block."""
        was_syncing, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = was_syncing
            if self.parallelism:
                self.parallelism.reducer.is_deferring = not was_syncing

    def train(self, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)

    def __getattr__(self, name: str) -> Any:
        if name in ("reducer", "logger", "_join_config") and vars(self).get("parallelism"):
            return getattr(self._use_torchs_reducer(), name)
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"parallelism": None, "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        self._use_torchs_reducer().register_comm_hook(state, hook)

    def join_hook(self, **options: Any) -> Any:
        return self._use_torchs_reducer().join_hook(**options)

    def _set_static_graph(self) -> None:
        """Nothing here depends on it."""

    def _use_torchs_reducer(self) -> DistributedDataParallel:
        """Become torch's own DistributedDataParallel, for what only its reducer can do."""
        logger.info("This program uses torch's own DDP reducer, so torch's rules apply to it.")
        self.parallelism.detach()
        module, group, device_ids = self.module, self.process_group, self.device_ids
        vars(self).clear()
        self.__class__ = DistributedDataParallel  # type: ignore[assignment]
        DistributedDataParallel.__init__(self, module, device_ids, process_group=group)
        return self


def _accept_plain_names(state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load a file of the model itself, which `strict=False` would otherwise skip in silence."""
    names = [name for name in state if name.startswith(prefix)]
    if not any(name.startswith(f"{prefix}module.") for name in names):
        for name in names:
            state[f"{prefix}module.{name.removeprefix(prefix)}"] = state.pop(name)
