"""Submits a run: freezes what it needs, writes its job script, and gives that to the scheduler."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from ezpz.cluster.schedulers.base import (
    JobId,
    JobRejected,
    Scheduler,
    SchedulerUnavailable,
    retry_while_unavailable,
)
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions
from ezpz.cluster.sites.schema import Site
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.secrets import redact_command
from ezpz.common.text import SCRIPT_LIMIT, display_path, read_text
from ezpz.runs.inputs import describe_code
from ezpz.runs.submitted import SubmittedRun, store_variables
from ezpz.store import RUN_FOLDER_VARIABLE, Store, encode_run_folder
from ezpz.submit import job_setup, script as batch, snapshot
from ezpz.submit.job_setup import JobSetup

Warn = Callable[[str], None]


class LiveFiles(NamedTuple):
    """What the user wants to be read from the folder, and not from a snapshot."""

    everything: bool = False
    paths: Sequence[str] = ()


@dataclasses.dataclass
class Submission:
    """A command to queue, with all that goes into its job script."""

    scheduler: Scheduler
    site: Site | None
    request: JobRequest
    command: list[str]
    setup: JobSetup = dataclasses.field(default_factory=JobSetup)
    live: LiveFiles = dataclasses.field(default_factory=LiveFiles)
    first_lines: Sequence[str] = ()
    launch_words: Sequence[str] | None = None
    """None: the command runs once, with no launch."""
    image: str | None = None
    max_jobs: int | None = None
    warn_before: int = 0
    build: "Submission | None" = None
    """The submitted job that builds its image, and must succeed first."""
    job: JobId | None = None
    """Once it is submitted."""
    run_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))

    @property
    def header(self) -> SchedulerOptions:
        return batch.make_job_header(
            self.scheduler, self.site, self.request, self.command, os.environ
        )

    @property
    def summary(self) -> JobRequest:
        """The nodes, time, queue, name and array in the header, whatever put them there."""
        return self.scheduler.summarize(self.header, self.site)

    @property
    def _folder(self) -> Path:
        return SubmittedRun.folder_for(self.run_id)

    def shown(self) -> str:
        (setup,) = redact_command([self._setup_lines], os.environ)
        command = redact_command(self.command, os.environ)
        header = batch.make_job_header(self.scheduler, self.site, self.request, command, os.environ)
        return self._text(header, setup, command)

    @property
    def _setup_lines(self) -> str:
        is_live = self.live.everything or self.setup.file is None
        return self.setup.lines(
            None if is_live else Path(f"{self._folder}/snapshot/files{self.setup.file}")
        )

    def _text(self, header: SchedulerOptions, setup: str, command: list[str]) -> str:
        flags, _ = batch.take_secrets(self.launch_words or ())
        lines = list(self.first_lines)
        if self.warn_before:
            flags += ["--warn-before", str(self.warn_before)]
            lines.append(
                f"export EZPZ_JOB_ENDS=$(($(date +%s) - SECONDS + {self.summary.seconds}))"
            )
        if self.max_jobs:
            lines.append(f"export EZPZ_RUN_ID={quote(self.run_id)}")
        lines += [setup] if setup else []
        start = ["runs", "in-job"] if self.launch_words is None else ["launch", *flags]
        return batch.job_script(self.scheduler, header, lines, start, command, self._folder)

    def _typed(self) -> SchedulerOptions:
        """Return the typed options as the header has them.

        They go on the command line too, where sbatch's variables cannot overrule them.
        """
        typed = self.scheduler.typed_options(self.request, self.site)
        return {name: option for name, option in self.header.items() if name in typed}

    def submit(self, warn: Warn) -> JobId:
        """Return the first job's id."""
        scheduler = self.scheduler
        cluster = _cluster_name(scheduler, warn)
        scheduler.check_queue(os.environ, self.header, is_chain=bool(self.max_jobs))
        own = read_text(file, SCRIPT_LIMIT, errors="replace") if (file := self.setup.file) else None
        scripts = list(filter(None, [own or self.setup.command]))
        options = [*(self.launch_words or ()), str(self.setup.file or "")]
        folders = job_setup.import_folders(
            self.setup.python, self.launch_words or (), bool(self.image)
        )
        waits = scheduler.has_dependency(self.header)
        job = snapshot.JobCommands(self.command, scripts, options, waits, folders)
        with _new_run(self.run_id, self._facts(), job, self.live) as run:
            if self.build:  # That job notes the digest of what it builds.
                shutil.rmtree(run.folder / "tags")
                (run.folder / "tags").symlink_to(self.build._folder / "tags")
            self.job = self._queue(run, warn)
        run.note(queued=self.job.number, cluster=self.job.cluster or cluster)
        return self.job

    def _facts(self) -> dict[str, Any]:
        facts = plain_facts(self.scheduler, self.header, self.command, self._typed())
        facts |= {
            "image": self.image,
            "image_names": batch.images_named(self.launch_words or ()),
            "variables": list(batch.take_secrets(self.launch_words or ())[1]),
            "python": self.setup.python and job_setup.describe_python(self.setup.python),
            "has_setup": self.setup.is_users,
        }
        return facts | ({"max_jobs": self.max_jobs} if self.max_jobs else {})

    def _queue(self, run: SubmittedRun, warn: Warn) -> JobId:
        _, variables = batch.take_secrets(self.launch_words or ())
        scheduler, build = self.scheduler, self.build and self.build.job
        waits = scheduler.dependency_options(build.number) if build else {}
        while True:
            text = self._text(self.header, self._setup_lines, self.command)
            script = _save(text)
            # A lone job's script is needed only to resume it, which is not worth a secret's copy.
            if self.max_jobs or text == self.shown():
                later = _for_later_jobs(scheduler, self.header)
                _write_script(run.script, self._text(later, self._setup_lines, self.command))
            try:
                return submit_once(scheduler, script, self._typed() | waits, variables, os.environ)
            except JobRejected as refusal:
                if not (refusal.field and self._is_our_guess(refusal.field)):
                    raise
                warn(
                    f"the scheduler does not know the default --{refusal.field}, so it is left out"
                )
                self.request = self.request._replace(**{refusal.field: ""})  # type: ignore[arg-type]
                script.unlink()

    def _is_our_guess(self, field: str) -> bool:
        """Whether this field of the request is ezpz's default, and not the user's or a site's."""
        scheduler, site = self.scheduler, self.site
        chosen = scheduler.typed_options(scheduler.defaults_from(os.environ, site), site)
        names = scheduler.typed_options(JobRequest(**{field: ""}), site).keys()  # type: ignore[arg-type]
        is_sites = site and (getattr(site.scheduler, field) or (field == "queue" and site.queues))
        return not (is_sites or names & {*chosen, *self._typed()})


