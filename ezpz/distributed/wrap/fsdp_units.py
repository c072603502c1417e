"""Puts the gathers and reductions of FSDP2's units under a `CollectiveSchedule`.

This is the one file that depends on FSDP2's private classes. FSDP2 still moves the data, on its
own streams. Here it is decided when a unit's weights are whole, in which types they are gathered,
and which gradients are reduced together.
"""

import contextlib
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch._dynamo.utils import counters as dynamo_counters
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ParamModuleInfo, ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import (
    ScheduledCollective,
    ScheduleParticipant,
    is_autograd_running,
)
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.gradient_reducer import weak_hook
from ezpz.torch_private import local_shard_and_slices

_CHECKED_CALLS, _CALLS_BETWEEN_CHECKS = 8, 64


def parameter_groups(module: Any) -> list[Any]:
    """Return the groups of parameters that `fully_shard` has given to this very module."""
    state = module._get_fsdp_state()
    return list(
        filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])
    )


def is_unclaimed(group: Any, mesh: Any) -> bool:
    """Say whether a group is sharded over `mesh`, and no `FsdpUnit` has it yet."""
    return type(group) is FSDPParamGroup and group.mesh_info.mesh == mesh


def initialise_as_root(model: Any, foreign: Collection[nn.Module]) -> None:
    """FSDP would otherwise take the first unit that runs for the root.

    The `foreign` modules belong to another wrapped model, and stay under its root.
    """
    state = model._get_fsdp_state()
    if state._is_root is None:
        own = [(name, module) for name, module in model.named_modules() if module not in foreign]
        vars(model)["named_modules"] = lambda *_, **__: iter(own)
        try:
            with DisableTorchFunctionSubclass(), torch.inference_mode(False):
                state._lazy_init()
        finally:
            del vars(model)["named_modules"]


def is_claimed(module: nn.Module) -> bool:
    """Say whether a module is a unit, or the root, of a model that is wrapped already."""
    groups = parameter_groups(module) if isinstance(module, FSDPModule) else ()
    return any(isinstance(group, _ScheduledGroup) for group in groups)


def backward_hook(module: Any) -> Any:
    """Return the hook by which FSDP gathers a unit as the gradient of its output arrives."""
    state = module._get_fsdp_state()
    return lambda gradient: state._pre_backward(gradient)


def forget_failed_forward(model: Any) -> None:
    context = model._get_fsdp_state()._state_ctx
    context.iter_forward_root = None
    for state in context.all_states:
        state._training_state = TrainingState.IDLE


def forget_failed_backward(model: Any) -> None:
    context = model._get_fsdp_state()._state_ctx
    if context.post_backward_final_callback_queued:
        context.post_backward_final_callback_queued = False
        forget_failed_forward(model)


def _compiled_modules(model: nn.Module) -> set[nn.Module]:
    """torch.compile's CUDA graphs fail on a subclass of Parameter."""
    parts = (m for m in model.modules() if m._compiled_call_impl or "_orig_mod" in m._modules)
    return {module for part in parts for module in part.modules()}


class GatheredParameter(nn.Parameter):
    """A whole weight during a forward pass. Writes through `.data` leave no other trace."""

    before_data: torch.Tensor | None = None

    @property
    def data(self) -> torch.Tensor:
        return self._watched_data()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.data.copy_(values.detach())  # FSDP gathers into this very storage.

    @_disable_dynamo  # It would take torch's own `data` for this one, and recurse.
    def _watched_data(self) -> torch.Tensor:
        values: torch.Tensor = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        if self.before_data is None:
            self.before_data = values.clone()
        return values


