"""Container engines. Each turns a `Spec` into the words that start a node's container."""

from collections.abc import Callable

from ezpz.cluster.programs import find_program
from ezpz.engines.apptainer.engine import Apptainer
from ezpz.engines.oci.base import OciEngine
from ezpz.errors import EzpzError, did_you_mean

__all__ = ["ENGINE_NAMES", "Apptainer", "Engine", "NoEngine", "OciEngine", "find_engine"]

Engine = Apptainer | OciEngine

ENGINE_NAMES = ("apptainer", "singularity", "podman-hpc", "podman", "docker")


class NoEngine(EzpzError):
    def __init__(self, names: str, remedy: str) -> None:
        self.cause = f"no container engine: PATH has no {names}"
        super().__init__(f"{self.cause}; {remedy}")


def find_engine(
    wanted: str | None,
    gpu_vendor: str | None = None,
    load_modules: Callable[[], None] = lambda: None,
) -> Engine:
    """Return the engine named `wanted`, or else the first one that is installed."""
    if wanted and wanted not in ENGINE_NAMES:
        raise EzpzError(f"unknown engine {wanted!r}; {did_you_mean(wanted, ENGINE_NAMES)}")
    names = ENGINE_NAMES[:2] if wanted == "apptainer" else [wanted] if wanted else ENGINE_NAMES
    if not any(map(find_program, names)):
        load_modules()
    for name in names:
        if program := find_program(name):
            if name in ENGINE_NAMES[:2]:
                return Apptainer.at(program)
            return OciEngine.inspect(name, program, gpu_vendor)
    if wanted:
        raise NoEngine(wanted, f"run `module load {wanted}`, or choose another with --engine")
    raise NoEngine(
        "apptainer, podman or docker",
        "run `module load apptainer`, or install one from your package manager or conda-forge",
    )
