"""One image build from start to end: provide the cached layer, append ezpz, test, and store.

`ImageBuild` builds a vendor's plain image. `ezpz.project.image` extends it for a project.
"""

import contextlib
import hashlib
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ezpz._version import __version__
from ezpz.cluster.gpus import PRINT_TORCH_ARCHITECTURES, parse_torch_architectures
from ezpz.common.errors import ZSTD_REMEDY, EzpzError
from ezpz.common.files import free_bytes, nearest_existing_path, work_folder
from ezpz.common.output import warn
from ezpz.images import layers, recipe as recipes
from ezpz.images.bases import BaseImage, base_image_from_metadata, parse_base_image
from ezpz.images.builder import ImageBuilder, OpenBuilder
from ezpz.images.contents import describe_changes, diff_mappings
from ezpz.images.layers import LayerInfo
from ezpz.images.package_sources import NeedsNewerPython
from ezpz.images.recipe import ImageRecipe, combined_sha256
from ezpz.images.steps import BuildProgress
from ezpz.sif import METADATA_FORMAT, write_sif
from ezpz.store import SifImage, Store, check_image_tag


@dataclass(frozen=True)
class BuildRequest:
    """Which image to build, and with which of the options of `ezpz image build`."""

    what: object  # A vendor's name, or a `Project`.
    tag: str | None = None
    base: str | None = None
    compression: str | None = None  # By default zstd, or gzip if the engine cannot read that.
    freeze: bool = False
    use_cache: bool = True
    keeps_base: bool = False  # With no base named, take the plain image's, and so share its layer.
    keeps_earlier_base: bool = False  # Failing that, take the base of the image being replaced.
    torch: str | None = None  # For a plain image. A project's torch is in its lock.


