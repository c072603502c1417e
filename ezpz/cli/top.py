"""The command `ezpz top`."""

import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ezpz.cli.options import Json
from ezpz.cluster.cpu_binding import format_number_ranges
from ezpz.common.errors import EzpzError
from ezpz.common.output import (
    escape_controls,
    escape_one_line,
    format_table,
    print_json,
    print_result,
)
from ezpz.runs import live, monitor
from ezpz.runs.time_spent import format_duration

_REFRESH_SECONDS, _STALE_SECONDS = 2, 5
_MAX_STACKS = 20
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def top(
    which: Annotated[
        str | None,
        Argument(metavar="[RUN]", help="Its id, or one of its jobs. Default: your newest."),
    ] = None,
    stacks: Annotated[
        bool, Option("--stacks", help="Show where the ranks are, each distinct stack once.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a running job's step, rate, loss and memory, and its slowest and stuck ranks.

    On a terminal it refreshes until Ctrl-C or the job's end.
    """
    run, launch = monitor.find_running_launch(which, os.environ)
    refreshes = sys.stdout.isatty() and not (stacks or as_json)
    if not (facts := live.describe_launch(run.id, launch.id, stacks)):
        raise EzpzError(f"the run {run.id} does not answer; see `ezpz runs show {run.id}`")
    if as_json:
        print_json(facts | {"command": launch.command})
        return
    title = f"{'run':<8} {run.id}  {escape_one_line(shlex.join(launch.command))[:200]}"
    while facts:
        text = escape_controls("\n".join([title, *_lines(facts)]))
        print_result(_CLEAR_SCREEN + text if refreshes else text)
        if not refreshes:
            return
        time.sleep(_REFRESH_SECONDS)
        facts = live.describe_launch(run.id, launch.id, False)
    print_result(f"The launch has ended; see `ezpz runs show {run.id}`.")


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size else "-"


def _summary(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    state = facts["state"] + (f", attempt {facts['attempt']}" if facts["attempt"] > 1 else "")
    if facts["age_seconds"] > _STALE_SECONDS:
        state += f" ({format_duration(facts['age_seconds'])} ago; the launch does not answer)"
    yield "state", state
    if facts["state"] == "starting":
        return
    yield "ranks", f"{facts['ranks']} on {facts['hosts'][:200]}"
    if facts["step"] is None:
        yield "step", "none yet" if facts["is_observed"] else "none seen"
    else:
        yield "step", f"{facts['step']:,}"
    if seconds := facts["step_seconds"]:
        yield "rate", f"{1 / seconds:.4g} steps/s" if seconds < 1 else f"{seconds:.3g} s a step"
    if (loss := facts["loss"]) is not None:
        yield "loss", loss if isinstance(loss, str) else f"{loss:.6g}"
    on_gpu = f", and {_gigabytes(size)} of a GPU" if (size := facts["gpu_memory_bytes"]) else ""
    if facts["memory_bytes"]:
        yield "memory", f"{_gigabytes(facts['memory_bytes'])}{on_gpu}, on the largest rank"
    if slowest := facts["slowest"]:
        own, others = slowest["waiting_share"], slowest["others_waiting_share"]
        waits = f"waits for {own:.0%} of its time, and the others for {others:.0%}"
        yield "slowest", f"rank {slowest['rank']} on {slowest['host']}, which {waits}"
    if stuck := facts["stuck"]:
        quiet = format_duration(facts["seconds_without_progress"])
        yield "stuck", f"No progress for {quiet}. {stuck['finding']}"


def _node_row(node: Mapping[str, Any]) -> list[str]:
    doings = [
        f"{format_number_ranges(map(str, one['ranks']))}: {one['doing']}" for one in node["ranks"]
    ]
    memory = map(_gigabytes, (node["memory_bytes"], node["gpu_memory_bytes"]))
    return [node["host"], str(node["step"] or "-"), *memory, "; ".join(doings)]


def _lines(facts: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{name:<8} {text}" for name, text in _summary(facts))
    if facts["nodes"]:
        rows = [["NODE", "STEP", "MEMORY", "GPU MEMORY", "RANKS"], *map(_node_row, facts["nodes"])]
        yield ""
        yield format_table(rows)
    stacks = facts.get("stacks", [])
    # The rarest stacks are the likeliest to explain something.
    shown = stacks[:1] + stacks[1:][-_MAX_STACKS:]
    yield from (f"\n{one['who']}:\n{one['stack'].rstrip()}" for one in shown)
    if len(shown) < len(stacks):
        yield f"\nand {len(stacks) - len(shown)} other stacks, which --json shows"


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz top` to the Typer app."""
    app.command(epilog="Example: ezpz top --stacks")(top)
