from pathlib import Path

import pytest

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.gpus import Gpus
from ezpz.common.errors import EzpzError
from ezpz.launch.planning.layout import Counts, choose_layout

LAPTOP = Allocation({"me": 1})
WORKSTATION = Allocation({"me": 1}, gpus=Gpus("cuda", 2))
JOB = Allocation(dict.fromkeys("abcd", 1), "pbs", gpus=Gpus("cuda", 4))
SLOTS = Allocation({"a": 2, "b": 2}, None, Path("hosts"), True, Gpus("cuda", 4))
UNEVEN = Allocation({"a": 4, "b": 2}, None, Path("hosts"), True)


@pytest.mark.parametrize(
    ("allocation", "counts", "env", "nodes", "per_node"),
    [
        (LAPTOP, Counts(), {}, 1, 1),
        (LAPTOP, Counts(per_node=3), {}, 1, 3),
        (WORKSTATION, Counts(), {}, 1, 2),
        (WORKSTATION, Counts(), {"WORLD_SIZE": "3"}, 1, 3),
        (WORKSTATION, Counts(4), {"WORLD_SIZE": "3"}, 1, 4),
        (JOB, Counts(), {"WORLD_SIZE": "3"}, 4, 4),
        (JOB, Counts(8), {}, 4, 2),
        (JOB, Counts(1), {}, 1, 1),
        (JOB, Counts(8, 4), {}, 2, 4),
        (JOB, Counts(nodes=3), {}, 3, 4),
        (SLOTS, Counts(), {}, 2, 2),
        (UNEVEN, Counts(per_node=2), {}, 2, 2),
    ],
)
def test_layouts(allocation, counts, env, nodes, per_node):
    layout = choose_layout(allocation, counts, env)
    assert (layout.hosts, layout.per_node) == (allocation.hosts[:nodes], per_node)


@pytest.mark.parametrize(
    ("allocation", "counts", "message"),
    [
        (JOB, Counts(0), "1 or more"),
        (JOB, Counts(6), "do not spread evenly over 4 nodes"),
        (JOB, Counts(7, 2), "multiple of -ppn"),
        (JOB, Counts(8, 2, 2), "2 x 2 is not 8"),
        (JOB, Counts(nodes=5), "needs 5 nodes but there are 4"),
        (JOB, Counts(per_node=5), "exceed a node's 4 GPUs"),
        (SLOTS, Counts(6), "exceed the 2 slots in hosts"),
        (UNEVEN, Counts(), "from 2 to 4 slots"),
        (LAPTOP, Counts(4, 2), "this machine is the only one"),
        (LAPTOP, Counts(10**9), "limit of 1024"),
    ],
)
def test_counts_that_do_not_fit(allocation, counts, message):
    with pytest.raises(EzpzError, match=message):
        choose_layout(allocation, counts, {})
