"""What a project's files ask for, in pip's terms."""

import os
import re
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ezpz.errors import EzpzError

_URL = re.compile(r"[a-z][a-z+]*://|file:")


@dataclass
class Needs:
    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was read otherwise than it is written."""
    python: str | None = None
    """The versions that a conda file allows."""
    name: str | None = None
    uses_pyproject: bool = False
    files_read: set[Path] = field(default_factory=set)


def is_path(line: str) -> bool:
    return line.startswith((".", "/")) or (line.endswith((".whl", ".tar.gz")) and ":" not in line)


def is_known_index(url: str) -> bool:
    """Builds look in pip's default index and in PyTorch's by themselves."""
    from pip._internal.models.index import PyPI

    return urllib.parse.urlsplit(url.strip("'\"")).hostname in (PyPI.netloc, "download.pytorch.org")


def as_path(path: str) -> str:
    return path if path.startswith((".", "/")) else f"./{path}"


def parse(line: str) -> Requirement | None:
    """Return None for a path or a bare URL, whose name only its metadata has."""
    return None if is_path(line) or _URL.match(line) else Requirement(line)


def name_in(line: str) -> str:
    requirement = parse(line)
    return canonicalize_name(requirement.name) if requirement else ""


def checked(line: str, place: str) -> str:
    try:
        parse(line)
    except InvalidRequirement as error:
        cause = str(error).partition("\n")[0]
        shown = re.sub(r"(?<=://)[^@\s]+@", "", line)[:80]
        raise EzpzError(
            f"{place}: cannot read {shown!r} ({cause}); write it as NAME, NAME==1.2 or NAME @ URL"
        ) from None
    return line


def holds(marker: Marker | None, python: str) -> bool:
    """Whether a condition is true in an image."""
    in_image = {
        "python_version": python,
        "python_full_version": f"{python}.99",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": os.uname().machine.replace("arm64", "aarch64"),
    }
    try:
        return marker is None or marker.evaluate(in_image)
    except (UndefinedComparison, UndefinedEnvironmentName, KeyError):  # An extra or a group.
        return False
