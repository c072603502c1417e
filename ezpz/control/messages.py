"""What the CLI and a node's agent say to each other. Fields hold only Python's plain types."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Address = tuple[str, int]


# Any order.


class AgentHello(NamedTuple):
    node: int


class Heartbeat(NamedTuple):
    """Up, while a call or a broadcast lasts."""

    bytes_held: int


class RequestFailed(NamedTuple):
    """Up, in place of an order's answer."""

    reason: str
    status: int = 1


# A remote call.


class CallFunction(NamedTuple):
    module: str
    function: str
    arguments: Sequence[Any]
    heartbeat_seconds: float


class CallResult(NamedTuple):
    value: Any


# A broadcast: Receive, then Received if the node is warm. Otherwise Listening, any number of Route,
# Pace and LostParent, and Received.


class ReceiveBroadcast(NamedTuple):
    task: Mapping[str, Any]
    """The fields of a `yeet.destination.Task`."""
    interface: str | None
    source_port: int
    fast_source: str | None
    """The CLI's address on its fast network, if it has one."""
    mpi_nodes: int
    heartbeat_seconds: float


class BroadcastListening(NamedTuple):
    address: Address


BROADCAST_SOURCE: Address = ("", 0)


class BroadcastRoute(NamedTuple):
    number: int
    """It grows with each of a node's routes."""
    parents: Sequence[Address | None]
    """For each stripe. None: wait."""
    mpi_parents: Sequence[int | None] = ()
    mpi_children: Sequence[tuple[int, int]] = ()
    """Each with its stripe."""


class BroadcastRates(NamedTuple):
    route: int
    rates: Sequence[float]
    """For each stripe, in bytes a second."""
    is_busy: Sequence[bool]
    """Whether the parent had more than the connection carried."""


class BroadcastParentLost(NamedTuple):
    route: int
    stripe: int
    corrupt_from: Address | None = None
    """Who sent a damaged chunk, if that is why."""


class MpiFailed(NamedTuple):
    reason: str


class BroadcastReceived(NamedTuple):
    size: int
    was_warm: bool = False
    address: Address | None = None
    """Where a warm node serves its copy."""
    reused: int = 0
    """The bytes that it took from another image of its own."""


# The start of a job: HoldContainer, KeepKernels, UseGpus and RelayOutput if they apply, then Job,
# Ready, and Go.


class OpenContainer(NamedTuple):
    engine: str
    program: str
    argv: Sequence[str]
    name: str
    scratch: str
    cache_name: str
    """Of its folder of compiled kernels."""
    checks_torch: bool
    optional_binds: Sequence[str] = ()
    shown: Sequence[str] | None = None
    """The paths that the container sees already. None forbids the node to add any."""


class SaveKernelCache(NamedTuple):
    stem: str
    """The pack's path in the store, up to the node's key."""
    most_bytes: int


class UseGpus(NamedTuple):
    """The job is planned for GPUs: report this node's, and end a rank that sees none."""

    vendor: str | None
    masks: Mapping[str, str]
    """Those of the CLI's machine, for a node that has none of its own."""
    cli_host: str
    claimed: Sequence[int]
    """Which of the node's GPUs to use. Empty: all."""
    asks_torch: bool
    """Whether the first node is to ask the image's torch for its architectures."""


