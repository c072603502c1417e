"""Finds what this site offers for building or pulling an image: engine, proxy, scratch and GPUs.

These work on the process's own environment, since the tools that a build starts inherit it.
"""

import os
import shlex
import socket
import sys
from pathlib import Path

from ezpz.cluster.allocation import hosts_only_allocation
from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.schedulers import active_scheduler, installed_scheduler
from ezpz.cluster.sites import choose_site, find_scratch_dir
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError
from ezpz.common.output import say
from ezpz.control.node_survey import query_node_gpus
from ezpz.engines import NoEngineError, find_site_engine
from ezpz.engines.base import Engine


def _this_site() -> Site | None:
    return choose_site(None, socket.gethostname(), os.environ)


def set_site_env_var(name: str | None) -> None:
    """Set `EZPZ_SITE`, so that this process and its children use the named cluster's settings."""
    if name:
        os.environ["EZPZ_SITE"] = name


def _target_gpus() -> NodeGpus | None:
    """Return the GPUs that an image will run on. None on a login node, outside a job."""
    allocation = hosts_only_allocation(os.environ)
    is_login_node = installed_scheduler() and os.environ.get("EZPZ_SCHEDULER") != "none"
    if allocation.is_standalone_machine and is_login_node:
        return None
    hosts = [allocation.local_host] if allocation.local_host else allocation.hosts
    return query_node_gpus(allocation, hosts)


def default_gpu_vendor() -> str:
    """Return the GPU vendor to build for: the site's, or the compute nodes', or else `cpu`."""
    site = _this_site()
    if site and site.gpus.vendor:
        return site.gpus.vendor
    gpus = _target_gpus()
    if gpus and gpus.vendor:
        return gpus.vendor
    why = "there is no GPU here" if gpus else "the compute nodes' GPUs do not show from here"
    say(f"{why}, so the vendor is cpu; see --vendor")
    return "cpu"


def torch_version_for_site(vendor: str) -> str | None:
    """Return and print the torch version that suits this cluster's GPUs, or None if any will do."""
    from ezpz.images.toolkits import match_torch_to_site

    gpus = _target_gpus() if vendor == "cuda" else None
    match = match_torch_to_site(vendor, _this_site(), gpus or NodeGpus())
    if not match:
        return None
    say(f"taking torch {match.torch}, for {match.why}")
    return match.torch


def use_site_proxy() -> Site | None:
    """Export the site's HTTP proxy inside a job, since compute nodes need it. Return the site."""
    site = _this_site()
    if site and active_scheduler(os.environ):
        os.environ.update(site.proxy_variables(os.environ))
    return site


def site_scratch_folder() -> Path:
    """Return the folder in which to build, convert or unpack an image at this site."""
    return find_scratch_dir(_this_site(), os.environ)


def has_container_engine(wanted: str | None) -> bool:
    """Return whether this machine has a container engine, or the one named `wanted`."""
    try:
        find_site_engine(_this_site(), wanted)
    except EzpzError:
        return False
    return True


def find_engine_and_scratch(wanted: str | None) -> tuple[Engine, Path]:
    """Return the container engine for a build or a download, and a folder for scratch files."""
    site = use_site_proxy()
    try:
        return find_site_engine(site, wanted), find_scratch_dir(site, os.environ)
    except NoEngineError as error:
        has_scheduler = (site and site.scheduler.name) or installed_scheduler()
        if active_scheduler(os.environ) or not has_scheduler:
            raise
        command = shlex.join([sys.executable, "-m", "ezpz", *sys.argv[1:]])
        raise EzpzError(
            f"{error.cause}; run `module load apptainer`, or "
            f"use a compute node: ezpz submit --no-launch --env true -- {command}"
        ) from None
