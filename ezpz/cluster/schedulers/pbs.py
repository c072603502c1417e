"""All that ezpz knows of PBS: its jobs, qsub's options, and its queue.

A chunk, in `-l select=`, is what a job asks for on one node.
"""

import contextlib
import glob
import os
import pwd
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from ezpz.cluster.hosts import read_hostfile
from ezpz.cluster.schedulers import base, request
from ezpz.cluster.schedulers.base import Env, GrantedResources, JobId, MaybeSite, Scheduler
from ezpz.cluster.schedulers.request import JobRequest, SchedulerOptions, option_value
from ezpz.common.errors import EzpzError
from ezpz.common.files import current_umask
from ezpz.common.text import InputError, read_text

_NODEFILES = Path("/var/spool/pbs/aux")
_SHELL = str(Path(__file__).with_name("pbs_shell.sh"))
_LETTERS_WITH_VALUE = "aAcCeJjklmMNopPqrRSuvW"
# PBS refuses these beside `select` or `place`.
_OLD_STYLE = frozenset({"-l nodes", "-l ncpus", "-l mem", "-l ngpus", "-l host", "-l mpiprocs"})
_NEW_STYLE = frozenset({"-l select", "-l place"})
_JOB_IS_GONE = "Unknown Job Id|[Jj]ob has finished"
# These describe the machine or the session that submits, and the job has its own.
_SESSION_VARIABLES = (
    r"PBS_(?!ACCOUNT$).*|SSH_.*|BASH.*|XDG_(RUNTIME_DIR|SESSION_.*)|HOST|HOSTNAME|TMPDIR|NCPUS|_"
    r"|ENVIRONMENT|PWD|OLDPWD|SHLVL|SHELLOPTS|E?UID|PPID|TMOUT|DISPLAY|KRB5CCNAME|DBUS_.*"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
# These are prepended, since a compute node's profile may add folders that only it has.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "MODULEPATH")


def _option(name: str, value: object) -> SchedulerOptions:
    """Return one qsub option. `name` is a letter, as `-q`, or has a key too, as `-l walltime`."""
    if value is None:
        return {}
    text = f"{name}{'=' if ' ' in name else ' '}{value}" if value else ""
    return {name: request.SchedulerOption(str(value), text)}


def _parse_amount(text: str) -> int:
    """Read a count, or a size such as 64gb."""
    number, unit = re.findall(r"(\d+)([kmgtp]?)", text.lower())[0]
    return int(number) << 10 * " kmgtp".index(unit or " ")


def _count_chunks(select: str) -> int:
    counts = (chunk.partition(":")[0] for chunk in select.split("+"))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _pbs_conf(env: Env) -> dict[str, str]:
    """Return pbs.conf, with the variables that overrule it."""
    return {**_read_settings(Path(env.get("PBS_CONF_FILE", "/etc/pbs.conf"))), **env}


def _read_settings(file: Path) -> dict[str, str]:
    """Return the NAME=VALUE lines of a file, or nothing if it cannot be read."""
    try:
        return dict(line.strip().partition("=")[::2] for line in read_text(file).splitlines())
    except (OSError, InputError):
        return {}


def _export(name: str, value: str) -> str:
    if name not in _SEARCH_PATHS or not value:
        return f"export {name}={shlex.quote(value)}"
    folders = ":".join(dict.fromkeys(value.split(":")))
    return f'export {name}={shlex.quote(folders)}"${{{name}:+:${name}}}"'


class PbsScheduler(Scheduler):
    """The PBS batch scheduler, as OpenPBS and PBS Professional have it."""

    name, title, submitter, directive_prefix = "pbs", "PBS", "qsub", "#PBS"
    job_id_variables = ("PBS_JOBID",)
    array_variable = "PBS_ARRAY_ID"
    submit_dir_variable = "PBS_O_WORKDIR"
    nodefile_variable = "PBS_NODEFILE"
    kill_delay = 10
    tracks_processes = False
    start_condition_options = frozenset({"-a", "-h", "-W depend"})
    output_options = frozenset({"-o", "-e"})
    _dependency_option = "-W depend"
    _unreachable = (
        r"(cannot|Couldn't) connect to|Connection refused|Communication failure"
        r"|Premature end of message|End of File"
    )
    _refusals = (
        (r"Unknown queue", "queue", "correct --queue, or pass -q '' for the default"),
        (r"Unknown resource.*filesystems", "filesystems", "pass --filesystems '' to leave it out"),
        (r"Unknown resource.*ngpus", None, "this PBS counts no GPUs, so leave --gpus-per-node out"),
        (r"Unknown resource\W+(?:\w+\.)*(\w+)", None, r"leave \1 out"),
        (r"resource limits", None, "ask for fewer --nodes or less --time, or another --queue"),
        (r"would exceed|Maximum number of jobs", None, "wait for a job to end, or change --queue"),
        (r"illegal -N value", None, "choose a --job-name of letters, digits and _.-"),
        (r"illegal -\w value|invalid option|directive error", None, "correct that directive"),
        (r"[Aa]ccount\b|[Pp]roject", None, "correct --account"),
    )

    # A running job.

    def short_job_id(self, job: str) -> str:
        return job.partition(".")[0]  # The rest is the server's name, whose length varies.

    def is_job_script(self, env: Env) -> bool:
        """Return whether this is the batch script: its parent then leads the job's session."""
        return env.get("PBS_ENVIRONMENT") == "PBS_BATCH" and os.getppid() == os.getsid(0)

    def tasks_by_host(self, env: Env) -> dict[str, int]:
        return read_hostfile(Path(env.get("PBS_NODEFILE") or _NODEFILES / env["PBS_JOBID"])).slots

    def _describe(self, env: Env, *arguments: str) -> dict[str, str]:
        """Return the attributes of a job, a queue or the server; none for a job that is over."""
        text = self._ask(env, "qstat", "-f", *arguments, harmless=_JOB_IS_GONE)
        # A long value goes on in the next line, after a tab.
        return dict(re.findall(r"^ +(\S+) = (.*)", text.replace("\n\t", ""), re.MULTILINE))

    def job_resources(self, env: Env) -> GrantedResources:
        """Return the job's CPUs on each node, from one call of qstat, or else from `$NCPUS`."""
        job = self.job_id(env)
        if job and job not in self._described_jobs:
            self._described_jobs[job] = {}
            with contextlib.suppress(base.SchedulerUnavailable):
                self._described_jobs[job] = self._describe(env, job)
        if not (facts := self._described_jobs.get(job or "")):
            count = env.get("NCPUS", "")
            hosts = self.tasks_by_host(env) if count.isdecimal() else {}
            return GrantedResources({host: int(count) for host in hosts})
        totals: dict[str, int] = {}
        for host, count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", facts.get("exec_host", "")):
            totals[host] = totals.get(host, 0) + int(count or 1)
        # The nodefile has the same nodes in the same order, under other names.
        hosts = self.tasks_by_host(env)
        is_known = len(totals) == len(hosts) and "excl" not in facts.get("Resource_List.place", "")
        threads = re.search(r"\bompthreads=(\d+)", facts.get("Resource_List.select", ""))
        return GrantedResources(
            cpus=dict(zip(hosts, totals.values(), strict=True)) if is_known else {},
            threads=int(threads[1]) if threads else None,
            survives_lost_nodes=facts.get("tolerate_node_failures") == "all",
        )

    def job_gpu_masks_on_this_node(self, env: Env) -> dict[str, str]:
        """Return the job's CUDA_VISIBLE_DEVICES here, from the file left by PBS's cgroups hook."""
        nodefile, job = env.get("PBS_NODEFILE"), self.job_id(env)
        return _read_settings(Path(nodefile).parent / f"{job}.env") if nodefile and job else {}

    def env_vars_to_unset(self, env: Env) -> list[str]:
        """Return OMP_NUM_THREADS if PBS set it, since it counts the CPUs of all a node's ranks."""
        threads = env.get("OMP_NUM_THREADS")
        return ["OMP_NUM_THREADS"] if threads and threads == env.get("NCPUS") else []

    def running_job_warnings(self, env: Env, job: GrantedResources, has_spares: bool) -> list[str]:
        if has_spares and job.survives_lost_nodes is False:
            return [
                "PBS will kill this job some minutes after it loses a node, even if a spare has "
                "taken over; submit it with `-W tolerate_node_failures=all`"
            ]
        return []

    def job_end_time(self, env: Env) -> float | None:
        facts = self._describe(env, self.job_id(env) or "")
        with contextlib.suppress(KeyError, ValueError):
            if limit := request.parse_walltime(facts["Resource_List.walltime"].strip()):
                return time.mktime(time.strptime(facts["stime"].strip())) + limit
        return None

    def was_cancelled(self, env: Env, job: str) -> bool:
        """Return whether the job's comment says that the user, not a preemption, deleted it."""
        comment = (self._describe(env, job) or self._describe(env, "-x", job)).get("comment", "")
        return f" terminated by {_user()}@" in comment

    def attach_pid_to_job(self, env: Env, pid: int) -> bool:
        with contextlib.suppress(base.SchedulerUnavailable):
            words = ["-j", self.job_id(env) or "", "-p", str(pid)]
            return not self._run(self._query_env(env), "pbs_attach", *words).returncode
        return False

    # A job's header.

    def leading_option_length(self, words: Sequence[str]) -> int:
        letter, value = words[0][:2], words[0][2:]
        if letter in ("-l", "-W"):  # Without a setting, -l is mpiexec's, and labels the output.
            if re.match(r"[\w-]+=", value or "".join(words[1:2])):
                return 1 if value else 2
        elif words[0] == "-h":
            return 1
        elif words[0] in ("-e", "-J", "-j", "-k", "-M", "-o", "-r"):
            if len(words) < 2:
                raise EzpzError(f"{words[0]} needs a value; see `man qsub`")
            return 2
        return 0

    def parse_options(self, text: str) -> SchedulerOptions:
        options, rest = {}, shlex.split(text)
        while rest:
            word = rest.pop(0)
            letter, value = word[:2], word[2:]
            if len(letter) < 2 or letter[1] not in _LETTERS_WITH_VALUE:
                options[word] = request.SchedulerOption("", shlex.quote(word))
                continue
            value = value or (rest.pop(0) if rest else "")
            if letter not in ("-l", "-W"):
                options[letter] = request.SchedulerOption(value, shlex.join([letter, value]))
                continue
            for setting in re.split(r",(?=[\w-]+=)", value):
                key, _, amount = setting.partition("=")
                spelt = shlex.join([letter, setting])
                options[f"{letter} {key}"] = request.SchedulerOption(amount, spelt)
        return options

    def _check(self, job: JobRequest) -> None:
        self._check_form("gpus-per-node", job.gpus_per_node, r"\d+", "4")
        resources, example = r"\w+=[\w.-]+(:\w+=[\w.-]+)*", "KEY=VALUE, a resource of a chunk"
        self._check_form("constraint", job.constraint, resources, example)
        ranges, example = r"\d+-\d+(:[1-9]\d*)?(%\d+)?", "0-9, or 0-9%2 for two at a time"
        self._check_form("array", job.array, ranges, example)
        if job.array and re.match(r"(\d+)-\1\b", job.array):
            raise EzpzError(f"--array {job.array} does not rise; write 0-9")
        if "singleton" in (job.dependency or ""):
            raise EzpzError("PBS has no --dependency singleton; write afterany:JOB")

    def _field_options(
        self, job: JobRequest, directives: SchedulerOptions, site: MaybeSite
    ) -> SchedulerOptions:
        usual = site and (site.launch.ranks_per_node or site.gpus.per_node)
        ranks = job.ranks_per_node or int(job.gpus_per_node or 0) or usual or 1
        amounts = {
            "ncpus": job.cpus_per_task and job.cpus_per_task * ranks,
            "ngpus": job.gpus_per_node,
            "mem": job.memory and job.memory.lower().removesuffix("b") + "b",
        }
        chunk = [f"{name}={amount}" for name, amount in amounts.items() if amount]
        chunk += filter(None, [job.constraint])
        select = ":".join([str(job.nodes or 1), *chunk]) if chunk or job.nodes else None
        typed = option_value(directives, "-l select")
        if typed and not chunk and _count_chunks(typed) == job.nodes:
            select = None
        filesystems = job.filesystems and job.filesystems.replace(",", ":")
        return {
            **_option("-l select", select),
            **_option("-l walltime", job.walltime),
            **_option("-q", job.queue),
            **_option("-A", job.account),
            **_option("-l filesystems", filesystems),
            **_option("-N", job.name),
            **_option("-W depend", job.dependencies),
            **_option("-J", job.array),
        }

    def options_to_request(self, options: SchedulerOptions, site: MaybeSite) -> JobRequest:
        select = option_value(options, "-l select") or option_value(options, "-l nodes")
        limit = option_value(options, "-l walltime")
        seconds, no_limit = request.parse_walltime(limit or ""), None if limit is None else ""
        return JobRequest(
            nodes=_count_chunks(select) if select else None,
            time=request.format_walltime(seconds) if seconds else no_limit,
            queue=option_value(options, "-q"),
            name=option_value(options, "-N"),
            array=option_value(options, "-J"),
        )

    def defaults_from_env(self, env: Env, site: MaybeSite) -> JobRequest:
        return JobRequest(account=request.first_shell_safe_env(env, "PBS_ACCOUNT", "PROJECT"))

    def merge_default_directives(
        self, defaults: SchedulerOptions, typed: SchedulerOptions, job: JobRequest, site: MaybeSite
    ) -> SchedulerOptions:
        header = defaults | typed
        if typed.keys() & _OLD_STYLE:
            header = {k: v for k, v in header.items() if k in typed or k not in _NEW_STYLE}
        implied = _scatter(header) | _option("-j", None if "-e" in header else "oe")
        # Without -k and -o, no output shows until the job ends. It is then copied to the host that
        # submitted, which for a chain's later jobs is a compute node that may be gone.
        implied |= _option("-k", "doe")
        for letter in ("-o", "-e"):
            path = option_value(header, letter) or ("./" if letter == "-o" else None)
            whole = str(Path(path).absolute()) if path else ""
            if path and ":" not in path and whole.isprintable():
                place = f"localhost:{whole}{'/' if path.endswith('/') else ''}"
                header[letter] = request.SchedulerOption(place, shlex.join([letter, place]))
        # PBS's own umask is 077, which keeps the results from the rest of the project.
        implied |= _option("-W umask", f"{current_umask():04o}")
        if re.fullmatch(r"[\w./+-]+", _SHELL) and os.access(_SHELL, os.X_OK):
            implied |= _option("-S", _SHELL)
        if "-J" in header:
            implied |= _option("-r", "y")
        if job.survives_lost_nodes:
            implied |= _option("-W tolerate_node_failures", "all")
        return header | {name: option for name, option in implied.items() if name not in header}

    def options_for_user_script(
        self, job: JobRequest, typed: SchedulerOptions, own: SchedulerOptions
    ) -> SchedulerOptions:
        if "-l select" in typed and not job.nodes and "select" not in str(job.directives):
            raise EzpzError("these options replace the script's `select`; give --nodes too")
        rerunnable = _option("-r", "y" if "-J" in typed and "-r" not in typed else None)
        return typed | rerunnable | ({} if "-l place" in own else _scatter(typed))

    def job_label_option(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        return self.env_var_option(f"EZPZ_RUN_ID={text}", options, {})

    def env_var_option(self, setting: str, options: SchedulerOptions, env: Env) -> SchedulerOptions:
        others = option_value(options, "-v")
        return self.parse_options(shlex.join(["-v", f"{others},{setting}" if others else setting]))

    def dependency_options(self, job: str, kind: str = "afterok") -> SchedulerOptions:
        return _option("-W depend", f"{kind}:{job}")

    def log_patterns(self, job: str, options: SchedulerOptions) -> list[str]:
        number = self.short_job_id(job).removesuffix("[]")
        patterns = [f"*.[oe]{number}", f"*.[oe]{number}.*"]
        for letter, ending in (("-o", "OU"), ("-e", "ER")):
            if path := glob.escape(re.sub(r"^[\w.-]+:", "", option_value(options, letter) or "")):
                folder = path.rstrip("/")
                patterns += [path.replace("^array_index^", "*"), f"{folder}/{number}[.[]*.{ending}"]
        return patterns

    # The queue.

    def _submission(
        self, script: Path, options: list[str], env: Env, variables: Env | None
    ) -> tuple[list[str], str, Env]:
        """Put the variables into a copy of the script that only qsub's input has.

        `qstat -f` shows every user what `qsub -v` was given, but not the script.
        """
        options = ["-f", *options]  # Without -f, a daemon may submit it after we gave up.
        if variables is None:
            return [*options, str(script.absolute())], "", self._query_env(env)
        names = (name for name in env if name.isascii() and name.isidentifier())
        carried = {name: env[name] for name in names if not re.fullmatch(_SESSION_VARIABLES, name)}
        # Errors are dropped, since a profile may have made a variable read-only.
        exports = [_export(*pair) for pair in {**carried, **variables}.items()]
        block = "\n".join(["{ :", *exports, "} 2>/dev/null\n"])
        text = os.fsdecode(script.read_bytes())
        header = re.findall(r"\A(?:#.*\n)*", text)[0]
        return options, header + block + text.removeprefix(header), self._query_env(env)

    def check_job_can_run(self, env: Env, header: SchedulerOptions, is_chain: bool) -> None:
        with contextlib.suppress(base.SchedulerUnavailable):
            for jobs in re.findall(r"after\w*:([^,]+)", option_value(header, "-W depend") or ""):
                for job in jobs.split(":"):
                    if "Unknown Job" in self._run(self._query_env(env), "qstat", job).stderr:
                        raise EzpzError(
                            f"PBS knows no job {job}, and would delete one that waits for it; "
                            "correct --dependency"
                        )
            if is_chain:
                self._check_room_for_two(env, option_value(header, "-q"))

    def _check_room_for_two(self, env: Env, queue: str | None) -> None:
        server = self._describe(env, "-B")
        self._check_limit(server, "this PBS")
        # ezpz leaves out a default queue that PBS does not know.
        for name in filter(None, (queue, server.get("default_queue"))):
            with contextlib.suppress(base.SchedulerUnavailable):
                self._check_limit(self._describe(env, "-Q", name), f"the queue {name}")
                return

    def _check_limit(self, facts: dict[str, str], where: str) -> None:
        limits = dict(re.findall(r"\[(\w:\S+?)=(\d+)\]", facts.get("max_queued", "")))
        own = limits.get(f"u:{_user()}", limits.get("u:PBS_GENERIC"))
        shared = (limits.get(name) for name in ("o:PBS_ALL", "p:PBS_GENERIC", "g:PBS_GENERIC"))
        if "1" in (own, facts.get("max_queuable"), *shared):
            raise EzpzError(
                f"{where} allows one job, running or waiting, so a job could not queue the next; "
                "choose another --queue, or leave --max-jobs out"
            )

    def _why_stuck(self, env: Env, job: JobId) -> str | None:
        if not (facts := self._describe(env, job.number)):
            return ""
        comment = facts.get("comment", "")
        short_of = "".join(re.findall(r"amount of resource: (\w+)", comment))
        select = facts.get("Resource_List.select", "")
        if "Can Never Run" not in comment and not self._exceeds_every_node(env, select, short_of):
            return None if facts.get("job_state") == "Q" and not comment else ""
        flags = {"": "fewer --nodes", "mem": "less --mem", "ncpus": "fewer CPUs or --nodes"}
        return (
            f"PBS will hold {job.number} for ever ({comment.strip()}); `qdel {job.number}`, "
            f"and ask for {flags.get(short_of, f'less {short_of}')}"
        )

    def _exceeds_every_node(self, env: Env, select: str, resource: str) -> bool:
        """Return whether a chunk needs more than any node has. PBS may take that for a wait."""
        asked = re.findall(rf"\b{resource}=(\d+\w*)", select)
        if not (resource and asked):
            return False
        nodes = self._ask(env, "pbsnodes", "-a")
        sizes = re.findall(rf"resources_available\.{resource} = (\d+\w*)$", nodes, re.MULTILINE)
        return bool(sizes) and max(map(_parse_amount, asked)) > max(map(_parse_amount, sizes))

    def cluster_name(self, env: Env) -> str:
        settings = _pbs_conf(env)
        return settings.get("PBS_DEFAULT") or settings.get("PBS_SERVER", "")

    def active_job_states(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        """Return each unfinished job's state. qstat gets no ids: each takes a reserved port."""
        elsewhere = [f"@{cluster}"] if cluster not in ("", self.cluster_name(env)) else []
        table = self._ask(env, "qstat", "-w", "-u", _user(), *elsewhere)
        # The table cuts long ids, so only their numbers are compared.
        states = dict(re.findall(r"^(\d+(?:\[\d*\])?)\S* .* ([A-Z]) +\S+ *$", table, re.MULTILINE))
        found = {job: states.get(self.short_job_id(job), "F") for job in jobs}
        active = [job for job in found if found[job] not in "FX"]
        return {job: "queued" if found[job] in "QHWT" else "running" for job in active}

    def dependent_jobs(self, env: Env, job: str) -> list[str]:
        lists = re.findall(r"beforeany:([^,]+)", self._describe(env, job).get("depend", ""))
        return [one.partition("@")[0] for text in lists for one in text.split(":") if "." in one]

    def job_label(self, env: Env, job: str) -> str | None:
        label = re.search(r"\bEZPZ_RUN_ID=(\w+)", self._describe(env, job).get("Variable_List", ""))
        return label[1] if label else None

    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        for job in jobs:
            self._ask(env, "qdel", job, harmless=f"{_JOB_IS_GONE}|invalid for state")

    def _query_env(self, env: Env) -> Env:
        """Add PBS's own commands to PATH, which a job's may lack."""
        folder = _pbs_conf(env).get("PBS_EXEC")
        return {**env, "PATH": f"{env.get('PATH', os.defpath)}:{folder}/bin"} if folder else env


def _scatter(options: SchedulerOptions) -> SchedulerOptions:
    """Return the option that puts each chunk on its own node. PBS would pack them together."""
    has_several = _count_chunks(option_value(options, "-l select") or "") > 1
    return _option("-l place", "scatter" if has_several and "-l place" not in options else None)


def _user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name
