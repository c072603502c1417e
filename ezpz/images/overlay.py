"""Installs a project's packages into /env, beside the dependency layer and not into it."""

import shutil
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.scratch import remove_tree
from ezpz.errors import EzpzError
from ezpz.files import atomic_write
from ezpz.images.builder import Builder
from ezpz.images.checkout import source_files
from ezpz.images.lock import Lock, hash_of, local_path
from ezpz.images.pins import Pin, canonical, name_of
from ezpz.images.project import Project
from ezpz.images.recipe import digest_of
from ezpz.images.wheels import ONLY_WHEELS


def check_local_files(project: Project, lock: Lock) -> None:
    for pin in lock.pins.values():
        if (path := local_path(project, pin)) and (found := hash_of(path)) not in pin.hashes:
            raise EzpzError(
                f"{path} has the hash {found[:19]}, not the lock's; "
                "put the locked one back, or run `ezpz lock`"
            )


class Overlay:
    def __init__(self, builder: Builder, project: Project, layer: Path, wheel_cache: Path) -> None:
        self._builder, self._project, self._layer = builder, project, layer
        self._wheel_cache = wheel_cache
        self._downloader = builder.downloader()

    def install(self, lock: Lock, in_layer: Mapping[str, Pin]) -> None:
        builder, wheels = self._builder, self._builder.context / "project-wheels"
        from_source = {name_of(line) for line in self._project.compile}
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
            if remote:
                sources_only = (
                    f"--no-binary={name}" for name in sorted(from_source & remote.keys())
                )
                self._downloader.fetch(
                    wheels, *self._downloader.exactly(remote), "--prefer-binary", *sources_only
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
        (builder.context / "addition/env").mkdir(parents=True, exist_ok=True)
        (builder.context / "addition/env/ezpz.lock").write_text(lock.text, encoding="utf-8")

    def _compile(self, pin: Pin, path: Path | None) -> None:
        """`path` is an archive or a folder. None: the pin's git repository."""
        builder, compiled = self._builder, self._builder.context / "compiled"
        cached = self._wheel_cache / digest_of([repr(pin).encode(), self._layer.name.encode()])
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
            remedy = (
                "--verbose shows the compiler's output; headers come from `system` in ezpz.toml"
            )
            inside = str(source.relative_to(builder.context))
            builder.run_recipe(["compile", inside], remedy)
            for wheel in compiled.iterdir():
                with atomic_write(cached / wheel.name) as partial:
                    shutil.copyfile(wheel, partial)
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
    return [line for line in (*tools, "wheel") if name_of(line) != "torch"]
