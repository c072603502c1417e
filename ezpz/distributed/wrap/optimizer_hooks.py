"""Hooks around every optimizer's step, which check that all ranks take the same one."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ezpz.distributed.collective_schedule import CollectiveSchedule, StepPhase
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.data_parallel import NO_CHECK_ADVICE, DataParallelManager, wrapped_models
from ezpz.distributed.wrap.replaced_parameters import point_optimizer_at_sharded_parameters
from ezpz.torch_private import DisableTorchFunctionSubclass, disable_dynamo, is_autograd_running

_CONTENTS = "_ezpz_contents"


@dataclasses.dataclass
class _Contents:
    """What an optimizer holds, and which wrapped models that belongs to.

    It is kept on the optimizer: a table of ours would keep alive a model that holds its optimizer.
    """

    version: tuple[int, ...]
    parameters: list[torch.Tensor]
    ids: set[int]
    models: list[DataParallelManager]
    unknown: list[torch.Tensor]
    steps_when_seen: int
    passes_at_step: int = -1

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the optimizer starts without it.


class _StepHooks:
    def __init__(self) -> None:
        self._steps = 0
        self._outermost: tuple[int, int] | None = None
        """The optimizer that is stepping, which may step others, and the passes before it."""
        self.half_precision_models = weakref.WeakKeyDictionary[nn.Module, torch.dtype]()
        """The models that have frozen 16-bit weights."""
        register_optimizer_step_pre_hook(self.before)
        register_optimizer_step_post_hook(self.after)

    def _contents_of(self, optimizer: Optimizer) -> _Contents:
        known: _Contents | None = vars(optimizer).get(_CONTENTS)
        if known and known.version == _version(optimizer):
            return known
        point_optimizer_at_sharded_parameters(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        ids = set(map(id, parameters))
        live = sorted(_live_models(), key=lambda model: model.number)
        models = [model for model in live if not ids.isdisjoint(model.parameter_ids())]
        unknown = [p for p in parameters if not any(model.manages_parameter(p) for model in live)]
        first_seen = known.steps_when_seen if known else self._steps
        contents = _Contents(_version(optimizer), parameters, ids, models, unknown, first_seen)
        if models and "zero_grad" not in vars(optimizer):
            _count_zero_grads(optimizer, models[0].schedule)
        vars(optimizer)[_CONTENTS] = contents
        return contents

    @disable_dynamo
    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        contents = self._contents_of(optimizer)
        if self.half_precision_models:
            self._upcast_unfrozen(optimizer, contents)
        if not contents.models:
            return None
        first = contents.models[0]
        is_nested = self._outermost and self._outermost[1] == _backward_passes(contents)
        if not is_nested or is_autograd_running():
            if _is_live(first):
                self._meet(optimizer, contents)
            self._outermost = id(optimizer), _backward_passes(contents)
            if first.options.check_replicas and _is_live(first):
                averaging = first.loss_averaging_closure
                args = (args[0], *(averaging(a) if callable(a) else a for a in args[1:]))
                kwargs = {k: averaging(v) if callable(v) else v for k, v in kwargs.items()}
        has_closure = any(callable(value) for value in (*args[1:], *kwargs.values()))
        for model in contents.models:
            model.before_optimizer_step(optimizer, has_closure)
        return args, kwargs

    @disable_dynamo
    def after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._outermost and self._outermost[0] == id(optimizer):
            self._outermost = None
        if contents := vars(optimizer).get(_CONTENTS):
            for model in contents.models:
                model.after_optimizer_step()
            if not contents.models:
                self._check_unwrapped(optimizer, contents)

    def _meet(self, optimizer: Optimizer, contents: _Contents) -> None:
        """Wait for the other ranks' steps, and compare their settings with this one's."""
        first = contents.models[0]
        is_checked = all(model.options.check_replicas for model in contents.models)
        for model in contents.models:
            model.finish_gradient_reduction(contents.ids)
        unknown = [p for p in contents.unknown if is_checked and not first.manages_parameter(p)]
        contents.unknown = []
        what = f"the step of {type(optimizer).__name__}"
        settings = _settings(optimizer) if is_checked else ()
        shapes = tuple(tuple(parameter.shape) for parameter in unknown)
        numbers: dict[CollectiveSchedule, list[int]] = {}
        for model in contents.models:
            numbers.setdefault(model.schedule, []).append(model.number)
        for schedule, own in numbers.items():
            schedule.sync_ranks(StepPhase.STEP, what, tuple(own), settings, shapes)
            schedule.steps += 1
        # Gradients that the program set itself have come through no comparison.
        if first.schedule.backward_passes == contents.passes_at_step and not is_autograd_running():
            with first.schedule.treat_as_backward_pass(first):
                first.schedule.sync_pass_start()
        contents.passes_at_step = first.schedule.backward_passes
        self._steps += 1
        if unknown and not first.schedule.is_in_backward:
            first.add_extra_parameters(unknown)
            first.finish_gradient_reduction(contents.ids)

    def _check_unwrapped(self, optimizer: Optimizer, contents: _Contents) -> None:
        """Compare across ranks what an optimizer outside all wrapped models trains.

        An adversarial attack on a rank's batch is rightly that rank's own. It has one tensor, which
        is seldom a Parameter, and its optimizer outlasts no step of the wrapped model's.
        """
        models = _live_models()
        has_lasted = contents.steps_when_seen != self._steps
        tensors = [p for p in contents.unknown if has_lasted or isinstance(p, nn.Parameter)]
        if not models or not tensors or self._outermost:
            return
        in_use = [model for model in models if model.number == model.schedule.last_model]
        is_trainable = (p.requires_grad for model in in_use for p in model.model.parameters())
        if len(tensors) == 1 and not has_lasted and any(is_trainable):
            return
        if not all(model.options.check_replicas for model in models):
            return
        name = type(optimizer).__name__

        def explain(index: int) -> str:
            return (
                f"{name} trains a tensor of shape {list(tensors[index].shape)} that is in no "
                "wrapped model, so each rank trains it alone; put it into a module, and give that "
                f"to wrap_model too. {NO_CHECK_ADVICE}"
            )

        key = (name, *(tuple(tensor.shape) for tensor in tensors))
        for schedule in {model.schedule for model in models}:
            schedule.replica_check.sample_tensors(key, tensors, explain)

    def _upcast_unfrozen(self, optimizer: Optimizer, contents: _Contents) -> None:
        half = precision.HALF_DTYPES
        with DisableTorchFunctionSubclass():
            due = [p for p in contents.parameters if p.dtype in half and p.requires_grad]
        if not due:
            return
        for model, dtype in list(self.half_precision_models.items()):
            own = set(map(id, model.parameters()))
            if unfrozen := [parameter for parameter in due if id(parameter) in own]:
                precision.upcast_unfrozen_weights(model, unfrozen, optimizer, dtype)


def _backward_passes(contents: _Contents) -> int:
    return sum(model.schedule.backward_passes for model in contents.models)


def _version(optimizer: Optimizer) -> tuple[int, ...]:
    ids = (id(p) for group in optimizer.param_groups for p in group["params"])
    return DataParallelManager.ownership_changes, *ids


def _count_zero_grads(optimizer: Optimizer, schedule: CollectiveSchedule) -> None:
    """A rank that gives up a batch clears its gradients once more than the others do."""
    zero_grad: Any = weakref.WeakMethod(optimizer.zero_grad)

    def counted(*args: Any, **kwargs: Any) -> None:
        schedule.zero_grads += 1
        zero_grad()(*args, **kwargs)

    vars(optimizer)["zero_grad"] = counted


def _live_models() -> list[DataParallelManager]:
    return [model for model in wrapped_models if _is_live(model)]


def _is_live(model: DataParallelManager) -> bool:
    return model.schedule.world is dist.group.WORLD


def _settings(optimizer: Optimizer) -> tuple[str, ...]:
    """Return learning rates and the like, but none on a GPU, which would have to be waited for."""
    return tuple(
        f"{name}={float(value):.7g}"
        for group in optimizer.param_groups
        for name, value in group.items()
        if isinstance(value, float) or (torch.is_tensor(value) and value.is_cpu and not value.ndim)
    )


_step_hooks = functools.cache(_StepHooks)


def watch_optimizer_steps() -> None:
    """Hook all optimizers' steps, and make each look up again which models it trains."""
    _step_hooks()
    DataParallelManager.ownership_changes += 1


def upcast_when_unfrozen(model: nn.Module) -> None:
    """Have the model's frozen 16-bit weights made fp32, should an optimizer come to train them."""
    if dtype := precision.find_half_dtype(model.parameters()):
        _step_hooks().half_precision_models[model] = dtype
