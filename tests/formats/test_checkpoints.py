"""Checkpoints of each format, which write_checkpoints.py made."""

import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from damage import damage
from ranks import on_ranks
from support import heavy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils import _pytree as pytree

import ezpz
from ezpz.checkpoint_io import folders

HERE = Path(__file__).parent
STORED = [HERE / f"format-{number}/training" for number in range(1, folders.FORMAT + 1)]
WRITER = runpy.run_path(str(HERE / "write_checkpoints.py"))

pytestmark = pytest.mark.slow


def values(model, optimizer, data):
    def plain(x):
        return x.dtype, (x.full_tensor() if hasattr(x, "full_tensor") else x).tolist()

    state = [list(model.state_dict().values()), optimizer.state_dict(), data.state]
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    return pytree.tree_map_only(torch.Tensor, plain, state), draws


def expected(use_fsdp, rank):
    WRITER["fill"](*(things := WRITER["build"](use_fsdp)), rank)
    return values(*things)


def load_each():
    rank = ezpz.setup_torch()
    for use_fsdp in (True, False):
        for stored in STORED:
            model, optimizer, data = WRITER["build"](use_fsdp)
            assert ezpz.load_checkpoint(stored, model, optimizer, data=data) == 7
            assert values(model, optimizer, data) == expected(use_fsdp, rank), stored


def test_every_format_loads_whole():
    on_ranks(2, load_each)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.parent.name)
def test_torchs_own_tool_reads_every_format(stored):
    dcp_to_torch_save(stored / "step-7", "all.pt")
    everything = torch.load("all.pt", weights_only=False)
    assert everything["model.weight"].tolist() == [[0.5] * 2] * 4
    assert everything["optimizer.model.bias/exp_avg"].tolist() == [0.25] * 4


def load_damaged(stored, count):
    """Return how many were refused. The others must load as if they were whole."""
    rank, chance, refused = ezpz.setup_torch(), random.Random(0), 0
    right, (model, optimizer, data) = expected(True, rank), WRITER["build"](True)
    if rank == 0:
        shutil.copytree(stored, "run")
    for _ in range(count):
        if rank == 0:
            path, original = damage(Path("run/step-7"), chance)
        WRITER["fill"](model, optimizer, data, rank=5)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        optimizer.state.clear()
        try:
            step = ezpz.load_checkpoint("run", model, optimizer, data=data)
        except ezpz.EzpzError:
            refused += 1
        else:
            assert (step, values(model, optimizer, data)) == (7, right)
        ezpz.barrier()
        if rank == 0:
            path.write_bytes(original)
    return refused


@pytest.mark.parametrize("count", [50, heavy(1500)])
@pytest.mark.parametrize("stored", [*STORED[:2], heavy(STORED[2])], ids=["1", "2", "3"])
def test_damage_to_an_earlier_format_never_loads_as_wrong_values(stored, count):
    assert on_ranks(2, load_damaged, stored, count, timeout=500)[0] > 0.7 * count
