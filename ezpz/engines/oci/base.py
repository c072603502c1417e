"""Command lines for Docker, Podman and NERSC's podman-hpc."""

import json
import os
import resource
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ezpz.cluster.gpus import device_files
from ezpz.engines.spec import Bind, Spec
from ezpz.errors import EzpzError

_AMD = ["--device=/dev/kfd", "--device=/dev/dri"]
# oneCCL finds the cards by their paths, which --device leaves out.
_INTEL = ["--device=/dev/dri", "--volume=/dev/dri/by-path:/dev/dri/by-path:ro"]
_GPU_FLAGS = {
    "docker": {"cuda": ["--gpus=all"], "rocm": _AMD, "xpu": _INTEL},
    "podman": {"cuda": ["--device=nvidia.com/gpu=all"], "rocm": _AMD, "xpu": _INTEL},
    "podman-hpc": {"cuda": ["--gpu"], "rocm": _AMD, "xpu": _INTEL},
}
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class OciEngine:
    name: str
    program: str
    user: str = "0:0"
    """Whom to be inside, so that new files are the user's. A rootless engine's root is the user."""
    groups: Sequence[int] = ()
    limits: Sequence[str] = ()
    """The user's own. An engine's defaults are too low for RDMA, or more than it may grant."""
    can_share_ipc: bool = True
    """Older rootless Dockers cannot. The ranks need only room in /dev/shm."""

    @classmethod
    def inspect(cls, name: str, program: str, gpu_vendor: str | None) -> "OciEngine":
        limits = [_limit("memlock", is_raised=True), _limit("nofile"), _limit("nproc")]
        groups = {file.stat().st_gid for file in device_files(gpu_vendor)}
        if name != "docker" or _is_rootless(program):
            return cls(name, program, limits=limits, can_share_ipc=name != "docker")
        user = f"{os.getuid()}:{os.getgid()}"
        return cls(name, program, user, sorted({*groups, *os.getgroups()}), limits)

    def argv(self, spec: Spec) -> list[str]:
        """Return the words that start /bin/sh in a container which ends with its input."""
        binds = [*map(Bind, spec.usual_folders), *spec.binds]
        if self.user != "0:0":
            binds += [Bind(file, file, "ro") for file in ("/etc/passwd", "/etc/group")]
        by_target = {bind.inside or bind.source: bind for bind in binds}
        # Ranks join Podman's namespaces directly, and then need the host's /proc.
        podman = ["--pid=host", "--group-add=keep-groups"]
        ipc = "--ipc=host" if self.can_share_ipc else Bind("/dev/shm").mount_flag()
        return [
            *(self.program, "run", "--rm", "--interactive", "--sig-proxy=false"),
            *("--network=host", ipc, "--uts=host", "--security-opt=label=disable"),
            *(podman if self.name != "docker" else [f"--group-add={gid}" for gid in self.groups]),
            f"--user={self.user}",
            *(f"--ulimit={limit}" for limit in self.limits),
            *_GPU_FLAGS[self.name].get(spec.gpu_vendor or "", []),
            *(f"--device={device}" for device in spec.devices),
            *spec.flags,
            # Unlike --volume, --mount does not create a missing source.
            *(bind.mount_flag() for bind in by_target.values()),
            *("--entrypoint=/bin/sh", spec.image),
        ]


def engine_name_of(sha256: str) -> str:
    """Return the name that a SIF's files have as an image in Docker or Podman."""
    return f"localhost/ezpz-sif:{sha256}"


def _limit(name: str, is_raised: bool = False) -> str:
    soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if name == "nproc" and _PID_MAX.exists():  # Podman lowers its own limit to this.
        most = int(_PID_MAX.read_text())
        soft, hard = (limit if 0 <= limit < most else most for limit in (soft, hard))
    return f"{name}={hard if is_raised else soft}:{hard}"


def _is_rootless(docker: str) -> bool:
    try:
        result = subprocess.run(
            [docker, "info", "--format={{json .}}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
        # Older clients succeed with no daemon.
        info = json.loads(result.stdout) if result.stdout.startswith("{") else {}
        complaint = " ".join(info.get("ServerErrors") or ()) or result.stderr * bool(
            result.returncode
        )
    except subprocess.TimeoutExpired:
        complaint = f"no answer in {_ANSWER_SECONDS} s"
    if complaint:
        raise EzpzError(
            f"Docker's daemon is out of reach ({' '.join(complaint.split())[:200]}); start it, "
            "join the docker group, or choose another --engine"
        )
    return "name=rootless" in (info.get("SecurityOptions") or ())
