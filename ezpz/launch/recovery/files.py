"""What `--auto-retry` leaves on disk: its hosts, its bad nodes and each attempt's log."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from ezpz.cluster.schedulers import active_scheduler
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.text import read_text
from ezpz.images.store import Store


class FailoverFiles:
    """An earlier launch of the same job keeps its logs and its bad nodes."""

    def __init__(self, log_dir: Path | None, warn: Callable[[str], None]) -> None:
        self._folder = _make_folder(log_dir, warn)
        self._earlier_logs = len(list(self._folder.glob("attempt-*.log")))
        self._earlier_bad = read_text(self._folder / "bad_nodes.txt").split()

    def open_log(self, attempt: int) -> BinaryIO:
        name = f"attempt-{self._earlier_logs + attempt + 1}.log"
        return open(self._folder / name, "ab", buffering=0, opener=_not_through_a_link)

    def write_active(self, hosts: Sequence[str]) -> None:
        self._write("active.hostfile", hosts)

    def write_bad(self, hosts: Sequence[str]) -> None:
        self._write("bad_nodes.txt", [*self._earlier_bad, *hosts])

    def _write(self, name: str, hosts: Sequence[str]) -> None:
        with atomic_write(self._folder / name, is_durable=False) as partial:
            partial.write_text("".join(f"{host}\n" for host in hosts))


def _not_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _make_folder(log_dir: Path | None, warn: Callable[[str], None]) -> Path:
    scheduler = active_scheduler(os.environ)
    job_id = (scheduler and scheduler.job_id(os.environ)) or str(os.getpid())
    name = "failover-" + re.sub(r"[^\w\[\]-]", "_", job_id.partition(".")[0])
    refusal = None
    for parent in (Path("logs"), log_dir or Store().home / f"logs-{os.getuid()}"):
        try:
            (parent / name).mkdir(parents=True, exist_ok=True)
            open(parent / name / "bad_nodes.txt", "ab", opener=_not_through_a_link).close()
        except OSError as error:
            refusal = f"cannot write to {parent}: {error.strerror}"
        else:
            if refusal:
                warn(f"{refusal}, so its files go to {parent / name}")
            return parent / name
    raise EzpzError(f"--auto-retry {refusal}; give --log-dir a folder for its files")
