"""Every use of torch's private API in ezpz, each under a plain name.

When a new torch changes one of them, tests/test_torch_private.py says which, and the repair is
here. Importing this file touches no private name, so such a change breaks only what uses it.
Code that a metric depends on catches the error and calls `warn_metric_dropped`.
"""

import contextlib
import gc
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ezpz.common.errors import EzpzError
from ezpz.log import get_logger

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

logger = get_logger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_FSDP = "torch.distributed.fsdp._fully_shard"
_IMPORTED_AT_FIRST_USE = {
    "BatchNormBase": ("torch.nn.modules.batchnorm", "_BatchNorm"),
    "ConvBase": ("torch.nn.modules.conv", "_ConvNd"),
    "DisableTorchFunctionSubclass": ("torch._C", "DisableTorchFunctionSubclass"),
    "FSDPParam": (f"{_FSDP}._fsdp_param", "FSDPParam"),
    "FSDPParamGroup": (f"{_FSDP}._fsdp_param_group", "FSDPParamGroup"),
    "FakeTensor": ("torch._subclasses.fake_tensor", "FakeTensor"),
    "InstanceNormBase": ("torch.nn.modules.instancenorm", "_InstanceNorm"),
    "ParamModuleInfo": (f"{_FSDP}._fsdp_param", "ParamModuleInfo"),
    "ShardedState": (f"{_FSDP}._fsdp_param", "ShardedState"),
    "StorageInfo": ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    "TorchDispatchMode": ("torch.utils._python_dispatch", "TorchDispatchMode"),
    "TrainingState": (f"{_FSDP}._fsdp_common", "TrainingState"),
    "pytree": ("torch.utils", "_pytree"),
}
_dropped_metrics: set[str] = set()


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_AT_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _IMPORTED_AT_FIRST_USE[name]
    globals()[name] = getattr(importlib.import_module(module), attribute)
    return globals()[name]


def warn_metric_dropped(metric: str, error: BaseException) -> None:
    """Warn, once in a process, that `metric` is not measured because this torch raised `error`."""
    if metric not in _dropped_metrics:
        _dropped_metrics.add(metric)
        message = "%s cannot be measured with torch %s (%r). The training goes on."
        logger.warning(message, metric, torch.__version__, error)


# Autograd


def is_autograd_running() -> bool:
    """Say whether this thread is inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queue a callback for the end of the running backward pass. Callbacks run in order."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_inside_autograd_grad() -> bool:
    """In a leaf's gradient hook, say whether `torch.autograd.grad` asked for that gradient."""
    try:  # It refuses to answer for a leaf whose gradient is returned and not stored.
        torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:
        return True
    return False


def next_autograd_node_number() -> int:
    """Return the sequence number that this thread's next autograd node will have."""
    return torch._C._autograd._get_sequence_nr()


def autograd_node_number(tensor: Any) -> int:
    """Return the sequence number of the autograd node that computed a tensor."""
    return tensor.grad_fn._sequence_nr()  # type: ignore[no-any-return]


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Return the hooks that were given to a tensor's `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    """Say whether a tensor has a hook from `register_post_accumulate_grad_hook`."""
    return bool(tensor._post_accumulate_grad_hooks)


def copy_gradient_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give `new` both kinds of gradient hooks that `old` has."""
    if old._backward_hooks is not None:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks is not None:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


# Tensors

FOREACH_PREFIX = "_foreach_"
"""Begins the name of an operation's form for lists of tensors."""
PRIVATE_FUNCTIONS_SAFE_ON_SHARDS = (
    *("_is_view", "_has_compatible_shallow_copy_type", "_is_zerotensor"),
    *("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"),
    "_amp_foreach_non_finite_check_and_unscale_",
)
"""These read no values of a tensor, or DTensor handles them across the ranks."""


def tensor_version(tensor: torch.Tensor) -> int:
    """Return a counter of the in-place writes to a tensor. Writes through `.data` escape it."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is a view of another."""
    return tensor._is_view()


def is_torch_function_enabled() -> bool:
    """Say whether tensor subclasses' `__torch_function__` is being called."""
    return bool(torch._C._is_torch_function_enabled())


