"""The site's folders, and where on a node images are staged and unpacked."""

import collections
import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.gpus import VENDOR_NAMES, NodeGpus, detect_gpus, intel_tiles_are_merged
from ezpz.cluster.hosts import (
    HostnameMatcher,
    abbreviate_hosts,
    compress_hostlist,
    merge_host_aliases,
    read_hostfile,
)
from ezpz.cluster.launchers import (
    HydraLauncher,
    Launcher,
    LocalLauncher,
    OpenMpiLauncher,
    PalsLauncher,
    find_mpi_launchers,
)
from ezpz.cluster.schedulers import SLURM, active_scheduler
from ezpz.cluster.schedulers.base import JobResources
from ezpz.cluster.schedulers.slurm import SrunLauncher
from ezpz.cluster.sites import choose_site, detect_site, expand_variables
from ezpz.cluster.sites.schema import Site
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError

# MERGED ezpz.cluster.allocation
# Discovers the nodes at hand.


class Allocation(NamedTuple):
    slots: Mapping[str, int]
    """The hosts in rank order, each with the tasks that the job or hostfile puts there."""
    scheduler: str | None = None
    hostfile: Path | None = None
    has_slot_counts: bool = False
    """Whether the user wrote the counts into a hostfile, which makes them a limit."""
    gpus: NodeGpus = NodeGpus()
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
    def is_standalone_machine(self) -> bool:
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
        slots, stated = listed.slots, listed.has_slot_counts
    elif scheduler:
        slots = scheduler.tasks_by_host(env)
    else:
        slots = {socket.gethostname(): 1}

    site = site_of(next(iter(slots)), env)
    suffixes = site.detect.suffixes if site else ()
    slots = merge_host_aliases(slots, suffixes)
    if hostfile and scheduler is SLURM:
        slots = _in_slurm_order(slots, SLURM.tasks_by_host(env), suffixes, hostfile)
    return Allocation(
        slots,
        scheduler=scheduler.name if scheduler else None,
        hostfile=hostfile,
        has_slot_counts=stated,
        site=site,
        local_host=HostnameMatcher(slots, suffixes).find_local_host(),
    )


