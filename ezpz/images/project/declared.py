"""What a project says that it requires: by `[project]`, its build backend, or Poetry."""

import json
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import MIB, get_nested, locate_in_file
from ezpz.images.project import pyproject
from ezpz.images.project.backend import ask_backend, make_environment
from ezpz.images.project.needs import holds, image_markers, name_in, parse
from ezpz.images.project.pyproject import FILE, items, requirement_lines, table
from ezpz.images.uv_process import Uv, UvFailed

PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")
_POETRY_CORE = "poetry-core>=2.2,<3"


@dataclass
class Declared:
    name: str
    version: str
    """Empty if only a build would tell."""
    requires: list[str]
    extras: dict[str, list[str]]
    python: str
    """The versions that it allows, as written."""
    pythons: Sequence[str]
    """Those of PYTHONS that it allows."""
    groups: dict[str, list[str]] = field(default_factory=dict)
    default_groups: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    """The name of the index that Poetry takes a package from."""
    files_read: Sequence[Path] = ()
    """Further lists of requirements that the build backend opened."""

    def select(self, extras: Iterable[str], groups: Iterable[str]) -> list[str]:
        """Return the requirements with these extras and groups, but not the project itself."""
        waiting = [*self.requires]
        for group in groups:
            waiting += _choose(self.groups, group, "dependency group")
        waiting += [f"{self.name or 'project'}[{extra}]" for extra in extras]
        lines, taken = [], set[str]()
        for line in waiting:
            if not (one := parse(line)) or name_in(line) != (self.name or "project"):
                lines.append(line)
                continue
            for extra in sorted({*map(canonicalize_name, one.extras)} - taken):
                taken.add(extra)
                waiting += _choose(self.extras, extra, "extra")
        return lines


def _choose(lists: Mapping[str, list[str]], name: str, kind: str) -> list[str]:
    if canonicalize_name(name) not in lists:
        hint = did_you_mean(name, list(lists)) if lists else "leave it out"
        raise EzpzError(f"the project has no {kind} {name}; {hint}")
    return lists[canonicalize_name(name)]


def pythons_in(versions: str) -> list[str]:
    allowed = SpecifierSet(versions)
    return [one for one in PYTHONS if any(f"{one}.{patch}" in allowed for patch in range(40))]


def read_declared(root: Path, python: str, extras: Sequence[str], uv: Uv) -> Declared:
    """Return the requirements that hold in an image with that Python."""
    data, tool = pyproject.read_pyproject(root), pyproject.tool_of(root)
    if tool == "poetry":
        return _from_poetry(root, python, extras, uv)
    is_static = pyproject.is_static(data)
    found = _from_table(root, data) if is_static else _from_backend(root, python, uv)
    found.groups = _groups(root, data)
    if tool == "uv":
        named = get_nested(data, "tool", "uv", "default-groups")
        if named is None:
            found.default_groups = sorted(found.groups.keys() & {"dev"})
        else:
            is_all = named == "all"
            found.default_groups = (
                [*found.groups] if is_all else items(data, "tool", "uv", "default-groups")
            )
    elif tool == "pdm":
        found.default_groups = list(found.groups)
    for lines in (found.requires, *found.extras.values(), *found.groups.values()):
        lines[:] = _that_hold(lines, python)
    return found


def _that_hold(lines: Iterable[str], python: str, extra: str = "") -> list[str]:
    """Return those whose conditions are true in an image, without the conditions."""
    kept = []
    for line in lines:
        if not (one := parse(line)) or not one.marker:
            kept.append(line)
        elif holds(one.marker, python, [extra] if extra else []):
            one.marker = None
            kept.append(str(one))
    return kept


def _from_table(root: Path, data: Mapping[str, Any]) -> Declared:
    project = table(data, "project")
    versions = str(project.get("requires-python", ""))
    try:
        pythons = pythons_in(versions)
    except InvalidSpecifier:
        place = locate_in_file(root / FILE, "requires-python")
        raise EzpzError(f'{place}: {versions} is no range; write ">=3.11"') from None
    return Declared(
        name=pyproject.own_name(root) or "",
        version=str(project.get("version", "")),
        requires=requirement_lines(root, project.get("dependencies", []), "dependencies"),
        extras={
            canonicalize_name(extra): requirement_lines(root, lines, extra)
            for extra, lines in table(project, "optional-dependencies").items()
        },
        python=versions,
        pythons=pythons,
    )


