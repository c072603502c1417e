"""Gets an image into a Docker or Podman store: from a registry, or out of a SIF."""

import contextlib
import fcntl
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.cluster.scratch import private_folder, work_folder
from ezpz.engines.entrance import main_complaint
from ezpz.engines.oci.holding import client_env
from ezpz.errors import EzpzError


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    with (private_folder("/tmp") / "import.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def import_sif(program: str, name: str, unpack: Sequence[str], scratch: str) -> None:
    with work_folder("imports", parent=scratch) as folder:
        run(unpack, cwd=folder)
        tar = ["tar", "-c", "--numeric-owner", "--owner=0", "--group=0", "-f", "root.tar"]
        run([*tar, "-C", "root", "."], cwd=folder)
        run([program, "import", str(folder / "root.tar"), name])


def run(argv: Sequence[str], cwd: Path | None = None) -> "subprocess.CompletedProcess[str]":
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
            f"`{Path(argv[0]).name} {argv[1]}` failed ({main_complaint(result.stderr)}); check the "
            "image's name, the route to its registry, and the free space of the engine's store"
        )
    return result
