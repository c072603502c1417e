"""Builds a project's image: the vendor's plain image, with the project's packages in /env.

The project's code is bound at launch, so the image gets only its metadata and commands, as an
editable install would, unless the code is frozen into it.
"""

import configparser
import contextlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.output import list_briefly, warn
from ezpz.common.text import read_json, read_text
from ezpz.images.build import BuildRequest, ImageBuild
from ezpz.images.builder import ImageBuilder, OpenBuilder
from ezpz.images.download import WheelDownloader
from ezpz.images.layers import LayerInfo
from ezpz.images.package_sources import read_wheel_metadata
from ezpz.images.recipe import RUNTIME_LOCK, normalize_package_name, parse_pins
from ezpz.images.source_archives import download_source_archives
from ezpz.images.source_builds import SourceBuilder, SourcePackage, provide_nvcc
from ezpz.images.steps import BuildProgress
from ezpz.project import dependencies as deps, lock as locks
from ezpz.project.code import package_source_files
from ezpz.project.config import Project, read_uv_build_settings
from ezpz.project.declared import BuildBackendFailed, ProjectMetadata, query_build_backend
from ezpz.project.freeze import choose_files_to_freeze
from ezpz.project.torch_version import TORCH_COMPANIONS
from ezpz.project.uv import UvRunner
from ezpz.store import SifImage, Store

_OTHER_TORCH = re.compile(
    r"undefined symbol: \S*(2at|3c10|torch|caffe2|THP)|operator \S+ does not exist|libtorch|libc10"
    r"|libcudart|different CUDA|Couldn't load custom C\+\+ ops|Could not load this library"
)
# What a GPU's driver brings, and what packages say when they find no GPU.
_NEEDS_GPU = re.compile(
    r"libcuda\.|libnvidia-|libnvcuvid|libamdhip|libze_|\w-smi\b|rocminfo"
    r"|(?i:\b(gpus?|nvml|(active|nvidia|cuda) drivers?|cuda devices?)\b)"
)
_SCRIPT_GROUPS = {"scripts": "console_scripts", "gui-scripts": "gui_scripts"}
_SCRIPT = """#!/venv/bin/python3
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint("", {target!r}, "").load()())
"""