def flatten_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join tensors into a 1-D tensor. A single tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def unflatten_tensors(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Split a 1-D tensor into views with the shapes of the tensors in `like`."""
    return torch._utils._unflatten_dense_tensors(flat, like)  # type: ignore[no-any-return]


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source tensor into its target tensor, with `torch._foreach_copy_`."""
    torch._foreach_copy_(targets, sources)


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: Any) -> Any:
    """Return each tensor's vector norm, with few kernels."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def allow_foreach_on(subclass: type[torch.Tensor]) -> None:
    """Let torch's optimizers and `clip_grad_norm_` use foreach kernels on a tensor subclass."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(module)._foreach_supported_types.append(subclass)


# DTensors


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Return the very tensor that holds a DTensor's shard. Unlike `to_local`, it skips autograd."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def dtensor_spec(dtensor: Any) -> Any:
    """Return the object that holds a DTensor's mesh, placements, shape and dtype."""
    return dtensor._spec


def dtensor_from_spec(local: torch.Tensor, spec: Any) -> "DTensor":
    """Return a DTensor around `local`. Unlike `from_local`, this leaves it on its device."""
    from torch.distributed.tensor import DTensor

    return DTensor(local, spec, requires_grad=False)


def set_dtensor_data(dtensor: Any, new: Any, local: torch.Tensor) -> None:
    """Do `dtensor.data = new`, where `new` holds `local`. torch alone would keep the old shard."""
    dtensor.data, dtensor._local_tensor, dtensor._spec = new, local, new._spec


def placement_cut(placement: Any) -> tuple[int, int] | None:
    """Return the dimension that a placement shards and its split factor, or None if it shards none.

    The factor is above 1 for a strided shard: it is the number of parts that other cuts made first.
    """
    if placement.is_replicate() or placement.is_partial():
        return None
    return int(placement.dim), int(getattr(placement, "split_factor", 1))


def local_shard_slices(shape: Sequence[int], mesh: Any, placements: Any) -> tuple[slice, ...]:
    """Return where this rank's shard lies in a whole tensor of this shape."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def local_shard_and_slices(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """Return what this rank holds of any tensor, and where that lies in the whole."""
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    slices = local_shard_slices(tensor.shape, tensor.device_mesh, tensor.placements)
    return tensor._local_tensor.detach(), slices


# Modules and optimizers

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""The methods by which torch's layers initialise themselves. Attention has the second."""


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's direct parameters. Writing to it runs no hook."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's direct buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's direct children."""
    return module._modules


def is_in_state_dict(module: nn.Module, name: str) -> bool:
    """Say whether a module's parameter or buffer is saved, as all but non-persistent ones are."""
    return name not in module._non_persistent_buffers_set


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield a module's attributes, without its parameters, buffers, children and their caches."""
    for name, value in vars(module).items():
        # Recurrent layers, pruning and the older weight norms renew these in each forward pass.
        is_cache = f"{name}_g" in module._parameters or f"{name}_orig" in module._parameters
        if not is_cache and name not in ("_parameters", "_buffers", "_modules", "_flat_weights"):
            yield name, value


def forward_hooks(module: nn.Module) -> Any:
    """Return the live, ordered dict of a module's forward hooks, by their handles' ids."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Any:
    """Return the live, ordered dict of a module's forward pre-hooks."""
    return module._forward_pre_hooks


def add_load_state_dict_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Have `hook(state, prefix, ...)` called before a module loads a state dict."""
    module._register_load_state_dict_pre_hook(hook)


def convert_module_tensors(module: nn.Module, convert: Callable[[Any], Any]) -> None:
    """Replace each parameter and buffer as `module.to` does, which lets FSDP follow."""
    module._apply(convert)


def accepts_load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether an optimizer takes `load_state_dict` hooks, which a wrapper of one may not."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def accepts_step_hooks(thing: object) -> bool:
    """Return whether this is an optimizer that was set up by torch, as a wrapper may not be."""
    is_optimizer = isinstance(thing, torch.optim.Optimizer)
    return is_optimizer and "_optimizer_step_post_hooks" in vars(thing)


def has_lr_scheduler(thing: object) -> bool:
    """Return whether this is an optimizer for which one of torch's schedulers has been made."""
    is_optimizer = isinstance(thing, torch.optim.Optimizer)
    return is_optimizer and hasattr(thing.step, "_wrapped_by_lr_sched")  # type: ignore[attr-defined]


