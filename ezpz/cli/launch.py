"""The command `ezpz launch`.

To add a flag, add a parameter to `launch`, and a field of the same name to `LaunchRequest` or
`RunOptions` in `launch/request.py`. The value is passed on by that name.
"""

import functools
import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from ezpz.cli import options
from ezpz.cli.options import SplitArguments, split_launch_arguments
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.sites.schema import FABRIC_MODES
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import escape_controls, print_json, print_result
from ezpz.common.processes import defer_sigusr_signals
from ezpz.engines.base import Bind
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions
from ezpz.launch.run import run_launch
from ezpz.store import submitted_run_folder

# The scheduler's SIGTERM needs a limit too, since no SIGKILL follows `scancel --signal=TERM`.
_LONGEST_GRACE_SECONDS = 3600
_CPU_BIND_HELP = "list:0-7:8-15, depth, core, numa, socket or none. Default: the site's."


class LaunchCommand(TyperCommand):
    """A command that ends in the user's own command line, which Typer must not parse."""

    usage_tail = "[--] COMMAND..."

    def split_arguments(
        self, words: Sequence[str], takes_value: Mapping[str, bool]
    ) -> SplitArguments:
        """Separate ezpz's options from the launcher's flags and the user's command."""
        return split_launch_arguments(words, takes_value)

    def takes_value_by_option(self, ctx: Any) -> dict[str, bool]:
        """Return the command's options, each with whether a value follows it."""
        return {
            name: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for name in (*parameter.opts, *parameter.secondary_opts)
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = self.split_arguments(args, self.takes_value_by_option(ctx))
        return super().parse_args(ctx, ctx.obj.own)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", self.usage_tail]

    def check_required_packages(self, image: str | None) -> None:
        """Raise before launching if the command cannot work in `image` (None means on the host)."""


def launch(
    ctx: typer.Context,
    image: options.Image = None,
    ranks: options.Ranks = None,
    per_node: options.PerNode = None,
    nodes: options.Nodes = None,
    hostfile: options.Hostfile = None,
    exports: options.Exports = None,
    bind: options.Binds = None,
    no_auto_bind: options.NoAutoBind = False,
    site: options.Site = None,
    launcher: options.Launcher = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
    fabric: Annotated[
        str,
        Option(
            metavar="MODE|RECIPE",
            help="auto tries the site's recipes for its fast network, and warns if none works; "
            "require refuses TCP; tcp, or a recipe's name, is used with no trial.",
        ),
    ] = "auto",
    cpu_bind: Annotated[str | None, Option(metavar="SPEC", help=_CPU_BIND_HELP)] = None,
    depth: Annotated[
        int | None, Option(min=1, metavar="N", help="CPUs per rank for --cpu-bind depth.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(
            min=0,
            max=1e9,
            metavar="S",
            help="End the job after this long with no progress. 0: never. Default: with retries, "
            "a time that is learned from the run.",
        ),
    ] = None,
    retries: Annotated[
        int, Option(min=0, metavar="N", help="Run again after a failure, up to N times.")
    ] = 0,
    auto_retry: Annotated[
        bool,
        Option("--auto-retry", help="Replace failed nodes with those that -np or -nh leave over."),
    ] = False,
    spare_nodes: Annotated[
        str | None, Option(metavar="N|auto", help="How many spare nodes --auto-retry may use.")
    ] = None,
    max_failover_retries: Annotated[
        int | None, Option(min=0, metavar="N", help="How often --auto-retry may try again.")
    ] = None,
    no_observer: Annotated[
        bool, Option("--no-observer", help="Do not watch the ranks' steps and collectives.")
    ] = False,
    independent: options.Independent = False,
    once_per_node: options.OncePerNode = None,
    filters: Annotated[
        list[str] | None,
        Option("--filter", metavar="TEXT", help="Leave out lines with this text. Repeatable."),
    ] = None,
    log_dir: options.LogDir = None,
    record: options.RecordFile = None,
    grace: Annotated[
        float | None,
        Option(
            min=0,
            max=86400,
            metavar="S",
            help="How long ranks get after SIGINT or SIGTERM. Default: 30, or the scheduler's own.",
        ),
    ] = None,
    no_kernel_cache: Annotated[
        bool,
        Option("--no-kernel-cache", help="Neither keep compiled kernels, nor send earlier ones."),
    ] = False,
    claim: Annotated[
        bool,
        Option("--claim", help="Take nodes and GPUs that no other launch has claimed, or wait."),
    ] = False,
    warn_before: options.WarnBefore = None,
    warn_signal: options.WarnSignal = None,
    part_of: Annotated[Path | None, Option(hidden=True)] = None,
    # Output is always passed on in whole lines.
    line_buffer: Annotated[bool, Option("--line-buffer", hidden=True)] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and run nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="With --dry-run: print JSON.")] = False,
) -> None:
    """Run a command on every rank of this job or machine.

    Without --image it runs on the host. Everything after -- reaches the program untouched. Options
    that ezpz does not know go to srun or mpiexec. `-m MODULE` runs a Python module.
    """
    given = dict(locals())
    defer_sigusr_signals()
    counts = validated_rank_counts(given)
    command = command_to_launch(ctx.obj, in_image=bool(image))
    if isinstance(ctx.command, LaunchCommand) and not dry_run:
        ctx.command.check_required_packages(image)
    request = LaunchRequest(**_fields_of(LaunchRequest, given))._replace(
        command=command,
        launcher_flags=ctx.obj.launcher,
        counts=counts,
        exports=options.parse_exported_variables(exports),
        binds=bind or [],
        auto_bind=not no_auto_bind,
        has_spares=auto_retry,
        may_query_nodes=not dry_run,
    )
    if dry_run:
        from ezpz.launch.fabric_trial import plan_with_cached_fabric

        plan = plan_with_cached_fabric(prepare_launch(request, os.environ))
        if as_json:
            print_json(plan.as_json_dict())
        else:
            print_launch_plan(plan)
        return
    scheduler, kernel_mb = active_scheduler(os.environ), 0.0
    if not no_kernel_cache:
        kernel_mb = read_positive_number(os.environ, "EZPZ_KERNEL_CACHE_MB", 1000)
    run_options = RunOptions(**_fields_of(RunOptions, given))._replace(
        scheduler_grace=_LONGEST_GRACE_SECONDS if grace is None else 0,
        ends_hangs=timeout is None and bool(retries or auto_retry),
        observer=not no_observer,
        is_job_script=bool(scheduler and scheduler.is_job_script(os.environ)),
        spare_nodes=int(spare_nodes) if spare_nodes and spare_nodes != "auto" else None,
        kernel_bytes=math.ceil(kernel_mb * 1e6),
        warn_signal=options.parse_warn_signal(warn_signal),
    )
    job = None
    if part_of or submitted_run_folder():
        from ezpz.submit.job import SubmittedJob

        job = SubmittedJob.find(part_of, os.environ)
    if job:
        run_options = run_options._replace(on_start=job.on_start, on_end_signal=job.on_end_signal)
    run = functools.partial(run_launch, request, run_options, os.environ, job)
    raise typer.Exit(job.run(run) if job else run().status)


