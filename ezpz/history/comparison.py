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
from ezpz.history import records
from ezpz.history.comparison_figures import Look, save_comparison
from ezpz.history.curves import Curve, curves_of
from ezpz.history.dataset import make_datasets
from ezpz.history.rebuild import read_run_info
from ezpz.history.report import Section, divergence, escape, table
from ezpz.log import get_logger
from ezpz.utils.text import file_name, is_counter, unique
from ezpz.utils.values import flatten

logger = get_logger(__name__)

_SPEED = re.compile(r"(.*[/_])?(tflops|mfu|tps|throughput|\w+_per_s(ec(ond)?)?)")
_MOST_FIGURES = 100
_FROM_JOB = ("image sha256", "command", "ranks", "ranks per node", "machine", "device")


class Source(NamedTuple):
    label: str
    journal: Path
    launch: Mapping[str, str]
    """What its record says of the image, the code and the command."""


def compare(
    sources: Sequence[Source],
    folder: Path,
    warmup: float,
    look: Look | None,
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
        if diverged := divergence(own.values()):
            logger.warning("%s diverged: %s.", label, diverged)
            lines += [f"**Diverged, {escape(label)}:** {escape(diverged)}.", ""]
    lines += table(["Run", "Metrics"], ([s.label, s.journal] for s in sources))
    lines += ["", "## What differs", ""]
    if differences := list(_differences([_facts(source) for source in sources])):
        lines += table(["", *map(escape, labels)], differences)
    else:
        lines.append("Nothing that was recorded of the image, the code or the arguments.")
    speeds = [["seconds per step", *(_seconds_per_step(source.journal) for source in sources)]]
    speeds += (_row(name, curves, _median) for name in metrics if _SPEED.fullmatch(name))
    lines += ["", "## Throughput", "", "Medians.", "", *table(["", *map(escape, labels)], speeds)]
    last = (_row(name, curves, _last(name, curves)) for name in metrics)
    lines += ["", "## Last values", "", *table(["", *map(escape, labels)], last), ""]
    taken: set[str] = set()
    for name in (chosen or metrics[:_MOST_FIGURES]) if look else ():
        stem = unique(file_name(name), taken)
        drawn = {n: (labels[n], own[name].curve) for n, own in enumerate(curves) if name in own}
        assert look
        save_comparison(name, drawn, folder / "figures" / stem, look)
        lines += [f"## {escape(name)}", "", f"![{escape(name)}](figures/{quote(stem)}.svg)", ""]
    (report := folder / "comparison.md").write_text("\n".join(lines), encoding="utf-8")
    return report


def _curves(journal: Path, warmup: float) -> dict[str, Section]:
    if not len(rows := records.read_table(journal)):
        raise EzpzError(f"{journal} holds no metrics; name the .jsonl file that History wrote")
    sections = (
        Section(group, curve)
        for group, dataset in make_datasets(rows, warmup).items()
        for curve in curves_of(dataset, None)
        if curve.is_plottable and not is_counter(curve.label)
    )
    return {section.title: section for section in sections}


def _row(
    name: str, curves: Sequence[Mapping[str, Section]], summary: Callable[[Curve], str]
) -> list[str]:
    return [name, *(summary(own[name].curve) if name in own else "" for own in curves)]


def _median(curve: Curve) -> str:
    finite = curve.central[np.isfinite(curve.central)]
    return f"{np.median(finite):.6g}" if len(finite) else "nan"


def _last(name: str, curves: Sequence[Mapping[str, Section]]) -> Callable[[Curve], str]:
    """If the runs' last values are from different steps, each is shown with its step."""

    def end(curve: Curve) -> str:
        return curve.where(int(np.flatnonzero(curve.present)[-1]))

    if len({end(own[name].curve) for own in curves if name in own}) == 1:
        return Curve.last
    return lambda curve: curve.last() if curve.has_diverged else f"{curve.last()} at {end(curve)}"


def _seconds_per_step(journal: Path) -> str:
    """The median leaves out the waits between jobs."""
    points = [
        (position[-1], record["timestamp"])
        for record in records.read_records(journal)
        if (position := records.position_of(record)) and "timestamp" in record
    ]
    firsts = [next(group) for _, group in itertools.groupby(points, key=lambda point: point[0])]
    paces = [(t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in itertools.pairwise(firsts) if s1 > s0]
    return f"{np.median(paces):.4g}" if paces else ""


def _facts(source: Source) -> dict[str, str]:
    info = read_run_info(source.journal)
    facts = {name: value for name, value in info.get("Job", {}).items() if name in _FROM_JOB}
    facts |= info.get("Software", {}) | dict(source.launch)
    facts |= flatten({"config": info.get("Configuration", {})}, ".")
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in facts.items()}


def _differences(facts: Sequence[Mapping[str, str]]) -> Iterator[list[str]]:
    for name in dict.fromkeys(name for own in facts for name in own):
        if len(set(values := [own.get(name, "(not recorded)") for own in facts])) > 1:
            yield [name, *values]
