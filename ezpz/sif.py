"""Reads and writes SIF files, Apptainer's image format, without Apptainer.

A SIF has a header, a table of objects, and the objects: here ezpz's metadata as JSON, and a
squashfs file system. The agents import this module, so it uses only the standard library.
"""

import json
import os
import shutil
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import JSON_LIMIT, LimitError, parse_json, too_large_error

METADATA_NAME = "ezpz.json"  # Names the metadata's object in a SIF, and its label in an OCI image.
METADATA_FORMAT = 1

_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?3I7q128s384s")
_MAGIC = b"SIF_MAGIC\0"
_PARTITION, _JSON = 0x4004, 0x4006
_MAX_DESCRIPTORS = 65536
_ARCHITECTURES = {"x86_64": b"02", "aarch64": b"04", "arm64": b"04", "ppc64le": b"06"}
# Apptainer's own layout, which leaves room for `apptainer sign`.
_SLOTS, _TABLE_OFFSET, _DATA_OFFSET, _GROUP = 48, 4096, 32768, 0xF0000001


class _SifObject(NamedTuple):
    kind: int
    name: bytes
    offset: int
    size: int


def _read_objects(path: Path) -> list[_SifObject]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        _, magic, *_, count, table_offset, _, _, _ = _HEADER.unpack(header)
        if magic != _MAGIC or not 0 < count <= _MAX_DESCRIPTORS or table_offset < 0:
            raise EzpzError(
                f"{path} is not a SIF image; convert it with `apptainer build`, "
                "or name an image from `ezpz image list`"
            )
        file.seek(table_offset)
        table = file.read(count * _DESCRIPTOR.size)
    if len(table) == count * _DESCRIPTOR.size:
        objects = [
            _SifObject(kind, name.rstrip(b"\0"), offset, size)
            for kind, used, _, _, _, offset, size, *_, name, _ in _DESCRIPTOR.iter_unpack(table)
            if used
        ]
        if all(item.offset + item.size <= path.stat().st_size for item in objects):
            return objects
    raise EzpzError(f"{path} is cut short; copy or build the image again")


def squashfs_offset(path: Path) -> int:
    """Return the byte at which the squashfs file system starts in a SIF file."""
    for item in _read_objects(path):
        if item.kind == _PARTITION:
            return item.offset
    raise EzpzError(f"{path} holds no file system; name another image")


def read_sif_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that ezpz wrote into a SIF file, or `{}` if ezpz did not build it."""
    objects = {item.name.decode(errors="replace"): item for item in _read_objects(path)}
    # The second holds the labels of an OCI image that Apptainer converted.
    item = objects.get(METADATA_NAME) or objects.get("inspect-metadata.json")
    if not item:
        return {}
    if item.size > JSON_LIMIT:
        raise too_large_error(f"the metadata of {path}", JSON_LIMIT)
    with path.open("rb") as file:
        file.seek(item.offset)
        data = file.read(item.size)
    try:
        found = parse_json(data, f"the metadata of {path}")
        if METADATA_NAME not in objects:
            labels = found.get("data", {}).get("attributes", {}).get("labels") or {}
            found = parse_json(labels.get(METADATA_NAME, "{}"), f"a label of {path}")
        return dict(found)
    except LimitError:
        raise
    except (ValueError, TypeError, AttributeError):
        raise EzpzError(f"{path} is damaged; copy or build the image again") from None


def write_sif(path: Path, squashfs: Path, metadata: Mapping[str, Any]) -> None:
    """Write a SIF around a finished squashfs file, which `apptainer build` would pack again."""
    import uuid  # It is slow to import, and only builds need it.

    text, now = json.dumps(metadata).encode(), int(time.time())
    architecture, size = _ARCHITECTURES[os.uname().machine], squashfs.stat().st_size
    padding = -len(text) % 4096
    start = _DATA_OFFSET + len(text) + padding
    primary_squashfs = struct.pack("<ii3s", 1, 2, architecture)
    objects = [
        (_JSON, _DATA_OFFSET, len(text), len(text), METADATA_NAME.encode(), b""),
        (_PARTITION, start, size, size + padding, b"", primary_squashfs),
    ]
    head = (b"#!/usr/bin/env run-singularity\n", _MAGIC, b"01", architecture, uuid.uuid4().bytes)
    table = (_SLOTS - len(objects), _SLOTS, _TABLE_OFFSET, _SLOTS * _DESCRIPTOR.size)
    with path.open("wb") as file, squashfs.open("rb") as source:
        file.write(_HEADER.pack(*head, now, now, *table, _DATA_OFFSET, start + size - _DATA_OFFSET))
        file.seek(_TABLE_OFFSET)
        for number, (kind, *extent, name, extra) in enumerate(objects, 1):
            fields = (kind, True, number, _GROUP, 0, *extent, now, now, 0, 0, name, extra)
            file.write(_DESCRIPTOR.pack(*fields))
        file.seek(_DATA_OFFSET)
        file.write(text + bytes(padding))
        shutil.copyfileobj(source, file, 1 << 20)
    path.chmod(0o755)


def unsquashfs_command(unsquashfs: str, sif: Path, dest: str, copy: str | None = None) -> list[str]:
    """Return the command that unpacks a SIF, or a `copy` of it, without its device nodes."""
    options = ["-no-xattrs", "-no-progress", "-offset", str(squashfs_offset(sif))]
    return [unsquashfs, *options, "-dest", dest, "-excludes", copy or str(sif), "dev/*"]
