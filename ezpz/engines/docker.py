"""The Docker engine."""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import Self

from ezpz.cluster.gpus import gpu_device_files
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.engines import oci
from ezpz.engines.base import Bind
from ezpz.engines.oci import OciEngine

_ANSWER_SECONDS = 30


class Docker(OciEngine):
    """Docker, with a daemon that runs as root or rootless. Ranks enter with `docker exec`."""

    name = "docker"
    nvidia_flag = "--gpus=all"
    can_be_joined = False
    needs_user_namespaces = False
    builds_with_sdk = True

    groups: Sequence[int] = ()

    @classmethod
    def for_this_machine(cls, program: str, gpu_vendor: str | None) -> Self:
        engine = super().for_this_machine(program, gpu_vendor)
        if _is_rootless(program):
            # Older ones cannot share the host's IPC. The ranks need only room in /dev/shm.
            engine.ipc_flag = Bind("/dev/shm").mount_flag()
        else:
            engine.user = f"{os.getuid()}:{os.getgid()}"
            of_gpus = {file.stat().st_gid for file in gpu_device_files(gpu_vendor)}
            engine.groups = sorted({*of_gpus, *os.getgroups()})
        return engine

    def extra_run_flags(self) -> list[str]:
        flags = ["--read-only", *(f"--group-add={group}" for group in self.groups)]
        if self.user == "0:0" and os.getuid():  # So that a rootless root can get the user's name.
            flags.append(Bind(oci.PASSWD_FILE, oci.PASSWD_FILE, "ro").mount_flag())
        return flags


def _is_rootless(docker: str) -> bool:
    try:
        result = run_command([docker, "info", "--format={{json .}}"], timeout=_ANSWER_SECONDS)
        # Older clients succeed with no daemon.
        info = json.loads(result.stdout) if result.stdout.startswith("{") else {}
        complaint = " ".join(info.get("ServerErrors") or ())
        if result.returncode and not complaint:
            complaint = result.stderr
    except subprocess.TimeoutExpired:
        complaint = f"no answer in {_ANSWER_SECONDS} s"
    if complaint:
        raise EzpzError(
            f"Docker's daemon is out of reach ({' '.join(complaint.split())[:200]}); start it, "
            "join the docker group, or choose another --engine"
        )
    return "name=rootless" in (info.get("SecurityOptions") or ())
