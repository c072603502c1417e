"""All that ezpz knows of Slurm: its jobs, srun's steps, sbatch's options, and its queue."""

import contextlib
import glob
import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.cpu_binding import CpuBinding
from ezpz.cluster.hosts import compress_hostlist, expand_hostlist
from ezpz.cluster.launchers import Launcher, LauncherStep
from ezpz.cluster.rank_env import parse_task_counts
from ezpz.cluster.schedulers import base, request
from ezpz.cluster.schedulers.base import Env, GrantedResources, JobId, MaybeSite, Scheduler
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, option_value
from ezpz.common.commands import find_program, run_command
from ezpz.common.errors import EzpzError, UsageError

# srun reads these as options. The job's header, or an enclosing step, left them for tasks of
# another number and size than ours.
_STEP_VARIABLES = (
    r"SRUN_(CPUS_PER_TASK|EXPORT_ENV|CONTAINER.*)|SLURM_(NTASKS.*|NPROCS|CPUS_PER_(TASK|GPU)"
    r"|GPUS(_PER_\w+)?|GRES(_FLAGS)?|TRES_PER_TASK|MEM_PER_\w+|N(CORES|SOCKETS)_PER_\w+|HINT"
    r"|OVERCOMMIT|EXACT|EXCLUSIVE|DISTRIBUTION|DIST_PLANESIZE|ARBITRARY_NODELIST|HOSTFILE"
    r"|CONSTRAINT|EXPORT_ENV|TIMELIMIT|SIGNAL|LABELIO|BCAST|WORKING_DIR|REMOTE_CWD)"
)
# Those among them that stay true, and which programs read to size themselves.
_STILL_TRUE = r"SLURM_(GPUS|GPUS_PER_NODE|CPUS_PER_GPU|MEM_PER_\w+)"
_CHOOSES_CPUS = r"-[cO]|--(cpus-per|overcommit|exact|whole|hint|threads-per-core|tres-per-task)"
_CHANGES_SBATCH = r"(?s)-W|--(test-only|wait|parsable|wrap(=.*)?)"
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
_STUCK_REASONS = {
    "PartitionTimeLimit|.*MaxWall.*": "ask for less --time, or another --queue",
    "PartitionNodeLimit|.*MaxNodePerJob.*|QOSMinNode": "change --nodes, or the --queue",
    "PartitionConfig|BadConstraints|.*Max.*Per(Job|Node).*|QOSMin.*": "keep to the queue's limits",
    "DependencyNeverSatisfied": "correct --dependency",
    "(QOS|Account)NotAllowed|InvalidQOS": "correct --queue or --account",
}
_ARRAY_RANGE = r"\d+(-\d+(:[1-9]\d*)?)?"


class SrunResourceOptions(NamedTuple):
    """The srun options and the variables that give a step its share of the job's CPUs and GPUs."""

    options: Sequence[str] = ()
    unset: Sequence[str] = ()
    """The variables that srun must not see."""
    variables: Mapping[str, str] = {}
    """The variables to give the ranks."""
    lists_tasks: bool = False
    """Whether to name each task's node, as srun would put more tasks where there are more CPUs."""


def parse_slurm_time(text: str) -> int | None:
    """Return the seconds in a Slurm time: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())):
        return None
    numbers = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * u for n, u in zip(numbers, units, strict=False))


def srun_resource_options(
    job: GrantedResources, env: Env, hosts: Sequence[str], tasks: int, flags: Sequence[str] = ()
) -> SrunResourceOptions:
    """Return srun options that share a job's CPUs and GPUs among `tasks` tasks on each host.

    The user's srun `flags` win. A step that names no memory, or no CPUs, gets all of the job's.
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
    return SrunResourceOptions(options, unset, variables, lists_tasks)


def _is_inherited_by_accident(name: str, env: Env) -> bool:
    if name.startswith("SLURM_CPU_BIND"):  # A step sets them all, and a user only the first.
        return "SLURM_CPU_BIND_TYPE" in env
    if name == "SLURM_TRES_BIND":  # --gpus-per-task brings a binding that nobody typed.
        per_task = re.search(r"gpu[^,]*[=:](\d+)", env.get("SLURM_TRES_PER_TASK", ""))
        return bool(per_task and env[name] == f"gres/gpu:per_task:{per_task[1]}")
    return bool(re.fullmatch(_STEP_VARIABLES, name))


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
    if name in names:
        return name
    return names[0] if len(names) == 1 and len(name) > 3 else None  # An abbreviation.


