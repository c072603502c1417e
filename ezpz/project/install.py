"""The project's own metadata and commands, which an editable install has beside its live code."""

import configparser
import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.text import get_nested
from ezpz.images import package_sources, source_builds
from ezpz.images.builder import ImageBuilder
from ezpz.images.download import ONLY_WHEELS
from ezpz.images.layers import LayerInfo
from ezpz.images.recipe import Pin, Recipe, normalize_package_name
from ezpz.images.source_builds import SourceBuilder, SourcePackage
from ezpz.project.config import Project, read_uv_build_settings
from ezpz.project.declared import BuildBackendFailed, ProjectMetadata, query_build_backend
from ezpz.project.dependencies import (
    is_python_package,
    pip_index_options,
    read_pyproject,
    read_setup_files,
    requirement_name,
    toml_table,
)
from ezpz.project.lock import (
    ProjectLock,
    StaleLockError,
    hash_local_package,
    local_package_path,
    packages_to_compile,
)
from ezpz.project.torch_version import TORCH_COMPANIONS
from ezpz.project.uv import UvRunner

# MERGED ezpz.images.overlay
# Installs a project's packages into /env, beside the dependency layer and not into it.

_OTHER_TORCH = re.compile(
    r"undefined symbol: \S*(2at|3c10|torch|caffe2|THP)|operator \S+ does not exist|libtorch|libc10"
    r"|libcudart|different CUDA|Couldn't load custom C\+\+ ops|Could not load this library"
)
# What a GPU's driver brings, and what packages say when they find no GPU.
_OF_A_GPU = re.compile(
    r"libcuda\.|libnvidia-|libnvcuvid|libamdhip|libze_|\w-smi\b|rocminfo"
    r"|(?i:\b(gpus?|nvml|(active|nvidia|cuda) drivers?|cuda devices?)\b)"
)
_SYSTEM_REMEDY = "add the Debian package that has it to `system` in ezpz.toml"


def check_local_packages(project: Project, lock: ProjectLock) -> None:
    for pin in lock.pins.values():
        if (path := local_package_path(project, pin)) and (
            found := hash_local_package(path, project.root)
        ) not in pin.hashes:
            raise StaleLockError(
                f"{path} has the hash {found[:19]}, not the lock's; "
                "put the locked one back, or run `ezpz lock`"
            )


