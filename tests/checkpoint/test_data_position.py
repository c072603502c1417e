"""A loader that is stopped anywhere and resumed in new objects gives the unbroken run's batches."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from support import heavy
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import ezpz
from ezpz.checkpoint.data.tracking import position_for_steps
from ezpz.distributed.seeds import get_random_state, restore_random_state, seed_everything


class Noisy(Dataset):
    """Each sample is its index plus a fraction from all three libraries' random numbers."""

    def __init__(self, size=10):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return index + (random.random() + np.random.random() + float(torch.rand(()))) / 3


class OwnShuffle(Sampler):
    def __init__(self):
        self.random = random.Random(5)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(self.random.sample(range(10), 10))


class DrawsAsItGoes(Sampler):
    def __iter__(self):
        return (int(torch.randint(10, ())) for _ in range(10))


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(10), 10))


class Stream(IterableDataset):
    def __iter__(self):
        return (index + float(torch.rand(())) for index in range(10))


class CountsItsEpochs(IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(range(100 * self.epochs, 100 * self.epochs + 10))


class ShuffledStream(IterableDataset):
    """Its state is a count, which leaves the order out."""

    at = 0

    def __iter__(self):
        return self.rest(random.sample(range(10), 10))

    def rest(self, order):
        while self.at < 10:
            self.at += 1
            yield order[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def accelerated():
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(Noisy(), 3, shuffle=True)
    return prepare_data_loader(loader, None, 1, 0, use_stateful_dataloader=True)


class StatefulStream(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at + random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def distributed(data, ranks=2, rank=1, kind=DataLoader, size=2, **options):
    return kind(data, size, sampler=DistributedSampler(data, ranks, rank, seed=3), **options)


def seeded():
    return torch.Generator().manual_seed(2)


INDEXED = {
    "in order": lambda: DataLoader(Noisy(), 3),
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True, drop_last=True),
    "with a generator": lambda: DataLoader(Noisy(), 3, shuffle=True, generator=seeded()),
    "unbatched": lambda: DataLoader(Noisy(4), None, shuffle=True),
    "weighted": lambda: DataLoader(Noisy(), 3, sampler=WeightedRandomSampler([1] * 10, 10)),
    "distributed": lambda: distributed(Noisy(11)),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=BatchSampler(ByEpoch(), 3, False)),
    "batches as samples": lambda: DataLoader(
        torch.arange(10), None, sampler=BatchSampler(RandomSampler(range(10)), 3, False)
    ),
    "sampler with state": lambda: DataLoader(Noisy(), 3, sampler=OwnShuffle()),
    "lazy sampler": lambda: DataLoader(Noisy(), 3, sampler=DrawsAsItGoes()),
    "torchdata, distributed": lambda: distributed(Noisy(), kind=StatefulDataLoader),
}
WORKERS = {
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=2),
    "persistent": lambda: distributed(Noisy(11), num_workers=2, persistent_workers=True),
    "stream in workers": lambda: DataLoader(Stream(), 6, num_workers=2, generator=seeded()),
    "persistent stream": lambda: DataLoader(Stream(), 3, num_workers=1, persistent_workers=True),
}
OTHERS = {
    "stream": lambda: DataLoader(Stream(), 3),
    "stream with epochs": lambda: DataLoader(CountsItsEpochs(), 3),
    "stateful stream": lambda: DataLoader(StatefulStream(), 3),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 3, shuffle=True),
    "torchdata's stream": lambda: StatefulDataLoader(StatefulStream(), 3),
    "torchdata, shuffled stream": lambda: StatefulDataLoader(ShuffledStream(), 3),
    "accelerate": accelerated,
    "list": lambda: [torch.tensor([each]) for each in range(4)],
    "generator": lambda: (torch.rand(2) for _ in itertools.count()),
}
LOADERS = INDEXED | WORKERS | OTHERS


def train(batches, count):
    """Return each batch with the numbers that a model with dropout would draw after it."""
    return [
        (torch.as_tensor(batch).tolist(), float(torch.rand(())), random.random())
        for batch in itertools.islice(batches, count)
    ]


