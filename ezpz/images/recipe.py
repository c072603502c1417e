"""Lock files, which are pip's requirement files with every version and hash."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError

# MERGED ezpz.images.recipe
# The inputs of a build: the scripts in containers/ and a vendor's files in envs/.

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

EZPZ_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel has these folders inside the package; a checkout has them beside it.
_DATA = EZPZ_PACKAGE_DIR if (EZPZ_PACKAGE_DIR / "envs").is_dir() else EZPZ_PACKAGE_DIR.parent
CONTAINERS_DIR = _DATA / "containers"
ENVS_DIR = _DATA / "envs"
RUNTIME_LOCK = ENVS_DIR / "runtime.lock"
RECIPE_SCRIPTS = ("recipe.sh", "environment.sh", "sif.sh")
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
        files = (RUNTIME_LOCK, *(CONTAINERS_DIR / name for name in RECIPE_SCRIPTS))
        texts = (*more, repr(self), str(_LAYER_REVISION))
        return combined_sha256([*(text.encode() for text in texts), *map(Path.read_bytes, files)])


class TorchCudaBuild(NamedTuple):
    """One of PyTorch's builds for NVIDIA's GPUs."""

    torch: str
    cuda: int
    """The major version."""
    architectures: Sequence[str]


def python_of_base_image(name: str) -> str | None:
    """Return the Python that a base's name promises."""
    if official := re.search(r"(?:^|/)python:(3\.\d+)", name):
        return official[1]
    last = name.rpartition("/")[2]
    systems = (
        _PYTHONS_OF_SYSTEMS.items() if re.match("ubuntu:|debian:|debootstrap|cuda:", last) else ()
    )
    return next((python for system, python in systems if re.search(system, last)), None)


def known_vendors() -> list[str]:
    return sorted(file.stem for file in ENVS_DIR.glob("*.toml"))


def _read_settings(vendor: str) -> dict[str, Any]:
    if vendor not in known_vendors():
        raise EzpzError(f"there is no recipe for {vendor!r}; choose {', '.join(known_vendors())}")
    return tomllib.loads((ENVS_DIR / f"{vendor}.toml").read_text(encoding="utf-8"))


def torch_by_toolkit(vendor: str) -> dict[str, str]:
    """Return the torch for each release of CUDA, ROCm or oneAPI that ezpz knows."""
    return dict(_read_settings(vendor).get("toolkits", {}))


def torch_cuda_builds() -> list[TorchCudaBuild]:
    """Return those that ezpz chooses among, the default first."""
    return [TorchCudaBuild(**build) for build in _read_settings("cuda")["builds"]]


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
    lock = ENVS_DIR / f"{vendor}.lock"
    is_locked = wanted == recipe.torch and lock.exists()
    return recipe._replace(torch=wanted, torch_lock=lock.read_text() if is_locked else "")


def ezpz_package_files() -> dict[str, Path]:
    """Return the files of this very ezpz by their path in a wheel, however it was installed."""
    return {
        (prefix / file.relative_to(root)).as_posix(): file
        for root, prefix in (
            (EZPZ_PACKAGE_DIR, Path("ezpz")),
            (CONTAINERS_DIR, Path("ezpz/containers")),
            (ENVS_DIR, Path("ezpz/envs")),
        )
        for file in root.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


def combined_sha256(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


# MERGED ezpz.images.pins
# Lock files, which are pip's requirement files with every version and hash.

URL_CREDENTIALS = re.compile(r"(?<=://)(?!git@)([^/@\s]++|[^/@\s:]++:(?!\d+/)[^@\s]{1,4096}+)@")


class Pin(NamedTuple):
    requirement: str
    """`name==version`, or `name @ url`."""
    hashes: tuple[str, ...] = ()

    @property
    def url(self) -> str:
        return self.requirement.partition(" @ ")[2]

    @property
    def version(self) -> str:
        return "" if self.url else self.requirement.partition("==")[2]


def normalize_package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def pinned_package_name(requirement: str) -> str:
    """For a lock's own lines, with no library, since the Dockerfiles' steps have none."""
    match = re.match(r"\s*([A-Za-z0-9][\w.-]*)\s*(?![\w./:+-])", requirement)
    return normalize_package_name(match[1]) if match else ""


def parse_pins(text: str) -> dict[str, Pin]:
    pins = {}
    for line in map(str.strip, re.sub(r"\\\r?\n", " ", text).splitlines()):
        if line and not line.startswith("#"):
            requirement, *hashes = (part.strip() for part in line.split(" --hash="))
            pins[pinned_package_name(requirement)] = Pin(requirement, tuple(hashes))
    return pins


def runtime_pins(recipe: Recipe) -> dict[str, Pin]:
    """Return what a vendor's image holds beside torch."""
    pins = parse_pins(RUNTIME_LOCK.read_text())
    return {name: pin for name, pin in pins.items() if name not in recipe.without}


def format_pins(pins: Mapping[str, Pin]) -> str:
    lines = (
        " \\\n    --hash=".join([pins[name].requirement, *pins[name].hashes])
        for name in sorted(pins)
    )
    return "".join(f"{line}\n" for line in lines)
