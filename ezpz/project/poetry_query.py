"""Prints what Poetry makes of a pyproject.toml, as JSON.

This is a script for an environment with poetry-core, and imports nothing of ezpz. Its argument
is JSON with the project's folder, the image's markers, the chosen extras and some Pythons.
"""

import json
import sys
from pathlib import Path
from typing import Any

from poetry.core.constraints.version import VersionRange, parse_constraint
from poetry.core.factory import Factory


def _as_requirement(dependency: Any) -> str:
    name, versions = dependency.complete_name, dependency.constraint
    if dependency.is_directory() or dependency.is_file():
        return f"{name} @ {dependency.full_path.resolve().as_uri()}"
    if dependency.is_direct_origin() or "||" not in dependency.base_pep_508_name:
        return str(dependency.base_pep_508_name)
    first, last = versions.ranges[0], versions.ranges[-1]  # pip has no "or", so gaps are closed.
    whole = VersionRange(first.min, last.max, first.include_min, last.include_max)
    return name if whole.is_any() else f"{name}{whole}"


def _main(root: str, markers: dict[str, str], extras: list[str], pythons: list[str]) -> None:
    package = Factory().create_poetry(Path(root)).package
    here = {**markers, "extra": set(extras)}
    groups: dict[str, list[str]] = {}
    by_extra: dict[str, list[str]] = {extra: [] for extra in package.extras}
    sources = {}
    for name in package.dependency_group_names(include_optional=True):
        lines = groups[name] = []
        for dependency in package.dependency_group(name).dependencies_for_locking:
            for extra in dependency.in_extras if dependency.is_optional() else [None]:
                if dependency.marker.validate(here if extra in (None, *extras) else markers):
                    (by_extra[extra] if extra else lines).append(_as_requirement(dependency))
                    if dependency.source_name and extra in (None, *extras):
                        sources[dependency.name] = dependency.source_name
    allowed = package.python_constraint
    answer = {
        "name": package.name,
        "version": package.version.text,
        "requires": groups.pop("main", []),
        "extras": by_extra,
        "groups": groups,
        "default_groups": sorted(package.dependency_group_names() - {"main"}),
        "sources": sources,
        "python": str(allowed),
        "pythons": [one for one in pythons if allowed.allows_any(parse_constraint(f"~{one}.0"))],
    }
    print(json.dumps(answer))


if __name__ == "__main__":
    try:
        _main(**json.loads(sys.argv[1]))
    except Exception as error:  # noqa: BLE001 (Poetry has no base class for bad input)
        sys.exit(str(error))
