"""What ezpz asks of a scheduler, and how it runs a scheduler's commands."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, parse_array_indices
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError

if TYPE_CHECKING:
    from ezpz.cluster.sites.schema import Site

Env = Mapping[str, str]
T = TypeVar("T")

_QUESTION_SECONDS, _SUBMISSION_SECONDS = 30, 120
_DEFAULT_PATIENCE = 120
_VERDICT_SECONDS = 4
JOB_DEPENDENCY = r"after(ok|any|notok)?(:\d[\w.\[\]+-]*)+"

# These describe one launch or job. The ranks of a job that is submitted from there would obey them.
_OF_ANY_LAUNCH = r"HOSTFILE|NHOSTS|NGPUS|NGPU_PER_HOST|MASTER_(ADDR|PORT)"
_OF_THIS_JOB = (
    r"SLURM_(?!CONF|ACCOUNT$|MPI_TYPE$|JWT$|CLUSTERS$).*|(SLURMD|SRUN|PMIX?|PALS|HYDRA|TORCHELASTIC)_.*"
    r"|OMPI_(?!MCA_).*|MPI_LOCAL.*|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TMPDIR"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|ENVIRONMENT|NCPUS"
    r"|EZPZ_(RUN_\w+|CONTROL|NODE_RUN|TASK|NOTES|DEBUGGER|IMAGE_SHA256|LAUNCH_ID|JOB_ENDS)"
)


class SchedulerUnavailable(EzpzError):
    """The scheduler could not be asked, so nothing is known. `is_transient`: it may answer later."""

    def __init__(self, cause: str, remedy: str, is_transient: bool = True) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.is_transient = cause, is_transient


class JobRejected(EzpzError):
    """The scheduler did not take a job. `field` is the part of the request that it lacks."""

    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


class JobResources(NamedTuple):
    """What a running job owns on each of its nodes. A node that is not listed is not known."""

    cpus: Mapping[str, int] = {}
    gpus: Mapping[str, int] = {}
    other_gres: Sequence[str] = ()
    """Slurm's generic resources other than GPUs, as `NAME:COUNT` for a node."""
    threads: int | None = None
    """For each rank, if the job asked for a number."""
    survives_lost_nodes: bool | None = None

    @property
    def fewest_gpus(self) -> int:
        """On any of the job's nodes. 0 also if that is not known."""
        return min(self.gpus.values(), default=0)


class JobId(NamedTuple):
    number: str
    cluster: str = ""
    """Where the number is valid, since clusters can share a home. Empty: this one."""


