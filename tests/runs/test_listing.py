"""`ezpz runs` and `ezpz report A B`, on launches on this machine."""

import json
import os
import shutil
import signal
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from forked import ezpz, refusal
from support import EZPZ, ROOT, started, written

from ezpz import EzpzError, History
from ezpz.common import text
from ezpz.history.figures import moving_average
from ezpz.runs.listing import RunSummary, all_runs
from ezpz.runs.rerun import find_record_to_rerun
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import Store

WAITS = "trap 'exit 0' USR1; echo >up; echo 1 >up; while :; do sleep 0.1; done"
FACTS = {"scheduler": "slurm", "command": ["true"], "directory": "/"}


def listed():
    return json.loads(ezpz("runs", "--json").stdout)


def test_states_and_a_record_of_format_1():
    assert "No runs yet" in ezpz("runs").stdout
    ezpz("launch", "false", status=1)
    shutil.copy(ROOT / "tests/runs/record-format-1.json", Store().runs / "0.json")
    (Store().runs / "damaged.json").write_text("{")
    old, failed = listed()
    assert (old["state"], failed["state"]) == ("finished", "failed") and listed() == [old, failed]
    assert "exited with 1" in ezpz("runs", "show", failed["id"][:5]).stdout
    assert len(ezpz("runs").stdout.splitlines()) == 3
    assert "there is no run nonesuch" in refusal("runs", "logs", "nonesuch")


@pytest.mark.parametrize(
    ("number", "state"),
    [(signal.SIGUSR1, "cut short"), (signal.SIGKILL, "killed"), (0, "cut short")],
)
def test_a_run_that_is_told_to_end_is_not_finished(number, state):
    with started(EZPZ, "launch", "sh", "-c", WAITS) as process:
        written("up")
        (run,) = listed()
        assert run["state"] == "running"
        if number:
            process.send_signal(number)
        else:
            ezpz("runs", "cancel", run["id"])
        process.wait(30)
    assert listed()[0]["state"] == state
    assert "over already" in ezpz("runs", "cancel", run["id"]).stdout


def test_a_warning_needs_to_know_the_end_of_the_job():
    assert "when this job ends" in refusal("launch", "--warn-before", 5, "true")


def test_smoothing_keeps_a_constant():
    assert moving_average(np.full(5, 3.0), 0.9) == pytest.approx(3)
    assert moving_average(np.array([0.0, 3]), 0.5) == pytest.approx([0, 2])


@pytest.mark.slow
def test_a_comparison_and_a_log_axis():
    for name, lr in (("a", 0.1), ("b$^{", 0.01)):
        history = History(outdir=name, config={"lr": lr, "seed": 1})
        for step in range(20):
            history.update({"loss": lr * 0.3**step, "tflops": 1 / lr}, step=step)
        history.finalize(name, subplots_kwargs={"subplot_kw": {"yscale": "log"}})
    assert "10^{" in next(Path("a").rglob("loss.svg")).read_text()
    ezpz("report", "a", "b$^{", "--log-y", "--smooth", 0.5)
    report = Path("comparison/comparison.md").read_text()
    assert "| 0.1 | 0.01 |" in report and "| tflops | 10 | 100 |" in report
    assert "seed" not in report
    assert "10^{" in Path("comparison/figures/loss.svg").read_text()
    assert b"/Type3" not in Path("comparison/figures/loss.pdf").read_bytes()
    assert "did you mean loss" in refusal("report", "a", "a", "--metric", "los")


def test_two_clusters_jobs_of_one_number_stay_apart():
    record = json.loads((ROOT / "tests/runs/record-format-1.json").read_text())
    Store().runs.mkdir(parents=True)
    for name, hour in (("first", 9), ("second", 15)):
        at = datetime(2026, 12, 25, hour, tzinfo=UTC)
        facts = FACTS | {"submitted": at.timestamp()}
        SubmittedRun.create(name, facts, {}).add_event(queued=record["job"])
        (Store().runs / f"{name}.json").write_text(json.dumps(record | {"started": at.isoformat()}))
    assert [[Path(one.file).stem for one in run.launches] for run in all_runs(os.environ)] == [
        ["first"],
        ["second"],
    ]


def test_a_listing_reads_a_runs_events_once_and_a_job_sees_new_ones(monkeypatch):
    in_job = SubmittedRun.create("abcd", FACTS, {})
    assert not in_job.end_event
    SubmittedRun(in_job.folder).add_event(ended="failed", why="a bug")
    assert in_job.end_event.items() >= {"ended": "failed", "why": "a bug"}.items()
    reads, read_bytes = [], text.read_bytes
    monkeypatch.setattr(text, "read_bytes", lambda *args: reads.append(args) or read_bytes(*args))
    assert [(run.state, run.why) for run in all_runs({})] == [("failed", "a bug")]
    assert reads.count((in_job.folder / "events",)) == 1


def test_the_log_of_a_launch_with_a_log_dir():
    ezpz("launch", "--log-dir", "logs", "echo", "kept")
    assert "] kept\n" in ezpz("runs", "logs").stdout


@pytest.mark.parametrize(
    ("word", "second", "expected"),
    [("7", "a", "first"), ("seco", "b", "second"), ("whole", "a", "second"), ("whole", "b", None)],
)
def test_which_launch_of_a_run_is_rerun(word, second, expected, monkeypatch):
    launches = [
        SimpleNamespace(id=name, file=name, job=job, command=[command])
        for name, job, command in (("first", "7.server", "a"), ("second", "8.server", second))
    ]
    run = RunSummary("whole", "", [], "", "", "pbs", "", ["7.server", "8.server"], launches)
    monkeypatch.setattr("ezpz.runs.listing.all_runs", lambda env: [run])
    if expected:
        assert find_record_to_rerun(Path(word), {}) == Path(expected)
    else:
        with pytest.raises(EzpzError, match="name one of first, second"):
            find_record_to_rerun(Path(word), {})
