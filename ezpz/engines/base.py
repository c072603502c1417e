"""What ezpz asks of a container engine.

Nodes import this and every `engine.py`, so those import what only builds need when it is called.
"""

import contextlib
import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from ezpz.common.errors import ZSTD_REMEDY, EzpzError, is_zstd_error

if TYPE_CHECKING:
    from ezpz.images.builder import Builder
    from ezpz.images.commands import Progress
    from ezpz.images.store import Image, Store


# MERGED ezpz.engines.spec
# What a node's container needs, in no engine's terms.


class Bind(NamedTuple):
    source: str
    inside: str = ""
    options: str = ""

    @classmethod
    def parse_all(cls, texts: Sequence[str]) -> list["Bind"]:
        """Read the values of `--bind`, each of which may list several with commas."""
        return [cls(*one.split(":", 2)) for text in texts for one in text.split(",") if one]

    def __str__(self) -> str:
        if self.options:
            return f"{self.source}:{self.inside or self.source}:{self.options}"
        return f"{self.source}:{self.inside}" if self.inside else self.source

    def seen_at(self, cwd: str) -> str:
        return os.path.normpath(self.inside or Path(cwd, self.source))

    def mount_flag(self) -> str:
        """Every engine reads this as a row of CSV, so it can hold any path."""
        cells = ["type=bind", f"src={self.source}", f"dst={self.inside or self.source}"]
        if self.options == "ro":
            cells.append("ro=true")
        quoted = (
            '"' + cell.replace('"', '""') + '"' if {'"', ",", "\n"} & {*cell} else cell
            for cell in cells
        )
        return "--mount=" + ",".join(quoted)


def without_bind(argv: Sequence[str], path: str) -> list[str]:
    """Remove `Bind(path)` from any engine's command line."""
    kept: list[str] = []
    for word in argv:
        if word == path and kept[-1:] == ["--bind"]:
            kept.pop()
        elif word != Bind(path).mount_flag():
            kept.append(word)
    return kept


class ContainerSpec(NamedTuple):
    binds: Sequence[Bind] = ()
    usual_folders: Sequence[str] = ()
    """The working directory, home and /tmp, which Apptainer shows by itself."""
    gpu_vendor: str | None = None
    devices: Sequence[str] = ()
    """Patterns. Each node passes what it has of them."""
    flags: Sequence[str] = ()
    home: str | None = None
    hides_home: bool = False


# MERGED ezpz.engines.entrance
# One container per node, which every rank enters.
#
# Ranks in containers of their own cannot share memory, and each would mount and decompress the
# image again. So one idle shell holds a container open, and the ranks join it.

