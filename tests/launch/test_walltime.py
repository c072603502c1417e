"""The warning before the wall time, and notices from outside, in real launches on this machine."""

import contextlib
import json
import signal
import sys
import time
from pathlib import Path

import pytest
from support import BIN, ezpz, heavy, refusal, started, wait_for, written

pytestmark = pytest.mark.slow

# The test decides when the job's time is nearly over, by making the file `due`.
CLI = """
import os
from ezpz.launch import walltime
walltime.WalltimeWarning.is_due = lambda _: os.path.exists("due")
if "SLOW_START" in os.environ:  # No node reports until the file `start` exists.
    from ezpz.launch import launcher_run
    gate = 'echo up >starting; until [ -e start ]; do sleep 0.05; done; exec "$@"'
    server = launcher_run.ControlServer
    gated = lambda *a: server(*a[:2], ["sh", "-c", gate, "sh", *a[2]], *a[3:])
    launcher_run.ControlServer = gated
from ezpz.cli import main
main()
"""
# It handles the signal that its argument names, once the file `install` exists.
PROGRAM = """
import os, signal, sys, time
rank, heard = os.environ["RANK"], []
def write(name, text):
    with open(name + rank, "w") as file:
        file.write(text)
def wait(condition):
    while not condition():
        time.sleep(0.02)
write("up", "up")
wait(lambda: os.path.exists("install") or os.path.exists("end"))
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], lambda number, _: heard.append(signal.Signals(number).name))
write("ready", "ready")
wait(lambda: heard or os.path.exists("end"))
write("heard", " ".join(heard) or "nothing")
sys.exit(int(os.environ.get("STATUS", 0)))
"""
SLOW_START = {"SLOW_START": "1"}
TRAIN = [sys.executable, "train.py"]


@contextlib.contextmanager
def launch(*words, program=PROGRAM, env=None):
    Path("train.py").write_text(program)
    line = [sys.executable, "-c", CLI, "launch", "-np", 2, "--warn-before", 600, *words]
    env = {"EZPZ_JOB_ENDS": str(int(time.time()) + 9000), **(env or {})}
    with started(*line, env=env) as process:
        yield process


def touch(*names):
    for name in names:
        Path(name).touch()


def output():
    return Path("output").read_text()


def state():
    return json.loads(ezpz("runs", "--json").stdout)[-1]["state"]


def test_a_sigterm_as_the_warning_leaves_all_the_time_to_save_whatever_the_status():
    saving = PROGRAM.replace(
        "sys.exit(", 'rank == "0" and wait(lambda: os.path.exists("end"))\nsys.exit('
    )
    touch("install")
    with launch("--grace", 0, *TRAIN, "SIGTERM", program=saving, env={"STATUS": "3"}) as job:
        written("ready0", "ready1")
        touch("due")
        assert written("heard0", "heard1") == ["SIGTERM"] * 2
        wait_for(lambda: "The ranks got SIGTERM." in output())
        touch("end")
        assert job.wait(60) == 3
    assert "Passing SIGTERM" not in output() and state() == "cut short"


def test_the_real_clock_brings_the_warning_and_warn_signal_overrules():
    Path("train.py").write_text(PROGRAM)
    touch("install")
    line = ["launch", "--warn-before", 600, "--warn-signal", "usr2", *TRAIN, "SIGUSR1", "SIGUSR2"]
    for seconds in (3, 10, 30):  # On a busy machine the warning may come before the start.
        result = ezpz(*line, env={"EZPZ_JOB_ENDS": int(time.time()) + 600 + seconds}, status=None)
        if "started." not in result.stderr:
            break
    assert written("heard0", seconds=0) == ["SIGUSR2"] and state() == "cut short"
    assert "USR1, USR2, TERM" in refusal("launch", "--warn-signal", "KILL", "true", status=2)


@pytest.mark.parametrize(("status", "wanted"), [(0, "finished"), heavy(3, "failed")])
def test_a_program_with_no_handler_goes_on(status, wanted):
    with launch(*TRAIN, env={"STATUS": str(status)}) as job:
        written("up0", "up1")
        touch("due")
        wait_for(lambda: "so it goes on until the wall time" in output())
        touch("end")
        assert job.wait(60) == status
    assert state() == wanted


