"""Gets a command running in a node's container: opens it, checks it, and writes the entry scripts.

A rank passes through `task.sh`, the rank script (`rank`: redirections and CPUs), the engine's entry
command, and the command script (`inner`: directory and variables). Without an image, the entry
command is empty and the rest is the same.
"""

import contextlib
import os
import re
import resource
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from shlex import join, quote
from typing import Any

from ezpz.cluster.cpu_binding import format_cpu_ranges
from ezpz.common.commands import CommandResult, run_command
from ezpz.common.errors import EzpzError
from ezpz.common.processes import without_cpu_binding
from ezpz.control.messages import OpenContainer
from ezpz.engines import engine_class
from ezpz.engines.base import ContainerEntry, has_apptainer_override
from ezpz.node import container_env
from ezpz.node.container_env import Changes, Env, write_shell_script
from ezpz.node.hook import TASK_VARIABLE

ATTACH_FLAG = "--ezpz-attach"
"""Makes the command script run its other arguments, as `ezpz shell --run` wants, and not a rank."""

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
# The image may have a folder of the working directory's name, such as /opt, so the inode tells.
_CHECK_COMMAND = """
[ "$(pwd -P)" = "$1" ] || exit 100
[ "$1" = / ] || case " $(ls -di . || echo "$3 .")" in *" $3 ."*) ;; *) exit 100 ;; esac
case $2 in
  */*) [ -f "$2" ] || exit 101; [ -x "$2" ] || exit 102 ;;
  *) (IFS=:; for dir in $PATH; do [ -x "${dir:-.}/$2" ] && exit; done; exit 1) || exit 101 ;;
esac
shift 3
for path; do [ -e "$path" ] && echo seen || echo hidden; done
"""
_CHECK_WORDS = """
for word; do
  case $word in
    /*) [ -e "$word" ] ;;
    *) command -v "$word" >/dev/null ;;
  esac && echo seen || echo hidden
done
"""
_PRINT_TORCH_VERSION = """
python=$(command -v python3) && top=${python%/bin/*} &&
  for top in "$top" "$top/local"; do cat "$top"/lib/python3*/*-packages/torch/version.py; done
"""
_MAX_ARGUMENTS, _MAX_WORDS = 200, 2000


class CommandNotFound(EzpzError):
    """The program that the ranks are to run does not exist in the image or on the node."""

    exit_status = 127


@contextlib.contextmanager
def open_container(
    request: OpenContainer, folder: Path, ranks: int, given: Env, host_env: Env = os.environ
) -> Iterator[ContainerEntry]:
    """Keep this node's container open for a block, and yield how ranks enter it.

    `given` are the plan's variables, with those of `-x`. The entry's variables include them.
    """
    # A launch without an image starts sooner without these.
    from ezpz.node.binds import find_node_binds, is_data_path_variable
    from ezpz.node.kernel_cache import prepare_compiler_caches
    from ezpz.yeet.destination import lock_staged_image, owned_staged_path

    env = {**host_env, **given}
    warnings: list[str] = []
    # This comes first, since it makes a folder that the container binds.
    caches = prepare_compiler_caches(request.scratch, request.cache_name, host_env)
    engine, name = engine_class(request.engine)(request.program), request.name
    argv, trusted = list(request.argv), dict(host_env)
    for path in request.optional_binds:  # The first node may have had them on a disk of its own.
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            argv = engine.argv_without_bind(argv, path)
    if request.shown is not None:
        argv = engine.argv_with_binds(argv, find_node_binds(env, request.shown, folder, warnings))
        trusted = container_env.site_ca_bundle_env() | trusted
    certificates = container_env.copy_certificates(trusted, folder)

    queries = container_env.ContainerStartup(folder)
    locale = container_env.prepare_locale(env, host_env, queries, warnings)
    zone = container_env.prepare_time_zone(env, host_env, queries)
    terminal = container_env.prepare_terminfo(env, host_env, queries)
    queries.add_command(container_env.command_to_rename_root_user(argv, env, host_env))
    queries.write()

    with contextlib.ExitStack() as stack:
        if not engine.has_store:
            name = str(owned_staged_path(Path(name)))
            stack.enter_context(lock_staged_image(Path(name)))
        with without_cpu_binding():
            entry = stack.enter_context(engine.open_container(argv, name, folder, ranks))
        ours = {
            **certificates,
            **caches,
            "TMPDIR": container_env.short_tmpdir(env.get("TMPDIR", "")),
            # Red Hat's function passes options that other systems' `which` refuses.
            "BASH_FUNC_which%%": None,
            **given,
            **locale(),
            **zone(),
            **terminal(),
        }
        changes = {}
        for key, value in entry.env.items():
            is_users_choice = key in host_env and is_data_path_variable(key)
            if not is_users_choice or has_apptainer_override(key, host_env):
                changes[key] = value
        for key, value in ours.items():
            if key in given or not has_apptainer_override(key, host_env):
                changes[key] = value
        changes |= container_env.merged_search_path_env(given, host_env, queries)
        yield entry._replace(env=changes, notes=[*entry.notes, *warnings])


