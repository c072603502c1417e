"""The command `ezpz smoke`."""

import os
from typing import Annotated

import typer
from typer import Option

from ezpz.cli import options
from ezpz.cli.launch import LaunchCommand, command_to_launch
from ezpz.common.arguments import means_project_image
from ezpz.common.errors import UsageError
from ezpz.engines.building import build_cpu_image
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions
from ezpz.launch.run import run_launch

HELP = """Try a script on this machine's CPU, in a container, as a test for CI.

It builds the image first, from ezpz.toml if there is one. Trackers stay offline. The exit status is
that of the first rank to fail, or 124 after the time limit."""
EXAMPLE = "Example: ezpz smoke --time-limit 120 -- python3 train.py --steps 5"

_OFFLINE = {
    "EZPZ_SMOKE": "1",
    "WANDB_MODE": "offline",
    "WANDB_API_KEY": "",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_TRACKING_URI": "file:mlruns",
    "MLFLOW_RUN_ID": "",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def smoke(
    ctx: typer.Context,
    time_limit: Annotated[
        float,
        Option(min=1, max=604800, metavar="S", help="Seconds for the ranks, without the build."),
    ] = 600,
    ranks: Annotated[int, Option("-n", "-np", "--np", min=1, metavar="N", help="Ranks.")] = 2,
    image: Annotated[
        str | None, Option(metavar="REF", help="Use this image, and build none.")
    ] = None,
    base: options.Base = None,
    engine: options.Engine = None,
    exports: options.Exports = None,
    bind: options.Binds = None,
    log_dir: options.LogDir = None,
    independent: options.Independent = False,
    once_per_node: options.OncePerNode = None,
) -> None:
    """Run `ezpz smoke` with the parsed options."""
    if ctx.obj.launcher:
        raise UsageError(f"unknown option {ctx.obj.launcher[0]}; see `ezpz smoke --help`")
    command = command_to_launch(ctx.obj, in_image=True)
    request = LaunchRequest(
        command,
        exports=_OFFLINE | options.parse_exported_variables(exports),
        binds=bind or [],
        gpu="none",
        counts=RankCounts(ranks),
        image=build_cpu_image(base, engine) if not image or means_project_image(image) else image,
        engine=engine,
        ignores_job=True,
        once_per_node=once_per_node,
        independent=independent,
    )
    run_options = RunOptions(time_limit=time_limit, log_dir=log_dir)
    raise typer.Exit(run_launch(request, run_options, os.environ).status)


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz smoke` to the Typer app."""
    app.command(cls=LaunchCommand, help=HELP, epilog=EXAMPLE)(smoke)
