"""The variables that choose a part of the host, which the ranks in an image cannot have.

Those that name a path or a program are found on a node, by `node/wall.py`.
"""

import re
from collections.abc import Mapping

from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.secrecy import is_secret
from ezpz.images.store import RUN_VARIABLE
from ezpz.launch.planning.request import Request, Surroundings
from ezpz.node.choosers import ONLY_TCP, chooses_hosts_part
from ezpz.node.hook import snapshot

_MEANS_TCP = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "FI_PROVIDER": ONLY_TCP,
    "I_MPI_OFI_PROVIDER": ONLY_TCP,
}
_JOBS_OWN = re.compile(r"(PMIX?|PALS|OMPI|HYDRA|I_MPI|FI|UCX|NCCL|CCL|EZPZ)_")


def chooses_tcp(name: str, env: Mapping[str, str]) -> bool:
    pattern = _MEANS_TCP.get(name)
    return bool(pattern and re.fullmatch(pattern, env.get(name, ""), re.IGNORECASE))


def unseen_variables(request: Request, here: Surroundings, in_image: bool, nodes: int) -> list[str]:
    env = here.env
    names = []
    if in_image:
        names += [name for name, value in env.items() if chooses_hosts_part(name, value)]
    if "WANDB_SERVICE" in env and (in_image or nodes > 1 or not here.allocation.local_host):
        names.append("WANDB_SERVICE")  # A socket of this machine's own wandb.
    return sorted(name for name in names if name not in request.exports)


def schedulers_variables(request: Request, here: Surroundings) -> list[str]:
    """Return those that the scheduler set for the job's shell, and not for a rank."""
    scheduler = scheduler_named(here.allocation.scheduler)
    names = scheduler.variables_to_drop(here.env) if scheduler else []
    return [name for name in names if name not in request.exports]


def submitted_runs_variables(here: Surroundings, in_image: bool) -> list[str]:
    """Return those that lead into the store, which a container sees only if the launch binds it."""
    names = (RUN_VARIABLE, snapshot.FOLDER_VARIABLE, snapshot.TIMELINE_VARIABLE)
    return [name for name in names if in_image and name in here.env]


def withheld_secrets(request: Request, here: Surroundings) -> list[str]:
    """A guest's ranks keep only those with which they reach each other."""
    if not request.guest_home:
        return []
    secrets = (k for k, v in here.env.items() if is_secret(k, v) or k == "SSH_AUTH_SOCK")
    return sorted(
        name for name in secrets if name not in request.exports and not _JOBS_OWN.match(name)
    )
