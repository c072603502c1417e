import copy
import functools
import json
import random
import time
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from support import heavy
from torch import nn

import ezpz
from ezpz.history.slow_ranks import RankComputeTimes, SlowRankDetector, SlowRankTally


def simulate(ranks, slowness, updates=100, noise=0.05, seed=0):
    """`slowness(rank, update)` multiplies a rank's time. Nodes have 4 ranks."""
    chance, tally = random.Random(seed), SlowRankTally()
    detectors = [SlowRankDetector(rank, f"n{rank // 4}", 4) for rank in range(ranks)]
    warnings = []
    for update in range(updates):
        times = [0.1 * slowness(r, update) * chance.lognormvariate(0, noise) for r in range(ranks)]
        reports = [
            detector.own_compute_time(seconds)
            for detector, seconds in zip(detectors, times, strict=True)
        ]
        everyone = functools.reduce(RankComputeTimes.merged, reports)
        warnings += tally.add(everyone.slow)
        for detector, own in zip(detectors, reports, strict=True):
            detector.compare_with_other_ranks(own, everyone)
    return sorted(tally.describe_slow_ranks()), warnings


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_rank_or_node_is_named(seed):
    named, warnings = simulate(64, lambda rank, _: 1.2 if rank == 9 else 1, seed=seed)
    assert named == warnings == ["rank 9 on n2"]
    half = simulate(8, lambda rank, _: 1.2 if rank > 3 else 1, seed=seed)
    assert half[0] == ["node n1 (ranks 4-7)"]
    late = simulate(4, lambda rank, at: 1.2 if rank == 1 and at > 900 else 1, 1000, seed=seed)
    assert late[0] == ["rank 1 on n0"]


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_a_rank_that_sometimes_saves_are_not_named(seed):
    assert simulate(96, lambda *_: 1, noise=0.1, seed=seed) == ([], [])
    assert simulate(8, lambda rank, at: 50 if rank == at % 10 == 0 else 1, seed=seed) == ([], [])


class Layer(nn.Sequential):
    """Its work is a wait, so that ranks which share a core do not slow each other."""

    def __init__(self, seconds):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


def loop(how, slow_rank, where):
    rank = ezpz.setup_torch()
    extra = 0.012 if rank == slow_rank else 0
    model = nn.Sequential(*(Layer(0.02 + extra / 2 * (where == "model")) for _ in range(2)))
    if how == "own ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        model = ezpz.wrap_model(model, how == "fsdp", "fp32")
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1), ezpz.History()
    for step in range(30):
        time.sleep(0.01 + extra * (where == "data"))
        (loss := model(torch.randn(4, 8)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        ezpz.should_stop()
        history.update({"loss": loss}, step=step)
    if how != "fsdp":
        twin = copy.deepcopy(model)
        assert twin._sync_buffers.__self__ is twin
    ezpz.cleanup()
    history.finalize("out", plot=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "slow_rank", "where"),
    [
        *(("ddp", 1, "data"), ("fsdp", 2, "model"), heavy("fsdp", None, None)),
        *(heavy("own ddp", 0, "model"), heavy("fsdp", 0, "data"), heavy("ddp", None, None)),
    ],
)
def test_in_real_loops(how, slow_rank, where):
    on_ranks(3, loop, how, slow_rank, where)
    (who,) = json.loads(Path("out/run_info.json").read_text())["Slow ranks"]
    assert who == ("none" if slow_rank is None else f"rank {slow_rank} on {ezpz.get_hostname()}")
    assert f"| {who.split(' on ')[0]} " in Path("out/report.md").read_text()
