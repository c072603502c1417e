"""Installs a project's packages into /env, beside the dependency layer and not into it."""

import json
import os
import re
import shlex
import shutil
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path

from ezpz.cluster.scratch import remove_tree
from ezpz.errors import EzpzError
from ezpz.files import shared_write
from ezpz.images import nvcc
from ezpz.images.builder import Builder
from ezpz.images.layer import Facts
from ezpz.images.lock import Lock, StaleLock, hash_of, local_path
from ezpz.images.pins import Pin, canonical
from ezpz.images.project import editable
from ezpz.images.project.code import source_files
from ezpz.images.project.needs import name_in
from ezpz.images.project.reading import Project
from ezpz.images.recipe import Recipe, digest_of
from ezpz.images.torch_family import COMPANIONS
from ezpz.images.wheels import ONLY_WHEELS

_OTHER_TORCH = re.compile(
    r"undefined symbol|operator \S+ does not exist|libtorch|libc10|libcudart|different CUDA"
    r"|Couldn't load custom C\+\+ ops|Could not load this library"
)


def check_local_files(project: Project, lock: Lock) -> None:
    for pin in lock.pins.values():
        if (path := local_path(project, pin)) and (found := hash_of(path)) not in pin.hashes:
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
        self._compiled: set[str] = set()
        """What a folder under `compile` turned out to be named."""

    def install(self, lock: Lock, recipe: Recipe, warn: Callable[[str], None]) -> None:
        builder, wheels = self._builder, self._builder.context / "project-wheels"
        in_layer = self._facts.pins
        from_source = {name_in(line) for line in self._project.compile}
        pins = {
            name: pin
            for name, pin in lock.pins.items()
            if name in from_source or pin.requirement != in_layer.get(name, Pin("")).requirement
        }
        with builder.step("Downloading the project's packages"):
            wheels.mkdir()
            remote = {
                k: pin for k, pin in pins.items() if not pin.url.startswith(("file:", "git+"))
            }
            vendors = {k: remote[k] for k in COMPANIONS if k in remote and "+" in remote[k].version}
            if vendors:
                self._downloader.fetch_vendors(recipe, wheels, *self._downloader.exactly(vendors))
            if others := {k: pin for k, pin in remote.items() if k not in vendors}:
                sources_only = (
                    f"--no-binary={name}" for name in sorted(from_source & remote.keys())
                )
                self._downloader.fetch(
                    wheels, *self._downloader.exactly(others), "--prefer-binary", *sources_only
                )
            sources: dict[str, Path | None] = {
                canonical(file.name.rpartition("-")[0]): file.rename(builder.folder / file.name)
                for file in sorted(wheels.iterdir())
                if file.suffix != ".whl"
            }
            for name in sorted(pins.keys() - remote.keys()):
                if (path := local_path(self._project, pins[name])) and path.suffix == ".whl":
                    shutil.copy(path, wheels)
                else:
                    sources[name] = path
        with builder.step("Installing the project's packages"):
            builder.run_recipe(["project-wheels", wheels.name])
        for name, path in sorted(sources.items()):
            with builder.step(f"Compiling {name}"):
                self._compile(pins.get(name) or Pin(name, (hash_of(path),) if path else ()), path)
        if self._project.nvcc and self._facts.cuda:
            with builder.step("Adding nvcc"):
                nvcc.provide_nvcc(builder, self._downloader, self._facts.cuda)
                builder.run_recipe(["keep-nvcc"])
        (env := builder.context / "addition/env").mkdir(parents=True, exist_ok=True)
        (env / "ezpz.lock").write_text(lock.text, encoding="utf-8")
        self._install_project(env, warn)

    def _install_project(self, env: Path, warn: Callable[[str], None]) -> None:
        installed = {canonical(info.name.partition("-")[0]) for info in env.glob("*.dist-info")}
        own = editable.describe(self._project.root, warn)
        if own and canonical(own.name) not in installed:
            editable.install(own, env)

    def check_imports(self, lock: Lock, warn: Callable[[str], None]) -> None:
        """In the finished image. A package may well need a GPU, so only a mismatch is fatal."""
        direct = {name_in(line) for line in (*self._project.packages, *self._project.compile)}
        direct |= {name for name, pin in lock.pins.items() if pin.url or name in COMPANIONS}
        direct |= self._compiled
        names = sorted(direct - {""}, key=lambda name: (name not in COMPANIONS, name))
        self._builder.run_recipe(["run", "-m", "ezpz.images.import_check", *names])
        failures = json.loads((self._builder.context / "imports.json").read_text())
        for module, error in failures.items():
            if _OTHER_TORCH.search(error):
                raise EzpzError(
                    f"{module} was built for another torch than the image's ({error}); choose a "
                    "version or a wheel for this one, or list it under compile in ezpz.toml"
                )
            warn(f"`import {module}` fails in the new image, where there is no GPU: {error}")

    def _compile(self, pin: Pin, path: Path | None) -> None:
        """`path` is an archive or a folder. None: the pin's git repository."""
        builder, compiled = self._builder, self._builder.context / "compiled"
        gpus = nvcc.architectures(self._project) if self._facts.cuda else ""
        cached = self._wheel_cache / digest_of(map(str.encode, [repr(pin), self._layer.name, gpus]))
        for name in ("compiled", "source", "tool-wheels"):
            remove_tree(builder.context / name)
        if wheel := next(cached.glob("*.whl"), None):
            compiled.mkdir()
            shutil.copy(wheel, compiled)
        else:
            source = self._fetch_source(pin, path)
            self._downloader.fetch(
                builder.context / "tool-wheels", ONLY_WHEELS, *_build_tools(source)
            )
            settings = {name: os.environ[name] for name in ("MAX_JOBS",) if name in os.environ}
            if self._facts.cuda and nvcc.has_cuda_code(source):
                nvcc.provide_nvcc(builder, self._downloader, self._facts.cuda)
                # With no GPU in sight, packages would build for none.
                settings |= {"TORCH_CUDA_ARCH_LIST": gpus, "FORCE_CUDA": "1"}
            lines = (f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())
            (builder.context / "compile.sh").write_text("".join(lines))
            remedy = (
                "--verbose shows the compiler's output; headers come from `system` in ezpz.toml"
            )
            inside = str(source.relative_to(builder.context))
            builder.run_recipe(["compile", inside], remedy)
            for wheel in compiled.iterdir():
                with shared_write(cached / wheel.name, top=self._wheel_cache.parent) as partial:
                    shutil.copyfile(wheel, partial)
        if pin.url:
            self._compiled |= {canonical(one.name.partition("-")[0]) for one in compiled.iterdir()}
        builder.run_recipe(["project-wheels", compiled.name])

    def _fetch_source(self, pin: Pin, path: Path | None) -> Path:
        source = self._builder.context / "source"
        if path is None:
            address, _, fragment = pin.url.removeprefix("git+").partition("#")
            url, _, commit = address.rpartition("@")
            remedy = "check the repository's address and commit, and that git may read it"
            self._builder.run(
                ["git", "clone", "--quiet", "--no-checkout", "--", url, source], remedy
            )
            for step in (
                ["checkout", "--quiet", "--detach", commit],
                ["submodule", "update", "--init", "--recursive"],
            ):
                self._builder.run(["git", "-C", source, *step], remedy)
            return source / fragment.partition("subdirectory=")[2].partition("&")[0]
        if path.is_dir():
            for name in source_files(path):
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path / name, source / name)
            return source
        try:
            if zipfile.is_zipfile(path):
                shutil.unpack_archive(path, source, "zip")
            else:
                source.mkdir()
                self._builder.run(["tar", "-xf", path, "-C", source, "--no-same-owner"])
            (top,) = source.iterdir()
        except (ValueError, zipfile.BadZipFile):
            raise EzpzError(f"{path.name} is no source archive; name a wheel or an sdist") from None
        return top


def _build_tools(source: Path) -> list[str]:
    file = source / "pyproject.toml"
    table = tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    tools = table.get("build-system", {}).get("requires", ["setuptools"])
    return [line for line in (*tools, "wheel") if name_in(line) != "torch"]
