"""Real launches of PyTorch programs, which hang, pause or train apart, and know nothing of it."""

import concurrent.futures
import json
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from support import BIN, EZPZ, ROOT, ezpz, heavy, refusal, run, started, wait_for, written

pytestmark = pytest.mark.slow

PROGRAM = [sys.executable, ROOT / "tests/pausing_training.py"]
LAUNCH = [EZPZ, "launch", "--launcher", "local"]
HANGS = ("sleep", "poll", "stop", "lock_with_the_gil", "spin_with_the_gil", "stuck_loader")
WORK = ("write_slowly", "save", "load", "evaluate", "compute", "compile_")


def output():
    return Path("output").read_text()


def top(*flags):
    return json.loads(ezpz("top", "--json", *flags).stdout)


@pytest.fixture
def with_lightning(tmp_path):
    packages = ("lightning==2.6.*", "lightning-utilities", "torchmetrics")
    run(BIN / "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", *packages)
    os.environ["PYTHONPATH"] = str(tmp_path / "site")


@pytest.mark.parametrize("loop", ["ddp", *map(heavy, ("lightning", "trainer", "runtime"))])
def test_with_no_flag_a_hang_is_named_and_shown_while_another_rank_warns(loop, request):
    if loop == "lightning":
        request.getfixturevalue("with_lightning")
    with started(*LAUNCH, "-np", 2, *PROGRAM, "--loop", loop, "--event", "sleep", "--warns") as job:
        wait_for(lambda: "The ranks are here" in output() or job.poll() is not None, 240)
        found = re.search(
            r"no progress for (\d+) s. The others wait for rank 1 on \S+, wh", output()
        )
        assert found and int(found[1]) < 30
        wait_for(lambda: re.search(r"rank 1 on \S+:\n(  .*\n)*  .* in sleep\n", output()))

        facts = top("--stacks")
        assert (facts["state"], facts["step"], facts["stuck"]["ranks"]) == ("stalled", 5, [1])
        assert sorted(one["ranks"] for one in facts["stacks"]) == [[0], [1]]
        assert facts["memory_bytes"] > 1e8 and (facts["loss"] is None) == (loop != "runtime")
        assert re.search(r"\nstuck .* rank 1 on \S+, which is idle.\n", ezpz("top").stdout)
        shell = ["shell", "--run", facts["run"], "--rank"]
        assert ezpz(*shell, 1, "sh", "-c", "echo $RANK $WORLD_SIZE").stdout == "1 2\n"
        assert "no rank 2" in refusal(*shell, 2)
        assert job.poll() is None
        job.terminate()
        job.wait()
    assert "none of your runs is running" in refusal("top")
    spent = json.loads(ezpz("runs", "show", "--json").stdout)["time_spent"]
    assert spent["stalls"] > 19 and 0 < spent["training"] < spent["stalls"]
    ezpz("report", facts["run"], "--outdir", "report", "--no-plot")
    assert "(assets/time_spent.svg)" in Path("report/report.md").read_text()
    assert "stalls" in Path("report/assets/time_spent.svg").read_text()


@pytest.mark.heavy
def test_with_retries_a_hang_is_ended_and_the_job_runs_again():
    errors = run(*LAUNCH, "-np", 2, "--retries", 1, *PROGRAM, "--event", "stop", "--once").stderr
    assert re.search(r"Attempt 1 of 2 failed: no progress for 6\d s; .* is rank 1 on", errors)
    spent = json.loads(ezpz("runs", "show", "--json").stdout)["time_spent"]
    assert spent["stalls"] > 59 and spent["restarts"] > 5 and spent["redone_steps"] > 0


def test_a_rank_that_writes_a_file_in_silence_outlasts_a_short_timeout():
    pause = ["--event", "write_slowly", "--rank", 0, "--seconds", 8]
    assert "[W]" not in run(*LAUNCH, "-np", 2, "--timeout", 4, *PROGRAM, *pause).stderr


def seeded_launch(seed, events, seconds):
    """Return the rank that has the event, and the launch's result."""
    rng, folder = random.Random(seed), Path(f"seed{seed}")
    folder.mkdir()
    ranks = rng.choice([2, 3])
    rank = rng.randrange(ranks)
    flags = ["--event", events[seed % len(events)], "--rank", rank, "--at", rng.randint(2, 8)]
    flags += ["--seconds", seconds, "--step-seconds", rng.choice([0.02, 0.5, 2])]
    flags += ["--loop", rng.choice(["ddp", "ddp", "runtime"]), *["--warns"] * rng.randint(0, 1)]
    return rank, run(
        *LAUNCH, "-np", ranks, "--timeout", 8, *PROGRAM, *flags, status=None, cwd=folder
    )


def twenty_on_a_loaded_machine(events, seconds):
    with concurrent.futures.ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        return list(pool.map(lambda seed: seeded_launch(seed, events, seconds), range(20)))


