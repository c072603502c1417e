"""Builds packages from source inside the image, against its own torch, and caches the wheels."""

import json
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_shared, remove_tree
from ezpz.common.output import list_briefly, warn
from ezpz.common.secrets import collect_secret_values
from ezpz.common.text import read_json, read_text, read_toml
from ezpz.images import package_sources
from ezpz.images.builder import ImageBuilder, proxy_variables
from ezpz.images.download import WheelDownloader
from ezpz.images.recipe import PinnedPackage, Pins, SourceBuildSettings, combined_sha256
from ezpz.images.steps import BuildStepFailed

_PIP_WHEEL = (
    *("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"),
    *("--ignore-requires-python", "--wheel-dir=/mnt/compiled"),
)
_NVCC_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")
# These variables describe the login, and say nothing about what is wanted of a build.
_OF_LOGIN = ("USER", "LOGNAME", "SHELL", "TERM", "LANG", "PWD", "HOSTNAME", "CONDA_PREFIX", "CI")


class SourcePackage(NamedTuple):
    """A locked package that is to be built from source, and where that source is."""

    pin: PinnedPackage
    path: Path | None  # An archive or a folder. None stands for the pin's git repository.
    settings: SourceBuildSettings
    files: Sequence[Path]  # If `path` is a folder: the files to take from it.


