"""Counts the FLOPs of one pass over random input, and leaves the model as it was.

The pass uses fake tensors if it can, which take no memory and need no other rank.
"""

import contextlib
import copy
import functools
import gc
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed import model_tensors
from ezpz.distributed.devices import current_device
from ezpz.distributed.seeds import preserve_random_state
from ezpz.flops.counter import FlopCounter
from ezpz.log import get_logger
from ezpz.torch_private import forward_hooks, forward_pre_hooks
from ezpz.utils.conversion import has_dtensor

logger = get_logger(__name__)

_CACHE = type(functools.cache(int))


@contextlib.contextmanager
def _with_fake_tensors(model: nn.Module, device: torch.device) -> Iterator[Any]:
    """Give the model fake tensors and no FSDP hooks within the block, and then restore it.

    The mode is not entered, so what the model makes from shapes alone, and may cache, is real.
    """
    mode = torch_private.new_fake_tensor_mode()
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    sharded = {module for unit in units for module in unit.modules()}
    try:
        for module in model.modules():
            own = vars(module)
            own.update(_copy_containers(own, depth=4))
            if model_tensors.is_added_by_wrapping(own.get("forward")):
                del own["forward"]
            for hooks in (forward_pre_hooks(module), forward_hooks(module)):
                for key, hook in list(hooks.items()):
                    if model_tensors.is_added_by_wrapping(hook):
                        del hooks[key]
        for slot in model_tensors.find_tensor_slots(model):
            is_sharded = slot.module in sharded
            tensor = slot.tensor
            if slot.is_parameter or tensor.is_meta or isinstance(tensor, DTensor):
                slot.replace_tensor(_fake(mode, slot, device, is_sharded))
            else:  # A buffer may steer the code, or be what a cached table is made from.
                widens = is_sharded and tensor.is_floating_point()
                slot.replace_tensor(tensor.to(torch.float32 if widens else tensor.dtype, copy=True))
        yield mode
    finally:
        for own, original in attributes:
            own.clear()
            own.update(original)
        _clear_caches()
        # Should a fake tensor be kept elsewhere, its next use is an error and not a fake result.
        mode.allow_non_fake_inputs = False


def _copy_containers(value: Any, depth: int) -> Any:
    if not depth or not isinstance(value, dict | list | set):
        return value
    twin = copy.copy(value)
    if not isinstance(twin, set):
        for key, item in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
            if isinstance(item, dict | list | set):
                twin[key] = _copy_containers(item, depth - 1)
    return twin


def _clear_caches() -> None:
    """Empty the `functools` caches that hold a fake tensor."""
    for cache in (thing for thing in gc.get_objects() if type(thing) is _CACHE):
        held = gc.get_referents(cache)
        for _ in range(2):  # Its table, and a tuple of results in that.
            held += gc.get_referents(*(one for one in held if type(one) in (dict, tuple, list)))
        if any(type(one) is torch_private.FakeTensor for one in held):
            cache.cache_clear()


def _fake(mode: Any, slot: model_tensors.TensorSlot, device: torch.device, is_sharded: bool) -> Any:
    tensor = slot.tensor
    # FSDP would give all weights one type.
    dtype = torch.float32 if is_sharded and tensor.is_floating_point() else tensor.dtype
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    if is_sharded and slot.is_parameter:
        # FSDP's dimensions come first and end with the one that shards. The rest split layers.
        sharding = (n for n, placement in enumerate(placements) if not placement.is_replicate())
        placements = placements[next(sharding, -1) + 1 :]
    if not isinstance(tensor, DTensor) or not placements:
        with mode:
            return torch.empty(tensor.shape, dtype=dtype, device=device)
    mesh = tensor.device_mesh
    if len(placements) < mesh.ndim:
        mesh = mesh[tuple(mesh.mesh_dim_names or ())[-len(placements) :]]
    slices = torch_private.local_shard_slices(tensor.shape, mesh, placements)
    shape = [each.stop - each.start for each in slices]
    with mode:
        local = torch.empty(shape, dtype=dtype, device=device)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def try_estimate(
    model: nn.Module,
    input_shape: Sequence[int],
    *,
    device: torch.device | str | None = None,
    backward: bool = True,
) -> int:
    """Return and log a model's FLOPs in one pass over random input, or 0 if they are unknown."""
    try:
        flops = estimate_model_flops(model, input_shape, device=device, backward=backward)
    except Exception as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if is_out_of_memory and (_has_fsdp1(model) or has_dtensor(list(model.parameters()))):
            raise  # The other ranks are still in the pass.
        logger.warning("The model's FLOPs could not be estimated, so MFU is 0: %s", error)
        return 0
    logger.info("Model FLOPs (%s): %.3e", "forward + backward" if backward else "forward", flops)
    return flops


