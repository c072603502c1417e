"""Which tool a project belongs to, and what its `pyproject.toml` states outright.

Every launch reads this, also from someone else's archive, so nothing here runs a program.
"""

import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, locate_in_file, read_text, read_toml
from ezpz.images.project.needs import checked

FILE = "pyproject.toml"
SETUP_FILES = ("setup.py", "setup.cfg")
LOCK_FILES = {
    "uv": ("uv.lock", "pylock.toml"),
    "poetry": ("poetry.lock", "pylock.toml"),
    "pdm": ("pdm.lock", "pylock.toml"),
    "pip": ("pylock.toml",),
}


def read_pyproject(root: Path) -> dict[str, Any]:
    return read_toml(root / FILE) if (root / FILE).is_file() else {}


def table(data: Any, *keys: str) -> dict[str, Any]:
    """Return a nested table of pyproject.toml, which is empty if there is none."""
    found = get_nested(data, *keys)
    if not isinstance(found, dict | None):
        raise EzpzError(f"{FILE}: {'.'.join(keys)} is no table; write it as [{'.'.join(keys)}]")
    return found or {}


def items(data: Any, *keys: str) -> list[Any]:
    """Return a nested list of pyproject.toml, which is empty if there is none."""
    found = get_nested(data, *keys)
    if not isinstance(found, list | None):
        raise EzpzError(f'{FILE}: {".".join(keys)} is no list; write it as ["a", "b"]')
    return found or []


def is_package(root: Path) -> bool:
    """Whether a tool can say what the project itself requires."""
    data = read_pyproject(root)
    signs = {"setup.py": r"\b(setuptools|distutils|skbuild)\b", "setup.cfg": r"(?m)^\[options\]"}
    return (
        "project" in data
        or any(get_nested(data, "tool", *keys) for keys in (["poetry"], ["flit", "metadata"]))
        or any(
            (root / name).is_file() and re.search(sign, read_text(root / name, errors="replace"))
            for name, sign in signs.items()
        )
    )


def is_static(data: Mapping[str, Any]) -> bool:
    """Whether `[project]` has all the requirements. A build backend may then not add to them."""
    dynamic = items(data, "project", "dynamic")
    return "project" in data and not {"dependencies", "optional-dependencies"} & {*dynamic}


def tool_of(root: Path) -> str:
    """Return uv, poetry, pdm or pip. A lock file decides, and else a table of settings."""
    data = read_pyproject(root)
    if "project" not in data:
        return "poetry" if get_nested(data, "tool", "poetry") else "pip"
    if workspace_of(root):
        return "uv"
    for tool in ("uv", "poetry", "pdm"):
        if (root / LOCK_FILES[tool][0]).is_file():
            return tool
    if table(data, "tool", "poetry").keys() & {"dependencies", "group", "source", "package-mode"}:
        return "poetry"
    backend = str(get_nested(data, "build-system", "build-backend"))
    if (
        get_nested(data, "tool", "uv") is not None
        or (root / "uv.toml").is_file()
        or backend == "uv_build"
    ):
        return "uv"
    if table(data, "tool", "pdm").keys() - {"build", "version"} or _has_pdms_pylock(root):
        return "pdm"
    return "poetry" if backend.startswith("poetry.") else "pip"


def _has_pdms_pylock(root: Path) -> bool:
    file = root / "pylock.toml"
    return file.is_file() and bool(re.search(r"""(?m)^created-by *= *["']pdm""", read_text(file)))


def own_lock(root: Path) -> Path | None:
    top = workspace_of(root) or root
    files = (top / name for name in LOCK_FILES[tool_of(root)])
    return next((file for file in files if file.is_file()), None)


def own_name(root: Path) -> str | None:
    data = read_pyproject(root)
    name = get_nested(data, "project", "name") or get_nested(data, "tool", "poetry", "name")
    return canonicalize_name(str(name)) if name else None


def workspace_of(root: Path) -> Path | None:
    """Return the top of the uv workspace that `root` is a member of."""
    readable = (folder for folder in root.parents if os.access(folder / FILE, os.R_OK))
    return next((folder for folder in readable if root in _member_folders(folder)), None)


def members_of(top: Path) -> set[str]:
    """Return the names of a uv workspace's packages."""
    return {name for folder in (top, *_member_folders(top)) if (name := own_name(folder))}


def _member_folders(top: Path) -> set[Path]:
    workspace = table(read_pyproject(top), "tool", "uv", "workspace")
    members, excluded = (
        {
            Path(os.path.normpath(top / found))
            for pattern in items(workspace, key)
            for found in glob.glob(str(pattern), root_dir=top, recursive=True)  # noqa: PTH207
        }
        for key in ("members", "exclude")
    )
    return members - excluded


def requirement_lines(root: Path, lines: Any, key: str) -> list[str]:
    """Return a list of requirements from pyproject.toml, or say where it is wrong."""
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        place = locate_in_file(root / FILE, key)
        raise EzpzError(f'{place}: that is no list of texts; write ["a", "b>=1"]')
    found = []
    for line in lines:
        # PDM's and Hatch's names for the project's folder, and PDM's editable packages.
        plain = re.sub(r"file:///\$\{PROJECT_ROOT\}|\{root:uri\}", root.as_uri(), line)
        try:
            found.append(checked(plain.removeprefix("-e ").strip(), FILE))
        except EzpzError:
            checked(plain, locate_in_file(root / FILE, line))
    return found


def inputs(root: Path) -> str:
    """Return all that the project's tool reads its requirements from, but for its lock."""
    data, top = read_pyproject(root), workspace_of(root) or root
    project, poetry = table(data, "project"), table(data, "tool", "poetry")
    keys = ("name", "dependencies", "optional-dependencies", "dynamic", "requires-python")
    found: list[object] = [
        {key: project.get(key) for key in keys},
        {key: value for key, value in poetry.items() if key != "version"},
        data.get("dependency-groups"),
        *(
            get_nested(data, "tool", "pdm", key)
            for key in ("dev-dependencies", "source", "resolution")
        ),
        *(get_nested(one, "tool", "uv") for one in (data, read_pyproject(top))),
        read_toml(top / "uv.toml") if (top / "uv.toml").is_file() else None,
    ]
    if not is_static(data):
        backends = ("setuptools", "hatch", "flit", "pdm")
        found += [data.get("build-system"), *(get_nested(data, "tool", name) for name in backends)]
        found += [setup_files(root)]
    return json.dumps(found, default=str, sort_keys=True)


def setup_files(root: Path) -> list[str]:
    """Return their texts, which may be in any encoding."""
    files = (root / name for name in SETUP_FILES)
    return [read_text(file, errors="replace") for file in files if file.is_file()]
