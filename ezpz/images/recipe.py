"""The inputs of a build: the scripts in containers/ and a vendor's files in envs/."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError

DEFAULT_BASE = "python:3.11-slim-bookworm"
_PYTORCH_INDEX = "https://download.pytorch.org/whl"
_PYTHONS_OF_SYSTEMS = {
    "bookworm|debian:12": "3.11",
    "noble|ubuntu:?24.04": "3.12",
    "trixie|debian:13": "3.13",
}

# Raise it when layer.py or a builder changes what goes into the dependency layer.
_LAYER_REVISION = 2

TORCH_VERSION = r"\d+\.\d+\.\d+(\+[\w.]+)?"

PACKAGE = Path(__file__).parents[1]
# A wheel has these folders inside the package; a checkout has them beside it.
_DATA = PACKAGE if (PACKAGE / "envs").is_dir() else PACKAGE.parent
CONTAINERS = _DATA / "containers"
ENVS = _DATA / "envs"
RUNTIME_LOCK = ENVS / "runtime.lock"
SCRIPTS = ("recipe.sh", "environment.sh", "sif.sh")
"""Those in containers/ that run inside an image."""


class Recipe(NamedTuple):
    vendor: str
    torch: str
    """The version, with the vendor's suffix."""
    torch_index: str
    gigabytes: int
    """The scratch space that a build takes."""
    base: str = DEFAULT_BASE
    python: str = "3.11"
    system: Sequence[str] = ()
    without: Sequence[str] = ()
    apt_source: str = ""
    apt_key: str = ""
    torch_lock: str = ""
    """torch and what only it needs. Empty where the first build must complete it."""
    insists_on_python: bool = False
    """Whether to bring that Python if the base has another. "3.11.*" is brought in any case."""

    @property
    def index_to_use(self) -> str:
        """`torch_index`, or the user's mirror of it."""
        mirror = os.environ.get("EZPZ_TORCH_INDEX", "").rstrip("/")
        return self.torch_index.replace(_PYTORCH_INDEX, mirror or _PYTORCH_INDEX)

    @property
    def first_steps(self) -> list[list[str]]:
        """The arguments to recipe.sh that make a base ready for the wheels."""
        source = [["apt-source", self.apt_key, *self.apt_source.split()]] if self.apt_source else []
        return [*source, ["system", *self.system], ["python"]]

    def layer_key(self, *more: str) -> str:
        """Return a hash of everything that decides the dependency layer."""
        files = (RUNTIME_LOCK, *(CONTAINERS / name for name in SCRIPTS))
        texts = (*more, repr(self), str(_LAYER_REVISION))
        return digest_of([*(text.encode() for text in texts), *map(Path.read_bytes, files)])


class CudaBuild(NamedTuple):
    """One of PyTorch's builds for NVIDIA's GPUs."""

    torch: str
    cuda: int
    """The major version."""
    architectures: Sequence[str]


def python_of_base(name: str) -> str | None:
    """Return the Python that a base's name promises."""
    if official := re.search(r"(?:^|/)python:(3\.\d+)", name):
        return official[1]
    last = name.rpartition("/")[2]
    systems = (
        _PYTHONS_OF_SYSTEMS.items() if re.match("ubuntu:|debian:|debootstrap|cuda:", last) else ()
    )
    return next((python for system, python in systems if re.search(system, last)), None)


def known_vendors() -> list[str]:
    return sorted(file.stem for file in ENVS.glob("*.toml"))


def _read_settings(vendor: str) -> dict[str, Any]:
    if vendor not in known_vendors():
        raise EzpzError(f"there is no recipe for {vendor!r}; choose {', '.join(known_vendors())}")
    return tomllib.loads((ENVS / f"{vendor}.toml").read_text(encoding="utf-8"))


def torch_by_toolkit(vendor: str) -> dict[str, str]:
    """Return the torch for each release of CUDA, ROCm or oneAPI that ezpz knows."""
    return dict(_read_settings(vendor).get("toolkits", {}))


def cuda_builds() -> list[CudaBuild]:
    """Return those that ezpz chooses among, the default first."""
    return [CudaBuild(**build) for build in _read_settings("cuda")["builds"]]


def load_recipe(vendor: str, torch: str | None = None) -> Recipe:
    """Another `torch` gets the vendor's suffix, unless it has one, such as +cu126."""
    settings = _read_settings(vendor)
    for table in ("toolkits", "builds"):
        settings.pop(table, None)
    recipe = Recipe(vendor, **settings)
    version, _, suffix = (torch or recipe.torch).partition("+")
    if suffix:
        recipe = recipe._replace(torch_index=f"{recipe.torch_index.rpartition('/')[0]}/{suffix}")
    wanted = "+".join(filter(None, [version, suffix or recipe.torch.partition("+")[2]]))
    lock = ENVS / f"{vendor}.lock"
    is_locked = wanted == recipe.torch and lock.exists()
    return recipe._replace(torch=wanted, torch_lock=lock.read_text() if is_locked else "")


def runtime_files() -> dict[str, Path]:
    """Return the files of this very ezpz by their path in a wheel, however it was installed."""
    return {
        (prefix / file.relative_to(root)).as_posix(): file
        for root, prefix in (
            (PACKAGE, Path("ezpz")),
            (CONTAINERS, Path("ezpz/containers")),
            (ENVS, Path("ezpz/envs")),
        )
        for file in root.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


def digest_of(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
