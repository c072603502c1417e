"""Made-up secrets are planted wherever people keep them, and looked for in all that ezpz makes."""

import json
import os
import random
import re
import string
import sys
from pathlib import Path

import pytest
from records import commit, record_in_image, write
from support import ezpz, heavy

TRAIN = """
import argparse, json, os, sys, ezpz
parser = argparse.ArgumentParser()
for name in ("max_tokens", "tokenizer", "data", sys.argv[1]):
    parser.add_argument(f"--{name}")
args, rest = parser.parse_known_args()
config = vars(args) | {"overrides": rest, "file": json.load(open("settings.json"))}
config["inherited"] = os.environ["SERVICE_TOKEN"]
history = ezpz.History(config=config, backends="csv,wandb,mlflow", outdir="outputs")
ezpz.get_logger().info("Arguments: %s", args)
history.update({"step": 0, "loss": 1.0})
history.finalize("outputs", plot=False)
"""
OPTIONS = ["hfToken", "hub_token", "api-key", "password", "client_secret", "WANDB_API_KEY"]
VARIABLES = ["GH_PAT", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "MY_TOKEN"]
ADDRESSES = ["https://example.invalid/a?token={}", "s3://me:{}/x@bucket/a", "ftp://me:{}@x@host"]
LINES = {
    "py": ['API_KEY = "{}"', 'login(token="{}")'],
    "yaml": ["password: {}", "url: https://me:{}@example.invalid"],
    "sh": ["export HF_TOKEN={}", "fetch --api-key {}"],
}


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("seed", [0, *map(heavy, range(1, 12))])
def test_no_planted_secret_comes_out(seed, tmp_path):
    dice, planted = random.Random(seed), []

    def secret():
        letters = dice.choices(string.ascii_letters + string.digits, k=dice.randint(12, 40))
        planted.append("".join(letters) + "7q")
        return planted[-1]

    def file(stem):
        suffix = dice.choice(sorted(LINES))
        line = dice.choice([*LINES[suffix], None])
        text = line.format(secret()) if line else f"# {inherited}"
        return {f"{stem}.{suffix}": "\n" * dice.randrange(5) + text + "\n"}

    inherited = secret()
    edited, removed = file("edited"), file("removed")
    commit({"train.py": TRAIN, ".gitignore": "ignored.*\noutputs", **file("tracked"), **removed})
    commit(dict.fromkeys(edited, ""))
    write(edited | dict.fromkeys(removed, "") | file("untracked") | file("ignored"))
    write({"settings.json": json.dumps({"hub": {"token": secret()}, "eos_token": "</s>"})})
    write({".env": f"A={secret()}"})
    sources = set(filter(Path.is_file, Path().iterdir()))

    option = dice.choice(OPTIONS)
    value = dice.choice([[f"--{option}", secret()], [f"--{option}={planted[-1]}"]])
    line = ["--log-dir", "outputs/logs", "-x", f"{dice.choice(VARIABLES)}={secret()}"]
    line += [sys.executable, "train.py", option, *value, f"+wandb.key={secret()}"]
    line += [
        "--data",
        dice.choice(ADDRESSES).format(secret()),
        "--max_tokens=512",
        "--tokenizer=gpt2",
    ]
    os.environ.update(
        SERVICE_TOKEN=inherited,
        MLFLOW_TRACKING_URI=f"http://me:{secret()}@127.0.0.1:1",
        MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
    )
    results = [ezpz("launch", "--dry-run", *line), record_in_image(*line)]
    assert "mlflow tracker is failing" in results[-1].stdout
    export = ["image", "export", "--record", "../run.json", "-o", "../paper.tar", "--with-inputs"]
    results += [ezpz("runs", "--json"), ezpz(*export, status=1)]
    refused = re.findall(r"([\w.]+):\d+ \(", results[-1].stderr)
    assert {name.partition(".")[0] for name in refused} == {
        *("tracked", "edited", "removed", "untracked", "ignored", "settings")
    }
    results.append(ezpz(*export, *(f"--leave-out={name}" for name in refused)))

    made = {f: f.read_bytes() for f in tmp_path.rglob("*") if f.is_file() and ".git" not in f.parts}
    made = {
        file: text for file, text in made.items() if file not in {s.absolute() for s in sources}
    }
    assert {"report.md", "run_info.json", "config.json", "paper.tar"} <= {f.name for f in made}
    assert any(file.suffix == ".wandb" and b"max_tokens" in text for file, text in made.items())
    made |= {number: (one.stdout + one.stderr).encode() for number, one in enumerate(results)}
    assert not [
        (where, one) for where, text in made.items() for one in planted if one.encode() in text
    ]
    config = json.loads(Path("outputs/config.json").read_text())
    assert (config["max_tokens"], config["tokenizer"], config["file"]["eos_token"]) == (
        "512",
        "gpt2",
        "</s>",
    )
