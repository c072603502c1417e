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
    """Runs the steps of containers/recipe.sh with one container engine, which subclasses this.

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

    def downloader(self) -> WheelDownloader:
        """Return a downloader of wheels for the Python in the file system being built."""
        return WheelDownloader(self, self.run_recipe(["run", "-c", TARGET_PROBE])[-1])

    def reads_zstd(self) -> bool:
        """Whether the engine can run an image that is compressed with zstd."""
        return True

    @abstractmethod
    def open_base(self, base: BaseImage) -> str:
        """Start changing a base image. Return its digest if it is from a registry, else ""."""

    @abstractmethod
    def open_copy(self, layer: Path) -> None:
        """Start changing a copy of a cached dependency layer."""

    @abstractmethod
    def change(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> None:
        """Run a step of recipe.sh as root, and keep its changes to the file system."""

    @abstractmethod
    def compress(self, flags: Sequence[str], layer: Path) -> Path:
        """Pack the changed file system, and return the squashfs file that is to become `layer`."""

    def has_layer(self, layer: Path) -> bool:
        """Whether a dependency layer is cached in a form that this engine can use."""
        return layer.exists()

    @abstractmethod
    def use_layer(self, layer: Path) -> None:
        """Make later calls of `run_recipe` run in this dependency layer."""

    @abstractmethod
    def run_recipe(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> list[str]:
        """Run a step of recipe.sh that writes only to /mnt, and return its last lines."""

    @abstractmethod
    def append(self, addition: Path, squashfs: Path, flags: Sequence[str]) -> None:
        """Add a folder's content to a squashfs file. Both are in the build's context folder."""

    @abstractmethod
    def use_image(self, sif: Path, metadata: Mapping[str, object]) -> None:
        """Make later calls of `run_recipe` run in the finished image."""

    def name_image(self, image: SifImage) -> None:
        """Tag the finished image in the engine's own storage, if the engine has any."""

    def restore(self, image: SifImage) -> None:
        """Load a stored image into the engine's own storage again, if it has gone from there."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...


OpenBuilder = Callable[[Path, BuildProgress], ImageBuilder]
