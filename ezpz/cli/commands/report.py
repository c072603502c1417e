"""`ezpz report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.errors import missing_extra

EXAMPLE = "Example: ezpz report outputs/history/20270104-093000"


def report(
    source: Annotated[Path, Argument(metavar="DIR", help="A run's directory, or its .jsonl file.")],
    outdir: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write. Default: beside the metrics.")
    ] = None,
    warmup: Annotated[
        float, Option(min=0, metavar="N", help="Leading rows to leave out: a count or a fraction.")
    ] = 0,
    plot: Annotated[bool, Option(help="Draw the plots.")] = True,
) -> None:
    """Rebuild a run's data set, plots and report from its JSONL, even after kill -9.

    Where this Python has no xarray: ezpz launch --image ezpz:cpu -np 1 -- ezpz report DIR
    """
    try:
        from ezpz.history.rebuild import rebuild
        from ezpz.log import keep_no_json_log
    except ImportError as error:
        raise missing_extra(error, "runtime") from None
    keep_no_json_log()
    rebuild(source, outdir, warmup, plot)


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(report)
