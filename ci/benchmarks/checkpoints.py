"""What verifying a checkpoint adds to its load, and how planning one grows with the ranks."""

import contextlib
import gc
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from measure import finish, report, verdict

sys.path.append(str(Path(__file__).parents[2] / "tests"))

WIDTH, DEPTH, VOCABULARY = 1024, 8, 8192
RANKS, ROUNDS = 2, 21
TENSORS, GROWTH_ROUNDS, MANY_RANKS = 1000, 7, 12_288


@contextlib.contextmanager
def with_torchs_reader():
    """Read the data with torch's own reader, and the record and the index without any check."""
    from ezpz.checkpoint_io import earlier_formats, folders, reader

    def read_checkpoint_index(folder: Path) -> folders.CheckpointFiles:
        record = json.loads((folder / ".complete").read_bytes())
        return folders.CheckpointFiles(folder, record, (folder / ".metadata").read_bytes())

    with (
        mock.patch.object(reader, "StoredTensors", earlier_formats.EarlierStoredTensors),
        mock.patch.object(folders, "read_checkpoint_index", read_checkpoint_index),
        mock.patch.multiple(
            folders.CheckpointFiles,
            data_sizes={"": 0},
            checksum_locations={},
            check_sizes=lambda *_: None,
            verify=lambda *_: None,
        ),
    ):
        yield


def without_hashes():
    """Read the data with ezpz's reader, but hash none of it."""
    from ezpz.checkpoint_io import checksums

    return mock.patch.object(checksums, "open_verified", lambda path, *_: path.open("rb"))


def loads() -> dict:
    """Return each load's wall and CPU seconds, with and without the check, which take turns."""
    import torch

    import ezpz
    from ezpz.models.llama import Llama

    rank = ezpz.setup_torch()
    with torch.device("meta"):
        model = Llama(VOCABULARY, WIDTH, DEPTH, heads=16, kv_heads=8)
    model = ezpz.wrap_model(model, dtype="fp32")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(16)[None]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    folder = ezpz.save_checkpoint("verified", model, optimizer, step=1)
    del optimizer

    def load(way: Callable, is_cached: bool, resumes: bool) -> tuple[float, float]:
        optimizer = torch.optim.AdamW(model.parameters()) if resumes else None
        for path in folder.iterdir() if rank == 0 else ():
            with path.open("rb") as file:
                while is_cached and file.read(1 << 20):
                    pass
                if not is_cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with way():
            gc.collect()  # Or a full collection, a fifth of a load, falls on one side by chance.
            ezpz.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            ezpz.load_checkpoint(folder, model, optimizer)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return ezpz.all_reduce(wall, "max"), ezpz.all_reduce(cpu, "sum")

    def pairs(is_cached: bool, resumes: bool, other: Callable = with_torchs_reader) -> list[tuple]:
        ways = contextlib.nullcontext, other
        orders = [ways if round_ % 2 else ways[::-1] for round_ in range(ROUNDS + 1)]
        rounds = [{each: load(each, is_cached, resumes) for each in order} for order in orders]
        return [tuple(seconds[way] for way in ways) for seconds in rounds[1:]]

    return {
        "bytes": sum(path.stat().st_size for path in folder.iterdir()),
        "disk": pairs(is_cached=False, resumes=True),
        "cache": pairs(is_cached=True, resumes=True),
        "weights": pairs(is_cached=False, resumes=False),
        "hashes": pairs(is_cached=True, resumes=True, other=without_hashes),
    }


