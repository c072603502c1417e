"""The runtime on one GPU."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpus import needs_real
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ezpz


def test_setup_uses_the_gpus_own_backend(device):
    assert dist.get_backend() == {"cuda": "nccl", "xpu": "xccl"}[device]
    dist.all_reduce(value := torch.ones(4, device=device))
    assert value.tolist() == [1] * 4
    model = ezpz.wrap_model_for_fsdp2(torch.nn.Linear(8, 8).to(device))
    output = model(torch.ones(2, 8, device=device))
    assert output.dtype == torch.float32 and torch.equal(output, output.bfloat16().float())


def test_memory_metrics_see_one_gib(device):
    before = ezpz.get_memory_metrics()["mem_alloc"]
    block = torch.empty(1 << 30, dtype=torch.uint8, device=device)
    del block
    metrics = ezpz.get_memory_metrics()
    assert (metrics["mem_alloc"], metrics["mem_peak_alloc"]) == pytest.approx((before, before + 1))
    assert "GiB (cur/peak, " in ezpz.History().update(metrics)


def test_a_large_matmuls_mfu_equals_the_hand_calculation(device):
    n, repeats = 1024, 5
    layer = torch.nn.Linear(n, n, bias=False, device=device, dtype=torch.bfloat16)
    flops = ezpz.try_estimate(layer, (n, n), backward=False)
    x = torch.randn(n, n, device=device, dtype=torch.bfloat16)
    ezpz.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        layer(x)
    ezpz.synchronize()
    seconds = (time.perf_counter() - started) / repeats
    assert (peak := ezpz.get_peak_flops()), "set EZPZ_PEAK_TFLOPS for this GPU"
    assert ezpz.compute_mfu(flops, seconds) == pytest.approx(100 * 2 * n**3 / seconds / peak)
    assert 0 < ezpz.compute_mfu(flops, seconds) < 100


@pytest.mark.parametrize("kernel", ["MATH", "FLASH", "EFFICIENT", "CUDNN"])
def test_every_attention_kernel_is_counted_alike(device, kernel):
    if device != "cuda" and kernel != "MATH":
        pytest.skip("a CUDA kernel")
    batch, heads, length, width = shape = 2, 4, 128, 64
    query = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    backend = SDPBackend.MATH if kernel == "MATH" else getattr(SDPBackend, f"{kernel}_ATTENTION")
    with sdpa_kernel(backend), ezpz.FlopCounter() as counter:
        scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert counter.total == 3 * 4 * batch * heads * length**2 * width


def test_counting_leaves_the_gpus_random_state_alone(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to(device)
    before = getattr(torch, device).get_rng_state()
    assert ezpz.try_estimate(model, (8, 4)) > 0
    assert torch.equal(getattr(torch, device).get_rng_state(), before)


@needs_real("CUPTI")
def test_a_profile_holds_the_gpus_kernels(device):
    with ezpz.get_profiling_context("torch", wait=0, warmup=1, active=1, repeat=1, outdir=".") as p:
        for _ in range(3):
            torch.ones(64, 64, device=device).square().sum().item()
            p.step()
    (trace,) = Path().glob("torch-profiler-*.json")
    assert any(e.get("cat") == "kernel" for e in json.loads(trace.read_text())["traceEvents"])
