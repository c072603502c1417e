"""Asks a project's build backend for its metadata. That runs the project's code, as pip would."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.images.pins import URL_USER
from ezpz.images.uv_process import Uv, UvFailed

# A .pth file, so that it runs in each Python of the backend's environment.
_WATCHER = (
    "import os, sys; sys.addaudithook(lambda event, args, os=os, "
    "log=os.open({log!r}, os.O_WRONLY | os.O_APPEND): event == 'open' "
    "and isinstance(args[0], (str, bytes, os.PathLike)) "
    "and os.write(log, os.fsencode(os.path.abspath(args[0])) + b'\\0'))\n"
)


class BackendFailed(EzpzError):
    def __init__(self, cause: str, is_projects: bool = False) -> None:
        self.cause = cause
        self.is_projects = is_projects
        """Whether the project's own code failed, and not the network or this machine."""
        super().__init__(
            f"cannot tell what the project requires, as {cause}; mend that, or list its "
            "requirements under packages in ezpz.toml, in place of `pyproject = true` or `-e .`"
        )


class Metadata(NamedTuple):
    name: str
    version: str
    entry_points: dict[str, dict[str, str]]
    requires: list[str]
    extras: Sequence[str] = ()
    python: str = ""
    """The versions that it allows."""
    files_read: Sequence[Path] = ()
    """Those of the project's that the backend opened."""


def make_environment(uv: Uv, python: str | None, packages: Sequence[str]) -> Path:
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


def _install(uv: Uv, python: Path, packages: Sequence[str]) -> None:
    if packages:
        uv.run(["pip", "install", f"--python={python}", "--link-mode=copy", "--", *packages])


def ask_backend(root: Path, uv: Uv, python: str | None = None) -> Metadata:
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
        program = make_environment(
            uv, python, sorted(build.ProjectBuilder(root).build_system_requires)
        )
        (log := program.parents[1] / "opened").touch()
        for packages in program.parents[1].glob("lib/*/site-packages"):
            (packages / "ezpz-watcher.pth").write_text(_WATCHER.format(log=str(log)))
        builder = build.ProjectBuilder(root, str(program), run_hook)
        with warnings.catch_warnings(action="ignore"):  # They are for the project's authors.
            _install(uv, program, sorted(builder.get_requires_for_build("wheel")))
            found = PathDistribution(Path(builder.metadata_path(program.parents[1] / "metadata")))
    except UvFailed as error:
        raise BackendFailed(f"its build backend cannot be installed ({error.cause})") from None
    except (build.BuildException, build.BuildBackendException) as error:
        output = getattr(getattr(error, "exception", error), "output", None) or b""
        last = (output.decode(errors="replace").strip().splitlines() or [error])[-1]
        cause = f"its build backend failed ({URL_USER.sub('', str(last))})"
        raise BackendFailed(cause, is_projects=bool(output)) from None
    points: dict[str, dict[str, str]] = {}
    for point in found.entry_points:
        points.setdefault(point.group, {})[point.name] = point.value
    opened = {Path(os.fsdecode(name)) for name in log.read_bytes().split(b"\0")}
    top = root.resolve()
    return Metadata(
        found.name,
        found.version,
        points,
        found.requires or [],
        found.metadata.get_all("Provides-Extra") or [],
        (found.metadata.get_all("Requires-Python") or [""])[0],
        sorted(one.relative_to(top) for one in opened if top in one.parents and one.is_file()),
    )
