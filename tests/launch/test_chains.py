"""The decisions of a run that takes several jobs, and the shares of launches in one."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import run

from ezpz.cluster.schedulers.base import without_this_job
from ezpz.launch.planning.claims import Claims
from ezpz.launch.planning.request import Request
from ezpz.launch.running.verdict import Outcome
from ezpz.launch.submit import snapshot
from ezpz.launch.submit.chain import why_it_ends


@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        (Outcome(0), "finished"),
        (Outcome(1, "boom", "rank"), "failed"),
        (Outcome(130, signal=signal.SIGINT), "cancelled"),
        (Outcome(0, notice=signal.SIGUSR1), None),
        (Outcome(143, signal=signal.SIGTERM), None),
        (Outcome(1, "gone", "lost"), None),
    ],
)
def test_what_ends_a_run(outcome, state):
    assert why_it_ends(outcome) == state


def test_no_variable_of_a_step_reaches_the_new_job():
    own = {"SLURM_CONF": "/etc/slurm.conf", "HF_HOME": "/data", "OMPI_MCA_btl": "tcp"}
    steps = ("SLURM_JOB_ID", "SLURM_CPU_BIND", "PMIX_RANK", "RANK", "CUDA_VISIBLE_DEVICES")
    assert without_this_job(own | dict.fromkeys(steps, "1")) == own


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_edits_after_the_submission_are_not_run(words):
    Path("train.py").write_text("import part; print(part.word, open('data.bin').read())")
    Path("part.py").write_text("word = 'submitted'")
    Path("data.bin").write_text("old")
    command, copy = ["python3", *words], Path.cwd() / ".ezpz-run-1"
    snapshot.take(Path.cwd(), copy, command)
    Path("part.py").write_text("word = 'edited'")
    Path("train.py").unlink()
    Path("data.bin").write_text("live")
    request, warning = snapshot.as_submitted(Request(command), Path.cwd(), copy)
    assert run(*request.command, env=request.exports).stdout == "submitted live\n"
    assert warning.startswith("part.py changed")


def test_a_claim_of_two_nodes_waits_while_only_one_is_free():
    allocation = SimpleNamespace(hosts=["a", "b"], gpus=SimpleNamespace(count=0))
    (answers, tell), (until, end) = os.pipe(), os.pipe()
    if not (child := os.fork()):  # A process's locks do not exclude its own.
        try:
            (claims := Claims(allocation)).take(1, None, print)
            os.write(tell, b"!")
            os.read(until, 1)
            claims.release()
        finally:
            os._exit(0)
    os.read(answers, 1)
    waits, claims = [], Claims(allocation)
    try:
        share = claims.take(2, None, lambda: waits.append(os.write(end, b"!")))
    finally:
        claims.release()
        os.write(end, b"!")
        os.waitpid(child, 0)
    assert waits and share.hosts == ["a", "b"]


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
