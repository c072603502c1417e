"""Downloads an image's packages with the host's own pip.

So the host's index, find-links, proxy, CA and credentials apply just as they do for
`pip install`, and none of them ever enters the container.
"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images.recipe import (
    Pin,
    Recipe,
    format_pins,
    normalize_package_name,
    parse_pins,
    runtime_pins,
)
from ezpz.images.steps import HASH_REMEDY, BuildStepFailed, StepRunner
from ezpz.store import sha256_of

TARGET_PROBE = (
    "import json, platform, sys; print(json.dumps([sys.version_info[:3],"
    " platform.libc_ver()[1], platform.machine()]))"
)
_REMEDY = "check that `pip download` works here (pip's index, proxy and CA settings)"
ONLY_WHEELS = "--only-binary=:all:"
# Without -P, a pip.py in the project's folder would be run in the place of pip.
_PYTHON = (sys.executable, "-P")
_QUIET = ("--no-input", "--progress-bar=off", "--disable-pip-version-check")


def download_source_archives(
    commands: StepRunner,
    pins: Mapping[str, Pin],
    from_source: Iterable[str],
    target: Sequence[str] = (),
) -> dict[str, Path]:
    """Download source archives by address and hash, and return them by package. None is run."""
    folder, listing = commands.folder / "archives", commands.folder / "archives.json"
    wanted = {k: {"version": v.version, "url": v.url, "hashes": v.hashes} for k, v in pins.items()}
    listing.write_text(json.dumps(wanted))
    # The last word wins, so a choice in pip's configuration does not.
    kinds = ["--only-binary=:none:", "--no-binary=:none:", "--prefer-binary"]
    kinds += [f"--no-binary={name}" for name in sorted(from_source)]
    program = Path(__file__).with_name("pip_archives.py")
    commands.run(
        [*_PYTHON, program, *_QUIET, *target, *kinds, f"--dest={folder}", listing], _REMEDY
    )
    archives = {file.parent.name: file for file in folder.glob("*/*")}
    for name, file in archives.items():
        if pins[name].hashes and f"sha256:{sha256_of(file)}" not in pins[name].hashes:
            raise EzpzError(f"{file.name} does not have the lock's hash; {HASH_REMEDY}")
    return archives


class WheelDownloader:
    """Picks the files that suit an image, whatever the host's Python is."""

    def __init__(self, builder: StepRunner, target: str) -> None:
        """`target` is what TARGET_PROBE prints in the image."""
        self._builder = builder
        (major, minor, patch), glibc, machine = json.loads(target)
        self.python, self.full_python = f"{major}.{minor}", f"{major}.{minor}.{patch}"
        # pip does not infer older glibc versions from a newer one.
        minors = range(int(glibc.split(".")[1]), 4, -1)
        platforms = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014", "linux"]
        self._target = [
            f"--python-version={self.full_python}",
            *(f"--platform={name}_{machine}" for name in platforms),
        ]

    def fetch(self, folder: Path, *arguments: str, remedy: str = _REMEDY) -> None:
        folder.mkdir(exist_ok=True)
        pip = [*_PYTHON, "-m", "pip", "download", *_QUIET, *self._target]
        self._builder.run([*pip, f"--dest={folder}", *arguments], remedy)

    def fetch_archives(
        self, pins: Mapping[str, Pin], from_source: Iterable[str], indexes: Sequence[str] = ()
    ) -> dict[str, Path]:
        """Download the source of those in `from_source`, and of those that have no wheel."""
        if bare := [name for name, pin in pins.items() if not pin.hashes]:
            raise EzpzError(f"ezpz.lock has no hash for {bare[0]}; run `ezpz lock --upgrade`")
        return download_source_archives(self._builder, pins, from_source, [*self._target, *indexes])

    def fetch_vendors(self, recipe: Recipe, folder: Path, *arguments: str) -> None:
        """Fetch wheels from the host's own sources, or else with the vendor's index."""
        try:
            self.fetch(folder, ONLY_WHEELS, *arguments)
        except BuildStepFailed as error:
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
        (file := self._builder.folder / "pins.txt").write_text(format_pins(pins))
        return ["--no-deps", "--require-hashes", f"--requirement={file}"]

    def fetch_layer(self, recipe: Recipe, torch_lock: str, folder: Path) -> tuple[str, str]:
        """Return the whole layer's lock, and torch's part of it, completed if it was empty."""
        shared = runtime_pins(recipe)
        self.fetch(folder, ONLY_WHEELS, *self.exactly(shared))
        before = {*folder.iterdir()}
        # With ==, a CUDA version would also match the CPU build.
        exact = f"torch==={recipe.torch}"
        if own := parse_pins(torch_lock):
            wanted: Sequence[str] = self.exactly(own | {"torch": Pin(exact, own["torch"].hashes)})
        else:
            versions = self._builder.folder / "versions.txt"
            versions.write_text("".join(f"{pin.requirement}\n" for pin in shared.values()))
            wanted = [exact, f"--constraint={versions}", f"--find-links={folder}"]
        self.fetch_vendors(recipe, folder, *wanted)
        own = own or pin_wheels({*folder.iterdir()} - before)
        return format_pins(shared | own), format_pins(own)


# MERGED from ezpz.images.pins


def pin_wheels(wheels: Iterable[Path]) -> dict[str, Pin]:
    pins = {}
    for wheel in wheels:
        name, version, *_ = wheel.name.split("-")
        pins[normalize_package_name(name)] = Pin(
            f"{normalize_package_name(name)}=={version}", (f"sha256:{sha256_of(wheel)}",)
        )
    return pins
