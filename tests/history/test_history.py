import json
import math
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from markdown_it import MarkdownIt
from numpy.testing import assert_array_equal
from torch.utils._pytree import tree_map_only

import ezpz

NAN = math.nan


def test_the_summary_line():
    metrics = {"iter": 0, "loss": 1.0, "loss/std": 0.05, "lr": 1e-3, "lr/std": 1, "dt": 0.5}
    metrics |= {"dt/std": 0.0012, "n": 3, "n/std": 0.0, "mem_alloc": 1.2, "mem_peak_alloc": 2.4}
    assert ezpz.format_compact_summary(metrics) == (
        "iter=0    loss=1.000000(±0.050) lr=0.001000 dt=0.500000(±1.2e-3) n=3 "
        "memory=1.20/2.40GiB (cur/peak)"
    )
    history = ezpz.History()
    assert history.update({"epoch": 1, "loss": 0.25}, precision=2) == "epoch=1 loss=0.25"
    assert history.update({"loss": 0.25}, summarize=False) == ""


def mixed_history():
    history = ezpz.History()
    vector = torch.tensor([1.0, 2.0], requires_grad=True)
    history.update({"loss": vector[0] * 2, "n": np.int32(1), "v": vector, "phase": "warm"}, step=10)
    vector.data += 1
    history.update({"n": 2, "v": [1, 2, 3], "ok": True, "none": None, "huge": 2**60 + 1}, step=20)
    half = torch.tensor([0.5], dtype=torch.bfloat16)
    history.update({"loss": half, "n": 3, "phase": 7, "grid": np.eye(2), "bad": math.inf}, step=30)
    return history


def test_values_of_every_kind_and_keys_that_come_and_go():
    history = mixed_history()
    assert history.history == {
        "loss": [2.0, 0.5],
        "n": [1, 2, 3],
        "v": [[1, 2], [1, 2, 3]],
        "phase": ["warm", 7],
        "ok": [True],
        "none": [None],
        "huge": [2**60 + 1],
        "grid": [[[1, 0], [0, 1]]],
        "bad": [math.inf],
    }
    dataset = history.get_dataset()
    assert_array_equal(dataset["loss"], [2, NAN, 0.5])
    assert_array_equal(dataset["v"], [[1, 1, NAN], [2, 2, NAN], [NAN, 3, NAN]])
    assert dataset["v"].dims == ("chain", "draw") and dataset["n"].dtype == np.int64
    assert dataset["phase"].values.tolist() == ["warm", "", "7"]
    assert dataset["step"].values.tolist() == [10, 20, 30]

    losses = history.data["loss"]
    history.update({"loss": 0.1})
    assert losses == [2.0, 0.5, 0.1]


def test_many_layouts():
    history = ezpz.History()
    for n in range(300):
        history.update({f"key{n}": n, "all": n})
    assert history.history["all"] == list(range(300)) and history.history["key299"] == [299]


def test_warmup_and_given_data():
    history, data = ezpz.History(), {"a/b": range(10)}
    assert history.get_dataset(data, warmup=3)["a_b"].values.tolist() == list(range(3, 10))
    assert history.get_dataset(data, warmup=0.5).sizes["draw"] == 5


@pytest.mark.slow
def test_finalize_writes_files_that_xarray_and_h5py_open():
    history = mixed_history()
    assert len(list(Path("outputs/history").glob("*/*.jsonl"))) == 1
    dataset = history.finalize("out", env_info={"Data": {"name": "digits"}}, timings={"setup": 2})

    with xr.open_dataset("out/dataset_dataset.h5") as stored:
        xr.testing.assert_equal(stored, dataset)
    with h5py.File("out/dataset_dataset.h5") as file:
        assert_array_equal(file["loss"], [2, NAN, 0.5])
        assert file["loss"].dtype == np.float64
    for name in ("mplot/pngs/loss.png", "mplot/svgs/v.svg", "tplot/loss.txt", "tplot/n_hist.txt"):
        assert Path("out/plots", name).stat().st_size > 200
    report = Path("out/report.md").read_text()
    assert "| loss | 0.5 | 1.25 | 0.75 | 0.5 | 2 | 2 |" in report and "| name | digits |" in report
    assert "![loss](assets/loss.png)" in report and Path("out/assets/loss.png").exists()
    assert json.loads(Path("out/run_info.json").read_text())["Timings"] == {"setup": 2}
    assert not list(Path("outputs/history").iterdir())
    assert len(list(Path("out").glob("????????-??????.jsonl"))) == 1


@pytest.mark.slow
def test_groups_get_a_data_set_each():
    history = ezpz.History()
    for step in range(4):
        history.update({"iter": step, "train/loss": 1 / (step + 1)})
    history.update({"eval/loss": 0.3, "iter": 3})
    assert history.groups["eval"] == {"loss": [0.3], "iter": [3]}
    datasets = history.finalize("out", dataset_fname="run")
    assert {name: d.sizes["draw"] for name, d in datasets.items()} == {"train": 4, "eval": 1}
    for name in ("eval_dataset.h5", "run/report-run.md", "plots/run/mplot/train/pngs/loss.png"):
        assert Path("out", name).exists()


