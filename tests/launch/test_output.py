"""What the user sees of many ranks' output, and of a hang."""

import sys
from pathlib import Path

import pytest
from support import EZPZ, ezpz, run

from ezpz.common.files import is_on_network_filesystem
from ezpz.launch.diagnosis import analyze_hung_stacks
from ezpz.node.container import parse_torch_version_file
from ezpz.node.rank_errors import find_last_error

PYTHON = [sys.executable, "-S", "-c"]
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nValueError: bad\n'


@pytest.mark.slow
def test_real_tracebacks_fold_and_the_log_keeps_everything():
    code = """
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("hello"); print("noise [x] ü")
open("up" + os.environ["RANK"], "w")
while sum(name[:2] == "up" for name in os.listdir(".")) < 4: pass
try: {}["key"]
except KeyError: raise ValueError("odd" if os.environ["RANK"] == "3" else "bad")"""
    line = ["launch", "-np", 4, "--filter", "[x] ü", "Error", "--log-dir", "kept", "--"]
    result = ezpz(*line, *PYTHON, code, status=1)
    assert result.stdout == "hello\n" * 4
    errors = result.stderr.splitlines()
    assert errors.count("ValueError: bad") == errors.count("ValueError: odd") == 1
    assert "3 ranks (0-2) printed this, shown once: ValueError: bad" in result.stderr
    (log,) = (file.read_text() for file in Path("kept").iterdir())
    assert log.count("] noise [x] ü\n") == 4 and log.count("] ValueError: bad\n") == 3
    assert "[rank 3 " in log and "Execution finished with 1" in log


@pytest.mark.slow
def test_a_filter_never_hides_the_first_failure():
    script = "echo 'srun: fine' >&2; "
    script += "[ $RANK = 0 ] || { sleep 0.2; printf 'srun: %s\\n' why how >&2; exit 4; }"
    errors = ezpz("launch", "-np", 2, "--filter", "srun:", "sh", "-c", script, status=4).stderr
    assert "\nsrun: why\nsrun: how\n" in errors and errors.count("\nsrun: fine") == 1


@pytest.mark.slow
def test_bytes_arrive_as_they_are():
    Path("data").write_bytes(data := bytes(range(256)) * 20_000)
    run("sh", "-c", f"{EZPZ} launch -np 2 sh -c '[ $RANK = 0 ] || cat data' >copy")
    assert Path("copy").read_bytes() == data


@pytest.mark.slow
def test_a_timeout_finds_the_rank_that_a_real_collective_waits_for():
    Path("sitecustomize.py").write_text("import builtins; builtins.MINE = 'still loaded'")
    Path("train.py").write_text(
        """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
print(MINE)
if dist.get_rank() == 0:
    time.sleep(600)
dist.all_reduce(torch.ones(1))"""
    )
    # The shell's dots keep the job alive for as long as Python takes to start.
    script = f"{sys.executable} train.py >out$RANK & "
    script += "until [ -s out$RANK ]; do echo .; sleep 0.5; done; wait"
    line = ["launch", "-np", 2, "--timeout", 3, "sh", "-c", script]
    errors = ezpz(*line, env={"PYTHONPATH": Path.cwd()}, status=124).stderr
    assert "in all_reduce" in errors and "the odd one out is rank 0 on" in errors.splitlines()[-1]
    assert Path("out1").read_text() == "still loaded\n"


def test_the_error_that_the_last_line_names():
    assert (
        find_last_error(TRACEBACK + "[W1225] destroy_process_group() was not called\n")
        == "ValueError: bad"
    )
    assert find_last_error(TRACEBACK + "recovered\nfatal: disk quota\n") == "fatal: disk quota"
    assert find_last_error("KeyError: handled\nno space\n") == "no space"


def test_torchs_cpp_frames_do_not_hide_the_error():
    frames = "Exception raised from run at a.cpp:7 (most recent call first):\n"
    frames += "".join(f"frame #{n}: <unknown function> + 0x9 (0x7f in a.so)\n" for n in range(400))
    abort = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        "  what():  [PG 1 Rank 7] Process group watchdog thread terminated with exception: late\n"
    )
    assert find_last_error(abort + frames) == "late"
    assert find_last_error(TRACEBACK + frames + abort + frames) == "ValueError: bad"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "named"),
    [
        ("raise ValueError('bad')", "ValueError: bad"),
        ("os.kill(os.getpid(), 11)", "a worker ended with SIGSEGV"),
    ],
)
def test_the_last_line_names_the_error_of_torchruns_worker(failure, named):
    # The other worker complains later, and at such length that the cause is far from the end.
    Path("train.py").write_text(
        f"""
import os, pathlib, signal, sys, time
def complain(*_):
    print("waiting\\n" * 2000, file=sys.stderr)
    raise RuntimeError("Connection closed by peer")
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, complain)
    pathlib.Path("up").touch()
    time.sleep(600)
while not os.path.exists("up"):
    time.sleep(0.02)
{failure}"""
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    errors = ezpz("launch", "-np", 2, "--log-dir", "logs", *torchrun, "train.py", status=1).stderr
    assert "Connection closed by peer" in errors
    assert errors.splitlines()[-1].endswith(f"exited with 1: {named}")


def test_a_rank_with_no_stack_is_the_odd_one():
    hang = analyze_hung_stacks({0: "  a\n", 1: "  a\n", 2: None, 3: "  a\n"}, ["n1", "n2"], 2)
    assert hang.odd_ranks == [2] and "rank 2 on n2:\n  (no stack" in hang.report
    assert analyze_hung_stacks({0: "  a\n", 1: "  a\n"}, ["n1"], 2).odd_ranks == []


def test_a_torchs_build_is_read_from_its_version_file():
    file = "cuda: Optional[str] = {}\nhip: Optional[str] = {}\nxpu: Optional[str] = None\n"
    assert parse_torch_version_file(file.format("'12.8'", None)) == ("cuda", "12.8")
    assert parse_torch_version_file(file.format(None, "'7.1.1'")) == ("rocm", None)
    assert parse_torch_version_file(file.format(None, None)) == (None, None)


def test_shared_file_systems_are_told_from_local_ones(tmp_path):
    (mounts := tmp_path / "mounts").write_text(
        "a / ext4 rw\nb /lus lustre rw\nc /lus/local tmpfs rw\n"
    )
    paths = ["/lus/me/tmp", "/lus/local/tmp", "/lustre"]
    assert [is_on_network_filesystem(path, mounts) for path in paths] == [True, False, False]
