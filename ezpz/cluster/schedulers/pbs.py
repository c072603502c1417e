"""PBS, as OpenPBS and PBS Professional have it: what a job owns, qsub's options, and the queue."""

import contextlib
import glob
import os
import pwd
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz.cluster.hosts import read_hostfile
from ezpz.cluster.schedulers.base import (
    JOB_DEPENDENCY,
    Env,
    JobId,
    JobResources,
    Scheduler,
    SchedulerUnavailable,
    check_dependency,
    check_form,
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
from ezpz.common.files import current_umask

if TYPE_CHECKING:
    from ezpz.cluster.sites.schema import Site

_NODEFILES = Path("/var/spool/pbs/aux")
_SHELL = str(Path(__file__).with_name("pbs_shell.sh"))
_LETTERS_WITH_VALUE = "aAcCeJjklmMNopPqrRSuvW"
_LETTERS_FOR_SUBMIT = "-e -J -j -k -l -M -o -r -W -h"
# PBS refuses these beside `select` or `place`.
_OLD_STYLE = frozenset({"-l nodes", "-l ncpus", "-l mem", "-l ngpus", "-l host", "-l mpiprocs"})
_NEW_STYLE = frozenset({"-l select", "-l place"})
_GONE = "Unknown Job Id|[Jj]ob has finished"
# These describe the machine or the session that submits, and the job has its own.
_NOT_CARRIED = (
    r"PBS_(?!ACCOUNT$).*|SSH_.*|BASH.*|XDG_(RUNTIME_DIR|SESSION_.*)|HOST|HOSTNAME|TMPDIR|NCPUS|_"
    r"|ENVIRONMENT|PWD|OLDPWD|SHLVL|SHELLOPTS|E?UID|PPID|TMOUT|DISPLAY|KRB5CCNAME|DBUS_.*"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
# A compute node's profile may add what only compute nodes have.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "MODULEPATH")


def _option(name: str, value: object) -> SchedulerOptions:
    """`name` is a letter, as `-q`, or a letter with a key, as `-l walltime`."""
    if value is None:
        return {}
    text = f"{name}{'=' if ' ' in name else ' '}{value}" if value else ""
    return {name: SchedulerOption(str(value), text)}


def _parse_time(text: str) -> int | None:
    """Return the seconds in [[H:]M:]S."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", text):
        return None
    return sum(int(number) * 60**place for place, number in enumerate(reversed(text.split(":"))))


def _amount(text: str) -> int:
    """Read a count, or a size such as 64gb."""
    number, unit = re.findall(r"(\d+)([kmgtp]?)", text.lower())[0]
    return int(number) << 10 * " kmgtp".index(unit or " ")


def _count_chunks(select: str) -> int:
    counts = (chunk.partition(":")[0] for chunk in select.split("+"))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _settings(env: Env) -> dict[str, str]:
    """Return pbs.conf, with the variables that overrule it."""
    lines = []
    with contextlib.suppress(OSError):
        lines = Path(env.get("PBS_CONF_FILE", "/etc/pbs.conf")).read_text().splitlines()
    return {**dict(line.strip().partition("=")[::2] for line in lines), **env}


def _with_programs(env: Env) -> dict[str, str]:
    """A job's PATH need not have PBS's own commands."""
    if not (folder := _settings(env).get("PBS_EXEC")):
        return dict(env)
    return {**env, "PATH": f"{env.get('PATH', os.defpath)}:{folder}/bin"}


def _export(name: str, value: str) -> str:
    if name not in _SEARCH_PATHS or not value:
        return f"export {name}={shlex.quote(value)}"
    folders = ":".join(dict.fromkeys(value.split(":")))
    return f'export {name}={shlex.quote(folders)}"${{{name}:+:${name}}}"'


class PbsScheduler(Scheduler):
    name, title, submitter, directive_prefix = "pbs", "PBS", "qsub", "#PBS"
    job_id_variables = ("PBS_JOBID",)
    array_variable = "PBS_ARRAY_ID"
    nodes_variables = ("PBS_NODEFILE",)
    kill_delay = 10
    tracks_processes = False
    start_condition_options = frozenset({"-a", "-h", "-W depend"})
    output_options = frozenset({"-o", "-e"})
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

    def __init__(self) -> None:
        self._own_job: dict[str, dict[str, str]] = {}

    # A running job.

    def is_job_script(self, env: Env) -> bool:
        """A login shell leads the job's session, and starts the script."""
        return env.get("PBS_ENVIRONMENT") == "PBS_BATCH" and os.getppid() == os.getsid(0)

    def tasks_by_host(self, env: Env) -> dict[str, int]:
        return read_hostfile(Path(env.get("PBS_NODEFILE") or _NODEFILES / env["PBS_JOBID"])).slots

    def _describe(self, env: Env, *arguments: str) -> dict[str, str]:
        """Return the attributes of a job, a queue or the server; none for a job that is over."""
        text = self._ask(_with_programs(env), "qstat", "-f", *arguments, harmless=_GONE)
        # A long value goes on in the next line, after a tab.
        return dict(re.findall(r"^ +(\S+) = (.*)", text.replace("\n\t", ""), re.MULTILINE))

    def job_resources(self, env: Env) -> JobResources:
        """A launch does not need the server, so without an answer the variables must do."""
        job = self.job_id(env)
        if job and job not in self._own_job:
            self._own_job[job] = {}
            with contextlib.suppress(SchedulerUnavailable):
                self._own_job[job] = self._describe(env, job)
        if not (facts := self._own_job.get(job or "")):
            count = env.get("NCPUS", "")
            hosts = self.tasks_by_host(env) if count.isdecimal() else {}
            return JobResources({host: int(count) for host in hosts})
        totals: dict[str, int] = {}
        for host, count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", facts.get("exec_host", "")):
            totals[host] = totals.get(host, 0) + int(count or 1)
        # The nodefile has the same nodes in the same order, under other names.
        hosts = self.tasks_by_host(env)
        is_known = len(totals) == len(hosts) and "excl" not in facts.get("Resource_List.place", "")
        threads = re.search(r"\bompthreads=(\d+)", facts.get("Resource_List.select", ""))
        return JobResources(
            cpus=dict(zip(hosts, totals.values(), strict=True)) if is_known else {},
            threads=int(threads[1]) if threads else None,
            survives_lost_nodes=facts.get("tolerate_node_failures") == "all",
        )

    def node_gpu_masks(self, env: Env) -> dict[str, str]:
        """The cgroups hook sets a GPU mask only for what PBS starts. For ssh, it leaves a file."""
        with contextlib.suppress(KeyError, OSError):
            text = (Path(env["PBS_NODEFILE"]).parent / f"{env['PBS_JOBID']}.env").read_text()
            return dict(line.partition("=")[::2] for line in text.splitlines())
        return {}

    def variables_to_drop(self, env: Env) -> list[str]:
        """PBS sets both of these for a whole chunk, however many ranks share it."""
        threads = env.get("OMP_NUM_THREADS")
        return ["OMP_NUM_THREADS"] if threads and threads == env.get("NCPUS") else []

    def job_warnings(self, env: Env, job: JobResources, has_spares: bool) -> list[str]:
        if has_spares and job.survives_lost_nodes is False:
            return [
                "PBS will kill this job some minutes after it loses a node, even if a spare has "
                "taken over; submit it with `-W tolerate_node_failures=all`"
            ]
        return []

    def job_end_time(self, env: Env) -> float | None:
        facts = self._describe(env, self.job_id(env) or "")
        with contextlib.suppress(KeyError, ValueError):
            if limit := _parse_time(facts["Resource_List.walltime"].strip()):
                return time.mktime(time.strptime(facts["stime"].strip())) + limit
        return None

    def was_cancelled(self, env: Env, job: str) -> bool:
        """The comment names who deleted the job. For a preemption, that is the scheduler."""
        comment = (self._describe(env, job) or self._describe(env, "-x", job)).get("comment", "")
        return f" terminated by {_user()}@" in comment

    def attach(self, env: Env, pid: int) -> bool:
        with contextlib.suppress(SchedulerUnavailable):
            words = ["-j", self.job_id(env) or "", "-p", str(pid)]
            return not self._run(_with_programs(env), "pbs_attach", *words).returncode
        return False

    # A job's header.

    def count_option_words(self, words: Sequence[str]) -> int:
        if words[0][:2] not in _LETTERS_FOR_SUBMIT.split():
            return 0
        is_bare = len(words[0]) == 2
        if words[0][:2] in ("-l", "-W"):  # Alone, -l has mpiexec label the output.
            setting = "".join(words[1:2]) if is_bare else words[0][2:]
            return (1 + is_bare) * bool(re.match(r"[\w-]+=", setting))
        if words[0] != "-h" and is_bare and len(words) < 2:
            raise EzpzError(f"{words[0]} needs a value; see `man qsub`")
        return 0 if not is_bare else 1 if words[0] == "-h" else 2

    def read_options(self, text: str) -> SchedulerOptions:
        options, rest = {}, shlex.split(text)
        while rest:
            word = rest.pop(0)
            letter, value = word[:2], word[2:]
            if len(letter) < 2 or letter[1] not in _LETTERS_WITH_VALUE:
                options[word] = SchedulerOption("", shlex.quote(word))
                continue
            value = value or (rest.pop(0) if rest else "")
            if letter not in ("-l", "-W"):
                options[letter] = SchedulerOption(value, shlex.join([letter, value]))
                continue
            for setting in re.split(r",(?=[\w-]+=)", value):
                key, _, amount = setting.partition("=")
                options[f"{letter} {key}"] = SchedulerOption(amount, shlex.join([letter, setting]))
        return options

    def _check(self, request: JobRequest) -> None:
        check_form("gpus-per-node", request.gpus_per_node, r"\d+", self.title, "4")
        resources, example = r"\w+=[\w.-]+(:\w+=[\w.-]+)*", "KEY=VALUE, a resource of a chunk"
        check_form("constraint", request.constraint, resources, self.title, example)
        ranges, example = r"\d+-\d+(:[1-9]\d*)?(%\d+)?", "0-9, or 0-9%2 for two at a time"
        check_form("array", request.array, ranges, self.title, example)
        if request.array and re.match(r"(\d+)-\1\b", request.array):
            raise EzpzError(f"--array {request.array} does not rise; write 0-9")
        if "singleton" in (request.dependency or ""):
            raise EzpzError("PBS has no --dependency singleton; write afterany:JOB")
        check_dependency(request, JOB_DEPENDENCY)

    def _field_options(
        self, request: JobRequest, directives: SchedulerOptions, site: "Site | None"
    ) -> SchedulerOptions:
        usual = site and (site.launch.ranks_per_node or site.gpus.per_node)
        ranks = request.ranks_per_node or int(request.gpus_per_node or 0) or usual or 1
        amounts = {
            "ncpus": request.cpus_per_task and request.cpus_per_task * ranks,
            "ngpus": request.gpus_per_node,
            "mem": request.memory and request.memory.lower().removesuffix("b") + "b",
        }
        chunk = [f"{name}={amount}" for name, amount in amounts.items() if amount]
        chunk += filter(None, [request.constraint])
        select = ":".join([str(request.nodes or 1), *chunk]) if chunk or request.nodes else None
        typed = option_value(directives, "-l select")
        if typed and not chunk and _count_chunks(typed) == request.nodes:
            select = None
        filesystems = request.filesystems and request.filesystems.replace(",", ":")
        return {
            **_option("-l select", select),
            **_option("-l walltime", request.walltime),
            **_option("-q", request.queue),
            **_option("-A", request.account),
            **_option("-l filesystems", filesystems),
            **_option("-N", request.name),
            **_option("-W depend", request.dependencies),
            **_option("-J", request.array),
        }

    def summarize(self, options: SchedulerOptions, site: "Site | None") -> JobRequest:
        select = option_value(options, "-l select") or option_value(options, "-l nodes")
        limit = option_value(options, "-l walltime")
        seconds = limit and _parse_time(limit)
        return JobRequest(
            nodes=_count_chunks(select) if select else None,
            time=None if limit is None else format_walltime(seconds) if seconds else "",
            queue=option_value(options, "-q"),
            name=option_value(options, "-N"),
            array=option_value(options, "-J"),
        )

    def defaults_from(self, env: Env, site: "Site | None") -> JobRequest:
        accounts = (env.get(name, "") for name in ("PBS_ACCOUNT", "PROJECT"))
        return JobRequest(account=next(filter(is_safe_in_directive, accounts), None))

    def complete(
        self,
        defaults: SchedulerOptions,
        typed: SchedulerOptions,
        request: JobRequest,
        site: "Site | None",
    ) -> SchedulerOptions:
        header = defaults | typed
        if typed.keys() & _OLD_STYLE:
            header = {k: v for k, v in header.items() if k in typed or k not in _NEW_STYLE}
        implied = _scatter(header) | _option("-j", None if "-e" in header else "oe")
        # Without these, no output shows until the job ends. It is then copied to the host that
        # submitted, which for a chain's later jobs is a compute node that may be gone.
        implied |= _option("-k", "doe")
        for letter in ("-o", "-e"):
            path = option_value(header, letter) or ("./" if letter == "-o" else None)
            if path and ":" not in path and (whole := str(Path(path).absolute())).isprintable():
                place = f"localhost:{whole}{'/' if path.endswith('/') else ''}"
                header[letter] = SchedulerOption(place, shlex.join([letter, place]))
        # PBS's own is 077, which keeps the results from the rest of the project.
        implied |= _option("-W umask", f"{current_umask():04o}")
        if re.fullmatch(r"[\w./+-]+", _SHELL) and os.access(_SHELL, os.X_OK):
            implied |= _option("-S", _SHELL)
        if "-J" in header:
            implied |= _option("-r", "y")
        if request.survives_lost_nodes:
            implied |= _option("-W tolerate_node_failures", "all")
        return header | {name: option for name, option in implied.items() if name not in header}

    def options_for_script(
        self, request: JobRequest, typed: SchedulerOptions, own: SchedulerOptions
    ) -> SchedulerOptions:
        if "-l select" in typed and not request.nodes and "select" not in str(request.directives):
            raise EzpzError("these options replace the script's `select`; give --nodes too")
        rerunnable = _option("-r", "y" if "-J" in typed and "-r" not in typed else None)
        return typed | rerunnable | ({} if "-l place" in own else _scatter(typed))

    def label(self, text: str, options: SchedulerOptions) -> SchedulerOptions:
        return self.passing("EZPZ_RUN_ID", text, options)

    def passing(self, name: str, value: str, options: SchedulerOptions) -> SchedulerOptions:
        settings = [*filter(None, [option_value(options, "-v")]), f"{name}={value}"]
        return self.read_options(shlex.join(["-v", ",".join(settings)]))

    def has_dependency(self, options: SchedulerOptions) -> bool:
        return bool(option_value(options, "-W depend"))

    def dependency_options(self, job: str, kind: str = "afterok") -> SchedulerOptions:
        return _option("-W depend", f"{kind}:{job}")

    def log_patterns(self, job: str, options: SchedulerOptions) -> list[str]:
        number = job.partition(".")[0].removesuffix("[]")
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
        """`qstat -f` shows every user what `qsub -v` was given, but not the script.

        So the variables go into a copy of the script that only qsub's input has.
        """
        options = ["-f", *options]  # Or a daemon submits it, perhaps long after we gave up.
        if variables is None:
            return [*options, str(script.absolute())], "", _with_programs(env)
        carried = {
            name: value
            for name, value in env.items()
            if name.isascii() and name.isidentifier() and not re.fullmatch(_NOT_CARRIED, name)
        }
        # A profile may have made one of them read-only.
        exports = [_export(*pair) for pair in {**carried, **variables}.items()]
        block = "\n".join(["{ :", *exports, "} 2>/dev/null\n"])
        text = os.fsdecode(script.read_bytes())
        header = re.match(r"(#.*\n)*", text)
        assert header
        return options, header[0] + block + text[header.end() :], _with_programs(env)

    def check_queue(self, env: Env, header: SchedulerOptions, is_chain: bool) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            for jobs in re.findall(r"after\w*:([^,]+)", option_value(header, "-W depend") or ""):
                for job in jobs.split(":"):
                    if "Unknown Job" in self._run(_with_programs(env), "qstat", job).stderr:
                        raise EzpzError(
                            f"PBS knows no job {job}, and would delete one that waits for it; "
                            "correct --dependency"
                        )
            if is_chain:
                self._check_room_for_two(env, option_value(header, "-q"))

    def _check_room_for_two(self, env: Env, queue: str | None) -> None:
        self._check_limit(server := self._describe(env, "-B"), "this PBS")
        # ezpz leaves out a default queue that PBS does not know.
        for name in filter(None, (queue, server.get("default_queue"))):
            with contextlib.suppress(SchedulerUnavailable):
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

    def _verdict(self, env: Env, job: JobId) -> str | None:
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
        """PBS takes such a chunk for an ordinary wait, if the whole cluster has that much."""
        if not (resource and (asked := re.findall(rf"\b{resource}=(\d+\w*)", select))):
            return False
        nodes = self._ask(_with_programs(env), "pbsnodes", "-a")
        sizes = re.findall(rf"resources_available\.{resource} = (\d+\w*)$", nodes, re.MULTILINE)
        return bool(sizes) and max(map(_amount, asked)) > max(map(_amount, sizes))

    def cluster_name(self, env: Env) -> str:
        settings = _settings(env)
        return settings.get("PBS_DEFAULT") or settings.get("PBS_SERVER", "")

    def active_jobs(self, env: Env, jobs: Sequence[str], cluster: str = "") -> dict[str, str]:
        """Given ids, qstat would connect once for each, and use up the host's reserved ports."""
        elsewhere = [f"@{cluster}"] if cluster not in ("", self.cluster_name(env)) else []
        table = self._ask(_with_programs(env), "qstat", "-w", "-u", _user(), *elsewhere)
        # The table cuts long ids, so only their numbers are compared.
        states = dict(re.findall(r"^(\d+(?:\[\d*\])?)\S* .* ([A-Z]) +\S+ *$", table, re.MULTILINE))
        found = {job: states.get(job.partition(".")[0], "F") for job in jobs}
        return {
            job: "queued" if state in "QHWT" else "running"
            for job, state in found.items()
            if state not in "FX"
        }

    def successors(self, env: Env, job: str) -> list[str]:
        lists = re.findall(r"beforeany:([^,]+)", self._describe(env, job).get("depend", ""))
        return [one.partition("@")[0] for text in lists for one in text.split(":") if "." in one]

    def job_label(self, env: Env, job: str) -> str | None:
        label = re.search(r"\bEZPZ_RUN_ID=(\w+)", self._describe(env, job).get("Variable_List", ""))
        return label[1] if label else None

    def cancel(self, env: Env, jobs: Sequence[str], cluster: str = "") -> None:
        for job in jobs:
            self._ask(_with_programs(env), "qdel", job, harmless=f"{_GONE}|invalid for state")


def _scatter(options: SchedulerOptions) -> SchedulerOptions:
    """Left to itself, PBS puts as many chunks on one node as fit there."""
    is_needed = (
        _count_chunks(option_value(options, "-l select") or "") > 1 and "-l place" not in options
    )
    return _option("-l place", "scatter" if is_needed else None)


def _user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name
