"""Finds the inherited variables that name a path or a program which the container lacks."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ezpz.engines.base import ContainerEntry
from ezpz.node.checks import run_inside

# These describe the job or the shell, and a launcher gives each task its own.
_LEFT_ALONE = re.compile(
    r"(EZPZ|SLURMD?|SRUN|PBS|PALS|PMIX?|OMPI|HYDRA|I_MPI_HYDRA|(APPTAINER|SINGULARITY)(ENV)?)_.*"
    r"|HOME|PWD|OLDPWD|TMPDIR|PATH|_"
)
# A job that cannot see its scratch folder must not go on in silence.
_SCRATCH = re.compile(r"(SLURM|PBS)_\w*(TMPDIR|SCRATCH|JOBFS)")
_COMPILERS = re.compile(r"CC|CXX|FC|F77|F90|CUDACXX|CUDAHOSTCXX|NVCC_CCBIN|CMAKE_\w+_COMPILER")
_LIBRARIES_OWN = re.compile(r"(NCCL|RCCL|CCL|FI|OFI|I_MPI|MPIR|UCX|ONEAPI|SYCL|ROCM|HIP|CUDA)_.*")
_LOOK = """
for word; do
  case $word in
    /*) [ -e "$word" ] ;;
    *) command -v "$word" >/dev/null ;;
  esac && echo seen || echo hidden
done
"""
_MOST_WORDS = 2000
_LONGEST_PATH = 1024


def hidden_variables(
    folder: Path, entrance: ContainerEntry, env: Mapping[str, str], settled: Collection[str]
) -> dict[str, str | None]:
    """Return each with what is left of its list of paths, or None. `settled` are not looked at."""
    named = {
        name: needs
        for name, value in env.items()
        if name.isidentifier() and name not in settled and (needs := _named_by(name, value))
    }
    words = sorted({word for own in named.values() for word in own.values()})[:_MOST_WORDS]
    if not words:
        return {}
    answers = run_inside(folder, entrance, _LOOK, *words).stdout.split()
    hidden = {word for word, answer in zip(words, answers, strict=False) if answer == "hidden"}

    changes: dict[str, str | None] = {}
    for name, own in named.items():
        if lost := {entry for entry, word in own.items() if word in hidden}:
            left = [] if env[name] in lost else [e for e in env[name].split(":") if e not in lost]
            changes[name] = ":".join(left) if any(left) else None
    return changes


def _named_by(name: str, value: str) -> dict[str, str]:
    """Return what must be there inside, for the whole value or for each entry of a list."""
    if (_LEFT_ALONE.fullmatch(name) and not _SCRATCH.fullmatch(name)) or not value.strip():
        return {}
    if _COMPILERS.fullmatch(name):
        program = value.split()[0]
        return {value: program} if re.fullmatch(r"/.*|[A-Za-z][\w.+-]*", program) else {}
    entries = [value] if os.path.lexists(value) else value.split(":")
    if not all(entry.startswith("/") for entry in entries if entry) and not name.endswith("PATH"):
        return {}
    needs = {}
    for entry in entries:
        if not entry.startswith("/") or len(entry) > _LONGEST_PATH:
            continue
        if os.path.exists(entry):  # noqa: PTH110 (any text)
            needs[entry] = entry
        elif _LIBRARIES_OWN.fullmatch(name):
            # It may be a log that is yet to be written, or a folder of another machine's.
            needs[entry] = str(Path(entry).parent)
    return needs
