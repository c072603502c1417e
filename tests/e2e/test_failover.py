"""`--auto-retry` on the test cluster: which node it blames, and when it stops."""

from pathlib import Path

import pytest
from support import EZPZ, heavy, run, started, wait_for, written

AT_ONCE = {"EZPZ_RETRY_DELAY": 0.1}
# The ranks fail only once both are running, however late a node starts.
BOTH_ARE_UP = """
echo step=1; up=up$TORCHELASTIC_RESTART_COUNT; touch $up-$RANK
until [ -e $up-0 ] && [ -e $up-1 ]; do sleep 0.02; done
"""
RANK_1_IS_LATE = """
import datetime, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(600 * dist.get_rank())
options = dist.AllreduceOptions()
options.timeout = datetime.timedelta(seconds=1)
dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
"""
SLOW_TO_EXIT = """
import atexit, os, pathlib, time
raised = pathlib.Path("raised" + os.environ["TORCHELASTIC_RESTART_COUNT"])
if os.environ["RANK"] == "1":
    atexit.register(lambda: (raised.touch(), time.sleep(600)))
    raise MemoryError("tried 2.00 GiB with 512 MiB free")
while not raised.exists():
    time.sleep(0.02)
raise MemoryError("tried 2.00 GiB with 1.25 GiB free")
"""
FAILS_ON = """
import socket, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if socket.gethostname() in sys.argv:
    raise RuntimeError("the loss is NaN")
dist.barrier()
"""


def bad_nodes():
    return next(Path("logs").glob("failover-*/bad_nodes.txt")).read_text().split()


def blame(job, *command):
    """Return the blamed nodes and the last line of a failed attempt that has no spare."""
    line = [EZPZ, "launch", "-nh", 2, "--auto-retry", *command]
    result = run(*job("slurm"), *line, env=AT_ONCE, status=None)
    assert result.returncode and "FAILOVER STOP" in result.stderr, result.stderr
    return bad_nodes(), result.stderr.splitlines()[-1]


def test_a_spare_replaces_a_node_that_staging_lost(job, on_node, small_image):
    run(*on_node("n2"), "touch", "/tmp/blocked")
    line = [EZPZ, "launch", "--image", f"{small_image}.sif", "-np", 2, "--auto-retry", "hostname"]
    result = run(*job("pbs", 3), *line, env={"EZPZ_STAGE_DIR": "/tmp/blocked/stage"})
    assert sorted(result.stdout.split()) == ["n1", "n3"]
    assert "replacing n2 with n3" in result.stderr


@pytest.mark.parametrize(
    ("script", "flags", "status", "why", "bad"),
    [
        ("echo step=1; [ $(hostname) != n2 ]", "", 0, "success", "n2"),
        (BOTH_ARE_UP + "echo bug >&2; exit 3", "", 3, "no_node_to_blame", ""),
    ],
)
def test_why_failover_stops(job, script, flags, status, why, bad):
    line = [EZPZ, "launch", "-nh", 2, "--auto-retry", *flags.split(), "sh", "-c", script]
    result = run(*job("slurm", 4), *line, env=AT_ONCE, status=status)
    assert f"FAILOVER STOP: {why}" in result.stderr
    assert bad_nodes() == bad.split()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("rank_0", "flags", "status", "why", "bad"),
    [
        ("echo no quota for $$ >&2; exit 3", "", 3, "no_node_to_blame", ""),
        (
            "python3 -c 'import time; time.sleep(600)'",
            "-ppn 2 --timeout 3",
            124,
            "no_node_to_blame",
            "",
        ),
        ("exit $((3 + TORCHELASTIC_RESTART_COUNT))", "", 5, "exhausted", "n1 n3 n4"),
        ("[ $(hostname) = n4 ] || { echo ECC error >&2; exit 3; }", "", 0, "success", "n1 n3"),
    ],
    ids=["an error", "a hang", "other errors", "two bad nodes"],
)
def test_a_failure_that_follows_its_rank_is_no_nodes_fault(job, rank_0, flags, status, why, bad):
    others = "sleep 600" if status == 124 else "true"
    script = f"echo step=1; if [ $RANK = 0 ]; then {rank_0}; else {others}; fi"
    line = [EZPZ, "launch", "-nh", 2, "--auto-retry", *flags.split(), "sh", "-c", script]
    result = run(*job("slurm", 4), *line, env=AT_ONCE, status=status)
    assert f"FAILOVER STOP: {why}" in result.stderr
    assert ("followed its rank through n[1,3-4]" in result.stderr) == (not bad)
    assert bad_nodes() == bad.split()


