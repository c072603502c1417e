"""Which scheduler this machine has, where a run keeps its files, and DeepSpeed's settings."""

import os
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import SETTINGS_LIMIT, read_json, read_yaml

__all__ = ["PathLike", "get_scheduler", "load_ds_config"]

PathLike = str | os.PathLike[str]


def load_ds_config(fpath: PathLike) -> dict[str, Any]:
    """Return the settings in a `.json` or `.yaml` file."""
    path = Path(fpath)
    readers = {".json": read_json, ".yaml": read_yaml, ".yml": read_yaml}
    if not (read := readers.get(path.suffix.lower())):
        raise EzpzError(f"{path} is neither .json nor .yaml; rename it for what it holds")
    config = read(path, SETTINGS_LIMIT)
    if not isinstance(config, dict):
        raise EzpzError(f"{path} holds no table of settings; name DeepSpeed's configuration")
    return config