class ProjectImageBuild(ImageBuild):
    """Builds a project's container image from its ezpz.lock, which must be up to date."""

    def __init__(
        self, store: Store, request: BuildRequest, project: Project, env: Mapping[str, str]
    ) -> None:
        self._project, self._env, self._lock = project, env, locks.read_lock(project)
        locks.verify_local_hashes(project, self._lock)
        recipe = locks.recipe_for_locked_torch(project, self._lock)
        if request.torch not in (None, recipe.torch, recipe.torch.partition("+")[0]):
            raise EzpzError(
                f"this project's lock has torch {recipe.torch}, which --torch cannot change; "
                f'write torch = "{request.torch}" in ezpz.toml, and run `ezpz lock`'
            )
        super().__init__(store, request, recipe, project.name)
        self._named_base, self._python, self._system = project.base, project.python, project.system
        self._for_lock: dict[str, str] = {}  # What a lock cannot choose, and a first build records.
        self._compiled_names: set[str] = set()
        self._frozen: dict[Path, Path] | None = None
        if request.freeze:
            frozen, left_out = choose_files_to_freeze(project.root, project.freeze_also, env)
            self._frozen = {"env" / name: file for name, file in frozen.items()}
            self._files = self._frozen | self._files
            if left_out:
                warn(
                    f"the image goes without {list_briefly(left_out)}, which git ignores or you "
                    "keep private; freeze_also in ezpz.toml lists those that belong in it"
                )

    def run(
        self, open_builder: OpenBuilder, scratch: Path, progress: BuildProgress
    ) -> tuple[SifImage, bool]:
        """Build a project's image. A first build adds system packages' versions to ezpz.lock."""
        result = super().run(open_builder, scratch, progress)
        if self._for_lock.keys() - self._lock.built.keys():
            lock = self._lock._replace(built=self._for_lock | self._lock.built)
            with contextlib.suppress(PermissionError):  # The checkout may be someone else's.
                lock.write(self._project.lock)
        return result

    def _sources_sha256(self) -> str:
        return locks.hash_image_inputs(self._project, self._lock, self._env, self._frozen)

    def _add_to_layer(self, builder: ImageBuilder, layer: Path, info: LayerInfo) -> dict[str, Any]:
        project, downloader = self._project, builder.wheel_downloader()
        self._for_lock = self._check_torch_wheels(info)
        self._for_lock |= self._report_system_changes(info, self._lock.built)
        wheels, in_image = builder.context / "project-wheels", info.pins | self._lock.pins
        with builder.step("Downloading the project's packages"):
            sources = self._download(builder, downloader, info, wheels)
            for wheel in sorted(wheels.iterdir()):
                read_wheel_metadata(wheel).check_python(downloader.full_python, in_image)
        if any(project.build.common) and not sources:
            raise EzpzError(
                "ezpz.toml has [build], and every package comes as a finished wheel; "
                "list those to build under compile, or write [build.PACKAGE]"
            )
        with builder.step("Installing the project's packages"):
            builder.run_recipe_step(["project-wheels", wheels.name])
        gpus = self._choose_gpus() if sources and info.cuda else ""
        cache = (self._store.cache if self._request.use_cache else builder.folder) / "compiled"
        built = SourceBuilder(
            builder, downloader, sources, in_image, layer.name, info.cuda, gpus, cache
        ).install()
        self._compiled_names = {name for key, name in built.items() if sources[key].pin.url}
        if project.nvcc and info.cuda:
            with builder.step("Adding nvcc"):
                provide_nvcc(builder, downloader, info.cuda)
                builder.run_recipe_step(["keep-nvcc"])
        folder = builder.context / "addition/env"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ezpz.lock").write_text(self._lock.text, encoding="utf-8")
        if metadata := read_project_metadata(project.root, self._env):
            _install_metadata(metadata, folder)
        about = {"name": project.name, "is_frozen": self._request.freeze}
        return {"project": about, "lock_sha256": self._lock.sha256}

    def _check_torch_wheels(self, info: LayerInfo) -> dict[str, str]:
        """Check the hashes of torch's wheels against the project's lock, and return them.

        There are none to check if the image's recipe has a lock of its own for torch.
        """
        if self._recipe.torch_lock:
            return {}
        runtime = parse_pins(read_text(RUNTIME_LOCK))
        torch_pins = (pin for name, pin in info.pins.items() if name not in runtime)
        hashes = {f"wheel:{pin.requirement}": pin.hashes[0] for pin in torch_pins}
        for name, digest in hashes.items():
            if self._lock.built.get(name, digest) != digest:
                raise EzpzError(
                    f"the {name} at hand is not the one in ezpz.lock; check pip's sources, "
                    "or accept it by deleting that line"
                )
        return hashes

    def _choose_gpus(self) -> str:
        gpus = locks.choose_cuda_architectures(self._project, self._lock, self._env)
        if note := locks.cuda_arch_list_warning(self._project, self._lock, self._env):
            warn(note)
        if not self._project.cuda_architectures:
            self._for_lock[locks.CUDA_ARCHITECTURES_KEY] = gpus
        return gpus

    def _download(
        self, builder: ImageBuilder, downloader: WheelDownloader, info: LayerInfo, wheels: Path
    ) -> dict[str, SourcePackage]:
        """Put the wheels that the layer lacks into `wheels`, and return what must be built."""
        project = self._project
        uv_table, uv_from_source = read_uv_build_settings(project.root, self._env)
        from_source = locks.packages_to_compile(project) | {*uv_from_source}
        in_layer = {pin.requirement for name, pin in info.pins.items() if name not in from_source}
        pins = {k: pin for k, pin in self._lock.pins.items() if pin.requirement not in in_layer}
        wheels.mkdir()
        remote = {k: pin for k, pin in pins.items() if not pin.url.startswith(("file:", "git+"))}
        for_torch = {k: v for k, v in remote.items() if k in TORCH_COMPANIONS and "+" in v.version}
        if for_torch:
            options = downloader.pinned_arguments(for_torch)
            downloader.fetch_with_torch_index(self._recipe, wheels, *options)
        others = {k: pin for k, pin in remote.items() if k not in for_torch}
        if unhashed := [name for name, pin in others.items() if not pin.hashes]:
            raise EzpzError(f"ezpz.lock has no hash for {unhashed[0]}; run `ezpz lock --upgrade`")
        indexes = deps.pip_index_options(self._lock.text, project.root)
        archives = download_source_archives(builder, others, from_source, indexes, downloader)
        if finished := {k: pin for k, pin in others.items() if k not in archives}:
            # Requires-Python is checked afterwards, so that a later patch release can be fetched.
            options = ["--ignore-requires-python", *indexes, *downloader.pinned_arguments(finished)]
            downloader.fetch(wheels, *options)
        sources = {}
        for name in (*archives, *(pins.keys() - remote.keys())):
            path = archives.get(name) or locks.local_package_path(project, pins[name])
            if path and path.suffix == ".whl":
                shutil.copy(path, wheels)
                continue
            settings = project.build.settings_for(name).merged_over(uv_table.settings_for(name))
            files = package_source_files(path) if path and path.is_dir() else []
            sources[name] = SourcePackage(pins[name], path, settings, files)
        return sources

    def _test(self, builder: ImageBuilder) -> None:
        """Also import the project's direct dependencies in the finished image."""
        super()._test(builder)
        direct = {*map(deps.requirement_name, (*self._project.packages, *self._project.compile))}
        direct |= {k for k, pin in self._lock.pins.items() if pin.url or k in TORCH_COMPANIONS}
        direct |= {*self._compiled_names, *self._lock.header_value("requires").split()}
        names = sorted(direct - {""}, key=lambda name: (name not in TORCH_COMPANIONS, name))
        builder.run_recipe_step(["run", "-m", "ezpz.images.import_check", *names])
        for module, failure in read_json(builder.context / "imports.json").items():
            warn(explain_import_failure(module, failure))


