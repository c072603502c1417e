"""The command `ezpz doctor`."""

import itertools
import os
from typing import Annotated

import typer
from typer import Option

from ezpz.cli import options
from ezpz.common.arguments import means_project_image
from ezpz.common.output import print_json, print_result
from ezpz.launch.request import LaunchRequest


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
    from ezpz.doctor.launch_checks import SITE_FILE, check_with_test_launch
    from ezpz.doctor.machine_checks import check_machine
    from ezpz.engines.building import ensure_project_image

    if means_project_image(image):
        image = ensure_project_image(engine, site)
    request = LaunchRequest(
        gpu=gpu, image=image, hostfile=hostfile, launcher=launcher, engine=engine, site=site
    )
    trial = check_with_test_launch(request, nodes, os.environ) if image or nodes else ()
    checks, site_file = [], None
    for check in itertools.chain(check_machine(request, os.environ), trial):
        checks.append(check)
        if check.name == SITE_FILE:
            site_file = check.message
        elif not as_json:
            print_result(f"{check.status:<8}{check.name:<11}{check.message}")
            if check.remedy:
                print_result(f"{'':<19}-> {check.remedy}")
    if as_json:
        print_json([check._asdict() for check in checks])
    elif site_file:
        print_result(f"\n{site_file}")
    raise typer.Exit(int(any(check.status == "error" for check in checks)))


def register_commands(app: typer.Typer) -> None:
    """Register `ezpz doctor` with the CLI."""
    app.command(epilog="Example: ezpz doctor --image ezpz --nodes")(doctor)
