"""What `--dry-run` prints."""

import contextlib
import json
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from ezpz.cli import options
from ezpz.cli.options import SplitArguments, split_launch_arguments
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.sites.schema import FABRIC_MODES
from ezpz.common.arguments import is_project_image
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import escape_controls, print_log_line
from ezpz.common.processes import defer_user_signals
from ezpz.engines.base import Bind
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions
from ezpz.launch.run import run_planned_launch
from ezpz.launch.walltime import find_job_end_time
from ezpz.store import submitted_run_folder

if TYPE_CHECKING:
    from ezpz.submit.job import SubmittedJob


# MERGED ezpz.cli.commands.launch
# `ezpz launch`.

_AUTO_RETRY_TIMEOUT_SECONDS = 1800
_GRACE_SECONDS = 30
# `scancel --signal=TERM` is followed by no SIGKILL.
_LONGEST_GRACE_SECONDS = 3600
_KERNEL_CACHE_MB = 1000

HELP = """Run a command on every rank of this job or machine.

Without --image it runs on the host. Everything after -- reaches the program untouched. Options
that ezpz does not know go to srun or mpiexec. `-m MODULE` runs a Python module."""
EXAMPLE = "Example: ezpz launch --image ezpz:cpu -np 4 -- python3 train.py --lr 1e-3"


