"""`ezpz doctor`."""

import itertools
import json
from typing import Annotated

import typer
from typer import Option

from ezpz.cli import options
from ezpz.common.arguments import is_project_image
from ezpz.launch.request import LaunchRequest

EXAMPLE = "Example: ezpz doctor --image ezpz --nodes"


def doctor(
    image: options.Image = None,
    nodes: Annotated[
        bool, Option("--nodes", help="Try the fabric's recipes, and compare all nodes.")
    ] = False,
    hostfile: options.Hostfile = None,
    site: options.Site = None,
    launcher: options.Launcher = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
    as_json: options.Json = False,
) -> None:
    """Check what a job needs here, and say how to mend what is missing. Fails only on an error."""
    from ezpz.cli.building import ensure_project_image
    from ezpz.doctor.launch_checks import SITE_FILE, check_by_launching
    from ezpz.doctor.machine_checks import check_machine

    if is_project_image(image):
        image = ensure_project_image(engine, site)
    request = LaunchRequest(
        gpu=gpu, image=image, hostfile=hostfile, launcher=launcher, engine=engine, site=site
    )
    trial = check_by_launching(request, on_nodes=nodes) if image or nodes else iter(())
    checks, site_file = [], None
    for check in itertools.chain(check_machine(request), trial):
        checks.append(check)
        if check.name == SITE_FILE:
            site_file = check.message
        elif not as_json:
            print(f"{check.status:<8}{check.name:<11}{check.message}", flush=True)
            if check.remedy:
                print(f"{'':<19}-> {check.remedy}", flush=True)
    if as_json:
        print(json.dumps([check._asdict() for check in checks], indent=2))
    elif site_file:
        print(f"\n{site_file}")
    raise typer.Exit(int(any(check.status == "error" for check in checks)))


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(doctor)
