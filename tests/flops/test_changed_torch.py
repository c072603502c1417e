"""A change in torch costs the count of FLOPs, and never the training."""

import runpy

import pytest
import torch
from torch import nn

import ezpz
from ezpz import torch_private


def changed(*_):
    raise AttributeError("torch has renamed it")


@pytest.fixture(autouse=True)
def nothing_dropped_yet(monkeypatch):
    monkeypatch.setattr(torch_private, "_dropped_metrics", set())


def check_step_is_not_counted(counter_class, capsys):
    layer = nn.Linear(2, 2)
    for _ in range(2):
        with counter_class() as counter:
            layer(torch.ones(2)).sum().backward()
        assert counter.total == 0
    assert layer.bias.grad.tolist() == [2, 2]
    assert capsys.readouterr().out.count("FLOPs cannot be measured") == 1


@pytest.mark.parametrize("lost", ["is_fake_mode_active", "is_recomputing_forward"])
def test_a_step_runs_with_one_warning(lost, monkeypatch, capsys):
    monkeypatch.setattr(torch_private, lost, changed)
    check_step_is_not_counted(ezpz.FlopCounter, capsys)


def test_a_step_runs_without_dispatch_modes(monkeypatch, capsys):
    file = ezpz.flops.counter.__file__
    monkeypatch.delattr(torch_private, "TorchDispatchMode")
    monkeypatch.setitem(torch_private._IMPORTED_AT_FIRST_USE, "TorchDispatchMode", ("gone", "Mode"))
    check_step_is_not_counted(runpy.run_path(file)["FlopCounter"], capsys)


def test_an_estimate_does_without_fake_tensors(monkeypatch):
    monkeypatch.setattr(torch_private, "new_fake_tensor_mode", changed)
    assert ezpz.try_estimate(nn.Linear(2, 3), (1, 2), backward=False) == 12
