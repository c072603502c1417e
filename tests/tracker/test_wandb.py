"""Real offline runs, read back from W&B's own transaction log."""

import json
import socket
import struct
import sys
from pathlib import Path

import pytest
from support import run
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.slow

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def records():
    """The log has LevelDB's framing: pieces with a checksum, a length and a type."""
    (file,) = Path().rglob("run-*.wandb")
    data, position, pending = file.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def of_kind(kind):
    return [getattr(record, kind) for record in records() if record.HasField(kind)]


def test_history_joins_a_live_run_and_everything_arrives():
    code = """
import ezpz
assert ezpz.verify_wandb()
run = ezpz.setup_wandb(project_name="my/project", config={"lr": 0.1}, tags=["t"])
history = ezpz.History()
assert history.tracker.wandb_run is run

@ezpz.timeitlogit()
def work(): ...

for step in range(3):
    work()
    with ezpz.StopWatch("block", wbtag="data"):
        pass
    history.update({"loss": 1 / (step + 1)})
history.update({"private": 1}, use_wandb=False)
history.finalize("out")"""
    run(sys.executable, "-c", code)
    logged = [values(history.item) for history in of_kind("history")]
    assert [row["loss"] for row in logged[:3]] == [1, 1 / 2, 1 / 3]
    assert all({"timeit/work", "StopWatch/data/dt"} <= row.keys() for row in logged[:3])
    assert not any("private" in row for row in logged)
    assert any(key.startswith("plots/loss") for key in logged[3])
    assert of_kind("run")[0].project == "my-project"
    assert any(values(c.update).get("config") == {"lr": 0.1} for c in of_kind("config"))
    (artifact,) = of_kind("artifact")
    assert "report.md" in [entry.path for entry in artifact.manifest.contents]


@pytest.mark.parametrize(
    ("env", "reason"),
    [({"WANDB_MODE": "online"}, "no credentials"), ({"WANDB_DISABLED": "true"}, "disabled")],
)
def test_it_stays_off_instead_of_prompting(env, reason, tmp_path):
    code = "import ezpz; assert not ezpz.verify_wandb() and ezpz.setup_wandb('p') is None"
    loopback = {"HOME": tmp_path, "WANDB_BASE_URL": "http://127.0.0.1:9"}
    assert reason in run(sys.executable, "-c", code, env=env | loopback).stdout


def test_a_server_that_never_answers():
    code = """
import ezpz
history = ezpz.History(project_name="p", outdir="out")
for step in range(20):
    history.update({"loss": step})
history.finalize("out", plot=False)"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "EZPZ_TRACKER_TIMEOUT": 2}
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert (
            "wandb missed 20 updates" in run(sys.executable, "-c", code, env=env, timeout=90).stdout
        )


def test_updates_of_one_step_and_steps_that_go_back_all_arrive():
    code = """
import ezpz
history = ezpz.History(project_name="p")
for number, step in enumerate([5, 6, 7, 6, 7, 8]):
    history.update({"train/loss": number}, step=step)
    history.update({"eval/accuracy": -number}, step=step)
settings = history.tracker.wandb_run.settings
print("limits", settings.init_timeout, settings.finish_timeout)
history.finalize("out", plot=False)"""
    output = run(sys.executable, "-c", code, env={"WANDB_INIT_TIMEOUT": 123}).stdout
    assert "limits 123.0 600.0" in output
    logged = [values(history.item) for history in of_kind("history")]
    assert [(row["ezpz/step"], row["train/loss"], -row["eval/accuracy"]) for row in logged] == [
        (step, number, number) for number, step in enumerate([5, 6, 7, 6, 7, 8])
    ]
    assert [row["_step"] for row in logged[:3]] == [5, 6, 7]
    assert ("train/loss", "ezpz/step") in [(m.name, m.step_metric) for m in of_kind("metric")]


def test_a_resumed_run_is_drawn_over_its_step_metric_and_keeps_every_row():
    code = """
import ezpz
history = ezpz.History(project_name="p")
for loss, step in enumerate([40, 40, 50]):
    history.update({"step": step, "loss": loss})
history.tracker.finish()"""
    run(sys.executable, "-c", code)
    logged = [values(history.item) for history in of_kind("history")]
    assert [(row["ezpz/step"], row["loss"]) for row in logged] == [(40, 0), (40, 1), (50, 2)]
    assert ("loss", "ezpz/step") in [(m.name, m.step_metric) for m in of_kind("metric")]
