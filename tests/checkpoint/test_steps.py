"""`ezpz.steps` on real ranks. A run is broken off by leaving its loop, and each rank's memory
folder stands for a node. `tests/e2e/test_faults.py` does this with real kills and nodes."""

import os
import re
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from support import EZPZ, run
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ezpz
from ezpz.checkpoint import pacing
from ezpz.checkpoint.memory import room, store
from ezpz.distributed import setup, stop_signals

pytestmark = pytest.mark.slow


AT_EVERY_STEP = {"_MAX_CREDIT_SECONDS": 1e9, "_VOTE_SECONDS": 0}


def wait_for_sender():
    for thread in threading.enumerate():
        if thread.name == "ezpz-sender":
            thread.join()


class Training:
    def __init__(self, kind="plain", seed=1, samples=24):
        ezpz.seed_everything(seed)
        layers = nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 1)
        self.model = model = nn.Sequential(*layers)
        if kind in ("torch", "zero"):
            self.model = DistributedDataParallel(model)
        elif kind != "plain":
            self.model = ezpz.wrap_model(model, use_fsdp=kind == "fsdp", dtype="fp32")
        torch.manual_seed(seed + ezpz.get_rank())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        if kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        inputs = torch.randn(samples, 8, generator=torch.Generator().manual_seed(0))
        data = TensorDataset(torch.arange(samples), inputs)
        sampler = DistributedSampler(data, ezpz.get_world_size(), ezpz.get_rank())
        self.loader, self.seen = DataLoader(data, 3, sampler=sampler), {}

    def steps(self, directory, total=10, **options):
        objects = self.model, self.optimizer, self.loader
        return ezpz.steps(directory, *objects, total=total, schedule=self.schedule, **options)

    def step(self, step, batch, updates=True):
        self.seen[step] = batch[0].tolist()
        self.model(batch[1]).sub(1).square().mean().backward()
        if updates:
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()

    def run(self, directory, until=None, every=1, **options):
        """Train, and with `until`, break off in the middle of that step."""
        loop = self.steps(directory, **options)
        for step, batch in loop:
            wait_for_sender()
            self.step(step, batch, updates=(step + 1) % every == 0)
            if step == until:
                break
        ezpz.wait_for_checkpoint()
        ezpz.barrier()
        self.start = loop.start
        return self

    def weights(self):
        values = self.model.state_dict().values()
        return [(x.full_tensor() if hasattr(x, "full_tensor") else x).tolist() for x in values]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in AT_EVERY_STEP.items():
        monkeypatch.setattr(pacing, name, value)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    monkeypatch.setattr(setup.TrainingStopped, "has_been_raised", False)
    monkeypatch.setattr(stop_signals, "_listening", False)
    monkeypatch.setattr(stop_signals, "_signalled", 0)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def saved_steps(directory="run"):
    return sorted(int(path.name[5:]) for path in Path(directory).glob("step-*"))


def be_a_node(name):
    Path(name).mkdir(exist_ok=True)
    os.environ["EZPZ_MEMORY_DIR"] = str(Path(name).absolute())


def kept_files():
    return [path for path in Path().glob("node*/**/*") if path.is_file()]


def resumes_exactly(kinds):
    rank = ezpz.setup_torch()
    vars(pacing).update(AT_EVERY_STEP)
    for kind in kinds:
        os.environ.pop("EZPZ_MEMORY_DIR", None)
        whole = Training(kind).run(None)
        Training(kind).run(f"disk-{kind}", until=5, save_every=4)
        again = Training(kind, seed=7).run(f"disk-{kind}")
        assert (again.start, again.weights()) == (4, whole.weights()), kind

        be_a_node(f"node{rank}")
        Training(kind).run(kind, until=3)
        assert saved_steps(kind) == []
        assert {stat.S_IMODE(path.stat().st_mode) for path in kept_files()} == {0o600}
        assert len(kept_files()) == 4 * ezpz.get_world_size()
        second = Training(kind, seed=7).run(kind, until=6)
        if rank == 1:
            shutil.rmtree("node1")
            be_a_node("node1")
        third = Training(kind, seed=8).run(kind)
        assert (second.start, third.start, third.weights()) == (3, 6, whole.weights()), kind
        assert second.seen | third.seen == {step: whole.seen[step] for step in range(3, 10)}
        assert (saved_steps(kind), kept_files()) == ([10], [])
        ezpz.barrier()


