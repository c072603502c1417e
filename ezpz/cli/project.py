"""`ezpz init`, `ezpz add` and `ezpz lock`: set a project up, and lock its packages."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.options import Site
from ezpz.common.errors import UsageError, did_you_mean
from ezpz.common.output import print_result, say
from ezpz.engines.building import lock_project
from ezpz.engines.site_tools import default_gpu_vendor, set_site_env_var, use_site_proxy
from ezpz.images.recipe import known_vendors

_NEXT = "ezpz launch --image . -- python3 train.py"


def init(
    vendor: Annotated[
        str | None,
        Option(metavar="NAME", help="cpu, cuda, rocm or xpu. Default: this site's or machine's."),
    ] = None,
    requirements: Annotated[
        Path | None,
        Option(metavar="FILE", help="The requirements file or conda file, if not the usual one."),
    ] = None,
    site: Site = None,
) -> None:
    """Write ezpz.toml and its lock, with the packages that the project's own tool installs.

    It knows uv, Poetry, PDM, setup.py, setup.cfg, requirements.txt and environment.yml.
    """
    from ezpz.project.init import create_project, draft_ezpz_toml, has_ezpz_toml
    from ezpz.project.lock import read_lock

    if vendor and vendor not in known_vendors():
        raise UsageError(f"unknown --vendor {vendor}; {did_you_mean(vendor, known_vendors())}")
    root, env = Path.cwd(), os.environ
    if has_ezpz_toml(root, vendor, env):
        print_result(f"ezpz.toml exists already, and stays as it is. Next: {_NEXT}")
        return
    set_site_env_var(site)
    use_site_proxy()
    file = os.path.relpath(requirements, root) if requirements else None
    config = draft_ezpz_toml(root, vendor or default_gpu_vendor(), env, say, file)
    project = create_project(root, config, env, lock_project)
    versions = f"Python {project.python} and torch {read_lock(project).header_value('torch')}"
    print_result(f"Wrote ezpz.toml: the image {project.tag}, with {versions}.")
    print_result(f"Wrote ezpz.lock. Commit both. Next: {_NEXT}")


def add(
    packages: Annotated[
        list[str], Argument(metavar="PACKAGE...", help="As einops, 'tqdm>=4.60' or ./wheels/x.whl.")
    ],
    site: Site = None,
) -> None:
    """Add packages to ezpz.toml, and lock again. If that fails, nothing changes."""
    from ezpz.project.config import find_project
    from ezpz.project.init import add_packages

    set_site_env_var(site)
    add_packages(find_project(os.environ).root, packages, os.environ, lock_project)
    print_result(f"Added {', '.join(packages)}; `--image .` builds the image with that.")


def lock(
    upgrade: Annotated[
        bool, Option("--upgrade", help="Take the project's packages at their newest versions.")
    ] = False,
    site: Site = None,
) -> None:
    """Resolve ezpz.toml into ezpz.lock, with exact versions and hashes."""
    from ezpz.project.config import find_project

    project = find_project(os.environ)
    set_site_env_var(site)
    if lock_project(project, os.environ, upgrade):
        print_result(f"Wrote {project.lock}; `ezpz image build` builds {project.tag}.")
    else:
        print_result(f"{project.lock} is up to date.")


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz init`, `ezpz add` and `ezpz lock` to the CLI."""
    app.command(epilog=f"Example: ezpz init && {_NEXT}")(init)
    app.command(epilog="Example: ezpz add einops")(add)
    app.command(epilog="Example: ezpz lock && ezpz image build")(lock)
