"""Writes a job script: its header of #SBATCH or #PBS directives, and the lines below it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.cluster.schedulers import SCHEDULERS, installed_scheduler, scheduler_named
from ezpz.cluster.schedulers.base import Scheduler
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, format_walltime
from ezpz.cluster.sites.schema import Site, SiteQueue
from ezpz.common.arguments import runs_python
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask
from ezpz.store import RUN_FOLDER_VARIABLE, encode_run_folder
from ezpz.submit.job_setup import EZPZ_COMMAND

_DEFAULT_SECONDS = 3600
# These are for the launcher, though sbatch has them too, or would read `-bind-to` as -b.
_MPIEXEC_OPTIONS = r"-[a-z]{3,}-[a-z-]+|-(env|wdir|mca|map)\w*|--(mem|gpu)-bind"
_EZPZ_SETTINGS = (
    r"EZPZ_(HOME|SHARED_HOMES|BASE|SITE|SITE_PATH|ENGINE|STAGE_DIR"
    r"|(START|NODE|FABRIC|SCHEDULER)_TIMEOUT)"
)


def choose_scheduler(wanted: str | None, site: Site | None, env: Mapping[str, str]) -> Scheduler:
    """Return the scheduler to submit to: the one asked for, the site's, or the one on PATH."""
    wanted = (wanted or env.get("EZPZ_SCHEDULER") or "").lower()
    if wanted and not scheduler_named(wanted):
        names = " or ".join(one.name.upper() for one in SCHEDULERS)
        raise EzpzError(f"{wanted!r} is no scheduler to submit to; use --scheduler {names}")
    name = wanted or (site.scheduler.name if site else None)
    if scheduler := scheduler_named(name) or installed_scheduler():
        return scheduler
    names = " nor ".join(one.submitter for one in SCHEDULERS)
    raise EzpzError(f"neither {names} is on PATH; use a login node, or `ezpz launch`")


def split_scheduler_options(
    words: Sequence[str], scheduler: Scheduler, launch_options: Mapping[str, bool]
) -> tuple[list[str], list[str]]:
    """Split typed options into those for `ezpz launch` and the directives for sbatch or qsub.

    `launch_options` has the options of `ezpz launch`, and says whether a value follows each.
    """
    rest, kept, directives = list(words), [], []
    while rest:
        name, equals, _ = rest[0].partition("=")
        is_mpiexecs = re.fullmatch(_MPIEXEC_OPTIONS, name)
        if name in launch_options:
            count = 2 if launch_options[name] and not equals else 1
            kept += rest[:count]
        elif not is_mpiexecs and (count := scheduler.leading_option_length(rest)):
            directives.append(shlex.join(rest[:count]))
        else:
            # Most single letters mean something to some launcher, and so does --oversubscribe.
            is_foreign = not is_mpiexecs and re.fullmatch(r"--(?!oversubscribe$).*|-l|-W", name)
            for other in SCHEDULERS:
                if is_foreign and other.leading_option_length(rest):
                    raise EzpzError(
                        f"{name} is an option of {other.name}, and this job is for {scheduler.name}"
                        "; see `ezpz submit --help`, and --directive for the scheduler's own"
                    )
            count = 1
            kept.append(rest[0])
        del rest[:count]
    return kept, directives


def make_job_header(
    scheduler: Scheduler,
    site: Site | None,
    request: JobRequest,
    command: Sequence[str],
    env: Mapping[str, str],
) -> SchedulerOptions:
    """Return a job's #SBATCH or #PBS options. Typed ones beat variables, site and defaults."""
    site = site if site and site.scheduler.name in ("", scheduler.name) else None
    typed = scheduler.request_to_options(request, site)
    from_env = scheduler.request_to_options(scheduler.defaults_from_env(env, site), site)
    asked = scheduler.options_to_request(from_env | typed, site)._replace(is_chain=request.is_chain)
    queue = _choose_queue(site, asked) if site and site.queues else None
    longest = queue.max_minutes * 60 if queue and queue.max_minutes else _DEFAULT_SECONDS
    ours = JobRequest(
        nodes=1,
        time=format_walltime(min(_DEFAULT_SECONDS, longest)),
        queue=queue.name if queue else (site and site.scheduler.queue) or "debug",
        account="",
        filesystems=(site and site.scheduler.filesystems) or "home",
        name=_job_name(command),
    )
    sites = scheduler.parse_options(" ".join(one.text for one in site.directives) if site else "")
    defaults = scheduler.request_to_options(ours, site) | sites | from_env
    return scheduler.merge_default_directives(defaults, typed, request, site)


