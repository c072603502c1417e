"""torch's private API: that each use still behaves as ezpz expects, and that there is no other."""

import ast
import functools
import re
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shared_launch import SharedLaunch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import ezpz
from ezpz import torch_private as private

PACKAGE = Path(ezpz.__file__).parent
TWO_RANKS = SharedLaunch(2)

# These run on their own in an image, where ezpz cannot be imported.
STAND_ALONE = ("doctor/probe.py", "fabric/probe.py", "node/hook/")
# Private names of Python's, Hugging Face's and ezpz's own, which a file may use and not define.
NOT_TORCHS = {
    *("_replace", "_asdict", "_fields", "_exit", "_getframe", "_current_frames", "_reconstructor"),
    *("_make", "_register_atexit", "_run_exitfuncs", "_option_string_actions"),
    *("_init_weights", "_no_split_modules"),
    *("_origin", "_ezpz_plain_class"),
}


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def names_in_torch_private():
    tree = ast.parse(Path(private.__file__).read_text())
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names |= {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return set(filter(is_private, names))


def private_uses(source):
    """Return the private names in a file that it does not define itself, or that are torch's."""
    nodes, torchs, own, found = (
        list(ast.walk(ast.parse(source))),
        names_in_torch_private(),
        set(),
        [],
    )
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.update([node.attr] if ast.unparse(node.value) == "self" else [])
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            ]
            found += [path for path in paths if re.match(r"torch\.(\w+\.)*_[a-zA-Z]", path)]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_on_self = ast.unparse(node.value) in ("self", "cls")
            if node.attr not in own or (node.attr in torchs and not is_on_self):
                found.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            strings = [str(arg.value) for arg in node.args[1:2] if isinstance(arg, ast.Constant)]
            found += [name for name in strings if is_private(name) and name not in own]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in torchs or re.fullmatch(r"torch\.(\w+\.)*_[a-zA-Z][\w.]*", node.value):
                found.append(node.value)
        elif isinstance(node, ast.ClassDef) and node.bases:
            found += [
                f.name for f in node.body if isinstance(f, ast.FunctionDef) and f.name in torchs
            ]
    return set(found) - NOT_TORCHS


def test_no_other_file_uses_a_private_name_of_torchs():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        name, source = str(file.relative_to(PACKAGE)), file.read_text()
        uses_torch = re.search(r"^\s*(import|from) .*\btorch(\b|_private)", source, re.MULTILINE)
        if uses_torch and not name.startswith((*STAND_ALONE, "torch_private.py")):
            found[name] = private_uses(source)
    assert len(found) > 40 and {name: uses for name, uses in found.items() if uses} == {}
    assert all((PACKAGE / name).exists() for name in STAND_ALONE)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "torch._C._anything_new()",
        "tensor._version",
        "self._parameters = module._parameters",
        "getattr(module, '_anything_new')",
        "vars(module)['_forward_hooks']",
        "class Mine(Theirs):\n  def run(self): self._inherited()",
        "class Mine(Theirs):\n  def _to_sharded(self): pass",
    ],
)
def test_the_scan_finds(source):
    assert private_uses(source)


def test_every_name_has_a_test():
    tree = ast.parse(Path(private.__file__).read_text())
    names = {*private._IMPORTED_AT_FIRST_USE}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.add(node.targets[0].id)
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == {"F", "logger"}


def test_a_dropped_metric_is_reported_once(capsys, monkeypatch):
    monkeypatch.setattr(private, "_dropped_metrics", set())
    for _ in range(2):
        private.warn_metric_dropped("A metric", AttributeError("gone"))
    assert capsys.readouterr().out.count("A metric cannot be measured") == 1


def leaf():
    return torch.ones(2, requires_grad=True)


def test_callbacks_run_in_order_at_the_end_of_a_backward_pass():
    x, events = leaf(), []

    def hook(_):
        events.append(private.is_autograd_running())
        private.call_after_backward(lambda: private.call_after_backward(lambda: events.append(2)))
        private.call_after_backward(lambda: events.append(x.grad.tolist()))

    x.register_hook(hook)
    x.sum().backward()
    assert events == [True, [1, 1], 2] and not private.is_autograd_running()


