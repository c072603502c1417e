"""The CUDA compiler that matches an image's torch, from NVIDIA's wheels."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from ezpz.common.errors import EzpzError
from ezpz.common.files import remove_tree, shared_write
from ezpz.common.output import list_briefly
from ezpz.common.secrets import collect_secret_values
from ezpz.common.text import read_toml
from ezpz.images import package_sources
from ezpz.images.builder import ImageBuilder, proxy_variables
from ezpz.images.download import ONLY_WHEELS, WheelDownloader
from ezpz.images.package_sources import PackageMetadata
from ezpz.images.recipe import Pin, combined_sha256
from ezpz.images.steps import BuildStepFailed
from ezpz.project.config import BuildTable, Project, SourceBuildSettings
from ezpz.project.lock import CUDA_ARCHITECTURES_KEY, ProjectLock

# MERGED ezpz.images.compiling
# Builds packages from source inside the image, against its own torch, and caches the wheels.

_DEFAULT_BUILD_SYSTEM = {
    "requires": ["setuptools"],
    "build-backend": "setuptools.build_meta:__legacy__",
    "backend-path": [],
}
_PIP_WHEEL = (
    *("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"),
    *("--ignore-requires-python", "--wheel-dir=/mnt/compiled"),
)
# These describe the login, and say nothing about what is wanted of a build.
_NO_SETTINGS = ("USER", "LOGNAME", "SHELL", "TERM", "LANG", "PWD", "HOSTNAME", "CONDA_PREFIX", "CI")


class SourcePackage(NamedTuple):
    pin: Pin
    path: Path | None
    """An archive or a folder. None: the pin's git repository."""


