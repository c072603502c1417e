"""`ezpz submit` against the stand-in for PBS, whose jobs run on the test cluster under Hydra."""

import json
import os
import re
from pathlib import Path

import pytest
from support import EZPZ, heavy, running, wait_for


def finished(pbs, job):
    """Return its status and its output."""
    facts = Path(f"pbs/{job}.json")
    wait_for(lambda: facts.exists() and "Exit_status" in facts.read_text(), 120)
    (output,) = Path().glob("*.o0*")
    print(output.read_text())
    return json.loads(facts.read_text())["Exit_status"], output.read_text()


def test_two_nodes_are_two_nodes_and_a_secret_with_quotes_arrives(pbs):
    secret = 'it\'s "a", secret\n'
    code = "import os, socket; print(repr([socket.gethostname(), os.environ['MY_TOKEN']]))"
    line = [EZPZ, "submit", "--scheduler", "pbs", "-N", 2, "--image", "ezpz:cpu"]
    (job,) = pbs(*line, "-x", f"MY_TOKEN={secret}", "--", "python3", "-c", code)
    status, output = finished(pbs, job)
    assert status == 0 and all(repr([host, secret]) in output for host in ("n1", "n2"))


def test_an_array_job_keeps_neither_its_brackets_nor_its_chunks_threads_from_the_ranks(pbs):
    Path("job.sh").write_text(
        "#!/bin/bash\n#PBS -l select=2:ncpus=64:mpiprocs=2\n#PBS -J 1-1\n"
        f'cd "$PBS_O_WORKDIR"; export EZPZ_HOME={os.environ["EZPZ_HOME"]}\n'
        f"{EZPZ} launch --image ezpz:cpu sh -c 'echo $(hostname) $OMP_NUM_THREADS $(mktemp -u)'"
    )
    assert pbs(EZPZ, "submit", "--scheduler", "pbs", "job.sh") == ["0[].n1"]
    status, output = finished(pbs, "0[1].n1")
    ranks = re.findall(r"^(n\d) (\d+) /", output, re.MULTILINE)
    assert status == 0 and sorted(host for host, _ in ranks) == ["n1", "n1", "n2", "n2"]
    assert {int(threads) for _, threads in ranks} == {max(1, len(os.sched_getaffinity(0)) // 2)}


@pytest.mark.parametrize(("how", "expected"), [heavy("qdel", 271), heavy("wall time", -29)])
def test_the_end_of_a_job_reaches_every_rank_and_promises_no_more_than_pbs_gives(
    pbs, how, expected
):
    script = "trap 'echo saved $RANK' TERM; echo >up$RANK; while :; do sleep 0.6033; done"
    time = "00:00:01" if how == "wall time" else "00:10:00"
    line = [EZPZ, "submit", "--scheduler", "pbs", "-N2", "-t", time, "--image", "ezpz:cpu"]
    (job,) = pbs(*line, "--", "sh", "-c", script)
    wait_for(lambda: Path("up0").exists() and Path("up1").exists())
    if how == "qdel":
        pbs("qdel", job)
    status, output = finished(pbs, job)
    assert status == expected and "saved 0" in output and "saved 1" in output
    assert "The scheduler may kill them in 10 s" in output
    wait_for(lambda: not running("sh", "-c", script), 30)
