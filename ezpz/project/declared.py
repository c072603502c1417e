"""What a project says that it requires: by `[project]`, its build backend, or Poetry."""

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any, NamedTuple

from packaging.dependency_groups import resolve_dependency_groups
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import MIB, get_nested, locate_in_file
from ezpz.images.recipe import URL_CREDENTIALS
from ezpz.project import dependencies
from ezpz.project.dependencies import (
    PYPROJECT_FILE,
    check_requirement_list,
    image_marker_values,
    marker_applies,
    parse_requirement,
    requirement_name,
    toml_list,
    toml_table,
)
from ezpz.project.uv import UvFailed, UvRunner

# MERGED ezpz.images.project.backend
# Asks a project's build backend for its metadata. That runs the project's code, as pip would.

# A .pth file, so that it runs in each Python of the backend's environment.
_WATCHER = (
    "import os, sys; sys.addaudithook(lambda event, args, os=os, "
    "log=os.open({log!r}, os.O_WRONLY | os.O_APPEND): event == 'open' "
    "and isinstance(args[0], (str, bytes, os.PathLike)) "
    "and os.write(log, os.fsencode(os.path.abspath(args[0])) + b'\\0'))\n"
)


class BuildBackendFailed(EzpzError):
    def __init__(self, cause: str, is_projects: bool = False) -> None:
        self.cause = cause
        self.is_projects = is_projects
        """Whether the project's own code failed, and not the network or this machine."""
        super().__init__(
            f"cannot tell what the project requires, as {cause}; mend that, or list its "
            "requirements under packages in ezpz.toml, in place of `pyproject = true` or `-e .`"
        )


class ProjectMetadata(NamedTuple):
    name: str
    version: str
    entry_points: dict[str, dict[str, str]]
    requires: list[str]
    extras: Sequence[str] = ()
    python: str = ""
    """The versions that it allows."""
    files_read: Sequence[Path] = ()
    """Those of the project's that the backend opened."""


def _make_venv(uv: UvRunner, python: str | None, packages: Sequence[str]) -> Path:
    """Return the Python of a new environment. It is the host's, if the host lacks `python`."""
    folder = Path(tempfile.mkdtemp(dir=uv.folder))
    is_hosts = python in (None, f"{sys.version_info.major}.{sys.version_info.minor}")
    try:
        uv.run(
            ["venv", "--no-project", f"--python={sys.executable if is_hosts else python}", folder]
        )
    except UvFailed:
        uv.run(["venv", "--no-project", f"--python={sys.executable}", folder])
    _install(uv, folder / "bin/python", packages)
    return folder / "bin/python"


def _install(uv: UvRunner, python: Path, packages: Sequence[str]) -> None:
    if packages:
        uv.run(["pip", "install", f"--python={python}", "--link-mode=copy", "--", *packages])


