"""The Podman engine, and NERSC's variant of it."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from ezpz.common.errors import EzpzError
from ezpz.engines.oci import OciEngine

if TYPE_CHECKING:
    from ezpz.engines.oci_clients import OciClient
    from ezpz.images.steps import StepRunner


class Podman(OciEngine):
    """Podman, run as root or rootless."""

    name = "podman"
    nvidia_flag = "--device=nvidia.com/gpu=all"

    def own_flags(self) -> list[str]:
        # Ranks join its namespaces directly, and then need the host's /proc.
        return ["--pid=host", "--group-add=keep-groups"]

    def connect(self, commands: "StepRunner") -> "OciClient":
        from ezpz.engines.oci_clients import PodmanClient

        return PodmanClient(self.program, commands)


class PodmanHpc(Podman):
    """NERSC's podman-hpc, which migrates images to a file system that all nodes share."""

    name = "podman-hpc"
    nvidia_flag = "--gpu"
    store_is_shared = True
    version_argument = "infohpc"

    def has_image(self, name: str) -> bool:
        # Only a migrated image, which is read-only, is on every node.
        listing = self._run([self.program, "images", "--format=json", "--filter=readonly=true"])
        images = json.loads(listing.stdout or "[]")
        spellings = _spellings(name)
        return any(
            spellings & {*(image.get("Names") or ()), *(image.get("RepoDigests") or ())}
            for image in images
        )

    def share(self, name: str) -> None:
        # It exits with 0 even if it fails.
        result = self._run([self.program, "migrate", name])
        if not self.has_image(name):
            cause = (
                " ".join(result.stderr.replace("ERROR:root:", " ").split())[-200:] or "no message"
            )
            raise EzpzError(
                f"`podman-hpc migrate` failed ({cause}), so no other node has the image; "
                "check the quota of $SCRATCH, and try again"
            )

    def forget(self, sha256: str, tags: Collection[str]) -> None:
        """Keep the migrated copy of the image, since running jobs on other nodes may read it."""


def _spellings(name: str) -> set[str]:
    """Return the whole names that a short one may stand for."""
    if ":" not in name.rpartition("/")[2]:
        name += ":latest"
    bare = name.removeprefix("docker.io/")
    return {name, f"localhost/{name}", f"docker.io/{bare}", f"docker.io/library/{bare}"}
