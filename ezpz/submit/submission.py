"""Submits a run: stores what it needs, writes its job script, and gives that to the scheduler."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers import base
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions
from ezpz.cluster.sites.schema import Site
from ezpz.common.arguments import means_project_image
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import list_briefly, say, warn
from ezpz.common.secrets import redact_command, redact_variables
from ezpz.common.text import display_path
from ezpz.engines import find_site_engine
from ezpz.launch.request import RankCounts
from ezpz.node.hook.snapshot import snapshot_copy_path
from ezpz.runs.inputs import capture_git_state
from ezpz.runs.submitted import SubmittedRun, submission_folder
from ezpz.store import RUN_FOLDER_VARIABLE, Store, encode_run_folder
from ezpz.submit import job_setup, script, snapshot

_WARNING_SECONDS = 300


class SubmissionUnconfirmed(EzpzError):
    """The scheduler did not answer a submission, and so may have queued the job or not."""


@dataclasses.dataclass
class Submission:
    """A command to queue as a new run, with all that goes into its job script."""

    scheduler: base.Scheduler
    site: Site | None
    request: JobRequest
    command: list[str]
    env: Mapping[str, str]
    is_live: bool  # Whether jobs read all files as they are then, so that there is no snapshot.
    live_paths: Sequence[str]  # The files that stay out of the snapshot.
    setup: job_setup.JobSetup = dataclasses.field(default_factory=job_setup.JobSetup)
    launch_words: Sequence[str] | None = None  # None if the command runs once, with no launch.
    image: str | None = None
    engine_line: str = ""
    max_jobs: int | None = None
    warn_before: int = 0
    build: "Submission | None" = None  # The job that builds the image, and must succeed first.
    job: base.JobId | None = None  # It is set by `submit`.
    run_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))

    def _header(self, command: Sequence[str] | None = None) -> SchedulerOptions:
        command = command or self.command
        return script.make_job_header(self.scheduler, self.site, self.request, command, self.env)

    @property
    def effective_request(self) -> JobRequest:
        """The job's nodes, wall time, queue, name and array, after all defaults are applied."""
        return self.scheduler.options_to_request(self._header(), self.site)

    def set_max_jobs_and_warning(self, max_jobs: int | None, warn_before: int | None) -> None:
        """Apply `--max-jobs` and `--warn-before`. Job chains get a warning signal by default."""
        self.max_jobs = max_jobs
        if max_jobs and self.effective_request.array:
            raise UsageError("--max-jobs and --array exclude each other; submit each run by itself")
        if warn_before == 0 or not (warn_before or max_jobs):
            return
        seconds = self.effective_request.walltime_seconds
        if not seconds:
            raise UsageError("a warning needs to know the job's time; give --time")
        if warn_before and warn_before >= seconds:
            cause = f"--warn-before {warn_before} is all of the job's {seconds} s"
            raise UsageError(f"{cause}; ask for less")
        self.warn_before = warn_before or max(1, min(_WARNING_SECONDS, seconds // 4))

    def request_ranks_per_node(self, counts: RankCounts, survives_lost_nodes: bool) -> None:
        """Ask the scheduler for as many ranks on each node as the launch will start."""
        per_node, nodes = counts.per_node, counts.nodes or self.effective_request.nodes
        if counts.ranks and nodes and not per_node and (counts.nodes or not counts.fills_nodes):
            per_node = (counts.ranks + nodes - 1) // nodes
        self.request = self.request._replace(
            ranks_per_node=per_node or None, survives_lost_nodes=survives_lost_nodes
        )

    def add_image_build_job(self, engine: str | None) -> "Submission":
        """Return a job of one node that builds the project's image, for which this one waits."""
        command = [*shlex.split(job_setup.EZPZ_COMMAND), "image", "build"]
        command += ["--engine", engine] if engine else []
        small = self.scheduler.single_node_request(self.request, self.site)
        queue = script.choose_other_queue(self.site, self.effective_request.queue) or small.queue
        small = small._replace(name="ezpz-build", queue=queue)
        shared = (self.env, self.is_live, self.live_paths, self.setup)
        self.build = Submission(self.scheduler, self.site, small, command, *shared)
        return self.build

    def set_launch(self, image: str | None, engine: str | None, words: Sequence[str]) -> None:
        """Have the job run `ezpz launch WORDS`, pinned to today's image and container engine."""
        self.image, self.launch_words = image or None, words
        if not image:
            return
        needs_pin = not self.build and "@sha256:" not in image
        self.launch_words = ["--image", self._pin(image) if needs_pin else image, *words]
        if not (self.site and self.site.container.engine):
            # The job's login shell resets PATH, on which another engine may then come first.
            with contextlib.suppress(EzpzError):
                found = find_site_engine(self.site, engine)
                folder = shlex.quote(str(Path(found.program).parent))
                self.engine_line = f'export EZPZ_ENGINE={found.name} PATH="$PATH":{folder}'

    def _pin(self, image: str) -> str:
        """Add the image's digest, since a build while the job waits would move its tag."""
        vendor = self.site.gpus.vendor if self.site else None
        reference = f"ezpz:{vendor}" if image == "ezpz" and vendor else image
        with contextlib.suppress(EzpzError):
            if stored := Store().find(reference):
                return f"{reference.partition(':')[0]}@sha256:{stored.sha256}"
            if Path(image).is_file():
                return f"{image}@sha256:{Store().resolve(image).sha256}"
        return image

    def redacted_script(self) -> str:
        """Return the text of the job script, with its secrets hidden."""
        return self._script(self._header(redact_command(self.command, self.env)), redacts=True)

    def _script(self, header: SchedulerOptions, redacts: bool = False) -> str:
        folder, command = submission_folder(self.run_id), self.command
        setup = self.setup.shell_text(self._frozen_path(self.setup.file))
        if redacts:
            command, (setup,) = redact_command(command, self.env), redact_command([setup], self.env)
        words, lines = ["launch", *self._split_secrets()[0]], [self.engine_line]
        if self.warn_before:
            words += ["--warn-before", str(self.warn_before)]
            seconds = self.effective_request.walltime_seconds
            lines.append(f"export EZPZ_JOB_ENDS=$(($(date +%s) - SECONDS + {seconds}))")
        if self.max_jobs:
            lines.append(f"export EZPZ_RUN_ID={shlex.quote(self.run_id)}")
        if self.launch_words is None:
            words = ["runs", "in-job"]
        prefix = self.scheduler.directive_prefix
        directives = [f"{prefix} {option.text}" for option in header.values() if option.text]
        lines = list(filter(None, [*lines, setup]))
        return script.format_job_script(directives, lines, words, command, folder, self.env)

    def _frozen_path(self, file: Path | None) -> str | None:
        if not file or self.is_live:
            return None
        return snapshot_copy_path(f"{submission_folder(self.run_id)}/snapshot", str(file))

    def _split_secrets(self) -> tuple[list[str], dict[str, str]]:
        """Return the launch's words with no secret in them, and the `-x` values to send along."""
        words, variables = list(self.launch_words or ()), {}
        for at, word in enumerate(words):
            name, equals, value = word.partition("=")
            if not at or words[at - 1] != "-x":
                continue
            if not equals or redact_variables({name: value}, self.env)[name] != value:
                words[at], variables[name] = name, value if equals else self.env.get(name, "")
        return words, variables

    def _typed_options(self) -> SchedulerOptions:
        # These go on the command line too, where sbatch's variables cannot overrule them.
        typed = self.scheduler.request_to_options(self.request, self.site)
        return {name: option for name, option in self._header().items() if name in typed}

    def submit(self) -> base.JobId:
        """Save the run's settings and code under EZPZ_HOME, and queue its first job."""
        setup, words, header = self.setup, self.launch_words or (), self._header()
        facts: dict[str, Any] = {
            "image": self.image,
            "image_names": _images_named(words),
            "variables": list(self._split_secrets()[1]),
            "python": job_setup.python_inventory(setup.python) if setup.python else None,
            "has_setup": bool(setup.file or setup.command),
            **({"max_jobs": self.max_jobs} if self.max_jobs else {}),
        }
        setup_text = snapshot.read_script(setup.file) if setup.file else setup.command
        commands = snapshot.JobCommands(
            self.command,
            [setup_text] if setup_text else [],
            [*words, str(setup.file or "")],
            self.scheduler.has_dependency(header),
            job_setup.find_import_folders(setup.python, words, bool(self.image), self.env),
        )
        with self._new_run(header, self._typed_options(), facts, commands) as run:
            if self.build:  # That job notes the digest of what it builds.
                shutil.rmtree(run.folder / "tags")
                (run.folder / "tags").symlink_to(submission_folder(self.build.run_id) / "tags")
            self.job = self._queue(run)
        return self.job

    def _queue(self, run: SubmittedRun) -> base.JobId:
        """Queue the job, and again without any default of ezpz's that the scheduler rejects."""
        scheduler, build = self.scheduler, self.build.job if self.build else None
        dependency = scheduler.dependency_options(build.number) if build else {}
        while True:
            text = self._script(self._header())
            file = Path(f".ezpz-submit-{time.strftime('%Y%m%d_%H%M%S')}.sh")
            if file.exists():
                file = file.with_stem(f"{file.stem}-{os.getpid()}")
            _write_script(file, text)
            # A lone job's script is needed only to resume it, which is not worth a secret's copy.
            if self.max_jobs or text == self.redacted_script():
                _write_script(run.script, self._script(self._for_later_jobs(self._header())))
            options, variables = self._typed_options() | dependency, self._split_secrets()[1]
            try:
                return queue_job(scheduler, file, options, variables, self.env, self.env)
            except base.JobRejected as rejection:
                field = rejection.field
                if not (field and self._is_ezpz_default(field)):
                    raise
                warn(f"the scheduler does not know the default --{field}, so it is left out")
                self.request = self.request._replace(**{field: ""})  # type: ignore[arg-type]
                file.unlink()

    def _is_ezpz_default(self, field: str) -> bool:
        """Return whether neither the user nor the site has chosen this field of the request."""
        scheduler, site = self.scheduler, self.site
        from_env = scheduler.request_to_options(scheduler.defaults_from_env(self.env, site), site)
        names = scheduler.request_to_options(JobRequest(**{field: ""}), site).keys()  # type: ignore[arg-type]
        is_sites = site and (getattr(site.scheduler, field) or (field == "queue" and site.queues))
        return not (is_sites or names & {*from_env, *self._typed_options()})

    def _for_later_jobs(self, options: SchedulerOptions) -> SchedulerOptions:
        return {k: v for k, v in options.items() if k not in self.scheduler.start_condition_options}

    def header_overrides(self, text: str) -> SchedulerOptions:
        """Return the options of sbatch or qsub that overrule the header of a user's script."""
        typed = self.scheduler.request_to_options(self.request, self.site)
        header = self.scheduler.parse_directives(text)
        return self.scheduler.options_for_user_script(self.request, typed, header)

    def submit_user_script(self, file: Path, text: str) -> base.JobId:
        """Queue the user's own job script unchanged, as a new run. `text` is the file's content."""
        scheduler, env, options = self.scheduler, self.env, self.header_overrides(text)
        if "launch" not in text and not self.is_live:
            say(f"only `ezpz launch` runs the code as it is now, and {file} has none")
        header = scheduler.parse_directives(text) | options
        folder = encode_run_folder(submission_folder(self.run_id))
        options |= scheduler.env_var_option(f"{RUN_FOLDER_VARIABLE}={folder}", header, self.env)
        words = [str(file), *text.replace("\\\n", " ").split()]
        absolute = file.parent.resolve() / file.name
        stored = self._frozen_path(absolute) or str(absolute)
        facts = {"script": stored, "image_names": _images_named(words)}
        python = job_setup.active_python_environment(env)
        folders = job_setup.find_import_folders(python, words, False, env)
        waits = scheduler.has_dependency(header)
        commands = snapshot.JobCommands([str(file)], [text], (), waits, folders)
        with self._new_run(header, options, facts, commands):
            self.job = queue_job(scheduler, file, options, None, env, env)
        return self.job

    @contextlib.contextmanager
    def _new_run(
        self,
        header: SchedulerOptions,
        typed: SchedulerOptions,
        more_facts: dict[str, Any],
        commands: snapshot.JobCommands,
    ) -> Iterator[SubmittedRun]:
        """Store the run for a block that queues `self.job`, and remove it if that fails."""
        scheduler, cluster = self.scheduler, ""
        with contextlib.suppress(base.SchedulerUnavailable):  # Queueing will say what is wrong.
            cluster = base.retry_while_unavailable(
                lambda: scheduler.cluster_name(self.env), self.env, warn
            )
        scheduler.check_job_can_run(self.env, header, is_chain=bool(self.max_jobs))
        summary = scheduler.options_to_request(header, None)
        submitter = find_program(scheduler.submitter)
        facts = {
            "scheduler": scheduler.name,
            "scheduler_programs": str(Path(submitter).parent) if submitter else "/usr/bin",
            "name": summary.name,
            "array": summary.array,
            "outputs": [header[name].text for name in header if name in scheduler.output_options],
            "options": [option.text for option in self._for_later_jobs(typed).values()],
            "directory": str(Path.cwd()),
            "command": redact_command(commands.command, self.env),
        }
        try:
            run = self._store_run(facts | more_facts, commands)
            yield run
        except BaseException as error:
            if not isinstance(error, SubmissionUnconfirmed):
                shutil.rmtree(submission_folder(self.run_id), ignore_errors=True)
            raise
        assert self.job
        run.add_event(queued=self.job.number, cluster=self.job.cluster or cluster)

    def _store_run(self, facts: dict[str, Any], commands: snapshot.JobCommands) -> SubmittedRun:
        try:
            if self.is_live:
                return SubmittedRun.create(self.run_id, facts, self.env)
            code = capture_git_state(Path.cwd(), commands.command, self.env)
            files = snapshot.choose_snapshot_files(code, commands, self.live_paths, self.env)
            run = SubmittedRun.create(self.run_id, facts | {"code": code}, self.env)
            snapshot.take_snapshot(run.snapshot, Path(code["root"]), files.kinds)
        except OSError as error:
            raise EzpzError(
                f"cannot store the run in {Store().home} ({error}); "
                "free some space there, or point EZPZ_HOME at another folder that the nodes see"
            ) from None
        if names := list_briefly(list(map(display_path, files.too_large))):
            say(f"too large for the snapshot, so read as it is then: {names}")
        return run


def queue_job(
    scheduler: base.Scheduler,
    file: Path,
    options: SchedulerOptions,
    variables: dict[str, str] | None,
    job_env: Mapping[str, str],
    env: Mapping[str, str],
) -> base.JobId:
    """Call sbatch or qsub just once, since a second try might queue the job twice."""
    try:
        return scheduler.submit(file, options, job_env, variables, env)
    except base.SchedulerUnavailable as error:
        if not error.is_transient:
            raise
        raise SubmissionUnconfirmed(
            f"{error.cause}; the job may be queued all the same, so look before you try again"
        ) from None


def _images_named(words: Sequence[str]) -> list[str]:
    """Return the values of --image and EZPZ_IMAGE among the words of a script."""
    parts = [part.strip("\"'") for word in words for part in word.split("=")]
    names = [name for flag, name in itertools.pairwise(parts) if flag in ("--image", "EZPZ_IMAGE")]
    if any(map(means_project_image, names)):
        from ezpz.project.config import find_project

        with contextlib.suppress(EzpzError):  # The script may change to another folder first.
            names.append(find_project().tag)
    return list(dict.fromkeys(names))


def _write_script(file: Path, text: str) -> None:
    file.touch(mode=0o700)
    file.write_bytes(os.fsencode(text))
