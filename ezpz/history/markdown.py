"""report.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np

from ezpz.history.curves import MetricCurve
from ezpz.utils.formatting import is_counter

_MARKUP = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")
_EXPLANATION = (
    "A value is the mean across ranks where that was recorded, and otherwise rank 0's. "
    "Mean, Std, Min and Max are over the updates whose value is finite."
)
_MOST_NAMED = 5


@dataclass(frozen=True)
class ReportSection:
    group: str
    curve: MetricCurve
    image: str | None = None
    terminal_plot: str | None = None

    @property
    def title(self) -> str:
        return f"{self.group}/{self.curve.label}" if self.group else self.curve.label


def escape_markdown(value: object) -> str:
    """Return Markdown that shows the text as it is, on one line."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return _MARKUP.sub(r"\\\g<0>", text)


def describe_divergence(sections: Iterable[ReportSection]) -> str:
    """Return which metrics end in NaN or infinity and since when, or "" if none does."""
    found = [f"{s.title} is {s.curve.last()}" for s in sections if s.curve.has_diverged]
    more = f", and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
    return ", ".join(found[:_MOST_NAMED]) + more


def render_report(run_id: str, info: Mapping[str, Any], sections: Sequence[ReportSection]) -> str:
    lines = [f"# History Report ({escape_markdown(run_id)})", ""]
    if diverged := describe_divergence(sections):
        lines += [f"**Diverged:** {escape_markdown(diverged)}.", ""]
    lines += ["## Environment", ""]
    for name, facts in info.items():
        lines += [
            f"### {escape_markdown(name)}",
            "",
            *markdown_table(["Name", "Value"], facts.items()),
            "",
        ]
    if not info:
        lines += ["The run ended before it recorded its environment.", ""]

    columns = ["Metric", "Last", "Mean", "Std", "Min", "Max", "Values"]
    lines += ["## Metric Overview", "", _EXPLANATION, ""]
    lines += [*markdown_table(columns, ([s.title, *_overview(s.curve)] for s in sections)), ""]
    for section in sections:
        if not is_counter(section.curve.label) and (section.image or section.terminal_plot):
            lines += [f"## {escape_markdown(section.title)}", ""]
            if section.image:
                lines += [f"![{escape_markdown(section.title)}]({quote(section.image)})", ""]
            if section.terminal_plot:
                # Indented, since a name could close a fence.
                plot = [f"    {line}" for line in section.terminal_plot.splitlines()]
                lines += ["<details><summary>As text</summary>", "", *plot, "", "</details>", ""]
    return "\n".join(lines)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [
        columns,
        ["---"] * len(columns),
        *([escape_markdown(cell) for cell in row] for row in rows),
    ]
    return [f"| {' | '.join(row)} |" for row in cells]


def _overview(curve: MetricCurve) -> list[object]:
    if not curve.is_numeric:
        texts = [text for text in curve.values.ravel() if text != ""]
        return [texts[-1] if texts else "", "", "", "", "", len(texts)]
    count = int(curve.present.sum())
    finite = curve.central[np.isfinite(curve.central)]
    figures = ["", "", "", ""]
    if len(finite):
        with np.errstate(all="ignore"):
            figures = [
                f"{x:.6g}" for x in (finite.mean(), finite.std(), finite.min(), finite.max())
            ]
    if len(finite) == count:
        return [curve.last(), *figures, count]
    first = curve.where(int(curve.not_finite.argmax()))
    return [curve.last(), *figures, f"{count} ({count - len(finite)} not finite, first at {first})"]