@pytest.mark.slow
def test_users_text_stays_text(tmp_path):
    keys = ["a|b *c* <script>", "$\\bad{$", "x y", "x_y", "..", "draw", "é" * 300, "new\nline"]
    history = ezpz.History()
    for step in range(2):
        history.update({key: step + n for n, key in enumerate(keys)} | {"say": "[a](b) `c` |"})
    dataset = history.finalize("out", dataset_fname="../up", title="$5 ^_^ $")
    assert [dataset[name].attrs["long_name"] for name in dataset.data_vars] == [*keys, "say"]
    assert {path.name for path in tmp_path.iterdir()} <= {"out", "outputs", "logs"}
    assert len(list(Path("out/plots").rglob("*.png"))) == len(keys)

    (report,) = Path("out").rglob("report*.md")
    html = MarkdownIt("commonmark").enable("table").render(report.read_text())
    assert "<td>a|b *c* &lt;script&gt;</td>" in html and "<td>[a](b) `c` |</td>" in html
    assert "<script>" not in html


def test_an_empty_history_can_be_finalized():
    assert not ezpz.History().finalize("out").data_vars
    assert Path("out/report.md").exists()


def test_a_disk_that_fails_costs_only_the_file(capsys):
    history = ezpz.History(jsonl_path="/proc/no/metrics.jsonl")
    for step in range(3):
        history.update({"loss": step})
    assert capsys.readouterr().out.count("metrics stay in memory") == 1
    assert history.finalize("out", plot=False).sizes["draw"] == 3


def test_a_bad_timeout_is_named():
    os.environ["EZPZ_HISTORY_TIMEOUT"] = "10min"
    with pytest.raises(ezpz.EzpzError, match="EZPZ_HISTORY_TIMEOUT='10min'"):
        ezpz.History()


class OnDevice(torch.Tensor):
    """A stand-in for a GPU's tensor. As in ATen, a copy to the host or `item` waits for it."""

    waits = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.values_, (args, kwargs or {}))
        if func is torch.ops.aten._local_scalar_dense.default or "device" in kwargs:
            cls.waits += 1
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def test_an_update_waits_for_the_device_once():
    history = ezpz.History(backends="csv")
    values = [torch.tensor(0.5).bfloat16(), torch.tensor(2**60 + 1), torch.eye(2).T[0]]
    half, count, vector = map(OnDevice, values)
    history.update(
        {"a": half, "b": {"count": count}, "c": vector, "d": [half, half], "e": half > 0}
    )
    assert OnDevice.waits == 1
    expected = {"a": 0.5, "b/count": 2**60 + 1, "c": [1, 0], "d": [0.5, 0.5], "e": True}
    assert history.history == {key: [value] for key, value in expected.items()}


@pytest.mark.slow
def test_the_report_comes_before_a_limited_number_of_plots(monkeypatch, capsys):
    drawn = []

    def draw(curve, *_):
        assert "key1999 |" in Path("out/report.md").read_text()
        drawn.append(curve.label)
        raise ValueError("to be quick")

    monkeypatch.setattr("ezpz.history.figures.save_metric_plot", draw)
    history = ezpz.History()
    history.update({f"train/key{n}": n for n in range(2000)})
    history.update({"eval/loss": 1})
    history.finalize("out", save=False)
    assert len(drawn) == 100 and "loss" in drawn
    assert "Only 100 of 2001 metrics are plotted" in capsys.readouterr().out


def test_without_h5py_any_metric_is_saved(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    history = ezpz.History()
    row = {"λ": 0.5, "_u03bb": 1, "float": 2.0, "tokens ": 2**40, "μ": "ü", "ν": [1, 2], "ξ": [3]}
    history.update(row | {"ok": True}, step=2**33)
    history.finalize("out", plot=False)
    stored = xr.load_dataset("out/dataset_dataset.nc")
    found = {x.long_name: x.values[..., 0].tolist() for x in stored.data_vars.values()}
    assert found == row | {"ok": True} and stored["step"] == 2**33


def test_without_any_netcdf_library_the_error_names_one(monkeypatch):
    for name in ("h5py", "scipy", "netCDF4"):
        monkeypatch.setitem(sys.modules, name, None)
    (history := ezpz.History()).update({"λ": 0.5})
    with pytest.raises(ezpz.EzpzError, match="h5py or h5netcdf is not installed"):
        history.finalize("out", plot=False)


def test_an_update_that_could_not_be_read_back_is_refused():
    history = ezpz.History(jsonl_path="m.jsonl")
    history.update({"v": np.zeros(60_000)})
    with pytest.raises(ezpz.EzpzError, match="too large, as its JSON has over 2,000,000 values"):
        history.update({"v": np.zeros(2_000_000, np.int8)})
    assert len(Path("m.jsonl").read_text().splitlines()) == len(history.get_dataset()["draw"]) == 1
