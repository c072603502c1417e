import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import free_port, on_ranks
from support import heavy, run
from torch import nn

import ezpz
from ezpz.checkpoint import saving
from ezpz.checkpoint_io import folders

pytestmark = pytest.mark.slow


class Average:
    def __init__(self):
        self.state = {"large": torch.zeros(100_000), "list": [0]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@torch.no_grad()
def set_all(model, average, value):
    for parameter in model.parameters():
        parameter.fill_(value)
    average.state["large"].fill_(value)
    average.state["list"][0] = value


def values(model, average):
    tensors = [*model.parameters(), average.state["large"], average.state["list"]]
    return {float(f(ezpz.grab_tensor(tensor))) for tensor in tensors for f in (np.min, np.max)}


def trains_on():
    ezpz.setup_torch()
    model, average = ezpz.wrap_model(nn.Linear(64, 64)), Average()
    may_write, write = threading.Event(), saving._Save.write
    saving._Save.write = lambda save: may_write.wait() and write(save)
    for step in (1, 2):
        may_write.clear()
        set_all(model, average, step)
        folder = ezpz.save_checkpoint("run", model, step=step, wait=False, average=average)
        set_all(model, average, -1)
        model(torch.ones(64)).sum().backward()
        assert not folder.exists()
        ezpz.barrier()
        may_write.set()
        assert ezpz.load_checkpoint("run", model, average=average) == step
        assert values(model, average) == {step}


def test_what_is_saved_is_the_state_at_the_call():
    on_ranks(2, trains_on)


def fails_on_one_rank():
    rank = ezpz.setup_torch()
    model = ezpz.wrap_model(nn.Linear(300, 300))
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    next_save = lambda: ezpz.save_checkpoint("run", model, step=2)  # noqa: E731
    for later_call in (ezpz.wait_for_checkpoint, next_save, ezpz.cleanup):
        ezpz.save_checkpoint("run", model, step=1, wait=False)
        with pytest.raises(ezpz.EzpzError, match=r"step 1 was not saved.*rank 1"):
            later_call()
    ezpz.wait_for_checkpoint()


def test_a_failure_is_logged_at_once_and_raised_by_the_next_call(capsys):
    on_ranks(2, fails_on_one_rank)
    assert capsys.readouterr().out.count("A background save failed") == 3
    assert not list(Path("run").iterdir())


ENDS_AT_ONCE = """
import atexit, os, resource, torch, ezpz
ezpz.save_checkpoint  # Its imports are the slow part, so the two programs share them.
if os.fork() == 0:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    step = 2
else:
    print("status", os.waitstatus_to_exitcode(os.wait()[1]))
    step = 1
atexit.register(print, "handlers ran")
ezpz.setup_torch()
ezpz.save_checkpoint("run", torch.nn.Linear(2000, 2000), step=step, wait=False)
"""


def test_a_program_that_ends_at_once_finishes_its_save_or_fails():
    result = run(sys.executable, "-c", ENDS_AT_ONCE)
    assert "step 2 was not saved" in result.stderr and "status 1" in result.stdout
    assert result.stdout.count("handlers ran") == 2
    assert [path.name for path in Path("run").iterdir()] == ["step-1"]


def saves_for_ever(rank, port, saving_now):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
    ezpz.setup_torch()
    model = ezpz.wrap_model(nn.Sequential(*(nn.Linear(700, 700) for _ in range(4))))
    step = ezpz.load_checkpoint("run", model, average=(average := Average()))
    assert not step or values(model, average) == {step}
    while step := step + 1:
        set_all(model, average, step)
        ezpz.save_checkpoint("run", model, step=step, keep=1, wait=False, average=average)
        set_all(model, average, -1)
        if rank == 0:
            saving_now.send(step)


def kills(count):
    """Each round starts by loading what the round before it left. Return how many were cut off."""
    context, chance, cut_off, started = multiprocessing.get_context("fork"), random.Random(0), 0, 0
    for _ in range(count + 1):
        port, (told, saving_now) = free_port(), context.Pipe(duplex=False)
        ranks = [context.Process(target=saves_for_ever, args=(r, port, saving_now)) for r in (0, 1)]
        for process in ranks:
            process.start()
        try:
            assert told.poll(60) and told.recv() >= started, "no checkpoint or an old one loaded"
            began = time.monotonic()
            started = told.recv()
            time.sleep(chance.random() * (time.monotonic() - began))
            os.kill(chance.choice(ranks).pid, signal.SIGKILL)
            time.sleep(chance.choice([0, 0.02]))
        finally:
            for process in ranks:
                process.kill()
                process.join()
        cut_off += any(
            row["state"] != "complete" for row in folders.checkpoint_statuses(Path("run"))
        )
    return cut_off


@pytest.mark.parametrize("count", [4, heavy(60)])
def test_after_a_kill_the_newest_complete_checkpoint_loads(count):
    assert on_ranks(1, kills, count, timeout=500)[0] >= count // 4
