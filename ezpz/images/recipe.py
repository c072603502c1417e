"""The inputs of an image build: a vendor's recipe, pinned packages, and ezpz's own files.

The recipes are in envs/, and their shell scripts in containers/. The Dockerfiles import this module
before any package is installed, so it uses only the standard library.
"""

import hashlib
import json
import os
import re
import shlex
import string
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import read_text, read_toml

DEFAULT_BASE = "python:3.11-slim-bookworm"
TORCH_VERSION = r"\d+\.\d+\.\d+(\+[\w.]+)?"
_URL_CREDENTIALS = re.compile(r"(?<=://)(?!git@)([^/@\s]++|[^/@\s:]++:(?!\d+/)[^@\s]{1,4096}+)@")
IMAGE_MACHINE = os.uname().machine.replace("arm64", "aarch64")  # This CPU, as Linux names it.
BUILD_VARIABLES = ("PATH", "PYTHONPATH", "CUDA_HOME")  # A source build's settings may use these.

_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel has these folders inside the package; a checkout has them beside it.
_DATA_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "envs").is_dir() else _PACKAGE_DIR.parent
CONTAINERS_DIR = _DATA_DIR / "containers"
ENVS_DIR = _DATA_DIR / "envs"
RUNTIME_LOCK = ENVS_DIR / "runtime.lock"
RECIPE_SCRIPTS = ("recipe.sh", "environment.sh", "sif.sh")  # These run inside the image.

_LAYER_REVISION = 2  # Raise it when layers.py or a builder changes what goes into the layer.
_PYTORCH_INDEX = "https://download.pytorch.org/whl"
_DISTRIBUTION_PYTHONS = {
    "bookworm|debian:12": "3.11",
    "noble|ubuntu:?24.04": "3.12",
    "trixie|debian:13": "3.13",
}


class ImageRecipe(NamedTuple):
    """The base image, torch and system packages of ezpz's default image for one GPU vendor.

    The fields' names and order are hashed into the key of every cached layer.
    """

    vendor: str
    torch: str  # The version, with a suffix such as +cpu.
    torch_index: str
    gigabytes: int  # The scratch space that a build takes.
    base: str = DEFAULT_BASE
    python: str = "3.11"
    system: Sequence[str] = ()
    without: Sequence[str] = ()  # Packages of the runtime's lock that this vendor goes without.
    apt_source: str = ""
    apt_key: str = ""
    torch_lock: str = ""  # Pins torch and its libraries. If empty, the first build finds them.
    insists_on_python: bool = False
    """Whether to install `python` if the base has another. "3.11.*" is installed in any case."""

    def torch_index_url(self, env: Mapping[str, str]) -> str:
        """Return the URL of PyTorch's index for this torch, or of the user's mirror of it."""
        mirror = env.get("EZPZ_TORCH_INDEX", "").rstrip("/")
        return self.torch_index.replace(_PYTORCH_INDEX, mirror or _PYTORCH_INDEX)

    @property
    def base_setup_steps(self) -> list[list[str]]:
        """The arguments of the build script's calls that set up system packages and Python."""
        source = [["apt-source", self.apt_key, *self.apt_source.split()]] if self.apt_source else []
        return [*source, ["system", *self.system], ["python"]]

    def layer_key(self, *more: str) -> str:
        """Return the cache key of the image layer with the system and torch: its inputs' hash."""
        files = (RUNTIME_LOCK, *(CONTAINERS_DIR / name for name in RECIPE_SCRIPTS))
        fields = repr(self).removeprefix(type(self).__name__)
        texts = (*more, f"Recipe{fields}", str(_LAYER_REVISION))
        return combined_sha256([*map(str.encode, texts), *map(Path.read_bytes, files)])


class TorchCudaBuild(NamedTuple):
    """One of PyTorch's builds for NVIDIA GPUs, with the GPU architectures that it supports."""

    torch: str
    cuda: int  # The major version.
    architectures: Sequence[str]


def known_vendors() -> list[str]:
    """Return the GPU vendors that ezpz has an image recipe for, such as `cuda`."""
    return sorted(file.stem for file in ENVS_DIR.glob("*.toml"))


def _read_vendor_file(vendor: str) -> dict[str, Any]:
    if vendor not in known_vendors():
        raise EzpzError(f"there is no recipe for {vendor!r}; choose {', '.join(known_vendors())}")
    return read_toml(ENVS_DIR / f"{vendor}.toml")


def load_recipe(vendor: str, torch: str | None = None) -> ImageRecipe:
    """Read a GPU vendor's image recipe. A `torch` version with no suffix gets one, like +cu126."""
    settings = _read_vendor_file(vendor)
    recipe = ImageRecipe(vendor, **{k: v for k, v in settings.items() if k in ImageRecipe._fields})
    version, _, suffix = (torch or recipe.torch).partition("+")
    if suffix:
        recipe = recipe._replace(torch_index=f"{recipe.torch_index.rpartition('/')[0]}/{suffix}")
    wanted = f"{version}+{suffix or recipe.torch.partition('+')[2]}".rstrip("+")
    lock = ENVS_DIR / f"{vendor}.lock"
    is_locked = wanted == recipe.torch and lock.exists()
    return recipe._replace(torch=wanted, torch_lock=read_text(lock) if is_locked else "")


def torch_by_toolkit(vendor: str) -> dict[str, str]:
    """Return the torch version for each release of CUDA, ROCm or oneAPI that ezpz knows."""
    return dict(_read_vendor_file(vendor).get("toolkits", {}))


