"""Opens a node's container with whichever engine, and sets the variables that it needs."""

import contextlib
import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote

from ezpz.common import processes
from ezpz.common.files import make_private_folder
from ezpz.control.messages import HoldContainer
from ezpz.engines import engine_class
from ezpz.engines.base import ContainerEntry, has_apptainer_override, without_bind
from ezpz.node import certificates, cores
from ezpz.node.job_paths import find_node_binds
from ezpz.node.kernels import cache_folder
from ezpz.node.path_variables import is_users_place
from ezpz.node.search_paths import SearchPaths
from ezpz.node.survey import Survey
from ezpz.node.system_data import Locale, Terminal, TimeZone
from ezpz.yeet.destination import local_staged_path, lock_staged_image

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
_NETWORK_FILE_SYSTEMS = ("lustre", "nfs", "gpfs", "dvs", "beegfs", "ceph", "cifs", "panfs", "weka")
# A socket's path may have 107 bytes, and multiprocessing adds up to 40.
_LONGEST_TMPDIR = 64


@contextlib.contextmanager
def open_container(
    order: HoldContainer, folder: Path, ranks: int, given: Mapping[str, str]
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
        trusted = certificates.sites_bundle() | trusted
    authorities = certificates.copy_certificates(trusted, folder)

    survey = Survey(folder)
    paths = SearchPaths(given, survey)
    locale, zone = Locale(env, folder, survey), TimeZone(env, folder, survey)
    terminal = Terminal(env, folder, survey)
    survey.run(_name_the_user(argv, env))
    survey.write()

    with contextlib.ExitStack() as stack:
        if not engine.has_store:
            name = str(local_staged_path(Path(name)))
            stack.enter_context(lock_staged_image(Path(name)))
        with cores.on_all_cores():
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
        name in os.environ and is_users_place(name) and not has_apptainer_override(name, os.environ)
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


def _usable_argv(order: HoldContainer) -> list[str]:
    """What was found on the first node may be on a disk of its own."""
    argv = list(order.argv)
    for path in order.optional_binds:
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            argv = without_bind(argv, path)
    return argv


def _cache_variables(scratch: str, image: str) -> dict[str, str]:
    caches = cache_folder(scratch, image)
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


def is_on_network(path: str, mounts: Path = Path("/proc/self/mounts")) -> bool:
    if not mounts.exists():
        return False
    real = Path(path).resolve()
    rows = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
    above = [(len(row[1]), n, row[2]) for n, row in enumerate(rows) if real.is_relative_to(row[1])]
    return bool(above) and max(above)[2].removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS)


def has_image(engine: str, program: str, name: str) -> bool:
    return engine_class(engine)(program).has_image(name)


def load_image(
    engine: str, program: str, name: str, unpack: list[str] | None, staged: str | None, scratch: str
) -> None:
    """`staged` is the word of `unpack` that names a copy in the node's cache, if one does."""
    if unpack and staged:
        unpack = [str(local_staged_path(Path(word))) if word == staged else word for word in unpack]
    engine_class(engine)(program).load_image(name, unpack, scratch)
