"""`ezpz submit` against the stand-in for PBS, whose jobs run on the test cluster under Hydra."""

import glob
import json
import os
import re
from pathlib import Path

import pytest
from support import EZPZ, configure_pbs, heavy, is_running, run, running, started, wait_for, written


def finished(pbs, job, has_log=True):
    """Return its status and its output."""
    facts = Path(f"pbs/{job}.json")
    wait_for(lambda: facts.exists() and "Exit_status" in facts.read_text(), 120)
    if not has_log:
        return None
    (output,) = [*Path().glob(f"{glob.escape(job)}.OU"), *Path().glob("job.sh.o*.1")]
    print(output.read_text())
    return json.loads(facts.read_text())["Exit_status"], output.read_text()


def test_what_is_typed_and_set_reaches_the_job_and_no_other_user(pbs, on_node):
    secret = 'it\'s "a", \\ secret\n#PBS -q x'
    code = (
        "import os, socket; e = os.environ; open('result', 'w').close(); "
        "print(repr([socket.gethostname(), e['MY_TOKEN'], e['HF_HOME'], e['OMP_NUM_THREADS']]))"
    )
    line = [EZPZ, "submit", "--scheduler", "pbs", "--image", "ezpz:cpu", "-x", f"MY_TOKEN={secret}"]
    line += ["-l", "select=2:ncpus=8:mpiprocs=2:ompthreads=3", "--", "python3", "-c", code]
    (job,) = pbs("env", "HF_HOME=/tmp/models", *line)
    status, output = finished(pbs, job)
    assert status == 0
    assert [output.count(repr([host, secret, "/tmp/models", "3"])) for host in ("n1", "n2")] == [
        2,
        2,
    ]
    shown = run(*on_node("n1"), "qstat", "-xfw", job).stdout + Path("pbs/requests").read_text()
    saved = next(Path().glob(".ezpz-submit-*")).read_text()
    assert job in shown and "secret" not in shown + saved and "/tmp/models" not in shown
    Path("mine").touch()
    assert Path("result").stat().st_mode == Path("mine").stat().st_mode


def test_an_array_job_keeps_neither_its_brackets_nor_its_chunks_threads_from_the_ranks(pbs):
    Path("job.sh").write_text(
        "#!/bin/bash\n#PBS -l select=2:ncpus=64:mpiprocs=2\n#PBS -J 1-2\n"
        f'cd "$PBS_O_WORKDIR"; export EZPZ_HOME={os.environ["EZPZ_HOME"]}\n'
        f"{EZPZ} launch --image ezpz:cpu sh -c 'echo $(hostname) $OMP_NUM_THREADS $(mktemp -u)'"
    )
    (array,) = pbs(EZPZ, "submit", "--scheduler", "pbs", "job.sh")
    finished(pbs, array.replace("[]", "[2]"), has_log=False)
    status, output = finished(pbs, array.replace("[]", "[1]"))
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


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def test_ranks_get_a_notice_and_then_share_the_jobs_fate_on_every_node(pbs, on_node):
    configure_pbs("pbs", operator=True, kill_delay=3)
    script = """trap 'echo $RANK >>heard' USR1; trap '' TERM
        echo "so far"; echo $$ >up$RANK; while :; do sleep 0.1; done"""
    line = [EZPZ, "submit", "--scheduler", "pbs", "-N2", "--image", "ezpz:cpu"]
    (job,) = pbs(*line, "--", "sh", "-c", script)
    ranks = written("up0", "up1")
    wait_for(lambda: run(*on_node("n1"), EZPZ, "runs", "logs", job).stdout.count("\nso far") == 2)
    wait_for(lambda: len(list(Path("pbs").glob("attached-*"))) == 2)
    pbs("qsig", "-s", "USR1", job)
    wait_for(lambda: sorted(written("heard")[0].split()) == ["0", "1"])
    pbs("qsig", "-s", "suspend", job)
    wait_for(lambda: all(state_of(pid) == "T" for pid in ranks))
    pbs("qsig", "-s", "resume", job)
    wait_for(lambda: all(state_of(pid) != "T" for pid in ranks))
    pbs("qdel", job)
    finished(pbs, job)
    wait_for(lambda: not any(map(is_running, ranks)), 10)  # Far less than ezpz's own grace.


@pytest.mark.heavy
def test_a_launch_with_spares_says_that_pbs_would_kill_the_healed_job(pbs):
    Path("job.sh").write_text(
        f'#!/bin/bash\n#PBS -l select=2 -l place=scatter -j oe -o out\ncd "$PBS_O_WORKDIR"\n'
        f"EZPZ_HOME={os.environ['EZPZ_HOME']} {EZPZ} launch -nh 1 --auto-retry true"
    )
    for flags, is_said in (([], True), (["-W", "tolerate_node_failures=all"], False)):
        (job,) = pbs(EZPZ, "submit", "--scheduler", "pbs", *flags, "job.sh")
        finished(pbs, job, has_log=False)
        assert ("submit it with `-W tolerate" in Path("out").read_text()) == is_said


@pytest.mark.heavy
def test_a_submission_that_got_no_answer_leaves_one_successor(pbs, on_node):
    gate = "[ -e first ] || echo 1 qsub >pbs/breaks-off"
    script = "[ -e first ] && exit; echo up >first; exec sleep 600"
    line = [EZPZ, "submit", "--scheduler", "pbs", "--env", gate, "--max-jobs", 3]
    (job,) = pbs(*line, "--", "sh", "-c", script)
    written("first")
    wait_for(lambda: "The next job is queued" in Path(f"{job}.OU").read_text())
    assert len(run(*on_node("n1"), "qselect").stdout.split()) == 2
    Path("pbs/down").touch()
    with started(*on_node("n1"), EZPZ, "runs", "logs", "-f", job) as follower:
        wait_for(lambda: "PBS does not answer" in Path("output").read_text())
        Path("pbs/down").unlink()
        pbs("qsig", "-s", "TERM", job)
        assert follower.wait(120) == 0
    assert "Job 2 of at most 3" in Path("output").read_text()
