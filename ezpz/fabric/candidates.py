"""Finds what this machine has of each fabric recipe, and which need not be tried."""

import dataclasses
import glob
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.cluster.modules import load_env_modules
from ezpz.cluster.network import detect_fast_network
from ezpz.cluster.sites import expand_variables
from ezpz.cluster.sites.schema import FabricRecipe, SiteFabric
from ezpz.common.errors import EzpzError
from ezpz.control.node_survey import call_on_first_nodes
from ezpz.engines.base import Bind
from ezpz.fabric.choice import FabricCandidate, FabricOffer, variable_forces_tcp
from ezpz.fabric.default_recipes import USER_RECIPE, default_fabric
from ezpz.fabric.plan import find_obstacle
from ezpz.launch.request import LaunchContext, LaunchRequest
from ezpz.node import GPU_RUNTIME_LIBRARIES

# An image has these, and the host's would not match its loader.
_C_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so")


def find_fabric_offer(
    request: LaunchRequest, here: LaunchContext, metadata: Mapping[str, object] | None
) -> FabricOffer:
    """`metadata` is the image's. Without an image, only the user's own library path counts."""
    site = here.allocation.site
    is_described = bool(site and (site.fabric.name or site.fabric.recipes))
    if site and is_described:
        fabric = dataclasses.replace(site.fabric, name=site.fabric.name or "the fast network")
    else:
        is_elsewhere = request.may_query_nodes and not here.allocation.local_host
        found = (
            call_on_first_nodes(here.allocation, request, detect_fast_network)
            if is_elsewhere
            else []
        )
        fabric = default_fabric(here.allocation.gpus.vendor, *(found or [detect_fast_network()])[0])

    finder = _Finder(here.env)
    if metadata is None:
        candidates = [finder.on_users_path(recipe) for recipe in fabric.recipes]
    else:
        candidates = [finder.find(recipe) for recipe in fabric.recipes]
        if own := _users_own(fabric, is_described, candidates, here.env):
            # A site whose engine brings a plugin has made that one for containers.
            is_last = any(recipe.engine_flags for recipe in fabric.recipes)
            candidates.insert(len(candidates) if is_last else 0, finder.find(own))
    judged = []
    for candidate in candidates:
        obstacle = find_obstacle(candidate, request, here, metadata) or candidate.obstacle
        judged.append(candidate._replace(obstacle=obstacle))
    return FabricOffer(fabric.name, judged)


class _Finder:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._loaded: dict[tuple[str, ...], Mapping[str, str]] = {}

    def on_users_path(self, recipe: FabricRecipe) -> FabricCandidate:
        return FabricCandidate(
            recipe, _search(recipe.needed, _folders(["$LD_LIBRARY_PATH"], self._env))
        )

    def find(self, recipe: FabricRecipe) -> FabricCandidate:
        env, path = self._env, recipe.library_path
        found = _search(recipe.needed, _folders(path, env))
        # Another version of a module has libraries of the same names.
        versioned = {name for name in recipe.modules if "/" in name}
        is_loaded = versioned <= {*env.get("LOADEDMODULES", "").split(":")}
        if recipe.modules and (len(found) < len(recipe.needed) or not is_loaded):
            env = self._with_modules(recipe)
            found = _search(recipe.needed, _folders(path, env))
        if found:
            found = _dependencies(found, _folders([*path, "$LD_LIBRARY_PATH"], env)) | found
        binds = Bind.parse_all([expand_variables(bind, env) for bind in recipe.binds])
        absent = [bind.source for bind in binds if not os.path.exists(bind.source)]  # noqa: PTH110
        obstacle = f"{', '.join(absent)} does not exist" if absent else None
        return FabricCandidate(recipe, found, obstacle, binds)

    def _with_modules(self, recipe: FabricRecipe) -> Mapping[str, str]:
        key = (*recipe.module_paths, *recipe.modules)
        if key not in self._loaded:
            # `with_modules` would keep what another version of the module has set.
            roots = re.findall(r"\$\{?(\w+)(?<!PATH)\b", " ".join(recipe.library_path))
            others = {name: value for name, value in self._env.items() if name not in roots}
            try:
                self._loaded[key] = {**self._env, **load_env_modules(recipe, others)}
            except EzpzError:  # The obstacle then says which library is missing.
                self._loaded[key] = self._env
        return self._loaded[key]


def _users_own(
    fabric: SiteFabric,
    is_described: bool,
    candidates: Sequence[FabricCandidate],
    env: Mapping[str, str],
) -> FabricRecipe | None:
    """Return a recipe for the plugin or provider that the user's variables choose, if it is new.

    At a known site, a provider among them is only its modules' doing.
    """
    if not fabric.recipes or any(recipe.name == USER_RECIPE for recipe in fabric.recipes):
        return None
    first = next((recipe for recipe in fabric.recipes if recipe.plugin), fabric.recipes[0])
    own = dataclasses.replace(
        first, name=USER_RECIPE, source="Made by ezpz from your variables", has_run=False
    )
    known = {file for candidate in candidates for file in candidate.libraries.values()}
    plugin = _users_plugin(first.plugin, env)
    if plugin and str(plugin.resolve()) not in known:
        own.plugin, own.modules, own.engine_flags, own.toolkit = plugin.name, (), (), ""
        own.required = first.required if first.plugin else {}
        own.library_path = [glob.escape(str(plugin.parent)), *first.library_path]
        own.variables = {**first.variables, "NCCL_NET_PLUGIN": f"$EZPZ_FABRIC/{plugin.name}"}
        return own
    names = () if is_described or plugin else ("NCCL_NET", "NCCL_NET_PLUGIN", "FI_PROVIDER")
    chosen = {
        name: env[name] for name in names if env.get(name) and not variable_forces_tcp(name, env)
    }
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
    def version(folder: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", folder)]

    patterns = (part for entry in path for part in expand_variables(entry, env).split(":"))
    return [
        folder
        for pattern in patterns
        for folder in sorted(glob.glob(pattern), key=version, reverse=True)  # noqa: PTH207
    ]


def _search(names: Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    files = ((name, Path(folder, name)) for name in names for folder in reversed(folders))
    return {name: str(file.resolve()) for name, file in files if os.path.isfile(file)}  # noqa: PTH113


def _dependencies(libraries: Mapping[str, str], folders: Sequence[str]) -> dict[str, str]:
    env = {"PATH": os.defpath, "LD_LIBRARY_PATH": ":".join(folders)}
    listing = subprocess.run(
        ["ldd", *libraries.values()], env=env, capture_output=True, errors="replace"
    )
    return {
        name: str(Path(file).resolve())
        for name, file in re.findall(r"(\S+) => (/.*) \(0x", listing.stdout)
        if not (_C_LIBRARY.match(name) or name.startswith(GPU_RUNTIME_LIBRARIES))
    }
