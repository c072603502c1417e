"""The decisions of a run that takes several jobs, and the shares of launches in one."""

import os
import signal
from types import SimpleNamespace

import pytest

from ezpz.cluster.schedulers.base import drop_job_variables
from ezpz.launch.claims import ResourceClaims
from ezpz.launch.diagnosis import LaunchOutcome, RankError
from ezpz.submit.chain import EarlierJobs, chain_end_state, failure_signature


def raised(error):
    return LaunchOutcome(
        1, f"rank 3 on n2 exited with 1: {error}", "rank", rank_error=RankError(1, error)
    )


LOST, BUG = LaunchOutcome(1, "lost n2", "lost"), raised("KeyError: 'lr'")
NETWORK = raised("torch.distributed.DistBackendError: NCCL error, ncclSystemError")
FRESH, TRAINED = EarlierJobs(), EarlierJobs(has_progressed=True)


@pytest.mark.parametrize(
    ("outcome", "past", "state"),
    [
        (LaunchOutcome(0), FRESH, "finished"),
        (LaunchOutcome(130, signal=signal.SIGINT), TRAINED, "cancelled"),
        (LaunchOutcome(0, notice=signal.SIGUSR1), FRESH, None),
        (LaunchOutcome(143, signal=signal.SIGTERM), FRESH, None),
        (BUG, FRESH, "failed"),
        (BUG, TRAINED, None),
        (BUG, EarlierJobs(True, True, failure_signature(BUG)), "failed"),
        (BUG, EarlierJobs(True, False, failure_signature(NETWORK)), None),
        (NETWORK, FRESH, None),
        (NETWORK, EarlierJobs(True, False, failure_signature(NETWORK)), "failed"),
        (raised("OSError: [Errno 116] Stale file handle"), FRESH, None),
        (LOST, FRESH, None),
        (LOST, EarlierJobs(True, True, "lost"), None),
        (LOST, EarlierJobs(True, False, "lost"), "failed"),
        (LaunchOutcome(124, "no output", "hung"), EarlierJobs(last_failure="hung"), "failed"),
    ],
)
def test_what_ends_a_run(outcome, past, state):
    assert (chain_end_state(outcome, past) or [None])[0] == state


def test_no_variable_of_a_step_reaches_the_new_job():
    own = {"SLURM_CONF": "/etc/slurm.conf", "HF_HOME": "/data", "OMPI_MCA_btl": "tcp"}
    steps = ("SLURM_JOB_ID", "SLURM_CPU_BIND", "PMIX_RANK", "RANK", "CUDA_VISIBLE_DEVICES")
    assert drop_job_variables(own | dict.fromkeys(steps, "1")) == own


def test_gpus_are_shared_out_node_by_node():
    allocation = SimpleNamespace(hosts=["a", "b"], gpus=SimpleNamespace(count=4))
    (answers, tell), (until, end) = os.pipe(), os.pipe()
    found, children = [], []
    for gpus in (2, 1, 2, 1):
        if not (child := os.fork()):  # A process's locks do not exclude its own.
            try:
                os.close(end)
                share = ResourceClaims(allocation, os.environ).claim(
                    1, gpus, lambda: os.write(tell, b"waits")
                )
                os.write(tell, f"{share.hosts[0]}{share.gpus}".encode())
                os.read(until, 1)
            finally:
                os._exit(0)
        children.append(child)
        found.append(os.read(answers, 100).decode())
    os.close(end)
    for child in children:
        os.waitpid(child, 0)
    assert found == ["a[0, 1]", "a[2]", "b[0, 1]", "a[3]"]
