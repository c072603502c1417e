"""Locks projects quickly: ezpz's commands in this process, and a package index on this disk."""

import contextlib
import io
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import typer
from wheels import make_wheel

from ezpz.cli import image, project
from ezpz.common.errors import EzpzError
from ezpz.images.recipe import ENVS_DIR
from ezpz.store import sha256_of

RUNTIME = [
    *(line.partition("<")[0] for line in (ENVS_DIR / "runtime.in").read_text().splitlines()[1:]),
    *("filelock", "jinja2", "setuptools", "sympy", "typing-extensions", "networkx", "fsspec"),
]


def ezpz(*arguments, env=None):
    """Run `init`, `add`, `lock` or `image` in this process, and return what it printed."""
    app, out, err = typer.Typer(), io.StringIO(), io.StringIO()
    project.register_commands(app)
    image.register_commands(app)
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in (env or {}).items()}),
        # The signals are pytest's.
        mock.patch("ezpz.engines.building.raise_on_termination_signals"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        assert not app(list(arguments), standalone_mode=False)
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def refusal(*arguments, status=1, env=None):
    """Return the one line, with a cause and a remedy, with which such a command refuses."""
    with pytest.raises(EzpzError) as refused:
        ezpz(*arguments, env=env)
    (line,) = str(refused.value).splitlines()
    assert "; " in line and refused.value.exit_status == status, line
    return line


def publish(index, name, version, requires=(), code=""):
    """Add a wheel to an index beside the project's folder."""
    folder = Path("..", index, name)
    wheel = make_wheel(folder, name.replace("-", "_"), version, requires, code or f"# {index}")
    list_files(folder)
    return wheel


def list_files(folder):
    files = [file for file in folder.iterdir() if file.suffix != ".html"]
    links = (f'<a href="{one.name}#sha256={sha256_of(one)}">{one.name}</a>' for one in files)
    (folder / "index.html").write_text("\n".join(links))


def url(index):
    return Path("..", index).resolve().as_uri()


def use_local_index(monkeypatch):
    """Move into a new folder, beside a stand-in for PyPI with the runtime's packages, empty."""
    for folder in ("work", "vendors", ".config/uv"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir("work")
    for name in RUNTIME:
        publish("public", name, "0.1" if name == "typer" else "50")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    os.environ.update(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=url("public"))
    os.environ.update(UV_CACHE_DIR=str(Path("../cache").resolve()), UV_HTTP_RETRIES="0")
    os.environ["EZPZ_TORCH_INDEX"] = url("vendors")
    Path("../.config/uv/uv.toml").write_text(f'index-url = "{url("public")}"')
    # With no files, pip's configuration is just its variables, and asking pip is slow.
    monkeypatch.setattr("ezpz.images.download._ask_pip_for_config", _pip_variables)


def _pip_variables(env):
    return {k[4:].lower().replace("_", "-"): value for k, value in env if k.startswith("PIP_")}
