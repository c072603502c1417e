"""Reads the examples' results, and writes a benchmark's timings.csv and report.md."""

import contextlib
import csv
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.text import InputError, open_text, parse_json, read_json, read_lines

_WARMUP_FRACTION = 0.1


class ExampleRun(NamedTuple):
    """The exit code and wall time of one example training script in `ezpz benchmark`."""

    name: str
    exit_code: int
    wall_seconds: float


class ExampleMetrics:
    """The metrics and `run_info.json` that a benchmarked example script left in its folder."""

    def __init__(self, folder: Path) -> None:
        self._rows: list[dict[str, Any]] = []
        self.info: dict[str, Any] = {}
        # A run that failed may have left no file, or half a line.
        with contextlib.suppress(InputError), open_text(file := folder / "metrics.jsonl") as stream:
            for line in read_lines(stream, file):
                self._rows.append(parse_json(line, file)["metrics"])
        with contextlib.suppress(InputError):
            self.info = read_json(folder / "run_info.json")

    def series(self, key: str) -> list[float]:
        """Return a metric's value at each step, averaged over the ranks."""
        return [row.get(f"{key}/mean", row[key]) for row in self._rows if key in row]

    def median_after_warmup(self, key: str) -> float | None:
        """Return a metric's median over the steps, without the first tenth, which is warm-up."""
        values = self.series(key)
        return statistics.median(values[int(len(values) * _WARMUP_FRACTION) :]) if values else None


_COLUMNS = (
    *("Example", "Status", "Wall (s)", "Steps", "First loss", "Last loss", "Step (s)", "TFLOPS"),
    *("MFU (%)", "Result"),
)
_EXPLANATION = (
    "Losses are means over the ranks. Step time, TFLOPS and MFU are one rank's: medians, without "
    "the first tenth of the steps. MFU is 0 where the device's peak is unknown, as on a CPU. Wall "
    "time includes start-up and plots."
)


def write_timings(folder: Path, runs: Sequence[ExampleRun]) -> None:
    """Write timings.csv, with each example's exit code and wall time."""
    with (folder / "timings.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([ExampleRun._fields, *runs])


def write_report(
    folder: Path, runs: Sequence[ExampleRun], skipped: Mapping[str, str], env: Mapping[str, Any]
) -> Path:
    """Write report.md, with a table of the examples and the plots, and return its path."""
    measured = {run.name: ExampleMetrics(folder / run.name) for run in runs}
    rows = [_row(run, measured[run.name]) for run in runs]
    devices = {m.info["Job"]["device"] for m in measured.values() if m.info}
    facts = {**env, "device": ", ".join(sorted(devices))}
    parts = ["# ezpz benchmark", _table(_COLUMNS, rows), _EXPLANATION]
    parts += [f"`{name}` was skipped: {reason}." for name, reason in skipped.items()]
    parts += [f"![{png.stem}](plots/{png.name})" for png in sorted(folder.glob("plots/*.png"))]
    shown = [(name, _text(value)) for name, value in facts.items() if value and name != "format"]
    parts += ["## Environment", _table(("Name", "Value"), shown)]
    (report := folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return report


def _row(run: ExampleRun, measured: ExampleMetrics) -> list[str]:
    losses = measured.series("loss")
    name = f"[{run.name}]({run.name}/report.md)" if measured.info else run.name
    status = f"failed with {run.exit_code}" if run.exit_code else "ok"
    ends = (losses[0], losses[-1]) if losses else (None, None)
    values = (len(losses), *ends, *map(measured.median_after_warmup, ("dt", "tflops", "mfu")))
    cells = [name, f"[{status}]({run.name}.log)", f"{run.wall_seconds:.1f}", *map(_text, values)]
    return [*cells, _text(measured.info.get("Result"))]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={_text(part)}" for name, part in value.items())
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
