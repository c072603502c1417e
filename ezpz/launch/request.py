"""How a job is run, as opposed to what runs where."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.launchers import DEFAULT_START_TIMEOUT, Launcher
from ezpz.common.files import user_folder
from ezpz.engines.base import Bind, Engine
from ezpz.fabric.choice import FabricChoice, FabricOffer
from ezpz.node.nested import NestedLauncher

# MERGED ezpz.launch.planning.layout
# Chooses how many ranks run on which hosts.


class RankCounts(NamedTuple):
    """What the user asked for."""

    ranks: int | None = None
    per_node: int | None = None
    nodes: int | None = None
    fills_nodes: bool = False
    """Whether -np alone takes as few nodes as it can, which leaves the rest as spares."""

    def __str__(self) -> str:
        flags = {"-np": self.ranks, "-ppn": self.per_node, "--nhosts": self.nodes}
        return " ".join(f"{flag} {count}" for flag, count in flags.items() if count is not None)


# MERGED ezpz.launch.planning.request
# What a plan is made from: the user's wishes, and what was found out about the machine.


class LaunchRequest(NamedTuple):
    """What the user asked for. None is for ezpz to detect."""

    command: Sequence[str] = ()
    exports: Mapping[str, str] = {}
    binds: Sequence[str] = ()
    auto_bind: bool = True
    cpu_bind: str | None = None
    launcher_flags: Sequence[str] = ()
    depth: int | None = None
    gpu: str | None = None
    fabric: str = "auto"
    """auto, tcp, require, or a recipe's name."""
    always_sets_up_fabric: bool = False
    """Whether to set the fabric up even for a job that would not use it."""
    counts: RankCounts = RankCounts()
    image: str | None = None
    hostfile: Path | None = None
    launcher: str | None = None
    engine: str | None = None
    site: str | None = None
    ignores_job: bool = False
    """Whether to use this machine alone, even inside a job."""
    has_spares: bool = False
    claimed_hosts: Sequence[str] = ()
    """In place of the job's first hosts."""
    claimed_gpus: Sequence[int] = ()
    """Which of each node's GPUs to use. Empty: all."""
    may_query_nodes: bool = True
    """Whether preparing may start something on the nodes, to learn their GPUs. No dry run does."""
    untrusted_home: str | None = None
    """For someone else's code, which sees this home's parent and the binds, and no secrets."""


class SnapshotOverrides(NamedTuple):
    """What lets the ranks of a submitted run read its snapshot."""

    command: Sequence[str] = ()
    """In place of the user's, whose script may have been edited."""
    variables: Mapping[str, str] = {}
    binds: Sequence[Bind] = ()


class LaunchContext(NamedTuple):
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
    choice: FabricChoice | None = None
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
    nested_in_script: NestedLauncher | None = None
    private_folder: str = str(user_folder("/tmp"))
    """This user's own on this machine, where the launcher's hostfile goes."""
    start_timeout: float = DEFAULT_START_TIMEOUT
    as_submitted: SnapshotOverrides = SnapshotOverrides()


# MERGED ezpz.launch.options
# How a job is run, as opposed to what runs where.


class RunOptions(NamedTuple):
    grace: float = 30
    """How long the ranks may go on after an ending signal from outside."""
    scheduler_grace: float = 0
    """The same if the scheduler sent it, which then sets the time itself. 0: `grace`."""
    is_job_script: bool = False
    """Whether this process is the job's script, so that a SIGTERM is the scheduler's."""
    timeout: float = 0
    """How long they may print nothing. 0: for ever."""
    time_limit: float = 0
    """How long they may run. 0: for ever."""
    kill_after: float = 0
    """For a trial: how long the attempt may take from its start, with no stacks and no grace."""
    filters: Sequence[str] = ()
    log_dir: Path | None = None
    record: Path | None = None
    retries: int = 0
    auto_retry: bool = False
    spare_nodes: int | None = None
    max_failover_retries: int | None = None
    spares_left: int = 0
    """For one attempt: how many nodes could still be replaced."""
    kernel_bytes: int = 0
    """How much of compiled kernels the store may keep. 0: none are kept or sent."""
    warn_at: float = 0
    """The time at which the ranks are warned that the job is about to end. 0: never."""
    warn_before: float = 0
    """How long the job then has left."""
    warn_signal: int = 0
    """The signal to warn them with. 0: the one that each has a handler for."""
    metrics_note: str = ""
    on_start: Callable[[], None] = lambda: None
    """Hears that the program's ranks are about to start."""
    on_end_signal: Callable[[], None] = lambda: None
    """Hears at once of a signal from outside that ends the launch."""


# MERGED from ezpz.launch.planning.references


class EngineImage(NamedTuple):
    """An image that Docker or Podman has, or will pull."""

    name: str
    sha256: str = ""
    vendor: None = None
    metadata: Mapping[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "path": None, "sha256": None, "vendor": None, "size": None}
