"""Renders a run's `report.md`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from ezpz.history.curves import MetricCurve
from ezpz.utils.formatting import is_step_counter

_MARKUP = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")
_EXPLANATION = (
    "A value is the mean across ranks where that was recorded, and otherwise rank 0's. "
    "Mean, Std, Min and Max are over the updates whose value is finite."
)
_MOST_NAMED = 5


def escape_markdown(value: object) -> str:
    """Return Markdown that shows a value's text literally, on one line."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return _MARKUP.sub(r"\\\g<0>", text)


def describe_divergence(curves: Iterable[MetricCurve]) -> str:
    """Return which metrics end in NaN or infinity and since when, or "" if none does."""
    found = [f"{c.full_name} is {c.describe_last()}" for c in curves if c.has_diverged]
    more = f", and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
    return ", ".join(found[:_MOST_NAMED]) + more


def render_report(run_id: str, info: Mapping[str, Any], curves: Sequence[MetricCurve]) -> str:
    """Return a run's report as Markdown: the environment, a table of metrics, and the plots."""
    lines = [f"# History Report ({escape_markdown(run_id)})", ""]
    if diverged := describe_divergence(curves):
        lines += [f"**Diverged:** {escape_markdown(diverged)}.", ""]
    lines += ["## Environment", ""]
    for name, facts in info.items():
        table = markdown_table(["Name", "Value"], facts.items())
        lines += [f"### {escape_markdown(name)}", "", *table, ""]
    if not info:
        lines += ["The run ended before it recorded its environment.", ""]

    columns = ["Metric", "Last", "Mean", "Std", "Min", "Max", "Values"]
    table = markdown_table(columns, ([curve.full_name, *_overview(curve)] for curve in curves))
    lines += ["## Metric Overview", "", _EXPLANATION, "", *table, ""]
    for curve in curves:
        if not is_step_counter(curve.label) and (curve.image or curve.text_plot):
            lines += [f"## {escape_markdown(curve.full_name)}", ""]
            if curve.image:
                lines += [f"![{escape_markdown(curve.full_name)}]({quote(curve.image)})", ""]
            if curve.text_plot:
                # Indented, since a name could close a fence.
                plot = [f"    {line}" for line in curve.text_plot.splitlines()]
                lines += ["<details><summary>As text</summary>", "", *plot, "", "</details>", ""]
    return "\n".join(lines)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return the lines of a Markdown table. Cells are escaped, and column names are not."""
    escaped = [list(map(escape_markdown, row)) for row in rows]
    return [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *escaped)]


def _overview(curve: MetricCurve) -> list[object]:
    if curve.values.dtype.kind not in "fiub":
        texts = [text for text in curve.values.ravel() if text != ""]
        return [texts[-1] if texts else "", "", "", "", "", len(texts)]
    count = int(curve.present.sum())
    finite = curve.central[np.isfinite(curve.central)]
    figures = ["", "", "", ""]
    if len(finite):
        with np.errstate(all="ignore"):
            figures = [f"{function(finite):.6g}" for function in (np.mean, np.std, np.min, np.max)]
    first = curve.format_x_position(int(curve.nonfinite_mask.argmax()))
    note = f" ({count - len(finite)} not finite, first at {first})" if len(finite) < count else ""
    return [curve.describe_last(), *figures, f"{count}{note}"]
