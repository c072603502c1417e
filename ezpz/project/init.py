"""Writes `ezpz.toml`: a first one from the files that a project has, and packages added later."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write, work_folder
from ezpz.common.output import list_briefly
from ezpz.common.text import get_nested, read_text
from ezpz.images.recipe import load_recipe, without_credentials
from ezpz.project import config as configs, declared as declarations, dependencies as deps
from ezpz.project.code import PROJECT_FILE
from ezpz.project.config import Project
from ezpz.project.declared import BuildBackendFailed, DeclaredDependencies
from ezpz.project.uv import UvRunner

_PIP_FILES = ("requirements.txt", "requirements/base.txt", "requirements.in")
_CONDA_FILES = ("environment.yml", "environment.yaml", "env.yml", "env.yaml", "conda.yaml")
_OTHER_FILES = ("*requirements*.txt", "requirements/*", "*env*.y*ml", "Pipfile", "pixi.toml")

_Say = Callable[[str], None]
_Lock = Callable[[Project, Mapping[str, str]], object]


def has_ezpz_toml(root: Path, vendor: str | None, env: Mapping[str, str]) -> bool:
    """Whether a folder has an ezpz.toml. Raise for another GPU vendor's, or a lone ezpz.lock."""
    if not os.path.lexists(root / PROJECT_FILE):
        if os.path.lexists(root / "ezpz.lock"):
            remedy = "restore that, or remove the lock"
            raise EzpzError(f"there is an ezpz.lock but no ezpz.toml; {remedy}")
        return False
    if vendor and vendor != (existing := configs.find_project(env).vendor):
        raise EzpzError(f"ezpz.toml exists, for {existing}; change `vendor` in it instead")
    return True


def create_project(
    root: Path, config: Mapping[str, Any], env: Mapping[str, str], lock: _Lock
) -> Project:
    """Write a new ezpz.toml and resolve its ezpz.lock. ezpz.toml stays even if resolving fails."""
    project = configs.project_from_config(root, config, env)
    with (root / PROJECT_FILE).open("x", encoding="utf-8") as file:
        file.write(tomlkit.dumps(config))
    try:
        lock(project, env)
    except EzpzError as error:
        raise EzpzError(f"{error}. {PROJECT_FILE} is written, so then run `ezpz lock`") from None
    return project


def add_packages(root: Path, lines: Sequence[str], env: Mapping[str, str], lock: _Lock) -> None:
    """Add or replace requirements in ezpz.toml and update ezpz.lock, or on failure do neither."""
    file = (root / PROJECT_FILE).resolve()
    document = tomlkit.parse(read_text(file))
    listed = document.setdefault("packages", tomlkit.array())
    for line in lines:
        if deps.is_path_requirement(line):
            line = deps.as_path_requirement(os.path.relpath(line, root))
        name = deps.requirement_name(deps.check_requirement(line, "PACKAGE"))
        if without_credentials(line) != line:
            raise EzpzError("that URL holds a password or token; keep it in ~/.netrc instead")
        if name == "ezpz":
            raise EzpzError("every image has the ezpz that built it; leave it out")
        for number, old in enumerate(listed):
            if old == line or (name and deps.requirement_name(old) == name):
                listed[number] = line
                break
        else:
            listed.append(line)
    with atomic_write(file) as partial:
        partial.write_text(document.as_string(), encoding="utf-8")
        shutil.copymode(file, partial)
        lock(configs.project_from_config(root, document.unwrap(), env), env)


def draft_ezpz_toml(
    root: Path, vendor: str, env: Mapping[str, str], say: _Say, file: str | None = None
) -> dict[str, Any]:
    """Return the content of a new project's ezpz.toml. `file` is the user's requirements file.

    The result sets no torch version, which is left to the project's requirements and the cluster.
    """
    default_python = load_recipe(vendor).python
    file = file or _choose_list(root)
    listed = configs.read_listed_dependencies(root, {"requirements": file or []}, default_python)
    declared = None
    if deps.is_python_package(root):
        try:
            with work_folder("locks") as folder:
                uv = UvRunner(folder, env)
                declared = declarations.read_declared_dependencies(root, default_python, [], uv)
        except BuildBackendFailed as error:
            # If the list does not install the project, pip never runs the backend either.
            if not file or listed.self_references or not error.is_project_fault:
                raise
            say(f"only the list of packages is taken, not the project's own: {error.cause}")
    if not (file or declared):
        _explain_missing_list(root, say)
    used = {file, *map(str, declared.files_read if declared else ())}
    others = [name for name in _existing(root, (*_PIP_FILES, *_CONDA_FILES)) if name not in used]
    if unused := [name for name in others if not (file and _includes(root / file, name))]:
        say(f"{', '.join(unused)} is not used; `requirements` in ezpz.toml would add it")
    if declared:
        _report_left_out(root, declared, listed, say)
    name = get_nested(deps.read_pyproject(root), "project", "name") or deps.read_package_name(root)
    conda_name = None if listed.name == "base" else listed.name
    name = configs.sanitize_image_name(str(name or conda_name or root.name))
    return {
        "name": "ezpz-project" if name == "ezpz" else name,
        "vendor": vendor,
        "python": _choose_python(root, listed.python, declared, default_python, say),
        **({"pyproject": True} if declared else {}),
        **({"requirements": file} if file else {}),
    }


