"""What a site gives to the commands that build, download and unpack."""

import os
import shlex
import socket
import sys
from pathlib import Path

from ezpz.cluster.allocation import find_hosts
from ezpz.cluster.gpus import Gpus
from ezpz.cluster.schedulers import active_scheduler, installed_scheduler
from ezpz.cluster.sites import choose_site
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError
from ezpz.engines import NoEngineError
from ezpz.engines.base import Engine
from ezpz.launch.planning.gpu_survey import ask_nodes
from ezpz.launch.planning.prepare import site_engine
from ezpz.launch.planning.request import Request
from ezpz.launch.planning.storage import find_scratch


def _this_site() -> Site | None:
    return choose_site(None, socket.gethostname(), os.environ)


def use_site(name: str | None) -> None:
    """Make all that follows take this site for the one it is at."""
    if name:
        os.environ["EZPZ_SITE"] = name


def _target_gpus() -> Gpus | None:
    """Return the GPUs that an image will run on. None on a login node, outside a job."""
    allocation = find_hosts(os.environ)
    is_login_node = installed_scheduler() and os.environ.get("EZPZ_SCHEDULER") != "none"
    if allocation.is_lone_machine and is_login_node:
        return None
    if allocation.local_host:
        allocation = allocation._replace(slots={allocation.local_host: 1})
    return ask_nodes(allocation, Request())


def _say(text: str) -> None:
    print(f"ezpz: {text}", file=sys.stderr)


def sites_vendor() -> str:
    if (site := _this_site()) and site.gpus.vendor:
        return site.gpus.vendor
    if (gpus := _target_gpus()) and gpus.vendor:
        return gpus.vendor
    why = "there is no GPU here" if gpus else "the compute nodes' GPUs do not show from here"
    _say(f"{why}, so the vendor is cpu; see --vendor")
    return "cpu"


def sites_torch(vendor: str) -> str | None:
    """Return the torch that suits this site and its GPUs, and say so. None: the default."""
    from ezpz.images.toolkits import match_torch

    gpus = _target_gpus() if vendor == "cuda" else None
    if not (match := match_torch(vendor, _this_site(), gpus or Gpus())):
        return None
    _say(f"taking torch {match.torch}, for {match.why}")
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
    except NoEngineError as error:
        has_scheduler = (site and site.scheduler.name) or installed_scheduler()
        if active_scheduler(os.environ) or not has_scheduler:
            raise
        command = shlex.join([sys.executable, "-m", "ezpz", *sys.argv[1:]])
        raise EzpzError(
            f"{error.cause}; run `module load apptainer`, or "
            f"use a compute node: ezpz submit --no-launch --env true -- {command}"
        ) from None
