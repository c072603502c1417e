"""`ezpz smoke`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ezpz.cli import options
from ezpz.cli.building import build_image, warn
from ezpz.cli.launch import LaunchCommand, command_to_launch
from ezpz.common.arguments import is_project_image
from ezpz.common.errors import UsageError
from ezpz.launch.prepare import prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions
from ezpz.launch.run import run_job
from ezpz.project.code import find_project_root
from ezpz.store import Store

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
) -> None:
    if ctx.obj.launcher:
        raise UsageError(f"unknown option {ctx.obj.launcher[0]}; see `ezpz smoke --help`")
    command = command_to_launch(ctx.obj, in_image=True)
    request = LaunchRequest(
        command,
        exports=_OFFLINE | options.parse_exports(exports),
        binds=bind or [],
        gpu="none",
        counts=RankCounts(ranks),
        image=_build(base, engine) if not image or is_project_image(image) else image,
        engine=engine,
        ignores_job=True,
    )
    prepared = prepare_launch(request)
    run_options = RunOptions(time_limit=time_limit, log_dir=log_dir)
    raise typer.Exit(run_job(prepared, prepared.plan(), run_options))


def _build(base: str | None, engine: str | None) -> str:
    from ezpz.images.build import BuildRequest
    from ezpz.project.config import find_project
    from ezpz.project.locking import lock_project_for_cpu

    if not find_project_root(Path.cwd()):
        return build_image(BuildRequest("cpu", base=base, keeps_base=True), engine)[0].name
    project = find_project()
    # Each user's own, since a lock is written like any file of a project.
    (store := Store()).make_folder(locks := store.cache / f"locks-{os.getuid()}")
    twin = lock_project_for_cpu(project, locks)
    if len(twin.compile) < len(project.compile):
        warn(
            f"the CPU image leaves out {', '.join(project.compile)}, compiled for {project.vendor}"
        )
    return build_image(BuildRequest(twin, base=base, keeps_base=True), engine)[0].name


def add_to(app: typer.Typer) -> None:
    app.command(cls=LaunchCommand, help=HELP, epilog=EXAMPLE)(smoke)
