"""`ezpz submit`."""

import contextlib
import glob
import os
import re
import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ezpz.cli import building, launch, options
from ezpz.cli.building import warn
from ezpz.cli.options import SplitArguments, split_launch_arguments, use_site
from ezpz.cluster.allocation import LAUNCHER_NAMES, Allocation
from ezpz.cluster.cpu_binding import parse_cpu_binding
from ezpz.cluster.gpus import VENDOR_NAMES
from ezpz.cluster.schedulers import SLURM
from ezpz.cluster.schedulers.base import JobId, Scheduler
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions
from ezpz.cluster.sites import choose_site
from ezpz.cluster.sites.schema import Site
from ezpz.common.arguments import is_project_image
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError, UsageError, did_you_mean
from ezpz.common.text import SCRIPT_LIMIT, read_text
from ezpz.engines import engine_class, engine_names, find_site_engine
from ezpz.engines.site_tools import has_container_engine
from ezpz.fabric.choice import check_recipe_name
from ezpz.fabric.default_recipes import DEFAULT_RECIPE_NAMES, USER_RECIPE
from ezpz.launch.plan import require_one_world
from ezpz.launch.prepare import find_launcher_in_script
from ezpz.launch.request import RankCounts
from ezpz.launch.resources import choose_layout
from ezpz.node.nested import find_nested_launcher
from ezpz.store import Store
from ezpz.submit import script as batch
from ezpz.submit.job_setup import EZPZ_COMMAND, JobSetup
from ezpz.submit.submission import LiveFiles, Submission, submit_script

HELP = """Submit a job that launches a command, or submit a .sh, .bash or .job script as it is.

Options that are not listed here, such as -ppn and --auto-retry, go to `ezpz launch`. Those of
sbatch or qsub, such as --output or -l select=2, become directives."""
EXAMPLE = "Example: ezpz submit -N 2 -t 00:30:00 -A PROJECT --image ezpz -- python3 train.py"

_WARNING_SECONDS = 300


class SubmitCommand(launch.LaunchCommand):
    usage_tail = "[LAUNCH OPTIONS] [--] COMMAND... | SCRIPT"

    def split_arguments(
        self, words: Sequence[str], takes_value: Mapping[str, bool]
    ) -> SplitArguments:
        # --exclude and its kin are sbatch's here. The launch refuses those that are left.
        found = split_launch_arguments(words, takes_value, refuses_placement=False)
        if not found.command and found.launcher and _is_job_script(found.launcher[-1]):
            found.command = [found.launcher.pop()]  # As in `-l select=2 job.sh`.
        return found


def _is_job_script(word: str) -> bool:
    return Path(word).suffix.lower() in (".sh", ".bash", ".job")


