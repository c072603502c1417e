"""Models that start on the meta device, in 16 bits, or with parts that FSDP does not take."""

import json
from pathlib import Path

import pytest
import torch
from nets import Block, Transformer, loss_on, split_over
from ranks import on_ranks
from safetensors.torch import save_file
from shared_launch import SharedLaunch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor

import ezpz

TWO_RANKS = SharedLaunch(2)


def meta(make=Transformer):
    with torch.device("meta"):
        return make()


def whole(model):
    return {name: ezpz.grab_tensor(x).tolist() for name, x in model.module.named_parameters()}


def wrapped(model, how, **options):
    if how == "tp":
        split_over(model, ezpz.get_device_mesh()["tp"])
    if how == "hybrid":
        names = ("replicate", "shard")
        options["device_mesh"] = ezpz.init_device_mesh_safe("cpu", (2, 2), mesh_dim_names=names)
    return ezpz.wrap_model(model, how != "ddp", "fp32", **options)


def losses(model):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), []
    for step in range(3):
        (loss := loss_on(model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def reference():
    torch.manual_seed(7)
    return Transformer()


def write_weights():
    """In each form. Like Hugging Face's, the files have only one name of a tied tensor."""
    ezpz.save_checkpoint("checkpoint", reference(), step=1)
    state = dict(reference().state_dict())
    torch.save(state, "model.pt")
    del state["embedding.weight"]
    Path("hub").mkdir()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, f"hub/{file}")
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def from_each_source(how):
    rank = ezpz.setup_torch(tensor_parallel_size=2 if how == "tp" else 1)
    sources = ("checkpoint", "hub", "model.pt")
    found = [losses(wrapped(meta(), how, weights=source)) for source in sources]
    if how != "tp":
        found.append(losses(wrapped(meta() if rank else reference(), how)))
    torch.manual_seed(rank)
    return found, whole(wrapped(meta(), how, init=scale_last_layers))


def scale_last_layers(module):
    if isinstance(module, Transformer):  # It reaches into other units.
        for block in module.blocks:
            nn.init.orthogonal_(block.down.weight, gain=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ranks"),
    [("ddp", 2), ("fsdp", 3), ("tp", 4), pytest.param("hybrid", 4, marks=pytest.mark.heavy)],
)
def test_a_meta_model_trains_as_one_plain_process_does(how, ranks):
    write_weights()
    expected = losses(reference())
    torch.manual_seed(0)
    alone = ezpz.wrap_model(meta(), init=scale_last_layers)
    assert alone.head.weight is alone.embedding.weight
    down = alone.blocks[1].down.weight
    torch.testing.assert_close(down @ down.T, 9 * torch.eye(len(down)), atol=1e-4, rtol=0)
    assert not torch.equal(alone.blocks[0].q.weight, alone.blocks[1].q.weight)
    for found, initialised in on_ranks(ranks, from_each_source, how):
        assert found == [pytest.approx(expected, rel=1e-5)] * len(found)
        assert initialised == whole(alone)


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.gate = nn.Parameter(torch.ones(2))
        self.register_buffer("positions", torch.arange(2))


def set_the_rest(module):
    nn.init.ones_(module.gate)
    module.positions = torch.arange(2)


def test_what_nothing_initialises_never_trains():
    with pytest.raises(ezpz.EzpzError, match="nothing has set gate and 1 more"):
        ezpz.wrap_model(meta(Gated), init=lambda _: None)
    model = ezpz.wrap_model(meta(Gated))
    with pytest.raises(ezpz.EzpzError, match="nothing has set gate and 1 more"):
        model(torch.ones(2))
    model.load_state_dict(Gated().state_dict())
    assert model(torch.ones(2)).isfinite().all()
    assert ezpz.wrap_model(meta(Gated), init=set_the_rest).positions.tolist() == [0, 1]
    with pytest.raises(ezpz.EzpzError, match="init= is for a model on the meta device"):
        ezpz.wrap_model(Gated(), init=set_the_rest)
    ezpz.save_checkpoint("run", Gated(), step=1)
    with pytest.raises(ezpz.EzpzError, match=r"meta device; give it to ezpz\.wrap_model"):
        ezpz.load_checkpoint("run", meta(Gated))


def test_weights_that_do_not_fit(capsys):
    save_file({"weight": torch.ones(2, 2).bfloat16(), "old": torch.ones(1)}, "a.safetensors")
    with pytest.raises(ezpz.EzpzError, match="has no bias; pass strict=False"):
        ezpz.wrap_model(nn.Linear(2, 2), weights="a.safetensors")
    model = ezpz.wrap_model(nn.Linear(2, 2, device="meta"), weights=".", strict=False)
    assert model.weight.tolist() == [[1, 1]] * 2 and model.bias.abs().max() < 1
    output = capsys.readouterr().out
    assert "has no bias, which therefore starts afresh" in output and "no place for old" in output

    save_file({"weight": torch.ones(2, 2, dtype=torch.int8)}, "quantised.safetensors")
    Path("short.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-1])
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("page.safetensors").write_text("<html>Not found</html>")
    Path("empty.pt").touch()
    Path("lost.json").write_text('{"weight_map": {"weight": "b.safetensors"}}')
    for layer, path, message in [
        (nn.Linear(3, 2), "a.safetensors", r"is \(2, 2\) in a.safetensors, and \(2, 3\)"),
        (nn.Sequential(nn.Linear(2, 2)), "a.safetensors", "has no 0.weight"),
        (nn.Linear(2, 2), "quantised.safetensors", "not quantised"),
        (nn.Linear(2, 2), "short.safetensors", "cut short"),
        (nn.Linear(2, 2), "pointer.safetensors", "git lfs pull"),
        (nn.Linear(2, 2), "page.safetensors", "cannot be read as safetensors"),
        (nn.Linear(2, 2), "empty.pt", "no state dict"),
        (nn.Linear(2, 2), "lost.json", "b.safetensors is missing"),
        (nn.Linear(2, 2), "org/model", "snapshot_download"),
    ]:
        with pytest.raises(ezpz.EzpzError, match=message):
            ezpz.wrap_model(layer, weights=path, strict=False)


@TWO_RANKS.case()
def disagree():
    rank = ezpz.setup_torch()
    with pytest.raises(ezpz.EzpzError, match="models differ"):
        ezpz.wrap_model(nn.Linear(2, 2 + rank, device="meta"))
    with pytest.raises(ezpz.EzpzError, match="load on rank 0"):
        ezpz.wrap_model(nn.Linear(2, 2, device="cpu" if rank else "meta"))
    # The way of torch's own manual still works.
    model = ezpz.wrap_model(meta(Gated), dtype="fp32").to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        nn.init.ones_(tensor)
    assert model(torch.ones(2)).tolist() == [3, 3]
    layer = nn.Linear(2, 2, device="meta" if rank else "cpu")
    return ezpz.wrap_model_for_fsdp(layer)(torch.ones(2)).tolist()


@pytest.mark.slow
def test_ranks_that_disagree_get_an_error_not_a_hang():
    first, second = TWO_RANKS.run(disagree)
    assert first == second


@TWO_RANKS.case({})
@TWO_RANKS.case({"dtype": "fp32"})
@TWO_RANKS.case({"keep_dtype": True})
@TWO_RANKS.case({"use_fsdp": False})
@TWO_RANKS.case({"use_fsdp": False, "keep_dtype": True})
def share_that_moves(options):
    ezpz.setup_torch(seed=0)
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32)).bfloat16()
    model[2].bias.requires_grad_(False)
    model = ezpz.wrap_model(model, **options)
    before = ezpz.grab_tensor(model.module[0].weight).copy()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(10):
        model(torch.randn(4, 32).bfloat16()).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.module[2].bias.dtype == torch.bfloat16
    return (ezpz.grab_tensor(model.module[0].weight) != before).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "moves", "line"),
    [
        ({}, True, "are now float32"),
        ({"dtype": "fp32"}, True, "are now float32"),
        ({"keep_dtype": True}, False, None),
        ({"use_fsdp": False}, True, "are now float32"),
        ({"use_fsdp": False, "keep_dtype": True}, False, None),
    ],
)
def test_a_model_that_was_loaded_in_16_bits(options, moves, line, capsys):
    share = TWO_RANKS.run(share_that_moves, options)[0]
    assert share > 0.99 if moves else share < 0.1
    output = capsys.readouterr().out
    assert output.count("trainable weights") == bool(line) and (line or "") in output