def discover_allocation(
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
    return found._replace(gpus=resolve_node_gpus(env, found, seen, gpu))


def _in_slurm_order(
    chosen: Mapping[str, int], job: Mapping[str, int], suffixes: Sequence[str], hostfile: Path
) -> dict[str, int]:
    # srun numbers the tasks in its own order of the nodes, whatever order it is given.
    in_job = HostnameMatcher(job, suffixes)
    slots: collections.Counter[str | None] = collections.Counter()
    for host, count in chosen.items():
        slots[in_job.find(host)] += count
    if None in slots:
        strangers = [host for host in chosen if not in_job.find(host)]
        raise EzpzError(
            f"{hostfile} names {compress_hostlist(strangers)}, but this job has {compress_hostlist(job)}; "
            "list only the job's nodes, or drop --hostfile and HOSTFILE"
        )
    return {host: slots[host] for host in job if host in slots}


def resolve_node_gpus(
    env: Mapping[str, str], job: Allocation, seen: NodeGpus | None, wanted: str | None
) -> NodeGpus:
    """Weigh what the user, the scheduler and the site say against what a node has shown.

    `seen` is None if no node has been looked at. `wanted` is the vendor that the user named.
    """
    shown, site, owned = seen or NodeGpus(), job.site, job.resources.fewest_gpus
    gpus = replace(shown, vendor=wanted or shown.vendor or (site and site.gpus.vendor) or None)
    # `ezpz_setup_env` exports 0 where it sees none, as on a login node.
    if env.get("NGPU_PER_HOST", "").isdecimal() and int(env["NGPU_PER_HOST"]):
        return replace(gpus, count=int(env["NGPU_PER_HOST"]))
    if shown.masked:
        return replace(shown, count=min(shown.count, owned or shown.count))
    if owned:
        return replace(gpus, count=owned)
    if site and site.gpus.per_node and (shown.count or wanted or seen is None):
        tiles = max(1, site.gpus.tiles_per_card) if intel_tiles_are_merged(env) else 1
        return replace(gpus, count=site.gpus.per_node // tiles)
    return replace(gpus, count=max(shown.count, 1)) if wanted else shown


# MERGED ezpz.launch.planning.storage
# The site's folders, and where on a node images are staged and unpacked.


def site_storage_paths(allocation: Allocation, env: Mapping[str, str]) -> list[str]:
    """Return the site's node-local folder, then its shared ones."""
    site = allocation.site
    paths = [site.storage.local, *site.storage.shared] if site else ["/tmp"]
    return [expand_variables(path, env) for path in paths]


def find_missing_site_paths(allocation: Allocation, env: Mapping[str, str]) -> frozenset[str]:
    """Only a compute node can tell."""
    if not allocation.local_host:
        return frozenset()
    directives = allocation.site.directives if allocation.site else ()
    given = (expand_variables(directive.gives_path, env) for directive in directives)
    paths = (*site_storage_paths(allocation, env), *filter(None, given), env.get("HOME", "/"))
    return frozenset(path for path in paths if not os.path.exists(path))  # noqa: PTH110 (never raises)


def choose_stage_dir(
    allocation: Allocation, env: Mapping[str, str], cwd: str, missing: frozenset[str]
) -> str:
    if chosen := env.get("EZPZ_STAGE_DIR"):
        return str(Path(cwd, chosen))
    local = site_storage_paths(allocation, env)[0]
    return "/tmp" if local in missing else local


def find_stage_dir(allocation: Allocation) -> str:
    env = os.environ
    return choose_stage_dir(
        allocation, env, str(Path.cwd()), find_missing_site_paths(allocation, env)
    )


# MERGED from ezpz.cluster.launchers

LAUNCHER_NAMES = tuple(
    dialect.name
    for dialect in (SrunLauncher, PalsLauncher, HydraLauncher, OpenMpiLauncher, LocalLauncher)
)


def find_launcher(
    allocation: Allocation, hosts: Sequence[str], wanted: str | None = None, in_image: bool = False
) -> Launcher:
    """Return the launcher named `wanted`, or else the one that suits the allocation."""
    ignores_job = list(hosts) == [allocation.local_host]
    if wanted not in (None, *LAUNCHER_NAMES):
        raise EzpzError(f"unknown launcher {wanted!r}; choose {', '.join(LAUNCHER_NAMES)}")
    if wanted == LocalLauncher.name:
        if not ignores_job:
            raise EzpzError(
                f"the local launcher cannot start ranks on {abbreviate_hosts(hosts)}; drop --launcher local"
            )
        return LocalLauncher("")
    if wanted == SrunLauncher.name or (wanted is None and allocation.scheduler == SLURM.name):
        if allocation.scheduler != SLURM.name:
            raise EzpzError("srun needs a Slurm job; run under salloc or sbatch")
        if not (srun := find_program("srun")):
            raise EzpzError("this is a Slurm job but srun is not on PATH; load Slurm's module")
        return SrunLauncher(srun, allocation.resources, dict(os.environ))

    sites = allocation.site.launch.launcher if allocation.site and wanted is None else None
    fallback = None
    for launcher in find_mpi_launchers():
        if launcher.name in (wanted, sites):
            return launcher
        if wanted is None:
            # An image's MPICH cannot start under Open MPI, so look further for a Hydra.
            if not sites and not (in_image and isinstance(launcher, OpenMpiLauncher)):
                return launcher
            fallback = fallback or launcher
    if fallback:
        return fallback
    if wanted is None and ignores_job:
        return LocalLauncher("")
    raise EzpzError(
        f"no {wanted or 'known'} mpiexec is on PATH to start ranks on {abbreviate_hosts(hosts)}; "
        "load your site's MPI module, or install MPICH or Open MPI"
    )