@dataclass
class SourceBuilder:
    """Compiles source packages into wheels inside an image, each after those that it needs."""

    builder: ImageBuilder
    downloader: WheelDownloader
    sources: Mapping[str, SourcePackage]  # By the lock's names, which for a folder is its name.
    in_image: Pins  # Every package of the finished image.
    layer_name: str
    cuda: str | None
    cuda_architectures: str  # As in TORCH_CUDA_ARCH_LIST.
    cache: Path
    _started: set[str] = field(default_factory=set)
    _built: dict[str, package_sources.PackageMetadata] = field(default_factory=dict)

    def install(self) -> dict[str, str]:
        """Build and install source packages in /env. Map their ezpz.lock names to real ones."""
        self._install_each(self.sources)
        versions = {name: pin.version for name, pin in self.in_image.items()} | {"ezpz": ""}
        versions |= {metadata.name: metadata.version for metadata in self._built.values()}
        for metadata in self._built.values():
            unmet = [
                str(requirement)
                for name, requirement in self._applicable(metadata.requires).items()
                if name not in versions
                or (versions[name] and not requirement.specifier.contains(versions[name], True))
            ]
            if unmet:
                warn(
                    f"{metadata.name} requires {list_briefly(unmet)}, which the lock does not "
                    "have; list what it needs under packages in ezpz.toml"
                )
        return {name: metadata.name for name, metadata in self._built.items()}

    def _applicable(self, lines: list[str]) -> dict[str, Requirement]:
        return package_sources.applicable_requirements(lines, self.downloader.full_python)

    def _install_each(self, names: Iterable[str]) -> bool:
        """Install the named sources that have not been started. Return whether there were any."""
        before = len(self._started)
        for name in sorted(self.sources.keys() & names):
            if name not in self._started:
                self._started.add(name)
                self._install(name, self._cached_wheel(name) or self._compile(name))
        return len(self._started) > before

    def _install(self, name: str, wheel: Path) -> None:
        with self.builder.step(f"Installing {name}"):
            self._built[name] = package_sources.read_wheel_metadata(wheel)
            self._built[name].check_python(self.downloader.full_python, self.in_image)
            compiled = self.builder.context / "compiled"
            remove_tree(compiled)
            compiled.mkdir()
            shutil.copy(wheel, compiled)
            self.builder.run_recipe_step(["project-wheels", compiled.name])

    def _cache_folder(self, name: str, tools: Iterable[str] = ()) -> Path:
        """Return where a wheel is cached, which also depends on tools that came from source."""
        inputs = [self.layer_name, self.cuda_architectures]
        for one in (name, *sorted(self.sources.keys() & tools)):
            (requirement, hashes), settings = self.sources[one].pin, self.sources[one].settings
            inputs += [f"Pin({requirement=}, {hashes=})", settings.as_json()]
        return self.cache / combined_sha256(map(str.encode, inputs))

    def _cached_wheel(self, name: str) -> Path | None:
        listing = self._cache_folder(name) / "tools"
        if not listing.is_file():
            return None
        return next(self._cache_folder(name, read_text(listing).split()).glob("*.whl"), None)

    def _add_to_cache(self, name: str, wheel: Path, tools: Collection[str]) -> Path:
        cached, top = self._cache_folder(name, tools) / wheel.name, self.cache.parent
        with atomic_write_shared(cached, top=top) as partial:
            shutil.copyfile(wheel, partial)
        with atomic_write_shared(self._cache_folder(name) / "tools", top=top) as partial:
            partial.write_text(" ".join(tools))
        return cached

    def _fetch_source(self, name: str, target: Path) -> Path:
        pin, path, _, files = self.sources[name]
        target.parent.mkdir(exist_ok=True)
        if path is None:
            return package_sources.clone_git_source(self.builder, name, pin.url, target)
        if not path.is_dir():
            return package_sources.unpack_source_archive(self.builder, path, target, pin.url)
        for file in files:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path / file, target / file)
        return target

    def _compile(self, name: str) -> Path:
        """Build one package, and return its wheel in the cache."""
        builder, settings = self.builder, self.sources[name].settings
        tree = builder.context / "sources" / name
        with builder.step(f"Fetching the source of {name}"):
            folder = self._fetch_source(name, tree)
            metadata = package_sources.read_source_metadata(folder)
            metadata.check_python(self.downloader.full_python, self.in_image)
            system = _read_build_system(folder)
        tools = [*system["requires"], *settings.requires, "wheel"]
        self._install_each(self._applicable(tools))
        more_tools, unset = self._configure(name, folder, system, tools)
        if self._install_each(self._applicable(more_tools)):  # Their builds replaced these tools.
            self._configure(name, folder, system, tools)
        if missed := [one for one in unset if builder.env.get(one) and one not in _OF_LOGIN]:
            warn(
                f"{name} is built without your shell's {list_briefly(missed)}, which it looks for; "
                f"a build has only the variables under [build.{name}] in ezpz.toml"
            )
        variables = f" with {list_briefly(settings.env)}" if settings.env else ""
        with builder.step(f"Compiling {name}{variables}"):
            remove_tree(builder.context / "compiled")
            remove_tree(builder.context / "tool-wheels")
            try:
                self._fetch_tools(more_tools, {*self.in_image, *self._applicable(tools)})
            except BuildStepFailed as error:  # Many ask for tools that only their tests use.
                builder.show(f"Going on without {list_briefly(more_tools)}: {error}")
            config = settings.config_settings
            options = [f"--config-settings={key}={item}" for key in config for item in config[key]]
            self._run_python(name, *_PIP_WHEEL, *options, self._in_container(folder))
            (wheel,) = (builder.context / "compiled").iterdir()
            check_built_wheel(wheel, self.sources[name].path, builder.env)
            remove_tree(tree)
            return self._add_to_cache(name, wheel, self._applicable([*tools, *more_tools]))

    def _configure(
        self, name: str, folder: Path, system: Mapping[str, Any], tools: list[str]
    ) -> tuple[list[str], list[str]]:
        """Set up the build's tools and variables, and run backend_probe.py.

        Return the further tools that the backend asks for, and the unset variables that it read.
        """
        context, settings = self.builder.context, self.sources[name].settings
        with self.builder.step(f"Fetching the tools that build {name}"):
            remove_tree(context / "tools")
            remove_tree(context / "tool-wheels")
            self._fetch_tools(tools)
            self._write_variables(folder, settings)
        with self.builder.step(f"Configuring {name}"):
            probe, file = context / "backend_probe.py", context / "probe.json"
            shutil.copyfile(Path(__file__).with_name(probe.name), probe)
            config = {k: v if len(v) > 1 else v[0] for k, v in settings.config_settings.items()}
            question = {**system, "source": self._in_container(folder), "config-settings": config}
            file.write_text(json.dumps(question))
            self._run_python(name, "-P", self._in_container(probe), self._in_container(file))
        answer = read_json(file)
        return answer["requires"], answer["unset"]

    def _in_container(self, path: Path) -> str:
        return f"/mnt/{path.relative_to(self.builder.context)}"

    def _run_python(self, name: str, *arguments: str) -> None:
        remedy = (
            "--verbose shows the whole output; in ezpz.toml, `system` gives a build its headers, "
            f"and [build.{name}] its variables and tools"
        )
        self.builder.run_recipe_step(["compile", *arguments], remedy)

    def _fetch_tools(self, lines: list[str], installed: Iterable[str] = ()) -> None:
        # A project's own package must not give way to a public one of the same name.
        skipped = {"torch", *installed, *self.sources, *(one.name for one in self._built.values())}
        skipped |= {name for name, pin in self.in_image.items() if pin.url}
        tools = self._applicable(lines)
        if wanted := [str(tools[name]) for name in sorted(tools.keys() - skipped)]:
            self.downloader.fetch(self.builder.context / "tool-wheels", *wanted)

    def _write_variables(self, folder: Path, settings: SourceBuildSettings) -> None:
        # MAX_JOBS comes from the shell, since it suits a machine and changes no result.
        jobs = self.builder.env.get("MAX_JOBS", "")
        defaults = {"MAX_JOBS": jobs} if jobs.isdecimal() else {}
        if self.cuda and any(folder.rglob("*.cu")):
            provide_nvcc(self.builder, self.downloader, self.cuda)
            # With no GPU in sight, packages would build for none.
            defaults |= {"TORCH_CUDA_ARCH_LIST": self.cuda_architectures, "FORCE_CUDA": "1"}
        lines = SourceBuildSettings({**defaults, **settings.env}).shell_export_lines()
        (self.builder.context / "compile.sh").write_text("\n".join(lines), encoding="utf-8")


