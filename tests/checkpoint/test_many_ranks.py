"""A checkpoint's plan and index do not grow with the ranks, and still find every value."""

import itertools
import os
import pickletools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from simulated_checkpoint import SimulatedSave, shards_of
from support import heavy
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.two_tensor import TwoTensor

import ezpz
from ezpz.checkpoint import planning
from ezpz.checkpoint_io import checksums, folders
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.shards import describe_shards
from ezpz.checkpoint_io.tiling import Tiling

pytestmark = pytest.mark.slow

# On a mesh of replicas, FSDP and tensor parallelism over 2 ranks.
TENSORS = {
    "strided": ((21, 3), (None, (0, 2), (0, 1))),
    "both ways": ((7, 5), (None, (0, 1), (1, 1))),
    "nested": ((2, 11, 2), ((1, 1), (1, 1), None)),
    "mostly empty": ((1, 4), (None, (0, 1), None)),
    "empty": ((0, 4), (None, (0, 1), (1, 1))),
    "replicated": ((3,), (None, None, None)),
    "plain": ((2, 2), None),
    "scalar": ((), None),
}


def whole(name):
    shape, _ = TENSORS[name]
    return torch.arange(float(np.prod(shape))).reshape(shape) + 1000 * list(TENSORS).index(name)


def open_reader(folder):
    return CheckpointReader(folders.read_checkpoint_manifest(Path(folder)))


