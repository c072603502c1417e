"""The messages between the CLI and a node's agent.

To add one, define a NamedTuple here whose fields hold only Python's plain types. An agent handles
messages in `node/agent.py` at first, in `node/job.py` while it prepares a job, and in
`node/ranks.py` while the ranks run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = tuple[Any, ...]
"""Any of the NamedTuples in this file."""
Address = tuple[str, int]


class AgentHello(NamedTuple):
    """An agent's first message, with its node's index in the job."""

    node: int


class HoldMemoryFolder(NamedTuple):
    """The CLI's first message if the launch may retry: take the launch's folder in node memory."""

    launch_id: str
    patience: float
    """How long the folder waits for another agent, once this one has ended."""


class Heartbeat(NamedTuple):
    """Tells the ezpz CLI that a node's agent is still working on a function call or a broadcast."""

    bytes_held: int


class RequestFailed(NamedTuple):
    """A node's agent's reply when it could not do what the ezpz CLI asked."""

    reason: str
    status: int = 1


class CallFunction(NamedTuple):
    """Asks an agent to import one of ezpz's functions and call it."""

    module: str
    function: str
    arguments: Sequence[Any]
    heartbeat_seconds: float


class CallResult(NamedTuple):
    """A node's agent's reply to `CallFunction`, with the function's return value."""

    value: Any


class ReceiveBroadcast(NamedTuple):
    """Asks an agent to receive a file or folder that is being broadcast to the nodes.

    A node that has it already replies at once. Any other sends `BroadcastServing`, follows the
    routes that it is given, and ends with `BroadcastReceived`.
    """

    task: Mapping[str, Any]
    """The fields of a `yeet.destination.CopyTask`."""
    interface: str | None
    source_port: int
    fast_source: str | None
    """The CLI's address on its fast network, if it has one."""
    mpi_nodes: int
    heartbeat_seconds: float


class BroadcastServing(NamedTuple):
    """Tells the ezpz CLI the address at which a node passes a broadcast's data on to others."""

    address: Address


BROADCAST_SOURCE: Address = ("", 0)


class BroadcastRoute(NamedTuple):
    """Tells a node from which other node to fetch each part (stripe) of a broadcast file."""

    number: int
    """Counts the routes that this node has been given."""
    parents: Sequence[Address | None]
    """One for each stripe. None means to wait."""
    mpi_parents: Sequence[int | None] = ()
    mpi_children: Sequence[tuple[int, int]] = ()
    """Each child, with its stripe."""


class BroadcastRates(NamedTuple):
    """Tells ezpz's CLI how many bytes a second a node receives of each part of a broadcast file."""

    route: int
    rates: Sequence[float]
    is_busy: Sequence[bool]
    """Whether the parent had more data than the connection carried."""


class BroadcastParentLost(NamedTuple):
    """Tells ezpz's CLI that a node has lost the node that sent it a part of a broadcast file."""

    route: int
    stripe: int
    corrupt_from: Address | None = None
    """The sender of a damaged chunk, if that is the cause."""


class MpiBroadcastFailed(NamedTuple):
    """Tells ezpz's CLI that a node cannot use MPI to receive a file broadcast to the nodes."""

    reason: str


class BroadcastReceived(NamedTuple):
    """A node's reply once it has the whole of a file or folder that is broadcast to the nodes."""

    size: int
    was_warm: bool = False
    address: Address | None = None
    """Where the node serves its copy."""
    reused: int = 0
    """The bytes that the node took from another image that it had."""


class OpenContainer(NamedTuple):
    """Tells a node's agent which container to open for the job. It comes before `PrepareJob`."""

    engine: str
    program: str
    argv: Sequence[str]
    name: str
    scratch: str
    cache_name: str
    """The name of the image's folder of compiled kernels."""
    checks_torch: bool
    optional_binds: Sequence[str] = ()
    shown: Sequence[str] | None = None
    """The host paths that are bound already. None forbids the node to add any."""


class SaveKernelCache(NamedTuple):
    """Asks the first node to save the job's Triton and Inductor caches in ezpz's store."""

    stem: str
    """The archive's path, to which the node adds a key for its hardware."""
    most_bytes: int


class UseGpus(NamedTuple):
    """Tells an agent that the job needs GPUs: it reports its own, and ends ranks that see none."""

    vendor: str | None
    masks: Mapping[str, str]
    """The GPU masks of the CLI's machine, for a node that has none of its own."""
    cli_host: str
    claimed: Sequence[int]
    """Which of the node's GPUs to use. Empty means all."""
    asks_torch: bool
    """Whether the first node asks the image's torch for its GPU architectures."""


