"""What Docker, Podman and podman-hpc share: Docker's command line, and a store of their own.

ezpz keeps every image as a SIF, so each node imports it into the engine's store once.
"""

import contextlib
import glob
import grp
import os
import pwd
import resource
import subprocess
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from ezpz.common.commands import CommandResult, node_module_argv, run_command
from ezpz.common.errors import EzpzError
from ezpz.common.files import file_lock, make_private_folder, work_folder
from ezpz.common.processes import read_procfs_list
from ezpz.engines import base
from ezpz.engines.base import Bind, ContainerEntry, ContainerSpec, Engine, PushPullSettings

if TYPE_CHECKING:
    from ezpz.images.builder import ImageBuilder
    from ezpz.images.steps import BuildProgress
    from ezpz.store import SifImage, Store


_OTHER_GPUS = {
    "rocm": ["--device=/dev/kfd", "--device=/dev/dri"],
    # oneCCL finds the cards by their paths, which --device leaves out.
    "xpu": ["--device=/dev/dri", "--volume=/dev/dri/by-path:/dev/dri/by-path:ro"],
}
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_ANSWER_SECONDS = 20
PASSWD_FILE = "/etc/passwd"
ACCOUNT_FILES = (PASSWD_FILE, "/etc/group")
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


class OciEngine(Engine):
    """A container engine that takes Docker's commands, and keeps images in a store of its own."""

    has_store = True
    nvidia_flag: ClassVar[str]
    can_be_joined: ClassVar[bool] = True
    """Whether ranks may enter with nsenter, and so keep their launcher's descriptors."""
    builds_with_sdk: ClassVar[bool] = False
    """Whether builds drive the engine through Docker's Python SDK, and not its command line."""

    def __init__(self, program: str, limits: Sequence[str] = ()) -> None:
        super().__init__(program)
        self.limits = limits
        """The user's ulimits. The engine's defaults are too low for RDMA, or too high to grant."""
        self.user = "0:0"
        """Whom to be inside, so that new files are the user's. A rootless root is the user."""
        self.ipc_flag = "--ipc=host"

    @classmethod
    def for_this_machine(cls, program: str, gpu_vendor: str | None) -> Self:
        return cls(program, [_limit("memlock", is_raised=True), _limit("nofile"), _limit("nproc")])

    @abstractmethod
    def extra_run_flags(self) -> list[str]:
        """Return the flags of `docker run` or `podman run` that only this engine needs."""

    def argv(self, spec: ContainerSpec) -> list[str]:
        binds = [*map(Bind, spec.usual_folders), *spec.binds]
        if self.user != "0:0":
            binds += [Bind(file, file, "ro") for file in ACCOUNT_FILES]
        by_target = {bind.inside or bind.source: bind for bind in binds}
        gpu_flags = {"cuda": [self.nvidia_flag], **_OTHER_GPUS}
        return [
            *(self.program, "run", "--rm", "--interactive", "--sig-proxy=false"),
            *("--network=host", self.ipc_flag, "--uts=host", "--security-opt=label=disable"),
            *self.extra_run_flags(),
            f"--user={self.user}",
            *(f"--ulimit={limit}" for limit in self.limits),
            *gpu_flags.get(spec.gpu_vendor or "", []),
            # Nodes differ, so each one expands these globs for itself.
            *(f"--device={path}" if "*" in path else f"--device={path}*" for path in spec.devices),
            *spec.flags,
            # Unlike --volume, --mount does not create a missing source.
            *(word for bind in by_target.values() for word in self.bind_flags(bind)),
            "--entrypoint=/bin/sh",
        ]

    @contextlib.contextmanager
    def open_container(
        self, argv: Sequence[str], image: str, folder: Path, ranks: int
    ) -> Iterator[ContainerEntry]:
        program, name, environ = argv[0], f"ezpz-{folder.name}", folder / "environ"
        idle = f'cat /proc/$$/environ >"$0" && {{ {base.keep_alive_script(folder)}; }}'
        flags = add_user_to_passwd_binds(expand_device_globs(argv[2:]), folder)
        whole = [*argv[:2], f"--name={name}", *flags, image, "-c", _ENTER, idle, str(environ)]
        remedy = f"check that `{self.name} run` works on the node, and that the image has /bin/sh"
        try:
            with base.keep_container_alive(
                whole, self._client_env(), folder / "log", remedy
            ) as pid:
                env = base.env_set_by_image(environ, self.env)
                # On a laptop the engine may run in a virtual machine, whose pids mean nothing here.
                is_here = str(environ) in read_procfs_list(pid, "cmdline")
                join = base.nsenter_argv(pid) if self.can_be_joined and is_here else None
                if join:
                    yield ContainerEntry(join, env, notes=_make_read_only(pid, join))
                else:
                    enter = ["env", "-u", "PMI_FD", program, "exec", "--interactive", name]
                    notes = [] if "--read-only" in argv else [_WRITABLE.format("nsenter failed")]
                    yield ContainerEntry(enter, env, is_remote=True, notes=notes)
        finally:
            # The engine's client removes the container too, unless it was killed.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                remove = [program, "rm", "--force", name]
                run_command(remove, env=self._client_env(), timeout=_REMOVE_SECONDS)

    def _client_env(self) -> dict[str, str]:
        # podman-hpc would pass on the descriptor, which its process does not have.
        env = {name: value for name, value in self.env.items() if name != "PMI_FD"}
        if not os.path.isdir(env.get("TMPDIR", "/")):  # noqa: PTH112 (the login node's, perhaps)
            del env["TMPDIR"]
        return env

    def _run(self, argv: Sequence[str], cwd: Path | None = None) -> CommandResult:
        """Run one step of loading an image, and raise if it fails."""
        result = run_command(argv, cwd=cwd, env=self._client_env(), umask=0o022)
        if result.returncode:
            raise EzpzError(
                f"`{Path(argv[0]).name} {argv[1]}` failed ({base.main_error_line(result.stderr)}); "
                "check the image's name, the route to its registry, "
                "and the free space of the engine's store"
            )
        return result

    def has_image(self, name: str) -> bool:
        return self._is_in_own_store(name)

    def _is_in_own_store(self, name: str) -> bool:
        inspect = [self.program, "image", "inspect", "--", name]
        return not run_command(inspect, env=self._client_env()).returncode

    def pull_or_import(self, name: str, unpack: Sequence[str] | None, scratch: str) -> None:
        with file_lock(make_private_folder("/tmp") / "import.lock"):
            if not self._is_in_own_store(name):
                if unpack:
                    self._import_sif(name, unpack, scratch)
                else:
                    self._run([self.program, "pull", "--", name])
            self.share_image_with_nodes(name)

    def _import_sif(self, name: str, unpack: Sequence[str], scratch: str) -> None:
        with work_folder("imports", parent=scratch) as folder:
            self._run(unpack, cwd=folder)
            tar = ["tar", "-c", "--numeric-owner", "--owner=0", "--group=0", "-f", "root.tar"]
            self._run([*tar, "-C", "root", "."], cwd=folder)
            self._run([self.program, "import", str(folder / "root.tar"), name])

    def share_image_with_nodes(self, name: str) -> None:
        """Make a loaded image visible on all nodes, if the engine can, as podman-hpc does."""

    def remove_imported_image(self, sha256: str, tags: Collection[str]) -> None:
        # Podman lists a name that has no registry under localhost/.
        names = {f"{host}{tag.lower()}" for tag in tags for host in ("", "localhost/")}
        stored = self.local_image_name(sha256)
        inspect = [self.program, "image", "inspect", "--format={{range .RepoTags}}{{.}} {{end}}"]
        with contextlib.suppress(subprocess.TimeoutExpired):
            found = run_command([*inspect, stored], timeout=_ANSWER_SECONDS).stdout.split()
            if ours := {stored, *names} & {*found}:
                run_command([self.program, "rmi", *ours])

    def open_builder(
        self, folder: Path, progress: "BuildProgress", site_flags: Sequence[str] = ()
    ) -> "ImageBuilder":
        """Return an image builder. It ignores `site_flags`, whose effects a commit would keep."""
        from ezpz.engines.oci_build import CommitBuilder

        return CommitBuilder(folder, self, progress)

    def pull(self, store: "Store", source: str, tag: str, transfer: PushPullSettings) -> "SifImage":
        from ezpz.engines import oci_build

        return oci_build.pull_docker_as_sif(store, self, source, tag, transfer)

    def push(self, image: "SifImage", target: str, transfer: PushPullSettings) -> str:
        from ezpz.engines import oci_build

        return f"Pushed {oci_build.push_as_docker_image(self, image, target, transfer)}"


