"""The format of a run record, the JSON file that `launch.recorder` writes for each launch.

A record that is read may be damaged or someone else's, so its shape is checked first.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ezpz.common import text
from ezpz.common.errors import EzpzError
from ezpz.store import Store

RECORD_FORMAT = 1

Record = dict[str, Any]

PATH_VARIABLES = r".*_(DIR|HOME|CACHE|PATH|FILE|ROOT)"
LIBRARY_VARIABLES = (
    rf"(?!{PATH_VARIABLES}$)"
    r"((ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM|DEEPSPEED|DS|PL|LIGHTNING|TRANSFORMERS|PEFT"
    r"|TRL|BNB|TOKENIZERS|TORCHINDUCTOR|TORCHDYNAMO|TRITON|NVTE|XFORMERS|FLASH_ATTENTION|CUBLASLT"
    r"|MIOPEN|ROCBLAS|IPEX|XLA|JAX|KERAS)_.*|OPENBLAS_NUM_THREADS|CUDA_DEVICE_MAX_CONNECTIONS)"
)
"""The settings of training libraries. Records from before inputs were listed lack them."""
NUMERICS_VARIABLES = (
    r"(TORCH|PYTORCH|MKL|CUBLAS|CUDNN|ONEDNN|DNNL|ATEN)_.*|NVIDIA_TF32_OVERRIDE|OMP_NUM_THREADS"
    rf"|PYTHONHASHSEED|NCCL_(ALGO|PROTO)|{LIBRARY_VARIABLES}"
)
"""The variables that affect results on any machine, which a rerun restores."""
RECORDED_VARIABLES = (
    rf"{NUMERICS_VARIABLES}|(NCCL|RCCL|CCL|FI|GLOO|UCX|ZE|SYCL|OMP|KMP|HSA)_.*"
    r"|.*_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
)

_HEAD_BYTES = 8192
_NUMBER, _NULL = (int, float), type(None)
_NAME, _VARIABLE, _COMMIT, _ABSOLUTE = r"\w[\w.-]{0,200}", r"[^=\0]+", "[0-9a-f]{7,64}", r"/[^\0]*"
_TEXT = "[^\0\ud800-\udc7f\udd00-\udfff]*"
"""What a path or an argument can hold."""
# In these shapes a string is a pattern for `_TEXT`, a tuple is a choice, and a list holds its
# items' shape. A dict has an object's keys, which may be absent if they end in ?, or under * the
# shapes of any key and its value.
_CHANGES = {"patch": str, "files": {"*": (_TEXT, {"text": str, "is_executable": bool})}}
_INPUTS = {
    "named": [_TEXT],
    "files": {"*": (_TEXT, {"size": _NUMBER, "mtime": _NUMBER})},
    "folders": {"*": (_TEXT, [_TEXT])},
    "unlisted": [_TEXT],
    "private?": [_TEXT],
    "skipped?": [_TEXT],
    "secret_lines?": {"*": (_TEXT, int)},
    "rewritten?": [_TEXT],
    "hub?": {"*": (_NAME, {"*": ("[0-9a-f]{40}", (_NULL, _NAME))})},
}
_SHAPE = {
    "id": _NAME,
    "ezpz": _TEXT,
    "command": [_TEXT],
    "directory": _ABSOLUTE,
    "image": (_NULL, {"name": _TEXT, "path": (_NULL, _TEXT), "sha256": (_NULL, "[0-9a-f]{64}")}),
    "binds": [_TEXT],
    "gpu": (_NULL, _TEXT),
    "hosts": _TEXT,
    "layout": {"nodes": _NUMBER, "ranks_per_node": _NUMBER},
    "machine": dict,
    "exports": {"*": (_VARIABLE, _TEXT)},
    "variables": {"*": (_VARIABLE, _TEXT)},
    "code": {
        "root": _ABSOLUTE,
        "commit": (_NULL, _COMMIT),
        "changes": (_NULL, _CHANGES),
        "submodules?": {"*": (_TEXT, _COMMIT)},
        "left_out?": {"*": (_TEXT, _TEXT)},
        "secret_lines?": {"*": (_TEXT, int)},
    },
    "inputs?": (_NULL, _INPUTS),
    "once_per_node?": (_NULL, bool),
    "independent?": bool,
    "metrics?": [_TEXT],
    "metrics_since?": _NUMBER,
    "secret_variables?": [_TEXT],
    "secret_names?": [_TEXT],
    "lacks?": {"*": (_TEXT, _TEXT)},
    "packed_as_edited?": [_TEXT],
    "metrics_marks?": {"*": (_TEXT, r"\d{1,15}-[0-9a-f]{32}")},
}


def read_record(file: Path) -> Record:
    """Read the JSON file that records a run, and raise if it is damaged or of a newer format."""
    remedy = "name one that a launch wrote, or first `ezpz image import` an archive"
    try:
        record = text.parse_json(text.read_bytes(file, text.JSON_LIMIT), text.display_path(file))
    except OSError as error:
        cause = error.strerror
        raise EzpzError(f"cannot read the record {file}: {cause}; check its path") from None
    except text.LimitError as error:
        raise EzpzError(f"{str(error).rpartition(';')[0]}; for a run record, {remedy}") from None
    except text.InputError:
        record = None
    version = text.read_format_number(record)
    if version is None:
        raise EzpzError(f"{file} is no run record, or is damaged; {remedy}")
    if version > RECORD_FORMAT:
        raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
    if record.get("code", {}) is None:
        raise EzpzError(f"{file} is of a run that was killed as it started; use another record")
    if fault := next(_record_faults(record), None):
        raise EzpzError(f"the record {file} is damaged: {fault}; get it again from who made it")
    for name in ("nodes", "ranks_per_node"):  # Some JSON tools write 1 as 1.0.
        record["layout"][name] = int(record["layout"][name])
    return {**record, "format": version}


def _record_faults(record: Record) -> Iterator[str]:
    yield from _shape_faults(record, _SHAPE, "")
    if not record["command"]:
        yield "its command is empty"
    for name in ("nodes", "ranks_per_node"):
        if not 1 <= record["layout"][name] < 1e9 or record["layout"][name] % 1:
            yield f"its layout.{name} is no count"


def _shape_faults(value: Any, shape: Any, where: str) -> Iterator[str]:
    """Yield what is wrong with a value. `where` is its dotted name in the record."""
    wrong = f"its {where[:100]} is not what a launch writes"
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if isinstance(shape, tuple):
        faults = [next(_shape_faults(value, choice, where), "") for choice in shape]
        if all(faults):
            yield faults[-1]
    elif not isinstance(value, kind):
        yield wrong
    elif isinstance(shape, str):
        if not (re.fullmatch(_TEXT, value) and re.fullmatch(shape, value)):
            yield wrong
    elif isinstance(shape, list):
        for item in value:
            yield from _shape_faults(item, shape[0], where)
    elif isinstance(shape, dict) and "*" in shape:
        for key, item in value.items():
            yield from _shape_faults(key, shape["*"][0], where)
            yield from _shape_faults(item, shape["*"][1], where)
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            name = key.rstrip("?")
            dotted = f"{where}.{name}".lstrip(".")
            if name in value:
                yield from _shape_faults(value[name], inner, dotted)
            elif name == key:
                yield f"it has no {dotted}"


def read_record_head(file: str) -> Record:
    """Read the start of a run's JSON record, unchecked. Its `code` and `inputs` may be absent."""
    with text.open_bytes(file) as stream:
        head, cut, _ = stream.read(_HEAD_BYTES).partition(b',\n  "code": ')
    if cut and b'\n  "outcome": ' in head:  # Earlier releases wrote the outcome last.
        return dict(text.parse_json(head + b"}", file))
    return dict(text.read_json(Path(file)))


