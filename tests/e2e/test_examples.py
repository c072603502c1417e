"""The examples that need no extras, and `ezpz benchmark`, on 2 ranks in the CPU image."""

import csv
import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from example_runs import Results, example_line, launch_example
from support import EZPZ, command_line, ezpz, refusal, run, started, wait_for

from ezpz.examples import __file__ as examples_file
from ezpz.models.convnet import make_convnet

pytestmark = pytest.mark.usefixtures("image")

IMAGE = "ezpz:cpu"
DATA = Path(examples_file).with_name("data")


@pytest.mark.heavy
def test_minimal_learns_to_rebuild_its_input():
    env = {"TRAIN_ITERS": 100, "LAYER_SIZES": 64, "INPUT_SIZE": 32}
    results = launch_example(IMAGE, "minimal", "", env=env)
    assert len(results.rows) == 100 and results.late_loss < results.losses[0] / 4
    assert all(row["loss/std"] > 0 for row in results.rows)


@pytest.mark.heavy
def test_fsdp_learns_and_saves_the_whole_model():
    flags = "--model debug --epochs 4 --batch-size 32 --lr 5e-3 --save-model"
    results = launch_example(IMAGE, "fsdp", flags)
    assert results.result["held_out_accuracy"] > 0.9

    held_out = torch.tensor(np.loadtxt(DATA / "digits.csv.gz", np.float32, delimiter=","))[::5]
    model = make_convnet(1, 10, 16, 128)
    model.load_state_dict(torch.load("out/model.pt"))
    right = model(held_out[:, :-1].reshape(-1, 1, 8, 8) / 16).argmax(1) == held_out[:, -1]
    assert right.float().mean().item() == pytest.approx(results.result["held_out_accuracy"])


@pytest.mark.heavy
def test_vit_learns():
    flags = "--model debug --fsdp --max_iters 80 --batch_size 32 --lr 3e-3"
    assert launch_example(IMAGE, "vit", flags).result["held_out_accuracy"] > 0.85


@pytest.mark.heavy
def test_diffusion_learns_to_write_its_sentences():
    results = launch_example(IMAGE, "diffusion", "--model debug --train-steps 400 --samples 24")
    assert results.late_loss < results.losses[0] / 4
    samples = [line.partition("sample: ")[2] for line in results.output.splitlines()]
    known = (DATA / "sentences.txt").read_text().splitlines()
    assert sum(sample in known for sample in samples) >= 6


def ranks_with(argument):
    lines = {int(folder.name): command_line(folder.name) for folder in Path("/proc").glob("[0-9]*")}
    start = ["python3", "-m", "ezpz.examples.fsdp_tp"]
    return [pid for pid, words in lines.items() if words[:3] == start and argument in words]


@pytest.mark.heavy
def test_fsdp_tp_learns_and_ends_the_same_after_a_kill():
    flags = "--model debug --seq-len 32 --batch-size 8 --lr 5e-3 --train-iters 50"
    unbroken = launch_example(IMAGE, "fsdp_tp", flags, outdir="unbroken")
    assert unbroken.losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert unbroken.result["held_out_loss"] < 3.0

    saved = Path("saved").absolute()  # No other run has this in its command.
    flags += f" --ckpt-dir {saved} --save-interval 10"
    with started(*example_line(IMAGE, "fsdp_tp", flags)) as launch:
        wait_for(lambda: list(saved.glob("step-*")), 300)
        (rank, _) = ranks_with(str(saved))
        os.kill(rank, signal.SIGKILL)
        assert launch.wait(60) != 0
    assert not (saved / "step-50").exists()

    resumed = launch_example(IMAGE, "fsdp_tp", flags)
    assert f"Loaded {saved}/step-" in resumed.output and "iter=0 " not in resumed.output
    assert resumed.losses == unbroken.losses and resumed.result == unbroken.result


