"""Gives nodes an order, and decides when each has answered or failed. A pure state machine."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ezpz.control.events import (
    ClockTick,
    Event,
    HostsProbed,
    LauncherExited,
    NodeConnected,
    NodeDisconnected,
    NodeMessage,
    SendToNodes,
)
from ezpz.control.messages import (
    BroadcastReceived,
    CallResult,
    MasterAddressReached,
    Message,
    NodeReady,
    RequestFailed,
)

AGENT_DIED = "its agent died; check the node"

# If the others are still there this long after an agent went, the launcher did not abort.
_ABORT_SECONDS = 2
# After so long with no news, absent nodes are probed, and a failure need wait for no others.
_QUIET_SECONDS = 2
_PROBE_ALONE_SECONDS = 10
_PROBE_AGAIN_SECONDS = 30
_JUDGING_SECONDS = 0.2


class AgentRequest(NamedTuple):
    messages: Sequence[Message]
    patience: float
    """How long a node may say nothing."""
    silence_reason: str
    ends_on_failure: bool = False


class ProbeHosts(NamedTuple):
    """The action of finding out which of these are unreachable, with `HostsProbed` as the result."""

    hosts: Sequence[str]


class ReplyGatherer:
    """One serves all the orders of one start of a launcher, in turn."""

    def __init__(self, hosts: Sequence[str], start_timeout: float, now: float) -> None:
        self._hosts, self._start_timeout = hosts, start_timeout
        self.heard: dict[int, float] = {}
        """Every node that has joined, with the time of its last word."""
        self.left: dict[int, float] = {}
        self.pending: set[int] = set()
        self.answers: dict[int, Message] = {}
        self.failures: dict[int, RequestFailed] = {}
        self.launcher_status: int | None = None
        self.is_launcher_lost = False
        """Whether it has ended or aborted, or waits for nodes that will never come."""
        self._order = AgentRequest((), 0, "")
        self._last_arrival = self._last_news = self._next_judging = now
        self._next_probe: float | None = now
        self._has_waited_enough = False

    @property
    def is_over(self) -> bool:
        return not self.pending or self.is_launcher_lost or self._has_waited_enough

    def give(self, order: AgentRequest, nodes: Collection[int], now: float) -> SendToNodes:
        self._order, self.pending, self.answers, self.failures = order, set(nodes), {}, {}
        self._has_waited_enough = False
        present = [node for node in nodes if node in self.heard]
        self.heard.update(dict.fromkeys(present, now))
        return SendToNodes(present, order.messages)

    def excuse_silence(self, now: float) -> None:
        self.heard = dict.fromkeys(self.heard, now)

    def give_up_on_launcher(self) -> None:
        self.is_launcher_lost = True

    def handle(self, event: Event, now: float) -> Sequence[SendToNodes | ProbeHosts]:
        match event:
            case NodeMessage(node, message) if node not in self.left:
                self.heard[node] = now
                if node in self.pending:
                    self._note(node, message, now)
            case NodeConnected(node) if node not in self.heard:
                self.heard[node] = self._last_arrival = self._last_news = now
                if node in self.pending:
                    return [SendToNodes([node], self._order.messages)]
            case NodeDisconnected(node):
                self.left.setdefault(node, now)
            case LauncherExited(status):
                self.launcher_status, self.is_launcher_lost = status, True
            case HostsProbed(unreachable):
                self._next_probe = now + _PROBE_AGAIN_SECONDS
                for node in self._absent():
                    if self._hosts[node] in unreachable:
                        self.fail(node, RequestFailed(UNREACHABLE))
                        self.is_launcher_lost = True
            case ClockTick(time) if time >= self._next_judging:
                self._next_judging = time + _JUDGING_SECONDS
                return self._judge(time)
        return ()

    def _note(self, node: int, message: Message, now: float) -> None:
        if isinstance(message, RequestFailed):
            self.fail(node, message)
            self._last_news = now
        elif isinstance(message, CallResult | BroadcastReceived | NodeReady | MasterAddressReached):
            self.answers[node] = message
            self.pending.remove(node)
            self._last_news = now

    def fail(self, node: int, failure: RequestFailed) -> None:
        self.failures[node] = failure
        self.pending.remove(node)

    def _absent(self) -> list[int]:
        return sorted(node for node in self.pending if node not in self.heard)

    def _judge(self, time: float) -> Sequence[ProbeHosts]:
        self._judge_the_gone(time)
        overdue = time - self._order.patience
        silent = [node for node in self.pending if self.heard.get(node, time) < overdue]
        for node in silent:
            if node not in self.left:
                self.fail(node, RequestFailed(self._order.silence_reason))
        if time - self._last_news < _QUIET_SECONDS:
            return ()
        self._has_waited_enough = self._order.ends_on_failure and bool(self.failures)
        absent = self._absent()
        if time - self._last_arrival > self._start_timeout:
            for node in absent:
                self.fail(node, RequestFailed(start_timeout_reason(self._start_timeout)))
        elif absent and self._is_probe_due(time):
            self._next_probe = None
            return [ProbeHosts([self._hosts[node] for node in absent])]
        return ()

    def _is_probe_due(self, time: float) -> bool:
        if self._next_probe is None or time < self._next_probe or len(self._hosts) == 1:
            return False
        # Without another node to compare with, a firewall looks like a node that is down.
        return len(self.heard) > 1 or time - self._last_arrival > _PROBE_ALONE_SECONDS

    def _judge_the_gone(self, time: float) -> None:
        # An abort takes the agents one by one, so the last departure counts.
        if self.left and time - max(self.left.values()) > _ABORT_SECONDS:
            gone = self.pending & self.left.keys()
            if gone and len(self.left) == len(self.heard):
                self.is_launcher_lost = True
            else:
                for node in gone:
                    self.fail(node, RequestFailed(AGENT_DIED))


def start_timeout_reason(seconds: float) -> str:
    return f"no answer within {seconds:g} s; check the node, or raise EZPZ_START_TIMEOUT"


# MERGED from ezpz.control.crew


@dataclass
class HostResults:
    """What has become of each host's order."""

    done: dict[str, Message] = field(default_factory=dict)
    failures: dict[str, RequestFailed] = field(default_factory=dict)

    @property
    def failed(self) -> dict[str, str]:
        return {host: failure.reason for host, failure in self.failures.items()}

    def values_of(self, hosts: Iterable[str]) -> dict[str, Any]:
        """Return what a call returned on each of these hosts, in their order."""
        answers = ((host, self.done.get(host)) for host in hosts)
        return {host: one.value for host, one in answers if isinstance(one, CallResult)}

    @property
    def progress(self) -> int:
        """It grows for as long as trying again helps."""
        return len(self.done) + len(self.failures)

    def unsettled(self, hosts: Iterable[str]) -> list[str]:
        return [host for host in hosts if host not in self.done and host not in self.failures]


# MERGED from ezpz.control.probe

UNREACHABLE = "unreachable; check the node, or leave it out"