def engine_has_image(engine: str, program: str, name: str) -> bool:
    """Whether this node's container engine has an image in its own store."""
    return engine_class(engine)(program).has_image(name)


def load_image_into_engine(
    engine: str, program: str, name: str, unpack: list[str] | None, staged: str | None, scratch: str
) -> None:
    """Load an image into this node's Docker, Podman or other container engine.

    `unpack` is the command line that extracts the SIF file, whose path on the node is `staged`.
    """
    from ezpz.yeet.destination import owned_staged_path

    if unpack and staged:
        unpack = [str(owned_staged_path(Path(word))) if word == staged else word for word in unpack]
    engine_class(engine)(program).pull_or_import(name, unpack, scratch)


def write_command_script(
    folder: Path, cwd: str, env: Changes, command: Sequence[str] = (), programs: Path | None = None
) -> None:
    """Write the script that sets the directory and variables in the container, and runs a command.

    `programs` is a folder to put first on the PATH there.
    """
    lines, non_shell = [f"cd {quote(cwd)}"], []
    for name, value in env.items():
        if _SHELL_NAME.fullmatch(name):
            lines.append(f"unset {name}" if value is None else f"export {name}={quote(value)}")
        elif value is not None:
            non_shell.append(f"{name}={value}")
    if programs:
        lines.append(f"PATH={quote(str(programs))}:$PATH")
    lines.append('[ -d "${TMPDIR:-/}" ] || export TMPDIR=/tmp')
    lines.append(f'[ "$1" != {ATTACH_FLAG} ] || {{ shift; unset {TASK_VARIABLE}; exec "$@"; }}')
    prefix = ["env", "--", *non_shell] if non_shell else []
    write_shell_script(folder / "inner", [*lines, f'exec {join(prefix)} {join(command)} "$@"'])


def write_rank_script(
    folder: Path,
    entry: ContainerEntry,
    relay_output: bool,
    cpus: Sequence[Sequence[int]],
    threads: Sequence[int],
    umask: int,
) -> None:
    """Write the script that each rank runs on the host, up to entering the container.

    `cpus` and `threads` have an item for each rank, or are empty.
    """
    here = quote(str(folder))
    lines = []
    if relay_output:
        lines.append(f'exec >{here}/"$LOCAL_RANK".out 2>{here}/"$LOCAL_RANK".err')
    lines += [
        f'echo "rank $LOCAL_RANK $$" 1<>{here}/events',
        '[ "$RANK" = 0 ] || exec </dev/null',
        "unset EZPZ_CONTROL EZPZ_TASK",
        f"export {TASK_VARIABLE}=$LOCAL_RANK",
        f"umask {umask:04o}",  # A task that came through ssh has that of the node's sshd.
    ]
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft != hard:  # RDMA locks its buffers, and Slurm hands on the login node's low soft limit.
        lines.append(_ulimit_line("-l", hard, 1024))
    lines += _case_by_rank([f"taskset -pc {format_cpu_ranges(own)} $$ >/dev/null" for own in cpus])
    lines += _case_by_rank([f"export OMP_NUM_THREADS={count}" for count in threads])
    write_shell_script(folder / "rank", [*lines, *enter_container_lines(folder, entry)])
    write_shell_script(folder / "attach", enter_container_lines(folder, entry, may_have_tty=True))


