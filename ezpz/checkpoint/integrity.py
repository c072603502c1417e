"""The checksums of a checkpoint's data files: how they are made, and how they are verified.

Each block of a file has an XXH3 hash, which is ten times as fast as a CRC. Where there is none
(formats 1 and 2, or a Python without xxhash), the CRCs that `torch.save` gives each tensor serve.
Nothing here needs torch.
"""

import errno
import functools
import io
import struct
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from ezpz.errors import EzpzError

xxh3_64: Any
try:
    from xxhash import xxh3_64
except ImportError:
    xxh3_64 = None

BLOCK_BYTES = 32 << 20
_READ_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between reading and hashing.
_THREADS = 4

# How a zip64 archive ends: its end record, a locator with that record's offset, a last record.
_ZIP_END = struct.Struct("<56x4s4xQ4x22x")


class CheckpointDamaged(EzpzError):
    """A checkpoint's files are not what was written. The message says which, and how."""


class HashingWriter(io.BufferedWriter):
    """A new file that appends the hash of each block to `hashes` as it is written."""

    def __init__(self, path: Path, hashes: list[str]) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._hashes, self._room = hashes, 0

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest and xxh3_64:
            if not self._room:
                self._hash, self._room = xxh3_64(), BLOCK_BYTES
                self._hashes.append("")
            piece, rest = rest[: self._room], rest[self._room :]
            self._hash.update(piece)
            self._room -= len(piece)
            self._hashes[-1] = self._hash.hexdigest()
        return super().write(data)


def verify_files(
    folder: Path, hashes: Mapping[str, Sequence[str]], share: int = 0, shares: int = 1
) -> None:
    """Read one share of these files, and raise `CheckpointDamaged` if it is not as written."""
    checks: list[tuple[str, Callable[[BinaryIO], bool]]] = []
    for name, blocks in hashes.items():
        if blocks and xxh3_64:
            checks += [(name, functools.partial(_has_hash, *block)) for block in enumerate(blocks)]
        else:
            checks.append((name, _has_valid_crcs))

    def run(name: str, check: Callable[[BinaryIO], bool]) -> None:
        try:
            with (folder / name).open("rb") as file:
                is_sound = check(file)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise CheckpointDamaged(f"{name} cannot be read: {error.strerror}") from None
        if not is_sound:
            raise CheckpointDamaged(f"{name} does not match its checksum")

    # Consecutive blocks, so that a rank's share is mostly the file that it goes on to load.
    own = checks[len(checks) * share // shares : len(checks) * (share + 1) // shares]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda each: run(*each), own))


def _has_hash(block: int, expected: str, file: Any) -> bool:
    found, buffer, left = xxh3_64(), memoryview(bytearray(_READ_BYTES)), BLOCK_BYTES
    file.seek(block * BLOCK_BYTES)
    while count := file.readinto(buffer[:left]):
        found.update(buffer[:count])
        left -= count
    return bool(found.hexdigest() == expected)


def _has_valid_crcs(file: BinaryIO) -> bool:
    """A data file is one zip archive for each tensor, and each archive's end gives its length."""
    end = file.seek(0, io.SEEK_END)
    while end >= _ZIP_END.size:
        file.seek(end - _ZIP_END.size)
        signature, offset = _ZIP_END.unpack(file.read(_ZIP_END.size))
        start = end - _ZIP_END.size - offset
        if signature != b"PK\x06\x07" or start < 0 or not _is_valid_zip(_Slice(file, start, end)):
            return False
        end = start
    return end == 0


def _is_valid_zip(file: "_Slice") -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                # torch would take an entry with attributes for a folder, and leave its data unread.
                if entry.external_attr or entry.file_size != entry.compress_size:
                    return False
                with archive.open(entry) as data:
                    # It compares the CRC at the end. torch can be told to write none.
                    while entry.CRC and data.read(_READ_BYTES):
                        pass
    except OSError:
        raise
    except Exception:  # noqa: BLE001 (whatever zipfile makes of damaged headers)
        return False
    return True


class _Slice(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (self._start, self._file.tell(), self._end)[whence] + offset
        return self._file.seek(min(max(position, self._start), self._end)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._file.tell()
        return self._file.read(left if size < 0 else min(size, left))