def _choose_queue(site: Site, job: JobRequest) -> SiteQueue | None:
    """Return the site's queue that the job names, or else the first usual one that takes it."""
    fitting = [queue for queue in site.queues if not _queue_objection(queue, job)]
    name = site.scheduler.queue if job.queue is None else job.queue
    named = next((queue for queue in site.queues if queue.name == name), None)
    if (name or job.queue == "") and (not named or named in fitting):
        return named
    if job.queue is None and (usual := [queue for queue in fitting if queue.is_default]):
        return usual[0]
    others = " or ".join(dict.fromkeys(f"-q {queue.name}" for queue in fitting))
    remedy = f"use {others}" if others else "change --nodes or --time"
    if named:
        raise EzpzError(f"{site.name}'s queue {name} {_queue_objection(named, job)}; {remedy}")
    raise EzpzError(f"none of {site.name}'s usual queues takes this job; {remedy}")


def choose_other_queue(site: Site | None, taken: str | None) -> str | None:
    """Return a queue other than `taken` for a small job, since a queue may allow only one job."""
    for queue in site.queues if site else ():
        if queue.is_default and queue.name != taken and not _queue_objection(queue, JobRequest()):
            return queue.name
    return None


def _queue_objection(queue: SiteQueue, job: JobRequest) -> str | None:
    nodes = job.nodes or 1
    if nodes < queue.min_nodes:
        return f"takes at least {queue.min_nodes} nodes"
    if queue.max_nodes and nodes > queue.max_nodes:
        return f"takes at most {queue.max_nodes} nodes"
    if queue.max_minutes and (job.walltime_seconds or 0) > queue.max_minutes * 60:
        return f"allows at most {format_walltime(queue.max_minutes * 60)}"
    return "allows no chain of jobs" if job.is_chain and not queue.allows_chains else None


def _job_name(command: Sequence[str]) -> str:
    words = (word for word in command if not (word.startswith("-") or runs_python([word])))
    name = Path(next(words, "ezpz")).name.removesuffix(".py")
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".-")[:60] or "ezpz"


def format_job_script(
    directives: Sequence[str],
    setup_lines: Sequence[str],
    ezpz_words: Sequence[str],
    command: Sequence[str],
    run_folder: Path,
    env: Mapping[str, str],
) -> str:
    """Return the text of a job script that ends in `ezpz EZPZ_WORDS -- COMMAND`."""
    settings = {name: env[name] for name in env if re.fullmatch(_EZPZ_SETTINGS, name)}
    settings[RUN_FOLDER_VARIABLE] = encode_run_folder(run_folder)
    part_of = _quote("--part-of", str(run_folder))
    lines = [
        "#!/bin/bash -l",
        *directives,
        f"umask {current_umask():04o}",  # The login shell's profile may have set another.
        *(f"export {name}={_quote(value)}" for name, value in sorted(settings.items())),
        f"ezpz_report() {{ {EZPZ_COMMAND} runs in-job {part_of} --set-up-failed $?; }}",
        "trap ezpz_report EXIT",
        f"cd {_quote(str(Path.cwd()))} || exit",
        *setup_lines,
        # With exec, the scheduler's signals to the script reach ezpz.
        f"exec {EZPZ_COMMAND} {_quote(*ezpz_words, '--part-of', str(run_folder), '--', *command)}",
    ]
    return "\n".join(lines) + "\n"


def _quote(*words: str) -> str:
    """Quote words for bash. sbatch refuses a script with CR LF in it, even inside quotes."""
    return shlex.join(words).replace("\r", "'$'\\r''")
