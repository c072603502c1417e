"""The interface through which a build drives a container engine."""

import os
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from ezpz.images.bases import BaseImage
from ezpz.images.download import TARGET_PROBE, WheelDownloader
from ezpz.images.recipe import CONTAINERS_DIR, RECIPE_SCRIPTS
from ezpz.images.steps import VERBOSE_REMEDY, BuildProgress, StepRunner
from ezpz.store import SifImage

RECIPE_COMMAND = ("/bin/sh", "/mnt/recipe.sh")


def proxy_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy variables in `env`, which a build passes into the container for apt."""
    return {k: v for k, v in env.items() if re.fullmatch(r"(?i)(https?|no)_proxy", k)}


class ImageBuilder(StepRunner, ABC):
    """The base class through which each container engine runs the build script recipe.sh.

    It holds one file system at a time: a base that is being changed, a layer, or an image.
    """

    def __init__(
        self,
        folder: Path,
        engine_name: str,
        progress: BuildProgress,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        super().__init__(folder, progress, env)
        self.engine_name = engine_name
        self.context = folder / "context"  # The one host folder that the recipe sees, as /mnt.
        (self.context / "tmp").mkdir(parents=True)
        for name in RECIPE_SCRIPTS:
            shutil.copyfile(CONTAINERS_DIR / name, self.context / name)
        exports = (f"export {k}={shlex.quote(v)}\n" for k, v in proxy_variables(env).items())
        (self.context / "proxy.sh").write_text("".join(exports))

    def wheel_downloader(self) -> WheelDownloader:
        """Return a downloader of wheels for the Python in the file system being built."""
        return WheelDownloader(self, self.run_recipe_step(["run", "-c", TARGET_PROBE])[-1])

    def can_run_zstd(self) -> bool:
        """Whether the engine can run an image that is compressed with zstd."""
        return True

    @abstractmethod
    def open_base_image(self, base: BaseImage) -> str:
        """Start changing a base image. Return its digest if it is from a registry, else ""."""

    @abstractmethod
    def open_layer_copy(self, layer: Path) -> None:
        """Start changing a copy of a cached image layer, which has the base system and torch."""

    @abstractmethod
    def run_step_as_root(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> None:
        """Run a step of the build script recipe.sh as root, keeping its changes to the image."""

    @abstractmethod
    def pack_squashfs(self, flags: Sequence[str], layer: Path) -> Path:
        """Pack the image being built into a squashfs file, which is to be cached as `layer`."""

    def has_layer(self, layer: Path) -> bool:
        """Whether an image layer is cached in a form that this container engine can use."""
        return layer.exists()

    @abstractmethod
    def use_layer(self, layer: Path) -> None:
        """Make later steps of an image build (`run_recipe_step`) run in this cached layer."""

    @abstractmethod
    def run_recipe_step(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> list[str]:
        """Run a step of the build script, writing only to /mnt; return its last output lines."""

    @abstractmethod
    def add_to_squashfs(self, addition: Path, squashfs: Path, flags: Sequence[str]) -> None:
        """Add a folder's content to a squashfs file. Both are in the build's context folder."""

    @abstractmethod
    def use_image(self, sif: Path, metadata: Mapping[str, object]) -> None:
        """Make later steps of an image build (`run_recipe_step`) run in the finished image."""

    def tag_in_engine(self, image: SifImage) -> None:
        """Tag a finished image in the container engine's own storage, if it has any."""

    def reload_into_engine(self, image: SifImage) -> None:
        """Load an image from ezpz's store into the container engine again, if it lost it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...


OpenBuilder = Callable[[Path, BuildProgress], ImageBuilder]
