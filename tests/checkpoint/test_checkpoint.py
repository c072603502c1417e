import json
import os
import random
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import Transformer, loss_on, split_over
from ranks import on_ranks
from support import heavy
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ezpz
from ezpz.checkpoint_io import folders
from ezpz.checkpoint_io.weights import open_weights

pytestmark = pytest.mark.slow


class Position:
    def __init__(self):
        self.value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(how, directory, until, noisy, loads_position=True):
    """Resume if possible, save after step 3, and return each step's global loss."""
    rank = ezpz.setup_torch(seed=1 + until, tensor_parallel_size=2 if how == "tp" else 1)
    part, parts = rank, ezpz.get_world_size()
    if not Path(directory).exists():
        ezpz.seed_everything(rank)
    model = Transformer()
    if how == "tp":
        split_over(model, ezpz.tp.get_device_mesh()["tp"])
        part, parts = ezpz.get_data_parallel_rank(), ezpz.get_data_parallel_world_size()
    model = ezpz.wrap_model(model, how != "ddp", "fp32")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    position, losses = Position(), {}
    data = position if loads_position else None
    start = ezpz.load_checkpoint(directory, model, optimizer, schedule=schedule, data=data)
    restored = position.value
    for step in range(start, until):
        loss = loss_on(model, step, part, parts)
        if noisy:
            loss = loss * (random.random() + np.random.rand() + torch.rand(()))
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses[step] = ezpz.all_reduce(loss.item(), "mean")
        if step + 1 == 3:
            position.value = f"rank {rank}"
            ezpz.save_checkpoint(
                directory, model, optimizer, step=3, schedule=schedule, data=position
            )
    return losses, restored


@pytest.mark.parametrize(("how", "ranks"), [("plain", 1), heavy("ddp", 2), ("fsdp", 2)])
def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(how, ranks):
    unbroken, _ = on_ranks(ranks, train, how, "run", 6, True)[0]
    resumed = on_ranks(ranks, train, how, "run", 7, True)
    assert [resumed[0][0][step] for step in (3, 4, 5)] == [unbroken[step] for step in (3, 4, 5)]
    assert [position for _, position in resumed] == [f"rank {rank}" for rank in range(ranks)]


@pytest.mark.parametrize(
    "cases", [[("plain", 1), ("ddp", 2), ("tp", 2)], heavy([("fsdp", 4), ("tp", 4)])]
)
def test_a_checkpoint_loads_at_other_world_sizes_and_under_other_wrappers(cases):
    unbroken, _ = on_ranks(2, train, "fsdp", "run", 6, False)[0]
    for how, ranks in cases:
        resumed, _ = on_ranks(ranks, train, how, "run", 6, False, ranks == 2)[0]
        assert resumed == pytest.approx({step: unbroken[step] for step in (3, 4, 5)}, rel=1e-4)


def steps(directory="run"):
    return sorted(path.name for path in Path(directory).iterdir())


def test_keep_and_choosing_a_step():
    model = nn.Linear(1, 1)
    assert ezpz.load_checkpoint("run", model) == 0
    for step in (8, 9, 10, 10):
        nn.init.constant_(model.bias, step)
        assert ezpz.save_checkpoint("run", model, step=step, keep=2) == Path(f"run/step-{step}")
    assert steps() == ["step-10", "step-9"]
    assert (ezpz.load_checkpoint("run", model, step=9), model.bias.item()) == (9, 9)
    assert (ezpz.load_checkpoint("run", model), ezpz.load_checkpoint("run/step-9", model)) == (
        10,
        9,
    )
    with pytest.raises(ezpz.EzpzError, match="its steps: 9, 10"):
        ezpz.load_checkpoint("run", model, step=8)


def test_optimizer_state_is_exactly_what_was_saved():
    def build():
        model = nn.ModuleDict({"used": nn.Linear(2, 2), "unused": nn.Linear(2, 2)})
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = build()
    ezpz.save_checkpoint("run", model, optimizer, step=0)
    assert not optimizer.state
    model["used"](torch.ones(2)).sum().backward()
    optimizer.step()
    ezpz.save_checkpoint("run", model, optimizer, step=1)
    ezpz.load_checkpoint("run", *(again := build()))
    torch.testing.assert_close(again[1].state_dict()["state"], optimizer.state_dict()["state"])


def dies_while_saving():
    model = nn.Linear(300, 300)
    ezpz.save_checkpoint("run", model, step=1)
    if os.fork() == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        ezpz.save_checkpoint("run", model, step=2, keep=1)
    return os.waitstatus_to_exitcode(os.wait()[1])


def test_a_checkpoint_cut_off_by_a_kill_is_never_the_latest():
    assert on_ranks(1, dies_while_saving) == [-signal.SIGXFSZ]
    assert steps() == [".partial-step-2", "step-1"]
    model = nn.Linear(300, 300)
    assert ezpz.load_checkpoint("run", model) == 1
    ezpz.save_checkpoint("run", model, step=3)
    assert steps() == ["step-1", "step-3"]


