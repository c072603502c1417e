"""Where a launch's metrics are, and how far they have got."""

import contextlib
import json
import os
from pathlib import Path

from ezpz.images.store import Store

_TAIL_BYTES = 1 << 18
_COUNTERS = ("global_step", "train_step", "step", "iteration", "iter", "epoch")


def metrics_note(launch: str) -> Path:
    return Store().cache / "metrics" / launch


def metrics_files(launch: str) -> list[str]:
    """A file that was moved is noted again, in its new place."""
    with contextlib.suppress(OSError):
        paths = os.fsdecode(metrics_note(launch).read_bytes()).splitlines()
        return list(filter(os.path.isfile, dict.fromkeys(paths)))
    return []


def last_step(files: list[str]) -> int | None:
    steps = (step for file in files if (step := _last_step_in(Path(file))) is not None)
    return max(steps, default=None)


def _last_step_in(file: Path) -> int | None:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        for line in reversed(stream.read().splitlines()):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                record = json.loads(line)
                values = {k.rpartition("/")[2]: v for k, v in record["metrics"].items()} | record
                return int([values[name] for name in _COUNTERS if name in values][0])  # noqa: RUF015
    return None
