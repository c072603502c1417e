"""Gets an image into a Docker or Podman store: from a registry, or out of a SIF."""

import contextlib
import fcntl
import glob
import grp
import os
import pwd
import resource
import subprocess
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from ezpz.common.commands import node_module_argv
from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder, work_folder
from ezpz.engines.base import (
    Bind,
    ContainerEntry,
    ContainerSpec,
    Engine,
    RegistryTransfer,
    idle_container,
    idle_shell_command,
    image_env_changes,
    main_error_line,
    nsenter_argv,
)

if TYPE_CHECKING:
    from ezpz.engines.oci_clients import OciClient
    from ezpz.images.builder import Builder
    from ezpz.images.commands import Commands, Progress
    from ezpz.images.store import Image, Store


# MERGED ezpz.engines.oci.base
# An engine that takes Docker's commands, and keeps images in a store of its own.

_OTHER_GPUS = {
    "rocm": ["--device=/dev/kfd", "--device=/dev/dri"],
    # oneCCL finds the cards by their paths, which --device leaves out.
    "xpu": ["--device=/dev/dri", "--volume=/dev/dri/by-path:/dev/dri/by-path:ro"],
}
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_ANSWER_SECONDS = 20


class OciEngine(Engine):
    has_store = True
    nvidia_flag: ClassVar[str]
    can_be_joined: ClassVar[bool] = True
    """Whether ranks may enter with nsenter, and so keep their launcher's descriptors."""

    def __init__(self, program: str, limits: Sequence[str] = ()) -> None:
        super().__init__(program)
        self.limits = limits
        """The user's own. An engine's defaults are too low for RDMA, or more than it may grant."""
        self.user = "0:0"
        """Whom to be inside, so that new files are the user's. A rootless root is the user."""
        self.ipc_flag = "--ipc=host"

    @classmethod
    def inspect(cls, program: str, gpu_vendor: str | None) -> Self:
        return cls(program, [_limit("memlock", is_raised=True), _limit("nofile"), _limit("nproc")])

    @abstractmethod
    def own_flags(self) -> list[str]: ...

    @abstractmethod
    def connect(self, commands: "Commands") -> "OciClient": ...

    def argv(self, spec: ContainerSpec) -> list[str]:
        """It starts /bin/sh in a container which ends with its input."""
        binds = [*map(Bind, spec.usual_folders), *spec.binds]
        if self.user != "0:0":
            binds += [Bind(file, file, "ro") for file in ACCOUNT_FILES]
        by_target = {bind.inside or bind.source: bind for bind in binds}
        gpu_flags = {"cuda": [self.nvidia_flag], **_OTHER_GPUS}
        return [
            *(self.program, "run", "--rm", "--interactive", "--sig-proxy=false"),
            *("--network=host", self.ipc_flag, "--uts=host", "--security-opt=label=disable"),
            *self.own_flags(),
            f"--user={self.user}",
            *(f"--ulimit={limit}" for limit in self.limits),
            *gpu_flags.get(spec.gpu_vendor or "", []),
            *map(device_pattern, spec.devices),
            *spec.flags,
            # Unlike --volume, --mount does not create a missing source.
            *(bind.mount_flag() for bind in by_target.values()),
            "--entrypoint=/bin/sh",
        ]

    def hold(
        self, argv: Sequence[str], image: str, folder: Path, ranks: int
    ) -> AbstractContextManager[ContainerEntry]:
        return hold(self.name, [*argv, image], folder, self.can_be_joined)

    def has_image(self, name: str) -> bool:
        return self._is_in_own_store(name)

    def _is_in_own_store(self, name: str) -> bool:
        inspect = [self.program, "image", "inspect", "--", name]
        return not subprocess.run(inspect, env=client_env(), capture_output=True).returncode

    def load_image(self, name: str, unpack: Sequence[str] | None, scratch: str) -> None:
        with one_at_a_time():
            if not self._is_in_own_store(name):
                if unpack:
                    import_sif(self.program, name, unpack, scratch)
                else:
                    run_client([self.program, "pull", "--", name])
            self.share(name)

    def share(self, name: str) -> None:
        """Make an image that was imported, pulled or built here visible wherever the store is."""

    def forget(self, sha256: str, tags: Collection[str]) -> None:
        # Podman lists a name that has no registry under localhost/.
        names = {f"{host}{tag.lower()}" for tag in tags for host in ("", "localhost/")}
        names.add(stored := self.stored_name(sha256))
        ask = [
            self.program,
            "image",
            "inspect",
            "--format={{range .RepoTags}}{{.}} {{end}}",
            stored,
        ]
        with contextlib.suppress(subprocess.TimeoutExpired):
            found = subprocess.run(ask, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
            if ours := names & {*found.stdout.split()}:
                subprocess.run([self.program, "rmi", *ours], capture_output=True)

    def open_builder(
        self, folder: Path, progress: "Progress", site_flags: Sequence[str] = ()
    ) -> "Builder":
        """The site's flags are left out: a committed container would keep what they set."""
        from ezpz.engines.oci_build import CommitBuilder

        return CommitBuilder(folder, self, progress)

    def pull(self, store: "Store", source: str, tag: str, transfer: RegistryTransfer) -> "Image":
        from ezpz.engines import oci_build

        return oci_build.pull_image(store, self, source, tag, transfer.scratch, transfer.progress)

    def push(self, image: "Image", target: str, transfer: RegistryTransfer) -> str:
        from ezpz.engines import oci_build

        return f"Pushed {oci_build.push_image(self, image, target, transfer.scratch, transfer.progress)}"


def _limit(name: str, is_raised: bool = False) -> str:
    soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if name == "nproc" and _PID_MAX.exists():  # Podman lowers its own limit to this.
        most = int(_PID_MAX.read_text())
        soft, hard = (limit if 0 <= limit < most else most for limit in (soft, hard))
    return f"{name}={hard if is_raised else soft}:{hard}"


# MERGED ezpz.engines.oci.accounts
# Gives names to the user and their groups, in a container that has the host's lists of them.

PASSWD_FILE = "/etc/passwd"
ACCOUNT_FILES = (PASSWD_FILE, "/etc/group")


def with_user_accounts(argv: Sequence[str], folder: Path) -> list[str]:
    """On a node: where the host's files lack the user, as under LDAP, bind copies that do not."""
    words = list(argv)
    for file, entries in zip(ACCOUNT_FILES, (_user_entries(), _group_entries()), strict=True):
        if (flag := Bind(file, file, "ro").mount_flag()) not in words:
            continue
        lines = os.fsdecode(Path(file).read_bytes()).splitlines()
        known = {line.partition(":")[0] for line in lines}
        missing = [entry for entry in entries if entry.partition(":")[0] not in known]
        is_root_inside = file == PASSWD_FILE and os.getuid() and "--user=0:0" in words
        first = list(_user_entries(as_root=True)) if is_root_inside else []
        if first or missing:
            copy = folder / Path(file).name
            copy.write_bytes(os.fsencode("\n".join([*first, *lines, *missing, ""])))
            words[words.index(flag)] = Bind(str(copy), file, "ro").mount_flag()
    return words


def _user_entries(as_root: bool = False) -> Iterator[str]:
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.getuid())
        ids = "0:0" if as_root else f"{user.pw_uid}:{user.pw_gid}"
        yield f"{user.pw_name}:x:{ids}::{user.pw_dir}:/bin/sh"