def one_rank_cannot_write():
    rank = ezpz.setup_torch()
    model = ezpz.wrap_model(nn.Linear(300, 300))
    with pytest.raises(ezpz.EzpzError, match="cannot write to /proc/x"):
        ezpz.save_checkpoint("/proc/x", model, step=1)
    ezpz.save_checkpoint("run", model, step=1)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(ezpz.EzpzError, match=r"step 2 was not saved.*\(rank 1: .*too large"):
        ezpz.save_checkpoint("run", model, step=2, keep=1)
    ezpz.barrier()
    assert steps() == ["step-1"]
    return ezpz.load_checkpoint("run", model)


def test_a_failed_write_is_an_error_on_every_rank():
    assert on_ranks(2, one_rank_cannot_write) == [1, 1]


def test_checkpoints_that_do_not_fit():
    folder = ezpz.save_checkpoint("run", model := nn.Linear(2, 3), step=1)
    for arguments, message in [
        ([nn.Linear(2, 4)], r"weight is \(3, 2\), not \(4, 2\)"),
        ([nn.Linear(2, 3, bias=False)], "an extra bias"),
        ([model, torch.optim.Adam(model.parameters())], "no optimizer"),
    ]:
        with pytest.raises(ezpz.EzpzError, match=message):
            ezpz.load_checkpoint("run", *arguments)
    with pytest.raises(TypeError, match="epoch= must have state_dict"):
        ezpz.save_checkpoint("run", model, step=2, epoch=1)

    os.truncate(next(folder.glob("*.distcp")), 10)
    with pytest.raises(ezpz.EzpzError, match="cut short"):
        ezpz.load_checkpoint("run", model)
    (folder / ".complete").write_text(json.dumps({"format": 99}))
    with pytest.raises(ezpz.EzpzError, match="newer ezpz"):
        ezpz.load_checkpoint("run", model)


def pipeline():
    rank = ezpz.setup_torch(pipeline_parallel_size=2)
    stage = nn.Linear(1, 1)
    nn.init.constant_(stage.bias, rank + 1)
    ezpz.save_checkpoint("run", stage, step=1)
    ezpz.load_checkpoint("run", stage := nn.Linear(1, 1))
    return stage.bias.item()


def test_pipeline_stages_with_the_same_names_stay_apart():
    assert on_ranks(2, pipeline) == [1, 2]
    open_weights(Path("run"), stage=1).read_into({"bias": (bias := torch.zeros(1))})
    assert bias == 2
    with pytest.raises(ezpz.EzpzError, match="has 2 pipeline stages"):
        ezpz.wrap_model(nn.Linear(1, 1), weights="run")


def saves_an_average():
    rank = ezpz.setup_torch()
    model, average = ezpz.wrap_model(nn.Linear(2, 2)), Position()
    same = torch.arange(2_500_000.0)
    average.value = {"same": same, "twin": same.clone(), "own": torch.full((20_000,), rank)}
    average.value["count"] = rank
    with torch.profiler.profile() as profile:
        folder = ezpz.save_checkpoint("run", model, step=1, average=average)
        reads = []
        sys.addaudithook(lambda event, details: event == "open" and reads.append(str(details[0])))
        ezpz.load_checkpoint("run", model, average=(loaded := Position()))
    assert not [event.name for event in profile.events() if event.name.startswith("gloo:")]
    torch.testing.assert_close(loaded.value, average.value)
    assert loaded.value["same"].data_ptr() != loaded.value["twin"].data_ptr()
    size = sum(file.stat().st_size for file in folder.iterdir())
    return size, sum(path.endswith(".metadata") for path in reads)


def test_equal_state_is_stored_once_the_index_is_read_once_and_torchs_group_is_not_used():
    (size, first_reads), (_, second_reads) = on_ranks(2, saves_an_average)
    assert 10e6 < size < 10.5e6 and (first_reads, second_reads) == (1, 0)


def test_another_jobs_save_in_progress_is_left_alone():
    partial, held = folders.create_temp_checkpoint_dir(Path("run"), 5)
    ezpz.save_checkpoint("run", model := nn.Linear(1, 1), step=1)
    with pytest.raises(ezpz.EzpzError, match="another job is saving step 5"):
        ezpz.save_checkpoint("run", model, step=5)
    assert partial.exists()
    held.release()
    ezpz.save_checkpoint("run", model, step=2)
    assert steps() == ["step-1", "step-2"]


def test_torchs_own_tool_reads_a_checkpoint():
    dcp_to_torch_save(ezpz.save_checkpoint("run", model := nn.Linear(2, 2), step=1), "all.pt")
    assert torch.equal(torch.load("all.pt")["model.weight"], model.weight)
