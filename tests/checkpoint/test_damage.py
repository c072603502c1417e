"""Damaged files, diverged weights and rollbacks never cost a run its last good checkpoint."""

import errno
import io
import math
import random
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from damage import damage, flip
from ranks import on_ranks
from support import ezpz as cli, heavy
from torch import nn

import ezpz
from ezpz.checkpoint.export import export_weights
from ezpz.checkpoint_io import checksums, folders
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.weights import open_weights

pytestmark = pytest.mark.slow


class Counter:
    def __init__(self):
        self.state = {"count": 0, "large": torch.zeros(20_000)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def everything(model, optimizer, counter):
    tensors = [*model.state_dict().values(), counter.state["large"], torch.get_rng_state()]
    tensors += [state[key] for state in optimizer.state.values() for key in sorted(state)]
    return [local(x).detach().numpy().tobytes() for x in tensors], counter.state["count"]


def damaged_at_random(count):
    rank = ezpz.setup_torch(seed=1)
    checksums.BLOCK_BYTES = 1000  # So that a tensor has several, as a large one does.
    model, counter = ezpz.wrap_model(nn.Linear(100, 100), dtype="fp32"), Counter()
    optimizer = torch.optim.Adam(model.parameters())
    saved = {}
    for step in (1, 2):
        model(torch.randn(3, 100)).square().sum().backward()
        optimizer.step()
        counter.state = {"count": step + rank, "large": torch.randn(20_000)}
        ezpz.save_checkpoint("run", model, optimizer, step=step, counter=counter)
        saved[step] = everything(model, optimizer, counter)

    chance, outcomes, touched = random.Random(1), set(), set()
    for turn in range(count):
        # Every other turn nothing is sound, and the state of step 2 must stay, or be all NaN.
        source = Path("run" if turn % 2 else "run/step-1")
        if not turn % 2:
            assert ezpz.load_checkpoint("run", model, optimizer, counter=counter) == 2
        if rank == 0:
            path, original = damage(Path(f"run/step-{1 + turn % 2}"), chance)
            touched.add(path.name)
        is_nan = False
        if turn % 2:
            assert ezpz.load_checkpoint(source, model, optimizer, counter=counter) == 1
        else:
            with pytest.raises(ezpz.EzpzError, match="step-1 is damaged") as caught:
                ezpz.load_checkpoint(source, model, optimizer, counter=counter)
            outcomes.add(is_nan := "are now NaN" in str(caught.value))
        if is_nan:
            states = [x for state in optimizer.state.values() for x in state.values()]
            assert all(local(x).isnan().all() for x in (*model.parameters(), *states))
        else:
            assert everything(model, optimizer, counter) == saved[2 - turn % 2]
        ezpz.barrier()
        if rank == 0:
            path.write_bytes(original)
    assert outcomes == {True, False}
    return touched


@pytest.mark.parametrize("count", [24, heavy(200)])
def test_checkpoints_damaged_at_random_never_load_as_wrong_values(count, capsys):
    touched, _ = on_ranks(2, damaged_at_random, count, timeout=400)
    assert touched == {".complete", ".metadata", "__0_0.distcp", "__1_0.distcp"}
    assert capsys.readouterr().out.count("using step-1 instead") == count // 2


def save(*steps, model=None, directory="run", **options):
    model = nn.Linear(40, 40) if model is None else model
    for step in steps:
        nn.init.constant_(model.weight, step)
        ezpz.save_checkpoint(directory, model, step=step, **options)
    return model


def names(directory="run"):
    return sorted(path.name for path in Path(directory).iterdir())


def flip_a_weight(step, value=None):
    """Flip a bit in the middle of the values that are `value`, or else the step's number."""
    path = Path(f"run/step-{step}/__0_0.distcp")
    data, values = path.read_bytes(), torch.full((9,), float(value or step)).numpy().tobytes()
    flip(path, 4 * (data.index(values) + data.rindex(values)))


@pytest.mark.parametrize("size", [0, 1, 99, 100, 101, 1000, 1234])
def test_a_hashed_file_gives_its_bytes_from_any_place_and_no_damaged_one(size, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 100)
    monkeypatch.setattr(checksums, "_READ_BYTES", 300)
    chance, path = random.Random(size), Path("data")
    source = io.BytesIO(data := chance.randbytes(size))
    with checksums.ChecksumWriter(path) as writer:
        while piece := source.read(chance.choice([1, 7, 100, 350])):
            writer.write(piece)
    with checksums.open_with_checksums(path, writer.table) as file:
        for _ in range(50):
            start, count = file.seek(chance.randint(0, size)), chance.randint(0, size + 5)
            assert file.read(count) == data[start : start + count]
    for byte in range(path.stat().st_size):
        flip(path, 8 * byte)
        found = b""
        with (
            pytest.raises(checksums.CheckpointDamaged),
            checksums.open_with_checksums(path, writer.table) as file,
        ):
            found = file.read()
        assert data.startswith(found)
        flip(path, 8 * byte)


def test_every_flipped_bit_of_the_record_is_noticed(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1798700000.1234567)  # Its last digit has slack.
    save(1)
    record = Path("run/step-1/.complete")
    for bit in range(8 * record.stat().st_size):
        flip(record, bit)
        with pytest.raises(checksums.CheckpointDamaged):
            folders.read_checkpoint_manifest(record.parent)
        flip(record, bit)


@pytest.mark.parametrize("has_xxhash", [(True, True), (True, False), (False, True)])
def test_every_reader_notices_a_flipped_bit(has_xxhash, monkeypatch):
    hashes = [checksums.xxh3_64 if has else None for has in has_xxhash]
    monkeypatch.setattr(checksums, "xxh3_64", hashes[0])
    model = save(1, 2)
    monkeypatch.setattr(checksums, "xxh3_64", hashes[1])
    flip_a_weight(2)
    assert [row["state"] for row in folders.checkpoint_statuses(Path("run"))] == [
        "complete",
        "unusable",
    ]
    assert ezpz.load_checkpoint("run", model) == 1
    assert ezpz.wrap_model(nn.Linear(40, 40), weights="run").weight.unique().tolist() == [1]
    assert export_weights(Path("run"), Path("w.pt"), None, "model", None)[0].name == "step-1"
    for named in (
        lambda: ezpz.load_checkpoint("run", model, step=2),
        lambda: ezpz.load_checkpoint("run/step-2", model),
        lambda: ezpz.wrap_model(nn.Linear(40, 40), weights="run/step-2"),
        lambda: export_weights(Path("run"), Path("x.pt"), 2, "model", None),
    ):
        with pytest.raises(ezpz.EzpzError, match=r"step-2 is damaged \(__0_0.distcp does not"):
            named()
    flip_a_weight(1)
    with pytest.raises(ezpz.EzpzError, match="so is every earlier step"):
        ezpz.load_checkpoint("run", model)


def test_a_file_of_another_step_is_noticed():
    model = save(1, 2)
    shutil.copy("run/step-1/__0_0.distcp", "run/step-2")
    with pytest.raises(ezpz.EzpzError, match="step-2 is damaged"):
        ezpz.load_checkpoint("run", model, step=2)


def test_a_disk_that_fails_within_a_tensor_counts_as_damage(monkeypatch, caplog):
    model, read = save(1, 2, model=nn.Linear(400, 400)), checksums._VerifyingReader._read_blocks

    def fail(self, first, buffer):
        if "step-2" in str(self._file.name) and len(buffer) > checksums.BLOCK_BYTES:
            raise OSError(errno.EIO, "Input/output error")
        read(self, first, buffer)

    monkeypatch.setattr(checksums._VerifyingReader, "_read_blocks", fail)
    assert ezpz.load_checkpoint("run", model) == model.weight.mean() == 1
    assert "cannot be read: Input/output error" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("as_weights", [False, True])
def test_a_half_loaded_model_cannot_be_trained_or_saved(as_weights, dtype):
    model = save(1, model=nn.Linear(400, 400, dtype=dtype))
    path = Path("run/step-1/__0_0.distcp")
    flip(path, 4 * path.stat().st_size)
    with pytest.raises(ezpz.EzpzError, match=r"step-1 is damaged.*are now NaN"):
        if as_weights:
            open_weights(Path("run")).read_into(model.state_dict())
        else:
            ezpz.load_checkpoint("run", model)
    assert model.weight.isnan().all() and model.bias.isnan().all()
    with pytest.raises(ezpz.EzpzError, match="step 2 was not saved"):
        ezpz.save_checkpoint("run", model, step=2)


def save_with_adam(*steps):
    model = nn.Linear(400, 400)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(400)).sum().backward()
    optimizer.step()
    optimizer.state[model.weight]["exp_avg"].fill_(7)
    return save(*steps, model=model, optimizer=optimizer), optimizer