@dataclass
class SourceBuilder:
    builder: ImageBuilder
    downloader: WheelDownloader
    sources: Mapping[str, SourcePackage]
    """What to build, by the lock's names. A folder under `compile` has the folder's."""
    table: BuildTable
    in_image: Mapping[str, Pin]
    """Every package of the finished image."""
    layer: str
    cuda: str | None
    gpus: str
    """As TORCH_CUDA_ARCH_LIST has them."""
    cache: Path
    warn: Callable[[str], None]
    _started: set[str] = field(default_factory=set)
    _built: dict[str, PackageMetadata] = field(default_factory=dict)

    def install(self) -> dict[str, str]:
        """Build all into /env, and return the packages' own names by the lock's."""
        self._install_each(self.sources)
        versions = {name: pin.version for name, pin in self.in_image.items()} | {"ezpz": ""}
        versions |= {metadata.name: metadata.version for metadata in self._built.values()}
        for metadata in self._built.values():
            if unmet := self._unmet(metadata.requires, versions):
                self.warn(
                    f"{metadata.name} requires {list_briefly(unmet)}, which the lock does not have; "
                    "list what it needs under packages in ezpz.toml"
                )
        return {name: metadata.name for name, metadata in self._built.items()}

    def _unmet(self, lines: list[str], versions: Mapping[str, str]) -> list[str]:
        return [
            str(requirement)
            for name, requirement in self._applying(lines).items()
            if name not in versions
            or (versions[name] and not requirement.specifier.contains(versions[name], True))
        ]

    def _applying(self, lines: list[str]) -> dict[str, Requirement]:
        return package_sources.applicable_requirements(lines, self.downloader.full_python)

    def _install_each(self, names: Iterable[str]) -> bool:
        """Install those that are sources and are still to do. Return whether there were any."""
        before = len(self._started)
        for name in sorted(self.sources.keys() & names):
            if name not in self._started:
                self._started.add(name)
                self._install(name, self._cached(name) or self._compile(name))
        return len(self._started) > before

    def _install(self, name: str, wheel: Path) -> None:
        with self.builder.step(f"Installing {name}"):
            self._built[name] = package_sources.read_wheel_metadata(wheel)
            self._check_python(self._built[name])
            remove_tree(compiled := self.builder.context / "compiled")
            compiled.mkdir()
            shutil.copy(wheel, compiled)
            self.builder.run_recipe(["project-wheels", compiled.name])

    def _check_python(self, metadata: PackageMetadata) -> None:
        metadata.check_python(self.downloader.full_python, {*self.in_image})

    def _cache_folder(self, name: str, tools: Iterable[str] = ()) -> Path:
        """A wheel is also decided by those of its build tools that are built from source."""
        inputs = [self.layer, self.gpus]
        for one in (name, *sorted(self.sources.keys() & tools)):
            inputs += [repr(self.sources[one].pin), self.table.settings_for(one).as_json()]
        return self.cache / combined_sha256(map(str.encode, inputs))

    def _cached(self, name: str) -> Path | None:
        if not (listing := self._cache_folder(name) / "tools").is_file():
            return None
        return next(self._cache_folder(name, listing.read_text().split()).glob("*.whl"), None)

    def _keep(self, name: str, wheel: Path, tools: Collection[str]) -> Path:
        kept, top = self._cache_folder(name, tools) / wheel.name, self.cache.parent
        with shared_write(kept, top=top) as partial:
            shutil.copyfile(wheel, partial)
        with shared_write(self._cache_folder(name) / "tools", top=top) as partial:
            partial.write_text(" ".join(tools))
        return kept

    def _fetch(self, name: str, target: Path) -> Path:
        pin, path = self.sources[name]
        target.parent.mkdir(exist_ok=True)
        if path is None:
            return package_sources.clone_git_source(self.builder, name, pin.url, target)
        if path.is_dir():
            return package_sources.copy_source_folder(path, target)
        return package_sources.unpack_source_archive(self.builder, path, target, pin.url)

    def _compile(self, name: str) -> Path:
        """Return the new wheel, in the cache."""
        builder, settings = self.builder, self.table.settings_for(name)
        with builder.step(f"Fetching the source of {name}"):
            folder = self._fetch(name, tree := builder.context / "sources" / name)
            self._check_python(package_sources.read_source_metadata(folder))
            system = _build_system(folder)
        declared = [*system["requires"], *settings.requires, "wheel"]
        self._install_each(self._applying(declared))
        asked_for, unset = self._prepare(name, folder, system, declared)
        if self._install_each(self._applying(asked_for)):  # Their builds replaced its tools.
            self._prepare(name, folder, system, declared)
        if shells := [one for one in unset if os.environ.get(one) and one not in _NO_SETTINGS]:
            self.warn(
                f"{name} is built without your shell's {list_briefly(shells)}, which it looks for; "
                f"a build has only the variables under [build.{name}] in ezpz.toml"
            )
        variables = f" with {list_briefly(list(settings.env))}" if settings.env else ""
        with builder.step(f"Compiling {name}{variables}"):
            remove_tree(builder.context / "compiled")
            remove_tree(builder.context / "tool-wheels")
            try:
                self._fetch_tools(asked_for, {*self.in_image, *self._applying(declared)})
            except BuildStepFailed as error:  # Many ask for tools that only their tests use.
                builder.show(f"Going on without {list_briefly(asked_for)}: {error}")
            options = [
                f"--config-settings={key}={value}"
                for key, values in settings.config_settings.items()
                for value in values
            ]
            self._run(name, *_PIP_WHEEL, *options, self._inside(folder))
            (wheel,) = (builder.context / "compiled").iterdir()
            check_built_wheel(wheel, self.sources[name])
            remove_tree(tree)
            return self._keep(name, wheel, self._applying([*declared, *asked_for]))

    def _prepare(
        self, name: str, folder: Path, system: Mapping[str, Any], tools: list[str]
    ) -> tuple[list[str], list[str]]:
        """Set up the build's tools and variables, and run backend_probe.py.

        Return the further tools that the backend asks for, and the unset variables that it read.
        """
        context, settings = self.builder.context, self.table.settings_for(name)
        with self.builder.step(f"Fetching the tools that build {name}"):
            remove_tree(context / "tools")
            remove_tree(context / "tool-wheels")
            self._fetch_tools(tools)
            self._write_variables(folder, settings)
        with self.builder.step(f"Configuring {name}"):
            probe, file = context / "backend_probe.py", context / "probe.json"
            shutil.copyfile(Path(__file__).with_name(probe.name), probe)
            config = {k: v if len(v) > 1 else v[0] for k, v in settings.config_settings.items()}
            question = {**system, "source": self._inside(folder), "config-settings": config}
            file.write_text(json.dumps(question))
            self._run(name, "-P", self._inside(probe), self._inside(file))
        answer = json.loads(file.read_bytes())
        return answer["requires"], answer["unset"]

    def _inside(self, path: Path) -> str:
        return f"/mnt/{path.relative_to(self.builder.context)}"

    def _run(self, name: str, *arguments: str) -> None:
        """Run the image's Python with the build's tools and variables."""
        remedy = (
            "--verbose shows the whole output; in ezpz.toml, `system` gives a build its headers, "
            f"and [build.{name}] its variables and tools"
        )
        self.builder.run_recipe(["compile", *arguments], remedy)

    def _fetch_tools(self, lines: list[str], at_hand: Iterable[str] = ()) -> None:
        # The project's own package must not give way to a public one of the same name.
        own = {"torch", *self.sources, *(metadata.name for metadata in self._built.values())}
        own |= {name for name, pin in self.in_image.items() if pin.url}
        tools = self._applying(lines)
        if wanted := [str(tools[name]) for name in sorted(tools.keys() - own - {*at_hand})]:
            self.downloader.fetch(self.builder.context / "tool-wheels", ONLY_WHEELS, *wanted)

    def _write_variables(self, folder: Path, settings: SourceBuildSettings) -> None:
        # MAX_JOBS is the shell's to give, since it suits a machine and changes no result.
        jobs = os.environ.get("MAX_JOBS", "")
        defaults = {"MAX_JOBS": jobs} if jobs.isdecimal() else {}
        if self.cuda and has_cuda_code(folder):
            provide_nvcc(self.builder, self.downloader, self.cuda)
            # With no GPU in sight, packages would build for none.
            defaults |= {"TORCH_CUDA_ARCH_LIST": self.gpus, "FORCE_CUDA": "1"}
        lines = SourceBuildSettings({**defaults, **settings.env}).exports()
        (self.builder.context / "compile.sh").write_text("\n".join(lines), encoding="utf-8")


