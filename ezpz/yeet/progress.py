"""Shows a broadcast: a bar on a terminal, a line every so often in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ezpz.yeet.routing import Delivery

_LOG_SECONDS = 10


@contextlib.contextmanager
def broadcast_progress(size: int, nodes: int) -> Iterator[Callable[[Delivery], None]]:
    started = last_shown = time.monotonic()
    with contextlib.ExitStack() as stack:
        draw: Callable[[float, str], None] | None = None

        def show(delivery: Delivery) -> None:
            nonlocal last_shown, draw
            now, on_terminal = time.monotonic(), sys.stderr.isatty()
            if now - last_shown < (0.5 if on_terminal else max(_LOG_SECONDS, (now - started) / 4)):
                return
            last_shown = now
            settled = delivery.done.keys() | delivery.failures.keys()
            held = sum(count for host, count in list(delivery.held.items()) if host not in settled)
            share = (held / max(size, 1) + len(delivery.done)) / max(
                1, nodes - len(delivery.failures)
            )
            rate = share * size / 1e6 / (now - started)
            done = len(delivery.done)
            text = f"{share:.0%}, {rate:,.1f} MB/s per node, {done} of {nodes} nodes done"
            if on_terminal:
                draw = draw or stack.enter_context(_bar())
                draw(share, text)
            else:
                print(f"yeet: {text}", file=sys.stderr, flush=True)

        yield show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("yeet", BarColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=1)
        yield lambda share, text: display.update(task, completed=share, description=text)
