"""The error that ezpz raises for bad input or an unfit machine."""

import errno
import sys
from collections.abc import Sequence

ZSTD_REMEDY = (
    "this engine cannot read zstd, so use Apptainer 1.4 or newer, "
    "or build the image with --compression gzip"
)


class EzpzError(RuntimeError):
    """One line that names the cause and the remedy. The CLI prints it with no traceback."""

    exit_status = 1


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    import difflib

    near = difflib.get_close_matches(word, choices, 1)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(choices)}"


def missing_extra_error(error: ImportError, extra: str) -> EzpzError:
    return EzpzError(
        f"{error.name} is not installed; run in an ezpz image, or install ezpz's `{extra}` extra"
    )


def is_zstd_error(complaint: str) -> bool:
    """An engine that cannot read zstd may call the image corrupted."""
    return "unknown compression algorithm" in complaint or "uses zstd compression" in complaint


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def has_crashed() -> bool:
    """At exit: whether an exception ended the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