def _read_build_system(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    table = read_toml(file).get("build-system", {}) if file.is_file() else {}
    if not (isinstance(table, dict) and isinstance(table.get("requires", []), list)):
        raise EzpzError(f"[build-system] of {folder.name} has no list `requires`; correct it")
    requires = table.get("requires", ["setuptools"])
    return {
        "requires": requires if "build-backend" in table else [*requires, "setuptools"],
        "build-backend": table.get("build-backend", "setuptools.build_meta:__legacy__"),
        "backend-path": table.get("backend-path", []),
    }


def check_built_wheel(wheel: Path, source: Path | None, env: Mapping[str, str]) -> None:
    """Refuse a built wheel that holds the HTTP proxy's password, or a clone's Git LFS pointers."""
    secrets = [secret.encode() for secret in collect_secret_values(proxy_variables(env))]
    is_folder = source and source.is_dir()
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            may_be_pointer = is_folder and entry.file_size < 1024
            content = archive.read(entry) if secrets or may_be_pointer else b""
            if may_be_pointer and content.startswith(package_sources.LFS_POINTER):
                raise EzpzError(
                    f"{entry.filename} is a Git LFS pointer, and not the file itself; "
                    f"run `git lfs pull` in {source}"
                )
            if any(secret in content for secret in secrets):
                raise EzpzError(
                    f"the build wrote your proxy's password into {entry.filename}; "
                    'clear the proxy for it, as with env = { https_proxy = "" } under [build]'
                )


def provide_nvcc(builder: ImageBuilder, downloader: WheelDownloader, cuda: str) -> None:
    """Give a build the nvcc for torch's CUDA, from NVIDIA's wheels, unless the base has it."""
    if (builder.context / "cuda").exists():
        return
    major, release = cuda.partition(".")[0], ".".join(cuda.split(".")[:2])
    in_base = re.search(r"release (\d+)\.", " ".join(builder.run_recipe_step(["base-nvcc"])))
    if in_base and in_base[1] == major:
        return
    if int(major) < 13:
        raise EzpzError(
            f"this needs nvcc {release}, and NVIDIA's wheels have it only from CUDA 13 on; "
            f'set base = "nvidia/cuda:{release}.0-devel-ubuntu22.04" and python in ezpz.toml'
        )
    wanted = [f"{name}=={release}.*" for name in _NVCC_WHEELS]
    downloader.fetch(builder.context / "nvcc-wheels", "--no-deps", *wanted, "ninja")
    builder.run_recipe_step(["nvcc"])