def _group_entries() -> Iterator[str]:
    for number in sorted({os.getgid(), *os.getgroups()}):
        with contextlib.suppress(KeyError):
            yield f"{grp.getgrgid(number).gr_name}:x:{number}:"


# MERGED ezpz.engines.oci.holding
# Holds a Docker or Podman container open.

# An image that came from a SIF sets its variables in scripts.
_ENTER = """
[ -x /.singularity.d/actions/exec ] && exec /.singularity.d/actions/exec /bin/sh -c "$0" "$1"
exec /bin/sh -c "$0" "$1"
"""
_REMOVE_SECONDS = 30
_WRITABLE = (
    "The image could not be made read-only ({}), so what the ranks write outside the bound folders "
    "ends with the job. Give each folder of results to --bind."
)


def container_name(folder: Path) -> str:
    return f"ezpz-{folder.name}"


def client_env() -> dict[str, str]:
    # podman-hpc would pass on the descriptor, which its process does not have.
    env = {name: value for name, value in os.environ.items() if name != "PMI_FD"}
    if not os.path.isdir(env.get("TMPDIR", "/")):  # noqa: PTH112 (the login node's, perhaps)
        del env["TMPDIR"]
    return env


def device_pattern(device: str) -> str:
    """Return a flag that `hold` expands on each node, since nodes differ, and login nodes more."""
    return f"--device={device}" if "*" in device else f"--device={device}*"


