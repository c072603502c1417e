"""Command lines for Apptainer."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ezpz.cluster.programs import find_program
from ezpz.engines.spec import Bind, Spec
from ezpz.errors import EzpzError, is_about_zstd

# Intel GPUs need only /dev/dri, which Apptainer leaves visible.
_GPU_FLAGS = {"cuda": ["--nv"], "rocm": ["--rocm"]}
_BIND_SYNTAX = frozenset(',:"\n')


@dataclass(frozen=True)
class Apptainer:
    program: str
    helper_dir: str
    """Where a conda install keeps squashfuse and mksquashfs. Apptainer looks only on PATH."""
    as_root: bool = False

    @classmethod
    def at(cls, program: str) -> "Apptainer":
        return cls(program, str(Path(program).resolve().parent), as_root=os.getuid() == 0)

    @property
    def name(self) -> str:
        return "singularity" if Path(self.program).name == "singularity" else "apptainer"

    @property
    def namespace_flags(self) -> list[str]:
        # Without --userns, root needs capabilities that CI machines and VMs often withhold.
        return ["--userns"] if self.as_root else []

    def argv(self, spec: Spec) -> list[str]:
        # Singularity shows the working directory only if the image has a folder of that name.
        usual = spec.usual_folders if self.name == "singularity" else ()
        shown = {"/tmp", "/var/tmp", *(bind.inside or bind.source for bind in spec.binds)}
        binds = [*(Bind(path) for path in usual if path not in shown), *spec.binds]
        awkward = [bind for bind in binds if _BIND_SYNTAX & {*bind.source, *bind.inside}]
        plain = [str(bind) for bind in binds if bind not in awkward]
        flags = [*spec.flags, *map(Bind.mount_flag, awkward)]
        return self.exec_argv(Path(spec.image), plain, spec.gpu_vendor, flags)

    def exec_argv(
        self,
        image: Path,
        binds: Sequence[str] = (),
        gpu_vendor: str | None = None,
        flags: Sequence[str] = (),
    ) -> list[str]:
        """Return the words to put before a command."""
        bound = [word for bind in binds for word in ("--bind", bind)]
        gpu = _GPU_FLAGS.get(gpu_vendor or "", [])
        return [self.program, "exec", *self.namespace_flags, *gpu, *flags, *bound, str(image)]

    def reads_zstd(self, folder: Path) -> bool:
        """Try an empty image, since the engine's helpers decide as well as its version."""
        (empty := folder / "empty").mkdir()
        image = folder / "empty.sqfs"
        pack = [self.helper("mksquashfs"), str(empty), str(image), "-comp", "zstd"]
        if (packed := subprocess.run(pack, capture_output=True, errors="replace")).returncode:
            return "not supported" not in packed.stderr
        env = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), self.helper_dir])}
        argv = [*self.exec_argv(image), "true"]
        tried = subprocess.run(argv, env=env, capture_output=True, errors="replace")
        return not is_about_zstd(tried.stderr)

    def helper(self, name: str) -> str:
        """Return the copy of mksquashfs or unsquashfs that Apptainer itself would use."""
        settings = subprocess.run([self.program, "buildcfg"], capture_output=True, text=True).stdout
        libexec = [
            f"{line.partition('=')[2]}/apptainer/bin"
            for line in settings.splitlines()
            if line.startswith("LIBEXECDIR=")
        ]
        path = os.pathsep.join([*libexec, self.helper_dir, *os.get_exec_path(), "/usr/sbin"])
        if not (program := shutil.which(name, path=path)):
            raise EzpzError(f"building an image needs {name}; install squashfs-tools")
        return program

    @classmethod
    def any_helper(cls, name: str) -> str:
        """The same, on a machine that may have no Apptainer."""
        if program := find_program("apptainer", "singularity"):
            return cls.at(program).helper(name)
        if not (program := find_program(name) or shutil.which(f"/usr/sbin/{name}")):
            raise EzpzError(f"reading a SIF needs {name}; install squashfs-tools")
        return program
