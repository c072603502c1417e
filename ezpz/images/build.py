"""Builds an image: a cached layer with the base and torch, then a project and ezpz on top."""

import contextlib
import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ezpz._version import __version__
from ezpz.common.errors import ZSTD_REMEDY, EzpzError
from ezpz.common.files import free_bytes, nearest_existing, work_folder
from ezpz.common.output import list_briefly
from ezpz.images import layers
from ezpz.images.bases import BaseImage, base_image_from_identity, parse_base_image
from ezpz.images.builder import ImageBuilder, OpenBuilder
from ezpz.images.contents import describe_changes, diff_mappings
from ezpz.images.package_sources import NeedsNewerPython
from ezpz.images.recipe import (
    DEFAULT_BASE,
    EZPZ_PACKAGE_DIR,
    RUNTIME_LOCK,
    Recipe,
    combined_sha256,
    ezpz_package_files,
    format_pins,
    load_recipe,
    parse_pins,
    python_of_base_image,
)
from ezpz.images.source_builds import choose_cuda_architectures
from ezpz.images.steps import BuildProgress
from ezpz.project import install
from ezpz.project.config import Project, read_uv_build_settings
from ezpz.project.freeze import choose_files_to_freeze
from ezpz.project.install import ProjectInstaller, check_local_packages
from ezpz.project.lock import (
    CUDA_ARCHITECTURES_KEY,
    ProjectLock,
    locked_recipe,
    read_lock,
    record_build_in_lock,
)
from ezpz.sif import METADATA_FORMAT, write_sif
from ezpz.store import SifImage, Store, check_image_tag

_HOOK_FINDER = EZPZ_PACKAGE_DIR / "node/hook/ezpz-hook.pth"


@dataclass(frozen=True)
class BuildRequest:
    """What to build: a vendor's plain image, or a project's."""

    what: str | Project
    tag: str | None = None
    base: str | None = None
    compression: str | None = None
    """By default zstd, or gzip if the engine cannot read that."""
    freeze: bool = False
    use_cache: bool = True
    keeps_base: bool = False
    """With no base named, whether to take the stored plain image's, and so its layer."""
    keeps_earlier_base: bool = False
    """Failing that, whether to take the base of the image that this one replaces."""
    torch: str | None = None
    """For a plain image. A project's is in its lock."""


