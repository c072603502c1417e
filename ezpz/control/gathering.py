"""Decides when each node has replied to a request, or has failed. It does no I/O."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ezpz.control import events, messages
from ezpz.control.events import SendToNodes
from ezpz.control.messages import CallResult, Message, RequestFailed

AGENT_DIED = "its agent died; check the node"
UNREACHABLE = "unreachable; check the node, or leave it out"

_REPLIES = RequestFailed | (
    CallResult | messages.BroadcastReceived | messages.NodeReady | messages.MasterAddressReached
)
# If the other agents are still there this long after one went, the launcher did not abort.
_ABORT_SECONDS = 2
# After so long with no news, absent nodes are probed, and a failure need wait for no others.
_QUIET_SECONDS = 2
_PROBE_ALONE_SECONDS = 10


class AgentRequest(NamedTuple):
    """The messages that ask agents for one reply each, and how long an agent may stay silent."""

    messages: Sequence[Message]
    patience: float
    silence_reason: str
    ends_on_failure: bool = False


class ProbeHosts(NamedTuple):
    """The action of checking which of these hosts are unreachable. `HostsProbed` is its result."""

    hosts: Sequence[str]


@dataclass
class HostResults:
    """Each host's reply to a request, or the reason why it failed."""

    done: dict[str, Message] = field(default_factory=dict)
    failures: dict[str, RequestFailed] = field(default_factory=dict)

    @property
    def failed(self) -> dict[str, str]:
        """The reason for each host's failure, as text."""
        return {host: failure.reason for host, failure in self.failures.items()}

    def return_values_of(self, hosts: Iterable[str]) -> dict[str, Any]:
        """Return what a remote function call returned on each of these hosts, in their order."""
        replies = ((host, self.done.get(host)) for host in hosts)
        return {host: reply.value for host, reply in replies if isinstance(reply, CallResult)}

    @property
    def progress(self) -> int:
        """How many hosts have replied to a request or failed. While that grows, retrying helps."""
        return len(self.done) + len(self.failures)

    def pending_hosts(self, hosts: Iterable[str]) -> list[str]:
        """Return those of these hosts that have neither replied nor failed."""
        return [host for host in hosts if host not in self.done and host not in self.failures]


class ReplyGatherer:
    """Tracks which nodes have replied to the request that ezpz last sent them, or have failed."""

    def __init__(self, hosts: Sequence[str], start_timeout: float, now: float) -> None:
        self.hosts, self._start_timeout = hosts, start_timeout
        self.heard: dict[int, float] = {}
        """Every node that has connected, with the time of its last message."""
        self.left: dict[int, float] = {}
        self.pending: set[int] = set()
        self.answers: dict[int, Message] = {}
        self.failures: dict[int, RequestFailed] = {}
        self.launcher_status: int | None = None
        self.is_launcher_lost = False
        """Whether the launcher has ended or aborted, or waits for nodes that will never come."""
        self._request = AgentRequest((), 0, "")
        self._last_arrival = self._last_news = self._next_judging = now
        self._next_probe: float | None = now
        self._has_waited_enough = False

    @property
    def is_over(self) -> bool:
        """Whether no more replies to the current request are worth waiting for."""
        return not self.pending or self.is_launcher_lost or self._has_waited_enough

    def ask_nodes(self, request: AgentRequest, nodes: Collection[int], now: float) -> SendToNodes:
        """Start a request to these nodes. Those not yet connected get it when they connect."""
        self._request, self.pending, self.answers, self.failures = request, set(nodes), {}, {}
        self._has_waited_enough = False
        connected = [node for node in nodes if node in self.heard]
        self.heard.update(dict.fromkeys(connected, now))
        return SendToNodes(connected, request.messages)

    def reset_silence_timeouts(self, now: float) -> None:
        """Restart every node's silence timeout, as if each had just sent a message."""
        self.heard = dict.fromkeys(self.heard, now)

    def give_up_on_launcher(self) -> None:
        """Mark srun or mpiexec as failed, which ends the wait for the nodes' replies."""
        self.is_launcher_lost = True

    def handle(self, event: events.Event, now: float) -> Sequence[SendToNodes | ProbeHosts]:
        """Update the nodes' states with one event, and return the actions to take."""
        match event:
            case events.NodeMessage(node, message) if node not in self.left:
                self.heard[node] = now
                if node in self.pending and isinstance(message, _REPLIES):
                    self._last_news = now
                    self.pending.remove(node)
                    if isinstance(message, RequestFailed):
                        self.failures[node] = message
                    else:
                        self.answers[node] = message
            case events.NodeConnected(node) if node not in self.heard:
                self.heard[node] = self._last_arrival = self._last_news = now
                if node in self.pending:
                    return [SendToNodes([node], self._request.messages)]
            case events.NodeDisconnected(node):
                self.left.setdefault(node, now)
            case events.LauncherExited(status):
                self.launcher_status, self.is_launcher_lost = status, True
            case events.HostsProbed(unreachable):
                self._next_probe = now + 30
                for node in self._absent():
                    if self.hosts[node] in unreachable:
                        self.fail_node(node, RequestFailed(UNREACHABLE))
                        self.is_launcher_lost = True
            case events.ClockTick(time) if time >= self._next_judging:
                self._next_judging = time + 0.2
                return self._judge(time)
        return ()

    def fail_node(self, node: int, failure: RequestFailed) -> None:
        """Record that a node has failed the current request, and stop waiting for it."""
        self.failures[node] = failure
        self.pending.remove(node)

    def _absent(self) -> list[int]:
        return sorted(node for node in self.pending if node not in self.heard)

    def _judge(self, time: float) -> Sequence[ProbeHosts]:
        self._judge_disconnected(time)
        overdue = time - self._request.patience
        for node in self.pending - self.left.keys():
            if self.heard.get(node, time) < overdue:
                self.fail_node(node, RequestFailed(self._request.silence_reason))
        if time - self._last_news < _QUIET_SECONDS:
            return ()
        self._has_waited_enough = self._request.ends_on_failure and bool(self.failures)
        absent = self._absent()
        if time - self._last_arrival > self._start_timeout:
            for node in absent:
                self.fail_node(node, RequestFailed(start_timeout_reason(self._start_timeout)))
        elif absent and self._is_probe_due(time):
            self._next_probe = None
            return [ProbeHosts([self.hosts[node] for node in absent])]
        return ()

    def _is_probe_due(self, time: float) -> bool:
        if self._next_probe is None or time < self._next_probe or len(self.hosts) == 1:
            return False
        # Without another node to compare with, a firewall looks like a node that is down.
        return len(self.heard) > 1 or time - self._last_arrival > _PROBE_ALONE_SECONDS

    def _judge_disconnected(self, time: float) -> None:
        # A launcher that aborts takes the agents one by one, so the last departure counts.
        if self.left and time - max(self.left.values()) > _ABORT_SECONDS:
            gone = self.pending & self.left.keys()
            if gone and len(self.left) == len(self.heard):
                self.is_launcher_lost = True
            else:
                for node in gone:
                    self.fail_node(node, RequestFailed(AGENT_DIED))


def start_timeout_reason(seconds: float) -> str:
    """Return the error text for a node that has not answered within the start timeout."""
    return f"no answer within {seconds:g} s; check the node, or raise EZPZ_START_TIMEOUT"
