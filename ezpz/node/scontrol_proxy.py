"""An `scontrol` for containers, with which a program such as Lightning requeues its own job."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from shlex import quote

from ezpz.common.commands import run_command
from ezpz.common.files import atomic_write
from ezpz.common.processes import start_daemon_thread

_SCRIPT = """#!/bin/sh
folder={folder}
echo "$$ $*" >"$folder/requests"
until [ -e "$folder/$$.status" ]; do sleep 0.1; done
read -r status <"$folder/$$.status"
while IFS= read -r line; do printf '%s\\n' "$line"; done <"$folder/$$.output"
rm -f "$folder/$$.status"
exit "$status"
"""


def start_scontrol_proxy(folder: Path, env: Mapping[str, str]) -> Path:
    """Make a stand-in `scontrol` for the container that asks the host's. Return its PATH folder."""
    proxy = folder / "scontrol"
    proxy.mkdir()
    os.mkfifo(proxy / "requests")
    (proxy / "scontrol").write_text(_SCRIPT.format(folder=quote(str(proxy))))
    (proxy / "scontrol").chmod(0o755)
    start_daemon_thread(_serve, proxy, env)
    return proxy


def _serve(proxy: Path, env: Mapping[str, str]) -> None:
    with (proxy / "requests").open("r+b", buffering=0) as requests:
        while line := requests.readline():
            pid, *words = os.fsdecode(line).split() or [""]
            if pid.isdecimal():
                status, output = _run_scontrol(words, env)
                (proxy / f"{pid}.output").write_bytes(output)
                with atomic_write(proxy / f"{pid}.status", is_durable=False) as partial:
                    partial.write_text(f"{status}\n")


def _run_scontrol(words: list[str], env: Mapping[str, str]) -> tuple[int, bytes]:
    ids = (env["SLURM_JOB_ID"], f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}")
    if words[:1] != ["show"] and words not in (["requeue", job] for job in ids):
        return 1, b"ezpz: in a container, scontrol only shows things, or requeues this job\n"
    try:
        result = run_command(["scontrol", *words], timeout=120)
    except subprocess.TimeoutExpired:
        return 1, b"ezpz: scontrol gave no answer\n"
    return result.returncode, result.stdout_bytes + result.stderr.encode()
