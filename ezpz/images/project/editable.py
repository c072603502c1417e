"""The project's own metadata and commands, which an editable install has beside its live code."""

import configparser
import json
import subprocess
import tempfile
from collections.abc import Callable
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from ezpz.errors import EzpzError
from ezpz.images.project.pyproject import read_pyproject
from ezpz.text import read_text

_SETUP_FILES = ("setup.py", "setup.cfg")
_GROUPS = {"scripts": "console_scripts", "gui-scripts": "gui_scripts"}
_SCRIPT = """#!/venv/bin/python3
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint("", {target!r}, "").load()())
"""


class Own(NamedTuple):
    name: str
    version: str
    entry_points: dict[str, dict[str, str]]
    requires: list[str]


def inputs(root: Path) -> str:
    """Return what the metadata is made from."""
    texts = [read_text(root / name) for name in _SETUP_FILES if (root / name).is_file()]
    return json.dumps([read_pyproject(root).get("project"), texts], default=str)


def describe(root: Path, warn: Callable[[str], None]) -> Own | None:
    table: dict[str, Any] = read_pyproject(root).get("project", {})
    if "name" not in table and not (root / "setup.py").is_file():
        return None
    points = {group: table[key] for key, group in _GROUPS.items() if key in table}
    points |= table.get("entry-points", {})
    own = Own(
        table.get("name", ""), table.get("version", ""), points, table.get("dependencies", [])
    )
    if own.name and own.version and {*_GROUPS, "entry-points"}.isdisjoint(table.get("dynamic", ())):
        return own
    try:
        built = _ask_backend(root)
    except EzpzError as error:
        warn(f"the project's version and commands may be missing, as {error}")
        return own._replace(version=own.version or "0+unknown") if own.name else None
    return built._replace(entry_points=built.entry_points | points)


def _ask_backend(root: Path) -> Own:
    import build
    import pyproject_hooks
    from build.env import DefaultIsolatedEnv

    with tempfile.TemporaryDirectory() as folder, DefaultIsolatedEnv() as env:
        try:
            quiet = pyproject_hooks.quiet_subprocess_runner
            builder = build.ProjectBuilder.from_isolated_env(env, root, quiet)
            env.install(builder.build_system_requires)
            made = builder.prepare("wheel", folder)
        except (
            build.BuildException,
            build.BuildBackendException,
            subprocess.CalledProcessError,
        ) as error:
            output = getattr(getattr(error, "exception", error), "output", None) or b""
            last = (output.decode(errors="replace").strip().splitlines() or [error])[-1]
            raise EzpzError(f"its build backend failed ({last})") from None
        if not made:
            raise EzpzError("its build backend gives no metadata")
        found, points = PathDistribution(Path(made)), dict[str, dict[str, str]]()
        for point in found.entry_points:
            points.setdefault(point.group, {})[point.name] = point.value
        return Own(found.name, found.version, points, found.requires or [])


def install(own: Own, env: Path) -> None:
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