@pytest.mark.parametrize("has_xxhash", [True, False])
def test_a_load_checks_what_it_uses_and_the_list_checks_all(has_xxhash, monkeypatch):
    monkeypatch.setattr(checksums, "xxh3_64", checksums.xxh3_64 if has_xxhash else None)
    model, optimizer = save_with_adam(1, 2)
    flip_a_weight(2, value=7)
    assert ezpz.load_checkpoint("run", model, optimizer) == model.weight.mean() == 1
    assert optimizer.state[model.weight]["exp_avg"].unique().tolist() == [7]
    assert ezpz.load_checkpoint("run", model) == model.weight.mean() == 2
    assert [row["state"] for row in folders.checkpoint_statuses(Path("run"))] == [
        "complete",
        "unusable",
    ]


def test_a_fallback_does_not_hold_the_optimizers_state_twice(monkeypatch):
    model, _ = save_with_adam(1, 2)
    flip_a_weight(2)
    read_into, attempts = CheckpointReader.read_into, []

    def watch(self, targets):
        if (state := targets.get("optimizer.model.weight/exp_avg")) is not None:
            assert all(earlier() is None for earlier in attempts)
            attempts.append(weakref.ref(state))
        read_into(self, targets)

    monkeypatch.setattr(CheckpointReader, "read_into", watch)
    assert ezpz.load_checkpoint("run", model, torch.optim.Adam(model.parameters())) == 1
    assert len(attempts) == 2


