"""The parts of the parser that commands share: options, command groups and argument splitting."""

import difflib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shutil import which
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from ezpz._version import __version__
from ezpz.cluster.allocation import LAUNCHER_NAMES
from ezpz.common.errors import UsageError
from ezpz.common.output import print_result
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
        help="The total number of ranks. A launch defaults to one per GPU, else one per node.",
    ),
]
Independent = Annotated[
    bool, Option("--independent", help="Let ranks train apart from each other, as in a sweep.")
]
OncePerNode = Annotated[
    bool | None,
    Option(
        "--per-node/--no-per-node",
        help="Whether the command starts a node's ranks itself, like torchrun. Default: a guess.",
    ),
]
PerNode = Annotated[
    int | None,
    Option(
        "-ppn", "--ppn", "--nproc_per_node", "--nproc-per-node", metavar="N", help="Ranks per node."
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
_SITE_HELP = "A name from `ezpz site list`, a .toml file, or none. Default: detected."
Site = Annotated[str | None, Option(metavar="NAME", help=_SITE_HELP)]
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
    Option(min=0, metavar="S", help="Warn the ranks this many seconds before the job ends."),
]
WarnSignal = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The warning's signal. Default: the first of USR1, TERM and USR2 that a rank handles.",
    ),
]
_BASE_HELP = "What to build on: a registry reference, a local image, a tarball, or `debootstrap`."
Base = Annotated[str | None, Option(envvar="EZPZ_BASE", metavar="SOURCE", help=_BASE_HELP)]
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


def parse_warn_signal(name: str | None) -> int:
    """Return the number of the signal that `--warn-signal` names, or 0 if it was not given."""
    if name is None:
        return 0
    wanted = name.strip().upper().removeprefix("SIG")
    for short in _WARN_SIGNALS:
        number = signal.Signals[f"SIG{short}"].value
        if wanted in (short, str(number)):
            return number
    raise UsageError(
        f"--warn-signal {name!r} is no signal to warn with; choose from {', '.join(_WARN_SIGNALS)}"
    )


def parse_exported_variables(settings: Sequence[str] | None) -> dict[str, str]:
    """Return the variables of `-x NAME[=VALUE]`. A bare name takes its value from this shell."""
    exports = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f"-x {name!r} is not a variable's name; write -x NAME=VALUE")
        if not equals and name not in os.environ:
            raise UsageError(f"-x {name} is not set in this shell; write -x {name}=VALUE")
        exports[name] = value if equals else os.environ[name]
    return exports


_DISTINCTIVE_OPTIONS = (
    *("--image", "--dry-run", "--hostfile", "--engine", "--fabric", "--retries"),
    *("--auto-retry", "--spare-nodes", "--log-dir"),
)
_ATTACHED_VALUE = re.compile(r"(-np?|-ppn|-nh|-N)([0-9]+)|(-x)=?([A-Z_]\w*=.*)", re.DOTALL)
_PLACES_RANKS = re.compile(
    r"-N[0-9]*|-[wfH]|--?(nodes|ntasks(-per-node)?|distribution|nodelist|exclude|hosts?"
    r"|machinefile|map-by|npernode|perhost)"
)
_TORCHRUN_OPTIONS = {
    r"--(master[-_](addr|port)|rdzv[-_]\w+|node[-_]rank|standalone)": "leave it out",
    r"--max[-_]restarts": "write --retries",
}


@dataclass
class SplitArguments:
    """A command line split into ezpz's own options, the launcher's flags and the user's command."""

    own: list[str] = field(default_factory=list)
    launcher: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