def _is_device(path: Path) -> bool:
    """A folder of them counts. One of links to them, as udev makes, does not."""
    files = list(path.iterdir()) if path.is_dir() else [path]
    return any(file.is_char_device() and not file.is_symlink() for file in files)


def expand_devices(argv: Sequence[str]) -> list[str]:
    expanded = []
    for word in argv:
        if word.startswith("--device=/") and "*" in word:
            files = sorted(glob.glob(word.removeprefix("--device=")))  # noqa: PTH207
            expanded += [f"--device={file}" for file in files if _is_device(Path(file))]
        else:
            expanded.append(word)
    return expanded


@contextlib.contextmanager
def hold(
    engine: str, argv: Sequence[str], folder: Path, can_be_joined: bool
) -> Iterator[ContainerEntry]:
    program, name, environ = argv[0], container_name(folder), folder / "environ"
    idle = f'cat /proc/$$/environ >"$0" && {{ {idle_shell_command(folder)}; }}'
    command = ["-c", _ENTER, idle, str(environ)]
    remedy = f"check that `{engine} run` works on the node, and that the image has /bin/sh"
    flags = with_user_accounts(expand_devices(argv[2:]), folder)
    whole = [*argv[:2], f"--name={name}", *flags, *command]
    try:
        with idle_container(whole, client_env(), folder / "log", remedy) as pid:
            env = image_env_changes(environ)
            if can_be_joined and _is_on_this_kernel(pid, environ) and (join := nsenter_argv(pid)):
                yield ContainerEntry(join, env, notes=_make_read_only(pid, join))
            else:
                enter = ["env", "-u", "PMI_FD", program, "exec", "--interactive", name]
                notes = [] if "--read-only" in argv else [_WRITABLE.format("nsenter failed")]
                yield ContainerEntry(enter, env, is_remote=True, notes=notes)
    finally:
        remove_container(program, folder)


def _make_read_only(pid: int, join: Sequence[str]) -> list[str]:
    """Remount the container's root, where a result would vanish with it. Return any warning.

    Podman's own `--read-only` is no use: a site's hooks, and `FIRST_SCRIPT`, write there first.
    """
    as_its_owner = [word for word in join if word not in ("--mount", "--root")]
    remount = [*node_module_argv("ezpz.engines.remount_read_only"), str(pid)]
    result = subprocess.run([*as_its_owner, *remount], capture_output=True, errors="replace")
    return [_WRITABLE.format(main_error_line(result.stderr))] if result.returncode else []


def _is_on_this_kernel(pid: int, environ: Path) -> bool:
    """On a laptop, the engine may be in a virtual machine, whose pids are not ours."""
    try:
        return os.fsencode(environ) in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def remove_container(program: str, folder: Path) -> None:
    """For when the engine's client, which would have done it, was killed."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [program, "rm", "--force", container_name(folder)],
            env=client_env(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_REMOVE_SECONDS,
        )


# MERGED ezpz.engines.oci.loading
# Gets an image into a Docker or Podman store: from a registry, or out of a SIF.


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    with (make_private_folder("/tmp") / "import.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def import_sif(program: str, name: str, unpack: Sequence[str], scratch: str) -> None:
    with work_folder("imports", parent=scratch) as folder:
        run_client(unpack, cwd=folder)
        tar = ["tar", "-c", "--numeric-owner", "--owner=0", "--group=0", "-f", "root.tar"]
        run_client([*tar, "-C", "root", "."], cwd=folder)
        run_client([program, "import", str(folder / "root.tar"), name])


def run_client(argv: Sequence[str], cwd: Path | None = None) -> "subprocess.CompletedProcess[str]":
    result = subprocess.run(
        argv,
        cwd=cwd,
        env=client_env(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        umask=0o022,
    )
    if result.returncode:
        raise EzpzError(
            f"`{Path(argv[0]).name} {argv[1]}` failed ({main_error_line(result.stderr)}); check the "
            "image's name, the route to its registry, and the free space of the engine's store"
        )
    return result
