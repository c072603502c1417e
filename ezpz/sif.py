"""Reads a SIF file's metadata and writes a SIF file, so that neither needs Apptainer."""

import json
import platform
import shutil
import struct
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import JSON_LIMIT, LimitError, parse_json, too_large_error

# MERGED ezpz.sif_table
# The table of contents of a SIF file, which the store and the nodes both read.

HEADER = struct.Struct("<32s10s3s3s16s8q")
DESCRIPTOR = struct.Struct("<i?3I7q128s384s")
MAGIC = b"SIF_MAGIC\0"
PARTITION, JSON = 0x4004, 0x4006

_MAX_DESCRIPTORS = 65536


class SifObject(NamedTuple):
    kind: int
    name: bytes
    offset: int
    size: int


def read_sif_objects(path: Path) -> list[SifObject]:
    with path.open("rb") as file:
        header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
        _, magic, *_, count, table_offset, _, _, _ = HEADER.unpack(header)
        if magic != MAGIC or not 0 < count <= _MAX_DESCRIPTORS or table_offset < 0:
            raise EzpzError(
                f"{path} is not a SIF image; convert it with `apptainer build`, "
                "or name an image from `ezpz image list`"
            )
        file.seek(table_offset)
        table = file.read(count * DESCRIPTOR.size)
    if len(table) == count * DESCRIPTOR.size:
        objects = [
            SifObject(kind, name.rstrip(b"\0"), offset, size)
            for kind, used, _, _, _, offset, size, *_, name, _ in DESCRIPTOR.iter_unpack(table)
            if used
        ]
        if all(item.offset + item.size <= path.stat().st_size for item in objects):
            return objects
    raise EzpzError(f"{path} is cut short; copy or build the image again")


def squashfs_offset(path: Path) -> int:
    for item in read_sif_objects(path):
        if item.kind == PARTITION:
            return item.offset
    raise EzpzError(f"{path} holds no file system; name another image")


# MERGED ezpz.images.sif
# Reads a SIF file's metadata and writes a SIF file, so that neither needs Apptainer.

METADATA_NAME = "ezpz.json"
"""Of an object in a SIF, and of a label on an OCI image."""
METADATA_FORMAT = 1

_ARCHITECTURES = {"x86_64": b"02", "aarch64": b"04", "arm64": b"04", "ppc64le": b"06"}
# As Apptainer lays a file out, which leaves room for `apptainer sign`.
_SLOTS, _TABLE_OFFSET, _DATA_OFFSET, _GROUP = 48, 4096, 32768, 0xF0000001


def read_sif_metadata(path: Path) -> dict[str, Any]:
    """Return what ezpz recorded when it built the file; `{}` for other people's images."""
    objects = {item.name.decode(errors="replace"): item for item in read_sif_objects(path)}
    # The second holds the labels of an OCI image that Apptainer converted.
    if not (item := objects.get(METADATA_NAME) or objects.get("inspect-metadata.json")):
        return {}
    with path.open("rb") as file:
        file.seek(item.offset)
        try:
            if item.size > JSON_LIMIT:
                raise too_large_error(f"the metadata of {path}", JSON_LIMIT)
            found = parse_json(file.read(item.size), f"the metadata of {path}")
            if METADATA_NAME not in objects:
                labels = found.get("data", {}).get("attributes", {}).get("labels") or {}
                found = parse_json(labels.get(METADATA_NAME, "{}"), f"a label of {path}")
            return dict(found)
        except LimitError:
            raise
        except (ValueError, TypeError, AttributeError):
            raise EzpzError(f"{path} is damaged; copy or build the image again") from None


def write_sif(path: Path, squashfs: Path, metadata: Mapping[str, Any]) -> None:
    """Wrap a finished file system, which `apptainer build` would pack all over again."""
    text, now = json.dumps(metadata).encode(), int(time.time())
    architecture, size = _ARCHITECTURES[platform.machine()], squashfs.stat().st_size
    padding = -len(text) % 4096
    start = _DATA_OFFSET + len(text) + padding
    primary_squashfs = struct.pack("<ii3s", 1, 2, architecture)
    objects = [
        (JSON, _DATA_OFFSET, len(text), len(text), METADATA_NAME.encode(), b""),
        (PARTITION, start, size, size + padding, b"", primary_squashfs),
    ]
    identity = (
        b"#!/usr/bin/env run-singularity\n",
        MAGIC,
        b"01",
        architecture,
        uuid.uuid4().bytes,
    )
    table = (_SLOTS - len(objects), _SLOTS, _TABLE_OFFSET, _SLOTS * DESCRIPTOR.size)
    with path.open("wb") as file, squashfs.open("rb") as source:
        file.write(
            HEADER.pack(*identity, now, now, *table, _DATA_OFFSET, start + size - _DATA_OFFSET)
        )
        file.seek(_TABLE_OFFSET)
        for number, (kind, *place, name, extra) in enumerate(objects, 1):
            file.write(
                DESCRIPTOR.pack(kind, True, number, _GROUP, 0, *place, now, now, 0, 0, name, extra)
            )
        file.seek(_DATA_OFFSET)
        file.write(text + bytes(padding))
        shutil.copyfileobj(source, file, 1 << 20)
    path.chmod(0o755)


def unsquashfs_command(
    unsquashfs: str, sif: Path, folder: str, copy: str | None = None
) -> list[str]:
    """Return the command that extracts `sif`, or a `copy` of it, leaving out device nodes."""
    options = ["-no-xattrs", "-no-progress", "-offset", str(squashfs_offset(sif))]
    return [unsquashfs, *options, "-dest", folder, "-excludes", copy or str(sif), "dev/*"]
