"""The metrics of a resumed run, as earlier releases stored them. write_metrics.py made them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import xarray as xr

import ezpz
from ezpz.history.results import rebuild_report
from ezpz.runs import metrics
from ezpz.runs.compare import CompareOptions, RunMetrics, compare_metrics


@pytest.fixture(params=["a88d832", "97480c2"])
def stored(request):
    return Path(shutil.copytree(Path(__file__).with_name(f"metrics-{request.param}"), "stored"))


def test_they_give_the_data_sets_that_were_stored_with_them(stored):
    rebuild_report(stored, Path("again"), warmup=0, plot=False)
    for group in ("train", "eval"):
        then, now = (xr.load_dataset(f"{x}/{group}_dataset.h5") for x in (stored, "again"))
        xr.testing.assert_equal(now.reset_coords(drop=True), then.reset_coords(drop=True))
    assert "train/loss is nan since step 5" in Path("again/report.md").read_text()


def test_a_third_job_continues_them(stored):
    first_line = json.loads((stored / "metrics.jsonl").read_text().splitlines()[0])
    os.environ["EZPZ_RUN_ID"] = first_line.get("run", "")
    history = ezpz.History(jsonl_path=stored / "metrics.jsonl")
    history.update({"step": 5, "train/loss": 1.0})
    assert history.history["train/loss"] == [10, 9, 8, 17, 16, 1]
    assert (stored / "metrics.jsonl.superseded").read_text().count('"train/loss"') == 4
    history.finalize("out", plot=False)
    assert "| train/loss | 1 |" in Path("out/report.md").read_text()


def test_a_listing_and_a_rerun_read_them(stored):
    file = stored / "metrics.jsonl"
    assert metrics.last_logged_step([str(file)]) == 6
    assert metrics.diverged_metrics(file, None) == [("train/loss", "nan", "step 5")]
    lines = file.read_bytes().splitlines()
    slower = [line.replace(b'"dt": 0.5', b'"dt": 0.7') for line in lines]
    assert compare_metrics(RunMetrics(lines, 0), RunMetrics(slower, 0), CompareOptions()).is_same
    assert not compare_metrics(
        RunMetrics(lines, 0), RunMetrics(slower, 0), CompareOptions(compared=["dt"])
    ).is_same
