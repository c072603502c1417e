"""What the conformance suite cannot hold: faults that end the process group, and the plan."""

import copy
import gc
import io
import pickle
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from nets import Transformer, loss_on
from ranks import on_ranks
from support import ezpz as command
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ezpz
from ezpz.distributed.tcp_tree import TcpTree

pytestmark = pytest.mark.slow


def saves_while_the_others_wait_in_torch():
    rank = ezpz.setup_torch(timeout=60)
    model = ezpz.wrap_model(Transformer())
    if rank == 0:
        with pytest.raises(ezpz.EzpzError, match=r"rank 1 is in one of torch's .* ezpz\.barrier"):
            torch.save(model.state_dict(), "model.pt")
    dist.barrier()


def test_a_save_that_the_others_cannot_help_with_overwrites_nothing():
    Path("model.pt").write_text("the last good one")
    on_ranks(2, saves_while_the_others_wait_in_torch, timeout=50)
    assert Path("model.pt").read_text() == "the last good one"


def saves_in_a_thread():
    ezpz.setup_torch(timeout=60)
    model = ezpz.wrap_model(Transformer())
    with ThreadPoolExecutor() as pool:
        failure = pool.submit(torch.save, model.state_dict(), io.BytesIO()).exception()
    assert isinstance(failure, ezpz.EzpzError)
    with pytest.raises(ezpz.EzpzError, match="another thread"):
        loss_on(model, 0)


def test_a_gather_in_another_thread_ends_the_training_too():
    on_ranks(2, saves_in_a_thread)


def helps_until_the_end():
    rank = ezpz.setup_torch(timeout=60)
    torch.manual_seed(0)
    plain = Transformer()
    model, history = ezpz.wrap_model(copy.deepcopy(plain), dtype="fp32"), ezpz.History()
    for wait in (lambda: history.update({"x": 1}), ezpz.should_stop, ezpz.cleanup):
        if rank == 0:
            with torch.no_grad():
                torch.testing.assert_close(loss_on(model, 0), loss_on(plain, 0))
        wait()


def test_ranks_help_one_that_evaluates_wherever_ezpz_waits():
    on_ranks(3, helps_until_the_end)


def exchanges_in_each_step(use_fsdp, depth):
    ezpz.setup_torch()
    blocks = (nn.Sequential(nn.Linear(4, 4)) for _ in range(depth))
    model = ezpz.wrap_model(nn.Sequential(*blocks), use_fsdp, "fp32")
    optimizer, counts, exchange = torch.optim.SGD(model.parameters(), 0.1), [], TcpTree.exchange

    def counted(*args, **options):
        counts[-1] += 1
        return exchange(*args, **options)

    TcpTree.exchange = counted
    for _ in range(6):
        counts.append(0)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    TcpTree.exchange = exchange
    return counts


def plans():
    return [exchanges_in_each_step(*how) for how in ((True, 2), (True, 9), (False, 9))]


def test_once_a_step_repeats_the_ranks_talk_a_few_times_whatever_the_depth():
    shallow, deep, replicated = on_ranks(2, plans)[0]
    assert deep[0] > shallow[0] > shallow[-1] == deep[-1] == 5 and replicated[-1] == 3


class Pair(nn.Sequential):
    def forward(self, x):
        return super().forward(x), None