@pytest.mark.parametrize(
    ("notice", "handled"), [(None, "SIGTERM"), (signal.SIGUSR1, "SIGUSR1")], ids=["own", "outside"]
)
def test_a_notice_waits_for_the_handler(notice, handled):
    with launch(*TRAIN, handled) as job:
        written("up0", "up1")
        job.send_signal(notice) if notice else touch("due")
        wait_for(lambda: "has no handler" in output())
        touch("install")
        assert job.wait(60) == 0
    assert written("heard0", "heard1") == [handled] * 2 and state() == "cut short"


def test_a_notice_between_two_attempts_reaches_the_second():
    touch("install")
    script = f"[ $TORCHELASTIC_RESTART_COUNT = 0 ] && exit 1; exec {' '.join(TRAIN)} SIGUSR1"
    with launch("--retries", 2, "sh", "-c", script, env={"EZPZ_RETRY_DELAY": "1"}) as job:
        wait_for(lambda: "Trying again" in output())
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 0
    assert written("heard0", "heard1") == ["SIGUSR1"] * 2


def test_the_warning_between_two_attempts_leaves_the_second_to_the_next_job():
    script = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] || touch again; exit 1"
    with launch("--retries", 2, "sh", "-c", script, env={"EZPZ_RETRY_DELAY": "2"}) as job:
        wait_for(lambda: "Trying again" in output())
        touch("due")
        job.wait(60)
    assert not Path("again").exists() and state() == "cut short"


def test_the_warning_while_the_nodes_get_ready_starts_no_rank():
    with launch(*TRAIN, env=SLOW_START) as job:
        written("starting")
        touch("due")
        assert job.wait(60) == 128 + signal.SIGUSR1
    assert "not started" in output() and not Path("up0").exists() and state() == "cut short"


def test_a_notice_while_the_nodes_get_ready_reaches_the_ranks():
    touch("install")
    with launch(*TRAIN, "SIGTERM", env=SLOW_START) as job:
        written("starting")
        job.send_signal(signal.SIGUSR1)
        touch("start")
        assert job.wait(60) == 0
    assert written("heard0", "heard1") == ["SIGTERM"] * 2 and state() == "cut short"


@pytest.mark.heavy
@pytest.mark.parametrize("wrapper", ["torchrun", "accelerate launch --cpu"])
def test_a_nested_launcher_gets_nothing_and_its_ranks_get_the_warning(wrapper):
    touch("install")
    with launch(*f"{BIN}/{wrapper}".split(), "train.py", "SIGTERM") as job:
        written("ready0", "ready1")
        touch("due")
        assert job.wait(120) == 0
    assert written("heard0", "heard1") == ["SIGTERM"] * 2


TRAINER = """
import faulthandler, os, signal, time, torch, transformers
from transformers.trainer_utils import get_last_checkpoint
faulthandler.register(signal.SIGUSR1)

def has_noticed():
    managers = (getattr(one, "jit_manager", None) for one in trainer.callback_handler.callbacks)
    return next(filter(None, managers)).is_checkpoint_requested

class Model(torch.nn.Linear):
    def forward(self, x):
        # Trainer's ranks do not agree on a step, so keep them in one until each has noticed.
        while trainer.state.global_step == 3 and not os.path.exists("end") and not has_noticed():
            time.sleep(0.1)
        return {"loss": (super().forward(x) - 1).square().mean()}

class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            with open("steps", "a") as file:
                print(state.global_step, file=file)

arguments = transformers.TrainingArguments(
    "saved", max_steps=20, save_steps=1000, enable_jit_checkpoint=True, use_cpu=True,
    ddp_backend="gloo", dataloader_num_workers=1, disable_tqdm=True, report_to=[],
)
data = [{"x": x} for x in torch.randn(4000, 4)]
trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=[Progress])
os.makedirs("saved", exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint("saved"))
"""


@pytest.mark.heavy
def test_hugging_faces_trainer_saves_on_the_warning_and_resumes():
    with launch(*TRAIN, program=TRAINER) as job:
        wait_for(lambda: "3" in written("steps", seconds=600)[0])
        touch("due")
        assert job.wait(300) == 0, output()
    (checkpoint,) = Path("saved").glob("checkpoint-*")
    step = int(checkpoint.name.removeprefix("checkpoint-"))
    assert step == 3 and state() == "cut short"
    Path("steps").unlink()
    touch("end")
    ezpz("launch", "-np", 2, *TRAIN, timeout=600)
    assert list(map(int, Path("steps").read_text().split())) == list(range(4, 21))
    assert state() == "finished"