@contextlib.contextmanager
def persistent_workers_seeded_apart() -> Iterator[None]:
    """In a block, keep a DataLoader from drawing a seed when it starts persistent workers.

    It does so once in each process, so after a resume all later random numbers would be others.
    """
    kind: Any = torch.utils.data.DataLoader
    plain = kind._get_iterator

    def start_workers(loader: Any) -> Any:
        if not loader.persistent_workers or loader.generator is not None:
            return plain(loader)
        loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        try:
            return plain(loader)
        finally:
            loader.generator = None

    kind._get_iterator = start_workers
    try:
        yield
    finally:
        kind._get_iterator = plain


def end_persistent_workers(loader: Any) -> None:
    """Have a DataLoader let go of its workers, which its next pass starts again."""
    loader._iterator = None


def running_iterator_of(loader: Any) -> Any:
    """Return the iterator that a program has made of a DataLoader and begun to use, if any."""
    kind = torch.utils.data.dataloader._BaseDataLoaderIter
    iterators = (thing for thing in gc.get_objects() if issubclass(type(thing), kind))
    own = [x for x in iterators if vars(x).get("_dataset") is loader.dataset]
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        own = [x for x in own if x._index_sampler is loader._index_sampler]
    return max(filter(batches_yielded, own), key=batches_yielded, default=None)


def batches_yielded(iterator: Any) -> int:
    """Return how many batches a DataLoader's iterator has given to the program."""
    return int(iterator._num_yielded)


def has_read_to_the_end(iterator: Any) -> bool:
    """Return whether a DataLoader's iterator met its data set's end while filling a batch."""
    return bool(getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False))


def remaining_indices(iterator: Any) -> list[Any]:
    """Return the indices that a DataLoader's iterator has yet to fetch, and leave them to it."""
    remaining = list(iterator._sampler_iter)
    iterator._sampler_iter = iter(remaining)
    return remaining


def is_dataloader_signal_handler(handler: object) -> bool:
    """Say whether a SIGCHLD handler is torch's, which raises when a DataLoader's worker dies."""
    return getattr(handler, "__module__", None) == "torch.utils.data._utils.signal_handling"


# torch.compile

WRAPPER_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
"""What torch.compile's and activation checkpointing's wrappers add to a tensor's name."""


def disable_dynamo(function: F) -> F:
    """Keep torch.compile out of a function, without importing Dynamo as the public API does."""
    disable: Callable[[F], F] = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    return disable(function)