HOST_ONLY_VARIABLES = frozenset(
    {"PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONSTARTUP", "PYTHONPYCACHEPREFIX"}
    | {"VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "LD_PRELOAD"}
)
# A scheduler sends these to every process of a job. They are meant for the ranks.
IGNORE_SIGNALS = "trap '' HUP INT QUIT TERM USR1 USR2"
STARTUP_SCRIPT = "first"
"""The file in the agent's folder that the container runs before any rank enters."""
CONTAINER_START_FAILED = "the container did not start"

_SHELLS_OWN = frozenset({"PWD", "OLDPWD", "SHLVL", "_", "HOSTNAME"})
_UNMOUNT_SECONDS = 10


class ContainerEntry(NamedTuple):
    """How a rank gets to where its command runs."""

    argv: Sequence[str] = ()
    env: Mapping[str, str | None] = {}
    """What to change once inside. None unsets."""
    is_remote: bool = False
    """Whether the engine starts the command, which then inherits nothing."""
    notes: Sequence[str] = ()


def idle_shell_command(folder: Path) -> str:
    """Return what the idle shell runs."""
    first = f"/bin/sh {quote(str(folder / STARTUP_SCRIPT))} </dev/null >/dev/null 2>&1"
    return f"{IGNORE_SIGNALS}; {first}; echo $$; read -r _"


@contextlib.contextmanager
def idle_container(
    argv: Sequence[str], env: Mapping[str, str], log: Path, remedy: str
) -> Iterator[int]:
    """Run a container whose command ends in `idle_shell_command`, and yield that shell's pid."""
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
                cause = main_error_line(complaints.read().decode(errors="replace"))
                remedy = ZSTD_REMEDY if is_zstd_error(cause) else remedy
                raise EzpzError(f"{CONTAINER_START_FAILED} ({cause}); {remedy}")
            yield pid
        finally:
            holder.stdin.close()
            try:
                holder.wait(_UNMOUNT_SECONDS)
            except subprocess.TimeoutExpired:
                holder.kill()


def main_error_line(output: str) -> str:
    lines = [" ".join(line.split()) for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if any(word in line for word in ("FATAL", "ERROR", "Error"))]
    return errors[0] if errors else (lines or ["no message"])[-1]


def nsenter_argv(pid: int) -> list[str] | None:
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


def image_env_changes(environ: Path) -> dict[str, str | None]:
    """Return what to change in the user's variables, given the file of the holder's.

    Entering skips the engine, so each rank repeats what the image did to the holder. The user's
    value stays, unless the image's is a path: the host's path would mean nothing inside.
    """
    entries = os.fsdecode(environ.read_bytes()).split("\0")
    changes: dict[str, str | None] = dict.fromkeys(HOST_ONLY_VARIABLES)
    for name, value in (entry.partition("=")[::2] for entry in entries):
        own = None if name in HOST_ONLY_VARIABLES else os.environ.get(name)
        is_images = (
            own is None or has_apptainer_override(name) or (_has_path(value) and name != "HOME")
        )
        if name.isidentifier() and name not in _SHELLS_OWN and value != own and is_images:
            changes[name] = value
    return changes | {"PYTHONNOUSERSITE": "1"}


def has_apptainer_override(name: str) -> bool:
    """Whether the user has told Apptainer which value to give it."""
    return any(f"{tool}ENV_{name}" in os.environ for tool in ("APPTAINER", "SINGULARITY"))


def _has_path(value: str) -> bool:
    """A URL, or a time zone such as Etc/UTC, is none."""
    return bool(re.search(r"(^|[:=, ]|-[A-Z])/(?!/)", value))


# MERGED ezpz.engines.interface
# What ezpz asks of a container engine.
#
# Nodes import this and every `engine.py`, so those import what only builds need when it is called.


class EngineCheck(NamedTuple):
    """For `ezpz doctor`. One with a remedy is a warning."""

    name: str
    message: str
    remedy: str | None = None


class RegistryTransfer(NamedTuple):
    """What a pull or a push may use."""

    scratch: Path
    env: Mapping[str, str]
    progress: "Progress"


class Engine(ABC):
    name: ClassVar[str]
    """Also its program's, and with underscores its folder's."""
    preference: ClassVar[int]
    """Of those that are installed, the lowest is the default."""
    substitutes: ClassVar[tuple[str, ...]] = ()
    """Engines that serve where this one is asked for and missing."""
    has_store: ClassVar[bool] = False
    """Whether it runs images out of a store of its own, and not a SIF as it is."""
    store_is_shared: ClassVar[bool] = False
    """Whether what one node loads into that store is there for all."""
    needs_user_namespaces: ClassVar[bool] = True
    version_argument: ClassVar[str] = "--version"

    def __init__(self, program: str) -> None:
        self.program = program

    @classmethod
    def inspect(cls, program: str, gpu_vendor: str | None) -> Self:
        """Find out what `argv` needs to know about this machine, or refuse to work on it."""
        return cls(program)

    @abstractmethod
    def argv(self, spec: ContainerSpec) -> list[str]:
        """Return the words before the image's name that start a node's container."""

    def bind_flags(self, bind: Bind) -> list[str]:
        return [bind.mount_flag()]

    def with_binds(self, argv: Sequence[str], binds: Sequence[Bind]) -> list[str]:
        """On a node: add binds to what `argv` returned. They come first, and so cover no other."""
        return [*argv[:2], *(word for bind in binds for word in self.bind_flags(bind)), *argv[2:]]

    @abstractmethod
    def hold(
        self, argv: Sequence[str], image: str, folder: Path, ranks: int
    ) -> AbstractContextManager[ContainerEntry]:
        """On a node: keep the container open, and say how the ranks enter it."""

    def stored_name(self, sha256: str) -> str:
        """With a store: the name that a SIF's files have there."""
        return f"localhost/ezpz-sif:{sha256}"

    def has_image(self, name: str) -> bool:
        """With a store, on a node."""
        raise NotImplementedError

    def load_image(self, name: str, unpack: Sequence[str] | None, scratch: str) -> None:
        """With a store, on a node. `unpack` extracts a SIF into ./root; without it, pull."""
        raise NotImplementedError

    def forget(self, sha256: str, tags: Collection[str]) -> None:
        """Remove its copy of an image that has left ezpz's store, under the names it had."""

    @abstractmethod
    def open_builder(
        self, folder: Path, progress: "Progress", site_flags: Sequence[str] = ()
    ) -> "Builder":
        """`site_flags` are those that the site gives every container."""

    @abstractmethod
    def pull(
        self, store: "Store", source: str, tag: str, transfer: RegistryTransfer
    ) -> "Image": ...

    @abstractmethod
    def push(self, image: "Image", target: str, transfer: RegistryTransfer) -> str:
        """Return a line that says where it went."""

    def bundled(self, tool: str) -> str | None:
        """Return the copy of mksquashfs or unsquashfs that the engine itself would use."""
        return None

    def findings(self) -> Iterator[EngineCheck]:
        return iter(())
