"""`ezpz site`."""

import dataclasses
import json
import os
from typing import Annotated, Any

import typer
from typer import Argument

from ezpz.cli.options import Json
from ezpz.cli.root import Commands
from ezpz.cluster.allocation import find_hosts
from ezpz.cluster.secrecy import hide_variables, hide_words
from ezpz.cluster.sites import all_sites, choose_site, user_folder
from ezpz.cluster.sites.schema import Section, Site
from ezpz.errors import EzpzError

app = typer.Typer(
    help="The machines that ezpz knows.",
    epilog="Example: ezpz site list",
    cls=Commands,
    no_args_is_help=True,
)


def _site_here(name: str | None = None) -> Site | None:
    return choose_site(name, find_hosts(os.environ).hosts[0], os.environ)


@app.command("list", epilog="Example: ezpz site list --json")
def list_sites(as_json: Json = False) -> None:
    """List the sites. A star marks this one."""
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
        print(json.dumps(rows, indent=2))
        return
    columns = [name for name in rows[0] if name != "is_here"]
    print("  " + "".join(f"{name.upper():<12}" for name in columns).rstrip())
    for row in rows:
        cells = "".join(f"{row[name] or '-':<11} " for name in columns)
        print(("* " if row["is_here"] else "  ") + cells.rstrip())
    print(f"Add or extend one with NAME.toml in {user_folder(os.environ)}")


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
    sections = {key: value for key, value in vars(site).items() if isinstance(value, Section)}
    if as_json:
        print(json.dumps(_hidden(dataclasses.asdict(site)), indent=2))
        return
    print(*(f"# From {file}" for file in site.files), sep="\n")
    print(f"name = {_toml(site.name)}\ndepartures = {_toml(site.departures)}")
    headed = [(f"[{key}]", section) for key, section in sections.items()]
    for head, section in headed + [("[[directives]]", entry) for entry in site.directives]:
        defaults = vars(type(section)())
        if own := {k: v for k, v in _hidden(vars(section)).items() if v != defaults[k]}:
            own = {"source": "", "has_run": False} | own
            print(f"\n{head}", *(f"{key} = {_toml(value)}" for key, value in own.items()), sep="\n")


def _hidden(value: Any, key: str = "") -> Any:
    if key == "variables":
        return hide_variables(value, {})
    if isinstance(value, dict):
        return {name: _hidden(item, name) for name, item in value.items()}
    return hide_words([value], {})[0] if key == "url" else value


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    text = json.dumps(value, ensure_ascii=False)
    return json.dumps(value, ensure_ascii=False, indent=2) if len(text) > 80 else text


def add_to(root: typer.Typer) -> None:
    root.add_typer(app, name="site")
