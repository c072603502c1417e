"""Files that the first release stored. write_format_1.py made them."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch
import xarray as xr
from ranks import on_ranks

import ezpz
from ezpz.common.errors import EzpzError
from ezpz.history.results import rebuild_report
from ezpz.yeet.sources import ImageSource

STORED = Path(__file__).with_name("format-1")
IMAGE = bytes(range(256)) * 600


def load(stored):
    ezpz.setup_torch()
    model = torch.nn.Linear(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=9, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7)
    step = ezpz.load_checkpoint(stored / "checkpoints", model, optimizer, schedule=schedule)
    return {
        "step": step,
        "weight": model.weight.flatten().tolist(),
        "bias": model.bias.tolist(),
        "momentum": optimizer.state[model.bias]["momentum_buffer"].tolist(),
        "rate": optimizer.param_groups[0]["lr"],
        "schedule": (schedule.step_size, schedule.last_epoch),
        "seed": torch.initial_seed(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "folder"), [(1, "format-1"), (2, "format-1"), (2, "format-2")])
def test_a_sharded_checkpoint_loads_whole(ranks, folder):
    for rank, loaded in enumerate(on_ranks(ranks, load, STORED.with_name(folder))):
        assert loaded == {
            "step": 1,
            "weight": [number - 0.5 for number in range(8)],
            "bias": [-0.5] * 4,
            "momentum": [1] * 4,
            "rate": 0.25,
            "schedule": (1, 1),
            "seed": 100 + rank,
        }


def test_the_metrics_give_the_data_set_that_was_stored_with_them():
    rebuild_report(STORED / "metrics.jsonl", Path("again"), warmup=0, plot=False)
    again = xr.load_dataset("again/dataset_dataset.h5")
    assert again["loss_mean"].values.tolist() == [8.5, 4.5, 2.5]
    stored = xr.load_dataset(STORED / "dataset_dataset.h5")
    for name in stored.data_vars:
        xr.testing.assert_equal(again[name], stored[name])


def test_a_run_continues_the_metrics():
    history = ezpz.History(jsonl_path=shutil.copy(STORED / "metrics.jsonl", "."))
    history.update({"loss": 1.0}, step=3)
    assert history.get_dataset()["loss"].values.tolist() == [8, 4, 2, 1]


def test_the_manifest_vouches_for_each_chunk():
    cache = Path(shutil.copytree(STORED / "manifests", "cache/manifests")).parent
    Path("image").write_bytes(IMAGE[:-1] + b"?")
    source = ImageSource(Path("image"), hashlib.sha256(IMAGE).hexdigest(), cache)
    # Without the manifest, the damage at the end would already fail the first chunk.
    assert IMAGE.startswith(source.get_chunk(0).data)
    assert source.get_chunk(2).digest != hashlib.sha256(source.get_chunk(2).data).digest()
    source.is_suspect = True
    with pytest.raises(EzpzError, match="no longer matches"):
        source.get_chunk(2)
