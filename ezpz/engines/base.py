"""The interface of a container engine, and what all engines share.

Each node runs one container, which all of its ranks enter. Ranks in containers of their own could
not share memory, and each would mount and decompress the image again. So an idle shell keeps the
container open, and the ranks join its namespaces with nsenter.

Compute nodes import this file and each engine's, so what only builds need is imported on use.
"""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from shlex import quote
from subprocess import PIPE, Popen, TimeoutExpired
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from ezpz.common.commands import run_command
from ezpz.common.errors import ZSTD_REMEDY, EzpzError, is_zstd_error

if TYPE_CHECKING:
    from ezpz.images.builder import ImageBuilder
    from ezpz.images.steps import BuildProgress
    from ezpz.store import SifImage, Store


class Bind(NamedTuple):
    """A bind mount: a host path, where it appears in the container, and options such as ro."""

    source: str
    inside: str = ""
    options: str = ""

    @classmethod
    def parse_all(cls, texts: Sequence[str]) -> list["Bind"]:
        """Parse the values of `--bind`, each of which may list several binds with commas."""
        return [cls(*one.split(":", 2)) for text in texts for one in text.split(",") if one]

    def __str__(self) -> str:
        if self.options:
            return f"{self.source}:{self.inside or self.source}:{self.options}"
        return f"{self.source}:{self.inside}" if self.inside else self.source

    def container_path(self, cwd: str) -> str:
        """Return the absolute path at which the bind appears in the container."""
        return os.path.normpath(self.inside or Path(cwd, self.source))

    def mount_flag(self) -> str:
        """Return the bind as a `--mount` flag, whose CSV syntax can hold any path."""
        cells = ["type=bind", f"src={self.source}", f"dst={self.inside or self.source}"]
        if self.options == "ro":
            cells.append("ro=true")
        quoted = (
            '"' + cell.replace('"', '""') + '"' if {'"', ",", "\n"} & {*cell} else cell
            for cell in cells
        )
        return "--mount=" + ",".join(quoted)


class ContainerSpec(NamedTuple):
    """What a node's container must have, such as binds and GPUs, whichever engine starts it."""

    binds: Sequence[Bind] = ()
    usual_folders: Sequence[str] = ()
    """The working directory, home and /tmp, which Apptainer shows by itself."""
    gpu_vendor: str | None = None
    devices: Sequence[str] = ()
    """Glob patterns of device files. Each node passes those that it has."""
    flags: Sequence[str] = ()
    home: str | None = None
    hides_home: bool = False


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
    """The command prefix, such as nsenter, and variables that run a rank in a live container."""

    argv: Sequence[str] = ()
    env: Mapping[str, str | None] = {}
    """The variables to change once inside. None unsets one."""
    is_remote: bool = False
    """Whether the engine starts the command, which then inherits nothing."""
    notes: Sequence[str] = ()


def keep_alive_script(folder: Path) -> str:
    """Return a shell script that keeps a container alive: it prints its pid and waits on stdin."""
    first = f"/bin/sh {quote(str(folder / STARTUP_SCRIPT))} </dev/null >/dev/null 2>&1"
    return f"{IGNORE_SIGNALS}; {first}; echo $$; read -r _"


@contextlib.contextmanager
def keep_container_alive(
    argv: Sequence[str], env: Mapping[str, str], log: Path, remedy: str
) -> Iterator[int]:
    """Keep a container running for a `with` block, and yield the pid that its shell prints."""
    with log.open("w+b") as complaints:
        try:
            # The shell ends when its input closes, even if the agent is killed.
            holder = Popen(
                argv, env=env, stdin=PIPE, stdout=PIPE, stderr=complaints, start_new_session=True
            )
        except OSError as error:
            cause = f"cannot run {argv[0]} ({error.strerror})"
            raise EzpzError(f"{cause}; install it on every node") from None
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
            except TimeoutExpired:
                holder.kill()


def main_error_line(output: str) -> str:
    """Return the line of an engine's error output that best explains a failure."""
    lines = [" ".join(line.split()) for line in output.splitlines() if line.strip()]
    errors = (line for line in lines if re.search("FATAL|ERROR|Error", line))
    return next(errors, lines[-1] if lines else "no message")


def nsenter_argv(pid: int) -> list[str] | None:
    """Return the nsenter command that joins the container of `pid`, or None if that is refused."""
    with contextlib.suppress(OSError):
        is_ours = Path(f"/proc/{pid}/ns/user").samefile("/proc/self/ns/user")
        user = [] if is_ours else ["--user", "--preserve-credentials"]
        # nsenter opens the root before it enters, which fuse-overlayfs refuses. Podman's root is
        # that of its namespace, so it needs no `--root`.
        for root, check in ((["--root"], ":"), ([], f"[ / -ef /proc/{pid}/root ]")):
            join = ["nsenter", f"--target={pid}", *user, "--mount", *root]
            if not run_command([*join, "/bin/sh", "-c", check]).returncode:
                return join
    return None


