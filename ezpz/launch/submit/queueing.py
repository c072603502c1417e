"""Hands a job script to qsub or sbatch, and explains what they answer."""

import base64
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.cluster.programs import find_program
from ezpz.errors import EzpzError
from ezpz.launch.submit.batch import SUBMITTERS

# sbatch would hand them to a job that is submitted from inside another.
_THIS_JOBS = ("HOSTFILE", "NHOSTS", "NGPUS", "NGPU_PER_HOST", "MASTER_ADDR", "MASTER_PORT")
_ANSWER_SECONDS = 120
_VERDICT_SECONDS = 3
# What the scheduler says, the field of `Resources` that is at fault, and the remedy.
_REFUSALS = (
    (r"Unknown queue|invalid partition", "queue", "correct --queue, or pass -q '' for the default"),
    (r"Unknown resource.*filesystems", "filesystems", "pass --filesystems '' to leave it out"),
    (r"Unknown resource", "filesystems", "pass --filesystems '', or correct the directives"),
    (r"resource limits", None, "ask for fewer --nodes or less --time, or choose another --queue"),
    (r"illegal -N value", None, "choose a --job-name of letters, digits and _.-"),
    (r"cannot send environment", None, "set the variables of -x in a file for --env"),
    (r"[Ii]nvalid account|[Pp]roject", None, "correct --account"),
)
_ANY_REMEDY = (
    "correct --account, --queue, --time, --nodes or --filesystems, "
    "of which an empty one is left out"
)


class Refused(EzpzError):
    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field
        """Of `Resources`, if the scheduler does not know its value."""


def encode_for_qsub(variables: Mapping[str, str]) -> dict[str, str]:
    """Return, in base64, those whose values `qsub -v` would refuse or split."""
    return {
        name: base64.b64encode(os.fsencode(value)).decode()
        for name, value in variables.items()
        if not re.fullmatch(r"[\w./:@+-]*", value, re.ASCII)
    }


def submit(
    scheduler: str, script: Path, options: Sequence[str], variables: Mapping[str, str]
) -> str:
    """Return the job's id. `variables` reach the job through the environment."""
    name = SUBMITTERS[scheduler]
    if not (program := find_program(name)):
        raise EzpzError(f"{name} is not on PATH; run on a login node, or submit {script} yourself")
    flags = ["--parsable"] if scheduler == "slurm" else []
    if scheduler == "pbs" and variables:  # qsub gives a job only the variables that are named.
        flags += ["-v", ",".join(variables)]
    words = [word for option in options for word in option.split(" ")]
    try:
        result = subprocess.run(
            [program, *flags, *words, str(script.absolute())],
            env={k: v for k, v in os.environ.items() if k not in _THIS_JOBS} | dict(variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise EzpzError(
            f"{name} gave no answer in {_ANSWER_SECONDS} s; check the queue before you try again"
        ) from None
    if result.returncode or not result.stdout.strip():
        cause = " ".join((result.stderr or result.stdout).split()) or "no message"
        known = (row[1:] for row in _REFUSALS if re.search(row[0], cause))
        field, remedy = next(known, (None, _ANY_REMEDY))
        raise Refused(f"{name} refused {script} ({cause}); {remedy}", field)
    return result.stdout.split()[-1].partition(";")[0]


def why_it_never_runs(job: str) -> str | None:
    """PBS accepts a job that no nodes can satisfy, and says so only in its comment."""
    deadline, qstat = time.monotonic() + _VERDICT_SECONDS, find_program("qstat")
    while qstat and (left := deadline - time.monotonic()) > 0:
        try:
            answer = subprocess.run(
                [qstat, "-f", job], capture_output=True, errors="replace", timeout=left
            )
        except subprocess.TimeoutExpired:
            return None
        # A long value goes on in the next line, after a tab.
        comment = re.search(r"^\s*comment = (.*)", answer.stdout.replace("\n\t", ""), re.MULTILINE)
        if comment or "job_state = Q" not in answer.stdout:
            return comment[1] if comment and "Can Never Run" in comment[1] else None
        time.sleep(0.3)
    return None
