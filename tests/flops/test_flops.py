import functools
import os

import pytest
import torch
from nets import DEPTH, LENGTH, VOCABULARY, WIDTH, Transformer, loss_on, split_over
from ranks import on_ranks
from support import heavy
from torch import nn
from torch.utils.checkpoint import checkpoint

import ezpz

BATCH = 3


def transformer_forward(length=LENGTH, split=1):
    per_block = 2 * 12 * WIDTH**2 + 4 * length * WIDTH
    return BATCH * length * (DEPTH * per_block // split + 2 * WIDTH * VOCABULARY)


def test_an_mlp_equals_the_closed_form():
    model = ezpz.SequentialLinearNet(5, 3, [7, 11])
    first, weights = 5 * 7, 5 * 7 + 7 * 11 + 11 * 3
    assert ezpz.try_estimate(model, (BATCH, 5), backward=False) == 2 * BATCH * weights
    # The input needs no gradient.
    assert ezpz.try_estimate(model, (BATCH, 5)) == BATCH * (6 * weights - 2 * first)


def test_a_transformer_equals_the_closed_form():
    assert ezpz.try_estimate(Transformer(), (BATCH, LENGTH)) == 3 * transformer_forward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_step_is_counted_at_its_own_shape(mode):
    model = Transformer()
    builtin = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True).eval()
    for length in (3, 20):
        tokens = torch.zeros(BATCH, length, dtype=torch.long)
        with mode(), ezpz.FlopCounter() as counter:
            output = model(tokens)
        assert counter.total == transformer_forward(length)
        torch.testing.assert_close(output, model(tokens))
        with mode(), ezpz.FlopCounter() as counter:
            builtin(torch.zeros(BATCH, length, WIDTH))
        assert counter.total == BATCH * length * (24 * WIDTH**2 + 4 * length * WIDTH)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda *qkv: torch.ops.aten._scaled_dot_product_flash_attention(*qkv),
        lambda *qkv: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, False),
        lambda *qkv: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, False),
        lambda *qkv: torch.ops.aten._scaled_dot_product_fused_attention_overrideable(*qkv),
    ],
    ids=["flash", "efficient", "cudnn", "xpu"],
)
def test_each_gpus_attention_kernel_is_counted_on_meta_tensors(kernel):
    query, key = torch.empty(2, 4, 5, 8, device="meta"), torch.empty(2, 4, 7, 8, device="meta")
    with ezpz.FlopCounter() as counter:
        kernel(query, key, key)
    assert counter.total == 4 * 2 * 4 * 5 * 7 * 8


def test_counting_disturbs_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[0].weight.grad = torch.ones(4, 4)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    assert ezpz.try_estimate(model, (8, 4)) > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert [p.grad is None for p in model.parameters()] == [False] + [True] * 5
    assert torch.equal(model[0].weight.grad, torch.ones(4, 4))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_left_out(use_reentrant):
    model = Transformer()
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=use_reentrant)
    with ezpz.FlopCounter() as counter:
        model(torch.zeros(BATCH, LENGTH, dtype=torch.long)).sum().backward()
    assert ezpz.try_estimate(model, (BATCH, LENGTH)) == counter.total == 3 * transformer_forward()


def test_a_backward_pass_that_builds_a_graph_is_counted():
    x = torch.ones(3, 4, requires_grad=True)
    with ezpz.FlopCounter() as counter:
        torch.autograd.grad(nn.Linear(4, 4)(x).sum(), x, create_graph=True)
    assert counter.total == 2 * (2 * 3 * 4 * 4)


def test_counting_takes_no_memory(capsys):
    terabytes = (1 << 36, 4)
    assert ezpz.try_estimate(nn.Linear(4, 4), terabytes, backward=False) == 32 << 36
    with torch.device("meta"):
        model = Transformer()
    assert ezpz.try_estimate(model, (BATCH, LENGTH)) == 3 * transformer_forward()
    assert "assuming" not in capsys.readouterr().out


@functools.cache
def doubled(layer):
    return (layer.bias.detach() * 2,)


class Caching(nn.Linear):
    def forward(self, x):
        self.kept["tables"].setdefault("ones", torch.ones_like(x))
        return super().forward(x) * doubled(self)[0] * self.kept["tables"]["ones"]


class WithKernel(nn.Linear):
    def forward(self, x):
        assert x.data_ptr() or pytest.fail("a kernel would write to address 0")
        return super().forward(x)


def test_fake_tensors_reach_neither_a_cache_nor_a_kernel():
    (model := Caching(4, 4)).kept = {"tables": {}}
    assert ezpz.try_estimate(model, (2, 4), backward=False) == 64
    assert type(model(torch.ones(2, 4))) is torch.Tensor
    assert ezpz.try_estimate(WithKernel(4, 4), (2, 4), backward=False) == 64


class Routed(nn.Linear):
    """Its path depends on values, and it keeps what it saw."""

    def forward(self, x):
        self.seen.append(x)
        self.last = x
        if x.sum().item() < self.room:
            return super().forward(x)
        raise torch.OutOfMemoryError("out of memory")


