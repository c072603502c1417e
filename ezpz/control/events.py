"""What goes into the head node's state machines, and the one action that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import Heard, Message


class Joined(NamedTuple):
    node: int


class Said(NamedTuple):
    node: int
    message: Message


class Left(NamedTuple):
    node: int


class Signalled(NamedTuple):
    number: int


class WarningIsDue(NamedTuple):
    """The wall time is as near as `--warn-before` says."""


class LauncherExited(NamedTuple):
    status: int


class Tick(NamedTuple):
    """All that had arrived by `time` has been handed over. Only now may a deadline be judged."""

    time: float


class Probed(NamedTuple):
    unreachable: Sequence[str]


class OutputFailed(NamedTuple):
    error: OSError


class ReaderIsBehind(NamedTuple):
    """The ranks may be silent only because their output is not being taken."""


Event = (
    Joined
    | Said
    | Left
    | Signalled
    | WarningIsDue
    | LauncherExited
    | Tick
    | Probed
    | OutputFailed
    | ReaderIsBehind
)


def signal_in(event: Event) -> int:
    """Return the signal from outside that this event tells of, or 0."""
    match event:
        case Signalled(number) | Said(_, Heard(number)):
            return number
    return 0


class Send(NamedTuple):
    nodes: Sequence[int] | None
    """None: all."""
    messages: Sequence[Message]