def test_shards_are_those_of_torch_chunk_and_a_region_finds_its_own():
    chance = random.Random(0)
    for _ in range(200):
        size, counts = chance.randint(1, 30), chance.choices(range(1, 6), k=chance.randint(0, 3))
        parts = [torch.arange(size)]
        for count in counts:
            padding = [torch.arange(0)] * count
            parts = [x for part in parts for x in [*part.chunk(count), *padding][:count]]
        tiling = Tiling((size,), (tuple(counts),))
        assert [list(tiling.box(n)[0]) for n in range(len(parts))] == [x.tolist() for x in parts]
        start = chance.randrange(size)
        wanted = range(start, chance.randint(start + 1, size))
        assert list(tiling.overlapping((wanted,))) == [
            (n, tiling.box(n)) for n, part in enumerate(parts) if set(part.tolist()) & set(wanted)
        ]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_ezpz_and_torch_read_what_many_ranks_saved_and_a_replica_costs_only_its_difference(
    is_shuffled,
):
    ranks = np.random.default_rng(0).permutation(18) if is_shuffled else np.arange(18)
    mesh = ranks.reshape(3, 3, 2)
    odd = int(mesh[np.argmax(mesh.min((1, 2))), 1, 1])  # It is not in the replica that is stored.

    def values(rank, name):
        return whole(name) + (rank == odd and name == "both ways")

    save = SimulatedSave(Path("run"), mesh, TENSORS, values)
    assert save.plan.per_rank == ["both ways"]
    expected = {name: whole(name) for name in TENSORS}
    expected[f"rank-{odd}.both ways"] = whole("both ways")[3:6, 3:] + 1
    dcp_to_torch_save("run", "all.pt")
    for found in (torch.load("all.pt"), open_reader("run").read(expected)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    words = pickletools.genops(Path("run/.metadata").read_bytes())
    assert not [word for _, word, _ in words if "ezpz" in str(word)]


def test_replicas_that_swap_their_shards_differ():
    def values(rank, name):
        return torch.tensor([1.0, 2.0] if rank < 2 else [2.0, 1.0])

    tensors = {"weight": ((2,), (None, (0, 1)))}
    save = SimulatedSave(Path("run"), np.arange(4).reshape(2, 2), tensors, values)
    assert save.plan.per_rank == ["weight"]


def test_the_index_and_the_messages_grow_with_the_ranks_plus_the_tensors():
    def sizes(ranks, count):
        layout = (4096, 8), (None, (0, 2), (0, 1))
        tensors = dict.fromkeys((f"weight{number}" for number in range(count)), layout)
        folder = Path(f"{ranks}-{count}")
        save = SimulatedSave(folder, np.arange(ranks).reshape(2, -1, 2), tensors)
        files = [(folder / name).stat().st_size for name in (".metadata", ".complete")]
        assert [rank for rank, _ in plan(folder, tensors, ranks)] == [0]
        return np.array([*files, save.longest_message])

    def plan(folder, tensors, ranks):
        shards = shards_of(ranks // 2, np.arange(ranks).reshape(2, -1, 2), tensors)
        return open_reader(folder).stored.plan_reads({k: x.box for k, x in shards.items()})

    few, many = (sizes(ranks, 100) - sizes(ranks, 50) for ranks in (8, 64))
    # These are the bytes that 50 more tensors add.
    assert few[0] > 0 and (many <= 1.2 * few + 10).all()


def test_the_list_of_pieces_is_bounded_and_keeps_those_that_are_shared(monkeypatch):
    monkeypatch.setattr(planning, "_MOST_PIECES", 3)
    planners = [planning.RankPlanner(rank, 8, {}, {}) for rank in range(8)]
    summaries = [x.summarise((), {}, [f"own {n}", f"of {n // 4}"]) for n, x in enumerate(planners)]
    while len(summaries) > 1:
        summaries = [a.merge(b) for a, b in zip(summaries[::2], summaries[1::2], strict=True)]
    assert len(summaries[0].pieces) == 3
    shared = planners[0].decide(summaries[0]).shared_pieces
    assert {name: owner[:2] for name, owner in shared.items()} == {"of 0": (0, 1), "of 1": (4, 1)}


def test_any_memory_layout_is_saved_and_loaded():
    def module(values):
        model, wide = nn.Module(), torch.complex(values, -values)
        views = values.clone().T, values.clone()[:, ::2], values.clone()[1:], wide.conj()
        for number, view in enumerate(views):
            model.register_buffer(f"view{number}", view)
        return model

    ezpz.save_checkpoint("run", saved := module(torch.rand(3, 4)), step=1)
    ezpz.load_checkpoint("run", loaded := module(torch.zeros(3, 4)))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    loaded.view2.resize_(100)  # Loading has not frozen its storage.


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    return model


def test_a_weight_that_is_a_tensor_subclass_is_stored_whole():
    def module(value):
        return holding(a=TwoTensor(torch.full((3,), value), torch.full((3,), -value)))

    ezpz.save_checkpoint("run", module(1.0), step=1, wait=False)
    with torch.serialization.safe_globals([TwoTensor]):
        ezpz.load_checkpoint("run", loaded := module(0.0))
    assert (loaded.a.a.tolist(), loaded.a.b.tolist()) == ([1] * 3, [-1] * 3)


@pytest.mark.parametrize("shares", [1, 3, 4, 11])
def test_any_number_of_ranks_verify_each_wanted_shard_once(shares, monkeypatch):
    SimulatedSave(Path("run"), np.arange(4).reshape(1, 2, 2), TENSORS, lambda _, name: whole(name))
    stored, verified = open_reader("run").stored, []

    def note(_, ranges):
        verified.extend((name, span.start) for name, spans in ranges.items() for span in spans)

    monkeypatch.setattr(folders.CheckpointFiles, "verify", note)
    for share in range(shares):
        stored.verify(lambda key: key != "plain", share, shares)
    places = dcp.FileSystemReader("run").read_metadata().storage_data
    assert sorted(verified) == sorted(
        (place.relative_path, place.offset) for key, place in places.items() if key.fqn != "plain"
    )


def spreads_replicated_state():
    model = holding(**{name: torch.full((1 << 18,), float(n)) for n, name in enumerate("abcd")})
    folder = ezpz.save_checkpoint("spread", model, step=1)
    assert [path.stat().st_size >> 20 for path in folder.glob("*.distcp")] == [2, 2]
    model.b.zero_()
    ezpz.load_checkpoint("spread", model)
    assert [tensor.unique().item() for tensor in model.buffers()] == [0, 1, 2, 3]


def reads_only_its_rows(rank, mesh):
    values, read, sizes = torch.arange(2.0**20), checksums._VerifyingReader._read_blocks, []
    ezpz.save_checkpoint("rows", holding(a=values), step=1)
    checksums._VerifyingReader._read_blocks = lambda *x: sizes.append(len(x[-1])) or read(*x)
    model = holding(a=distribute_tensor(torch.zeros_like(values), mesh, [Shard(0)]))
    ezpz.load_checkpoint("rows", model)
    assert torch.equal(model.a.to_local(), values.chunk(2)[rank])
    assert 0.5 <= sum(sizes) / values.nbytes < 0.6


def shares_the_files_checks(rank):
    model, check, checked = holding(a=torch.ones(1)), folders.check_file_size, set()
    folders.check_file_size = lambda path, size: checked.add(path.name) or check(path, size)
    for step in (1, 2, 3):
        ezpz.save_checkpoint("kept", model, step=step, keep=2)
        if step == 2 and rank == 0:
            os.truncate("kept/step-2/__1_0.distcp", 10)
    assert list(folders.checkpoint_dirs_by_step(Path("kept"))) == [3, 2, 1]
    ezpz.save_checkpoint("kept", model, step=4, keep=2)
    assert sorted(path.name for path in Path("kept").iterdir()) == ["step-3", "step-4"]
    assert ezpz.load_checkpoint("kept", model) == 4
    assert checked - {".metadata"} == {f"__{rank}_0.distcp"}


def keeps_the_terms_of_a_sum(mesh):
    def model(value, placement):
        return holding(a=DTensor.from_local(torch.full((2,), value), mesh, [placement]))

    ezpz.save_checkpoint("partial", model(1.0, Partial()), step=1)
    ezpz.load_checkpoint("partial", loaded := model(0.0, Partial()))
    assert loaded.a.full_tensor().tolist() == [2, 2]
    with pytest.raises(ezpz.EzpzError, match="cannot be split anew"):
        ezpz.load_checkpoint("partial", model(0.0, Replicate()))
    ezpz.save_checkpoint("whole", model(1.0, Replicate()), step=1)
    with pytest.raises(ezpz.EzpzError, match="is a partial DTensor here"):
        ezpz.load_checkpoint("whole", loaded)


def refuses_shards_that_make_no_whole(rank, mesh):
    local = torch.ones(1 + 2 * rank)
    shard = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    for tensors, message in (
        ({"a": DTensor.from_local(local, mesh, [Shard(0)])}, "disagree on its shape"),
        (
            {"a": DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))},
            r"is \(1,\), but its placements make it \(2,\)",
        ),
        ({"a": shard} if rank else {}, "only some ranks of its mesh have model.a"),
    ):
        with pytest.raises(ezpz.EzpzError, match=message):
            ezpz.save_checkpoint("refused", holding(b=torch.ones(1), **tensors), step=1)
    assert not list(Path("refused").glob("step-*"))


