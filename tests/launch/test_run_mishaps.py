"""Real launches on this machine, to which something happens from outside."""

import os
import pty
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import EZPZ, ezpz, heavy, refusal, run, started, wait_for, write_program, written

from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.files import usable_user_folder
from ezpz.control.channel import ControlAddress

pytestmark = pytest.mark.slow

LAUNCH = [EZPZ, "launch", "--launcher", "local"]
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def with_stand_in_mpiexec(before_first_task):
    """A Hydra that starts two tasks, the second of them first."""
    body = f"""
        [ "$1" = --version ] && exec echo HYDRA
        while [ "$1" != /bin/sh ]; do shift; done
        PMI_RANK=1 "$@" &
        {before_first_task}
        PMI_RANK=0 "$@"; wait"""
    write_program(Path("bin/mpiexec"), body)
    return {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"}


def test_a_stopped_cli_takes_the_ranks_for_neither_silent_nor_lost():
    script = "echo $$ >up$RANK; until [ -e go ]; do seq 20000; sleep 0.05; done"
    with started(*LAUNCH, "-np", 4, "--timeout", 2, "sh", "-c", script) as job:
        written("up0", "up3")
        job.send_signal(signal.SIGSTOP)
        time.sleep(3)
        job.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        Path("go").touch()
        status = job.wait(60)
        Path("output").write_text(Path("output").read_text()[-500:])
    assert status == 0


@pytest.mark.parametrize("seconds", [1, heavy(90)])
def test_tasks_wait_for_a_first_task_that_starts_late(seconds):
    env = with_stand_in_mpiexec(f"sleep {seconds}") | {"EZPZ_START_TIMEOUT": 900}
    assert ezpz("launch", "-np", 2, "echo", "ran", env=env).stdout == "ran\n" * 2


def test_a_node_is_not_ready_while_a_task_is_missing():
    env = with_stand_in_mpiexec("kill $!") | {"EZPZ_START_TIMEOUT": 1}
    errors = ezpz("launch", "-np", 2, "touch", "ran", env=env, status=1).stderr
    assert "no answer within 1 s" in errors and not Path("ran").exists()


def test_a_flood_of_idle_connections_is_outlasted():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    env = with_stand_in_mpiexec(f'echo "${ADDRESS_VARIABLE}" >address; {UNTIL_GO}')
    line = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", EZPZ, "launch", "-np", 2, "true"]
    with started(*line, env=env) as job:
        port = ControlAddress.parse(*written("address")).port
        strangers = [socket.create_connection(("127.0.0.1", port), 30) for _ in range(1100)]
        Path("go").touch()
        assert job.wait(60) == 0
    for stranger in strangers:
        stranger.close()


def test_the_soft_limit_on_open_files_is_raised():
    script = f"ulimit -Sn 64; exec {' '.join(LAUNCH)} -np 40 sh -c 'ulimit -Sn'"
    limits = run("sh", "-c", script).stdout.split()
    assert len(limits) == 40 and min(map(int, limits)) > 1024


def test_a_cleaner_of_tmp_changes_no_status():
    script = f"echo $EZPZ_NODE_RUN >up$RANK; {UNTIL_GO}; echo done"
    with started(*LAUNCH, "-np", 3, "sh", "-c", script) as job:
        shutil.rmtree(usable_user_folder("/tmp") / "runs" / written("up0", "up1", "up2")[0])
        Path("go").touch()
        assert job.wait(60) == 0
    assert Path("output").read_text().count("\ndone") == 3


def test_a_closed_terminal_leaves_the_ranks_time_to_save():
    # Longer than ranks get after a failure.
    save = "trap '' HUP TERM; sleep 6.5; touch saved$RANK; exit"
    script = f'trap "{save}" HUP TERM; echo $$ >up$RANK; while echo .; do sleep 0.01; done'
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    job = subprocess.Popen(["setsid", "--ctty", *LAUNCH, "-np", "2", "sh", "-c", script], **streams)
    os.close(its_end)
    written("up0", "up1")
    os.close(terminal)
    job.wait(60)
    assert len(list(Path().glob("saved*"))) == 2


def test_the_helper_that_frees_shared_memory_gets_to_do_so():
    code = """
import os, torch
torch.multiprocessing.set_sharing_strategy("file_system")
kept = torch.ones(1 << 20).share_memory_()
print(os.getpid(), len([n for n in os.listdir("/dev/shm") if f"torch_{os.getpid()}_" in n]))
os._exit(0)"""
    pid, files = ezpz("launch", sys.executable, "-c", code).stdout.split()
    assert files == "1" and not list(Path("/dev/shm").glob(f"torch_{pid}_*"))


@pytest.mark.heavy
def test_ranks_keep_their_grace_if_ezpz_is_killed_after_a_signal():
    save = "touch saving$RANK; sleep 6.5; touch saved$RANK; exit"
    script = f'trap "{save}" TERM; echo $$ >up$RANK; while :; do sleep 0.05; done'
    with started(*LAUNCH, "-np", 2, "sh", "-c", script) as job:
        ranks = list(map(int, written("up0", "up1")))
        job.terminate()
        wait_for(Path("saving1").exists)
    wait_for(lambda: not any(map(processes.is_alive, ranks)))
    assert len(list(Path().glob("saved*"))) == 2


def test_only_the_first_of_several_tasks_may_launch():
    task = {"SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "EZPZ_SCHEDULER": ""}
    assert "drop `srun`" in refusal("launch", "true", env=task | {"SLURM_PROCID": 1})
    assert "drop `mpiexec`" in refusal(
        "launch", "true", env={"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1}
    )
    ezpz("launch", "true", env=task | {"SLURM_PROCID": 0})


def test_a_launcher_that_aborts_before_the_ranks_go_is_started_again():
    # With its second task gone, the agent is never ready.
    abort = """[ -e aborted ] || {
          kill $!; echo "$8" >run_id; PMI_RANK=0 "$@" &
          until [ -e go ]; do sleep 0.05; done; touch aborted; exit 1; }"""
    with started(EZPZ, "launch", "-np", 2, "echo", "ran", env=with_stand_in_mpiexec(abort)) as job:
        (run_id,) = written("run_id")
        wait_for(lambda: list(usable_user_folder("/tmp").glob(f"runs/{run_id}*/rank")))
        Path("go").touch()
        assert job.wait(60) == 0
    output = Path("output").read_text()
    assert "Starting it again" in output and output.count("\nran") == 2