def enter_container_lines(
    folder: Path, entry: ContainerEntry, may_have_tty: bool = False
) -> list[str]:
    """Return the shell lines that enter the container and run the command script there."""
    here = quote(str(folder))
    if not entry.is_remote:
        return [f'exec {join(entry.argv)} /bin/sh {here}/inner "$@"']
    # The engine starts the command, which inherits nothing. The variables go through a private
    # file, so that no command line shows a secret. The launcher's MPI descriptor cannot follow, so
    # each rank is an MPI world of one.
    arrive = [
        f'echo $$ >{here}/"$1".pid',
        'taskset -pc "$2" $$ >/dev/null 2>&1',
        f'. {here}/"$1".env',
    ]
    for option, (kind, unit) in _LIMITS.items():
        arrive.append(_ulimit_line(option, resource.getrlimit(kind)[0], unit))
    write_shell_script(folder / "arrive", [*arrive, "shift 2", f'exec /bin/sh {here}/inner "$@"'])
    tty = "$ezpz_tty" if may_have_tty else ""
    enter = f"{join(entry.argv[:-1])} {tty} {quote(entry.argv[-1])}"
    return [
        *(["[ -t 0 ] && [ -t 1 ] && ezpz_tty=--tty"] if may_have_tty else []),
        "unset PMI_FD PMI_PORT PMI_RANK PMI_SIZE",
        f'{{ export -p; echo "umask $(umask)"; }} >{here}/$$.env',
        "ezpz_cpus=$(taskset -pc $$ 2>/dev/null)",
        f'exec {enter} /bin/sh {here}/arrive $$ "${{ezpz_cpus##* }}" "$@"',
    ]


def _ulimit_line(option: str, limit: int, unit: int) -> str:
    value = "unlimited" if limit == resource.RLIM_INFINITY else limit // unit
    return f"ulimit -S {option} {value} 2>/dev/null"


def _case_by_rank(commands: Sequence[str]) -> list[str]:
    cases = (f"  {rank}) {command} ;;" for rank, command in enumerate(commands))
    return ["case $LOCAL_RANK in", *cases, "esac"] if commands else []


def run_sh_in_container(
    folder: Path, entry: ContainerEntry, script: str, *words: str
) -> CommandResult:
    """Run a shell script with arguments in the open container, with the ranks' variables."""
    inner = ["/bin/sh", str(folder / "inner"), ATTACH_FLAG]  # Or it would run the ranks' command.
    return run_command([*entry.argv, *inner, "/bin/sh", "-c", script, "sh", *words])


def check_rank_command(
    folder: Path, entry: ContainerEntry, cwd: str, command: Sequence[str], check_paths: bool = True
) -> list[str]:
    """Raise if the ranks' program cannot start, and complain of paths that the container lacks."""
    inode, program = str(Path(cwd).stat().st_ino if Path(cwd).is_dir() else 0), command[0]
    paths = _existing_paths(command[1:]) if entry.argv and check_paths else []
    probe = run_sh_in_container(folder, entry, _CHECK_COMMAND, cwd, program, inode, *paths)
    where = "in the image" if entry.argv else "on this node"
    if probe.returncode == 100:
        remedy = f"add --bind {quote(cwd)}, or " if entry.argv and Path(cwd).is_dir() else ""
        raise EzpzError(
            f"the working directory {cwd} does not exist {where}; "
            f"{remedy}run from a folder that every node shares"
        )
    if probe.returncode == 101:
        remedy = f"try `python3 {program}`" if program.endswith(".py") else "check its name"
        if entry.argv and "/" in program and Path(program).is_file():
            remedy = f"use the image's own, or add {_bind_flag(program)}"
        raise CommandNotFound(f"{program!r} is not a program {where}; {remedy}")
    if probe.returncode == 102:
        raise EzpzError(f"{program} is not executable; `chmod +x` it, or name its interpreter")
    if probe.returncode:
        raise EzpzError(
            f"cannot enter the container ({' '.join(probe.stderr.split())}); "
            "the image needs /bin/sh, and the engine must bind /tmp"
        )
    return [
        f"{path} exists on the node but not in the container; add {_bind_flag(path)}"
        for path, answer in zip(paths, probe.stdout.split(), strict=False)
        if answer == "hidden"
    ]


