"""Compares several runs: their curves, their throughput, and what differs in their setup."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.history import journal_lines
from ezpz.history.curves import MetricCurve, make_metric_curves
from ezpz.history.dataset import datasets_by_group
from ezpz.history.figures import ComparisonStyle, save_comparison_figure
from ezpz.history.markdown import describe_divergence, escape_markdown, markdown_table
from ezpz.history.run_info import read_run_info
from ezpz.log import get_logger
from ezpz.output_paths import deduplicate_name, safe_file_name
from ezpz.utils.conversion import flatten_dict
from ezpz.utils.formatting import is_step_counter

logger = get_logger(__name__)

_SPEED = re.compile(r"(.*[/_])?(tflops|mfu|tps|throughput|\w+_per_s(ec(ond)?)?)")
_MOST_FIGURES = 100
_FROM_JOB = ("image sha256", "command", "ranks", "ranks per node", "machine", "device")


class ComparedRun(NamedTuple):
    """One of the runs that `ezpz report` compares."""

    label: str
    journal: Path
    launch: Mapping[str, str]  # What its record says of the image, the code and the command.


def compare_runs(
    runs: Sequence[ComparedRun],
    folder: Path,
    warmup: float,
    style: ComparisonStyle | None,
    chosen: Sequence[str],
) -> Path:
    """Compare runs in `comparison.md`; return its path. With `style`, plot `chosen` metrics."""
    curves_by_run = [_read_curves(run.journal, warmup) for run in runs]
    metrics: dict[str, dict[int, MetricCurve]] = {}  # Each metric's curves, by the run's number.
    for number, own in enumerate(curves_by_run):
        for curve in own:
            metrics.setdefault(curve.full_name, {})[number] = curve
    for name in chosen:
        if name not in metrics:
            raise EzpzError(f"no run has the metric {name}; {did_you_mean(name, list(metrics))}")
    folder.mkdir(parents=True, exist_ok=True)
    header = ["", *(escape_markdown(run.label) for run in runs)]

    def row(name: str, summarize: Callable[[MetricCurve], str]) -> list[str]:
        curves = metrics[name]
        return [name, *(summarize(curves[n]) if n in curves else "" for n in range(len(runs)))]

    lines = ["# Comparison", ""]
    for run, own in zip(runs, curves_by_run, strict=True):
        if diverged := describe_divergence(own):
            logger.warning("%s diverged: %s.", run.label, diverged)
            label = escape_markdown(run.label)
            lines += [f"**Diverged, {label}:** {escape_markdown(diverged)}.", ""]
    lines += markdown_table(["Run", "Metrics"], ([run.label, run.journal] for run in runs))
    lines += ["", "## What differs", ""]
    if differences := list(_differences([_facts(run) for run in runs])):
        lines += markdown_table(header, differences)
    else:
        lines.append("Nothing that was recorded of the image, the code or the arguments.")
    speeds = [["seconds per step", *(_seconds_per_step(run.journal) for run in runs)]]
    speeds += (row(name, _median) for name in metrics if _SPEED.fullmatch(name))
    lines += ["", "## Throughput", "", "Medians.", "", *markdown_table(header, speeds)]
    last = (row(name, _last_value_format(curves.values())) for name, curves in metrics.items())
    lines += ["", "## Last values", "", *markdown_table(header, last), ""]
    if style:
        taken: set[str] = set()
        for name in chosen or list(metrics)[:_MOST_FIGURES]:
            stem, title = deduplicate_name(safe_file_name(name), taken), escape_markdown(name)
            labelled = {n: (runs[n].label, curve) for n, curve in metrics[name].items()}
            save_comparison_figure(name, labelled, folder / "figures" / stem, style)
            lines += [f"## {title}", "", f"![{title}](figures/{quote(stem)}.svg)", ""]
    report = folder / "comparison.md"
    report.write_text("\n".join(lines), encoding="utf-8")
    return report


def default_run_labels(sources: Sequence[str]) -> list[str]:
    """Return the runs' paths without the leading folders that all have in common."""
    paths = [Path(source).parts for source in sources]
    while len(paths) > 1 and len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 1:
        paths = [path[1:] for path in paths]
    return [str(Path(*path)) for path in paths]


def _read_curves(journal: Path, warmup: float) -> list[MetricCurve]:
    curves = make_metric_curves(
        datasets_by_group(journal_lines.read_metrics_table(journal), warmup), None
    )
    return [curve for curve in curves if curve.is_plottable and not is_step_counter(curve.label)]


def _median(curve: MetricCurve) -> str:
    finite = curve.central[np.isfinite(curve.central)]
    return f"{np.median(finite):.6g}" if len(finite) else "nan"


def _last_value_format(curves: Iterable[MetricCurve]) -> Callable[[MetricCurve], str]:
    """Return a function that shows a last value, with its step if the runs' ends differ."""

    def end(curve: MetricCurve) -> str:
        return curve.format_x_position(int(np.flatnonzero(curve.present)[-1]))

    if len(set(map(end, curves))) == 1:
        return MetricCurve.describe_last
    return lambda curve: curve.describe_last() + ("" if curve.has_diverged else f" at {end(curve)}")


def _seconds_per_step(journal: Path) -> str:
    """Return the median, which leaves out the waits between jobs."""
    starts: list[tuple[float, float]] = []  # Each step, and when it was first logged.
    for record in journal_lines.read_metrics_records(journal):
        position = journal_lines.training_step_of_record(record)
        if position and "timestamp" in record and not (starts and starts[-1][0] == position[-1]):
            starts.append((position[-1], record["timestamp"]))
    paces = [(t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in itertools.pairwise(starts) if s1 > s0]
    return f"{np.median(paces):.4g}" if paces else ""


def _facts(source: ComparedRun) -> dict[str, str]:
    info = read_run_info(source.journal)
    facts = {name: value for name, value in info.get("Job", {}).items() if name in _FROM_JOB}
    facts |= info.get("Software", {}) | dict(source.launch)
    facts |= flatten_dict({"config": info.get("Configuration", {})}, ".")
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in facts.items()}


def _differences(facts: Sequence[Mapping[str, str]]) -> Iterator[list[str]]:
    for name in dict.fromkeys(name for own in facts for name in own):
        values = [own.get(name, "(not recorded)") for own in facts]
        if len(set(values)) > 1:
            yield [name, *values]
