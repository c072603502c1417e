"""Chooses how many ranks run on which hosts."""

from collections.abc import Mapping
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.hostlist import brief
from ezpz.cluster.placement import read_count
from ezpz.common.errors import EzpzError

MAX_RANKS_PER_NODE = 1024


class Counts(NamedTuple):
    """What the user asked for."""

    ranks: int | None = None
    per_node: int | None = None
    nodes: int | None = None
    fills_nodes: bool = False
    """Whether -np alone takes as few nodes as it can, which leaves the rest as spares."""

    def __str__(self) -> str:
        flags = {"-np": self.ranks, "-ppn": self.per_node, "--nhosts": self.nodes}
        return " ".join(f"{flag} {count}" for flag, count in flags.items() if count is not None)


class Layout(NamedTuple):
    hosts: tuple[str, ...]
    per_node: int

    @property
    def ranks(self) -> int:
        return len(self.hosts) * self.per_node


def choose_layout(
    allocation: Allocation, asked: Counts, env: Mapping[str, str], uses_gpus: bool = True
) -> Layout:
    """Put the same number of ranks on each of the leading hosts."""
    if any(count is not None and count < 1 for count in (asked.ranks, asked.per_node, asked.nodes)):
        raise EzpzError(f"{asked} asks for nothing to run; give counts of 1 or more")
    ranks, per_node, nodes = asked.ranks, asked.per_node, asked.nodes
    if allocation.is_lone_machine and not (ranks or per_node):
        ranks = _world_size(env)

    available = len(allocation.hosts)
    if ranks and per_node and nodes and ranks != per_node * nodes:
        raise EzpzError(f"{asked} disagree ({per_node} x {nodes} is not {ranks}); drop one")
    if asked.fills_nodes and ranks and not (per_node or nodes or allocation.is_lone_machine):
        per_node = min(ranks, _default_per_node(allocation, allocation.hosts))
    if ranks and per_node:
        if ranks % per_node:
            raise EzpzError(f"{asked} do not fill whole nodes; make -np a multiple of -ppn")
        nodes = ranks // per_node
    nodes = nodes or min(available, ranks or available)
    if nodes > available:
        where = "this machine is the only one" if allocation.is_lone_machine else None
        raise EzpzError(
            f"{asked} needs {nodes} nodes but {where or f'there are {available}'} "
            f"({brief(allocation.hosts)}); ask for fewer, or use a larger job or --hostfile"
        )
    hosts = allocation.hosts[:nodes]
    if ranks and ranks % nodes:
        raise EzpzError(
            f"{ranks} ranks do not spread evenly over {nodes} nodes; "
            f"make -np a multiple of {nodes}, or change --nhosts"
        )
    # `ezpz_setup_env` exports the fewest that a node has, which overrules nothing.
    fewest = str(allocation.resources.fewest_gpus)
    is_overruled = (env.get("NGPU_PER_HOST") or fewest) != fewest
    if not (ranks or per_node or allocation.slots_are_stated or is_overruled):
        _require_even_gpus(allocation, hosts)
    per_node = ranks // nodes if ranks else per_node or _default_per_node(allocation, hosts)
    _check_capacity(allocation, hosts, per_node, uses_gpus)
    return Layout(hosts, per_node)


def _require_even_gpus(allocation: Allocation, hosts: tuple[str, ...]) -> None:
    """Running on fewer GPUs than the job asked for would change the training's batch size."""
    owned = allocation.resources.gpus
    if len(counts := {owned[host] for host in hosts if host in owned}) > 1:
        raise EzpzError(
            f"the job's nodes have from {min(counts)} to {max(counts)} GPUs, and ezpz runs the "
            "same number of ranks on each; ask for --gpus-per-node, or choose it with -ppn"
        )


def _world_size(env: Mapping[str, str]) -> int | None:
    if (ranks := read_count(env, "WORLD_SIZE")) == 0:
        raise EzpzError("WORLD_SIZE='0' is not a number of ranks; unset it, or pass -np")
    return ranks


def _default_per_node(allocation: Allocation, hosts: tuple[str, ...]) -> int:
    if allocation.gpus.count and not allocation.slots_are_stated:
        site, count = allocation.site, allocation.gpus.count
        return min(site.launch.ranks_per_node or count, count) if site else count
    if (
        allocation.site
        and allocation.site.launch.ranks_per_node
        and not allocation.slots_are_stated
    ):
        return allocation.site.launch.ranks_per_node
    slots = {allocation.slots[host] for host in hosts}
    if len(slots) > 1:
        raise EzpzError(
            f"the hosts have from {min(slots)} to {max(slots)} slots, and ezpz runs the same "
            "number of ranks on each; choose it with -ppn"
        )
    return slots.pop()


def _check_capacity(
    allocation: Allocation, hosts: tuple[str, ...], per_node: int, uses_gpus: bool
) -> None:
    limits = [(MAX_RANKS_PER_NODE, f"the limit of {MAX_RANKS_PER_NODE}", "")]
    if allocation.slots_are_stated:
        slots = min(allocation.slots[host] for host in hosts)
        limits.append((slots, f"the {slots} slots in {allocation.hostfile}", ", or add slots"))
    if allocation.scheduler and uses_gpus and (gpus := allocation.gpus.count):
        limits.append((gpus, f"a node's {gpus} GPUs", ", or set NGPU_PER_HOST to override"))
    for limit, what, other_remedy in limits:
        if per_node > limit:
            raise EzpzError(
                f"{per_node} ranks per node exceed {what}; lower -np or -ppn{other_remedy}"
            )
