"""Makes images with Docker or Podman: builds them, and moves them to and from registries.

The result is an image in the engine, and the same files as a SIF. The image's own mksquashfs packs
that, so the host needs nothing but the engine.
"""

from __future__ import annotations

import json
import secrets
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.engines import find_unsquashfs
from ezpz.engines.base import PushPullSettings
from ezpz.engines.oci_clients import BuildContainer, DockerSdkClient, PodmanCliClient
from ezpz.images.bases import REGISTRY_REMEDY, BaseImage
from ezpz.images.builder import RECIPE_COMMAND, ImageBuilder
from ezpz.images.layers import squashfs_flags
from ezpz.images.steps import VERBOSE_REMEDY, BuildProgress
from ezpz.sif import METADATA_NAME, unsquashfs_command, write_sif
from ezpz.store import SifImage, Store

if TYPE_CHECKING:
    from ezpz.engines.oci import OciEngine

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Podman adds these to every container.
_NOT_THE_BASES = ("HOME", "HOSTNAME", "TERM", "container")


def _layer_name(layer: Path) -> str:
    return f"localhost/ezpz-layer:{layer.stem}"


class CommitBuilder(ImageBuilder):
    """An image builder that runs each step in a Docker or Podman container, and commits it."""

    def __init__(self, folder: Path, engine: OciEngine, progress: BuildProgress) -> None:
        super().__init__(folder, engine.name, progress)
        client_class = DockerSdkClient if engine.builds_with_sdk else PodmanCliClient
        self._engine, self.client = engine, client_class(engine.program, self)
        self._current = ""
        self._temporary: list[str] = []

    def _new_name(self) -> str:
        self._temporary.append(f"localhost/ezpz-build:{secrets.token_hex(6)}")
        return self._temporary[-1]

    def __exit__(self, *_: object) -> None:
        for name in reversed(self._temporary):
            self.client.remove(name)

    def open_base_image(self, base: BaseImage) -> str:
        if base.kind == "uri":
            if not base.source.startswith("docker://"):
                raise EzpzError(f"{self.engine_name} cannot read {base.source}; use Apptainer")
            self._current = base.source.removeprefix("docker://")
            self.client.pull(self._current, REGISTRY_REMEDY)
        elif base.kind in ("docker", "podman"):
            self._current = base.source
        elif base.kind in ("docker-archive", "oci-archive"):
            self._current = self.client.load(Path(base.source))
        else:
            tarball = Path(base.source) if base.kind == "tarball" else self._repack(base.source)
            self._current = self._new_name()
            self.client.import_tarball(tarball, self._current)
        digests = self._facts().get("RepoDigests") if base.kind == "uri" else None
        return digests[0].partition("@")[2] if digests else ""

    def _repack(self, sif: str) -> Path:
        root, tarball = self.folder / "root", self.folder / "base.tar"
        self.run(unsquashfs_command(find_unsquashfs(), Path(sif), str(root)))
        as_root = ("--numeric-owner", "--owner=0", "--group=0")
        self.run(["tar", "-cf", tarball, *as_root, "-C", root, "."])
        return tarball

    def _facts(self) -> Mapping[str, Any]:
        return self.client.inspect(self._current) or {}

    def _variables(self) -> dict[str, str]:
        lines = self._facts()["Config"].get("Env") or ()
        return {k: v for k, _, v in (line.partition("=") for line in lines)}

    def labels(self) -> Mapping[str, str]:
        """Return the labels of the image being built."""
        return self._facts()["Config"].get("Labels") or {}

    def push(self, name: str, remedy: str) -> None:
        """Push the image being built to a registry, under `name`."""
        self._temporary.append(name)
        self.client.tag(self._current, name)
        self.client.push(name, remedy)

    def use_layer(self, layer: Path) -> None:
        self._current = _layer_name(layer)

    open_layer_copy = use_layer  # A step's changes go into a new image, so the layer needs no copy.

    def has_layer(self, layer: Path) -> bool:
        return layer.exists() and bool(self.client.inspect(_layer_name(layer)))

    def _step_of(self, argv: Sequence[str], user: str = "0:0") -> BuildContainer:
        return BuildContainer(self._current, argv, self.context, user, self._engine.limits)

    def _commit(self, step: BuildContainer, remedy: str = VERBOSE_REMEDY) -> None:
        name = self._new_name()
        self.client.run_container(step, remedy, commit_as=name)
        self._current = name

    def run_step_as_root(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> None:
        self._commit(self._step_of([*RECIPE_COMMAND, *arguments]), remedy)

    def run_recipe_step(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> list[str]:
        step = self._step_of([*RECIPE_COMMAND, *arguments], self._engine.user)
        return self.client.run_container(step, remedy)

    def pack_squashfs(self, flags: Sequence[str], layer: Path) -> Path:
        squashfs = self.export_squashfs(flags)
        self.client.tag(self._current, _layer_name(layer))
        return squashfs

    def export_squashfs(self, flags: Sequence[str]) -> Path:
        """Pack the files of the image being built into a squashfs file, and return its path."""
        # Apptainer takes an image's variables from a script. As with Docker, the user's win.
        lines = (
            f'[ -n "${{{name}-}}" ] || export {name}={shlex.quote(value)}\n'
            for name, value in self._variables().items()
            if name.isidentifier() and name not in _NOT_THE_BASES
        )
        (self.context / "base-variables.sh").write_text("".join(lines))
        squashfs = self.context / "layer.squashfs"
        squashfs.touch()  # So that the file belongs to the user, and not to root.
        self.client.run_container(self._step_of(["/bin/sh", "/mnt/sif.sh", *flags]), VERBOSE_REMEDY)
        return squashfs

    def add_to_squashfs(self, addition: Path, squashfs: Path, flags: Sequence[str]) -> None:
        inside = [f"/mnt/{path.relative_to(self.context)}" for path in (addition, squashfs)]
        step = self._step_of(["mksquashfs", *inside, *flags], self._engine.user)
        self.client.run_container(step, VERBOSE_REMEDY)
        self._commit(self._step_of(["cp", "-dR", "--preserve=mode", f"{inside[0]}/.", "/"]))

    def use_image(self, sif: Path, metadata: Mapping[str, object]) -> None:
        """Commit the finished Docker or Podman image with PATH, VIRTUAL_ENV and ezpz's label."""
        path = self._variables().get("PATH", _USUAL_PATH).removeprefix("/env/bin:/venv/bin:")
        variables = {"PATH": f"/env/bin:/venv/bin:{path}", "VIRTUAL_ENV": "/venv"}
        step, labels = self._step_of(["/bin/sh", "-c", ":"]), {METADATA_NAME: json.dumps(metadata)}
        self._commit(step._replace(variables=variables, labels=labels))

    def reload_into_engine(self, image: SifImage) -> None:
        if not self.client.inspect(self._engine.local_image_name(image.sha256)):
            self.load_sif_into_engine(image)
            self.tag_in_engine(image)

    def load_sif_into_engine(self, image: SifImage) -> None:
        """Load a SIF image into Docker or Podman, as an image that needs no ezpz to run."""
        with self.step(f"Loading {image.name} into {self.engine_name}"):
            name = self._engine.local_image_name(image.sha256)
            if self.client.inspect(name):
                self._current = name
            else:
                self.open_base_image(BaseImage("sif", str(image.path), image.sha256))
            if image.vendor:
                self.use_image(image.path, image.metadata)

    def tag_in_engine(self, image: SifImage) -> None:
        # The first is the name that a launch looks for.
        for name in (self._engine.local_image_name(image.sha256), image.name.lower()):
            self.client.tag(self._current, name)
        self._engine.share_image_with_nodes(self._engine.local_image_name(image.sha256))


_REMEDY = "check the name and the engine's proxy, or log in to the registry"


def _plain_name(reference: str, engine: OciEngine) -> str:
    name = reference.removeprefix("docker://")
    if "://" in name:
        raise EzpzError(f"{engine.name} cannot reach {reference}; add --engine apptainer")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def push_as_docker_image(
    engine: OciEngine, image: SifImage, target: str, transfer: PushPullSettings
) -> str:
    """Push a SIF from ezpz's image store to a registry as a Docker image. Return its address."""
    name = _plain_name(target, engine)
    with (
        work_folder("builds", parent=transfer.scratch) as folder,
        CommitBuilder(folder, engine, transfer.progress) as builder,
    ):
        builder.load_sif_into_engine(image)
        with builder.step(f"Pushing {name}"):
            builder.push(name, _REMEDY)
    return f"docker://{name}"


def pull_docker_as_sif(
    store: Store, engine: OciEngine, source: str, tag: str, transfer: PushPullSettings
) -> SifImage:
    """Pull a Docker image that ezpz built from a registry, and store it as a SIF."""
    name = _plain_name(source, engine)
    with (
        work_folder("builds", parent=transfer.scratch) as folder,
        CommitBuilder(folder, engine, transfer.progress) as builder,
    ):
        with builder.step(f"Pulling {name}"):
            builder.client.pull(name, _REMEDY)
            builder.open_base_image(BaseImage("docker", name, name))
        labels = builder.labels()
        if METADATA_NAME not in labels:
            raise EzpzError(
                f"{name} is now in {engine.name}, but only Apptainer can put other people's "
                f"images in the store; run it with `--engine {engine.name} --image {name}`"
            )
        with builder.step("Storing the image"):
            metadata, sif = json.loads(labels[METADATA_NAME]), folder / "image.sif"
            squashfs = builder.export_squashfs(squashfs_flags(metadata.get("compression", "zstd")))
            write_sif(sif, squashfs, metadata)
            image = store.add(sif, tag)
            builder.tag_in_engine(image)
    return image
