"""Launches an example, and reads what it leaves."""

import json
import math
import statistics
from pathlib import Path

from support import EZPZ, run

PEAK_TFLOPS = 0.5
"""Stands in for a GPU's, so that there is an MFU on a CPU."""

STOPPED_VIT = """
import signal, ezpz
from ezpz.examples import vit
update = ezpz.History.update
def update_and_signal(history, metrics, step):
    if step == 5 and ezpz.get_rank() == ezpz.get_world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
    return update(history, metrics, step=step)
ezpz.History.update = update_and_signal
vit.training.run_example(vit.main)
"""


def example_line(image, name, flags, ranks=2, outdir="out"):
    launch = [EZPZ, "launch", "--image", image, "-np", ranks]
    launch += ["-x", f"EZPZ_PEAK_TFLOPS={PEAK_TFLOPS}"]
    return [*launch, "-m", f"ezpz.examples.{name}", "--outdir", outdir, *flags.split()]


def launch_example(image, name, flags, ranks=2, outdir="out", **options):
    output = run(*example_line(image, name, flags, ranks, outdir), timeout=500, **options).stdout
    results = Results(outdir, output)
    assert results.info["Job"]["ranks"] == ranks and results.info["Job"]["image sha256"]
    results.check_speeds()
    return results


class Results:
    def __init__(self, folder="out", output=""):
        self.folder, self.output = Path(folder), output
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        self.rows = [json.loads(line)["metrics"] for line in lines]
        self.losses = [row["loss"] for row in self.rows]
        self.info = json.loads((self.folder / "run_info.json").read_text())
        self.result = self.info["Result"]

    @property
    def late_loss(self):
        return statistics.mean(self.losses[-10:])

    @property
    def flops(self):
        return [round(row["tflops"] * row["dt"] * 1e12) for row in self.rows]

    def check_speeds(self):
        for row in self.rows:
            assert row["dt"] > 0 and row["tflops"] > 0
            assert math.isclose(row["mfu"], 100 * row["tflops"] / PEAK_TFLOPS)
