from pathlib import Path

import pytest

from ezpz.cluster.network import fast_network_address


@pytest.mark.parametrize(
    ("kind", "state", "address"),
    [("32", "up", "127.0.0.1"), ("32", "down", None), ("1", "up", None)],
)
def test_only_infiniband_that_is_up_counts_as_fast(kind, state, address):
    """Loopback stands in for it, with files in the kernel's layout."""
    (interface := Path("sys/class/net/lo")).mkdir(parents=True)
    (interface / "type").write_text(f"{kind}\n")
    (interface / "operstate").write_text(f"{state}\n")
    assert fast_network_address(None, Path()) == address


def test_a_chosen_interface_is_used_or_nothing_is():
    assert (fast_network_address("lo"), fast_network_address("absent0")) == ("127.0.0.1", None)
