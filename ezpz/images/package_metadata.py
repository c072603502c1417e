"""What a wheel or a source says that it needs, read without running any of its code."""

import contextlib
import os
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, read_text, read_toml
from ezpz.images.checkout import FILE
from ezpz.images.pins import canonical


class NeedsNewerPython(EzpzError):
    """A later patch release of the same Python would do. A lock assumes the latest."""

    def __init__(self, cause: str, python: str) -> None:
        super().__init__(f"{cause}; try --no-cache, or set python or base in {FILE}")
        self.cause, self.minor = cause, python.rpartition(".")[0]


class Metadata(NamedTuple):
    name: str
    version: str
    python: str
    requires: list[str]
    extras: list[str]

    def check_python(self, python: str, installed: set[str]) -> None:
        """Raise unless the package works with this Python, such as 3.11.2, and those packages."""
        latest = f"{python.rpartition('.')[0]}.99"
        try:
            allowed = SpecifierSet(self.python)
        except InvalidSpecifier:  # pip ignores such a one too.
            allowed = SpecifierSet()
        if python not in allowed:
            cause = f"{self.name} needs Python {allowed}, and the image has {python}"
            if latest in allowed:
                raise NeedsNewerPython(cause, python)
            raise EzpzError(f"{cause}; set python in {FILE}")
        backports = applying(self.requires, python).keys() - applying(self.requires, latest).keys()
        if missing := sorted(backports - installed):
            cause = f"{self.name} needs {missing[0]} or a Python later than the image's {python}"
            raise NeedsNewerPython(cause, python)


def applying(lines: list[str], python: str) -> dict[str, Requirement]:
    """Return by name the requirements whose markers hold in an image, without those markers."""
    in_image = {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "implementation_version": python,
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": os.uname().machine.replace("arm64", "aarch64"),
    }
    found: dict[str, Requirement] = {}
    for line in lines:
        with contextlib.suppress(InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
            requirement = Requirement(line)
            if not requirement.marker or requirement.marker.evaluate(in_image):
                requirement.marker = None
                first = found.setdefault(canonical(requirement.name), requirement)
                first.specifier &= requirement.specifier
                first.extras |= requirement.extras
    return found


def _parse(data: bytes | str) -> Metadata:
    fields, _ = parse_email(data)
    return Metadata(
        canonical(fields.get("name", "")),
        fields.get("version", ""),
        fields.get("requires_python", ""),
        fields.get("requires_dist", []),
        fields.get("provides_extra", []),
    )


def of_wheel(wheel: Path) -> Metadata:
    try:
        with zipfile.ZipFile(wheel) as archive:
            names = (name for name in archive.namelist() if name.count("/") == 1)
            return _parse(archive.read(next(n for n in names if n.endswith(".dist-info/METADATA"))))
    except (zipfile.BadZipFile, StopIteration):
        raise EzpzError(
            f"{wheel.name} is no wheel, or is damaged; build or copy it again"
        ) from None


def of_source(source: Path) -> Metadata:
    """What only its setup.py knows is missing, unless this is an sdist, which has a PKG-INFO."""
    if not (source / "PKG-INFO").is_file():
        file = source / "pyproject.toml"
        data = read_toml(file) if file.is_file() else {}
        keys = ("name", "version", "requires-python")
        name, version, python = (str(get_nested(data, "project", key) or "") for key in keys)
        requires = list(map(str, get_nested(data, "project", "dependencies") or ()))
        return Metadata(canonical(name), version, python, requires, [])
    found = _parse(read_text(source / "PKG-INFO", errors="replace"))
    # Before 2023, setuptools kept the requirements in a file of its own.
    for folder in (*source.glob("*.egg-info"), *source.glob("*/*.egg-info")):
        if not found.requires and canonical(folder.stem) == found.name:
            with contextlib.suppress(UnicodeDecodeError):
                found = found._replace(requires=PathDistribution(folder).requires or [])
    return found