def submit(
    ctx: typer.Context,
    nodes: Annotated[
        int | None, Option("-N", "--nodes", min=1, metavar="N", help="Default: 1.")
    ] = None,
    walltime: Annotated[
        str | None, Option("-t", "--time", metavar="HH:MM:SS", help="Default: 01:00:00.")
    ] = None,
    queue: Annotated[
        str | None, Option("-q", "--queue", metavar="NAME", help="Default: the site's, else debug.")
    ] = None,
    account: Annotated[
        str | None,
        Option(
            "-A", "--account", metavar="NAME", help="Default: PBS_ACCOUNT, SLURM_ACCOUNT, PROJECT."
        ),
    ] = None,
    filesystems: Annotated[
        str | None, Option(metavar="A:B", help="For PBS. Default: the site's, else home.")
    ] = None,
    job_name: Annotated[str | None, Option(metavar="NAME", help="Default: the program's.")] = None,
    scheduler: Annotated[str | None, Option(metavar="PBS|SLURM", help="Default: detected.")] = None,
    image: options.Image = None,
    site: options.Site = None,
    env: Annotated[
        str | None,
        Option(
            metavar="FILE|COMMAND",
            help="Set-up for the job. Default: EZPZ_SETUP_ENV, else with no image ezpz_setup_env.",
        ),
    ] = None,
    no_launch: Annotated[
        bool, Option("--no-launch", help="Run the command once, without `ezpz launch`.")
    ] = False,
    gpus_per_node: Annotated[
        str | None, Option(metavar="N", help="GPUs on each node; for Slurm also as a100:4.")
    ] = None,
    cpus_per_task: Annotated[
        int | None, Option("-c", "--cpus-per-task", min=1, metavar="N", help="CPUs for each rank.")
    ] = None,
    mem: Annotated[str | None, Option(metavar="SIZE", help="Memory of each node, as 64G.")] = None,
    constraint: Annotated[
        str | None,
        Option("-C", "--constraint", metavar="TEXT", help="A feature; for PBS, KEY=VALUE."),
    ] = None,
    dependency: Annotated[
        str | None, Option("--dependency", metavar="KIND:JOB", help="As afterok:123.")
    ] = None,
    array: Annotated[
        str | None, Option("-a", "--array", metavar="0-9", help="A job array.")
    ] = None,
    directives: Annotated[
        list[str] | None,
        Option("--directive", metavar="TEXT", help="Any option of sbatch or qsub. Repeatable."),
    ] = None,
    max_jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Go on in a new job after the wall time or a lost node."),
    ] = None,
    warn_before: options.WarnBefore = None,
    warn_signal: options.WarnSignal = None,
    live: Annotated[
        bool, Option("--live", help="Run the code as it is when a job starts, not as it is now.")
    ] = False,
    live_paths: Annotated[
        list[str] | None,
        Option("--live-path", metavar="PATH", help="The same for a file, folder or pattern."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the script; submit nothing.")] = False,
) -> None:
    words: SplitArguments = ctx.obj
    if not words.command:
        raise EzpzError("no command to submit; put it after --, as in `ezpz submit -- ./train`")
    for pattern in (one for one in live_paths or () if not glob.glob(one)):  # noqa: PTH207 (may be absolute)
        warn(f"--live-path {pattern} matches no file")
    found = choose_site(site, socket.gethostname(), os.environ)
    chosen = batch.choose_scheduler(scheduler, found)
    launch_words, more = batch.split_directives(
        words.launcher, chosen, _launch_command().takes_value(ctx)
    )
    if warn_signal is not None:
        launch_words = [*launch_words, "--warn-signal", warn_signal]
    request = JobRequest(
        *(nodes, walltime, queue, account, filesystems, job_name),
        *(gpus_per_node, cpus_per_task, mem, constraint, dependency, array),
        directives=[*more, *(directives or ())],
        is_chain=bool(max_jobs),
    )
    command = ["python3", *words.command] if words.command[0] == "-m" else words.command
    job = Submission(chosen, found, request, command, live=LiveFiles(live, live_paths or ()))
    chosen.typed_options(request, found)  # Refuse a bad value before anything is built.
    is_own_image = image and image != os.environ.get("EZPZ_IMAGE")
    has_launch_options = launch_words or is_own_image or max_jobs or warn_before
    is_script = _is_job_script(command[0])
    if is_script and len(command) > 1 and _header_of(Path(command[0]), chosen):
        raise UsageError(
            f"{command[0]} has a header, which a command's arguments would leave unread; submit it "
            f"alone or with {chosen.submitter}, or run it on every rank with `-- bash {command[0]}`"
        )
    if is_script and len(command) == 1:
        if has_launch_options:
            raise UsageError(
                f"{command[0]} is submitted as it is; put the launch options in it, "
                f"or run it on every rank with `-- bash {command[0]}`"
            )
        _submit_script(job, Path(command[0]), dry_run)
        return

    job.setup = JobSetup.choose(env, bool(image) and not no_launch)
    if no_launch and has_launch_options:
        raise UsageError("--no-launch leaves no launch for the other options; drop one")
    if not no_launch:
        job.max_jobs, job.warn_before = max_jobs, _warning_seconds(job, max_jobs, warn_before)
        if is_project_image(image):
            use_site(site)
        _add_launch(ctx, job, image, [*(["--site", site] if site else []), *launch_words], dry_run)
    _submit(job, dry_run)


def _submit(job: Submission, dry_run: bool) -> None:
    job_id = None if dry_run else job.submit(warn)
    print(job.shown(), end="")
    if job_id and job.max_jobs:
        building.say(f"this is the run {job.run_id}; see `ezpz runs`")
    if job_id:
        _report(job.scheduler, job_id)


def _header_of(script: Path, scheduler: Scheduler) -> SchedulerOptions:
    return scheduler.read_header(_read_script(script)) if script.is_file() else {}


def _read_script(script: Path) -> str:
    return read_text(script, SCRIPT_LIMIT, errors="replace")


def _submit_script(job: Submission, script: Path, dry_run: bool) -> None:
    if not script.is_file():
        raise EzpzError(f"there is no script {script}; check its path")
    scheduler, request = job.scheduler, job.request
    own = scheduler.read_header(text := _read_script(script))
    flags = scheduler.options_for_script(request, scheduler.typed_options(request, job.site), own)
    if dry_run:
        print(scheduler.submitter, *filter(None, (one.text for one in flags.values())), script)
    else:
        if "launch" not in text and not job.live.everything:
            building.say(f"only `ezpz launch` runs the code as it is now, and {script} has none")
        _report(scheduler, submit_script(scheduler, script, text, flags, job.live, warn))


def _warning_seconds(job: Submission, max_jobs: int | None, asked: int | None) -> int:
    """Return how long before the wall time the ranks are warned. Without either flag: never."""
    if max_jobs and job.summary.array:
        raise UsageError("--max-jobs and --array exclude each other; submit each run by itself")
    if asked == 0 or not (asked or max_jobs):
        return 0
    if not (seconds := job.summary.seconds):
        raise UsageError("a warning needs to know the job's time; give --time")
    if asked and asked >= seconds:
        raise UsageError(f"--warn-before {asked} is all of the job's {seconds} s; ask for less")
    return asked or max(1, min(_WARNING_SECONDS, seconds // 4))


def _add_launch(
    ctx: typer.Context, job: Submission, image: str | None, words: list[str], dry_run: bool
) -> None:
    """Check the launch, and tie the job to the image and the engine that it has here and now."""
    named = ["--image", image] if image else []
    given, counts = _check_launch(ctx, [*named, *words, "--", *job.command], job)
    if job.max_jobs and given["claim"]:
        raise UsageError("--claim is for launches that share a job; drop it")
    per_node, nodes = counts.per_node, counts.nodes or job.summary.nodes
    if counts.ranks and nodes and not per_node and (counts.nodes or not counts.fills_nodes):
        per_node = -(-counts.ranks // nodes)
    job.request = job.request._replace(
        ranks_per_node=per_node or None, survives_lost_nodes=given["auto_retry"]
    )
    if is_project_image(image):
        image = _project_image(job, given["engine"], dry_run)
    if image:
        job.image, job.first_lines = image, _engine_lines(job.site, given["engine"])
        named = ["--image", image if job.build else _pinned(image, job.site)]
    job.launch_words = [*named, *words]


def _pinned(image: str, site: Site | None) -> str:
    """A build while the job waits would move a tag."""
    reference = (
        f"ezpz:{site.gpus.vendor}" if image == "ezpz" and site and site.gpus.vendor else image
    )
    with contextlib.suppress(EzpzError):
        if "@sha256:" not in image and (stored := Store().find(reference)):
            return f"{reference.partition(':')[0]}@sha256:{stored.sha256}"
        if "@sha256:" not in image and Path(image).is_file():
            return f"{image}@sha256:{Store().resolve(image).sha256}"
    return image


def _engine_lines(site: Site | None, wanted: str | None) -> list[str]:
    """The job's login shell resets PATH, on which another engine may then come first."""
    if site and site.container.engine:
        return []
    try:
        engine = find_site_engine(site, wanted)
    except EzpzError:
        return []
    folder = shlex.quote(str(Path(engine.program).parent))
    return [f'export EZPZ_ENGINE={engine.name} PATH="$PATH":{folder}']


def _project_image(job: Submission, engine: str | None, dry_run: bool) -> str:
    """Return its name. If it takes a job to build it, `job` waits for that one."""
    from ezpz.project.config import find_project

    if dry_run:
        return find_project().tag
    order = building.order_of_project()
    if not (image := building.current_image(order)) and has_container_engine(engine):
        image, _ = building.build_image(order, engine)
    if image:
        return image.name
    building.say("this node has no container engine, so a job of one node builds the image first")
    command = [
        *shlex.split(EZPZ_COMMAND),
        "image",
        "build",
        *(["--engine", engine] if engine else []),
    ]
    small = job.scheduler.single_node_request(job.request, job.site)._replace(name="ezpz-build")
    small = small._replace(queue=batch.queue_beside(job.site, job.summary.queue) or small.queue)
    job.build = Submission(job.scheduler, job.site, small, command, job.setup, job.live)
    _submit(job.build, dry_run=False)
    return find_project().tag


def _report(scheduler: Scheduler, job: JobId) -> None:
    print(f"Submitted job {job.number}", flush=True)
    if why := scheduler.explain_stuck_job(os.environ, job):
        raise EzpzError(why)


def _launch_command() -> launch.LaunchCommand:
    launch.add_to(app := typer.Typer(add_completion=False))
    command = typer.main.get_command(app)
    assert isinstance(command, launch.LaunchCommand)
    return command


def _check_launch(
    ctx: typer.Context, words: list[str], submission: Submission
) -> tuple[dict[str, Any], RankCounts]:
    """Refuse now what would fail after hours in the queue."""
    site, nodes = submission.site, submission.summary.nodes
    context = _launch_command().make_context("launch", words, ctx.parent)
    given = context.params
    if submission.scheduler is SLURM and given["launcher"] in (None, "srun"):
        _check_with_srun(context.obj.launcher)
    counts = launch.check_launch_options(given)
    options.parse_exports(given["exports"])
    recipes = [one.name for one in site.fabric.recipes] if site else []
    check_recipe_name(given["fabric"], [USER_RECIPE, *(recipes or DEFAULT_RECIPE_NAMES)])
    parse_cpu_binding(given["cpu_bind"] or "none")
    vendors = (*VENDOR_NAMES, "none")
    for name, choices in (
        ("launcher", LAUNCHER_NAMES),
        ("engine", engine_names()),
        ("gpu", vendors),
    ):
        if given[name] and given[name] not in choices:
            raise UsageError(
                f"unknown --{name} {given[name]}; {did_you_mean(given[name], choices)}"
            )
    is_told = counts.per_node or counts.nodes or not counts.fills_nodes
    if nodes and is_told and not given["hostfile"]:
        job = Allocation({f"node{number + 1}": 1 for number in range(min(nodes, 100_000))}, "any")
        nested = find_nested_launcher(submission.command) or find_launcher_in_script(
            submission.command
        )
        require_one_world(nested, len(choose_layout(job, counts, {}).hosts))
    engine = given["engine"] or os.environ.get("EZPZ_ENGINE") or (site and site.container.engine)
    image = "ezpz" if is_project_image(given["image"]) else given["image"] or "ezpz"
    may_be_pulled = "://" in image or (engine and engine_class(engine).has_store)
    if image != "ezpz" and (
        not may_be_pulled or image.startswith("ezpz:") or image.endswith(".sif")
    ):
        Store().resolve(image)
    return given, counts


def _check_with_srun(flags: list[str]) -> None:
    if not (flags and (srun := find_program("srun"))):
        return
    with contextlib.suppress(subprocess.TimeoutExpired):
        argv = [srun, *flags, "--version"]
        answer = subprocess.run(argv, capture_output=True, errors="replace", timeout=10).stderr
        if odd := re.search(r"(unrecognized|invalid) option.*|option .* is ambiguous", answer):
            raise UsageError(
                f"neither ezpz nor srun knows one of {shlex.join(flags)} ({odd[0]}); correct it, "
                "or give an option of sbatch with --directive"
            )


def add_to(app: typer.Typer) -> None:
    app.command(cls=SubmitCommand, help=HELP, epilog=EXAMPLE)(submit)
