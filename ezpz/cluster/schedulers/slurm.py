"""Slurm: what a job owns, the step that uses it, sbatch's options, and the queue."""

import contextlib
import glob
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ezpz.cluster.cpu_binding import CpuBinding
from ezpz.cluster.hosts import compress_hostlist, expand_hostlist
from ezpz.cluster.launchers import Launcher, LauncherStep
from ezpz.cluster.rank_env import parse_task_counts
from ezpz.cluster.schedulers.base import (
    JOB_DEPENDENCY,
    Env,
    JobId,
    JobResources,
    Scheduler,
    SchedulerUnavailable,
    check_dependency,
    check_form,
    retry_while_unavailable,
)
from ezpz.cluster.schedulers.request import (
    JobRequest,
    SchedulerOption,
    SchedulerOptions,
    format_walltime,
    is_safe_in_directive,
    option_value,
)
from ezpz.common.errors import EzpzError

if TYPE_CHECKING:
    from ezpz.cluster.sites.schema import Site


# srun reads these as options. The job's header, or an enclosing step, left them for tasks of
# another number and size than ours.
_SHAPES_A_STEP = (
    r"SRUN_(CPUS_PER_TASK|EXPORT_ENV|CONTAINER.*)|SLURM_(NTASKS.*|NPROCS|CPUS_PER_(TASK|GPU)"
    r"|GPUS(_PER_\w+)?|GRES(_FLAGS)?|TRES_PER_TASK|MEM_PER_\w+|N(CORES|SOCKETS)_PER_\w+|HINT"
    r"|OVERCOMMIT|EXACT|EXCLUSIVE|DISTRIBUTION|DIST_PLANESIZE|ARBITRARY_NODELIST|HOSTFILE"
    r"|CONSTRAINT|EXPORT_ENV|TIMELIMIT|SIGNAL|LABELIO|BCAST|WORKING_DIR|REMOTE_CWD)"
)
# Those among them that stay true, and which programs read to size themselves.
_STILL_TRUE = r"SLURM_(GPUS|GPUS_PER_NODE|CPUS_PER_GPU|MEM_PER_\w+)"
_CHOOSES_CPUS = r"-[cO]|--(cpus-per|overcommit|exact|whole|hint|threads-per-core|tres-per-task)"
_CHOOSES_GPUS = r"-G|--(gpus|gres(=|$)|ntasks-per-gpu|tres-per-task)"

# sbatch's options that ask for something, by whether the next word may be their value.
_WITH_VALUE = """account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters
    comment constraint container container-id core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres
    gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem
    mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core
    ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition prefer priority
    profile qos reservation segment signal sockets-per-node switches thread-spec threads-per-core
    time time-min tmp tres-bind tres-per-task wait-all-nodes wckey""".split()  # noqa: SIM905
_WITHOUT_VALUE = """contiguous exclusive get-user-env hold nice no-kill no-requeue oom-kill-step
    overcommit oversubscribe propagate reboot requeue resv-ports spread-job stepmgr
    use-min-nodes""".split()  # noqa: SIM905
_LETTERS = dict(
    pair.split("=")
    for pair in """A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir
    d=dependency e=error F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters
    m=distribution N=nodes n=ntasks O=overcommit o=output p=partition q=qos S=core-spec
    s=oversubscribe t=time w=nodelist x=exclude""".split()  # noqa: SIM905
)
# The reasons for waiting that no other job's end can lift, with their remedies.
_HOPELESS = {
    "PartitionTimeLimit|.*MaxWall.*": "ask for less --time, or another --queue",
    "PartitionNodeLimit|.*MaxNodePerJob.*|QOSMinNode": "change --nodes, or the --queue",
    "PartitionConfig|BadConstraints|.*Max.*Per(Job|Node).*|QOSMin.*": "keep to the queue's limits",
    "DependencyNeverSatisfied": "correct --dependency",
    "(QOS|Account)NotAllowed|InvalidQOS": "correct --queue or --account",
}
_REGISTRATION_SECONDS = 30
_ARRAY_RANGE = r"\d+(-\d+(:[1-9]\d*)?)?"


class StepSize(NamedTuple):
    """How a step takes its part of the job."""

    options: Sequence[str] = ()
    """For srun."""
    unset: Sequence[str] = ()
    """The variables that srun must not see."""
    variables: Mapping[str, str] = {}
    """For the ranks."""
    lists_tasks: bool = False
    """Whether srun must be given each task's node. It would put more where there are more CPUs."""


