"""Draws a metric with text characters, for reading over ssh."""

from typing import Any

import numpy as np
import plotext

from ezpz.history.curves import Floats, MetricCurve, downsample_curve

_WIDTH, _HEIGHT = 80, 18


def render_text_plots(curve: MetricCurve, scatter: bool) -> dict[str, str]:
    """Draw a metric's curve, histogram and rank statistics as text, keyed by file name suffix."""

    def line(values: Floats, title: str) -> str:
        x, y = downsample_curve(curve.x, values, 4 * _WIDTH)
        if not len(y):
            return ""
        points = _new_figure().signal(x.tolist(), y.tolist())
        return _render(points if scatter else points.lines(), title, curve.x_label)

    title = ": ".join(filter(None, (curve.label, curve.describe_nonfinite())))
    plots = {"": line(curve.central, title) or title + "\n"}
    finite = curve.central[np.isfinite(curve.central)]
    if len(finite):
        counts, edges = np.histogram(finite - finite[0], bins=min(20, len(finite)))
        centres = (edges[:-1] + edges[1:]) / 2 + finite[0]
        bars = _new_figure().bar(centres.tolist(), counts.tolist())
        plots["_hist"] = _render(bars, f"{curve.label}: histogram", "")
    if curve.statistics:
        panels = (line(y, f"{curve.label}/{name}") for name, y in curve.statistics.items())
        plots["_summary"] = "\n".join(panels)
    return plots


def _new_figure() -> Any:
    plotext.figure.clear()
    plotext.figure.plot_size(_WIDTH, _HEIGHT)
    return plotext.figure


def _render(signal: Any, title: str, x_label: str) -> str:
    plotext.figure.draw(signal)
    text = str(plotext.figure.build().string(colorless=True))
    plotext.figure.clear()
    lines = [_centred(title), *text.splitlines(), _centred(x_label)]
    return "".join(line.rstrip() + "\n" for line in lines if line.strip())


def _centred(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text).center(_WIDTH)
