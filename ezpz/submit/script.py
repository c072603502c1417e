"""Job scripts: the header, made of what the user typed and of defaults, and the lines below it."""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import join

from ezpz.cluster.schedulers import SCHEDULERS, installed_scheduler, scheduler_named
from ezpz.cluster.schedulers.base import Scheduler
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, format_walltime
from ezpz.cluster.sites.schema import Site, SiteQueue
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask
from ezpz.common.secrets import redact_variables
from ezpz.store import RUN_FOLDER_VARIABLE, encode_run_folder
from ezpz.submit.job_setup import EZPZ_COMMAND

_DEFAULT_SECONDS = 3600
# These are for the launcher, though sbatch has them too, or would read `-bind-to` as -b.
_OF_MPIEXEC = r"-[a-z]{3,}-[a-z-]+|-(env|wdir|mca|map)\w*|--(mem|gpu)-bind"
_SETTINGS = re.compile(
    r"EZPZ_(HOME|SHARED_HOMES|BASE|SITE|SITE_PATH|ENGINE|STAGE_DIR"
    r"|(START|NODE|FABRIC|SCHEDULER)_TIMEOUT)"
)


def choose_scheduler(wanted: str | None, site: Site | None) -> Scheduler:
    wanted = (wanted or os.environ.get("EZPZ_SCHEDULER") or "").lower()
    if wanted and not scheduler_named(wanted):
        raise EzpzError(f"{wanted!r} is no scheduler to submit to; use --scheduler PBS or SLURM")
    name = wanted or (site.scheduler.name if site else None)
    if not (scheduler := scheduler_named(name) or installed_scheduler()):
        raise EzpzError("neither qsub nor sbatch is on PATH; use a login node, or `ezpz launch`")
    return scheduler


def split_directives(
    words: Sequence[str], scheduler: Scheduler, launchs_own: Mapping[str, bool]
) -> tuple[list[str], list[str]]:
    """Return the words that are for the launch, and the submitter's options among them.

    `launchs_own` has the options of `ezpz launch`, and says whether a value follows each.
    """
    rest, kept, directives = list(words), [], []
    while rest:
        name, equals, _ = rest[0].partition("=")
        count = 0
        if name in launchs_own:
            kept += rest[: (count := 1 + (launchs_own[name] and not equals))]
        elif not re.fullmatch(_OF_MPIEXEC, name) and (count := scheduler.count_option_words(rest)):
            directives.append(join(rest[:count]))
        else:
            _refuse_another_schedulers(rest, scheduler)
            kept.append(rest[0])
        del rest[: count or 1]
    return kept, directives


def _refuse_another_schedulers(words: Sequence[str], scheduler: Scheduler) -> None:
    name = words[0].partition("=")[0]
    # Most single letters mean something to some launcher.
    is_telling = name.startswith("--") or name in ("-l", "-W")
    if is_telling and not re.fullmatch(f"{_OF_MPIEXEC}|--oversubscribe", name):
        for other in (one for one in SCHEDULERS if one.count_option_words(words)):
            raise EzpzError(
                f"{name} is an option of {other.name}, and this job is for {scheduler.name}; "
                "see `ezpz submit --help`, and --directive for the scheduler's own"
            )


def make_job_header(
    scheduler: Scheduler,
    site: Site | None,
    request: JobRequest,
    command: Sequence[str],
    env: Mapping[str, str],
) -> SchedulerOptions:
    """What was typed beats the scheduler's variables, and those beat the site and our defaults."""
    site = site if site and site.scheduler.name in ("", scheduler.name) else None
    typed = scheduler.typed_options(request, site)
    chosen = scheduler.typed_options(scheduler.defaults_from(env, site), site)
    asked = scheduler.summarize(chosen | typed, site)._replace(is_chain=request.is_chain)
    queue = choose_queue(site, asked)
    seconds = min(_DEFAULT_SECONDS, (queue and queue.max_minutes * 60) or _DEFAULT_SECONDS)
    ours = JobRequest(
        nodes=1,
        time=format_walltime(seconds),
        queue=queue.name if queue else (site and site.scheduler.queue) or "debug",
        account="",
        filesystems=(site and site.scheduler.filesystems) or "home",
        name=_job_name(command),
    )
    sites = scheduler.read_options(" ".join(one.text for one in site.directives) if site else "")
    defaults = scheduler.typed_options(ours, site) | sites | chosen
    return scheduler.complete(defaults, typed, request, site)