def on_two_ranks():
    rank = ezpz.setup_torch()
    mesh = ezpz.init_device_mesh_safe("cpu", (2,))
    spreads_replicated_state()
    reads_only_its_rows(rank, mesh)
    shares_the_files_checks(rank)
    keeps_the_terms_of_a_sum(mesh)
    refuses_shards_that_make_no_whole(rank, mesh)


def test_real_ranks_share_the_work_and_refuse_what_would_not_load():
    on_ranks(2, on_two_ranks)


def uneven(seed, shape=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 3), nn.Linear(3, 1))
    if shape:
        mesh = ezpz.init_device_mesh_safe("cpu", shape, mesh_dim_names=("copy", "dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["copy", "dp"])
    return model


def splits_anew(shapes):
    rank = ezpz.setup_torch()
    for number, shape in enumerate(shapes):
        ezpz.save_checkpoint("run", model := uneven(0, shape), step=number)
        assert model[0].weight.device_mesh.ndim == 3
        if shape[2] == 2:  # The simulation describes a rank's shards as real DTensors do.
            layout = {"a": ((10, 5), TENSORS["strided"][1])}
            simulated = shards_of(rank, np.arange(4).reshape(shape), layout)
            assert describe_shards({"a": model.state_dict()["0.weight"]}, rank) == simulated
    for step, shape in itertools.product(range(len(shapes)), shapes):
        ezpz.load_checkpoint("run", ours := uneven(1, shape), step=step)
        theirs = {f"model.{name}": x for name, x in uneven(1, shape).state_dict().items()}
        dcp.load(theirs, checkpoint_id=f"run/step-{step}")
        # Shards are compared, since torch 2.9 gathers uneven strided ones in the wrong order.
        expected = [x.to_local() for x in uneven(0, shape).state_dict().values()]
        for found in (ours.state_dict(), theirs):
            found = [x.to_local() for x in found.values()]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shapes", [heavy([(1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 4, 1)])])
def test_uneven_shards_of_any_mesh_load_on_any_other_with_ezpz_or_torch(shapes):
    on_ranks(4, splits_anew, shapes)
    ezpz.load_checkpoint("run", model := uneven(1), step=0)
    torch.testing.assert_close(model.state_dict(), uneven(0).state_dict(), rtol=0, atol=0)