class FsdpWeight(FSDPParam):
    """FSDP's record of one parameter."""

    unit: "FsdpUnit"
    index: int
    """Its place in its unit."""
    number: int
    """Its place in the model."""
    name: str
    may_be_narrow: bool
    seen_version: int

    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        """Leave alone what the program has put in its place, as `functional_call` does."""
        info = self._module_info
        current = info.module._parameters.get(info.param_name)
        if current is self.sharded_param or self._is_stand_in(current):
            super()._setattr_on_modules(param)
            self._last_set = param

    def _is_stand_in(self, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and tensor is getattr(self, "_last_set", None)

    def reset_sharded_param(self) -> None:
        """The program may have moved the parameter, as pruning does, or replaced it."""
        info = self._module_info
        current = info.module._parameters.get(info.param_name)
        if not isinstance(current, DTensor) or self.unit.sharding.belongs_elsewhere(current, self):
            holder: Any = types.SimpleNamespace(parameter=self.sharded_param)
            self._module_info = ParamModuleInfo(holder, "parameter")
        try:
            with DisableTorchFunctionSubclass():
                super().reset_sharded_param()
        finally:
            self._module_info = info
        self.unit.sharding.tag(self)
        self.unit.is_prepared = False

    def rebind(self, local: torch.Tensor) -> None:
        """Give the shard new storage, as `parameter.data = ...` does. Its type may change."""
        self.unit.release()
        old: Any = self.sharded_param
        new = DTensor.from_local(
            local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
        old.data = new
        old._local_tensor, old._spec = new._local_tensor, new._spec
        self.reset_sharded_param()

    @property
    def gathered(self) -> torch.Tensor:
        """The leaf that autograd knows. It has values only while the unit is whole."""
        self.unit.prepare()
        leaf: torch.Tensor = self._unsharded_param
        leaf.requires_grad_(self.sharded_param.requires_grad)
        self.unit.watch_leaves()
        return leaf


class FsdpUnit(ScheduleParticipant):
    """The parameters that FSDP gathers at once."""

    def __init__(
        self, group: Any, name: str, sharding: Any, dtype: torch.dtype | None, is_root: bool
    ) -> None:
        """`dtype` is what it computes in, or None if the user's own policy says so."""
        super().__init__(sharding.schedule, sharding)
        self.group, self.name, self.sharding, self.is_root = group, name, sharding, is_root
        self._dtype = dtype
        self.weights: list[FsdpWeight] = group.fsdp_params
        self.is_prepared = self.is_running = self.awaits_backward = self.is_kept = False
        self.is_pinned = False
        """Whether it stays whole until it is stale, as no hook could say when it is needed."""
        self.first_node = 0
        """The number of the first autograd node that its latest call could make."""
        self._is_hidden = False
        self._gathered_at = (-1, -1)
        self._wide = self._wanted_wide = self._widen_after = 0
        """Masks of the weights that are gathered in their own type, as the forward pass writes."""
        self._local: dict[int, torch.Tensor] = {}
        """This rank's gradients that are not yet reduced."""
        self._had_no_gradient = 0
        self._is_watched = False
        self._graphs = self._calls_since_compiling = 0
        group.__class__, group.unit = _ScheduledGroup, self
        for index, weight in enumerate(self.weights):
            weight.__class__, weight.unit, weight.index = FsdpWeight, self, index
            info = weight._module_info
            weight.may_be_narrow = precision.may_compute_narrow(
                info.module, info.param_name, weight.sharded_param
            )

    @property
    def is_free(self) -> bool:
        """Whether it takes no more memory than its shards."""
        return bool(self.group.is_sharded) and self.group._all_gather_result is None

    @property
    def reshards_after_forward(self) -> bool:
        return self.group.post_forward_mesh_info is not None

    def prepare(self) -> None:
        """Make the leaves that hold the gathered weights. This needs no other rank."""
        if self.is_prepared:
            return
        initialise_as_root(self.sharding.model, self.sharding.foreign)
        self.is_prepared = True
        size = self.group.mesh_info.shard_mesh_size
        compiled = _compiled_modules(self.sharding.model)
        for weight in self.weights:
            weight.orig_dtype = weight.sharded_param.dtype
            weight.param_dtype = self._gathered_type(weight, self._wide)
            dtype = weight.param_dtype or weight.orig_dtype
            if hasattr(weight._sharded_local_tensor, "fsdp_pre_all_gather"):
                continue
            if hasattr(weight, "_unsharded_param"):
                if weight._unsharded_param.dtype == dtype:
                    continue
                self.release()
                del weight._unsharded_param
            weight.all_gather_outputs = []
            with torch.inference_mode(False):  # A first call in that mode must not mark them.
                numel = weight._sharded_param_data.numel()
                weight.init_all_gather_outputs([numel], [dtype], size, self.group.device)
                weight.init_unsharded_param()
            weight.free_unsharded_param()
            is_compiled = weight._module_info.module in compiled
            if type(weight._unsharded_param) is nn.Parameter and not is_compiled:
                weight._unsharded_param.__class__ = GatheredParameter
            self._is_watched = False

    def _gathered_type(self, weight: FsdpWeight, wide: int) -> torch.dtype | None:
        """Return None for the weight's own type."""
        own = weight.orig_dtype
        if self._dtype is None:
            wanted = self.group.mp_policy.param_dtype if own.is_floating_point else None
        elif own not in (torch.float32, *precision.NARROW):
            wanted = None
        elif self._dtype not in precision.NARROW:
            wanted = self._dtype
        else:
            wanted = self._dtype if weight.may_be_narrow and not wide >> weight.index & 1 else None
        return None if wanted == own else wanted

    def _shards_version(self) -> tuple[int, int]:
        return self.sharding.weight_version, self.sharding.shards_lent

    def before_call(self) -> None:
        """Make the unit ready for a forward pass, which gathers it unless it is whole and fresh."""
        if not is_autograd_running():
            # A kept unit is gathered again, so that every forward pass has the same plan.
            is_spare = self.is_kept and self.reshards_after_forward and not self.is_pinned
            if (is_spare or self._gathered_at != self._shards_version()) and not self.is_running:
                self.release()
            if (
                self._wanted_wide != self._wide
                and self._widen_after != self.schedule.backward_passes
            ):
                self._wide, self.is_prepared = self._wanted_wide, False
        self.show()

    @waiting_for_ranks
    def gather_for_call(self) -> None:
        """Make the weights whole for a call of one of their modules that goes round the unit."""
        self.before_call()
        self.group.unshard()
        self.group.wait_for_unshard()
        self.is_running = True

    def reach_gather(self) -> None:
        group = self.group
        self.prepare()
        self.sharding.resident.add(self)
        if group.is_sharded:
            self._gathered_at = self._shards_version()
        if group._all_gather_process_group.size() > 1:
            detail = (self._wide, group.is_sharded_post_forward)
            self.schedule.reach(ScheduledCollective(self.number, "gather", detail))

    def note_versions(self) -> None:
        self._is_hidden = False
        for weight in self.weights:
            weight.seen_version = weight._unsharded_param._version

    def show(self) -> None:
        if self._is_hidden and self.group.is_unsharded:
            with DisableTorchFunctionSubclass():
                for weight in self.weights:
                    weight.to_unsharded()
            self.note_versions()

    def hide(self) -> None:
        """Let the modules have their shards again, as the program knows only those."""
        if not self._is_hidden and not self.group.is_sharded:
            self.keep_writes()
            for weight in self.weights:
                weight._setattr_on_modules(weight.sharded_param)
            self._is_hidden = True

    def release(self) -> None:
        """Free the gathered weights."""
        self.is_pinned = self.is_running = self.awaits_backward = self.is_kept = False
        self.group._to_sharded()

    def pin(self) -> None:
        self.is_pinned = self.group.is_unsharded
        if self.is_pinned:
            self.watch_leaves()

    def watch_leaves(self) -> None:
        """Hear of gradients that come by a way that FSDP's hooks do not see."""
        if self._is_watched:
            return
        self._is_watched = True
        for weight in self.weights:
            leaf = weight._unsharded_param
            if leaf.is_floating_point() and not leaf._post_accumulate_grad_hooks:
                is_trainable = leaf.requires_grad
                leaf.requires_grad_(True).register_post_accumulate_grad_hook(
                    weak_hook(self._on_gradient)
                )
                leaf.requires_grad_(is_trainable)
                self.sharding.autograd_grad.watch(leaf, weight.number, weight.name)

    def _on_gradient(self, _: torch.Tensor) -> None:
        self.sharding.enter_backward(self)

    def keep_writes(self) -> None:
        """Copy into the shards what the program has written to the gathered weights."""
        if self._is_hidden or not self.group.is_unsharded:
            return
        for weight in self.weights:
            whole = weight._unsharded_param
            before = getattr(whole, "before_data", None)
            if before is None and whole._version == weight.seen_version:
                continue
            with torch.no_grad(), DisableTorchFunctionSubclass():
                self._keep_write(weight, whole, before)
            weight.seen_version = whole._version
            vars(whole).pop("before_data", None)

    def check_compiled_writes(self) -> None:
        """Refuse writes through `.data` in compiled code, if the backend left no trace of them.

        Comparing the values makes the host wait for a GPU. So it is done in the first calls after
        anything was compiled, and then now and again.
        """
        if not (graphs := dynamo_counters["stats"].get("unique_graphs", 0)):
            return
        self._calls_since_compiling += 1
        if graphs != self._graphs:
            self._graphs, self._calls_since_compiling = graphs, 0
        calls = self._calls_since_compiling
        is_due = calls < _CHECKED_CALLS or not calls % _CALLS_BETWEEN_CHECKS
        is_fresh = self._gathered_at == self._shards_version() and self.group.is_unsharded
        for weight in self.weights if is_due and is_fresh and not self._is_hidden else ():
            whole = weight._unsharded_param
            if type(whole) is not nn.Parameter:  # Only compiled parts have plain ones.
                continue
            with torch.no_grad(), DisableTorchFunctionSubclass():
                shard, box = local_shard_and_slices(weight.sharded_param)
                new, old = whole[box].reshape(shard.shape), shard.to(whole.device, whole.dtype)
                if ((new != old) & (old == old)).any():
                    raise EzpzError(
                        f"a compiled forward pass wrote to {weight.name} through .data, which "
                        "does not reach its shards; write to the weight itself, under "
                        "torch.no_grad()"
                    )

    def _keep_write(self, weight: FsdpWeight, whole: Any, before: torch.Tensor | None) -> None:
        if weight.param_dtype in precision.NARROW and not self._wanted_wide >> weight.index & 1:
            # A slow average would be rounded away. Autograd may need the present leaf until then.
            self._wanted_wide |= 1 << weight.index
            self._widen_after = self.schedule.backward_passes
        if whole._version == weight.seen_version and torch.equal(whole, before):  # type: ignore[arg-type]
            return
        if isinstance(whole, DTensor):
            shard = weight._sharded_local_tensor.detach()
            chunks = whole._local_tensor.chunk(weight.mesh_info.shard_mesh_size)
            new = chunks[weight.mesh_info.shard_mesh_rank] if len(shard) else shard
        else:
            shard, box = local_shard_and_slices(weight.sharded_param)
            new = whole.detach()[box].reshape(shard.shape).to(shard.device)
            self.sharding.note_write(weight.name, [whole.detach()])
        shard.copy_(torch.where(new == shard.to(new.dtype), shard, new))
        is_fresh = self._gathered_at == self._shards_version()
        self.sharding.count_write()
        if is_fresh:
            self._gathered_at = self._shards_version()

    def collect_gradients(self) -> None:
        """Take over the gradients that autograd has left on the gathered weights."""
        for weight in self.weights:
            leaf = getattr(weight, "_unsharded_param", None)
            if leaf is None or (gradient := leaf.grad) is None:
                continue
            leaf.grad = None
            for hook in (weight.sharded_param._backward_hooks or {}).values():
                changed = hook(gradient.to(weight.orig_dtype))
                gradient = gradient if changed is None else changed
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            if weight.index in self._local or not self.group.reduce_grads:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            if weight.index in self._local:
                gradient = self._local[weight.index].add(gradient)
            self._local[weight.index] = gradient

    @property
    def has_local_gradients(self) -> bool:
        return bool(self._local)

    @waiting_for_ranks
    def reduce(self) -> None:
        """Reduce this rank's gradients, with zeros for trainable weights that it did not use."""
        while self._local:
            dtype = self.weights[next(iter(self._local))].orig_dtype
            indices = tuple(
                weight.index
                for weight in self.weights
                if weight.orig_dtype == dtype
                if weight.index in self._local or weight.sharded_param.requires_grad
            )
            self.schedule.reach(ScheduledCollective(self.number, "reduce", indices))
            self._reduce(indices)

    def _reduce(self, indices: tuple[int, ...]) -> None:
        group, weights = self.group, [self.weights[index] for index in indices]
        own_type = weights[0].orig_dtype
        # FSDP wants one type. The matrices decide it, as converting them would cost the most.
        types = [
            self._local[weight.index].dtype
            for weight in weights
            if weight.index in self._local and weight.may_be_narrow
        ]
        dtype = max(types, key=lambda dtype: dtype.itemsize, default=own_type)
        for weight in weights:
            if (gradient := self._local.pop(weight.index, None)) is None:
                gradient = torch.zeros_like(weight._unsharded_param, dtype=dtype)
            else:
                self.gradients_made |= 1 << weight.index
            weight.unsharded_accumulated_grad = gradient.to(dtype)
            if weight.sharded_param.grad is None:
                self._had_no_gradient |= 1 << weight.index
        del gradient
        reduce_type = group.mp_policy.reduce_dtype
        if self._dtype is not None:
            reduce_type = torch.promote_types(own_type, torch.float32)
        group._orig_dtype, group._reduce_dtype = own_type, reduce_type or dtype
        with self._only_reducing(weights):
            FSDPParamGroup.post_backward(group)

    @contextlib.contextmanager
    def _only_reducing(self, weights: list[FsdpWeight]) -> Iterator[None]:
        group = self.group
        wanted = {
            "fsdp_params": weights,
            "reduce_grads": True,
            # `no_sync` turns both off, and another rank may have left it.
            "all_reduce_grads": group.all_reduce_grads or not group.reduce_grads,
            "reshard_after_backward": False,
            "_training_state": group._training_state,
        }
        saved = {name: getattr(group, name) for name in wanted}
        vars(group).update(wanted)
        try:
            yield
        finally:
            vars(group).update(saved)

    def serve(self, operation: ScheduledCollective) -> bool:
        with DisableTorchFunctionSubclass():
            self.prepare()
            if operation.kind == "gather":
                self.sharding.follow_assigned(self.weights)
                return self._serve_gather(*operation.detail)
            self.collect_gradients()
            self._reduce(operation.detail)
            return True

    def _serve_gather(self, wide: int, is_among_fewer: bool) -> bool:
        """Send this rank's shards as FSDP lays them out, and drop the result."""
        group = self.group
        info = group.post_forward_mesh_info if is_among_fewer else group.mesh_info
        has_part = not is_among_fewer or group.is_sharded_post_forward
        parts = []
        for weight in self.weights:
            saved = weight.sharded_state, weight.param_dtype
            weight.param_dtype = self._gathered_type(weight, wide)
            if not (is_among_fewer and has_part):
                weight.sharded_state = ShardedState.SHARDED
            parts += weight.all_gather_inputs
            weight.sharded_state, weight.param_dtype = saved
        if len({part.dtype for part in parts}) > 1:
            parts = [part.view(torch.uint8) for part in parts]
        flat = torch.cat(parts)
        if not has_part:
            flat = flat.repeat(group.mesh_info.shard_mesh_size // info.shard_mesh_size)
        whole = flat.new_empty(len(flat) * info.shard_mesh_size)
        group._all_gather_comm(whole, flat, info.shard_process_group)
        return has_part

    def explain_spoilt(self, operation: ScheduledCollective) -> str:
        return (
            f"only some ranks called {self.name or 'the model'}, which a number for "
            "reshard_after_forward does not allow; give True or False"
        )

    def flush_gradients(self) -> None:
        with DisableTorchFunctionSubclass():
            self.collect_gradients()
            if self.group.reduce_grads:
                self.reduce()

    def abandon_backward(self) -> None:
        with DisableTorchFunctionSubclass():
            self.collect_gradients()
        self._local.clear()

    def finish_backward(self, gradients: int) -> None:
        """A weight that no rank used has no gradient, so that weight decay leaves it alone."""
        group = self.group
        with DisableTorchFunctionSubclass():
            if self.sharding.model._get_fsdp_state()._state_ctx.is_last_backward:
                group.finalize_backward()
            if unused := self._had_no_gradient & ~gradients:
                for weight in self.weights:
                    if unused >> weight.index & 1:
                        weight.sharded_param.grad = None
        group._training_state = TrainingState.IDLE
        self.gradients_made = self._had_no_gradient = 0
        if self._local:
            self.sharding.deferring.add(self)


class _ScheduledGroup(FSDPParamGroup):
    """FSDP's record of a unit, with each collective announced to the schedule first."""

    unit: FsdpUnit

    def _init_mp_dtypes(self) -> None:
        """FSDP would fix the types here, from what is trainable at the first call."""
        if not self.unit.is_prepared:
            for weight in self.fsdp_params:
                weight.init_dtype_attrs(self.mp_policy)

    def unshard(self, async_op: bool = False) -> None:
        is_skipped = (
            not self.unshard_in_backward and self._training_state == TrainingState.PRE_BACKWARD
        )
        if self._all_gather_result is None and not self.is_unsharded and not is_skipped:
            with DisableTorchFunctionSubclass():
                self.unit.reach_gather()
                super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        if not self._all_gather_result:
            self.unit.show()
            return
        with DisableTorchFunctionSubclass():
            super().wait_for_unshard()
        self.unit.note_versions()

    def pre_forward(self, *args: Any) -> Any:
        inputs = super().pre_forward(*args)
        self.unit.is_running = True
        return inputs

    def post_forward(self, *args: Any) -> Any:
        self.unit.is_running = False
        self.unit.keep_writes()
        if not is_autograd_running():
            self.unit.check_compiled_writes()
        # The backward pass begins with the last unit, and would gather it again at once.
        is_last = self.unit.schedule.has_finished_plan and not is_autograd_running()
        self.unit.is_kept = is_last and self.unit.awaits_backward and torch.is_grad_enabled()
        return super().post_forward(*args)

    def reshard(self) -> None:
        unit, schedule = self.unit, self.unit.schedule
        if not schedule.is_in_forward and not is_autograd_running():
            unit.release()
        elif not (
            unit.is_running or unit.is_pinned or (unit.is_kept and not is_autograd_running())
        ):
            unit.is_kept = False
            super().reshard()

    def _to_sharded(self) -> None:
        if not self.is_sharded:
            if self.unit.is_pinned or self.unit.is_running:  # For a state dict.
                self.unit.hide()
                return
            self.unit.keep_writes()
            try:
                super()._to_sharded()
            except RuntimeError as error:
                if "not resizable" not in str(error):
                    raise
                raise EzpzError(
                    f"the forward pass of {self.unit.name or 'the model'} called numpy() on a "
                    "weight, whose memory FSDP then cannot free; call it on a .clone()"
                ) from error

    @_disable_dynamo
    def pre_backward(self, *args: Any) -> None:
        self.unit.sharding.enter_backward(self.unit)
        super().pre_backward(*args)

    @_disable_dynamo
    def post_backward(self, *unused: Any) -> None:
        unit = self.unit
        self._training_state = TrainingState.POST_BACKWARD
        if not is_autograd_running():  # As torch's pipeline schedules call it.
            unit.sharding.reduce_deferred()
            return
        unit.sharding.enter_backward(unit)
        if torch.is_grad_enabled():  # With create_graph, whose new nodes have no hooks of FSDP's.
            unit.pin()
        with DisableTorchFunctionSubclass(), torch.no_grad():
            unit.collect_gradients()
            if self.reshard_after_backward:
                self.reshard()
            if self.reduce_grads:
                unit.reduce()
