"""wrap_model's promise: each program trains as one plain process does, or is refused at once."""

import functools

import pytest
from conformance import check, on_ranks_with
from programs import PROGRAMS
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DTYPES = ("fp32", "default")
LAUNCHES = {
    "one rank": (1, {"use_fsdp": True}),
    "ddp": (2, {"use_fsdp": False}),
    "fsdp": (2, {"use_fsdp": True}),
    "fsdp zero2 uneven": (3, {"use_fsdp": True, "reshard_after_forward": False}),
    "fsdp hybrid": (4, {"use_fsdp": True, "hybrid": True}),
}
HEAVY = ("fsdp zero2 uneven", "fsdp hybrid")


@functools.cache
def outcomes_of(launch):
    ranks, options = LAUNCHES[launch]
    try:
        return on_ranks(ranks, on_ranks_with, DTYPES, None, options, timeout=500)
    except AssertionError as error:  # Once, and not again for each cell.
        return error


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "launch", [pytest.param(n, marks=[pytest.mark.heavy] * (n in HEAVY)) for n in LAUNCHES]
)
def test_a_program(launch, name, dtype):
    by_rank = outcomes_of(launch)
    assert isinstance(by_rank, list), by_rank
    check(PROGRAMS[name], launch.split()[0], [outcomes[name, dtype] for outcomes in by_rank])
