"""What verifying a checkpoint adds to its load, from the disk and from the page cache."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import finish, report, verdict

WIDTH, DEPTH, VOCABULARY = 1024, 8, 8192
RANKS, ROUNDS = 2, 9


def loads() -> dict:
    """Return the seconds of each load, with and without the check. The two take turns."""
    import torch

    import ezpz
    from ezpz.checkpoint.folders import Checkpoint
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
    verify = Checkpoint.verify

    def load(is_checked: bool, is_cached: bool, resumes: bool) -> float:
        Checkpoint.verify = verify if is_checked else lambda *_: None
        optimizer = torch.optim.AdamW(model.parameters()) if resumes else None
        for path in folder.iterdir() if rank == 0 else ():
            with path.open("rb") as file:
                while is_cached and file.read(1 << 20):
                    pass
                if not is_cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ezpz.barrier()
        started = time.perf_counter()
        ezpz.load_checkpoint(folder, model, optimizer)
        return ezpz.all_reduce(time.perf_counter() - started, "max")

    def pairs(is_cached: bool, resumes: bool) -> list[tuple[float, float]]:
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
    ("weights", "- Only its weights, though all of it is checked"),
):
    checked, unchecked = map(statistics.median, zip(*found[case], strict=True))
    ratio = statistics.median(first / second for first, second in found[case])
    detail = f"{checked:.2f} s against {unchecked:.2f} s"
    if case == "weights":
        report(what, f"{ratio:.2f}x", detail)
    else:
        verdict(what, detail, ratio, 1.1, "x")
finish()
