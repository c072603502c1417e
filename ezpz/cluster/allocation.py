"""Discovers the nodes at hand."""

import collections
import functools
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.gpus import VENDOR_NAMES, Gpus, detect_gpus, shows_whole_cards
from ezpz.cluster.hostfile import read_hostfile
from ezpz.cluster.hostlist import fold
from ezpz.cluster.hostnames import HostIndex, merge_spellings
from ezpz.cluster.schedulers import SLURM, active_scheduler
from ezpz.cluster.schedulers.base import JobResources
from ezpz.cluster.sites import choose_site, detect_site
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError


class Allocation(NamedTuple):
    slots: Mapping[str, int]
    """The hosts in rank order, each with the tasks that the job or hostfile puts there."""
    scheduler: str | None = None
    hostfile: Path | None = None
    slots_are_stated: bool = False
    """Whether the user wrote the counts into a hostfile, which makes them a limit."""
    gpus: Gpus = Gpus()
    site: Site | None = None
    local_host: str | None = None
    """This machine, as it is spelt among the hosts."""
    resources: JobResources = JobResources()

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(self.slots)

    @property
    def suffixes(self) -> Sequence[str]:
        return self.site.detect.suffixes if self.site else ()

    @property
    def is_lone_machine(self) -> bool:
        return self.scheduler is None and self.hostfile is None


def find_hosts(
    env: Mapping[str, str],
    hostfile: Path | None = None,
    site_of: Callable[[str, Mapping[str, str]], Site | None] = detect_site,
) -> Allocation:
    """Take the hosts from `hostfile`, else `HOSTFILE`, else the job, else this machine."""
    scheduler = active_scheduler(env)
    if hostfile is None and env.get("HOSTFILE"):
        hostfile = Path(env["HOSTFILE"])

    stated = False
    if hostfile:
        listed = read_hostfile(hostfile)
        slots, stated = listed.slots, listed.states_slots
    elif scheduler:
        slots = scheduler.read_tasks(env)
    else:
        slots = {socket.gethostname(): 1}

    site = site_of(next(iter(slots)), env)
    suffixes = site.detect.suffixes if site else ()
    slots = merge_spellings(slots, suffixes)
    if hostfile and scheduler is SLURM:
        slots = _in_slurm_order(slots, SLURM.read_tasks(env), suffixes, hostfile)
    return Allocation(
        slots,
        scheduler=scheduler.name if scheduler else None,
        hostfile=hostfile,
        slots_are_stated=stated,
        site=site,
        local_host=HostIndex(slots, suffixes).this_machine(),
    )


def discover(
    env: Mapping[str, str],
    hostfile: Path | None = None,
    site_name: str | None = None,
    gpu: str | None = None,
) -> Allocation:
    """Find the hosts, their site, and what is known here of their GPUs. `gpu` is as --gpu."""
    if gpu not in (None, "none", *VENDOR_NAMES):
        raise EzpzError(f"--gpu {gpu} is no vendor; choose {', '.join(VENDOR_NAMES)} or none")
    found = find_hosts(env, hostfile, functools.partial(choose_site, site_name))
    if scheduler := active_scheduler(env):
        found = found._replace(resources=scheduler.job_resources(env))
    if gpu == "none":
        return found
    seen = detect_gpus(env, wanted=gpu) if found.local_host else None
    return found._replace(gpus=gpus_per_node(env, found, seen, gpu))


def _in_slurm_order(
    chosen: Mapping[str, int], job: Mapping[str, int], suffixes: Sequence[str], hostfile: Path
) -> dict[str, int]:
    # srun numbers the tasks in its own order of the nodes, whatever order it is given.
    in_job = HostIndex(job, suffixes)
    slots: collections.Counter[str | None] = collections.Counter()
    for host, count in chosen.items():
        slots[in_job.find(host)] += count
    if None in slots:
        strangers = [host for host in chosen if not in_job.find(host)]
        raise EzpzError(
            f"{hostfile} names {fold(strangers)}, but this job has {fold(job)}; "
            "list only the job's nodes, or drop --hostfile and HOSTFILE"
        )
    return {host: slots[host] for host in job if host in slots}


def gpus_per_node(
    env: Mapping[str, str], job: Allocation, seen: Gpus | None, wanted: str | None
) -> Gpus:
    """Weigh what the user, the scheduler and the site say against what a node has shown.

    `seen` is None if no node has been looked at. `wanted` is the vendor that the user named.
    """
    shown, site, owned = seen or Gpus(), job.site, job.resources.fewest_gpus
    gpus = replace(shown, vendor=wanted or shown.vendor or (site and site.gpus.vendor) or None)
    # `ezpz_setup_env` exports 0 where it sees none, as on a login node.
    if env.get("NGPU_PER_HOST", "").isdecimal() and int(env["NGPU_PER_HOST"]):
        return replace(gpus, count=int(env["NGPU_PER_HOST"]))
    if shown.masked:
        return replace(shown, count=min(shown.count, owned or shown.count))
    if owned:
        return replace(gpus, count=owned)
    if site and site.gpus.per_node and (shown.count or wanted or seen is None):
        tiles = max(1, site.gpus.tiles_per_card) if shows_whole_cards(env) else 1
        return replace(gpus, count=site.gpus.per_node // tiles)
    return replace(gpus, count=max(shown.count, 1)) if wanted else shown
