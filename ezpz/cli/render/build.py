"""Shows the steps of a build: a live line on a terminal, plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ezpz.images.commands import Progress
from ezpz.launch.output.voice import is_shown


def build_progress(verbose: bool) -> Progress:
    @contextlib.contextmanager
    def step(title: str) -> Iterator[Callable[[str], None]]:
        started = time.monotonic()
        is_live = sys.stderr.isatty() and not verbose
        if is_live:
            with _spinner(title) as show:
                yield show
        else:
            print(f"{title} ...", file=sys.stderr, flush=True)
            yield (lambda line: print(f"  {line}", file=sys.stderr)) if verbose else lambda _: None
        if is_live or verbose or is_shown("D"):
            print(
                f"{title}: done in {time.monotonic() - started:.1f} s", file=sys.stderr, flush=True
            )

    return step


@contextlib.contextmanager
def _spinner(title: str) -> Iterator[Callable[[str], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    latest = Column(no_wrap=True, ratio=1)
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[line]}", "dim", markup=False, table_column=latest),
        console=Console(stderr=True),
        transient=True,
        expand=True,
    ) as display:
        task = display.add_task(title, total=None, line="")
        yield lambda line: display.update(task, line=line)
