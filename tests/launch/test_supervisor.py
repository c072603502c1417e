"""Real launches on this machine, without an image."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    AWKWARD_WORDS,
    BIN,
    EZPZ,
    ezpz,
    is_running,
    need,
    run,
    started,
    wait_for,
    write_program,
    written,
)

from ezpz.common.commands import find_program

pytestmark = pytest.mark.slow

PYTHON = [sys.executable, "-S", "-c"]
SLEEP = "echo $$ >pid$RANK; exec sleep 600"


@pytest.fixture(params=["local", "hydra", "openmpi"])
def launch(request):
    if request.param == "openmpi":
        need(find_program("mpiexec.openmpi"), "Open MPI")
    return ["launch", "--launcher", request.param]


@pytest.fixture
def start():
    jobs = []

    def start(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs.append(subprocess.Popen([EZPZ, *arguments], text=True, **pipes))
        return jobs[-1]

    yield start
    for process in jobs:
        process.kill()
        process.wait()


def pids(*names):
    return list(map(int, written(*names)))


def test_ranks_get_torchruns_variables_and_their_words_untouched(launch):
    code = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv[1:]]))"
    value = 'it\'s "$x"\n'
    result = ezpz(*launch, "-np", 3, "-x", f"A={value}", "--", *PYTHON, code, *AWKWARD_WORDS)
    ranks = sorted(map(json.loads, result.stdout.splitlines()), key=lambda rank: rank[0]["RANK"])
    assert [(env["RANK"], env["LOCAL_RANK"]) for env, _ in ranks] == [(n, n) for n in "012"]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"]) for env, _ in ranks}) == 1
    for env, words in ranks:
        assert words == AWKWARD_WORDS
        assert (env["WORLD_SIZE"], env["LOCAL_WORLD_SIZE"], env["GROUP_RANK"]) == ("3", "3", "0")
        assert env["A"] == value and "EZPZ_CONTROL" not in env


def test_the_first_failure_ends_the_job_with_its_own_status(launch):
    script = """
        trap 'exit 9' TERM
        if [ $RANK = 1 ]; then
          until [ -s pid0 ] && [ -s pid2 ]; do sleep 0.05; done
          echo 'ValueError: no data' >&2; exit 7
        fi
        setsid sleep 600 & echo $! >pid$RANK; wait"""
    result = ezpz(*launch, "-np", 3, "sh", "-c", script, status=7)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.endswith(
        f"rank 1 on {socket.gethostname()} exited with 7: ValueError: no data"
    )
    assert not any(map(is_running, pids("pid0", "pid2")))


def test_a_killed_rank_is_named(launch):
    script = "[ $RANK = 0 ] && exec sleep 600; kill -9 $$"
    assert "rank 1" in ezpz(*launch, "-np", 2, "sh", "-c", script, status=137).stderr


def test_a_rank_whose_task_was_killed_is_not_waited_for():
    script = "[ $RANK = 1 ] && kill -9 $PPID; echo $$ >pid$RANK; exec sleep 600"
    ezpz("launch", "--launcher", "local", "-np", 2, "sh", "-c", script, status=137)
    assert not any(map(is_running, pids("pid0", "pid1")))


def test_a_rank_that_ends_well_early_leaves_the_others_running(launch):
    script = "[ $RANK = 0 ] || { sleep 0.3; echo late; }"
    assert ezpz(*launch, "-np", 2, "sh", "-c", script).stdout == "late\n"


def test_ctrl_c_ends_every_rank(launch, start):
    job = start(*launch, "-np", "2", "sh", "-c", SLEEP)
    ranks = pids("pid0", "pid1")
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert not any(map(is_running, ranks))


def test_kill_9_of_ezpz_leaves_nothing(launch, start):
    job = start(*launch, "-np", "2", "sh", "-c", SLEEP)
    ranks = pids("pid0", "pid1")
    job.kill()
    wait_for(lambda: not any(map(is_running, ranks)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_program_behind_a_shell_and_spares_its_workers(start, number):
    Path("train.py").write_text(
        """
import os, signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
def save(*_):
    time.sleep(0.3)
    print("saved; the worker is", worker.poll() or "alive")
    sys.exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
with open("pid" + os.environ["RANK"], "w") as file:
    file.write(str(worker.pid))