def query_build_backend(root: Path, uv: UvRunner, python: str | None = None) -> ProjectMetadata:
    import build

    def run_hook(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        env = {name: value for name, value in uv.backend_env.items() if name != "PYTHONPATH"}
        env["PATH"] = f"{program.parent}{os.pathsep}{env.get('PATH', os.defpath)}"
        subprocess.run(
            cmd,
            cwd=cwd,
            env={**env, **(extra_environ or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=True,
        )

    try:
        program = _make_venv(uv, python, sorted(build.ProjectBuilder(root).build_system_requires))
        (log := program.parents[1] / "opened").touch()
        for packages in program.parents[1].glob("lib/*/site-packages"):
            (packages / "ezpz-watcher.pth").write_text(_WATCHER.format(log=str(log)))
        builder = build.ProjectBuilder(root, str(program), run_hook)
        with warnings.catch_warnings(action="ignore"):  # They are for the project's authors.
            _install(uv, program, sorted(builder.get_requires_for_build("wheel")))
            found = PathDistribution(Path(builder.metadata_path(program.parents[1] / "metadata")))
    except UvFailed as error:
        raise BuildBackendFailed(f"its build backend cannot be installed ({error.cause})") from None
    except (build.BuildException, build.BuildBackendException) as error:
        output = getattr(getattr(error, "exception", error), "output", None) or b""
        last = (output.decode(errors="replace").strip().splitlines() or [error])[-1]
        cause = f"its build backend failed ({URL_CREDENTIALS.sub('', str(last))})"
        raise BuildBackendFailed(cause, is_projects=bool(output)) from None
    points: dict[str, dict[str, str]] = {}
    for point in found.entry_points:
        points.setdefault(point.group, {})[point.name] = point.value
    opened = {Path(os.fsdecode(name)) for name in log.read_bytes().split(b"\0")}
    top = root.resolve()
    return ProjectMetadata(
        found.name,
        found.version,
        points,
        found.requires or [],
        found.metadata.get_all("Provides-Extra") or [],
        (found.metadata.get_all("Requires-Python") or [""])[0],
        sorted(one.relative_to(top) for one in opened if top in one.parents and one.is_file()),
    )


# MERGED ezpz.images.project.declared
# What a project says that it requires: by `[project]`, its build backend, or Poetry.

SUPPORTED_PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")
_POETRY_CORE = "poetry-core>=2.2,<3"


@dataclass
class DeclaredDependencies:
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
            if not (one := parse_requirement(line)) or requirement_name(line) != (
                self.name or "project"
            ):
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


def supported_pythons_in(versions: str) -> list[str]:
    allowed = SpecifierSet(versions)
    return [
        one for one in SUPPORTED_PYTHONS if any(f"{one}.{patch}" in allowed for patch in range(40))
    ]


def read_declared_dependencies(
    root: Path, python: str, extras: Sequence[str], uv: UvRunner
) -> DeclaredDependencies:
    """Return the requirements that hold in an image with that Python."""
    data, tool = dependencies.read_pyproject(root), dependencies.detect_packaging_tool(root)
    if tool == "poetry":
        return _from_poetry(root, python, extras, uv)
    is_static = dependencies.has_static_dependencies(data)
    found = _from_table(root, data) if is_static else _from_backend(root, python, uv)
    found.groups = _groups(root, data)
    if tool == "uv":
        named = get_nested(data, "tool", "uv", "default-groups")
        if named is None:
            found.default_groups = sorted(found.groups.keys() & {"dev"})
        else:
            is_all = named == "all"
            found.default_groups = (
                [*found.groups] if is_all else toml_list(data, "tool", "uv", "default-groups")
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
        if not (one := parse_requirement(line)) or not one.marker:
            kept.append(line)
        elif marker_applies(one.marker, python, [extra] if extra else []):
            one.marker = None
            kept.append(str(one))
    return kept


def _from_table(root: Path, data: Mapping[str, Any]) -> DeclaredDependencies:
    project = toml_table(data, "project")
    versions = str(project.get("requires-python", ""))
    try:
        pythons = supported_pythons_in(versions)
    except InvalidSpecifier:
        place = locate_in_file(root / PYPROJECT_FILE, "requires-python")
        raise EzpzError(f'{place}: {versions} is no range; write ">=3.11"') from None
    return DeclaredDependencies(
        name=dependencies.read_package_name(root) or "",
        version=str(project.get("version", "")),
        requires=check_requirement_list(root, project.get("dependencies", []), "dependencies"),
        extras={
            canonicalize_name(extra): check_requirement_list(root, lines, extra)
            for extra, lines in toml_table(project, "optional-dependencies").items()
        },
        python=versions,
        pythons=pythons,
    )


def _from_backend(root: Path, python: str, uv: UvRunner) -> DeclaredDependencies:
    found = query_build_backend(root, uv, python)
    requires = _that_hold(found.requires, python)
    names = {requirement_name(line) for line in found.requires}
    return DeclaredDependencies(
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
        pythons=supported_pythons_in(found.python),
        files_read=[one for one in found.files_read if _lists_requirements(root / one, names)],
    )


def _lists_requirements(file: Path, names: set[str]) -> bool:
    """A backend also opens the README and the code, whose edits must not outdate a lock."""
    is_prose = re.match(r"(?i)readme|licen[cs]e|manifest|version|change|.*\.(md|rst)$", file.name)
    if (
        is_prose
        or file.name in (PYPROJECT_FILE, *dependencies.SETUP_FILES)
        or file.parent.suffix == ".egg-info"
    ):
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
    tables = [
        toml_table(data, "dependency-groups"),
        toml_table(data, "tool", "pdm", "dev-dependencies"),
    ]
    if get_nested(data, "tool", "uv", "dev-dependencies") is not None:
        tables.append({"dev": toml_list(data, "tool", "uv", "dev-dependencies")})
    for one in tables:
        for name in one:
            groups.setdefault(canonicalize_name(name), []).extend(toml_list(one, name))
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
            f"{PYPROJECT_FILE}: cannot read its dependency groups ({cause}); correct them"
        ) from None
    return {
        name: check_requirement_list(root, [lines[int(number)] for number in numbers], name)
        for name, numbers in resolved.items()
    }


def _from_poetry(
    root: Path, python: str, extras: Sequence[str], uv: UvRunner
) -> DeclaredDependencies:
    question = {
        "root": str(root),
        "markers": image_marker_values(python),
        "extras": [canonicalize_name(extra) for extra in extras],
        "pythons": SUPPORTED_PYTHONS,
    }
    try:
        program = _make_venv(uv, None, [_POETRY_CORE])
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
        raise EzpzError(f"Poetry cannot read {PYPROJECT_FILE} ({cause}); `poetry check` shows more")
    found = DeclaredDependencies(**json.loads(result.stdout))
    found.groups = {canonicalize_name(name): lines for name, lines in found.groups.items()}
    return found
