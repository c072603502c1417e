import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import xarray as xr
from ranks import on_ranks
from support import ezpz as cli, heavy, need, run, wait_for

import ezpz
from ezpz.history.results import find_metrics_file, rebuild_report


def logged(path, key="loss"):
    records = map(json.loads, Path(path).read_text().splitlines())
    return [record["metrics"][key] for record in records if key in record["metrics"]]


def train(steps, value, by_argument=True, **options):
    history = ezpz.History(**options)
    for step in steps:
        if by_argument:
            history.update({"loss": value + step}, step=step)
        else:
            history.update({"epoch": step // 3, "iter": step % 3, "loss": value + step})
    return history


@pytest.mark.parametrize("by_argument", [True, False])
@pytest.mark.parametrize("place", [{"jsonl_path": "out/metrics.jsonl"}, {"outdir": "out"}])
def test_a_resumed_run_continues_without_duplicates(place, by_argument):
    train(range(6), 0, by_argument, **place)
    (journal,) = Path("out").glob("*.jsonl")
    with journal.open("a") as file:
        file.write('{"format": 1, "timest')
    resumed = train(range(4, 8), 100, by_argument, **place)

    expected = [0, 1, 2, 3, 104, 105, 106, 107]
    assert list(Path("out").glob("*.jsonl")) == [journal] and logged(journal) == expected
    assert resumed.get_dataset()["loss"].values.tolist() == expected
    assert Path(f"{journal}.superseded").read_text().count('"loss"') == 2


def test_a_run_resumes_after_finalize_moved_its_journal():
    train(range(3), 0, jsonl_path="live.jsonl").finalize("first", plot=False)
    assert not Path("live.jsonl").exists()
    train(range(2, 4), 100, jsonl_path="live.jsonl").finalize("second", plot=False)
    assert logged("first/live.jsonl") == [0, 1, 2]
    assert logged("second/live.jsonl") == [0, 1, 102, 103]


def test_an_evaluation_at_the_start_supersedes_no_training():
    train(range(4), 0, jsonl_path="m.jsonl")
    resumed = ezpz.History(jsonl_path="m.jsonl")
    resumed.update({"accuracy": 0.5}, step=0)
    resumed.update({"loss": 103}, step=3)
    assert logged("m.jsonl") == resumed.history["loss"] == [0, 1, 2, 103]
    assert resumed.history["accuracy"] == [0.5]


def test_a_fresh_run_leaves_an_earlier_one_alone():
    for value in (0, 100):
        train(range(2), value, outdir="out")
    assert sorted(map(logged, Path("out").iterdir())) == [[0, 1], [100, 101]]


def test_overwrite():
    train(range(3), 0, jsonl_path="m.jsonl")
    train([5], 0, jsonl_path="m.jsonl", jsonl_overwrite=True)
    assert logged("m.jsonl") == [5]


@pytest.mark.slow
def test_report_rebuilds_everything_after_kill_9():
    code = """
import os, ezpz
history = ezpz.History()
for step in range(50):
    history.update({"loss": 1 / (step + 1), "v": [step, 0], "phase": "a"}, step=step)
os.kill(os.getpid(), 9)"""
    run(sys.executable, "-c", code, status=-9)
    cli("report", "outputs")
    (folder,) = Path("outputs/history").iterdir()
    with xr.open_dataset(folder / "dataset_dataset.h5") as dataset:
        assert dataset["loss"].values.tolist() == [1 / (step + 1) for step in range(50)]
        assert dataset["v"].shape == (2, 50)
    assert (folder / "assets/loss.png").exists() and "## loss" in (folder / "report.md").read_text()


def test_report_reads_format_1_and_the_originals_files(capsys):
    Path("m.jsonl").write_text(
        '{"format": 1, "timestamp": 1.0, "rank": 0, "step": 0, "metrics": {"a": 1, "a/max": 2.0}, '
        '"aggregated": {"a/max": 2.0}}\r\n\n'
        '{"timestamp": 2.0, "rank": 1, "metrics": {"a": 9}}\n'
        '{"timestamp": 2.0, "rank": 0, "metrics": {"a": NaN}}\n{"timest'
    )
    rebuild_report(Path(), None, warmup=0, plot=False)
    assert "Line 5" in capsys.readouterr().out
    with xr.open_dataset("dataset_dataset.h5") as dataset:
        assert dataset["a"].fillna(-1).values.tolist() == [1, -1] and dataset["a_max"][0] == 2


def test_report_refuses_what_is_ambiguous_or_absent():
    with pytest.raises(ezpz.EzpzError, match="does not exist"):
        find_metrics_file(Path("lost"))
    with pytest.raises(ezpz.EzpzError, match="has no metrics"):
        find_metrics_file(Path())
    for name in ("a", "b"):
        train([0], 0, jsonl_path=f"runs/{name}/m.jsonl")
    with pytest.raises(ezpz.EzpzError, match="metrics of 2 runs"):
        find_metrics_file(Path("runs"))


@pytest.mark.parametrize(
    "prelude", [{"parameters": 5}, {"eval/loss": 1, "dt": 1, "iter": 0}, {"load": 1, "iter": 2}]
)
def test_other_updates_may_come_before_the_resumed_steps(prelude):
    for steps in (range(4), range(2, 5)):
        history = ezpz.History(outdir="out")
        history.update(prelude)
        for step in steps:
            history.update({"train/loss": step, "dt": 1, "epoch": 0, "global_step": step})
        history.finalize(f"from{steps.start}", plot=False)
    assert history.history["train/loss"] == [0, 1, 2, 3, 4]


def test_two_histories_of_one_run_share_a_file():
    first, second = ezpz.History(jsonl_path="m.jsonl"), ezpz.History(jsonl_path="m.jsonl")
    for step in range(3):
        first.update({"loss": 1}, step=step)
        second.update({"loss": 2}, step=step)
    assert logged("m.jsonl") == [1, 2] * 3


def test_two_histories_that_share_a_file_both_resume():
    for steps in (range(6), range(3, 7)):
        first, second = ezpz.History(jsonl_path="m.jsonl"), ezpz.History(jsonl_path="m.jsonl")
        for step in steps:
            first.update({"loss": step}, step=step)
            second.update({"accuracy": step}, step=step)
        del first, second
    assert logged("m.jsonl") == logged("m.jsonl", "accuracy") == list(range(7))


def test_a_measurement_named_like_a_counter_places_no_row():
    for steps in (range(6), range(3, 7)):
        history = ezpz.History(jsonl_path="m.jsonl")
        for step in steps:
            history.update({"step": step, "loss": step, "loss/epoch": 1 / (step + 1)})
        del history
    assert logged("m.jsonl") == list(range(7))


def test_a_new_run_inherits_no_evaluation():
    earlier = train(range(9), 0, jsonl_path="m.jsonl")
    earlier.update({"accuracy": 0.9}, step=8)
    del earlier
    assert train(range(2), 100, jsonl_path="m.jsonl").history == {"loss": [100, 101]}
    assert logged("m.jsonl.superseded", "accuracy") == [0.9]


@pytest.mark.parametrize("updates", [2, 20])
def test_another_runs_rows_are_set_aside_though_nothing_counts_the_steps(updates):
    for name, loss in (("first", 1), ("second", 2)):
        os.environ["EZPZ_RUN_ID"] = name
        history = ezpz.History(jsonl_path="m.jsonl")
        for _ in range(updates):
            history.update({"loss": loss})
        history.finalize(".", plot=False, save=False)
    assert logged("m.jsonl") == history.history["loss"] == [2] * updates
    assert logged("m.jsonl.superseded") == [1] * updates


@pytest.mark.parametrize("place", [{"jsonl_path": "out/metrics.jsonl"}, {"outdir": "out"}])
def test_an_unrelated_run_that_counts_from_1_inherits_nothing(place):
    train(range(100), 0, **place)
    assert train(range(1, 3), 1000, **place).history["loss"] == [1001, 1002]
    assert sorted(map(logged, Path("out").iterdir())) == [list(range(100)), [1001, 1002]]


def test_a_run_that_ended_after_its_first_epoch_goes_on():
    train([0], 0, outdir="out")
    assert train([1], 0, outdir="out").history["loss"] == [0, 1]


def job(checkpoints, first, value, place):
    model, history = torch.nn.Linear(1, 1), ezpz.History(**place)
    history.update({"parameters": 2})
    optimizer = torch.optim.SGD(model.parameters())
    start = ezpz.load_checkpoint(checkpoints, model, optimizer) or first
    for step in range(start, start + 4):
        history.update({"loss": value + step}, step=step)
        if step == start:
            ezpz.save_checkpoint(checkpoints, model, optimizer, step=step + 1)
    return history.history["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("place", [{"jsonl_path": "out/metrics.jsonl"}, heavy({"outdir": "out"})])
def test_checkpoints_tell_a_resume_from_another_run(place):
    on_ranks(1, job, "first", 0, 0, place)
    assert on_ranks(1, job, "first", 0, 100, place) == [[0, 101, 102, 103, 104]]
    assert on_ranks(1, job, "second", 3, 200, place) == [[203, 204, 205, 206]]
    everything = [loss for file in Path("out").iterdir() for loss in logged(file)]
    assert sorted(everything) == [0, 1, 2, 3, 101, 102, 103, 104, 203, 204, 205, 206]


def two_live_jobs(place):
    job = int(os.environ["RANK"])
    os.environ.update(RANK="0", WORLD_SIZE="1")
    history = ezpz.History(backends="csv", outdir="out", **place)
    for turn, steps in enumerate([range(50), range(10, 30), range(50, 100)]):
        if turn % 2 == job:
            for step in steps:
                history.update({"loss": 1000 * job + step}, step=step)
            Path(f"turn{turn}").touch()
        wait_for(Path(f"turn{turn}").exists)
    history.finalize("out", plot=False)


@pytest.mark.slow
@pytest.mark.parametrize("place", [{"jsonl_path": "out/metrics.jsonl"}, {}])
def test_two_live_jobs_in_one_folder_keep_separate_files(place, capsys):
    on_ranks(2, two_live_jobs, place, env={"LOG_FROM_ALL_RANKS": "1"})
    expected = [list(range(100)), list(range(1010, 1030))]
    journals = [file for file in Path("out").glob("*.jsonl") if not file.is_symlink()]
    assert sorted(map(logged, journals)) == expected
    tables = [file.read_text().split()[1:] for file in Path("out").glob("metrics*.csv")]
    assert sorted([int(row.split(",")[1]) for row in rows] for rows in tables) == expected
    assert len(list(Path("out").rglob("report*.md"))) == 2
    assert "Another job is writing" in capsys.readouterr().out


@pytest.fixture
def small_disk():
    need(os.geteuid() == 0, "root, to mount a small disk")
    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], check=True)
    yield lambda: shutil.disk_usage("disk").used
    subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.slow
def test_a_full_disk_gets_its_space_back_and_is_named(small_disk, capsys):
    train(range(5000), 0, jsonl_path="disk/m.jsonl").update({"accuracy": 1}, step=4999)
    used = small_disk()
    resumed = train([2500], 0, jsonl_path="disk/m.jsonl")
    assert small_disk() == used and len(logged("disk/m.jsonl")) == 5000
    assert "No space left on device" in capsys.readouterr().out
    with pytest.raises(ezpz.EzpzError, match=r"No space left on device.*ezpz report"):
        ezpz.History().finalize("disk", data={"loss": range(100_000)})
    assert small_disk() < used + 20_000
    with pytest.raises(ezpz.EzpzError, match=r"No space left on device.*free some space"):
        ezpz.save_checkpoint("disk/run", torch.nn.Linear(500, 500), step=1)
    assert small_disk() < used + 20_000
    assert resumed.finalize("out", plot=False, save=False)["loss"].count() == 2501


@pytest.mark.slow
def test_a_resume_needs_no_room_for_a_copy_of_the_file(small_disk):
    train(range(5000), 0, jsonl_path="disk/m.jsonl")
    assert small_disk() > 1 << 19
    train([4900], 0, jsonl_path="disk/m.jsonl")
    assert logged("disk/m.jsonl") == list(range(4901))


def go_on(value, end, back_to=None, logs_first=True):
    """Train with a checkpoint every 10 steps, and return the losses of the whole run."""
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
    history = ezpz.History(outdir="out")
    for step in range(ezpz.load_checkpoint("saved", model, optimizer, step=back_to), end):
        if logs_first:
            history.update({"loss": value + step}, step=step)
        if (step + 1) % 10 == 0:
            ezpz.save_checkpoint("saved", model, optimizer, step=step + 1)
        if not logs_first:
            history.update({"loss": value + step}, step=step)
    (journal,) = Path("out").glob("*.jsonl")
    assert logged(journal) == history.history["loss"]
    return logged(journal)


@pytest.mark.parametrize("logs_first", [True, False])
def test_a_rollback_that_dies_before_it_saves_leaves_the_metrics_as_they_were(logs_first):
    go_on(0, 25, None, logs_first)
    go_on(100, 33, None, logs_first)
    assert go_on(200, 13, 10, logs_first) == [*range(10), 210, 211, 212]
    go_on(300, 12, 10, logs_first)
    past = [*range(20), *range(120, 130)]
    assert go_on(400, 32, None, logs_first) == [*past, 430, 431]
    assert go_on(500, 32, None, logs_first) == [*past, 530, 531]
    assert 212 in logged(next(Path("out").glob("*.superseded")))


@pytest.mark.parametrize("logs_first", [True, False])
def test_a_rollback_that_has_saved_takes_back_no_abandoned_metrics(logs_first):
    go_on(0, 30, None, logs_first)
    go_on(100, 20, 10, logs_first)
    assert go_on(200, 22, None, logs_first) == [*range(10), *range(110, 120), 220, 221]
