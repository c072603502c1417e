import json
import operator
import socket
import struct

import pytest
from ranks import on_ranks

import ezpz
from ezpz.distributed.tcp_tree import TcpTree, tree_neighbours


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 32, 1000])
def test_the_tree_reaches_each_rank_once_in_order_and_is_shallow(size):
    def walk(rank, parent, depth):
        found, children = tree_neighbours(rank, size)
        assert found == parent and len(children) <= 2 and 2**depth <= size
        ranks = [rank]
        for child, below in children.items():
            assert walk(child, rank, depth + 1) == list(below)
            ranks += below
        return ranks

    assert walk(0, None, 0) == list(range(size))


def exchanges():
    rank = ezpz.setup_torch()
    tree = TcpTree("a test")
    if rank == 1:  # A stranger gets to rank 0's port first.
        host, port, _ = json.loads(tree._store.get("address/0"))
        stranger = socket.create_connection((host, port))
        stranger.sendall(struct.pack("<32sQ", b"guess", 1))
    large = tree.exchange(bytes([rank]) * 3_000_000, operator.add, lambda whole: whole, 60)
    own = tree.exchange(
        [rank],
        operator.add,
        lambda ranks: {r: -r for r in ranks},
        60,
        lambda shares, ranks: {r: shares[r] for r in ranks},
    )
    return list(large[::3_000_000]), own


@pytest.mark.slow
def test_values_are_combined_in_rank_order_and_each_rank_gets_only_its_subtrees_share():
    results = on_ranks(5, exchanges)
    assert [order for order, _ in results] == [[0, 1, 2, 3, 4]] * 5
    assert [own for _, own in results[1:]] == [{1: -1, 2: -2}, {2: -2}, {3: -3, 4: -4}, {4: -4}]