def test_a_real_pass_is_the_fallback_and_its_lack_of_memory_is_no_estimate(capsys):
    model = Routed(4, 4)
    model.seen, model.room = [], 1e9
    assert ezpz.try_estimate(model, (2, 4), backward=False) == 64
    assert [type(x) for x in (*model.seen, model.last)] == [torch.Tensor] * 2
    assert "counted on a real pass" in capsys.readouterr().out
    model.room = -1e9
    assert ezpz.try_estimate(model, (2, 4)) == 0
    assert "MFU is 0: out of memory" in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_is_still_compiled_after_counting():
    graphs, model = [], Transformer()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    assert ezpz.try_estimate(model, tokens.shape) == 3 * transformer_forward()
    with ezpz.FlopCounter() as counter:
        model(tokens)
    model(tokens)
    assert counter.total == transformer_forward() and len(graphs) == 1


def after_wrapping(how):
    ezpz.setup_torch(tensor_parallel_size=2 if how == "tp" else 1)
    counts, gradients = [], []
    for counted in (False, True):
        torch.manual_seed(0)
        model = Transformer()
        if how == "tp":
            split_over(model, ezpz.tp.get_device_mesh()["tp"])
        if how == "fsdp1":
            model = ezpz.wrap_model_for_fsdp(model)
        else:
            model = ezpz.wrap_model(model, use_fsdp=how != "ddp")
        for step in range(2):
            if counted and (how == "fsdp1" or ezpz.get_rank() == 0):  # It needs no other rank.
                counts.append(ezpz.try_estimate(model, (BATCH, LENGTH)))
                counts.append(3 * ezpz.try_estimate(model, (BATCH, LENGTH), backward=False))
            loss_on(model, step, ezpz.get_rank() // 2, 2).backward()
        gradients.append([ezpz.grab_tensor(p.grad).tolist() for p in model.parameters()])
    assert gradients[0] == gradients[1]
    return set(counts)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "ranks"), [heavy("ddp", 2), ("fsdp", 2), ("fsdp1", 2), ("tp", 4)])
def test_counting_after_wrapping_gives_one_devices_share(how, ranks):
    expected = 3 * transformer_forward(split=2 if how == "tp" else 1)
    assert on_ranks(ranks, after_wrapping, how)[0] == {expected}


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers_equal_the_closed_form(kind, gates):
    model, x = kind(5, 7, num_layers=2), torch.ones(6, 3, 5, requires_grad=True)
    forward = 2 * 6 * 3 * gates * 7 * ((5 + 7) + (7 + 7))
    with ezpz.FlopCounter() as counter:
        output, _ = model(x)
        assert counter.total == forward
        output.sum().backward()
    assert counter.total == pytest.approx(3 * forward, rel=0.05)  # The first state needs none.
    assert ezpz.try_estimate(model, x.shape, backward=False) == forward


def test_a_model_that_cannot_be_run(capsys):
    language_model = nn.Sequential(nn.Embedding(4, 2), nn.Bilinear(2, 2, 2, bias=False))
    assert ezpz.try_estimate(language_model, (5, 2)) == 6 * 16 * 10
    assert "assuming 6 x parameters x 10" in capsys.readouterr().out
    assert ezpz.try_estimate(nn.Conv2d(3, 3, 3), (5, 1, 8, 8)) == 0
    assert "count a real step with ezpz.FlopCounter" in capsys.readouterr().out
    assert ezpz.try_estimate(nn.Linear(2, 2), "wide") == 0


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("nvidia h100 pcie", 756),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GB300", 2500),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA A40", 149.7),
        ("NVIDIA RTX A4000", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 312 / 7),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 989 * 3 / 7),
        ("NVIDIA H100 PCIe MIG 2c.7g.80gb", 756 * 2 / 7),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI300A", 980.6),
        ("AMD Instinct MI250X / MI250", 191.5),
        ("AMD Instinct MI355X", 2500),
        ("Intel(R) Data Center GPU Max 1550", 298.2),
        ("NVIDIA RTX A1000", 0),
        ("NVIDIA GeForce RTX 2080 with Max-Q Design", 0),
    ],
)
def test_peaks(name, tflops):
    assert ezpz.get_peak_flops(name) == pytest.approx(tflops * 1e12, rel=1e-3)


def test_mfu(capsys):
    assert ezpz.compute_mfu(78e12, 0.5, device_name="A100") == pytest.approx(50)
    assert ezpz.compute_mfu(1e12, 1) == ezpz.compute_mfu(1e12, 0, peak_flops=1) == 0.0
    assert [ezpz.compute_mfu(1, 1, device_name="Abacus") for _ in range(3)] == [0.0] * 3
    assert capsys.readouterr().out.count("EZPZ_PEAK_TFLOPS") == 1
    os.environ["EZPZ_PEAK_TFLOPS"] = "4"
    assert ezpz.compute_mfu(1e12, 1) == 25
    os.environ["EZPZ_PEAK_TFLOPS"] = "4 TF"
    with pytest.raises(ezpz.EzpzError, match="not a positive number"):
        ezpz.get_peak_flops()
