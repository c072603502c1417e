"""Turns the chosen fabric recipe, or TCP, into the libraries and variables that the ranks get."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ezpz.cluster.sites import expand_env_vars
from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe
from ezpz.engines.base import Bind
from ezpz.fabric.choice import (
    TCP,
    FabricChoice,
    FabricContext,
    FabricReport,
    variable_forces_tcp,
)
from ezpz.fabric.default_recipes import IMAGE_RECIPE
from ezpz.node import FABRIC_FOLDER
from ezpz.node.container_env import is_fabric_plugin_variable

_CCL_OVER_TCP = {"CCL_ATL_TRANSPORT": "ofi", "FI_PROVIDER": TCP}
_NCCL_OVER_TCP = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
_TUNES_SOCKETS = re.compile(r"\w+_SOCKET_\w+|NCCL_NSOCKS_\w+|FI_TCP_\w+")


class FabricPlan(NamedTuple):
    """The libraries, binds and variables that put a launch's collectives on a network."""

    name: str = ""
    """The fast network's name. Empty if the job does not use one."""
    recipe: str = ""
    """The recipe's name, or "tcp". Empty if the job has no use for a fabric."""
    proof: FabricReport | None = None
    announcement: str = ""
    variables: Mapping[str, str] = {}
    needed: Sequence[str] = ()
    libraries: Mapping[str, str] = {}
    preload: Sequence[str] = ()
    binds: Sequence[Bind] = ()
    devices: Sequence[str] = ()
    engine_flags: Sequence[str] = ()

    def json_fields(self) -> dict[str, Any]:
        """Return the network configuration's name and test results, for a launch's JSON output."""
        return {
            "recipe": self.recipe,
            "transport": self.proof and self.proof.transport,
            "bandwidth": self.proof and round(self.proof.bandwidth),
            "trial_nodes": self.proof and self.proof.nodes,
            "trial_date": self.proof and self.proof.date,
        }


def plan_fabric(
    context: FabricContext, choice: FabricChoice | None, is_trial: bool, notes: list[str]
) -> FabricPlan:
    """Return the network libraries and variables for a multi-node or `--fabric` launch.

    With no `choice` yet, the first configuration not ruled out is taken. Warnings go to `notes`.
    """
    if context.mode == TCP:
        return _over_tcp(context, FabricChoice(None))
    if not context.image_name:
        return _on_the_host(context, notes)
    choice = choice or context.first_viable_choice(notes)
    if not choice.candidate:
        return _over_tcp(context, choice)

    recipe = choice.candidate.recipe
    variables = dict(recipe.variables)
    for more in context.job_directive_variables:
        variables.update(more)
    if choice.proof:
        variables |= _pins_from_proof(recipe, choice.proof)
    elif context.mode != "auto" and not is_trial:
        variables |= _pins_from_recipe(recipe, context.uses_nccl)
    fell_back = choice.proof and choice.proof.provider == TCP and recipe.provider != TCP
    return FabricPlan(
        name="" if fell_back else context.offer.name,
        recipe=recipe.name,
        proof=choice.proof,
        announcement=choice.announcement,
        variables=_unless_set_by_user(variables, context),
        needed=recipe.needed_libs,
        libraries=choice.candidate.libraries,
        preload=recipe.preload,
        binds=choice.candidate.binds,
        devices=recipe.devices,
        engine_flags=recipe.engine_flags if context.uses_site_engine else (),
    )


def _on_the_host(context: FabricContext, notes: list[str]) -> FabricPlan:
    """Plan for ranks outside a container, where the user's own modules set the fabric up."""
    offer, is_required = context.offer, context.mode == "require"
    usable = [one.recipe for one in offer.viable if one.recipe.name != IMAGE_RECIPE]
    if usable:
        pins = _pins_from_recipe(usable[0], context.uses_nccl) if is_required else {}
        unset = {name: value for name, value in pins.items() if name not in context.rank_env}
        return FabricPlan(offer.name, variables=unset)
    if offer.name:
        notes.append(context.tcp_fallback_warning(offer.obstacles))
    elif is_required:
        context.tcp_fallback_warning("this node shows none, and no site file describes one")
    return FabricPlan()


def _over_tcp(context: FabricContext, choice: FabricChoice) -> FabricPlan:
    usual = _NCCL_OVER_TCP if context.uses_nccl else _CCL_OVER_TCP
    wanted = {k: v for k, v in usual.items() if not variable_forces_tcp(k, context.env)}
    site = context.allocation.site
    if site and site.fabric.recipes:
        tuning = site.fabric.recipes[0].variables
        wanted |= {k: v for k, v in tuning.items() if _TUNES_SOCKETS.fullmatch(k)}
    variables = _unless_set_by_user(wanted, context)
    return FabricPlan("", TCP, choice.proof, choice.announcement, variables)


def _unless_set_by_user(variables: Mapping[str, str], context: FabricContext) -> dict[str, str]:
    """Leave out what `-x` gives and the user's tuning. An inherited provider is replaced."""
    known = {**context.rank_env, "EZPZ_FABRIC": FABRIC_FOLDER}
    return {
        name: expand_env_vars(value, known)
        for name, value in variables.items()
        if name not in context.exports
        and (name not in context.env or is_fabric_plugin_variable(name) or "EZPZ_FABRIC" in value)
    }


def _pins_from_proof(recipe: FabricRecipe, proof: FabricReport) -> dict[str, str]:
    """Return the variables that make the library fail rather than leave the proved transport."""
    pins = {"NCCL_NET": proof.network} if proof.network else {}
    if proof.network:
        is_nccls_own = proof.network == "Socket" or proof.provider == proof.network.lower()
        uses_libfabric = not is_nccls_own and proof.provider != "verbs"
    else:
        uses_libfabric = proof.library != "gloo" and proof.provider != "unknown"
    if uses_libfabric and "FI_PROVIDER" not in recipe.variables:
        pins["FI_PROVIDER"] = proof.provider
    return {**recipe.required, **pins}


def _pins_from_recipe(recipe: FabricRecipe, uses_nccl: bool) -> dict[str, str]:
    """Return the variables that make the library fail rather than leave an untried recipe."""
    pins = {}
    if uses_nccl and recipe.plugin:
        pins["NCCL_NET"] = "AWS Libfabric"  # aws-ofi-nccl answers to this, whatever its version.
    elif uses_nccl and recipe.provider == "verbs":
        pins["NCCL_NET"] = "IB"
    names_provider = recipe.provider not in ("", ANY_PROVIDER)
    uses_libfabric = recipe.plugin or not uses_nccl
    if names_provider and uses_libfabric and "FI_PROVIDER" not in recipe.variables:
        pins["FI_PROVIDER"] = recipe.provider
    return {**pins, **recipe.required}