def _quote(value: str) -> str:
    """Quote a value for sbatch, which reads quotes as a shell does, but expands nothing."""
    return shlex.quote(value) if re.search(r"""[\s"'#\\]""", value) else value


def _option(name: str, value: object) -> SchedulerOptions:
    text = f"--{name}={_quote(str(value))}" if value else ""
    return {} if value is None else {name: request.SchedulerOption(str(value), text)}


def _queue_option(site: MaybeSite) -> str:
    return _long_name((site and site.scheduler.queue_option) or "") or "partition"


def _exported(options: SchedulerOptions, env: Env) -> list[str]:
    """Return sbatch's --export as a list to which more variables can be added."""
    export = option_value(options, "export") or env.get("SBATCH_EXPORT", "ALL")
    return [] if export.upper() in ("NONE", "NIL") else [export]


def _asks_for_gpus(name: str, option: request.SchedulerOption) -> bool:
    return name.startswith("gpus") or (name in ("gres", "tres-per-task") and "gpu" in option.value)


class SrunLauncher(Launcher):
    """Starts ranks with Slurm's srun, as a step that takes all that the job has on their nodes."""

    name, rank_variable = "srun", "SLURM_PROCID"

    def __init__(self, program: str, job: GrantedResources | None = None, env: Env | None = None):
        super().__init__(program)
        self._job, self._env = job or GrantedResources(), dict(env or {})

    def _size(self, step: LauncherStep) -> SrunResourceOptions:
        size = srun_resource_options(self._job, self._env, step.hosts, step.per_node, step.flags)
        if not step.is_reordered:
            return size
        # Only a list of tasks makes srun number them in another order than the job's.
        variables = {**size.variables, "SLURM_NTASKS_PER_NODE": str(step.per_node)}
        return size._replace(variables=variables, lists_tasks=True)

    def extra_rank_env(self, step: LauncherStep) -> Mapping[str, str]:
        return self._size(step).variables

    def hostfile_text(self, step: LauncherStep) -> str:
        repeats = step.per_node if self._size(step).lists_tasks else 1
        return "".join(f"{host}\n" * repeats for host in step.hosts)

    def argv(self, step: LauncherStep) -> list[str]:
        nodes, size = compress_hostlist(step.hosts), self._size(step)
        argv = ["env", *(f"--unset={name}" for name in size.unset)] if size.unset else []
        argv.append(self.program)
        if size.lists_tasks:
            argv += [f"--nodelist={step.hostfile}", "--distribution=arbitrary"]
        else:
            nodelist = nodes if len(nodes) < 4096 else step.hostfile
            argv += [f"--nodes={len(step.hosts)}", f"--ntasks={step.total_tasks}"]
            argv += [f"--ntasks-per-node={step.per_node}", f"--nodelist={nodelist}"]
            argv.append("--distribution=block")
        argv += [*size.options, "--export=ALL", "--overlap", "--unbuffered"]
        argv += ["--kill-on-bad-exit=0", "--wait=0"]  # ezpz ends the ranks itself, gently.
        if step.wants_pmi2 and "SLURM_MPI_TYPE" not in step.env_names:
            argv.append("--mpi=pmi2")  # The one PMI that an image's MPICH shares with every Slurm.
        if step.binding:
            cpu_bind = step.binding.text if self.applies_cpu_binding(step.binding) else "none"
            argv.append(f"--cpu-bind={cpu_bind}")
        return argv

    def applies_cpu_binding(self, binding: CpuBinding) -> bool:
        return binding.kind == "other"


