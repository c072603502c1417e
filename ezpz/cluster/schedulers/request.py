"""What a user asks of a scheduler, in neither Slurm's words nor PBS's."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from ezpz.common.errors import EzpzError


class JobRequest(NamedTuple):
    """The options of `ezpz submit`. None is what was not said, and "" leaves an option out."""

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
    """Options in the scheduler's own words."""
    ranks_per_node: int | None = None
    survives_lost_nodes: bool = False
    is_chain: bool = False

    def check(self) -> None:
        """Refuse what no scheduler would take."""
        for field in ("queue", "account", "filesystems", "name"):
            if (value := getattr(self, field)) and not is_safe_in_directive(value):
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
        """The time as HH:MM:SS, since a shorter form is minutes to Slurm and seconds to PBS."""
        if not self.time:
            return self.time
        if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", self.time):
            return f"{int(match[1] or 0) * 24 + int(match[2]):02}:{match[3]}:{match[4]}"
        if match := re.fullmatch(r"(\d+):([0-5]\d)", self.time):
            return format_walltime(int(match[1]) * 60 + int(match[2]))
        raise EzpzError(f"--time {self.time} is ambiguous or no time; write HH:MM:SS, as 01:30:00")

    @property
    def seconds(self) -> int | None:
        """None if the time is left to the scheduler."""
        if not (text := self.walltime):
            return None
        hours, minutes, seconds = map(int, text.split(":"))
        return (hours * 60 + minutes) * 60 + seconds

    @property
    def dependencies(self) -> str | None:
        """The dependency, with `afterok` before a bare job id."""
        if not self.dependency:
            return None
        parts = self.dependency.split(",")
        return ",".join(f"afterok:{one}" if one[:1].isdigit() else one for one in parts)


class SchedulerOption(NamedTuple):
    """One option of sbatch or qsub."""

    value: str
    text: str
    """As it stands in a script. Empty: the option is left out."""


SchedulerOptions = dict[str, SchedulerOption]
"""By each option's one name, however it was spelt, so that a header never has it twice."""


def option_value(options: SchedulerOptions, name: str) -> str | None:
    return options[name].value if name in options else None


def is_safe_in_directive(text: str) -> bool:
    """Whether it can stand in a directive, where no quoting is the same for both schedulers."""
    return bool(re.fullmatch(r"\w[\w.:,@+/-]*", text, re.ASCII))


def format_walltime(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def parse_array_indices(text: str) -> list[range]:
    """Expand `0-9:2,15%4`."""
    found = re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", text.partition("%")[0])
    return [range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found]


def _is_balanced(text: str) -> bool:
    try:
        shlex.split(text)
    except ValueError:
        return False
    return True