time.sleep(600)"""
    )
    job = start("launch", "-np", "2", "sh", "-c", f"{sys.executable} -S train.py | cat; true")
    workers = pids("pid0", "pid1")
    job.send_signal(number)
    assert job.communicate(timeout=60)[0] == "saved; the worker is alive\n" * 2
    assert not any(map(is_running, workers))


def test_ranks_that_ignore_the_signal_are_killed_after_the_grace(start):
    job = start("launch", "-np", "2", "--grace", "0.2", "sh", "-c", f"trap '' TERM; {SLEEP}")
    ranks = pids("pid0", "pid1")
    job.terminate()
    assert "see --grace" in job.communicate(timeout=60)[1] and job.returncode == 137
    assert not any(map(is_running, ranks))


def test_lines_from_different_ranks_never_mix():
    code = "import os\nfor n in range(3000): print(*[os.environ['RANK']] * 5)"
    lines = ezpz("launch", "-np", 3, *PYTHON, code).stdout.splitlines()
    assert sorted(lines) == [" ".join(rank * 5) for rank in "012" for _ in range(3000)]


def test_rank_0_alone_reads_stdin_however_long(launch):
    result = ezpz(*launch, "-np", 2, "sh", "-c", "echo $RANK $(wc -l)", input="line\n" * 200_000)
    assert sorted(result.stdout.splitlines()) == ["0 200000", "1 0"]


def test_a_closed_pipe_ends_the_job(launch):
    script = f"{EZPZ} {' '.join(launch)} -np 2 yes | head -1; exit ${{PIPESTATUS[0]}}"
    assert run("bash", "-c", script, status=141).stdout == "y\n"


def test_output_that_cannot_be_written_is_a_failure():
    result = run("sh", "-c", f"{EZPZ} launch -np 2 echo hi >/dev/full", status=1)
    assert "could not be written" in result.stderr


@pytest.mark.heavy
def test_a_slow_reader_gets_a_failed_ranks_last_words():
    rank = "[ $RANK = 1 ] && { seq 30000; echo last; exit 3; }; exec sleep 600"
    script = f"{EZPZ} launch --launcher hydra -np 2 sh -c '{rank}' | (sleep 18; tail -1)"
    assert run("sh", "-c", script).stdout == "last\n"


def test_ctrl_c_that_also_ends_the_reader_leaves_time_to_save(start):
    script = "trap 'echo saving; sleep 0.5; touch saved$RANK; exit 0' INT; echo $$ >pid$RANK; "
    job = start("launch", "-np", "2", "sh", "-c", script + "while :; do sleep 0.1; done")
    pids("pid0", "pid1")
    job.stdout.close()
    job.stderr.close()
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 0 and len(list(Path().glob("saved*"))) == 2


def test_exported_shell_functions_arrive():
    script = f"greet() {{ echo hi; }}; export -f greet; {EZPZ} launch -np 2 bash -c greet"
    assert run("bash", "-c", script).stdout == "hi\n" * 2


def test_a_machine_with_no_mpi_still_gets_two_ranks(tmp_path):
    # A Python with no mpiexec beside it, and none on PATH.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(os.path.realpath(sys.executable))
    (tmp_path / "bin/sleep").symlink_to(find_program("sleep"))
    env = {"PATH": tmp_path / "bin", "PYTHONPATH": ":".join(sys.path[1:])}
    command = ["launch", "-np", 2, "/bin/sh", "-c", "echo $RANK"]
    result = run(tmp_path / "bin/python", "-m", "ezpz", *command, env=env)
    assert sorted(result.stdout.split()) == ["0", "1"] and "(local)" in result.stderr

    Path("hosts").write_text("node1\nnode2\n")
    refused = run(
        tmp_path / "bin/python", "-m", "ezpz", *command, status=1, env=env | {"HOSTFILE": "hosts"}
    )
    assert refused.stderr.count("\n") == 1 and "no known mpiexec" in refused.stderr


def test_a_missing_program_is_reported_once():
    result = ezpz("launch", "-np", 4, "train.py", status=127)
    assert result.stderr.count("not a program") == 1 and "python3 train.py" in result.stderr


@pytest.mark.parametrize(
    ("body", "message"),
    [("exit 3", "exited with 3 before"), ("exec sleep 600", "no answer within 1 s")],
)
def test_a_stand_in_launcher_that_starts_nothing(tmp_path, body, message):
    write_program(tmp_path / "bin/mpiexec", f'[ "$1" = --version ] && exec echo HYDRA\n{body}')
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "EZPZ_START_TIMEOUT": 1}
    assert message in ezpz("launch", "-np", 2, "true", env=env, status=1).stderr


def test_mpi_programs_see_the_whole_world():
    code = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    result = ezpz("launch", "--launcher", "hydra", "-np", 3, sys.executable, "-c", code)
    assert result.stdout == "3\n" * 3


def test_mpi_abort_ends_the_job_with_its_code():
    code = "from mpi4py import MPI; w = MPI.COMM_WORLD; w.rank and w.Abort(5); w.recv()"
    ezpz("launch", "--launcher", "hydra", "-np", 2, sys.executable, "-c", code, status=5)


def test_the_rank_that_broke_the_connection_is_named_not_those_that_noticed():
    script = """
        [ $RANK = 1 ] && { until [ -e noticed ]; do sleep 0.02; done; sleep 0.2; exit 6; }
        echo 'RuntimeError: Connection closed by peer' >&2; touch noticed; exit 1"""
    assert "rank 1 on" in ezpz("launch", "-np", 2, "sh", "-c", script, status=6).stderr


def test_retries():
    script = "echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 3"
    env = {"EZPZ_RETRY_DELAY": 0.01}
    result = ezpz("launch", "--retries", 5, "sh", "-c", script, env=env)
    assert result.stdout.split() == ["0", "1", "2"] and "again in 0.02 s" in result.stderr
    ezpz("launch", "--retries", 1, "sh", "-c", script, env=env, status=3)
    assert "again" not in ezpz("launch", "--retries", 1, "no-such-program", status=127).stderr
    assert "running once" in ezpz("launch", "-np", 1, "--auto-retry", "false", status=1).stderr


def test_a_signal_from_outside_is_not_retried(start):
    job = start("launch", "-np", "2", "--retries", "3", "sh", "-c", SLEEP)
    pids("pid0", "pid1")
    job.terminate()
    assert "again" not in job.communicate(timeout=60)[1] and job.returncode == 143


def test_signals_between_attempts_and_input_that_is_read_again():
    Path("input").write_text("typed\n")
    script = f"exec {EZPZ} launch -np 2 --retries 9 sh -c 'cat; exit $((RANK == 0))' <input"
    with started("sh", "-c", script, env={"EZPZ_RETRY_DELAY": "1"}) as job:
        for pauses, number in enumerate((signal.SIGUSR1, signal.SIGTERM), start=1):
            wait_for(lambda n=pauses: Path("output").read_text().count("Trying again") == n)
            job.send_signal(number)
        assert job.wait(60) == 143
    output = Path("output").read_text()
    assert output.count("typed\n") == 2 and "Execution finished with 143" in output


def test_a_reader_that_is_absent_or_never_reads_does_not_hold_ezpz(start):
    run("sh", "-c", f"{EZPZ} launch -np 2 echo hi >&- <&-")
    job = start("launch", "-np", "2", "sh", "-c", "echo $$ >pid$RANK; exec yes")
    pids("pid0", "pid1")
    job.terminate()
    assert job.wait(60) == 143


def test_the_launchers_own_flags_for_output_still_work():
    result = ezpz("launch", "--launcher", "hydra", "-np", 2, "-outfile-pattern=kept", "echo", "hi")
    assert result.stdout == "" and Path("kept").read_text() == "hi\n" * 2


def test_a_port_in_use_is_refused():
    with socket.create_server(("", 0)) as taken:
        env = {"MASTER_PORT": taken.getsockname()[1]}
        assert "is in use" in ezpz("launch", "true", env=env, status=1).stderr


def test_cpus_that_the_node_lacks_leave_the_ranks_unbound():
    result = ezpz(
        "launch", "-np", 2, "--cpu-bind", "list:8000:8001", "nproc", env={"OMP_NUM_THREADS": ""}
    )
    assert result.stdout == f"{len(os.sched_getaffinity(0))}\n" * 2
    assert result.stderr.count("not bound") == 1


def test_torchruns_workers_get_a_notice(start):
    Path("train.py").write_text(
        """import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
with open("pid" + os.environ["RANK"], "w") as file:
    file.write("1")
time.sleep(600)"""
    )
    job = start("launch", "-np", "2", str(BIN / "torchrun"), "train.py")
    pids("pid0", "pid1")
    job.send_signal(signal.SIGUSR1)
    assert job.communicate(timeout=60)[0].count("saved") == 2 and job.returncode == 0
