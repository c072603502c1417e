"""report.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np

from ezpz.history.curves import Curve
from ezpz.utils.text import is_counter

_MARKUP = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Section:
    group: str
    curve: Curve
    image: str | None = None
    terminal_plot: str | None = None

    @property
    def title(self) -> str:
        return f"{self.group}/{self.curve.label}" if self.group else self.curve.label


def escape(value: object) -> str:
    """Return Markdown that shows the text as it is, on one line."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return _MARKUP.sub(r"\\\g<0>", text)


def render_report(run_id: str, info: Mapping[str, Any], sections: Sequence[Section]) -> str:
    lines = [f"# History Report ({escape(run_id)})", "", "## Environment", ""]
    for name, facts in info.items():
        lines += [f"### {escape(name)}", "", *table(["Name", "Value"], facts.items()), ""]
    if not info:
        lines += ["The run ended before it recorded its environment.", ""]

    columns = ["Metric", "Last", "Mean", "Std", "Min", "Max", "Values"]
    lines += ["## Metric Overview", "", "Over all updates, of the mean across ranks.", ""]
    lines += [*table(columns, ([s.title, *_overview(s.curve)] for s in sections)), ""]
    for section in sections:
        if not is_counter(section.curve.label) and (section.image or section.terminal_plot):
            lines += [f"## {escape(section.title)}", ""]
            if section.image:
                lines += [f"![{escape(section.title)}]({quote(section.image)})", ""]
            if section.terminal_plot:
                # Indented, since a name could close a fence.
                plot = [f"    {line}" for line in section.terminal_plot.splitlines()]
                lines += ["<details><summary>As text</summary>", "", *plot, "", "</details>", ""]
    return "\n".join(lines)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [columns, ["---"] * len(columns), *([escape(cell) for cell in row] for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]


def _overview(curve: Curve) -> list[object]:
    if not curve.is_numeric:
        texts = [text for text in curve.values.ravel() if text != ""]
        return [texts[-1] if texts else "", "", "", "", "", len(texts)]
    values = curve.central[~np.isnan(curve.central)]
    if not len(values):
        return ["nan", "", "", "", "", 0]
    with np.errstate(all="ignore"):
        figures = (values[-1], values.mean(), values.std(), values.min(), values.max())
    return [*(f"{figure:.6g}" for figure in figures), len(values)]
