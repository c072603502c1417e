"""Prepares a launch beside others in the same job."""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation
from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.schedulers import active_scheduler
from ezpz.common.files import make_private_folder
from ezpz.common.output import print_log_line
from ezpz.common.text import read_json
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.resources import wants_gpus
from ezpz.store import Store

# MERGED ezpz.launch.planning.claims
# Shares a job's nodes and GPUs among launches. The shares are locks, which end with a process.

# Each host has a range of bytes in one file: one for each GPU, and the last for "someone is here".
_RANGE = 256
_TURN = 0
_LOOK_SECONDS = 0.25
# A killed launch's agents take a moment to end its ranks.
_SETTLE_SECONDS = 6


class ClaimedResources(NamedTuple):
    hosts: list[str]
    gpus: list[int] | None
    """Their places among those that each of the hosts shows. None: whole nodes."""


class ResourceClaims:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        scheduler = active_scheduler(os.environ)
        job = (scheduler and scheduler.job_id(os.environ)) or "no job"
        name = hashlib.sha256(job.encode()).hexdigest()[:16]
        # In the store, launches on other nodes see them too, but not every home has locks.
        try:
            (store := Store()).make_folder(store.cache / "claims")
            self._open(store.cache / "claims" / name)
        except OSError:
            self._open(make_private_folder("/tmp") / "claims" / name)
        self._note = self._folder / f"{os.uname().nodename}-{os.getpid()}.json"

    def _open(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._file = folder, os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, _TURN + 1)

    def _lock(self, operation: int, host: str, first: int, count: int = 1) -> bool:
        start = (1 + int(hashlib.sha256(host.encode()).hexdigest()[:12], 16)) * _RANGE + first
        flags = operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._file, flags, count, start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def has_company(self, host: str) -> bool:
        """Return whether another launch of this job began on that host and is still there."""
        return not self._lock(fcntl.LOCK_EX, host, _RANGE - 1)

    def take(self, nodes: int, gpus: int | None, on_wait: Callable[[], None]) -> ClaimedResources:
        """Wait for a share. Launches take turns at waiting, so a large one is not passed over."""
        has_waited = False
        while not self._take_turn() or not (share := self._try(nodes, gpus)):
            if not has_waited:
                on_wait()
            has_waited = True
            time.sleep(_LOOK_SECONDS)
        dead = [note for note in self._folder.glob("*.json") if _overlaps(note, share)]
        self._note.write_text(json.dumps(share))
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
        if dead:
            time.sleep(_SETTLE_SECONDS)
        for note in dead:
            note.unlink(missing_ok=True)
        return share

    def _take_turn(self) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _TURN)
            return True
        return False

    def _try(self, nodes: int, gpus: int | None) -> ClaimedResources | None:
        if gpus is None:
            hosts = self._free_hosts(nodes, 0, _RANGE - 1)
            return ClaimedResources(hosts, None) if hosts else None
        firsts = range(self._allocation.gpus.count - gpus + 1)
        # One node is filled before the next is begun, which leaves whole ones for others.
        groups = [[host] for host in self._allocation.hosts] if nodes == 1 else [None]
        for among, first in ((among, first) for among in groups for first in firsts):
            if hosts := self._free_hosts(nodes, first, gpus, among):
                return ClaimedResources(hosts, list(range(first, first + gpus)))
        return None

    def _free_hosts(
        self, nodes: int, first: int, count: int, among: Sequence[str] | None = None
    ) -> list[str]:
        hosts = []
        for host in among or self._allocation.hosts:
            if self._lock(fcntl.LOCK_EX, host, first, count):
                hosts.append(host)
            if len(hosts) == nodes:
                return hosts
        for host in hosts:
            self._lock(fcntl.LOCK_UN, host, first, count)
        return []

    def release(self) -> None:
        self._note.unlink(missing_ok=True)
        os.close(self._file)


def _overlaps(note: Path, share: ClaimedResources) -> bool:
    """Whoever wrote such a note has lost its locks without giving them back."""
    with contextlib.suppress(OSError, ValueError):
        hosts, gpus = read_json(note)
        has_same_gpus = gpus is None or share.gpus is None or bool({*gpus} & {*share.gpus})
        return has_same_gpus and bool({*hosts} & {*share.hosts})
    return False


# MERGED ezpz.launch.sharing
# Prepares a launch beside others in the same job.


def claim_resources(prepared: PreparedLaunch, stack: contextlib.ExitStack) -> PreparedLaunch:
    """Return the launch on nodes and GPUs that it has to itself until `stack` ends."""
    allocation, layout, request = prepared.here.allocation, prepared.layout, prepared.request
    uses_gpus = wants_gpus(request, prepared.image, os.environ)
    gpus = layout.per_node if uses_gpus and layout.per_node < allocation.gpus.count else None
    claims = ResourceClaims(allocation)
    stack.callback(claims.release)
    share = claims.take(
        len(layout.hosts), gpus, lambda: print_log_line("Waiting for free nodes or GPUs.")
    )
    part = f" with GPUs {','.join(map(str, share.gpus))}" if share.gpus else ""
    print_log_line(f"Claimed {abbreviate_hosts(share.hosts)}{part}")
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # The job script's would be every launch's.
        os.environ.pop(name, None)
    return prepare_launch(
        request._replace(claimed_hosts=share.hosts, claimed_gpus=share.gpus or ())
    )


def warn_if_node_is_shared(prepared: PreparedLaunch, stack: contextlib.ExitStack) -> None:
    with contextlib.suppress(OSError):
        claims, host = ResourceClaims(prepared.here.allocation), prepared.layout.hosts[0]
        stack.callback(claims.release)
        if claims.has_company(host):
            print_log_line(
                f"Another launch is on {host} too; with --claim, each takes free nodes.", "W"
            )
