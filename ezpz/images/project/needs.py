"""What a project's files ask for, in pip's terms."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.images.indexes import Index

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
    own_mentions: list[list[str]] = field(default_factory=list)
    """The extras of each mention of the project itself, whose requirements its tool lists."""
    indexes: list[Index] = field(default_factory=list)
    pylocks: list[Path] = field(default_factory=list)
    allows_prereleases: bool = False
    refusals: list[str] = field(default_factory=list)
    """Why no new lock can be made. One that exists still builds."""


def is_path(line: str) -> bool:
    return line.startswith((".", "/")) or (line.endswith((".whl", ".tar.gz")) and ":" not in line)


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
        shown = re.sub(r"(?<=://)[^@\s]+@", "", line[:4096])[:80]
        raise EzpzError(
            f"{place}: cannot read {shown!r} ({cause}); write it as NAME, NAME==1.2 or NAME @ URL"
        ) from None
    return line


def image_markers(python: str) -> dict[str, str]:
    """Return the values that a requirement's condition has in an image."""
    return {
        "python_version": python,
        "python_full_version": f"{python}.99",
        "implementation_name": "cpython",
        "implementation_version": f"{python}.99",
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": os.uname().machine.replace("arm64", "aarch64"),
    }


def holds(
    marker: Marker | None, python: str, extras: Collection[str] = (), groups: Collection[str] = ()
) -> bool:
    """Whether a condition is true in an image that has these extras and dependency groups."""
    if marker is None:
        return True
    chosen = {canonicalize_name(extra) for extra in extras}

    def decide(match: re.Match[str]) -> str:
        is_true = (canonicalize_name(match[2]) in chosen) == (match[1] == "==")
        return f'os_name {"==" if is_true else "!="} "posix"'

    # `packaging` compares `extra` with one name, and Poetry's locks with all that are chosen.
    text = re.sub(r'\bextra ([=!]=) "([^"]*)"', decide, str(marker))
    values = {**image_markers(python), "extras": chosen, "dependency_groups": set(groups)}
    try:
        return Marker(text).evaluate(values, "lock_file")  # type: ignore[arg-type]
    except (UndefinedComparison, UndefinedEnvironmentName, KeyError) as error:
        raise EzpzError(f"cannot tell whether `{marker}` holds ({error}); correct it") from None
