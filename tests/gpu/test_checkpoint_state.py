"""A checkpoint's checks and an optimizer's devices, with each rank on its own GPU."""

import json
import math

import pytest
import torch
from gpus import share_gpu
from ranks import on_ranks
from torch import nn

import ezpz


class Average:
    def __init__(self, device):
        self.state = {"small": torch.ones(4, device=device), "device": device}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def build(use_fsdp):
    model = ezpz.wrap_model(nn.Linear(4, 4), use_fsdp, "fp32")
    return model, torch.optim.Adam(model.parameters(), foreach=False)


def kinds(optimizer):
    states = optimizer.state.values()
    return [{key: (type(x), x.device, x.dtype) for key, x in state.items()} for state in states]


def resumes(use_fsdp):
    share_gpu()
    ezpz.setup_torch()
    model, optimizer = build(use_fsdp)
    device = (bias := list(model.parameters())[1]).device
    model(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
    optimizer.state[bias] |= {"offloaded": torch.ones(4), "count": torch.tensor(1, device=device)}
    folder = ezpz.save_checkpoint("run", model, optimizer, step=1, average=Average(device))
    assert json.loads((folder / ".complete").read_text())["per_rank"] == []
    ezpz.load_checkpoint("run", *(again := build(use_fsdp)))
    assert kinds(again[1]) == kinds(optimizer)

    nn.init.constant_(bias, math.inf)
    with pytest.raises(ezpz.EzpzError, match="diverged"):
        ezpz.save_checkpoint("run", model, step=2, wait=False)


@pytest.mark.parametrize("use_fsdp", [True, False])
def test_state_comes_back_on_its_device_and_the_device_is_no_difference(use_fsdp):
    on_ranks(2, resumes, use_fsdp)
