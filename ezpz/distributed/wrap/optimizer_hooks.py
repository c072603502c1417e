"""Hooks around every optimizer's step, for the parameters of wrapped models."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ezpz.distributed.collective_schedule import CollectiveSchedule, StepPhase, is_autograd_running
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.data_parallel import IF_MEANT, DataParallelManager, wrapped_models
from ezpz.distributed.wrap.replaced_parameters import point_optimizer_at_sharded_parameters

_CONTENTS = "_ezpz_contents"


@dataclasses.dataclass
class _Contents:
    """What an optimizer holds.

    It is kept on the optimizer. Any table of ours would keep alive a model that holds its own.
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


class _Steps:
    def __init__(self) -> None:
        self._steps = 0
        self._outermost: tuple[int, int] | None = None
        """The optimizer that is stepping, which may step others, and the passes before it."""
        self.narrow = weakref.WeakKeyDictionary[nn.Module, torch.dtype]()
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
        models = [model for model in live if not ids.isdisjoint(model.owned())]
        unknown = [p for p in parameters if not any(model.is_known(p) for model in live)]
        first_seen = known.steps_when_seen if known else self._steps
        contents = _Contents(_version(optimizer), parameters, ids, models, unknown, first_seen)
        if models and "zero_grad" not in vars(optimizer):
            _count_zero_grads(optimizer, models[0].schedule)
        vars(optimizer)[_CONTENTS] = contents
        return contents

    @_disable_dynamo
    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        contents = self._contents_of(optimizer)
        if self.narrow:
            self._widen_unfrozen(optimizer, contents)
        if not contents.models:
            return None
        passes = sum(model.schedule.backward_passes for model in contents.models)
        if not self._outermost or self._outermost[1] != passes or is_autograd_running():
            self._meet(optimizer, contents)
            passes = sum(model.schedule.backward_passes for model in contents.models)
            self._outermost = id(optimizer), passes
            if (first := contents.models[0]).options.check_replicas and _is_live(first):
                args = (args[0], *(first.averaging(a) if callable(a) else a for a in args[1:]))
                kwargs = {k: first.averaging(v) if callable(v) else v for k, v in kwargs.items()}
        has_closure = any(callable(value) for value in (*args[1:], *kwargs.values()))
        for model in contents.models:
            model.begin_update(optimizer, has_closure)
        return args, kwargs

    @_disable_dynamo
    def after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._outermost and self._outermost[0] == id(optimizer):
            self._outermost = None
        if contents := vars(optimizer).get(_CONTENTS):
            for model in contents.models:
                model.end_update()
            if not contents.models:
                self._check_unwrapped(optimizer, contents)

    def _meet(self, optimizer: Optimizer, contents: _Contents) -> None:
        first = contents.models[0]
        is_checked = all(model.options.check_replicas for model in contents.models)
        if not _is_live(first):
            return
        for model in contents.models:
            model.before_step(optimizer, contents.ids)
        unknown = [p for p in contents.unknown if is_checked and not first.is_known(p)]
        contents.unknown = []
        what = f"the step of {type(optimizer).__name__}"
        for schedule in dict.fromkeys(model.schedule for model in contents.models):
            own = tuple(model.number for model in contents.models if model.schedule is schedule)
            shapes = tuple(tuple(parameter.shape) for parameter in unknown)
            schedule.meet(
                StepPhase.STEP, what, own, _settings(optimizer) if is_checked else (), shapes
            )
            schedule.steps += 1
        # Gradients that the program set itself have come through no comparison.
        passes = first.schedule.backward_passes
        if passes == contents.passes_at_step and not is_autograd_running():
            with first.schedule.backward_by_hand(first):
                first.schedule.open_pass()
        contents.passes_at_step = first.schedule.backward_passes
        self._steps += 1
        if unknown and not first.schedule.is_in_backward:
            first.adopt_if_equal(unknown)
            first.before_step(optimizer, contents.ids)

    def _check_unwrapped(self, optimizer: Optimizer, contents: _Contents) -> None:
        """Compare what it trains, unless that is a rank's own, as an attack on its batch is.

        An attack has one tensor, its optimizer outlasts no step of the wrapped model's, and it
        is seldom a Parameter.
        """
        models = _live_models()
        has_lasted = contents.steps_when_seen != self._steps
        tensors = [p for p in contents.unknown if has_lasted or isinstance(p, nn.Parameter)]
        if not models or not tensors or self._outermost:
            return
        in_use = [model for model in models if model.number == model.schedule.last_forward]
        trainable = (p for model in in_use for p in model.model.parameters() if p.requires_grad)
        if len(tensors) == 1 and not has_lasted and next(trainable, None) is not None:
            return
        if not all(model.options.check_replicas for model in models):
            return
        name = type(optimizer).__name__

        def explain(index: int) -> str:
            return (
                f"{name} trains a tensor of shape {list(tensors[index].shape)} that is in no "
                "wrapped model, so each rank trains it alone; put it into a module, and give that "
                f"to wrap_model too. {IF_MEANT}"
            )

        key = (name, *(tuple(tensor.shape) for tensor in tensors))
        for schedule in {model.schedule for model in models}:
            schedule.replicas.note(key, tensors, explain)

    def _widen_unfrozen(self, optimizer: Optimizer, contents: _Contents) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            due = [
                p for p in contents.parameters if p.dtype in precision.NARROW and p.requires_grad
            ]
        for model, dtype in list(self.narrow.items()) if due else ():
            own = set(map(id, model.parameters()))
            if unfrozen := [parameter for parameter in due if id(parameter) in own]:
                precision.widen_in_training(model, unfrozen, optimizer, dtype)


def _version(optimizer: Optimizer) -> tuple[int, ...]:
    groups = optimizer.param_groups
    return DataParallelManager.ownership, *(id(p) for group in groups for p in group["params"])


def _count_zero_grads(optimizer: Optimizer, schedule: CollectiveSchedule) -> None:
    """A rank that gives up a batch clears its gradients once more than the others do."""
    zero_grad: Any = weakref.WeakMethod(optimizer.zero_grad)

    def counted(*args: Any, **kwargs: Any) -> None:
        schedule.zero_grads += 1
        zero_grad()(*args, **kwargs)

    vars(optimizer)["zero_grad"] = counted


def _live_models() -> list[DataParallelManager]:
    return list(filter(_is_live, wrapped_models))


def _is_live(model: DataParallelManager) -> bool:
    return model.schedule.world is dist.group.WORLD


def _settings(optimizer: Optimizer) -> tuple[str, ...]:
    """Return its rates and the like. One that is a tensor on a GPU would have to be waited for."""
    return tuple(
        f"{name}={float(value):.7g}"
        for group in optimizer.param_groups
        for name, value in group.items()
        if isinstance(value, float) or (torch.is_tensor(value) and value.is_cpu and not value.ndim)
    )


_steps = functools.cache(_Steps)


def watch_optimizers() -> None:
    """Call this for each model that is wrapped."""
    _steps()
    DataParallelManager.ownership += 1


def widen_when_unfrozen(model: nn.Module) -> None:
    """Have the model's frozen 16-bit weights made fp32, should an optimizer come to train them."""
    if dtype := precision.narrow_type(model.parameters()):
        _steps().narrow[model] = dtype