def submit_script(
    scheduler: Scheduler,
    script: Path,
    text: str,
    options: SchedulerOptions,
    live: LiveFiles,
    warn: Warn,
) -> JobId:
    """Queue the user's own script, with `options` over its header."""
    header = scheduler.read_header(text) | options
    cluster = _cluster_name(scheduler, warn)
    scheduler.check_queue(os.environ, header, is_chain=False)
    run_id = secrets.token_hex(4)
    folder, whole = SubmittedRun.folder_for(run_id), script.parent.resolve() / script.name
    options = options | scheduler.passing(RUN_FOLDER_VARIABLE, encode_run_folder(folder), header)
    words = [str(script), *text.replace("\\\n", " ").split()]
    facts = plain_facts(scheduler, header, [str(script)], options) | {
        "script": str(whole if live.everything else f"{folder}/snapshot/files{whole}"),
        "image_names": batch.images_named(words),
    }
    folders = job_setup.import_folders(job_setup.active_environment(), words, has_image=False)
    work = snapshot.JobCommands(
        [str(script)], [text], (), scheduler.has_dependency(header), folders
    )
    with _new_run(run_id, facts, work, live) as run:
        job = submit_once(scheduler, script, options, None, os.environ)
    run.note(queued=job.number, cluster=job.cluster or cluster)
    return job


@contextlib.contextmanager
def _new_run(
    run_id: str, facts: dict[str, Any], job: snapshot.JobCommands, live: LiveFiles
) -> Iterator[SubmittedRun]:
    """Store a run with all that it freezes, and remove it if the block fails."""
    try:
        try:
            code = None if live.everything else describe_code(Path.cwd(), job.command)
            files = code and snapshot.choose_snapshot_files(code, job, live.paths)
            run = SubmittedRun.create(run_id, facts | ({"code": code} if code else {}))
            store_variables(run, os.environ)
            Store().pin_tags(run.folder)
            if code and files:
                snapshot.take_snapshot(run.snapshot, Path(code["root"]), files.kinds)
        except OSError as error:
            raise EzpzError(
                f"cannot store the run in {Store().home} ({error}); "
                "free some space there, or point EZPZ_HOME at another folder that the nodes see"
            ) from None
        if files and files.too_large:
            names = list_briefly(list(map(display_path, files.too_large)))
            print(
                f"ezpz: too large for the snapshot, so read as it is then: {names}", file=sys.stderr
            )
        yield run
    except BaseException as error:
        if not isinstance(error, SubmissionUnconfirmed):
            shutil.rmtree(SubmittedRun.folder_for(run_id), ignore_errors=True)
        raise


class SubmissionUnconfirmed(EzpzError):
    """A submission got no answer, and so may have queued a job."""


def _cluster_name(scheduler: Scheduler, warn: Warn) -> str:
    with contextlib.suppress(SchedulerUnavailable):  # The submitter will say what is wrong.
        return retry_while_unavailable(lambda: scheduler.cluster_name(os.environ), warn)
    return ""


def submit_once(
    scheduler: Scheduler,
    script: Path,
    options: SchedulerOptions,
    variables: dict[str, str] | None,
    env: Mapping[str, str],
) -> JobId:
    try:
        return scheduler.submit(script, options, env, variables, os.environ)
    except SchedulerUnavailable as error:
        if not error.is_transient:
            raise
        raise SubmissionUnconfirmed(
            f"{error.cause}; the job may be queued all the same, so look before you try again"
        ) from None


def _for_later_jobs(scheduler: Scheduler, options: SchedulerOptions) -> SchedulerOptions:
    return {k: v for k, v in options.items() if k not in scheduler.start_condition_options}


def plain_facts(
    scheduler: Scheduler, header: SchedulerOptions, command: Sequence[str], typed: SchedulerOptions
) -> dict[str, Any]:
    """Return what is noted of any submitted run."""
    summary = scheduler.summarize(header, None)
    return {
        "scheduler": scheduler.name,
        "scheduler_programs": str(Path(find_program(scheduler.submitter) or "/usr/bin/x").parent),
        "name": summary.name,
        "array": summary.array,
        "outputs": [one.text for k, one in header.items() if k in scheduler.output_options],
        "options": [one.text for one in _for_later_jobs(scheduler, typed).values()],
        "directory": str(Path.cwd()),
        "command": redact_command(command, os.environ),
    }


def _save(text: str) -> Path:
    stamp = time.strftime("%Y%m%d_%H%M%S")
    for suffix in ("", f"-{os.getpid()}"):
        script = Path(f".ezpz-submit-{stamp}{suffix}.sh")
        if not script.exists():
            break
    _write_script(script, text)
    return script


def _write_script(script: Path, text: str) -> None:
    script.touch(mode=0o700)
    script.write_bytes(os.fsencode(text))
