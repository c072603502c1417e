"""Follows a loader that has no indices: by its own state if it has one, or by reading it again."""

import contextlib
import copy
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ezpz.checkpoint.data.base import START_ANEW, DataPosition, OwnRandomState, is_position
from ezpz.checkpoint_io.tensors import tensor_digest
from ezpz.common.errors import EzpzError
from ezpz.distributed.seeds import fork_random_state, get_random_state
from ezpz.distributed.world import get_world_size
from ezpz.log import get_logger
from ezpz.torch_private import has_read_to_the_end, pytree

logger = get_logger(__name__)


class _IteratedPosition(DataPosition):
    """A position that holds for one world size, since only the loader knows how it is split."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._iterate = iterate
        self._is_elastic = getattr(loader, "resumes_at_any_world_size", False)

    def _require_same_world(self, saved_by: int) -> None:
        if saved_by != get_world_size() and not self._is_elastic:
            raise EzpzError(
                f"the loader's position was saved by {saved_by} ranks, and would repeat or skip "
                f"samples on {get_world_size()}; resume on {saved_by}, or, {START_ANEW}"
            )


class StatefulPosition(_IteratedPosition):
    """The position that `owner`, a loader or its data set, gives in its own `state_dict`."""

    kind = "one with its own state"
    takes_loaders_own_state = True

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]], owner: Any) -> None:
        super().__init__(loader, iterate)
        self._owner, self._is_loaded_alone = owner, False
        self._iterator: Iterator[Any] = iter(())
        self._state_past_end: list[Any] = []
        self._epoch_random: dict[str, Any] | None = None
        self._random: OwnRandomState | None = None
        """The loader's own. An elastic loader has none, since it would differ by rank."""

    def _remaining_batches(self) -> Iterator[Any]:
        if not self.batches and self._is_elastic:
            return self._start()
        if not self.batches:
            self._epoch_random = fork_random_state(self.epoch)
            self._random = OwnRandomState(self._epoch_random)
            with self._random.in_use():
                return self._random.draw_from(self._start())
        # A loader's state may leave out its shuffle, which it then draws again as it starts.
        with OwnRandomState(self._epoch_random or get_random_state()).in_use():
            batches = self._start()
            # A short last batch takes a data set past its end, where it may rewind itself.
            if self._state_past_end and any(True for _ in batches):
                self._owner.load_state_dict(self._state_past_end[0])
                return iter(())
        return self._random.draw_from(batches) if self._random else batches

    def _start(self) -> Iterator[Any]:
        self._iterator = self._iterate()
        return self._iterator

    def end_epoch(self) -> None:
        super().end_epoch()
        self._state_past_end = []

    def jump_to(self, batches: int) -> bool:
        if self._is_loaded_alone:  # It is there already, and only its epoch is not known.
            self.batches = batches
            with contextlib.suppress(TypeError, ZeroDivisionError):
                self.epoch = (batches - 1) // len(self.loader)
        return self._is_loaded_alone

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_loaded_alone = not is_position(state)
        if self._is_loaded_alone:  # As `save_checkpoint` stores it.
            self._owner.load_state_dict(state)
        else:
            super().load_state_dict(state)

    def _state(self) -> dict[str, Any]:
        is_past_end = self._owner is not self.loader and has_read_to_the_end(self._iterator)
        return {
            "ranks": get_world_size(),
            "own": self._owner.state_dict(),
            "past_end": is_past_end,
            "random": (self._epoch_random, self._random.state if self._random else None),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._require_same_world(state["ranks"])
        self.announce_epoch(self.epoch)
        self._epoch_random, latest = state["random"]
        self._random = OwnRandomState(latest) if latest else None
        self._state_past_end = [copy.deepcopy(state["own"])] if state["past_end"] else []
        self._owner.load_state_dict(state["own"])


class ReplayedPosition(_IteratedPosition):
    """The position in an iterable without state, which a resume reaches by reading up to it.

    A hash of the epoch's first batch shows whether that has given the same data.
    """

    kind = "an iterable without state"

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        super().__init__(loader, iterate)
        self._seeds: dict[str, Any] | None = None
        """The random states from which those of each epoch are made."""
        self._first_batch: bytes | None = None

    def _remaining_batches(self) -> Iterator[Any]:
        if self._seeds is None:
            self._seeds = {"random": fork_random_state(0), "generators": self.generator_states()}
        if self.batches:
            yield from () if self.is_left_behind() else self._read_again()
            return
        if getattr(self.loader, "generator", None) is None:
            self.draw_like_a_plain_loop()
        self._seeds = {**self._seeds, "epoch_generators": self.generator_states()}
        batches = self._read(self.epoch)
        for first in itertools.islice(batches, 1):
            self._first_batch = _hash_batch(first)
            yield first
        yield from batches

    def _read(self, epoch: int) -> Iterator[Any]:
        assert self._seeds
        self.announce_epoch(epoch)
        with OwnRandomState(self._seeds["random"]).in_use():
            own = OwnRandomState(fork_random_state(epoch))
        with own.in_use():
            iterator = self._iterate()
        return own.draw_from(iterator)

    def _read_again(self) -> Iterator[Any]:
        assert self._seeds
        logger.info("The loader has no state, so its %d batches are read again.", self.batches)
        # A loader may have state of its own, which the earlier epochs have moved on. The first try
        # counts as one of those, except for persistent workers, which it would seed for good.
        tries = [range(0), range(1, self.epoch)]
        if getattr(self.loader, "persistent_workers", False):
            tries = [range(self.epoch)]
        for earlier in tries:
            self.restore_generators(self._seeds["generators"])
            for epoch in earlier:
                deque(self._read(epoch), maxlen=0)
            self.restore_generators(self._seeds["epoch_generators"])
            batches = self._read(self.epoch)
            if [*map(_hash_batch, itertools.islice(batches, 1))] == [self._first_batch]:
                return itertools.islice(batches, self.batches - 1, None)
            if not self.epoch:
                break  # It may never end.
            deque(batches, maxlen=0)
        raise EzpzError(
            "the loader does not give the checkpoint's batches again, so it cannot be resumed; "
            f"seed it, or give it state_dict() and load_state_dict(), or, {START_ANEW}"
        )

    def _state(self) -> dict[str, Any]:
        return {"ranks": get_world_size(), "seeds": self._seeds, "first": self._first_batch}

    def _restore(self, state: dict[str, Any]) -> None:
        self._require_same_world(state["ranks"])
        self._seeds, self._first_batch = state["seeds"], state["first"]


def _hash_batch(batch: Any) -> bytes:
    """Hash the values in a batch. Objects of other types are left out."""
    found = hashlib.sha256()
    for leaf in pytree.tree_leaves(batch):
        if torch.is_tensor(leaf):
            found.update(tensor_digest(leaf))
        elif isinstance(leaf, np.ndarray | np.generic):
            found.update(b"" if leaf.dtype.hasobject else leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            found.update(repr(leaf).encode())
        elif hasattr(leaf, "items"):  # Such as a tokenizer's result.
            found.update(_hash_batch(dict(leaf.items())))
    return found.digest()
