"""The table of contents of a SIF file, which the store and the nodes both read."""

import struct
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError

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


def read_objects(path: Path) -> list[SifObject]:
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


def file_system_offset(path: Path) -> int:
    for item in read_objects(path):
        if item.kind == PARTITION:
            return item.offset
    raise EzpzError(f"{path} holds no file system; name another image")