class SlurmScheduler(Scheduler):
    """The Slurm batch scheduler."""

    name, title, submitter, directive_prefix = "slurm", "Slurm", "sbatch", "#SBATCH"
    job_id_variables = ("SLURM_JOB_ID", "SLURM_JOBID")
    array_variable = "SLURM_ARRAY_JOB_ID"
    submit_dir_variable = "SLURM_SUBMIT_DIR"
    end_time_variable = "SLURM_JOB_END_TIME"
    job_variables = r"SLURM_(?!CONF|ACCOUNT$|MPI_TYPE$|JWT$|CLUSTERS$).*|(SLURMD|SRUN)_.*"
    launcher_name = SrunLauncher.name
    fixes_node_order = tracks_processes = True
    start_condition_options = frozenset({"begin", "dependency", "hold"})
    output_options = frozenset({"output", "error", "job-name", "array"})
    _dependency_option = "dependency"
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

    # A running job.

    def launcher(self, env: Env, job: GrantedResources | None) -> Launcher:
        if job is None:
            raise EzpzError("srun needs a Slurm job; run under salloc or sbatch")
        if not (srun := find_program("srun")):
            raise EzpzError("this is a Slurm job but srun is not on PATH; load Slurm's module")
        return SrunLauncher(srun, job, env)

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

    def job_resources(self, env: Env) -> GrantedResources:
        """Return the job's CPUs and GPUs by node. Only scontrol knows the other nodes' GPUs."""
        hosts = list(self.tasks_by_host(env))
        counts = parse_task_counts(env.get("SLURM_JOB_CPUS_PER_NODE", ""))
        cpus = dict(zip(hosts, counts, strict=True)) if len(counts) == len(hosts) else {}
        job, known = self.job_id(env) or "", self._described_jobs
        try:
            if job not in known:  # srun needs the controller too, and would not wait for it.
                known[job] = base.retry_while_unavailable(lambda: self._describe(env), env)
        except base.SchedulerUnavailable as error:
            if error.is_transient:
                raise
        description = known.get(job, "")
        rows = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", description, re.MULTILINE)
        gpus = {host: _count_gpus(gres) for nodes, gres in rows for host in expand_hostlist(nodes)}
        stated = env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_NODE")
        if stated and not rows:
            gpus = dict.fromkeys(hosts, _count_gpus(f"gpu:{stated}"))
        per_node = "".join(re.findall(r"^ +TresPerNode=(\S+)", description, re.MULTILINE))
        others = re.findall(r"gres[/:](?!gpu\b)([^,]+)", per_node)
        owned = GrantedResources(cpus, {host: gpus[host] for host in hosts if host in gpus}, others)
        if self._was_unreachable and description:
            self._was_unreachable = False
            self._wait_for_nodes(env, owned, hosts)
        return owned

    def _wait_for_nodes(self, env: Env, job: GrantedResources, hosts: Sequence[str]) -> None:
        """Wait until steps start. A restarted controller refuses them until it hears the nodes."""
        size = srun_resource_options(job, env, hosts, 1)
        nodes = compress_hostlist(hosts)
        step = [f"--nodelist={nodes}", f"--ntasks={len(hosts)}", "--overlap", *size.options]
        kept = {name: value for name, value in env.items() if name not in size.unset}
        deadline = time.monotonic() + 30
        with contextlib.suppress(base.SchedulerUnavailable):
            while self._run(kept, "srun", *step, "true").returncode and time.monotonic() < deadline:
                time.sleep(1)

    def user_gpu_masks(self, env: Env) -> dict[str, str]:
        """Return variables like CUDA_VISIBLE_DEVICES if they omit some of the job's GPUs here."""
        count = env.get("SLURM_GPUS_ON_NODE")
        names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
        masks = {name: env[name] for name in names if count and name in env}
        return {k: v for k, v in masks.items() if str(len(re.findall("[^,]+", v))) != count}

    def _describe(self, env: Env) -> str:
        job = self.job_id(env) or ""
        text = self._ask(env, "scontrol", "show", "job", "--details", job)
        # An array's id also names its other tasks.
        return next((one for one in text.split("\n\n") if one.startswith(f"JobId={job} ")), "")

    def is_job_script(self, env: Env) -> bool:
        return env.get("ENVIRONMENT") == "BATCH" and env.get("SLURM_TASK_PID") == str(os.getpid())

    def cluster_of_job(self, env: Env) -> str:
        return env.get("SLURM_CLUSTER_NAME", "")

    def running_job_warnings(self, env: Env, job: GrantedResources, has_spares: bool) -> list[str]:
        if env.get("SLURM_HET_SIZE", "1") != "1":
            return ["heterogeneous jobs are not supported, so only the first component is used"]
        return []

    def argv_to_enter_job(self, job: str, host: str, has_tty: bool) -> list[str]:
        step = ["--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--mpi=none"]
        return ["srun", f"--jobid={job}", *step, "--chdir=/", "--quiet", *["--pty"] * has_tty]

    def job_end_time(self, env: Env) -> float | None:
        job = self.job_id(env) or ""
        left = (row[1] for row in self._queue(env, "%A %L", f"--jobs={job}") if row[0] == job)
        seconds = parse_slurm_time(next(left, ""))
        return None if seconds is None else time.time() + seconds

    def is_being_requeued(self, env: Env) -> bool:
        restarts = re.search(r" Restarts=(\d+)", self._describe(env))
        return bool(restarts and restarts[1] != env.get("SLURM_RESTART_COUNT", "0"))

    def was_cancelled(self, env: Env, job: str) -> bool:
        """Return whether scancel ended a job. While it is COMPLETING, rule out other causes."""
        text = self._ask(env, "scontrol", "show", "job", job, harmless="Invalid job id")
        if not text.strip():  # The controller forgets a job after five minutes.
            flags = ["--allocations", "--noheader", "--parsable2", "--format=State"]
            states = self._ask(env, "sacct", *flags, f"--jobs={job}").splitlines()
            return states[-1:] == [f"CANCELLED by {os.getuid()}"]
        facts = dict(re.findall(r"\b(JobState|Reason|Restarts|PreemptTime)=(\S+)", text))
        state = facts.get("JobState"), facts.get("Reason"), facts.get("Restarts")
        ending = "COMPLETING", "None", env.get("SLURM_RESTART_COUNT", "0")
        is_own_and_ending = job == self.job_id(env) and state == ending
        is_preempted = facts.get("PreemptTime", "None") != "None"
        return not is_preempted and (is_own_and_ending or facts.get("JobState") == "CANCELLED")

    # A job's header.

    def leading_option_length(self, words: Sequence[str]) -> int:
        is_qsubs = words[0] == "-W" and "=" in "".join(words[1:2])
        if not is_qsubs and re.fullmatch(_CHANGES_SBATCH, words[0]):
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

    def parse_options(self, text: str) -> SchedulerOptions:
        options, rest = {}, shlex.split(text)
        while rest:
            # A site's plugins add options of their own.
            has_value = len(rest) > 1 and not rest[1].startswith("-")
            count = self.leading_option_length(rest) or (2 if has_value else 1)
            words, rest = rest[:count], rest[count:]
            first, equals, value = words[0].partition("=")
            if not first.startswith("--"):
                value = words[0][2:]
            value = words[1] if count == 2 else value
            is_joined = equals and first.startswith("--") and count == 1
            spelt = f"{first}={_quote(value)}" if is_joined else shlex.join(words)
            options[_long_name(words[0]) or first] = request.SchedulerOption(value, spelt)
        return options

    def check_launcher_flags(self, flags: Sequence[str]) -> None:
        if not (flags and (srun := find_program("srun"))):
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            answer = run_command([srun, *flags, "--version"], timeout=10).stderr
            if odd := re.search(r"(unrecognized|invalid) option.*|option .* is ambiguous", answer):
                raise UsageError(
                    f"neither ezpz nor srun knows one of {shlex.join(flags)} ({odd[0]}); "
                    "correct it, or give an option of sbatch with --directive"
                )

    def _check(self, job: JobRequest) -> None:
        if self.parse_options(" ".join(job.directives)).keys() & {"--quiet", "-Q"}:
            raise EzpzError("with --quiet, sbatch would not tell the job's id; leave it out")
        self._check_form("gpus-per-node", job.gpus_per_node, r"([\w.-]+:)?\d+", "4")
        features = r"[\w.&|,*()\[\]-]+"
        self._check_form("constraint", job.constraint, features, "a feature, as a100")
        ranges = rf"{_ARRAY_RANGE}(,{_ARRAY_RANGE})*(%\d+)?"
        self._check_form("array", job.array, ranges, "0-9, or 0-9%2 for two at a time")

    def _field_options(
        self, job: JobRequest, directives: SchedulerOptions, site: MaybeSite
    ) -> SchedulerOptions:
        return {
            **_option("nodes", job.nodes),
            **_option("time", job.walltime),
            **_option(_queue_option(site), job.queue),
            **_option("account", job.account),
            **_option("job-name", job.name),
            **_option("gpus-per-node", job.gpus_per_node),
            **_option("cpus-per-task", job.cpus_per_task),
            **_option("mem", job.memory and job.memory.upper().removesuffix("B")),
            **_option("constraint", job.constraint),
            **_option("dependency", job.dependencies),
            **_option("array", job.array),
        }

    def options_to_request(self, options: SchedulerOptions, site: MaybeSite) -> JobRequest:
        nodes = re.match(r"\d+", option_value(options, "nodes") or "")
        limit = option_value(options, "time")
        seconds, no_limit = parse_slurm_time(limit or ""), None if limit is None else ""
        return JobRequest(
            nodes=int(nodes[0]) if nodes else None,
            time=request.format_walltime(seconds) if seconds else no_limit,
            queue=option_value(options, _queue_option(site)),
            name=option_value(options, "job-name"),
            array=option_value(options, "array"),
        )

    def defaults_from_env(self, env: Env, site: MaybeSite) -> JobRequest:
        limit = request.first_shell_safe_env(env, "SBATCH_TIMELIMIT")
        return JobRequest(
            time=self.options_to_request(_option("time", limit), site).time,
            queue=request.first_shell_safe_env(env, f"SBATCH_{_queue_option(site).upper()}"),
            account=request.first_shell_safe_env(env, "SBATCH_ACCOUNT", "SLURM_ACCOUNT", "PROJECT"),
            name=request.first_shell_safe_env(env, "SBATCH_JOB_NAME"),
            array=env.get("SBATCH_ARRAY_INX") or None,
        )

    def merge_default_directives(
        self, defaults: SchedulerOptions, typed: SchedulerOptions, job: JobRequest, site: MaybeSite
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
        header = _spread_evenly(header)
        is_sized = has_gpus or "cpus-per-task" in typed or job.ranks_per_node
        if is_sized and not any(name.startswith("ntasks") for name in header):
            header = self._one_task_for_each_rank(header, job, site)
        if job.survives_lost_nodes:  # Or Slurm ends the job with its first lost node.
            header.setdefault("no-kill", request.SchedulerOption("", "--no-kill"))
        if job.is_chain or "output" not in header:  # Or a requeued job empties its log.
            header.setdefault("open-mode", request.SchedulerOption("append", "--open-mode=append"))
        return header

    def _one_task_for_each_rank(
        self, header: SchedulerOptions, job: JobRequest, site: MaybeSite
    ) -> SchedulerOptions:
        """Add a count of tasks, since CPUs and memory come with tasks, and -c is for each rank."""
        nodes = self.options_to_request(header, site).nodes
        per_node = option_value(header, "gpus-per-node")
        total = _count_gpus(f"gpu:{header['gpus'].value}") if "gpus" in header else 0
        ranks = (
            job.ranks_per_node
            or _count_gpus(f"gpu:{per_node}" if per_node else option_value(header, "gres") or "")
            or (total if nodes == 1 else 0)
            or (site and not total and (site.launch.ranks_per_node or site.gpus.per_node))
        )
        if ranks or not total:
            return header | _option("ntasks-per-node", ranks or 1)
        return header | _option("ntasks-per-gpu", 1)

    def job_label_option(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        comment = option_value(options, "comment")
        return _option("comment", f"{comment} ezpz:{text}" if comment else f"ezpz:{text}")

    def env_var_option(self, setting: str, options: SchedulerOptions, env: Env) -> SchedulerOptions:
        return _option("export", ",".join([*_exported(options, env), setting]))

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
        typed = self.parse_options(shlex.join(options))
        # Another way to ask for GPUs would not replace the typed one, but add to it.
        has_gpus = any(_asks_for_gpus(*item) for item in typed.items())
        dropped = r"SBATCH_(WAIT|GPUS.*|GRES)" if has_gpus else "SBATCH_WAIT"
        kept = {name: value for name, value in env.items() if not re.fullmatch(dropped, name)}
        exported = _exported(typed, env)
        if variables and not "".join(exported).upper().startswith("ALL"):
            options = [*options, f"--export={','.join([*exported, *variables])}"]
        return ["--parsable", *options, str(script.absolute())], "", {**kept, **(variables or {})}

    def _why_stuck(self, env: Env, job: JobId) -> str | None:
        rows = self._queue(env, "%T %r", f"--jobs={job.number}", cluster=job.cluster)
        state, reason, *_ = rows[0] if rows else ("", "")
        for pattern, remedy in _STUCK_REASONS.items():
            if re.fullmatch(pattern, reason):
                return (
                    f"Slurm will hold {job.number} for ever ({reason}); "
                    f"`scancel {job.number}`, and {remedy}"
                )
        return None if (state, reason) == ("PENDING", "None") else ""

    def cluster_name(self, env: Env) -> str:
        config = self._ask(env, "scontrol", "show", "config")
        return "".join(re.findall(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE))

    def _cluster_flags(self, env: Env, cluster: str) -> list[str]:
        """Return --clusters for another cluster only, since it needs an accounting database."""
        return [f"--clusters={cluster}"] if cluster and cluster != self.cluster_name(env) else []

    def _queue(self, env: Env, columns: str, *flags: str, cluster: str = "") -> list[list[str]]:
        """Return squeue's rows, those of hidden partitions too."""
        words = [f"--format={columns}", *flags, *self._cluster_flags(env, cluster)]
        text = self._ask(env, "squeue", "--all", "--noheader", *words, harmless="Invalid job id")
        rows = (line.split() for line in text.splitlines() if not line.startswith("CLUSTER:"))
        return [row for row in rows if len(row) >= len(columns.split())]

    def active_job_states(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        rows = self._queue(env, "%F %A %T", f"--user={os.getuid()}", cluster=cluster)
        # Sorted, so that an array with a running task is running.
        states = sorted((job, row[2] != "PENDING") for row in rows for job in row[:2])
        return {job: "running" if runs else "queued" for job, runs in states if job in jobs}

    def dependent_jobs(self, env: Env, job: str) -> list[str]:
        rows = self._queue(env, "%A %E", f"--user={os.getuid()}", "--states=PENDING")
        return [row[0] for row in rows if re.match(rf"afterany:{job}\b", row[1])]

    def job_label(self, env: Env, job: str) -> str | None:
        words = [word for row in self._queue(env, "%k", f"--jobs={job}") for word in row]
        return words[-1].removeprefix("ezpz:") if words else None

    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        ended = "Invalid job id|already complet"
        for job in jobs:  # Given several, scancel keeps no order.
            self._ask(env, "scancel", *self._cluster_flags(env, cluster), job, harmless=ended)

    def _query_env(self, env: Env) -> Env:
        """Drop the user's filters and formats for Slurm's commands."""
        filters = r"(SQUEUE|SCANCEL|SCONTROL)_.*|SLURM_CLUSTERS"
        return {name: value for name, value in env.items() if not re.fullmatch(filters, name)}


def _spread_evenly(header: SchedulerOptions) -> SchedulerOptions:
    """Add a count for each node to a total of tasks or GPUs, which Slurm would spread unevenly."""
    nodes = option_value(header, "nodes") or ""
    for total in ("gpus", "ntasks"):
        kind, colon, count = (option_value(header, total) or "").rpartition(":")
        is_placed = any(name.startswith(f"{total}-per") for name in header)
        if nodes.isdecimal() and count.isdecimal() and not is_placed and int(nodes) > 1:
            each, rest = divmod(int(count), int(nodes))
            header = header | _option(f"{total}-per-node", None if rest else f"{kind}{colon}{each}")
    return header


def _join_features(sites: str, typed: str) -> str:
    """Combine the site's constraint with the user's, since sbatch keeps only the last."""
    words = re.split(r"\W+", typed)
    if sites in words or "cpu" in words:
        return typed
    return f"{sites}&({typed})" if "|" in typed else f"{sites}&{typed}"
