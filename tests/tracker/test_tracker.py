import csv
import json
import os
import threading
from pathlib import Path

import pytest
import torch

import ezpz


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def missed(folder="."):
    (file,) = Path(folder).rglob("*-missed-*.jsonl")
    return sorted(json.loads(line)["metrics"]["n"] for line in file.read_text().splitlines())


def test_csv_has_the_union_of_keys_and_keeps_text_as_text():
    Path("live").mkdir()
    Path("live/metrics.csv").write_text("earlier run")
    Path("live/config.json").write_text("a model's")
    history = ezpz.History(backends="csv", outdir="live", config={"lr": 0.1, "data": Path("/d")})
    history.update({"loss": torch.tensor(-0.5)}, step=0, commit=False)
    history.update({"note": 'a, "b"\nc'}, step=0)
    history.update({"=cmd()": "=1+1", "loss": 0.25}, step=1)
    history.tracker.log_table("../samples", ["text"], [["@SUM(A1)"]])
    history.finalize("out", plot=False)

    assert rows("out/metrics.csv") == [
        {"step": "0", "loss": "-0.5", "note": 'a, "b"\nc', "'=cmd()": ""},
        {"step": "1", "loss": "0.25", "note": "", "'=cmd()": "'=1+1"},
    ]
    assert [row["loss"] for row in rows("out/training_history.csv")] == ["-0.5", "", "0.25"]
    assert rows("live/_._samples.csv") == [{"text": "'@SUM(A1)"}]
    assert json.loads(Path("live/config.json").read_text()) == {"lr": 0.1, "data": "/d"}
    assert Path("live/metrics_2.csv").read_text() == "earlier run"
    assert Path("live/config_2.json").read_text() == "a model's"


def test_choosing_backends(capsys):
    assert isinstance(ezpz.History().tracker, ezpz.NullTracker)
    assert isinstance(ezpz.setup_tracker(backends="none"), ezpz.NullTracker)
    assert isinstance(ezpz.setup_tracker(backends="csv", rank=1), ezpz.NullTracker)
    os.environ["EZPZ_TRACKER_BACKENDS"] = "CSV, tensorbored"
    tracker = ezpz.History().tracker
    assert isinstance(tracker.get_backend("csv"), ezpz.CSVBackend) and tracker.wandb_run is None
    assert "no tracker named 'tensorbored'" in capsys.readouterr().out
    tracker.finish()


@pytest.mark.parametrize("name", ["wandb", "wnadb"])
def test_what_a_backend_that_cannot_start_misses_is_kept(name, tmp_path):
    os.environ.update(WANDB_MODE="online", HOME=str(tmp_path), WANDB_BASE_URL="http://127.0.0.1:9")
    tracker = ezpz.setup_tracker(backends=name)
    tracker.log({"n": 1})
    tracker.finish()
    assert missed() == [1] and tracker.wandb_run is None
    os.environ["WANDB_MODE"] = "disabled"
    assert isinstance(ezpz.setup_tracker(), ezpz.NullTracker)


def test_a_backend_of_the_users_that_sometimes_raises(capsys):
    class Flaky(ezpz.TrackerBackend):
        def __init__(self, project_name):
            self.seen = [project_name]

        def log(self, metrics, step=None, commit=True):
            if metrics["n"] % 2:
                raise ConnectionError("gone")
            self.seen.append(metrics["n"])

    ezpz.register_backend("flaky", Flaky)
    tracker = ezpz.setup_tracker("project", ["flaky", "csv"])
    for n in range(5):
        tracker.log({"n": n})
    tracker.finish()
    assert tracker.get_backend("flaky").seen == ["project", 0, 2, 4] and missed() == [1, 3]
    assert len(rows("metrics.csv")) == 5
    output = capsys.readouterr().out
    assert output.count("ConnectionError: gone") == 1 and "flaky missed 2 updates" in output


def test_a_backend_that_hangs_holds_up_nothing_and_loses_nothing():
    release = threading.Event()

    class Stuck(ezpz.TrackerBackend):
        def log(self, metrics, step=None, commit=True):
            release.wait()

    os.environ["EZPZ_TRACKER_TIMEOUT"] = "0.2"
    tracker = ezpz.Tracker([Stuck()])
    for n in range(10_100):  # More than the queue holds.
        tracker.log({"n": n})
    tracker.finish()
    release.set()
    assert missed() == list(range(10_100))


def test_only_backends_can_be_registered():
    with pytest.raises(TypeError, match="subclass of TrackerBackend"):
        ezpz.register_backend("mine", dict)


def test_csv_is_seldom_rewritten_for_ever_new_keys_and_is_always_readable(monkeypatch):
    replaced, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: replaced.append(replace(*paths)))
    backend, expected = ezpz.CSVBackend(), []
    for number in range(800):
        row = {"loss": f"a,\n\n{number}", f'λ,"{number}"': str(number)}
        backend.log(row)
        expected.append(row)
        if number % 200 == 50:
            assert [{k: v for k, v in row.items() if v} for row in rows("metrics.csv")] == expected
    backend.finish()
    assert len(replaced) < 20
    assert [{k: v for k, v in row.items() if v} for row in rows("metrics.csv")] == expected
    with Path("metrics.csv").open(newline="") as file:
        assert set(map(len, csv.reader(file))) == {801}
