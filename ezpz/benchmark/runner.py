"""Runs the chosen examples, and leaves their results in one folder."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz._version import __version__
from ezpz.benchmark.report import ExampleMetrics, ExampleRun, write_report, write_timings
from ezpz.benchmark.suite import RUNTIME_PACKAGES, BenchmarkExample
from ezpz.cluster.hosts import compress_hostlist
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_result, print_to_stderr
from ezpz.common.processes import ENDING_SIGNALS, shell_exit_status

_LAUNCH = (sys.executable, "-P", "-m", "ezpz", "launch")


class ExampleLauncher:
    """Runs example scripts in an `ezpz launch` subprocess, so a failure cannot end a benchmark.

    `counts` are the launch's flags that say how many ranks to start, and `flags` all its others.
    """

    def __init__(self, counts: Sequence[str], flags: Sequence[str]) -> None:
        self._counts, self._flags = counts, flags
        self._child: subprocess.Popen[bytes] | None = None
        self.signal: int | None = None
        """The signal that has asked the benchmark to end."""

    def forward_signals(self) -> None:
        """From now on, forward signals such as SIGTERM to `ezpz launch`, and remember the last."""
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        self.signal = number
        if self._child:
            self._child.send_signal(number)

    def launch_for_json(self, *words: str) -> dict[str, Any]:
        """Run `ezpz launch` with these arguments, and return the JSON that it prints."""
        result = run_command([*_LAUNCH, *self._counts, *self._flags, *words])
        if result.returncode == 0:
            return dict(json.loads(result.stdout[result.stdout.find("{") :]))
        *details, last = result.stderr.splitlines() or [""]
        if last.startswith("ezpz: error: "):
            error = EzpzError(last.removeprefix("ezpz: error: "))
            error.exit_status = result.returncode
            raise error
        print_to_stderr("\n".join([*details, last]))
        raise EzpzError("a trial launch failed, as shown above; rebuild the image if it is old")

    def run(self, module: str, arguments: Sequence[str], log: Path, one_rank: bool = False) -> int:
        """Launch a Python module with its output in `log`, and return the exit status."""
        counts = ["-np", "1"] if one_rank else self._counts
        argv = [*_LAUNCH, *counts, *self._flags, "-m", module, *arguments]
        with log.open("wb") as output:
            # In a group of its own, so that Ctrl-C reaches it once.
            self._child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        status = shell_exit_status(self._child.wait())
        if status - 128 in ENDING_SIGNALS:  # As from `ezpz kill`, which finds only the launch.
            self.signal = status - 128
        return status


class BenchmarkRequest(NamedTuple):
    """What `ezpz benchmark` was asked to run: the examples, their size, and the folder."""

    examples: Sequence[BenchmarkExample]
    may_skip: bool
    """Whether an example whose packages are missing is left out, or is an error."""
    size: str
    hf_model: str | None
    folder: Path


def run_benchmark(
    chosen: BenchmarkRequest, launches: ExampleLauncher, say: Callable[[str], None]
) -> int:
    """Run the example training scripts, updating the report after each; return an exit status."""
    folder, env = chosen.folder, _describe_environment(chosen, launches)
    skipped = _skipped(chosen, env["packages"])
    (folder / "env.json").write_text(json.dumps(env, indent=2) + "\n")
    for name, reason in skipped.items():
        say(f"{name} is skipped: {reason}")

    launches.forward_signals()
    runs: list[ExampleRun] = []
    for example in chosen.examples:
        if (name := example.name) in skipped or launches.signal:
            continue
        log, started = folder / f"{name}.log", time.monotonic()
        say(f"Running {name}, with its output in {log}")
        words = [*example.arguments(chosen.size, chosen.hf_model), "--outdir", str(folder / name)]
        status = launches.run(f"ezpz.examples.{name}", words, log)
        runs.append(ExampleRun(name, status, round(time.monotonic() - started, 2)))
        outcome = f"failed with {status}" if status else "finished"
        say(f"{name} {outcome} after {runs[-1].wall_seconds:.1f} s")
        write_timings(folder, runs)
        write_report(folder, runs, skipped, env)

    has_failed = any(run.exit_code for run in runs)
    plotted = [run.name for run in runs if ExampleMetrics(folder / run.name).series("dt")]
    if plotted and not launches.signal:
        log = folder / "plots.log"
        if launches.run("ezpz.benchmark.plots", [str(folder), *plotted], log, one_rank=True):
            say(f"The plots failed; see {log}")
            has_failed = True
    print_result(write_report(folder, runs, skipped, env))
    return 128 + launches.signal if launches.signal else int(has_failed)


def _describe_environment(chosen: BenchmarkRequest, launches: ExampleLauncher) -> dict[str, Any]:
    plan = launches.launch_for_json("--dry-run", "--json", "true")
    return {
        "format": 1,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "ezpz": __version__,
        "model": chosen.size,
        "hf_model": chosen.hf_model,
        "hosts": compress_hostlist(plan["hosts"]),
        **{key: plan[key] for key in ("ranks", "ranks_per_node", "site", "scheduler", "launcher")},
        "image": plan["image"] and {key: plan["image"].get(key) for key in ("name", "sha256")},
        # This runs on all nodes and stages the image, which would else slow the first example.
        "packages": launches.launch_for_json("-m", "ezpz.benchmark.packages"),
    }


def _skipped(chosen: BenchmarkRequest, installed: Mapping[str, str]) -> dict[str, str]:
    if missing := [name for name in RUNTIME_PACKAGES if name not in installed]:
        raise EzpzError(
            f"the ranks' Python lacks {', '.join(missing)}; add --image ezpz:cpu, "
            "or install ezpz with its `runtime` extra"
        )
    skipped = {}
    for example in chosen.examples:
        if missing := [name for name in example.packages if name not in installed]:
            reason = (
                f"the ranks' Python lacks {', '.join(missing)}; "
                "add that to `packages` in your ezpz.toml and build its image"
            )
            if not chosen.may_skip:
                raise EzpzError(f"{example.name} cannot run: {reason}")
            skipped[example.name] = reason
    return skipped
