"""Real launches on this machine that run their ranks more than once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import free_port
from support import BIN, EZPZ, ezpz, heavy, is_running, run, started, wait_for, written

from ezpz.common.commands import node_module_argv
from ezpz.common.files import file_lock, make_private_folder

pytestmark = pytest.mark.slow

AT_ONCE = {"EZPZ_RETRY_DELAY": "0.01"}
KEEPS_STATE = "echo state >$EZPZ_MEMORY_DIR/$RANK; echo $EZPZ_MEMORY_DIR >folder$RANK"


def test_the_memory_folder_lasts_as_long_as_the_launch():
    script = """cd $EZPZ_MEMORY_DIR; echo $TORCHELASTIC_RESTART_COUNT >>tries
        echo $PWD $(stat -c %a .) $(cat tries); exit 3"""
    result = ezpz("launch", "--retries", 1, "sh", "-c", script, env=AT_ONCE, status=3)
    folder = result.stdout.split()[0]
    assert result.stdout == f"{folder} 700 0\n{folder} 700 0 1\n"
    assert folder.startswith("/dev/shm/") and not Path(folder).exists()
    script = "echo ${EZPZ_MEMORY_DIR-unset}"
    assert ezpz("launch", "sh", "-c", script, env={"EZPZ_MEMORY_DIR": "/x"}).stdout == "unset\n"


@pytest.mark.parametrize("number", [heavy(signal.SIGTERM), signal.SIGKILL])
def test_the_memory_folder_goes_when_ezpz_is_ended(number):
    line = [EZPZ, "launch", "-np", 2, "--retries", 1, "sh", "-c", f"{KEEPS_STATE}; exec sleep 600"]
    with started(*line) as job:
        folder = Path(written("folder0", "folder1")[0])
        assert sorted(os.listdir(folder)) == ["0", "1"]  # noqa: PTH208
        job.send_signal(number)
        wait_for(lambda: not folder.exists(), 60)


@pytest.mark.heavy
def test_an_ending_signal_empties_the_memory_folder_while_the_ranks_still_run():
    script = f"trap '' TERM; {KEEPS_STATE}; exec sleep 600"
    with started(
        EZPZ, "launch", "-np", 2, "--retries", 1, "--grace", 600, "sh", "-c", script
    ) as job:
        folder = Path(written("folder0", "folder1")[0])
        job.terminate()
        wait_for(lambda: not any(folder.iterdir()), 60)
        assert job.poll() is None
        job.send_signal(signal.SIGINT)
        job.wait(60)


def test_after_a_failure_only_ranks_that_can_save_alone_get_a_grace():
    script = """trap 'touch saved$RANK; exit' TERM
        [ $RANK = 1 ] && touch $EZPZ_NOTES/resumable-1; touch up$RANK
        [ $RANK = 0 ] && { until [ -e up1 -a -e up2 ]; do sleep 0.02; done; exit 3; }
        while :; do sleep 0.05; done"""
    assert "rank 0 on" in ezpz("launch", "-np", 3, "sh", "-c", script, status=3).stderr
    assert [file.name for file in Path().glob("saved*")] == ["saved2"]


def test_a_retry_keeps_the_agent_and_nothing_of_the_last_ranks():
    Path("input").write_text("typed\n")
    script = """[ $RANK = 0 ] && cat; echo $EZPZ_NOTES >>agents; echo $MASTER_PORT >>ports
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] && { ls $EZPZ_NOTES $EZPZ_NOTES/hook/* >notes; exit; }
        touch $EZPZ_NOTES/resumable-$RANK $EZPZ_NOTES/hook/exceptions/stale
        setsid sleep 600 & echo $! >left$RANK
        until [ -s left0 -a -s left1 ]; do sleep 0.02; done; [ $RANK = 0 ] || wait; exit 3"""
    line = f'exec {EZPZ} launch -np 2 --launcher hydra --retries 1 sh -c "$0" <input'
    result = run("sh", "-c", line, script, env={"MASTER_PORT": free_port()})
    assert result.stdout == "typed\n" * 2 and "Trying again.\n" in result.stderr
    assert "anew" not in result.stderr
    assert [len(set(text.split())) for text in written("agents", "ports")] == [1, 1]
    assert not any(map(is_running, written("left0", "left1")))
    assert "facts" in (notes := written("notes")[0]) and "stale" not in notes
    assert "resumable" not in notes


INITIALISES_MPI = """
import os, pathlib, time
count, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
pathlib.Path("agent" + count).write_text(os.environ["EZPZ_NOTES"])
if count + rank == "0" + os.environ["FAILS_BEFORE_MPI"]:
    time.sleep(2)
    os._exit(3)
from mpi4py import MPI
if MPI.COMM_WORLD.allreduce(1) == 2 and count == "0":
    os._exit(3)
"""


@pytest.mark.parametrize("early_rank", ["", heavy(0), heavy(1)])
def test_ranks_that_have_used_mpi_get_a_new_launcher(early_rank):
    env = {"FAILS_BEFORE_MPI": early_rank}
    line = ["-np", 2, "--launcher", "hydra", "--retries", 1, sys.executable, "-c", INITIALISES_MPI]
    ezpz("launch", *line, env=env, timeout=100)
    assert len(set(written("agent0", "agent1"))) == 2


def test_the_memory_folder_outlives_a_killed_agent_but_not_the_launch():
    script = """echo $EZPZ_MEMORY_DIR >folder; echo try >>$EZPZ_MEMORY_DIR/tries
        cp $EZPZ_MEMORY_DIR/tries .; kill -9 $(cat $EZPZ_NOTES/agent); sleep 600"""
    assert "lost" in ezpz("launch", "--retries", 1, "sh", "-c", script, status=None).stderr
    folder, tries = written("folder", "tries")
    assert tries == "try\ntry" and not Path(folder).exists()


@pytest.mark.heavy
def test_the_memory_folder_goes_when_ezpz_is_killed_between_attempts():
    line = [EZPZ, "launch", "-np", 2, "--retries", 1, "sh", "-c", f"{KEEPS_STATE}; exit 3"]
    with started(*line, env={"EZPZ_RETRY_DELAY": "600"}) as job:
        wait_for(lambda: "Trying again" in Path("output").read_text())
        (folder,) = {Path(file.read_text().strip()) for file in Path().glob("folder*")} - {Path()}
        assert folder.exists()
        job.kill()
        wait_for(lambda: not folder.exists(), 60)


def test_the_reaper_removes_a_folder_that_no_agent_takes():
    (folder := Path("left").absolute()).mkdir()
    argv = [*node_module_argv("ezpz.node.memory"), folder, "0.1"]
    with file_lock(folder, shared=True, flags=os.O_RDONLY):
        subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    assert folder.exists()
    subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)
    assert not folder.exists()


@pytest.mark.heavy
def test_the_next_launch_removes_a_folder_that_a_killed_one_left():
    folder = make_private_folder("/dev/shm") / "memory" / f"left-{os.getpid()}"
    argv = [*node_module_argv("ezpz.node.memory"), folder, "600"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as reaper:
        folder.mkdir(parents=True)
        ezpz("launch", "true")
        was_spared = folder.exists()
        reaper.kill()
    ezpz("launch", "true")
    assert was_spared and not folder.exists()


@pytest.mark.heavy
def test_a_nested_torchrun_runs_again_under_the_same_agent():
    Path("train.sh").write_text("echo $EZPZ_NOTES >>agents; [ -e failed ] || ! touch failed")
    torchrun = [BIN / "torchrun", "--nproc-per-node=1", "--no-python", "sh", "train.sh"]
    ezpz("launch", "--retries", 1, "--", *torchrun)
    first, second = written("agents")[0].split()
    assert first == second