def env_set_by_image(environ: Path, env: Mapping[str, str]) -> dict[str, str | None]:
    """Return the environment variables that a rank must set or unset on entering a container.

    nsenter skips the engine, so the image's variables are read from the file `environ`, which has
    the environment of the container's first shell. The user's value in `env` stays, unless the
    image's is a path: the host's path would mean nothing inside.
    """
    entries = os.fsdecode(environ.read_bytes()).split("\0")
    changes: dict[str, str | None] = dict.fromkeys(HOST_ONLY_VARIABLES)
    for name, value in (entry.partition("=")[::2] for entry in entries):
        own = None if name in HOST_ONLY_VARIABLES else env.get(name)
        # A URL, or a time zone such as Etc/UTC, is no path.
        has_path = name != "HOME" and re.search(r"(^|[:=, ]|-[A-Z])/(?!/)", value)
        is_images = own is None or has_path or has_apptainer_override(name, env)
        if name.isidentifier() and name not in _SHELLS_OWN and value != own and is_images:
            changes[name] = value
    return changes | {"PYTHONNOUSERSITE": "1"}


def has_apptainer_override(name: str, env: Mapping[str, str]) -> bool:
    """Whether the user sets a variable inside the container through `APPTAINERENV_NAME`."""
    return any(f"{tool}ENV_{name}" in env for tool in ("APPTAINER", "SINGULARITY"))


class EngineCheck(NamedTuple):
    """One result that an engine adds to `ezpz doctor`. With a remedy, it is a warning."""

    name: str
    message: str
    remedy: str | None = None


class PushPullSettings(NamedTuple):
    """The scratch folder, variables and progress display for pulling or pushing an image."""

    scratch: Path
    env: Mapping[str, str]
    progress: "BuildProgress"


class Engine(ABC):
    """A container engine, such as Apptainer or Docker, that ezpz can launch and build with."""

    name: ClassVar[str]
    """The name for `--engine`, which is also that of the engine's program."""
    substitutes: ClassVar[tuple[str, ...]] = ()
    """Engines that serve where this one is asked for and missing."""
    has_store: ClassVar[bool] = False
    """Whether the engine runs images out of a store of its own, and not straight from a SIF."""
    store_is_shared: ClassVar[bool] = False
    """Whether what one node loads into that store is there for all."""
    needs_user_namespaces: ClassVar[bool] = True
    version_argument: ClassVar[str] = "--version"

    def __init__(self, program: str, env: Mapping[str, str] = os.environ) -> None:
        self.program, self.env = program, env

    @classmethod
    def for_this_machine(cls, program: str, gpu_vendor: str | None) -> Self:
        """Return the engine, set up for this machine, or raise if it cannot work here."""
        return cls(program)

    @abstractmethod
    def argv(self, spec: ContainerSpec) -> list[str]:
        """Return the command that starts a node's container, up to the image's name."""

    def bind_flags(self, bind: Bind) -> list[str]:
        """Return the flags that add one bind mount. `argv` must spell its binds with these."""
        return [bind.mount_flag()]

    def argv_with_binds(self, argv: Sequence[str], binds: Sequence[Bind]) -> list[str]:
        """Add bind mounts to `argv`, which must start with `PROGRAM SUBCOMMAND`, as `docker run`.

        They go right after those two words, so that they cover no other bind.
        """
        return [*argv[:2], *(word for bind in binds for word in self.bind_flags(bind)), *argv[2:]]

    def argv_without_bind(self, argv: Sequence[str], path: str) -> list[str]:
        """Return a container's command line without the flags that bind-mount `path`."""
        flags = self.bind_flags(Bind(path))
        kept: list[str] = []
        for word in argv:
            kept.append(word)
            if kept[-len(flags) :] == flags:
                del kept[-len(flags) :]
        return kept

    @abstractmethod
    def open_container(
        self, argv: Sequence[str], image: str, folder: Path, ranks: int
    ) -> AbstractContextManager[ContainerEntry]:
        """Keep a node's container open for the length of a block, and yield how ranks enter it.

        It must run `keep_alive_script`. A node's engine is made without `for_this_machine`.
        """

    def local_image_name(self, sha256: str) -> str:
        """Return the name under which Docker or Podman keeps the SIF image with this digest."""
        return f"localhost/ezpz-sif:{sha256}"

    def has_image(self, name: str) -> bool:
        """Whether this node's Docker or Podman storage has an image. Only for `has_store`."""
        raise NotImplementedError

    def pull_or_import(self, name: str, unpack: Sequence[str] | None, scratch: str) -> None:
        """Put an image into this node's Docker or Podman storage. Only for `has_store`.

        `unpack` is the command that extracts a SIF into ./root. Without it, the image is pulled.
        """
        raise NotImplementedError

    def remove_imported_image(self, sha256: str, tags: Collection[str]) -> None:
        """Remove Docker's or Podman's copy of an image that was deleted from ezpz's image store."""

    def open_builder(
        self, folder: Path, progress: "BuildProgress", site_flags: Sequence[str] = ()
    ) -> "ImageBuilder":
        """Return an image builder. `site_flags` are the cluster's flags for every container."""
        raise self._unsupported("build")

    def pull(self, store: "Store", source: str, tag: str, transfer: PushPullSettings) -> "SifImage":
        """Pull an image from a registry into ezpz's image store, under a tag."""
        raise self._unsupported("pull")

    def push(self, image: "SifImage", target: str, transfer: PushPullSettings) -> str:
        """Push an image to a registry, and return a line that says where it went."""
        raise self._unsupported("push")

    def _unsupported(self, verb: str) -> EzpzError:
        return EzpzError(f"{self.name} cannot {verb} images; choose another with --engine")

    def find_squashfs_tool(self, tool: str) -> str | None:
        """Return the path of the mksquashfs or unsquashfs that the engine itself would use."""
        return None

    def doctor_checks(self) -> Iterator[EngineCheck]:
        """Yield the engine's own checks of this machine, for `ezpz doctor`."""
        return iter(())
