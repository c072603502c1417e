"""MERGED"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ezpz.cluster.sites.schema import FABRIC_MODES, FabricRecipe
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.engines.base import Bind
from ezpz.node.container_env import ONLY_TCP

# MERGED from ezpz.launch.planning.fabric

TCP = "tcp"


def check_recipe_name(wanted: str, names: Sequence[str]) -> None:
    if wanted not in (choices := [*FABRIC_MODES, *names]):
        raise EzpzError(f"--fabric {wanted} is no mode or recipe; {did_you_mean(wanted, choices)}")


# MERGED from ezpz.launch.planning.inherited

_MEANS_TCP = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "FI_PROVIDER": ONLY_TCP,
    "I_MPI_OFI_PROVIDER": ONLY_TCP,
}


def variable_forces_tcp(name: str, env: Mapping[str, str]) -> bool:
    pattern = _MEANS_TCP.get(name)
    return bool(pattern and re.fullmatch(pattern, env.get(name, ""), re.IGNORECASE))


# MERGED from ezpz.launch.planning.request


class FabricCandidate(NamedTuple):
    """A recipe, with what this machine has of it."""

    recipe: FabricRecipe
    libraries: Mapping[str, str] = {}
    """Its libraries and all that they need, by the name that the loader asks for."""
    obstacle: str | None = None
    """Why it need not be tried."""
    binds: Sequence[Bind] = ()


class FabricOffer(NamedTuple):
    name: str = ""
    """Empty if no fast network is known."""
    candidates: Sequence[FabricCandidate] = ()
    """In order. Empty if the job has no use for a fabric."""

    @property
    def viable(self) -> list[FabricCandidate]:
        return [candidate for candidate in self.candidates if not candidate.obstacle]


class FabricProof(NamedTuple):
    """What a trial saw, in which all values were right."""

    library: str
    provider: str
    network: str
    """NCCL's own name for what it used."""
    bandwidth: float
    """An all-reduce's, in bytes a second, as nccl-tests counts it."""
    nodes: int
    date: str

    @property
    def transport(self) -> str:
        return f"{self.library} over {self.provider}"

    @property
    def is_libfabrics(self) -> bool:
        """Whether the provider is one of libfabric's, and not the library's own."""
        if self.network:
            return self.network != "Socket" and self.provider not in ("verbs", self.network.lower())
        return self.library != "gloo" and self.provider != "unknown"

    def __str__(self) -> str:
        measured = f"{self.bandwidth / 1e9:.3g} GB/s on {self.nodes} nodes"
        return f"{self.transport}, {measured} ({self.date})"


class FabricChoice(NamedTuple):
    candidate: FabricCandidate | None
    """None: TCP."""
    proof: FabricProof | None = None
    announcement: str = ""
    """To be said once every node has been found to have the recipe's libraries."""
