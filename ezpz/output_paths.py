"""MERGED"""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

# MERGED from ezpz.configs


def work_dir() -> Path:
    return Path(os.environ.get("PBS_O_WORKDIR") or os.environ.get("SLURM_SUBMIT_DIR") or Path.cwd())


def script_path() -> Path:
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "python").absolute()


# MERGED from ezpz.utils.text

_MAX_NAME_BYTES = 120


def get_timestamp(fstr: str | None = None) -> str:
    return time.strftime(fstr or "%Y-%m-%d-%H%M%S")


def safe_file_name(text: str) -> str:
    """Return a name that stays in its folder and needs no quoting."""
    name = re.sub(r"[^\w.+=@-]|^[.-]", "_", text) or "_"
    if len(encoded := name.encode()) > _MAX_NAME_BYTES:
        start = encoded[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
        return f"{start}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def claim_unique_name(name: str, taken: set[str], key: Callable[[str], str] = str.casefold) -> str:
    """Return `name`, numbered if need be, and add it to `taken`. Some disks ignore case."""
    result, number = name, 1
    while key(result) in taken:
        result = f"{name}_{(number := number + 1)}"
    taken.add(key(result))
    return result
