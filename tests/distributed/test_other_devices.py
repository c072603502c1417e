"""XPU, ROCm and MPS, against stand-ins. Each names the part of torch that it follows."""

import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
from nets import Transformer, loss_on
from ranks import on_ranks
from torch.distributed import device_mesh

import ezpz
from ezpz.distributed import busy_time, process_groups


def stand_in_for_xccl():
    """Real gloo, with XCCL's name and its two refusals.

    oneCCL lacks the average in some algorithms. And DeviceMesh._init_one_process_group splits a
    default group that is bound to a device, which ProcessGroupXCCL does not support.
    """

    def refusing_the_average(real):
        def call(*args, **kwargs):
            assert kwargs.get("op") != dist.ReduceOp.AVG, "average operation is not supported"
            return real(*args, **kwargs)

        return call

    for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            setattr(dist, name, refusing_the_average(getattr(dist, name)))
    new_group, unbound = device_mesh.new_group, process_groups.unbind_default_group_device

    def refusing_to_split(*args, **kwargs):
        assert dist.group.WORLD.bound_device_id is None, "does not support splitting"
        return new_group(*args, **kwargs)

    device_mesh.new_group = refusing_to_split
    dist.group.WORLD.bound_device_id = torch.device("xpu", ezpz.get_rank())
    process_groups.unbind_default_group_device = lambda _: unbound("xpu")
    dist.get_backend = lambda group=None: "xccl"


def gradient_on_xccl(how):
    rank, options = ezpz.setup_torch(seed=0), {}
    model = Transformer()
    stand_in_for_xccl()
    if how == "hybrid":
        names = ("replicate", "shard")
        options["device_mesh"] = ezpz.init_device_mesh_safe("cpu", (2, 2), mesh_dim_names=names)
    model = ezpz.wrap_model(model, dtype="fp32", reshard_after_forward=2, **options)
    loss_on(model, 0, rank, 4).backward()
    return ezpz.grab_tensor(model.blocks[0].up.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("how", [pytest.param("sharded", marks=pytest.mark.heavy), "hybrid"])
def test_on_xpu_gradients_are_the_mean_without_an_average_or_a_split(how):
    torch.manual_seed(0)
    loss_on(model := Transformer(), 0).backward()
    found = torch.from_numpy(on_ranks(4, gradient_on_xccl, how)[3])
    torch.testing.assert_close(found, model.blocks[0].up.weight.grad)


def on_a_mac():
    """torch.mps has `is_available`, and not the `is_initialized` that DeviceMesh asks for."""
    del os.environ["TORCH_DEVICE"]
    torch.mps.is_available = lambda: True
    ezpz.setup_torch()
    device = ezpz.get_torch_device_type()
    return device, ezpz.init_device_mesh_safe(device, (ezpz.get_world_size(),)).device_type


@pytest.mark.slow
def test_several_ranks_on_a_mac_use_the_cpu(capsys):
    assert on_ranks(1, on_a_mac) == [("mps", "cpu")]
    assert on_ranks(2, on_a_mac) == [("cpu", "cpu")] * 2
    assert capsys.readouterr().out.count("cannot share a Mac's GPU") == 1


@pytest.fixture(params=[("cuda", "AMD Instinct MI250X"), ("xpu", "Data Center GPU Max 1550")])
def gpu(request, monkeypatch):
    """What torch.cuda, which is ROCm's too, and torch.xpu have in common."""
    kind, name = request.param
    os.environ["TORCH_DEVICE"] = kind
    stream = types.SimpleNamespace(queued_ms=0, reached_ms=0, name=name)

    class Event:
        def __init__(self, enable_timing=False):
            assert enable_timing

        def record(self):
            self.at = stream.queued_ms

        def query(self):
            return self.at <= stream.reached_ms

        def elapsed_time(self, later):
            assert later.query(), "Both events must be completed"
            return later.at - self.at

    properties = types.SimpleNamespace(name=name, total_memory=1, max_compute_units=448)
    members = {
        "Event": Event,
        "current_device": lambda: 3,
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: False,
        "max_memory_allocated": lambda device: 10 * device.index,
        "max_memory_reserved": lambda device: 20 * device.index,
    }
    for member, value in members.items():
        monkeypatch.setattr(sys.modules[f"torch.{kind}"], member, value, raising=False)
    return stream


def test_memory_and_peaks_are_those_of_this_ranks_gpu(gpu):
    assert (ezpz.get_max_memory_allocated(), ezpz.get_max_memory_reserved(1)) == (30, 20)
    assert ezpz.get_max_memory_allocated("cpu") == 0.0
    assert round(ezpz.get_peak_flops() / 1e12, 1) == (191.5 if "AMD" in gpu.name else 298.2)


def test_time_outside_collectives_is_the_devices_and_is_never_waited_for(gpu):
    busy_time.waiting_for_ranks.begin_interval()
    gpu.queued_ms += 30
    with busy_time.waiting_for_ranks, busy_time.waiting_for_ranks:
        gpu.queued_ms += 500
    gpu.queued_ms += 10
    interval = busy_time.waiting_for_ranks.end_interval()
    assert interval.busy_seconds() is None
    gpu.reached_ms = gpu.queued_ms
    assert interval.busy_seconds() == 0.04
