"""The data from which a fabric recipe is chosen, and the choice itself."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.sites import job_has_directive
from ezpz.cluster.sites.schema import FABRIC_MODES, FabricRecipe
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.engines.base import Bind
from ezpz.node.container_env import ONLY_TCP

TCP = "tcp"
_MEANS_TCP = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "FI_PROVIDER": ONLY_TCP,
    "I_MPI_OFI_PROVIDER": ONLY_TCP,
}


class FabricCandidate(NamedTuple):
    """A network configuration for collectives, with the host libraries that were found for it."""

    recipe: FabricRecipe
    libraries: Mapping[str, str] = {}
    """The paths of its libraries and their dependencies, by the name that the loader asks for."""
    obstacle: str | None = None
    """Why the recipe cannot work, so that it need not be tried."""
    binds: Sequence[Bind] = ()


class FabricCandidateList(NamedTuple):
    """A cluster's fast network, by name if known, and the configurations to try on it in order."""

    name: str = ""
    candidates: Sequence[FabricCandidate] = ()

    @property
    def viable(self) -> list[FabricCandidate]:
        """The network configurations worth testing, since nothing is known to rule them out."""
        return [candidate for candidate in self.candidates if not candidate.obstacle]

    @property
    def obstacles(self) -> str:
        """The reasons why network configurations were ruled out, as one text for a message."""
        reasons = dict.fromkeys(one.obstacle for one in self.candidates if one.obstacle)
        return ", and ".join(reasons) or "the site's file lists no recipe"


class FabricReport(NamedTuple):
    """What a passed network test measured: the transport of the collectives, and its bandwidth."""

    library: str
    provider: str
    network: str
    """NCCL's own name for what it used."""
    bandwidth: float
    """An all-reduce's bus bandwidth, in bytes a second."""
    nodes: int
    date: str

    @property
    def transport(self) -> str:
        """The collective library and its network provider, such as `nccl over cxi`."""
        return f"{self.library} over {self.provider}"

    @property
    def is_fast(self) -> bool:
        """Whether the tested collectives are known to have used a network faster than TCP."""
        return self.provider not in (TCP, "unknown")

    def __str__(self) -> str:
        measured = f"{self.bandwidth / 1e9:.3g} GB/s on {self.nodes} nodes"
        return f"{self.transport}, {measured} ({self.date})"


class FabricChoice(NamedTuple):
    """The network configuration chosen for a launch's collectives. No `candidate` means TCP."""

    candidate: FabricCandidate | None
    proof: FabricReport | None = None
    announcement: str = ""
    """A line to print once every node has been found to have the recipe's libraries."""


class FabricContext(NamedTuple):
    """The facts about a launch, such as its image and GPUs, that decide its network settings."""

    mode: str
    """The value of `--fabric`."""
    allocation: Allocation
    env: Mapping[str, str]
    exports: Mapping[str, str]
    """The variables given with `-x`."""
    missing_paths: frozenset[str]
    command: Sequence[str]
    nested_launcher: str
    """The program with which the command starts ranks itself, such as torchrun, or ""."""
    ranks_per_node: int
    launcher: str
    engine: str
    image_name: str
    """Empty if the ranks run on the host."""
    image_sha256: str
    image_metadata: Mapping[str, Any]
    offer: FabricCandidateList

    @property
    def rank_env(self) -> dict[str, str]:
        """The user's environment variables, overridden by those given with `ezpz launch -x`."""
        return {**self.env, **self.exports}

    @property
    def uses_nccl(self) -> bool:
        """Whether collectives go through NCCL or RCCL, and not Intel's oneCCL."""
        return self.allocation.gpus.vendor != "xpu"

    @property
    def uses_site_engine(self) -> bool:
        """Whether the container engine is the one that the cluster's ezpz settings assume."""
        site = self.allocation.site
        return bool(site and self.engine and site.container.engine in ("", self.engine))

    @property
    def job_directive_variables(self) -> list[Mapping[str, str]]:
        """The network variables that the site's settings tie to this job's #SBATCH/#PBS lines."""
        site = self.allocation.site
        directives = [one for one in site.directives if one.variables] if site else []
        missing = self.missing_paths
        return [one.variables for one in directives if job_has_directive(one, self.env, missing)]

    def first_viable_choice(self, notes: list[str]) -> FabricChoice:
        """Pick the first usable network recipe that `--fabric` allows, or TCP with a warning."""
        offer, mode = self.offer, self.mode
        if mode not in FABRIC_MODES:
            check_recipe_name(mode, [candidate.recipe.name for candidate in offer.candidates])
            offer = FabricCandidateList(
                offer.name, [c for c in offer.candidates if c.recipe.name == mode]
            )
        if offer.viable:
            return FabricChoice(offer.viable[0])
        notes.append(self.tcp_fallback_warning(offer.obstacles))
        return FabricChoice(None)

    def tcp_fallback_warning(self, cause: str) -> str:
        """Return the warning that the job will use TCP, or raise if `--fabric` forbids that."""
        network = self.offer.name or "a fast network"
        if self.mode != "auto":
            raise EzpzError(
                f"the job cannot use {network}: {cause}; "
                f"see `ezpz doctor --image IMAGE --nodes`, or drop --fabric {self.mode}"
            )
        return (
            f"The job will use TCP, which is several times slower than {network}: {cause}. "
            "`--fabric tcp` accepts that, and `--fabric require` refuses it."
        )


def check_recipe_name(wanted: str, names: Sequence[str]) -> None:
    """Raise if `--fabric` is neither a mode, such as auto, nor a network recipe in `names`."""
    choices = [*FABRIC_MODES, *names]
    if wanted not in choices:
        raise EzpzError(f"--fabric {wanted} is no mode or recipe; {did_you_mean(wanted, choices)}")


def variable_forces_tcp(name: str, env: Mapping[str, str]) -> bool:
    """Return whether a variable's value keeps collectives on TCP, as NCCL_NET=Socket does."""
    pattern = _MEANS_TCP.get(name)
    return bool(pattern and re.fullmatch(pattern, env.get(name, ""), re.IGNORECASE))
