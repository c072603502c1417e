"""The inputs of a launch, as plain data: what the user asked for, and what ezpz found out.

To add a flag to `ezpz launch`, add a field to `LaunchRequest` if it changes the plan, or else to
`RunOptions`. Then add a parameter of the same name to `launch` in `cli/launch.py`. To reach the
nodes, as `umask` does, a value goes from `attempt.py` in a `PrepareJob` message to `node/job.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.launchers import DEFAULT_START_TIMEOUT, Launcher
from ezpz.common.files import usual_user_folder
from ezpz.engines.base import Bind, Engine
from ezpz.fabric.choice import FabricCandidateList, FabricChoice
from ezpz.node.nested import UNKNOWN_LAUNCHER, NestedLauncher, find_nested_launcher
from ezpz.store import SifImage


class RankCounts(NamedTuple):
    """The numbers of ranks and nodes that the user gave with -np, -ppn and --nhosts."""

    ranks: int | None = None
    per_node: int | None = None
    nodes: int | None = None
    fills_nodes: bool = False
    """Whether -np alone takes as few nodes as it can, which leaves the rest as spares."""

    def __str__(self) -> str:
        flags = {"-np": self.ranks, "-ppn": self.per_node, "--nhosts": self.nodes}
        return " ".join(f"{flag} {count}" for flag, count in flags.items() if count is not None)


class LaunchRequest(NamedTuple):
    """What the user asked to run, and where. ezpz detects whatever is None."""

    command: Sequence[str] = ()
    exports: Mapping[str, str] = {}
    binds: Sequence[str] = ()
    auto_bind: bool = True
    cpu_bind: str | None = None
    launcher_flags: Sequence[str] = ()
    depth: int | None = None
    gpu: str | None = None
    fabric: str = "auto"
    always_sets_up_fabric: bool = False
    """Whether to set up the fast network even for a job that would not use it."""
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
    """The hosts that `--claim` took, to be used in place of the job's first ones."""
    claimed_gpus: Sequence[int] = ()
    """Which of each node's GPUs `--claim` took. Empty means all."""
    may_query_nodes: bool = True
    """Whether ezpz may start a process on the nodes to learn their GPUs. A dry run may not."""
    untrusted_home: str | None = None
    """The HOME for someone else's code, which sees only its parent, the binds, and no secrets."""
    once_per_node: bool | None = None
    """Whether the command starts a node's ranks itself, as torchrun does. None means to guess."""
    independent: bool = False
    """Whether the ranks are meant to train apart from each other."""

    def nested_launcher(self, in_script: NestedLauncher | None) -> NestedLauncher | None:
        """Return the launcher within the command, or `in_script`, unless the user knows better."""
        if self.once_per_node is False:
            return None
        found = find_nested_launcher(self.command) or in_script
        return found or (NestedLauncher(UNKNOWN_LAUNCHER, None) if self.once_per_node else None)


class RunOptions(NamedTuple):
    """How a launch is supervised, logged and retried. Times are in seconds, and 0 is no limit."""

    grace: float = 30
    """How long the ranks have to end after SIGINT or SIGTERM."""
    scheduler_grace: float = 0
    """How long they have if the scheduler sent the signal. 0 means `grace`."""
    is_job_script: bool = False
    """Whether this process is the job's script, so that a SIGTERM is the scheduler's."""
    timeout: float = 0
    """How long the ranks may make no progress."""
    ends_hangs: bool = False
    """Whether, with no `timeout`, a hang is ended at a deadline that is learned from the run."""
    hangs_in_a_row: int = 0
    steps_to_last_hang: int = 0
    """Until an attempt has taken more steps, those hangs may have been a pause of the program's."""
    observer: bool = True
    time_limit: float = 0
    kill_after: float = 0
    """How long a fabric trial may take. It is then killed, with no stacks and no grace."""
    filters: Sequence[str] = ()
    log_dir: Path | None = None
    record: Path | None = None
    claim: bool = False
    retries: int = 0
    auto_retry: bool = False
    spare_nodes: int | None = None
    max_failover_retries: int | None = None
    spares: Sequence[str] = ()
    """The nodes that could still replace others, if the current attempt fails."""
    kernel_bytes: int = 0
    """How many bytes of compiled kernels the store may keep. With 0, none are kept or sent."""
    warn_before: float = 0
    warn_at: float = 0
    """The Unix time of the walltime warning, `warn_before` seconds before the job ends."""
    warn_signal: int = 0
    """The warning's signal. With 0, each rank gets the one that it has a handler for."""
    launch_id: str = ""
    """The id of the run's record, which stays the same in all attempts."""
    metrics_note: str = ""
    """The file in which the first node lists the run's metrics files."""
    on_start: Callable[[], None] | None = None
    """Called just before the ranks start."""
    on_end_signal: Callable[[], None] | None = None
    """Called as soon as a signal from outside ends the launch."""

    @property
    def may_retry(self) -> bool:
        """Whether a failed attempt may be followed by another."""
        return bool(self.retries or self.auto_retry)


class EngineImage(NamedTuple):
    """A container image that Docker or Podman has or will pull, as opposed to a SIF file."""

    name: str
    sha256: str = ""
    vendor: None = None
    metadata: Mapping[str, Any] = {}

    def inspect_facts(self) -> dict[str, Any]:
        """Return the image's entry for a JSON plan or a run record."""
        return {"name": self.name, "path": None, "sha256": None, "vendor": None, "size": None}


AnyImage = SifImage | EngineImage


class SnapshotOverrides(NamedTuple):
    """The changes to a launch that make its ranks read the code as `ezpz submit` copied it."""

    command: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    binds: Sequence[Bind] = ()


class LaunchContext(NamedTuple):
    """What ezpz found out about the machine and the job, or drew at random, to plan a launch."""

    allocation: Allocation
    launcher: Launcher
    env: Mapping[str, str]
    cwd: str
    run_id: str = ""
    port: int = 0
    engine: Engine | None = None
    missing_paths: frozenset[str] = frozenset()
    """The site's folders that are known not to exist on the nodes."""
    hostname: str = "localhost"
    fabric: FabricCandidateList = FabricCandidateList()
    choice: FabricChoice | None = None
    """The fabric recipe to use. Until there is one, a plan takes the first with no obstacle."""
    is_trial: bool = False
    attempt: int = 0
    checkout: str | None = None
    """The root of the project, if the ranks import its code from there and not from the image."""
    import_roots: Sequence[str] = ()
    project_notes: Sequence[str] = ()
    assumes_gpus: bool = False
    """Whether the number of GPUs is a guess, since no node has shown them."""
    found_binds: Sequence[str] = ()
    uses_lightning: bool = False
    nested_in_script: NestedLauncher | None = None
    private_folder: str = str(usual_user_folder("/tmp"))
    """The user's own folder on this machine, where the launcher's hostfile goes."""
    start_timeout: float = DEFAULT_START_TIMEOUT
    as_submitted: SnapshotOverrides = SnapshotOverrides()
