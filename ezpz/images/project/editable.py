"""The project's own metadata and commands, which an editable install has beside its live code."""

import configparser
import json
from collections.abc import Callable
from pathlib import Path

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.text import get_nested
from ezpz.images.project.backend import BackendFailed, Metadata, ask_backend
from ezpz.images.project.pyproject import is_package, read_pyproject, setup_files, table
from ezpz.images.uv_process import Uv

_GROUPS = {"scripts": "console_scripts", "gui-scripts": "gui_scripts"}
_SCRIPT = """#!/venv/bin/python3
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint("", {target!r}, "").load()())
"""


def inputs(root: Path) -> str:
    """Return what the metadata is made from."""
    data = read_pyproject(root)
    tools = [get_nested(data, "tool", name) for name in ("poetry", "flit", "setuptools", "hatch")]
    return json.dumps([data.get("project"), tools, setup_files(root)], default=str)


def describe(root: Path, warn: Callable[[str], None]) -> Metadata | None:
    data = read_pyproject(root)
    project, poetry = table(data, "project"), table(data, "tool", "poetry")
    if not is_package(root) or poetry.get("package-mode") is False:
        return None
    points = {group: project[key] for key, group in _GROUPS.items() if key in project}
    points |= project.get("entry-points", {})
    own = Metadata(
        project.get("name", ""), project.get("version", ""), points, project.get("dependencies", [])
    )
    is_dynamic = bool({*_GROUPS, "entry-points", "dependencies"} & {*project.get("dynamic", ())})
    if own.name and own.version and not is_dynamic and not poetry.keys() & {"scripts", "plugins"}:
        return own
    if "project" in data and not own.name:
        return None
    try:
        with work_folder("locks") as folder:
            built = ask_backend(root, Uv(folder))
    except BackendFailed as error:
        warn(f"the project's version and commands may be missing, as {error.cause}")
        return own._replace(version=own.version or "0+unknown") if own.name else None
    return built._replace(entry_points=built.entry_points | points)


def install(own: Metadata, env: Path) -> None:
    name = canonicalize_name(own.name).replace("-", "_")
    commands = {
        k: v for group in _GROUPS.values() for k, v in own.entry_points.get(group, {}).items()
    }
    if odd := [
        text for text in (name, str(own.version), *commands) if "/" in text or not text.strip(".")
    ]:
        raise EzpzError(f"the project's metadata has {odd[0]!r}, which is no name; correct it")
    (info := env / f"{name}-{own.version}.dist-info").mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {own.name}", f"Version: {own.version}"]
    lines += [f"Requires-Dist: {line}" for line in own.requires]
    (info / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    points = configparser.ConfigParser(delimiters="=", interpolation=None)
    points.optionxform = str  # type: ignore[assignment,method-assign]
    points.read_dict(own.entry_points)
    with (info / "entry_points.txt").open("w", encoding="utf-8") as file:
        points.write(file)
    (env / "bin").mkdir(exist_ok=True)
    for command, target in commands.items():
        (script := env / "bin" / command).write_text(
            _SCRIPT.format(target=target), encoding="utf-8"
        )
        script.chmod(0o755)
