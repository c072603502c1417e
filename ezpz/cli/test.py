"""The command `ezpz test`, which is `ezpz launch` of a small bundled training."""

import importlib.util
from collections.abc import Mapping, Sequence

import typer

from ezpz.cli.launch import LaunchCommand, launch
from ezpz.cli.options import SplitArguments, split_test_arguments
from ezpz.common.errors import EzpzError

HELP = """Train a digit classifier on every rank, and fail unless it learns.

It must reach 95% on held-out digits, with the same weights on all ranks. Other options, such as
--train-iters, go to the training script; `ezpz test -- --help` lists them."""
EXAMPLE = "Example: ezpz test --image ezpz:cpu -np 2"


class TestCommand(LaunchCommand):
    """Parses `ezpz test`, whose unknown options go to the bundled training script."""

    usage_tail = "[SCRIPT OPTIONS]"

    def split_arguments(
        self, words: Sequence[str], takes_value: Mapping[str, bool]
    ) -> SplitArguments:
        result = split_test_arguments(words, takes_value)
        result.command[:0] = ["-m", "ezpz.examples.test"]
        return result

    def check_required_packages(self, image: str | None) -> None:
        needed = () if image else ("torch", "xarray", "h5py", "matplotlib", "plotext")
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            raise EzpzError(
                f"this Python lacks {', '.join(missing)}; add --image ezpz:cpu, "
                "or install ezpz with its `runtime` extra"
            )


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz test` to the Typer app."""
    app.command("test", cls=TestCommand, help=HELP, epilog=EXAMPLE)(launch)
