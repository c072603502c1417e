"""Turns a table of metrics into an xarray data set, and saves it as netCDF."""

import importlib.util
import io
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ezpz._version import __version__
from ezpz.common.errors import missing_extra_error
from ezpz.common.files import atomic_write
from ezpz.history.table import MetricColumnChunk, MetricsTable, strip_group_prefix
from ezpz.output_paths import deduplicate_name

try:
    import xarray as xr
except ImportError as error:
    raise missing_extra_error(error, "runtime") from None

_FORMAT = 1
NAN_FLAGS_ATTRIBUTE = "ancillary_variables"  # As in the CF conventions for netCDF.
_INVALID_IN_NAME = re.compile(r"[/\x00-\x1f\ud800-\udfff]|^\.$|^$")
_CLASSIC_NAME = re.compile(  # ASCII, and not the name of a type.
    r"(?!(byte|char|u?short|u?int(64)?|float|real|double|bool|string)$)\w[ -~]*(?<! )", re.ASCII
)


def to_xarray(table: MetricsTable, warmup: float | None, group: str | None = None) -> xr.Dataset:
    """Return logged metrics as an xarray data set, with one `draw` per row and NaN for gaps.

    A `group`, such as "train", picks its rows and drops its prefix. If NaN was logged as a value,
    the variable's `ancillary_variables` attribute names a coordinate that is true for those draws.
    """
    count, columns, steps = table.as_columns(group)
    skipped = _warmup_rows(warmup or 0, count)
    taken = {"draw", "chain"}
    variables: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    nan_flags: dict[str, NDArray[np.bool_]] = {}
    for key, label in strip_group_prefix(group, columns).items():
        chunks = columns[key]
        name = deduplicate_name(_INVALID_IN_NAME.sub("_", label), taken, key=str)
        values = np.moveaxis(_to_array(chunks, count)[skipped:], 0, -1)
        # The first vector names its dimension `chain`; one of another length needs its own.
        extra = [f"{name}_dim{axis}" for axis in range(values.ndim - 1)]
        if extra and sizes.setdefault("chain", len(values)) == len(values):
            extra[0] = "chain"
        variables[name] = ([*extra, "draw"], values, {"long_name": _valid_text(label)})
        flags = _logged_nan(chunks, count)[skipped:]
        if values.dtype.kind == "f" and flags.any():
            nan_flags[name] = flags
    coordinates: dict[str, Any] = {"draw": np.arange(count - skipped)}
    coordinates |= {name: np.arange(size) for name, size in sizes.items()}
    if steps and "step" not in taken:
        coordinates["step"] = ("draw", _to_array(steps, count)[skipped:])
    shared: dict[bytes, str] = {}  # When a run diverges, most of its metrics do so together.
    for name, flags in nan_flags.items():
        if (pattern := flags.tobytes()) not in shared:
            shared[pattern] = deduplicate_name("logged_nan", taken, key=str)
            coordinates[shared[pattern]] = ("draw", flags)
        variables[name][2][NAN_FLAGS_ATTRIBUTE] = shared[pattern]
    attributes = {"format": _FORMAT, "ezpz_version": __version__, "warmup_rows": skipped}
    return xr.Dataset(variables, coordinates, attributes)


def datasets_by_group(table: MetricsTable, warmup: float | None) -> dict[str, xr.Dataset]:
    """Return an xarray data set per metric prefix, such as "train"; a lone one is under ""."""
    groups = table.groups()
    if len(groups) < 2:
        return {"": to_xarray(table, warmup)}
    return {group: to_xarray(table, warmup, group) for group in groups}


def _warmup_rows(warmup: float, count: int) -> int:
    if warmup < 0:
        raise ValueError(f"warmup={warmup} is negative; give a number of rows, or a fraction")
    rows = int(warmup * count if warmup < 1 else warmup)
    # A short table, such as a few evaluations, is worth more whole than empty.
    return rows if rows < count else 0


def _valid_text(text: str) -> str:
    return re.sub(r"[\x00\ud800-\udfff]", "\ufffd", text)


def _logged_nan(chunks: list[MetricColumnChunk], count: int) -> NDArray[np.bool_]:
    flags = np.zeros(count, bool)
    for chunk in chunks:
        if chunk.values.dtype.kind == "f":  # Not None, which says that there is no value.
            flags[chunk.rows] = np.isnan(chunk.values).any(axis=tuple(range(1, chunk.values.ndim)))
    return flags


def _to_array(chunks: list[MetricColumnChunk], count: int) -> NDArray[Any]:
    if any(isinstance(x, str) for c in chunks if c.values.dtype == object for x in c.values):
        texts = np.full(count, "", object)
        for rows, values in chunks:
            texts[rows] = ["" if x is None else _valid_text(str(x)) for x in values.tolist()]
        return texts

    arrays = [c.values.astype(float) if c.values.dtype == object else c.values for c in chunks]
    rank = max(array.ndim for array in arrays)
    arrays = [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]
    shape = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))
    is_full = sum(map(len, arrays)) == count and all(a.shape[1:] == shape for a in arrays)
    if is_full:
        result = np.empty((count, *shape), np.result_type(*{array.dtype for array in arrays}))
    else:
        result = np.full((count, *shape), np.nan)
    for chunk, array in zip(chunks, arrays, strict=True):
        corner: Any = (chunk.rows, *map(slice, array.shape[1:]))
        result[corner] = array
    return result


def save_dataset(dataset: xr.Dataset, folder: Path, stem: str) -> Path:
    """Save a data set as netCDF-4, which is HDF5, or as classic netCDF without h5py."""
    has_hdf5 = all(map(importlib.util.find_spec, ("h5py", "h5netcdf")))
    path = folder / f"{stem}_dataset.{'h5' if has_hdf5 else 'nc'}"
    with atomic_write(path, is_durable=False) as partial:
        if has_hdf5:
            # In memory first: on a full disk HDF5 keeps its file open, and may crash at exit.
            buffer = io.BytesIO()
            dataset.to_netcdf(buffer, engine="h5netcdf")
            partial.write_bytes(buffer.getbuffer())
        else:
            _as_classic(dataset).to_netcdf(partial, engine=_classic_engine())
    return path


def _classic_engine() -> Literal["netcdf4", "scipy"]:
    """Return the library for classic netCDF. xarray would choose h5netcdf even without h5py."""
    if importlib.util.find_spec("netCDF4"):
        return "netcdf4"
    if importlib.util.find_spec("scipy"):
        return "scipy"
    raise missing_extra_error(ImportError(name="h5py or h5netcdf"), "runtime")


def _as_classic(dataset: xr.Dataset) -> xr.Dataset:
    """Convert to the ASCII names and 32-bit integers that SciPy needs. `long_name` stays."""
    names = list(map(str, {**dataset.variables, **dataset.sizes}))
    taken, renamed = set(filter(_CLASSIC_NAME.fullmatch, names)), {}
    for name in names:
        if not _CLASSIC_NAME.fullmatch(name):
            escaped = re.sub(r"[^0-9A-Za-z_]", lambda letter: f"u{ord(letter[0]):04x}", name)
            renamed[name] = deduplicate_name(f"_{escaped}", taken, key=str)
    dataset = dataset.rename(renamed).copy()
    for variable, values in dataset.variables.items():
        if values.dtype.kind in "iu" and (values != values.astype(np.int32)).any():
            dataset[variable] = values.astype(float)
    return dataset