def estimate_model_flops(
    model: nn.Module,
    input_shape: Sequence[int],
    *,
    device: torch.device | str | None = None,
    backward: bool = True,
) -> int:
    """Return this rank's FLOPs in one pass. On a sharded model, every rank must call this.

    The pass is on fake tensors, or on real ones if the model's path depends on their values. If it
    fails or counts nothing, a language model gets the estimate 6 (forward only: 2) x parameters x
    tokens, and any other model an error.
    """
    shape = torch.Size(input_shape)
    model = model_tensors.unwrap_model(model)
    embeddings = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    # An embedding usually means token ids, but a vision model may have one for positions.
    vocabularies = [min(embeddings), None] if embeddings else [None]
    passes = [] if _has_fsdp1(model) else ["fake"]
    if not any(parameter.is_meta for parameter in model.parameters()):
        passes.append("real")
    weight = _first_weight(model)
    device = torch.device(device or (current_device() if weight.is_meta else weight.device))
    failures: list[str] = []
    for kind, vocabulary in itertools.product(passes, vocabularies):
        model_tensors.reshard_model(model)
        try:
            with preserve_random_state(), torch.set_grad_enabled(backward):
                flops = _count_pass(model, shape, vocabulary, device, is_fake=kind == "fake")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (the model's own code)
            failures.append(f"{type(error).__name__}: {error}".partition("\n")[0])
            continue
        if flops and failures and kind == "real":
            logger.info("FLOPs were counted on a real pass, as fake tensors met %s", failures[0])
        if flops:
            return flops

    cause = failures[0] if failures else "no known operation ran"
    # The rule holds for language models. For a convolution it is off by the number of pixels.
    if not embeddings or len(shape) != 2:
        raise EzpzError(
            f"FLOPs cannot be counted on input of shape {tuple(shape)} ({cause}); "
            "count a real step with ezpz.FlopCounter"
        )
    tokens, factor = math.prod(shape), 6 if backward else 2
    logger.warning(
        "FLOPs could not be counted on input of shape %s (%s); assuming %d x parameters x %d.",
        *(tuple(shape), cause, factor, tokens),
    )
    return factor * tokens * sum(parameter.numel() for parameter in model.parameters())


def _has_fsdp1(model: nn.Module) -> bool:
    return any(isinstance(module, FullyShardedDataParallel) for module in model.modules())


def _first_weight(model: nn.Module) -> torch.Tensor:
    return next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))


def _count_pass(
    model: nn.Module, shape: torch.Size, vocabulary: int | None, device: torch.device, is_fake: bool
) -> int:
    """Count one pass over token ids below `vocabulary`, or else over random floats."""
    with contextlib.ExitStack() as stack:
        mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if is_fake:
            mode = stack.enter_context(_with_fake_tensors(model, device))
            stack.enter_context(_without_fake_tensor_logs())
        else:
            stack.enter_context(_restoring_state(model))
        if vocabulary:  # Always real, since token ids are small and a model may look at them.
            sample = torch.randint(vocabulary, shape, device=device)
        else:
            with mode:
                sample = torch.randn(shape, device=device, dtype=_first_weight(model).dtype)
        with FlopCounter() as counter:
            outputs = torch_private.pytree.tree_leaves(model(sample))
            if losses := [y.sum() for y in outputs if torch.is_tensor(y) and y.requires_grad]:
                torch.autograd.backward(losses)
    return counter.total


@contextlib.contextmanager
def _without_fake_tensor_logs() -> Iterator[None]:
    """Silence the traceback that torch logs for each operation that fails on fake tensors."""
    log = logging.getLogger(torch_private.FAKE_TENSOR_LOGGER)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


@contextlib.contextmanager
def _restoring_state(model: nn.Module) -> Iterator[None]:
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        model_tensors.reshard_model(model)
        if isinstance(model, FullyShardedDataParallel):
            model.zero_grad()
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, values in buffers:
            if not buffer.is_meta and not torch.equal(buffer, values):
                buffer.data.copy_(values)
            torch_private.own_buffers(module)[name] = buffer
