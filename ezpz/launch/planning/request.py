"""What a plan is made from: the user's wishes, and what was found out about the machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.launchers import Launcher
from ezpz.cluster.sites.schema import Recipe
from ezpz.cluster.startup import DEFAULT_START_TIMEOUT
from ezpz.common.files import user_folder
from ezpz.engines.base import Bind, Engine
from ezpz.launch.planning.layout import Counts
from ezpz.node.nested import Nested


class Request(NamedTuple):
    """What the user asked for. None is for ezpz to detect."""

    command: Sequence[str] = ()
    exports: Mapping[str, str] = {}
    binds: Sequence[str] = ()
    finds_binds: bool = True
    cpu_bind: str | None = None
    launcher_flags: Sequence[str] = ()
    depth: int | None = None
    gpu: str | None = None
    fabric: str = "auto"
    """auto, tcp, require, or a recipe's name."""
    checks_fabric: bool = False
    """Whether to set the fabric up even for a job that would not use it."""
    counts: Counts = Counts()
    image: str | None = None
    hostfile: Path | None = None
    launcher: str | None = None
    engine: str | None = None
    site: str | None = None
    only_here: bool = False
    """Whether to use this machine alone, even inside a job."""
    has_spares: bool = False
    claimed_hosts: Sequence[str] = ()
    """In place of the job's first hosts."""
    claimed_gpus: Sequence[int] = ()
    """Which of each node's GPUs to use. Empty: all."""
    asks_nodes: bool = True
    """Whether preparing may start something on the nodes, to learn their GPUs. No dry run does."""
    guest_home: str | None = None
    """For someone else's code, which sees this home's parent and the binds, and no secrets."""


class Candidate(NamedTuple):
    """A recipe, with what this machine has of it."""

    recipe: Recipe
    libraries: Mapping[str, str] = {}
    """Its libraries and all that they need, by the name that the loader asks for."""
    obstacle: str | None = None
    """Why it need not be tried."""
    binds: Sequence[Bind] = ()


class FabricOffer(NamedTuple):
    name: str = ""
    """Empty if no fast network is known."""
    candidates: Sequence[Candidate] = ()
    """In order. Empty if the job has no use for a fabric."""

    @property
    def viable(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.obstacle]


class Proof(NamedTuple):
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


class Choice(NamedTuple):
    candidate: Candidate | None
    """None: TCP."""
    proof: Proof | None = None
    announcement: str = ""
    """To be said once every node has been found to have the recipe's libraries."""


class AsSubmitted(NamedTuple):
    """What lets the ranks of a submitted run read its snapshot."""

    command: Sequence[str] = ()
    """In place of the user's, whose script may have been edited."""
    variables: Mapping[str, str] = {}
    binds: Sequence[Bind] = ()


class Surroundings(NamedTuple):
    """What was found out about this machine, or drawn at random, before planning."""

    allocation: Allocation
    launcher: Launcher
    env: Mapping[str, str]
    cwd: str
    run_id: str
    port: int
    engine: Engine | None = None
    missing_paths: frozenset[str] = frozenset()
    """The site's folders that are known not to exist on the nodes."""
    hostname: str = "localhost"
    fabric: FabricOffer = FabricOffer()
    choice: Choice | None = None
    """Until there is one, a plan takes the first recipe that has no obstacle."""
    is_trial: bool = False
    attempt: int = 0
    checkout: tuple[str, str] | None = None
    """The root of a project whose code is imported live, and the PYTHONPATH for that."""
    project_notes: Sequence[str] = ()
    """Such as why the image lacks that project's packages."""
    assumes_gpus: bool = False
    """Whether no node has shown its GPUs, and nobody has counted them."""
    found_binds: Sequence[str] = ()
    uses_lightning: bool = False
    """In a batch job of Slurm's."""
    nested_in_script: Nested | None = None
    private_folder: str = str(user_folder("/tmp"))
    """This user's own on this machine, where the launcher's hostfile goes."""
    start_timeout: float = DEFAULT_START_TIMEOUT
    as_submitted: AsSubmitted = AsSubmitted()