def _existing_paths(arguments: Sequence[str]) -> list[str]:
    """Return the arguments, and values in `--name=value`, that are paths on this node.

    A match can refuse the launch, so this leaves out the guesses of `paths_in_argument`.
    """
    paths = []
    for word in arguments[:_MAX_ARGUMENTS]:
        for text in (word, word.partition("=")[2]):
            if text not in paths and os.path.exists(text):  # noqa: PTH110 (any text)
                paths.append(text)
    return paths


def _bind_flag(path: str) -> str:
    real = Path(path).resolve()
    return f"--bind {quote(str(real if real.is_dir() else real.parent))}"


def find_dangling_path_vars(
    folder: Path, entry: ContainerEntry, env: Env, settled: Collection[str]
) -> Changes:
    """Find the variables that name a path or program which the container lacks.

    Each comes with what is left of its list of paths, or None. Those in `settled` are skipped.
    """
    names = [name for name in env if name.isidentifier() and name not in settled]
    needs = {name: container_env.paths_needed_by_variable(name, env[name]) for name in names}
    words = sorted({word for own in needs.values() for word in own.values()})[:_MAX_WORDS]
    if not words:
        return {}
    answers = run_sh_in_container(folder, entry, _CHECK_WORDS, *words).stdout.split()
    missing = {word for word, answer in zip(words, answers, strict=False) if answer == "hidden"}
    changes: Changes = {}
    for name, own in needs.items():
        if lost := {item for item, word in own.items() if word in missing}:
            items = [] if env[name] in lost else env[name].split(":")
            left = [item for item in items if item not in lost]
            changes[name] = ":".join(left) if any(left) else None
    return changes


def check_torch_supports_gpus(folder: Path, entry: ContainerEntry, env: Env) -> list[str]:
    """Return a warning if the torch in an image that ezpz did not build cannot use these GPUs."""
    from ezpz.cluster.gpus import detect_gpus, explain_gpu_mismatch  # Slow, and seldom needed.

    gpus = detect_gpus(env)
    if not gpus.count:
        return []
    version_file = run_sh_in_container(folder, entry, _PRINT_TORCH_VERSION).stdout
    why = explain_gpu_mismatch(*parse_torch_version_file(version_file), gpus)
    return [f"The image's torch {why}"] if why else []


def parse_torch_version_file(text: str) -> tuple[str | None, str | None]:
    """Return the GPU vendor and the CUDA version that a torch/version.py records."""
    builds = dict(re.findall(r"^(cuda|hip|xpu)\b[^=\n]*= ['\"](.+)['\"]", text, re.MULTILINE))
    vendor = next(iter(builds), None)
    return "rocm" if vendor == "hip" else vendor, builds.get("cuda")


def query_torch_architectures(
    folder: Path, entry: ContainerEntry, command: Sequence[str], gpu_report: Sequence[Any]
) -> list[str]:
    """Return the GPU architectures that torch is built for, or none if the GPUs' is unknown."""
    from ezpz.cluster.gpus import PRINT_TORCH_ARCHITECTURES, NodeGpus, parse_torch_architectures
    from ezpz.common.arguments import runs_python

    if not NodeGpus(*gpu_report).architectures:
        return []
    words = (command[0] if runs_python(command) else "python3", PRINT_TORCH_ARCHITECTURES)
    answer = run_sh_in_container(folder, entry, 'exec "$1" -c "$2"', *words)
    return parse_torch_architectures(answer.stdout)
