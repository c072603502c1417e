"""Looking into a job that runs in an image on several nodes, from a login node."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support import (
    BIN,
    EZPZ,
    ROOT,
    TRAINEE,
    command_line,
    is_running,
    run,
    started,
    wait_for,
    written,
)

PROGRAM = ["python3", "pausing_training.py"]


@pytest.fixture(autouse=True)
def program(job_folder):
    Path(PROGRAM[1]).write_text((ROOT / "tests" / PROGRAM[1]).read_text())


def test_top_and_a_shell_from_the_login_node(launch_in, on_node):
    login = [*on_node("login"), EZPZ]

    def top(*flags):
        return json.loads(run(*login, "top", "--json", *flags).stdout)

    with started(
        *launch_in(2), "-ppn", 1, *PROGRAM, "--loop", "runtime", "--event", "sleep"
    ) as job:
        written("paused-at")
        facts = wait_for(lambda: (facts := top("--stacks"))["stuck"] and facts)
        assert (facts["step"], facts["hosts"], facts["ranks"]) == (5, "n[1-2]", 2)
        assert "rank 1 on n2, which is idle" in facts["stuck"]["finding"] and facts["loss"] > 0
        assert [one["who"] for one in facts["stacks"]] == ["rank 0 on n1", "rank 1 on n2"]
        script = 'echo $RANK $(hostname) $(command -v python3) "$PWD"; exit 7'
        shell = ["shell", "--run", facts["run"], "--rank", 1, "sh", "-c", script]
        assert run(*login, *shell, status=7).stdout == f"1 n2 /venv/bin/python3 {Path.cwd()}\n"

        stranger = ["setpriv", f"--reuid={TRAINEE}", f"--regid={TRAINEE}", "--clear-groups"]
        for words in (["top", facts["run"]], shell):
            refused = run(*on_node("login"), *stranger, EZPZ, *words, status=1)
            assert refused.stdout == "" and "ezpz: error:" in refused.stderr
        assert job.poll() is None
        run(*on_node("n1"), EZPZ, "runs", "cancel", facts["run"], status=None)  # PBS has no qstat.
        job.wait(60)


@pytest.mark.heavy
def test_a_node_that_freezes_is_named_and_replaced(job):
    line = [EZPZ, "launch", "--image", "ezpz:cpu", "-nh", 2, "-ppn", 1, "--auto-retry"]
    pause = ["--event", "sleep", "--once"]
    with started(*job("slurm", 3), *line, *PROGRAM, *pause) as launch:
        written("paused-at")
        agents = [int(one.name) for one in Path("/proc").glob("[0-9]*") if _is_second_agent(one)]
        try:
            for pid in agents:
                os.kill(pid, signal.SIGSTOP)
            wait_for(lambda: "[auto-retry]" in _output(), 180)
        finally:
            for pid in filter(is_running, agents):
                os.kill(pid, signal.SIGCONT)
        assert launch.wait(180) == 0
    assert re.search(r"for 2\d s. The others wait for rank 1 on n2, which does not ans", _output())
    assert "replacing n2 with n3" in _output()


def _output():
    return Path("output").read_text()


def _is_second_agent(process):
    words = command_line(process.name)
    is_ours = "ezpz.node.agent" in words and (process / "cwd").resolve() == Path.cwd()
    return is_ours and words[words.index("GROUP_RANK") + 1].endswith("-1")


@pytest.mark.heavy
def test_trl_is_stopped_with_the_remedy_and_then_trains_as_one_world(job):
    site, model = Path("site").absolute(), Path("model").absolute()
    run(BIN / "pip", "install", "-q", "--target", site, "datasets", timeout=600)
    run(BIN / "pip", "install", "-q", "--target", site, "--upgrade", "--no-deps", "trl==1.21.0")
    download = "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], "
    download += "local_dir=sys.argv[2], allow_patterns=['*.json', '*.txt', '*.safetensors'])"
    run(BIN / "python", "-c", download, "distilbert/distilgpt2", model)
    Path("data").mkdir()
    Path("data/train.jsonl").write_text('{"text": "one two three"}\n' * 16)
    trl = [BIN / "python", site / "bin/trl", "sft", "--model_name_or_path", model]
    trl += ["--dataset_name", "data", "--output_dir", "out", "--use_cpu", "--bf16", "false"]
    trl += ["--per_device_train_batch_size", 2, "--num_train_epochs", 1, "--report_to", "none"]
    line = [*job("slurm"), EZPZ, "launch", "-ppn", 1, "--gpu", "none", "-x", f"PYTHONPATH={site}"]
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HF_HUB_OFFLINE": 1, "HF_HOME": Path.cwd() / "hf"}

    assert "add --per-node" in run(*line, "--", *trl, env=env, status=1).stderr.splitlines()[-1]
    # With no GPU and no option for torchrun, trl runs its script as one plain process.
    last = run(*line, "--per-node", "--", *trl, env=env, status=1).stderr.splitlines()[-1]
    assert "on n[1-2] form separate worlds" in last
    run(*line, "--per-node", "--", *trl, "--nproc_per_node", 1, env=env)
    # Alone, each node would take 8 steps over the 16 rows.
    assert json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["max_steps"] == 4
