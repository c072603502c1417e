"""Hands a job script to qsub or sbatch, and explains what they answer."""

import base64
import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz.cluster.programs import find_program
from ezpz.errors import EzpzError
from ezpz.launch.submit.batch import SUBMITTERS

_ALWAYS_DROPPED = re.compile(r"HOSTFILE|NHOSTS|NGPUS|NGPU_PER_HOST|MASTER_(ADDR|PORT)")
# sbatch would hand them to a job that is submitted from inside another, and its ranks obey them.
_THIS_JOBS = re.compile(
    r"SLURM_(?!CONF|ACCOUNT$|MPI_TYPE$|JWT$|CLUSTERS$).*|(SLURMD|SRUN|PMIX?|PALS|HYDRA|TORCHELASTIC)_.*"
    r"|OMPI_(?!MCA_).*|MPI_LOCAL.*|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TMPDIR"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|ENVIRONMENT|NCPUS"
    r"|EZPZ_(RUN_\w+|CONTROL|NODE_RUN|TASK|NOTES|DEBUGGER|IMAGE_SHA256|LAUNCH_ID|JOB_ENDS)"
)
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
    (r"gres|GRES|[Ff]eature|node configuration|[Mm]emory", None, "ask for what the nodes have"),
    (r"[Dd]ependency|depend", None, "correct --dependency"),
    (r"unrecognized option|invalid option", None, "correct --directive"),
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


def without_this_job(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not _ALWAYS_DROPPED.fullmatch(name)}
    if not {"SLURM_JOB_ID", "PBS_JOBID", "EZPZ_NODE_RUN"} & env.keys():
        return kept
    if "EZPZ_NODE_RUN" in env:  # A rank's share of its node.
        kept.pop("OMP_NUM_THREADS", None)
    return {name: value for name, value in kept.items() if not _THIS_JOBS.fullmatch(name)}


def in_base64(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: base64.b64encode(os.fsencode(text)).decode() for name, text in variables.items()}


def encode_for_qsub(variables: Mapping[str, str]) -> dict[str, str]:
    """Return, in base64, those whose values `qsub -v` would refuse or split."""
    plain = re.compile(r"[\w./:@+-]*", re.ASCII)
    return in_base64({name: text for name, text in variables.items() if not plain.fullmatch(text)})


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
    words = [word for option in options for word in shlex.split(option)]
    try:
        result = subprocess.run(
            [program, *flags, *words, str(script.absolute())],
            env=without_this_job(os.environ) | dict(variables),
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


def active_jobs(scheduler: str, jobs: Sequence[str]) -> dict[str, str] | None:
    """Return "running" or "queued" for those that have not ended. None: it cannot be asked."""
    if scheduler == "slurm":
        answer = _ask("squeue", "--noheader", f"--user={os.getuid()}", "--format=%F %A %T")
        rows = [line.split() for line in (answer or "").splitlines() if len(line.split()) == 3]
        states = [(job, state != "PENDING") for *ids, state in rows for job in ids]
    else:
        answer = _ask("qstat", "-f", *jobs)
        found = re.findall(r"^Job Id: (\S+)$.*?^\s*job_state = (\w)", answer or "", re.M | re.S)
        # qsub may print more of the server's name than qstat, or less.
        whole = {job.partition(".")[0]: job for job in jobs}
        states = [
            (whole.get(job.partition(".")[0], job), state in "REB")
            for job, state in found
            if state not in "FX"
        ]
    if answer is None:
        return None
    return {job: "running" if runs else "queued" for job, runs in sorted(states) if job in jobs}


def cancel(scheduler: str, job: str) -> None:
    _ask("scancel" if scheduler == "slurm" else "qdel", job)


def _ask(name: str, *arguments: str) -> str | None:
    if not (program := find_program(name)):
        return None
    try:
        result = subprocess.run(
            [program, *arguments], capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    # qstat also fails if one of the jobs has ended.
    has_answered = not result.returncode or re.search("Unknown Job|has finished", result.stderr)
    return result.stdout if has_answered else None
