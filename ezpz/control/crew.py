"""The agents of one start of a launcher: runs a `Gathering` on a hub, and keeps the results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ezpz.cluster.hostlist import brief
from ezpz.cluster.hostnames import is_loopback
from ezpz.cluster.startup import start_timeout
from ezpz.common.processes import ENDING_SIGNALS, Interrupted, deferred_signals
from ezpz.control.events import Event, Probed, Send, signal_in
from ezpz.control.gathering import Gathering, Order, Probe
from ezpz.control.hub import Hub
from ezpz.control.link import in_background
from ezpz.control.messages import Answer, Call, Failed, Message
from ezpz.control.probe import UNREACHABLE, unreachable

_SILENCE_SECONDS = 8
_LATE_SECONDS = 20
_HEARTBEATS_PER_SECOND = 2000

Listener = Callable[[Event, float], Iterable[Send]]


@dataclass
class Tally:
    """What has become of each host's order."""

    done: dict[str, Message] = field(default_factory=dict)
    failures: dict[str, Failed] = field(default_factory=dict)

    @property
    def failed(self) -> dict[str, str]:
        return {host: failure.reason for host, failure in self.failures.items()}

    def values_of(self, hosts: Iterable[str]) -> dict[str, Any]:
        """Return what a call returned on each of these hosts, in their order."""
        answers = ((host, self.done.get(host)) for host in hosts)
        return {host: one.value for host, one in answers if isinstance(one, Answer)}

    @property
    def progress(self) -> int:
        """It grows for as long as trying again helps."""
        return len(self.done) + len(self.failures)

    def unsettled(self, hosts: Iterable[str]) -> list[str]:
        return [host for host in hosts if host not in self.done and host not in self.failures]


class Crew:
    def __init__(
        self,
        hub: Hub,
        patience: float = 0,
        say: Callable[[str], None] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`patience` is for the nodes' arrival. 0: the user's start timeout.

        `check` is called at every event, and may raise to give up.
        """
        self.hub, self.hosts, self._check = hub, hub.hosts, check
        self._patience, self._began, self._say = patience or start_timeout(), hub.now, say
        self.gathering = Gathering(hub.hosts, self._patience, hub.now)
        self.heartbeat_seconds = max(0.5, len(hub.hosts) / _HEARTBEATS_PER_SECOND)

    def watched(self, message: Message) -> Order:
        """Return an order that may take any time, for as long as the node's heart beats."""
        patience = _SILENCE_SECONDS + 2 * self.heartbeat_seconds
        return Order([message], patience, "it stopped answering; check the node and its network")

    def call(
        self,
        hosts: Sequence[str],
        tally: Tally,
        function: Callable[..., object],
        *arguments: object,
    ) -> None:
        call = Call(function.__module__, function.__name__, arguments, self.heartbeat_seconds)
        self.gather(self.watched(call), hosts, tally)

    def gather(
        self, order: Order, hosts: Sequence[str], tally: Tally, listener: Listener | None = None
    ) -> None:
        """Hosts stay unsettled if the launcher is lost, or if a failure ends the order."""
        hub, gathering, wanted = self.hub, self.gathering, set(hosts)
        nodes = [node for node, host in enumerate(self.hosts) if host in wanted]
        hub.send(gathering.give(order, nodes, hub.now))
        while not gathering.is_over:
            event = next(hub.events)
            if (number := signal_in(event)) in ENDING_SIGNALS:
                raise Interrupted(number)
            if number:
                deferred_signals.add(number)
            self._check()
            for action in gathering.handle(event, hub.now):
                if isinstance(action, Probe):
                    in_background(self._probe, action.hosts, self._witness())
                    self._name_the_late(action.hosts)
                else:
                    hub.send(action)
            for action in listener(event, hub.now) if listener else ():
                hub.send(action)
        tally.done.update({self.hosts[node]: one for node, one in gathering.answers.items()})
        tally.failures.update({self.hosts[n]: one for n, one in sorted(gathering.failures.items())})
        if gathering.launcher_status is not None and (rest := tally.unsettled(hosts)):
            suspects = [host for host in rest if host != hub.local_host]
            down = unreachable(suspects, self._witness())
            tally.failures.update(dict.fromkeys(down, Failed(UNREACHABLE)))

    def _name_the_late(self, hosts: Sequence[str]) -> None:
        """Once, since the job's time may be over before the wait is."""
        if self._say and self.hub.now - self._began > _LATE_SECONDS:
            self._say(f"Still waiting for {brief(hosts)} to start, for up to {self._patience:g} s.")
            self._say = None

    def _probe(self, hosts: Sequence[str], witness: str | None) -> None:
        others = [host for host in hosts if host != self.hub.local_host]
        self.hub.post(Probed(unreachable(others, witness)))

    def _witness(self) -> str | None:
        """Return another machine that has been heard from, at best one that has answered."""
        for node in (*self.gathering.answers, *self.gathering.heard):
            if self.hosts[node] != self.hub.local_host and not is_loopback(self.hosts[node]):
                return self.hosts[node]
        return None
