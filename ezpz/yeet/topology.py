"""How a broadcast's bytes are cut into chunks, stripes and lanes."""

import os

STRIPES = 2

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 4 << 20
# It stays in a core's cache from the socket through the hash to the file.
_LARGEST_PIECE = 256 << 10
_BYTES_PER_LANE = 64 << 20
_MOST_LANES_PER_STRIPE = 8


def chunk_size(size: int) -> int:
    """Small enough that the pipeline fills in a sliver of the time: about 1/1024 of the whole."""
    return min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, 1 << (max(size - 1, 0) >> 10).bit_length()))


def chunk_count(size: int) -> int:
    return -(-size // chunk_size(size))


def chunk_span(size: int, index: int) -> tuple[int, int]:
    """Return the chunk's offset and length."""
    offset = index * chunk_size(size)
    return offset, min(chunk_size(size), size - offset)


def piece_size(size: int) -> int:
    """So much is received, hashed and written at a time."""
    return min(chunk_size(size), _LARGEST_PIECE)


def lanes(size: int, cores: int | None = None) -> list[range]:
    """Return the chunks of each connection. Lane n is in stripe n % 2, and has its own thread.

    One thread hashes no faster than one core, so a fast link needs several.
    """
    by_cores, by_size = (cores or os.cpu_count() or 1) // 4, size // _BYTES_PER_LANE // STRIPES
    count = STRIPES * max(1, min(by_cores, by_size, _MOST_LANES_PER_STRIPE))
    return [range(lane, chunk_count(size), count) for lane in range(count)]
