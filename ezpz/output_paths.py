"""Where a training's logs and results go by default, and how their files are named."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ezpz.cluster.schedulers import job_submit_dir


def submit_dir() -> Path:
    """Return the directory from which the job was submitted, or else the current one."""
    return Path(job_submit_dir(os.environ) or Path.cwd())


def script_path() -> Path:
    """Return the absolute path of the running Python script."""
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "python").absolute()


_MAX_NAME_BYTES = 120


def get_timestamp(fstr: str | None = None) -> str:
    """Return the local time as text, by default in a form that suits a file name."""
    return time.strftime(fstr or "%Y-%m-%d-%H%M%S")


def safe_file_name(text: str) -> str:
    """Turn any text into a file name that stays in its folder and needs no quoting."""
    name = re.sub(r"[^\w.+=@-]|^[.-]", "_", text) or "_"
    encoded = name.encode()
    if len(encoded) > _MAX_NAME_BYTES:
        start = encoded[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
        return f"{start}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def deduplicate_name(name: str, taken: set[str], key: Callable[[str], str] = str.casefold) -> str:
    """Return `name`, numbered if the set `taken` has it (by default in any case), and add it."""
    result, number = name, 1
    while key(result) in taken:
        number += 1
        result = f"{name}_{number}"
    taken.add(key(result))
    return result