def test_a_hook_can_tell_autograd_grad_from_backward():
    x, answers = leaf(), []
    x.register_hook(lambda _: answers.append(private.is_inside_autograd_grad()))
    x.sum().backward()
    torch.autograd.grad(x.sum(), x)
    assert answers == [False, True]


def test_autograd_nodes_are_numbered_in_order():
    number = private.next_autograd_node_number()
    assert private.autograd_node_number(leaf() * 2) == number
    assert private.next_autograd_node_number() == number + 1


def test_gradient_hooks_can_be_listed_and_copied():
    old, new, calls = leaf(), leaf(), []
    assert private.gradient_hooks(old) == [] and not private.has_post_accumulate_hooks(old)
    old.register_hook(torch.neg)
    old.register_post_accumulate_grad_hook(calls.append)
    assert private.gradient_hooks(old) == [torch.neg] and private.has_post_accumulate_hooks(old)
    private.copy_gradient_hooks(old, new)
    new.sum().backward()
    assert new.grad.tolist() == [-1, -1] and len(calls) == 1 and calls[0] is new


def test_versions_and_views():
    x = torch.ones(2)
    version = private.tensor_version(x)
    x.data.add_(1)
    assert private.tensor_version(x) == version
    x[0] = 3
    assert private.tensor_version(x) > version
    assert private.is_view(x[:1]) and not private.is_view(x)


class Recording(torch.Tensor):
    names = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.names.append(func.__name__)
        return super().__torch_function__(func, types, args, kwargs)


def test_torch_function_can_be_turned_off():
    x = torch.ones(2).as_subclass(Recording)
    with private.DisableTorchFunctionSubclass():
        assert not private.is_torch_function_enabled() and type(x + 1) is torch.Tensor
    assert private.is_torch_function_enabled() and type(x + 1) is Recording


def test_operations_on_lists_of_tensors():
    tensors = [torch.ones(2, 2), torch.zeros(1)]
    flat = private.flatten_tensors(tensors)
    assert flat.tolist() == [1, 1, 1, 1, 0]
    private.foreach_copy(tensors, private.unflatten_tensors(flat + 1, tensors))
    assert [norm.item() for norm in private.foreach_norm(tensors, 1, None)] == [8, 1]
    for name in private.PRIVATE_FUNCTIONS_SAFE_ON_SHARDS:
        assert getattr(torch if hasattr(torch, name) else torch.Tensor, name).__name__ == name


def test_a_subclass_can_be_clipped_in_whole_lists():
    private.allow_foreach_on(Recording)
    x = leaf()
    x.grad = torch.ones(2).as_subclass(Recording)
    nn.utils.clip_grad_norm_([x], 1.0)
    assert f"{private.FOREACH_PREFIX}norm" in Recording.names
    assert Recording in sys.modules["torch.optim.optimizer"]._foreach_supported_types


def test_pytree():
    tree = {"a": [1, (2,)]}
    leaves, structure = private.pytree.tree_flatten(tree, is_leaf=lambda x: isinstance(x, tuple))
    assert leaves == [1, (2,)] and private.pytree.tree_unflatten(leaves, structure) == tree
    assert private.pytree.tree_map(str, private.pytree.tree_leaves(tree)) == ["1", "2"]
    # Checkpoints store these names.
    paths = [path for path, _ in private.pytree.tree_flatten_with_path(tree)[0]]
    assert list(map(private.pytree.keystr, paths)) == ["['a'][0]", "['a'][1][0]"]
    assert private.pytree.tree_map_with_path(lambda path, _: len(path), tree) == {"a": [2, (3,)]}


def test_the_bases_of_torchs_layers():
    assert all(issubclass(k, private.BatchNormBase) for k in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, private.BatchNormBase)
    assert issubclass(nn.InstanceNorm1d, private.InstanceNormBase)
    assert issubclass(nn.ConvTranspose2d, private.ConvBase)


