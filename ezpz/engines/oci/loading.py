"""Gets an image into a Docker or Podman store: from a registry, or out of a SIF."""

import fcntl
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ezpz.cluster.scratch import make_private, user_folder, work_folder
from ezpz.engines.entrance import main_complaint
from ezpz.engines.oci.holding import client_env
from ezpz.errors import EzpzError


def has_image(program: str, name: str) -> bool:
    if Path(program).name == "podman-hpc":
        # Only a migrated image, which is read-only, is on every node.
        listing = _run([program, "images", "--quiet", "--filter=readonly=true", name])
        return bool(listing.strip())
    inspect = [program, "image", "inspect", "--", name]
    return subprocess.run(inspect, env=client_env(), capture_output=True).returncode == 0


def fetch_image(program: str, name: str, unpack: Sequence[str] | None, scratch: str) -> bool:
    """`unpack` is the command that extracts a SIF into ./root; without it, pull the image."""
    with (make_private(user_folder("/tmp")) / "import.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if has_image(program, name):
            return False
        if not unpack:
            _run([program, "pull", "--", name])  # podman-hpc migrates what it pulls.
            return True
        with work_folder("imports", parent=scratch) as folder:
            _run(unpack, cwd=folder)
            tar = ["tar", "-c", "--numeric-owner", "--owner=0", "--group=0", "-f", "root.tar"]
            _run([*tar, "-C", "root", "."], cwd=folder)
            _run([program, "import", str(folder / "root.tar"), name])
        if Path(program).name == "podman-hpc":
            _run([program, "migrate", name])
    return True


def _run(argv: Sequence[str], cwd: Path | None = None) -> str:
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
    return result.stdout
