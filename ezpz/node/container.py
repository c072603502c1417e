"""Finds the inherited variables that name a path or a program which the container lacks."""

import contextlib
import os
import pwd
import re
import resource
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from typing import Any

from ezpz.cluster.cpu_binding import format_cpu_ranges
from ezpz.common import processes
from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder
from ezpz.common.processes import on_all_cores
from ezpz.control.messages import OpenContainer
from ezpz.engines import engine_class
from ezpz.engines.base import ContainerEntry, has_apptainer_override, without_bind
from ezpz.node import container_env
from ezpz.node.binds import find_node_binds, is_user_path_variable
from ezpz.node.container_env import (
    ContainerQueries,
    Locale,
    SearchPaths,
    Terminal,
    TimeZone,
    write_script,
)
from ezpz.node.kernel_cache import kernel_cache_folder
from ezpz.yeet.destination import local_staged_path, lock_staged_image

# MERGED ezpz.node.container
# Opens a node's container with whichever engine, and sets the variables that it needs.

# Most default to the home directory, where thousands of ranks would fight over locks.
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
    "MIOPEN_USER_DB_PATH": "miopen",
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "SYCL_CACHE_DIR": "sycl",
    "NEO_CACHE_DIR": "neo",
}
_ENGINES_BINDS = re.compile(r"(APPTAINER|SINGULARITY)_(BIND|MOUNT)")
# A socket's path may have 107 bytes, and multiprocessing adds up to 40.
_LONGEST_TMPDIR = 64


@contextlib.contextmanager
def open_container(
    order: OpenContainer, folder: Path, ranks: int, given: Mapping[str, str]
) -> Iterator[ContainerEntry]:
    """`given` are the plan's variables, with those of `-x`. The entrance's include them."""
    env = {**os.environ, **given}
    notes: list[str] = []
    # First, since it makes the folder that the container binds.
    caches = _cache_variables(order.scratch, order.cache_name)
    engine, name = engine_class(order.engine)(order.program), order.name
    argv, trusted = _usable_argv(order), dict(os.environ)
    if order.shown is not None:
        argv = engine.with_binds(argv, find_node_binds(env, order.shown, folder, notes))
        trusted = container_env.sites_bundle() | trusted
    authorities = container_env.copy_certificates(trusted, folder)

    survey = ContainerQueries(folder)
    paths = SearchPaths(given, survey)
    locale, zone = Locale(env, folder, survey), TimeZone(env, folder, survey)
    terminal = Terminal(env, folder, survey)
    survey.run(_name_the_user(argv, env))
    survey.write()

    with contextlib.ExitStack() as stack:
        if not engine.has_store:
            name = str(local_staged_path(Path(name)))
            stack.enter_context(lock_staged_image(Path(name)))
        with on_all_cores():
            entrance = stack.enter_context(engine.open_container(argv, name, folder, ranks))
        own = {
            **authorities,
            **caches,
            "TMPDIR": _usable_tmpdir(env.get("TMPDIR", "")),
            # Red Hat's function passes options that other systems' `which` refuses.
            "BASH_FUNC_which%%": None,
            **given,
            **locale.variables(notes),
            **zone.variables(),
            **terminal.variables(),
        }
        changes = {k: v for k, v in entrance.env.items() if not _is_users_choice(k)}
        changes |= {
            k: v for k, v in own.items() if k in given or not has_apptainer_override(k, os.environ)
        }
        changes |= paths.variables()
        yield entrance._replace(env=changes, notes=[*entrance.notes, *notes])


def _is_users_choice(name: str) -> bool:
    return (
        name in os.environ
        and is_user_path_variable(name)
        and not has_apptainer_override(name, os.environ)
    )


