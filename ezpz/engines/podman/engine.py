"""Podman, as root or not."""

from typing import TYPE_CHECKING

from ezpz.engines.oci.base import OciEngine

if TYPE_CHECKING:
    from ezpz.engines.oci.client import Client
    from ezpz.images.commands import Commands


class Podman(OciEngine):
    name = "podman"
    preference = 40
    nvidia_flag = "--device=nvidia.com/gpu=all"

    def own_flags(self) -> list[str]:
        # Ranks join its namespaces directly, and then need the host's /proc.
        return ["--pid=host", "--group-add=keep-groups"]

    def connect(self, commands: "Commands") -> "Client":
        from ezpz.engines.podman.client import PodmanClient

        return PodmanClient(self.program, commands)


ENGINE = Podman