def test_a_run_resumes_exactly_from_disk_from_memory_and_from_a_peer(capsys):
    on_ranks(3, resumes_exactly, ["torch", "fsdp"])
    assert capsys.readouterr().out.count("1 of 3 ranks had it from a peer") == 2


@pytest.mark.heavy
def test_so_do_a_replicated_model_of_wrap_model_and_a_sharded_optimizer():
    on_ranks(4, resumes_exactly, ["ddp", "zero"])


def survives_damage():
    rank = ezpz.setup_torch()
    vars(pacing).update(AT_EVERY_STEP)
    whole = Training("ddp").run(None).weights()
    be_a_node(f"node{rank}")
    # The files to damage, and the step from which the run must then go on.
    cases = {"node0/*/step-5-*-0": 5, "node*/*/step-5-*-0": 4, "node*/*/*-1": 3}
    for number, (pattern, start) in enumerate(cases.items()):
        Training("ddp").run(str(number), until=5, save_every=3)
        for path in Path().glob(pattern) if rank == 0 else ():
            data = bytearray(path.read_bytes())
            data[100] ^= 1
            path.write_bytes(data)
        again = Training("ddp", seed=7).run(str(number))
        assert (again.start, again.weights()) == (start, whole), pattern


@pytest.mark.heavy
def test_damaged_memory_gives_way_to_the_peer_the_step_before_and_the_disk():
    on_ranks(2, survives_damage)


def train_part(until):
    ezpz.setup_torch()
    training = Training("fsdp", samples=60)
    return training.run("run", until=until, save_every=1, total=20).seen


@pytest.mark.heavy
def test_at_other_world_sizes_each_sample_comes_once_an_epoch():
    seen = {}
    for ranks, until in ((2, 3), (3, 5), (1, None)):
        parts = on_ranks(ranks, train_part, until)
        seen |= {step: [x for part in parts for x in part[step]] for step in parts[0]}
    samples = [sample for step in sorted(seen) for sample in seen[step]]
    assert sorted(samples[:60]) == list(range(60))
    assert len(set(samples[60:])) == len(samples[60:]) > 0


def test_a_warning_saves_and_ends_the_program_once_the_gradients_are_used():
    training = Training()
    with pytest.raises(SystemExit) as ended:
        for step, batch in training.steps("run"):
            training.step(step, batch, updates=step % 2)
            if step == 2:
                os.kill(os.getpid(), signal.SIGUSR1)
    assert (ended.value.code, saved_steps()) == (0, [4])
    stop_signals._signalled = 0
    again = Training(seed=7).run("run", every=2)
    assert again.weights() == Training().run(None, every=2).weights()


def test_accumulate_gives_lists_of_batches():
    plain = Training().run(None).seen
    loop = Training().steps("run", total=2, accumulate=3)
    assert [[batch[0].tolist() for batch in some] for _, some in loop][1] == [*plain.values()][3:6]
    loop = Training().steps("run", total=3, accumulate=3)
    ((step, batches),) = loop
    assert (step, batches[0][0].tolist(), loop.epoch) == (2, plain[6], 1)


def test_a_finished_run_trains_no_more_and_requested_checkpoints_are_kept():
    training = Training()
    for step, batch in (loop := training.steps("run", save_every=1, keep=2)):
        if step == 2:
            loop.save()
            with pytest.raises(ezpz.EzpzError, match=r"call the loop's save\(\)"):
                ezpz.save_checkpoint("run", training.model, step=step)
        training.step(step, batch, updates=step != 2)
    assert saved_steps() == [4, 9, 10]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    again = Training(seed=7).run("run")
    assert (again.seen, again.weights()) == ({}, training.weights())


