"""`ezpz shell` and `ezpz shell-init`."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.common.arguments import is_project_image
from ezpz.common.output import print_log_line
from ezpz.launch.console import LaunchLog
from ezpz.launch.prepare import prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts

EXAMPLE = "Example: ezpz shell --image ezpz:cpu"
INIT_EXAMPLE = 'Example: eval "$(ezpz shell-init)" && ezpz_setup_env'
# Without the user's rc files, which would activate the host's Python.
_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec /bin/sh"]


def shell(
    command: Annotated[
        list[str] | None, Argument(metavar="[COMMAND...]", help="Default: an interactive shell.")
    ] = None,
    image: options.Image = "ezpz",
    exports: options.Exports = None,
    bind: options.Binds = None,
    no_auto_bind: options.NoAutoBind = False,
    site: options.Site = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
) -> None:
    """Open a shell in an image on this machine, with the files and GPUs that a rank would see."""
    from ezpz.cli.building import ensure_project_image
    from ezpz.launch.shell import run_shell
    from ezpz.launch.staging import try_staging_locally

    request = LaunchRequest(
        command or _SHELL,
        exports=options.parse_exports(exports),
        binds=bind or [],
        auto_bind=not no_auto_bind,
        gpu=gpu,
        counts=RankCounts(1),
        image=ensure_project_image(engine, site) if is_project_image(image) else image or "ezpz",
        engine=engine,
        site=site,
        ignores_job=True,
    )
    prepared = prepare_launch(request)
    plan = prepared.plan()
    for note in plan.notes:
        print_log_line(note, "W")
    if plan.auto_bind_message:
        print_log_line(plan.auto_bind_message)
    try_staging_locally(plan, LaunchLog())
    raise typer.Exit(
        run_shell(plan, request.exports, not command, lambda note: print_log_line(note, "W"))
    )


def shell_init(job: Annotated[bool, Option("--job", hidden=True)] = False) -> None:
    """Print shell functions for job scripts that call ezpz_setup_env."""
    from ezpz.submit import job_setup

    print(job_setup.job_shell_exports() if job else job_setup.shell_functions())


def completion(
    shell: Annotated[Literal["bash", "zsh"], typer.Argument(metavar="bash|zsh")],
) -> None:
    """Print a script that lets Tab complete ezpz's commands and options."""
    from ezpz.cli import make_full_app
    from ezpz.cli.completion import completion_script

    print(completion_script(typer.main.get_command(make_full_app()), shell), end="")


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE, context_settings={"allow_interspersed_args": False})(shell)
    app.command(epilog=INIT_EXAMPLE)(shell_init)
    app.command(epilog="Example: ezpz completion bash >>~/.bash_completion")(completion)
