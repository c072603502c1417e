"""How a rerun's metrics are compared with the record's."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from support import ezpz, refusal

from ezpz import History, StopWatch, compute_mfu
from ezpz.runs.compare import CompareOptions, RunMetrics, compare_metrics

TRAIN = """
import ezpz, time
history = ezpz.History(jsonl_path="metrics.jsonl")
for step, row in enumerate(open("rows.txt")):
    history.update({"step": step, "loss": float(row), "dt": time.perf_counter()})
"""


def lines(losses, at=10, first=0, **more):
    rows = ({"step": first + n, "loss": loss, **more} for n, loss in enumerate(losses))
    return [json.dumps({"timestamp": at, "metrics": row}).encode() for row in rows]


def verdict(new, rtol=0, ignored=(), old=(1, 0.5, math.nan)):
    recorded = RunMetrics(lines(old, at=1, **{"train/dtf": 1, "mfu": 1}), 0)
    return compare_metrics(recorded, RunMetrics(new, 5), CompareOptions(rtol, ignored))


def test_timings_are_left_out_and_a_line_that_was_copied_does_no_harm():
    new = lines([1.0, 0.5, math.nan], tokens_per_second=3)
    assert verdict([*new[:2], *new]) == (
        True,
        [
            "Identical, in 3 updates: loss.",
            "Both runs diverged, and end in NaN or infinity: loss.",
            "Not compared, as the usual names of timings or memory (--compare NAME compares one): "
            "train/dtf, mfu, tokens_per_second.",
            "Verdict: identical.",
        ],
    )


def test_the_first_difference_and_the_tolerance():
    new = lines([1, 0.5005, math.nan])
    is_same, said = verdict(new)
    assert not is_same and said[0].startswith(
        "loss first differs at step 1: was 0.5, is 0.5005, by 0.001"
    )
    assert verdict(new, rtol=0.002).lines[-1] == "Verdict: the same within 0.002."
    assert not verdict(lines([1, 0.5, 7]), rtol=1e9).is_same
    assert not verdict(lines([[1, 3]]), old=[[1, 2]]).is_same


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (lines([1, 0.5]), "1 values only in the record"),
        (lines([1, 0.5, math.nan, 0]), "1 only in the rerun"),
        (lines([1, 0.5], at=1) + lines([math.nan], first=2), "2 values only in the record"),
        (lines([1, 0.5, math.nan], at=1), "none of the record's steps"),
        (lines([1, 0.5, math.nan], accuracy=1), "accuracy has 0 values only in the record"),
    ],
)
def test_steps_that_were_not_run_again_prove_nothing(new, words):
    is_same, said = verdict(new)
    assert not is_same and words in " ".join(said)


RESULTS = """survival_time ms_marco_mrr memory_recall eta speed latency duration hours fps_loss
loss/batch acc/epoch ms_ssim dtw reaction_time error/dt time runtime throughput mem gb"""
TIMINGS = "dt train/dtb step_time tokens/s eval_runtime train_samples_per_second mem_alloc mfu/max"


def compared(old, new, **criteria):
    return compare_metrics(
        RunMetrics(lines([1], **old), 0),
        RunMetrics(lines([1], **new), 0),
        CompareOptions(**criteria),
    )


@pytest.mark.parametrize("name", RESULTS.split())
def test_a_word_in_a_name_makes_no_timing(name):
    is_same, said = compared({name: 1.5}, {name: 2.5})
    assert not is_same and said[0].startswith(f"{name} first differs")


@pytest.mark.parametrize("name", TIMINGS.split())
def test_the_usual_timings_are_named_and_can_be_compared(name):
    is_same, said = compared({name: 1.5}, {name: 2.5})
    assert is_same and name.removesuffix("/max") in said[1]
    assert not compared({name: 1.5}, {name: 2.5}, compared=[name], ignored=[name]).is_same


def recorded(row, **options):
    history = History(jsonl_path="m.jsonl", jsonl_overwrite=True, **options)
    history.update({"loss": 1.0, **row}, step=0)
    return RunMetrics(Path("m.jsonl").read_bytes().splitlines(), 0)


def test_what_ezpz_measured_or_was_told_is_a_timing_under_any_name():
    def side(number, dt=1.0):
        with StopWatch("a block", log_output=False) as watch:
            pass
        row = {"a": watch.elapsed, "b": {"c": compute_mfu(number, 1, peak_flops=9)}}
        return recorded({**row, "io/read": number, "dt": dt}, timings=["io/*"])

    is_same, said = compare_metrics(side(1), side(2), CompareOptions())
    assert is_same and said[1] == "Not compared, as timings or memory: a, b/c, io/read."
    assert not compare_metrics(side(1), side(2, dt=2.0), CompareOptions()).is_same
    assert not compare_metrics(side(1), side(2), CompareOptions(compared=["b/c"])).is_same


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<wandb.Image object at 0x7f01>", "<wandb.Image object at 0x7f02>"),
        ("<Model at 0x1> says yes", "<Model at 0x1> says no"),
        (torch.tensor(1 + 0.1j), torch.tensor(1.00001 + 0.1j)),
        ([torch.ones(2), torch.ones(1)], [torch.ones(2), torch.ones(1) + 1e-6]),
        (10**400, 10**400 + 1),
    ],
    ids=["object", "text with an object", "complex", "ragged", "huge"],
)
def test_values_that_are_no_plain_numbers_hide_no_difference(old, new):
    sides = recorded({"x": old}), recorded({"x": new})
    assert not compare_metrics(*sides, CompareOptions()).is_same
    assert compare_metrics(*sides, CompareOptions(ignored=["x"])).is_same


def with_row(metrics):
    return RunMetrics([*lines([1]), json.dumps({"metrics": metrics}).encode()], 0)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (with_row({"stop/epoch": 7}), with_row({"stop/epoch": 9}), "different"),
        (with_row({"epoch": 7}), RunMetrics(lines([1]), 0), "different"),
        (
            RunMetrics(lines([1]), 0, status=0),
            RunMetrics(lines([1]), 0, status=1),
            "in the exit status",
        ),
        (RunMetrics(lines([1]), 0), RunMetrics([*lines([1]), b'{"timest'], 0), "incomplete"),
        (RunMetrics([*lines([1]), b"\0\0"], 0), RunMetrics(lines([1]), 0), "incomplete"),
    ],
)
def test_other_ways_to_differ(old, new, words):
    is_same, said = compare_metrics(old, new, CompareOptions())
    assert not is_same and words in said[-1]


def test_a_metric_to_compare_must_be_there():
    is_same, said = compared({}, {}, compared=["accuracy"])
    assert not is_same and "Neither run logged accuracy" in said[1]


def test_steps_from_before_the_recorded_launch_need_not_be_run_again_but_must_agree():
    def is_same(new):
        resumed = RunMetrics(lines([3, 2], at=1) + lines([1], at=3, first=2), 2)
        return compare_metrics(resumed, RunMetrics(new, 5), CompareOptions()).is_same

    assert is_same(lines([1], first=2)) and is_same(lines([3, 2, 1]))
    assert is_same(lines([3, 2], at=4) + lines([1], first=2))
    assert not is_same(lines([3, 7, 1]))
    assert not is_same(lines([3, 7], at=4) + lines([1], first=2))


def test_timings_alone_prove_nothing():
    is_same, said = verdict(lines([1, 0.5, math.nan]), ignored=["lo*"])
    assert not is_same and "nothing was compared" in said[-1]
    assert "Not compared, as --ignore asks: loss." in said


@pytest.mark.slow
def test_a_rerun_ends_with_its_verdict_though_it_overwrites_the_metrics():
    Path("train.py").write_text(TRAIN)
    Path("rows.txt").write_text("3\n2\n1\n")
    ezpz("launch", "--record", "run.json", sys.executable, "train.py")
    Path("rows.txt").write_text("3\n2.5\n1\n")
    said = ezpz("rerun", "run.json", "--check", status=1).stderr
    assert "rows.txt has changed" in said and "loss first differs at step 1" in said
    assert ezpz("rerun", "run.json").stderr.endswith("different, in 1 of 1 metrics.\n")
    Path("rows.txt").write_text("3\n2\n1\n")
    assert ezpz("rerun", "run.json", "--check").stderr.endswith("Verdict: identical.\n")
    said = ezpz("rerun", "run.json", "--check", "--compare", "dt", status=1).stderr
    assert "dt first differs at step 0" in said


def test_with_no_metrics_a_check_fails():
    ezpz("launch", "--record", "run.json", "true")
    assert "nothing was compared" in ezpz("rerun", "run.json", "--check", status=1).stderr
    assert "no tolerance" in refusal("rerun", "run.json", "--rtol", "nan", status=2)


@pytest.mark.slow
def test_a_run_is_rerun_by_the_start_of_its_id(project):
    Path("train.py").write_text(TRAIN)
    Path("rows.txt").write_text("1\n0.5\n")
    ezpz("launch", "--record", "../run.json", sys.executable, "train.py")
    name = json.loads(Path("../run.json").read_text())["id"]
    assert "identical" in ezpz("rerun", name[:6], "--check").stderr
    assert "there is no file or run zzzz; `ezpz runs`" in refusal("rerun", "zzzz")


def test_a_comparison_holds_few_rows_at_a_time():
    ahead = []

    def side(sign):
        for line in lines(range(100)):
            ahead.append(sign + (ahead[-1] if ahead else 0))
            yield line

    assert compare_metrics(
        RunMetrics(side(1), 0), RunMetrics(side(-1), 0), CompareOptions()
    ).is_same
    assert max(map(abs, ahead)) == 1