class ProjectInstaller:
    def __init__(
        self,
        builder: ImageBuilder,
        project: Project,
        layer: Path,
        facts: LayerInfo,
        wheel_cache: Path,
    ) -> None:
        self._builder, self._project, self._layer, self._facts = builder, project, layer, facts
        self._wheel_cache = wheel_cache
        self._downloader = builder.downloader()
        self._uvs = read_uv_build_settings(project.root)
        self.has_compiled = False
        self._compiled: set[str] = set()
        """What a folder under `compile` turned out to be named."""

    def install(self, lock: ProjectLock, recipe: Recipe, warn: Callable[[str], None]) -> None:
        builder, wheels = self._builder, self._builder.context / "project-wheels"
        in_image = self._facts.pins | lock.pins
        with builder.step("Downloading the project's packages"):
            sources = self._download(lock, recipe, wheels)
            for wheel in sorted(wheels.iterdir()):
                metadata = package_sources.read_wheel_metadata(wheel)
                metadata.check_python(self._downloader.full_python, {*in_image})
        if any(self._project.build.common) and not sources:
            raise EzpzError(
                "ezpz.toml has [build], and every package comes as a finished wheel; "
                "list those to build under compile, or write [build.PACKAGE]"
            )
        with builder.step("Installing the project's packages"):
            builder.run_recipe(["project-wheels", wheels.name])
        gpus = ""
        if sources and self._facts.cuda:
            gpus = source_builds.choose_cuda_architectures(self._project, lock)
            if note := source_builds.explain_cuda_architectures(self._project, lock):
                warn(note)
        compiler = SourceBuilder(
            builder=builder,
            downloader=self._downloader,
            sources=sources,
            table=self._project.build.over(self._uvs.table),
            in_image=in_image,
            layer=self._layer.name,
            cuda=self._facts.cuda,
            gpus=gpus,
            cache=self._wheel_cache,
            warn=warn,
        )
        built = compiler.install()
        self.has_compiled = bool(built)
        self._compiled = {name for key, name in built.items() if sources[key].pin.url}
        if self._project.nvcc and self._facts.cuda:
            with builder.step("Adding nvcc"):
                source_builds.provide_nvcc(builder, self._downloader, self._facts.cuda)
                builder.run_recipe(["keep-nvcc"])
        (env := builder.context / "addition/env").mkdir(parents=True, exist_ok=True)
        (env / "ezpz.lock").write_text(lock.text, encoding="utf-8")
        self._install_project(env, warn)

    def _download(
        self, lock: ProjectLock, recipe: Recipe, wheels: Path
    ) -> dict[str, SourcePackage]:
        """Put the wheels that the layer lacks into `wheels`, and return what must be built."""
        downloader = self._downloader
        from_source = packages_to_compile(self._project) | {*self._uvs.from_source}
        pins = {
            name: pin
            for name, pin in lock.pins.items()
            if name in from_source
            or pin.requirement != self._facts.pins.get(name, Pin("")).requirement
        }
        wheels.mkdir()
        remote = {k: pin for k, pin in pins.items() if not pin.url.startswith(("file:", "git+"))}
        vendors = {
            k: remote[k] for k in TORCH_COMPANIONS if k in remote and "+" in remote[k].version
        }
        if vendors:
            downloader.fetch_vendors(recipe, wheels, *downloader.exactly(vendors))
        others = {k: pin for k, pin in remote.items() if k not in vendors}
        indexes = pip_index_options(lock.text, self._project.root)
        archives = downloader.fetch_archives(others, from_source, indexes) if others else {}
        if finished := {k: pin for k, pin in others.items() if k not in archives}:
            # Their Python is checked afterwards, when a later one can still be fetched.
            options = [ONLY_WHEELS, "--ignore-requires-python", *indexes]
            downloader.fetch(wheels, *options, *downloader.exactly(finished))
        sources = {name: SourcePackage(pins[name], file) for name, file in archives.items()}
        for name in pins.keys() - remote.keys():
            if (path := local_package_path(self._project, pins[name])) and path.suffix == ".whl":
                shutil.copy(path, wheels)
            else:
                sources[name] = SourcePackage(pins[name], path)
        return sources

    def _install_project(self, env: Path, warn: Callable[[str], None]) -> None:
        installed = {
            normalize_package_name(info.name.partition("-")[0]) for info in env.glob("*.dist-info")
        }
        own = read_project_metadata(self._project.root, warn)
        if own and normalize_package_name(own.name) not in installed:
            install_project_metadata(own, env)

    def check_imports(self, lock: ProjectLock, warn: Callable[[str], None]) -> None:
        """In the finished image. A package may well need a GPU, so only a mismatch is fatal."""
        direct = {
            requirement_name(line) for line in (*self._project.packages, *self._project.compile)
        }
        direct |= {name for name, pin in lock.pins.items() if pin.url or name in TORCH_COMPANIONS}
        direct |= {*self._compiled, *lock.required}
        names = sorted(direct - {""}, key=lambda name: (name not in TORCH_COMPANIONS, name))
        self._builder.run_recipe(["run", "-m", "ezpz.images.import_check", *names])
        failures = json.loads((self._builder.context / "imports.json").read_text())
        for module, failure in failures.items():
            warn(explain_import_failure(module, failure))


