"""`ezpz init`, `ezpz add` and `ezpz lock`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.building import lock_project, say
from ezpz.cli.options import Site, use_site
from ezpz.common.errors import EzpzError, UsageError, did_you_mean
from ezpz.common.files import atomic_write
from ezpz.engines.site_tools import default_gpu_vendor, use_site_proxy
from ezpz.images.recipe import URL_CREDENTIALS, known_vendors
from ezpz.project.code import PROJECT_FILE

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
    import tomlkit

    from ezpz.project.config import find_project, project_from_config
    from ezpz.project.init import draft_config
    from ezpz.project.lock import locked_recipe, read_lock

    if vendor and vendor not in known_vendors():
        raise UsageError(f"unknown --vendor {vendor}; {did_you_mean(vendor, known_vendors())}")
    root = Path.cwd()
    if os.path.lexists(root / PROJECT_FILE):
        if vendor and vendor != (project := find_project()).vendor:
            raise EzpzError(
                f"{PROJECT_FILE} exists, for {project.vendor}; change `vendor` in it instead"
            )
        print(f"{PROJECT_FILE} exists already, and stays as it is. Next: {_NEXT}")
        return
    if os.path.lexists(root / "ezpz.lock"):
        raise EzpzError(
            f"there is an ezpz.lock but no {PROJECT_FILE}; restore that, or remove the lock"
        )
    use_site(site)
    use_site_proxy()
    named = os.path.relpath(requirements, root) if requirements else None
    settings = draft_config(root, vendor or default_gpu_vendor(), say, named)
    project = project_from_config(root, settings)
    with (root / PROJECT_FILE).open("x", encoding="utf-8") as file:
        file.write(tomlkit.dumps(settings))
    try:
        lock_project(project)
    except EzpzError as error:
        raise EzpzError(f"{error}. {PROJECT_FILE} is written, so then run `ezpz lock`") from None
    torch = locked_recipe(project, read_lock(project)).torch
    print(
        f"Wrote {PROJECT_FILE}: the image {project.tag}, with Python {project.python} and torch {torch}."
    )
    print(f"Wrote ezpz.lock. Commit both. Next: {_NEXT}")


def add(
    packages: Annotated[
        list[str], Argument(metavar="PACKAGE...", help="As einops, 'tqdm>=4.60' or ./wheels/x.whl.")
    ],
    site: Site = None,
) -> None:
    """Add packages to ezpz.toml, and lock again. If that fails, nothing changes."""
    import tomlkit

    from ezpz.common.text import read_text
    from ezpz.project.config import find_project, project_from_config
    from ezpz.project.dependencies import (
        as_path_requirement,
        check_requirement,
        is_path_requirement,
        requirement_name,
    )

    root = find_project().root
    document = tomlkit.parse(read_text(root / PROJECT_FILE))
    listed = document.setdefault("packages", tomlkit.array())
    for line in packages:
        line = (
            as_path_requirement(os.path.relpath(line, root))
            if is_path_requirement(line)
            else check_requirement(line, "PACKAGE")
        )
        if URL_CREDENTIALS.search(line):
            raise EzpzError("that URL holds a password or token; keep it in ~/.netrc instead")
        if requirement_name(line) == "ezpz":
            raise EzpzError("every image has the ezpz that built it; leave it out")
        alike = [
            n
            for n, old in enumerate(listed)
            if old == line or requirement_name(old) == requirement_name(line) != ""
        ]
        if alike:
            listed[alike[0]] = line
        else:
            listed.append(line)
    use_site(site)
    with atomic_write((root / PROJECT_FILE).resolve()) as partial:
        partial.write_text(document.as_string(), encoding="utf-8")
        shutil.copymode(root / PROJECT_FILE, partial)
        lock_project(project_from_config(root, document.unwrap()))
    print(f"Added {', '.join(packages)}; `--image .` builds the image with that.")


def lock(
    upgrade: Annotated[
        bool, Option("--upgrade", help="Take the project's packages at their newest versions.")
    ] = False,
    site: Site = None,
) -> None:
    """Resolve ezpz.toml into ezpz.lock, with exact versions and hashes."""
    from ezpz.project.config import find_project

    project = find_project()
    use_site(site)
    if lock_project(project, upgrade):
        print(f"Wrote {project.lock}; `ezpz image build` builds {project.tag}.")
    else:
        print(f"{project.lock} is up to date.")


def add_to(app: typer.Typer) -> None:
    app.command(epilog=f"Example: ezpz init && {_NEXT}")(init)
    app.command(epilog="Example: ezpz add einops")(add)
    app.command(epilog="Example: ezpz lock && ezpz image build")(lock)