class LaunchCommand(TyperCommand):
    """Shows Typer only the options of ezpz, so that it cannot take any of the program's."""

    usage_tail = "[--] COMMAND..."

    def split_arguments(
        self, words: Sequence[str], takes_value: Mapping[str, bool]
    ) -> SplitArguments:
        return split_launch_arguments(words, takes_value)

    def takes_value(self, ctx: Any) -> dict[str, bool]:
        """Return the command's options, each with whether a value follows it."""
        return {
            name: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for name in parameter.opts
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = self.split_arguments(args, self.takes_value(ctx))
        return super().parse_args(ctx, ctx.obj.own)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", self.usage_tail]

    def check(self, image: str | None) -> None:
        """Refuse, before anything starts, what is known not to work."""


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
    cpu_bind: Annotated[
        str | None,
        Option(
            metavar="SPEC",
            help="list:0-7:8-15, depth, core, numa, socket or none. Default: the site's.",
        ),
    ] = None,
    depth: Annotated[
        int | None, Option(min=1, metavar="N", help="CPUs per rank for --cpu-bind depth.")
    ] = None,
    timeout: Annotated[
        float | None,
        Option(
            min=0,
            max=1e9,
            metavar="S",
            help="End the job, and show its stacks, after so long with no output. 0: never.",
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
        str | None, Option(metavar="N|auto", help="How many of them --auto-retry may use.")
    ] = None,
    max_failover_retries: Annotated[
        int | None, Option(min=0, metavar="N", help="How often --auto-retry may try again.")
    ] = None,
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
            help="Seconds to end in after SIGINT or SIGTERM. Default: 30, or the scheduler's own.",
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
    as_json: Annotated[bool, Option("--json", help="With --dry-run: print it as JSON.")] = False,
) -> None:
    defer_user_signals()
    words: SplitArguments = ctx.obj
    counts = check_launch_options(ctx.params)
    command = command_to_launch(words, in_image=bool(image))
    if isinstance(ctx.command, LaunchCommand) and not dry_run:
        ctx.command.check(image)
    request = LaunchRequest(
        command,
        exports=options.parse_exports(exports),
        binds=bind or [],
        auto_bind=not no_auto_bind,
        cpu_bind=cpu_bind,
        launcher_flags=words.launcher,
        depth=depth,
        gpu=gpu,
        fabric=fabric,
        counts=counts,
        image=image,
        hostfile=hostfile,
        launcher=launcher,
        engine=engine,
        site=site,
        has_spares=auto_retry,
        may_query_nodes=not dry_run,
    )
    if dry_run:
        from ezpz.launch.fabric_trial import plan_with_cached_fabric

        plan = plan_with_cached_fabric(_prepare(request, dry_run=True))
        if as_json:
            print(json.dumps(plan.describe(), indent=2))
        else:
            print_plan(plan)
        return
    if timeout is None:
        timeout = _AUTO_RETRY_TIMEOUT_SECONDS if auto_retry else 0
    scheduler = active_scheduler(os.environ)
    run_options = RunOptions(
        grace=_GRACE_SECONDS if grace is None else grace,
        scheduler_grace=_LONGEST_GRACE_SECONDS if grace is None else 0,
        is_job_script=bool(scheduler and scheduler.is_job_script(os.environ)),
        timeout=timeout,
        filters=filters or (),
        log_dir=log_dir,
        record=record,
        retries=retries,
        auto_retry=auto_retry,
        spare_nodes=int(spare_nodes) if spare_nodes and spare_nodes != "auto" else None,
        max_failover_retries=max_failover_retries,
        kernel_bytes=0 if no_kernel_cache else _kernel_bytes(),
        warn_before=warn_before or 0,
        warn_signal=options.parse_warn_signal(warn_signal),
    )
    if part_of or submitted_run_folder():
        from ezpz.submit.job import SubmittedJob

        if job := SubmittedJob.find(part_of, print_log_line):
            told = run_options._replace(on_start=job.on_start, on_end_signal=job.on_end_signal)
            raise typer.Exit(job.run(lambda: _run(request, told, claim, job), timeout))
    raise typer.Exit(_run(request, run_options, claim, None).status)


def _prepare(request: LaunchRequest, dry_run: bool = False) -> PreparedLaunch:
    if is_project_image(request.image):
        from ezpz.cli.building import ensure_project_image

        request = request._replace(
            image=ensure_project_image(request.engine, request.site, dry_run)
        )
    return prepare_launch(request)


def _run(
    request: LaunchRequest, run_options: RunOptions, claims: bool, job: "SubmittedJob | None"
) -> LaunchOutcome:
    prepared = _prepare(request)
    if warn_before := run_options.warn_before:
        if (warn_at := find_job_end_time(os.environ, print_log_line) - warn_before) <= time.time():
            print_log_line(
                f"The job has less than {warn_before:g} s left, so nothing is started.", "W"
            )
            return LaunchOutcome(128 + signal.SIGUSR1, notice=signal.SIGUSR1)
        run_options = run_options._replace(warn_at=warn_at)
    with contextlib.ExitStack() as stack:
        if claims or len(prepared.layout.hosts) < len(prepared.here.allocation.hosts):
            from ezpz.launch.claims import claim_resources, warn_if_node_is_shared

            if claims:
                prepared = claim_resources(prepared, stack)
            else:
                warn_if_node_is_shared(prepared, stack)
        if job:
            prepared = job.adapt(prepared)
        return run_planned_launch(prepared, prepared.plan(), run_options, job.record if job else {})


def _kernel_bytes() -> int:
    return math.ceil(
        read_positive_number(os.environ, "EZPZ_KERNEL_CACHE_MB", _KERNEL_CACHE_MB) * 1e6
    )


def check_launch_options(given: Mapping[str, Any]) -> RankCounts:
    """Refuse what is wrong on any machine."""
    options.parse_warn_signal(given["warn_signal"])
    if given["as_json"] and not given["dry_run"]:
        raise UsageError("--json prints the plan; add --dry-run")
    if given["fabric"] not in FABRIC_MODES and not given["image"]:
        raise UsageError(
            f"--fabric {given['fabric']} is no mode, and a recipe is for an image; "
            f"add --image, or choose {', '.join(FABRIC_MODES)}"
        )
    for bind in () if given["image"] else Bind.parse_all(given["bind"] or ()):
        if bind.options == "ro" or bind.seen_at(".") != os.path.normpath(bind.source):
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
    if not words.command:
        flags = f" ({shlex.join(words.launcher)} went to the launcher)" if words.launcher else ""
        raise EzpzError(f"no command to launch{flags}; try `ezpz launch -- python3 train.py`")
    if words.command[0] == "-m":
        return ["python3" if in_image else sys.executable, *words.command]
    return words.command


def add_to(app: typer.Typer) -> None:
    app.command(cls=LaunchCommand, help=HELP, epilog=EXAMPLE)(launch)


# MERGED ezpz.cli.render.plan
# What `--dry-run` prints.


def print_plan(plan: LaunchPlan) -> None:
    facts = plan.describe()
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
        print(f"{label:<10} {escape_controls(text)}")