def test_a_modules_own_tables_are_live():
    module, weight = nn.BatchNorm1d(2), nn.Parameter(torch.ones(1))
    private.own_parameters(module)["weight"] = private.own_buffers(module)["running_var"] = weight
    private.own_children(module)["child"] = nn.ReLU()
    assert module.weight is module.running_var is weight and len(list(module.children())) == 1
    module.register_buffer("cache", torch.ones(1), persistent=False)
    saved = [private.is_in_state_dict(module, name) for name in ("bias", "running_mean", "cache")]
    assert saved == [True, True, False]
    private.convert_module_tensors(module, torch.Tensor.double)
    assert module.bias.dtype == module.cache.dtype == torch.float64


def test_plain_attributes_leave_out_what_holds_weights():
    for module in (nn.LSTM(2, 2), prune.identity(nn.Linear(2, 2), "weight"), nn.BatchNorm1d(2)):
        module.mask = torch.ones(1)
        leaves = private.pytree.tree_leaves(dict(private.plain_attributes(module)))
        assert [id(x) for x in leaves if torch.is_tensor(x)] == [id(module.mask)]


def test_layers_initialise_themselves():
    for layer in (nn.Linear(4, 4), nn.MultiheadAttention(4, 1)):
        weight = nn.init.zeros_(next(layer.parameters()))
        next(getattr(layer, name) for name in private.RESET_METHODS if hasattr(layer, name))()
        assert weight.all()


def test_a_modules_hooks():
    module, calls = nn.ReLU(), []
    first = module.register_forward_hook(lambda *_: calls.append("first"))
    module.register_forward_hook(lambda *_: calls.append("second"))
    module.register_forward_pre_hook(lambda *_: calls.append("before"))
    private.forward_hooks(module).move_to_end(first.id)
    private.forward_pre_hooks(module).clear()
    module(torch.ones(1))
    private.add_load_state_dict_pre_hook(module, lambda state, prefix, *_: calls.append(prefix))
    nn.Sequential(module).load_state_dict({})
    assert calls == ["second", "first", "0."]


def test_which_optimizers_take_load_hooks():
    assert private.accepts_load_state_dict_hooks(torch.optim.SGD([leaf()]))
    assert not private.accepts_load_state_dict_hooks(object.__new__(torch.optim.SGD))


@TWO_RANKS.case()
def sets_the_dataloaders_handler():
    assert not private.is_dataloader_signal_handler(signal.getsignal(signal.SIGCHLD))
    list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork"))
    assert private.is_dataloader_signal_handler(signal.getsignal(signal.SIGCHLD))


@TWO_RANKS.case()
def compiles():
    is_compiling = private.disable_dynamo(lambda: torch.compiler.is_compiling())
    graphs, function = private.compiled_graph_count(), lambda x: (x + 1, is_compiling())
    assert not torch.compile(function, backend="eager")(torch.ones(1))[1]
    assert private.compiled_graph_count() > graphs and private.is_compiler_imported()

    layer = nn.Linear(1, 1)
    wrapper = torch.compile(layer, backend="eager")
    assert private.module_inside_compiled(wrapper) is layer and private.is_compiled(wrapper)
    assert private.module_inside_compiled(layer) is None and not private.is_compiled(layer)
    layer.compile(backend="eager")
    assert private.is_compiled(layer)
    name, _ = next(nn.Sequential(torch.compile(checkpoint_wrapper(layer))).named_parameters())
    assert name.split(".") == ["0", *private.WRAPPER_MODULE_NAMES, "weight"]