def test_weights_do_not_fall_back_to_another_model():
    save(1, model=nn.Linear(400, 400, bias=False))
    save(2, model=nn.Linear(400, 400))
    flip_a_weight(2)
    with pytest.raises(ezpz.EzpzError, match=r"step-2 is damaged, and .*step-1 has other weights"):
        ezpz.wrap_model(nn.Linear(400, 400), weights="run")


def test_a_quick_list_reads_no_data():
    save(1)
    flip_a_weight(1)
    assert "does not match its checksum" in cli("checkpoint", "list", "run").stdout
    assert "complete" in cli("checkpoint", "list", "run", "--quick").stdout


def reads_own_weights():
    """Only rank 0 reads what is damaged. Without groups the ranks are as pipeline stages."""
    name, found = "second" if ezpz.setup_torch() else "weight", []
    for groups in ([torch.distributed.group.WORLD], []):
        weight = torch.zeros(400, 400)
        open_weights(Path("run"), groups).read_into({name: weight})
        found += weight.unique().tolist()
    return found


def test_ranks_that_read_other_weights_fall_back_together():
    model = nn.Linear(400, 400)
    for step in (1, 2):
        model.second = nn.Parameter(torch.full((400, 400), 10.0 * step))
        save(step, model=model)
    flip_a_weight(2)
    assert on_ranks(2, reads_own_weights) == [[1, 1], [10, 10]]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", ".complete"])
def test_keep_does_not_count_a_broken_checkpoint(file):
    save(1, 2)
    path = Path("run/step-2", file)
    path.write_bytes(bytes(path.stat().st_size - file.endswith("distcp")))
    save(3, keep=2)
    assert names() == ["step-1", "step-2", "step-3"]
    save(4, keep=2)
    assert names() == ["step-3", "step-4"]


def test_a_step_that_a_resume_skipped_is_set_aside():
    model = save(1, 2)
    flip_a_weight(2)
    assert ezpz.load_checkpoint("run", model) == 1
    save(3, model=model, keep=2)
    assert names() == ["abandoned-1", "step-1", "step-3"]


def test_a_copy_without_dot_files_is_an_error():
    model = save(1, 2)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    shutil.copytree("copy/step-2", "best")
    Path("purged/step-2").mkdir(parents=True)
    for directory in ("copy", "copy/step-2", "best", "purged"):
        with pytest.raises(ezpz.EzpzError, match=r"\.complete is missing.*dot files"):
            ezpz.load_checkpoint(directory, model)


