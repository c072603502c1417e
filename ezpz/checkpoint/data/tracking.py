"""Chooses how a loader's position is followed, for `ezpz.steps` or for a program's own loop."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ezpz import torch_private
from ezpz.checkpoint.data.base import DataPosition, loader_parts
from ezpz.checkpoint.data.indexed import (
    DistributedPosition,
    SampledPosition,
    distributed_sampler_of,
)
from ezpz.checkpoint.data.iterated import ReplayedPosition, StatefulPosition

_ATTRIBUTE = "_ezpz_position"


def has_state(thing: Any) -> bool:
    """Return whether an object can save and restore itself."""
    # Accelerate's loader has both methods. They need this option, and leave out a sampler's order.
    if hasattr(thing, "use_stateful_dataloader"):
        return thing.use_stateful_dataloader and has_state(thing.dataset)
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def is_plain_loader(loader: Any) -> bool:
    """Return whether this is a DataLoader that iterates as torch's does, and has no state."""
    kind = type(loader)
    if not issubclass(kind, DataLoader) or has_state(loader):
        return False
    return kind.__iter__ in (DataLoader.__iter__, _iterate_from_position)


def position_for_steps(loader: Any) -> DataPosition:
    """Return a new position at the start of a loader that `ezpz.steps` is to iterate over."""
    position = _choose_position(loader)
    position.sets_epoch = True
    if is_plain_loader(loader):  # A `save_checkpoint` inside the loop saves this position too.
        vars(loader)[_ATTRIBUTE] = position
    return position


def position_in_own_loop(loader: DataLoader[Any]) -> Any:
    """Return the position of a plain DataLoader, and have the program's loops over it follow it."""
    position = vars(loader).get(_ATTRIBUTE)
    if position is None or position.loader is not loader:  # A copy has the original's.
        position = _choose_position(loader)
        if (iterator := torch_private.running_iterator_of(loader)) is not None:
            position.follow_running_pass(iterator)
    elif isinstance(position, _OwnLoopPosition) or position.sets_epoch:
        return position
    known = vars(loader)[_ATTRIBUTE] = _OwnLoopPosition(position)
    loader.__class__ = _following_subclass(type(loader))  # type: ignore[arg-type]
    return known


def _choose_position(loader: Any) -> DataPosition:
    is_plain = is_plain_loader(loader)
    iterate = functools.partial(DataLoader.__iter__ if is_plain else iter, loader)
    if issubclass(type(loader), DataLoader):
        dataset, is_torchdatas = loader.dataset, type(loader).__module__.startswith("torchdata.")
        # The state of a data set in workers is out of reach.
        if isinstance(dataset, IterableDataset):
            if is_plain and has_state(dataset) and not loader.num_workers:
                return StatefulPosition(loader, iterate, dataset)
        else:
            sampler = distributed_sampler_of(loader)
            # torchdata's own state is a count of batches, which suits only one world size.
            if sampler is not None and (is_plain or (is_torchdatas and not has_state(dataset))):
                return DistributedPosition(loader, sampler)
            if is_plain:
                return SampledPosition(loader)
    if has_state(loader):
        return StatefulPosition(loader, iterate, loader)
    return ReplayedPosition(loader, iterate)


class _OwnLoopPosition:
    """The position of a loader that the program iterates over by itself, pass after pass."""

    def __init__(self, position: DataPosition) -> None:
        self._position, self.loader = position, position.loader
        self._loaded: dict[str, Any] | None = None
        self._told_epochs: list[Any] | None = None
        """What the program had given to `set_epoch` when this pass began."""

    def state_dict(self) -> dict[str, Any]:
        return {**self._position.state_dict(), "told_epochs": self._told_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position.load_state_dict(state)
        self._loaded = state
        self._told_epochs = state.get("told_epochs")

    def next_pass(self) -> Iterator[Any]:
        """Yield the rest of the loaded epoch, or if nothing is left of that, a new epoch."""
        for count, batch in enumerate(self._batches()):
            if count:  # A look at one batch, as for its shape, does not use up the loaded position.
                self._loaded = None
            yield batch
        self._loaded = None

    def _batches(self) -> Iterator[Any]:
        position = self._position
        told = [part for part in loader_parts(self.loader) if hasattr(part, "set_epoch")]
        epochs = [getattr(part, "epoch", None) for part in told]
        if self._loaded:
            self.load_state_dict(self._loaded)
            before = position.batches
            _set_epochs(told, self._told_epochs if before else None)
            yield from position.rest_of_epoch()
            if position.batches > before:
                return
            _set_epochs(told, epochs)
        if position.state_dict()["batches"]:
            position.end_epoch()
        self._told_epochs = epochs
        yield from position.rest_of_epoch()


def _set_epochs(parts: list[Any], epochs: list[Any] | None) -> None:
    for part, epoch in zip(parts, epochs or (), strict=False):
        if epoch is not None:
            part.set_epoch(epoch)


def _iterate_from_position(loader: DataLoader[Any]) -> Iterator[Any]:
    position = vars(loader).get(_ATTRIBUTE)
    if isinstance(position, _OwnLoopPosition) and position.loader is loader:
        return position.next_pass()
    return DataLoader.__iter__(loader)


@functools.cache
def _following_subclass(plain: type) -> type[DataLoader[Any]]:
    return type(plain.__name__, (plain,), {"__iter__": _iterate_from_position})