def _build_system(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    table = read_toml(file).get("build-system", {}) if file.is_file() else {}
    if not (isinstance(table, dict) and isinstance(table.get("requires", []), list)):
        raise EzpzError(f"[build-system] of {folder.name} has no list `requires`; correct it")
    system = {key: table.get(key, value) for key, value in _DEFAULT_BUILD_SYSTEM.items()}
    if "build-backend" not in table:
        system["requires"] = [*system["requires"], "setuptools"]
    return system


def check_built_wheel(wheel: Path, source: SourcePackage) -> None:
    """Refuse a wheel with the proxy's password, or with a local clone's Git LFS pointers."""
    secrets = [secret.encode() for secret in collect_secret_values(proxy_variables())]
    is_folder = source.path and source.path.is_dir()
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            may_be_pointer = is_folder and entry.file_size < 1024
            content = archive.read(entry) if secrets or may_be_pointer else b""
            if may_be_pointer and content.startswith(package_sources.LFS_POINTER):
                raise EzpzError(
                    f"{entry.filename} is a Git LFS pointer, and not the file itself; "
                    f"run `git lfs pull` in {source.path}"
                )
            if any(secret in content for secret in secrets):
                raise EzpzError(
                    f"the build wrote your proxy's password into {entry.filename}; "
                    'clear the proxy for it, as with env = { https_proxy = "" } under [build]'
                )


# MERGED ezpz.images.nvcc
# The CUDA compiler that matches an image's torch, from NVIDIA's wheels.

# A100 and H100, and code that newer GPUs compile as they load it.
_ARCHITECTURES = "8.0;9.0+PTX"
_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")


def choose_cuda_architectures(project: Project, lock: ProjectLock) -> str:
    """Return the GPUs to compile for. The shell has a say only until the lock records them."""
    chosen = ";".join(project.cuda_architectures) or lock.built.get(CUDA_ARCHITECTURES_KEY)
    return chosen or _shells_architectures() or _ARCHITECTURES


def _shells_architectures() -> str:
    return ";".join(os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split())


def explain_cuda_architectures(project: Project, lock: ProjectLock) -> str | None:
    """Say what becomes of the shell's TORCH_CUDA_ARCH_LIST, unless that is plain."""
    shells, recorded = _shells_architectures(), lock.built.get(CUDA_ARCHITECTURES_KEY)
    if project.cuda_architectures or shells in ("", recorded):
        return None
    source = "ezpz.lock, and not your" if recorded else "your"
    return (
        f"compiling for the GPUs {recorded or shells}, from {source} shell's TORCH_CUDA_ARCH_LIST; "
        "cuda_architectures in ezpz.toml chooses others"
    )


def has_cuda_code(source: Path) -> bool:
    return any(source.rglob("*.cu"))


def provide_nvcc(builder: ImageBuilder, downloader: WheelDownloader, cuda: str) -> None:
    """Make `cuda` in the context a CUDA_HOME, unless the base has the right compiler."""
    if (builder.context / "cuda").exists():
        return
    release = ".".join(cuda.split(".")[:2])
    bases = re.search(r"release (\d+)\.", " ".join(builder.run_recipe(["base-nvcc"])))
    if bases and bases[1] == cuda.partition(".")[0]:
        return
    if int(cuda.partition(".")[0]) < 13:
        raise EzpzError(
            f"this needs nvcc {release}, and NVIDIA's wheels have it only from CUDA 13 on; "
            f'set base = "nvidia/cuda:{release}.0-devel-ubuntu22.04" and python in ezpz.toml'
        )
    wanted = [f"{name}=={release}.*" for name in _WHEELS]
    downloader.fetch(builder.context / "nvcc-wheels", ONLY_WHEELS, "--no-deps", *wanted, "ninja")
    builder.run_recipe(["nvcc"])