@pytest.mark.heavy
def test_no_healthy_run_is_ended():
    results = twenty_on_a_loaded_machine(WORK, 20)
    assert [(result.args, result.stderr) for _, result in results if result.returncode] == []


@pytest.mark.heavy
def test_every_hang_is_put_down_to_its_rank():
    wrong = []
    for rank, result in twenty_on_a_loaded_machine(HANGS, 3600):
        is_named = f"the odd one out is rank {rank} on" in result.stderr.splitlines()[-1]
        wrong += [] if is_named and result.returncode == 124 else [(result.args, result.stderr)]
    assert wrong == []


@pytest.mark.heavy
def test_top_names_the_slowest_rank():
    Path("train.py").write_text(
        Path(PROGRAM[1])
        .read_text()
        .replace("random.Random(step * 100 + RANK).uniform(0, ", "RANK * (")
    )
    with started(
        *LAUNCH, "-np", 2, sys.executable, "train.py", "--step-seconds", 0.1, "--steps", 9999
    ):
        written("paused-at")
        facts = wait_for(lambda: (facts := top())["slowest"] and facts)
        assert facts["slowest"]["rank"] == 1 and facts["state"] == "training" and not facts["stuck"]


def test_ranks_that_train_alone_are_stopped_and_not_retried():
    line = [*LAUNCH, "-np", 2, "--retries", 3, *PROGRAM, "--loop", "alone", "--steps", 100_000]
    errors = run(*line, status=1).stderr
    assert (
        "form separate worlds" in errors and "--independent" in errors and "Attempt" not in errors
    )


@pytest.mark.parametrize(
    ("flags", "status"), [heavy([], 1), (["--independent"], 0), heavy(["--no-observer"], 0)]
)
def test_a_short_training_alone_fails_too_unless_the_user_means_it(flags, status):
    run(*LAUNCH, "-np", 2, *flags, *PROGRAM, "--loop", "alone", "--steps", 1, status=status)


@pytest.mark.parametrize(("flags", "status"), [([], 1), heavy(["--gpu", "none"], 0)])
def test_accelerate_is_stopped_if_it_joins_the_world_but_trains_alone(flags, status):
    program = """
import accelerate, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(2, 2)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
accelerator.backward(model(torch.ones(2)).sum())
optimizer.step()
print("processes:", accelerator.num_processes)
"""
    result = run(*LAUNCH, "-np", 2, *flags, sys.executable, "-c", program, status=status)
    assert ("form separate worlds" in result.stderr) == bool(status)
    assert ("processes: 2" in result.stdout) == (not status)


@pytest.mark.heavy
def test_a_trial_step_alone_is_allowed_and_torchruns_ranks_are_checked_too():
    line = " ".join(map(str, PROGRAM))
    run(*LAUNCH, "-np", 2, "sh", "-c", f"{line} --loop alone --steps 1 && {line}")
    errors = run(
        *LAUNCH, "-np", 2, BIN / "torchrun", PROGRAM[1], "--loop", "alone", status=1
    ).stderr
    assert "form separate worlds" in errors


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["--per-node", "--no-per-node"])
def test_the_user_says_whether_the_command_starts_ranks(how):
    line = f"{' '.join(map(str, PROGRAM))} && echo rank $RANK"
    script = line if how == "--no-per-node" else "exit 1"
    command = ["sh", "-c", f"false && {BIN}/torchrun x.py\n{script}"]
    if how == "--per-node":
        command = ["nice", BIN / "torchrun", "--no-python", "sh", "-c", line]
    said = run(*LAUNCH, "-np", 2, how, *command).stdout
    assert sorted(said.splitlines()) == ["rank 0", "rank 1"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_last_line_has_the_exception_that_an_excepthook_printed_elsewhere(ranks):
    program = "import sys; sys.excepthook = print; print('a warning', file=sys.stderr); {}['key']"
    errors = run(*LAUNCH, "-np", ranks, sys.executable, "-c", program, status=1).stderr
    assert errors.endswith("exited with 1: KeyError: 'key'\n")


def test_pythons_own_breakpoint_works_on_any_rank():
    program = "import os\nrank = int(os.environ['RANK'])\nif rank: breakpoint()\nprint('end', rank)"
    result = run(*LAUNCH, "-np", 2, sys.executable, "-c", program, input="p rank * 42\nc\n")
    assert "(Pdb) 42" in result.stdout and "end 1" in result.stdout


def test_a_killed_launch_keeps_its_time_and_its_status_is_private():
    with started(*LAUNCH, "-np", 2, "sh", "-c", "echo $$ >up$RANK; exec sleep 600") as job:
        written("up0", "up1")
        time.sleep(1)
        assert (top()["state"], top()["is_observed"]) == ("running", False)
        (status,) = Path(os.environ["EZPZ_HOME"]).glob("cache/metrics/*.status")
        assert status.stat().st_mode & 0o077 == 0
        job.send_signal(signal.SIGKILL)
    assert json.loads(ezpz("runs", "show", "--json").stdout)["wall_time"] > 1
