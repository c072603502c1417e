"""Downloads an image's wheels with the host's own pip.

So pip's indexes, proxy, certificates and credentials apply as they do for `pip install`, and none
of them enters the container. The Dockerfiles import this module, so it needs no other package.
"""

import ast
import functools
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ezpz.common.commands import run_command
from ezpz.images import recipe as recipes
from ezpz.images.recipe import ImageRecipe, PinnedPackage, Pins, format_pins
from ezpz.images.steps import BuildStepFailed, StepRunner
from ezpz.store import sha256_of

TARGET_PROBE = (
    "import json, platform, sys; print(json.dumps([sys.version_info[:3],"
    " platform.libc_ver()[1], platform.machine()]))"
)
PIP_REMEDY = "check that `pip download` works here (pip's index, proxy and CA settings)"
_PIP = (sys.executable, "-P", "-m", "pip")  # Without -P, a project's own pip.py would be run.
_QUIET = ("--no-input", "--progress-bar=off", "--disable-pip-version-check")


def read_pip_config(env: Mapping[str, str]) -> dict[str, str]:
    """Return the settings that `pip download` takes from pip's files and `PIP_*` variables."""
    return _ask_pip_for_config(frozenset(env.items()))


@functools.cache
def _ask_pip_for_config(env: frozenset[tuple[str, str]]) -> dict[str, str]:
    listing = run_command([*_PIP, "config", "list"], env=dict(env)).stdout
    settings = {}
    for section in ("global", "download", ":env:"):  # The later ones win.
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listing, re.MULTILINE):
            settings[key] = ast.literal_eval(value)
    return settings


class WheelDownloader:
    """Downloads the wheels that suit an image's Python and glibc, whatever the host has."""

    def __init__(self, runner: StepRunner, target: str) -> None:
        """`target` is what TARGET_PROBE prints in the image."""
        self._runner = runner
        (major, minor, patch), glibc, machine = json.loads(target)
        self.python, self.full_python = f"{major}.{minor}", f"{major}.{minor}.{patch}"
        # pip does not infer older glibc versions from a newer one.
        names = [f"manylinux_2_{minor}" for minor in range(int(glibc.split(".")[1]), 4, -1)]
        names += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
        self.platforms = [f"{name}_{machine}" for name in names]

    def fetch(self, folder: Path, *arguments: str, remedy: str = PIP_REMEDY) -> None:
        """Run `pip download` into `folder`. It takes only wheels, so no package's code runs."""
        folder.mkdir(exist_ok=True)
        argv = [*_PIP, "download", *_QUIET, f"--python-version={self.full_python}"]
        argv += [f"--platform={name}" for name in self.platforms]
        self._runner.run([*argv, f"--dest={folder}", "--only-binary=:all:", *arguments], remedy)

    def fetch_with_torch_index(self, recipe: ImageRecipe, folder: Path, *arguments: str) -> None:
        """Download wheels from pip's own sources, or failing that, also from PyTorch's index."""
        try:
            self.fetch(folder, *arguments)
        except BuildStepFailed as error:
            if error.is_hash_mismatch:
                raise
            remedy = (
                f"make {recipe.torch_index} reachable, or put its wheels for Python {self.python} "
                "in a PIP_FIND_LINKS folder"
            )
            index = f"--extra-index-url={recipe.torch_index_url(self._runner.env)}"
            self.fetch(folder, *arguments, index, remedy=remedy)

    def pinned_arguments(self, pins: Pins) -> list[str]:
        """Return pip's arguments for downloading exactly these packages and checking hashes."""
        file = self._runner.folder / "pins.txt"
        file.write_text(format_pins(pins))
        return ["--no-deps", "--require-hashes", f"--requirement={file}"]

    def fetch_layer(self, recipe: ImageRecipe, torch_lock: str, folder: Path) -> tuple[str, str]:
        """Download torch and ezpz's dependencies. Return the pins of all, and of torch's part.

        If `torch_lock` is empty, pip resolves torch's libraries, and the result pins them.
        """
        runtime, torch_pins = recipes.runtime_pins(recipe), recipes.parse_pins(torch_lock)
        self.fetch(folder, *self.pinned_arguments(runtime))
        exact = f"torch==={recipe.torch}"  # With ==, a CUDA version would also match the CPU build.
        if torch_pins:
            torch = PinnedPackage(exact, torch_pins["torch"].hashes)
            arguments = self.pinned_arguments(torch_pins | {"torch": torch})
            self.fetch_with_torch_index(recipe, folder, *arguments)
        else:
            before, versions = {*folder.iterdir()}, self._runner.folder / "versions.txt"
            versions.write_text("".join(f"{pin.requirement}\n" for pin in runtime.values()))
            arguments = [exact, f"--constraint={versions}", f"--find-links={folder}"]
            self.fetch_with_torch_index(recipe, folder, *arguments)
            for wheel in {*folder.iterdir()} - before:
                name, version, *_ = wheel.name.split("-")
                name, digest = recipes.normalize_package_name(name), f"sha256:{sha256_of(wheel)}"
                torch_pins[name] = PinnedPackage(f"{name}=={version}", (digest,))
        return format_pins(runtime | torch_pins), format_pins(torch_pins)
