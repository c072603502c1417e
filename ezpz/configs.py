"""Which scheduler this machine has, where a run keeps its files, and DeepSpeed's settings."""

import os
import sys
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers import installed_scheduler, scheduler_with_job
from ezpz.cluster.sites import built_in_sites
from ezpz.common.errors import EzpzError
from ezpz.common.text import SETTINGS_LIMIT, read_json, read_yaml
from ezpz.distributed.world import get_machine

__all__ = ["PathLike", "get_scheduler", "load_ds_config"]

PathLike = str | os.PathLike[str]

_WITHOUT_SITE_FILE = {"Sirius": "PBS", "Sophia": "PBS"}


def get_scheduler() -> str:
    """Return "PBS", "SLURM" or "UNKNOWN", inside a job or not."""
    if chosen := os.environ.get("EZPZ_SCHEDULER", "").upper():
        return chosen if chosen in ("PBS", "SLURM") else "UNKNOWN"
    if scheduler := scheduler_with_job(os.environ):
        return scheduler.name.upper()
    installed = installed_scheduler()
    on_path = installed.name.upper() if installed else "UNKNOWN"
    by_machine = {site.name: site.scheduler.name.upper() for site in built_in_sites()}
    return (by_machine | _WITHOUT_SITE_FILE).get(get_machine(), on_path)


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


def work_dir() -> Path:
    return Path(os.environ.get("PBS_O_WORKDIR") or os.environ.get("SLURM_SUBMIT_DIR") or Path.cwd())


def script_path() -> Path:
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "python").absolute()
