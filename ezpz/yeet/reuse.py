"""Fills a new image's copy from the images that a node already has, as far as they agree.

A build appends to the file system that it starts from, so related images begin with the same bytes.
Only what comes before the file system in the SIF may have grown or shrunk.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.sif import squashfs_offset
from ezpz.yeet import chunks
from ezpz.yeet.chunks import DIGEST_BYTES, Chunk, ChunkStore, FileSpan

_SAMPLES = 16
_MOST_IMAGES = 8


class _Donor:
    def __init__(self, descriptor: int, shift: int, size: int, manifest: bytes) -> None:
        self._descriptor, self._shift = descriptor, shift
        self._size, self._manifest = size, manifest
        count = chunks.chunk_count(size)
        self._step = max(1, count // _SAMPLES)
        # The first chunk has the headers, which always differ.
        self.matches = [index for index in range(1, count, self._step) if self._has(index)]

    def _chunk(self, index: int) -> Chunk:
        offset, length = chunks.chunk_span(self._size, index)
        digest = self._manifest[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
        return Chunk(FileSpan(self._descriptor, max(0, offset + self._shift), length), digest)

    def _has(self, index: int) -> bool:
        chunk = self._chunk(index)
        return hashlib.sha256(chunk.data).digest() == chunk.digest

    def give(self, store: ChunkStore, lane: range) -> None:
        end = self.matches[-1] + self._step
        with contextlib.suppress(OSError):  # What cannot be read here comes over the network.
            for index in store.missing(index for index in lane if index < end):
                store.put(index, self._chunk(index))


def reuse_image_chunks(
    images: Sequence[Path], store: ChunkStore, manifest: bytes, offset: int
) -> None:
    """Fill a new image's copy with the matching chunks of the most similar of `images`.

    Each chunk is checked against `manifest`. `offset` is where the new image's file system begins.
    """
    with contextlib.ExitStack() as stack:
        donors = []
        for image in sorted(images, key=_age)[:_MOST_IMAGES]:
            with contextlib.suppress(OSError, EzpzError):  # It may be evicted, or damaged.
                descriptor = stack.enter_context(image.open("rb")).fileno()
                shift = squashfs_offset(image) - offset
                donors.append(_Donor(descriptor, shift, store.size, manifest))
        best = max(donors, key=lambda donor: len(donor.matches), default=None)
        if best and best.matches:
            lanes = chunks.chunk_indexes_by_connection(store.size)
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(lambda lane: best.give(store, lane), lanes))


def _age(image: Path) -> float:
    try:
        return -os.lstat(image).st_mtime
    except OSError:
        return 0
