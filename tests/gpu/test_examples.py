"""The examples in their default dtype on a GPU, alone and on 2 ranks."""

import math
from pathlib import Path

import pytest
from example_runs import STOPPED_VIT, Results
from gpus import launch_python
from support import run
from tiny_model import MAKE_TINY_MODEL, TUNING

LLAMA = "--model debug --seq-len 32 --batch-size 8 --lr 5e-3 --train-iters 50"

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("ranks", [1, 2])]


def launch_example(ranks, line, outdir="out"):
    name, *flags = line.split()
    words = [*launch_python(ranks), "-m", f"ezpz.examples.{name}", "--outdir", outdir, *flags]
    ended = run(*words, env={"HF_HUB_OFFLINE": 1}, timeout=400)
    print(ended.stdout, ended.stderr)
    results = Results(outdir, ended.stdout)
    assert results.info["Job"]["ranks"] == ranks
    assert all(0 < row["mfu"] < 100 for row in results.rows)
    return results


def need_packages(*names):
    code = f"import importlib.util as u; print(all(map(u.find_spec, {names})))"
    if run(*launch_python(1), "-c", code).stdout != "True\n":
        pytest.skip(f"needs {' and '.join(names)}")


@pytest.mark.parametrize(
    "line",
    [
        "test",
        "fsdp --model debug --epochs 4 --batch-size 32 --lr 5e-3 --save-model",
        "vit --model debug --fsdp --max_iters 160 --batch_size 32 --lr 3e-3",
        "vit --model debug --max_iters 160 --batch_size 32 --lr 3e-3 --compile --profile",
    ],
)
def test_a_classifier_learns(ranks, line):
    assert launch_example(ranks, line).result["held_out_accuracy"] > 0.85


@pytest.mark.parametrize(
    "line",
    [
        "minimal --train-iters 100 --layer-sizes 64 --input-size 32",
        "diffusion --model debug --train-steps 250 --fsdp",
    ],
)
def test_the_loss_falls(ranks, line):
    results = launch_example(ranks, line)
    assert results.late_loss < results.losses[0] / 4


@pytest.mark.parametrize("flags", ["", "--tp 1 --ac", "--dtype fp16"])
def test_fsdp_tp_learns(ranks, flags):
    results = launch_example(ranks, f"fsdp_tp {LLAMA} {flags}")
    assert results.losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert results.result["held_out_loss"] < 3.0


def test_fsdp_tp_resumes_to_the_same_loss(ranks):
    line = f"fsdp_tp {LLAMA} --ckpt-dir saved --save-interval 25"
    unbroken = launch_example(ranks, line, "unbroken")
    Path("saved/step-50").rename("last")
    resumed = launch_example(ranks, line)
    assert resumed.losses == pytest.approx(unbroken.losses[25:], abs=0.01)


def test_a_stopped_example_saves_and_nccl_does_not_complain(ranks):
    flags = "--model debug --batch-size 8 --fsdp --ckpt-dir saved"
    ended = run(*launch_python(ranks), "-c", STOPPED_VIT, *flags.split(), timeout=400)
    assert "of 100, and stopping" in ended.stdout and "ProcessGroupNCCL" not in ended.stderr


@pytest.mark.parametrize("name", ["hf", "hf_trainer"])
def test_a_fine_tuned_model_scores_and_generates(ranks, name):
    need_packages("accelerate", "transformers")
    run(*launch_python(1), "-c", MAKE_TINY_MODEL, "tiny")
    tuned = launch_example(ranks, f"{name} --model_name_or_path tiny {TUNING}")
    assert tuned.result["held_out_loss"] < 3.1

    line = "inference --model out/model --max-samples 16 --max-input-tokens 32 --flops"
    mode = "--mode eval" if name == "hf" else "--max-new-tokens 4"
    assert launch_example(ranks, f"{line} {mode}", "scores").result["mean_loss"] < 3.4


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_learns(ranks, stage):
    need_packages("deepspeed")
    assert launch_example(ranks, f"deepspeed {LLAMA} --stage {stage}").result["held_out_loss"] < 3.0
