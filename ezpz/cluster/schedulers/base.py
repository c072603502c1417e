"""The interface that every batch scheduler implements, and the running of its commands."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from ezpz.cluster.launchers import Launcher
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, parse_array_ranges
from ezpz.common.commands import CommandResult, run_command
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError

if TYPE_CHECKING:
    from ezpz.cluster.sites.schema import Site

Env = Mapping[str, str]
MaybeSite: TypeAlias = "Site | None"
_T = TypeVar("_T")

_QUERY_SECONDS, _SUBMIT_SECONDS, _WATCH_NEW_JOB_SECONDS = 30, 120, 4

# These describe one launch or job. The ranks of a job that is submitted from there would obey them.
_LAUNCH_VARIABLES = r"HOSTFILE|NHOSTS|NGPUS|NGPU_PER_HOST|MASTER_(ADDR|PORT)"
_JOB_VARIABLES = (
    r"(PMIX?|PALS|HYDRA|TORCHELASTIC)_.*"
    r"|OMPI_(?!MCA_).*|MPI_LOCAL.*|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TMPDIR"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|ENVIRONMENT|NCPUS"
    r"|EZPZ_(RUN_\w+|CONTROL|NODE_RUN|TASK|NOTES|DEBUGGER|IMAGE_SHA256|(FIRST_)?LAUNCH_ID|JOB_ENDS)"
)


class SchedulerUnavailable(EzpzError):
    """The scheduler gave no usable answer. If `is_transient`, it may answer later."""

    def __init__(self, cause: str, remedy: str, is_transient: bool = True) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.is_transient = cause, is_transient


class JobRejected(EzpzError):
    """The scheduler refused a job. `field` names the setting, such as `queue`, that it lacks."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


class GrantedResources(NamedTuple):
    """The CPUs and GPUs that a running job has, by node. A node that is not listed is unknown."""

    cpus: Mapping[str, int] = {}
    gpus: Mapping[str, int] = {}
    other_gres: Sequence[str] = ()
    """Each node's generic resources other than GPUs, as `NAME:COUNT`."""
    threads: int | None = None
    """The threads for each rank, if the job asked for a number."""
    survives_lost_nodes: bool | None = None


class JobId(NamedTuple):
    """A submitted job's id, and the cluster on which that id is valid (empty for this one)."""

    number: str
    cluster: str = ""


