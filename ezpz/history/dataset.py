"""Turns a table into an xarray data set, and saves it."""

import importlib.util
import io
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ezpz._version import __version__
from ezpz.common.errors import missing_extra_error
from ezpz.common.files import atomic_write
from ezpz.history.table import ColumnChunk, MetricsTable, strip_group_prefix
from ezpz.output_paths import claim_unique_name

FORMAT = 1
NAN_FLAGS = "ancillary_variables"  # As in the CF conventions for netCDF.
_CLASSIC_NAME = re.compile(  # ASCII, and not the name of a type.
    r"(?!(byte|char|u?short|u?int(64)?|float|real|double|bool|string)$)\w[ -~]*(?<! )", re.ASCII
)


def make_dataset(table: MetricsTable, warmup: float | None, group: str | None = None) -> xr.Dataset:
    """One `draw` per update, NaN where an update lacked the key. A group drops its prefix.

    If a variable was given NaN as a value, its `ancillary_variables` attribute names a coordinate
    that is true for those draws.
    """
    count, columns, steps = table.columns(group)
    skipped = _warmup_rows(warmup or 0, count)
    taken = {"draw", "chain"}
    variables: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    nan_flags: dict[str, NDArray[np.bool_]] = {}
    for key, label in strip_group_prefix(group, columns).items():
        pieces = columns[key]
        name = claim_unique_name(
            re.sub(r"[/\x00-\x1f\ud800-\udfff]|^\.$|^$", "_", label), taken, key=str
        )
        values = np.moveaxis(_fill(pieces, count)[skipped:], 0, -1)
        # The first vector names its dimension `chain`; one of another length needs its own.
        extra = [f"{name}_dim{axis}" for axis in range(values.ndim - 1)]
        if extra and sizes.setdefault("chain", len(values)) == len(values):
            extra[0] = "chain"
        variables[name] = ([*extra, "draw"], values, {"long_name": _storable(label)})
        if values.dtype.kind == "f" and (flags := _logged_nan(pieces, count)[skipped:]).any():
            nan_flags[name] = flags
    coordinates: dict[str, Any] = {"draw": np.arange(count - skipped)}
    coordinates |= {name: np.arange(size) for name, size in sizes.items()}
    if steps and "step" not in taken:
        coordinates["step"] = ("draw", _fill(steps, count)[skipped:])
    shared: dict[bytes, str] = {}  # When a run diverges, most of its metrics do so together.
    for name, flags in nan_flags.items():
        if (pattern := flags.tobytes()) not in shared:
            shared[pattern] = claim_unique_name("logged_nan", taken, key=str)
            coordinates[shared[pattern]] = ("draw", flags)
        variables[name][2][NAN_FLAGS] = shared[pattern]
    attributes = {"format": FORMAT, "ezpz_version": __version__, "warmup_rows": skipped}
    return xr.Dataset(variables, coordinates, attributes)


def make_datasets(table: MetricsTable, warmup: float | None) -> dict[str, xr.Dataset]:
    """Return a data set per group if there are several; else the one, under ""."""
    groups = table.groups()
    if len(groups) < 2:
        return {"": make_dataset(table, warmup)}
    return {group: make_dataset(table, warmup, group) for group in groups}


def _warmup_rows(warmup: float, count: int) -> int:
    if warmup < 0:
        raise ValueError(f"warmup={warmup} is negative; give a number of rows, or a fraction")
    rows = int(warmup * count if warmup < 1 else warmup)
    # A short table, such as a few evaluations, is worth more whole than empty.
    return rows if rows < count else 0


def _storable(text: str) -> str:
    return re.sub(r"[\x00\ud800-\udfff]", "\ufffd", text)


def _logged_nan(pieces: list[ColumnChunk], count: int) -> NDArray[np.bool_]:
    flags = np.zeros(count, bool)
    for piece in pieces:
        if piece.values.dtype.kind == "f":  # Not None, which says that there is no value.
            flags[piece.rows] = np.isnan(piece.values).any(axis=tuple(range(1, piece.values.ndim)))
    return flags


def _fill(pieces: list[ColumnChunk], count: int) -> NDArray[Any]:
    if any(isinstance(x, str) for p in pieces if p.values.dtype == object for x in p.values):
        texts = np.full(count, "", object)
        for piece in pieces:
            texts[piece.rows] = [
                "" if x is None else _storable(str(x)) for x in piece.values.tolist()
            ]
        return texts

    arrays = [p.values.astype(float) if p.values.dtype == object else p.values for p in pieces]
    rank = max(array.ndim for array in arrays)
    arrays = [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]
    shape = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))
    is_full = sum(map(len, arrays)) == count and all(a.shape[1:] == shape for a in arrays)
    if is_full:
        result = np.empty((count, *shape), np.result_type(*{array.dtype for array in arrays}))
    else:
        result = np.full((count, *shape), np.nan)
    for piece, array in zip(pieces, arrays, strict=True):
        corner: Any = (piece.rows, *map(slice, array.shape[1:]))
        result[corner] = array
    return result


def save_dataset(dataset: xr.Dataset, folder: Path, stem: str) -> Path:
    """Write netCDF-4, which is HDF5 with one array per variable; classic netCDF without h5py."""
    has_hdf5 = all(map(importlib.util.find_spec, ("h5py", "h5netcdf")))
    path = folder / f"{stem}_dataset.{'h5' if has_hdf5 else 'nc'}"
    with atomic_write(path, is_durable=False) as partial:
        if has_hdf5:
            # In memory first: on a full disk HDF5 keeps its file open, and may crash at exit.
            dataset.to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
            partial.write_bytes(buffer.getbuffer())
        else:
            _as_classic(dataset).to_netcdf(partial, engine=_classic_engine())
    return path


def _classic_engine() -> Literal["netcdf4", "scipy"]:
    """xarray itself would choose h5netcdf even without h5py."""
    if importlib.util.find_spec("netCDF4"):
        return "netcdf4"
    if importlib.util.find_spec("scipy"):
        return "scipy"
    raise missing_extra_error(ImportError(name="h5py or h5netcdf"), "runtime")


def _as_classic(dataset: xr.Dataset) -> xr.Dataset:
    """SciPy's netCDF takes only ASCII names and 32-bit integers. `long_name` keeps the key."""
    names = list(map(str, {**dataset.variables, **dataset.sizes}))
    taken = set(filter(_CLASSIC_NAME.fullmatch, names))
    renamed = {
        name: claim_unique_name("_" + re.sub(r"[^0-9A-Za-z_]", _code_of, name), taken, key=str)
        for name in names
        if not _CLASSIC_NAME.fullmatch(name)
    }
    dataset = dataset.rename(renamed).copy()
    for name, values in dataset.variables.items():
        if values.dtype.kind in "iu" and (values != values.astype(np.int32)).any():
            dataset[name] = values.astype(float)
    return dataset


def _code_of(letter: re.Match[str]) -> str:
    return f"u{ord(letter[0]):04x}"
