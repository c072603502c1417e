"""Finds the mistakes in a call of `ezpz.steps` that would otherwise show only after a resume."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ezpz import torch_private
from ezpz.checkpoint.data.tracking import has_state
from ezpz.common.errors import EzpzError


def check_counts(total: Any, **optional: Any) -> None:
    """Raise unless `total` is a whole number, and each other count a positive one or None."""
    for name, count in {"total": total, **optional}.items():
        least = 1 if name in optional else 0
        is_whole = hasattr(count, "__index__") and not isinstance(count, bool)
        if not (operator.index(count) >= least if is_whole else count is None and least):
            raise ValueError(f"{name} must be a whole number of {least} or more, not {count!r}")


def check_types(model: Any, optimizer: Any, loader: Any) -> None:
    """Raise if the positional arguments are not what they should be, as when one is left out."""
    wanted = {
        "model": isinstance(model, nn.Module),
        "optimizer": optimizer is None or hasattr(optimizer, "step"),
        "loader": loader is None or isinstance(loader, Iterable) or hasattr(loader, "__getitem__"),
    }
    for (name, is_right), given in zip(wanted.items(), (model, optimizer, loader), strict=True):
        if not is_right:
            raise TypeError(
                f"a {type(given).__name__} is no {name}; "
                "call ezpz.steps(directory, model, optimizer, loader, total=...)"
            )


def require_schedulers_named(objects: Mapping[str, Any]) -> None:
    """Raise if an optimizer has a learning rate scheduler, and no object would save that."""
    scheduled = [label for label, x in objects.items() if torch_private.has_lr_scheduler(x)]
    rest = (x for x in objects.values() if not isinstance(x, nn.Module | Optimizer))
    states = [each.state_dict() for each in rest if has_state(each)] if scheduled else []
    paths = (path for path, _ in torch_private.pytree.tree_flatten_with_path(states)[0])
    if scheduled and not any("last_epoch" in torch_private.pytree.keystr(path) for path in paths):
        raise EzpzError(
            f"the {scheduled[0]} has a learning rate scheduler, which a resume would start again; "
            "give it to ezpz.steps too, as in schedule=schedule"
        )


def optimizer_settings(objects: Mapping[str, Any]) -> dict[str, str]:
    """Return the plain options that the optimizers were made with, such as `optimizer's lr`."""
    return {
        f"{label}'s {name}": repr(value)
        for label, each in objects.items()
        if isinstance(each, Optimizer)
        for name, value in getattr(each, "defaults", {}).items()
        if isinstance(value, int | float | tuple)
    }


def describe_changes(saved: Mapping[str, Any], now: Mapping[str, Any], step: int) -> Iterator[str]:
    """Yield a warning for each change to the program that a resume at `step` leaves unheeded."""
    if step > now["total"]:
        yield (
            f"The checkpoint is at step {step}, past total={now['total']}, so nothing is trained. "
            "Steps count on from the last loop's; for a new count, use another directory."
        )
    elif saved.get("total", now["total"]) != now["total"]:
        yield (
            f"The total was {saved['total']}, and is now {now['total']}. A scheduler that was made "
            "for the old length still has it."
        )
    for name, value in saved.get("settings", {}).items():
        if now["settings"].get(name, value) != value:
            yield (
                f"The {name} is the checkpoint's, which began as {value}, and not "
                f"{now['settings'][name]}. To change it, set param_groups after calling ezpz.steps."
            )