class Operators(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_recomputing = private.is_recomputing_forward(sys._getframe())
        self.seen.append((func.overloadpacket.__name__, is_recomputing))
        return func(*args, **(kwargs or {}))


def test_the_names_of_fused_kernels():
    query = torch.ones(1, 1, 2, 8)
    with Operators() as operators:
        nn.functional.scaled_dot_product_attention(query, query, query)
    assert any(name.startswith(private.ATTENTION_KERNEL_PREFIX) for name, _ in operators.seen)
    for name in private.FUSED_RECURRENT_KERNELS:
        first, second, *_ = getattr(torch.ops.aten, name).default._schema.arguments
        assert first.name == "input" and second.name.startswith("weight")
    assert private.is_composite_operator(torch.ops.aten.linear.default)
    assert not private.is_composite_operator(torch.ops.aten.mm.default)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_told_from_the_backward_pass(reentrant):
    with Operators() as operators:
        checkpoint(lambda x: x.sin().exp(), leaf(), use_reentrant=reentrant).sum().backward()
    found = [entry for entry in operators.seen if entry[0] in ("sin", "cos")]
    assert found == [("sin", False), ("sin", True), ("cos", False)]


def test_fake_tensors():
    with private.new_fake_tensor_mode():
        assert private.is_fake_mode_active()
        fake = torch.empty(2**40, 2)
    assert not private.is_fake_mode_active()
    assert type(fake @ torch.ones(2)) is private.FakeTensor
    with pytest.raises(RuntimeError, match="data pointer"):
        fake.data_ptr()
    assert sys.modules[private.FakeTensor.__module__].log.name == private.FAKE_TENSOR_LOGGER


def test_placements_say_what_they_cut():
    placements = Replicate(), Partial(), Shard(1), _StridedShard(0, split_factor=4)
    assert [private.placement_cut(each) for each in placements] == [None, None, (1, 1), (0, 4)]


def test_a_shards_place_in_a_file_takes_its_fields_in_order():
    place = private.StorageInfo("file", 1, 2)
    assert (place.relative_path, place.offset, place.length) == ("file", 1, 2)


@TWO_RANKS.case()
def uses_dtensors():
    rank = ezpz.setup_torch()
    mesh = ezpz.init_device_mesh_safe("cpu", (2,))
    whole = torch.arange(6.0).view(3, 2)
    tensor = distribute_tensor(whole, mesh, [Shard(0)])
    shard, slices = private.local_shard_and_slices(tensor)
    assert slices == private.local_shard_slices((3, 2), mesh, [Shard(0)]) and len(shard) == 2 - rank
    assert torch.equal(whole[slices], shard)
    assert private.local_shard_and_slices(whole)[1] == (slice(0, 3), slice(0, 2))
    assert private.local_tensor(tensor) is private.local_tensor(tensor)

    local = shard.double() * 2
    new = DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    private.set_dtensor_data(tensor, new, local)
    assert private.local_tensor(tensor) is local and tensor.dtype == torch.float64
    again = private.dtensor_from_spec(local, private.dtensor_spec(tensor))
    assert torch.equal(again.full_tensor(), whole.double() * 2)


@TWO_RANKS.case()
def uses_process_groups():
    rank = ezpz.setup_torch()
    private.default_rendezvous_store().set(f"from {rank}", str(rank))
    assert private.default_rendezvous_store().get(f"from {1 - rank}") == str(1 - rank).encode()
    earlier, group = private.all_process_groups(), dist.new_group()
    assert private.all_process_groups() - earlier == {group}
    count = private.started_collective_count(group)
    dist.all_reduce(torch.ones(1), group=group)
    assert private.started_collective_count(group) == count + 1

    mesh = ezpz.init_device_mesh_safe("cpu", (2, 1), mesh_dim_names=("a", "b"))
    flat = private.flatten_mesh(mesh, "ab")
    assert flat.shape == (2,) and flat.get_group() is private.flatten_mesh(mesh, "ab").get_group()

    private.set_group_timeout(group, timedelta(seconds=0.1))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def record_calls(owner, name, calls):
    method = getattr(owner, name)

    def recorded(*args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    setattr(owner, name, recorded)


@TWO_RANKS.case()
def uses_ddp():
    ezpz.setup_torch()
    layer, calls = nn.BatchNorm1d(2), []
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert private.ddp_ignored_names(layer) == {"bias"}
    model = DistributedDataParallel(layer)
    assert all(name in vars(model) for name in private.DDP_REDUCER_ATTRIBUTES)
    record_calls(model, private.DDP_BUFFER_SYNC_METHOD, calls)
    model(torch.randn(3, 2)).sum().backward()
    assert len(calls) == 1
    with private.inside_ddp_forward(model):
        assert DistributedDataParallel._get_active_ddp_module() is model
    args, kwargs = private.inputs_to_device((1, [2]), {"a": 3}, torch.device("cpu"))
    assert (args, kwargs) == ((1, [2]), {"a": 3})

    mixed = type("Mixed", (private.DdpWithoutStaticGraph, DistributedDataParallel), {})
    assert DistributedDataParallel(nn.Linear(1, 1), static_graph=True).static_graph
    assert mixed._set_static_graph is not DistributedDataParallel._set_static_graph


def sharded_pair(**options):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    for module in (model[0], model[1], model):
        fully_shard(module, **options)
    return model


@TWO_RANKS.case()
def uses_fsdps_state():
    ezpz.setup_torch()
    model, calls = sharded_pair(), []
    (group,) = private.fsdp_param_groups(model[0])
    assert type(group) is private.FSDPParamGroup and private.fsdp_param_groups(model) == []
    added = vars(model[0]).keys() - vars(nn.Linear(1, 1)).keys()
    assert added and added <= set(private.attributes_added_by_torch())

    private.initialise_fsdp_root(model, [("", model), ("0", model[0])])
    assert [private.is_fsdp_initialised(m) for m in (model, *model)] == [True, True, False]
    model = sharded_pair()
    methods = [found for m in (model, *model) for found in private.fsdp_methods_that_wait(m)]
    for owner, name in methods:
        record_calls(owner, name, calls)
    model(leaf().sum() * torch.ones(3)).sum().backward()
    assert set(calls) == {name for _, name in methods} and len(set(calls)) == 4

    output = model(torch.ones(3))
    gather = private.fsdp_pre_backward_hook(model[0])
    output.register_hook(lambda gradient: calls.append(type(model[0].weight)) or gather(gradient))
    output.register_hook(lambda _: calls.append(type(model[0].weight)))
    output.sum().backward()
    assert [kind for kind in calls if isinstance(kind, type)] == [DTensor, nn.Parameter]

    assert private.is_last_fsdp_backward(model)
    model.set_is_last_backward(False)
    assert not private.is_last_fsdp_backward(model)


@TWO_RANKS.case()
def recovers_fsdp_from_exceptions():
    ezpz.setup_torch()
    model = sharded_pair()
    state = model._get_fsdp_state()
    with pytest.raises(RuntimeError):
        model(torch.ones(5))
    assert state._state_ctx.iter_forward_root and state._training_state.name == "FORWARD"
    private.reset_fsdp_forward_state(model)
    assert not state._state_ctx.iter_forward_root and state._training_state.name == "IDLE"

    model = sharded_pair()
    state, output = model._get_fsdp_state(), model(torch.ones(3))
    output.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    assert state._state_ctx.post_backward_final_callback_queued
    private.reset_fsdp_backward_state(model)
    assert not state._state_ctx.post_backward_final_callback_queued
    assert state._training_state.name == "IDLE"


def recording_subclass(mixin, base, names, calls):
    def recorded(self, name, *args, **kwargs):
        calls.add(name)
        return getattr(super(subclass, self), name)(*args, **kwargs)

    members = {name: functools.partialmethod(recorded, name) for name in names}
    subclass = type("Recording", (mixin, base), members)
    return subclass


@TWO_RANKS.case()
def overrides_fsdps_records():
    ezpz.setup_torch()
    model, calls = (
        sharded_pair(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float64)),
        set(),
    )
    (group,) = private.fsdp_param_groups(model[0])
    (weight,) = group.fsdp_params
    of_group = {"choose_dtypes", "free_unsharded", *private.FsdpGroupMixin.overridden_methods}
    of_weight = {"set_on_modules", *private.FsdpParamMixin.overridden_methods}
    recording_subclass(private.FsdpGroupMixin, private.FSDPParamGroup, of_group, calls).take_over(
        group
    )
    recording_subclass(private.FsdpParamMixin, private.FSDPParam, of_weight, calls).take_over(
        weight
    )
    assert not hasattr(weight, "whole_param")
    assert weight.home == private.ParamModuleInfo(model[0], "weight")

    def in_forward(layer, _):
        assert layer.weight is weight.whole_param and layer.weight.shape == (3, 3)
        assert group.pass_state == private.TrainingState.FORWARD

    model[0].register_forward_pre_hook(in_forward)
    model(torch.ones(3)).sum().backward()
    assert calls == of_group | of_weight
    assert (group.gradient_dtype, group.reduction_dtype) == (torch.float32, torch.float64)
    assert weight.sharded_state == private.ShardedState.SHARDED and weight.padded_shard.numel() == 6
    assert weight.local_shard is private.local_tensor(model[0].weight)

    assert group.pending_gather is None
    group.unshard()
    assert group.pending_gather is not None
    group.wait_for_unshard()
    whole = torch.empty(2)
    group.gather_function(whole, torch.tensor([float(dist.get_rank())]), group.gather_group)
    assert whole.tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        *(sets_the_dataloaders_handler, compiles, uses_dtensors, uses_process_groups, uses_ddp),
        *(uses_fsdps_state, recovers_fsdp_from_exceptions, overrides_fsdps_records),
    ],
)
def test_on_two_ranks(function):
    TWO_RANKS.run(function)


