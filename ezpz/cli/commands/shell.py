"""`ezpz shell` and `ezpz shell-init`."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.launch.output.voice import Voice, say
from ezpz.launch.planning.layout import Counts
from ezpz.launch.planning.prepare import prepare
from ezpz.launch.planning.request import Request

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
    from ezpz.cli.building import project_image
    from ezpz.launch.running.staging import stage_here_if_enough
    from ezpz.launch.shell import run_shell

    request = Request(
        command or _SHELL,
        exports=options.parse_exports(exports),
        binds=bind or [],
        finds_binds=not no_auto_bind,
        gpu=gpu,
        counts=Counts(1),
        image=project_image(engine, site) if options.is_project(image) else image or "ezpz",
        engine=engine,
        site=site,
        only_here=True,
    )
    prepared = prepare(request)
    plan = prepared.plan()
    for note in plan.notes:
        say(note, "W")
    if plan.about_binds:
        say(plan.about_binds)
    stage_here_if_enough(plan, Voice())
    raise typer.Exit(run_shell(plan, request.exports, not command, lambda note: say(note, "W")))


def shell_init(job: Annotated[bool, Option("--job", hidden=True)] = False) -> None:
    """Print shell functions for job scripts that call ezpz_setup_env."""
    from ezpz.launch.submit import job_setup

    print(job_setup.job_exports() if job else job_setup.functions())


def completion(
    shell: Annotated[Literal["bash", "zsh"], typer.Argument(metavar="bash|zsh")],
) -> None:
    """Print a script that lets Tab complete ezpz's commands and options."""
    from ezpz.cli import whole_app
    from ezpz.cli.render.completion import script

    print(script(typer.main.get_command(whole_app()), shell), end="")


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE, context_settings={"allow_interspersed_args": False})(shell)
    app.command(epilog=INIT_EXAMPLE)(shell_init)
    app.command(epilog="Example: ezpz completion bash >>~/.bash_completion")(completion)