class ImageBuild:
    """Refuses a bad order when it is made. The store's images change only at the very end."""

    def __init__(self, store: Store, order: BuildRequest) -> None:
        self._store, self._order = store, order
        self._project = order.what if isinstance(order.what, Project) else None
        self._lock: ProjectLock | None = None
        self._left_out: list[str] = []
        self._files = {Path("ezpz", name): file for name, file in ezpz_package_files().items()}
        if project := self._project:
            self._lock = read_lock(project)
            check_local_packages(project, self._lock)
            self._recipe = locked_recipe(project, self._lock)
            locked = self._recipe.torch
            if order.torch not in (None, locked, locked.partition("+")[0]):
                raise EzpzError(
                    f"this project's lock has torch {locked}, which --torch cannot change; "
                    f'write torch = "{order.torch}" in ezpz.toml, and run `ezpz lock`'
                )
            if order.freeze:
                frozen, self._left_out = choose_files_to_freeze(project.root, project.freeze_also)
                self._files |= {"env" / name: file for name, file in frozen.items()}
        elif order.freeze:
            raise EzpzError(
                "--freeze bakes in a project's code; leave the vendor out, beside an ezpz.toml"
            )
        else:
            self._recipe = load_recipe(str(order.what), order.torch)
        self._files[Path("env", _HOOK_FINDER.name)] = _HOOK_FINDER
        if order.compression not in (None, *layers.COMPRESSIONS):
            raise EzpzError(f"--compression {order.compression} is not offered; use zstd or gzip")
        self._compression = order.compression or "zstd"
        self._tag = order.tag or f"{project.name if project else 'ezpz'}:{self._recipe.vendor}"
        check_image_tag(self._tag)
        self._system = list(project.system if project else ())
        self._about_project = project and {"name": project.name, "is_frozen": order.freeze}

    def current(self) -> SifImage | None:
        """Return the stored image if only another base or engine would change it. This is quick."""
        earlier = self._store.find(self._tag)
        return earlier if earlier and earlier.metadata.get("sources") == self._sources() else None

    def _earlier(self) -> SifImage | None:
        return next((image for image in self._store.images() if image.name == self._tag), None)

    def run(
        self,
        open_builder: OpenBuilder,
        scratch: Path,
        progress: BuildProgress,
        warn: Callable[[str], None],
    ) -> tuple[SifImage, bool]:
        """Return the image, and whether it had to be built."""
        if self._left_out:
            warn(
                f"the image goes without {list_briefly(self._left_out)}, which git ignores or you keep "
                "private; freeze_also in ezpz.toml lists those that belong in it"
            )
        base = self._choose_base()
        self._choose_python(base)
        try:
            return self._run_on(base, open_builder, scratch, progress, warn)
        except NeedsNewerPython as error:
            with progress(f"{error.cause}, so it gets the latest {error.minor}"):
                self._recipe = self._recipe._replace(
                    python=f"{error.minor}.*", insists_on_python=True
                )
            return self._run_on(base, open_builder, scratch, progress, warn)

    def _run_on(
        self,
        base: BaseImage,
        open_builder: OpenBuilder,
        scratch: Path,
        progress: BuildProgress,
        warn: Callable[[str], None],
    ) -> tuple[SifImage, bool]:
        sources = self._sources()
        self._store.require_writable()
        self._store.make_folder(self._store.cache / "layers")
        with (
            work_folder("builds", parent=scratch) as folder,
            open_builder(folder, progress) as builder,
        ):
            self._fit_compression(builder, warn)
            plain, layer = self._layer_files(base, builder.engine_name)
            inputs = combined_sha256([layer.name.encode(), sources.encode()])
            earlier = self._earlier()
            if self._order.use_cache and earlier and earlier.metadata.get("inputs") == inputs:
                builder.restore(earlier)
                return earlier, False
            self._provide_layer(builder, base, plain, layer, scratch)
            facts = layers.read_layer_info(builder)
            found = self._compare_with_earlier(facts, earlier, warn)
            overlay = None
            if self._project and self._lock:
                cache = (self._store.cache if self._order.use_cache else folder) / "compiled"
                overlay = ProjectInstaller(builder, self._project, layer, facts, cache)
                overlay.install(self._lock, self._recipe, warn)
                if facts.cuda and overlay.has_compiled and not self._project.cuda_architectures:
                    found[CUDA_ARCHITECTURES_KEY] = choose_cuda_architectures(
                        self._project, self._lock
                    )
            has_own_nvcc = (builder.context / "addition/env/cuda/bin/nvcc").exists()
            metadata = self._metadata(base, facts, has_own_nvcc) | {
                "engine": builder.engine_name,
                "inputs": inputs,
                "sources": sources,
            }
            if self._recipe.vendor in ("cuda", "rocm"):
                metadata["architectures"] = layers.read_torch_gpu_architectures(builder)
            sif = _assemble(builder, layer, self._files, metadata)
            with builder.step("Testing the image"):
                builder.run_recipe(["self-test", self._recipe.vendor])
                if overlay and self._lock:
                    overlay.check_imports(self._lock, warn)
            with builder.step("Storing the image"):
                builder.name_image(image := self._store.add(sif, self._tag))
        layers.remove_unused_layers(layer.parent)
        if self._project and self._lock and found.keys() - self._lock.built.keys():
            with contextlib.suppress(PermissionError):  # Someone else's checkout.
                record_build_in_lock(self._project, self._lock, found | self._lock.built)
        return image, True

    def _fit_compression(self, builder: ImageBuilder, warn: Callable[[str], None]) -> None:
        if self._compression == "gzip" or builder.reads_zstd():
            return
        if self._order.compression:
            raise EzpzError(f"--compression zstd will not do; {ZSTD_REMEDY}")
        warn("this engine cannot read zstd, so the image gets gzip, which packs slower")
        self._compression = "gzip"

    def _choose_base(self) -> BaseImage:
        named = self._order.base or (self._project and self._project.base)
        python = self._project and self._project.python
        default = self._recipe.base
        if python and default == DEFAULT_BASE:
            default = f"python:{python}-slim-bookworm"
        stored = self._store.find(f"ezpz:{self._recipe.vendor}")
        if not stored and self._order.keeps_earlier_base:
            stored = self._earlier()
        identity = stored.metadata.get("base") if stored and self._order.keeps_base else None
        is_default = identity and re.fullmatch(r"docker://python:[\d.]+-slim-bookworm", identity)
        if identity and not named and not (python and is_default):
            return base_image_from_identity(identity)
        return parse_base_image(named or default, self._store)

    def _choose_python(self, base: BaseImage) -> None:
        """A base that is known to have the project's Python shares the plain image's layer."""
        if not (self._project and self._project.python):
            return
        has = python_of_base_image(base.identity)
        plain = self._store.find(f"ezpz:{self._recipe.vendor}")
        if plain and plain.metadata.get("base") == base.identity:
            has = ".".join(plain.metadata.get("python", "").split(".")[:2]) or has
        if has != self._project.python:
            self._recipe = self._recipe._replace(
                python=self._project.python, insists_on_python=True
            )

    def _layer_files(self, base: BaseImage, engine: str) -> tuple[Path, Path]:
        """Return the vendor's layer, and the one with the project's system packages, if any."""
        key = self._recipe.layer_key(base.identity, platform.machine(), self._compression, engine)
        extended = combined_sha256(map(str.encode, [key, *self._system])) if self._system else key
        folder, vendor = self._store.cache / "layers", self._recipe.vendor
        return folder / f"{vendor}-{key}.squashfs", folder / f"{vendor}-{extended}.squashfs"

    def _sources(self) -> str:
        """Return a hash of all that decides the image, but for the base and the engine."""
        texts = [self._lock.text if self._lock else "", json.dumps(self._about_project)]
        if (project := self._project) and self._lock:
            gpus = list(project.cuda_architectures)
            if project.vendor == "cuda" and (project.compile or project.build.packages):
                gpus = choose_cuda_architectures(project, self._lock).split(";")
            base = project.base and Path(project.base).name
            settings = [project.python, project.nvcc, gpus, base, self._system]
            texts += [json.dumps(settings), install.metadata_settings_json(project.root)]
            texts.append(json.dumps(read_uv_build_settings(project.root)))
        files = (
            os.fsencode(name) + b"\0" + file.read_bytes()
            for name, file in sorted(self._files.items())
        )
        return combined_sha256([*map(str.encode, texts), *files])

    def _provide_layer(
        self, builder: ImageBuilder, base: BaseImage, plain: Path, layer: Path, scratch: Path
    ) -> None:
        store, compression = self._store, self._compression
        is_cold = not (self._order.use_cache and builder.has_layer(plain))
        is_ready = not is_cold and builder.has_layer(layer)
        _check_space(scratch, store, self._recipe, layer if is_ready else None)
        if is_cold:
            layers.build_dependency_layer(
                builder, self._recipe, base, compression, store.home / "locks", plain
            )
        if self._system and not is_ready:
            layers.add_system_packages(builder, plain, self._system, compression, layer)
        for used in (plain, layer):
            with contextlib.suppress(PermissionError):  # Another user's.
                used.touch()
        builder.use_layer(layer)

    def _metadata(
        self, base: BaseImage, facts: layers.LayerInfo, has_own_nvcc: bool
    ) -> dict[str, object]:
        lock = self._lock or ProjectLock(format_pins(facts.pins), {})
        sycl = facts.pins.get("intel-sycl-rt")
        is_digest = base.identity.startswith("sha256:")
        return {
            "format": METADATA_FORMAT,
            "vendor": self._recipe.vendor,
            "ezpz": __version__,
            "torch": self._recipe.torch,
            "python": facts.python,
            "cuda": facts.cuda,
            "cuda_home": "/env/cuda" if has_own_nvcc else None,
            "oneapi": sycl and sycl.requirement.partition("==")[2],
            "base": base.identity,
            "base_digest": base.identity if is_digest else facts.base_digest or None,
            "compression": self._compression,
            "project": self._about_project,
            "lock_sha256": lock.sha256,
            "system_packages": facts.system_packages,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
        }

    def _compare_with_earlier(
        self, facts: layers.LayerInfo, earlier: SifImage | None, warn: Callable[[str], None]
    ) -> dict[str, str]:
        """Return what a lock cannot choose beforehand, for a first build to record in it."""
        shared = parse_pins(RUNTIME_LOCK.read_text())
        wheels = (
            {}
            if self._recipe.torch_lock
            else {
                f"wheel:{pin.requirement}": pin.hashes[0]
                for name, pin in facts.pins.items()
                if name not in shared
            }
        )
        before = (
            self._lock.built
            if self._lock
            else (earlier and earlier.metadata.get("system_packages")) or {}
        )
        for name in wheels.keys() & before.keys():
            if wheels[name] != before[name]:
                raise EzpzError(
                    f"the {name} at hand is not the one in ezpz.lock; check pip's sources, "
                    "or accept it by deleting that line"
                )
        system = {name: version for name, version in before.items() if ":" not in name}
        now = facts.system_packages | ({"(base)": facts.base_digest} if facts.base_digest else {})
        moved = {k: v for k, v in diff_mappings(system, now).items() if all(v)}
        if moved:
            warn(f"system packages have moved on: {', '.join(describe_changes(moved))}")
        return now | wheels