def _name_the_user(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """Return a command that gives the container's root the user's name and home.

    Rootless Podman and `--fakeroot` make the user root. `whoami`, and programs such as NCCL and ssh
    that ask for the home of their user, would then answer for root. The file that it changes is the
    engine's copy, unless the user has bound one.
    """
    binds = [*argv, *(value for name, value in os.environ.items() if _ENGINES_BINDS.match(name))]
    if os.getuid() == 0 or any("/etc/passwd" in word for word in binds):
        return ""
    try:
        user = pwd.getpwuid(os.getuid())
    except KeyError:
        return ""
    entry = quote(f"{user.pw_name}:x:0:0::{env.get('HOME', user.pw_dir)}:/bin/sh")
    return (
        '[ "$(id -u)" = 0 ] && [ -w /etc/passwd ] && others=$(cat /etc/passwd) &&'
        f""" printf '%s\\n' {entry} "$others" >/etc/passwd"""
    )


def _usable_argv(order: OpenContainer) -> list[str]:
    """What was found on the first node may be on a disk of its own."""
    argv = list(order.argv)
    for path in order.optional_binds:
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            argv = without_bind(argv, path)
    return argv


def _cache_variables(scratch: str, image: str) -> dict[str, str]:
    caches = kernel_cache_folder(scratch, image)
    variables = {k: str(caches / name) for k, name in _CACHES.items() if k not in os.environ}
    for folder in variables.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    clear_dead_locks(caches / _CACHES["TORCH_EXTENSIONS_DIR"])
    return variables


def _usable_tmpdir(tmpdir: str) -> str:
    """Return the same folder, through a link if its own path leaves no room for a socket's name."""
    if len(tmpdir) <= _LONGEST_TMPDIR:
        return tmpdir or "/tmp"
    import hashlib  # Slow to import, and seldom needed.

    # The same on every node, since ranks may tell each other of a shared folder.
    link = (
        make_private_folder("/tmp") / f"tmp-{hashlib.sha256(os.fsencode(tmpdir)).hexdigest()[:12]}"
    )
    with contextlib.suppress(FileExistsError):
        link.symlink_to(Path(tmpdir).absolute())
    return str(link)


def clear_dead_locks(extensions: Path) -> None:
    """torch holds a lock file open while it compiles, and waits for ever on one that was left."""
    for lock in extensions.glob("*/lock"):
        if processes.is_file_unused(lock):
            lock.unlink(missing_ok=True)


def engine_has_image(engine: str, program: str, name: str) -> bool:
    return engine_class(engine)(program).has_image(name)


def load_image_into_engine(
    engine: str, program: str, name: str, unpack: list[str] | None, staged: str | None, scratch: str
) -> None:
    """`staged` is the word of `unpack` that names a copy in the node's cache, if one does."""
    if unpack and staged:
        unpack = [str(local_staged_path(Path(word))) if word == staged else word for word in unpack]
    engine_class(engine)(program).load_image(name, unpack, scratch)


# MERGED ezpz.node.scripts
# The shell scripts that take a rank from its launcher task to its command.
#
# task.sh > rank (redirects, binds) > the entrance > inner (sets the directory and variables)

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


def write_command_script(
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


def write_rank_script(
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
        *_by_rank([f"taskset -pc {format_cpu_ranges(own)} $$ >/dev/null" for own in cpus]),
        *_by_rank([f"export OMP_NUM_THREADS={count}" for count in threads]),
        *enter_container_lines(folder, entrance),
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


def enter_container_lines(folder: Path, entrance: ContainerEntry) -> list[str]:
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


# MERGED ezpz.node.checks
# Looks inside a node's container, to say once, before any rank starts, what all would fail on.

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


def run_in_container(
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
    probe = run_in_container(folder, entrance, _COMMAND, cwd, program, inode, *paths)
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
    from ezpz.cluster.gpus import (
        detect_gpus,
        explain_gpu_mismatch,  # Slow to import, and seldom needed.
    )

    if not (gpus := detect_gpus(os.environ)).count:
        return []
    why = explain_gpu_mismatch(
        *parse_torch_version_file(run_in_container(folder, entrance, _TORCH_VERSION).stdout), gpus
    )
    return [f"The image's torch {why}"] if why else []


def torchs_architectures(
    folder: Path, entrance: ContainerEntry, command: Sequence[str], report: Sequence[Any]
) -> list[str]:
    """Ask the torch of an image that does not list them, if the node's `Gpus` has any to match."""
    from ezpz.cluster.gpus import PRINT_TORCH_ARCHITECTURES, NodeGpus, parse_torch_architectures

    if not NodeGpus(*report).architectures:
        return []
    python = command[0] if re.fullmatch(r"python[\d.]*", Path(command[0]).name) else "python3"
    answer = run_in_container(
        folder, entrance, 'exec "$1" -c "$2"', python, PRINT_TORCH_ARCHITECTURES
    )
    return parse_torch_architectures(answer.stdout)


def parse_torch_version_file(version_file: str) -> tuple[str | None, str | None]:
    """Return the vendor and CUDA version that torch/version.py records."""
    builds = dict(
        re.findall(r"^(cuda|hip|xpu)\b[^=\n]*= ['\"](.+)['\"]", version_file, re.MULTILINE)
    )
    vendor = next(iter(builds), None)
    return "rocm" if vendor == "hip" else vendor, builds.get("cuda")


# MERGED ezpz.node.wall
# Finds the inherited variables that name a path or a program which the container lacks.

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


def find_dangling_variables(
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
    answers = run_in_container(folder, entrance, _LOOK, *words).stdout.split()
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