def many_tensors(how: str) -> float:
    """Return the CPU seconds of a save and a load on the busiest rank, as a median.

    Each rank's shards have the same size in any world, so that only the planning can grow.
    """
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard

    import ezpz

    ezpz.setup_torch()
    size, model = ezpz.get_world_size(), torch.nn.Module()
    mesh = ezpz.init_device_mesh_safe("cpu", (2, size // 2) if how == "hsdp" else (1, size))
    torch.manual_seed(0)
    for number in range(TENSORS):
        tensor = torch.randn(16, 64)
        if how != "ddp":
            tensor = DTensor.from_local(tensor, mesh, [Replicate(), Shard(0)])
        model.register_parameter(f"weight{number}", torch.nn.Parameter(tensor))
    rounds = []
    for step in range(GROWTH_ROUNDS + 1):
        gc.collect()
        started = time.process_time()
        ezpz.save_checkpoint(f"{how}-{size}", model, step=step, keep=1)
        ezpz.load_checkpoint(f"{how}-{size}", model)
        rounds.append(ezpz.all_reduce(time.process_time() - started, "max"))
    return statistics.median(rounds[1:])


def on_ranks(ranks: int, case: str):
    launch = ["ezpz", "launch", "-np", str(ranks), sys.executable, __file__, case]
    env = {**os.environ, "EZPZ_LOG_LEVEL": "WARNING", "OMP_NUM_THREADS": "1"}
    subprocess.run(launch, check=True, env=env)
    return json.loads(Path("checkpoints.json").read_text())


def verifying() -> None:
    found = on_ranks(RANKS, "loads")
    gigabytes = found["bytes"] / 1e9
    for case, what in (
        ("disk", f"Resuming from {gigabytes:.1f} GB, against torch's reader with no check"),
        ("cache", "- From the page cache"),
        ("weights", "- Only its weights, from the disk"),
        ("hashes", "- From the page cache, against ezpz's reader with no check"),
    ):
        wall, cpu = ([(first[i], second[i]) for first, second in found[case]] for i in (0, 1))
        checked, unchecked = map(statistics.median, zip(*wall, strict=True))
        ratio, cpu_ratio = (statistics.median(a / b for a, b in each) for each in (wall, cpu))
        detail = f"{checked:.2f} s against {unchecked:.2f} s, and {cpu_ratio:.2f}x the CPU time"
        if case == "hashes":
            report(what, f"{ratio:.2f}x", detail)
        else:
            verdict(what, detail, ratio, 1.1, "x")


def growth() -> None:
    for how, what in (
        ("fsdp", f"CPU time of a save and a load of {TENSORS:,} sharded tensors, 16 ranks to 2"),
        ("hsdp", "- In two replicas"),
        ("ddp", "- Whole on every rank"),
    ):
        few, many = on_ranks(2, how), on_ranks(16, how)
        verdict(what, f"{many:.2f} s against {few:.2f} s on the busiest rank", many / few, 1.5, "x")


def llama_tensors(rows: tuple, columns: tuple, norms: tuple) -> dict:
    """Return the layouts of a Llama's weights and AdamW's state, given the cuts of each kind."""
    layer = [((8192, 8192), rows), *[((1024, 8192), rows)] * 2, ((8192, 8192), columns)]
    layer += [*[((28672, 8192), rows)] * 2, ((8192, 28672), columns), *[((8192,), norms)] * 2]
    weights = [*[((128256, 8192), rows)] * 2, *layer * 28][: TENSORS // 4]
    layouts = [each for weight in weights for each in (weight, weight, weight, ((), None))]
    return {f"model.layers.{number}.weight": each for number, each in enumerate(layouts)}


def plan_load(folder: Path, rank: int, mesh, tensors: dict) -> tuple[float, int]:
    """Return the CPU seconds in which a rank plans a load, and the bytes of index that it reads."""
    from simulated_checkpoint import shards_of

    from ezpz.checkpoint_io import folders
    from ezpz.checkpoint_io.reader import CheckpointReader

    started = time.process_time()
    files = pickle.loads(pickle.dumps(folders.read_checkpoint_index(folder)))
    files.check_sizes(rank, mesh.size)
    reader = CheckpointReader(files)
    assert len(reader.layouts("model.")) == TENSORS
    shards = shards_of(rank, mesh, tensors)
    boxes = {name: shard.box for name, shard in shards.items() if shard.is_stored}
    read = [files.index.files[writer] for writer, _ in reader.stored.plan_reads(boxes)]
    seconds = time.process_time() - started
    size = sum((folder / name).stat().st_size for name in (".complete", ".metadata"))
    return seconds, size + sum(file.size - file.checksums["offset"] for file in read)


def simulated() -> None:
    import numpy as np
    from simulated_checkpoint import SimulatedSave

    first = ((0, 1),)
    flat = llama_tensors(first, first, first)
    nested = llama_tensors((None, (0, 8), (0, 1)), (None, (0, 1), (1, 1)), (None, (0, 1), None))
    for what, shape, tensors in (
        (f"Planning for {MANY_RANKS:,} simulated ranks under FSDP", (-1,), flat),
        ("The same as 4 replicas, each of 384 x 8 with tensor parallelism", (4, -1, 8), nested),
    ):
        mesh, folder = np.arange(MANY_RANKS).reshape(shape), Path("simulated")
        save = SimulatedSave(folder, mesh, tensors)
        loads = [plan_load(folder, rank, mesh, tensors) for rank in (0, 1000, MANY_RANKS - 1)]
        saving, (loading, size) = max(save.seconds.values()), map(max, zip(*loads, strict=True))
        detail = f"{saving:.2f} s to save and {loading:.2f} s to load, on the busiest rank"
        verdict(what, detail, saving + loading, 5, " s")
        detail = f"the longest message of the save has {save.longest_message / 1e6:.1f} MB"
        verdict("- What one rank reads of the index", detail, size / 1e6, 10, " MB")
        if tensors is flat:
            seconds, size = plan_load(folder, 0, np.arange(2), flat)
            detail = f"with {size / 1e6:.0f} MB of index and block checksums"
            report("- Planning to load it on 2 ranks", f"{seconds:.2f} s", detail)
        shutil.rmtree(folder)


if "RANK" in os.environ:
    result = loads() if sys.argv[1] == "loads" else many_tensors(sys.argv[1])
    if os.environ["RANK"] == "0":
        Path("checkpoints.json").write_text(json.dumps(result))
    sys.exit()

for part in (verifying, growth, simulated):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        part()
finish()
