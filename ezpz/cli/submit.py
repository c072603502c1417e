"""The `ezpz submit` command, which queues a command or a job script."""

import glob
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ezpz.cli import launch, options
from ezpz.cli.options import SplitArguments, split_launch_arguments
from ezpz.cluster.schedulers.base import JobId
from ezpz.cluster.schedulers.request import JobRequest
from ezpz.cluster.sites import choose_site
from ezpz.common.arguments import means_project_image
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import print_result, say, warn
from ezpz.engines import building
from ezpz.engines.site_tools import has_container_engine, set_site_env_var
from ezpz.submit.checks import check_submitted_launch
from ezpz.submit.job_setup import JobSetup
from ezpz.submit.script import choose_scheduler, split_scheduler_options
from ezpz.submit.snapshot import read_script
from ezpz.submit.submission import Submission

_ACCOUNT_HELP = "Default: PBS_ACCOUNT, SLURM_ACCOUNT, PROJECT."
_ENV_HELP = "Set-up for the job. Default: EZPZ_SETUP_ENV, else with no image ezpz_setup_env."


class _SubmitCommand(launch.LaunchCommand):
    usage_tail = "[LAUNCH OPTIONS] [--] COMMAND... | SCRIPT"

    def split_arguments(
        self, words: Sequence[str], takes_value: Mapping[str, bool]
    ) -> SplitArguments:
        # --exclude and its kin are sbatch's here. The launch refuses those that are left.
        found = split_launch_arguments(words, takes_value, refuses_placement=False)
        if not found.command and found.launcher and _is_job_script(found.launcher[-1]):
            found.command = [found.launcher.pop()]  # As in `-l select=2 job.sh`.
        return found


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
        str | None, Option("-A", "--account", metavar="NAME", help=_ACCOUNT_HELP)
    ] = None,
    filesystems: Annotated[
        str | None, Option(metavar="A:B", help="For PBS. Default: the site's, else home.")
    ] = None,
    job_name: Annotated[str | None, Option(metavar="NAME", help="Default: the program's.")] = None,
    scheduler: Annotated[str | None, Option(metavar="PBS|SLURM", help="Default: detected.")] = None,
    image: options.Image = None,
    site: options.Site = None,
    env: Annotated[str | None, Option(metavar="FILE|COMMAND", help=_ENV_HELP)] = None,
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
    """Submit a job that launches a command, or submit a .sh, .bash or .job script as it is.

    Options that are not listed here, such as -ppn and --auto-retry, go to `ezpz launch`. Those of
    sbatch or qsub, such as --output or -l select=2, become directives.
    """
    words: SplitArguments = ctx.obj
    if not words.command:
        raise EzpzError("no command to submit; put it after --, as in `ezpz submit -- ./train`")
    for pattern in live_paths or ():
        if not glob.glob(pattern):  # noqa: PTH207 (may be absolute)
            warn(f"--live-path {pattern} matches no file")
    found_site = choose_site(site, socket.gethostname(), os.environ)
    chosen = choose_scheduler(scheduler, found_site, os.environ)
    launch_options = _launch_command(ctx).takes_value_by_option(ctx)
    launch_words, typed_directives = split_scheduler_options(words.launcher, chosen, launch_options)
    if warn_signal is not None:
        launch_words += ["--warn-signal", warn_signal]
    request = JobRequest(
        *(nodes, walltime, queue, account, filesystems, job_name),
        *(gpus_per_node, cpus_per_task, mem, constraint, dependency, array),
        directives=[*typed_directives, *(directives or ())],
        is_chain=bool(max_jobs),
    )
    chosen.request_to_options(request, found_site)  # Refuse a bad value before anything is built.
    command = ["python3", *words.command] if words.command[0] == "-m" else words.command
    job = Submission(chosen, found_site, request, command, os.environ, live, live_paths or ())
    is_image_typed = image and image != os.environ.get("EZPZ_IMAGE")
    has_launch_options = bool(launch_words or is_image_typed or max_jobs or warn_before)
    if _is_job_script(command[0]):
        _refuse_misused_script(job, has_launch_options)
        if len(command) == 1:
            _submit_own_script(job, Path(command[0]), dry_run)
            return
    job.setup = JobSetup.choose(env, bool(image) and not no_launch, os.environ)
    if no_launch and has_launch_options:
        raise UsageError("--no-launch leaves no launch for the other options; drop one")
    if not no_launch:
        job.set_max_jobs_and_warning(max_jobs, warn_before)
        if means_project_image(image):
            set_site_env_var(site)
        _add_launch(ctx, job, image, [*(["--site", site] if site else []), *launch_words], dry_run)
    _submit(job, dry_run)


