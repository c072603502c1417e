"""Appending to a file on a disk that may be full."""

import os


def append_whole(descriptor: int, data: bytes) -> None:
    """Append all of `data` to a file that was opened for appending, or raise and append nothing."""
    written = 0
    try:
        while written < len(data):  # After a short write, the next one gives the reason.
            written += os.write(descriptor, data[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
        raise
