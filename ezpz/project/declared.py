"""Finds the dependencies that a package declares: in `[project]`, or by asking its backend.

Asking the build backend runs the project's own code on the host, as pip would.
"""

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

from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import MIB, get_nested, locate_in_file
from ezpz.images.recipe import image_marker_values, normalize_package_name, without_credentials
from ezpz.project import dependencies as deps
from ezpz.project.dependencies import PYPROJECT_FILE, requirement_name, toml_list, toml_table
from ezpz.project.uv import UvFailed, UvRunner

SUPPORTED_PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")
_POETRY_CORE = "poetry-core>=2.2,<3"
# Logs every file that is opened. As a .pth file, it runs in each Python of the backend's venv.
_OPEN_LOGGER = (
    "import os, sys; sys.addaudithook(lambda event, args, os=os, "
    "log=os.open({log!r}, os.O_WRONLY | os.O_APPEND): event == 'open' "
    "and isinstance(args[0], (str, bytes, os.PathLike)) "
    "and os.write(log, os.fsencode(os.path.abspath(args[0])) + b'\\0'))\n"
)


@dataclass
class DeclaredDependencies:
    """The requirements, extras and dependency groups that a project's own package declares."""

    name: str
    version: str  # Empty if only a build would tell.
    requires: list[str]
    extras: dict[str, list[str]]
    python: str  # Its requires-python, as written.
    pythons: Sequence[str]  # Those of SUPPORTED_PYTHONS that it allows.
    groups: dict[str, list[str]] = field(default_factory=dict)
    default_groups: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # Poetry's index for each package.
    files_read: Sequence[Path] = ()  # Lists of requirements that the build backend opened.

    def select(self, extras: Iterable[str], groups: Iterable[str]) -> list[str]:
        """Return a project's requirements with these extras and groups, omitting its own name."""
        waiting, own_name = [*self.requires], self.name or "project"
        for group in groups:
            waiting += _look_up(self.groups, group, "dependency group")
        waiting += [f"{own_name}[{extra}]" for extra in extras]
        lines, taken = [], set[str]()
        for line in waiting:  # The list grows, since an extra may name other extras.
            requirement = deps.parse_requirement(line)
            if not requirement or requirement_name(line) != own_name:
                lines.append(line)
                continue
            for extra in sorted({*map(normalize_package_name, requirement.extras)} - taken):
                taken.add(extra)
                waiting += _look_up(self.extras, extra, "extra")
        return lines


def _look_up(lists: Mapping[str, list[str]], name: str, kind: str) -> list[str]:
    if normalize_package_name(name) not in lists:
        hint = did_you_mean(name, list(lists)) if lists else "leave it out"
        raise EzpzError(f"the project has no {kind} {name}; {hint}")
    return lists[normalize_package_name(name)]


def supported_python_versions(versions: str) -> list[str]:
    """Return the Python versions that ezpz supports and that a range such as `>=3.12` allows."""
    allowed = SpecifierSet(versions)
    return [one for one in SUPPORTED_PYTHONS if any(f"{one}.{n}" in allowed for n in range(40))]


def read_declared_dependencies(
    root: Path, python: str, extras: list[str], uv: UvRunner
) -> DeclaredDependencies:
    """Return what the package in `root` declares that it needs in an image with this Python."""
    data, tool = deps.read_pyproject(root), deps.detect_packaging_tool(root)
    if tool == "poetry":
        return _from_poetry(root, python, extras, uv)
    is_static = deps.has_static_dependencies(data)
    found = _from_project_table(root, data) if is_static else _from_backend(root, python, uv)
    found.groups = _read_groups(root, data)
    uv_groups = get_nested(data, "tool", "uv", "default-groups")
    if tool == "pdm" or (tool == "uv" and uv_groups == "all"):
        found.default_groups = list(found.groups)
    elif tool == "uv" and uv_groups is None:
        found.default_groups = sorted(found.groups.keys() & {"dev"})
    elif tool == "uv":
        found.default_groups = toml_list(data, "tool", "uv", "default-groups")
    for lines in (found.requires, *found.extras.values(), *found.groups.values()):
        lines[:] = _applicable(lines, python)
    return found


def _applicable(lines: Iterable[str], python: str, extras: Sequence[str] = ()) -> list[str]:
    """Return the requirements whose markers are true in an image, without those markers."""
    kept = []
    for line in lines:
        requirement = deps.parse_requirement(line)
        if not requirement or not requirement.marker:
            kept.append(line)
        elif deps.marker_applies(requirement.marker, python, extras):
            requirement.marker = None
            kept.append(str(requirement))
    return kept


