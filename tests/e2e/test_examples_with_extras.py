"""The Hugging Face and DeepSpeed examples, in the image that examples/huggingface describes."""

import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
from example_runs import launch_example
from support import EZPZ, ROOT, ezpz, run
from tiny_model import MAKE_TINY_MODEL, TUNING, VOCABULARY

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

IMAGE = "huggingface:cpu"
PROJECT = ROOT / "examples/huggingface"

GENERATE_ONE_BY_ONE = """
import json, sys, transformers, torch
name = "HuggingFaceTB/SmolLM2-135M"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
found = []
for line in open("prompts.txt"):
    prompt = tokenizer(line.strip(), return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1]:]
    loss = model(**prompt, labels=prompt.input_ids).loss.item()
    found.append([tokenizer.decode(new, skip_special_tokens=True), loss])
json.dump(found, open("expected.json", "w"))
"""


@pytest.fixture(scope="module")
def tiny_model(store, base_flags, shared):
    """Builds the image, and an untrained model with it."""
    project, env = (
        shared / "huggingface",
        {"EZPZ_HOME": store.home, "EZPZ_STAGE_DIR": shared / "stage"},
    )
    shutil.copytree(PROJECT, project, ignore=shutil.ignore_patterns("ezpz.lock", "outputs"))
    ezpz("lock", cwd=project, env=env, timeout=600)
    ezpz("image", "build", *base_flags, cwd=project, env=env, timeout=1500)
    line = ["launch", "--image", IMAGE, "python3", "-c", MAKE_TINY_MODEL, shared / "tiny"]
    ezpz(*line, cwd=shared, env=env)
    yield shared / "tiny"
    ezpz("image", "rm", "--force", IMAGE, env=env, status=None)


@pytest.fixture(autouse=True)
def in_the_image(tiny_model, image):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def predictions(folder):
    files = sorted(Path(folder).glob("predictions-rank*.jsonl"))
    by_rank = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    assert all(by_rank)
    return sorted((row for rows in by_rank for row in rows), key=lambda row: row["index"])


@pytest.mark.parametrize("name", ["hf", "hf_trainer"])
def test_fine_tuning_learns_and_saves_what_it_learned(name, tiny_model):
    flags = f"--model_name_or_path {tiny_model} {TUNING} --gradient_accumulation_steps 2"
    results = launch_example(IMAGE, name, flags)
    assert len(results.rows) == 40
    assert results.losses[0] == pytest.approx(math.log(VOCABULARY), abs=0.2)
    assert results.result["held_out_loss"] < 3.0

    flags = "--model out/model --mode eval --max-input-tokens 32"
    assert launch_example(IMAGE, "inference", flags, outdir="scores").result["mean_loss"] < 3.3


def test_a_data_set_is_streamed_and_the_validation_file_is_the_users(tiny_model):
    Path("set").mkdir()
    Path("set/train.jsonl").write_text('{"body": "one two three four five six seven"}\n' * 2000)
    Path("other.jsonl").write_text('{"body": "ZYXWVUTSRQPONMLKJIHGFEDCBA"}\n' * 20)
    flags = f"--model_name_or_path {tiny_model} {TUNING} --dataset_name set --streaming"
    flags += " --text_column body --validation_file other.jsonl --gradient_checkpointing"
    results = launch_example(IMAGE, "hf", flags, env={"HF_HOME": Path("home").absolute()})
    assert results.late_loss < 1 and results.result["held_out_loss"] > 4


def test_the_default_model_improves_on_the_default_text():
    flags = "--max_steps 6 --block_size 32 --per_device_train_batch_size 4 --max_eval_samples 16"
    result = launch_example(IMAGE, "hf", flags).result
    assert result["held_out_loss"] < result["held_out_loss_before"] - 0.05


def test_inference_on_two_ranks_equals_one_process():
    prompts = ["The capital of France is", "One, two, three,", "Light is made of", "Once upon a"]
    Path("prompts.txt").write_text("\n".join([*prompts, "Water boils at a temperature of"]))
    ezpz("launch", "--image", IMAGE, "python3", "-c", GENERATE_ONE_BY_ONE, timeout=600)
    completions, losses = zip(*json.loads(Path("expected.json").read_text()), strict=True)

    flags = "--dataset prompts.txt --batch-size 2"
    launch_example(IMAGE, "inference", f"{flags} --max-new-tokens 6")
    assert [row["completion"] for row in predictions("out")] == list(completions)
    launch_example(IMAGE, "inference", f"{flags} --mode eval", outdir="scores")
    assert [row["loss"] for row in predictions("scores")] == pytest.approx(losses, abs=1e-3)


