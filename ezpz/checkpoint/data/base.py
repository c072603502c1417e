"""The position of a data loader: its epoch, and how many batches of that it has given."""

import abc
import contextlib
import pickle
from collections.abc import Generator, Iterator
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader

from ezpz.common.errors import EzpzError
from ezpz.distributed.seeds import get_random_state, restore_random_state
from ezpz.torch_private import end_persistent_workers

START_ANEW = (
    "to start the data from its beginning, give ezpz.steps a new data_version=, "
    "or leave the loader out of load_checkpoint"
)


class DataPosition(abc.ABC):
    """Iterates over a loader, and saves and restores how far it has got."""

    kind: ClassVar[str]
    """Names the class in a checkpoint, and ends the sentence "The loader is ..."."""
    takes_loaders_own_state: ClassVar[bool] = False

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch = self.batches = 0
        self._is_exhausted = False
        self.sets_epoch = False
        """Whether this calls the sampler's `set_epoch`, rather than the program."""

    def rest_of_epoch(self) -> Iterator[Any]:
        """Yield the batches that are left of this epoch."""
        self.announce_epoch(self.epoch)
        for batch in self._remaining_batches():
            self.batches += 1
            yield batch
        self._is_exhausted = True

    def for_ever(self) -> Generator[Any, None, None]:
        """Yield the loader's batches from this position on, epoch after epoch."""
        empty_epochs = 0
        with contextlib.closing(self):
            while empty_epochs < 2:  # A resume may find its epoch over.
                empty_epochs += 1
                for batch in self.rest_of_epoch():
                    empty_epochs = 0
                    yield batch
                self.end_epoch()
        raise EzpzError(
            "the loader has no batch left, even when it is started again; lower total=, or give "
            "a loader that has data on every rank and can be iterated more than once"
        )

    def close(self) -> None:
        """End any persistent workers. Python's collector would wait 5 s for each of them."""
        if issubclass(type(self.loader), DataLoader) and self.loader.persistent_workers:
            end_persistent_workers(self.loader)

    def end_epoch(self) -> None:
        """Move to the start of the next epoch."""
        self.epoch, self.batches, self._is_exhausted = self.epoch + 1, 0, False

    def jump_to(self, batches: int) -> bool:
        """Go to where so many batches from the start end, if that needs no reading. Say if so."""
        return False

    def follow_running_pass(self, iterator: Any) -> None:
        """Take the position from an iterator that the program made before ezpz saw its loader."""
        raise EzpzError(
            "the loader was started before ezpz saw it, so its order is not known; pass it to "
            "load_checkpoint before the loop, even when there is no checkpoint yet"
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the position. It does not change when the loader goes on."""
        return {
            "ezpz_position": self.kind,
            "epoch": self.epoch,
            "batches": self.batches,
            "is_exhausted": self._is_exhausted,
            "generators": self.generator_states(),
            "pickled": pickle.dumps(self._state()),  # A checkpoint would walk through each number.
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. Nothing is read until the next batch is asked for."""
        saved = state["ezpz_position"] if is_position(state) else "one with its own state"
        if saved != self.kind:
            raise EzpzError(
                f"the checkpoint's loader was {saved}, but this one is {self.kind}; "
                f"build it as the saving run did, or, {START_ANEW}"
            )
        self.epoch, self.batches = state["epoch"], state["batches"]
        self._is_exhausted = state["is_exhausted"]
        self.restore_generators(state["generators"])
        self._restore(pickle.loads(state["pickled"]))

    @abc.abstractmethod
    def _remaining_batches(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def _state(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _restore(self, state: dict[str, Any]) -> None: ...

    def announce_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the loader's parts that have it, unless the program does."""
        for part in loader_parts(self.loader) if self.sets_epoch else ():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def is_left_behind(self) -> bool:
        """Return whether this epoch is over, and the program may have called `set_epoch` since."""
        if self.sets_epoch or not any(hasattr(x, "set_epoch") for x in loader_parts(self.loader)):
            return False
        with contextlib.suppress(TypeError):
            return self._is_exhausted or self.batches == len(self.loader)
        return False

    def draw_like_a_plain_loop(self) -> int | None:
        """Draw the seed that `iter(loader)` would, so that later random numbers are the same."""
        loader = self.loader
        if not isinstance(loader, DataLoader) or (loader.persistent_workers and self.epoch):
            return None
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        return int(seed)

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in loader_parts(self.loader))
        return [each for each in found if isinstance(each, torch.Generator)]

    def generator_states(self) -> list[bytes]:
        """Return the states of the torch generators that the loader and its samplers have."""
        return [generator.get_state().numpy().tobytes() for generator in self._generators()]

    def restore_generators(self, states: list[bytes]) -> None:
        """Set those generators to states from `generator_states`."""
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def is_position(state: Any) -> bool:
    """Return whether saved state is that of a `DataPosition`, and not a loader's own."""
    return isinstance(state, dict) and "ezpz_position" in state


def loader_parts(loader: Any) -> list[Any]:
    """Return a loader with its data set and samplers, each once."""
    found, waiting = {}, [loader]
    while waiting:
        part = waiting.pop(0)
        if part is not None and id(part) not in found:
            found[id(part)] = part
            waiting += [getattr(part, name, None) for name in ("batch_sampler", "sampler")]
            if part is loader or isinstance(part, DataLoader):
                # A wrapper, such as tqdm, has the loader as an attribute.
                held = getattr(part, "__dict__", {}).values()
                waiting += [each for each in held if isinstance(each, DataLoader)]
                waiting.append(getattr(part, "dataset", None))
    return list(found.values())


class OwnRandomState:
    """A random state for a loader alone, so that its order does not depend on the model's draws."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have a block draw from this state, and not from the program's."""
        programs = get_random_state()
        restore_random_state(self.state)
        try:
            yield
        finally:
            self.state = get_random_state()
            restore_random_state(programs)

    def draw_from(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield an iterator's items, each made with this state."""
        end = object()
        while True:
            with self.in_use():
                item = next(iterator, end)
            if item is end:
                return
            yield item