def _check_space(scratch: Path, store: Store, recipe: Recipe, cached: Path | None) -> None:
    store.remove_abandoned()
    # An image is at most a sixth of what its build takes, and its layer is kept too.
    size = cached.stat().st_size if cached else recipe.gigabytes * 1e9 / 6
    for folder, needed, variable in (
        (scratch, 3 * size if cached else recipe.gigabytes * 1e9, "TMPDIR"),
        (store.home, size if cached else 2 * size, "EZPZ_HOME"),
    ):
        if (free := free_bytes(nearest_existing(folder))) < needed:
            raise EzpzError(
                f"this build needs {needed / 1e9:.1f} GB in {folder}, which has "
                f"{free / 1e9:.1f} GB free; clear it, or point {variable} at a larger disk"
            )


def _assemble(
    builder: ImageBuilder, layer: Path, files: Mapping[Path, Path], metadata: Mapping[str, object]
) -> Path:
    """Append /ezpz and /env to a copy of the layer, which leaves the rest as it is, compressed."""
    with builder.step("Adding ezpz"):
        addition = builder.context / "addition"
        for name, source in files.items():
            (target := addition / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        builder.run_recipe(["runtime", __version__])
        squashfs, sif = builder.context / "image.squashfs", builder.folder / "image.sif"
        shutil.copyfile(layer, squashfs)
        builder.append(addition, squashfs, ["-all-root", "-no-recovery", "-no-progress"])
        write_sif(sif, squashfs, metadata)
        builder.use_image(sif, metadata)
    return sif
