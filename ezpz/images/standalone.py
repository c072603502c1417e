"""The download step of the Dockerfiles and definition files, which runs inside the image."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images.download import TARGET_PROBE, WheelDownloader
from ezpz.images.recipe import load_recipe
from ezpz.images.steps import StepRunner


def _download(vendor: str, context: Path) -> None:
    recipe = load_recipe(vendor)
    runner = StepRunner(context, lambda _: contextlib.nullcontext(print), os.environ)
    with runner.step("Downloading packages"):
        downloader = WheelDownloader(runner, runner.run([sys.executable, "-c", TARGET_PROBE])[-1])
        lock, _ = downloader.fetch_layer(recipe, recipe.torch_lock, context / "wheels")
        (context / "ezpz.lock").write_text(lock)
        runner.run([sys.executable, "-m", "pip", "install", f"--target={context}/tools", "uv"])
        shutil.move(context / "tools/bin/uv", context / "uv")


if __name__ == "__main__":
    try:
        _download(sys.argv[1], Path("/mnt"))
    except EzpzError as error:
        sys.exit(f"ezpz: error: {error}")