class RelayOutput(NamedTuple):
    """Asks a node's agent to send its ranks' output to the CLI, and gives the rules for that."""

    window: int = 1 << 20
    """How many bytes a node may send before the CLI returns an `AckRankOutput`."""
    interval: float = 0
    """The least time between two small messages."""
    unwanted: Sequence[bytes] = ()
    """Patterns of lines that are not shown."""
    folds_every_line: bool = False
    is_logged: bool = False
    looks_for_progress: bool = False
    uses_launcher_stdio: bool = False


class PrepareJob(NamedTuple):
    """Asks an agent to get its node ready to start the ranks, and to reply with `NodeReady`."""

    cwd: str
    env: Mapping[str, str]
    unset: Sequence[str]
    non_shell_env: Mapping[str, str]
    """The variables whose names sh drops on the way, such as bash's exported functions."""
    nodes: int
    per_node: int
    tasks: int
    nested: tuple[str, int | None, str] | None
    """The fields of a `node.nested.NestedLauncher`."""
    binding: str | None
    depth: int | None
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
    """Replaces `grace` for a signal that the scheduler sent."""
    untracked_by: str = ""
    """The job's scheduler, if it would not end or suspend the ranks by itself."""
    max_threads: int | None = None
    umask: int = 0o022
    warn_signal: int = 0
    """The signal that warns of the wall time. 0 means whichever the program handles."""
    wants_stacks: bool = False
    look_seconds: float = 0
    """How often the agent looks at its ranks. With 0 it does not, and they have no observer."""
    report_seconds: float = 0
    """How often it sends a `NodeProgress`."""
    launch_id: str = ""
    """Is the same in all attempts, and empty for a probe."""
    may_retry: bool = False
    """Whether the agent stays when its ranks have ended, for another `PrepareJob` or `EndJob`."""


class NodeReady(NamedTuple):
    """An agent's reply to `PrepareJob`: its ranks can start, and this is what its checks found."""

    host: str
    notes: Sequence[str] = ()
    missing_fabric_libraries: Sequence[str] = ()
    rendezvous: Address | None = None
    """From the first node: its address, and a free port."""
    hidden: Mapping[str, str | None] = {}
    """From the first node: new values for the variables that name what the container lacks."""
    gpus: Sequence[Any] = ()
    """After `UseGpus`: the fields of a `cluster.gpus.NodeGpus`."""
    architectures: Sequence[str] = ()
    """The GPU architectures of the image's torch, if it was asked."""
    unbound: Sequence[str] = ()
    """From the first node: a complaint about each argument whose path the container lacks."""


class TryMasterAddresses(NamedTuple):
    """Asks a node's agent which of these candidates for MASTER_ADDR it can connect to."""

    addresses: Sequence[str]
    port: int


class MasterAddressReached(NamedTuple):
    """A node's agent's reply with the first candidate for MASTER_ADDR that it could connect to."""

    address: str | None


class StartRanks(NamedTuple):
    """Tells an agent to start its ranks, once every node is ready."""

    host: str
    """The node's name, as the user spells it."""
    env: Mapping[str, str | None]
    """The last changes to the ranks' variables. None unsets one."""


StderrPiece = tuple[bytes, bytes, bool, int, int]
"""Text that some of a node's ranks printed alike: the text, the key by which it is compared,
whether it is a traceback, a bit for each local rank, and how often each has now printed it. A count
of 0 means never to fold it. The key of plain text has a line for each line of the text."""


class RankOutput(NamedTuple):
    """A batch of what a node's ranks have printed, sent to the ezpz CLI."""

    stdout: bytes
    stderr: Sequence[StderrPiece]
    log: bytes
    size: int
    """How much of the node's window the batch takes."""
    shows_progress: bool
    log_is_compressed: bool = False


class AckRankOutput(NamedTuple):
    """Lets a node send this many more bytes of rank output, as ezpz's CLI has printed as many."""

    size: int


class RanksExited(NamedTuple):
    """Tells the ezpz CLI of a node's ranks that ended with the same status and error."""

    local_ranks: Sequence[int]
    status: int
    error: str = ""
    error_without_numbers: str = ""
    hidden_lines: bytes = b""
    """The end of the first rank's stderr, if filters kept it from being shown."""


class NodeIdle(NamedTuple):
    """Tells the CLI, if the launch may retry, that no process of a node's ranks is left."""

    obstacle: str = ""
    """Why its tasks or its container cannot run the ranks again, if they cannot."""


class EndJob(NamedTuple):
    """Asks the agent of a launch that may retry to clean its node and end."""

    keeps_memory: bool = False
    """Whether to leave the folder in the node's memory for the launcher's next run."""


class MemoryFolderRemoved(NamedTuple):
    """Tells the CLI that an agent has left nothing in its node's memory."""