def _is_job_script(word: str) -> bool:
    return Path(word).suffix.lower() in (".sh", ".bash", ".job")


def _refuse_misused_script(job: Submission, has_launch_options: bool) -> None:
    name, *arguments = job.command
    remedy = f"or run it on every rank with `-- bash {name}`"
    if has_launch_options and not arguments:
        raise UsageError(f"{name} is submitted as it is; put the launch options in it, {remedy}")
    script = Path(name)
    if arguments and script.is_file() and job.scheduler.parse_directives(read_script(script)):
        raise UsageError(
            f"{name} has a header, which a command's arguments would leave unread; submit it "
            f"alone or with {job.scheduler.submitter}, {remedy}"
        )


def _submit_own_script(job: Submission, script: Path, dry_run: bool) -> None:
    if not script.is_file():
        raise EzpzError(f"there is no script {script}; check its path")
    text = read_script(script)
    if dry_run:
        flags = (option.text for option in job.header_overrides(text).values() if option.text)
        print_result(" ".join([job.scheduler.submitter, *flags, str(script)]))
    else:
        _report(job, job.submit_user_script(script, text))


def _submit(job: Submission, dry_run: bool) -> None:
    job_id = None if dry_run else job.submit()
    print_result(job.redacted_script().removesuffix("\n"))
    if job_id:
        _report(job, job_id)


def _report(job: Submission, job_id: JobId) -> None:
    if job.max_jobs:
        say(f"this is the run {job.run_id}; see `ezpz runs`")
    print_result(f"Submitted job {job_id.number}")
    if why := job.scheduler.why_job_cannot_start(os.environ, job_id):
        raise EzpzError(why)


def _launch_command(ctx: Any) -> launch.LaunchCommand:
    command: launch.LaunchCommand = ctx.parent.command.commands["launch"]
    return command


def _add_launch(
    ctx: typer.Context, job: Submission, image: str | None, words: list[str], dry_run: bool
) -> None:
    # The job will give these words to `ezpz launch`, so that command's own parser checks them.
    line = [*(["--image", image] if image else []), *words, "--", *job.command]
    parsed = _launch_command(ctx).make_context("launch", line, ctx.parent)
    given, engine = parsed.params, parsed.params["engine"]
    counts = launch.validated_rank_counts(given)
    options.parse_exported_variables(given["exports"])
    check_submitted_launch(job, given, counts, parsed.obj.launcher)
    job.request_ranks_per_node(counts, given["auto_retry"])
    if means_project_image(image):
        image = _project_image(job, engine, dry_run)
    job.set_launch(image, engine, words)


def _project_image(job: Submission, engine: str | None, dry_run: bool) -> str:
    """Return the name of the project's image, which is built here or else by a job of its own."""
    from ezpz.project.config import find_project

    if not dry_run:
        order = building.project_build_request()
        if image := building.find_current_project_image(order):
            return image.name
        if has_container_engine(engine):
            return building.build_image(order, engine)[0].name
        say("this node has no container engine, so a job of one node builds the image first")
        _submit(job.add_image_build_job(engine), dry_run=False)
    return find_project().tag


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz submit` to the command line, and `ezpz launch`, whose options it passes on."""
    if not any(command.callback is launch.launch for command in app.registered_commands):
        launch.register_commands(app)
    example = "Example: ezpz submit -N 2 -t 00:30:00 -A PROJECT --image ezpz -- python3 train.py"
    app.command(cls=_SubmitCommand, epilog=example)(submit)
