"""The events that `ControlServer` feeds to the CLI's state machines, and the action they share."""

from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import Message


class NodeConnected(NamedTuple):
    """A node's agent has connected to the ezpz CLI."""

    node: int


class NodeMessage(NamedTuple):
    """A message has come from a node's agent."""

    node: int
    message: Message


class NodeDisconnected(NamedTuple):
    """The connection to a node's agent has closed or broken."""

    node: int


class CliSignalled(NamedTuple):
    """The ezpz CLI's own process has received a signal."""

    number: int


class WalltimeWarningDue(NamedTuple):
    """The end of the job's wall time is as near as `--warn-before` says."""


class LauncherExited(NamedTuple):
    """The launcher, such as srun or mpiexec, has ended."""

    status: int


class ClockTick(NamedTuple):
    """A timer event. All events up to `time` have been delivered, so timeouts can be checked."""

    time: float


class HostsProbed(NamedTuple):
    """An event with the hosts found unreachable, among those whose ezpz agent has not connected."""

    unreachable: Sequence[str]


class OutputWriteFailed(NamedTuple):
    """The ezpz CLI could not write the ranks' output."""

    error: OSError


class OutputBackedUp(NamedTuple):
    """The CLI's output is being read too slowly, so silent ranks may only be waiting to print."""


class StacksWanted(NamedTuple):
    """`ezpz top --stacks` has asked for the stacks of the running ranks."""


Event = (
    NodeConnected
    | NodeMessage
    | NodeDisconnected
    | CliSignalled
    | WalltimeWarningDue
    | LauncherExited
    | ClockTick
    | HostsProbed
    | OutputWriteFailed
    | OutputBackedUp
    | StacksWanted
)


class SendToNodes(NamedTuple):
    """The action of sending messages to some nodes' agents, or to all if `nodes` is None."""

    nodes: Sequence[int] | None
    messages: Sequence[Message]
