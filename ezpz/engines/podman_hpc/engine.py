"""NERSC's podman-hpc, which migrates images to a file system that all nodes share."""

from collections.abc import Collection

from ezpz.engines.oci import loading
from ezpz.engines.podman.engine import Podman


class PodmanHpc(Podman):
    name = "podman-hpc"
    preference = 30
    nvidia_flag = "--gpu"
    store_is_shared = True

    def has_image(self, name: str) -> bool:
        # Only a migrated image, which is read-only, is on every node. A pull migrates.
        listing = loading.run([self.program, "images", "--quiet", "--filter=readonly=true", name])
        return bool(listing.strip())

    def share(self, name: str) -> None:
        loading.run([self.program, "migrate", name])

    def forget(self, sha256: str, tags: Collection[str]) -> None:
        """The migrated copy stays, since running jobs on other nodes read it."""


ENGINE = PodmanHpc