class RelayOutput(NamedTuple):
    window: int = 1 << 20
    """How many bytes a node may have on their way."""
    interval: float = 0
    """The least time between two small messages."""
    unwanted: Sequence[bytes] = ()
    """Patterns of lines that are not shown."""
    folds_every_line: bool = False
    is_logged: bool = False
    looks_for_progress: bool = False
    uses_launcher_stdio: bool = False

    @property
    def portion(self) -> int:
        """So many bytes are sent, and credited, without waiting for more. Both ends then work."""
        return min(self.window // 2, 1 << 17)


class PrepareJob(NamedTuple):
    cwd: str
    env: Mapping[str, str]
    unset: Sequence[str]
    non_shell_env: Mapping[str, str]
    """The variables whose names sh drops on the way, such as bash's exported functions."""
    nodes: int
    per_node: int
    tasks: int
    nested: tuple[str, int | None, str] | None
    """The fields of a `node.nested.Nested`."""
    binding: str | None
    depth: int | None
    wants_stacks: bool
    port_is_fixed: bool
    fabric_needs: Sequence[str]
    fabric_binds: Sequence[str]
    fabric_preload: Sequence[str]
    grace: float
    metrics_note: str = ""
    """The file in the store that says where the metrics are."""
    shows_slurm: bool = False
    """Whether to leave out the variable by which Lightning would take this for torchrun."""
    scheduler_grace: float = 0
    """In place of `grace`, for a signal that the scheduler sent."""
    untracked_by: str = ""
    """The job's scheduler, if it would not end or suspend the ranks by itself."""
    max_threads: int | None = None
    umask: int = 0o022
    warn_signal: int = 0
    """The signal to warn a program with. 0: the one that it has a handler for."""


class NodeReady(NamedTuple):
    host: str
    notes: Sequence[str] = ()
    missing_fabric_libraries: Sequence[str] = ()
    rendezvous: Address | None = None
    """On the first node: its address, and a free port."""
    hidden: Mapping[str, str | None] = {}
    """On the first node: the variables that name what the container lacks, with what is left."""
    gpus: Sequence[Any] = ()
    """After UseGpus: the fields of a `cluster.gpus.Gpus`."""
    architectures: Sequence[str] = ()
    """Those of the image's torch, if it was asked."""
    unbound: Sequence[str] = ()
    """On the first node: a complaint about each argument whose path the container lacks."""


class TryMasterAddresses(NamedTuple):
    addresses: Sequence[str]
    port: int


class MasterAddressReached(NamedTuple):
    address: str | None


class StartRanks(NamedTuple):
    host: str
    """The node's name, as the user spells it."""
    env: Mapping[str, str | None]
    """None unsets."""


# A running job.

StderrPiece = tuple[bytes, bytes, bool, int, int]
"""Of stderr: the text, its key, whether it is a traceback, a bit for each of the node's ranks that
printed it, and which of their copies it is. Copy 0 is never folded. The key of plain text has a
line for each of its lines."""


class RankOutput(NamedTuple):
    stdout: bytes
    stderr: Sequence[StderrPiece]
    log: bytes
    size: int
    """What it takes of the node's window."""
    shows_progress: bool
    log_is_compressed: bool = False


class OutputCredit(NamedTuple):
    size: int


class RanksExited(NamedTuple):
    """Ranks of one node that ended alike."""

    local_ranks: Sequence[int]
    status: int
    error: str = ""
    """The first one's."""
    error_without_numbers: str = ""
    hidden_lines: bytes = b""
    """The end of the first one's stderr, if filters left it out."""


class SignalRanks(NamedTuple):
    number: int
    is_echo: bool = False
    """Whether it came from outside, so that the ranks may have it already."""


class NodeSignalled(NamedTuple):
    """Up: the node got this signal itself."""

    number: int
    is_schedulers: bool = False


class WarnOfWalltime(NamedTuple):
    """Down: warn the programs that the wall time is near."""


class NoticeReport(NamedTuple):
    """Up, whenever it changes: how far a notice has got on this node."""

    notice: int
    """The signal from outside, or 0 for `WarnOfWalltime`."""
    sent: Sequence[int]
    """The signals that programs have got for it."""
    held: int = 0
    """How many ranks have a handler, and wait for `ReleaseNotice`."""
    unready: int = 0
    """How many have no handler."""


class ReleaseNotice(NamedTuple):
    """Down: deliver this notice to the ranks that are held, and to later ones at once."""

    notice: int


class NodeWarning(NamedTuple):
    text: str


class CollectStacks(NamedTuple):
    pass


class RankStacks(NamedTuple):
    ranks_by_stack: Mapping[str, Sequence[int]]


class StdinData(NamedTuple):
    """Down to the first node, which answers each with TookInput. No data is the end."""

    data: bytes


class StdinAcknowledged(NamedTuple):
    pass


class RequestDebuggerLine(NamedTuple):
    """Up from a node with a debugger, and down to the first node, which holds the input."""


class DebuggerLine(NamedTuple):
    """The way back."""

    data: bytes


class ReleaseStdin(NamedTuple):
    """Down to the first node: no rank is left to want input."""


Message = (
    AgentHello
    | Heartbeat
    | RequestFailed
    | CallFunction
    | CallResult
    | ReceiveBroadcast
    | BroadcastListening
    | BroadcastRoute
    | BroadcastRates
    | BroadcastParentLost
    | MpiFailed
    | BroadcastReceived
    | OpenContainer
    | SaveKernelCache
    | UseGpus
    | RelayOutput
    | PrepareJob
    | NodeReady
    | TryMasterAddresses
    | MasterAddressReached
    | StartRanks
    | RankOutput
    | OutputCredit
    | RanksExited
    | SignalRanks
    | NodeSignalled
    | WarnOfWalltime
    | NoticeReport
    | ReleaseNotice
    | NodeWarning
    | CollectStacks
    | RankStacks
    | StdinData
    | StdinAcknowledged
    | RequestDebuggerLine
    | DebuggerLine
    | ReleaseStdin
)
