"""What a site gives to the commands that build, download and unpack."""

import os
import shlex
import socket
import sys
from pathlib import Path

from ezpz.cluster.allocation import find_hosts
from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.schedulers import active_scheduler, installed_scheduler
from ezpz.cluster.sites import choose_site, find_scratch_dir
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError
from ezpz.control.node_survey import query_node_gpus
from ezpz.engines import NoEngineError, find_site_engine
from ezpz.engines.base import Engine
from ezpz.launch.request import LaunchRequest


def _this_site() -> Site | None:
    return choose_site(None, socket.gethostname(), os.environ)


def _target_gpus() -> NodeGpus | None:
    """Return the GPUs that an image will run on. None on a login node, outside a job."""
    allocation = find_hosts(os.environ)
    is_login_node = installed_scheduler() and os.environ.get("EZPZ_SCHEDULER") != "none"
    if allocation.is_standalone_machine and is_login_node:
        return None
    if allocation.local_host:
        allocation = allocation._replace(slots={allocation.local_host: 1})
    return query_node_gpus(allocation, LaunchRequest())


def _say(text: str) -> None:
    print(f"ezpz: {text}", file=sys.stderr)


def default_gpu_vendor() -> str:
    if (site := _this_site()) and site.gpus.vendor:
        return site.gpus.vendor
    if (gpus := _target_gpus()) and gpus.vendor:
        return gpus.vendor
    why = "there is no GPU here" if gpus else "the compute nodes' GPUs do not show from here"
    _say(f"{why}, so the vendor is cpu; see --vendor")
    return "cpu"


def torch_version_for_site(vendor: str) -> str | None:
    """Return the torch that suits this site and its GPUs, and say so. None: the default."""
    from ezpz.images.toolkits import match_torch_to_site

    gpus = _target_gpus() if vendor == "cuda" else None
    if not (match := match_torch_to_site(vendor, _this_site(), gpus or NodeGpus())):
        return None
    _say(f"taking torch {match.torch}, for {match.why}")
    return match.torch


def use_site_proxy() -> Site | None:
    """It is for compute nodes. Login nodes reach the internet without it."""
    if (site := _this_site()) and active_scheduler(os.environ):
        os.environ.update(site.proxy_variables(os.environ))
    return site


def site_scratch_folder() -> Path:
    return find_scratch_dir(_this_site())


def has_container_engine(wanted: str | None) -> bool:
    try:
        find_site_engine(_this_site(), wanted)
    except EzpzError:
        return False
    return True


def find_engine_and_scratch(wanted: str | None) -> tuple[Engine, Path]:
    """Return the engine, and a folder for scratch files."""
    site = use_site_proxy()
    try:
        return find_site_engine(site, wanted), find_scratch_dir(site)
    except NoEngineError as error:
        has_scheduler = (site and site.scheduler.name) or installed_scheduler()
        if active_scheduler(os.environ) or not has_scheduler:
            raise
        command = shlex.join([sys.executable, "-m", "ezpz", *sys.argv[1:]])
        raise EzpzError(
            f"{error.cause}; run `module load apptainer`, or "
            f"use a compute node: ezpz submit --no-launch --env true -- {command}"
        ) from None
