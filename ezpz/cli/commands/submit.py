"""`ezpz submit`."""

import dataclasses
import os
import shlex
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, cast

import typer
from typer import Option

from ezpz.cli import building, options
from ezpz.cli.building import warn
from ezpz.cli.commands import launch
from ezpz.cli.site_tools import has_engine, use_site
from ezpz.cli.words import UsageError, Words
from ezpz.cluster.adapters import MADE_RECIPES
from ezpz.cluster.allocation import Allocation
from ezpz.cluster.binding import parse_binding
from ezpz.cluster.gpus import VENDOR_NAMES
from ezpz.cluster.launchers import LAUNCHER_NAMES
from ezpz.cluster.secrecy import hide_words
from ezpz.cluster.sites import choose_site
from ezpz.cluster.sites.schema import Site
from ezpz.engines import engine_kind, engine_names
from ezpz.errors import EzpzError, did_you_mean
from ezpz.images.store import Store
from ezpz.launch.planning.fabric import check_recipe_name
from ezpz.launch.planning.layout import choose_layout
from ezpz.launch.planning.recipes import OWN
from ezpz.launch.submit import batch, queueing
from ezpz.launch.submit.job_setup import EZPZ_COMMAND

HELP = """Submit a job that launches a command, or submit a .sh, .bash or .job script as it is.

Options that are not listed here, such as -ppn and --auto-retry, go to `ezpz launch`."""
EXAMPLE = "Example: ezpz submit -N 2 -t 00:30:00 -A PROJECT --image ezpz -- python3 train.py"


class SubmitCommand(launch.LaunchCommand):
    usage_tail = "[LAUNCH OPTIONS] [--] COMMAND... | SCRIPT"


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
    dry_run: Annotated[bool, Option("--dry-run", help="Print the script; submit nothing.")] = False,
) -> None:
    words: Words = ctx.obj
    if not words.command:
        raise EzpzError("no command to submit; try `ezpz submit -- python3 train.py`")
    found = choose_site(site, socket.gethostname(), os.environ)
    scheduler = batch.choose_scheduler(scheduler, found)
    resources = batch.Resources(nodes, walltime, queue, account, filesystems, job_name)
    command, script = words.command, Path(words.command[0])
    has_launch_options = words.launcher or (image and image != os.environ.get("EZPZ_IMAGE"))
    is_script = len(command) == 1 and script.suffix in (".sh", ".bash", ".job")
    if is_script:
        if has_launch_options:
            raise UsageError(
                f"{script} is submitted as it is; put the launch options in it, "
                f"or run it on every rank with `-- bash {script}`"
            )
        if not script.is_file():
            raise EzpzError(f"there is no script {script}; check its path")
        is_placed = batch.places_chunks(script.read_text(errors="replace"))
        flags = resources.options(scheduler, found, is_placed)
        if dry_run:
            print(batch.SUBMITTERS[scheduler], *flags, script)
        else:
            _report(scheduler, queueing.submit(scheduler, script, flags, {}))
        return

    if no_launch and has_launch_options:
        raise UsageError("--no-launch leaves no launch for the other options; drop one")
    queue_here = _Queue(scheduler, found, dry_run)
    if no_launch:
        queue_here.submit(resources, batch.setup_lines(env, has_image=False), None, command)
        return
    chosen = [*(["--site", site] if site else []), *words.launcher]
    with_image = [*(["--image", image] if image else []), *chosen]
    engine = _check_launch(ctx, [*with_image, "--", *command], found, nodes or 1)
    setup, after = batch.setup_lines(env, bool(image)), None
    if options.is_project(image):
        resources.options(scheduler, found)  # Refuse a bad value before minutes of building.
        use_site(site)
        image, after = _project_image(queue_here, resources, setup, engine)
        with_image = ["--image", image, *chosen]
    queue_here.submit(resources, setup, with_image, command, after)


