from pathlib import Path

import pytest

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.gpus import NodeGpus
from ezpz.common.errors import EzpzError
from ezpz.launch.request import RankCounts
from ezpz.launch.resources import choose_layout

LAPTOP = Allocation({"me": 1})
WORKSTATION = Allocation({"me": 1}, gpus=NodeGpus("cuda", 2))
JOB = Allocation(dict.fromkeys("abcd", 1), "pbs", gpus=NodeGpus("cuda", 4))
SLOTS = Allocation({"a": 2, "b": 2}, None, Path("hosts"), True, NodeGpus("cuda", 4))
UNEVEN = Allocation({"a": 4, "b": 2}, None, Path("hosts"), True)


@pytest.mark.parametrize(
    ("allocation", "counts", "env", "nodes", "per_node"),
    [
        (LAPTOP, RankCounts(), {}, 1, 1),
        (LAPTOP, RankCounts(per_node=3), {}, 1, 3),
        (WORKSTATION, RankCounts(), {}, 1, 2),
        (WORKSTATION, RankCounts(), {"WORLD_SIZE": "3"}, 1, 3),
        (WORKSTATION, RankCounts(4), {"WORLD_SIZE": "3"}, 1, 4),
        (JOB, RankCounts(), {"WORLD_SIZE": "3"}, 4, 4),
        (JOB, RankCounts(8), {}, 4, 2),
        (JOB, RankCounts(1), {}, 1, 1),
        (JOB, RankCounts(8, 4), {}, 2, 4),
        (JOB, RankCounts(nodes=3), {}, 3, 4),
        (SLOTS, RankCounts(), {}, 2, 2),
        (UNEVEN, RankCounts(per_node=2), {}, 2, 2),
    ],
)
def test_layouts(allocation, counts, env, nodes, per_node):
    layout = choose_layout(allocation, counts, env)
    assert (layout.hosts, layout.per_node) == (allocation.hosts[:nodes], per_node)


@pytest.mark.parametrize(
    ("allocation", "counts", "message"),
    [
        (JOB, RankCounts(0), "1 or more"),
        (JOB, RankCounts(6), "do not spread evenly over 4 nodes"),
        (JOB, RankCounts(7, 2), "multiple of -ppn"),
        (JOB, RankCounts(8, 2, 2), "2 x 2 is not 8"),
        (JOB, RankCounts(nodes=5), "needs 5 nodes but there are 4"),
        (JOB, RankCounts(per_node=5), "exceed a node's 4 GPUs"),
        (SLOTS, RankCounts(6), "exceed the 2 slots in hosts"),
        (UNEVEN, RankCounts(), "from 2 to 4 slots"),
        (LAPTOP, RankCounts(4, 2), "this machine is the only one"),
        (LAPTOP, RankCounts(10**9), "limit of 1024"),
    ],
)
def test_counts_that_do_not_fit(allocation, counts, message):
    with pytest.raises(EzpzError, match=message):
        choose_layout(allocation, counts, {})
