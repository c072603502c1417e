"""Describes the job and this rank's place in it, for logs and reports."""

import json
import os
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.cluster.schedulers import job_nodefile
from ezpz.common.errors import EzpzError
from ezpz.distributed import world
from ezpz.distributed.devices import get_torch_backend, get_torch_device_type
from ezpz.log import get_logger

logger = get_logger(__name__)


def get_dist_info(
    verbose: bool | None = None, hostfile: world.StrPath | None = None
) -> dict[str, Any]:
    """Return the job's hosts, sizes, device and backend as a dict. `verbose` also logs it."""
    try:
        hosts = list(world.job_hosts(hostfile))
    except EzpzError:
        if hostfile:
            raise
        hosts = [world.get_hostname()]  # Only a job's first node is sure to have its nodefile.
    size, device = world.get_world_size(), get_torch_device_type()
    info = {
        "DEVICE": device,
        "DEVICE_ID": f"{device}:{world.get_local_rank()}",
        "DISTRIBUTED_BACKEND": get_torch_backend(),
        "GPUS_PER_NODE": world.get_gpus_per_node(),
        "HOSTS": str(hosts),
        "HOSTFILE": str(hostfile or os.getenv("HOSTFILE") or job_nodefile(os.environ) or ""),
        "HOSTNAME": world.get_hostname(),
        "LOCAL_RANK": world.get_local_rank(),
        "MACHINE": world.get_machine(),
        "NUM_NODES": world.get_num_nodes(hostfile),
        "NGPUS": size,
        "NGPUS_AVAILABLE": world.get_world_size_total(),
        "NODE_ID": world.get_node_index(),
        "RANK": get_rank(),
        "SCHEDULER": world.get_scheduler(),
        "WORLD_SIZE_TOTAL": world.get_world_size_total(),
        "WORLD_SIZE_IN_USE": size,
        "world_size": size,
        "TORCHCOMMS": False,
        "EZPZ_RUN_COMMAND": os.environ.get("EZPZ_RUN_COMMAND", ""),
    }
    if verbose:
        logger.info("DistInfo=%s", json.dumps(info, indent=4))
    return info


def print_dist_setup(hostfile: world.StrPath | None = None, display: bool = True) -> str:
    """Return a line that says where this rank runs, and print it on every rank."""
    line = (
        f"['{world.get_hostname()}'][device='{get_torch_device_type()}']"
        f"[node={world.get_node_index()}/{world.get_num_nodes(hostfile) - 1}]"
        f"[rank={get_rank()}/{world.get_world_size() - 1}]"
        f"[local_rank={world.get_local_rank()}/{world.ranks_per_node() - 1}]"
    )
    if display:
        print(line + "\n", end="", flush=True)  # One write, so that ranks' lines do not mix.
    return line
