import random

import pytest

from ezpz.cluster.hosts import compress_hostlist, expand_hostlist
from ezpz.common.errors import EzpzError


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a,b", ["a", "b"]),
        ("a[001-003,007],b5", ["a001", "a002", "a003", "a007", "b5"]),
        ("n[9-10]", ["n9", "n10"]),
        ("r[1-2]n[08-09]-ib", ["r1n08-ib", "r1n09-ib", "r2n08-ib", "r2n09-ib"]),
    ],
)
def test_expand(text, hosts):
    assert expand_hostlist(text) == hosts


@pytest.mark.parametrize("text", ["n[1-", "n]1[", "n[3-1]", "n[a-c]", "n[]", "-oProxy", "a;b"])
def test_nonsense_is_refused(text):
    with pytest.raises(EzpzError):
        expand_hostlist(text)


def test_a_huge_list_is_refused_without_expanding_it():
    with pytest.raises(EzpzError, match="limit is 1,000,000"):
        expand_hostlist("r[1-999999]n[1-999999]")


def test_fold():
    assert compress_hostlist(["n3", "n7", "n8", "n9", "login", "gpu01"]) == "n[3,7-9],login,gpu01"


def test_expand_undoes_fold():
    rng = random.Random(0)
    for _ in range(500):
        hosts = [
            f"{rng.choice(['n', 'n', 'x1c'])}{rng.randrange(7, 13):0{rng.choice([1, 2, 3])}}"
            for _ in range(rng.randrange(1, 30))
        ]
        assert expand_hostlist(compress_hostlist(hosts)) == hosts
