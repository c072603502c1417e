"""A change in torch costs the measurement of slow ranks, and never the training."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ezpz
from ezpz import torch_private
from ezpz.distributed.busy_time import waiting_for_ranks


def trains_with_a_changed_torch(lost):
    def changed(*_):
        raise AttributeError("torch has renamed it")

    ezpz.setup_torch(seed=0)
    setattr(torch_private, lost, changed)
    del torch.distributed.distributed_c10d._get_default_store
    wrap = fully_shard if "fsdp" in lost else DistributedDataParallel
    model, history = wrap(nn.Linear(2, 2)), ezpz.History()
    for step in range(6):
        model(torch.ones(2)).sum().backward()
        history.update({"loss": float(step)})
    return waiting_for_ranks.end_interval()


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["fsdp_methods_that_wait", "call_after_backward"])
def test_the_metric_is_dropped_with_one_warning(lost, capsys):
    assert on_ranks(2, trains_with_a_changed_torch, lost) == [None, None]
    output = capsys.readouterr().out
    assert output.count("Slow ranks cannot be measured") == 1 and "has renamed it" in output