def parse_time(text: str) -> int | None:
    """Return the seconds in M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())):
        return None
    numbers = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * u for n, u in zip(numbers, units, strict=False))


def size_step(
    job: JobResources, env: Env, hosts: Sequence[str], tasks: int, flags: Sequence[str] = ()
) -> StepSize:
    """Give `tasks` tasks on each host all that the job owns there, unless the user's `flags` do.

    A step that names no memory gets all of the job's, and one that names no CPUs all of those.
    """
    unset = sorted(name for name in env if _is_inherited_by_accident(name, env))
    variables = {name: env[name] for name in unset if re.fullmatch(_STILL_TRUE, name)}
    options = []
    cpus = {job.cpus[host] for host in hosts if host in job.cpus}
    if cpus and not any(re.match(_CHOOSES_CPUS, flag) for flag in flags):
        share, rest = divmod(min(cpus), tasks)
        if not share:
            options.append("--overcommit")
        elif not rest and len(cpus) == 1:  # Otherwise this would leave some CPUs out.
            options.append(f"--cpus-per-task={share}")
        variables["SLURM_CPUS_PER_TASK"] = str(max(share, 1))
    gpus = min((job.gpus.get(host, 0) for host in hosts), default=0)
    if any(job.gpus.values()) and not any(re.match(_CHOOSES_GPUS, flag) for flag in flags):
        # A step that names no GRES repeats the job's request, which fits only all of its nodes.
        options += [f"--gpus-per-node={gpus}"] if gpus else []
        if job.other_gres or not gpus:
            options.append(f"--gres={','.join(job.other_gres) or 'none'}")
    lists_tasks = len(cpus) > 1 and min(cpus) < tasks
    if lists_tasks:
        variables["SLURM_NTASKS_PER_NODE"] = str(tasks)
    return StepSize(options, unset, variables, lists_tasks)


def _is_inherited_by_accident(name: str, env: Env) -> bool:
    if name.startswith("SLURM_CPU_BIND"):  # A step sets them all, and a user only the first.
        return "SLURM_CPU_BIND_TYPE" in env
    if name == "SLURM_TRES_BIND":  # --gpus-per-task brings a binding that nobody typed.
        per_task = re.search(r"gpu[^,]*[=:](\d+)", env.get("SLURM_TRES_PER_TASK", ""))
        return bool(per_task and env[name] == f"gres/gpu:per_task:{per_task[1]}")
    return bool(re.fullmatch(_SHAPES_A_STEP, name))


def _count_gpus(gres: str) -> int:
    """Add up the GPUs in a list such as `gpu:a100:2(IDX:0,2),nvme:1`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(one[-1]) if one[-1].isdecimal() else 1 for one in entries if one[0] == "gpu")


def _long_name(word: str) -> str | None:
    """Return the name of the option of sbatch that this word begins."""
    if not word.startswith("--"):
        return _LETTERS.get(word[1:2]) if word.startswith("-") else None
    name = word[2:].partition("=")[0]
    names = [one for one in (*_WITH_VALUE, *_WITHOUT_VALUE) if one.startswith(name)]
    return name if name in names else names[0] if len(names) == 1 and len(name) > 3 else None


def _quote(value: str) -> str:
    """sbatch reads quotes as a shell does, but gives no other character a meaning."""
    return shlex.quote(value) if re.search(r"""[\s"'#\\]""", value) else value


def _option(name: str, value: object) -> SchedulerOptions:
    text = f"--{name}={_quote(str(value))}" if value else ""
    return {} if value is None else {name: SchedulerOption(str(value), text)}


def _queue_option(site: "Site | None") -> str:
    return _long_name((site and site.scheduler.queue_option) or "") or "partition"


def _asks_for_gpus(name: str, option: SchedulerOption) -> bool:
    return name.startswith("gpus") or (name in ("gres", "tres-per-task") and "gpu" in option.value)