class Scheduler(ABC):
    """A batch scheduler: what it says of a running job, how its options are spelt, and its queue.

    A subclass sets the class variables and implements the abstract methods. The other methods have
    defaults that suit a scheduler without the quirk in question.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    submitter: ClassVar[str]  # Such as sbatch.
    directive_prefix: ClassVar[str]
    job_id_variables: ClassVar[tuple[str, ...]]
    array_variable: ClassVar[str]
    submit_dir_variable: ClassVar[str]
    nodefile_variable: ClassVar[str] = ""
    end_time_variable: ClassVar[str] = ""
    job_variables: ClassVar[str] = ""
    """A pattern for the variables of a job that a job submitted from there must not inherit."""
    launcher_name: ClassVar[str] = ""
    """The name of the scheduler's own launcher. Without one, mpiexec starts the ranks."""
    fixes_node_order: ClassVar[bool] = False
    """Whether ranks are numbered in the job's order of nodes, whatever a hostfile says."""
    kill_delay: ClassVar[float | None] = None
    """The seconds from its SIGTERM to its SIGKILL, if it does not signal the ranks themselves."""
    tracks_processes: ClassVar[bool]
    """Whether it ends every process that a job has started, on all nodes."""
    start_condition_options: ClassVar[frozenset[str]]
    """The options that say when a job may start, which a chain's later jobs must not repeat."""
    output_options: ClassVar[frozenset[str]]
    """The options on which the names of a job's output files depend."""
    _dependency_option: ClassVar[str]
    _sizing_options: ClassVar[frozenset[str]] = frozenset()
    """The options that may ask for several nodes without giving their number."""
    _unreachable: ClassVar[str]
    """A pattern for what its commands print when its server is down or busy."""
    _refusals: ClassVar[Sequence[tuple[str, str | None, str]]]
    """For each refusal of a job: a pattern for its text, `JobRejected.field`, and the remedy."""

    _was_unreachable = False

    # A running job.

    @functools.cached_property
    def _described_jobs(self) -> dict[str, Any]:
        """What the scheduler has said of each running job, so that it is asked only once."""
        return {}

    def job_id(self, env: Env) -> str | None:
        """Return the id of the job that `env` belongs to, or None outside a job."""
        return next(filter(None, map(env.get, self.job_id_variables)), None)

    def short_job_id(self, job: str) -> str:
        """Return the part of a job id that users type, and that is the same wherever it appears."""
        return job

    def array_id(self, env: Env) -> str | None:
        """Return the id of the whole job array, if this job is one of its tasks."""
        return env.get(self.array_variable)

    def cluster_of_job(self, env: Env) -> str:
        """Return the name of the cluster that runs this job."""
        return self.cluster_name(env)

    @abstractmethod
    def is_job_script(self, env: Env) -> bool:
        """Return whether this process is the batch script that the scheduler started."""

    @abstractmethod
    def tasks_by_host(self, env: Env) -> dict[str, int]:
        """Return this job's nodes in order, each with the number of tasks that were asked for."""

    @abstractmethod
    def job_resources(self, env: Env) -> GrantedResources:
        """Return the CPUs and GPUs that this job has on each of its nodes."""

    def launcher(self, env: Env, job: GrantedResources | None) -> Launcher:
        """Return the scheduler's own launcher, such as srun. `job` is None outside its jobs."""
        raise NotImplementedError

    def check_launcher_flags(self, flags: Sequence[str]) -> None:
        """Refuse flags that the scheduler's own launcher does not know, before a job is queued."""

    def user_gpu_masks(self, env: Env) -> dict[str, str]:
        """Return the user's variables like CUDA_VISIBLE_DEVICES that a job step would overwrite."""
        return {}

    def job_gpu_masks_on_this_node(self, env: Env) -> dict[str, str]:
        """Return the job's CUDA_VISIBLE_DEVICES or the like here, for processes started by ssh."""
        return {}

    def env_vars_to_unset(self, env: Env) -> list[str]:
        """Return the environment variables that the scheduler set, and ranks must not inherit."""
        return []

    def running_job_warnings(self, env: Env, job: GrantedResources, has_spares: bool) -> list[str]:
        """Return the warnings that a launch should print about the way this job was submitted."""
        return []

    @abstractmethod
    def job_end_time(self, env: Env) -> float | None:
        """Return the Unix time at which this job's wall time ends, or None if it has no limit."""

    def is_being_requeued(self, env: Env) -> bool:
        """Return whether this job is ending in order to start again under the same id."""
        return False

    @abstractmethod
    def was_cancelled(self, env: Env, job: str) -> bool:
        """Return whether a job that is ending or has ended was cancelled, as by scancel or qdel.

        The wall time, a preemption and a lost node do not count. In doubt, return False.
        """

    def argv_to_enter_job(self, job: str, host: str, has_tty: bool) -> list[str]:
        """Return the words that run a command on a running job's node. With none, ssh does it."""
        return []

    def attach_pid_to_job(self, env: Env, pid: int) -> bool:
        """Make the scheduler count a process on this node as the job's. Return whether it does."""
        return False

    # A job's header: the directives at the top of its script.

    @abstractmethod
    def parse_options(self, text: str) -> SchedulerOptions:
        """Parse options as they are typed after sbatch or qsub."""

    @abstractmethod
    def leading_option_length(self, words: Sequence[str]) -> int:
        """Return how many words at the start of `words` form one sbatch or qsub option, or 0."""

    def request_to_options(self, job: JobRequest, site: MaybeSite) -> SchedulerOptions:
        """Validate a job request, and translate it into options of sbatch or qsub."""
        job.check_values()
        self._check(job)
        job.check_dependency()
        if not all(parse_array_ranges(job.array or "")):
            raise EzpzError(f"--array {job.array} does not rise; write 0-9")
        directives = self.parse_options(" ".join(job.directives))
        fields = self._field_options(job, directives, site)
        for name in fields.keys() & directives.keys():
            if fields[name].value != directives[name].value:
                raise EzpzError(
                    f"`{directives[name].text}` disagrees with the options that ask for "
                    f"`{fields[name].text}`; give only one"
                )
        return fields | directives

    @abstractmethod
    def _check(self, job: JobRequest) -> None:
        """Refuse a request whose values this scheduler would not understand."""

    def _check_form(self, flag: str, value: str | None, pattern: str, example: str) -> None:
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise EzpzError(f"--{flag} {value!r} means nothing to {self.title}; write {example}")

    @abstractmethod
    def _field_options(
        self, job: JobRequest, directives: SchedulerOptions, site: MaybeSite
    ) -> SchedulerOptions:
        """Translate a request's fields, such as `nodes` and `time`, into options."""

    @abstractmethod
    def options_to_request(self, options: SchedulerOptions, site: MaybeSite) -> JobRequest:
        """Return the nodes, time, queue, name and array that a job's options ask for."""

    @abstractmethod
    def defaults_from_env(self, env: Env, site: MaybeSite) -> JobRequest:
        """Return the user's defaults for new jobs, from variables such as SBATCH_ACCOUNT."""

    @abstractmethod
    def merge_default_directives(
        self, defaults: SchedulerOptions, typed: SchedulerOptions, job: JobRequest, site: MaybeSite
    ) -> SchedulerOptions:
        """Return a job's directives: the user's (`typed`), and the defaults that fit with them."""

    def single_node_request(self, job: JobRequest, site: MaybeSite) -> JobRequest:
        """Shrink a job request to one node and the default time, under the same account."""
        # The queue of a large job may take no small one.
        site_has_queues = site and (site.queues or site.scheduler.queue)
        queue = "" if site_has_queues else None
        sized = JobRequest(nodes=1, time="", array="0-1", name="", queue=queue)
        resized = self.request_to_options(sized, site)
        dropped = {*resized, *self.output_options, *self._sizing_options}
        directives = self.parse_options(" ".join(job.directives))
        return job._replace(
            nodes=1,
            time=None,
            queue=None if site_has_queues else job.queue,
            array=None,
            cpus_per_task=None,
            directives=[one.text for name, one in directives.items() if name not in dropped],
            ranks_per_node=None,
            survives_lost_nodes=False,
            is_chain=False,
        )

    def parse_directives(self, script: str) -> SchedulerOptions:
        """Return the directives of a job script. Bad ones are left for the scheduler to refuse."""
        options: SchedulerOptions = {}
        for line in map(str.strip, script.splitlines()):
            if line and not line.startswith("#"):
                break
            if line.startswith(f"{self.directive_prefix} "):
                with contextlib.suppress(ValueError, EzpzError):
                    words = shlex.split(line.removeprefix(self.directive_prefix), comments=True)
                    options |= self.parse_options(shlex.join(words))
        return options

    def options_for_user_script(
        self, job: JobRequest, typed: SchedulerOptions, own: SchedulerOptions
    ) -> SchedulerOptions:
        """Return the sbatch or qsub options for a user's script, whose directives are `own`."""
        return typed

    @abstractmethod
    def job_label_option(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        """Return the option that marks a new job with a text, which `job_label` reads back."""

    @abstractmethod
    def env_var_option(self, setting: str, options: SchedulerOptions, env: Env) -> SchedulerOptions:
        """Return the submit option that exports `NAME=VALUE` to a job. Any user may read it."""

    def has_dependency(self, options: SchedulerOptions) -> bool:
        """Return whether a job with these options waits for another job."""
        return self._dependency_option in options and bool(options[self._dependency_option].value)

    @abstractmethod
    def dependency_options(self, job: str, kind: str = "afterok") -> SchedulerOptions:
        """Return the options of a job that starts after `job`, and is removed if it never can."""

    @abstractmethod
    def log_patterns(self, job: str, options: SchedulerOptions) -> list[str]:
        """Return glob patterns for the files that get a job's stdout and stderr."""

    # The queue.

    def submit(
        self,
        script: Path,
        options: SchedulerOptions,
        env: Env,
        variables: Env | None = None,
        present: Env | None = None,
    ) -> JobId:
        """Submit a job script with sbatch or qsub. `options` override its own directives.

        The job's environment is `env` plus `variables`, hidden from other users. If `variables` is
        None, the script is the user's own, and gets only what sbatch or qsub passes on. If `env`
        was saved on another machine, `present` is this one's, whose PATH is searched too.
        """
        words = [word for one in options.values() for word in shlex.split(one.text)]
        words, text, env = self._submission(script, words, drop_job_variables(env), variables)
        if not shutil.which(self.submitter, path=env.get("PATH", "")) and present:
            env = {**env, "PATH": f"{env.get('PATH', '')}:{present.get('PATH', '')}"}
        result = self._run(env, self.submitter, *words, text=text, seconds=_SUBMIT_SECONDS)
        if result.returncode or not result.stdout.strip():
            cause = _one_line(result.stderr or result.stdout) or "no message"
            message = f"{self.submitter} refused {script} ({cause})"
            for pattern, field, remedy in self._refusals:
                if match := re.search(pattern, cause):
                    raise JobRejected(f"{message}; {match.expand(remedy)}", field)
            raise JobRejected(f"{message}; change that", None)
        return self._parse_job_id(result.stdout)

    def _parse_job_id(self, output: str) -> JobId:
        """Read the id in the submit command's output: by default its last word, `ID[;CLUSTER]`."""
        number, _, cluster = output.split()[-1].partition(";")
        return JobId(number, cluster)

    @abstractmethod
    def _submission(
        self, script: Path, options: list[str], env: Env, variables: Env | None
    ) -> tuple[list[str], str, Env]:
        """Return the submit command's arguments, its input and its environment."""

    def check_job_can_run(self, env: Env, header: SchedulerOptions, is_chain: bool) -> None:
        """Refuse a job that the scheduler would accept, but that could not run as planned."""

    def why_job_cannot_start(self, env: Env, job: JobId) -> str | None:
        """Watch a new job for a few seconds, and return why it can never start, or None."""
        deadline = time.monotonic() + _WATCH_NEW_JOB_SECONDS
        with contextlib.suppress(SchedulerUnavailable):
            while time.monotonic() < deadline:
                reason = self._why_stuck(env, job)
                if reason is not None:
                    return reason or None
                time.sleep(0.4)
        return None

    @abstractmethod
    def _why_stuck(self, env: Env, job: JobId) -> str | None:
        """Return why a job can never start, "" if it can, or None if it is too early to tell."""

    @abstractmethod
    def cluster_name(self, env: Env) -> str:
        """Return the name of the cluster to which this machine submits jobs."""

    @abstractmethod
    def active_job_states(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        """Return "running" or "queued" for each of the jobs that has not ended, in one query."""

    @abstractmethod
    def dependent_jobs(self, env: Env, job: str) -> list[str]:
        """Return the queued jobs that are to start after `job`, however it ends."""

    @abstractmethod
    def job_label(self, env: Env, job: str) -> str | None:
        """Return the text, as in Slurm's comment, with which ezpz marked a job at submission."""

    @abstractmethod
    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        """Cancel these jobs, in this order. A job that has ended already is no error."""

    # The scheduler's commands.

    @abstractmethod
    def _query_env(self, env: Env) -> Env:
        """Return the environment in which `_ask` runs a command."""

    def _run(
        self, env: Env, name: str, *arguments: str, text: str = "", seconds: int = _QUERY_SECONDS
    ) -> CommandResult:
        """Run a command with `text` as input. Raise `SchedulerUnavailable` if no server answers."""
        if not (program := shutil.which(name, path=env.get("PATH", ""))):
            remedy = "use a login node of its cluster"
            raise SchedulerUnavailable(f"{name} is not on PATH", remedy, is_transient=False)
        try:
            result = run_command([program, *arguments], os.fsencode(text), env=env, timeout=seconds)
        except subprocess.TimeoutExpired:
            cause = f"{name} said nothing for {seconds} s"
        else:
            # qdel crashes if the server dies under it.
            if result.returncode >= 0 and not re.search(self._unreachable, result.stderr):
                return result
            cause = _one_line(result.stderr) or f"{name} was killed"
        self._was_unreachable = True
        raise SchedulerUnavailable(f"{self.title} does not answer ({cause})", "try again later")

    def _ask(self, env: Env, name: str, *arguments: str, harmless: str | None = None) -> str:
        """Return a command's output. It may fail only with errors that match `harmless`."""
        result = self._run(self._query_env(env), name, *arguments)
        errors = [line for line in result.stderr.splitlines() if line.strip()]
        is_harmless = harmless and errors and all(re.search(harmless, line) for line in errors)
        if result.returncode and not is_harmless:
            why = _one_line(result.stderr) or f"{name} ended with {result.returncode}"
            cause = f"{self.title} does not answer ({why})"
            raise SchedulerUnavailable(cause, "try again later", is_transient=False)
        return os.fsdecode(result.stdout_bytes)


def scheduler_timeout(env: Env) -> float:
    """Return how many seconds to wait for a scheduler that does not answer."""
    return read_positive_number(env, "EZPZ_SCHEDULER_TIMEOUT", 120)


def retry_while_unavailable(
    ask: Callable[[], _T], env: Env, say: Callable[[str], None] | None = None
) -> _T:
    """Call `ask` until the scheduler answers or the timeout passes. `say` prints one warning."""
    timeout = scheduler_timeout(env)
    deadline, pause = time.monotonic() + timeout, 1.0
    while True:
        try:
            return ask()
        except SchedulerUnavailable as error:
            if not error.is_transient or time.monotonic() + pause > deadline:
                raise
            if say and pause == 1:
                say(f"{error.cause}; trying again for up to {timeout:g} s")
        time.sleep(pause)
        pause = min(2 * pause, 10)


def drop_job_variables(env: Env) -> dict[str, str]:
    """Return `env` without the current job's and ranks' variables, for a new job to inherit."""
    schedulers = Scheduler.__subclasses__()  # The current job may be another scheduler's.
    dropped = [_LAUNCH_VARIABLES]
    is_rank = "EZPZ_NODE_RUN" in env
    if is_rank or any(env.keys() & one.job_id_variables for one in schedulers):
        dropped += [_JOB_VARIABLES, *(one.job_variables for one in schedulers)]
        # A rank's share of its node, or the scheduler's own setting.
        if is_rank or env.get("OMP_NUM_THREADS") == env.get("NCPUS"):
            dropped.append("OMP_NUM_THREADS")
    return {name: value for name, value in env.items() if not re.fullmatch("|".join(dropped), name)}


def _one_line(error: str) -> str:
    """Return a command's error on one line, without the usage text that may follow it."""
    return " ".join(re.split(r"(?m)^(?:usage:|Try \")", error)[0].split())[:400]