def _from_project_table(root: Path, data: Mapping[str, Any]) -> DeclaredDependencies:
    project = toml_table(data, "project")
    versions = str(project.get("requires-python", ""))
    try:
        pythons = supported_python_versions(versions)
    except InvalidSpecifier:
        location = locate_in_file(root / PYPROJECT_FILE, "requires-python")
        raise EzpzError(f'{location}: {versions} is no range; write ">=3.11"') from None
    requires = deps.check_requirement_list(root, project.get("dependencies", []), "dependencies")
    extras = {
        normalize_package_name(extra): deps.check_requirement_list(root, lines, extra)
        for extra, lines in toml_table(project, "optional-dependencies").items()
    }
    name, version = deps.read_package_name(root) or "", str(project.get("version", ""))
    return DeclaredDependencies(name, version, requires, extras, versions, pythons)


def _read_groups(root: Path, data: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return `[dependency-groups]`, together with uv's and PDM's older tables for them."""
    groups: dict[str, list[Any]] = {}
    tables = [toml_table(data, "dependency-groups")]
    tables.append(toml_table(data, "tool", "pdm", "dev-dependencies"))
    if get_nested(data, "tool", "uv", "dev-dependencies") is not None:
        tables.append({"dev": toml_list(data, "tool", "uv", "dev-dependencies")})
    for table in tables:
        for name in table:
            groups.setdefault(normalize_package_name(name), []).extend(toml_list(table, name))
    # The library follows `include-group`. It gets line numbers, as it cannot read PDM's `-e PATH`.
    lines = [line for entries in groups.values() for line in entries if isinstance(line, str)]
    numbered = {
        name: [str(lines.index(one)) if isinstance(one, str) else one for one in entries]
        for name, entries in groups.items()
    }
    try:
        resolved = {name: resolve_dependency_groups(numbered, name) for name in groups}
    except ExceptionGroup as errors:
        cause = f"cannot read its dependency groups ({errors.exceptions[0]})"
        raise EzpzError(f"{PYPROJECT_FILE}: {cause}; correct them") from None
    return {
        name: deps.check_requirement_list(root, [lines[int(number)] for number in numbers], name)
        for name, numbers in resolved.items()
    }


def _from_poetry(root: Path, python: str, extras: list[str], uv: UvRunner) -> DeclaredDependencies:
    question = {
        "root": str(root),
        "markers": image_marker_values(f"{python}.99"),
        "extras": list(map(normalize_package_name, extras)),
        "pythons": SUPPORTED_PYTHONS,
    }
    try:
        program = _make_venv(uv, None, [_POETRY_CORE])
    except UvFailed as error:
        cause = f"cannot install poetry-core, which reads this project ({error.cause})"
        raise EzpzError(f"{cause}; check pip's index") from None
    script = Path(__file__).with_name("poetry_query.py")
    result = run_command([program, "-I", script, json.dumps(question)], env=uv.env)
    if result.returncode:
        cause = " ".join(result.stderr.split())[-400:]
        raise EzpzError(f"Poetry cannot read {PYPROJECT_FILE} ({cause}); `poetry check` shows more")
    found = DeclaredDependencies(**json.loads(result.stdout))
    found.groups = {normalize_package_name(name): lines for name, lines in found.groups.items()}
    return found


def _from_backend(root: Path, python: str, uv: UvRunner) -> DeclaredDependencies:
    found = query_build_backend(root, uv, python)
    requires, extras = _applicable(found.requires, python), {}
    for extra in found.extras:
        lines = _applicable(found.requires, python, [extra])
        extras[normalize_package_name(extra)] = [line for line in lines if line not in requires]
    names = set(map(requirement_name, found.requires))
    files = [file for file in found.files_read if _lists_requirements(root / file, names)]
    name, pythons = normalize_package_name(found.name), supported_python_versions(found.python)
    return DeclaredDependencies(
        name, found.version, requires, extras, found.python, pythons, files_read=files
    )


def _lists_requirements(file: Path, names: set[str]) -> bool:
    # A backend also opens the README and the code, whose edits must not outdate a lock.
    is_prose = re.match(r"(?i)readme|licen[cs]e|manifest|version|change|.*\.(md|rst)$", file.name)
    is_hashed_anyway = file.name in (PYPROJECT_FILE, *deps.SETUP_FILES)
    if is_prose or is_hashed_anyway or file.parent.suffix == ".egg-info":
        return False
    if file.suffix in (".txt", ".in"):
        return True
    with file.open(encoding="utf-8", errors="replace") as stream:
        text = stream.read(MIB)
    # In code, only a string such as "numpy>=2" shows a requirement.
    pattern = r"""["']([\w.-]++) ?[<>=!~]""" if file.suffix == ".py" else r"[\w.-]+"
    return not names.isdisjoint(map(normalize_package_name, re.findall(pattern, text)))


class BuildBackendFailed(EzpzError):
    """A project's build backend, such as setuptools, could not tell the project's metadata."""

    def __init__(self, cause: str, is_project_fault: bool = False) -> None:
        self.cause = cause
        self.is_project_fault = is_project_fault  # As opposed to the network's or this machine's.
        super().__init__(
            f"cannot tell what the project requires, as {cause}; mend that, or list its "
            "requirements under packages in ezpz.toml, in place of `pyproject = true` or `-e .`"
        )


class ProjectMetadata(NamedTuple):
    """The package metadata of the user's own project, as its build backend reports it."""

    name: str
    version: str
    entry_points: dict[str, dict[str, str]]
    requires: list[str]
    extras: Sequence[str] = ()
    python: str = ""  # Its Requires-Python.
    files_read: Sequence[Path] = ()  # The project's files that the backend opened.


def query_build_backend(root: Path, uv: UvRunner, python: str | None = None) -> ProjectMetadata:
    """Run a project's build backend in a new virtual environment, and return its metadata."""
    import build

    def run_hook(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        env = {name: value for name, value in uv.backend_env.items() if name != "PYTHONPATH"}
        env["PATH"] = f"{program.parent}{os.pathsep}{env.get('PATH', os.defpath)}"
        result = run_command(cmd, cwd=cwd, env={**env, **(extra_environ or {})})
        if result.returncode:
            output = result.stderr.strip() or result.stdout
            raise subprocess.CalledProcessError(result.returncode, cmd, output)

    try:
        program = _make_venv(uv, python, sorted(build.ProjectBuilder(root).build_system_requires))
        venv = program.parents[1]
        (venv / "opened").touch()
        for packages in venv.glob("lib/*/site-packages"):
            (packages / "ezpz-watcher.pth").write_text(_OPEN_LOGGER.format(log=f"{venv}/opened"))
        builder = build.ProjectBuilder(root, str(program), run_hook)
        with warnings.catch_warnings(action="ignore"):  # They are meant for the project's authors.
            _install(uv, program, sorted(builder.get_requires_for_build("wheel")))
            found = PathDistribution(Path(builder.metadata_path(venv / "metadata")))
    except UvFailed as error:
        raise BuildBackendFailed(f"its build backend cannot be installed ({error.cause})") from None
    except (build.BuildException, build.BuildBackendException) as error:
        output = getattr(getattr(error, "exception", error), "output", None) or ""
        last = without_credentials((output.strip().splitlines() or [str(error)])[-1])
        raise BuildBackendFailed(f"its build backend failed ({last})", bool(output)) from None
    entry_points: dict[str, dict[str, str]] = {}
    for point in found.entry_points:
        entry_points.setdefault(point.group, {})[point.name] = point.value
    opened = {Path(os.fsdecode(name)) for name in (venv / "opened").read_bytes().split(b"\0")}
    top = root.resolve()
    return ProjectMetadata(
        found.name,
        found.version,
        entry_points,
        found.requires or [],
        found.metadata.get_all("Provides-Extra") or [],
        (found.metadata.get_all("Requires-Python") or [""])[0],
        sorted(file.relative_to(top) for file in opened if top in file.parents and file.is_file()),
    )


def _make_venv(uv: UvRunner, python: str | None, packages: Sequence[str]) -> Path:
    """Return the Python of a new environment, which is ezpz's own if the host lacks `python`."""
    folder = Path(tempfile.mkdtemp(dir=uv.folder))
    is_own = python in (None, f"{sys.version_info.major}.{sys.version_info.minor}")
    try:
        uv.run(["venv", "--no-project", f"--python={sys.executable if is_own else python}", folder])
    except UvFailed:
        uv.run(["venv", "--no-project", f"--python={sys.executable}", folder])
    _install(uv, folder / "bin/python", packages)
    return folder / "bin/python"


def _install(uv: UvRunner, python: Path, packages: Sequence[str]) -> None:
    if packages:
        uv.run(["pip", "install", f"--python={python}", "--link-mode=copy", "--", *packages])