def torch_cuda_builds() -> list[TorchCudaBuild]:
    """Return the CUDA builds of torch that ezpz chooses among, the default first."""
    return [TorchCudaBuild(**build) for build in _read_vendor_file("cuda")["builds"]]


def python_of_base_image(name: str) -> str | None:
    """Return the Python version that a base image has, if its name tells."""
    if official := re.search(r"(?:^|/)python:(3\.\d+)", name):
        return official[1]
    last = name.rpartition("/")[2]
    if re.match("ubuntu:|debian:|debootstrap|cuda:", last):
        for pattern, python in _DISTRIBUTION_PYTHONS.items():
            if re.search(pattern, last):
                return python
    return None


def image_marker_values(python: str) -> dict[str, str]:
    """Return the values of pip's environment markers in an image with a Python such as 3.11.2."""
    return {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "implementation_name": "cpython",
        "implementation_version": python,
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": IMAGE_MACHINE,
    }


class PinnedPackage(NamedTuple):
    """One package in a lock file: its exact version or URL, and the hashes of its files."""

    requirement: str  # `name==version`, or `name @ url`.
    hashes: tuple[str, ...] = ()

    @property
    def url(self) -> str:
        """The package's URL, or "" if it comes from an index."""
        return self.requirement.partition(" @ ")[2]

    @property
    def version(self) -> str:
        """The package's version, or "" if it comes from a URL."""
        return "" if self.url else self.requirement.partition("==")[2]


Pins = dict[str, PinnedPackage]  # By the packages' normalized names.


def normalize_package_name(name: str) -> str:
    """Return a package's name as an index has it: `My_Lab` becomes `my-lab`."""
    return re.sub(r"[-_.]+", "-", name).lower()


def pinned_package_name(line: str) -> str:
    """Return the package's name in one line of a lock file, or "" if the line is a bare URL."""
    match = re.match(r"\s*([A-Za-z0-9][\w.-]*)\s*(?![\w./:+-])", line)
    return normalize_package_name(match[1]) if match else ""


def parse_pins(text: str) -> Pins:
    """Parse a lock file, which is a pip requirements file with exact versions and hashes."""
    pins = {}
    for line in map(str.strip, re.sub(r"\\\r?\n", " ", text).splitlines()):
        if line and not line.startswith("#"):
            requirement, *hashes = (part.strip() for part in line.split(" --hash="))
            pins[pinned_package_name(requirement)] = PinnedPackage(requirement, tuple(hashes))
    return pins


def format_pins(pins: Pins) -> str:
    """Return pinned packages as the text of a pip requirements file, sorted by name."""
    lines = ([pin.requirement, *pin.hashes] for _, pin in sorted(pins.items()))
    return "".join(" \\\n    --hash=".join(parts) + "\n" for parts in lines)


def runtime_pins(recipe: ImageRecipe) -> Pins:
    """Return the pinned packages in ezpz's default image, other than torch and its libraries."""
    pins = parse_pins(read_text(RUNTIME_LOCK))
    return {name: pin for name, pin in pins.items() if name not in recipe.without}


def without_credentials(text: str) -> str:
    """Remove the user and password from every URL in a text."""
    return _URL_CREDENTIALS.sub("", text)


class SourceBuildSettings(NamedTuple):
    """The variables, backend settings and extra tools for building a package from source."""

    env: Mapping[str, str] = {}
    config_settings: Mapping[str, list[str]] = {}  # As pip's --config-settings.
    requires: tuple[str, ...] = ()  # Build tools that the package does not declare.

    def merged_over(self, other: "SourceBuildSettings") -> "SourceBuildSettings":
        """Return these settings for a source build merged with `other`, which they override."""
        return SourceBuildSettings(
            {**other.env, **self.env},
            {**other.config_settings, **self.config_settings},
            tuple(sorted({*other.requires, *self.requires})),
        )

    def as_json(self) -> str:
        """Return a source build's settings as JSON, for ezpz.lock and for cache keys."""
        return json.dumps({k: v for k, v in self._asdict().items() if v}, sort_keys=True)

    def shell_export_lines(self) -> list[str]:
        """Return the shell's `export` lines for the environment variables of a source build."""
        return [f"export {name}={_quote_for_shell(value)}" for name, value in self.env.items()]


def _quote_for_shell(value: str) -> str:
    """Quote all of a value but its references to BUILD_VARIABLES."""
    marked = string.Template(value).safe_substitute({one: f"\0{one}\0" for one in BUILD_VARIABLES})
    return "".join(
        f'"${{{part}?is not set in this build}}"' if number % 2 else shlex.quote(part)
        for number, part in enumerate(marked.split("\0"))
    )


def ezpz_package_files() -> dict[Path, Path]:
    """Return ezpz's own files that a build copies into an image, by their paths there."""
    files = {Path("env/ezpz-hook.pth"): _PACKAGE_DIR / "node/hook/ezpz-hook.pth"}
    for root, name in ((_PACKAGE_DIR, ""), (CONTAINERS_DIR, "containers"), (ENVS_DIR, "envs")):
        for file in root.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                files[Path("ezpz/ezpz", name, file.relative_to(root))] = file
    return files


def hash_texts_and_files(settings: Iterable[str], files: Mapping[Path, Path]) -> str:
    """Return one hash of settings and of files, by name and content, as an image's inputs."""
    contents = (os.fsencode(name) + b"\0" + files[name].read_bytes() for name in sorted(files))
    return combined_sha256([*map(str.encode, settings), *contents])


def combined_sha256(parts: Iterable[bytes]) -> str:
    """Return one SHA-256 of several byte strings, which also depends on where each one ends."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