class Tower(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x, _ = block(x)
        return x


def gathered_after_forward():
    ezpz.setup_torch()
    model = Tower(Pair(nn.Linear(4, 4)) for _ in range(4))
    model[:2].requires_grad_(False)
    weights = []
    for block in model:
        block[0].register_forward_pre_hook(lambda layer, _: weights.append(layer.weight))
    output = ezpz.wrap_model(model, dtype="fp32")(torch.ones(4))
    return output.requires_grad, [weight.untyped_storage().size() for weight in weights]


def test_frozen_and_trained_units_are_freed_after_their_forward_pass():
    assert on_ranks(2, gathered_after_forward)[0] == (True, [0] * 4)


def uses_torchs_extras():
    rank = ezpz.setup_torch(seed=0)
    results = []
    for extra in (None, "hook", "join", "zero"):
        torch.manual_seed(0)
        model = ezpz.wrap_model(Transformer(), use_fsdp=False)
        assert isinstance(model, DistributedDataParallel) and model.head is model.module.head
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if extra == "hook":
            model.register_comm_hook(None, allreduce_hook)
        if extra == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with model.join() if extra == "join" else torch.enable_grad():
            for step in range(3):
                optimizer.zero_grad()
                loss_on(model, step, rank, 2).backward()
                optimizer.step()
        results.append(model.module.head.weight.detach())
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


def test_what_needs_torchs_own_ddp_still_works():
    on_ranks(2, uses_torchs_extras)


def meant_to_differ():
    rank = ezpz.setup_torch(seed=0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = ezpz.wrap_model(model, False, buffers="local", check_replicas=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank))
    for _ in range(3):
        model(torch.randn(3, 4) + rank)[0].sum().backward()
        optimizer.step()
    return model.module[0].weight.tolist(), model.module[1].running_mean.tolist()


def test_ranks_may_differ_if_the_user_says_so():
    first, second = on_ranks(2, meant_to_differ)
    assert first[0] != second[0] and first[1] != second[1]


def skips_a_unit_among_fewer_ranks():
    rank = ezpz.setup_torch(timeout=60)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(3)))
    model = ezpz.wrap_model(blocks, dtype="fp32", reshard_after_forward=2)
    with pytest.raises(ezpz.EzpzError, match="give True or False"):
        model[2](model[1 if rank else 0](torch.ones(4))).sum().backward()


def test_resharding_to_fewer_ranks_refuses_different_paths():
    on_ranks(4, skips_a_unit_among_fewer_ranks)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"buffers": "average"}, "use one of mean, sum"),
        ({"buffers": {"runing_mean": "mean"}}, "no buffer of this model"),
        ({"autograd_grad": "sum"}, "use 'mean' or 'local'"),
    ],
)
def test_a_mistyped_rule_fails_on_one_rank_too(options, error):
    with pytest.raises(ezpz.EzpzError, match=error):
        ezpz.wrap_model(nn.BatchNorm1d(2), **options)


class Clamped(nn.Linear):
    """From the call `first` on, `forward` writes to its weight."""

    def __init__(self, write, first=0):
        super().__init__(4, 4)
        self.write, self.first, self.is_due = write, first, not first

    def forward(self, x):
        if self.is_due:
            self.write(self.weight)
        return super().forward(x)