def test_an_override_that_fsdp_would_no_longer_call_is_an_error():
    class FSDPParam:
        def reset_sharded_param(self): ...

    with pytest.raises(ezpz.EzpzError, match=r"has no FSDPParam\._setattr_on_modules"):
        private.FsdpParamMixin.take_over(FSDPParam())


def test_fsdp1s_block_can_be_decorated(monkeypatch):
    original = vars(FullyShardedDataParallel)["state_dict_type"]
    monkeypatch.setattr(FullyShardedDataParallel, "state_dict_type", original)
    private.decorate_fsdp1_state_dict_type(lambda block: lambda *args: (block, args))
    assert FullyShardedDataParallel.state_dict_type(1) == (original.__func__, (1,))


def test_a_data_loaders_iterator_tells_how_far_it_is():
    loader, twin = (DataLoader(data, 2, shuffle=True) for data in [range(7)] * 2)
    first = next(batches := iter(loader)).tolist()
    assert private.running_iterator_of(loader) is batches
    assert private.running_iterator_of(twin) is None
    assert private.batches_yielded(batches) == 1
    remaining = private.remaining_indices(batches)
    assert remaining == [batch.tolist() for batch in batches]
    assert sorted(sum(remaining, first)) == [*range(7)]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    batches = iter(DataLoader(Stream(), 2))
    assert [private.has_read_to_the_end(batches) for _ in batches] == [False, True]


