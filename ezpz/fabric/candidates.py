"""Finds each fabric recipe's libraries on this machine, and rules out those that cannot work."""

import dataclasses
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.modules import load_env_modules
from ezpz.cluster.network import detect_fast_network
from ezpz.cluster.sites import expand_env_vars
from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe, SiteFabric
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.engines.base import Bind
from ezpz.fabric.choice import (
    TCP,
    FabricCandidate,
    FabricCandidateList,
    FabricContext,
    variable_forces_tcp,
)
from ezpz.fabric.default_recipes import USER_RECIPE, default_fabric_recipes
from ezpz.images.toolkits import TOOLKIT_NAMES, image_toolkit_release, trim_toolkit_version
from ezpz.node import GPU_RUNTIME_LIBRARIES

# An image has these, and the host's would not match its loader.
_C_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so")


def find_fabric_recipes(
    context: FabricContext, call_on_nodes: Callable[[Callable[[], Any]], list[Any]] | None = None
) -> FabricCandidateList:
    """Return the network configurations to try, each with its libraries or why it cannot work.

    From a login node, `call_on_nodes` runs a function on compute nodes, to find their adapters.
    """
    allocation, site, env = context.allocation, context.allocation.site, context.env
    is_described = bool(site and (site.fabric.name or site.fabric.recipes))
    if site and is_described:
        fabric = dataclasses.replace(site.fabric, name=site.fabric.name or "the fast network")
    else:
        ask = None if allocation.local_host else call_on_nodes
        answers = ask(detect_fast_network) if ask else []
        provider, name = answers[0] if answers else detect_fast_network()
        fabric = default_fabric_recipes(allocation.gpus.vendor, provider, name)

    if context.image_name:
        finder = _LibraryFinder(env)
        found = [finder.find(recipe) for recipe in fabric.recipes]
        if own := _recipe_from_variables(fabric, is_described, found, env):
            # A site whose engine brings a plugin has made that one for containers.
            is_last = any(recipe.engine_flags for recipe in fabric.recipes)
            found.insert(len(found) if is_last else 0, finder.find(own))
    else:  # Only the user's own library path counts.
        folders = _folders(["$LD_LIBRARY_PATH"], env)
        found = [FabricCandidate(one, _search(one.needed_libs, folders)) for one in fabric.recipes]
    judged = [
        one._replace(obstacle=why_recipe_cannot_work(one, context) or one.obstacle) for one in found
    ]
    return FabricCandidateList(fabric.name, judged)


def why_recipe_cannot_work(candidate: FabricCandidate, context: FabricContext) -> str | None:
    """Return why a network configuration cannot work for this launch, or None if it might."""
    recipe, env, metadata = candidate.recipe, context.rank_env, context.image_metadata
    for name in _variables_that_disable(recipe, context.uses_nccl):
        if variable_forces_tcp(name, env):
            return f"{name}={env[name]} is set"
    absent = [name for name in recipe.needed_libs if name not in candidate.libraries]
    if not context.image_name:
        is_missing = recipe.plugin in absent and "NCCL_NET_PLUGIN" not in env
        return f"{recipe.plugin} is not on LD_LIBRARY_PATH" if is_missing else None
    release = image_toolkit_release(metadata) if recipe.toolkit else None
    if release and release != trim_toolkit_version(metadata["vendor"], recipe.toolkit):
        toolkit = TOOLKIT_NAMES[metadata["vendor"]]
        return f"it is for {toolkit} {recipe.toolkit} and the image has {release}"
    if context.nested_launcher and recipe.variables.get("CCL_ATL_TRANSPORT") == "mpi":
        return f"MPI knows nothing of the ranks that {context.nested_launcher} starts"
    if absent and not (recipe.engine_flags and context.uses_site_engine):
        places = ", ".join(recipe.library_path) or "any folder that the site's file names"
        return f"{', '.join(absent)} is not in {places}"
    return None


def _variables_that_disable(recipe: FabricRecipe, uses_nccl: bool) -> list[str]:
    """Return the variables by which a user can choose TCP over this recipe."""
    if recipe.provider in (TCP, ANY_PROVIDER):
        return []
    if not uses_nccl:
        return ["FI_PROVIDER", "I_MPI_OFI_PROVIDER"]
    if recipe.plugin:
        return ["NCCL_NET", "NCCL_NET_PLUGIN", "FI_PROVIDER"]
    is_verbs = recipe.provider == "verbs" or recipe.required.get("NCCL_NET") == "IB"
    return ["NCCL_NET", "NCCL_IB_DISABLE"] if is_verbs else ["NCCL_NET"]