def test_a_lone_working_node_is_replaced_too(job):
    script = "[ $(hostname) = n2 ] || kill -9 $PPID"
    line = [EZPZ, "launch", "-nh", 1, "--auto-retry", "sh", "-c", script]
    result = run(*job("pbs"), *line, env=AT_ONCE)
    assert "lost n1" in result.stderr and "FAILOVER STOP: success" in result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("n1", "n2", "bad"),
    [
        ("echo bug >&2; exit 3", "sleep 0.3; echo bug >&2; exit 3", []),
        ("trap 'echo lost it >&2; exit 3' TERM; sleep 600 & wait", "echo bug >&2; exit 3", ["n2"]),
        ("trap '' TERM; sleep 600", "sleep 0.3; kill -9 $$", ["n2"]),
        ("trap 'exit 1' TERM; sleep 600 & wait", "exit 1", ["n2"]),
    ],
    ids=["same error later", "another error", "killed by ezpz", "stderr elsewhere"],
)
def test_a_node_is_blamed_unless_the_others_fail_alike(job, n1, n2, bad):
    script = f"{BOTH_ARE_UP}if [ $RANK = 0 ]; then {n1}; else {n2}; fi"
    assert blame(job, "sh", "-c", script)[0] == bad


@pytest.mark.heavy
def test_a_rank_that_waited_in_vain_is_not_blamed(job):
    bad, last = blame(job, "--image", "ezpz:cpu", "python3", "-c", RANK_1_IS_LATE)
    assert bad == [] and "rank 0 on n1" in last and "it was waiting for another rank" in last


@pytest.mark.heavy
def test_an_exception_counts_though_its_rank_had_to_be_ended(job):
    bad, last = blame(job, "python3", "-c", SLOW_TO_EXIT)
    assert bad == [] and "rank 0 on n1 exited with 1: MemoryError" in last


@pytest.mark.heavy
@pytest.mark.parametrize(("hosts", "bad"), [(["n1", "n2"], []), (["n2"], ["n2"])])
def test_under_torchrun_the_workers_errors_decide(job, hosts, bad):
    Path("train.py").write_text(FAILS_ON)
    found, last = blame(job, "--image", "ezpz:cpu", "torchrun", "train.py", *hosts)
    assert found == bad and last.endswith("exited with 1: RuntimeError: the loss is NaN")


def test_a_spare_is_staged_early_and_takes_the_bad_nodes_place(job, launcher, on_node, small_image):
    stage = f"/tmp/early-{launcher}"
    run(*on_node("n4"), "touch", stage)  # This spare cannot take the image.
    script = """mine=$EZPZ_MEMORY_DIR/$RANK; echo step=1; echo $(hostname) >>$mine
        echo $RANK $(cat $mine) >>ranks$TORCHELASTIC_RESTART_COUNT
        until [ -e go ]; do sleep 0.05; done; [ $(hostname) != n1 ]"""
    line = [EZPZ, "launch", "--launcher", launcher, "--image", f"{small_image}.sif", "--auto-retry"]
    line += ["-nh", 2, "-ppn", 2, "sh", "-c", script]
    before = job("slurm" if launcher == "srun" else "pbs", 4)
    with started(*before, *line, env={"EZPZ_STAGE_DIR": f"{stage}/images"}) as launch:
        find = [*on_node("n3"), "find", stage, "-name", "[0-9a-f]*.sif"]
        wait_for(lambda: run(*find, status=None).stdout)
        wait_for(lambda: Path("ranks0").exists() and Path("ranks0").read_text().count("\n") == 4)
        Path("go").touch()
        assert launch.wait(120) == 0
    assert Path("output").read_text().count("copied to") == 1
    assert sorted(Path("ranks1").read_text().splitlines()) == ["0 n3", "1 n3", "2 n2 n2", "3 n2 n2"]
    for node in ("n1", "n2", "n3"):
        assert not run(*on_node(node), "ls", "/dev/shm/ezpz-0/memory").stdout


RUNS_AGAIN = """
import os, pathlib, sys
count, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
with open(f"{os.environ['EZPZ_MEMORY_DIR']}/{rank}", "a+") as state:
    state.write(count)
    state.seek(0)
    pathlib.Path(f"seen{count}-{rank}").write_text(f"{state.read()} {os.environ['EZPZ_NOTES']}")
if sys.argv[1] != "plain":
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(1) == 4
while len(list(pathlib.Path().glob(f"seen{count}-*"))) < 4:
    __import__("time").sleep(0.05)
if count + rank == "03":
    MPI.COMM_WORLD.Abort(3) if sys.argv[1] == "abort" else os._exit(3)
"""


@pytest.mark.parametrize("launcher", ["srun", "hydra"])
@pytest.mark.parametrize("kind", ["plain", heavy("mpi"), heavy("abort")])
def test_a_retry_keeps_the_containers_unless_mpi_was_used(launch, on_node, kind):
    run(*launch, "--retries", 1, "python3", "-c", RUNS_AGAIN, kind)
    for rank in range(4):
        before, after = (text.split() for text in written(f"seen0-{rank}", f"seen1-{rank}"))
        assert after[0] == "01" and (before[1] == after[1]) == (kind == "plain")
    for node in ("n1", "n2"):
        assert not run(*on_node(node), "ls", "/dev/shm/ezpz-0/memory").stdout