def test_inference_counts_flops_when_asked(tiny_model):
    flags = f"--model {tiny_model} --mode benchmark --max-samples 3 --batch-size 1"
    flags += " --max-input-tokens 100 --max-new-tokens 1"
    weights = 2 * (4 * 64 * 64 + 3 * 64 * 128)
    counted = launch_example(IMAGE, "inference", f"{flags} --flops --flops-every-n-steps 2", 1)
    attention = 2 * (4 * 100 * 100 * 64)
    expected = 2 * 100 * weights + attention + 2 * 64 * VOCABULARY
    assert counted.flops == pytest.approx([expected] * 3, rel=0.01)
    estimated = launch_example(IMAGE, "inference", flags, 1, "estimated")
    assert estimated.flops == pytest.approx(
        [2 * 100 * (weights + 2 * 64 * VOCABULARY)] * 3, rel=0.01
    )


def test_zero_learns_alike_at_each_stage():
    flags = "--model debug --seq-len 32 --batch-size 4 --lr 5e-3 --train-iters 50"
    losses = []
    for stage in (1, 2, 3):
        results = launch_example(IMAGE, "deepspeed", f"{flags} --stage {stage}", outdir=f"{stage}")
        config = json.loads((results.folder / "deepspeed_config.json").read_text())
        assert config["zero_optimization"]["stage"] == stage
        losses.append(results.result["held_out_loss"])
    assert losses[0] < 3.0 and losses == pytest.approx([losses[0]] * 3, abs=0.02)


def test_the_benchmark_runs_the_hugging_face_examples(tiny_model):
    flags = ["--run", "hf,hf_trainer", "--hf-model", tiny_model, "--outdir", "out"]
    ezpz("benchmark", "--image", IMAGE, "-np", 2, *flags, timeout=600)
    assert len(re.findall(r"\[ok\].* \| 20 \| 5\.", Path("out/report.md").read_text())) == 2


@pytest.mark.parametrize(
    ("command", "per_node"),
    [
        ("python3 with_accelerate.py", 1),
        ("python3 with_trainer.py", 2),
        ("accelerate launch --cpu with_accelerate.py", 2),
        ("accelerate launch with_trainer.py", 1),
    ],
)
def test_scripts_without_ezpz_train_on_two_nodes(job, command, per_node):
    script = Path(shutil.copy(PROJECT / command.split()[-1], "."))
    assert not re.search(r"(import|from) ezpz", script.read_text())
    line = [EZPZ, "launch", "--image", IMAGE, "-ppn", per_node, *command.split()]
    output = run(*job("slurm"), *line, timeout=600).stdout
    # A node's workers share one stream, so one's line can start before another's has ended.
    report = r"rank (\d) of (\d) on (\w+): loss (\S+), weights (-?[\d.]+)"
    ranks = sorted(re.findall(report, output))
    print(output)
    size = 2 * per_node
    places = [(str(rank), str(size), f"n{rank // per_node + 1}") for rank in range(size)]
    assert [rank[:3] for rank in ranks] == places
    assert all(float(rank[3]) < math.log(32) / 4 for rank in ranks)
    assert len({rank[4] for rank in ranks}) == 1


def test_the_last_line_names_the_error_of_accelerates_worker(job):
    Path("train.py").write_text("raise ValueError('bad')")
    line = [EZPZ, "launch", "--image", IMAGE, "-ppn", 1, "accelerate", "launch", "--cpu"]
    last = run(*job("slurm"), *line, "train.py", status=1).stderr.splitlines()[-1]
    assert last.endswith("exited with 1: ValueError: bad")


@pytest.mark.parametrize("in_script", [False, True])
def test_accelerate_with_a_configuration_for_one_machine_makes_one_world(job, in_script):
    shutil.copy(PROJECT / "with_accelerate.py", ".")
    Path("one.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmachine_rank: 0\n"
        "num_machines: 1\nnum_processes: 1\nrdzv_backend: static\nsame_network: true\n"
        "use_cpu: true\n"
    )
    command = "accelerate launch --config_file one.yaml with_accelerate.py"
    Path("run.sh").write_text(command)
    words = ["bash", "run.sh"] if in_script else command.split()
    output = run(*job("slurm"), EZPZ, "launch", "--image", IMAGE, *words, timeout=600).stdout
    ranks = sorted(re.findall(r"rank (\d) of (\d) on \w+: loss \S+, weights (-?[\d.]+)", output))
    assert ranks == [(rank, "2", ranks[0][2]) for rank in "01"]
