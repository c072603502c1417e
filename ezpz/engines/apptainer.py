"""The Apptainer engine and its sibling SingularityCE, which run a SIF file as it is."""

import contextlib
import functools
import os
import re
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, ClassVar

from ezpz.common import processes
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.engines import base
from ezpz.engines.base import Bind, ContainerEntry, ContainerSpec, Engine, PushPullSettings

if TYPE_CHECKING:
    from ezpz.images.builder import ImageBuilder
    from ezpz.images.steps import BuildProgress
    from ezpz.store import SifImage, Store


# Intel GPUs need only /dev/dri, which Apptainer leaves visible.
_GPU_FLAGS = {"cuda": ["--nv"], "rocm": ["--rocm"]}
_BIND_SYNTAX = frozenset(',:"\n')
_FILE_SERVERS = ("squashfuse_ll", "squashfuse", "fuse-overlayfs")
_REMEDY = "run `ezpz doctor` on the node, which needs user namespaces"
_UNSHIELDED = (
    "A signal to every process would unmount the image under the ranks: this Apptainer does not "
    "let ezpz shield its squashfuse. Have the scheduler signal ezpz alone (--signal=B:USR1@300)."
)
_UNPACKED = (
    "The engine unpacked the image, as it will at every launch. To mount it, it needs squashfuse, "
    "an open /dev/fuse, and to be Apptainer 1.1 or SingularityCE 4.1 at least."
)
_UNSHARED = "Each rank gets its own container: this Apptainer is setuid, or nsenter is missing."


class Apptainer(Engine):
    """Apptainer, the usual container engine of HPC sites."""

    name = "apptainer"
    substitutes: ClassVar[tuple[str, ...]] = ("singularity",)

    def __init__(self, program: str, as_root: bool | None = None) -> None:
        super().__init__(program)
        self.as_root = os.getuid() == 0 if as_root is None else as_root

    @property
    def program_dir(self) -> str:
        """The folder of the apptainer program, where conda also puts squashfuse and mksquashfs."""
        return str(Path(self.program).resolve().parent)

    @property
    def namespace_flags(self) -> list[str]:
        """The flags that give root a user namespace. Other users get one anyway."""
        # Without --userns, root needs capabilities that CI machines and VMs often withhold.
        return ["--userns"] if self.as_root else []

    @functools.cached_property
    def buildcfg_values(self) -> dict[str, str]:
        """The settings with which Apptainer was compiled, as `apptainer buildcfg` prints them."""
        answer = run_command([self.program, "buildcfg"])
        return dict(line.partition("=")[::2] for line in answer.stdout.splitlines())

    @property
    def libexec_bin_dir(self) -> str:
        """The folder in which a packaged install of Apptainer keeps its helper programs."""
        settings = self.buildcfg_values
        return f"{settings.get('LIBEXECDIR')}/{settings.get('PACKAGE_NAME')}/bin"

    def argv(self, spec: ContainerSpec) -> list[str]:
        argv = [self.program, "exec", *self.namespace_flags]
        argv += [*_GPU_FLAGS.get(spec.gpu_vendor or "", []), *spec.flags]
        argv += ["--no-home"] if spec.hides_home else []
        binds = list(spec.binds)
        if spec.home and {"--fakeroot", "-f"} & {*spec.flags}:  # These mount home at /root.
            binds.insert(0, Bind(spec.home))
        return argv + [word for bind in binds for word in self.bind_flags(bind)]

    def bind_flags(self, bind: Bind) -> list[str]:
        is_awkward = _BIND_SYNTAX & {*bind.source, *bind.inside}
        return [bind.mount_flag()] if is_awkward else ["--bind", str(bind)]

    @contextlib.contextmanager
    def open_container(
        self, argv: Sequence[str], image: str, folder: Path, ranks: int
    ) -> Iterator[ContainerEntry]:
        argv = [*argv, image]
        settings = _shield_file_servers(self, folder) | _keep_time_zones(self.env)
        # Apptainer leaves out the libraries' path by itself, and may need it.
        dropped = sorted(base.HOST_ONLY_VARIABLES - {"LD_LIBRARY_PATH"})
        env = {name: value for name, value in self.env.items() if name not in dropped} | settings
        idle = [*argv, "/bin/sh", "-c", base.keep_alive_script(folder)]
        with base.keep_container_alive(idle, env, folder / "log", _REMEDY) as pid:
            notes = [] if _is_shielded(pid) else [_UNSHIELDED]
            if b"to temporary sandbox" in (folder / "log").read_bytes():
                notes.append(_UNPACKED)
            if join := base.nsenter_argv(pid):
                changes = base.env_set_by_image(Path(f"/proc/{pid}/environ"), self.env)
                yield ContainerEntry(join, changes, notes=notes)
            else:
                # A setuid Apptainer makes no user namespace, and only root may enter its mounts.
                unset = [word for name in dropped for word in ("-u", name)]
                own = ["env", *unset, *(f"{k}={v}" for k, v in settings.items()), *argv]
                if ranks > 1:
                    notes.append(_UNSHARED)
                yield ContainerEntry(own, {"PYTHONNOUSERSITE": "1"}, notes=notes)

    def open_builder(
        self, folder: Path, progress: "BuildProgress", site_flags: Sequence[str] = ()
    ) -> "ImageBuilder":
        from ezpz.engines.apptainer_build import SandboxBuilder

        return SandboxBuilder(folder, self, progress, site_flags)

    def pull(self, store: "Store", source: str, tag: str, transfer: PushPullSettings) -> "SifImage":
        from ezpz.engines import apptainer_build

        return apptainer_build.pull_sif(store, self, source, tag, transfer)

    def push(self, image: "SifImage", target: str, transfer: PushPullSettings) -> str:
        from ezpz.engines import apptainer_build

        return apptainer_build.push_sif(self, image, target, transfer.env)

    def find_squashfs_tool(self, tool: str) -> str | None:
        folders = [self.libexec_bin_dir, self.program_dir, *os.get_exec_path(self.env), "/usr/sbin"]
        return shutil.which(tool, path=os.pathsep.join(folders))

    def require_squashfs_tool(self, tool: str) -> str:
        """Return the path of mksquashfs or unsquashfs, or raise if it is missing."""
        if not (program := self.find_squashfs_tool(tool)):
            raise EzpzError(f"building an image needs {tool}; install squashfs-tools")
        return program

    def doctor_checks(self) -> Iterator[base.EngineCheck]:
        prefix = Path(self.program_dir).parent
        if any(prefix.glob("conda-meta/libfuse3-3.18.[0-2]-*")):
            message = "conda-forge's libfuse 3.18 hangs programs that call statx in an image"
            remedy = f"run `conda install -p {prefix} --no-deps 'libfuse3<3.18'`"
            yield base.EngineCheck("fuse", message, remedy)
        elif os.access("/dev/fuse", os.R_OK | os.W_OK):
            yield base.EngineCheck("fuse", "/dev/fuse is open")
        else:
            message = "/dev/fuse is closed to you, so every launch unpacks the image"
            yield base.EngineCheck("fuse", message, "ask for /dev/fuse with mode 666")


