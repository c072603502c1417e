"""What goes into the head node's state machines, and the one action that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import Message


class NodeConnected(NamedTuple):
    node: int


class NodeMessage(NamedTuple):
    node: int
    message: Message


class NodeDisconnected(NamedTuple):
    node: int


class CliSignalled(NamedTuple):
    number: int


class WalltimeWarningDue(NamedTuple):
    """The wall time is as near as `--warn-before` says."""


class LauncherExited(NamedTuple):
    status: int


class ClockTick(NamedTuple):
    """All that had arrived by `time` has been handed over. Only now may a deadline be judged."""

    time: float


class HostsProbed(NamedTuple):
    unreachable: Sequence[str]


class OutputFailed(NamedTuple):
    error: OSError


class OutputBackedUp(NamedTuple):
    """The ranks may be silent only because their output is not being taken."""


Event = (
    NodeConnected
    | NodeMessage
    | NodeDisconnected
    | CliSignalled
    | WalltimeWarningDue
    | LauncherExited
    | ClockTick
    | HostsProbed
    | OutputFailed
    | OutputBackedUp
)


class SendToNodes(NamedTuple):
    nodes: Sequence[int] | None
    """None: all."""
    messages: Sequence[Message]
