"""Describes a job to submit, in terms that suit any scheduler."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ezpz.common.errors import EzpzError


class JobRequest(NamedTuple):
    """The resources to request for a batch job. A field of None is unset; "" omits its option."""

    nodes: int | None = None
    time: str | None = None
    queue: str | None = None
    account: str | None = None
    filesystems: str | None = None
    name: str | None = None
    gpus_per_node: str | None = None
    cpus_per_task: int | None = None
    memory: str | None = None
    constraint: str | None = None
    dependency: str | None = None
    array: str | None = None
    directives: Sequence[str] = ()
    """Further options, as sbatch or qsub spells them."""
    ranks_per_node: int | None = None
    survives_lost_nodes: bool = False
    is_chain: bool = False

    def check_dependency(self) -> None:
        """Refuse a `--dependency` that names no job."""
        for one in self.dependencies.split(",") if self.dependencies else ():
            if not re.fullmatch(r"singleton|after(ok|any|notok)?(:\d[\w.\[\]+-]*)+", one, re.ASCII):
                typed = one if one in str(self.dependency) else one.removeprefix("afterok:")
                remedy = "write afterok:JOB or afterany:JOB"
                raise EzpzError(f"--dependency {typed} names no job; {remedy}")

    def check_values(self) -> None:
        """Refuse values that no scheduler would take."""
        for field in ("queue", "account", "filesystems", "name"):
            value = getattr(self, field)
            if value and not _is_safe_in_directive(value):
                flag = "job-name" if field == "name" else field
                raise EzpzError(
                    f"--{flag} {value!r} cannot go into a job script; use letters, digits and _.:-"
                )
        if self.memory is not None and not re.fullmatch(r"(?ai)\d+[KMGT]B?|0", self.memory):
            raise EzpzError(f"--mem {self.memory!r} is no size; write 8G, with its unit")
        for text in self.directives:
            if not (text.startswith("-") and text.isprintable() and _is_balanced(text)):
                raise EzpzError(f"--directive {text!r} is no option; write it as for the scheduler")

    @property
    def walltime(self) -> str | None:
        """The time limit as HH:MM:SS, since Slurm and PBS read shorter forms differently."""
        if not self.time:
            return self.time
        if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", self.time):
            return f"{int(match[1] or 0) * 24 + int(match[2]):02}:{match[3]}:{match[4]}"
        if match := re.fullmatch(r"(\d+):([0-5]\d)", self.time):
            return format_walltime(int(match[1]) * 60 + int(match[2]))
        raise EzpzError(f"--time {self.time} is ambiguous or no time; write HH:MM:SS, as 01:30:00")

    @property
    def walltime_seconds(self) -> int | None:
        """The time limit in seconds, or None if it is left to the scheduler."""
        return parse_walltime(self.walltime or "")

    @property
    def dependencies(self) -> str | None:
        """The `--dependency` list, with `afterok:` put before each bare job id."""
        if not self.dependency:
            return None
        parts = self.dependency.split(",")
        return ",".join(f"afterok:{one}" if one[:1].isdigit() else one for one in parts)


class SchedulerOption(NamedTuple):
    """One option of sbatch or qsub."""

    value: str
    text: str
    """The whole option as it stands in a script. If empty, the option is left out."""


SchedulerOptions = dict[str, SchedulerOption]
"""Options by their canonical name, however they were spelt, so that none appears twice."""


def option_value(options: SchedulerOptions, name: str) -> str | None:
    """Return the value of one of a job's sbatch or qsub options, or None if it is not given."""
    return options[name].value if name in options else None


def _is_safe_in_directive(text: str) -> bool:
    """Return whether a text needs no quotes, which the schedulers read differently."""
    return bool(re.fullmatch(r"\w[\w.:,@+/-]*", text, re.ASCII))


def first_shell_safe_env(env: Mapping[str, str], *names: str) -> str | None:
    """Return the first value among these environment variables that needs no quotes in a script."""
    return next((env[name] for name in names if _is_safe_in_directive(env.get(name, ""))), None)


def format_walltime(seconds: int) -> str:
    """Return a number of seconds as HH:MM:SS."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def parse_walltime(text: str) -> int | None:
    """Return the seconds in [[H:]M:]S, or None if the text has another form."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", text):
        return None
    return sum(int(number) * 60**place for place, number in enumerate(reversed(text.split(":"))))


def parse_array_ranges(text: str) -> list[range]:
    """Return the ranges of indices in a job array's specification, such as `0-9:2,15%4`."""
    found = re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", text.partition("%")[0])
    return [range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found]


def _is_balanced(text: str) -> bool:
    try:
        shlex.split(text)
    except ValueError:
        return False
    return True
