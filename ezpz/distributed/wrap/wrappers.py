"""`wrap_model` and its variants, which make a plain model data parallel: FSDP2, DDP or FSDP1."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ezpz.common.errors import EzpzError
from ezpz.distributed import parallel_mesh
from ezpz.distributed.collective_schedule import get_collective_schedule
from ezpz.distributed.collectives import collective_device
from ezpz.distributed.devices import GPU_DEVICE_TYPES, as_device, get_torch_device_type, to_dtype
from ezpz.distributed.process_groups import init_device_mesh_safe
from ezpz.distributed.world import get_world_size
from ezpz.distributed.wrap import optimizer_hooks, precision
from ezpz.distributed.wrap.buffers import BufferRules, choose_buffer_reductions
from ezpz.distributed.wrap.data_parallel import DataParallelManager, WrapOptions, wrapped_models
from ezpz.distributed.wrap.ddp import ReplicatedModel, add_ddp_interface
from ezpz.distributed.wrap.fsdp import FsdpModelManager
from ezpz.distributed.wrap.fsdp1 import Fsdp1, refuse_state_dict_type
from ezpz.distributed.wrap.fully_shard import UnitSelector, choose_fsdp_units, shard_in_place
from ezpz.distributed.wrap.hugging_face import gather_in_save_pretrained
from ezpz.distributed.wrap.initial_weights import InitFunction, WeightInitializer, WeightSources
from ezpz.log import get_logger
from ezpz.torch_private import ddp_ignored_names

logger = get_logger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_CPU = torch.device("cpu")


def wrap_model(
    model: nn.Module,
    use_fsdp: bool = True,
    dtype: str | torch.dtype = "bfloat16",
    device_mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int = True,
    device_id: int | torch.device | None = None,
    *,
    units: Iterable[UnitSelector] | UnitSelector | None = None,
    weights: str | os.PathLike[str] | None = None,
    strict: bool = True,
    init: InitFunction | None = None,
    keep_dtype: bool = False,
    buffers: BufferRules = None,
    autograd_grad: str | None = None,
    check_replicas: bool = True,
) -> nn.Module:
    """Make a model data parallel: sharded with FSDP2 and computing in `dtype`, or with DDP.

    The program then trains as one plain process would on the joined batch of all ranks, or gets an
    `EzpzError` within two steps.

    `reshard_after_forward` is True for ZeRO-3, False for ZeRO-2, or the size of the group to
    reshard to. A 2-D `device_mesh` replicates over its first dimension and shards over its second.
    `units` are the modules that are gathered one at a time: classes, their names, or paths.

    A model on the meta device is sharded first, and then loaded from `weights` or initialised,
    with `init` applied to each module last. `keep_dtype` leaves 16-bit trainable weights so.

    `buffers` says how to combine those that each rank updates from its own batch: by "mean", "sum",
    "max" or "min", as the "first" rank has them, or not at all ("local"). It is one rule, or rules
    by name. `autograd_grad` says whether `torch.autograd.grad` gives a weight's "mean" gradient
    over the ranks, or the "local" one. `check_replicas=False` lets the ranks' weights differ.

    The result is on this rank's device, and always has `.module` and `no_sync()`.
    """
    if use_fsdp:
        to_dtype(dtype)  # A misspelling should fail on a laptop too.
    sources = WeightSources(weights, init, strict)
    options = _checked_options(model, keep_dtype, buffers, autograd_grad, check_replicas)
    is_alone = get_world_size() == 1
    if use_fsdp and not is_alone and get_torch_device_type() == "mps":
        logger.warning("FSDP is not supported on mps devices; falling back to DDP.")
    elif use_fsdp and not is_alone:
        fsdp_options = {"reshard_after_forward": reshard_after_forward}
        return _shard(model, dtype, device_mesh, units, sources, options, fsdp_options)
    if not is_alone:
        return _replicate(model, device_mesh, device_id, units, sources, options)
    logger.warning("The world size is 1, so the model is not wrapped.")
    device = as_device(device_id)
    initializer = WeightInitializer(model, sources, [], device)
    _fill_unsharded(model, initializer, units)
    if initializer.meta_slots or _belongs_on(model, device):
        model.to(device)
    if not keep_dtype:
        _upcast_unsharded(model)
    add_ddp_interface(model)
    refuse_state_dict_type(model)
    return model


def _checked_options(
    model: nn.Module,
    keep_dtype: bool,
    buffers: BufferRules,
    autograd_grad: str | None,
    checks: bool,
) -> WrapOptions:
    """Check the options before anything is changed, and on one rank too."""
    choose_buffer_reductions(model, buffers)
    if autograd_grad not in (None, "mean", "local"):
        raise EzpzError(f"autograd_grad is {autograd_grad!r}; use 'mean' or 'local'")
    is_compared = checks and get_world_size() > 1
    for name, layer in model.named_modules():
        is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_compared and is_embedding and layer.max_norm is not None:
            raise EzpzError(
                f"{name or 'the model'} has max_norm, by which each rank would change the rows of "
                "its own batch; leave it out, and after each step call weight.data.renorm_(2, 0, N)"
            )
    return WrapOptions(keep_dtype, buffers, checks, autograd_grad)


def _trainable_half_dtype(model: nn.Module) -> torch.dtype | None:
    return precision.find_half_dtype(p for p in model.parameters() if p.requires_grad)


def _upcast_unsharded(model: nn.Module) -> None:
    if dtype := _trainable_half_dtype(model):
        precision.log_upcast(dtype)
        precision.upcast_trainable_weights(model)
        precision.compute_under_autocast(model, dtype)
    optimizer_hooks.upcast_when_unfrozen(model)


def _belongs_on(model: nn.Module, device: torch.device) -> bool:
    """Say whether to move a model to `device`. One that is spread over several GPUs stays."""
    places = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    is_spread = len(places - {_CPU}) > 1
    return device != _CPU and places != {device} and not is_spread


def _fill_unsharded(
    model: nn.Module,
    initializer: WeightInitializer,
    units: Iterable[UnitSelector] | UnitSelector | None,
) -> None:
    # The units decide the order of the random numbers, which is then the same as under FSDP.
    initializer.materialize_weights(
        choose_fsdp_units(model, units) if units is not None or initializer.meta_slots else []
    )


def wrap_model_for_ddp(model: nn.Module) -> DistributedDataParallel:
    """Wrap a model in DDP, as `wrap_model` does with `use_fsdp=False`, but at any world size."""
    return _replicate(model, None, None, None, WeightSources(), WrapOptions())


def _replicate(
    model: nn.Module,
    mesh: DeviceMesh | None,
    device_id: int | torch.device | None,
    units: Iterable[UnitSelector] | UnitSelector | None,
    sources: WeightSources,
    options: WrapOptions,
) -> DistributedDataParallel:
    _check_wrappable(model)
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise EzpzError("DDP cannot wrap a tensor parallel model; use use_fsdp=True")
    mesh = mesh or _parallel_mesh(model)
    if mesh and mesh.ndim > 1:
        raise EzpzError("DDP needs a 1-D device_mesh; pass its data parallel dimension")
    device = as_device(device_id)
    device = device if device.type in GPU_DEVICE_TYPES else _CPU
    group = mesh.get_group() if mesh else _world_group()
    schedule = get_collective_schedule([group], dist.get_process_group_ranks(group))
    ignored_names = ddp_ignored_names(model)
    initializer = WeightInitializer(model, sources, [group], device, ignored_names)
    initializer.copy_from_first_rank(with_attributes=options.check_replicas)
    _fill_unsharded(model, initializer, units)
    if device != _CPU:
        model.to(device)
    if not options.keep_dtype:
        _upcast_unsharded(model)
    for earlier in [earlier for earlier in wrapped_models if earlier.model is model]:
        earlier.remove_hooks()
    tensors = (*model.named_parameters(), *model.named_buffers())
    ignored = [tensor for name, tensor in tensors if name in ignored_names]
    wrapped = ReplicatedModel(model, group, device)
    wrapped.parallelism = DataParallelManager(model, schedule, [group], device, options, ignored)
    wrapped.parallelism.register_model_tensors()
    optimizer_hooks.watch_optimizer_steps()
    refuse_state_dict_type(wrapped)
    return wrapped


def wrap_model_for_fsdp2(
    model: Model,
    dtype: str | torch.dtype = "bfloat16",
    device_mesh: DeviceMesh | None = None,
    *,
    units: Iterable[UnitSelector] | UnitSelector | None = None,
    weights: str | os.PathLike[str] | None = None,
    strict: bool = True,
    init: InitFunction | None = None,
    keep_dtype: bool = False,
    buffers: BufferRules = None,
    autograd_grad: str | None = None,
    check_replicas: bool = True,
    **options: Any,
) -> Model:
    """Shard a model in place with FSDP2, at any world size. `options` go to `fully_shard`."""
    sources = WeightSources(weights, init, strict)
    own = _checked_options(model, keep_dtype, buffers, autograd_grad, check_replicas)
    return _shard(model, dtype, device_mesh, units, sources, own, options)


def _shard(
    model: Model,
    dtype: str | torch.dtype,
    mesh: DeviceMesh | None,
    chosen_units: Iterable[UnitSelector] | UnitSelector | None,
    sources: WeightSources,
    options: WrapOptions,
    fsdp_options: dict[str, Any],
) -> Model:
    _check_wrappable(model)
    mesh = (
        mesh
        or _parallel_mesh(model)
        or init_device_mesh_safe(get_torch_device_type(), (dist.get_world_size(),))
    )
    groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    schedule = get_collective_schedule(groups, mesh.mesh.flatten().tolist())
    device = _CPU if mesh.device_type == "cpu" else as_device(None)
    all_units = choose_fsdp_units(model, chosen_units)
    units = [unit for unit in all_units if not isinstance(unit, FSDPModule)]
    initializer = WeightInitializer(model, sources, groups, device)
    initializer.copy_from_first_rank(with_attributes=options.check_replicas)
    add_ddp_interface(model)

    loaded_dtype = precision.find_half_dtype(model.parameters())
    own_policy = fsdp_options.pop("mp_policy", None)
    computes_in = None if own_policy else to_dtype(dtype)
    # Under autocast an input keeps its digits. Without it, a 16-bit one must suit wider weights.
    casts_inputs = loaded_dtype is not None and computes_in not in precision.HALF_DTYPES
    policy = own_policy or MixedPrecisionPolicy(computes_in, cast_forward_inputs=casts_inputs)
    # With no type to compute in, wider weights would change the computation.
    upcasts = not options.keep_dtype and policy.param_dtype is not None
    half = _trainable_half_dtype(model)
    if half and not options.keep_dtype:
        if not upcasts:
            raise EzpzError(
                "the trainable weights have 16 bits, in which small updates are rounded away; "
                "give mp_policy a param_dtype, or pass keep_dtype=True"
            )
        precision.log_upcast(half)
    shard_in_place(model, mesh, units, policy, upcasts, fsdp_options)
    initializer.materialize_weights(all_units)
    ignored = list(fsdp_options.get("ignored_params") or ())
    FsdpModelManager(
        model, schedule, mesh, device, options, ignored, units, computes_in, loaded_dtype
    )
    optimizer_hooks.watch_optimizer_steps()
    if upcasts:
        optimizer_hooks.upcast_when_unfrozen(model)
    refuse_state_dict_type(model)
    gather_in_save_pretrained(model)
    return model


def wrap_model_for_fsdp(
    model: nn.Module,
    dtype: str | torch.dtype = "bfloat16",
    device_id: int | torch.device | None = None,
    **options: Any,
) -> FullyShardedDataParallel:
    """Wrap a model in FSDP1, torch's `FullyShardedDataParallel`, to which `options` go."""
    _check_wrappable(model)
    if "device_mesh" not in options and "process_group" not in options:
        initializer = WeightInitializer(
            model, WeightSources(), [_world_group()], collective_device()
        )
        initializer.copy_from_first_rank(with_attributes=False)
        if not initializer.is_model_on_meta_device:  # FSDP1 initialises such a model itself.
            _fill_unsharded(model, initializer, None)
    half = _trainable_half_dtype(model)
    if half and "mixed_precision" not in options:
        precision.log_upcast(half)
        model.float()  # FSDP1 wants one type, for frozen weights too.
    mixed = MixedPrecision(to_dtype(dtype), torch.float32, cast_forward_inputs=True)
    options.setdefault("mixed_precision", mixed)
    return Fsdp1(model, device_id=as_device(device_id), **options)


def _world_group() -> dist.ProcessGroup:
    assert dist.group.WORLD
    return dist.group.WORLD


def _check_wrappable(model: nn.Module) -> None:
    if not dist.is_initialized():
        raise EzpzError("there is no process group; call ezpz.setup_torch() before wrapping")
    if isinstance(model, FSDPModule | DistributedDataParallel | FullyShardedDataParallel):
        raise EzpzError("the model is already wrapped; wrap it once")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise EzpzError(f"{name} has no shape yet; call the model once before wrapping it")


def _parallel_mesh(model: nn.Module) -> DeviceMesh | None:
    """Return the ranks that hold this part of the model, if other ranks hold other parts."""
    is_split = any(
        isinstance(parameter, DTensor) and "tp" in (parameter.device_mesh.mesh_dim_names or ())
        for parameter in model.parameters()
    )
    if parallel_mesh.tensor_parallel_is_initialized():
        has_stages = parallel_mesh.get_device_mesh().get_group("pp").size() > 1
        return parallel_mesh.data_parallel_mesh() if is_split or has_stages else None
    if is_split:
        raise EzpzError("the model is tensor parallel; pass the data parallel mesh as device_mesh")
    return None
