"""A data set's variables, arranged for plots and reports."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ezpz.common.step_counters import STEP_NAMES_BY_PREFERENCE
from ezpz.history.dataset import NAN_FLAGS
from ezpz.output_paths import claim_unique_name, safe_file_name
from ezpz.utils.formatting import STATISTICS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class MetricCurve:
    """One metric over a run."""

    label: str
    file_stem: str
    x: Floats
    x_label: str
    values: NDArray[Any]
    """Rank 0's, with the draws last."""
    statistics: dict[str, Floats]
    central: Floats
    """One line that stands for the metric: the mean over ranks, or over a vector."""
    present: Flags
    """The draws that have a value. A NaN in one of these was logged, and is no gap."""
    lacks_start: bool
    """Whether a warmup was left out."""

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "fiub"

    @property
    def is_plottable(self) -> bool:
        return self.is_numeric and bool(self.present.any())

    @property
    def varies_across_ranks(self) -> bool:
        return bool(self.statistics) and bool(np.nansum(self.statistics["std"]) > 0)

    @functools.cached_property
    def not_finite(self) -> Flags:
        return self.present & ~np.isfinite(self.central)

    @property
    def has_diverged(self) -> bool:
        """Whether its last value is NaN or infinite."""
        return bool(self.not_finite[self.present][-1:].any())

    def where(self, draw: int) -> str:
        return f"{self.x_label} {self.x[draw]:.15g}"

    def last(self) -> str:
        """Return the last value, as "1.2" or as "nan since step 2"."""
        if not len(draws := np.flatnonzero(self.present)):
            return ""
        value = f"{self.central[draws[-1]]:.6g}"
        if not self.has_diverged:
            return value
        finite = np.flatnonzero(~self.not_finite[draws])
        since = self.where(draws[finite[-1] + 1 if len(finite) else 0])
        return f"{value} since {since}{' or earlier' * (self.lacks_start and not len(finite))}"

    def trouble(self) -> str:
        """Return a few words on the values that are not finite, or "" if all are."""
        if self.has_diverged:
            return self.last()
        if count := int(self.not_finite.sum()):
            first = self.where(int(self.not_finite.argmax()))
            return f"not finite at {first}" + (f" and {count - 1:,} more" if count > 1 else "")
        return ""


def curves_from_dataset(dataset: xr.Dataset, xkey: str | None) -> list[MetricCurve]:
    variables: dict[str, NDArray[Any]] = {}
    lines: dict[str, tuple[Floats, Flags]] = {}
    labels: set[str] = set()
    for name in dataset.data_vars:
        if (variable := dataset.variables[name]).ndim and variable.size:
            label = claim_unique_name(str(variable.attrs.get("long_name", name)), labels, key=str)
            variables[label] = variable.transpose(..., "draw", missing_dims="ignore").values
            lines[label] = _line(variables[label], _logged_nan(dataset, variable))
    statistics: dict[str, dict[str, Floats]] = {}
    for base in [label.removesuffix("/mean") for label in variables if label.endswith("/mean")]:
        if all(f"{base}/{name}" in variables for name in STATISTICS):
            statistics[base] = {name: variables.pop(f"{base}/{name}") for name in STATISTICS}
            variables.setdefault(base, statistics[base]["mean"])
            mean, has_mean = lines[f"{base}/mean"]
            # A job on one rank has no statistics, though the job that it resumed had.
            own, has_own = lines.get(base, (mean, has_mean))
            lines[base] = np.where(has_mean, mean, own), has_mean | has_own

    axes = {**variables, **({"step": dataset["step"].values} if "step" in dataset.coords else {})}
    candidates = [
        label for label in axes if label.replace("/", "_") == (xkey or "").replace("/", "_")
    ]
    counters = [
        label
        for name in ("step", *STEP_NAMES_BY_PREFERENCE)
        for label in sorted(axes, key=len)
        if label.rpartition("/")[2] == name
    ]
    skipped = dataset.attrs.get("warmup_rows", 0)
    taken: set[str] = set()
    curves = []
    for label, values in variables.items():
        central, present = lines[label]
        x, x_label = _x_axis(present, axes, candidates, [c for c in counters if c != label])
        x = x + skipped if x_label == "update" else x
        stem, own_statistics = (
            claim_unique_name(safe_file_name(label), taken),
            statistics.get(label, {}),
        )
        curves.append(
            MetricCurve(
                label, stem, x, x_label, values, own_statistics, central, present, bool(skipped)
            )
        )
    return curves


def _logged_nan(dataset: xr.Dataset, variable: xr.Variable) -> Flags | None:
    """Return the draws in which NaN is a value. In a data set of the user's it always is: None."""
    if "ezpz_version" not in dataset.attrs or "draw" not in variable.dims:
        return None
    if (name := variable.attrs.get(NAN_FLAGS)) in dataset.variables:
        return dataset.variables[name].values.astype(bool)
    return np.zeros(variable.sizes["draw"], bool)


def _line(values: NDArray[Any], logged_nan: Flags | None) -> tuple[Floats, Flags]:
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
            if label in asked or (
                np.isfinite(x[present]).all() and (np.diff(x[present]) > 0).all()
            ):
                return x, label
    return np.arange(len(present), dtype=float), "update"


def downsample_curve(x: Floats, y: Floats, points: int) -> tuple[Floats, Floats]:
    """Return about `points` finite points, keeping each stretch's extremes so that spikes show."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(y) <= points:
        return x, y
    kept = {0, len(y) - 1}
    for stretch in np.array_split(np.arange(len(y)), points // 2):
        kept |= {int(stretch[y[stretch].argmin()]), int(stretch[y[stretch].argmax()])}
    return x[sorted(kept)], y[sorted(kept)]