@pytest.mark.parametrize("later", [(110, 120, 130), (200, 210), (250, 260), (400, 410)])
def test_a_rollback_holds_and_loses_nothing(later, caplog):
    model = save(100, 200, 300)
    assert ezpz.load_checkpoint("run", model, step=100) == 100
    assert names() == ["step-100", "step-200", "step-300"]
    save(later[0], model=model, keep=2)
    assert names() == ["abandoned-1", "step-100", f"step-{later[0]}"]
    assert "Moved step-200, step-300 to" in caplog.text
    save(*later[1:], model=model, keep=2)
    assert names() == ["abandoned-1", *(f"step-{step}" for step in later[-2:])]
    assert ezpz.load_checkpoint("run", model) == later[-1]
    assert ezpz.load_checkpoint("run/abandoned-1", model) == model.weight.mean() == 300
    rows = folders.checkpoint_statuses(Path("run"))
    assert [row["step"] for row in rows if row["state"] == "abandoned"] == [200, 300]


def test_a_run_that_starts_afresh_is_the_one_to_resume():
    save(100, 200)
    save(150)
    model = save(10)
    assert ezpz.load_checkpoint("run", model) == 10
    assert (names("run/abandoned-1"), names("run/abandoned-2")) == (
        ["step-200"],
        ["step-100", "step-150"],
    )


def test_looking_at_an_old_step_is_no_rollback():
    model = save(1, 2)
    ezpz.load_checkpoint("run", teacher := nn.Linear(40, 40), step=1)
    save(3, model=model)
    save(3, model=teacher, directory="other")
    assert names() == ["step-1", "step-2", "step-3"]


def test_what_else_has_a_steps_name_is_not_deleted():
    Path("run/step-1").mkdir(parents=True)
    Path("run/step-1/sample.txt").write_text("mine")
    save(1, 2, keep=1)
    assert Path("run/abandoned-1/step-1/sample.txt").read_text() == "mine"


def test_a_kill_while_a_step_is_replaced_leaves_it_loadable():
    model = save(1)
    Path("run/step-1").rename("run/step-1.old")
    assert ezpz.load_checkpoint("run", model) == 1


def test_a_diverged_run_ends_and_keeps_its_good_checkpoints():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ezpz.EzpzError, match="step 6 was not saved"):
        for step in range(1, 17):
            (model(torch.ones(2)).sum() * (math.nan if step == 5 else 1)).backward()
            optimizer.step()
            if step % 2 == 0:
                ezpz.save_checkpoint("run", model, optimizer, step=step, keep=2, wait=False)
    assert names() == ["step-2", "step-4"]


def one_rank_diverges():
    rank = ezpz.setup_torch()
    model = ezpz.wrap_model(nn.Linear(4, 4), dtype="fp32")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    ezpz.save_checkpoint("run", model, optimizer, step=1)
    state = optimizer.state[model.weight]["exp_avg_sq"]
    for tensor, name in ((state, "model.weight/exp_avg_sq"), (model.bias, "model.bias")):
        for value, wait in ((math.nan, True), (math.inf, False), (-math.inf, True)):
            if rank == 1:
                local(tensor.detach()).view(-1)[-1] = value
            with pytest.raises(ezpz.EzpzError, match=f"step 2 was not saved.*{name}"):
                ezpz.save_checkpoint("run", model, optimizer, step=2, keep=1, wait=wait)


def test_one_value_on_one_rank_stops_every_rank():
    on_ranks(2, one_rank_diverges)
    assert names() == ["step-1"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.float8_e5m2])
def test_a_mask_may_be_infinite_and_anything_else_can_be_allowed(dtype):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([0, -math.inf]).to(dtype))
    model.frozen = nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)
    save(1, model=model)
    model.mask = torch.tensor([math.nan, -math.inf]).to(dtype)
    with pytest.raises(ezpz.EzpzError, match=r"allow_nonfinite='model\.mask'"):
        save(2, model=model)
    save(2, model=model, allow_nonfinite="model.m*")
    assert names() == ["step-1", "step-2"]
