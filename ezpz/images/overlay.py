"""Installs a project's packages into /env, beside the dependency layer and not into it."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images import nvcc, package_metadata
from ezpz.images.builder import Builder
from ezpz.images.compiling import Compiler, Source
from ezpz.images.indexes import pip_options
from ezpz.images.layer import Facts
from ezpz.images.lock import Lock, StaleLock, built_from_source, hash_of, local_path
from ezpz.images.pins import Pin, canonical
from ezpz.images.project import editable
from ezpz.images.project.needs import name_in
from ezpz.images.project.reading import Project
from ezpz.images.recipe import Recipe
from ezpz.images.torch_family import COMPANIONS
from ezpz.images.uv_build_settings import read_uv_builds
from ezpz.images.wheels import ONLY_WHEELS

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


def check_local_files(project: Project, lock: Lock) -> None:
    for pin in lock.pins.values():
        if (path := local_path(project, pin)) and (
            found := hash_of(path, project.root)
        ) not in pin.hashes:
            raise StaleLock(
                f"{path} has the hash {found[:19]}, not the lock's; "
                "put the locked one back, or run `ezpz lock`"
            )


class Overlay:
    def __init__(
        self, builder: Builder, project: Project, layer: Path, facts: Facts, wheel_cache: Path
    ) -> None:
        self._builder, self._project, self._layer, self._facts = builder, project, layer, facts
        self._wheel_cache = wheel_cache
        self._downloader = builder.downloader()
        self._uvs = read_uv_builds(project.root)
        self.has_compiled = False
        self._compiled: set[str] = set()
        """What a folder under `compile` turned out to be named."""

    def install(self, lock: Lock, recipe: Recipe, warn: Callable[[str], None]) -> None:
        builder, wheels = self._builder, self._builder.context / "project-wheels"
        in_image = self._facts.pins | lock.pins
        with builder.step("Downloading the project's packages"):
            sources = self._download(lock, recipe, wheels)
            for wheel in sorted(wheels.iterdir()):
                metadata = package_metadata.of_wheel(wheel)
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
            gpus = nvcc.architectures(self._project, lock)
            if note := nvcc.about_shells_architectures(self._project, lock):
                warn(note)
        compiler = Compiler(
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
                nvcc.provide_nvcc(builder, self._downloader, self._facts.cuda)
                builder.run_recipe(["keep-nvcc"])
        (env := builder.context / "addition/env").mkdir(parents=True, exist_ok=True)
        (env / "ezpz.lock").write_text(lock.text, encoding="utf-8")
        self._install_project(env, warn)

    def _download(self, lock: Lock, recipe: Recipe, wheels: Path) -> dict[str, Source]:
        """Put the wheels that the layer lacks into `wheels`, and return what must be built."""
        downloader = self._downloader
        from_source = built_from_source(self._project) | {*self._uvs.from_source}
        pins = {
            name: pin
            for name, pin in lock.pins.items()
            if name in from_source
            or pin.requirement != self._facts.pins.get(name, Pin("")).requirement
        }
        wheels.mkdir()
        remote = {k: pin for k, pin in pins.items() if not pin.url.startswith(("file:", "git+"))}
        vendors = {k: remote[k] for k in COMPANIONS if k in remote and "+" in remote[k].version}
        if vendors:
            downloader.fetch_vendors(recipe, wheels, *downloader.exactly(vendors))
        others = {k: pin for k, pin in remote.items() if k not in vendors}
        indexes = pip_options(lock.text, self._project.root)
        archives = downloader.fetch_archives(others, from_source, indexes) if others else {}
        if finished := {k: pin for k, pin in others.items() if k not in archives}:
            # Their Python is checked afterwards, when a later one can still be fetched.
            options = [ONLY_WHEELS, "--ignore-requires-python", *indexes]
            downloader.fetch(wheels, *options, *downloader.exactly(finished))
        sources = {name: Source(pins[name], file) for name, file in archives.items()}
        for name in pins.keys() - remote.keys():
            if (path := local_path(self._project, pins[name])) and path.suffix == ".whl":
                shutil.copy(path, wheels)
            else:
                sources[name] = Source(pins[name], path)
        return sources

    def _install_project(self, env: Path, warn: Callable[[str], None]) -> None:
        installed = {canonical(info.name.partition("-")[0]) for info in env.glob("*.dist-info")}
        own = editable.describe(self._project.root, warn)
        if own and canonical(own.name) not in installed:
            editable.install(own, env)

    def check_imports(self, lock: Lock, warn: Callable[[str], None]) -> None:
        """In the finished image. A package may well need a GPU, so only a mismatch is fatal."""
        direct = {name_in(line) for line in (*self._project.packages, *self._project.compile)}
        direct |= {name for name, pin in lock.pins.items() if pin.url or name in COMPANIONS}
        direct |= {*self._compiled, *lock.required}
        names = sorted(direct - {""}, key=lambda name: (name not in COMPANIONS, name))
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
