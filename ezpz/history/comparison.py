"""Several runs side by side: their curves, their throughput, and what differs between them."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.history import journal_lines
from ezpz.history.curves import MetricCurve, curves_from_dataset
from ezpz.history.dataset import make_datasets
from ezpz.history.figures import ComparisonStyle, save_comparison_figure
from ezpz.history.markdown import (
    ReportSection,
    describe_divergence,
    escape_markdown,
    markdown_table,
)
from ezpz.history.results import read_run_info
from ezpz.log import get_logger
from ezpz.output_paths import claim_unique_name, safe_file_name
from ezpz.utils.conversion import flatten_dict
from ezpz.utils.formatting import is_counter

logger = get_logger(__name__)

_SPEED = re.compile(r"(.*[/_])?(tflops|mfu|tps|throughput|\w+_per_s(ec(ond)?)?)")
_MOST_FIGURES = 100
_FROM_JOB = ("image sha256", "command", "ranks", "ranks per node", "machine", "device")


class ComparedRun(NamedTuple):
    label: str
    journal: Path
    launch: Mapping[str, str]
    """What its record says of the image, the code and the command."""


def write_comparison(
    sources: Sequence[ComparedRun],
    folder: Path,
    warmup: float,
    look: ComparisonStyle | None,
    chosen: Sequence[str],
) -> Path:
    """Return the report. Without a `look`, nothing is drawn."""
    labels = [source.label for source in sources]
    curves = [_curves(source.journal, warmup) for source in sources]
    metrics = list(dict.fromkeys(name for own in curves for name in own))
    for name in chosen:
        if name not in metrics:
            raise EzpzError(f"no run has the metric {name}; {did_you_mean(name, metrics)}")
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["# Comparison", ""]
    for label, own in zip(labels, curves, strict=True):
        if diverged := describe_divergence(own.values()):
            logger.warning("%s diverged: %s.", label, diverged)
            lines += [f"**Diverged, {escape_markdown(label)}:** {escape_markdown(diverged)}.", ""]
    lines += markdown_table(["Run", "Metrics"], ([s.label, s.journal] for s in sources))
    lines += ["", "## What differs", ""]
    if differences := list(_differences([_facts(source) for source in sources])):
        lines += markdown_table(["", *map(escape_markdown, labels)], differences)
    else:
        lines.append("Nothing that was recorded of the image, the code or the arguments.")
    speeds = [["seconds per step", *(_seconds_per_step(source.journal) for source in sources)]]
    speeds += (_row(name, curves, _median) for name in metrics if _SPEED.fullmatch(name))
    lines += [
        "",
        "## Throughput",
        "",
        "Medians.",
        "",
        *markdown_table(["", *map(escape_markdown, labels)], speeds),
    ]
    last = (_row(name, curves, _last(name, curves)) for name in metrics)
    lines += [
        "",
        "## Last values",
        "",
        *markdown_table(["", *map(escape_markdown, labels)], last),
        "",
    ]
    taken: set[str] = set()
    for name in (chosen or metrics[:_MOST_FIGURES]) if look else ():
        stem = claim_unique_name(safe_file_name(name), taken)
        drawn = {n: (labels[n], own[name].curve) for n, own in enumerate(curves) if name in own}
        assert look
        save_comparison_figure(name, drawn, folder / "figures" / stem, look)
        lines += [
            f"## {escape_markdown(name)}",
            "",
            f"![{escape_markdown(name)}](figures/{quote(stem)}.svg)",
            "",
        ]
    (report := folder / "comparison.md").write_text("\n".join(lines), encoding="utf-8")
    return report


def _curves(journal: Path, warmup: float) -> dict[str, ReportSection]:
    if not len(rows := journal_lines.read_metrics_table(journal)):
        raise EzpzError(f"{journal} holds no metrics; name the .jsonl file that History wrote")
    sections = (
        ReportSection(group, curve)
        for group, dataset in make_datasets(rows, warmup).items()
        for curve in curves_from_dataset(dataset, None)
        if curve.is_plottable and not is_counter(curve.label)
    )
    return {section.title: section for section in sections}


def _row(
    name: str, curves: Sequence[Mapping[str, ReportSection]], summary: Callable[[MetricCurve], str]
) -> list[str]:
    return [name, *(summary(own[name].curve) if name in own else "" for own in curves)]


def _median(curve: MetricCurve) -> str:
    finite = curve.central[np.isfinite(curve.central)]
    return f"{np.median(finite):.6g}" if len(finite) else "nan"


def _last(name: str, curves: Sequence[Mapping[str, ReportSection]]) -> Callable[[MetricCurve], str]:
    """If the runs' last values are from different steps, each is shown with its step."""

    def end(curve: MetricCurve) -> str:
        return curve.where(int(np.flatnonzero(curve.present)[-1]))

    if len({end(own[name].curve) for own in curves if name in own}) == 1:
        return MetricCurve.last
    return lambda curve: curve.last() if curve.has_diverged else f"{curve.last()} at {end(curve)}"


def _seconds_per_step(journal: Path) -> str:
    """The median leaves out the waits between jobs."""
    points = [
        (position[-1], record["timestamp"])
        for record in journal_lines.read_records(journal)
        if (position := journal_lines.record_position(record)) and "timestamp" in record
    ]
    firsts = [next(group) for _, group in itertools.groupby(points, key=lambda point: point[0])]
    paces = [(t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in itertools.pairwise(firsts) if s1 > s0]
    return f"{np.median(paces):.4g}" if paces else ""


def _facts(source: ComparedRun) -> dict[str, str]:
    info = read_run_info(source.journal)
    facts = {name: value for name, value in info.get("Job", {}).items() if name in _FROM_JOB}
    facts |= info.get("Software", {}) | dict(source.launch)
    facts |= flatten_dict({"config": info.get("Configuration", {})}, ".")
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in facts.items()}


def _differences(facts: Sequence[Mapping[str, str]]) -> Iterator[list[str]]:
    for name in dict.fromkeys(name for own in facts for name in own):
        if len(set(values := [own.get(name, "(not recorded)") for own in facts])) > 1:
            yield [name, *values]
