import random

import pytest

from ezpz.cluster.cpu_binding import format_cpu_ranges, parse_cpu_binding, parse_cpu_ranges
from ezpz.common.errors import EzpzError


@pytest.mark.parametrize(
    "spec", ["list:0-3:4-7", "mask:0xf,0xf0", "mask_cpu:f,F0", "--cpu-bind=q,list:0,1-3:7,4-6"]
)
def test_the_spellings_of_pals_and_srun_agree(spec):
    assert parse_cpu_binding(spec).text == "list:0-3:4-7"


def test_keywords():
    assert parse_cpu_binding("v,ldoms").text == "verbose,numa"
    assert parse_cpu_binding("map_cpu:2*2,5").cpus == [[2], [2], [5]]
    assert parse_cpu_binding("rank_ldom").kind == "other"


@pytest.mark.parametrize(
    "spec", ["list:", "list:3-1", "list:1::2", "mask:0", "list:0-999999999999"]
)
def test_nonsense_is_refused(spec):
    with pytest.raises(EzpzError, match="write list:"):
        parse_cpu_binding(spec)


def test_parsing_undoes_formatting():
    rng = random.Random(0)
    for _ in range(200):
        cpus = sorted(rng.sample(range(40), rng.randrange(1, 40)))
        assert parse_cpu_ranges(format_cpu_ranges(cpus)) == cpus
