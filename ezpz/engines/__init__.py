"""The container engines: Apptainer, SingularityCE, Docker, Podman and podman-hpc.

The head node uses an engine to compose a container's command line, and to build, pull and push
images. Each compute node uses it to keep one container open for its ranks.

To add an engine, write a subclass of `base.Engine` in a file of its own, and list it in `ENGINES`
below. One that takes Docker's commands subclasses `oci.OciEngine`, as `podman.py` shows. Any other
that builds images also needs an `images.builder.ImageBuilder`, as in the `*_build` files.

Those, `oci_clients` and the program `spython_call` serve only builds, pulls and pushes. `building`
starts builds, with the engine, proxy and scratch folder that `site_tools` finds. Nodes import none
of these; they run the program `remount_read_only` on a Podman container.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError, did_you_mean

# Every agent imports this package, and one with no container needs no engine.
if TYPE_CHECKING:
    from ezpz.cluster.sites.schema import Site
    from ezpz.engines.base import Engine

ENGINES = {
    "apptainer": "ezpz.engines.apptainer:Apptainer",
    "singularity": "ezpz.engines.apptainer:Singularity",
    "podman-hpc": "ezpz.engines.podman:PodmanHpc",
    "podman": "ezpz.engines.podman:Podman",
    "docker": "ezpz.engines.docker:Docker",
}
"""Each engine's class, by the name of its program. The first that is installed is the default."""


class NoEngineError(EzpzError):
    """The error for a machine that has no container engine, or not the one asked for."""

    def __init__(self, names: str, remedy: str) -> None:
        self.cause = f"no container engine: PATH has no {names}"
        super().__init__(f"{self.cause}; {remedy}")


def engine_names() -> list[str]:
    """Return the names that `--engine` takes."""
    return sorted(ENGINES)


def engine_class(name: str) -> type[Engine]:
    """Import and return the class of the engine with this name."""
    if name not in ENGINES:
        raise EzpzError(f"unknown engine {name!r}; {did_you_mean(name, engine_names())}")
    module, _, attribute = ENGINES[name].partition(":")
    found: type[Engine] = getattr(importlib.import_module(module), attribute)
    return found


def installed_engines() -> list[Engine]:
    """Return the engines whose programs are on this machine, the preferred one first."""
    programs = {name: find_program(name) for name in ENGINES}
    return [engine_class(name)(program) for name, program in programs.items() if program]


def find_engine(
    wanted: str | None, gpu_vendor: str | None = None, site: Site | None = None
) -> Engine:
    """Return the container engine named `wanted`, or else the first one that is installed.

    If PATH has none, it first runs `module load` for the container modules in the site's file.
    """
    names = [wanted, *engine_class(wanted).substitutes] if wanted else list(ENGINES)
    if site and site.container.modules and not find_program(*names):
        from ezpz.cluster.modules import load_env_modules

        os.environ.update(load_env_modules(site.container, os.environ))
    for name in names:
        if program := find_program(name):
            return engine_class(name).for_this_machine(program, gpu_vendor)
    if wanted:
        raise NoEngineError(wanted, f"run `module load {wanted}`, or choose another with --engine")
    raise NoEngineError(
        "apptainer, podman or docker",
        "run `module load apptainer`, or install one from your package manager or conda-forge",
    )


def find_unsquashfs() -> str:
    """Return the path of unsquashfs. An engine's own copy comes first, as it reads its images."""
    own = (engine.find_squashfs_tool("unsquashfs") for engine in installed_engines())
    program = next(filter(None, own), None) or find_program("unsquashfs", "/usr/sbin/unsquashfs")
    if not program:
        raise EzpzError("reading a SIF needs unsquashfs; install squashfs-tools")
    return program


def find_site_engine(
    site: Site | None, wanted: str | None, gpu_vendor: str | None = None
) -> Engine:
    """Return the engine that the user or the site names, loading the site's modules if need be."""
    wanted = wanted or os.environ.get("EZPZ_ENGINE") or (site.container.engine if site else None)
    return find_engine(wanted, gpu_vendor, site)