def choose_queue(site: Site | None, job: JobRequest) -> SiteQueue | None:
    """Return the site's queue that the job names, or else the first that takes it."""
    if not (site and site.queues):
        return None
    fitting = [queue for queue in site.queues if not _why_not(queue, job)]
    name = site.scheduler.queue if job.queue is None else job.queue
    named = next((queue for queue in site.queues if queue.name == name), None)
    if (name or job.queue == "") and (not named or named in fitting):
        return named
    if job.queue is None and (usual := [queue for queue in fitting if queue.is_default]):
        return usual[0]
    others = " or ".join(dict.fromkeys(f"-q {queue.name}" for queue in fitting))
    remedy = f"use {others}" if others else "change --nodes or --time"
    if named:
        raise EzpzError(f"{site.name}'s queue {name} {_why_not(named, job)}; {remedy}")
    raise EzpzError(f"none of {site.name}'s usual queues takes this job; {remedy}")


def queue_beside(site: Site | None, taken: str | None) -> str | None:
    """Return a queue for a small job other than `taken`, where two may be one too many."""
    usual = (queue for queue in (site.queues if site else ()) if queue.is_default)
    return next((q.name for q in usual if q.name != taken and not _why_not(q, JobRequest())), None)


def _why_not(queue: SiteQueue, job: JobRequest) -> str | None:
    nodes = job.nodes or 1
    if nodes < queue.min_nodes:
        return f"takes at least {queue.min_nodes} nodes"
    if nodes > (queue.max_nodes or nodes):
        return f"takes at most {queue.max_nodes} nodes"
    if queue.max_minutes and (job.seconds or 0) > queue.max_minutes * 60:
        return f"allows at most {format_walltime(queue.max_minutes * 60)}"
    return "allows no chain of jobs" if job.is_chain and not queue.allows_chains else None


def _job_name(command: Sequence[str]) -> str:
    words = [word for word in command if not re.fullmatch(r"(.*/)?python[\d.]*|-.*", word)]
    name = Path((words or ["ezpz"])[0]).name.removesuffix(".py")
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".-")[:60] or "ezpz"


def take_secrets(options: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return launch options with no secret's value in them, and the variables to send along."""
    kept: list[str] = []
    variables = {}
    for word in options:
        name, equals, value = word.partition("=")
        if kept[-1:] == ["-x"] and (
            redact_variables({name: value}, os.environ)[name] != value or not equals
        ):
            variables[name], word = value if equals else os.environ.get(name, ""), name
        kept.append(word)
    return kept, variables


def images_named(words: Sequence[str]) -> list[str]:
    """Return what follows --image among the words of a script."""
    parts = [part.strip("\"'") for word in words for part in word.split("=")]
    pairs = itertools.pairwise(parts)
    names = [name for option, name in pairs if option in ("--image", "EZPZ_IMAGE")]
    if {".", "./"} & {*names}:
        from ezpz.project.config import find_project

        with contextlib.suppress(EzpzError):  # The script may change to another folder first.
            names.append(find_project().tag)
    return list(dict.fromkeys(names))


def job_script(
    scheduler: Scheduler,
    header: SchedulerOptions,
    lines: Sequence[str],
    start: Sequence[str],
    command: Sequence[str],
    run_folder: Path,
) -> str:
    """`lines` set the job up, and `start` are the words for ezpz with which it runs the command."""
    settings = {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)}
    settings[RUN_FOLDER_VARIABLE] = encode_run_folder(run_folder)
    part_of = ["--part-of", str(run_folder)]
    report = f"{EZPZ_COMMAND} {_join(['runs', 'in-job', *part_of])} --set-up-failed $?"
    whole = [
        "#!/bin/bash -l",
        *(f"{scheduler.directive_prefix} {one.text}" for one in header.values() if one.text),
        f"umask {current_umask():04o}",  # The login shell's profile may have set another.
        *(f"export {name}={_join([value])}" for name, value in sorted(settings.items())),
        f"ezpz_report() {{ {report}; }}",
        "trap ezpz_report EXIT",
        f"cd {_join([str(Path.cwd())])} || exit",
        *lines,
        # exec, so that the scheduler's signals to the script reach ezpz.
        f"exec {EZPZ_COMMAND} {_join([*start, *part_of])} -- {_join(command)}",
    ]
    return "\n".join(whole) + "\n"


def _join(words: Sequence[str]) -> str:
    """Quote words for bash. sbatch refuses a script with CR LF in it, even inside quotes."""
    return join(words).replace("\r", "'$'\\r''")
