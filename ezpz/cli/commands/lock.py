"""`ezpz lock`."""

from typing import Annotated

import typer
from typer import Option

from ezpz.cli.options import Site
from ezpz.cli.site_tools import sites_torch, use_site, use_sites_proxy


def lock(
    upgrade: Annotated[
        bool, Option("--upgrade", help="Take the project's packages at their newest versions.")
    ] = False,
    site: Site = None,
) -> None:
    """Resolve ezpz.toml into ezpz.lock, with exact versions and hashes."""
    from ezpz.images.lock import make_lock
    from ezpz.images.project import find_project

    project = find_project()
    use_site(site)
    use_sites_proxy()
    if make_lock(project, upgrade, first_torch=sites_torch):
        print(f"Wrote {project.lock}; `ezpz image build` builds {project.name}:{project.vendor}.")
    else:
        print(f"{project.lock} is up to date.")


def add_to(app: typer.Typer) -> None:
    app.command(epilog="Example: ezpz lock && ezpz image build")(lock)
