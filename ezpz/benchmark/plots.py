"""Draws a benchmark's figures: python3 -m ezpz.benchmark.plots FOLDER NAME..."""

import sys
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ezpz.benchmark.report import ExampleMetrics

_COLOR = "#0072B2"
_COLUMNS = 4
_SPEEDS = {"dt": "seconds per step", "tflops": "TFLOPS per rank", "mfu": "MFU (%)"}


def plot_losses(runs: Mapping[str, ExampleMetrics]) -> Figure:
    """Return a figure with each example's loss curve."""
    columns, rows = min(len(runs), _COLUMNS), -(-len(runs) // _COLUMNS)
    figure = Figure(figsize=(3 * columns, 2.4 * rows), layout="constrained")
    for place, (name, run) in enumerate(runs.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="step", ylabel="loss")
        axes.plot(run.series("loss"), color=_COLOR, linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_speeds(runs: Mapping[str, ExampleMetrics]) -> Figure:
    """Return a figure with bars for each example's step time, TFLOPS and MFU."""
    values = {key: [run.median_after_warmup(key) or 0 for run in runs.values()] for key in _SPEEDS}
    # MFU is 0 on a device whose peak is unknown.
    known = {key: bars for key, bars in values.items() if any(bars)}
    figure = Figure(figsize=(3.6 * len(known), 0.9 + 0.35 * len(runs)), layout="constrained")
    for place, (key, bars) in enumerate(known.items(), start=1):
        axes = figure.add_subplot(1, len(known), place, xlabel=_SPEEDS[key])
        axes.bar_label(axes.barh(list(runs), bars, color=_COLOR), fmt="%.3g", padding=2)
        axes.margins(x=0.25)
        axes.locator_params(axis="x", nbins=4)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(folder: Path, names: list[str]) -> None:
    """Save the figures of these examples in the benchmark's folder."""
    runs = {name: ExampleMetrics(folder / name) for name in names}
    (folder / "plots").mkdir(exist_ok=True)
    plot_losses(runs).savefig(folder / "plots/loss.png", dpi=150)
    plot_speeds(runs).savefig(folder / "plots/speed.png", dpi=150)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
