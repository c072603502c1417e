"""NERSC's podman-hpc, which migrates images to a file system that all nodes share."""

import json
from collections.abc import Collection

from ezpz.engines.oci import loading
from ezpz.engines.podman.engine import Podman
from ezpz.errors import EzpzError


class PodmanHpc(Podman):
    name = "podman-hpc"
    preference = 30
    nvidia_flag = "--gpu"
    store_is_shared = True
    version_argument = "infohpc"

    def has_image(self, name: str) -> bool:
        # Only a migrated image, which is read-only, is on every node.
        listing = loading.run([self.program, "images", "--format=json", "--filter=readonly=true"])
        images = json.loads(listing.stdout or "[]")
        spellings = _spellings(name)
        return any(
            spellings & {*(image.get("Names") or ()), *(image.get("RepoDigests") or ())}
            for image in images
        )

    def share(self, name: str) -> None:
        # It exits with 0 even if it fails.
        result = loading.run([self.program, "migrate", name])
        if not self.has_image(name):
            cause = (
                " ".join(result.stderr.replace("ERROR:root:", " ").split())[-200:] or "no message"
            )
            raise EzpzError(
                f"`podman-hpc migrate` failed ({cause}), so no other node has the image; "
                "check the quota of $SCRATCH, and try again"
            )

    def forget(self, sha256: str, tags: Collection[str]) -> None:
        """The migrated copy stays, since running jobs on other nodes read it."""


def _spellings(name: str) -> set[str]:
    """Return the whole names that a short one may stand for."""
    if ":" not in name.rpartition("/")[2]:
        name += ":latest"
    bare = name.removeprefix("docker.io/")
    return {name, f"localhost/{name}", f"docker.io/{bare}", f"docker.io/library/{bare}"}


ENGINE = PodmanHpc
