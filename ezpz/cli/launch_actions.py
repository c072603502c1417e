"""What `ezpz launch` does and prints."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ezpz.control.signals import unwind_on_signals
from ezpz.errors import EzpzError
from ezpz.launch.job import Runner, summary
from ezpz.launch.output.console import log_line
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.prepare import Launch
from ezpz.launch.running.supervisor import Outcome, Watch
from ezpz.provenance.record import Recorder


@dataclass(frozen=True)
class Retrying:
    retries: int = 0
    with_spares: bool = False
    spares: int | None = None
    max_failovers: int | None = None


class Keeping(NamedTuple):
    log_dir: Path | None = None
    record: Path | None = None


def print_plan(plan: Plan) -> None:
    facts = plan.describe()
    rows = [("layout", summary(plan))]
    if plan.nested:
        rows.append(("tasks", f"one {plan.nested.name} per node, with its rendezvous set"))
    if plan.binding:
        rows.append(("cpu-bind", plan.binding.text))
    if container := plan.container:
        image = container.image
        rows.append(
            ("image", image.name + (f" (sha256:{image.sha256[:12]})" if image.sha256 else ""))
        )
        if container.staged_path:
            rows.append(("stage", f"{facts['image']['path']} to {container.name}"))
        rows.append(("container", shlex.join(facts["container_argv"])))
    if plan.fabric.name:
        rows.append(("fabric", plan.fabric.name))
    rows.append(("launcher", shlex.join(facts["argv"])))
    rows += [("env", f"{k}={shlex.quote(v)}") for k, v in facts["env"].items()]
    rows += [("note", note) for note in plan.notes]
    for label, text in rows:
        print(f"{label:<10} {text}")


def say(text: str, level: str = "I") -> None:
    # On stderr, which leaves stdout to the program. Ctrl-C may have ended a `| tee`.
    with contextlib.suppress(OSError):
        os.write(2, log_line(text, level).encode(errors="replace"))


def staging_progress(
    size: int, nodes: int
) -> contextlib.AbstractContextManager[Callable[[Any], None]]:
    from ezpz.yeet.progress import broadcast_progress

    return broadcast_progress(size, nodes)


@contextlib.contextmanager
def _open_log(folder: Path | None, run_id: str) -> Iterator[list[BinaryIO]]:
    if folder is None:
        yield []
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        log = (folder / f"ezpz-{time.strftime('%Y-%m-%d-%H%M%S')}-{run_id}.log").open(
            "ab", buffering=0
        )
    except OSError as error:
        raise EzpzError(
            f"cannot write to --log-dir {folder}: {error.strerror}; choose another"
        ) from None
    with log:
        yield [log]


def run(launch: Launch, plan: Plan, watch: Watch, retrying: Retrying, keeping: Keeping) -> int:
    started = time.monotonic()
    unwind_on_signals()
    with _open_log(keeping.log_dir, plan.run_id) as logs:

        def log_only(text: str) -> None:
            for log in logs:
                with contextlib.suppress(OSError, ValueError):  # The console has reported it.
                    log.write(f"[ezpz] {text}\n".encode(errors="replace"))

        def tell(text: str, level: str = "I") -> None:
            say(text, level)
            log_only(text)

        def banner(event: str) -> None:
            tell(f"----[🍋 ezpz.launch][{event}][{time.strftime('%Y-%m-%d-%H%M%S')}]----")

        runner = Runner(launch, replace(watch, logs=logs), tell, staging_progress)
        attempts = _choose(runner, plan, retrying)
        recorder = Recorder(plan, launch.request, keeping.record, lambda text: say(text, "W"))
        banner("started")
        for note in plan.notes:
            tell(note, "W")
        try:
            outcome = attempts()
        except SystemExit as signalled:
            status = int(str(signalled.code))
            outcome = Outcome(status, f"ended by {signal.Signals(status - 128).name}")
        except EzpzError as error:
            log_only(f"error: {error}")
            recorder.finish(error.exit_status, str(error), runner.tried)
            raise
        recorder.finish(outcome.status, outcome.failure, runner.tried)
        if recorder.path:
            tell(f"Run record: {recorder.path}")
        banner("stop")
        tell(f"Execution finished with {outcome.status}.")
        tell(f"Executing finished in {time.monotonic() - started:.2f} seconds.")
        if outcome.failure:
            tell(outcome.failure, "E")
    return outcome.status


def _choose(runner: Runner, plan: Plan, retrying: Retrying) -> Callable[[], Outcome]:
    if retrying.with_spares and plan.allocation.is_lone_machine:
        runner.say("--auto-retry needs a job or a hostfile with spare nodes; running once", "W")
    elif retrying.with_spares:
        from ezpz.launch.recovery.failover import Failover

        return Failover(runner, retrying.spares, retrying.max_failovers).run
    return lambda: runner.with_retries(plan, retrying.retries)