def stopped_after(make, count):
    seed_everything(1)
    position = position_for_steps(make())
    batches = position.for_ever()
    return train(batches, count), pickle.dumps((position.state_dict(), get_random_state()))


def resumed(loader, saved):
    seed_everything(2)
    position, (state, numbers) = position_for_steps(loader), pickle.loads(saved)
    position.load_state_dict(state)
    restore_random_state(numbers)
    return position


@pytest.mark.parametrize(
    "name",
    [heavy(name) if name in [*WORKERS, "accelerate"][1:] else name for name in LOADERS],
)
def test_a_resumed_loader_goes_on_as_the_unbroken_one(name):
    whole, _ = stopped_after(LOADERS[name], 14)
    for stop in (6, 8) if name == "workers" else range(1, 13):
        first, saved = stopped_after(LOADERS[name], stop)
        assert first + train(resumed(LOADERS[name](), saved).for_ever(), 14 - stop) == whole, stop


@pytest.mark.parametrize("name", sorted(INDEXED.keys() - {"batches as samples"}))
def test_a_resume_reads_no_earlier_sample(name):
    loader = INDEXED[name]()
    batches = resumed(loader, stopped_after(INDEXED[name], 9)[1]).for_ever()
    samples = torch.as_tensor(next(batches)).flatten().long().tolist()
    assert loader.dataset.read == samples


@pytest.mark.parametrize(
    "name", sorted(INDEXED.keys() - {"lazy sampler", "torchdata, distributed"})
)
def test_the_batches_and_random_numbers_are_those_of_a_plain_loop(name):
    def plain(loader):
        for epoch in itertools.count():
            sampler = getattr(loader.batch_sampler, "sampler", None)
            getattr(sampler, "set_epoch", bool)(epoch)
            yield from loader

    seed_everything(1)
    assert train(plain(INDEXED[name]()), 14) == stopped_after(INDEXED[name], 14)[0]


@pytest.mark.parametrize("name", ["stream", "lazy sampler"])
def test_each_epoch_has_new_random_numbers_that_are_not_the_models(name):
    steps, _ = stopped_after(LOADERS[name], 8)
    assert [batch for batch, *_ in steps[1:4]] != [batch for batch, *_ in steps[5:]]
    fractions = {round(value % 1, 5) for batch, *_ in steps for value in batch}
    assert fractions.isdisjoint(round(number, 5) for _, number, _ in steps)


@pytest.mark.parametrize("seed", range(40))
def test_at_new_world_sizes_no_sample_is_repeated_or_skipped(seed):
    choose = random.Random(seed)
    data, drops, state, seen = range(60), choose.random() < 0.5, None, []
    # The first world needs no padding, which a DistributedSampler would add by itself.
    worlds = [(2, 3), (choose.randint(3, 7), choose.randint(1, 4))]
    worlds += [(choose.randint(1, 7), choose.randint(1, 4)) for _ in range(6)]
    for ranks, size in worlds:
        loaders = [distributed(data, ranks, r, size=size, drop_last=drops) for r in range(ranks)]
        positions = list(map(position_for_steps, loaders))
        for position in positions if state else ():
            position.load_state_dict(state)
        steps = zip(*(position.for_ever() for position in positions), strict=True)
        for batches in itertools.islice(steps, choose.randint(1, 15)):
            assert {len(batch) for batch in batches} <= ({size} if drops else {*range(1, 5)})
            dealt = itertools.zip_longest(*(batch.tolist() for batch in batches))
            seen += [sample for row in dealt for sample in row if sample is not None]
        state = positions[0].state_dict()
        assert all(position.state_dict() == state for position in positions)
    epochs = (torch.randperm(60, generator=torch.Generator().manual_seed(3 + e)) for e in range(99))
    assert seen == torch.cat(list(epochs)).tolist()[: len(seen)]


class Unseeded(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 1000))


