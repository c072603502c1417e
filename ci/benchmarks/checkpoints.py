"""What verifying a checkpoint adds to its load, from the disk and from the page cache."""

import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from measure import finish, verdict

WIDTH, DEPTH, VOCABULARY = 1024, 8, 8192
RANKS, ROUNDS = 2, 21


@contextlib.contextmanager
def without_check():
    """Read the data as torch does, and the record and the index without looking at them."""
    from torch.distributed.checkpoint.filesystem import FileSystem

    from ezpz.checkpoint_io import folders, reader

    def read_checkpoint_manifest(folder: Path) -> folders.CheckpointFiles:
        record = json.loads((folder / ".complete").read_bytes())
        return folders.CheckpointFiles(folder, record, (folder / ".metadata").read_bytes())

    with (
        mock.patch.object(reader, "VerifyingFileSystem", lambda _: FileSystem()),
        mock.patch.object(folders, "read_checkpoint_manifest", read_checkpoint_manifest),
        mock.patch.object(folders.CheckpointFiles, "verify", lambda *_: None),
    ):
        yield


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

    def load(is_checked: bool, is_cached: bool, resumes: bool) -> tuple[float, float]:
        optimizer = torch.optim.AdamW(model.parameters()) if resumes else None
        for path in folder.iterdir() if rank == 0 else ():
            with path.open("rb") as file:
                while is_cached and file.read(1 << 20):
                    pass
                if not is_cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with contextlib.nullcontext() if is_checked else without_check():
            gc.collect()  # Or a full collection, a fifth of a load, falls on one side by chance.
            ezpz.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            ezpz.load_checkpoint(folder, model, optimizer)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return ezpz.all_reduce(wall, "max"), ezpz.all_reduce(cpu, "sum")

    def pairs(is_cached: bool, resumes: bool) -> list[tuple]:
        orders = [(True, False) if round_ % 2 else (False, True) for round_ in range(ROUNDS + 1)]
        rounds = [{each: load(each, is_cached, resumes) for each in order} for order in orders]
        return [(seconds[True], seconds[False]) for seconds in rounds[1:]]

    return {
        "bytes": sum(path.stat().st_size for path in folder.iterdir()),
        "disk": pairs(is_cached=False, resumes=True),
        "cache": pairs(is_cached=True, resumes=True),
        "weights": pairs(is_cached=False, resumes=False),
    }


if "RANK" in os.environ:
    result = loads()
    if os.environ["RANK"] == "0":
        Path("checkpoints.json").write_text(json.dumps(result))
    sys.exit()

launch = ["ezpz", "launch", "-np", str(RANKS), sys.executable, __file__]
subprocess.run(launch, check=True, env={**os.environ, "EZPZ_LOG_LEVEL": "WARNING"})
found = json.loads(Path("checkpoints.json").read_text())
for case, what in (
    ("disk", f"Resuming from {found['bytes'] / 1e9:.1f} GB, with the check against without"),
    ("cache", "- From the page cache"),
    ("weights", "- Only its weights, from the disk"),
):
    wall, cpu = ([(first[i], second[i]) for first, second in found[case]] for i in (0, 1))
    checked, unchecked = map(statistics.median, zip(*wall, strict=True))
    ratio, cpu_ratio = (statistics.median(a / b for a, b in each) for each in (wall, cpu))
    detail = f"{checked:.2f} s against {unchecked:.2f} s, and {cpu_ratio:.2f}x the CPU time"
    verdict(what, detail, ratio, 1.1, "x")
finish()
