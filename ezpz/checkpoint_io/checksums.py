"""Writes and verifies the checksums of a checkpoint's data files, without torch.

A file ends with a table that has an XXH3 hash for each block of its data. A reader hashes each
block just after reading it, while it is in the CPU's cache. Without a table (formats 1 and 2), or
without xxhash, it checks the CRC that `torch.save` gives each tensor instead.
"""

import contextlib
import errno
import functools
import io
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

from ezpz.common.errors import EzpzError

xxh3_64: Any
try:
    from xxhash import xxh3_64, xxh3_64_digest
except ImportError:
    xxh3_64 = None

# Part of the format. It is small since a reader of one byte has to read the whole block.
BLOCK_BYTES = 1 << 16
_HASH_BYTES = 8
# Smaller reads wait for the disk more often, and larger ones leave the CPU's cache unhashed.
_READ_BYTES = 8 << 20

# How a zip64 archive ends: its end record, a locator with that record's offset, a last record.
_ZIP_END = struct.Struct("<56x4s4xQ4x22x")


class CheckpointDamaged(EzpzError):
    """Raised when a checkpoint's files are not as they were written; the message says which."""


class ChecksumLocation(TypedDict):
    """The offset of the block checksums that end a checkpoint's data file, and their own hash."""

    offset: int
    hash: str


def _hash_blocks(data: memoryview) -> bytes:
    starts = range(0, len(data), BLOCK_BYTES)
    # The end of what has just been read is the most likely to be in the CPU's cache.
    hashes = [xxh3_64_digest(data[start : start + BLOCK_BYTES]) for start in reversed(starts)]
    return b"".join(reversed(hashes))


class ChecksumWriter(io.BufferedWriter):
    """Writes a new file and hashes its blocks. Closing it appends the hashes and calls fsync."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._hashes, self._last_block = bytearray(), bytearray()
        self.table: ChecksumLocation | None = None

    def write(self, data: Any) -> int:
        """Write bytes to the file, and hash each block that they complete."""
        view = memoryview(data).cast("B")
        room = BLOCK_BYTES - len(self._last_block)
        self._last_block += view[:room]
        if len(view) >= room:
            end = len(view) - (len(view) - room) % BLOCK_BYTES
            self._hashes += _hash_blocks(memoryview(self._last_block))
            self._hashes += _hash_blocks(view[room:end])
            self._last_block = bytearray(view[end:])
        return super().write(data)

    def close(self) -> None:
        """Append a checksum of each block written, flush the file to the disk, and close it."""
        if self.closed:
            return
        try:
            hashes = self._hashes + _hash_blocks(memoryview(self._last_block))
            self.table = ChecksumLocation(offset=self.tell(), hash=xxh3_64_digest(hashes).hex())
            super().write(hashes)
            self.flush()
            os.fsync(self.fileno())
        finally:
            super().close()


class _VerifyingReader(io.RawIOBase):
    """Reads a file's data, checking each block's hash. On a mismatch it stops and sets `error`.

    It does not raise, since torch's C++ reader would replace the exception with one of its own.
    """

    def __init__(self, file: "io.BufferedReader[io.FileIO]", hashes: bytes, size: int) -> None:
        self._file, self._hashes, self._size, self._position = file, hashes, size, 0
        # Cached, since torch alternates between the two ends of each zip archive.
        self._block = functools.lru_cache(4)(self._read_block)
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position, _READ_BYTES)
        if self.error or count <= 0:
            return 0
        number, skipped = divmod(self._position, BLOCK_BYTES)
        try:
            if skipped or count < BLOCK_BYTES:
                count = min(count, BLOCK_BYTES - skipped)
                buffer[:count] = self._block(number)[skipped : skipped + count]
            else:
                count -= count % BLOCK_BYTES
                self._read_blocks(number, memoryview(buffer)[:count])
        except (CheckpointDamaged, OSError) as error:
            self.error = error.with_traceback(None)  # Its frames refer to torch's buffer.
            return 0
        self._position += count
        return count

    def close(self) -> None:
        self._block.cache_clear()
        super().close()

    def _read_block(self, number: int) -> memoryview:
        block = memoryview(bytearray(min(BLOCK_BYTES, self._size - number * BLOCK_BYTES)))
        self._read_blocks(number, block)
        return block

    def _read_blocks(self, first: int, buffer: memoryview) -> None:
        self._file.seek(first * BLOCK_BYTES)
        self._file.readinto(buffer)
        if not self._hashes.startswith(_hash_blocks(buffer), first * _HASH_BYTES):
            raise _mismatch(self._file)


def _mismatch(file: BinaryIO) -> CheckpointDamaged:
    return CheckpointDamaged(f"{Path(file.name).name} does not match its checksum")


@contextlib.contextmanager
def _open(path: Path) -> Iterator["io.BufferedReader[io.FileIO]"]:
    try:
        with io.BufferedReader(io.FileIO(path)) as file:
            yield file
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        raise CheckpointDamaged(f"{path.name} cannot be read: {error.strerror}") from None


@contextlib.contextmanager
def open_with_checksums(path: Path, table: ChecksumLocation) -> Iterator[BinaryIO]:
    """Open a checkpoint's data file. Reads stop at a bad checksum; leaving the `with` raises."""
    with _open(path) as file:
        file.seek(table["offset"])
        hashes = file.read()
        if xxh3_64_digest(hashes).hex() != table["hash"]:
            raise _mismatch(file)
        reader = _VerifyingReader(file, hashes, table["offset"])
        try:
            with io.BufferedReader(reader) as buffered:
                yield buffered
        finally:
            # torch's C++ code holds the reader, so a cycle through the error would never be freed.
            error, reader.error = reader.error, None
            if error:
                raise error from None


