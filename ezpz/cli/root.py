"""`ezpz` with no command."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ezpz._version import __version__
from ezpz.cli.words import UsageError


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Wrap each summary, where Typer would cut it short."""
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


def make_root() -> typer.Typer:
    return typer.Typer(
        help="Distributed PyTorch in pinned containers, with one launch line on every machine.",
        epilog="Example: ezpz launch --image ezpz:cpu -np 2 -- python3 train.py",
        cls=Commands,
        callback=_options,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ezpz {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
