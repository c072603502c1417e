"""`ezpz.steps` with a model on each rank's GPU. Each rank's memory folder stands for a node."""

import os
import time
from pathlib import Path

import pytest
import torch
from gpus import DEVICE, share_gpu
from ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ezpz


def train(directory, use_fsdp, seed, until=None):
    """Return the first step and the weights. With `until`, break off at the end of that step."""
    ezpz.seed_everything(seed + ezpz.get_rank())
    layers = nn.Linear(8, 33), nn.Dropout(0.2), nn.Linear(33, 1)  # Dropout draws on the GPU.
    model = ezpz.wrap_model(nn.Sequential(*layers), use_fsdp, "fp32")
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    rows = torch.arange(144.0).view(18, 8).sin()
    loader = DataLoader(rows, 3, sampler=DistributedSampler(rows))
    loop = ezpz.steps(directory, model, optimizer, loader, total=6)
    for step, batch in loop:
        time.sleep(0.1)  # So that each step is copied.
        model(batch.to(DEVICE)).sub(1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == until:
            break
    ezpz.barrier()
    averages = [state["exp_avg"] for state in optimizer.state.values()]
    assert {x.device.type for x in [*model.parameters(), *averages]} == {DEVICE}
    weights = [x.full_tensor() if use_fsdp else x for x in model.parameters()]
    return loop.start, [x.tolist() for x in weights]


def resumes_from_memory():
    share_gpu()
    node = Path(f"node{ezpz.setup_torch()}").absolute()
    node.mkdir()
    os.environ["EZPZ_MEMORY_DIR"] = str(node)
    for directory, use_fsdp in (("ddp", False), ("fsdp", True)):
        _, unbroken = train(None, use_fsdp, seed=1)
        train(directory, use_fsdp, seed=1, until=4)
        assert not list(Path(directory).glob("step-*"))
        start, weights = train(directory, use_fsdp, seed=7)
        assert start > 0 and weights == unbroken


@pytest.mark.heavy
def test_a_run_resumes_from_memory_with_the_weights_of_an_unbroken_one():
    on_ranks(2, resumes_from_memory)