def test_only_an_optimizer_that_torch_set_up_takes_step_hooks():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    things = optimizer, object.__new__(torch.optim.SGD), None
    assert [private.accepts_step_hooks(thing) for thing in things] == [True, False, False]


def has_same_gradients_in_first_and_second_step():
    ezpz.setup_torch(seed=1)
    inputs, results = torch.randn(4, 33), []
    for is_fixed in (False, True):
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(33, 33) for _ in range(3))))
        if is_fixed:
            private.fix_ddp_buckets(model)
        assert all(parameter.grad is None for parameter in model.parameters())
        steps = []
        for _ in range(2):
            model(inputs).square().sum().backward()
            steps.append([parameter.grad.tolist() for parameter in model.parameters()])
            model.zero_grad()
        results.append(steps[0] == steps[1])
    return results


@pytest.mark.heavy
def test_fixed_buckets_make_ddps_first_step_round_like_the_others():
    assert on_ranks(3, has_same_gradients_in_first_and_second_step) == [[False, True]] * 3


def test_an_optimizer_shows_that_it_has_a_scheduler():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not private.has_lr_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.has_lr_scheduler(optimizer)


def test_persistent_workers_can_start_without_a_draw_and_can_be_ended():
    loader, before = DataLoader([1], num_workers=1, persistent_workers=True), torch.get_rng_state()
    with private.persistent_workers_seeded_apart():
        assert len(list(loader)) == 1
    assert torch.equal(torch.get_rng_state(), before)
    private.end_persistent_workers(loader)
    assert len(list(loader)) == 1
    assert not torch.equal(torch.get_rng_state(), before)