def _limit(name: str, is_raised: bool = False) -> str:
    soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if name == "nproc" and _PID_MAX.exists():  # Podman lowers its own limit to this.
        most = int(_PID_MAX.read_text())
        soft, hard = (limit if 0 <= limit < most else most for limit in (soft, hard))
    return f"{name}={hard if is_raised else soft}:{hard}"


def add_user_to_passwd_binds(argv: Sequence[str], folder: Path) -> list[str]:
    """Return a container's flags with /etc/passwd and /etc/group made to list the user.

    Where the host's files lack the user, as under LDAP, completed copies in `folder` are bound.
    """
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


def _is_device(path: Path) -> bool:
    """Whether a path is a device, or a folder of them. udev's folders of links do not count."""
    files = list(path.iterdir()) if path.is_dir() else [path]
    return any(file.is_char_device() and not file.is_symlink() for file in files)


def expand_device_globs(argv: Sequence[str]) -> list[str]:
    """Replace each `--device` flag that has a glob with flags for this node's matching devices."""
    expanded = []
    for word in argv:
        if word.startswith("--device=/") and "*" in word:
            files = sorted(glob.glob(word.removeprefix("--device=")))  # noqa: PTH207
            expanded += [f"--device={file}" for file in files if _is_device(Path(file))]
        else:
            expanded.append(word)
    return expanded


def _make_read_only(pid: int, join: Sequence[str]) -> list[str]:
    """Remount the container's root, where a result would vanish with it. Return any warning.

    Podman's own `--read-only` is no use: a site's hooks, and `STARTUP_SCRIPT`, write there first.
    """
    as_its_owner = [word for word in join if word not in ("--mount", "--root")]
    remount = [*node_module_argv("ezpz.engines.remount_read_only"), str(pid)]
    result = run_command([*as_its_owner, *remount])
    return [_WRITABLE.format(base.main_error_line(result.stderr))] if result.returncode else []
