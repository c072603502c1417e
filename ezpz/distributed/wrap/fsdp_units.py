"""Puts the gathers and reductions of FSDP2's units under a `CollectiveSchedule`.

A unit is a set of parameters that FSDP gathers at once. FSDP2 still moves the data, on its own
streams. Here it is decided when a unit's weights are whole, in which types they are gathered, and
which gradients are reduced together.
"""

import types
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import CollectiveIssuer, ScheduledCollective
from ezpz.distributed.wrap.gradient_reducer import add_post_accumulate_hook
from ezpz.distributed.wrap.precision import HALF_DTYPES, may_gather_in_16_bits
from ezpz.distributed.wrap.shard_origin import dtensor_like
from ezpz.torch_private import (
    DisableTorchFunctionSubclass,
    FSDPParam,
    FSDPParamGroup,
    TrainingState,
    disable_dynamo,
    is_autograd_running,
    local_shard_and_slices,
    local_tensor,
    own_parameters,
    tensor_version,
)

_CHECKED_CALLS, _CALLS_BETWEEN_CHECKS = 8, 64


def fsdp_groups_without_unit(module: nn.Module, mesh: Any) -> list[Any]:
    """Return a module's FSDP2 parameter groups on `mesh` that ezpz does not manage yet."""
    groups = torch_private.fsdp_param_groups(module)
    return [g for g in groups if type(g) is FSDPParamGroup and g.mesh_info.mesh == mesh]


def has_fsdp_unit(module: nn.Module) -> bool:
    """Say whether a module has FSDP2 parameter groups of its own that `wrap_model` manages."""
    groups = torch_private.fsdp_param_groups(module) if isinstance(module, FSDPModule) else ()
    return any(isinstance(group, _ScheduledGroup) for group in groups)


def _compiled_modules(model: nn.Module) -> set[nn.Module]:
    parts = filter(torch_private.is_compiled, model.modules())
    return {module for part in parts for module in part.modules()}


class GatheredParameter(nn.Parameter):
    """A parameter that FSDP has all-gathered for a forward pass. It detects writes to `.data`."""

    before_data: torch.Tensor | None = None

    @property
    def data(self) -> torch.Tensor:
        """The parameter's `.data`. Reading it saves a copy, to detect later writes."""
        return self._watched_data()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.data.copy_(values.detach())  # FSDP gathers into this very storage.

    @disable_dynamo  # The compiler would take torch's own `data` for this one, and recurse.
    def _watched_data(self) -> torch.Tensor:
        values: torch.Tensor = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        if self.before_data is None:
            self.before_data = values.clone()
        return values


class FsdpWeight(torch_private.FsdpParamMixin, FSDPParam):  # type: ignore[misc]
    """FSDP2's `FSDPParam`, extended so that user code may move or replace the parameter."""

    unit: "FsdpUnit"
    index: int
    """The weight's place in its unit."""
    number: int
    """The weight's place in the model."""
    name: str
    may_be_half: bool
    seen_version: int
    last_set: nn.Parameter | None = None

    def set_on_modules(self, param: nn.Parameter) -> None:
        # Leave alone what the program has put in the weight's place, as `functional_call` does.
        current = own_parameters(self.home.module).get(self.home.param_name)
        if current is self.sharded_param or (current is not None and current is self.last_set):
            super().set_on_modules(param)
            self.last_set = param

    def reset_sharded_param(self) -> None:
        """Update FSDP2's state after user code replaced the parameter, or pruning moved it."""
        home, registry = self.home, self.unit.registry
        current = own_parameters(home.module).get(home.param_name)
        is_tied_to_another = current is not self.sharded_param and any(
            current is other.sharded_param for other in registry.weights
        )
        if not isinstance(current, DTensor) or is_tied_to_another:
            holder = types.SimpleNamespace(parameter=self.sharded_param)
            self.home = torch_private.ParamModuleInfo(holder, "parameter")
        try:
            with DisableTorchFunctionSubclass():
                super().reset_sharded_param()
        finally:
            self.home = home
        registry.wrap_parameter(self)
        self.unit.is_prepared = False

    def replace_shard(self, local: torch.Tensor) -> None:
        """Give this rank's shard new storage, as `parameter.data = ...` does, of any dtype."""
        self.unit.free_unsharded_params()
        new = dtensor_like(self.sharded_param, local)
        torch_private.set_dtensor_data(self.sharded_param, new, local_tensor(new))
        self.reset_sharded_param()

    def autograd_leaf(self) -> torch.Tensor:
        """Return the weight's leaf in autograd's graph, which has values only while gathered."""
        self.unit.init_unsharded_params()
        leaf: torch.Tensor = self.whole_param
        leaf.requires_grad_(self.sharded_param.requires_grad)
        self.unit.add_gradient_hooks()
        return leaf


