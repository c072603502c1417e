"""Arranges a data set's variables as curves, each with its x axis, for plots and reports."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ezpz.common.step_counters import STEP_NAMES_BY_PREFERENCE
from ezpz.history.dataset import NAN_FLAGS_ATTRIBUTE
from ezpz.output_paths import deduplicate_name, safe_file_name
from ezpz.utils.formatting import STATISTICS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass
class MetricCurve:
    """One metric's values over a run, with their x axis and their statistics across ranks."""

    group: str
    label: str  # The metric's name within its group.
    file_stem: str
    x: Floats
    x_label: str
    values: NDArray[Any]  # Rank 0's own, with the updates along the last axis.
    statistics: dict[str, Floats]
    central: Floats  # The mean over the ranks, or over a vector.
    present: Flags  # The updates that have a value. A NaN in one of these is not a gap.
    warmup_rows: int  # How many leading rows were left out.
    image: str | None = None  # The report's link to its figure, once that is drawn.
    text_plot: str | None = None

    @property
    def full_name(self) -> str:
        """The metric's full name with its group prefix, such as `train/loss`."""
        return f"{self.group}/{self.label}" if self.group else self.label

    @property
    def is_plottable(self) -> bool:
        """Whether the metric has at least one number."""
        return bool(self.present.any())

    @functools.cached_property
    def nonfinite_mask(self) -> Flags:
        """A boolean mask of the points at which the metric was logged as NaN or infinite."""
        return self.present & ~np.isfinite(self.central)

    @property
    def has_diverged(self) -> bool:
        """Whether the metric's last value is NaN or infinite."""
        return bool(self.nonfinite_mask[self.present][-1:].any())

    def format_x_position(self, draw: int) -> str:
        """Return the x position of the curve's point number `draw` as text, such as "step 20"."""
        return f"{self.x_label} {self.x[draw]:.15g}"

    def describe_last(self) -> str:
        """Return the metric's last value as text, such as "1.2" or "nan since step 2"."""
        draws = np.flatnonzero(self.present)
        if not len(draws):
            return ""
        value = f"{self.central[draws[-1]]:.6g}"
        if not self.has_diverged:
            return value
        finite = np.flatnonzero(~self.nonfinite_mask[draws])
        since = self.format_x_position(draws[finite[-1] + 1 if len(finite) else 0])
        may_be_earlier = self.warmup_rows and not len(finite)
        return f"{value} since {since}" + (" or earlier" if may_be_earlier else "")

    def describe_nonfinite(self) -> str:
        """Return a few words on where the metric is NaN or infinite, or "" if it never is."""
        if self.has_diverged:
            return self.describe_last()
        if count := int(self.nonfinite_mask.sum()):
            first = self.format_x_position(int(self.nonfinite_mask.argmax()))
            return f"not finite at {first}" + (f" and {count - 1:,} more" if count > 1 else "")
        return ""


def make_metric_curves(datasets: Mapping[str, xr.Dataset], xkey: str | None) -> list[MetricCurve]:
    """Return a curve for each metric in xarray data sets, against `xkey` or a step counter."""
    return [curve for group in datasets for curve in _curves_of(group, datasets[group], xkey)]


def _curves_of(group: str, dataset: xr.Dataset, xkey: str | None) -> Iterator[MetricCurve]:
    variables: dict[str, NDArray[Any]] = {}
    lines: dict[str, tuple[Floats, Flags]] = {}
    labels: set[str] = set()
    for name in dataset.data_vars:
        variable = dataset.variables[name]
        if variable.ndim and variable.size:
            label = deduplicate_name(str(variable.attrs.get("long_name", name)), labels, key=str)
            variables[label] = variable.transpose(..., "draw", missing_dims="ignore").values
            lines[label] = _mean_per_draw(variables[label], _logged_nan(dataset, variable))
    statistics: dict[str, dict[str, Floats]] = {}
    for base in [label.removesuffix("/mean") for label in variables if label.endswith("/mean")]:
        if all(f"{base}/{name}" in variables for name in STATISTICS):
            statistics[base] = {name: variables.pop(f"{base}/{name}") for name in STATISTICS}
            variables.setdefault(base, statistics[base]["mean"])
            mean, has_mean = lines[f"{base}/mean"]
            # A job on one rank has no statistics, though the job that it resumed had.
            local, has_local = lines.get(base, (mean, has_mean))
            lines[base] = np.where(has_mean, mean, local), has_mean | has_local

    axes = {**variables, **({"step": dataset["step"].values} if "step" in dataset.coords else {})}
    wanted = (xkey or "").replace("/", "_")
    asked = [label for label in axes if label.replace("/", "_") == wanted]
    counters = [
        label
        for name in ("step", *STEP_NAMES_BY_PREFERENCE)
        for label in sorted(axes, key=len)
        if label.rpartition("/")[2] == name
    ]
    skipped = dataset.attrs.get("warmup_rows", 0)
    taken: set[str] = set()

    for label, values in variables.items():
        central, present = lines[label]
        x, x_label = _x_axis(present, axes, asked, [c for c in counters if c != label])
        x = x + skipped if x_label == "update" else x
        stem, own = deduplicate_name(safe_file_name(label), taken), statistics.get(label, {})
        yield MetricCurve(group, label, stem, x, x_label, values, own, central, present, skipped)


def _logged_nan(dataset: xr.Dataset, variable: xr.Variable) -> Flags | None:
    """Return the draws where NaN is a value and not a gap; None for a user's own data set."""
    if "ezpz_version" not in dataset.attrs or "draw" not in variable.dims:
        return None
    if (name := variable.attrs.get(NAN_FLAGS_ATTRIBUTE)) in dataset.variables:
        return dataset.variables[name].values.astype(bool)
    return np.zeros(variable.sizes["draw"], bool)


def _mean_per_draw(values: NDArray[Any], logged_nan: Flags | None) -> tuple[Floats, Flags]:
    """Return each draw's mean, and whether it has a value."""
    count = values.shape[-1]
    if values.dtype.kind not in "fiub":
        return np.full(count, np.nan), np.zeros(count, bool)
    rows = values.astype(float, copy=False).reshape(-1, count)
    is_number = ~np.isnan(rows)
    logged_nan = ~is_number.all(axis=0) if logged_nan is None else logged_nan
    with np.errstate(all="ignore"):
        mean = np.nansum(rows, axis=0) / is_number.sum(axis=0)
    return np.where(logged_nan, np.nan, mean), logged_nan | is_number.any(axis=0)


def _x_axis(
    present: Flags, axes: dict[str, NDArray[Any]], asked: list[str], counters: list[str]
) -> tuple[Floats, str]:
    """Return the axis that was asked for, or a counter that rises wherever there is a value."""
    for label in asked + counters:
        if axes[label].shape == present.shape and axes[label].dtype.kind in "fiu":
            x = axes[label].astype(float)
            used = x[present]
            if label in asked or (np.isfinite(used).all() and (np.diff(used) > 0).all()):
                return x, label
    return np.arange(len(present), dtype=float), "update"


def downsample_curve(x: Floats, y: Floats, points: int) -> tuple[Floats, Floats]:
    """Reduce a curve to about `points` finite points, keeping local extremes so spikes show."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(y) <= points:
        return x, y
    kept = {0, len(y) - 1}
    for stretch in np.array_split(np.arange(len(y)), points // 2):
        kept |= {int(stretch[y[stretch].argmin()]), int(stretch[y[stretch].argmax()])}
    return x[sorted(kept)], y[sorted(kept)]
