"""The errors that ezpz shows to users, and helpers that word and recognise them."""

import errno
import sys
from collections.abc import Sequence

ZSTD_REMEDY = (
    "this engine cannot read zstd, so use Apptainer 1.4 or newer, "
    "or build the image with --compression gzip"
)


class EzpzError(RuntimeError):
    """An error from bad input or an unfit machine.

    Its message is one line that names the cause and the remedy. The CLI prints it with no
    traceback.
    """

    exit_status = 1


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    """Return a hint for a misspelt name: the closest valid choice, or else all of them."""
    import difflib

    near = difflib.get_close_matches(word, choices, 1)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(choices)}"


def missing_extra_error(error: ImportError, extra: str) -> EzpzError:
    """Return the error for a package that one of ezpz's optional extras would install."""
    return EzpzError(
        f"{error.name} is not installed; run in an ezpz image, or install ezpz's `{extra}` extra"
    )


def is_zstd_error(complaint: str) -> bool:
    """Whether a container engine's error output means that it cannot read zstd images."""
    return "unknown compression algorithm" in complaint or "uses zstd compression" in complaint


def is_disk_full(error: BaseException) -> bool:
    """Whether an exception comes from a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_crashing() -> bool:
    """Whether an uncaught exception is ending this program. It is meant for exit handlers."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


class UsageError(EzpzError):
    """The error for a command line that ezpz cannot accept. Its exit status is 2."""

    exit_status = 2
