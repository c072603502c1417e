"""Gives `.module` and `no_sync()` to a model that is wrapped in place, or not at all."""

import contextlib
import copyreg
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn


def add_ddp_surface(model: nn.Module) -> None:
    """Names that the model already uses stay its own."""
    if not hasattr(model, "_ezpz_plain_class"):
        missing = tuple(name for name in ("module", "no_sync") if not hasattr(model, name))
        model.__class__ = _subclass(type(model), missing)  # type: ignore[arg-type]


@functools.cache
def _subclass(plain: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    members = {"module": property(_plain_view), "no_sync": _no_sync}
    namespace = {
        **{name: members[name] for name in names},
        "_ezpz_plain_class": plain,
        "__module__": plain.__module__,
        "__reduce_ex__": _pickle_as_plain,
        "__jit_unused_properties__": [*getattr(plain, "__jit_unused_properties__", ()), "module"],
    }
    return type(plain.__name__, (plain,), namespace)


def _plain_view(model: Any) -> Any:
    # Not the model itself: libraries unwrap with `while hasattr(model, "module")`.
    view: Any = object.__new__(model._ezpz_plain_class)
    object.__setattr__(view, "__dict__", model.__dict__)
    return view


def _pickle_as_plain(model: Any, protocol: int) -> tuple[Any, ...]:
    rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
    return rebuild, (model._ezpz_plain_class, object, None), model.__getstate__()


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """Let gradients add up on each rank, until a backward pass outside this block."""
    set_sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    set_sync(False)
    try:
        yield
    finally:
        set_sync(True)
