"""Puts a job's collectives on the site's fast network, or says that they will use TCP."""

import glob
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.modules import with_modules
from ezpz.cluster.sites.schema import Directive, Fabric, Site
from ezpz.errors import EzpzError
from ezpz.launch.planning.request import FabricFiles, Request, Surroundings
from ezpz.launch.planning.storage import expand_variables
from ezpz.node import FABRIC_FOLDER, GPU_RUNTIMES

MODES = ("auto", "tcp", "require")

_OVER_TCP = {"xpu": {"CCL_ATL_TRANSPORT": "ofi", "FI_PROVIDER": "tcp"}}
_NCCL_OVER_TCP = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
_CHOOSES_TCP = {
    "NCCL_NET": "socket",
    "NCCL_NET_PLUGIN": "none",
    "FI_PROVIDER": "(tcp|sockets)(;.*)?",
}
# An image has these, and the host's would not match its loader.
_C_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so")
SLINGSHOT_DEVICES = "/dev/cxi*"


class FabricPlan(NamedTuple):
    name: str = ""
    """Empty if the job does not use it."""
    is_required: bool = False
    variables: Mapping[str, str] = {}
    fallback: Mapping[str, str] = {}
    """The variables to use instead if the libraries do not load on a node."""
    needed: Sequence[str] = ()
    files: FabricFiles = FabricFiles()
    engine_flags: Sequence[str] = ()

    def fall_back(self, cause: str) -> str:
        """Return the warning, or raise it."""
        if self.is_required:
            raise EzpzError(
                f"the job cannot use {self.name}: {cause}; "
                "see `ezpz doctor --image`, or drop --fabric require"
            )
        return (
            f"The job will use TCP, which is several times slower than {self.name}: {cause}. "
            "`--fabric tcp` accepts that, and `--fabric require` refuses it."
        )


def find_files(fabric: Fabric, env: Mapping[str, str], in_image: bool) -> FabricFiles:
    """Look on this node. Without an image, only the user's own library path counts."""
    devices = sorted(file for pattern in fabric.devices for file in glob.glob(pattern))  # noqa: PTH207
    names, path = _needed(fabric), fabric.library_path if in_image else ["$LD_LIBRARY_PATH"]
    found = _search(names, _folders(path, env))
    if in_image and fabric.modules and len(found) < len(names):
        try:
            env = with_modules(fabric, env)
        except EzpzError:  # The plan says which library is missing.
            return FabricFiles(found, devices)
        found = _search(names, _folders(path, env))
    if in_image and found:
        found = _dependencies(found, _folders([*path, "$LD_LIBRARY_PATH"], env)) | found
    return FabricFiles(found, devices)


def _needed(fabric: Fabric) -> list[str]:
    return list(filter(None, [fabric.plugin, *fabric.libraries]))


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
        if not (_C_LIBRARY.match(name) or name.startswith(GPU_RUNTIMES))
    }


def has_directive(directive: Directive, env: Mapping[str, str], missing: frozenset[str]) -> bool:
    """True also where nothing can tell."""
    name, _, part = directive.gives_variable.partition("=")
    lacks_variable = name and not (name in env and part in env[name])
    return not lacks_variable and expand_variables(directive.gives_path, env) not in missing


def plan_fabric(
    request: Request, here: Surroundings, in_image: bool, spans_gpus: bool, notes: list[str]
) -> FabricPlan:
    """`spans_gpus`: whether the job uses GPUs on several nodes."""
    site, env = here.allocation.site, {**here.env, **request.exports}
    over_tcp = _OVER_TCP.get(here.allocation.gpus.vendor or "", _NCCL_OVER_TCP)
    if request.fabric == "tcp":
        return FabricPlan(variables={k: v for k, v in over_tcp.items() if k not in request.exports})
    if not (spans_gpus or request.fabric == "check"):
        return FabricPlan()
    is_required = request.fabric == "require"
    if not (site and site.fabric.name):
        if is_required or here.fabric.devices:
            unknown = FabricPlan("Slingshot" if here.fabric.devices else "a fabric", is_required)
            notes.append(unknown.fall_back("no site file describes it (see `ezpz site list`)"))
        return FabricPlan()

    def unless_set(variables: Mapping[str, str]) -> dict[str, str]:
        known = {**env, "EZPZ_FABRIC": FABRIC_FOLDER}
        return {k: expand_variables(v, known) for k, v in variables.items() if k not in env}

    fabric = site.fabric
    from_engine = bool(
        fabric.engine_flags and here.engine and here.engine.name == site.container.engine
    )
    # On the host, the user's own modules set the fabric up.
    variables = _variables(site, env, here.missing_paths) if in_image else {}
    plan = FabricPlan(
        fabric.name,
        is_required,
        unless_set(variables | (dict(fabric.required) if is_required else {})),
        unless_set(over_tcp) if in_image else {},
        _needed(fabric) if in_image else (),
        FabricFiles(
            {} if from_engine or not in_image else here.fabric.libraries, here.fabric.devices
        ),
        fabric.engine_flags if from_engine else (),
    )
    if cause := _obstacle(fabric, here.fabric, env, in_image, from_engine):
        notes.append(plan.fall_back(cause))
        return FabricPlan(variables=plan.fallback)
    return plan


def _variables(site: Site, env: Mapping[str, str], missing: frozenset[str]) -> dict[str, str]:
    variables = dict(site.fabric.variables)
    for directive in site.directives:
        variables |= directive.variables if has_directive(directive, env, missing) else {}
    return variables


def _obstacle(
    fabric: Fabric, found: FabricFiles, env: Mapping[str, str], in_image: bool, from_engine: bool
) -> str | None:
    for name, pattern in _CHOOSES_TCP.items():
        # NCCL needs a plugin, and oneCCL does not.
        applies = name.startswith("FI_") or fabric.plugin
        if applies and re.fullmatch(pattern, env.get(name, ""), re.IGNORECASE):
            return f"{name}={env[name]} is set"
    if not in_image:
        has_plugin = (
            not fabric.plugin or fabric.plugin in found.libraries or "NCCL_NET_PLUGIN" in env
        )
        return None if has_plugin else f"{fabric.plugin} is not on LD_LIBRARY_PATH"
    absent = (
        [] if from_engine else [name for name in _needed(fabric) if name not in found.libraries]
    )
    places = ", ".join(fabric.library_path) or "any folder that the site's file names"
    return f"{', '.join(absent)} is not in {places}" if absent else None
