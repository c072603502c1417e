"""Which process gets which signal as a notice, in real trees of processes."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from signal import SIGTERM, SIGUSR1, SIGUSR2

import pytest
from support import BIN, need, written

from ezpz.node import hook, signals
from ezpz.node.signals import RankProgram, WarningSignalPlanner

INHERITED = (signal.SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2)
PYTHON = shlex.quote(sys.executable)
# Its arguments are a name for it, and statements.
PROGRAM = """
import faulthandler, os, subprocess, sys, time
from signal import *
def handle(*numbers):
    for number in numbers:
        signal(number, print)
def start(name, code):
    child = subprocess.Popen([sys.executable, "program.py", name, code])
    while not os.path.exists(name + ".pid"):
        time.sleep(0.01)
    return child
def fork(code):
    if not os.fork():
        exec(code)
        up("fork")
def up(name):
    with open(name + ".pid", "w") as file:
        file.write(str(os.getpid()))
    time.sleep(600)
exec(sys.argv[2])
up(sys.argv[1])
"""


def program(code="pass", name="main", flags=""):
    return f"{PYTHON} {flags} program.py {name} {shlex.quote(code)}"


@pytest.fixture
def start():
    """Run a bash script as a rank, and return a function that looks for its programs."""
    folder, roots = Path.cwd(), []
    Path("program.py").write_text(PROGRAM)
    env = {**os.environ, "PYTHONPATH": hook.install_sitecustomize_hook(folder, wants_stacks=False)}

    def start(script, *more):
        Path("run.sh").write_text(f"echo $$ >shell.pid\n{script}\n")
        root = subprocess.Popen(
            ["bash", "run.sh"],
            env=env,
            start_new_session=True,
            preexec_fn=lambda: [signal.signal(one, signal.SIG_DFL) for one in INHERITED],
        )
        roots.append(root)
        names = ("shell", "main", *more)
        pids = map(int, written(*(f"{name}.pid" for name in names)))
        start.names = dict(zip(pids, names, strict=True))
        return signals.ProcessTree(signals.read_signal_handlers(folder)).programs(root.pid)

    yield start
    for root in roots:
        os.killpg(root.pid, signal.SIGKILL)
        root.wait()


def deliveries_of(notice, programs):
    return notice.signals_to_send(programs, 1)[0] + notice.release_held()[0]


def sent(start, programs, number=0, warn_signal=0):
    deliveries = deliveries_of(WarningSignalPlanner(number, warn_signal), programs)
    return {start.names.get(one.pid, one.pid): one.number for one in deliveries}


TERM, USR1 = program("handle(SIGTERM)"), program("handle(SIGUSR1)")
FAULTHANDLER = "faulthandler.register(SIGUSR1)"
CASES = {
    "no handler": (program(), {}),
    "ignored": (program("signal(SIGUSR1, SIG_IGN)"), {}),
    "removed": (program("handle(SIGTERM); signal(SIGTERM, SIG_DFL)"), {}),
    "both, as Lightning": (program("handle(SIGTERM, SIGUSR1)"), {"main": SIGUSR1}),
    "usr2": (program("handle(SIGUSR2)"), {"main": SIGUSR2}),
    "faulthandler": (program(FAULTHANDLER), {}),
    "faulthandler and term": (program(f"{FAULTHANDLER}; handle(SIGTERM)"), {"main": SIGTERM}),
    "asyncio": (
        program("import asyncio; (l := asyncio.new_event_loop()).add_signal_handler(15, print)"),
        {"main": SIGTERM},
    ),
    "no hook": (program("handle(SIGTERM)", flags="-I"), {"main": SIGTERM}),
    "a pipeline": (f"{TERM} | tee log", {"main": SIGTERM}),
    "a shell that waits": (f"trap 'kill $!' TERM; {TERM} & wait", {"main": SIGTERM}),
    "a shell's cleanup": (f"trap 'rm -r scratch' TERM USR1; {program()}", {}),
    "an exit trap": (f"trap 'rm -r scratch' EXIT # USR1\n{USR1}", {"main": SIGUSR1}),
    "a shell's trap": (f"trap : USR1; {USR1}", {"main": SIGUSR1, "shell": SIGUSR1}),
    "two traps": (f"trap : EXIT; trap 'a b' SIGUSR1; {USR1}", {"main": SIGUSR1, "shell": SIGUSR1}),
    "a submitted script": (
        f"cat >copy <<'END'\ntrap : EXIT USR1; {USR1}\nEND\n"
        """exec bash -c "eval \\"\\$(cat $PWD/copy)\\"" run.sh""",
        {"main": SIGUSR1, "shell": SIGUSR1},
    ),
    "a shell alone": ("trap : TERM; echo $$ >main.pid; sleep 600", {"main": SIGTERM}),
    "timeout": (f"timeout --foreground 600 {program()}", {}),
    "timeout, not python": (
        "timeout --foreground 600 sh -c 'echo $$ >main.pid; sleep 600; :'",
        {},
    ),
    "a helper": (program("start('helper', 'handle(SIGTERM)')"), {}),
    "a server in the background": (
        f"{program('handle(SIGTERM)', 'server')} &\nuntil [ -e server.pid ]; do :; done; {TERM}",
        {"main": SIGTERM},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_warning_goes_to_the_programs_own_handler(start, case):
    script, wanted = CASES[case]
    assert sent(start, start(script)) == wanted


@pytest.mark.parametrize("code", ["pass", "handle(SIGTERM)"])
def test_a_forked_worker_gets_nothing(start, code):
    programs = start(program(f"{code}; fork('handle(SIGTERM, SIGUSR1)')"), "fork")
    assert sent(start, programs) == ({} if code == "pass" else {"main": SIGTERM})


@pytest.mark.parametrize("code", ["pass", "handle(SIGTERM)"])
def test_uv_run_gets_nothing(start, code):
    need((BIN / "uv").exists(), "uv")
    programs = start(f"{BIN}/uv run --no-project --offline --python {PYTHON} {program(code)}")
    assert sent(start, programs) == ({} if code == "pass" else {"main": SIGTERM})


def test_a_python_that_only_waits_for_another_is_a_wrapper(start):
    need(Path("/proc/self/wchan").exists(), "a kernel that shows what a process waits for")
    run_it = "subprocess.run([sys.executable, 'program.py', 'main', 'handle(SIGTERM)'])"
    assert sent(start, start(program(run_it, "wrapper"))) == {"main": SIGTERM}


def test_a_launcher_within_the_program_gets_nothing(start):
    handler = "f = lambda *_: 0; f.__module__ = 'torch.distributed.elastic.multiprocessing.api'"
    code = f"{handler}; signal(SIGTERM, f); start('main', 'handle(SIGTERM)')"
    assert sent(start, start(program(code, "launcher"), "launcher")) == {"main": SIGTERM}
    without_proc = signals.rank_programs_without_proc([], signals.read_signal_handlers(Path.cwd()))
    assert sent(start, without_proc) == {"main": SIGTERM}


def test_mpis_handler_is_not_the_programs(start):
    pytest.importorskip("mpi4py")
    programs = start(program("from mpi4py import MPI; handle(SIGTERM)"))
    need(SIGUSR1 in programs[-1].caught, "an MPI that catches SIGUSR1")
    assert sent(start, programs) == {"main": SIGTERM}


def test_a_named_signal_reaches_any_handler_and_kills_nothing(start):
    programs = start(program(f"{FAULTHANDLER}; handle(SIGTERM)"))
    assert sent(start, programs, warn_signal=SIGUSR1) == {"main": SIGUSR1}
    assert sent(start, programs, number=SIGUSR1) == {"main": SIGUSR1}
    assert sent(start, programs, warn_signal=SIGUSR2) == sent(start, programs, SIGUSR2) == {}


def test_without_proc_and_python_only_a_named_signal_is_sent():
    programs = signals.rank_programs_without_proc([7], {})
    assert deliveries_of(WarningSignalPlanner(0, 0), programs) == []
    assert [one[:2] for one in deliveries_of(WarningSignalPlanner(0, SIGTERM), programs)] == [
        (7, SIGTERM)
    ]


def python(pid, *handled, caught=()):
    return RankProgram(pid, frozenset(handled), frozenset({*handled, *caught}), is_python=True)


def update(notice, *programs):
    deliveries, report = notice.signals_to_send(programs, 2)
    return [one[:2] for one in deliveries], report.held, report.unready


def test_ranks_that_differ_each_get_their_own_signal_once():
    notice, ranks = WarningSignalPlanner(0, 0), (python(1, SIGTERM), python(2, SIGUSR1))
    assert update(notice, *ranks) == ([], 2, 0)
    assert [one[:2] for one in notice.release_held()[0]] == [(1, SIGTERM), (2, SIGUSR1)]
    assert update(notice, *ranks) == ([], 0, 0)


def test_late_handlers_wait_for_their_release():
    notice = WarningSignalPlanner(0, 0)
    assert update(notice, python(1), python(2)) == ([], 0, 2)
    assert update(notice, python(1, SIGTERM), python(2)) == ([], 1, 1)
    assert [one[:2] for one in notice.release_held()[0]] == [(1, SIGTERM)]
    assert update(notice, python(1, SIGTERM), python(2, SIGTERM)) == ([(2, SIGTERM)], 0, 0)


def test_a_notice_that_a_library_caught_comes_again_for_the_programs_handler():
    notice = WarningSignalPlanner(SIGUSR1, 0)
    notice.release_held()
    assert update(notice, python(1, caught=[SIGUSR1]))[0] == [(1, SIGUSR1)]
    assert update(notice, python(1, caught=[SIGUSR1]))[0] == []
    assert update(notice, python(1, SIGUSR1))[0] == [(1, SIGUSR1)]


def test_the_copy_that_follows_the_training_is_left_alone():
    notice, rsync = (
        WarningSignalPlanner(0, 0),
        RankProgram(2, frozenset({SIGUSR1}), frozenset({SIGUSR1})),
    )
    notice.release_held()
    assert update(notice, python(1, SIGTERM))[0] == [(1, SIGTERM)]
    assert update(notice, rsync)[0] == []