class SlurmScheduler(Scheduler):
    name, title, submitter, directive_prefix = "slurm", "Slurm", "sbatch", "#SBATCH"
    job_id_variables = ("SLURM_JOB_ID", "SLURM_JOBID")
    array_variable = "SLURM_ARRAY_JOB_ID"
    tracks_processes = True
    start_condition_options = frozenset({"begin", "dependency", "hold"})
    output_options = frozenset({"output", "error", "job-name", "array"})
    _sizing_options = frozenset({"gpus", "ntasks", "ntasks-per-gpu", "nodelist", "nodefile"})
    _unreachable = (
        r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted"
        r"|Communication \w+ failure|in standby mode|Resource temporarily unavailable"
        r"|Connection (refused|reset|timed out)"
    )
    _refusals = (
        (r"invalid partition", "queue", "correct --queue, or pass -q '' for the default"),
        (r"Invalid qos", None, "correct --queue or --qos"),
        (r"MaxSubmit|job submit limit", None, "wait for a job of yours to end, or ask for less"),
        (r"[Tt]ime limit|--time", None, "ask for less --time, or choose another --queue"),
        (r"[Mm]emory", None, "ask for less --mem"),
        (r"CPU count", None, "ask for fewer CPUs on a node"),
        (r"gres|GRES|[Ff]eature|node (configuration|name)", None, "ask for what the nodes have"),
        (r"[Dd]ependency", None, "correct --dependency"),
        (r"unrecognized option|invalid option", None, "correct --directive"),
        (r"[Aa]ccount\b|[Pp]roject", None, "correct --account"),
    )

    def __init__(self) -> None:
        self._descriptions: dict[str, str] = {}

    # A running job.

    def tasks_by_host(self, env: Env) -> dict[str, int]:
        if not (nodelist := env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")):
            if "SLURM_JOB_NODELIST_HET_GROUP_0" in env:
                raise EzpzError(
                    "heterogeneous Slurm jobs are not supported; ask for all nodes in one "
                    "component, with no `:` between the options"
                )
            raise EzpzError(
                "SLURM_JOB_ID is set but SLURM_JOB_NODELIST is not; "
                "run from the job's own shell, or set EZPZ_SCHEDULER=none to use this machine"
            )
        hosts = expand_hostlist(nodelist)
        # Unless tasks were asked for, SLURM_TASKS_PER_NODE merely counts cores.
        asked = env.get("SLURM_NTASKS") or env.get("SLURM_NTASKS_PER_NODE")
        counts = parse_task_counts(env.get("SLURM_TASKS_PER_NODE", "")) if asked else []
        if len(counts) != len(hosts):
            return dict.fromkeys(hosts, 1)
        return dict(zip(hosts, counts, strict=True))

    def job_resources(self, env: Env) -> JobResources:
        """The variables tell of GPUs only on this node, and under salloc not at all."""
        hosts = list(self.tasks_by_host(env))
        counts = parse_task_counts(env.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = dict(zip(hosts, counts, strict=True)) if len(counts) == len(hosts) else {}
        job = self.job_id(env) or ""
        try:
            if job not in self._descriptions:
                # srun needs the controller too, and would not wait for it.
                self._descriptions[job] = retry_while_unavailable(lambda: self._describe(env))
            description = self._descriptions[job]
        except SchedulerUnavailable as error:
            if error.is_transient:
                raise
            description = ""
        rows = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", description, re.MULTILINE)
        gpus = {host: _count_gpus(gres) for nodes, gres in rows for host in expand_hostlist(nodes)}
        if not rows and (text := env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_NODE")):
            gpus = dict.fromkeys(hosts, _count_gpus(f"gpu:{text}"))
        per_node = "".join(re.findall(r"^ +TresPerNode=(\S+)", description, re.MULTILINE))
        others = re.findall(r"gres[/:](?!gpu\b)([^,]+)", per_node)
        owned = JobResources(cpus, {host: gpus[host] for host in hosts if host in gpus}, others)
        if self._was_unreachable and description:
            self._was_unreachable = False
            self._wait_for_nodes(env, owned, hosts)
        return owned

    def _wait_for_nodes(self, env: Env, job: JobResources, hosts: Sequence[str]) -> None:
        """A controller that has just started refuses steps until it has heard from their nodes."""
        size = size_step(job, env, hosts, 1)
        step = [
            f"--nodelist={compress_hostlist(hosts)}",
            f"--ntasks={len(hosts)}",
            "--overlap",
            *size.options,
        ]
        kept = {name: value for name, value in env.items() if name not in size.unset}
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        with contextlib.suppress(SchedulerUnavailable):
            while self._run(kept, "srun", *step, "true").returncode and time.monotonic() < deadline:
                time.sleep(1)

    def user_gpu_masks(self, env: Env) -> dict[str, str]:
        """Slurm sets these anew for each step, so one that differs from its own would be lost."""
        count = env.get("SLURM_GPUS_ON_NODE")
        names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
        masks = {name: env[name] for name in names if count and name in env}
        return {k: v for k, v in masks.items() if str(len(re.findall("[^,]+", v))) != count}

    def _describe(self, env: Env) -> str:
        job = self.job_id(env) or ""
        text = self._ask(_plain(env), "scontrol", "show", "job", "--details", job)
        # An array's id also names its other tasks.
        return next((one for one in text.split("\n\n") if one.startswith(f"JobId={job} ")), "")

    def is_job_script(self, env: Env) -> bool:
        return env.get("ENVIRONMENT") == "BATCH" and env.get("SLURM_TASK_PID") == str(os.getpid())

    def cluster_of_job(self, env: Env) -> str:
        return env.get("SLURM_CLUSTER_NAME", "")

    def job_warnings(self, env: Env, job: JobResources, has_spares: bool) -> list[str]:
        if env.get("SLURM_HET_SIZE", "1") != "1":
            return ["heterogeneous jobs are not supported, so only the first component is used"]
        return []

    def job_end_time(self, env: Env) -> float | None:
        job = self.job_id(env) or ""
        left = (row[1] for row in self._queue(env, "%A %L", f"--jobs={job}") if row[0] == job)
        seconds = parse_time(next(left, ""))
        return None if seconds is None else time.time() + seconds

    def was_requeued(self, env: Env) -> bool:
        restarts = re.search(r" Restarts=(\d+)", self._describe(env))
        return bool(restarts and restarts[1] != env.get("SLURM_RESTART_COUNT", "0"))

    def was_cancelled(self, env: Env, job: str) -> bool:
        """While a job ends, its state hides the cause, but every other cause leaves a trace."""
        text = self._ask(_plain(env), "scontrol", "show", "job", job, harmless="Invalid job id")
        if not text.strip():  # The controller forgets a job after five minutes.
            words = [
                "--allocations",
                "--noheader",
                "--parsable2",
                "--format=State",
                f"--jobs={job}",
            ]
            states = self._ask(_plain(env), "sacct", *words).splitlines()
            return states[-1:] == [f"CANCELLED by {os.getuid()}"]
        facts = dict(re.findall(r"\b(JobState|Reason|Restarts|PreemptTime)=(\S+)", text))
        is_own_and_ending = job == self.job_id(env) and (
            facts.get("JobState"),
            facts.get("Reason"),
            facts.get("Restarts"),
        ) == ("COMPLETING", "None", env.get("SLURM_RESTART_COUNT", "0"))
        is_preempted = facts.get("PreemptTime", "None") != "None"
        return not is_preempted and (is_own_and_ending or facts.get("JobState") == "CANCELLED")

    # A job's header.

    def count_option_words(self, words: Sequence[str]) -> int:
        is_qsubs = words[0] == "-W" and "=" in "".join(words[1:2])
        if not is_qsubs and re.fullmatch(
            r"-W|--(test-only|wait|parsable|wrap(=.*)?)", words[0], re.DOTALL
        ):
            raise EzpzError(
                f"{words[0].partition('=')[0]} changes how sbatch itself behaves; leave it out, "
                "and see --dry-run and `ezpz runs logs -f`"
            )
        if not (name := _long_name(words[0])):
            return 0
        has_value = "=" in words[0] if words[0].startswith("--") else len(words[0]) > 2
        if name in _WITH_VALUE and not has_value:
            if len(words) < 2:
                raise EzpzError(f"{words[0]} needs a value; see `man sbatch`")
            return 2
        return 1

    def read_options(self, text: str) -> SchedulerOptions:
        options, rest = {}, shlex.split(text)
        while rest:
            # A site's plugins add options of their own.
            count = self.count_option_words(rest) or 1 + (len(rest) > 1 and rest[1][:1] != "-")
            words, rest = rest[:count], rest[count:]
            first, equals, value = words[0].partition("=")
            if not first.startswith("--"):
                value = words[0][2:]
            value = words[1] if count == 2 else value
            is_joined = equals and first.startswith("--") and count == 1
            spelt = f"{first}={_quote(value)}" if is_joined else shlex.join(words)
            options[_long_name(words[0]) or first] = SchedulerOption(value, spelt)
        return options

    def _check(self, request: JobRequest) -> None:
        if self.read_options(" ".join(request.directives)).keys() & {"--quiet", "-Q"}:
            raise EzpzError("with --quiet, sbatch would not tell the job's id; leave it out")
        check_form("gpus-per-node", request.gpus_per_node, r"([\w.-]+:)?\d+", self.title, "4")
        features = r"[\w.&|,*()\[\]-]+"
        check_form("constraint", request.constraint, features, self.title, "a feature, as a100")
        ranges = rf"{_ARRAY_RANGE}(,{_ARRAY_RANGE})*(%\d+)?"
        check_form("array", request.array, ranges, self.title, "0-9, or 0-9%2 for two at a time")
        check_dependency(request, f"{JOB_DEPENDENCY}|singleton")

    def _field_options(
        self, request: JobRequest, directives: SchedulerOptions, site: "Site | None"
    ) -> SchedulerOptions:
        return {
            **_option("nodes", request.nodes),
            **_option("time", request.walltime),
            **_option(_queue_option(site), request.queue),
            **_option("account", request.account),
            **_option("job-name", request.name),
            **_option("gpus-per-node", request.gpus_per_node),
            **_option("cpus-per-task", request.cpus_per_task),
            **_option("mem", request.memory and request.memory.upper().removesuffix("B")),
            **_option("constraint", request.constraint),
            **_option("dependency", request.dependencies),
            **_option("array", request.array),
        }

    def summarize(self, options: SchedulerOptions, site: "Site | None") -> JobRequest:
        nodes = re.match(r"\d+", option_value(options, "nodes") or "")
        limit = option_value(options, "time")
        seconds = limit and parse_time(limit)
        return JobRequest(
            nodes=int(nodes[0]) if nodes else None,
            time=None if limit is None else format_walltime(seconds) if seconds else "",
            queue=option_value(options, _queue_option(site)),
            name=option_value(options, "job-name"),
            array=option_value(options, "array"),
        )

    def defaults_from(self, env: Env, site: "Site | None") -> JobRequest:
        def plain(*names: str) -> str | None:
            return next(
                (env[name] for name in names if is_safe_in_directive(env.get(name, ""))), None
            )

        limit = plain("SBATCH_TIMELIMIT")
        return JobRequest(
            time=self.summarize(_option("time", limit), site).time,
            queue=plain(f"SBATCH_{_queue_option(site).upper()}"),
            account=plain("SBATCH_ACCOUNT", "SLURM_ACCOUNT", "PROJECT"),
            name=plain("SBATCH_JOB_NAME"),
            array=env.get("SBATCH_ARRAY_INX") or None,
        )

    def complete(
        self,
        defaults: SchedulerOptions,
        typed: SchedulerOptions,
        request: JobRequest,
        site: "Site | None",
    ) -> SchedulerOptions:
        if "chdir" in typed:
            raise EzpzError("a command runs where it was submitted; cd there, and drop --chdir")
        has_gpus = any(_asks_for_gpus(*item) for item in typed.items())
        has_memory = any(name.startswith("mem-per") for name in typed)
        header = {
            name: option
            for name, option in defaults.items()
            if not (has_gpus and _asks_for_gpus(name, option))
            and not (has_memory and name == "mem")
            and not (name == "nodes" and typed.keys() & self._sizing_options)
        } | typed
        if "constraint" in typed and "constraint" in defaults:
            both = _join_features(defaults["constraint"].value, typed["constraint"].value)
            header |= _option("constraint", both)
        header = _evenly(header)
        is_sized = has_gpus or "cpus-per-task" in typed or request.ranks_per_node
        if is_sized and not any(name.startswith("ntasks") for name in header):
            header = self._one_task_for_each_rank(header, request, site)
        if request.survives_lost_nodes:  # Or Slurm ends the job with its first lost node.
            header.setdefault("no-kill", SchedulerOption("", "--no-kill"))
        if request.is_chain or "output" not in header:  # Or a requeued job empties its log.
            header.setdefault("open-mode", SchedulerOption("append", "--open-mode=append"))
        return header

    def _one_task_for_each_rank(
        self, header: SchedulerOptions, request: JobRequest, site: "Site | None"
    ) -> SchedulerOptions:
        """CPUs and memory come with tasks, and -c is for each rank."""
        nodes, per_node = self.summarize(header, site).nodes, option_value(header, "gpus-per-node")
        total = _count_gpus(f"gpu:{header['gpus'].value}") if "gpus" in header else 0
        ranks = (
            request.ranks_per_node
            or _count_gpus(f"gpu:{per_node}" if per_node else option_value(header, "gres") or "")
            or (total if nodes == 1 else 0)
            or (site and not total and (site.launch.ranks_per_node or site.gpus.per_node))
        )
        if ranks or not total:
            return header | _option("ntasks-per-node", ranks or 1)
        return header | _option("ntasks-per-gpu", 1)

    def label(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        return _option(
            "comment", " ".join([*filter(None, [option_value(options, "comment")]), f"ezpz:{text}"])
        )

    def passing(self, name: str, value: str, options: SchedulerOptions) -> SchedulerOptions:
        others = option_value(options, "export") or os.environ.get("SBATCH_EXPORT", "ALL")
        kept = [] if others.upper() in ("NONE", "NIL") else [others]
        return _option("export", ",".join([*kept, f"{name}={value}"]))

    def has_dependency(self, options: SchedulerOptions) -> bool:
        return bool(option_value(options, "dependency"))

    def dependency_options(self, job: str, kind: str = "afterok") -> SchedulerOptions:
        return _option("dependency", f"{kind}:{job}") | _option("kill-on-invalid-dep", "yes")

    def log_patterns(self, job: str, options: SchedulerOptions) -> list[str]:
        own = "*" if "array" in options else job
        known = {"%": "%", "A": f"*{job}", "j": f"*{own}", "J": f"*{own}*"}
        known["x"] = glob.escape(option_value(options, "job-name") or "") or "*"
        patterns = [] if "output" in options else [f"slurm-{job}.out", f"slurm-{job}_*.out"]
        for name in filter(None, (option_value(options, "output"), option_value(options, "error"))):
            # A number may be padded, as in %5j.
            pattern = re.sub(r"%\d*(.)", lambda m: known.get(m[1], "*"), glob.escape(name))
            patterns.append(re.sub(r"\*+", "*", pattern))
        return patterns

    # The queue.

    def _submission(
        self, script: Path, options: list[str], env: Env, variables: Env | None
    ) -> tuple[list[str], str, Env]:
        typed = self.read_options(shlex.join(options))
        # Another way to ask for GPUs would not replace the typed one, but add to it.
        has_gpus = any(_asks_for_gpus(*item) for item in typed.items())
        dropped = r"SBATCH_(WAIT|GPUS.*|GRES)" if has_gpus else "SBATCH_WAIT"
        kept = {name: value for name, value in env.items() if not re.fullmatch(dropped, name)}
        export = option_value(typed, "export") or env.get("SBATCH_EXPORT", "ALL")
        if variables and not export.upper().startswith("ALL"):
            named = [] if export.upper() in ("NONE", "NIL") else [export]
            options = [*options, f"--export={','.join([*named, *variables])}"]
        return ["--parsable", *options, str(script.absolute())], "", {**kept, **(variables or {})}

    def _verdict(self, env: Env, job: JobId) -> str | None:
        rows = self._queue(env, "%T %r", f"--jobs={job.number}", *self._at(env, job.cluster))
        state, reason, *_ = rows[0] if rows else ("", "")
        for pattern, remedy in _HOPELESS.items():
            if re.fullmatch(pattern, reason):
                return (
                    f"Slurm will hold {job.number} for ever ({reason}); "
                    f"`scancel {job.number}`, and {remedy}"
                )
        return None if (state, reason) == ("PENDING", "None") else ""

    def cluster_name(self, env: Env) -> str:
        config = self._ask(_plain(env), "scontrol", "show", "config")
        return "".join(re.findall(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE))

    def _at(self, env: Env, cluster: str) -> list[str]:
        """--clusters needs an accounting database, so it is given only for another cluster."""
        return [f"--clusters={cluster}"] if cluster and cluster != self.cluster_name(env) else []

    def _queue(self, env: Env, columns: str, *flags: str) -> list[list[str]]:
        """Return squeue's rows, those of hidden partitions too."""
        words = ["--all", "--noheader", f"--format={columns}", *flags]
        text = self._ask(_plain(env), "squeue", *words, harmless="Invalid job id")
        rows = (line.split() for line in text.splitlines() if not line.startswith("CLUSTER:"))
        return [row for row in rows if len(row) >= len(columns.split())]

    def active_jobs(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        rows = self._queue(env, "%F %A %T", f"--user={os.getuid()}", *self._at(env, cluster))
        # Sorted, so that an array with a running task is running.
        states = sorted((job, row[2] != "PENDING") for row in rows for job in row[:2])
        return {job: "running" if runs else "queued" for job, runs in states if job in jobs}

    def successors(self, env: Env, job: str) -> list[str]:
        rows = self._queue(env, "%A %E", f"--user={os.getuid()}", "--states=PENDING")
        return [row[0] for row in rows if re.match(rf"afterany:{job}\b", row[1])]

    def job_label(self, env: Env, job: str) -> str | None:
        words = [word for row in self._queue(env, "%k", f"--jobs={job}") for word in row]
        return words[-1].removeprefix("ezpz:") if words else None

    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        ended = "Invalid job id|already complet"
        for job in jobs:  # Given several, scancel keeps no order.
            self._ask(_plain(env), "scancel", *self._at(env, cluster), job, harmless=ended)


def _evenly(header: SchedulerOptions) -> SchedulerOptions:
    """Return the header with a count for each node beside a total of tasks or GPUs.

    Slurm would spread a total of tasks or GPUs unevenly, and each node needs as many.
    """
    nodes = option_value(header, "nodes") or ""
    for total in ("gpus", "ntasks"):
        kind, colon, count = (option_value(header, total) or "").rpartition(":")
        is_placed = any(name.startswith(f"{total}-per") for name in header)
        if nodes.isdecimal() and count.isdecimal() and not is_placed and int(nodes) > 1:
            each, rest = divmod(int(count), int(nodes))
            header = header | _option(f"{total}-per-node", None if rest else f"{kind}{colon}{each}")
    return header


def _plain(env: Env) -> dict[str, str]:
    """Return `env` without the user's filters and formats for Slurm's commands."""
    filters = r"(SQUEUE|SCANCEL|SCONTROL)_.*|SLURM_CLUSTERS"
    return {name: value for name, value in env.items() if not re.fullmatch(filters, name)}


def _join_features(sites: str, typed: str) -> str:
    """sbatch keeps only the last constraint, and the site's brings the GPUs or the local disk."""
    words = re.split(r"\W+", typed)
    if sites in words or "cpu" in words:
        return typed
    return f"{sites}&({typed})" if "|" in typed else f"{sites}&{typed}"


# MERGED from ezpz.cluster.launchers


@dataclass(frozen=True)
class SrunLauncher(Launcher):
    job: JobResources = field(default_factory=JobResources)
    env: Mapping[str, str] = field(default_factory=dict)

    name = "srun"
    rank_variable = "SLURM_PROCID"

    def _size(self, step: LauncherStep) -> StepSize:
        return size_step(self.job, self.env, step.hosts, step.per_node, step.flags)

    def variables(self, step: LauncherStep) -> Mapping[str, str]:
        return self._size(step).variables

    def hostfile_text(self, step: LauncherStep) -> str:
        repeats = step.per_node if self._size(step).lists_tasks else 1
        return "".join(f"{host}\n" * repeats for host in step.hosts)

    def argv(self, step: LauncherStep) -> list[str]:
        nodes, binding, size = compress_hostlist(step.hosts), step.binding, self._size(step)
        placement = [
            f"--nodes={len(step.hosts)}",
            f"--ntasks={step.tasks}",
            f"--ntasks-per-node={step.per_node}",
            f"--nodelist={nodes if len(nodes) < 4096 else step.hostfile}",
            "--distribution=block",
        ]
        if size.lists_tasks:
            placement = [f"--nodelist={step.hostfile}", "--distribution=arbitrary"]
        return [
            *(["env", *(f"--unset={name}" for name in size.unset)] if size.unset else []),
            *(self.program, *placement, *size.options),
            *("--export=ALL", "--overlap", "--unbuffered"),
            # ezpz ends the ranks itself, gently.
            *("--kill-on-bad-exit=0", "--wait=0"),
            # The one process manager interface that an image's MPICH shares with every Slurm.
            *(["--mpi=pmi2"] if step.wants_pmi2 and "SLURM_MPI_TYPE" not in step.env_names else []),
            *([f"--cpu-bind={binding.text if self.binds(binding) else 'none'}"] if binding else []),
        ]

    def binds(self, binding: CpuBinding) -> bool:
        return binding.kind == "other"
