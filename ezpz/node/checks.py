"""Looks inside a node's container, to say once, before any rank starts, what all would fail on."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.engines.base import ContainerEntry

# The image may have a folder of the same name, such as /opt, so the inode tells.
_COMMAND = """
[ "$(pwd -P)" = "$1" ] || exit 100
[ "$1" = / ] || case " $(ls -di . || echo "$3 .")" in *" $3 ."*) ;; *) exit 100 ;; esac
case $2 in
  */*) [ -f "$2" ] || exit 101; [ -x "$2" ] || exit 102 ;;
  *) (IFS=:; for dir in $PATH; do [ -x "${dir:-.}/$2" ] && exit; done; exit 1) || exit 101 ;;
esac
shift 3
for path; do [ -e "$path" ] && echo seen || echo hidden; done
"""
_TORCH_VERSION = """
python=$(command -v python3) && top=${python%/bin/*} &&
  for top in "$top" "$top/local"; do cat "$top"/lib/python3*/*-packages/torch/version.py; done
"""
_MAX_PATHS = 200


class CommandNotFound(EzpzError):
    exit_status = 127


def run_inside(
    folder: Path, entrance: ContainerEntry, script: str, *arguments: str
) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [
            *entrance.argv,
            "/bin/sh",
            str(folder / "inner"),
            "/bin/sh",
            "-c",
            script,
            "sh",
            *arguments,
        ],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )


def check_command(
    folder: Path, entrance: ContainerEntry, cwd: str, command: Sequence[str]
) -> list[str]:
    """Raise if the program cannot start. Return complaints about its arguments."""
    inode, program = str(Path(cwd).stat().st_ino if Path(cwd).is_dir() else 0), command[0]
    paths = _path_arguments(command[1:]) if entrance.argv and os.getenv("RANK", "0") == "0" else []
    probe = run_inside(folder, entrance, _COMMAND, cwd, program, inode, *paths)
    where = "in the image" if entrance.argv else "on this node"
    if probe.returncode == 100:
        remedy = f"add --bind {quote(cwd)}, or " if entrance.argv and Path(cwd).is_dir() else ""
        raise EzpzError(
            f"the working directory {cwd} does not exist {where}; "
            f"{remedy}run from a folder that every node shares"
        )
    if probe.returncode == 101:
        remedy = f"try `python3 {program}`" if program.endswith(".py") else "check its name"
        if entrance.argv and "/" in program and Path(program).is_file():
            remedy = f"use the image's own, or add {_bind_for(program)}"
        raise CommandNotFound(f"{program!r} is not a program {where}; {remedy}")
    if probe.returncode == 102:
        raise EzpzError(f"{program} is not executable; `chmod +x` it, or name its interpreter")
    if probe.returncode:
        raise EzpzError(
            f"cannot enter the container ({' '.join(probe.stderr.split())}); "
            "the image needs /bin/sh, and the engine must bind /tmp"
        )
    return [
        f"{path} exists on the node but not in the container; add {_bind_for(path)}"
        for path, answer in zip(paths, probe.stdout.split(), strict=False)
        if answer == "hidden"
    ]


def _path_arguments(words: Sequence[str]) -> list[str]:
    """Return the words, and the values in `--name=value`, that are paths on this node."""
    values = dict.fromkeys(
        part for word in words[:_MAX_PATHS] for part in (word, word.partition("=")[2])
    )
    return [value for value in values if value and os.path.exists(value)]  # noqa: PTH110 (any text)


def _bind_for(path: str) -> str:
    real = Path(path).resolve()
    return f"--bind {quote(str(real if real.is_dir() else real.parent))}"


def check_torch(folder: Path, entrance: ContainerEntry) -> list[str]:
    """Warn if the torch in someone else's image cannot use this node's GPUs."""
    from ezpz.cluster.gpus import detect_gpus, misfit  # Slow to import, and seldom needed.

    if not (gpus := detect_gpus(os.environ)).count:
        return []
    why = misfit(*torch_build(run_inside(folder, entrance, _TORCH_VERSION).stdout), gpus)
    return [f"The image's torch {why}"] if why else []


def torchs_architectures(
    folder: Path, entrance: ContainerEntry, command: Sequence[str], report: Sequence[Any]
) -> list[str]:
    """Ask the torch of an image that does not list them, if the node's `Gpus` has any to match."""
    from ezpz.cluster.gpus import PRINT_ARCHITECTURES, Gpus, read_architectures

    if not Gpus(*report).architectures:
        return []
    python = command[0] if re.fullmatch(r"python[\d.]*", Path(command[0]).name) else "python3"
    answer = run_inside(folder, entrance, 'exec "$1" -c "$2"', python, PRINT_ARCHITECTURES)
    return read_architectures(answer.stdout)


def torch_build(version_file: str) -> tuple[str | None, str | None]:
    """Return the vendor and CUDA version that torch/version.py records."""
    builds = dict(
        re.findall(r"^(cuda|hip|xpu)\b[^=\n]*= ['\"](.+)['\"]", version_file, re.MULTILINE)
    )
    vendor = next(iter(builds), None)
    return "rocm" if vendor == "hip" else vendor, builds.get("cuda")
