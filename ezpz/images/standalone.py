"""The download step of the Dockerfiles and definition files. It runs inside the image."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images.download import TARGET_PROBE, WheelDownloader
from ezpz.images.recipe import load_recipe
from ezpz.images.steps import StepRunner


def _download(vendor: str, context: Path) -> None:
    recipe = load_recipe(vendor)
    commands = StepRunner(context, lambda _: contextlib.nullcontext(print))
    with commands.step("Downloading packages"):
        target = subprocess.check_output([sys.executable, "-c", TARGET_PROBE], text=True)
        lock, _ = WheelDownloader(commands, target).fetch_layer(
            recipe, recipe.torch_lock, context / "wheels"
        )
        (context / "ezpz.lock").write_text(lock)
        commands.run([sys.executable, "-m", "pip", "install", f"--target={context}/tools", "uv"])
        shutil.move(context / "tools/bin/uv", context / "uv")


if __name__ == "__main__":
    try:
        _download(sys.argv[1], Path("/mnt"))
    except EzpzError as error:
        sys.exit(f"ezpz: error: {error}")
