"""What a build asks of an engine."""

import os
import re
import shlex
import shutil
import sys
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import uv

from ezpz.images.bases import BaseImage
from ezpz.images.download import ONLY_WHEELS, TARGET_PROBE, WheelDownloader
from ezpz.images.recipe import CONTAINERS_DIR, RECIPE_SCRIPTS
from ezpz.images.steps import VERBOSE_REMEDY, BuildProgress, StepRunner
from ezpz.store import SifImage

RECIPE_COMMAND = ("/bin/sh", "/mnt/recipe.sh")
_PROXY = re.compile(r"(https?|no)_proxy", re.IGNORECASE)


def proxy_variables() -> dict[str, str]:
    """Return the shell's variables that the recipe's steps get, for apt's sake."""
    return {name: value for name, value in os.environ.items() if _PROXY.fullmatch(name)}


class ImageBuilder(StepRunner, ABC):
    """It holds one file system at a time: a base that is being changed, a layer, or an image."""

    def __init__(self, folder: Path, engine_name: str, progress: BuildProgress) -> None:
        super().__init__(folder, progress)
        self.engine_name = engine_name
        self.context = folder / "context"
        """The one host folder that the recipe sees, as /mnt."""
        (self.context / "tmp").mkdir(parents=True)
        for name in RECIPE_SCRIPTS:
            shutil.copyfile(CONTAINERS_DIR / name, self.context / name)
        proxies = (f"{k}={shlex.quote(v)}" for k, v in proxy_variables().items())
        (self.context / "proxy.sh").write_text("".join(f"export {line}\n" for line in proxies))

    def downloader(self) -> WheelDownloader:
        return WheelDownloader(self, self.run_recipe(["run", "-c", TARGET_PROBE])[-1])

    def provide_uv(self, downloader: WheelDownloader) -> None:
        if sys.platform == "linux":
            shutil.copy(uv.find_uv_bin(), self.context / "uv")
        else:
            downloader.fetch(folder := self.folder / "uv", ONLY_WHEELS, "uv")
            with zipfile.ZipFile(next(folder.iterdir())) as wheel:
                (name,) = (name for name in wheel.namelist() if name.endswith("/scripts/uv"))
                (self.context / "uv").write_bytes(wheel.read(name))
            (self.context / "uv").chmod(0o755)

    def reads_zstd(self) -> bool:
        return True

    @abstractmethod
    def open_base(self, base: BaseImage) -> str:
        """Start changing a base. For a registry's image, return its digest."""

    @abstractmethod
    def open_copy(self, layer: Path) -> None:
        """Start changing a copy of a layer."""

    @abstractmethod
    def change(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> None:
        """Run a step of the recipe as root, and keep what it did."""

    @abstractmethod
    def compress(self, flags: Sequence[str], layer: Path) -> Path:
        """End the changes, and return the squashfs file that is to become `layer`."""

    def has_layer(self, layer: Path) -> bool:
        return layer.exists()

    @abstractmethod
    def use_layer(self, layer: Path) -> None: ...

    @abstractmethod
    def run_recipe(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> list[str]:
        """Run a step that writes only to /mnt, and return its last lines."""

    @abstractmethod
    def append(self, addition: Path, squashfs: Path, flags: Sequence[str]) -> None:
        """Add a folder's content to a squashfs file. Both are in the context."""

    @abstractmethod
    def use_image(self, sif: Path, metadata: Mapping[str, object]) -> None: ...

    def restore(self, image: SifImage) -> None:
        """Put back what `name_image` left in the engine, if it is gone."""

    def name_image(self, image: SifImage) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...


OpenBuilder = Callable[[Path, BuildProgress], ImageBuilder]