class Singularity(Apptainer):
    """SingularityCE, which takes Apptainer's commands."""

    name = "singularity"
    substitutes = ()

    def argv(self, spec: ContainerSpec) -> list[str]:
        # SingularityCE shows the working directory only if the image has a folder of that name.
        shown = {"/tmp", "/var/tmp", *(bind.inside or bind.source for bind in spec.binds)}
        usual = [Bind(path) for path in spec.usual_folders if path not in shown]
        return super().argv(spec._replace(binds=[*usual, *spec.binds]))


def _keep_time_zones(env: Mapping[str, str]) -> dict[str, str]:
    """Return variables under which Apptainer does not bind the host's /etc/localtime.

    The image's is a link to its file for UTC, which the bind would cover. The ranks get TZ.
    """
    names = ("APPTAINER_NO_MOUNT", "SINGULARITY_NO_MOUNT")
    users = next(filter(None, map(env.get, names)), None)
    return dict.fromkeys(names, f"{users},/etc/localtime" if users else "/etc/localtime")


def _shield_file_servers(engine: Apptainer, folder: Path) -> dict[str, str]:
    """Return variables under which Apptainer starts its FUSE servers with signals ignored.

    Ignoring them beforehand does not help, since Apptainer resets them for its children.
    """
    build, bundled = engine.buildcfg_values, engine.libexec_bin_dir
    path = f"{engine.env.get('PATH', os.defpath)}:{engine.program_dir}"
    wrappers = folder / "bin"
    wrappers.mkdir()
    for name in _FILE_SERVERS:
        if server := shutil.which(name, path=f"{bundled}:{engine.program_dir}:{path}"):
            script = f'#!/bin/sh\n{base.IGNORE_SIGNALS}\nexec {quote(server)} "$@"\n'
            (wrappers / name).write_text(script)
            (wrappers / name).chmod(0o700)
    settings = {"PATH": f"{wrappers}:{path}"}
    # Bundled servers come before PATH, unless the configuration puts a folder before them. Only an
    # unprivileged install takes a configuration from its user.
    is_bundled = any(Path(bundled, name).exists() for name in _FILE_SERVERS)
    if is_bundled and build.get("APPTAINER_SUID_INSTALL") == "0":
        with contextlib.suppress(OSError):
            original = engine.env.get("APPTAINER_CONFIG_FILE") or build["APPTAINER_CONF_FILE"]
            text = Path(original).read_text()
            line = re.compile(r"^binary path\s*=\s*(.*)", re.MULTILINE)
            configured = line.search(text)
            rest = configured[1] if configured else "$PATH:/usr/sbin:/usr/bin:/sbin:/bin"
            rest = rest if "$PATH:" in rest else f"{bundled}:{rest}"
            config = folder / "apptainer.conf"
            config.write_text(f"{line.sub('', text)}\nbinary path = {wrappers}:{rest}\n")
            settings["APPTAINER_CONFIG_FILE"] = str(config)
    return settings


def _is_shielded(holder: int) -> bool:
    """Whether the FUSE servers of the container with this idle shell ignore SIGTERM."""
    table = processes.process_table()
    parent = table[holder].parent if holder in table else None
    servers = [p.pid for p in table.values() if p.parent == parent and p.name in _FILE_SERVERS]
    return all(processes.has_signal_in_mask(pid, "SigIgn", signal.SIGTERM) for pid in servers)