def _fields_of(kind: type[LaunchRequest | RunOptions], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user gave and that are named like a field of `kind`."""
    return {name: given[name] for name in kind._fields if given.get(name) is not None}


def validated_rank_counts(given: Mapping[str, Any]) -> RankCounts:
    """Refuse the options of `ezpz launch` that conflict, and return the rank counts."""
    options.parse_warn_signal(given["warn_signal"])
    if given["as_json"] and not given["dry_run"]:
        raise UsageError("--json prints the plan; add --dry-run")
    if given["fabric"] not in FABRIC_MODES and not given["image"]:
        raise UsageError(
            f"--fabric {given['fabric']} is no mode, and a recipe is for an image; "
            f"add --image, or choose {', '.join(FABRIC_MODES)}"
        )
    for bind in () if given["image"] else Bind.parse_all(given["bind"] or ()):
        if bind.options == "ro" or bind.container_path(".") != os.path.normpath(bind.source):
            raise UsageError(
                f"--bind {bind} can move or guard a path only in a container; "
                "add --image, or drop it"
            )
    auto_retry, spares = given["auto_retry"], given["spare_nodes"]
    if not auto_retry and (spares or given["max_failover_retries"] is not None):
        raise UsageError("--spare-nodes and --max-failover-retries need --auto-retry; add it")
    if spares not in (None, "auto") and not str(spares).isdecimal():
        raise UsageError(f"--spare-nodes {spares} is no count; give a number, or auto")
    if auto_retry and given["retries"]:
        raise EzpzError("--auto-retry and --retries exclude each other; give one")
    if auto_retry and not (given["ranks"] or given["nodes"]):
        raise EzpzError("--auto-retry must know which nodes are spare; add -nh or -np")
    if given["claim"] and auto_retry:
        raise UsageError(
            "--auto-retry takes the other nodes as spares; with --claim, use --retries"
        )
    ranks, per_node, nodes = given["ranks"], given["per_node"], given["nodes"]
    if given["claim"] and not (ranks or nodes):
        nodes = 1
    return RankCounts(ranks, per_node, nodes, fills_nodes=auto_retry or given["claim"])


def command_to_launch(words: SplitArguments, in_image: bool) -> list[str]:
    """Return the command that the ranks run. `-m MODULE` gets a Python put before it."""
    if not words.command:
        flags = f" ({shlex.join(words.launcher)} went to the launcher)" if words.launcher else ""
        raise EzpzError(f"no command to launch{flags}; try `ezpz launch -- python3 train.py`")
    if words.command[0] == "-m":
        return ["python3" if in_image else sys.executable, *words.command]
    return words.command


def print_launch_plan(plan: LaunchPlan) -> None:
    """Print the table of `ezpz launch --dry-run`, which shows what would run, where and how."""
    facts = plan.as_json_dict()
    rows = [("layout", plan.summary)]
    if plan.nested:
        rows.append(("tasks", f"one {plan.nested.name} per node, with its rendezvous set"))
    if plan.binding:
        rows.append(("cpu-bind", plan.binding.text))
    if container := plan.container:
        image = container.image
        digest = f" (sha256:{image.sha256[:12]})" if image.sha256 else ""
        rows.append(("image", image.name + digest))
        if container.staged_path:
            rows.append(("stage", f"{facts['image']['path']} to {container.name}"))
        rows.append(("container", shlex.join(facts["container_argv"])))
    if plan.auto_bind_message:
        rows.append(("binds", plan.auto_bind_message))
    fabric = plan.fabric
    if fabric.proof:
        rows.append(("fabric", f"recipe {fabric.recipe}: {fabric.proof}"))
    elif fabric.name and fabric.recipe:
        rows.append(("fabric", f"recipe {fabric.recipe} for {fabric.name}, not yet proved"))
    elif fabric.name:
        rows.append(("fabric", f"{fabric.name}, as your modules set it up"))
    rows.append(("launcher", shlex.join(facts["argv"])))
    rows += [("env", f"{k}={shlex.quote(v)}") for k, v in facts["env"].items()]
    if plan.unset:
        rows.append(("unset", " ".join(plan.unset)))
    rows += [("note", note) for note in plan.notes]
    for label, text in rows:
        print_result(f"{label:<10} {escape_controls(text)}")


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz launch` to the Typer app."""
    example = "Example: ezpz launch --image ezpz:cpu -np 4 -- python3 train.py --lr 1e-3"
    app.command(cls=LaunchCommand, epilog=example)(launch)
