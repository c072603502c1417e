"""Plots made of text, for reading over ssh."""

from collections.abc import Callable
from typing import Any

import numpy as np
import plotext

from ezpz.history.curves import Floats, MetricCurve, downsample_curve

_WIDTH, _HEIGHT = 80, 18


def render_text_plots(curve: MetricCurve, scatter: bool) -> dict[str, str]:
    """Return the plots by the ending of their file's name."""

    def line(values: Floats, title: str) -> str:
        x, y = downsample_curve(curve.x, values, 4 * _WIDTH)

        def signal(figure: Any) -> Any:
            points = figure.signal(x.tolist(), y.tolist())
            return points if scatter else points.lines()

        return _render(signal, title, curve.x_label) if len(y) else ""

    title = ": ".join(filter(None, (curve.label, curve.trouble())))
    plots = {"": line(curve.central, title) or title + "\n"}
    finite = curve.central[np.isfinite(curve.central)]
    if len(finite):
        counts, edges = np.histogram(finite - finite[0], bins=min(20, len(finite)))
        centres = ((edges[:-1] + edges[1:]) / 2 + finite[0]).tolist()
        plots["_hist"] = _render(
            lambda figure: figure.bar(centres, counts.tolist()), f"{curve.label}: histogram", ""
        )
    if curve.statistics:
        panels = (
            line(values, f"{curve.label}/{name}") for name, values in curve.statistics.items()
        )
        plots["_summary"] = "\n".join(panels)
    return plots


def _render(signal: Callable[[Any], Any], title: str, x_label: str) -> str:
    figure = plotext.figure
    figure.clear()
    figure.plot_size(_WIDTH, _HEIGHT)
    figure.draw(signal(figure))
    text = str(figure.build().string(colorless=True))
    figure.clear()
    lines = [_centred(title), *text.splitlines(), _centred(x_label)]
    return "".join(line.rstrip() + "\n" for line in lines if line.strip())


def _centred(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text).center(_WIDTH)
