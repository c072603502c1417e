"""Downloads an image's packages with the host's own pip.

So the host's index, find-links, proxy, CA and credentials apply just as they do for
`pip install`, and none of them ever enters the container.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.images.commands import Commands, StepFailed
from ezpz.images.pins import Pin, pin_wheels, read_pins, runtime_pins, write_pins
from ezpz.images.recipe import Recipe

TARGET_PROBE = (
    "import json, platform, sysconfig; print(json.dumps([sysconfig.get_python_version(),"
    " platform.libc_ver()[1], platform.machine()]))"
)
_REMEDY = "check that `pip download` works here (pip's index, proxy and CA settings)"
ONLY_WHEELS = "--only-binary=:all:"


class Downloader:
    """Picks the files that suit an image, whatever the host's Python is."""

    def __init__(self, builder: Commands, target: str) -> None:
        """`target` is what TARGET_PROBE prints in the image."""
        self._builder = builder
        python, glibc, machine = json.loads(target)
        self.python: str = python
        # pip does not infer older glibc versions from a newer one.
        minors = range(int(glibc.split(".")[1]), 4, -1)
        platforms = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014", "linux"]
        self._pip = [
            *(sys.executable, "-m", "pip", "download", "--no-input", "--progress-bar=off"),
            f"--python-version={python}",
            *(f"--platform={name}_{machine}" for name in platforms),
        ]

    def fetch(self, folder: Path, *arguments: str, remedy: str = _REMEDY) -> None:
        folder.mkdir(exist_ok=True)
        self._builder.run([*self._pip, f"--dest={folder}", *arguments], remedy)

    def fetch_vendors(self, recipe: Recipe, folder: Path, *arguments: str) -> None:
        """Fetch wheels from the host's own sources, or else with the vendor's index."""
        try:
            self.fetch(folder, ONLY_WHEELS, *arguments)
        except StepFailed as error:
            if error.is_about_hashes:
                raise
            remedy = (
                f"make {recipe.torch_index} reachable, or put its wheels for Python {self.python} "
                "in a PIP_FIND_LINKS folder"
            )
            index = f"--extra-index-url={recipe.index_to_use}"
            self.fetch(folder, ONLY_WHEELS, *arguments, index, remedy=remedy)

    def exactly(self, pins: Mapping[str, Pin]) -> list[str]:
        """Return the arguments that fetch these and check their hashes."""
        (file := self._builder.folder / "pins.txt").write_text(write_pins(pins))
        return ["--no-deps", "--require-hashes", f"--requirement={file}"]

    def fetch_layer(self, recipe: Recipe, torch_lock: str, folder: Path) -> tuple[str, str]:
        """Return the whole layer's lock, and torch's part of it, completed if it was empty."""
        shared = runtime_pins(recipe)
        self.fetch(folder, ONLY_WHEELS, *self.exactly(shared))
        before = {*folder.iterdir()}
        # With ==, a CUDA version would also match the CPU build.
        exact = f"torch==={recipe.torch}"
        if own := read_pins(torch_lock):
            wanted: Sequence[str] = self.exactly(own | {"torch": Pin(exact, own["torch"].hashes)})
        else:
            versions = self._builder.folder / "versions.txt"
            versions.write_text("".join(f"{pin.requirement}\n" for pin in shared.values()))
            wanted = [exact, f"--constraint={versions}", f"--find-links={folder}"]
        self.fetch_vendors(recipe, folder, *wanted)
        own = own or pin_wheels({*folder.iterdir()} - before)
        return write_pins(shared | own), write_pins(own)
