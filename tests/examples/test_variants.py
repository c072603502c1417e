"""Flags that change how an example computes, which must not change what it computes."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from example_runs import STOPPED_VIT, Results
from ranks import on_ranks
from support import EZPZ, run
from tiny_model import MAKE_TINY_MODEL
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

LLAMA = "fsdp_tp --model debug --seq-len 16 --train-iters 6 --lr 1e-2"


def run_main(line):
    sys.argv = line.split()
    importlib.import_module(f"ezpz.examples.{sys.argv[0]}").main()


def train(ranks, line, outdir="out"):
    on_ranks(ranks, run_main, f"{line} --outdir {outdir}", timeout=400)
    return Results(outdir)


def mean_losses(results):
    return [row.get("loss/mean", row["loss"]) for row in results.rows]


def saved_weights(checkpoint):
    dcp_to_torch_save(checkpoint, "weights.pt")
    everything = torch.load("weights.pt", weights_only=False)
    return {name: value for name, value in everything.items() if name.startswith("model.")}


@pytest.mark.parametrize(
    "flags", ["--tp 2 --ac", "--tp 2 --dp-replicate 2", "--tp 2 --lora-rank 4"]
)
def test_tensor_and_data_parallelism_match_one_process(flags):
    adapters = flags[flags.find("--lora") :] if "--lora" in flags else ""
    alone = train(1, f"{LLAMA} --batch-size 4 {adapters}", "alone")
    split = train(4, f"{LLAMA} --batch-size 2 {flags}")
    assert mean_losses(split) == pytest.approx(alone.losses, abs=1e-4)
    assert split.result == pytest.approx(alone.result, abs=1e-4)
    assert 4 * split.flops[0] == pytest.approx(alone.flops[0], rel=0.02)


def test_adapters_start_from_a_checkpoint_and_leave_its_weights_alone():
    base = train(2, f"{LLAMA} --ckpt-dir base", "first")
    tuned = train(2, f"{LLAMA} --tp 1 --init-from base --lora-rank 2 --ckpt-dir tuned")
    assert tuned.losses[0] < base.losses[0] - 0.3
    before, after = saved_weights("base/step-6"), saved_weights("tuned/step-6")
    frozen = {name.replace(".base.", "."): value for name, value in after.items()}
    assert all(torch.equal(value, frozen[name]) for name, value in before.items())
    assert after["model.blocks.0.attention.value.widen.weight"].any()


def test_no_resume_starts_again_and_a_finished_run_trains_no_more():
    first = train(2, f"{LLAMA} --ckpt-dir saved")
    assert train(2, f"{LLAMA} --ckpt-dir saved").result == first.result
    assert Results().rows == first.rows
    assert train(2, f"{LLAMA} --ckpt-dir saved --no-resume", "again").losses == first.losses


@pytest.mark.parametrize(
    "line",
    [
        "minimal --layer-sizes 16 --batch-size 1000 --train-iters 8",
        "fsdp --model debug --batch-size 170 --epochs 2 --num-workers 1",
        "vit --model debug --batch-size 1000 --max-iters 8",
        "diffusion --model debug --train-steps 8 --timesteps 8",
        "hf --model_name_or_path tiny --max_steps 8 --block_size 16 --max_train_samples 40 "
        "--gradient_accumulation_steps 2 --max_eval_samples 8 --learning_rate 5e-3",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_resumed_and_a_finished_run_end_like_an_unbroken_one(line):
    if line.startswith("hf"):
        pytest.importorskip("accelerate")
        run(sys.executable, "-c", MAKE_TINY_MODEL, "tiny")
    line += " --ckpt-dir saved --save-interval 3"
    unbroken = train(2, line, "unbroken")
    for step in (6, 8):
        shutil.rmtree(f"saved/step-{step}")
    resumed = train(2, line)
    assert (resumed.losses, resumed.result) == (unbroken.losses[3:], unbroken.result)
    on_ranks(2, run_main, f"{line} --outdir finished")
    assert json.loads(Path("finished/run_info.json").read_text())["Result"] == unbroken.result


def test_short_batches_and_a_new_world_size_match_one_process():
    Path("text.txt").write_text("".join(f"{n * 7919:016}\n" for n in range(11)))  # One is held out.
    line = f"{LLAMA} --dataset text.txt"
    alone = train(1, f"{line} --batch-size 4", "alone")
    assert [4 * flops / alone.flops[0] for flops in alone.flops] == pytest.approx([4, 4, 2] * 2)
    line += " --ckpt-dir saved --save-interval 4"
    split = train(2, f"{line} --tp 1 --batch-size 2", "split")
    assert mean_losses(split) == pytest.approx(alone.losses, abs=1e-4)
    shutil.rmtree("saved/step-6")
    resumed = train(1, f"{line} --batch-size 4")
    assert resumed.losses == pytest.approx(alone.losses[4:], abs=1e-4)
    assert resumed.result == pytest.approx(alone.result, abs=1e-4)


def test_a_stopped_run_has_not_failed_and_has_lost_no_row(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    uri = Path("mlruns").absolute().as_uri()
    env = {"EZPZ_TRACKER_BACKENDS": "mlflow,csv", "MLFLOW_TRACKING_URI": uri}
    env["MLFLOW_EXPERIMENT_NAME"] = "stopped"
    flags = "--model debug --batch-size 8 --ckpt-dir saved --outdir out --profile"
    run(EZPZ, "launch", "-np", 2, sys.executable, "-c", STOPPED_VIT, *flags.split(), env=env)

    (saved,) = Path("saved").glob("step-*")
    steps = int(saved.name.removeprefix("step-"))
    assert 6 <= steps < 100 and list(Path("out").glob("torch-profiler-rank1-*.json"))
    assert len(Path("out/metrics.jsonl").read_text().splitlines()) == steps
    assert len(Path("out/metrics.csv").read_text().splitlines()) == 1 + steps
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("stopped").experiment_id])
    assert found.info.status == "FINISHED"
    assert len(client.get_metric_history(found.info.run_id, "loss/mean")) == steps


def test_every_way_to_shard_a_vit_matches_ddp():
    line = "vit --model debug --max-iters 4 --batch-size 8 --lr 1e-2"
    expected = train(2, line, "ddp")
    for name in ("shard-grad-op", "no-shard", "hybrid-shard"):
        found = train(2, f"{line} --attn-type sdpa --fsdp --fsdp-sharding-strategy {name}", name)
        assert found.losses == pytest.approx(expected.losses, abs=1e-4)
        assert found.flops == expected.flops


@pytest.mark.parametrize(
    "line",
    [LLAMA, "diffusion --model debug --train-steps 4 --fsdp", "vit --model debug --max-iters 4"],
)
def test_bf16_is_close_to_fp32_but_not_the_same(line):
    exact, rough = train(2, line, "exact").losses, train(2, f"{line} --dtype bf16").losses
    assert rough != exact and rough == pytest.approx(exact, rel=0.05)


def test_a_compiled_model_gives_the_same_losses():
    compiled = train(2, f"{LLAMA} --compile --compile-mode default", "compiled")
    assert compiled.losses == pytest.approx(train(2, LLAMA).losses, abs=1e-3)


def test_the_smoke_test_checks_groups_and_profiles(capsys):
    flags = "--model debug --train-iters 8 --required-accuracy 0.2 --no-save-datasets"
    train(4, f"test --tp 2 --pp 2 --profile --rank-zero-only {flags}")
    output = capsys.readouterr().out
    assert "pp group of ranks [0, 2] works" in output and "same weights on all ranks (4)" in output
    assert list(Path("out").glob("torch-profiler-rank0-*.json"))
    assert not list(Path("out").glob("torch-profiler-rank1*")) + list(Path("out").glob("*.h5"))


def test_minimal_learns_a_table_of_the_users():
    np.save("rows.npy", np.full((10, 3), 5.0))
    results = train(1, "minimal --data-file rows.npy --layer-sizes 16 --lr 0.03 --train-iters 100")
    assert results.losses[0] > 15 and results.late_loss < 0.1
