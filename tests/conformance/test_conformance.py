"""wrap_model's promise: each program trains as one plain process does, or is refused at once."""

import functools
import itertools

import pytest
from conformance import check, on_ranks_with
from programs import PROGRAMS
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1000)]

DTYPES = ("fp32", "default")
LAUNCHES = {
    "one rank": (1, {"use_fsdp": True}),
    "ddp": (2, {"use_fsdp": False}),
    "fsdp": (2, {"use_fsdp": True}),
    "fsdp zero2 uneven": (3, {"use_fsdp": True, "reshard_after_forward": False}),
    "fsdp hybrid": (4, {"use_fsdp": True, "hybrid": True}),
}
HEAVY_LAUNCHES = ("fsdp zero2 uneven", "fsdp hybrid")
# The programs that meet FSDP's casts to bf16: of inputs, outputs, weights, buffers and gradients.
MEET_CASTS = """
    nothing_unusual layer_drop only_the_first_rank_evaluates a_saliency_map_on_the_first_rank
    unfreezing a_temperature_outside_the_model a_prompt_for_a_frozen_model
    a_loss_scaler_and_an_overflow_on_one_rank accumulation_with_a_layer_in_one_micro_batch
    clipping_and_logging_the_norm gradient_penalty forces_as_gradients_inside_forward meta_learning
    activation_checkpointing a_penalty_on_the_weights a_method_in_place_of_forward
    a_loss_that_reads_the_heads_weight a_parent_that_reads_a_blocks_weight tied_weights_and_a_scalar
    a_distribution_as_the_output a_loss_on_features_that_a_hook_took operations_in_place_on_outputs
    a_momentum_teacher_assigned_in_forward a_slow_teacher_updated_in_place_in_forward
    initialised_from_each_ranks_first_batch pruning_and_parametrizations batch_norm
    batch_norm_as_a_function running_statistics_of_its_own time_steps_that_need_their_digits
    weights_loaded_in_bf16 weights_loaded_in_bf16_and_unfrozen_later
    recycling_without_gradients_first a_head_that_turns_autocast_off double_precision
    complex_weights recurrence_and_attention compiled_before_wrapping
""".split()  # noqa: SIM905
assert set(MEET_CASTS) <= PROGRAMS.keys()


def is_heavy(launch, dtype, name):
    """Every program runs in fp32, whose bound is tight. Only FSDP computes in another type."""
    if launch in HEAVY_LAUNCHES:
        return True
    if dtype == "fp32" or name == "nothing_unusual":
        return False
    return launch != "fsdp" or name not in MEET_CASTS


@functools.cache
def outcomes_of(launch, dtype, heavy):
    """Run the heavy programs, or the others, in one launch, and return each rank's outcomes."""
    ranks, options = LAUNCHES[launch]
    names = [name for name in PROGRAMS if is_heavy(launch, dtype, name) == heavy]
    try:
        return on_ranks(ranks, on_ranks_with, [dtype], names, options, timeout=900)
    except AssertionError as error:  # Once, and not again for each cell.
        return error


@pytest.mark.parametrize(
    ("launch", "dtype", "name"),
    [
        pytest.param(*cell, marks=[pytest.mark.heavy] if is_heavy(*cell) else [])
        for cell in itertools.product(LAUNCHES, DTYPES, PROGRAMS)
    ],
)
def test_a_program(launch, dtype, name):
    by_rank = outcomes_of(launch, dtype, is_heavy(launch, dtype, name))
    assert isinstance(by_rank, list), by_rank
    check(PROGRAMS[name], launch.split()[0], [outcomes[name, dtype] for outcomes in by_rank])
