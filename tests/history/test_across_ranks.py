import csv
import json
import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import on_ranks
from support import heavy

import ezpz

pytestmark = pytest.mark.slow

STATISTICS = {"mean": np.mean, "max": np.max, "min": np.min, "std": np.std}


def metrics_of(rank, step):
    """Keys in another order on each rank, that come and go."""
    rng = np.random.default_rng([rank, step])
    metrics = {"loss": rng.random(), "large": 1e9 + rank, "same": 0.1, "count": rank * step}
    metrics["diverged"] = float("nan") if (rank, step) == (1, 2) else 1.0
    if step % 3 == rank:
        metrics["sometimes"] = rng.random()
    if step in (4, 5) and rank:
        metrics |= {f"layer{n}": rng.random() for n in range(100)}
    return dict(reversed(metrics.items())) if rank == 2 and step % 2 else metrics


def record():
    rank = ezpz.setup_torch()
    history = ezpz.History(jsonl_path="metrics.jsonl")
    lines = [history.update({**metrics_of(rank, step), "note": "text"}) for step in range(8)]
    history.update({} if rank else {"alone": torch.tensor(2.0)})
    return lines[0], history.history


def test_statistics_equal_numpys_whatever_the_keys():
    (summary, first), (_, second), _ = on_ranks(3, record)
    records = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
    for step, record_ in enumerate(records[:8]):
        everyone = [metrics_of(rank, step) for rank in range(3)]
        expected = {
            f"{key}/{name}": function([m[key] for m in everyone if key in m])
            for key in {key for metrics in everyone for key in metrics}
            for name, function in STATISTICS.items()
        }
        assert record_["aggregated"] == pytest.approx(expected, rel=1e-12, abs=1e-15, nan_ok=True)
    assert first["large/std"] == pytest.approx([(2 / 3) ** 0.5] * 8, rel=1e-12)
    assert first["alone/mean"] == [2.0] and "loss/mean" not in second
    assert "large=1000000000.000000(±0.82) same=0.100000 count=0" in summary


def sockets():
    return sum("socket:" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def opens_sockets():
    rank = ezpz.setup_torch()
    ezpz.barrier()
    before, history = sockets(), ezpz.History()
    history.update({"rank": rank, "infinite": math.inf if rank == 3 else 0})
    opened = sockets() - before
    ezpz.barrier()
    return opened, history.history


@pytest.mark.parametrize("ranks", [6, heavy(9)])
def test_no_rank_has_more_than_three_connections(ranks):
    opened, (first, *_) = zip(*on_ranks(ranks, opens_sockets), strict=True)
    assert max(opened) == 3 and first["infinite/mean"] == [math.inf]
    assert first["rank/std"] == pytest.approx([np.std(range(ranks))])


def logs_sharded_values():
    ezpz.setup_torch()
    model = ezpz.wrap_model(torch.nn.Linear(4, 4), dtype="fp32")
    model(torch.ones(4)).sum().backward()
    tracker = ezpz.setup_tracker(backends="csv", config={"weight": model.weight})
    tracker.log({"norm": model.weight.grad.norm(), "nested": {"bias": model.bias.grad}})
    tracker.log_table("norms", ["norm"], [[model.bias.grad.norm()]])
    tracker.watch(model)
    tracker.finish()
    return ezpz.all_reduce(1)


def test_a_tracker_takes_sharded_tensors_from_all_ranks():
    assert on_ranks(2, logs_sharded_values, timeout=30) == [2, 2]
    (logged,), (table,) = (
        csv.DictReader(Path(name).read_text().splitlines()) for name in ("metrics.csv", "norms.csv")
    )
    # The norm of the ranks' norms rounds differently on each kind of CPU.
    assert [float(logged["norm"]), float(table["norm"])] == pytest.approx([4, 2])
    assert json.loads(logged["nested"]) == {"bias": [1, 1, 1, 1]}


def skips(at, how):
    rank = ezpz.setup_torch()
    history, other = ezpz.History(timeout=2), ezpz.History(timeout=2)
    try:
        for step in range(3):
            if (rank, step) != (1, at):
                history.update({"loss": 1.0}, step=step)
            elif how == "goes on":
                continue
            elif how == "elsewhere":
                other.update({"loss": 1.0})
            else:
                return time.sleep(7 if how == "hangs" else 0)
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(
    ("at", "how", "message"),
    [
        heavy(0, "hangs", "rank 1 skipped it: did not call it within 2 s"),
        (2, "hangs", "rank 1 skipped it: did not call it within 2 s"),
        (2, "ends", "rank 1 skipped it: failed or ended first"),
        (1, "goes on", "rank 0 is at step 1 and rank 1 at step 2"),
        (2, "elsewhere", "ranks 0 and 1 are in calls on different History objects"),
    ],
)
def test_a_rank_that_skips_the_call_is_named(at, how, message):
    assert message in on_ranks(2, skips, at, how)[0]


def one_of_many_hangs():
    rank, history = ezpz.setup_torch(), ezpz.History(timeout=2)
    history.update({"loss": 1.0})
    if rank == 4:
        return time.sleep(6)
    with pytest.raises(ezpz.EzpzError) as raised:
        history.update({"loss": 1.0})
    time.sleep(1)  # Rank 0 has the store.
    return str(raised.value)


@pytest.mark.heavy
def test_the_ranks_that_wait_for_a_missing_one_are_not_blamed():
    messages = on_ranks(7, one_of_many_hangs)
    assert all("but rank 4 skipped it" in message for message in messages[:4] + messages[5:])


def finalizes():
    rank, results = ezpz.setup_torch(), []
    ezpz.log_metrics({"shown": float(rank)})
    for everywhere in (True, False):
        history = ezpz.History(backends="csv", outdir=f"trackers{rank}")
        history.update({"loss": float(rank)})
        if everywhere or rank == 0:
            results.append(history.finalize(f"out{rank}", plot=False)["loss"].item())
    return results


def test_only_rank_0_writes_whoever_finalizes(capsys):
    assert on_ranks(2, finalizes) == [[0, 0], [1]]
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "out0", "trackers0"]
    assert capsys.readouterr().out.count("shown=0.000000(±0.50)") == 1


def test_statistics_can_be_turned_off():
    os.environ.update(RANK="1", WORLD_SIZE="2")
    assert ezpz.History().distributed_history
    os.environ["EZPZ_NO_DISTRIBUTED_HISTORY"] = "1"
    history = ezpz.History()
    assert (history.distributed_history, history.update({"a": 1})) == (False, "a=1")
