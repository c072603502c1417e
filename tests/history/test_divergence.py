"""A metric that ends in NaN or infinity is shown as such, wherever metrics are summed up."""

import json
import math
import sys
from pathlib import Path

import pytest
import xarray as xr
from support import ezpz as cli

import ezpz
from ezpz.history.comparison import ComparedRun, compare_runs
from ezpz.history.figures import ComparisonStyle
from ezpz.history.results import rebuild_report
from ezpz.runs import metrics

NAN, INF = math.nan, math.inf


def train(folder, losses, **more):
    history = ezpz.History(jsonl_path=f"{folder}/m.jsonl", **more)
    for step, loss in enumerate(losses):
        history.update({"loss": loss}, step=10 * step)
    return history


def overview(report, name="loss"):
    (row,) = (x for x in Path(report).read_text().splitlines() if x.startswith(f"| {name} |"))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def with_statistics(own, mean):
    return {"loss": own, "loss/mean": mean, "loss/max": mean, "loss/min": own, "loss/std": 0.0}


@pytest.mark.parametrize(
    ("losses", "last", "count"),
    [
        ([3, 1, NAN, NAN], "nan since step 20", "4 (2 not finite, first at step 20)"),
        ([3, INF, NAN, None], "nan since step 10", "3 (2 not finite, first at step 10)"),
        ([3, NAN, 1, -INF], "-inf since step 30", "4 (2 not finite, first at step 10)"),
        ([NAN, NAN], "nan since step 0", "2 (2 not finite, first at step 0)"),
        ([[1, 2], [1, NAN]], "nan since step 10", "2 (1 not finite, first at step 10)"),
        ([3, NAN, 1], "1", "3 (1 not finite, first at step 10)"),
        ([3, 1, None], "1", "2"),
        ([[1, 2, 3], [4]], "4", "2"),
    ],
)
def test_the_last_value_is_the_last_that_was_logged(losses, last, count, capsys):
    train("live", losses).finalize("live", plot=False)
    rebuild_report(Path("live"), Path("again"), 0, plot=False)
    stored = xr.load_dataset("live/dataset_dataset.h5")
    ezpz.History().finalize("stored", dataset=stored, plot=False)
    for folder in ("live", "again", "stored"):
        cells = overview(f"{folder}/report.md")
        assert (cells[0], cells[-1]) == (last, count)
        text = Path(folder, "report.md").read_text()
        assert (f"**Diverged:** loss is {last}." in text) == ("since" in last)
    assert ("Diverged: loss is" in capsys.readouterr().out) == ("since" in last)
    listed = [str(one) for one in metrics.diverged_metrics(Path("live/m.jsonl"), None)]
    assert listed == [f"loss is {last}"] * ("since" in last)


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([with_statistics(2.0, 2.5), with_statistics(1.0, NAN)], "nan since iter 1"),
        ([with_statistics(2.0, 2.5), {"loss": NAN}], "nan since iter 1"),
        ([with_statistics(2.0, 2.5), {"loss": 0.5}], "0.5"),
        ([{"loss": 2.0}, {"accuracy": 1.0}], "2"),
    ],
    ids=["on another rank", "after a resume on one rank", "finite on one rank", "a gap"],
)
def test_statistics_and_gaps(rows, last):
    history = ezpz.History(jsonl_path="m.jsonl")
    for step, row in enumerate(rows):
        history.update({"iter": step, **row})
    history.finalize(".", plot=False, save=False)
    assert overview("report.md")[0] == last
    listed = [str(one) for one in metrics.diverged_metrics(Path("m.jsonl"), None)]
    assert listed == [f"loss is {last}"] * ("since" in last)


def test_a_divergence_in_the_warmup_or_in_a_data_set_of_the_users():
    train("a", [3, NAN, NAN, NAN]).finalize("a", warmup=2, plot=False, save=False)
    assert overview("a/report.md")[0] == "nan since step 20 or earlier"
    own = xr.Dataset({"loss": ("draw", [3, NAN])})
    ezpz.History().finalize("b", dataset=own, plot=False, save=False)
    assert overview("b/report.md")[0] == "nan since update 1"


def test_two_keys_that_differ_by_the_groups_prefix_both_stay():
    history = ezpz.History()
    history.update({"train/loss": NAN, "loss": 1.0})
    history.update({"eval/loss": 2.0})
    history.finalize("out", plot=False, save=False)
    assert list(history.groups["train"]) == ["train/loss", "loss"]
    assert "is nan since update 0" in Path("out/report.md").read_text()


def test_a_comparison_shows_it_and_the_steps_of_runs_that_end_apart():
    runs = {"good": [3, 2, 1.5, 1.2], "bad": [3, 1, NAN, NAN], "never": [NAN] * 4, "short": [1]}
    sources = {name: ComparedRun(name, train(name, runs[name])._journal.path, {}) for name in runs}
    report = compare_runs([sources[n] for n in ("good", "bad", "never")], Path("c"), 0, None, ())
    assert overview(report) == ["1.2", "nan since step 20", "nan since step 0"]
    assert "**Diverged, bad:** loss is nan since step 20." in report.read_text()
    report = compare_runs([sources["good"], sources["short"]], Path("c"), 0, None, ())
    assert overview(report) == ["1.2 at step 30", "1 at step 0"]


@pytest.mark.slow
def test_plots_and_tables_show_it():
    train("bad", [3, 1, NAN, NAN], backends="csv").finalize("bad")
    train("never", [NAN]).finalize("never")
    for file in ("mplot/svgs/loss.svg", "tplot/loss.txt"):
        assert "nan since step 20" in Path("bad/plots", file).read_text()
        assert "nan since step 0" in Path("never/plots", file).read_text()
    for file in ("metrics.csv", "training_history.csv"):
        assert Path("bad", file).read_text().split()[-2:] == ["20,nan", "30,nan"]
    sources = [ComparedRun(name, Path(name, "m.jsonl"), {}) for name in ("bad", "never")]
    compare_runs(sources, Path("c"), 0, ComparisonStyle(log_y=True, smoothing=0.5), ())
    assert "bad (nan since step 20)" in Path("c/figures/loss.svg").read_text()


def test_a_listing_looks_back_for_the_step_but_only_so_far(monkeypatch):
    train("a", [1.0] * 3 + [NAN] * 100)
    monkeypatch.setattr(metrics, "_TAIL_BYTES", 500)
    (found,) = metrics.diverged_metrics(Path("a/m.jsonl"), None)
    assert found.since == "step 30"
    monkeypatch.setattr(metrics, "_LONGEST_TAIL_BYTES", 1000)
    (found,) = metrics.diverged_metrics(Path("a/m.jsonl"), None)
    assert found.since.endswith("0 or earlier")


@pytest.mark.slow
def test_ezpz_runs_shows_it_though_the_file_is_overwritten_later():
    code = """
import ezpz
history = ezpz.History(jsonl_path="m.jsonl")
for step, loss in enumerate("3 1 nan nan".split()):
    history.update({"loss": float(loss)}, step=step)"""
    cli("launch", sys.executable, "-c", code)
    Path("m.jsonl").write_text("")
    assert "finished, diverged at step 2" in cli("runs").stdout
    assert "diverged   loss is nan since step 2" in cli("runs", "show").stdout
    facts = json.loads(cli("runs", "show", "--json").stdout)
    assert facts["diverged"] == [{"metric": "loss", "value": "nan", "since": "step 2"}]
