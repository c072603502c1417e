"""The shell scripts that take a rank from its launcher task to its command.

task.sh > rank (redirects, binds) > the entrance > inner (sets the directory and variables)
"""

import os
import re
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import join, quote

from ezpz.cluster.binding import format_ranges
from ezpz.common.files import atomic_write
from ezpz.engines.base import ContainerEntry

_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# With the units of sh's `ulimit`. The engine's own flags set locked memory and processes.
_LIMITS = {
    "-c": (resource.RLIMIT_CORE, 512),
    "-f": (resource.RLIMIT_FSIZE, 512),
    "-d": (resource.RLIMIT_DATA, 1024),
    "-s": (resource.RLIMIT_STACK, 1024),
    "-v": (resource.RLIMIT_AS, 1024),
    "-n": (resource.RLIMIT_NOFILE, 1),
    "-t": (resource.RLIMIT_CPU, 1),
}


def write_script(path: Path, lines: list[str]) -> None:
    with atomic_write(path, is_durable=False) as partial:
        partial.write_bytes(os.fsencode("\n".join(lines) + "\n"))


def write_inner(
    folder: Path,
    cwd: str,
    env: Mapping[str, str | None],
    command: Sequence[str] = (),
    programs: Path | None = None,
) -> None:
    """Write the script that runs inside the container, if there is one.

    `programs` is a folder to put first on the PATH that it has there.
    """
    settings = [
        f"unset {name}" if value is None else f"export {name}={quote(value)}"
        for name, value in env.items()
        if _SHELL_NAME.fullmatch(name)
    ]
    odd = [f"{k}={v}" for k, v in env.items() if v is not None and not _SHELL_NAME.fullmatch(k)]
    lines = [
        f"cd {quote(cwd)}",
        *settings,
        *([f"PATH={quote(str(programs))}:$PATH"] if programs else []),
        '[ -d "${TMPDIR:-/}" ] || export TMPDIR=/tmp',
        f'exec {join(["env", "--", *odd]) if odd else ""} {join(command)} "$@"',
    ]
    write_script(folder / "inner", lines)


def write_rank(
    folder: Path,
    entrance: ContainerEntry,
    relay_output: bool,
    cpus: Sequence[Sequence[int]],
    threads: Sequence[int],
    umask: int,
) -> None:
    """`cpus` and `threads` have an entry for each rank, or none."""
    here = quote(str(folder))
    lines = []
    if relay_output:
        lines.append(f'exec >{here}/"$LOCAL_RANK".out 2>{here}/"$LOCAL_RANK".err')
    lines += [
        f'echo "rank $LOCAL_RANK $$" 1<>{here}/events',
        '[ "$RANK" = 0 ] || exec </dev/null',
        "unset EZPZ_CONTROL EZPZ_TASK",
        f"umask {umask:04o}",  # A task that came through ssh has that of the node's sshd.
        *_unlock_memory(),
        *_by_rank([f"taskset -pc {format_ranges(own)} $$ >/dev/null" for own in cpus]),
        *_by_rank([f"export OMP_NUM_THREADS={count}" for count in threads]),
        *enter_lines(folder, entrance),
    ]
    write_script(folder / "rank", lines)


def _unlock_memory() -> list[str]:
    """RDMA locks its buffers, and Slurm hands on the login node's low soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = "unlimited" if hard == resource.RLIM_INFINITY else hard // 1024
    return [] if soft == hard else [f"ulimit -S -l {limit} 2>/dev/null"]


def _same_limits() -> list[str]:
    """Return the lines that pass this process's soft limits to one that an engine started."""
    lines = []
    for option, (kind, unit) in _LIMITS.items():
        soft, _ = resource.getrlimit(kind)
        limit = "unlimited" if soft == resource.RLIM_INFINITY else soft // unit
        lines.append(f"ulimit -S {option} {limit} 2>/dev/null")
    return lines


def _by_rank(commands: Sequence[str]) -> list[str]:
    cases = (f"  {rank}) {command} ;;" for rank, command in enumerate(commands))
    return ["case $LOCAL_RANK in", *cases, "esac"] if commands else []


def enter_lines(folder: Path, entrance: ContainerEntry) -> list[str]:
    """Return the lines that end a script by running `inner` in the container."""
    here = quote(str(folder))
    if not entrance.is_remote:
        return [f'exec {join(entrance.argv)} /bin/sh {here}/inner "$@"']
    # The variables go through a private file, so that no command line shows a secret. The
    # launcher's MPI descriptor cannot follow, so each rank is an MPI world of one.
    arrive = [
        f'echo $$ >{here}/"$1".pid',
        'taskset -pc "$2" $$ >/dev/null 2>&1',
        f'. {here}/"$1".env',
        *_same_limits(),
        "shift 2",
        f'exec /bin/sh {here}/inner "$@"',
    ]
    write_script(folder / "arrive", arrive)
    return [
        "unset PMI_FD PMI_PORT PMI_RANK PMI_SIZE",
        f'{{ export -p; echo "umask $(umask)"; }} >{here}/$$.env',
        "ezpz_cpus=$(taskset -pc $$ 2>/dev/null)",
        f'exec {join(entrance.argv)} /bin/sh {here}/arrive $$ "${{ezpz_cpus##* }}" "$@"',
    ]