class Scaled(Transformer):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.blocks[0].shift = nn.Parameter(torch.tensor(0.1))
        self.blocks[0].register_forward_hook(lambda block, _, output: output * (1 + block.shift))

    def forward(self, tokens):
        return super().forward(tokens) * self.scale


@TWO_RANKS.case()
def with_scalars():
    rank, ranks = ezpz.setup_torch(seed=0), ezpz.get_world_size()
    model = ezpz.wrap_model(Scaled(), dtype="fp32")
    assert ranks == 1 or isinstance(model.blocks[0].q.weight, DTensor)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
    for step in range(3):
        with model.no_sync():
            loss_on(model, step, 2 * rank, 2 * ranks).backward()
        loss_on(model, step, 2 * rank + 1, 2 * ranks).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    ezpz.save_checkpoint(f"run{ranks}", model, optimizer, step=3)
    ezpz.load_checkpoint(f"run{ranks}", model, optimizer)
    loss_on(model, 0).backward()
    optimizer.step()
    return model.scale.item(), model.blocks[0].shift.item(), ezpz.grab_tensor(norm).item()


@pytest.mark.slow
def test_scalar_parameters_stay_in_step_while_the_rest_is_sharded():
    (alone,), (first, second) = on_ranks(1, with_scalars), TWO_RANKS.run(with_scalars)
    assert first == second == pytest.approx(alone, rel=1e-4) and first[0] != 0.5


