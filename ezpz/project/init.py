"""Writes a first `ezpz.toml` from the files that a project already has."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.output import list_briefly
from ezpz.common.text import get_nested, read_text
from ezpz.images.recipe import load_recipe
from ezpz.project import dependencies
from ezpz.project.config import read_listed_dependencies, sanitize_image_name
from ezpz.project.declared import (
    SUPPORTED_PYTHONS,
    BuildBackendFailed,
    DeclaredDependencies,
    read_declared_dependencies,
    supported_pythons_in,
)
from ezpz.project.dependencies import ListedDependencies
from ezpz.project.uv import UvRunner

_PIPS_FILES = ("requirements.txt", "requirements/base.txt", "requirements.in")
_CONDAS_FILES = ("environment.yml", "environment.yaml", "env.yml", "env.yaml", "conda.yaml")
_OTHER_FILES = ("*requirements*.txt", "requirements/*", "*env*.y*ml", "Pipfile", "pixi.toml")

Say = Callable[[str], None]


def draft_config(root: Path, vendor: str, say: Say, file: str | None = None) -> dict[str, Any]:
    """Return the settings. They name no torch, which the project's files and the site choose.

    `file` is the list of packages to take, in place of the usual one.
    """
    default = load_recipe(vendor).python
    file = file or _choose_file(root)
    needs = read_listed_dependencies(root, {"requirements": file or []}, default)
    declared = _ask(root, default, may_fail=bool(file) and not needs.own_mentions, say=say)
    if not (file or declared):
        _explain_no_list(root, say)
    elif unused := _unused_files(root, file, declared):
        say(f"{', '.join(unused)} is not used; `requirements` in ezpz.toml would add it")
    if declared:
        _say_what_is_optional(root, declared, needs, say)
    own_name = get_nested(
        dependencies.read_pyproject(root), "project", "name"
    ) or dependencies.read_package_name(root)
    name = sanitize_image_name(str(own_name or (needs.name != "base" and needs.name) or root.name))
    return {
        "name": "ezpz-project" if name == "ezpz" else name,
        "vendor": vendor,
        "python": _choose_python(root, needs.python, declared, default, say),
        **({"pyproject": True} if declared else {}),
        **({"requirements": file} if file else {}),
    }


def _existing(root: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if (root / name).is_file()]


def _choose_file(root: Path) -> str | None:
    """Return the list of packages to take, beside what the project itself requires."""
    pips, condas = _existing(root, _PIPS_FILES), _existing(root, _CONDAS_FILES)
    if dependencies.is_python_package(root) and dependencies.find_tool_lock(root):
        return None
    if (root / "pylock.toml").is_file():
        return "pylock.toml"
    if condas and (not pips or _includes(root / condas[0], pips[0])):
        return condas[0]
    return pips[0] if pips else None


def _includes(file: Path, name: str) -> bool:
    pattern = rf"^[^#\n]*(-r|--requirement)[ =]*(file:)?(\./)?{re.escape(name)}"
    return re.search(pattern, read_text(file), re.MULTILINE) is not None


def _ask(root: Path, python: str, may_fail: bool, say: Say) -> DeclaredDependencies | None:
    if not dependencies.is_python_package(root):
        return None
    try:
        with work_folder("locks") as folder:
            return read_declared_dependencies(root, python, (), UvRunner(folder))
    except BuildBackendFailed as error:
        if not (may_fail and error.is_projects):
            raise
        # The list does not install the project, so its own tool never runs the backend either.
        say(f"only the list of packages is taken, not the project's own: {error.cause}")
        return None


def _unused_files(root: Path, file: str | None, declared: DeclaredDependencies | None) -> list[str]:
    used = {file, *map(str, declared.files_read if declared else ())}
    names = [name for name in _existing(root, (*_PIPS_FILES, *_CONDAS_FILES)) if name not in used]
    return [name for name in names if not (file and _includes(root / file, name))]


def _explain_no_list(root: Path, say: Say) -> None:
    if get_nested(dependencies.read_pyproject(root), "tool", "uv", "workspace"):
        members = list_briefly(sorted(dependencies.uv_workspace_members(root)))
        raise EzpzError(
            f"this uv workspace has no [project]; run `ezpz init` in a member ({members})"
        )
    if unread := sorted({file for pattern in _OTHER_FILES for file in root.glob(pattern)}):
        names = ", ".join(str(file.relative_to(root)) for file in unread[:8])
        raise EzpzError(
            f"ezpz cannot choose a list of packages among {names}; name a requirements file or "
            "a conda file with --requirements"
        )
    say("found no list of packages here; `ezpz add PACKAGE` adds one")


def _say_what_is_optional(
    root: Path, declared: DeclaredDependencies, needs: ListedDependencies, say: Say
) -> None:
    tool, lock = dependencies.detect_packaging_tool(root), dependencies.find_tool_lock(root)
    others = {name for names in dependencies.TOOL_LOCK_FILES.values() for name in names}
    if lock and (unused := _existing(root, sorted(others - {lock.name}))):
        say(f"the pins are those of {lock.name}, not of {', '.join(unused)}")
    if tool == "pdm" and lock:
        return  # Its lock says which extras and groups are installed.
    taken = {extra for extras in needs.own_mentions for extra in extras}
    optional = {
        "extras": [name for name in declared.extras if name not in taken],
        "groups": [name for name in declared.groups if name not in declared.default_groups],
    }
    for key, names in optional.items():
        if names:
            say(
                f"the {key} {', '.join(names)} are left out, as by {tool}; "
                f"`{key}` in ezpz.toml adds them"
            )


def _choose_python(
    root: Path, condas: str | None, declared: DeclaredDependencies | None, default: str, say: Say
) -> str:
    wishes = {"the conda file": condas}
    if (file := root / ".python-version").is_file():
        version = re.search(r"^[^#\n]*?(\d\.\d{1,3})", read_text(file), re.MULTILINE)
        wishes = {file.name: version and f"=={version[1]}.*", **wishes}
    allowed = [one for one in (default, *SUPPORTED_PYTHONS) if declared and one in declared.pythons]
    allowed = allowed or [default, *SUPPORTED_PYTHONS]
    for source, versions in wishes.items():
        if versions:
            if suitable := [one for one in allowed if one in supported_pythons_in(versions)]:
                return suitable[0]
            why = (
                "the project allows none such"
                if supported_pythons_in(versions)
                else "ezpz needs 3.11"
            )
            say(f"{source} asks for Python {versions}, which is passed over, as {why}")
    return allowed[0]