class _Queue(NamedTuple):
    scheduler: str
    site: Site | None
    dry_run: bool

    def submit(
        self,
        resources: batch.Resources,
        setup: str | None,
        launch_words: Sequence[str] | None,
        command: list[str],
        after: str | None = None,
    ) -> str | None:
        """Return the job's id. Without `launch_words`, the command runs once."""
        scheduler, site, dry_run = self
        flags, variables = batch.take_secrets(launch_words or ())
        encoded = queueing.encode_for_qsub(variables) if scheduler == "pbs" else {}
        command = ["python3", *command] if command[0] == "-m" else command

        def text(setup: str | None, command: list[str]) -> str:
            whole = resources.with_defaults(scheduler, site, os.environ, command)
            own = None if launch_words is None else flags
            return batch.job_script(scheduler, site, whole, setup, own, command, encoded)

        while True:
            shown = text(
                setup and hide_words([setup], os.environ)[0], hide_words(command, os.environ)
            )
            if dry_run:
                print(shown, end="")
                return None
            script = _save(text(setup, command))
            try:
                waits = batch.waiting_for(scheduler, after) if after else []
                job = queueing.submit(scheduler, script, waits, variables | encoded)
                break
            except queueing.Refused as refusal:
                # Only a default that ezpz guessed, with no site's file to go by, is given up.
                if not refusal.field or getattr(resources, refusal.field) is not None:
                    raise
                if site and getattr(site.scheduler, refusal.field):
                    raise
                warn(
                    f"the scheduler does not know the default --{refusal.field}, so it is left out"
                )
                resources = dataclasses.replace(resources, **{refusal.field: ""})  # type: ignore[arg-type]
                script.unlink()
        print(shown, end="")
        _report(scheduler, job)
        return job


def _project_image(
    queue: _Queue, resources: batch.Resources, setup: str | None, engine: str | None
) -> tuple[str, str | None]:
    """Return what the job's `--image` is, and the job that builds it, if that takes one."""
    if queue.dry_run:
        from ezpz.images.project.reading import find_project

        return find_project().tag, None
    order = building.order_of_project()
    if not (image := building.current_image(order)) and has_engine(engine):
        image, _ = building.build_image(order, engine)
    if image:
        return f"{image.name.partition(':')[0]}@sha256:{image.sha256}", None
    building.say("this node has no container engine, so a job of one node builds the image first")
    command = [
        *shlex.split(EZPZ_COMMAND),
        "image",
        "build",
        *(["--engine", engine] if engine else []),
    ]
    # The queue of a large job may take no small one.
    small = dataclasses.replace(resources, nodes=1, time=None, name="ezpz-build")
    if queue.site and queue.site.scheduler.queue:
        small = dataclasses.replace(small, queue=None)
    assert not isinstance(order.what, str)
    return order.what.tag, queue.submit(small, setup, None, command)


def _report(scheduler: str, job: str) -> None:
    print(f"Submitted job {job}", flush=True)
    if scheduler == "pbs" and (why := queueing.why_it_never_runs(job)):
        raise EzpzError(
            f"PBS will hold {job} for ever ({why}); `qdel {job}`, and ask for fewer --nodes"
        )


def _check_launch(
    ctx: typer.Context, words: list[str], site: Site | None, nodes: int
) -> str | None:
    """Refuse now what would fail after hours in the queue. Return the launch's --engine."""
    launch.add_to(app := typer.Typer(add_completion=False))
    given = typer.main.get_command(app).make_context("launch", words, ctx.parent).params
    counts = launch.check_options(given)
    options.parse_exports(given["exports"])
    recipes = [one.name for one in site.fabric.recipes] if site else []
    check_recipe_name(given["fabric"], [OWN, *(recipes or MADE_RECIPES)])
    parse_binding(given["cpu_bind"] or "none")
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
    if not given["hostfile"] and (counts.per_node or counts.nodes or not counts.fills_nodes):
        job = Allocation({f"node{number + 1}": 1 for number in range(min(nodes, 100_000))}, "any")
        choose_layout(job, counts, {})
    engine = given["engine"] or os.environ.get("EZPZ_ENGINE") or (site and site.container.engine)
    image = "ezpz" if options.is_project(given["image"]) else given["image"] or "ezpz"
    may_be_pulled = "://" in image or (engine and engine_kind(engine).has_store)
    if image != "ezpz" and (
        not may_be_pulled or image.startswith("ezpz:") or image.endswith(".sif")
    ):
        Store().resolve(image)
    return cast(str | None, given["engine"])


def _save(text: str) -> Path:
    stamp = time.strftime("%Y%m%d_%H%M%S")
    for suffix in ("", f"-{os.getpid()}"):
        script = Path(f".ezpz-submit-{stamp}{suffix}.sh")
        if not script.exists():
            break
    script.touch(mode=0o700)
    script.write_bytes(os.fsencode(text))
    return script


def add_to(app: typer.Typer) -> None:
    app.command(cls=SubmitCommand, help=HELP, epilog=EXAMPLE)(submit)