def find_stored_record(store: Store, launch_id: str) -> Record | None:
    """Return the JSON record of this user's launch with this id from EZPZ_HOME, if readable."""
    for file in store.runs.glob(f"[0-9]*-{glob.escape(launch_id)}.json"):
        with contextlib.suppress(OSError, EzpzError):
            if file.stat().st_uid == os.getuid():
                return read_record(file)
    return None


def is_users_own_record(record: Record, store: Store) -> bool:
    """Return whether a run's record matches one that this user's own launch left in EZPZ_HOME.

    A file's owner proves nothing, since a download belongs to whoever downloads it.
    """
    stored = find_stored_record(store, record["id"])
    if not stored or stored.get("is_guests"):  # A confined rerun of someone else's record.
        return False
    keys = ("command", "directory", "image", "binds", "exports", "variables", "code", "is_guests")
    return all(record.get(key) == stored.get(key) for key in keys)


def records_using_image(store: Store, sha256: str) -> Iterator[Path]:
    """Yield the run records under EZPZ_HOME that name the container image with this digest."""
    for file in sorted(store.runs.glob("*.json")):
        with contextlib.suppress(OSError, text.InputError):
            if f'"sha256": "{sha256}"'.encode() in text.read_bytes(file, text.JSON_LIMIT):
                yield file
