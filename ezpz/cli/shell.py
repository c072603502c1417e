"""The commands `ezpz shell`, `ezpz shell-init` and `ezpz completion`."""

import os
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import print_result
from ezpz.launch.request import LaunchRequest, RankCounts

EXAMPLE = "Example: ezpz shell --image ezpz:cpu"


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
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Enter this running job's container.")
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="N", help="With --run: the rank to join. Default: 0.")
    ] = None,
) -> None:
    """Open a shell in an image on this machine, with the files and GPUs that a rank would see."""
    from ezpz.launch.shell import attach_argv, run_container_shell
    from ezpz.runs.monitor import find_running_launch

    if run:
        if image != "ezpz" or exports or bind or no_auto_bind or site or engine or gpu:
            raise UsageError("--run enters a container as it is; drop the options that make one")
        argv = attach_argv(find_running_launch(run, os.environ)[1], rank or 0, command or ())
        if not find_program(argv[0]):
            raise EzpzError(f"reaching the node needs {argv[0]}; run this on a login node")
        os.execvp(argv[0], argv)
    if rank is not None:
        raise UsageError("--rank picks a rank of a running job; add --run RUN")
    request = LaunchRequest(
        command or (),
        exports=options.parse_exported_variables(exports),
        binds=bind or [],
        auto_bind=not no_auto_bind,
        gpu=gpu,
        counts=RankCounts(1),
        image=image or "ezpz",
        engine=engine,
        site=site,
        ignores_job=True,
    )
    raise typer.Exit(run_container_shell(request, os.environ))


def shell_init(job: Annotated[bool, Option("--job", hidden=True)] = False) -> None:
    """Print shell functions for job scripts that call ezpz_setup_env."""
    from ezpz.submit import job_setup

    make_text = job_setup.job_shell_exports if job else job_setup.ezpz_setup_env_script
    print_result(make_text(os.environ))


def completion(shell: Annotated[Literal["bash", "zsh"], Argument(metavar="bash|zsh")]) -> None:
    """Print a script that lets Tab complete ezpz's commands and options."""
    from ezpz.cli import make_full_app
    from ezpz.cli.completion import completion_script

    print_result(completion_script(typer.main.get_command(make_full_app()), shell).rstrip())


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz shell`, `ezpz shell-init` and `ezpz completion` to the Typer app."""
    app.command(epilog=EXAMPLE, context_settings={"allow_interspersed_args": False})(shell)
    app.command(epilog='Example: eval "$(ezpz shell-init)" && ezpz_setup_env')(shell_init)
    app.command(epilog="Example: ezpz completion bash >>~/.bash_completion")(completion)
