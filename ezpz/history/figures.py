"""Draws a metric of one run, or of several, as a matplotlib figure a paper's column wide."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ezpz.history.curves import Floats, MetricCurve, downsample_curve

_POINTS, _MOST_CROSSES = 2000, 200
_FIGURES_OPTIONS = ("figsize", "dpi", "facecolor", "edgecolor", "layout")
# Okabe and Ito's, which are told apart with any colour vision. Dashes do that in grey.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_STYLE: Any = {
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


def save_metric_plot(
    curve: MetricCurve,
    folder: Path,
    title: str | None,
    max_lines: int,
    line_options: Mapping[str, Any],
    figure_options: Mapping[str, Any],
) -> Path:
    """Plot one metric into `pngs/` and `svgs/` without pyplot, and return the PNG's path."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(**{k: v for k, v in figure_options.items() if k in _FIGURES_OPTIONS})
        axes = figure.subplots(subplot_kw=figure_options.get("subplot_kw"))
        if curve.values.ndim > 1:
            _draw_vector(axes, curve, max_lines)
        else:
            _draw_scalar(axes, curve, line_options)
        _mark_not_finite(axes, curve, _COLORS[1])
        axes.set(xlabel=_short_label(curve.x_label), ylabel=_short_label(curve.label))
        heading = "\n".join(filter(None, (title, curve.describe_nonfinite())))
        axes.set_title(_escape_dollars(heading))
        is_whole = bool(np.all(np.nan_to_num(curve.x) % 1 == 0))
        if axes.get_xscale() == "linear":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_whole, steps=[1, 2, 2.5, 5, 10]))
        for kind in ("svg", "png"):
            path = folder / f"{kind}s" / f"{curve.file_stem}.{kind}"
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
    return path


def _short_label(label: str) -> str:
    label = "".join(letter if letter.isprintable() else " " for letter in label)
    return _escape_dollars(label if len(label) <= 36 else f"{label[:12]}…{label[-23:]}")


def _escape_dollars(text: str) -> str:
    """Keep matplotlib from reading a `$` in a name as the start of a formula."""
    return text.replace("$", r"\$")


def _draw_line(axes: Axes, x: Floats, y: Floats, **style: Any) -> Line2D:
    x, y = downsample_curve(x, y, _POINTS)
    marker = "o" if len(x) <= 30 else ""
    return axes.plot(x, y, linewidth=1.1, marker=marker, markersize=3, **style)[0]


def _draw_scalar(axes: Axes, curve: MetricCurve, options: Mapping[str, Any]) -> None:
    line = _draw_line(axes, curve.x, curve.central, color=_COLORS[0], label="mean of ranks")
    line.set(**options)
    if curve.statistics and np.nansum(curve.statistics["std"]) > 0:
        mean, std = curve.statistics["mean"], curve.statistics["std"]
        bands = {
            "±1 std": (mean - std, mean + std, 0.3),
            "min to max": (curve.statistics["min"], curve.statistics["max"], 0.15),
        }
        for label, (low, high, alpha) in bands.items():
            band = _envelope(curve.x, low, high)
            axes.fill_between(*band, color=line.get_color(), alpha=alpha, linewidth=0, label=label)
        axes.legend(loc="best")


def _mark_not_finite(axes: Axes, curve: MetricCurve, color: str) -> None:
    """Put a cross on the upper edge for NaN and infinity, which a line would just leave out."""
    if len(x := curve.x[curve.nonfinite_mask & np.isfinite(curve.x)]):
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


def _draw_vector(axes: Axes, curve: MetricCurve, max_lines: int) -> None:
    lines = curve.values.astype(float).reshape(-1, len(curve.x))[: max(1, max_lines)]
    colors = ScalarMappable(Normalize(0, max(1, len(lines) - 1)), "viridis")
    marker = "o" if len(curve.x) == 1 else ""
    for index, line in enumerate(lines):
        x, y = downsample_curve(curve.x, line, _POINTS // 4)
        axes.plot(x, y, color=colors.to_rgba(np.array(index)), linewidth=0.8, marker=marker)
    axes.figure.colorbar(colors, ax=axes, label="element", ticks=MaxNLocator(integer=True))


class ComparisonStyle(NamedTuple):
    """The axes' scales and the smoothing of a figure that compares runs."""

    log_x: bool = False
    log_y: bool = False
    smoothing: float = 0  # The past's weight in a moving average, as on TensorBoard's slider.


def moving_average(values: Floats, weight: float) -> Floats:
    """Return the exponential moving average, corrected for having no past at the start."""
    result, total, mass = np.empty(len(values)), 0.0, 0.0
    for index, value in enumerate(values.tolist()):
        total, mass = total * weight + value, mass * weight + 1
        result[index] = total / mass
    return result


def save_comparison_figure(
    name: str, curves: Mapping[int, tuple[str, MetricCurve]], stem: Path, style: ComparisonStyle
) -> None:
    """Draw one metric of several runs as SVG, PDF and PNG. A run's number picks its colour."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        figure = Figure()
        axes = figure.subplots()
        lines, legend = [], []
        for number, (label, curve) in curves.items():
            finite = np.isfinite(curve.x) & np.isfinite(curve.central)
            x, y = curve.x[finite], curve.central[finite]
            color, dashes = _COLORS[number % len(_COLORS)], _DASHES[number % len(_DASHES)]
            if style.smoothing:
                axes.plot(*downsample_curve(x, y, _POINTS), color=color, linewidth=0.5, alpha=0.2)
                y = moving_average(y, style.smoothing)
            lines.append(_draw_line(axes, x, y, color=color, linestyle=dashes))
            _mark_not_finite(axes, curve, color)
            note = curve.describe_nonfinite()
            legend.append(_short_label(label) + (_escape_dollars(f" ({note})") if note else ""))
        if style.log_x:
            axes.set_xscale("log", nonpositive="mask")
        if style.log_y:
            axes.set_yscale("log", nonpositive="mask")
        x_labels = dict.fromkeys(curve.x_label for _, curve in curves.values())
        axes.set(xlabel=_short_label(" or ".join(x_labels)), ylabel=_short_label(name))
        axes.legend(lines, legend, loc="best")
        stem.parent.mkdir(parents=True, exist_ok=True)
        for kind in ("svg", "pdf", "png"):
            figure.savefig(f"{stem}.{kind}")
