"""Follows a DataLoader over a map-style data set by its indices, so a resume reads no old data.

The batches come from a twin of the user's loader, whose sampler gives only the indices that are
left. Each worker is seeded anew for each batch, since its stream cannot be rewound.
"""

import abc
import functools
import hashlib
import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    Subset,
)

from ezpz import torch_private
from ezpz.checkpoint.data.base import START_ANEW, DataPosition, OwnRandomState, loader_parts
from ezpz.common.errors import EzpzError
from ezpz.distributed.seeds import (
    fork_random_state,
    get_random_state,
    preserve_random_state,
    restore_random_state,
    seed_host,
)

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class _SeededIndices:
    """A batch's indices. A worker unpickles them just before it reads the batch, which seeds it."""

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, self._arguments


def _seed_and_return(indices: Any, seed: int) -> Any:
    seed_host(seed)
    return indices


class _Indices:
    """A sampler that gives whatever is put into `remaining`, so one loader serves all epochs."""

    def __init__(self) -> None:
        self.remaining: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.remaining


class _IndexedPosition(DataPosition):
    """What the positions of all map-style loaders share."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._indices = _Indices()
        self._running_pass: Any = None

    @functools.cached_property
    def _twin(self) -> DataLoader[Any]:
        options = {name: getattr(self.loader, name) for name in _LOADER_OPTIONS}
        if self.loader.batch_sampler is None:
            options |= {"sampler": self._indices, "batch_size": None}
        else:
            options |= {"batch_sampler": self._indices}
        return DataLoader(self.loader.dataset, generator=torch.Generator(), **options)

    def close(self) -> None:
        vars(self).pop("_twin", None)

    def _read(self, indices: Iterator[Any], seed: tuple[int, ...]) -> Iterator[Any]:
        """Return the batches of these indices. `seed` tells this rank's epoch from all others."""
        if self.loader.num_workers:
            numbered = enumerate(indices, self.batches)
            indices = (_SeededIndices(each, _mix(*seed, number)) for number, each in numbered)
            self._twin.generator.manual_seed(_mix(*seed))
        self._indices.remaining = indices
        return iter(self._twin)

    def jump_to(self, batches: int) -> bool:
        try:
            self.epoch, self.batches = divmod(batches, len(self.loader))
        except (TypeError, ZeroDivisionError):  # It has no length, or no data.
            return False
        return True

    def follow_running_pass(self, iterator: Any) -> None:
        self._running_pass = weakref.ref(iterator)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._running_pass = None

    def state_dict(self) -> dict[str, Any]:
        if self._running_pass and (iterator := self._running_pass()) is not None:
            self.batches = torch_private.batches_yielded(iterator)
            self._look_at(iterator)
        elif self._running_pass:
            self.end_epoch()
        data = {"samples_in_all": _length(self.loader.dataset), "subsets": self._subsets}
        return {**super().state_dict(), **data}

    @functools.cached_property
    def _subsets(self) -> int:
        return _checksum_of_subsets(self.loader.dataset, 0)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running_pass = None
        super().load_state_dict(state)
        saved, now = state["samples_in_all"], _length(self.loader.dataset)
        if saved != now:
            raise EzpzError(
                f"the data set had {saved} samples when the checkpoint was saved, and has {now} "
                f"now; use the same data, or, {START_ANEW}"
            )
        if state["subsets"] != self._subsets:
            raise EzpzError(
                "the data set is another Subset than when the checkpoint was saved; give "
                f"random_split a seeded generator=, or, {START_ANEW}"
            )

    @abc.abstractmethod
    def _look_at(self, iterator: Any) -> None:
        """Note what a resume needs to know of a pass that the program began by itself."""


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    """Return a loader's sampler if it deals out one order to the ranks, as torch's own does."""
    batcher = loader.batch_sampler
    if batcher is not None and not (isinstance(batcher, BatchSampler) and _is_torchs(batcher)):
        return None
    sampler = loader.sampler if batcher is None else batcher.sampler
    return sampler if isinstance(sampler, DistributedSampler) and _is_torchs(sampler) else None


