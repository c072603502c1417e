"""Options that several commands share."""

import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ezpz.cli.words import UsageError
from ezpz.cluster.launchers import LAUNCHER_NAMES
from ezpz.engines import engine_names

Image = Annotated[
    str | None,
    Option(
        envvar="EZPZ_IMAGE",
        metavar="REF",
        help="`.` for this project's, which is built if need be; a name from `ezpz image list`; "
        "`ezpz` for this node's vendor; a .sif file; or someone else's image.",
    ),
]
Ranks = Annotated[
    int | None,
    Option(
        *("-n", "-np", "--n", "--np", "--nproc", "--nprocs", "--world_size"),
        metavar="N",
        help="Ranks in all. A launch defaults to one per GPU, else one per node.",
    ),
]
PerNode = Annotated[
    int | None,
    Option(
        "-ppn",
        "--ppn",
        "--nproc_per_node",
        "--nproc-per-node",
        metavar="N",
        help="Ranks per node.",
    ),
]
Nodes = Annotated[
    int | None,
    Option(
        *("-nh", "--nh", "--nhost", "--nhosts", "--nnode", "--nnodes"),
        metavar="N",
        help="Use the first N nodes.",
    ),
]
Hostfile = Annotated[
    Path | None, Option(metavar="FILE", help="The hosts to use. Default: HOSTFILE, or the job's.")
]
Launcher = Annotated[
    str | None, Option(metavar="NAME", help=f"{', '.join(LAUNCHER_NAMES)}. Default: detected.")
]
Engine = Annotated[
    str | None,
    Option(metavar="NAME", help=f"{', '.join(engine_names())}. Default: EZPZ_ENGINE, or detected."),
]
Site = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A name from `ezpz site list`, a .toml file, or none. Default: detected.",
    ),
]
Gpu = Annotated[
    str | None, Option(metavar="VENDOR", help="cuda, rocm, xpu or none. Default: detected.")
]
Exports = Annotated[
    list[str] | None,
    Option("-x", metavar="NAME[=VALUE]", help="Set a variable on every rank. Repeatable."),
]
Binds = Annotated[
    list[str] | None,
    Option(metavar="PATH[:INSIDE[:ro]]", help="Show a host path in the container. Repeatable."),
]
NoAutoBind = Annotated[
    bool, Option("--no-auto-bind", help="Do not bind the data that links and arguments lead to.")
]
WarnBefore = Annotated[
    int | None,
    Option(min=0, metavar="S", help="Warn the ranks so many seconds before the job ends."),
]
WarnSignal = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The warning's signal. Default: the first of USR1, TERM and USR2 that a rank handles.",
    ),
]
Base = Annotated[
    str | None,
    Option(
        envvar="EZPZ_BASE",
        metavar="SOURCE",
        help="What to build on: a registry reference, a local image, a tarball, or `debootstrap`.",
    ),
]
LogDir = Annotated[
    Path | None, Option(metavar="DIR", help="Keep all output here, labelled by rank.")
]
RecordFile = Annotated[
    Path | None, Option(metavar="FILE", help="Write the run record here, as well as in the store.")
]
Reference = Annotated[
    str, Argument(metavar="REF", help="NAME:TAG, a digest's first 12 digits, or a .sif file.")
]
Tag = Annotated[str | None, Option(metavar="NAME:TAG", help="Its name in the store.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_WARN_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU")


def is_project(image: str | None) -> bool:
    return image in (".", "./")


def parse_warn_signal(name: str | None) -> int:
    """Return the signal's number, or 0 if none is named."""
    if name is None:
        return 0
    wanted = name.strip().upper().removeprefix("SIG")
    for short in _WARN_SIGNALS:
        if wanted in (short, str(number := signal.Signals[f"SIG{short}"].value)):
            return number
    raise UsageError(
        f"--warn-signal {name!r} is no signal to warn with; choose from {', '.join(_WARN_SIGNALS)}"
    )


def parse_exports(settings: Sequence[str] | None) -> dict[str, str]:
    exports = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f"-x {name!r} is not a variable's name; write -x NAME=VALUE")
        if not equals and name not in os.environ:
            raise UsageError(f"-x {name} is not set in this shell; write -x {name}=VALUE")
        exports[name] = value if equals else os.environ[name]
    return exports
