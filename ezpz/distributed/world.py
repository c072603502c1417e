"""Tells where the job runs and how large it is: its ranks, nodes, hosts and scheduler.

All of it works before `setup_torch`, and without importing torch.
"""

import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

from ezpz.cluster.allocation import hosts_only_allocation
from ezpz.cluster.gpus import detect_gpus
from ezpz.cluster.hosts import read_hostfile
from ezpz.cluster.rank_env import (
    get_rank,
    known_world_size,
    read_int_variable,
    read_rank_info,
    started_by_mpi,
    started_by_srun,
)
from ezpz.cluster.schedulers import (
    active_scheduler,
    installed_scheduler,
    scheduler_named,
    scheduler_with_job_id,
    short_job_id,
)
from ezpz.cluster.sites import built_in_sites, detect_built_in_site
from ezpz.common.files import atomic_write
from ezpz.distributed import mpi

StrPath = str | os.PathLike[str]

# The original ezpz's guesses, which are too loose to choose a site's settings by.
_HOST_PREFIXES = {
    "x4": "Aurora",
    "x1": "SunSpot",
    "x3": "Polaris",
    "frontier": "Frontier",
    "sophia": "Sophia",
    "nid": "Perlmutter",
}
_SCHEDULERS_WITHOUT_SITE_FILE = {"Sirius": "PBS", "Sophia": "PBS"}


def get_world_size(*, total: bool = False, in_use: bool = False) -> int:
    """Return the number of ranks; with `total`, the number that the job has room for."""
    if total:
        return get_world_size_total()
    size = known_world_size()
    if size is not None:
        return size
    # PALS exports no world size.
    world = mpi.mpi_world_communicator() if started_by_mpi(os.environ) else None
    return int(world.Get_size()) if world is not None else 1


def get_world_size_total() -> int:
    """Return the number of ranks that the job has room for: its nodes times the GPUs on each."""
    return get_num_nodes() * max(get_gpus_per_node(), 1)


def get_world_size_in_use() -> int:
    """Return the number of ranks that are running, as `get_world_size` does."""
    return get_world_size()


def get_local_rank() -> int:
    """Return this rank's number on its node."""
    local_rank = read_rank_info(os.environ).local_rank
    return get_rank() % ranks_per_node() if local_rank is None else local_rank


def ranks_per_node() -> int:
    """Return the number of ranks on this node, or an estimate if the launcher does not say."""
    return (
        read_rank_info(os.environ).local_size
        or min(get_gpus_per_node(), get_world_size())
        or max(1, get_world_size() // get_num_nodes())
    )


def get_gpus_per_node() -> int:
    """Return the GPUs on each node: `NGPU_PER_HOST`, else the ranks per node, else the devices."""
    return (
        read_int_variable(os.environ, "NGPU_PER_HOST")
        or read_rank_info(os.environ).local_size
        or read_int_variable(os.environ, "SLURM_NTASKS_PER_NODE")
        or _device_count()
    )


def _device_count() -> int:
    if torch := sys.modules.get("torch"):
        return int(torch.xpu.device_count() or torch.cuda.device_count())
    return detect_gpus(os.environ).count


def job_hosts(hostfile: StrPath | None = None) -> tuple[str, ...]:
    """Return the host names in `hostfile`, or else those of the scheduler's job."""
    return hosts_only_allocation(os.environ, Path(hostfile) if hostfile else None).hosts


def get_num_nodes(hostfile: StrPath | None = None) -> int:
    """Return the number of hosts in `hostfile`, or else of those that the ranks run on."""
    if hostfile is None:
        in_step = ["SLURM_STEP_NUM_NODES"] if started_by_srun(os.environ) else []
        if nodes := read_int_variable(os.environ, "GROUP_WORLD_SIZE", *in_step):
            return nodes
        place = read_rank_info(os.environ)
        if place.size and place.local_size:
            return -(-place.size // place.local_size)
    return len(job_hosts(hostfile))


def get_node_index() -> int:
    """Return the number of this rank's node among the job's nodes, from 0."""
    in_step = ["SLURM_NODEID"] if started_by_srun(os.environ) else []
    index = read_int_variable(os.environ, "GROUP_RANK", *in_step)
    return get_rank() // ranks_per_node() if index is None else index


def get_cpus_per_node() -> int:
    """Return the number of logical CPUs on this node."""
    return os.cpu_count() or 1


def get_hostname() -> str:
    """Return this node's host name."""
    return socket.gethostname()


def get_machine(hostname: str | None = None) -> str:
    """Return the name of a known machine, such as "Aurora", or else the host name."""
    host = hostname or get_hostname()
    if "sirius" in host:
        return "Sirius"
    if site := detect_built_in_site(host, {} if hostname else os.environ):
        return site.name
    prefixes = _HOST_PREFIXES.items()
    return next((name for prefix, name in prefixes if host.startswith(prefix)), host)


def get_active_jobid() -> str | None:
    """Return the id of the Slurm or PBS job that this process runs in, or None outside a job."""
    scheduler = active_scheduler(os.environ)
    job_id = scheduler.job_id(os.environ) if scheduler else None
    return short_job_id(job_id) if job_id else None


def query_environment() -> dict[str, int]:
    """Return this process's `world_size`, `rank` and `local_rank` as a dict."""
    return {"world_size": get_world_size(), "rank": get_rank(), "local_rank": get_local_rank()}


def get_nodes_from_hostfile(hostfile: StrPath) -> list[str]:
    """Return the host names in a hostfile, each once and in the file's order."""
    return list(read_hostfile(Path(hostfile)).slots)


def write_hostfile_from_list_of_hosts(hosts: Iterable[str], hostfile: StrPath = "hostfile") -> Path:
    """Write a hostfile with one host on each line, and return its path. Only rank 0 writes."""
    if get_rank() == 0:
        with atomic_write(Path(hostfile), is_durable=False) as partial:
            partial.write_text("".join(f"{host}\n" for host in hosts))
    return Path(hostfile)


def write_localhost_to_hostfile(hostfile: StrPath) -> Path:
    """Write a hostfile that names only this machine, and return its path. Only rank 0 writes."""
    return write_hostfile_from_list_of_hosts([get_hostname()], hostfile)


def get_scheduler() -> str:
    """Return this machine's batch scheduler, inside a job or not: "PBS", "SLURM" or "UNKNOWN"."""
    if chosen := os.environ.get("EZPZ_SCHEDULER", "").upper():
        return chosen if scheduler_named(chosen.lower()) else "UNKNOWN"
    if scheduler := scheduler_with_job_id(os.environ):
        return scheduler.name.upper()
    installed = installed_scheduler()
    on_path = installed.name.upper() if installed else "UNKNOWN"
    by_machine = {site.name: site.scheduler.name.upper() for site in built_in_sites()}
    return (by_machine | _SCHEDULERS_WITHOUT_SITE_FILE).get(get_machine(), on_path)
