"""The fabric's part of a plan: one recipe's libraries and variables, or those of TCP."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ezpz.cluster.sites import expand_variables, job_has_directive
from ezpz.cluster.sites.schema import ANY_PROVIDER, FABRIC_MODES, FabricRecipe
from ezpz.common.errors import EzpzError
from ezpz.engines.base import Bind
from ezpz.fabric.choice import (
    TCP,
    FabricCandidate,
    FabricChoice,
    FabricOffer,
    FabricProof,
    check_recipe_name,
    variable_forces_tcp,
)
from ezpz.fabric.default_recipes import IMAGE_RECIPE
from ezpz.images.toolkits import TOOLKIT_NAMES, image_toolkit_release, toolkit_release
from ezpz.launch.request import LaunchContext, LaunchRequest
from ezpz.node import FABRIC_FOLDER
from ezpz.node.container_env import is_fabric_selector
from ezpz.node.nested import find_nested_launcher

_CCL_OVER_TCP = {"CCL_ATL_TRANSPORT": "ofi", "FI_PROVIDER": TCP}
_NCCL_OVER_TCP = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
_TUNES_SOCKETS = re.compile(r"\w+_SOCKET_\w+|NCCL_NSOCKS_\w+|FI_TCP_\w+")
# aws-ofi-nccl has had other names, and answers to this one if it is asked by it.
_LIBFABRIC_PLUGIN = "AWS Libfabric"


class FabricPlan(NamedTuple):
    name: str = ""
    """The fast network's. Empty if the job does not use it."""
    recipe: str = ""
    """Its name, or "tcp". Empty if the job has no use for a fabric."""
    proof: FabricProof | None = None
    announcement: str = ""
    variables: Mapping[str, str] = {}
    needed: Sequence[str] = ()
    libraries: Mapping[str, str] = {}
    preload: Sequence[str] = ()
    binds: Sequence[Bind] = ()
    devices: Sequence[str] = ()
    engine_flags: Sequence[str] = ()

    def describe(self) -> dict[str, Any] | None:
        if not self.recipe:
            return None
        return {
            "recipe": self.recipe,
            "transport": self.proof and self.proof.transport,
            "bandwidth": self.proof and round(self.proof.bandwidth),
            "trial_nodes": self.proof and self.proof.nodes,
            "trial_date": self.proof and self.proof.date,
        }


def falling_back(mode: str, name: str, cause: str) -> str:
    """Return the warning, or raise it if `--fabric` forbids TCP."""
    if mode != "auto":
        raise EzpzError(
            f"the job cannot use {name or 'a fast network'}: {cause}; "
            f"see `ezpz doctor --image IMAGE --nodes`, or drop --fabric {mode}"
        )
    return (
        f"The job will use TCP, which is several times slower than {name or 'a fast network'}: "
        f"{cause}. `--fabric tcp` accepts that, and `--fabric require` refuses it."
    )


def why_none_is_viable(offer: FabricOffer) -> str:
    obstacles = dict.fromkeys(str(candidate.obstacle) for candidate in offer.candidates)
    return ", and ".join(obstacles) or "the site's file lists no recipe"


def plan_fabric(
    request: LaunchRequest, here: LaunchContext, in_image: bool, notes: list[str]
) -> FabricPlan:
    offer, mode = here.fabric, request.fabric
    if mode == TCP:
        return _over_tcp(request, here, FabricChoice(None))
    if not (offer.candidates or offer.name):
        return FabricPlan()
    if not in_image:
        return _on_the_host(request, here, notes)
    choice = here.choice or _first_choice(mode, offer, notes)
    if not choice.candidate:
        return _over_tcp(request, here, choice)

    recipe = choice.candidate.recipe
    variables = dict(recipe.variables)
    site = here.allocation.site
    for directive in site.directives if site else ():
        if job_has_directive(directive, here.env, here.missing_paths):
            variables |= directive.variables
    if choice.proof:
        variables |= _pins_from_proof(recipe, choice.proof)
    elif mode != "auto" and not here.is_trial:
        variables |= _pins_from_recipe(recipe, here)
    is_tcp = choice.proof and choice.proof.provider == TCP and recipe.provider != TCP
    return FabricPlan(
        name="" if is_tcp else offer.name,
        recipe=recipe.name,
        proof=choice.proof,
        announcement=choice.announcement,
        variables=_over_inherited(variables, request, here),
        needed=recipe.needed,
        libraries=choice.candidate.libraries,
        preload=recipe.preload,
        binds=choice.candidate.binds,
        devices=recipe.devices,
        engine_flags=recipe.engine_flags if _takes_flags(here) else (),
    )


def _first_choice(mode: str, offer: FabricOffer, notes: list[str]) -> FabricChoice:
    if mode not in FABRIC_MODES:
        check_recipe_name(mode, [candidate.recipe.name for candidate in offer.candidates])
        offer = offer._replace(candidates=[c for c in offer.candidates if c.recipe.name == mode])
    if offer.viable:
        return FabricChoice(offer.viable[0])
    notes.append(falling_back(mode, offer.name, why_none_is_viable(offer)))
    return FabricChoice(None)