def module_inside_compiled(module: nn.Module) -> nn.Module | None:
    """Return the module in a wrapper that `torch.compile` returned, or None for any other."""
    return module._modules.get("_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    """Say whether a module is torch.compile's wrapper, or had its `compile()` called."""
    return bool(module._compiled_call_impl) or "_orig_mod" in module._modules


def is_compiler_imported() -> bool:
    """Say whether torch.compile has been imported, without which nothing can be compiled."""
    return "torch._dynamo" in sys.modules


def compiled_graph_count() -> int:
    """Return how many graphs torch.compile has made in this process."""
    return torch._dynamo.utils.counters["stats"].get("unique_graphs", 0)


# Counting FLOPs

FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
ATTENTION_KERNEL_PREFIX = "_scaled_dot_product"
FUSED_RECURRENT_KERNELS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")


def new_fake_tensor_mode() -> Any:
    """Return a mode in which new tensors have no memory. Real tensors may be mixed with them."""
    from torch._functorch import config
    from torch._subclasses.fake_tensor import FakeTensorMode

    # A kernel that is launched from Python must fail, and not get a null pointer.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake_mode_active() -> bool:
    """Say whether a fake tensor mode has been entered."""
    return torch._guards.active_fake_mode() is not None


def is_composite_operator(overload: Any) -> bool:
    """Say whether an aten operator is defined by other operators, as `linear` is."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def is_recomputing_forward(frame: FrameType | None) -> bool:
    """Say whether the stack `frame` is in a forward pass that activation checkpointing reruns."""
    if not is_autograd_running():
        return False
    while frame and frame.f_code.co_name != "_engine_run_backward":
        is_module_call = frame.f_code.co_name == "_call_impl"
        if is_module_call or frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


# Process groups


def default_rendezvous_store() -> Any:
    """Return the key-value store of the default process group."""
    if hasattr(dist.distributed_c10d, "_get_default_store"):
        return dist.distributed_c10d._get_default_store()
    world: Any = dist.group.WORLD
    return world.get_group_store()


def all_process_groups() -> set[dist.ProcessGroup]:
    """Return every process group that this rank belongs to."""
    return set(dist.distributed_c10d._world.pg_map)


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change how long a group's collectives wait. Only NCCL and gloo allow it."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def started_collective_count(group: Any) -> int:
    """Return how many collectives a group has begun. Some backends raise a RuntimeError."""
    return group._get_sequence_number_for_group()  # type: ignore[no-any-return]


def flatten_mesh(mesh: Any, name: str) -> Any:
    """Return a 1-D mesh of the same ranks. The first call makes its process group."""
    return mesh._flatten(name)


# DDP

DDP_REDUCER_ATTRIBUTES = ("reducer", "logger", "_join_config")
"""The attributes that only a DistributedDataParallel with torch's own reducer has."""
DDP_BUFFER_SYNC_METHOD = "_sync_buffers"


class DdpWithoutStaticGraph:
    """A mixin that makes DistributedDataParallel's `_set_static_graph` do nothing."""

    def _set_static_graph(self) -> None:
        pass


def fix_ddp_buckets(model: nn.Module) -> None:
    """Have torch's DDP lay out its gradient buckets for good, before its first step.

    It would do so after that step. A gradient's place in its bucket decides the order in which
    three or more ranks add it up, so the first step after a resume would round differently.
    """
    ddp: Any = module_inside_compiled(model) or model
    reducer: Any = vars(ddp).get("reducer")  # wrap_model's DDP has none, and fixed buckets.
    is_torchs = isinstance(ddp, nn.parallel.DistributedDataParallel) and reducer is not None
    if not is_torchs or ddp.process_group.size() < 3:
        return
    parameters = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    is_sparse = any(getattr(module, "sparse", None) is True for module in ddp.modules())
    # A hook may have state of its own, which one more reduction would change.
    is_special = ddp.find_unused_parameters or ddp.static_graph or ddp._comm_hooks
    if is_special or is_sparse or ddp._has_rebuilt_buckets:
        return

    def report_all_ready(_: torch.Tensor) -> None:
        for index in reversed(range(len(reducer.get_backward_stats()))):
            reducer._autograd_hook(index)

    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    trigger = torch.zeros((), requires_grad=True, device=parameters[0].device)
    trigger.register_hook(report_all_ready)
    trigger.backward()  # The reducer can finish only inside a backward pass.
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    ddp._has_rebuilt_buckets = reducer._rebuild_buckets()


def ddp_ignored_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers that the program told DDP to leave alone."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def inputs_to_device(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """Move the tensors among a call's arguments to a device, as DDP does."""
    (args,), (kwargs,) = dist.utils._to_kwargs(args, kwargs, device, False)
    return args, kwargs


def inside_ddp_forward(ddp: Any) -> Any:
    """Return a context in which torch.compile splits its graphs at DDP's gradient buckets."""
    return ddp._inside_ddp_forward()


# FSDP


def fsdp_param_groups(module: Any) -> list[Any]:
    """Return FSDP2's records of the parameter groups that `fully_shard` gave to this module."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_methods_that_wait(module: Any) -> Iterator[tuple[object, str]]:
    """Yield (object, method name) for each FSDP2 method in which a module waits for other ranks."""
    for name in ("_pre_backward", "_root_post_backward_final_callback"):
        yield module._get_fsdp_state(), name
    for group in fsdp_param_groups(module):
        yield from ((group, "pre_forward"), (group, "post_backward"))


def fsdp_pre_backward_hook(module: Any) -> Callable[[torch.Tensor], Any]:
    """Return the hook by which FSDP2 gathers a module as the gradient of its output arrives."""
    state = module._get_fsdp_state()
    return lambda gradient: state._pre_backward(gradient)


def is_fsdp_initialised(module: Any) -> bool:
    """Say whether FSDP2's lazy initialisation has run for a sharded module."""
    return module._get_fsdp_state()._is_root is not None


def initialise_fsdp_root(model: Any, modules: Sequence[tuple[str, nn.Module]]) -> None:
    """Run FSDP2's lazy initialisation with `model` as the root of these submodules only."""
    vars(model)["named_modules"] = lambda *_, **__: iter(modules)
    try:
        model._get_fsdp_state()._lazy_init()
    finally:
        del vars(model)["named_modules"]


def is_last_fsdp_backward(model: Any) -> bool:
    """Return what the program last gave to the model's `set_is_last_backward`."""
    return bool(model._get_fsdp_state()._state_ctx.is_last_backward)


def reset_fsdp_forward_state(model: Any) -> None:
    """Tell FSDP2 that no forward pass is under way, which it misses after an exception."""
    context = model._get_fsdp_state()._state_ctx
    context.iter_forward_root = None
    for state in context.all_states:
        state._training_state = type(state._training_state).IDLE


def reset_fsdp_backward_state(model: Any) -> None:
    """Tell FSDP2 that no backward pass is under way, which it misses after an exception."""
    context = model._get_fsdp_state()._state_ctx
    if context.post_backward_final_callback_queued:
        context.post_backward_final_callback_queued = False
        reset_fsdp_forward_state(model)


def attributes_added_by_torch() -> tuple[str, ...]:
    """Return the names of the attributes that `fully_shard` and `compile` put on a module."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY

    of_fsdp = (REGISTRY_KEY, STATE_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params")
    return (*of_fsdp, "_compiled_call_impl")


def decorate_fsdp1_state_dict_type(decorator: Callable[[Any], Any]) -> None:
    """Replace FSDP1's static method `state_dict_type` with what `decorator` makes of it."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    fsdp1: Any = FullyShardedDataParallel
    fsdp1.state_dict_type = staticmethod(decorator(fsdp1.state_dict_type))


def _alias(private_name: str) -> Any:
    return property(
        operator.attrgetter(private_name),
        lambda self, value: setattr(self, private_name, value),
        lambda self: delattr(self, private_name),
    )


class _FsdpMixin:
    overridden_methods: ClassVar[tuple[str, ...]]

    @classmethod
    def take_over(cls, record: Any) -> None:
        """Give one of FSDP2's records this class.

        An override that torch no longer calls would spoil the training in silence, so that raises.
        """
        for name in cls.overridden_methods:
            if not hasattr(type(record), name):
                raise EzpzError(
                    f"torch {torch.__version__} has no {type(record).__name__}.{name}, which "
                    "wrap_model's FSDP needs; use an earlier torch, or pass use_fsdp=False"
                )
        record.__class__ = cls


class FsdpParamMixin(_FsdpMixin):
    """Public aliases for the private members of FSDP2's `FSDPParam` class."""

    overridden_methods = ("_setattr_on_modules", "reset_sharded_param")
    whole_param = _alias("_unsharded_param")
    """The gathered parameter. It is absent until FSDP first makes it."""
    local_shard = _alias("_sharded_local_tensor")
    padded_shard = _alias("_sharded_param_data")
    home = _alias("_module_info")
    """The `module` that holds the parameter, and its `param_name` there."""

    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        self.set_on_modules(param)

    def set_on_modules(self, param: nn.Parameter) -> None:
        """Put the shard or the gathered parameter into the modules that use it."""
        super()._setattr_on_modules(param)  # type: ignore[misc]


class FsdpGroupMixin(_FsdpMixin):
    """Public aliases for the private members of FSDP2's `FSDPParamGroup` class."""

    overridden_methods = (
        *("_init_mp_dtypes", "_to_sharded", "unshard", "wait_for_unshard", "reshard"),
        *("pre_forward", "post_forward", "pre_backward", "post_backward"),
    )
    pass_state = _alias("_training_state")
    pending_gather = _alias("_all_gather_result")
    gather_group = _alias("_all_gather_process_group")
    gather_function = _alias("_all_gather_comm")
    gradient_dtype = _alias("_orig_dtype")
    reduction_dtype = _alias("_reduce_dtype")

    def _init_mp_dtypes(self) -> None:
        self.choose_dtypes()

    def choose_dtypes(self) -> None:
        """Set the all-gather and reduce-scatter dtypes. FSDP calls this before the first pass."""
        super()._init_mp_dtypes()  # type: ignore[misc]

    def _to_sharded(self) -> None:
        self.free_unsharded()

    def free_unsharded(self) -> None:
        """Free the gathered parameters, and give the modules their shards again."""
        super()._to_sharded()  # type: ignore[misc]