class Scheduler(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    submitter: ClassVar[str]
    directive_prefix: ClassVar[str]
    job_id_variables: ClassVar[tuple[str, ...]]
    array_variable: ClassVar[str]
    nodes_variables: ClassVar[tuple[str, ...]] = ()
    """Any of these shows a job, even without its id."""
    kill_delay: ClassVar[float | None] = None
    """How soon after its SIGTERM it may kill a job, if it does not tell the ranks themselves."""
    tracks_processes: ClassVar[bool]
    """Whether it ends all that a job has started, on all nodes."""
    start_condition_options: ClassVar[frozenset[str]]
    """The options that say when a job may start, which a chain's later jobs must not repeat."""
    output_options: ClassVar[frozenset[str]]
    """The options on which the names of a job's output files depend."""
    _sizing_options: ClassVar[frozenset[str]] = frozenset()
    """Those that may ask for several nodes without giving their number."""
    _unreachable: ClassVar[str]
    """What its commands print when its server is down or busy."""
    _refusals: ClassVar[Sequence[tuple[str, str | None, str]]]
    """What it says, the field of the request that it does not know, and the remedy."""

    _was_unreachable = False

    # A running job.

    def job_id(self, env: Env) -> str | None:
        return next(filter(None, map(env.get, self.job_id_variables)), None)

    @abstractmethod
    def is_job_script(self, env: Env) -> bool:
        """Whether this process is the one that it started for a batch job."""

    def array_id(self, env: Env) -> str | None:
        """Return the id that the submitter printed, if this job is a task of an array."""
        return env.get(self.array_variable)

    def cluster_of_job(self, env: Env) -> str:
        return self.cluster_name(env)

    @abstractmethod
    def tasks_by_host(self, env: Env) -> dict[str, int]:
        """Return the job's nodes, each with the number of tasks that the job asked for."""

    @abstractmethod
    def job_resources(self, env: Env) -> JobResources: ...

    def user_gpu_masks(self, env: Env) -> dict[str, str]:
        """Return the GPU masks that the user has set inside the job, if it would replace them."""
        return {}

    def variables_to_drop(self, env: Env) -> list[str]:
        """Return those that it set for the job's shell, and that would mislead a rank."""
        return []

    def job_warnings(self, env: Env, job: JobResources, has_spares: bool) -> list[str]:
        """Return what a launch should warn of."""
        return []

    @abstractmethod
    def job_end_time(self, env: Env) -> float | None:
        """Return when this job's time is over, or None if it has no limit."""

    def was_requeued(self, env: Env) -> bool:
        """Whether this job is ending in order to start again under the same id."""
        return False

    @abstractmethod
    def was_cancelled(self, env: Env, job: str) -> bool:
        """Whether a job that is ending or has ended was cancelled, as with scancel or qdel.

        The wall time, a preemption and a lost node are no cancellation. In doubt it is False.
        """

    def attach(self, env: Env, pid: int) -> bool:
        """On a node: make a process one of the job's. Return whether it is."""
        return False

    # A job's header.

    @abstractmethod
    def read_options(self, text: str) -> SchedulerOptions:
        """Parse options as they are typed for the submitter."""

    @abstractmethod
    def count_option_words(self, words: Sequence[str]) -> int:
        """Return how many of the leading words are one option of the submitter's, or 0."""

    def typed_options(self, request: JobRequest, site: "Site | None") -> SchedulerOptions:
        """Return all that the request says, from its fields and its directives."""
        request.check()
        self._check(request)
        for indices in parse_array_indices(request.array or ""):
            if not indices:
                raise EzpzError(f"--array {request.array} does not rise; write 0-9")
        directives = self.read_options(" ".join(request.directives))
        fields = self._field_options(request, directives, site)
        for name in fields.keys() & directives.keys():
            if fields[name].value != directives[name].value:
                raise EzpzError(
                    f"`{directives[name].text}` disagrees with the options that ask for "
                    f"`{fields[name].text}`; give only one"
                )
        return fields | directives

    @abstractmethod
    def _check(self, request: JobRequest) -> None: ...

    @abstractmethod
    def _field_options(
        self, request: JobRequest, directives: SchedulerOptions, site: "Site | None"
    ) -> SchedulerOptions: ...

    @abstractmethod
    def summarize(self, options: SchedulerOptions, site: "Site | None") -> JobRequest:
        """Return the nodes, time, queue, name and array that these options ask for."""

    @abstractmethod
    def defaults_from(self, env: Env, site: "Site | None") -> JobRequest:
        """Return the user's standing choices, from the scheduler's variables."""

    @abstractmethod
    def complete(
        self,
        defaults: SchedulerOptions,
        typed: SchedulerOptions,
        request: JobRequest,
        site: "Site | None",
    ) -> SchedulerOptions:
        """Return a whole header: what was typed, and the defaults that do not contradict it."""

    def single_node_request(self, request: JobRequest, site: "Site | None") -> JobRequest:
        """Return the request for one node and the default time, under the same account."""
        # The queue of a large job may take no small one.
        knows_better = site and (site.queues or site.scheduler.queue)
        sized = JobRequest(
            nodes=1, time="", array="0-1", name="", queue="" if knows_better else None
        )
        dropped = {*self.typed_options(sized, site), *self.output_options, *self._sizing_options}
        directives = self.read_options(" ".join(request.directives))
        return request._replace(
            nodes=1,
            time=None,
            queue=None if knows_better else request.queue,
            array=None,
            cpus_per_task=None,
            directives=[one.text for name, one in directives.items() if name not in dropped],
            ranks_per_node=None,
            survives_lost_nodes=False,
            is_chain=False,
        )

    def read_header(self, script: str) -> SchedulerOptions:
        """Return a script's directives. One that cannot be read is for the submitter to refuse."""
        options: SchedulerOptions = {}
        for line in map(str.strip, script.splitlines()):
            if line and not line.startswith("#"):
                break
            if line.startswith(f"{self.directive_prefix} "):
                with contextlib.suppress(ValueError, EzpzError):
                    words = shlex.split(line.removeprefix(self.directive_prefix), comments=True)
                    options |= self.read_options(shlex.join(words))
        return options

    def options_for_script(
        self, request: JobRequest, typed: SchedulerOptions, own: SchedulerOptions
    ) -> SchedulerOptions:
        """Return the options with which to submit the user's script, whose header is `own`."""
        return typed

    @abstractmethod
    def label(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        """Return the options that mark a job, so that `job_label` can tell whose it is."""

    @abstractmethod
    def passing(self, name: str, value: str, options: SchedulerOptions) -> SchedulerOptions:
        """Return the options that give a job one more variable, which any user may read."""

    @abstractmethod
    def has_dependency(self, options: SchedulerOptions) -> bool: ...

    @abstractmethod
    def dependency_options(self, job: str, kind: str = "afterok") -> SchedulerOptions:
        """Return the options of a job that starts after `job`, and is removed if it never can."""

    @abstractmethod
    def log_patterns(self, job: str, options: SchedulerOptions) -> list[str]:
        """Return glob patterns for a job's output files."""

    # The queue.

    def submit(
        self,
        script: Path,
        options: SchedulerOptions,
        env: Env,
        variables: Env | None = None,
        present: Env | None = None,
    ) -> JobId:
        """Queue a script with these options over its own.

        The job gets `env` and `variables`, and no other user can read them. With `variables` of
        None, the script is the user's own, and gets what the submitter would give it. If `env` is
        from another machine, the submitter is looked for on the PATH of `present` too.
        """
        words = [word for one in options.values() for word in shlex.split(one.text)]
        words, text, env = self._submission(script, words, drop_job_variables(env), variables)
        if not shutil.which(self.submitter, path=env.get("PATH", "")) and present:
            env = {**env, "PATH": f"{env.get('PATH', '')}:{present.get('PATH', '')}"}
        result = self._run(env, self.submitter, *words, text=text, seconds=_SUBMISSION_SECONDS)
        if result.returncode or not result.stdout.strip():
            cause = _first_words(result.stderr or result.stdout) or "no message"
            for pattern, field, remedy in self._refusals:
                if match := re.search(pattern, cause):
                    message = f"{self.submitter} refused {script} ({cause})"
                    raise JobRejected(f"{message}; {match.expand(remedy)}", field)
            raise JobRejected(f"{self.submitter} refused {script} ({cause}); change that", None)
        number, _, cluster = result.stdout.split()[-1].partition(";")
        return JobId(number, cluster)

    @abstractmethod
    def _submission(
        self, script: Path, options: list[str], env: Env, variables: Env | None
    ) -> tuple[list[str], str, Env]:
        """Return the submitter's arguments, its input and its environment."""

    def check_queue(self, env: Env, header: SchedulerOptions, is_chain: bool) -> None:
        """Refuse a job that the scheduler would accept, though it cannot go as planned."""

    def explain_stuck_job(self, env: Env, job: JobId) -> str | None:
        """Watch a new job for a moment, since both schedulers accept some that they cannot run."""
        deadline = time.monotonic() + _VERDICT_SECONDS
        while time.monotonic() < deadline:
            try:
                if (verdict := self._verdict(env, job)) is not None:
                    return verdict or None
            except SchedulerUnavailable:
                return None
            time.sleep(0.4)
        return None

    @abstractmethod
    def _verdict(self, env: Env, job: JobId) -> str | None:
        """Return why it never runs, with the remedy; "" if it can; None if it is too early."""

    @abstractmethod
    def cluster_name(self, env: Env) -> str:
        """Return the name of the cluster that this machine's commands reach."""

    @abstractmethod
    def active_jobs(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        """Return "running" or "queued" for those that have not ended, from one question."""

    @abstractmethod
    def successors(self, env: Env, job: str) -> list[str]:
        """Return the waiting jobs that are to start after this one, however it ends."""

    @abstractmethod
    def job_label(self, env: Env, job: str) -> str | None: ...

    @abstractmethod
    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        """End these jobs, in this order. One that has ended already is no error."""

    # Commands.

    def _run(
        self, env: Env, name: str, *arguments: str, text: str = "", seconds: int = _QUESTION_SECONDS
    ) -> "subprocess.CompletedProcess[str]":
        """Run one of its commands, with `text` as input. Raise NoAnswer if no server answered."""
        if not (program := shutil.which(name, path=env.get("PATH", ""))):
            raise SchedulerUnavailable(
                f"{name} is not on PATH", "use a login node of its cluster", False
            )
        try:
            result = subprocess.run(
                [program, *arguments],
                env=env,
                input=text,
                capture_output=True,
                errors="surrogateescape",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            cause = f"{name} said nothing for {seconds} s"
        else:
            # qdel crashes if the server dies under it.
            if result.returncode >= 0 and not re.search(self._unreachable, result.stderr):
                return result
            cause = _first_words(result.stderr) or f"{name} was killed"
        self._was_unreachable = True
        raise SchedulerUnavailable(f"{self.title} does not answer ({cause})", "try again later")

    def _ask(self, env: Env, name: str, *arguments: str, harmless: str | None = None) -> str:
        """Return a command's whole output. Any failure but a `harmless` one is no answer."""
        result = self._run(env, name, *arguments)
        complaints = [line for line in result.stderr.splitlines() if line.strip()]
        is_harmless = harmless and complaints and all(re.search(harmless, c) for c in complaints)
        if result.returncode and not is_harmless:
            why = _first_words(result.stderr) or f"{name} ended with {result.returncode}"
            raise SchedulerUnavailable(
                f"{self.title} does not answer ({why})", "try again later", False
            )
        return result.stdout


def scheduler_timeout() -> float:
    """Return how long to wait for a scheduler that does not answer."""
    return read_positive_number(os.environ, "EZPZ_SCHEDULER_TIMEOUT", _DEFAULT_PATIENCE)


def retry_while_unavailable(ask: Callable[[], T], say: Callable[[str], None] | None = None) -> T:
    """Ask again for as long as `patience` allows, and say once that this takes a while."""
    deadline, pause = time.monotonic() + scheduler_timeout(), 1.0
    while True:
        try:
            return ask()
        except SchedulerUnavailable as error:
            if not error.is_transient or time.monotonic() + pause > deadline:
                raise
            if say and pause == 1:
                say(f"{error.cause}; trying again for up to {scheduler_timeout():g} s")
        time.sleep(pause)
        pause = min(2 * pause, 10)


def check_form(flag: str, value: str | None, pattern: str, title: str, example: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise EzpzError(f"--{flag} {value!r} means nothing to {title}; write {example}")


def check_dependency(request: JobRequest, pattern: str) -> None:
    for one in request.dependencies.split(",") if request.dependencies else ():
        if not re.fullmatch(pattern, one, re.ASCII):
            typed = one.removeprefix("afterok:") if one not in str(request.dependency) else one
            raise EzpzError(f"--dependency {typed} names no job; write afterok:JOB or afterany:JOB")


def drop_job_variables(env: Env) -> dict[str, str]:
    """Return the variables that a new job may inherit."""
    kept = {name: value for name, value in env.items() if not re.fullmatch(_OF_ANY_LAUNCH, name)}
    if not {"SLURM_JOB_ID", "PBS_JOBID", "EZPZ_NODE_RUN"} & env.keys():
        return kept
    # A rank's share of its node, or the scheduler's own setting.
    if "EZPZ_NODE_RUN" in env or env.get("OMP_NUM_THREADS") == env.get("NCPUS"):
        kept.pop("OMP_NUM_THREADS", None)
    return {name: value for name, value in kept.items() if not re.fullmatch(_OF_THIS_JOB, name)}


def _first_words(complaint: str) -> str:
    """Return a complaint on one line, without the usage text that may follow it."""
    return " ".join(re.split(r"(?m)^(?:usage:|Try \")", complaint)[0].split())[:400]
