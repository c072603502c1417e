"""Whatever a rank holds comes back to it exactly, or the load is refused."""

import collections
import enum
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from quantised import QuantisedMomentum
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from support import BIN, heavy, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

import ezpz
from ezpz.checkpoint.export import export_weights
from ezpz.checkpoint_io import safetensors_format
from ezpz.checkpoint_io.weights import open_weights

pytestmark = pytest.mark.slow


def exactly(value):
    """Return something that is equal for two values only if their types and bits are."""
    if isinstance(value, DTensor):
        return value.shape, value.placements, exactly(value.to_local())
    if hasattr(value, "__tensor_flatten__"):
        inner = [exactly(getattr(value, name)) for name in value.__tensor_flatten__()[0]]
        return type(value), value.dtype, inner
    if torch.is_tensor(value):
        return value.layout, value.dtype, value.shape, value.to_dense().tolist()
    if isinstance(value, dict):
        return type(value), {key: exactly(each) for key, each in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [exactly(each) for each in value]
    return type(value), repr(value)


class Unusual(torch.optim.Optimizer):
    """Has state of every kind, and takes no step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    def step(self):
        first, second, *_ = self.param_groups[0]["params"]
        self.state[first] = {
            "step": 2**40 + 1,
            "half": torch.rand_like(first, dtype=torch.bfloat16),
            "double": torch.rand_like(first, dtype=torch.float64),
            "codes": torch.full_like(first, 2**40 + 1, dtype=torch.int64),
            "mask": torch.ones_like(first, dtype=torch.bool),
            "whole": torch.ones(first.shape),
            "nested": {"factors": [torch.rand_like(first), (torch.eye(2), None)], 3: "text"},
            "recent": collections.deque([torch.ones(1)], maxlen=3),
            "a/b": torch.ones(0),
            "array": np.arange(3),
            "sparse": torch.eye(2).to_sparse(),
            "mode": enum.FlagBoundary.KEEP,
        }
        self.state[second] = {}
        self.state["k"] = torch.tensor([7])


class Lookahead(torch.optim.Optimizer):
    """A wrapper that adds to the state dict, and does not call `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner, self.slow = Unusual(parameters), []
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()
        self.slow = [p.detach() / 2 for p in self.param_groups[0]["params"]]

    def state_dict(self):
        return {**self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state.pop("slow")
        self.inner.load_state_dict(state)


class Factored(torch.optim.Optimizer):
    """Keeps sums of rows and of columns. As DTensors, the first are sharded and the second not."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    def step(self):
        weight = self.param_groups[0]["params"][0]
        state, squares = self.state[weight], weight.grad.square()
        columns = squares.sum(0)
        if isinstance(columns, DTensor):
            columns = columns.redistribute(placements=[Replicate()])
        state["rows"] = squares.sum(1, keepdim=True) + state.get("rows", 0)
        state["columns"] = columns + state.get("columns", 0)


class Normalised(torch.optim.Optimizer):
    """Divides its momentum by the norm, for which a plain DTensor gives its own shard's."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.add_(weight.grad)
            weight.sub_(momentum / momentum.norm().item())
        total = self.state.setdefault("of no parameter", torch.zeros_like(weight))
        weight.div_(total.add_(weight).norm().item())


def low_bit(name):
    import torchao.optim

    torch.compiler.set_stance("force_eager")  # Its step would be compiled.
    return getattr(torchao.optim, name)


OPTIMIZERS = {
    "unusual": Unusual,
    "wrapper": Lookahead,
    "factored": Factored,
    "quantised": QuantisedMomentum,
    "nadam": torch.optim.NAdam,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "sgd": torch.optim.SGD,
}
REDUCING = {"normalised": Normalised, "adafactor": torch.optim.Adafactor}


def build(kind, how):
    torch.manual_seed(0)
    # Of the second weight's two shards, only one has a size that is quantised.
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 127))
    if how == "torch's fsdp":
        fully_shard(model, mesh=ezpz.init_device_mesh_safe("cpu", (2,)))
    else:
        model = ezpz.wrap_model(model, how == "fsdp", "fp32")
    return model, ((OPTIMIZERS | REDUCING).get(kind) or low_bit(kind))(model.parameters())


def train(model, optimizer, step):
    model.zero_grad()
    model(torch.full((2, 128), step + 1.0).cumsum(1).sin()).square().mean().backward()
    optimizer.step()
    return exactly(dict(model.state_dict())), exactly(optimizer.state_dict())


def resumes_exactly(kinds, hows):
    ezpz.setup_torch()
    for kind in kinds:
        for how in hows:
            model, optimizer = build(kind, how)
            train(model, optimizer, 0)
            saved = train(model, optimizer, 1)[1]
            ezpz.save_checkpoint(f"{kind}-{how}", model, optimizer, step=2, wait=False)
            random_state = torch.get_rng_state()
            expected = train(model, optimizer, 2)
            for each in (build(kind, how), (model, optimizer)):
                ezpz.load_checkpoint(f"{kind}-{how}", *each)
                assert exactly(each[1].state_dict()) == saved, (kind, how)
                assert torch.equal(torch.get_rng_state(), random_state)
                assert train(*each, 2) == expected, (kind, how)


@pytest.mark.parametrize(("ranks", "hows"), [(1, ["plain"]), (2, ["ddp", "fsdp", "torch's fsdp"])])
def test_a_resumed_optimizer_is_exact(ranks, hows):
    on_ranks(ranks, resumes_exactly, list(OPTIMIZERS), hows)


def test_resumed_state_acts_as_a_whole_tensor_under_wrap_model():
    on_ranks(2, resumes_exactly, ["normalised", "adafactor"], ["fsdp"])


def loads(kind, how, directory):
    ezpz.setup_torch()
    model, optimizer = build(kind, how)
    try:
        ezpz.load_checkpoint(directory, model, optimizer)
    except ezpz.EzpzError as error:
        return str(error)
    train(model, optimizer, 2)
    whole = pytree.tree_map_only(DTensor, DTensor.full_tensor, optimizer.state_dict()["state"][0])
    return {
        key: x.sum().item() if type(x) is torch.Tensor else "subclass" for key, x in whole.items()
    }


@pytest.mark.parametrize("kinds", [["quantised"], heavy(["AdamW8bit", "AdamW4bit"])])
def test_quantised_state_is_exact_or_is_refused(kinds, monkeypatch, tmp_path):
    if (kind := kinds[0]) not in OPTIMIZERS:
        # Apart, since transformers would import it, and it needs a recent torch.
        install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", "ao"]
        run(BIN / "uv", *install, "torchao==0.18.0")
        monkeypatch.syspath_prepend(tmp_path / "ao")
    on_ranks(2, resumes_exactly, kinds, ["ddp", "fsdp"], timeout=300)
    assert on_ranks(1, loads, kind, "plain", f"{kind}-ddp")[0]["exp_avg"] == "subclass"
    assert "resume on 2 ranks" in on_ranks(1, loads, kind, "plain", f"{kind}-fsdp")[0]
    assert "cannot be split anew" in on_ranks(2, loads, kind, "fsdp", f"{kind}-ddp")[0]


def test_factored_state_is_split_anew():
    on_ranks(2, resumes_exactly, ["factored"], ["ddp", "torch's fsdp"])
    (alone,) = on_ranks(1, loads, "factored", "plain", "factored-torch's fsdp")
    for how in ("fsdp", "torch's fsdp"):
        sharded, _ = on_ranks(2, loads, "factored", how, "factored-ddp")
        assert sharded == pytest.approx(alone, rel=1e-3)


def test_state_follows_its_parameter_into_another_precision():
    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    ezpz.save_checkpoint("run", model, optimizer, step=1)
    model = nn.Linear(2, 2)
    ezpz.load_checkpoint("run", model, optimizer := torch.optim.Adam(model.parameters()))
    assert optimizer.state[model.bias]["exp_avg"].dtype == torch.float32


def test_a_trained_tensor_outside_the_model_is_saved():
    model, temperature = nn.Linear(1, 1), nn.Parameter(torch.tensor(3.0))
    ezpz.save_checkpoint("run", model, torch.optim.SGD([model.bias, temperature]), step=1)
    temperature = nn.Parameter(torch.tensor(1.0))
    ezpz.load_checkpoint("run", model, torch.optim.SGD([model.bias, temperature]))
    assert temperature == 3


def resumes_with_the_optimizer_made_first():
    ezpz.setup_torch()
    for step in (0, 1):
        optimizer = torch.optim.Adam((model := nn.Linear(4, 4)).parameters())
        model = ezpz.wrap_model(model, dtype="fp32")
        assert ezpz.load_checkpoint("run", model, optimizer) == step
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        assert [state["step"] for state in optimizer.state.values()] == [step + 1] * 2
        ezpz.save_checkpoint("run", model, optimizer, step=step + 1)

    def addresses():
        return [state["exp_avg"].to_local().data_ptr() for state in optimizer.state.values()]

    before = addresses()
    ezpz.load_checkpoint("run", model, optimizer)
    assert addresses() == before


def test_an_optimizer_from_before_wrapping_resumes_and_its_memory_is_reused():
    on_ranks(2, resumes_with_the_optimizer_made_first)


def per_rank(rank, offset):
    """Return a model and an optimizer in which each rank has other values, shapes and names."""
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, 5 + offset)
    nn.init.constant_(model.bias, rank + offset)
    model.register_buffer("seen", torch.full((rank + 1,), rank + offset))
    model.register_buffer(f"expert{rank}", torch.tensor(rank + offset))
    if ezpz.get_world_size() > 1:
        mesh = ezpz.init_device_mesh_safe("cpu", (ezpz.get_world_size(),))
        drifted = torch.full((2,), rank + offset)
        model.register_buffer("drifted", DTensor.from_local(drifted, mesh, [Replicate()]))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.bias] = {"scale": torch.tensor(rank + offset), "count": rank + offset}
    if rank == 1:
        optimizer.state[model.weight] = {"momentum_buffer": torch.ones(2, 2) + offset}
    return model, optimizer


def own_values_come_back(wait):
    rank = ezpz.setup_torch()
    ezpz.save_checkpoint("run", *(saved := per_rank(rank, 0.0)), step=1, wait=wait)
    ezpz.load_checkpoint("run", *(loaded := per_rank(rank, 10.0)))
    for ours, theirs in zip(loaded, saved, strict=True):
        assert exactly(ours.state_dict()) == exactly(theirs.state_dict())
    open_weights(Path("run")).read_into({"bias": (bias := torch.empty(2))})
    assert bias.tolist() == [rank, rank]

    model = nn.Linear(2, 2)
    model.register_buffer("drifted", saved[0].drifted)
    nn.init.ones_(model.weight)
    nn.init.ones_(model.bias)
    ezpz.save_checkpoint("replicated", model, step=1)

    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, rank)
    ezpz.save_checkpoint("plain", model, step=1)
    with pytest.raises(ezpz.EzpzError, match="cannot be split anew"):
        ezpz.load_checkpoint("plain", ezpz.wrap_model(model))


@pytest.mark.parametrize(("ranks", "wait"), [(2, True), (3, False)])
def test_what_differs_by_rank_comes_back_to_its_rank_or_is_refused(ranks, wait):
    on_ranks(ranks, own_values_come_back, wait)
    model = nn.Linear(2, 2)
    for reader, remedy in (
        (lambda: ezpz.load_checkpoint("plain", model), f"resume on {ranks} ranks"),
        (lambda: ezpz.wrap_model(model, weights="plain"), f"run on {ranks} ranks"),
        (lambda: export_weights(Path("plain"), Path("w.pt"), None, "model", None), "with --rank"),
    ):
        with pytest.raises(ezpz.EzpzError, match=f"differs from rank to rank.*{remedy}"):
            reader()
    for rank in (0, 1):
        export_weights(Path("plain"), Path("w.pt"), None, "model", None, rank)
        assert torch.load("w.pt")["bias"].tolist() == [rank, rank]
    # A DTensor says that its replicas are the same, so any of them will do.
    model.register_buffer("drifted", torch.ones(2))
    ezpz.load_checkpoint("replicated", model)
    assert model.drifted.tolist() == [0, 0]


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def saves_objects():
    rank = ezpz.setup_torch()
    model = DistributedDataParallel(nn.BatchNorm1d(2))
    model(torch.full((3, 2), rank + 1.0))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.module.bias] = {"count": rank}
    twice = [[1], [1]] if rank else [[1]] * 2  # Equal, though pickled differently.
    objects = {
        "same": Holder({"names": set("abcdef"), "large": torch.ones(20_000), "twice": twice}),
        "position": Holder({"rank": rank}),
        "average": Holder({"large": torch.full((20_000,), rank)}),
    }
    ezpz.save_checkpoint("run", model, optimizer, step=1, **objects)


def test_at_another_world_size_only_what_the_ranks_had_in_common_loads():
    on_ranks(2, saves_objects)
    ezpz.load_checkpoint("run", model := nn.BatchNorm1d(2), same=(same := Holder()))
    assert model.running_mean.tolist() == pytest.approx([0.1, 0.1])  # DDP goes by rank 0's.
    assert same.value["names"] == set("abcdef")
    optimizer = torch.optim.SGD(model.parameters())
    for label, thing in (("position", Holder()), ("average", Holder()), ("optimizer", optimizer)):
        with pytest.raises(ezpz.EzpzError, match=f"differs from rank.*leave {label}= out"):
            ezpz.load_checkpoint("run", model, **{label: thing})


def saves_statistics():
    rank = ezpz.setup_torch()
    for use_fsdp in (True, False):
        model = ezpz.wrap_model(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), use_fsdp, "fp32")
        optimizer = torch.optim.SGD(model.parameters())
        batch = torch.arange(6.0).view(3, 2) * (rank + 1)
        model(batch).sum().backward()
        optimizer.step()
        ezpz.save_checkpoint(f"run-{use_fsdp}", model, step=1)
        with torch.no_grad():
            model(batch)
        ezpz.save_checkpoint(f"run-{use_fsdp}", model, step=2)


def test_a_wrapped_models_running_statistics_load_at_another_world_size():
    on_ranks(2, saves_statistics)
    for directory in ("run-True", "run-False"):
        for step in (1, 2):
            model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
            ezpz.load_checkpoint(directory, model, step=step)
            assert model[1].num_batches_tracked == step


def stage_resumes(tensor_parallel_size):
    ezpz.setup_torch(pipeline_parallel_size=2, tensor_parallel_size=tensor_parallel_size)
    stage, model = ezpz.tp.get_pipeline_parallel_rank(), nn.Linear(1, 1)
    if not ezpz.load_checkpoint("run", model, held=(held := Holder())):
        ezpz.save_checkpoint("run", model, step=1, held=Holder(f"stage {stage}"))
    return held.value


def test_each_pipeline_stage_gets_its_own_objects_at_another_world_size():
    on_ranks(2, stage_resumes, 1)
    assert on_ranks(4, stage_resumes, 2) == ["stage 0", "stage 0", "stage 1", "stage 1"]


@pytest.mark.parametrize(
    "dtype", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
)
def test_safetensors_narrow_types_are_read_and_written_as_the_library_does(dtype):
    def module(bits):
        model = nn.Linear(2, 2)
        model.register_buffer("scale", bits.view(getattr(torch, dtype)))
        return model

    bits = torch.arange(120, 126, dtype=torch.uint8).reshape(2, 3)
    save_file(module(bits).state_dict(), "in.safetensors")
    model = ezpz.wrap_model(module(torch.zeros_like(bits)), weights="in.safetensors")
    assert torch.equal(model.scale.view(torch.uint8), bits)
    layouts = open_weights(Path("in.safetensors")).layouts
    safetensors_format.write_safetensors(Path("out.safetensors"), layouts, model.state_dict().get)
    assert torch.equal(load_file("out.safetensors")["scale"].view(torch.uint8), bits)