@contextlib.contextmanager
def open_verified(
    path: Path, table: ChecksumLocation | None, ranges: Iterable[range]
) -> Iterator[BinaryIO]:
    """Open a data file to read the tensors at `ranges`, which are checked in either way."""
    if table and xxh3_64:
        with open_with_checksums(path, table) as file:
            yield file
    else:
        verify_checksums(path, None, ranges)
        with _open(path) as file:
            yield file


def verify_checksums(path: Path, table: ChecksumLocation | None, ranges: Iterable[range]) -> None:
    """Raise `CheckpointDamaged` if byte ranges, of whole tensors, fail a file's checksums."""
    if table and xxh3_64:
        with open_with_checksums(path, table) as file:
            for span in ranges:
                file.seek(span.start)
                for start in span[::_READ_BYTES]:
                    file.read(min(_READ_BYTES, span.stop - start))
    else:
        with _open(path) as file:
            if not all(_has_valid_crcs(file, span) for span in ranges):
                raise _mismatch(file)


def _has_valid_crcs(file: BinaryIO, span: range) -> bool:
    """A file's data is one zip archive for each tensor, and each archive's end gives its length."""
    end = span.stop
    while end - span.start >= _ZIP_END.size:
        file.seek(end - _ZIP_END.size)
        signature, offset = _ZIP_END.unpack(file.read(_ZIP_END.size))
        start = end - _ZIP_END.size - offset
        if (
            signature != b"PK\x06\x07"
            or start < 0
            or not _is_valid_zip(FileRange(file, start, end))
        ):
            return False
        end = start
    return end == span.start


def _is_valid_zip(file: "FileRange") -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                # torch would take an entry with attributes for a folder, and leave its data unread.
                if entry.external_attr or entry.file_size != entry.compress_size:
                    return False
                with archive.open(entry) as data:
                    # zipfile compares the CRC at the end. A CRC of 0 means that torch wrote none.
                    while entry.CRC and data.read(_READ_BYTES):
                        pass
    except OSError:
        raise
    except Exception:  # noqa: BLE001 (whatever zipfile makes of damaged headers)
        return False
    return True


class FileRange(io.RawIOBase):
    """A byte range of a file, presented as a file of its own."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end

    def seekable(self) -> bool:
        """Return True, as zipfile needs."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Go to a position within the range, and return it."""
        position = (self._start, self._file.tell(), self._end)[whence] + offset
        return self._file.seek(min(max(position, self._start), self._end)) - self._start

    def read(self, size: int = -1) -> bytes:
        """Read up to the range's end."""
        left = self._end - self._file.tell()
        return self._file.read(left if size < 0 else min(size, left))
