"""Container engines. A folder with an `engine.py` that has an `ENGINE` is one; nothing lists them.

The head node composes commands and builds with an engine; each compute node holds its container.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError, did_you_mean

# Every agent imports this package, and one with no container needs no engine.
if TYPE_CHECKING:
    from ezpz.engines.base import Engine


class NoEngineError(EzpzError):
    def __init__(self, names: str, remedy: str) -> None:
        self.cause = f"no container engine: PATH has no {names}"
        super().__init__(f"{self.cause}; {remedy}")


def engine_names() -> list[str]:
    folders = Path(__file__).parent.iterdir()
    return sorted(one.name.replace("_", "-") for one in folders if (one / "engine.py").exists())


def engine_class(name: str) -> type[Engine]:
    if name not in (names := engine_names()):
        raise EzpzError(f"unknown engine {name!r}; {did_you_mean(name, names)}")
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}.engine")
    kind: type[Engine] = module.ENGINE
    return kind


def _all_kinds() -> list[type[Engine]]:
    return sorted(map(engine_class, engine_names()), key=lambda kind: kind.preference)


def installed_engines() -> list[Engine]:
    return [kind(program) for kind in _all_kinds() if (program := find_program(kind.name))]


def find_engine(
    wanted: str | None,
    gpu_vendor: str | None = None,
    load_modules: Callable[[], None] = lambda: None,
) -> Engine:
    """Return the engine named `wanted`, or else the first one that is installed."""
    if wanted:
        kinds = [engine_class(wanted), *map(engine_class, engine_class(wanted).substitutes)]
    else:
        kinds = _all_kinds()
    if not any(find_program(kind.name) for kind in kinds):
        load_modules()
    for kind in kinds:
        if program := find_program(kind.name):
            return kind.inspect(program, gpu_vendor)
    if wanted:
        raise NoEngineError(wanted, f"run `module load {wanted}`, or choose another with --engine")
    raise NoEngineError(
        "apptainer, podman or docker",
        "run `module load apptainer`, or install one from your package manager or conda-forge",
    )


def find_unsquashfs() -> str:
    """Prefer an engine's own copy, which reads whatever that engine runs."""
    own = (engine.bundled("unsquashfs") for engine in installed_engines())
    found = next(filter(None, own), None)
    if not (program := found or find_program("unsquashfs", "/usr/sbin/unsquashfs")):
        raise EzpzError("reading a SIF needs unsquashfs; install squashfs-tools")
    return program
