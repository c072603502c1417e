"""An `scontrol` for containers, with which a program such as Lightning requeues its own job."""

import os
import shutil
import subprocess
from pathlib import Path
from shlex import quote

from ezpz.common.files import atomic_write

_SCRIPT = """#!/bin/sh
folder={folder}
echo "$$ $*" >"$folder/requests"
until [ -e "$folder/$$.status" ]; do sleep 0.1; done
read -r status <"$folder/$$.status"
while IFS= read -r line; do printf '%s\\n' "$line"; done <"$folder/$$.output"
rm -f "$folder/$$.status"
exit "$status"
"""
_ANSWER_SECONDS = 120


def is_offered() -> bool:
    return "SLURM_JOB_ID" in os.environ and bool(shutil.which("scontrol"))


def install(folder: Path) -> Path:
    """Return the entry for PATH."""
    (own := folder / "scontrol").mkdir()
    os.mkfifo(own / "requests")
    (own / "scontrol").write_text(_SCRIPT.format(folder=quote(str(own))))
    (own / "scontrol").chmod(0o755)
    return own


def serve(own: Path) -> None:
    with (own / "requests").open("r+b", buffering=0) as requests:
        while line := requests.readline():
            pid, *words = os.fsdecode(line).split() or [""]
            if pid.isdecimal():
                status, output = _answer(words)
                (own / f"{pid}.output").write_bytes(output)
                with atomic_write(own / f"{pid}.status", is_durable=False) as partial:
                    partial.write_text(f"{status}\n")


def _answer(words: list[str]) -> tuple[int, bytes]:
    env = os.environ
    ids = (env["SLURM_JOB_ID"], f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}")
    if words[:1] != ["show"] and words not in (["requeue", job] for job in ids):
        return 1, b"ezpz: in a container, scontrol only shows things, or requeues this job\n"
    try:
        result = subprocess.run(
            ["scontrol", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return 1, b"ezpz: scontrol gave no answer\n"
    return result.returncode, result.stdout
