import contextlib
import copy
import io
import time

import pytest
import torch
from nets import Transformer, loss_on, split_over
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor

import ezpz
from ezpz.distributed.wrap.fully_shard import choose_fsdp_units

pytestmark = pytest.mark.slow


def train(how):
    """Return each step's loss on the global batch, accumulated over two micro-batches."""
    rank = ezpz.setup_torch(tensor_parallel_size=2 if how == "tp" else 1)
    part, parts = rank, ezpz.get_world_size()
    # Wrapping must undo the different seeds.
    torch.manual_seed(rank)
    model = Transformer()
    if how == "tp":
        split_over(model, ezpz.tp.get_device_mesh()["tp"])
        part, parts = ezpz.get_data_parallel_rank(), ezpz.get_data_parallel_world_size()
    if how == "fsdp1":
        model = ezpz.wrap_model_for_fsdp(model, "fp32")
    elif how == "hybrid":
        mesh = ezpz.init_device_mesh_safe("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = ezpz.wrap_model(model, dtype="fp32", device_mesh=mesh)
    elif how != "by hand":
        reshard = {"zero2": False, "to pairs": 2}.get(how, True)
        model = ezpz.wrap_model(model, how != "ddp", torch.float32, reshard_after_forward=reshard)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)
    losses = []
    for step in range(5):
        total = 0
        for micro in range(2):
            with model.no_sync() if micro == 0 and how != "by hand" else contextlib.nullcontext():
                loss = loss_on(model, step, 2 * part + micro, 2 * parts) / 2
                loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(ezpz.all_reduce(total, "mean"))
    return losses


@pytest.fixture(scope="module")
def single_process():
    (losses,) = on_ranks(
        1, train, "by hand", env={"TORCH_DEVICE": "cpu", "PBS_O_WORKDIR": "/dev/null"}
    )
    assert losses[-1] < losses[0] / 2
    return losses


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        *(("zero3", 1), ("ddp", 1), ("ddp", 2), ("zero3", 2), ("zero2", 2), ("fsdp1", 2)),
        *(("to pairs", 4), ("hybrid", 4), ("tp", 4)),
    ],
)
def test_the_loss_is_the_single_processs(single_process, how, ranks):
    assert on_ranks(ranks, train, how)[0] == pytest.approx(single_process, rel=1e-5)


def sharding():
    ezpz.setup_torch()
    model = Transformer()
    assert ezpz.wrap_model(model) is model
    assert [name for name, m in model.named_modules() if isinstance(m, FSDPModule)] == [
        *("", "blocks.0", "blocks.1")
    ]
    with model.no_sync():
        loss_on(model, 0).backward()
    types = []
    model.head.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    output = model.module(torch.zeros(1, 4, dtype=torch.long))
    output.sum().backward()
    with torch.autocast("cpu"):
        assert model(torch.zeros(1, 4, dtype=torch.long)).dtype == torch.bfloat16
    assert types == [torch.bfloat16] * 2 and output.dtype == torch.float32
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor) and parameter.grad.dtype == torch.float32
        assert parameter.to_local().numel() * 2 == parameter.numel()
    state = model.module.state_dict()
    assert state.keys() == Transformer().state_dict().keys()
    assert all(isinstance(value, DTensor) for value in state.values())
    with torch.no_grad():
        assert model.head(torch.ones(1, 16)).shape == (1, 32)
    loss_on(model, 1).backward()
    with pytest.raises(ezpz.EzpzError, match="already wrapped"):
        ezpz.wrap_model(model)


def test_a_transformer_is_sharded_block_by_block_in_mixed_precision():
    on_ranks(2, sharding)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        self.register_buffer("offset", torch.ones(1).expand(16))
        self.head, self.tied = nn.Linear(16, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.features(x) + self.offset) @ self.tied.weight


def awkward_models():
    ezpz.setup_torch()
    model = ezpz.wrap_model(Awkward())
    model(torch.randn(2, 1, 4, 4)).sum().backward()
    assert isinstance(model, FSDPModule) and model.features[1].running_mean.any()

    layers = ezpz.wrap_model(nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 1)))
    nn.functional.mse_loss(
        layers(x := torch.randn(2, 3, 4, requires_grad=True)).float(), x[..., :1]
    ).backward()
    assert layers[0].weight.grad is not None
    assert len(layers[:2]) == 2

    nested = ezpz.wrap_model(nn.Sequential(Awkward()))
    nested(torch.randn(2, 1, 4, 4)).sum().backward()


def test_models_that_ran_under_ddp_run_under_the_default():
    on_ranks(2, awkward_models)


def full_state_dict():
    rank = ezpz.setup_torch()
    model = ezpz.wrap_model_for_fsdp(nn.Linear(32, 10))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        state = model.state_dict()
        if rank == 0:
            time.sleep(0.5)
            torch.save(state, "model.pt")
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        model.load_state_dict(state := torch.load("model.pt"))
    return state["weight"].tolist()


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp1_gathers_a_full_state_dict(ranks):
    weights = on_ranks(ranks, full_state_dict)
    assert torch.tensor(weights).shape == (ranks, 10, 32) and weights[0] == weights[-1]


def test_a_model_that_is_not_wrapped_stays_an_ordinary_model():
    model = ezpz.wrap_model(nn.Linear(2, 2))
    assert model.module.weight is model.weight and not hasattr(model.module, "module")
    model.module.eval()
    assert not model.training and list(model.state_dict()) == ["weight", "bias"]
    torch.save(model, file := io.BytesIO())
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)):
        assert type(twin) is nn.Linear and torch.equal(twin.weight, model.weight)
    with pytest.raises(ValueError, match="unknown dtype 'bf61'"):
        ezpz.wrap_model(model, dtype="bf61")


def unit_names(model):
    units = choose_fsdp_units(model)
    return [name for name, module in model.named_modules() if module in units]


def test_units():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    nested = nn.Sequential(nn.Embedding(4, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 4))
    assert unit_names(nested) == ["0", "1.layers.0", "1.layers.1", "2"]
    nested[2].weight = nested[0].weight
    assert unit_names(nested) == ["1.layers.0", "1.layers.1"]

    mixture = nn.Module()
    mixture.large, mixture.small, holder = nn.Linear(1024, 1024), nn.Linear(8, 3), nn.Module()
    holder.blocks = nn.ModuleList([layer])
    mixture.action_expert = nn.ModuleList([holder])
    assert unit_names(mixture) == ["large", "action_expert.0.blocks.0"]

    holder.blocks, holder.last = layer, nn.Linear(2, 2)
    holder._no_split_modules = ["TransformerEncoderLayer"]
    assert unit_names(holder) == ["blocks"]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

    def forward_features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.forward_features(x))


def test_blocks_are_units_though_there_are_as_many_classes():
    assert unit_names(Classifier()) == ["blocks.0", "blocks.1"]
