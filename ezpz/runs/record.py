"""Reads a run record, which may be damaged, or someone else's."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import (
    JSON_LIMIT,
    InputError,
    LimitError,
    display_path,
    format_version,
    open_bytes,
    parse_json,
    read_bytes,
)
from ezpz.runs import Record
from ezpz.store import Store

# MERGED ezpz.provenance.variables
# Which variables a record keeps.

_OF_TORCH = (
    r"(TORCH|PYTORCH|MKL|CUBLAS|CUDNN|ONEDNN|DNNL|ATEN)_.*|NVIDIA_TF32_OVERRIDE|OMP_NUM_THREADS"
    r"|PYTHONHASHSEED|NCCL_(ALGO|PROTO)"
)
PLACE = re.compile(r".*_(DIR|HOME|CACHE|PATH|FILE|ROOT)")
OF_LIBRARIES = re.compile(
    rf"(?!{PLACE.pattern}$)"
    r"((ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM|DEEPSPEED|DS|PL|LIGHTNING|TRANSFORMERS|PEFT"
    r"|TRL|BNB|TOKENIZERS|TORCHINDUCTOR|TORCHDYNAMO|TRITON|NVTE|XFORMERS|FLASH_ATTENTION|CUBLASLT"
    r"|MIOPEN|ROCBLAS|IPEX|XLA|JAX|KERAS)_.*|OPENBLAS_NUM_THREADS|CUDA_DEVICE_MAX_CONNECTIONS)"
)
"""Records that list no inputs lack these too."""
CHANGES_RESULTS = re.compile(f"{_OF_TORCH}|{OF_LIBRARIES.pattern}")
"""A rerun takes these over, since they bear on the arithmetic and not on a machine."""
RECORDED = re.compile(
    rf"{CHANGES_RESULTS.pattern}|(NCCL|RCCL|CCL|FI|GLOO|UCX|ZE|SYCL|OMP|KMP|HSA)_.*"
    r"|.*_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
)


# MERGED ezpz.provenance.reading
# Reads a run record, which may be damaged, or someone else's.

_NUMBER = (int, float)
_NAME = re.compile(r"\w[\w.-]{0,200}")
_VARIABLE = re.compile(r"[^=\0]+")
_ANY_TEXT = re.compile(".*", re.DOTALL)
_TEXT = re.compile("[^\0\ud800-\udc7f\udd00-\udfff]*")
"""What a path or an argument can hold."""
_NONE = type(None)
# A type or a pattern is itself, a tuple a choice, a list a list of that, and a dict an object. Its
# key is a name, which may be absent if it ends in ?, or else the shape of any key.
_SHAPE = {
    "id": _NAME,
    "ezpz": str,
    "command": [str],
    "directory": re.compile(r"/[^\0]*"),
    "image": (
        _NONE,
        {"name": str, "path": (_NONE, str), "sha256": (_NONE, re.compile("[0-9a-f]{64}"))},
    ),
    "binds": [str],
    "gpu": (_NONE, str),
    "hosts": str,
    "layout": {"nodes": _NUMBER, "ranks_per_node": _NUMBER},
    "machine": dict,
    "exports": {_VARIABLE: str},
    "variables": {_VARIABLE: str},
    "code": {
        "root": re.compile(r"/[^\0]*"),
        "commit": (_NONE, re.compile("[0-9a-f]{7,64}")),
        "changes": (
            _NONE,
            {"patch": _ANY_TEXT, "files": {str: {"text": _ANY_TEXT, "is_executable": bool}}},
        ),
        "submodules?": {str: re.compile("[0-9a-f]{7,64}")},
        "left_out?": {str: str},
        "secret_lines?": {str: int},
    },
    "inputs?": (
        _NONE,
        {
            "named": [str],
            "files": {str: {"size": _NUMBER, "mtime": _NUMBER}},
            "folders": {str: [str]},
            "unlisted": [str],
            "private?": [str],
            "skipped?": [str],
            "secret_lines?": {str: int},
            "rewritten?": [str],
            "hub?": {_NAME: {re.compile("[0-9a-f]{40}"): (_NONE, _NAME)}},
        },
    ),
    "metrics?": [str],
    "metrics_since?": _NUMBER,
    "secret_variables?": [str],
    "secret_names?": [str],
    "lacks?": {str: str},
    "packed_as_edited?": [str],
    "metrics_marks?": {str: re.compile(r"\d{1,15}-[0-9a-f]{32}")},
}
_WHAT_RUNS = ("command", "directory", "image", "binds", "exports", "variables", "code", "is_guests")


def read_record(file: Path) -> Record:
    remedy = "name one that a launch wrote, or first `ezpz image import` an archive"
    try:
        record = parse_json(read_bytes(file, JSON_LIMIT), display_path(file))
    except OSError as error:
        raise EzpzError(
            f"cannot read the record {file}: {error.strerror}; check its path"
        ) from None
    except LimitError as error:
        raise EzpzError(f"{str(error).rpartition(';')[0]}; for a run record, {remedy}") from None
    except InputError:
        record = None
    if (version := format_version(record)) is None:
        raise EzpzError(f"{file} is no run record, or is damaged; {remedy}")
    if version > RECORD_FORMAT:
        raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
    record["format"] = version
    if record.get("code", {}) is None:
        raise EzpzError(f"{file} is of a run that was killed as it started; use another record")
    fault = _fault(record, _SHAPE, "") or ("" if record["command"] else "its command is empty")
    for name in () if fault else ("nodes", "ranks_per_node"):
        if not 1 <= (count := record["layout"][name]) < 1e9 or count % 1:
            fault = f"its layout.{name} is no count"
        else:
            record["layout"][name] = int(count)  # Some JSON tools write 1 as 1.0.
    if fault:
        raise EzpzError(f"the record {file} is damaged: {fault}; get it again from who made it")
    return dict(record)


def _fault(value: Any, shape: Any, where: str) -> str:
    """Return what is wrong with the value, if anything."""
    wrong = f"its {where[:100]} is not what a launch writes"
    if isinstance(shape, tuple):
        faults = [_fault(value, one, where) for one in shape]
        return faults[-1] if all(faults) else ""
    if shape is str:
        shape = _TEXT
    if isinstance(shape, re.Pattern):
        is_text = isinstance(value, str) and (shape is _ANY_TEXT or _TEXT.fullmatch(value))
        return "" if is_text and shape.fullmatch(value) else wrong
    if isinstance(shape, type):
        return "" if isinstance(value, shape) else wrong
    if not isinstance(value, type(shape)):
        return wrong
    return next(filter(None, _faults_inside(value, shape, where)), "")


def _faults_inside(value: Any, shape: Any, where: str) -> Iterator[str]:
    if isinstance(shape, list):
        yield from (_fault(item, shape[0], where) for item in value)
        return
    for key, inner in shape.items():
        if not isinstance(key, str):
            yield from (_fault(k, key, where) or _fault(v, inner, where) for k, v in value.items())
        elif (name := key.rstrip("?")) in value:
            yield _fault(value[name], inner, f"{where}.{name}".lstrip("."))
        elif name == key:
            yield f"it has no {f'{where}.{name}'.lstrip('.')}"


def stored_record(store: Store, launch: str) -> Record | None:
    """Return the record that this user's launch of that id left in the store."""
    for file in store.runs.glob(f"[0-9]*-{glob.escape(launch)}.json"):
        with contextlib.suppress(OSError, EzpzError):
            if file.stat().st_uid == os.getuid():
                return read_record(file)
    return None


def is_own_record(record: Record, store: Store) -> bool:
    """A download belongs to who downloads it, so only the store's copy can vouch for a record."""
    kept = stored_record(store, record["id"])
    if not kept or kept.get("is_guests"):
        return False
    return all(record.get(key) == kept.get(key) for key in _WHAT_RUNS)


def records_using_image(store: Store, sha256: str) -> Iterator[Path]:
    for file in sorted(store.runs.glob("*.json")):
        with contextlib.suppress(OSError, InputError):
            if f'"sha256": "{sha256}"'.encode() in read_bytes(file, JSON_LIMIT):
                yield file


# MERGED from ezpz.provenance.record

RECORD_FORMAT = 1

_LONG_PARTS, _BRIEF_BYTES = ("code", "inputs"), 8192


def read_record_head(file: str) -> Record:
    """Return at least all but the code and the inputs, which may be a hundred times as long."""
    with open_bytes(file) as stream:
        brief, cut, _ = stream.read(_BRIEF_BYTES).partition(b',\n  "code": ')
    is_whole = cut and b'\n  "outcome": ' in brief  # Earlier releases wrote that last.
    record: Record = parse_json(
        brief + b"}" if is_whole else read_bytes(Path(file), JSON_LIMIT), file
    )
    return record