def weights_after_writes(write, first=0, compiles=None, backend="aot_eager"):
    """Return them after 12 calls, with those of the same model unwrapped."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Sequential(Clamped(write, first)), nn.Sequential(nn.Linear(4, 4)))
    calls = [plain, ezpz.wrap_model(model := copy.deepcopy(plain), dtype="fp32")]
    torch.compiler.reset()
    if compiles == "block":
        model[0].compile(backend=backend)
    elif compiles:
        calls[1] = torch.compile(model, backend=backend)
    for step in range(12):
        for one, call in zip((plain, model), calls, strict=True):
            one[0][0].is_due = step >= first
            call(torch.ones(4)).sum().backward()
    return model[0][0].weight.full_tensor(), plain[0][0].weight


def writes_through_numpy():
    ezpz.setup_torch(timeout=60)
    weight = ezpz.wrap_model(Transformer(), dtype="fp32").head.weight
    before = weight.full_tensor().detach()
    for array in (weight.data.numpy(), weight.detach()[0].numpy(), weight.data.numpy()[1:]):
        with pytest.raises(ezpz.EzpzError, match=r"NumPy.*torch\.from_numpy"):
            array[0] = 0
        with pytest.raises(ezpz.EzpzError, match="NumPy"):
            array *= 2
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(array).fill(0)
        assert type(array + 1) is type(pickle.loads(pickle.dumps(array))) is np.ndarray
    for own in (weight.data.numpy().copy(), np.array(weight.data), weight.data.clone().numpy()):
        own *= 2
        weight.data.copy_(torch.from_numpy(own) / 2)
    torch.testing.assert_close(weight.full_tensor(), before)
    with pytest.raises(ezpz.EzpzError, match=r"forward pass of 0 called numpy\(\)"):
        weights_after_writes(lambda w: w.detach().numpy().fill(1))


def test_a_write_through_numpy_is_kept_or_refused():
    on_ranks(2, writes_through_numpy)


def writes_in_a_compiled_part(compiles):
    ezpz.setup_torch(timeout=60)
    for write in (torch.no_grad()(lambda w: w.mul_(0.9)), lambda w: w.data.mul_(0.9)):
        torch.testing.assert_close(*weights_after_writes(write, 10, compiles))


@pytest.mark.heavy
@pytest.mark.parametrize("compiles", ["block", "all"])
def test_a_write_in_a_compiled_part_is_kept(compiles):
    on_ranks(2, writes_in_a_compiled_part, compiles)


def writes_where_the_compiler_leaves_no_trace():
    ezpz.setup_torch(timeout=60)
    with pytest.raises(ezpz.EzpzError, match=r"wrote to 0\.0\.weight .*torch\.no_grad\(\)"):
        weights_after_writes(lambda w: w.data.mul_(0.9), 10, "block", "eager")


def test_a_compiled_write_that_would_be_lost_is_an_error():
    on_ranks(2, writes_where_the_compiler_leaves_no_trace)


def drops_a_model_that_holds_its_optimizer():
    ezpz.setup_torch(timeout=60)
    alive = []
    for use_fsdp in (True, False, True):
        wrapped = ezpz.wrap_model(model := nn.Sequential(nn.Linear(4, 4)), use_fsdp, "fp32")
        model.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        (wrapped(torch.ones(4)).sum() + model[0].weight.square().sum()).backward()
        model.optimizer.step()
        copy.deepcopy(model.optimizer)
        alive.append(weakref.ref(model))
        del model, wrapped
    gc.collect()
    ezpz.wrap_model(model := nn.Linear(1, 1), use_fsdp=False)
    gc.collect()
    model(torch.ones(1) * ezpz.get_rank()).sum().backward()
    assert model.weight.grad == 0.5  # Without its wrapper, a model is still looked after.
    return [model() is not None for model in alive[:2]]


def trains_after_a_model_that_only_one_rank_has_freed():
    rank = ezpz.setup_torch(timeout=20)
    gc.disable()
    for is_first in (True, False):
        model = ezpz.wrap_model(nn.Linear(2, 2 + is_first), use_fsdp=False)
        if rank == 0:
            gc.collect()
        for _ in range(3):
            x = torch.full((1, 2), rank + 1.0)
            (model(x) if is_first else x @ model.module.weight).sum().backward()
    return model.module.weight.grad.tolist()


def test_the_ranks_need_not_free_a_model_at_the_same_moment():
    assert on_ranks(2, trains_after_a_model_that_only_one_rank_has_freed) == [[[4.5] * 2] * 2] * 2


CRASHES = """
import ezpz, torch
rank = ezpz.setup_torch(timeout=60)
model = ezpz.wrap_model(torch.nn.Linear(2, 2), dtype="fp32")
if rank == 1:
    raise RuntimeError("a bad batch")
model(torch.ones(2)).sum().backward()
"""


def test_a_rank_that_crashes_is_blamed_for_its_own_error():
    said = command("launch", "-np", 2, sys.executable, "-c", CRASHES, status=1).stderr
    assert re.search(r"rank 1 on \S+ exited with 1: RuntimeError: a bad batch$", said)


def test_a_model_that_holds_its_optimizer_is_freed():
    assert on_ranks(2, drops_a_model_that_holds_its_optimizer) == [[False, False]] * 2
