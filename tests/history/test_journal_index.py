"""A resume from the index gives what parsing every line would. Blocks are small here."""

import json
import math
import random
from pathlib import Path

import pytest
from support import no_file_beyond

import ezpz
from ezpz.common.step_counters import MonotonicStep
from ezpz.history import journal_index, journal_lines

JOURNAL, INDEX = Path("m.jsonl"), Path(".m.jsonl.index")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(journal_index, "BLOCK_BYTES", 2000)


def logged(path, key):
    rows = (json.loads(line)["metrics"] for line in Path(path).read_text().splitlines())
    return [row[key] for row in rows if key in row]


def train(steps, value=0, **place):
    history = ezpz.History(**place or {"jsonl_path": JOURNAL})
    for step in steps:
        history.update({"loss": value + step}, step=step)
        if step % 7 == 0:
            history.update({"eval/accuracy": value + step}, step=step)
    return history


def any_line(rng, n):
    value = rng.choice([rng.random()] * 20 + [math.nan, None, 'a, "b"}\\', [1, 2], [[1], [2]], 3])
    metrics, step = rng.choice(
        [
            ({"loss": value, "λ": value, "step": 3}, n),
            ({"iter": n % 40, "epoch": n // 40, "loss": value, "time/step": rng.random()}, None),
            ({"iter": n % 40, "epoch": n // 40, "loss": value, "more": 1}, None),
            ({"train/epoch": n / 7, "train/step": rng.choice([n] * 9 + [n / 2, math.inf])}, None),
            ({"epoch": rng.choice([n // 9] * 30 + [1e-7, "last"]), "eval/epoch": n}, None),
            ({"note": value}, None),
        ]
    )
    statistics = {"loss/max": 1.0} if "loss" in metrics else {}
    line = journal_lines.encode_metrics_line(
        journal_lines.MetricsUpdate(metrics, statistics, step, 1e9 + n)
    )
    odd = [line[: rng.randrange(len(line) - 2)] + b"\n", line.replace(b'"rank": 0', b'"rank": 1')]
    return rng.choice([line] * 50 + [*odd, line.replace(b": ", b":"), line[:-1] + b"\r\n"])


@pytest.mark.parametrize("seed", range(3))
def test_the_index_says_what_parsing_would(seed, monkeypatch):
    rng, lines = random.Random(seed), []
    for n in range(3000):
        monkeypatch.setenv("EZPZ_RUN_ID", "ab"[n // 2000])
        lines.append(any_line(rng, n))
    JOURNAL.write_bytes(b"".join(lines))
    positions, axis = {}, MonotonicStep(())
    for record in journal_lines.read_metrics_records(JOURNAL):
        if position := journal_lines.training_step_of_record(record):
            for key in journal_lines.metric_series_keys(record["metrics"]):
                positions.setdefault(key, []).append(position)
        if "step" not in record:
            axis.next_x(record["metrics"])

    fresh = journal_index.index_metrics_file(JOURNAL)
    assert journal_index.step_ranges_by_metric(fresh) == {
        k: (min(v), max(v), len(v)) for k, v in positions.items()
    }
    assert journal_index.run_ids_in_metrics_blocks(fresh) == {"a", "b"} and sorted(
        fresh[-1].axis
    ) == sorted(axis.state())
    assert journal_index.index_metrics_file(JOURNAL) == fresh


@pytest.mark.parametrize("has_index", [True, False])
def test_a_resume_parses_few_lines_and_still_has_every_row(has_index, monkeypatch):
    train(range(3000))
    if not has_index:
        INDEX.unlink()
    parsed, decode, inode = [], journal_lines.decode_metrics_line, JOURNAL.stat().st_ino
    monkeypatch.setattr(
        journal_lines, "decode_metrics_line", lambda *args: parsed.append(1) or decode(*args)
    )
    resumed = train(range(2980, 3010), 10_000)
    assert len(parsed) < 400 and JOURNAL.stat().st_ino == inode

    expected = [*range(2980), *range(12_980, 13_010)]
    assert logged(JOURNAL, "loss") == expected
    assert logged(JOURNAL, "eval/accuracy") == expected[::7]
    assert logged("m.jsonl.superseded", "loss") == list(range(2980, 3000))
    datasets = resumed.finalize("out", plot=False)
    assert datasets[""]["loss"].values.tolist() == resumed.history["loss"] == expected
    assert datasets["eval"]["accuracy"].values.tolist() == expected[::7]
    assert not INDEX.exists() and ("out" / INDEX).exists()


@pytest.mark.parametrize("place", [{"jsonl_path": JOURNAL}, {"outdir": "."}])
def test_many_jobs_that_go_back_any_distance(place):
    rng, expected = random.Random(0), []
    for job in range(12):
        start = rng.randrange(max(2, len(expected) - 300), len(expected) + 1) if job else 0
        history = train(steps := range(start, start + rng.randrange(100, 300)), job * 1e4, **place)
        expected[start:] = [job * 1e4 + step for step in steps]
        if job % 4 == 3:
            assert history.history["loss"] == expected
        del history
    (journal,) = Path().glob("*.jsonl")
    assert logged(journal, "loss") == expected and logged(journal, "eval/accuracy") == expected[::7]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: INDEX.write_bytes(INDEX.read_bytes()[:-999]),
        lambda: INDEX.write_bytes(INDEX.read_bytes().replace(b"[29", b"[19")),
        lambda: INDEX.write_bytes(b"[" * 10_000),
        lambda: (INDEX.unlink(), INDEX.mkdir()),
        lambda: JOURNAL.write_bytes(JOURNAL.read_bytes().replace(b'"rank": 0, ', b"", 5)),
    ],
)
def test_an_index_that_does_not_fit_is_not_believed(spoil):
    train(range(400))
    spoil()
    assert train([295], 1000).history["loss"] == [*range(295), 1295]


def test_a_write_in_place_that_is_cut_short_is_taken_back():
    train(range(400))
    before = JOURNAL.read_bytes()
    with no_file_beyond(len(before) - 2000):
        resumed = train([350], 1000)
    assert JOURNAL.read_bytes() == before and not Path("m.jsonl.superseded").exists()
    resumed.update({"loss": 1351}, step=351)
    assert logged(JOURNAL, "loss") == [*range(350), 1350, 1351]
    assert logged(JOURNAL, "eval/accuracy") == [*range(0, 350, 7), 1350]


def test_earlier_rows_outlast_their_file():
    train(range(5))
    resumed = train([3], 100)
    JOURNAL.unlink()
    assert resumed.history["loss"] == [0, 1, 2, 103]


def test_lists_that_were_taken_before_the_resume_get_the_earlier_rows():
    train(range(5))
    lists = (resumed := train([])).history
    resumed.update({"loss": 103}, step=3)
    assert lists["loss"] == [0, 1, 2, 103]


def test_a_format_that_became_text_is_read():
    train(range(3))
    JOURNAL.write_text(JOURNAL.read_text().replace('"format": 1', '"format": "1"'))
    assert train([2], 100).history["loss"] == [0, 1, 102]
