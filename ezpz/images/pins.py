"""Lock files, which are pip's requirement files with every version and hash."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz.images.recipe import RUNTIME_LOCK, Recipe
from ezpz.images.store import sha256_of

URL_USER = re.compile(r"(?<=://)(?!git@)([^/@\s]++|[^/@\s:]++:(?!\d+/)[^@\s]{1,4096}+)@")


class Pin(NamedTuple):
    requirement: str
    """`name==version`, or `name @ url`."""
    hashes: tuple[str, ...] = ()

    @property
    def url(self) -> str:
        return self.requirement.partition(" @ ")[2]

    @property
    def version(self) -> str:
        return "" if self.url else self.requirement.partition("==")[2]


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(requirement: str) -> str:
    """For a lock's own lines, with no library, since the Dockerfiles' steps have none."""
    match = re.match(r"\s*([A-Za-z0-9][\w.-]*)\s*(?![\w./:+-])", requirement)
    return canonical(match[1]) if match else ""


def read_pins(text: str) -> dict[str, Pin]:
    pins = {}
    for line in map(str.strip, re.sub(r"\\\r?\n", " ", text).splitlines()):
        if line and not line.startswith("#"):
            requirement, *hashes = (part.strip() for part in line.split(" --hash="))
            pins[name_of(requirement)] = Pin(requirement, tuple(hashes))
    return pins


def runtime_pins(recipe: Recipe) -> dict[str, Pin]:
    """Return what a vendor's image holds beside torch."""
    pins = read_pins(RUNTIME_LOCK.read_text())
    return {name: pin for name, pin in pins.items() if name not in recipe.without}


def write_pins(pins: Mapping[str, Pin]) -> str:
    lines = (
        " \\\n    --hash=".join([pins[name].requirement, *pins[name].hashes])
        for name in sorted(pins)
    )
    return "".join(f"{line}\n" for line in lines)


def pin_wheels(wheels: Iterable[Path]) -> dict[str, Pin]:
    pins = {}
    for wheel in wheels:
        name, version, *_ = wheel.name.split("-")
        pins[canonical(name)] = Pin(
            f"{canonical(name)}=={version}", (f"sha256:{sha256_of(wheel)}",)
        )
    return pins