def split_launch_arguments(
    words: Sequence[str], takes_value: Mapping[str, bool], refuses_placement: bool = True
) -> SplitArguments:
    """Split the arguments of `ezpz launch`. `takes_value` says which options need a value."""
    result, rest = SplitArguments(), list(words)
    after_unknown_flag = False
    while rest and rest[0] not in ("--", "-m"):
        if _take_ezpz_option(rest, takes_value, result.own):
            after_unknown_flag = False
        elif rest[0].startswith("-"):
            _check_unknown_option(rest[0], takes_value, refuses_placement)
            name = rest[0].partition("=")[0]
            for pattern, remedy in _TORCHRUN_OPTIONS.items():
                if re.fullmatch(pattern, name):
                    cause = f"{name} is torchrun's, and ezpz starts the ranks itself"
                    raise UsageError(f"{cause}; {remedy}")
            after_unknown_flag = "=" not in rest[0]
            result.launcher.append(rest.pop(0))
        elif after_unknown_flag and ("--" in rest or not which(rest[0])):
            result.launcher.append(rest.pop(0))
        else:
            break

    if rest[:1] == ["--"]:
        del rest[0]
        # No program's name starts with a dash, so this is `-- LAUNCHER FLAGS -- COMMAND`.
        if rest and rest[0].startswith("-") and rest[0] != "-m" and "--" in rest:
            end = rest.index("--")
            flags = split_launch_arguments(rest[: end + 1], takes_value)
            result.own += flags.own
            result.launcher += flags.launcher
            del rest[: end + 1]
    result.command = rest
    return result


def split_test_arguments(words: Sequence[str], takes_value: Mapping[str, bool]) -> SplitArguments:
    """Split the arguments of `ezpz test`. Those that ezpz does not know go to its test script."""
    result, rest = SplitArguments(), list(words)
    while rest and rest[0] != "--":
        if not _take_ezpz_option(rest, takes_value, result.own):
            _check_unknown_option(rest[0], takes_value, refuses_placement=True)
            result.command.append(rest.pop(0))
    result.command += rest[1:]
    return result


def _take_ezpz_option(rest: list[str], takes_value: Mapping[str, bool], own: list[str]) -> bool:
    if attached := _ATTACHED_VALUE.fullmatch(rest[0]):
        rest[:1] = filter(None, attached.groups())
    name, equals, _ = rest[0].partition("=")
    if name == "--print-source":
        raise UsageError(f"{name} is not supported by this ezpz; leave it out")
    if name not in takes_value:
        return False
    count = 2 if takes_value[name] and not equals else 1
    if count == 2 and rest[1:2] in ([], ["--"]):
        raise UsageError(f"{name} needs a value; see --help")
    own += rest[:count]
    del rest[:count]
    # The original's `--filter A B -- command`.
    while name == "--filter" and "--" in rest and not (rest[0].startswith("-") or which(rest[0])):
        own += [name, rest.pop(0)]
    return True


def _check_unknown_option(word: str, options: Mapping[str, bool], refuses_placement: bool) -> None:
    # No launcher has an option that resembles one of these, so a near miss is a typo.
    distinct = [name for name in _DISTINCTIVE_OPTIONS if name in options]
    name = word.partition("=")[0]
    near = difflib.get_close_matches(name, distinct, 1, 0.83) if name.startswith("--") else []
    if near:
        raise UsageError(f"unknown option {name}; did you mean {near[0]}?")
    if refuses_placement and _PLACES_RANKS.fullmatch(name):
        raise UsageError(
            f"{name} would move the ranks behind ezpz's back; use -np, -ppn, --nhosts or --hostfile"
        )


class CommandGroup(TyperGroup):
    """A group of commands, with whole summaries in its help and a hint for a missing group name."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands in `--help`, wrapping each summary where Typer would cut it short."""
        shown = {name: command for name, command in self.commands.items() if not command.hidden}
        rows = [(name, command.get_short_help_str(200)) for name, command in shown.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        lines = [
            f"`{ctx.command_path} {name} {args[0]}`"
            for name, group in self.commands.items()
            if args[0] in getattr(group, "commands", ())
        ]
        if lines and args[0] not in self.commands:
            raise UsageError(f"there is no command {args[0]}; did you mean {' or '.join(lines)}?")
        return super().resolve_command(ctx, args)


def make_root_app() -> typer.Typer:
    """Return the Typer app for `ezpz` itself, with `--version` and no commands yet."""
    return typer.Typer(
        help="Distributed PyTorch in pinned containers, with one launch line on every machine.",
        epilog="Example: ezpz launch --image ezpz:cpu -np 2 -- python3 train.py",
        cls=CommandGroup,
        callback=_root_options,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _print_version(asked: bool) -> None:
    if asked:
        print_result(f"ezpz {__version__}")
        raise typer.Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


def _root_options(version: Annotated[bool, _VERSION] = False) -> None:
    pass
