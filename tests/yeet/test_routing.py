"""The real routing, on simulated links."""

import random

import pytest
from simulated_broadcast import Broadcast, Scenario, uneven
from support import heavy

from ezpz.control.events import ClockTick, NodeMessage
from ezpz.control.messages import BroadcastParentLost
from ezpz.yeet.trees import BroadcastTrees

TOGETHER = [0] * 16


def run(starts=TOGETHER, **facts):
    return Broadcast(Scenario(starts, **facts)).run()


def a_tenth(nodes):
    return dict.fromkeys(nodes, 0.1)


@pytest.mark.parametrize("has_root", [True, False])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 65])
def test_even_nodes_take_one_links_time_and_send_one_copy(count, has_root):
    broadcast = run([0] * count, has_root=has_root)
    assert max(broadcast.ratios()) < 1.1 and broadcast.most_copies < 1.1
    assert broadcast.delivery.slow == {}


@pytest.mark.parametrize(
    "starts",
    [[3, 0] + [3] * 14, [0, 3, 6, 10] * 4, [1.3 * node for node in range(16)], [0] * 15 + [30]],
    ids=["one early", "bursts", "one by one", "one late"],
)
def test_latecomers_relay_and_nobody_waits_for_them(starts):
    broadcast = run(starts)
    assert max(broadcast.ratios()) < 1.1 and broadcast.most_copies < 2.2


@pytest.mark.parametrize("ways", [["slow_down"], ["slow_down", "slow_up"], ["slow_up"]])
@pytest.mark.parametrize("slow", [[1], [5], [1, 9], [1, 2, 9], [2, 3, 4]])
def test_slow_nodes_delay_only_themselves_and_are_named(slow, ways):
    broadcast = run(**{way: a_tenth(slow) for way in ways})
    assert max(broadcast.ratios()) < 1.5
    assert sorted(broadcast.delivery.slow) == [f"n{node}" for node in slow]


def test_a_slow_disk_on_the_sources_own_machine_delays_nobody_else():
    broadcast = run(slow_down=a_tenth([0]))
    assert max(broadcast.ratios()) < 1.2 and list(broadcast.delivery.slow) == ["n0"]


def test_a_slow_node_that_comes_first_does_not_set_the_pace():
    broadcast = run([0, 0] + [0.5] * 14, slow_down=a_tenth([1]), slow_up=a_tenth([1]))
    assert max(broadcast.ratios()) < 1.2
    assert list(broadcast.routing.slow_nodes_if_rest_done()) == [1]


@pytest.mark.parametrize("mishap", ["killed", "cut_off"])
def test_a_lost_relay_is_routed_around(mishap):
    assert max(run(**{mishap: {2: 5}}).ratios()) < 1.25


def test_nodes_that_have_it_serve_it():
    broadcast = run(warm=frozenset(range(8)))
    assert max(broadcast.ratios()) < 1.1 and broadcast.sent[1:8].sum() > 6 * broadcast.scenario.size


@pytest.mark.parametrize("count", [200, heavy(10_000)])
def test_many_uneven_nodes_each_finish_soon_after_their_own_start(count):
    broadcast = Broadcast(uneven(count, random.Random(1))).run()
    assert max(broadcast.ratios()) < 1.5 and broadcast.messages < 12 * count


def lose_parent(broadcast, node, corrupt_from=None):
    broadcast.tell(NodeMessage(node, BroadcastParentLost(broadcast.routes[node], 0, corrupt_from)))
    broadcast.tell(ClockTick(broadcast.now))


def test_a_node_that_reaches_no_parent_is_named_and_those_it_accused_relay_again():
    broadcast = Broadcast(Scenario([0] * 64)).run(limit=2)
    for _ in range(3):
        lose_parent(broadcast, 63)
    assert broadcast.delivery.slow == {"n63": "it cannot reach other nodes"}
    assert list(broadcast.parents[63]) == [-1, -1]
    assert broadcast.run(limit=4).routing._trees.demoted == {63}
    assert len(broadcast.run().finished) == 64


def test_parents_that_are_lost_far_apart_say_nothing_of_the_child():
    broadcast = Broadcast(Scenario([0] * 64))
    for limit in (2, 4, 6):
        lose_parent(broadcast.run(limit), 63)
    assert "n63" not in broadcast.run().delivery.slow and len(broadcast.finished) == 64


def test_a_damaged_chunk_counts_even_if_its_route_is_out_of_date():
    broadcast = Broadcast(Scenario(TOGETHER)).run(limit=2)
    broadcast.tell(NodeMessage(5, BroadcastParentLost(-1, 0, ("node", 2))))
    assert broadcast.delivery.suspects == {"n2"}


def test_a_guest_that_joins_a_batch_is_no_longer_seated_under_its_own_children():
    trees = BroadcastTrees(None)
    trees.add_nodes([0, 1, 2])
    trees.stop_relaying(1)
    trees.attach_slow_nodes()
    trees.add_nodes([1, 3, 4, 5])
    parents = list(trees.members[1].parents)
    trees.attach_slow_nodes()
    assert not trees.demoted and trees.members[1].parents == parents


def test_a_dip_of_a_moment_is_no_slowness():
    broadcast = Broadcast(Scenario([1.3 * node for node in range(16)]))
    for second in range(4, 16, 2):
        broadcast.run(limit=second).down[second // 2] *= 0.3
        broadcast.run(limit=second + 0.7).down[second // 2] /= 0.3
    assert max(broadcast.run().ratios()) < 1.2 and not broadcast.routing._readmitted