@pytest.mark.parametrize("also_breaks", [False, True])
def test_a_stopped_training_stays_stopped_until_its_total_changes(also_breaks):
    training = Training()
    for step, batch in (loop := training.steps("run")):
        training.step(step, batch)
        if step == 2:
            loop.stop()
            if also_breaks:
                break
    again = Training(seed=7).run("run")
    assert (again.start, again.seen, again.weights()) == (3, {}, training.weights())
    assert len(Training().steps("run", total=11)) == 8


@pytest.mark.parametrize("updates", [False, True])
def test_a_break_keeps_a_requested_save_only_of_a_finished_step(updates):
    training = Training()
    for step, batch in (loop := training.steps("run")):
        training.step(step, batch, updates)
        loop.save()
        break
    ezpz.wait_for_checkpoint()
    assert saved_steps() == [1] * updates


def test_a_run_starts_afresh_only_once(monkeypatch):
    Training().run("run", total=5)
    monkeypatch.setenv("EZPZ_FIRST_LAUNCH_ID", "one")
    starts = [Training().run("run", total=total, resume=False).start for total in (2, 3)]
    monkeypatch.setenv("EZPZ_FIRST_LAUNCH_ID", "another")
    assert [*starts, Training().steps("run", resume=False).start] == [0, 2, 0]
    assert saved_steps("run/abandoned-1") == [5]


def test_a_finished_phase_leaves_the_next_ones_memory_alone(monkeypatch):
    monkeypatch.setenv("EZPZ_MEMORY_DIR", str(Path.cwd()))
    Training().run("run", total=2).run("run", until=4, data_version=2)
    assert Training().run("run", total=2).steps("run", data_version=2).start == 4


def test_changes_that_a_resume_leaves_unheeded_are_named(capsys):
    Training().run("run", total=2)
    changed = Training()
    changed.optimizer.defaults["lr"] = 0.5
    changed.steps("run", total=3), Training().steps("run", total=1)
    output = capsys.readouterr().out
    for text in ("began as 0.05, and not 0.5", "total was 2, and is now 3", "past total=1"):
        assert output.count(text) == 1


def test_a_forgotten_scheduler_or_optimizer_is_refused():
    training = Training()
    with pytest.raises(ezpz.EzpzError, match="schedule=schedule"):
        ezpz.steps("run", training.model, training.optimizer, total=1)
    with pytest.raises(TypeError, match="a DataLoader is no optimizer"):
        ezpz.steps("run", training.model, training.loader, total=1)


def test_an_evaluation_with_persistent_workers_changes_no_resume():
    def run(directory, total):
        training = Training()
        held_out = DataLoader(range(2), shuffle=True, num_workers=1, persistent_workers=True)
        for step, batch in training.steps(directory, total=total):
            training.step(step, batch)
            list(held_out)
        return training.weights()

    run("run", 1)
    assert run("run", 3) == run(None, 3)


def test_a_checkpoint_of_save_checkpoint_is_resumed_with_or_without_a_loader():
    whole, first = Training().run(None), Training()
    for step, batch in first.steps(None, total=9):
        first.step(step, batch)
        objects = {"optimizer": first.optimizer, "schedule": first.schedule, "step": step + 1}
        ezpz.save_checkpoint("with", first.model, **objects, loader=first.loader)
        ezpz.save_checkpoint("without", first.model, **objects)
    for directory in ("with", "without"):
        again = Training(seed=7).run(directory)
        assert (again.seen, again.weights()) == ({9: whole.seen[9]}, whole.weights())


def test_a_new_data_version_starts_the_data_again_but_only_once():
    first = Training().run("run", total=3)
    with pytest.raises(ezpz.EzpzError, match=r"had 24 samples.*data_version="):
        Training(samples=30).steps("run")
    assert Training().run("run", total=4, data_version=2).seen == {3: first.seen[0]}
    assert Training().run("run", total=5, data_version=2).seen == {4: first.seen[1]}