def _existing(root: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if (root / name).is_file()]


def _choose_list(root: Path) -> str | None:
    """Return the list of packages to take, besides what the project itself declares."""
    for_pip, for_conda = _existing(root, _PIP_FILES), _existing(root, _CONDA_FILES)
    if deps.is_python_package(root) and deps.find_packaging_tool_lock(root):
        return None
    if (root / "pylock.toml").is_file():
        return "pylock.toml"
    if for_conda and (not for_pip or _includes(root / for_conda[0], for_pip[0])):
        return for_conda[0]
    return for_pip[0] if for_pip else None


def _includes(file: Path, name: str) -> bool:
    pattern = rf"^[^#\n]*(-r|--requirement)[ =]*(file:)?(\./)?{re.escape(name)}"
    return re.search(pattern, read_text(file), re.MULTILINE) is not None


def _explain_missing_list(root: Path, say: _Say) -> None:
    if get_nested(deps.read_pyproject(root), "tool", "uv", "workspace"):
        members = list_briefly(sorted(deps.uv_workspace_members(root)))
        remedy = f"run `ezpz init` in a member ({members})"
        raise EzpzError(f"this uv workspace has no [project]; {remedy}")
    if unread := sorted({file for pattern in _OTHER_FILES for file in root.glob(pattern)}):
        names = ", ".join(str(file.relative_to(root)) for file in unread[:8])
        raise EzpzError(
            f"ezpz cannot choose a list of packages among {names}; name a requirements file or "
            "a conda file with --requirements"
        )
    say("found no list of packages here; `ezpz add PACKAGE` adds one")


def _report_left_out(
    root: Path, declared: DeclaredDependencies, listed: deps.ListedDependencies, say: _Say
) -> None:
    tool, lock = deps.detect_packaging_tool(root), deps.find_packaging_tool_lock(root)
    if lock:
        others = {name for names in deps.TOOL_LOCK_FILES.values() for name in names} - {lock.name}
        if unused := _existing(root, sorted(others)):
            say(f"the pins are those of {lock.name}, not of {', '.join(unused)}")
        if tool == "pdm":
            return  # Its lock says which extras and groups are installed.
    taken = {extra for extras in listed.self_references for extra in extras}
    extras = ", ".join(name for name in declared.extras if name not in taken)
    groups = ", ".join(name for name in declared.groups if name not in declared.default_groups)
    for key, names in (("extras", extras), ("groups", groups)):
        if names:
            say(f"the {key} {names} are left out, as by {tool}; `{key}` in ezpz.toml adds them")


def _choose_python(
    root: Path, in_conda: str | None, declared: DeclaredDependencies | None, default: str, say: _Say
) -> str:
    requests = [("the conda file", in_conda)] if in_conda else []
    file = root / ".python-version"
    pinned = re.search(r"(?m)^[^#\n]*?(\d\.\d{1,3})", read_text(file) if file.is_file() else "")
    if pinned:
        requests.insert(0, (file.name, f"=={pinned[1]}.*"))
    allowed = [default, *declarations.SUPPORTED_PYTHONS]
    if declared and declared.pythons:
        allowed = [one for one in allowed if one in declared.pythons]
    for source, versions in requests:
        supported = declarations.supported_python_versions(versions)
        if suitable := [one for one in allowed if one in supported]:
            return suitable[0]
        why = "the project allows none such" if supported else "ezpz needs 3.11"
        say(f"{source} asks for Python {versions}, which is passed over, as {why}")
    return allowed[0]