def _from_backend(root: Path, python: str, uv: Uv) -> Declared:
    found = ask_backend(root, uv, python)
    requires = _that_hold(found.requires, python)
    names = {name_in(line) for line in found.requires}
    return Declared(
        name=canonicalize_name(found.name),
        version=found.version,
        requires=requires,
        extras={
            canonicalize_name(extra): [
                line for line in _that_hold(found.requires, python, extra) if line not in requires
            ]
            for extra in found.extras
        },
        python=found.python,
        pythons=pythons_in(found.python),
        files_read=[one for one in found.files_read if _lists_requirements(root / one, names)],
    )


def _lists_requirements(file: Path, names: set[str]) -> bool:
    """A backend also opens the README and the code, whose edits must not outdate a lock."""
    is_prose = re.match(r"(?i)readme|licen[cs]e|manifest|version|change|.*\.(md|rst)$", file.name)
    if is_prose or file.name in (FILE, *pyproject.SETUP_FILES) or file.parent.suffix == ".egg-info":
        return False
    if file.suffix in (".txt", ".in"):
        return True
    with file.open(encoding="utf-8", errors="replace") as stream:
        text = stream.read(MIB)
    # In code, only a text such as "numpy>=2" shows a requirement.
    pattern = r"""["']([\w.-]++) ?[<>=!~]""" if file.suffix == ".py" else r"[\w.-]+"
    return not names.isdisjoint(map(canonicalize_name, re.findall(pattern, text)))


def _groups(root: Path, data: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return `[dependency-groups]`, with uv's and PDM's older tables for them."""
    groups: dict[str, list[Any]] = {}
    tables = [table(data, "dependency-groups"), table(data, "tool", "pdm", "dev-dependencies")]
    if get_nested(data, "tool", "uv", "dev-dependencies") is not None:
        tables.append({"dev": items(data, "tool", "uv", "dev-dependencies")})
    for one in tables:
        for name in one:
            groups.setdefault(canonicalize_name(name), []).extend(items(one, name))
    # The library follows `include-group`. It gets numbers, as it cannot read PDM's `-e PATH`.
    lines = [line for entries in groups.values() for line in entries if isinstance(line, str)]
    numbered = {
        name: [str(lines.index(one)) if isinstance(one, str) else one for one in entries]
        for name, entries in groups.items()
    }
    try:
        resolved = {name: resolve_dependency_groups(numbered, name) for name in groups}
    except ExceptionGroup as errors:
        cause = errors.exceptions[0]
        raise EzpzError(
            f"{FILE}: cannot read its dependency groups ({cause}); correct them"
        ) from None
    return {
        name: requirement_lines(root, [lines[int(number)] for number in numbers], name)
        for name, numbers in resolved.items()
    }


def _from_poetry(root: Path, python: str, extras: Sequence[str], uv: Uv) -> Declared:
    question = {
        "root": str(root),
        "markers": image_markers(python),
        "extras": [canonicalize_name(extra) for extra in extras],
        "pythons": PYTHONS,
    }
    try:
        program = make_environment(uv, None, [_POETRY_CORE])
    except UvFailed as error:
        raise EzpzError(
            f"cannot install poetry-core, which reads this project ({error.cause}); "
            "check pip's index"
        ) from None
    script = Path(__file__).with_name("poetry_query.py")
    result = subprocess.run(
        [program, "-I", script, json.dumps(question)], capture_output=True, errors="replace"
    )
    if result.returncode:
        cause = " ".join(result.stderr.split())[-400:]
        raise EzpzError(f"Poetry cannot read {FILE} ({cause}); `poetry check` shows more")
    found = Declared(**json.loads(result.stdout))
    found.groups = {canonicalize_name(name): lines for name, lines in found.groups.items()}
    return found
