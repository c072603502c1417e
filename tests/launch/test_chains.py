"""The decisions of a run that takes several jobs, and the shares of launches in one."""

import os
import signal
from types import SimpleNamespace

import pytest

from ezpz.cluster.schedulers.base import without_this_job
from ezpz.launch.planning.claims import Claims
from ezpz.launch.running.blame import RankError
from ezpz.launch.running.verdict import Outcome
from ezpz.launch.submit.chain import Past, kind_of_failure, why_it_ends


def raised(error):
    return Outcome(
        1, f"rank 3 on n2 exited with 1: {error}", "rank", rank_error=RankError(1, error)
    )


LOST, BUG = Outcome(1, "lost n2", "lost"), raised("KeyError: 'lr'")
NETWORK = raised("torch.distributed.DistBackendError: NCCL error, ncclSystemError")
FRESH, TRAINED = Past(), Past(has_progressed=True)


@pytest.mark.parametrize(
    ("outcome", "past", "state"),
    [
        (Outcome(0), FRESH, "finished"),
        (Outcome(130, signal=signal.SIGINT), TRAINED, "cancelled"),
        (Outcome(0, notice=signal.SIGUSR1), FRESH, None),
        (Outcome(143, signal=signal.SIGTERM), FRESH, None),
        (BUG, FRESH, "failed"),
        (BUG, TRAINED, None),
        (BUG, Past(True, True, kind_of_failure(BUG)), "failed"),
        (BUG, Past(True, False, kind_of_failure(NETWORK)), None),
        (NETWORK, FRESH, None),
        (NETWORK, Past(True, False, kind_of_failure(NETWORK)), "failed"),
        (raised("OSError: [Errno 116] Stale file handle"), FRESH, None),
        (LOST, FRESH, None),
        (LOST, Past(True, True, "lost"), None),
        (LOST, Past(True, False, "lost"), "failed"),
        (Outcome(124, "no output", "hung"), Past(last_failure="hung"), "failed"),
    ],
)
def test_what_ends_a_run(outcome, past, state):
    assert (why_it_ends(outcome, past) or [None])[0] == state


def test_no_variable_of_a_step_reaches_the_new_job():
    own = {"SLURM_CONF": "/etc/slurm.conf", "HF_HOME": "/data", "OMPI_MCA_btl": "tcp"}
    steps = ("SLURM_JOB_ID", "SLURM_CPU_BIND", "PMIX_RANK", "RANK", "CUDA_VISIBLE_DEVICES")
    assert without_this_job(own | dict.fromkeys(steps, "1")) == own


def test_gpus_are_shared_out_node_by_node():
    allocation = SimpleNamespace(hosts=["a", "b"], gpus=SimpleNamespace(count=4))
    (answers, tell), (until, end) = os.pipe(), os.pipe()
    found, children = [], []
    for gpus in (2, 1, 2, 1):
        if not (child := os.fork()):  # A process's locks do not exclude its own.
            try:
                os.close(end)
                share = Claims(allocation).take(1, gpus, lambda: os.write(tell, b"waits"))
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
