"""Which scheduler this machine has, and where a run keeps its files."""

import os
import sys
from pathlib import Path

from ezpz.cluster.schedulers import installed_scheduler, scheduler_with_job
from ezpz.cluster.sites import built_in_sites
from ezpz.distributed.world import get_machine

__all__ = ["get_scheduler"]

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


def work_dir() -> Path:
    return Path(os.environ.get("PBS_O_WORKDIR") or os.environ.get("SLURM_SUBMIT_DIR") or Path.cwd())


def script_path() -> Path:
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "python").absolute()
