"""Keeps an image's file in the store while a job may need it for another attempt."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from ezpz.common.files import is_abandoned, process_tag

_RENEW_SECONDS, _LAPSE_SECONDS = 60, 600


def removal_note(sif: Path) -> Path:
    """It says that the file is to go with its last lease."""
    return sif.with_name(f".{sif.stem}.removed")


def is_leased(sif: Path) -> bool:
    for lease in sif.parent.glob(f".{sif.stem}.lease.*"):
        with contextlib.suppress(OSError, ValueError):
            if not is_abandoned(lease, lease.suffix[1:], _LAPSE_SECONDS):
                return True
            lease.unlink()
    return False


def finish_removal(sif: Path) -> None:
    with contextlib.suppress(OSError):
        if removal_note(sif).exists() and not is_leased(sif):
            sif.unlink(missing_ok=True)
            removal_note(sif).unlink()


@contextlib.contextmanager
def leasing(sif: Path) -> Iterator[None]:
    """In a store that this user cannot write, it does nothing."""
    lease, has_ended = sif.with_name(f".{sif.stem}.lease.{process_tag()}"), threading.Event()

    def renew() -> None:
        while not has_ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                lease.touch()

    with contextlib.suppress(OSError):
        lease.touch()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        with contextlib.suppress(OSError):
            lease.unlink()
        finish_removal(sif)
