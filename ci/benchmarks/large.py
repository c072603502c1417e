"""Large models: the memory of set-up on the meta device, and the stall of a background save."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from measure import finish, verdict

WIDTH, DEPTH, VOCABULARY = 1024, 20, 8192
ROUNDS, STEPS, STEP_SECONDS = 5, 60, 0.05


def make_model():
    from ezpz.models.llama import Llama

    return Llama(VOCABULARY, WIDTH, DEPTH, heads=16, kv_heads=8)


def set_up(how: str) -> dict:
    import torch
    import torch._dynamo  # Any optimizer imports it.

    import ezpz

    ezpz.setup_torch()
    wrap_model = ezpz.wrap_model
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    torch.manual_seed(0)
    with torch.device("cpu" if how == "whole" else "meta"):
        model = make_model()
    weights = {"checkpoint": "start", "safetensors": "start.safetensors"}.get(how)
    model = wrap_model(model, dtype="fp32", weights=weights)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if how == "whole":
        ezpz.save_checkpoint("start", model, step=0)
    with torch.no_grad():
        tokens = torch.arange(17)
        loss = torch.nn.functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
    return {"bytes": ezpz.all_reduce(peak - before, "max"), "loss": loss.item()}


def saves() -> dict:
    """Return the seconds that a loop loses to one save, and how many of those are in the call."""
    import torch

    import ezpz

    ezpz.setup_torch()
    with torch.device("meta"):
        model = make_model()
    model = ezpz.wrap_model(model, dtype="fp32")

    def loop(save: Callable[[], object]) -> tuple[float, float]:
        ezpz.barrier()
        started = time.perf_counter()
        save()
        in_call = time.perf_counter() - started
        for _ in range(STEPS):
            # As on a GPU: the host queues many small operations, and then waits.
            for _ in range(500):
                torch.ones(1).add_(1)
            time.sleep(STEP_SECONDS)
            ezpz.barrier()
        ezpz.wait_for_checkpoint()
        return time.perf_counter() - started, in_call

    rounds = []
    for step in range(ROUNDS + 1):

        def saver(wait: bool, step: int = step) -> Callable[[], object]:
            return lambda: ezpz.save_checkpoint("saves", model, step=step, wait=wait, keep=1)

        plain = loop(saver(True))[1]
        idle, (busy, in_call) = loop(lambda: None)[0], loop(saver(False))
        rounds.append({"plain": plain, "lost": busy - idle, "in_call": in_call})
    return {"rounds": rounds, "bytes": 4 * sum(p.numel() for p in model.parameters())}


def on_ranks(ranks: int, *words: str) -> dict:
    argv = ["ezpz", "launch", "-np", str(ranks), sys.executable, __file__, *words]
    subprocess.run(argv, check=True, env={**os.environ, "EZPZ_LOG_LEVEL": "WARNING"})
    return json.loads(Path("large.json").read_text())


if "RANK" in os.environ:
    result = saves() if sys.argv[1] == "saves" else set_up(sys.argv[1])
    if os.environ["RANK"] == "0":
        Path("large.json").write_text(json.dumps(result))
    sys.exit()

whole = on_ranks(4, "whole")
subprocess.run(["ezpz", "checkpoint", "export", "start", "start.safetensors"], check=True)
for how, what in (
    ("initialised", "Peak memory of set-up on 4 ranks, initialised"),
    ("checkpoint", "- Loaded from a checkpoint"),
    ("safetensors", "- Loaded from safetensors"),
):
    found = on_ranks(4, how)
    assert how == "initialised" or found["loss"] == whole["loss"]
    detail = f"{found['bytes'] / 1e6:,.0f} MB; made whole, {whole['bytes'] / 1e6:,.0f} MB"
    verdict(what, detail, found["bytes"] / whole["bytes"], 0.4, "x")

found = on_ranks(2, "saves")
first, *later = found["rounds"]
plain, lost, in_call = (statistics.median(row[key] for row in later) for key in first)
what = f"Training time lost to a background save of {found['bytes'] / 1e9:.1f} GB"
detail = f"{lost:.2f} s, of which {in_call:.2f} s in the call; a plain save {plain:.2f} s"
verdict(what, detail, lost / plain, 0.3, "x")
detail = f"{first['lost']:.2f} s, of which {first['in_call']:.2f} s in the call"
verdict("- The first, which allocates the copy", detail, first["lost"] / plain, 0.3, "x")
finish()