def with_seed(seed):
    return DataLoader(range(10), 2, sampler=DistributedSampler(range(10), 2, 0, seed=seed))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (lambda: distributed(range(10)), lambda: distributed(range(12)), "had 10 samples"),
        (lambda: DataLoader(random_split(range(20), [10, 10])[0]), None, "random_split"),
        (lambda: with_seed(1), lambda: with_seed(2), "seed or shuffle="),
        (lambda: with_seed(1), lambda: DataLoader(range(10)), "but this one is"),
        (lambda: DataLoader(range(10), 2), lambda: DataLoader(range(10), 3), "batch size"),
        (lambda: DataLoader(range(1000), 2, sampler=Unseeded()), None, "seed the sampler"),
        (lambda: iter(random.SystemRandom().random, 2), None, "give it state_dict"),
    ],
)
def test_a_loader_that_would_give_other_data_is_refused(before, after, cause):
    _, saved = stopped_after(before, 3)
    with pytest.raises(ezpz.EzpzError, match=f"{cause}.*data_version="):
        next(resumed((after or before)(), saved).for_ever())


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: tqdm(loader, disable=True)])
def test_a_sampler_is_told_the_epoch_wherever_it_is(wrap):
    loader = DataLoader(torch.arange(10), None, sampler=BatchSampler(ByEpoch(), 10, False))
    first, second = itertools.islice(position_for_steps(wrap(loader)).for_ever(), 2)
    assert first.tolist() != second.tolist()


def test_a_loader_that_runs_dry_is_an_error():
    with pytest.raises(ezpz.EzpzError, match="no batch left"):
        list(position_for_steps(iter([1, 2])).for_ever())


OWN_LOOP = ["in order", "with a generator", "distributed", "batch sampler", "sampler with state"]


@pytest.mark.parametrize("name", [*OWN_LOOP, "stream"])
@pytest.mark.parametrize("place", ["middle", "last batch", "after the epoch"])
def test_save_checkpoint_takes_a_plain_loader(tmp_path, name, place):
    length = len(list(LOADERS[name]()))

    def run(stops, seed=1):
        seed_everything(seed)
        model, loader, seen = nn.Linear(1, 1), LOADERS[name](), []
        step = ezpz.load_checkpoint(tmp_path, model, loader=loader)
        if step and name != "sampler with state":
            with ezpz.distributed.seeds.preserve_random_state():
                next(iter(loader))  # A look at the shape.
        for epoch in range(step // length, 3):
            getattr(loader.batch_sampler.sampler, "set_epoch", bool)(epoch)
            for batch in loader:
                seen, step = seen + train([batch], 1), step + 1
                if stops and step == {"middle": length + 1, "last batch": 2 * length}.get(place):
                    return seen, ezpz.save_checkpoint(tmp_path, model, step=step, loader=loader)
            if stops and epoch == 1:
                return seen, ezpz.save_checkpoint(tmp_path, model, step=step, loader=loader)
        return seen, None

    whole, _ = run(False)
    assert run(True)[0] + run(False, seed=2)[0] == whole


@pytest.mark.parametrize("name", ["in order", "shuffled", "with a generator", "distributed"])
def test_a_loader_may_be_running_before_ezpz_first_sees_it(tmp_path, name):
    model, loader = nn.Linear(1, 1), LOADERS[name]()
    batches = iter(loader)
    next(batches)
    ezpz.save_checkpoint(tmp_path, model, step=1, loader=loader)
    rest, again = train(batches, 99), LOADERS[name]()
    ezpz.load_checkpoint(tmp_path, model, loader=again)
    assert train(again, 99) == rest
    assert len(list(again)) == len(rest) + 1


def test_a_running_loader_whose_order_is_gone_is_refused(tmp_path):
    loader = DataLoader(Stream(), 2)
    next(batches := iter(loader))
    with pytest.raises(ezpz.EzpzError, match="load_checkpoint before the loop"):
        ezpz.save_checkpoint(tmp_path, nn.Linear(1, 1), step=1, loader=loader)
    assert len(list(batches)) == 4