class FsdpUnit(CollectiveIssuer):
    """A set of parameters that FSDP gathers at once, with the state of its gather and gradients."""

    def __init__(
        self, group: Any, name: str, manager: Any, dtype: torch.dtype | None, is_root: bool
    ) -> None:
        """`dtype` is what the unit computes in, or None if the user's own policy says so."""
        super().__init__(manager.schedule, manager)
        self.group, self.name, self.is_root, self._dtype = group, name, is_root, dtype
        self.manager, self.registry = manager, manager.registry
        self.weights: list[FsdpWeight] = group.fsdp_params
        self.is_prepared = self.is_running = self.awaits_backward = False
        self.is_kept = False
        """Whether it stays whole after its forward pass, as the backward pass begins with it."""
        self.is_pinned = False
        """Whether it stays whole until it is stale, as no hook could say when it is needed."""
        self.first_node = 0
        """The number of the first autograd node that its latest call could make."""
        self.local_gradients: dict[int, torch.Tensor] = {}
        """This rank's gradients that are not yet reduced."""
        self._exposes_shards = self._is_watched = False
        self._gathered_at = (-1, -1)
        self._wide = self._wanted_wide = 0
        """Masks of the weights that are gathered in their own type, as the forward pass writes."""
        self._widen_after = self._had_no_gradient = self._graphs = self._calls_since_compiling = 0
        _ScheduledGroup.take_over(group)
        group.unit = self
        for index, weight in enumerate(self.weights):
            FsdpWeight.take_over(weight)
            weight.unit, weight.index = self, index
            module, param_name = weight.home.module, weight.home.param_name
            weight.may_be_half = may_gather_in_16_bits(module, param_name, weight.sharded_param)

    @property
    def is_freed(self) -> bool:
        """Whether the all-gathered weights are freed, and only this rank's shards take memory."""
        return bool(self.group.is_sharded) and self.group.pending_gather is None

    @property
    def reshards_after_forward(self) -> bool:
        """Whether FSDP frees the gathered weights after the forward pass, as ZeRO-3 does."""
        return self.group.post_forward_mesh_info is not None

    def init_unsharded_params(self) -> None:
        """Create the parameters that will hold the all-gathered weights, without any collective."""
        if self.is_prepared:
            return
        self.manager.initialise_fsdp()
        self.is_prepared = True
        size = self.group.mesh_info.shard_mesh_size
        compiled = _compiled_modules(self.manager.model)
        for weight in self.weights:
            weight.orig_dtype = weight.sharded_param.dtype
            weight.param_dtype = self._gathered_dtype(weight, self._wide)
            dtype = weight.param_dtype or weight.orig_dtype
            if hasattr(weight.local_shard, "fsdp_pre_all_gather"):
                continue
            if hasattr(weight, "whole_param"):
                if weight.whole_param.dtype == dtype:
                    continue
                self.free_unsharded_params()
                del weight.whole_param
            weight.all_gather_outputs = []
            with torch.inference_mode(False):  # A first call in that mode must not mark them.
                numel = weight.padded_shard.numel()
                weight.init_all_gather_outputs([numel], [dtype], size, self.group.device)
                weight.init_unsharded_param()
            weight.free_unsharded_param()
            # torch.compile's CUDA graphs fail on a subclass of Parameter.
            if type(weight.whole_param) is nn.Parameter and weight.home.module not in compiled:
                weight.whole_param.__class__ = GatheredParameter
            self._is_watched = False

    def _gathered_dtype(self, weight: FsdpWeight, wide: int) -> torch.dtype | None:
        """Return None for the weight's own type."""
        own = weight.orig_dtype
        if self._dtype is None:
            wanted = self.group.mp_policy.param_dtype if own.is_floating_point else None
        elif own not in (torch.float32, *HALF_DTYPES):
            wanted = None
        elif self._dtype not in HALF_DTYPES:
            wanted = self._dtype
        else:
            wanted = self._dtype if weight.may_be_half and not wide >> weight.index & 1 else None
        return None if wanted == own else wanted

    def _shards_version(self) -> tuple[int, int]:
        return self.registry.weight_version, self.registry.shards_lent

    def before_forward(self) -> None:
        """Before a forward pass, free all-gathered weights that are stale, and reuse the others."""
        if not is_autograd_running():
            # A kept unit is gathered again, so that every forward pass has the same plan.
            is_spare = self.is_kept and self.reshards_after_forward and not self.is_pinned
            if (is_spare or self._gathered_at != self._shards_version()) and not self.is_running:
                self.free_unsharded_params()
            has_had_backward = self._widen_after != self.schedule.backward_passes
            if self._wanted_wide != self._wide and has_had_backward:
                self._wide, self.is_prepared = self._wanted_wide, False
        self.use_unsharded_params()

    def unshard_and_keep(self) -> None:
        """All-gather the weights and keep them, for a submodule's call that skips FSDP's hooks."""
        with waiting_for_ranks:
            self.before_forward()
            self.group.unshard()
            self.group.wait_for_unshard()
        self.is_running = True
        self.keep_unsharded()

    def wait_for_turn_to_gather(self) -> None:
        """Wait until all ranks are ready for the all-gather of this FSDP unit's weights."""
        group = self.group
        self.init_unsharded_params()
        self.manager.gathered_units.add(self)
        if group.is_sharded:
            self._gathered_at = self._shards_version()
        if group.gather_group.size() > 1:
            detail = (self._wide, group.is_sharded_post_forward)
            self.schedule.wait_for_turn(ScheduledCollective(self.number, "gather", detail))

    def record_weight_versions(self) -> None:
        """Save the all-gathered weights' version counters, to detect in-place writes later."""
        self._exposes_shards = False
        for weight in self.weights:
            weight.seen_version = tensor_version(weight.whole_param)

    def use_unsharded_params(self) -> None:
        """Put the gathered weights back into their modules, if they are still in memory."""
        if self._exposes_shards and self.group.is_unsharded:
            with DisableTorchFunctionSubclass():
                for weight in self.weights:
                    weight.to_unsharded()
            self.record_weight_versions()

    def use_sharded_params(self) -> None:
        """Put the sharded parameters back into their modules, without freeing the gathered ones."""
        if not self._exposes_shards and not self.group.is_sharded:
            self.copy_writes_to_shards()
            for weight in self.weights:
                weight.set_on_modules(weight.sharded_param)
            self._exposes_shards = True

    def free_unsharded_params(self) -> None:
        """Free the all-gathered weights, even if they were being kept for a later pass."""
        self.is_pinned = self.is_running = self.awaits_backward = self.is_kept = False
        self.group.free_unsharded()

    def keep_unsharded(self) -> None:
        """Keep the all-gathered weights in memory, if there are any, until the shards change."""
        self.is_pinned = self.group.is_unsharded
        if self.is_pinned:
            self.add_gradient_hooks()

    def add_gradient_hooks(self) -> None:
        """Hook the all-gathered weights, to catch gradients that FSDP's own hooks do not see."""
        if self._is_watched:
            return
        self._is_watched = True
        for weight in self.weights:
            leaf = weight.whole_param
            if leaf.is_floating_point() and not torch_private.has_post_accumulate_hooks(leaf):
                add_post_accumulate_hook(leaf, self._on_gradient)
                self.manager.autograd_grad.hook_parameter(leaf, weight.number, weight.name)

    def _on_gradient(self) -> None:
        self.manager.enter_backward(self)

    def copy_writes_to_shards(self) -> None:
        """Copy into the shards what the program has written to the gathered weights."""
        if self._exposes_shards or not self.group.is_unsharded:
            return
        for weight in self.weights:
            whole = weight.whole_param
            before = getattr(whole, "before_data", None)
            if before is None and tensor_version(whole) == weight.seen_version:
                continue
            with torch.no_grad(), DisableTorchFunctionSubclass():
                self._copy_write(weight, whole, before)
            weight.seen_version = tensor_version(whole)
            vars(whole).pop("before_data", None)

    def _copy_write(self, weight: FsdpWeight, whole: Any, before: Any) -> None:
        if weight.param_dtype in HALF_DTYPES and not self._wanted_wide >> weight.index & 1:
            # A slow average would be rounded away. Autograd may need the present leaf until then.
            self._wanted_wide |= 1 << weight.index
            self._widen_after = self.schedule.backward_passes
        if tensor_version(whole) == weight.seen_version and torch.equal(whole, before):
            return
        if isinstance(whole, DTensor):
            shard = weight.local_shard.detach()
            chunks = local_tensor(whole).chunk(weight.mesh_info.shard_mesh_size)
            new = chunks[weight.mesh_info.shard_mesh_rank] if len(shard) else shard
        else:
            shard, slices = local_shard_and_slices(weight.sharded_param)
            new = whole.detach()[slices].reshape(shard.shape).to(shard.device)
            self.registry.compare_write_across_ranks(weight.name, [whole.detach()])
        shard.copy_(torch.where(new == shard.to(new.dtype), shard, new))
        is_fresh = self._gathered_at == self._shards_version()
        self.registry.count_and_hash_write()
        if is_fresh:
            self._gathered_at = self._shards_version()

    def refuse_compiled_data_writes(self) -> None:
        """Raise if compiled code wrote to an all-gathered weight's `.data`, which its shards miss.

        Comparing the values makes the host wait for a GPU. So it is done in the first calls after
        anything was compiled, and then now and again.
        """
        graphs = torch_private.compiled_graph_count()
        if not graphs:
            return
        self._calls_since_compiling += 1
        if graphs != self._graphs:
            self._graphs, self._calls_since_compiling = graphs, 0
        calls = self._calls_since_compiling
        is_due = calls < _CHECKED_CALLS or not calls % _CALLS_BETWEEN_CHECKS
        is_fresh = self._gathered_at == self._shards_version() and self.group.is_unsharded
        if not is_due or not is_fresh or self._exposes_shards:
            return
        for weight in self.weights:
            whole = weight.whole_param
            if type(whole) is not nn.Parameter:  # Only compiled parts have plain ones.
                continue
            with torch.no_grad(), DisableTorchFunctionSubclass():
                shard, slices = local_shard_and_slices(weight.sharded_param)
                new, old = whole[slices].reshape(shard.shape), shard.to(whole.device, whole.dtype)
                if ((new != old) & (old == old)).any():
                    raise EzpzError(
                        f"a compiled forward pass wrote to {weight.name} through .data, which "
                        "does not reach its shards; write to the weight itself, under "
                        "torch.no_grad()"
                    )

    def collect_gradients(self) -> None:
        """Move the all-gathered weights' `.grad` to this rank's gradients that await reduction."""
        local = self.local_gradients
        for weight in self.weights:
            leaf = getattr(weight, "whole_param", None)
            if leaf is None or leaf.grad is None:
                continue
            gradient, leaf.grad = leaf.grad, None
            for hook in torch_private.gradient_hooks(weight.sharded_param):
                changed = hook(gradient.to(weight.orig_dtype))
                gradient = gradient if changed is None else changed
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            if weight.index in local or not self.group.reduce_grads:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            if weight.index in local:
                gradient = local[weight.index].add(gradient)
            local[weight.index] = gradient

    @waiting_for_ranks
    def reduce_gradients(self) -> None:
        """Reduce this rank's gradients, with zeros for trainable weights that it did not use."""
        while self.local_gradients:
            dtype = self.weights[next(iter(self.local_gradients))].orig_dtype
            indices = tuple(
                weight.index
                for weight in self.weights
                if weight.orig_dtype == dtype
                if weight.index in self.local_gradients or weight.sharded_param.requires_grad
            )
            self.schedule.wait_for_turn(ScheduledCollective(self.number, "reduce", indices))
            self._reduce(indices)

    def _reduce(self, indices: tuple[int, ...]) -> None:
        local, weights = self.local_gradients, [self.weights[index] for index in indices]
        own_dtype = weights[0].orig_dtype
        # FSDP wants one type. The matrices decide it, as converting them would cost the most.
        dtypes = [local[w.index].dtype for w in weights if w.index in local and w.may_be_half]
        dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=own_dtype)
        for weight in weights:
            gradient = local.pop(weight.index, None)
            if gradient is None:
                gradient = torch.zeros_like(weight.whole_param, dtype=dtype)
            else:
                self.gradients_made |= 1 << weight.index
            weight.unsharded_accumulated_grad = gradient.to(dtype)
            if weight.sharded_param.grad is None:
                self._had_no_gradient |= 1 << weight.index
        del gradient
        reduce_dtype = self.group.mp_policy.reduce_dtype
        if self._dtype is not None:
            reduce_dtype = torch.promote_types(own_dtype, torch.float32)
        self.group.gradient_dtype, self.group.reduction_dtype = own_dtype, reduce_dtype or dtype
        self.group.reduce_only(weights)

    def join_collective(self, collective: ScheduledCollective) -> bool:
        with DisableTorchFunctionSubclass():
            self.init_unsharded_params()
            if collective.kind == "gather":
                self.registry.copy_assigned_edits(self.weights)
                return self._join_gather(*collective.detail)
            self.collect_gradients()
            self._reduce(collective.detail)
            return True

    def _join_gather(self, wide: int, is_among_fewer: bool) -> bool:
        """Send this rank's shards as FSDP lays them out, and drop the result."""
        group = self.group
        info = group.post_forward_mesh_info if is_among_fewer else group.mesh_info
        has_part = not is_among_fewer or group.is_sharded_post_forward
        parts = []
        for weight in self.weights:
            saved = weight.sharded_state, weight.param_dtype
            weight.param_dtype = self._gathered_dtype(weight, wide)
            if not (is_among_fewer and has_part):
                weight.sharded_state = torch_private.ShardedState.SHARDED
            parts += weight.all_gather_inputs
            weight.sharded_state, weight.param_dtype = saved
        if len({part.dtype for part in parts}) > 1:
            parts = [part.view(torch.uint8) for part in parts]
        flat = torch.cat(parts)
        if not has_part:
            flat = flat.repeat(group.mesh_info.shard_mesh_size // info.shard_mesh_size)
        whole = flat.new_empty(len(flat) * info.shard_mesh_size)
        group.gather_function(whole, flat, info.shard_process_group)
        return has_part

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        return (
            f"only some ranks called {self.name or 'the model'}, which a number for "
            "reshard_after_forward does not allow; give True or False"
        )

    def start_last_reductions(self) -> None:
        with DisableTorchFunctionSubclass():
            self.collect_gradients()
            if self.group.reduce_grads:
                self.reduce_gradients()

    def abandon_backward(self) -> None:
        with DisableTorchFunctionSubclass():
            self.collect_gradients()
        self.local_gradients.clear()

    def finish_backward(self, gradients: int) -> None:
        with DisableTorchFunctionSubclass():
            if torch_private.is_last_fsdp_backward(self.manager.model):
                self.group.finalize_backward()
            # A weight that no rank used has no gradient, so that weight decay leaves it alone.
            if unused := self._had_no_gradient & ~gradients:
                for weight in self.weights:
                    if unused >> weight.index & 1:
                        weight.sharded_param.grad = None
        self.group.pass_state = TrainingState.IDLE
        self.gradients_made = self._had_no_gradient = 0
        if self.local_gradients:
            self.manager.deferring_units.add(self)


class _ScheduledGroup(torch_private.FsdpGroupMixin, FSDPParamGroup):  # type: ignore[misc]
    """FSDP's record of a unit, with each collective announced to the schedule first."""

    unit: FsdpUnit

    def choose_dtypes(self) -> None:
        # FSDP would fix the types here, from what is trainable at the first call.
        if not self.unit.is_prepared:
            for weight in self.fsdp_params:
                weight.init_dtype_attrs(self.mp_policy)

    def unshard(self, async_op: bool = False) -> None:
        is_skipped = not self.unshard_in_backward and self.pass_state == TrainingState.PRE_BACKWARD
        if self.pending_gather is None and not self.is_unsharded and not is_skipped:
            with DisableTorchFunctionSubclass():
                self.unit.wait_for_turn_to_gather()
                super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        if not self.pending_gather:
            self.unit.use_unsharded_params()
            return
        with DisableTorchFunctionSubclass():
            super().wait_for_unshard()
        self.unit.record_weight_versions()

    def pre_forward(self, *args: Any) -> Any:
        inputs = super().pre_forward(*args)
        self.unit.is_running = True
        return inputs

    def post_forward(self, *args: Any) -> Any:
        self.unit.is_running = False
        self.unit.copy_writes_to_shards()
        if not is_autograd_running():
            self.unit.refuse_compiled_data_writes()
        # The backward pass begins with the last unit, and would gather it again at once.
        is_last = self.unit.schedule.ran_expected_collectives and not is_autograd_running()
        self.unit.is_kept = is_last and self.unit.awaits_backward and torch.is_grad_enabled()
        return super().post_forward(*args)

    def reshard(self) -> None:
        unit, is_in_backward = self.unit, is_autograd_running()
        if not unit.schedule.is_in_forward and not is_in_backward:
            unit.free_unsharded_params()
        elif not (unit.is_running or unit.is_pinned or (unit.is_kept and not is_in_backward)):
            unit.is_kept = False
            super().reshard()

    def free_unsharded(self) -> None:
        if self.is_sharded:
            return
        if self.unit.is_pinned or self.unit.is_running:  # FSDP asks for a state dict's sake.
            self.unit.use_sharded_params()
            return
        self.unit.copy_writes_to_shards()
        try:
            super().free_unsharded()
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
            raise EzpzError(
                f"the forward pass of {self.unit.name or 'the model'} called numpy() on a "
                "weight, whose memory FSDP then cannot free; call it on a .clone()"
            ) from error

    @disable_dynamo
    def pre_backward(self, *args: Any) -> None:
        self.unit.manager.enter_backward(self.unit)
        super().pre_backward(*args)

    @disable_dynamo
    def post_backward(self, *unused: Any) -> None:
        unit = self.unit
        self.pass_state = TrainingState.POST_BACKWARD
        if not is_autograd_running():  # As torch's pipeline schedules call it.
            unit.manager.reduce_no_sync_gradients()
            return
        unit.manager.enter_backward(unit)
        if torch.is_grad_enabled():  # With create_graph, whose new nodes have no hooks of FSDP's.
            unit.keep_unsharded()
        with DisableTorchFunctionSubclass(), torch.no_grad():
            unit.collect_gradients()
            if self.reshard_after_backward:
                self.reshard()
            if self.reduce_grads:
                unit.reduce_gradients()

    def reduce_only(self, weights: list[FsdpWeight]) -> None:
        """Run FSDP's own `post_backward` so that it reduces these weights, and does no more."""
        wanted = {
            "fsdp_params": weights,
            "reduce_grads": True,
            # `no_sync` turns both off, and another rank may have left it.
            "all_reduce_grads": self.all_reduce_grads or not self.reduce_grads,
            "reshard_after_backward": False,
        }
        saved, pass_state = {name: getattr(self, name) for name in wanted}, self.pass_state
        self.__dict__.update(wanted)
        try:
            super().post_backward()
        finally:
            self.__dict__.update(saved)
            self.pass_state = pass_state
