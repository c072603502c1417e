"""Finds out what a job has to run on: its hosts, their GPUs and folders, and its launcher."""

import collections
import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.gpus import VENDOR_NAMES, NodeGpus, detect_gpus, is_intel_composite_mode
from ezpz.cluster.hosts import (
    HostnameMatcher,
    abbreviate_hosts,
    compress_hostlist,
    read_hostfile,
    sum_slots_by_node,
)
from ezpz.cluster.launchers import MPI_LAUNCHERS, Launcher, LocalLauncher, find_mpi_launchers
from ezpz.cluster.schedulers import SCHEDULERS, active_scheduler, scheduler_named
from ezpz.cluster.schedulers.base import Env, GrantedResources
from ezpz.cluster.sites import choose_site, detect_built_in_site, expand_env_vars
from ezpz.cluster.sites.schema import Site
from ezpz.common.errors import EzpzError

_SCHEDULER_BY_LAUNCHER = {one.launcher_name: one for one in SCHEDULERS if one.launcher_name}
_MPI_NAMES = dict.fromkeys(kind.name for kind in MPI_LAUNCHERS)  # Two kinds are called hydra.
LAUNCHER_NAMES = (*_SCHEDULER_BY_LAUNCHER, *_MPI_NAMES, LocalLauncher.name)


class Allocation(NamedTuple):
    """The nodes that a launch may use: a job's, a hostfile's, or only this machine."""

    slots: Mapping[str, int]
    """The hosts in rank order, each with the tasks that the job or hostfile puts there."""
    scheduler: str | None = None
    hostfile: Path | None = None
    has_slot_counts: bool = False
    """Whether the user wrote the counts into a hostfile, which makes them a limit."""
    gpus: NodeGpus = NodeGpus()
    site: Site | None = None
    local_host: str | None = None
    """This machine, as it is spelt among the hosts. None if it is not one of them."""
    resources: GrantedResources = GrantedResources()
    env: Mapping[str, str] = {}
    """The variables from which all this was found."""

    @property
    def hosts(self) -> tuple[str, ...]:
        """The names of the nodes, in rank order."""
        return tuple(self.slots)

    @property
    def host_suffixes(self) -> Sequence[str]:
        """Regexes for the suffixes, like `-hsn0`, of a node's names on the cluster's networks."""
        return self.site.detect.suffixes if self.site else ()

    @property
    def min_gpus_per_node(self) -> int:
        """The smallest number of GPUs that the scheduler gave the job on a node. 0 if unknown."""
        return min(self.resources.gpus.values(), default=0)

    @property
    def is_standalone_machine(self) -> bool:
        """Whether there is neither a scheduler's job nor a hostfile, as on a laptop."""
        return self.scheduler is None and self.hostfile is None


def hosts_only_allocation(
    env: Env,
    hostfile: Path | None = None,
    site_of: Callable[[str, Env], Site | None] = detect_built_in_site,
) -> Allocation:
    """Return the hosts in `hostfile`, else `$HOSTFILE`, else the batch job, else this machine.

    The result has no GPUs or resources, so no scheduler command is run.
    """
    scheduler = active_scheduler(env)
    if hostfile is None and env.get("HOSTFILE"):
        hostfile = Path(env["HOSTFILE"])
    slots, has_counts = {socket.gethostname(): 1}, False
    if hostfile:
        slots, has_counts = read_hostfile(hostfile)
    elif scheduler:
        slots = scheduler.tasks_by_host(env)

    site = site_of(next(iter(slots)), env)
    suffixes = site.detect.suffixes if site else ()
    slots = sum_slots_by_node(slots, suffixes)
    if hostfile and scheduler and scheduler.fixes_node_order:
        slots = _in_job_order(slots, scheduler.tasks_by_host(env), suffixes, hostfile)
    name = scheduler.name if scheduler else None
    local_host = HostnameMatcher(slots, suffixes).find_local_host()
    return Allocation(slots, name, hostfile, has_counts, site=site, local_host=local_host, env=env)


def _in_job_order(
    chosen: Mapping[str, int], job: Mapping[str, int], suffixes: Sequence[str], hostfile: Path
) -> dict[str, int]:
    in_job = HostnameMatcher(job, suffixes)
    slots: collections.Counter[str | None] = collections.Counter()
    for host, count in chosen.items():
        slots[in_job.find(host)] += count
    if None in slots:
        others = compress_hostlist(host for host in chosen if not in_job.find(host))
        raise EzpzError(
            f"{hostfile} names {others}, but this job has {compress_hostlist(job)}; "
            "list only the job's nodes, or drop --hostfile and HOSTFILE"
        )
    return {host: slots[host] for host in job if host in slots}


