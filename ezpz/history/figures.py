"""One metric of several runs in one figure, a paper's column wide."""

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
from matplotlib.ticker import MaxNLocator

from ezpz.history.curves import Floats, MetricCurve, downsample_curve

# MERGED ezpz.history.figures
# One figure per metric, a paper's column wide.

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
    curve: MetricCurve,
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


def _draw_scalar(axes: Axes, curve: MetricCurve, options: Mapping[str, Any]) -> None:
    x, y = downsample_curve(curve.x, curve.central, _POINTS)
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


def mark_not_finite(axes: Axes, curve: MetricCurve, color: str) -> None:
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


def _draw_vector(axes: Axes, curve: MetricCurve, max_lines: int) -> None:
    lines = curve.values.astype(float).reshape(-1, len(curve.x))[: max(1, max_lines)]
    colors = ScalarMappable(Normalize(0, max(1, len(lines) - 1)), "viridis")
    for index, line in enumerate(lines):
        color = colors.to_rgba(np.array(index))
        marker = "o" if len(curve.x) == 1 else ""
        axes.plot(
            *downsample_curve(curve.x, line, _POINTS // 4),
            color=color,
            linewidth=0.8,
            marker=marker,
        )
    axes.figure.colorbar(colors, ax=axes, label="element", ticks=MaxNLocator(integer=True))


# MERGED ezpz.history.comparison_figures
# One metric of several runs in one figure, a paper's column wide.

# Okabe and Ito's, which are told apart with any colour vision. Dashes do that in grey.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_COMPARISON_POINTS = 2000


class ComparisonStyle(NamedTuple):
    log_x: bool = False
    log_y: bool = False
    smoothing: float = 0
    """The weight of the past in a moving average, as on TensorBoard's slider."""


def moving_average(values: Floats, weight: float) -> Floats:
    """The average is corrected for having no past at the start."""
    result, total, mass = np.empty(len(values)), 0.0, 0.0
    for index, value in enumerate(values.tolist()):
        total, mass = total * weight + value, mass * weight + 1
        result[index] = total / mass
    return result


def _legend(label: str, curve: MetricCurve) -> str:
    trouble = curve.trouble()
    return short_label(label) + (as_text(f" ({trouble})") if trouble else "")


def save_comparison_figure(
    name: str, curves: Mapping[int, tuple[str, MetricCurve]], stem: Path, look: ComparisonStyle
) -> None:
    """`curves` are by the run's number, which chooses its line in every figure."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        figure = Figure()
        axes = figure.subplots()
        lines = []
        for number, (_, curve) in curves.items():
            finite = np.isfinite(curve.x) & np.isfinite(curve.central)
            x, y = curve.x[finite], curve.central[finite]
            color, dashes = _COLORS[number % len(_COLORS)], _DASHES[number % len(_DASHES)]
            if look.smoothing:
                axes.plot(
                    *downsample_curve(x, y, _COMPARISON_POINTS),
                    color=color,
                    linewidth=0.5,
                    alpha=0.2,
                )
                y = moving_average(y, look.smoothing)
            marker = "o" if len(x) <= 30 else ""
            style = {"linestyle": dashes, "linewidth": 1.1, "marker": marker, "markersize": 3}
            lines += axes.plot(*downsample_curve(x, y, _COMPARISON_POINTS), color=color, **style)  # type: ignore[arg-type]
            mark_not_finite(axes, curve, color)
        if look.log_x:
            axes.set_xscale("log", nonpositive="mask")
        if look.log_y:
            axes.set_yscale("log", nonpositive="mask")
        x_labels = dict.fromkeys(curve.x_label for _, curve in curves.values())
        axes.set(xlabel=short_label(" or ".join(x_labels)), ylabel=short_label(name))
        axes.legend(lines, [_legend(*own) for own in curves.values()], loc="best")
        stem.parent.mkdir(parents=True, exist_ok=True)
        for kind in ("svg", "pdf", "png"):
            figure.savefig(f"{stem}.{kind}")