class _LibraryFinder:
    """Looks for recipes' libraries on the host, and loads each set of modules at most once."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._loaded: dict[tuple[str, ...], Mapping[str, str]] = {}

    def find(self, recipe: FabricRecipe) -> FabricCandidate:
        env, path = self._env, recipe.library_path
        found = _search(recipe.needed_libs, _folders(path, env))
        # Another version of a module has libraries of the same names.
        versioned = {name for name in recipe.modules if "/" in name}
        is_loaded = versioned <= {*env.get("LOADEDMODULES", "").split(":")}
        if recipe.modules and (len(found) < len(recipe.needed_libs) or not is_loaded):
            env = self._with_modules(recipe)
            found = _search(recipe.needed_libs, _folders(path, env))
        if found:
            found = _dependencies(found, _folders([*path, "$LD_LIBRARY_PATH"], env)) | found
        binds = Bind.parse_all([expand_env_vars(bind, env) for bind in recipe.binds])
        absent = [bind.source for bind in binds if not os.path.exists(bind.source)]  # noqa: PTH110
        obstacle = f"{', '.join(absent)} does not exist" if absent else None
        return FabricCandidate(recipe, found, obstacle, binds)

    def _with_modules(self, recipe: FabricRecipe) -> Mapping[str, str]:
        key = (*recipe.module_paths, *recipe.modules)
        if key not in self._loaded:
            # `load_env_modules` would keep what another version of the module has set.
            roots = re.findall(r"\$\{?(\w+)(?<!PATH)\b", " ".join(recipe.library_path))
            others = {name: value for name, value in self._env.items() if name not in roots}
            try:
                self._loaded[key] = {**self._env, **load_env_modules(recipe, others)}
            except EzpzError:  # The obstacle then says which library is missing.
                self._loaded[key] = self._env
        return self._loaded[key]


def _recipe_from_variables(
    fabric: SiteFabric, is_described: bool, found: Sequence[FabricCandidate], env: Mapping[str, str]
) -> FabricRecipe | None:
    """Return a recipe for the plugin or provider that the user's variables choose, if it is new.

    At a known site, a provider in those variables comes from the site's modules, and is ignored.
    """
    if not fabric.recipes or any(recipe.name == USER_RECIPE for recipe in fabric.recipes):
        return None
    first = next((recipe for recipe in fabric.recipes if recipe.plugin), fabric.recipes[0])
    own = dataclasses.replace(
        first, name=USER_RECIPE, source="Made by ezpz from your variables", has_run=False
    )
    known = {file for candidate in found for file in candidate.libraries.values()}
    plugin = _users_plugin(first.plugin, env)
    if plugin and str(plugin.resolve()) not in known:
        own.plugin, own.modules, own.engine_flags, own.toolkit = plugin.name, (), (), ""
        own.required = first.required if first.plugin else {}
        own.library_path = [glob.escape(str(plugin.parent)), *first.library_path]
        own.variables = {**first.variables, "NCCL_NET_PLUGIN": f"$EZPZ_FABRIC/{plugin.name}"}
        return own
    names = () if is_described or plugin else ("NCCL_NET", "NCCL_NET_PLUGIN", "FI_PROVIDER")
    chosen = {k: env[k] for k in names if env.get(k) and not variable_forces_tcp(k, env)}
    if not chosen:
        return None
    return FabricRecipe(own.source, name=USER_RECIPE, devices=first.devices, variables=chosen)


def _users_plugin(usual: str, env: Mapping[str, str]) -> Path | None:
    """Return the file that NCCL would load on the host."""
    if (wanted := env.get("NCCL_NET_PLUGIN", "")).startswith("/"):
        return Path(wanted) if os.path.isfile(wanted) else None  # noqa: PTH113 (never raises)
    names = [wanted, f"libnccl-net-{wanted}.so", f"librccl-net-{wanted}.so"] if wanted else [usual]
    folders = _folders(["$LD_LIBRARY_PATH"], env)
    files = (Path(folder, name) for name in filter(None, names) for folder in folders)
    return next(filter(os.path.isfile, files), None)


def _folders(path: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Expand a library path's variables and wildcards, with the highest version first."""
    folders = []
    for entry in path:
        for pattern in expand_env_vars(entry, env).split(":"):
            folders += sorted(glob.glob(pattern), key=_version, reverse=True)  # noqa: PTH207
    return folders


def _version(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder)]


def _search(names: Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    files = ((name, Path(folder, name)) for name in names for folder in reversed(folders))
    return {name: str(file.resolve()) for name, file in files if os.path.isfile(file)}  # noqa: PTH113


def _dependencies(libraries: Mapping[str, str], folders: Sequence[str]) -> dict[str, str]:
    env = {"PATH": os.defpath, "LD_LIBRARY_PATH": ":".join(folders)}
    listing = run_command(["ldd", *libraries.values()], env=env)
    return {
        name: str(Path(file).resolve())
        for name, file in re.findall(r"(\S+) => (/.*) \(0x", listing.stdout)
        if not (_C_LIBRARY.match(name) or name.startswith(GPU_RUNTIME_LIBRARIES))
    }