class SignalRanks(NamedTuple):
    """Asks a node's agent to send a signal to its ranks."""

    number: int
    is_echo: bool = False
    """Whether the signal came to the CLI from outside, so that the ranks may have it already."""
    follows_failure: bool = False
    """Whether the world is broken, so that ranks which save only all together are killed."""


class NodeSignalled(NamedTuple):
    """Tells the ezpz CLI that a node's agent has itself received a signal."""

    number: int
    is_schedulers: bool = False


class WarnOfWalltime(NamedTuple):
    """Asks a node's agent to warn its ranks, with a signal, that the job's wall time is near."""


class WarningSignalStatus(NamedTuple):
    """Tells ezpz's CLI how many of a node's ranks have yet to get the signal to save and stop."""

    notice: int
    """The signal that came from outside, or 0 for `WarnOfWalltime`."""
    sent: Sequence[int]
    """The signals that ranks have been sent for it."""
    held: int = 0
    """How many ranks have a handler, and wait for `SendHeldWarningSignal`."""
    unready: int = 0
    """How many ranks have no handler."""


class SendHeldWarningSignal(NamedTuple):
    """Tells a node to send its ranks the signal to save, held back until all nodes were ready."""

    notice: int


class StepFacts(NamedTuple):
    """The optimizer steps that some ranks have taken in this attempt. Moments are Unix times."""

    steps: int = 0
    resumed_from: int = -1
    """How many steps the optimizer had taken before, or -1 if it keeps no count."""
    seconds: float = 0
    """The median time of the last few steps."""
    first_at: float = 0
    last_at: float = 0
    saving: float = 0
    """The seconds spent saving since the first step."""
    saving_by_last_step: float = 0
    saved_steps: int = 0
    """How many steps had been taken at the last save."""

    @property
    def total(self) -> int:
        """The steps so far, with those from before a resume if they are known."""
        return max(self.resumed_from, 0) + self.steps

    def merged(self, other: "StepFacts") -> "StepFacts":
        """Return the facts of both sets of ranks: the furthest that any of them has got."""
        if not (self.steps and other.steps):
            return self if self.steps else other
        latest = other if other.last_at >= self.last_at else self
        furthest = StepFacts._make(map(max, self, other))
        first_at = min(self.first_at, other.first_at)
        return furthest._replace(first_at=first_at, seconds=latest.seconds or furthest.seconds)


class RankGroup(NamedTuple):
    """Ranks of one node that do the same. The seconds are since any showed that sign of life."""

    ranks: Sequence[int]
    doing: str
    """The end of a sentence about one of them, such as `is idle`."""
    waits_in: str | None
    """The collective in which they wait. It is empty if they do not, and None if it is unknown."""
    since_working: float
    since_computing: float
    since_busy: float


class NodeProgress(NamedTuple):
    """An agent's regular report on its running ranks."""

    quiet_seconds: float
    """For how long none of them has taken a step, or entered or finished a collective."""
    is_observed: bool = False
    """Whether any of them has imported torch, and so has an observer."""
    has_collectives: bool = False
    steps: Sequence[Any] = tuple(StepFacts())
    """The fields of a `StepFacts`."""
    groups: Sequence[Sequence[Any]] = ()
    """The fields of each `RankGroup`."""
    entered: Mapping[str, Mapping[int, Sequence[int]]] = {}
    """While they are quiet: for each process group, the ranks by their count of its collectives."""
    worlds: Sequence[int] = ()
    """The size of each world, smaller than the job, whose rank 0 is here. No world counts as 1."""
    memory: int = 0
    gpu_memory: int = 0
    """Like `memory`, the bytes of the rank that has the most."""
    waiting: Sequence[float] = ()
    """Of the ranks' shares of time spent waiting: the least, its rank, their sum and number, and
    how many samples each is from."""


class CollectStacks(NamedTuple):
    """Asks a node's agent for the Python stacks of its ranks."""


class RanksByStack(NamedTuple):
    """A node's agent's reply with each distinct Python stack, and the ranks that are in it."""

    ranks_by_stack: Mapping[str, Sequence[int]]


class StdinData(NamedTuple):
    """A block of the job's standard input, sent to the first node. An empty block ends it."""

    data: bytes


class StdinAcknowledged(NamedTuple):
    """Tells the ezpz CLI that the first node has taken a block of standard input."""


class RequestDebuggerLine(NamedTuple):
    """Asks for one line of input for a rank's debugger. The CLI passes it to the first node."""


class DebuggerLine(NamedTuple):
    """One line of input for a rank's debugger, from the first node by way of the ezpz CLI."""

    data: bytes


class StdinNoLongerNeeded(NamedTuple):
    """Tells the first node that no rank is left to want standard input, so its agent may end."""
