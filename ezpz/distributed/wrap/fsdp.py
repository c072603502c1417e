"""Looks after a model that FSDP2 has sharded, and follows its units through backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from ezpz import torch_private
from ezpz.distributed.collective_schedule import CollectiveSchedule, ScheduledCollective
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.data_parallel import DataParallelManager, WrapOptions
from ezpz.distributed.wrap.fsdp_forward import FsdpForwardHooks
from ezpz.distributed.wrap.fsdp_optimizers import ShardedOptimizerSteps
from ezpz.distributed.wrap.fsdp_units import FsdpUnit, fsdp_groups_without_unit, has_fsdp_unit
from ezpz.distributed.wrap.saving import add_gather_on_save_hooks
from ezpz.distributed.wrap.shard_registry import ShardRegistry
from ezpz.torch_private import DisableTorchFunctionSubclass


class FsdpModelManager(DataParallelManager):
    """Coordinates an FSDP2 model's all-gathers, gradient reductions and optimizer steps."""

    def __init__(
        self,
        model: Any,
        schedule: CollectiveSchedule,
        mesh: DeviceMesh,
        device: torch.device,
        options: WrapOptions,
        ignored: Sequence[torch.Tensor],
        own_units: Sequence[nn.Module],
        dtype: torch.dtype | None,
        loaded_dtype: torch.dtype | None,
    ) -> None:
        """`dtype` is what `own_units` compute in, or None with the user's own policy."""
        groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
        super().__init__(model, schedule, groups, device, options, ignored)
        schedule.forward_needs_ranks = True
        self.registry = ShardRegistry(self)
        self.gathered_units: set[FsdpUnit] = set()
        """The units whose weights may be whole."""
        self.deferring_units: set[FsdpUnit] = set()
        """The units with gradients that `no_sync` has left on this rank."""
        self.foreign_modules = {module for module in model.modules() if has_fsdp_unit(module)}
        """The units that this model shares with one that was wrapped before it."""
        self._units: list[FsdpUnit] = []
        self._is_in_backward = False
        self._steps = ShardedOptimizerSteps(self.registry)
        units = self._make_units(mesh, {model, *own_units}, dtype)
        self._forward = FsdpForwardHooks(self, units, dtype, returns_fp32=loaded_dtype is None)
        self.register_model_tensors()
        for parameter in self.reducer.parameters:
            parameter.data = parameter.data.to(device)
        if dtype in precision.HALF_DTYPES:
            precision.add_dtype_promotion_hooks(model)
        add_gather_on_save_hooks(model, self)

    def _make_units(
        self, mesh: DeviceMesh, own_modules: set[nn.Module], dtype: torch.dtype | None
    ) -> dict[nn.Module, list[FsdpUnit]]:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        units: dict[nn.Module, list[FsdpUnit]] = {}
        module: Any
        for name, module in self.model.named_modules():
            is_sharded = isinstance(module, FSDPModule)
            if is_sharded:
                own_dtype, is_root = dtype if module in own_modules else None, module is self.model
                groups = fsdp_groups_without_unit(module, mesh)
                units[module] = [FsdpUnit(g, name, self, own_dtype, is_root) for g in groups]
                self._units += units[module]
        for unit in self._units:
            for weight in unit.weights:
                weight.name = names[id(weight.sharded_param)]
                weight.number = len(self.registry.weights)
                self.registry.weights.append(weight)
                self.registry.wrap_parameter(weight)
        return units

    def initialise_fsdp(self) -> None:
        """Run FSDP2's lazy initialisation with the model as root, not the first layer to run."""
        if not torch_private.is_fsdp_initialised(self.model):
            # Another wrapped model's units stay under that model's root.
            named = self.model.named_modules()
            own = [(name, module) for name, module in named if module not in self.foreign_modules]
            with DisableTorchFunctionSubclass(), torch.inference_mode(False):
                torch_private.initialise_fsdp_root(self.model, own)

    def manages_parameter(self, tensor: torch.Tensor) -> bool:
        gathered = (getattr(weight, "whole_param", None) for weight in self.registry.weights)
        return super().manages_parameter(tensor) or any(tensor is whole for whole in gathered)

    def parameter_ids(self) -> set[int]:
        sharded = {id(weight.sharded_param) for weight in self.registry.weights}
        return super().parameter_ids() | sharded

    def join_collective(self, collective: ScheduledCollective) -> bool:
        return self.registry.join_all_gather(collective)

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        return f"only some ranks have the {collective.kind} that one of them reads; keep it on all"

    def use_sharded_params(self) -> None:
        """Put the sharded parameters back into all modules, in place of the all-gathered ones."""
        for unit in self.gathered_units:
            unit.is_running = False
            unit.use_sharded_params()
        self.gathered_units = {unit for unit in self.gathered_units if not unit.is_freed}

    def enter_backward(self, unit: FsdpUnit) -> None:
        """Record that the running backward pass has reached one of the model's FSDP units."""
        self.schedule.enter_backward(unit)
        if not self._is_in_backward:
            self._is_in_backward = True
            self.schedule.enter_backward(self)
            self.schedule.sync_pass_start()
            for gathered in self.gathered_units:  # For activation checkpointing.
                gathered.use_unsharded_params()

    def abandon_backward(self) -> None:
        for unit in self._units:
            unit.abandon_backward()

    def finish_backward(self, gradients: int) -> None:
        self._is_in_backward = False
        if not self._forward.is_in_forward:
            self.use_sharded_params()

    def reduce_no_sync_gradients(self) -> None:
        """Reduce the gradients that `no_sync` has left on this rank, as the program needs them."""
        if self.deferring_units and not torch_private.is_autograd_running():
            units, self.deferring_units = self.deferring_units, set()
            units = {unit for unit in units if unit.local_gradients}
            if units:
                with self.schedule.treat_as_backward_pass(*units), DisableTorchFunctionSubclass():
                    for unit in sorted(units, key=lambda unit: -unit.number):
                        unit.reduce_gradients()

    def finish_gradient_reduction(self, parameter_ids: set[int]) -> None:
        self.reduce_no_sync_gradients()
        super().finish_gradient_reduction(parameter_ids)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if not self.schedule.is_in_backward:
            for unit in self.gathered_units:
                unit.free_unsharded_params()
        self.registry.before_step()
        self._steps.before_step(optimizer, has_closure)

    def after_optimizer_step(self) -> None:
        self._steps.after_step()
