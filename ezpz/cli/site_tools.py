"""What a site gives to the commands that build, download and unpack."""

import os
import shlex
import socket
import sys
from pathlib import Path

from ezpz.cluster.gpus import detect_gpus, nvidia_driver
from ezpz.cluster.schedulers import active_scheduler, installed_scheduler
from ezpz.cluster.sites import choose_site
from ezpz.cluster.sites.schema import Site
from ezpz.engines import NoEngine
from ezpz.engines.interface import Engine
from ezpz.errors import EzpzError
from ezpz.launch.planning.prepare import site_engine
from ezpz.launch.planning.storage import find_scratch


def _this_site() -> Site | None:
    return choose_site(None, socket.gethostname(), os.environ)


def use_site(name: str | None) -> None:
    """Make all that follows take this site for the one it is at."""
    if name:
        os.environ["EZPZ_SITE"] = name


def sites_vendor() -> str:
    site = _this_site()
    vendor = (site.gpus.vendor if site else None) or detect_gpus(os.environ).vendor
    if not vendor:
        print("ezpz: there is no GPU here, so the vendor is cpu; see --vendor", file=sys.stderr)
    return vendor or "cpu"


def sites_torch(vendor: str) -> str | None:
    """Return the torch that suits this site and driver, and say so. None: the vendor's default."""
    from ezpz.images.toolkits import match_torch

    if not (match := match_torch(vendor, _this_site(), nvidia_driver())):
        return None
    print(f"ezpz: taking torch {match.torch}, for {match.why}", file=sys.stderr)
    return match.torch


def use_sites_proxy() -> Site | None:
    """It is for compute nodes. Login nodes reach the internet without it."""
    if (site := _this_site()) and active_scheduler(os.environ):
        os.environ.update(site.proxy_variables(os.environ))
    return site


def site_scratch() -> Path:
    return find_scratch(_this_site())


def has_engine(wanted: str | None) -> bool:
    try:
        site_engine(_this_site(), wanted)
    except EzpzError:
        return False
    return True


def site_tools(wanted: str | None) -> tuple[Engine, Path]:
    """Return the engine, and a folder for scratch files."""
    site = use_sites_proxy()
    try:
        return site_engine(site, wanted), find_scratch(site)
    except NoEngine as error:
        has_scheduler = (site and site.scheduler.name) or installed_scheduler()
        if active_scheduler(os.environ) or not has_scheduler:
            raise
        command = shlex.join([sys.executable, "-m", "ezpz", *sys.argv[1:]])
        raise EzpzError(
            f"{error.cause}; run `module load apptainer`, or "
            f"use a compute node: ezpz submit --no-launch --env true -- {command}"
        ) from None