def discover_allocation(
    env: Env, hostfile: Path | None = None, site_name: str | None = None, gpu: str | None = None
) -> Allocation:
    """Find a launch's hosts, with their site, CPUs and GPUs. `gpu` is the value of `--gpu`."""
    if gpu not in (None, "none", *VENDOR_NAMES):
        raise EzpzError(f"--gpu {gpu} is no vendor; choose {', '.join(VENDOR_NAMES)} or none")
    found = hosts_only_allocation(env, hostfile, functools.partial(choose_site, site_name))
    if scheduler := active_scheduler(env):
        found = found._replace(resources=scheduler.job_resources(env))
    if gpu == "none":
        return found
    seen = detect_gpus(env, wanted=gpu) if found.local_host else None
    return found._replace(gpus=resolve_node_gpus(env, found, seen, gpu))


def resolve_node_gpus(
    env: Env, job: Allocation, seen: NodeGpus | None, wanted: str | None
) -> NodeGpus:
    """Return each node's GPUs, going by the user's settings, the scheduler and the site's file.

    `seen` is what was detected on a node, or None. `wanted` is the vendor that the user named.
    """
    shown, site, owned = seen or NodeGpus(), job.site, job.min_gpus_per_node
    site_vendor = site.gpus.vendor if site else None
    gpus = replace(shown, vendor=wanted or shown.vendor or site_vendor or None)
    # `ezpz_setup_env` exports 0 where it sees none, as on a login node.
    if env.get("NGPU_PER_HOST", "").isdecimal() and int(env["NGPU_PER_HOST"]):
        return replace(gpus, count=int(env["NGPU_PER_HOST"]))
    if shown.masked:
        return replace(shown, count=min(shown.count, owned or shown.count))
    if owned:
        return replace(gpus, count=owned)
    if site and site.gpus.per_node and (shown.count or wanted or seen is None):
        tiles = max(1, site.gpus.tiles_per_card) if is_intel_composite_mode(env) else 1
        return replace(gpus, count=site.gpus.per_node // tiles)
    return replace(gpus, count=max(shown.count, 1)) if wanted else shown


def find_launcher(
    allocation: Allocation, hosts: Sequence[str], wanted: str | None = None, in_image: bool = False
) -> Launcher:
    """Return the launcher named `wanted`, or else the scheduler's own, or else an mpiexec."""
    if wanted not in (None, *LAUNCHER_NAMES):
        raise EzpzError(f"unknown launcher {wanted!r}; choose {', '.join(LAUNCHER_NAMES)}")
    active = scheduler_named(allocation.scheduler)
    owner = _SCHEDULER_BY_LAUNCHER.get(wanted) if wanted else active
    if owner and owner.launcher_name:
        return owner.launcher(allocation.env, allocation.resources if owner is active else None)
    if wanted != LocalLauncher.name and (mpiexec := _find_mpiexec(allocation, wanted, in_image)):
        return mpiexec
    if wanted in (None, LocalLauncher.name) and list(hosts) == [allocation.local_host]:
        return LocalLauncher("")
    names = abbreviate_hosts(hosts)
    if wanted == LocalLauncher.name:
        raise EzpzError(f"the local launcher cannot start ranks on {names}; drop --launcher local")
    raise EzpzError(
        f"no {wanted or 'known'} mpiexec is on PATH to start ranks on {names}; "
        "load your site's MPI module, or install MPICH or Open MPI"
    )


def _find_mpiexec(allocation: Allocation, wanted: str | None, in_image: bool) -> Launcher | None:
    preferred = wanted or (allocation.site.launch.launcher if allocation.site else "")
    fallback = None
    for launcher in find_mpi_launchers():
        # An image's MPICH cannot start under Open MPI, so look further for a Hydra.
        is_suitable = not (in_image and launcher.name == "openmpi")
        if launcher.name == preferred or (is_suitable and not preferred):
            return launcher
        fallback = fallback or launcher
    return None if wanted else fallback


def site_storage_paths(allocation: Allocation, env: Env) -> list[str]:
    """Return the cluster's node-local scratch folder, followed by its shared file systems."""
    site = allocation.site
    paths = [site.storage.local, *site.storage.shared] if site else ["/tmp"]
    return [expand_env_vars(path, env) for path in paths]


def find_missing_site_paths(allocation: Allocation, env: Env) -> frozenset[str]:
    """Return the cluster's storage paths, and HOME, that this node lacks. Empty on a login node."""
    if not allocation.local_host:
        return frozenset()
    directives = allocation.site.directives if allocation.site else ()
    given = (expand_env_vars(directive.gives_path, env) for directive in directives)
    paths = (*site_storage_paths(allocation, env), *filter(None, given), env.get("HOME", "/"))
    return frozenset(path for path in paths if not os.path.exists(path))  # noqa: PTH110 (never raises)


def image_stage_dir(allocation: Allocation, env: Env, cwd: str, missing: frozenset[str]) -> str:
    """Return the node-local folder to copy container images to, avoiding `missing` folders."""
    if chosen := env.get("EZPZ_STAGE_DIR"):
        return str(Path(cwd, chosen))
    local = site_storage_paths(allocation, env)[0]
    return "/tmp" if local in missing else local


def find_image_stage_dir(allocation: Allocation) -> str:
    """Return the node-local folder to copy container images to, checking what exists here."""
    missing = find_missing_site_paths(allocation, allocation.env)
    return image_stage_dir(allocation, allocation.env, str(Path.cwd()), missing)