def explain_import_failure(module: str, failure: Mapping[str, str]) -> str:
    """Return a warning about one of import_check's failures. Raise if it was built amiss."""
    error, program = failure["error"], failure["program"]
    if _OTHER_TORCH.search(error):
        raise EzpzError(
            f"{module} was built for another torch than the image's ({error}); choose a "
            "version or a wheel for this one, or list it under compile in ezpz.toml"
        )
    if "undefined symbol" in error:
        raise EzpzError(
            f"{module} was built for other libraries than the image's ({error}); choose "
            "another version, or list it under compile in ezpz.toml"
        )
    fails = f"`import {module}` fails in the new image"
    if _OF_A_GPU.search(error):
        return f"{fails} ({error}); a build sees no GPU, so it may work in a job"
    if library := re.search(r"([\w.+-]+): cannot open shared object file", error):
        return f"{fails}, which lacks the library {library[1]}; {_SYSTEM_REMEDY}"
    if missing := re.fullmatch(r"ModuleNotFoundError: No module named '(\w+)'", error):
        return f"{fails}, which lacks the module {missing[1]}; add its package with `ezpz add`"
    if program:
        return f"{fails}, which lacks the program {program}; {_SYSTEM_REMEDY}"
    return f"{fails}: {error}"


# MERGED ezpz.images.project.editable
# The project's own metadata and commands, which an editable install has beside its live code.

_GROUPS = {"scripts": "console_scripts", "gui-scripts": "gui_scripts"}
_SCRIPT = """#!/venv/bin/python3
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint("", {target!r}, "").load()())
"""


def metadata_settings_json(root: Path) -> str:
    """Return what the metadata is made from."""
    data = read_pyproject(root)
    tools = [get_nested(data, "tool", name) for name in ("poetry", "flit", "setuptools", "hatch")]
    return json.dumps([data.get("project"), tools, read_setup_files(root)], default=str)


def read_project_metadata(root: Path, warn: Callable[[str], None]) -> ProjectMetadata | None:
    data = read_pyproject(root)
    project, poetry = toml_table(data, "project"), toml_table(data, "tool", "poetry")
    if not is_python_package(root) or poetry.get("package-mode") is False:
        return None
    points = {group: project[key] for key, group in _GROUPS.items() if key in project}
    points |= project.get("entry-points", {})
    own = ProjectMetadata(
        project.get("name", ""), project.get("version", ""), points, project.get("dependencies", [])
    )
    is_dynamic = bool({*_GROUPS, "entry-points", "dependencies"} & {*project.get("dynamic", ())})
    if own.name and own.version and not is_dynamic and not poetry.keys() & {"scripts", "plugins"}:
        return own
    if "project" in data and not own.name:
        return None
    try:
        with work_folder("locks") as folder:
            built = query_build_backend(root, UvRunner(folder))
    except BuildBackendFailed as error:
        warn(f"the project's version and commands may be missing, as {error.cause}")
        return own._replace(version=own.version or "0+unknown") if own.name else None
    return built._replace(entry_points=built.entry_points | points)


def install_project_metadata(own: ProjectMetadata, env: Path) -> None:
    name = canonicalize_name(own.name).replace("-", "_")
    commands = {
        k: v for group in _GROUPS.values() for k, v in own.entry_points.get(group, {}).items()
    }
    if odd := [
        text for text in (name, str(own.version), *commands) if "/" in text or not text.strip(".")
    ]:
        raise EzpzError(f"the project's metadata has {odd[0]!r}, which is no name; correct it")
    (info := env / f"{name}-{own.version}.dist-info").mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {own.name}", f"Version: {own.version}"]
    lines += [f"Requires-Dist: {line}" for line in own.requires]
    (info / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    points = configparser.ConfigParser(delimiters="=", interpolation=None)
    points.optionxform = str  # type: ignore[assignment,method-assign]
    points.read_dict(own.entry_points)
    with (info / "entry_points.txt").open("w", encoding="utf-8") as file:
        points.write(file)
    (env / "bin").mkdir(exist_ok=True)
    for command, target in commands.items():
        (script := env / "bin" / command).write_text(
            _SCRIPT.format(target=target), encoding="utf-8"
        )
        script.chmod(0o755)
