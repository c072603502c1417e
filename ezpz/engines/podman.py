"""The Podman engine, and NERSC's variant of it."""

import json
from collections.abc import Collection

from ezpz.common.errors import EzpzError
from ezpz.engines.oci import OciEngine


class Podman(OciEngine):
    """Podman, run as root or rootless."""

    name = "podman"
    nvidia_flag = "--device=nvidia.com/gpu=all"

    def extra_run_flags(self) -> list[str]:
        # Ranks join its namespaces directly, and then need the host's /proc.
        return ["--pid=host", "--group-add=keep-groups"]


class PodmanHpc(Podman):
    """NERSC's podman-hpc, which migrates images to a file system that all nodes share."""

    name = "podman-hpc"
    nvidia_flag = "--gpu"
    store_is_shared = True
    version_argument = "infohpc"

    def has_image(self, name: str) -> bool:
        # Only a migrated image, which is read-only, is on every node.
        listing = self._run([self.program, "images", "--format=json", "--filter=readonly=true"])
        present = set()
        for image in json.loads(listing.stdout or "[]"):
            present |= {*(image.get("Names") or ()), *(image.get("RepoDigests") or ())}
        return bool(present & _spellings(name))

    def share_image_with_nodes(self, name: str) -> None:
        # `migrate` exits with 0 even if it fails.
        result = self._run([self.program, "migrate", name])
        if not self.has_image(name):
            words = result.stderr.replace("ERROR:root:", " ").split()
            cause = " ".join(words)[-200:] or "no message"
            raise EzpzError(
                f"`podman-hpc migrate` failed ({cause}), so no other node has the image; "
                "check the quota of $SCRATCH, and try again"
            )

    def remove_imported_image(self, sha256: str, tags: Collection[str]) -> None:
        """Do nothing: jobs on other nodes may still read podman-hpc's shared copy of the image."""


def _spellings(name: str) -> set[str]:
    """Return the whole names that a short one may stand for."""
    if ":" not in name.rpartition("/")[2]:
        name += ":latest"
    bare = name.removeprefix("docker.io/")
    return {name, f"localhost/{name}", f"docker.io/{bare}", f"docker.io/library/{bare}"}
