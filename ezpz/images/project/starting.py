"""Writes a first `ezpz.toml` from the files that a project already has."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ezpz.errors import EzpzError
from ezpz.images.project import pyproject
from ezpz.images.project.reading import find_own_lock, image_name, read_needs
from ezpz.images.recipe import load_recipe
from ezpz.text import dig, line_of, read_text

_PIPS_FILES = ("requirements.txt", "requirements/base.txt", "requirements.in")
_CONDAS_FILES = ("environment.yml", "environment.yaml", "env.yml", "env.yaml", "conda.yaml")
_OTHER_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "requirements/*")
_PYTHONS = ("3.11", "3.12", "3.13", "3.14")

Say = Callable[[str], None]


def render(settings: dict[str, Any]) -> str:
    first = ("name", "vendor", "python", "torch")
    return tomlkit.dumps({key: settings[key] for key in first} | settings)


def draft(root: Path, vendor: str, say: Say) -> dict[str, Any]:
    """Return the settings, but for torch."""
    sources = _choose_sources(root, say)
    default = load_recipe(vendor).python
    conda_file = next((name for name in _CONDAS_FILES if (root / name).is_file()), None)
    condas = read_needs(root, {"requirements": conda_file or []}, default)
    own_name = dig(pyproject.read_pyproject(root), "project", "name")
    name = image_name(str(own_name or (condas.name != "base" and condas.name) or root.name))
    return {
        "name": "ezpz-project" if name == "ezpz" else name,
        "vendor": vendor,
        "python": _choose_python(root, condas.python, default, say),
        **sources,
    }


def _choose_sources(root: Path, say: Say) -> dict[str, Any]:
    pips, condas = (
        [n for n in names if (root / n).is_file()] for names in (_PIPS_FILES, _CONDAS_FILES)
    )
    data = pyproject.read_pyproject(root)
    has_list = pyproject.lists_dependencies(root)
    has_own_lock = find_own_lock(root) is not None
    has_pylock = (root / "pylock.toml").is_file()
    if has_list and has_own_lock:
        files = []
    elif has_pylock:
        files = ["pylock.toml"]
    elif condas and (not pips or pips[0] in read_text(root / condas[0])):
        files, pips = condas[:1], []
    else:
        files = pips[:1]
    if not files and not has_list:
        if dig(data, "tool", "poetry", "dependencies"):
            raise EzpzError(
                f"{line_of(root / pyproject.FILE, 'tool.poetry.dependencies')}: only Poetry reads "
                "this table; run `poetry export -o requirements.txt` first"
            )
        if dig(data, "tool", "uv", "workspace"):
            raise EzpzError("this uv workspace has no [project]; run `ezpz init` in a member")
        unread = [file for pattern in _OTHER_FILES for file in sorted(root.glob(pattern))]
        if names := ", ".join(str(file.relative_to(root)) for file in unread):
            say(
                f"no packages are read from {names}; set `requirements` in ezpz.toml, or `ezpz add`"
            )
        else:
            say("found no list of packages here; `ezpz add PACKAGE` adds one")
    groups = dig(data, "tool", "uv", "default-groups") or ()
    if groups := ["all"] if groups == "all" else [str(name) for name in groups if name != "dev"]:
        say(f"uv's groups ({', '.join(groups)}) are not taken; `ezpz add PACKAGE` adds from them")
    if unused := [name for name in (*pips, *condas) if name not in files]:
        say(f"{', '.join(unused)} is not used; `requirements` in ezpz.toml would add it")
    sources: dict[str, Any] = {"pyproject": True} if has_list else {}
    return sources | ({"requirements": files[0]} if files else {})


def _choose_python(root: Path, condas: str | None, default: str, say: Say) -> str:
    wishes = {"the conda file": condas}
    if (file := root / ".python-version").is_file():
        version = re.search(r"^[^#\n]*?(\d\.\d+)", read_text(file), re.MULTILINE)
        wishes = {file.name: version and f"=={version[1]}.*", **wishes}
    data = pyproject.read_pyproject(root)
    poetrys = re.search(r"\d\.\d+", str(dig(data, "tool", "poetry", "dependencies", "python")))
    wishes[pyproject.FILE] = dig(data, "project", "requires-python") or (
        poetrys and f">={poetrys[0]}"
    )
    for source, versions in wishes.items():
        if not versions:
            continue
        try:
            allowed = SpecifierSet(str(versions))
        except InvalidSpecifier:
            place = line_of(root / pyproject.FILE, "requires-python")
            raise EzpzError(f'{place}: {versions} is no range; write ">=3.11"') from None
        for python in (default, *_PYTHONS):
            if any(f"{python}.{patch}" in allowed for patch in range(40)):
                return python
        say(f"{source} asks for Python {versions}, which is passed over, as ezpz needs 3.11")
    return default
