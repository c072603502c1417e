"""Moves images between the store and registries, through an OCI engine."""

import json
from pathlib import Path

from ezpz.cluster.scratch import work_folder
from ezpz.engines.oci.base import OciEngine
from ezpz.engines.oci.builder import CommitBuilder
from ezpz.errors import EzpzError
from ezpz.images.bases import Base
from ezpz.images.commands import Progress
from ezpz.images.layer import squashfs_flags
from ezpz.images.sif import METADATA_NAME, write_sif
from ezpz.images.store import Image, Store

_REMEDY = "check the name and the engine's proxy, or log in to the registry"


def _plain_name(reference: str, engine: OciEngine) -> str:
    if "://" in (name := reference.removeprefix("docker://")):
        raise EzpzError(f"{engine.name} cannot reach {reference}; add --engine apptainer")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def push(engine: OciEngine, image: Image, target: str, scratch: Path, progress: Progress) -> str:
    name = _plain_name(target, engine)
    with (
        work_folder("builds", parent=scratch) as folder,
        CommitBuilder(folder, engine, progress) as builder,
    ):
        builder.open_image(image)
        with builder.step(f"Pushing {name}"):
            builder.push(name, _REMEDY)
    return f"docker://{name}"


def pull(
    store: Store, engine: OciEngine, source: str, tag: str, scratch: Path, progress: Progress
) -> Image:
    name = _plain_name(source, engine)
    with (
        work_folder("builds", parent=scratch) as folder,
        CommitBuilder(folder, engine, progress) as builder,
    ):
        with builder.step(f"Pulling {name}"):
            builder.client.pull(name, _REMEDY)
            builder.open_base(Base("docker", name, name))
        if METADATA_NAME not in (labels := builder.labels()):
            raise EzpzError(
                f"{name} is now in {engine.name}, but only Apptainer can put other people's "
                f"images in the store; run it with `--engine {engine.name} --image {name}`"
            )
        with builder.step("Storing the image"):
            metadata, sif = json.loads(labels[METADATA_NAME]), folder / "image.sif"
            write_sif(
                sif, builder.squash(squashfs_flags(metadata.get("compression", "zstd"))), metadata
            )
            builder.name_image(image := store.add(sif, tag))
    return image
