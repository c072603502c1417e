"""How a rerun's metrics are compared with the record's."""

import json
import math
import sys
from pathlib import Path

import pytest
from support import ezpz, refusal

from ezpz.provenance.verdict import Side, judge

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
    return judge(
        Side(lines(old, at=1, **{"train/dtf": 1, "mfu": 1}), 0), Side(new, 5), rtol, ignored
    )


def test_timings_are_left_out_and_a_line_that_was_cut_or_copied_does_no_harm():
    new = lines([1.0, 0.5, math.nan], tokens_per_second=3)
    assert verdict([*new[:2], *new, b'{"timest']) == (
        True,
        [
            "Identical, in 3 updates: loss.",
            "Not compared, as timings, memory, objects or by --ignore: "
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
    assert not is_same and words in said[0]


@pytest.mark.parametrize(
    ("name", "values", "is_compared"),
    [
        *(
            (name, (1.5, 2.5), True)
            for name in ("loss/batch", "acc/epoch", "ms_ssim", "duration_loss", "dtw")
        ),
        ("best/epoch", (1, 2), True),
        *((name, (1.5, 2.5), False) for name in ("tokens/s", "fps", "step_time", "eval_runtime")),
        ("plot", ("<wandb.Image object at 0x7f01>", "<wandb.Image object at 0x7f02>"), False),
    ],
)
def test_which_metrics_count(name, values, is_compared):
    old, new = (Side(lines([1], **{name: value}), 0) for value in values)
    is_same, said = judge(old, new, 0, ())
    assert is_same != is_compared and said[0].startswith(f"{name} first differs") == is_compared


def test_steps_from_before_the_recorded_launch_are_compared_only_if_they_are_run_again():
    resumed = Side(lines([3, 2], at=1) + lines([1], at=3, first=2), 2)
    assert judge(resumed, Side(lines([1], first=2), 5), 0, ()).is_same
    assert judge(resumed, Side(lines([3, 2, 1]), 5), 0, ()).is_same
    assert not judge(resumed, Side(lines([3, 7, 1]), 5), 0, ()).is_same


def test_timings_alone_prove_nothing():
    is_same, (said,) = verdict(lines([1, 0.5, math.nan]), ignored=["lo*"])
    assert not is_same and "nothing was compared" in said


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


def test_with_no_metrics_a_check_fails():
    ezpz("launch", "--record", "run.json", "true")
    assert "nothing was compared" in ezpz("rerun", "run.json", "--check", status=1).stderr
    assert "no tolerance" in refusal("rerun", "run.json", "--rtol", "nan", status=2)