@TWO_RANKS.case()
def chosen_units():
    ezpz.setup_torch()
    model = ezpz.wrap_model(Transformer(), units=[Block, "blocks.*.up"])
    loss_on(model, 0).backward()
    for how in ({}, {"use_fsdp": False}):
        refuses_fsdp1s_recipe(ezpz.wrap_model(Transformer(), **how))
    refuses_fsdp1s_recipe(model.module)
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def refuses_fsdp1s_recipe(model):
    with (
        pytest.raises(ezpz.EzpzError, match=r"save_checkpoint, or wrap with .*for_fsdp"),
        FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT),
    ):
        pytest.fail("a part of the model would be saved here")


@pytest.mark.slow
def test_units_can_be_named_and_fsdp1s_recipe_is_refused(capsys):
    expected = ["", "blocks.0", "blocks.0.up", "blocks.1", "blocks.1.up"]
    assert TWO_RANKS.run(chosen_units) == [expected] * 2
    assert "FSDP's units: blocks.[0-1], and the rest" in capsys.readouterr().out
    refuses_fsdp1s_recipe(ezpz.wrap_model(Transformer()))
    for units, message in (("Blok", "no module of this model"), ("head", "shares weights")):
        with pytest.raises(ezpz.EzpzError, match=message):
            ezpz.wrap_model(Transformer(), units=units)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.act = nn.ReLU()
        self.act.masks = {"causal": torch.ones(2)}


def test_a_meta_tensor_that_is_no_buffer_is_an_error():
    with pytest.raises(ezpz.EzpzError, match=r"nothing has set act\.masks"):
        ezpz.wrap_model(meta(Masked))(torch.ones(2))

    def set_mask(module):
        if isinstance(module, nn.ReLU):
            module.masks = {"causal": torch.ones(2)}

    assert ezpz.wrap_model(meta(Masked), init=set_mask).act.masks["causal"].tolist() == [1, 1]
    recurrent = ezpz.wrap_model(nn.LSTM(2, 2, device="meta"))
    assert recurrent(torch.ones(1, 2))[0].isfinite().all()


def test_an_optimizer_from_before_still_holds_a_model_that_is_not_sharded():
    optimizer = torch.optim.SGD((model := meta()).parameters(), lr=1)
    ezpz.wrap_model(model)
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.frozen = nn.Linear(4, 2), nn.Linear(4, 4)
        self.choices = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

    def forward(self, x, choice):
        weight = self.router(x)[choice]
        return weight * self.choices[choice](self.frozen(x))


@TWO_RANKS.case()
def routes():
    rank = ezpz.setup_torch(seed=0)
    model = meta(Mixture) if rank else Mixture()
    model.frozen.requires_grad_(bool(rank))
    model = ezpz.wrap_model(model, dtype="fp32")
    model(torch.ones(4), rank).sum().backward()
    return [ezpz.grab_tensor(p.grad) for p in model.parameters() if p.requires_grad]


@pytest.mark.slow
def test_each_expert_gets_its_own_gradient_and_rank_0_says_what_is_frozen():
    torch.manual_seed(0)
    (model := Mixture()).frozen.requires_grad_(False)
    (sum(model(torch.ones(4), choice).sum() for choice in (0, 1)) / 2).backward()
    expected = [p.grad.numpy() for p in model.parameters() if p.requires_grad]
    torch.testing.assert_close(TWO_RANKS.run(routes)[1], expected)