@pytest.mark.heavy
def test_fsdp_tp_saves_the_step_at_which_it_is_told_to_stop():
    flags = "--model debug --train-iters 5000 --ckpt-dir saved --save-interval 5000"
    with started(*example_line(IMAGE, "fsdp_tp", flags)) as launch:
        wait_for(lambda: "iter=10 " in Path("output").read_text(), 300)
        launch.send_signal(signal.SIGUSR1)
        assert launch.wait(120) == 0
    rows = len(Path("out/metrics.jsonl").read_text().splitlines())
    assert Path(f"saved/step-{rows}/.complete").exists()


def test_a_missing_package_is_named():
    result = run(*example_line(IMAGE, "hf", ""), status=1)
    assert "lacks accelerate, transformers; add that to `packages`" in result.stderr
    assert "Traceback" not in result.stderr
    line = refusal("benchmark", "--image", IMAGE, "--run", "vit,deepspeed")
    assert "deepspeed cannot run: the ranks' Python lacks deepspeed" in line


@pytest.mark.heavy
def test_a_benchmark_reports_on_each_example_and_plots_in_the_image(image, tmp_path):
    (tmp_path / "host").mkdir()
    for name in ("matplotlib", "torch"):
        (tmp_path / f"host/{name}.py").write_text("raise ImportError('only in the image')")
    line = f"--image {IMAGE} -np 2 --run minimal,diffusion --model debug -x TRAIN_STEPS=20"
    line += " -x LAYER_SIZES=wrong"
    result = ezpz("benchmark", *line.split(), env={"PYTHONPATH": tmp_path / "host"}, status=1)

    (folder,) = Path("outputs/ezpz-benchmarks").absolute().iterdir()
    assert result.stdout == f"{folder}/report.md\n"
    with (folder / "timings.csv").open() as lines:
        timings = list(csv.DictReader(lines))
    assert [(t["name"], t["exit_code"]) for t in timings] == [("minimal", "2"), ("diffusion", "0")]
    assert all(float(timing["wall_seconds"]) > 0 for timing in timings)
    assert "'wrong' is no count" in (folder / "minimal.log").read_text()
    env = json.loads((folder / "env.json").read_text())
    assert env["ranks"] == 2 and env["image"]["sha256"] == image["sha256"]
    assert env["packages"]["torch"] == image["torch"]

    diffusion = Results(folder / "diffusion")
    assert diffusion.info["Configuration"]["hidden"] == 64 and diffusion.info["Job"]["ranks"] == 2
    report = (folder / "report.md").read_text()
    first, last = (diffusion.rows[step]["loss/mean"] for step in (0, -1))
    assert (
        "[failed with 2](minimal.log)" in report and f"| 20 | {first:.4g} | {last:.4g} |" in report
    )
    for plot in ("plots/loss.png", "plots/speed.png"):
        assert f"({plot})" in report and (folder / plot).read_bytes().startswith(b"\x89PNG")


def test_a_benchmark_that_is_ended_starts_no_more_and_says_what_it_skipped():
    with started(EZPZ, "benchmark", "--image", IMAGE, "--outdir", "out") as benchmark:
        log = Path("out/test.log")
        wait_for(lambda: log.exists() and "ezpz.examples.test" in log.read_text())
        benchmark.send_signal(signal.SIGTERM)
        assert benchmark.wait(60) == 128 + signal.SIGTERM
    assert [file.name for file in Path("out").glob("*.log")] == ["test.log"]
    assert "Execution finished with 143" in log.read_text()
    assert "`hf_trainer` was skipped" in Path("out/report.md").read_text()


@pytest.mark.heavy
def test_the_default_benchmark_passes():
    ezpz(
        "benchmark", "--image", IMAGE, "-np", 2, "--model", "debug", "--outdir", "out", timeout=590
    )
    assert Path("out/report.md").read_text().count("[ok]") == 5


@pytest.mark.heavy
def test_a_benchmark_spans_the_nodes_of_a_job(job):
    line = f"benchmark --image {IMAGE} -ppn 1 --run vit --model debug --outdir out"
    run(*job("slurm"), EZPZ, *line.split(), timeout=400)
    assert json.loads(Path("out/env.json").read_text())["hosts"] == "n[1-2]"
    assert Results("out/vit").info["Job"]["ranks"] == 2 and Path("out/plots/speed.png").exists()