class DistributedPosition(_IndexedPosition):
    """The position in a `DistributedSampler`'s order, which is the same at any world size.

    At a new world size, the rest of that order is dealt out anew, and from then on with no padding.
    Samples that cannot make up a last batch are carried over into the next epoch.
    """

    kind = "a DataLoader with a DistributedSampler"

    def __init__(self, loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> None:
        super().__init__(loader)
        self._sampler, self._batcher = sampler, loader.batch_sampler
        self._batch_size: int = getattr(self._batcher, "batch_size", 1)
        self._samples = 0
        """How many samples of this epoch all ranks together have had."""
        self._sampler_epoch: int | None = None
        self._carried: list[int] | None = None
        """The samples left over from the last epoch. None until the world size has changed."""
        self._left_over: list[int] = []

    def _remaining_batches(self) -> Iterator[Any]:
        sampler, ranks = self._sampler, self._sampler.num_replicas
        if self._sampler_epoch is None:
            self.draw_like_a_plain_loop()
            self._sampler_epoch = sampler.epoch
        if self._carried is None:
            own = self._order(ranks, sampler.rank)[self._samples // ranks :]
        else:
            rest = (self._carried + self._order(1, 0))[self._samples :]
            tail = len(rest) % (self._batch_size * ranks)
            end = len(rest) - (tail if tail < ranks or self._drops_last else 0)
            own, self._left_over = rest[sampler.rank : end : ranks], rest[end:]
        batches: Iterable[Any] = own
        if self._batcher is not None:
            batches = BatchSampler(own, self._batch_size, self._drops_last)
        for batch in self._read(iter(batches), (sampler.seed, sampler.rank, self.epoch)):
            self._samples += self._batch_size * ranks
            yield batch

    @property
    def _drops_last(self) -> bool:
        return getattr(self._batcher, "drop_last", False)

    def _order(self, ranks: int, rank: int) -> list[int]:
        given = self._sampler
        options = given.shuffle, given.seed, given.drop_last
        sampler: DistributedSampler[int] = DistributedSampler(given.dataset, ranks, rank, *options)
        sampler.set_epoch(self._sampler_epoch or 0)
        return list(sampler)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._samples, self._sampler_epoch = 0, None
        if self._carried is not None:
            self._carried, self._left_over = self._left_over, []

    def jump_to(self, batches: int) -> bool:
        can_jump = super().jump_to(batches)
        self._samples = self.batches * self._batch_size * self._sampler.num_replicas
        self._sampler_epoch = self.epoch if self.batches else None
        return can_jump

    def _look_at(self, iterator: Any) -> None:
        self._samples = self.batches * self._batch_size * self._sampler.num_replicas
        self._sampler_epoch = self._sampler.epoch

    def _state(self) -> dict[str, Any]:
        return {
            "samples": self._samples,
            "sampler_epoch": self._sampler_epoch,
            "carried": self._carried,
            "ranks": self._sampler.num_replicas,
            "seed": self._sampler.seed if self._sampler.shuffle else None,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        if state["seed"] != self._state()["seed"]:
            raise EzpzError(
                "the DistributedSampler's seed or shuffle= is not that of the checkpoint, so it "
                f"would repeat samples; keep them the same in every job, or, {START_ANEW}"
            )
        self._samples, self._sampler_epoch = state["samples"], state["sampler_epoch"]
        self._carried = state["carried"]
        if state["ranks"] != self._sampler.num_replicas:
            self._carried = self._carried or []


class SampledPosition(_IndexedPosition):
    """The position in any other sampler's order, which a resume draws again.

    A checksum of the indices so far shows whether that has given the same order.
    """

    kind = "a DataLoader without a DistributedSampler"

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        samplers = [part for part in loader_parts(loader)[1:] if part is not loader.dataset]
        self._is_ordered = all(type(x) in (BatchSampler, SequentialSampler) for x in samplers)
        self._draws_all_at_once = all(map(_is_torchs, samplers))
        self._start: dict[str, Any] | None = None
        """The random states with which this epoch began, once it has."""
        self._checksum: int | None = None
        self._listed: deque[Any] | None = None
        """The remaining indices themselves, of a pass that the program began by itself."""
        self._worker_seed = 0

    def _remaining_batches(self) -> Iterator[Any]:
        if self.is_left_behind():
            return
        if self._listed is not None:
            indices = iter(list(self._listed))
        elif self._start is None:
            indices = self._begin_epoch()
        else:
            indices = self._draw_again()
        ahead: deque[Any] = deque()  # Workers read ahead of the training.
        noted = (ahead.append(each) or each for each in indices)  # type: ignore[func-returns-value]
        for batch in self._read(noted, (self._worker_seed, self.epoch)):
            self._checksum = _add_to_checksum(ahead.popleft(), self._checksum)
            if self._listed:
                self._listed.popleft()
            yield batch

    def _begin_epoch(self) -> Iterator[Any]:
        seed = self.draw_like_a_plain_loop()
        if seed is not None and self.loader.num_workers:
            self._worker_seed = seed
        # An ordered loader keeps no random state, so that its position suits any world size.
        random = None if self._is_ordered else get_random_state()
        self._start = {"random": random, "generators": self.generator_states()}
        indices, self._checksum = self._draw(self.batches)
        return indices

    def _draw(self, skipped: int) -> tuple[Iterator[Any], int | None]:
        """Return an epoch's indices after some batches, and the checksum of those batches."""
        rest, checksum = iter(self._sampler), None
        first = list(itertools.islice(rest, 1))  # Here a plain loop draws the order too.
        own = OwnRandomState(fork_random_state(self.epoch))
        rest = itertools.chain(first, rest)
        with own.in_use():
            for indices in itertools.islice(rest, skipped):
                checksum = _add_to_checksum(indices, checksum)
        return rest if self._draws_all_at_once else own.draw_from(rest), checksum

    def _draw_again(self) -> Iterator[Any]:
        assert self._start
        # A sampler may have state of its own, which the earlier epochs have moved on.
        for earlier in (range(0), range(1, self.epoch)):
            with preserve_random_state():
                for epoch in earlier:
                    self.announce_epoch(epoch)
                    deque(self._sampler, maxlen=0)
                self.announce_epoch(self.epoch)
                if self._start["random"]:
                    restore_random_state(self._start["random"])
                self.restore_generators(self._start["generators"])
                indices, checksum = self._draw(self.batches)
                if checksum == self._checksum:
                    return indices
                deque(indices, maxlen=0)  # It counts as the first of those epochs.
        raise EzpzError(
            f"the sampler does not give the checkpoint's {self.batches} batches again, so it would "
            "repeat samples; keep the batch size, seed the sampler, and use a DistributedSampler "
            f"if the world size may change, or, {START_ANEW}"
        )

    def end_epoch(self) -> None:
        super().end_epoch()
        self._start = self._checksum = self._listed = None

    def follow_running_pass(self, iterator: Any) -> None:
        if self.loader.num_workers and not self._is_ordered:  # The workers' indices are gone.
            DataPosition.follow_running_pass(self, iterator)
        super().follow_running_pass(iterator)

    def _look_at(self, iterator: Any) -> None:
        if self._is_ordered:
            self._start = {"random": None, "generators": self.generator_states()}
            self._checksum = self._draw(self.batches)[1]
        else:
            self._listed = deque(torch_private.remaining_indices(iterator))

    def _state(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "checksum": self._checksum,
            "listed": self._listed,
            "worker_seed": self._worker_seed,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._start, self._checksum = state["start"], state["checksum"]
        self._listed, self._worker_seed = state["listed"], state["worker_seed"]


def _is_torchs(sampler: Any) -> bool:
    """Return whether a sampler iterates with the code of torch or torchdata, which is known."""
    module = getattr(type(sampler).__iter__, "__module__", "")
    return module.startswith(("torch.utils.data.", "torchdata.stateful_dataloader."))


def _length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def _checksum_of_subsets(dataset: Any, checksum: int) -> int:
    """Add up the indices by which a data set is chosen from others."""
    if isinstance(dataset, Subset):
        checksum = zlib.crc32(np.asarray(dataset.indices).tobytes(), checksum)
        return _checksum_of_subsets(dataset.dataset, checksum)
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        checksum = _checksum_of_subsets(part, checksum)
    return checksum


def _add_to_checksum(indices: Any, checksum: int | None) -> int:
    values = indices.tolist() if isinstance(indices, torch.Tensor | np.ndarray) else indices
    return zlib.crc32(repr(values).encode(), checksum or 0)


def _mix(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:7])
