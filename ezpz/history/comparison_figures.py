"""One metric of several runs in one figure, a paper's column wide."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from ezpz.history.curves import Curve, Floats, thin
from ezpz.history.figures import STYLE, as_text, mark_not_finite, short_label

# Okabe and Ito's, which are told apart with any colour vision. Dashes do that in grey.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_POINTS = 2000


class Look(NamedTuple):
    log_x: bool = False
    log_y: bool = False
    smoothing: float = 0
    """The weight of the past in a moving average, as on TensorBoard's slider."""


def smoothed(values: Floats, weight: float) -> Floats:
    """The average is corrected for having no past at the start."""
    result, total, mass = np.empty(len(values)), 0.0, 0.0
    for index, value in enumerate(values.tolist()):
        total, mass = total * weight + value, mass * weight + 1
        result[index] = total / mass
    return result


def _legend(label: str, curve: Curve) -> str:
    trouble = curve.trouble()
    return short_label(label) + (as_text(f" ({trouble})") if trouble else "")


def save_comparison(
    name: str, curves: Mapping[int, tuple[str, Curve]], stem: Path, look: Look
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
                axes.plot(*thin(x, y, _POINTS), color=color, linewidth=0.5, alpha=0.2)
                y = smoothed(y, look.smoothing)
            marker = "o" if len(x) <= 30 else ""
            style = {"linestyle": dashes, "linewidth": 1.1, "marker": marker, "markersize": 3}
            lines += axes.plot(*thin(x, y, _POINTS), color=color, **style)  # type: ignore[arg-type]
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