def _on_the_host(request: LaunchRequest, here: LaunchContext, notes: list[str]) -> FabricPlan:
    """The user's own modules set the fabric up."""
    offer, mode = here.fabric, request.fabric
    usable = [one.recipe for one in offer.viable if one.recipe.name != IMAGE_RECIPE]
    if usable:
        pins = _pins_from_recipe(usable[0], here) if mode == "require" else {}
        users = {**here.env, **request.exports}
        return FabricPlan(offer.name, variables={k: v for k, v in pins.items() if k not in users})
    if offer.name:
        obstructed = [one for one in offer.candidates if one.obstacle]
        cause = why_none_is_viable(offer._replace(candidates=obstructed))
        notes.append(falling_back(mode, offer.name, cause))
    elif mode == "require":
        falling_back(mode, "", "this node shows none, and no site file describes one")
    return FabricPlan()


def _over_tcp(request: LaunchRequest, here: LaunchContext, choice: FabricChoice) -> FabricPlan:
    variables = _CCL_OVER_TCP if here.allocation.gpus.vendor == "xpu" else _NCCL_OVER_TCP
    wanted = {
        name: value for name, value in variables.items() if not variable_forces_tcp(name, here.env)
    }
    site = here.allocation.site
    for recipe in site.fabric.recipes[:1] if site else ():
        wanted |= {k: v for k, v in recipe.variables.items() if _TUNES_SOCKETS.fullmatch(k)}
    return FabricPlan(
        recipe=TCP,
        proof=choice.proof,
        announcement=choice.announcement,
        variables=_over_inherited(wanted, request, here),
    )


def _over_inherited(
    variables: Mapping[str, str], request: LaunchRequest, here: LaunchContext
) -> dict[str, str]:
    """Tuning values are the user's to keep, and so is all that `-x` gives."""
    known = {**here.env, **request.exports, "EZPZ_FABRIC": FABRIC_FOLDER}
    return {
        name: expand_variables(value, known)
        for name, value in variables.items()
        if name not in request.exports
        and (name not in here.env or is_fabric_selector(name) or "EZPZ_FABRIC" in value)
    }


def _pins_from_proof(recipe: FabricRecipe, proof: FabricProof) -> dict[str, str]:
    """With these, the library fails where it would otherwise take another transport."""
    pins = {"NCCL_NET": proof.network} if proof.network else {}
    if proof.is_libfabrics and "FI_PROVIDER" not in recipe.variables:
        pins["FI_PROVIDER"] = proof.provider
    return {**recipe.required, **pins}


def _pins_from_recipe(recipe: FabricRecipe, here: LaunchContext) -> dict[str, str]:
    pins = {}
    is_nccl = here.allocation.gpus.vendor != "xpu"
    is_named = recipe.provider not in ("", ANY_PROVIDER)
    if is_nccl and recipe.plugin:
        pins["NCCL_NET"] = _LIBFABRIC_PLUGIN
    elif is_nccl and recipe.provider == "verbs":
        pins["NCCL_NET"] = "IB"
    if is_named and (recipe.plugin or not is_nccl) and "FI_PROVIDER" not in recipe.variables:
        pins["FI_PROVIDER"] = recipe.provider
    return {**pins, **recipe.required}


def _takes_flags(here: LaunchContext) -> bool:
    """A recipe's flags are for the site's engine."""
    site = here.allocation.site
    return bool(site and here.engine and site.container.engine in ("", here.engine.name))


def find_obstacle(
    candidate: FabricCandidate,
    request: LaunchRequest,
    here: LaunchContext,
    metadata: Mapping[str, Any] | None,
) -> str | None:
    """`metadata` is the image's, if there is one."""
    recipe, env = candidate.recipe, {**here.env, **request.exports}
    for name in _ways_to_refuse(recipe, here):
        if variable_forces_tcp(name, env):
            return f"{name}={env[name]} is set"
    absent = [name for name in recipe.needed if name not in candidate.libraries]
    if metadata is None:
        is_missing = recipe.plugin in absent and "NCCL_NET_PLUGIN" not in env
        return f"{recipe.plugin} is not on LD_LIBRARY_PATH" if is_missing else None
    if recipe.toolkit and (why := _other_toolkit(recipe.toolkit, metadata)):
        return why
    nested = find_nested_launcher(request.command) or here.nested_in_script
    if nested and recipe.variables.get("CCL_ATL_TRANSPORT") == "mpi":
        return f"MPI knows nothing of the ranks that {nested.name} starts"
    if absent and not (recipe.engine_flags and _takes_flags(here)):
        places = ", ".join(recipe.library_path) or "any folder that the site's file names"
        return f"{', '.join(absent)} is not in {places}"
    return None


def _ways_to_refuse(recipe: FabricRecipe, here: LaunchContext) -> list[str]:
    """Return the variables by which a user can choose TCP over this recipe."""
    if recipe.provider in (TCP, ANY_PROVIDER):
        return []
    if here.allocation.gpus.vendor == "xpu":
        return ["FI_PROVIDER", "I_MPI_OFI_PROVIDER"]
    if recipe.plugin:
        return ["NCCL_NET", "NCCL_NET_PLUGIN", "FI_PROVIDER"]
    is_verbs = recipe.provider == "verbs" or recipe.required.get("NCCL_NET") == "IB"
    return ["NCCL_NET", "NCCL_IB_DISABLE"] if is_verbs else ["NCCL_NET"]


def _other_toolkit(wanted: str, metadata: Mapping[str, Any]) -> str | None:
    has = image_toolkit_release(metadata)
    if not has or has == toolkit_release(metadata["vendor"], wanted):
        return None
    return f"it is for {TOOLKIT_NAMES[metadata['vendor']]} {wanted} and the image has {has}"
