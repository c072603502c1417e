"""One figure per metric, a paper's column wide."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ezpz.history.curves import Curve, Floats, thin

_POINTS, _MOST_CROSSES = 2000, 200
_FIGURES_OPTIONS = ("figsize", "dpi", "facecolor", "edgecolor", "layout")
_BLUE, _ORANGE = "#0072B2", "#D55E00"  # Told apart with any colour vision, and in grey.
STYLE: Any = {
    "figure.figsize": (4.2, 2.7),
    "figure.constrained_layout.use": True,
    "savefig.dpi": 250,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    "text.usetex": False,
}


def save_figure(
    curve: Curve,
    folder: Path,
    title: str | None,
    max_lines: int,
    line_options: Mapping[str, Any],
    figure_options: Mapping[str, Any],
) -> Path:
    """Write `pngs/` and `svgs/`, and return the PNG. pyplot's state is left alone."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        own = {k: v for k, v in figure_options.items() if k in _FIGURES_OPTIONS}
        figure = Figure(**own)
        axes = figure.subplots(subplot_kw=figure_options.get("subplot_kw"))
        if curve.values.ndim > 1:
            _draw_vector(axes, curve, max_lines)
        else:
            _draw_scalar(axes, curve, line_options)
        mark_not_finite(axes, curve, _ORANGE)
        axes.set(
            xlabel=short_label(curve.x_label),
            ylabel=short_label(curve.label),
            title=as_text("\n".join(filter(None, (title, curve.trouble())))),
        )
        is_whole = bool(np.all(np.nan_to_num(curve.x) % 1 == 0))
        if axes.get_xscale() == "linear":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_whole, steps=[1, 2, 2.5, 5, 10]))
        for kind in ("svg", "png"):
            path = folder / f"{kind}s" / f"{curve.file_stem}.{kind}"
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
    return path


def short_label(label: str) -> str:
    label = "".join(letter if letter.isprintable() else " " for letter in label)
    return as_text(label if len(label) <= 36 else f"{label[:12]}…{label[-23:]}")


def as_text(text: str) -> str:
    """A `$` in a name is no formula, as those on a log axis are."""
    return text.replace("$", r"\$")


def _draw_scalar(axes: Axes, curve: Curve, options: Mapping[str, Any]) -> None:
    x, y = thin(curve.x, curve.central, _POINTS)
    style: dict[str, Any] = {
        "color": _BLUE,
        "linewidth": 1.1,
        "marker": "o" if len(x) <= 30 else "",
        "markersize": 3,
    }
    (line,) = axes.plot(x, y, label="mean of ranks", **style)
    line.set(**options)
    if curve.varies_across_ranks:
        mean, std = curve.statistics["mean"], curve.statistics["std"]
        bands = {
            "±1 std": (mean - std, mean + std, 0.3),
            "min to max": (curve.statistics["min"], curve.statistics["max"], 0.15),
        }
        for label, (low, high, alpha) in bands.items():
            band = _envelope(curve.x, low, high)
            axes.fill_between(*band, color=line.get_color(), alpha=alpha, linewidth=0, label=label)
        axes.legend(loc="best")


def mark_not_finite(axes: Axes, curve: Curve, color: str) -> None:
    """Put a cross on the upper edge for NaN and infinity, which a line would just leave out."""
    if len(x := curve.x[curve.not_finite & np.isfinite(curve.x)]):
        x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_CROSSES, dtype=int))]
        at_top = axes.get_xaxis_transform()
        axes.plot(x, [1] * len(x), "x", color=color, transform=at_top, clip_on=False)


def _envelope(x: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats, Floats]:
    finite = np.isfinite(x) & np.isfinite(low) & np.isfinite(high)
    x, low, high = x[finite], low[finite], high[finite]
    if len(x) <= _POINTS:
        return x, low, high
    starts = np.linspace(0, len(x) - 1, _POINTS, dtype=int)
    return x[starts], np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)


def _draw_vector(axes: Axes, curve: Curve, max_lines: int) -> None:
    lines = curve.values.astype(float).reshape(-1, len(curve.x))[: max(1, max_lines)]
    colors = ScalarMappable(Normalize(0, max(1, len(lines) - 1)), "viridis")
    for index, line in enumerate(lines):
        color = colors.to_rgba(np.array(index))
        marker = "o" if len(curve.x) == 1 else ""
        axes.plot(*thin(curve.x, line, _POINTS // 4), color=color, linewidth=0.8, marker=marker)
    axes.figure.colorbar(colors, ax=axes, label="element", ticks=MaxNLocator(integer=True))