def explain_import_failure(module: str, failure: Mapping[str, str]) -> str:
    """Return a warning about a module that a new image cannot import, since it may need a GPU.

    Raise instead if the module was built for another torch or other libraries.
    """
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
    remedy = "add the Debian package that has it to `system` in ezpz.toml"
    if _NEEDS_GPU.search(error):
        return f"{fails} ({error}); a build sees no GPU, so it may work in a job"
    if library := re.search(r"([\w.+-]+): cannot open shared object file", error):
        return f"{fails}, which lacks the library {library[1]}; {remedy}"
    if missing := re.fullmatch(r"ModuleNotFoundError: No module named '(\w+)'", error):
        return f"{fails}, which lacks the module {missing[1]}; add its package with `ezpz add`"
    if program:
        return f"{fails}, which lacks the program {program}; {remedy}"
    return f"{fails}: {error}"


def read_project_metadata(root: Path, env: Mapping[str, str]) -> ProjectMetadata | None:
    """Return the name, version and console scripts of a project that is itself a Python package.

    What pyproject.toml does not state is asked of the build backend.
    """
    data = deps.read_pyproject(root)
    project, poetry = deps.toml_table(data, "project"), deps.toml_table(data, "tool", "poetry")
    if not deps.is_python_package(root) or poetry.get("package-mode") is False:
        return None
    points = {group: project[key] for key, group in _SCRIPT_GROUPS.items() if key in project}
    points |= project.get("entry-points", {})
    name, version = project.get("name", ""), project.get("version", "")
    stated = ProjectMetadata(name, version, points, project.get("dependencies", []))
    dynamic = {*_SCRIPT_GROUPS, "entry-points", "dependencies"} & {*project.get("dynamic", ())}
    if name and version and not dynamic and not poetry.keys() & {"scripts", "plugins"}:
        return stated
    if "project" in data and not name:
        return None
    try:
        with work_folder("locks") as folder:
            built = query_build_backend(root, UvRunner(folder, env))
    except BuildBackendFailed as error:
        warn(f"the project's version and commands may be missing, as {error.cause}")
        return stated._replace(version=version or "0+unknown") if name else None
    return built._replace(entry_points=built.entry_points | points)


def _install_metadata(metadata: ProjectMetadata, folder: Path) -> None:
    """Write the project's .dist-info and commands, unless it was installed as a package."""
    name = normalize_package_name(metadata.name)
    installed = (info.name.partition("-")[0] for info in folder.glob("*.dist-info"))
    if name in map(normalize_package_name, installed):
        return
    stem, commands = name.replace("-", "_"), dict[str, str]()
    for group in _SCRIPT_GROUPS.values():
        commands |= metadata.entry_points.get(group, {})
    for text in (stem, str(metadata.version), *commands):
        if "/" in text or not text.strip("."):
            raise EzpzError(f"the project's metadata has {text!r}, which is no name; correct it")
    info = folder / f"{stem}-{metadata.version}.dist-info"
    info.mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {metadata.name}", f"Version: {metadata.version}"]
    lines += [f"Requires-Dist: {line}" for line in metadata.requires]
    (info / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    points = configparser.ConfigParser(delimiters="=", interpolation=None)
    points.optionxform = str  # type: ignore[assignment,method-assign]
    points.read_dict(metadata.entry_points)
    with (info / "entry_points.txt").open("w", encoding="utf-8") as file:
        points.write(file)
    (folder / "bin").mkdir(exist_ok=True)
    for command, target in commands.items():
        (folder / "bin" / command).write_text(_SCRIPT.format(target=target), encoding="utf-8")
        (folder / "bin" / command).chmod(0o755)
