"""The commands `ezpz yeet` and `ezpz tar-env`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.options import Site
from ezpz.cluster.allocation import LAUNCHER_NAMES
from ezpz.common.errors import UsageError

_SOURCE_HELP = "An image, a file, a folder or a .tar.gz. Default: the active environment."
_DST_HELP = "What a folder becomes, or where a file goes. Default: in /tmp."


def yeet(
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help=_SOURCE_HELP)] = None,
    src: Annotated[str | None, Option(hidden=True)] = None,
    dst: Annotated[Path | None, Option(metavar="DIR", help=_DST_HELP)] = None,
    hostfile: Annotated[
        Path | None, Option(metavar="FILE", help="The hosts. Default: HOSTFILE, or the job's.")
    ] = None,
    via: Annotated[str, Option(metavar="tcp|mpi", help="The transport.")] = "tcp",
    launcher: Annotated[
        str | None, Option(metavar="NAME", help="srun, pals, hydra, openmpi or ssh.")
    ] = None,
    site: Site = None,
    verify: Annotated[bool, Option("--verify", help="Hash copies that are already there.")] = False,
    compress: Annotated[bool, Option("--compress", help="Pack a folder with gzip first.")] = False,
    follow_links: Annotated[
        bool, Option("--follow-links", help="Also copy the folders that absolute links lead to.")
    ] = False,
    copy: Annotated[bool, Option("--copy", hidden=True)] = False,
    min_success_nodes: Annotated[
        int | None, Option(min=1, metavar="N", help="Succeed if this many nodes do.")
    ] = None,
    min_success_fraction: Annotated[
        float | None, Option(min=0, max=1, metavar="F", help="Succeed if this share of them does.")
    ] = None,
    status: Annotated[bool, Option("--status", help="List the images on the nodes.")] = False,
    clean: Annotated[bool, Option("--clean", help="Remove those that no job is using.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go where.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Broadcast to the local storage of every node, in about the time of one copy."""
    if "" in (source, src):
        raise UsageError("the source is an empty word; check the variable that should name it")
    if via not in ("tcp", "mpi"):
        raise UsageError(f"--via {via} is no transport; use tcp or mpi")
    if launcher not in (None, "ssh", *LAUNCHER_NAMES):
        raise UsageError(f"unknown launcher {launcher!r}; choose ssh, {', '.join(LAUNCHER_NAMES)}")
    for clash, names in (
        (source and src, "SOURCE and --src"),
        (min_success_nodes and min_success_fraction is not None, "the two --min-success options"),
        ((status or clean) and (source or src or dst), "a source and --status or --clean"),
    ):
        if clash:
            raise UsageError(f"{names} exclude each other; give one")
    from ezpz.yeet import command

    options = command.YeetOptions(
        *(dst, hostfile, launcher, via, verify, compress, follow_links),
        *(min_success_nodes, min_success_fraction, dry_run, as_json, site, os.environ),
    )
    if status or clean:
        command.show_or_clean_node_caches(clean, options)
    else:
        command.run_yeet_command(source or src, options)


def tar_env() -> None:
    """Pack the active environment as ENV.tar.gz beside it, unless that is done already."""
    from ezpz.yeet import command

    command.pack_environment(os.environ)


def register_commands(app: typer.Typer) -> None:
    """Add the `ezpz yeet` and `ezpz tar-env` commands to the Typer app."""
    app.command(epilog="Example: ezpz yeet ezpz:cpu    or    ezpz yeet .venv --dst /tmp/venv")(yeet)
    app.command(epilog="Example: ezpz tar-env")(tar_env)
