"""Who has answered an order and who has failed, whatever the order and delay of events."""

import random

import pytest

from ezpz.control.events import (
    ClockTick,
    HostsProbed,
    LauncherExited,
    NodeConnected,
    NodeDisconnected,
    NodeMessage,
)
from ezpz.control.gathering import (
    AGENT_DIED,
    UNREACHABLE,
    AgentRequest,
    ProbeHosts,
    ReplyGatherer,
    start_timeout_reason,
)
from ezpz.control.messages import CallResult, Heartbeat, RequestFailed

ORDER = AgentRequest([CallResult("work")], patience=10, silence_reason="silent")
FATES = {
    "works": None,
    "fails": "no space",
    "dies": AGENT_DIED,
    "freezes": "silent",
    "never starts": start_timeout_reason(100),
}


def life(node, fate, rng):
    """Return a node's events, each with the time at which it reaches the head node."""
    if fate == "never starts":
        return []
    joins, lasts = rng.uniform(0, 90) if node else 0, rng.uniform(0, 40)
    beats = [(joins + n, NodeMessage(node, Heartbeat(0))) for n in range(1, int(lasts))]
    end = {
        "works": [NodeMessage(node, CallResult(node))],
        "fails": [NodeMessage(node, RequestFailed("no space"))],
        "dies": [NodeDisconnected(node)],
        "freezes": [],
    }[fate]
    return [(joins, NodeConnected(node)), *beats, *((joins + lasts, event) for event in end)]


def drive(gathering, events, rng, unreachable=()):
    """The CLI is sometimes away for a minute, and even its clock goes on. Return who got orders."""
    events, now, ordered = sorted(events, key=lambda timed: timed[0], reverse=True), 0, []
    while not gathering.is_over:
        now += 60 if rng.random() < 0.01 else rng.uniform(0, 0.5)
        due = []
        while events and events[-1][0] <= now:
            due.append(events.pop()[1])
        for event in [*due, ClockTick(now)]:
            for action in gathering.handle(event, now):
                if isinstance(action, ProbeHosts):
                    gathering.handle(
                        HostsProbed([h for h in action.hosts if h in unreachable]), now
                    )
                else:
                    ordered += action.nodes
    return ordered


def gathering_of(count, order=ORDER):
    gathering = ReplyGatherer([f"n{node}" for node in range(count)], start_timeout=100, now=0)
    gathering.ask_nodes(order, range(count), now=0)
    return gathering


@pytest.mark.parametrize("seed", range(30))
def test_each_node_gets_its_order_once_and_its_own_fate(seed):
    rng = random.Random(seed)
    fates = ["works", *rng.choices(list(FATES), weights=[8, 1, 1, 1, 1], k=15)]
    gathering = gathering_of(len(fates))
    events = [timed for node, fate in enumerate(fates) for timed in life(node, fate, rng)]
    ordered = drive(gathering, events, rng)
    assert sorted(ordered) == [node for node, fate in enumerate(fates) if fate != "never starts"]
    assert {node: failure.reason for node, failure in gathering.failures.items()} == {
        node: FATES[fate] for node, fate in enumerate(fates) if FATES[fate]
    }
    assert len(gathering.answers) == fates.count("works")


@pytest.mark.parametrize("seed", range(10))
def test_a_launcher_that_aborts_costs_no_node_its_name(seed):
    rng, gathering = random.Random(seed), gathering_of(8)
    events = [(0, NodeConnected(node)) for node in range(8)]
    events += [(3 + node * rng.uniform(0, 0.4), NodeDisconnected(node)) for node in range(8)]
    if seed % 2:
        events.append((6, LauncherExited(1)))
    drive(gathering, events, rng)
    assert gathering.is_launcher_lost and not gathering.failures


def test_a_node_that_is_down_is_named_long_before_the_timeout():
    rng, gathering = random.Random(0), gathering_of(3)
    drive(gathering, life(0, "works", rng), rng, unreachable=["n2"])
    assert gathering.failures == {2: RequestFailed(UNREACHABLE)} and gathering.is_launcher_lost


def test_the_only_node_is_never_called_unreachable_for_being_late():
    gathering = gathering_of(1)
    events = [(50, NodeConnected(0)), (51, NodeMessage(0, CallResult(0)))]
    drive(gathering, events, random.Random(0), unreachable=["n0"])
    assert not gathering.failures


def test_nodes_that_keep_arriving_are_waited_for_beyond_the_timeout():
    gathering = gathering_of(5)
    events = [(node * 80, NodeConnected(node)) for node in range(5)]
    events += [(node * 80 + 1, NodeMessage(node, CallResult(0))) for node in range(5)]
    drive(gathering, events, random.Random(0))
    assert len(gathering.answers) == 5


def test_a_failure_waits_for_the_like_ones_that_keep_coming_but_not_for_the_absent():
    gathering = gathering_of(21, ORDER._replace(patience=100, ends_on_failure=True))
    events = [(0, NodeConnected(node)) for node in range(20)]
    events += [(1 + node, NodeMessage(node, RequestFailed("no folder"))) for node in range(20)]
    drive(gathering, events, random.Random(0))
    assert sorted(gathering.failures) == list(range(20)) and gathering.pending == {20}
