"""One container per node, which every rank enters.

Ranks in containers of their own cannot share memory, and each would mount and decompress the
image again. So one idle shell holds a container open, and the ranks join it.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ezpz.errors import ZSTD_REMEDY, EzpzError, is_about_zstd

HOSTS_OWN_VARIABLES = frozenset(
    {"PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONSTARTUP", "PYTHONPYCACHEPREFIX"}
    | {"VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "LD_PRELOAD"}
)
# A scheduler sends these to every process of a job. They are meant for the ranks.
IGNORE_SIGNALS = "trap '' HUP INT QUIT TERM USR1 USR2"
FIRST_SCRIPT = "first"
"""The file in the agent's folder that the container runs before any rank enters."""
NO_START = "the container did not start"

_SHELLS_OWN = frozenset({"PWD", "OLDPWD", "SHLVL", "_", "HOSTNAME"})
_UNMOUNT_SECONDS = 10


class Entrance(NamedTuple):
    """How a rank gets to where its command runs."""

    argv: Sequence[str] = ()
    env: Mapping[str, str | None] = {}
    """What to change once inside. None unsets."""
    is_remote: bool = False
    """Whether the engine starts the command, which then inherits nothing."""
    notes: Sequence[str] = ()


def hold_command(folder: Path) -> str:
    """Return what the idle shell runs."""
    first = f"/bin/sh {quote(str(folder / FIRST_SCRIPT))} </dev/null >/dev/null 2>&1"
    return f"{IGNORE_SIGNALS}; {first}; echo $$; read -r _"


@contextlib.contextmanager
def holding(argv: Sequence[str], env: Mapping[str, str], log: Path, remedy: str) -> Iterator[int]:
    """Run a container whose command ends in `hold_command`, and yield that shell's pid."""
    with log.open("w+b") as complaints:
        try:
            # It ends when its input closes, even if the agent is killed.
            holder = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,
            )
        except OSError as error:
            raise EzpzError(
                f"cannot run {argv[0]} ({error.strerror}); install it on every node"
            ) from None
        assert holder.stdin and holder.stdout
        try:
            pid = next((int(line) for line in holder.stdout if line.strip().isdigit()), None)
            if pid is None:
                complaints.seek(0)
                cause = main_complaint(complaints.read().decode(errors="replace"))
                remedy = ZSTD_REMEDY if is_about_zstd(cause) else remedy
                raise EzpzError(f"{NO_START} ({cause}); {remedy}")
            yield pid
        finally:
            holder.stdin.close()
            try:
                holder.wait(_UNMOUNT_SECONDS)
            except subprocess.TimeoutExpired:
                holder.kill()


def main_complaint(output: str) -> str:
    lines = [" ".join(line.split()) for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if any(word in line for word in ("FATAL", "ERROR", "Error"))]
    return errors[0] if errors else (lines or ["no message"])[-1]


def join_argv(pid: int) -> list[str] | None:
    """Return the words that run a command beside `pid`, or None if that is not allowed."""
    with contextlib.suppress(OSError):
        is_ours = Path(f"/proc/{pid}/ns/user").samefile("/proc/self/ns/user")
        user = [] if is_ours else ["--user", "--preserve-credentials"]
        # nsenter opens the root before it enters, which fuse-overlayfs refuses. Podman's root is
        # that of its namespace, so it needs no `--root`.
        for root, check in ((["--root"], ":"), ([], f"[ / -ef /proc/{pid}/root ]")):
            join = ["nsenter", f"--target={pid}", *user, "--mount", *root]
            tried = subprocess.run([*join, "/bin/sh", "-c", check], stderr=subprocess.DEVNULL)
            if not tried.returncode:
                return join
    return None


def changes_inside(environ: Path) -> dict[str, str | None]:
    """Return what to change in the user's variables, given the file of the holder's.

    Entering skips the engine, so each rank repeats what the image did to the holder. The user's
    value stays, unless the image's is a path: the host's path would mean nothing inside.
    """
    entries = os.fsdecode(environ.read_bytes()).split("\0")
    changes: dict[str, str | None] = dict.fromkeys(HOSTS_OWN_VARIABLES)
    for name, value in (entry.partition("=")[::2] for entry in entries):
        own = None if name in HOSTS_OWN_VARIABLES else os.environ.get(name)
        is_images = own is None or is_forced(name) or (_has_path(value) and name != "HOME")
        if name.isidentifier() and name not in _SHELLS_OWN and value != own and is_images:
            changes[name] = value
    return changes | {"PYTHONNOUSERSITE": "1"}


def is_forced(name: str) -> bool:
    """Whether the user has told Apptainer which value to give it."""
    return any(f"{tool}ENV_{name}" in os.environ for tool in ("APPTAINER", "SINGULARITY"))


def _has_path(value: str) -> bool:
    """A URL, or a time zone such as Etc/UTC, is none."""
    return bool(re.search(r"(^|[:=, ]|-[A-Z])/(?!/)", value))
