"""Each row is written once, through a disk that is full for a while."""

import contextlib
import csv
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support import need, no_file_beyond, run

import ezpz


def logged(path, key="loss"):
    records = map(json.loads, Path(path).read_text().splitlines())
    return [record["metrics"][key] for record in records if key in record["metrics"]]


def train(history, steps, value=0):
    for step in steps:
        history.update({"step": step, "loss": value + step})
        if step % 10 == 0:
            history.update({"step": step, "eval/accuracy": value + step})
    return history


@pytest.fixture
def full_disk():
    """Yield a context in which the tmpfs at `disk` is full."""
    need(os.geteuid() == 0, "root, to mount a small disk")
    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], check=True)

    @contextlib.contextmanager
    def full():
        with contextlib.suppress(OSError):
            Path("disk/filler").write_bytes(bytes(1 << 20))
        yield
        Path("disk/filler").unlink()

    yield full
    subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.parametrize("place", [{"jsonl_path": "disk/m.jsonl"}, {}])
@pytest.mark.parametrize("was_finalized", [False, True])
def test_a_resume_on_a_full_disk(full_disk, place, was_finalized, capsys):
    first = train(ezpz.History(outdir="disk", **place), range(100))
    if was_finalized:
        first.finalize("first", plot=False, save=False)
    del first
    with full_disk():
        resumed = train(ezpz.History(outdir="disk", backends="csv", **place), range(50, 60), 1000)
    train(resumed, range(60, 110), 1000).tracker.finish()

    expected = [*range(50), *range(1050, 1110)]
    (journal,) = Path("disk").glob("*.jsonl")
    assert logged(journal) == resumed.history["loss"] == expected
    assert logged(journal, "eval/accuracy") == expected[::10]
    assert logged(f"{journal}.superseded") == list(range(50, 100))
    rows = csv.DictReader(Path("disk/metrics.csv").read_text().splitlines())
    assert [int(row["loss"]) for row in rows if row["loss"]] == expected[50:]
    assert capsys.readouterr().out.count("metrics stay in memory") == 1


def test_a_disk_that_stays_full_and_a_finalize_elsewhere(full_disk):
    train(ezpz.History(jsonl_path="disk/m.jsonl"), range(100))
    with full_disk():
        resumed = train(ezpz.History(jsonl_path="disk/m.jsonl"), range(50, 60), 1000)
        with pytest.raises(ezpz.EzpzError, match=r"No space.*11 updates are not on disk"):
            resumed.finalize("disk", plot=False)
        datasets = resumed.finalize("out", plot=False, save=False)
    expected = [*range(50), *range(1050, 1060)]
    assert logged("out/m.jsonl") == datasets[""]["loss"].values.tolist() == expected
    train(ezpz.History(jsonl_path="disk/m.jsonl"), [60], 1000)
    assert logged("disk/m.jsonl") == [*expected, 1060]


@pytest.mark.parametrize("seed", range(8))
def test_writes_that_are_cut_at_any_byte(seed, capsys):
    rng, expected = random.Random(seed), []
    place = {"jsonl_path": "out/m.jsonl"} if seed % 2 else {"outdir": "out"}
    for job, steps in enumerate([range(30), range(15, 45), range(25, 50)]):
        history = ezpz.History(**place)
        history.update({"parameters": 1})
        for step in steps[:-1]:
            with no_file_beyond(rng.randrange(9000)):
                train(history, [step], 100 * job)
        train(history, steps[-1:], 100 * job)
        expected[steps.start :] = [100 * job + step for step in steps]
        assert history.history["loss"] == expected
        del history
    (journal,) = Path("out").glob("*.jsonl")
    assert logged(journal) == expected and logged(journal, "eval/accuracy") == expected[::10]
    assert logged(f"{journal}.superseded") == [*range(15, 30), *range(125, 145)]


@pytest.mark.parametrize("has_room_at_last", [True, False])
def test_what_still_waits_at_the_exit_is_not_lost(has_room_at_last):
    code = f"""
import resource, ezpz
history = ezpz.History(jsonl_path="m.jsonl")
resource.setrlimit(resource.RLIMIT_FSIZE, (10, -1))
for step in range(3):
    history.update({{"loss": step}}, step=step)
if {has_room_at_last}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    ezpz.get_logger().info("the end")"""
    output = run(sys.executable, "-c", code).stdout
    if has_room_at_last:
        assert logged("m.jsonl") == [0, 1, 2]
        (log,) = Path("logs").rglob("*.jsonl")
        messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
        assert "metrics stay in memory" in messages[1] and messages[2] == "the end"
    else:
        assert "3 updates could not be written" in output and output.count('"loss"') == 3
