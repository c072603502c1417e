"""The conformance suite over the GPU's own collectives, streams and autocast."""

import pytest
from conformance import check, run_programs
from gpus import IS_STAND_IN, share_gpu
from programs import PROGRAMS
from ranks import on_ranks
from support import heavy

# One of each kind of collective that wrap_model makes.
QUICK = (
    *("layer_drop", "only_the_first_rank_evaluates", "gradient_penalty", "batch_norm"),
    *("clipping_and_logging_the_norm", "a_momentum_teacher_assigned_in_forward"),
    *("running_statistics_of_its_own", "saved_on_the_first_rank_and_resumed"),
)


def on_gpus(names, use_fsdp):
    share_gpu()
    return run_programs(("fp32", "default") if use_fsdp else ("fp32",), names, use_fsdp=use_fsdp)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("which", ["some", heavy("all")])
def test_programs_train_as_one_process_does(which, mode):
    names = QUICK if which == "some" else list(PROGRAMS)
    if IS_STAND_IN:  # It cannot make a dense tensor sparse.
        names = [name for name in names if name != "sparse_embeddings"]
    by_rank = on_ranks(2, on_gpus, names, mode == "fsdp", timeout=1100)
    failures = []
    for name, dtype in by_rank[0]:
        try:  # Replicas on a GPU are compared a step later.
            check(PROGRAMS[name], mode, [outcomes[name, dtype] for outcomes in by_rank], delay=1)
        except AssertionError as error:
            failures.append(f"{name}, {dtype}: {error}")
    assert not failures, "\n".join(failures)