class ImageBuild:
    """Builds a container image for one GPU vendor. Stored images change only at the very end."""

    # A project's build sets these too.
    _named_base: str | None = None
    _python: str | None = None
    _system: Sequence[str] = ()

    def __init__(
        self, store: Store, request: BuildRequest, recipe: ImageRecipe, name: str = "ezpz"
    ) -> None:
        if request.compression not in (None, *layers.COMPRESSIONS):
            raise EzpzError(f"--compression {request.compression} is not offered; use zstd or gzip")
        self._store, self._request, self._recipe = store, request, recipe
        self._compression = request.compression or "zstd"
        self._files = recipes.ezpz_package_files()
        self._tag = request.tag or f"{name}:{recipe.vendor}"
        check_image_tag(self._tag)

    def run(
        self, open_builder: OpenBuilder, scratch: Path, progress: BuildProgress
    ) -> tuple[SifImage, bool]:
        """Build the image unless it is up to date. Return it, and whether it had to be built."""
        base = self._choose_base()
        try:
            return self._build(base, open_builder, scratch, progress)
        except NeedsNewerPython as error:
            with progress(f"{error.cause}, so it gets the latest {error.minor}"):
                self._insist_on_python(f"{error.minor}.*")
            return self._build(base, open_builder, scratch, progress)

    def _build(
        self, base: BaseImage, open_builder: OpenBuilder, scratch: Path, progress: BuildProgress
    ) -> tuple[SifImage, bool]:
        sources = self._sources_sha256()
        self._store.require_writable()
        self._store.make_folder(self._store.cache / "layers")
        with work_folder("builds", parent=scratch) as work, open_builder(work, progress) as builder:
            self._choose_compression(builder)
            plain_layer, layer = self._layer_files(base, builder.engine_name)
            inputs = combined_sha256([layer.name.encode(), sources.encode()])
            earlier = self._earlier_image()
            if self._request.use_cache and earlier and earlier.metadata.get("inputs") == inputs:
                builder.reload_into_engine(earlier)
                return earlier, False
            self._provide_layer(builder, base, plain_layer, layer, scratch)
            info = layers.read_layer_info(builder)
            added = self._add_to_layer(builder, layer, info)
            metadata = self._metadata(builder, base, info) | added
            sif = self._assemble(builder, layer, metadata | {"inputs": inputs, "sources": sources})
            with builder.step("Testing the image"):
                self._test(builder)
            with builder.step("Storing the image"):
                image = self._store.add(sif, self._tag)
                builder.tag_in_engine(image)
        layers.remove_unused_layers(layer.parent)
        return image, True

    # A project's build overrides these three.

    def _sources_sha256(self) -> str:
        """Return a hash of all that decides the image, except for the base and the engine."""
        return recipes.hash_texts_and_files(["", "null"], self._files)  # No lock or project.

    def _add_to_layer(self, builder: ImageBuilder, layer: Path, info: LayerInfo) -> dict[str, Any]:
        """Prepare whatever goes on top of the layer besides ezpz, and return its metadata."""
        if earlier := self._earlier_image():
            self._report_system_changes(info, earlier.metadata.get("system_packages") or {})
        lock = recipes.format_pins(info.pins)
        return {"project": None, "lock_sha256": hashlib.sha256(lock.encode()).hexdigest()}

    def _test(self, builder: ImageBuilder) -> None:
        builder.run_recipe_step(["self-test", self._recipe.vendor])

    def _report_system_changes(self, info: LayerInfo, before: Mapping[str, str]) -> dict[str, str]:
        """Warn of system packages that had other versions before, and return today's versions."""
        now = info.system_packages | ({"(base)": info.base_digest} if info.base_digest else {})
        if moved := {name: pair for name, pair in diff_mappings(before, now).items() if all(pair)}:
            warn(f"system packages have moved on: {', '.join(describe_changes(moved))}")
        return now

    def _earlier_image(self) -> SifImage | None:
        return next((image for image in self._store.images() if image.name == self._tag), None)

    def _choose_base(self) -> BaseImage:
        """Return the base image, and have the project's Python installed if that base lacks it."""
        named, default = self._request.base or self._named_base, self._recipe.base
        if self._python and default == recipes.DEFAULT_BASE:
            default = f"python:{self._python}-slim-bookworm"
        plain = self._store.find(f"ezpz:{self._recipe.vendor}")
        model = plain or (self._earlier_image() if self._request.keeps_earlier_base else None)
        kept = model.metadata.get("base") if model and self._request.keeps_base else None
        is_default = kept and re.fullmatch(r"docker://python:[\d.]+-slim-bookworm", kept)
        if kept and not named and not (self._python and is_default):
            base = base_image_from_metadata(kept)
        else:
            base = parse_base_image(named or default, self._store)
        # A base that is known to have the right Python shares the plain image's layer.
        has = recipes.python_of_base_image(base.identity)
        if plain and plain.metadata.get("base") == base.identity:
            has = ".".join(plain.metadata.get("python", "").split(".")[:2]) or has
        if self._python and has != self._python:
            self._insist_on_python(self._python)
        return base

    def _insist_on_python(self, version: str) -> None:
        self._recipe = self._recipe._replace(python=version, insists_on_python=True)

    def _choose_compression(self, builder: ImageBuilder) -> None:
        if self._compression == "gzip" or builder.can_run_zstd():
            return
        if self._request.compression:
            raise EzpzError(f"--compression zstd will not do; {ZSTD_REMEDY}")
        warn("this engine cannot read zstd, so the image gets gzip, which packs slower")
        self._compression = "gzip"

    def _layer_files(self, base: BaseImage, engine: str) -> tuple[Path, Path]:
        """Return the vendor's layer, and the one with the project's system packages, if any."""
        key = self._recipe.layer_key(base.identity, platform.machine(), self._compression, engine)
        extended = combined_sha256(map(str.encode, [key, *self._system])) if self._system else key
        folder, vendor = self._store.cache / "layers", self._recipe.vendor
        return folder / f"{vendor}-{key}.squashfs", folder / f"{vendor}-{extended}.squashfs"

    def _provide_layer(
        self, builder: ImageBuilder, base: BaseImage, plain: Path, layer: Path, scratch: Path
    ) -> None:
        has_plain = self._request.use_cache and builder.has_layer(plain)
        is_cached = has_plain and builder.has_layer(layer)
        self._check_space(scratch, layer if is_cached else None)
        if not has_plain:
            layers.build_layer(builder, self._recipe, base, self._store.home / "locks")
            layers.pack_layer(builder, self._compression, plain)
        if self._system and not is_cached:
            layers.add_system_packages(builder, plain, self._system)
            layers.pack_layer(builder, self._compression, layer)
        for used in (plain, layer):
            with contextlib.suppress(PermissionError):  # Another user may own it.
                used.touch()
        builder.use_layer(layer)

    def _check_space(self, scratch: Path, cached_layer: Path | None) -> None:
        self._store.remove_abandoned_files()
        if cached_layer:
            in_scratch, in_store = 3 * cached_layer.stat().st_size, cached_layer.stat().st_size
        else:  # The image and its layer are each at most a sixth of what the build takes.
            in_scratch = self._recipe.gigabytes * 10**9
            in_store = in_scratch // 3
        needs = [(scratch, in_scratch, "TMPDIR"), (self._store.home, in_store, "EZPZ_HOME")]
        for folder, needed, variable in needs:
            if (free := free_bytes(nearest_existing_path(folder))) < needed:
                raise EzpzError(
                    f"this build needs {needed / 1e9:.1f} GB in {folder}, which has "
                    f"{free / 1e9:.1f} GB free; clear it, or point {variable} at a larger disk"
                )

    def _metadata(self, builder: ImageBuilder, base: BaseImage, info: LayerInfo) -> dict[str, Any]:
        sycl = info.pins.get("intel-sycl-rt")
        has_nvcc = (builder.context / "addition/env/cuda/bin/nvcc").exists()
        is_digest = base.identity.startswith("sha256:")
        metadata = {
            "format": METADATA_FORMAT,
            "vendor": self._recipe.vendor,
            "ezpz": __version__,
            "torch": self._recipe.torch,
            "python": info.python,
            "cuda": info.cuda,
            "cuda_home": "/env/cuda" if has_nvcc else None,
            "oneapi": sycl.version if sycl else None,
            "base": base.identity,
            "base_digest": base.identity if is_digest else info.base_digest or None,
            "compression": self._compression,
            "system_packages": info.system_packages,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "engine": builder.engine_name,
        }
        if self._recipe.vendor in ("cuda", "rocm"):
            printed = builder.run_recipe_step(["run", "-c", PRINT_TORCH_ARCHITECTURES])
            metadata["architectures"] = parse_torch_architectures("\n".join(printed))
        return metadata

    def _assemble(self, builder: ImageBuilder, layer: Path, metadata: Mapping[str, Any]) -> Path:
        """Append /ezpz and /env to a copy of the layer, which need not be compressed again."""
        with builder.step("Adding ezpz"):
            addition = builder.context / "addition"
            for name, source in self._files.items():
                (addition / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, addition / name)
            builder.run_recipe_step(["runtime", __version__])
            squashfs, sif = builder.context / "image.squashfs", builder.folder / "image.sif"
            shutil.copyfile(layer, squashfs)
            flags = ["-all-root", "-no-recovery", "-no-progress"]
            builder.add_to_squashfs(addition, squashfs, flags)
            write_sif(sif, squashfs, metadata)
            builder.use_image(sif, metadata)
        return sif
