"""The commands `ezpz site list` and `ezpz site show`."""

import dataclasses
import os
from typing import Annotated

import typer
from typer import Argument

from ezpz.cli.options import CommandGroup, Json
from ezpz.cluster.allocation import hosts_only_allocation
from ezpz.cluster.sites import all_sites, choose_site, user_sites_folder
from ezpz.cluster.sites.schema import Site
from ezpz.cluster.sites.to_toml import redact_site_data, site_to_toml
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_json, print_result

app = typer.Typer(
    help="Show the clusters that ezpz knows.",
    epilog="Example: ezpz site list",
    cls=CommandGroup,
    no_args_is_help=True,
)


def _site_here(name: str | None = None) -> Site | None:
    return choose_site(name, hosts_only_allocation(os.environ).hosts[0], os.environ)


@app.command("list", epilog="Example: ezpz site list --json")
def list_sites(as_json: Json = False) -> None:
    """List the known sites. A star marks the one that this machine is in."""
    here = _site_here()
    rows = [
        {
            "site": site.key,
            "is_here": bool(here and here.key == site.key),
            "scheduler": site.scheduler.name,
            "launcher": site.launch.launcher,
            "engine": site.container.engine,
            "gpus": f"{site.gpus.per_node} {site.gpus.vendor}" if site.gpus.per_node else "",
            "fabric": site.fabric.name,
        }
        for site in all_sites(os.environ)
    ]
    if as_json:
        print_json(rows)
        return
    columns = [name for name in rows[0] if name != "is_here"]
    print_result("  " + "".join(f"{name.upper():<12}" for name in columns).rstrip())
    for row in rows:
        cells = "".join(f"{row[name] or '-':<11} " for name in columns)
        print_result(("* " if row["is_here"] else "  ") + cells.rstrip())
    print_result(f"Add or extend one with NAME.toml in {user_sites_folder(os.environ)}")


@app.command(epilog="Example: ezpz site show aurora")
def show(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A name or a .toml file. Default: this site.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a site's settings as TOML, each with its source and whether anyone has run it."""
    if not (site := _site_here(name)):
        raise EzpzError("this machine is no known site; name one from `ezpz site list`")
    if as_json:
        print_json(redact_site_data(dataclasses.asdict(site)))
        return
    print_result("".join(f"# From {file}\n" for file in site.files) + site_to_toml(site))


def register_commands(root: typer.Typer) -> None:
    """Register `ezpz site` with the CLI."""
    root.add_typer(app, name="site")