def test_memory_serves_only_the_directory_that_it_was_kept_for(monkeypatch):
    monkeypatch.setenv("EZPZ_MEMORY_DIR", str(Path.cwd()))
    Training().run("run", until=2)
    assert (Training().steps("run").start, Training().steps("other").start) == (2, 0)
    shutil.rmtree("run")
    assert Training().steps("run").start == 0


@pytest.mark.parametrize("when", ["at once", "later"])
def test_state_that_does_not_fit_goes_to_disk_with_a_line(monkeypatch, capsys, when):
    Path("node").mkdir()
    monkeypatch.setenv("EZPZ_MEMORY_DIR", "node")
    monkeypatch.setattr(store, "_ROOM_CHECK_SECONDS", 0)
    if when == "at once":
        monkeypatch.setenv("EZPZ_MEMORY_CHECKPOINT_MB", "0.1")
    training = Training()
    for step, batch in training.steps("run", total=4):
        training.step(step, batch)
        wait_for_sender()
        assert bool(kept_files()) == (when == "later" and step == 1)
        if step == 1 and when == "later":
            monkeypatch.setattr(store, "measure_memory_room", lambda: room.MemoryRoom(1, 100))
    assert saved_steps() == [2, 4]
    why = "can spare 0.1 MB" if when == "at once" else "of memory left"
    assert why in capsys.readouterr().out


def test_a_diverged_state_replaces_nothing(monkeypatch):
    monkeypatch.setenv("EZPZ_MEMORY_DIR", str(Path.cwd()))
    training = Training()
    with pytest.raises(ezpz.EzpzError, match=r"step 3 was not saved.*NaN"):
        for step, (indices, inputs) in training.steps("run"):
            training.step(step, (indices, inputs * (torch.nan if step == 2 else 1)))
            wait_for_sender()
    assert Training().steps("run").start == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"total": 1e5}, "total must be a whole number"),
        ({"total": None}, "total must be"),
        ({"save_every": 0}, "save_every must be"),
        ({"accumulate": True}, "accumulate must be"),
        ({"epochs": 3}, "epochs= must have state_dict"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Training().steps("run", **options)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_room_is_within_the_limit_of_any_cgroup_above(tmp_path, line, files):
    job = tmp_path / "sys/fs/cgroup" / line.split(":")[1] / "job"
    texts = {
        tmp_path / "proc/meminfo": "MemTotal:    900 kB\nMemAvailable:  800 kB\n",
        tmp_path / "proc/self/cgroup": f"5:cpu,cpuacct:/\n{line}\n",
        job / "step" / files[0]: "max\n",
        job / files[0]: "5000\n",
        job / files[1]: "3000\n",
        job / "memory.stat": f"shmem 900\n{files[2]} 500\n",
    }
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert room.measure_memory_room(tmp_path) == (2500, 5000)
    (job / files[0]).write_text(f"{2**62}\n")
    assert room.measure_memory_room(tmp_path) == (800 << 10, 900 << 10)


SIGNALS_ITSELF = """
import os, signal, torch, ezpz
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
for step, _ in ezpz.steps("run", torch.nn.Linear(1, 1), total=9, save_every=1, resume=False):
    print("step", step, flush=True)
    ezpz.wait_for_checkpoint()
    if step == (1 if is_first else 2):
        os.kill(os.getpid(), signal.SIGKILL if is_first else signal.SIGTERM)
"""


@pytest.mark.heavy
def test_a_signal_to_a_rank_alone_cuts_the_run_short_and_a_retry_does_not_start_afresh():
    result = run(EZPZ, "launch", "-np", 1, "--retries", 2, sys.executable, "-c", SIGNALS_ITSELF)
    assert re.findall(r"^step (\d)", result.stdout, re.MULTILINE) == ["0", "1", "1", "2"]
    assert "after SIGTERM, so it is recorded as cut short" in result.stderr
