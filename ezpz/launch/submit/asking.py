"""What a job asks for beyond nodes and time, in each scheduler's words."""

import dataclasses
import re
import shlex
from collections.abc import Sequence

from ezpz.errors import EzpzError

_DEPENDENCY = re.compile(r"(?:after(?:ok|any|notok)?:)?[\w.\[\]-]+(?::[\w.\[\]-]+)*")
_RANGE = r"(\d+)(?:-(\d+)(?::[1-9]\d*)?)?"
# Options of sbatch that srun lacks, or that can only take from what the job has.
_FOR_SBATCH = {
    **dict.fromkeys(("--requeue", "--no-requeue", "--contiguous", "--hold", "--no-kill"), False),
    **dict.fromkeys(("--exclusive", "--spread-job", "--nice", "--wait-all-nodes"), False),
    **dict.fromkeys(("--signal", "--gres", "--gpus", "-G", "--qos", "--partition", "-p"), True),
    **dict.fromkeys(("--reservation", "--mail-type", "--mail-user", "--begin", "--comment"), True),
    **dict.fromkeys(("--licenses", "-L", "--time-min", "--mem-per-cpu", "--mem-per-gpu"), True),
    **dict.fromkeys(("--tmp", "--switches", "--deadline", "--cpus-per-gpu", "--wckey"), True),
}


@dataclasses.dataclass(frozen=True)
class Asks:
    gpus_per_node: str | None = None
    cpus_per_task: int | None = None
    memory: str | None = None
    constraint: str | None = None
    dependency: str | None = None
    array: str | None = None
    directives: Sequence[str] = ()
    tasks_per_node: int | None = None

    def check(self, scheduler: str) -> None:
        is_pbs = scheduler == "pbs"
        forms = {
            "gpus-per-node": (self.gpus_per_node, r"\d+" if is_pbs else r"([\w.-]+:)?\d+", "4"),
            "mem": (self.memory, r"(?i)\d+[KMGT]B?|0", "8G, with its unit"),
            "constraint": (
                self.constraint,
                r"\w+=[\w.-]+(:\w+=[\w.-]+)*" if is_pbs else r"[\w.&|,*()\[\]-]+",
                "KEY=VALUE, a resource of a chunk" if is_pbs else "a feature, such as a100",
            ),
            "dependency": (
                self.dependency,
                rf"{_DEPENDENCY.pattern}(,{_DEPENDENCY.pattern})*",
                "afterok:JOB",
            ),
            "array": (
                self.array,
                r"\d+-\d+(:[1-9]\d*)?(%\d+)?" if is_pbs else rf"{_RANGE}(,{_RANGE})*(%\d+)?",
                "0-9, or 0-9%2 for two at a time",
            ),
        }
        for flag, (value, pattern, example) in forms.items():
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise EzpzError(f"--{flag} {value!r} means nothing to {scheduler}; write {example}")
        for first, last in re.findall(_RANGE, self.array or ""):
            if last and int(first) > int(last) - is_pbs:
                raise EzpzError(f"--array {self.array} does not rise; write 0-9")
        for one in self.dependency.split(",") if self.dependency else ():
            if not re.match(r"(after\w*:)?\d|singleton$", one) or re.match(
                r"after(?!(ok|any|notok)?:)", one
            ):
                raise EzpzError(
                    f"--dependency {one} names no job; write afterok:JOB or afterany:JOB"
                )
        for text in self.directives:
            if not (text.startswith("-") and text.isprintable() and _is_balanced(text)):
                raise EzpzError(f"--directive {text!r} is no option; write it as for the scheduler")

    @property
    def chunk(self) -> str:
        """What follows the number in PBS's `select`."""
        cpus = self.cpus_per_task and self.cpus_per_task * self._tasks
        memory = self.memory and self.memory.lower().removesuffix("b") + "b"
        amounts = {"ncpus": cpus, "ngpus": self.gpus_per_node, "mem": memory}
        parts = [f"{name}={amount}" for name, amount in amounts.items() if amount]
        return "".join(f":{part}" for part in [*parts, *filter(None, [self.constraint])])

    @property
    def _tasks(self) -> int:
        gpus = int((self.gpus_per_node or "0").rpartition(":")[2])
        return self.tasks_per_node or gpus or 1

    def options(self, scheduler: str, sites: Sequence[str]) -> list[str]:
        """`sites` are the site's directives, which these follow and replace."""
        dependency = self.dependency and ",".join(
            f"afterok:{one}" if one[0].isdigit() else one for one in self.dependency.split(",")
        )
        if scheduler == "pbs":
            spelt = {"-W depend=": dependency, "-J ": self.array, "-r ": self.array and "y"}
        else:
            spelt = {
                "--gpus-per-node=": self.gpus_per_node,
                "--ntasks-per-node=": str(self._tasks) if self.cpus_per_task else None,
                "--cpus-per-task=": str(self.cpus_per_task or ""),
                "--mem=": self.memory and self.memory.upper().removesuffix("B"),
                "--constraint=": self._with_sites_constraint(sites),
                "--dependency=": dependency,
                "--array=": self.array,
            }
        return [*(name + value for name, value in spelt.items() if value), *self.directives]

    def _with_sites_constraint(self, sites: Sequence[str]) -> str | None:
        """sbatch keeps only the last, and the site's brings the GPUs or the local disk."""
        if not self.constraint:
            return None
        features = [text.removeprefix("-C ") for text in sites if text.startswith("-C ")]
        missing = [one for one in features if one not in re.split(r"\W+", self.constraint)]
        if not missing or "cpu" in re.split(r"\W+", self.constraint):
            return self.constraint
        return "&".join(
            [*missing, f"({self.constraint})" if "|" in self.constraint else self.constraint]
        )


def _is_balanced(text: str) -> bool:
    try:
        shlex.split(text)
    except ValueError:
        return False
    return True


def take_directives(words: Sequence[str], scheduler: str) -> tuple[list[str], list[str]]:
    """Return the words that are for the launch, and the directives among them."""
    rest, kept, directives = list(words), [], []
    while rest:
        word = rest.pop(0)
        name, equals, _ = word.partition("=")
        if name in ("-l", "-W") and rest and "=" in rest[0] and rest[0][0] != "-":
            owner, text = "pbs", f"{word} {shlex.quote(rest.pop(0))}"
        elif name in _FOR_SBATCH:
            takes_next = _FOR_SBATCH[name] and not equals
            if takes_next and not rest:
                raise EzpzError(f"{name} needs a value; see `man sbatch`")
            owner, text = "slurm", shlex.join([word, *([rest.pop(0)] if takes_next else [])])
        else:
            kept.append(word)
            continue
        if owner != scheduler:
            raise EzpzError(
                f"{name} is an option of {owner}, and this job is for {scheduler}; "
                "see `ezpz submit --help`, and --directive for the scheduler's own"
            )
        directives.append(text)
    return kept, directives
