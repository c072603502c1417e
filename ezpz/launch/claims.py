"""Shares the nodes and GPUs of one job among several launches, for `--claim`.

A claim is a lock on a range of bytes in one file, so it ends with the process that holds it.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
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

# Each host has a range of bytes in one file: one for each GPU, and the last for "someone is here".
_BYTES_PER_HOST = 256
_TURN_BYTE = 0  # Locked by the launch at the head of the queue.
_POLL_SECONDS = 0.25
# A killed launch's agents take a moment to end its ranks.
_SETTLE_SECONDS = 6


class ClaimedResources(NamedTuple):
    """The nodes, or the GPUs on them, that one launch has claimed for itself."""

    hosts: list[str]
    gpus: list[int] | None
    """The indices of the GPUs on each host, or None for whole nodes."""


class ResourceClaims:
    """One launch's locks on the nodes and GPUs of its job, which other launches respect."""

    def __init__(self, allocation: Allocation, env: Mapping[str, str]) -> None:
        self._allocation = allocation
        scheduler, store = active_scheduler(env), Store()
        job = (scheduler and scheduler.job_id(env)) or "no job"
        name = hashlib.sha256(job.encode()).hexdigest()[:16]
        # In the store, launches on other nodes see them too, but not every home has locks.
        try:
            store.make_folder(store.cache / "claims")
            self._open(store.cache / "claims" / name)
        except OSError:
            self._open(make_private_folder("/tmp") / "claims" / name)
        self._note = self._folder / f"{os.uname().nodename}-{os.getpid()}.json"

    def _open(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._file = folder, os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, _TURN_BYTE + 1)  # Raises if there are no locks.

    def _try_lock(self, start: int, count: int = 1) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, count, start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def mark_first_host_in_use(self, host: str) -> bool:
        """Mark a launch's first host as in use. Return False if another launch has marked it."""
        return self._try_lock(_first_byte(host) + _BYTES_PER_HOST - 1)

    def claim(self, nodes: int, gpus: int | None, on_wait: Callable[[], None]) -> ClaimedResources:
        """Wait for free nodes or GPUs and claim them. Launches queue, so a large one gets in."""
        share = self._try_to_claim(nodes, gpus)
        if not share:
            on_wait()
        while not share:
            time.sleep(_POLL_SECONDS)
            share = self._try_to_claim(nodes, gpus)
        dead = [note for note in self._folder.glob("*.json") if _overlaps(note, share)]
        self._note.write_text(json.dumps(share))
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN_BYTE)
        if dead:
            time.sleep(_SETTLE_SECONDS)
        for note in dead:
            note.unlink(missing_ok=True)
        return share

    def _try_to_claim(self, nodes: int, gpus: int | None) -> ClaimedResources | None:
        if not self._try_lock(_TURN_BYTE):
            return None
        if gpus is None:
            hosts = self._lock_free_hosts(nodes, 0, _BYTES_PER_HOST - 1)
            return ClaimedResources(hosts, None) if hosts else None
        firsts = range(self._allocation.gpus.count - gpus + 1)
        # One node is filled before the next is begun, which leaves whole ones for others.
        groups = [[host] for host in self._allocation.hosts] if nodes == 1 else [None]
        for among, first in itertools.product(groups, firsts):
            if hosts := self._lock_free_hosts(nodes, first, gpus, among):
                return ClaimedResources(hosts, list(range(first, first + gpus)))
        return None

    def _lock_free_hosts(
        self, nodes: int, first: int, count: int, among: Sequence[str] | None = None
    ) -> list[str]:
        hosts = []
        for host in among or self._allocation.hosts:
            if self._try_lock(_first_byte(host) + first, count):
                hosts.append(host)
            if len(hosts) == nodes:
                return hosts
        for host in hosts:
            fcntl.lockf(self._file, fcntl.LOCK_UN, count, _first_byte(host) + first)
        return []

    def release(self) -> None:
        """Give back the nodes and GPUs that this launch has claimed."""
        self._note.unlink(missing_ok=True)
        os.close(self._file)


def _first_byte(host: str) -> int:
    return (1 + int(hashlib.sha256(host.encode()).hexdigest()[:12], 16)) * _BYTES_PER_HOST


def _overlaps(note: Path, share: ClaimedResources) -> bool:
    """Return whether a note left by a killed launch names some of the same nodes or GPUs."""
    with contextlib.suppress(OSError, ValueError):
        hosts, gpus = read_json(note)
        has_same_gpus = gpus is None or share.gpus is None or bool({*gpus} & {*share.gpus})
        return has_same_gpus and bool({*hosts} & {*share.hosts})
    return False


def claim_resources(
    prepared: PreparedLaunch, stack: contextlib.ExitStack, env: MutableMapping[str, str]
) -> PreparedLaunch:
    """Wait for free nodes and GPUs, and return the launch on them. Closing `stack` frees them."""
    request, layout, image, context = prepared
    uses_gpus = wants_gpus(request, image, env)
    shares_node = uses_gpus and layout.per_node < context.allocation.gpus.count
    claims = ResourceClaims(context.allocation, env)
    stack.callback(claims.release)
    on_wait = functools.partial(print_log_line, "Waiting for free nodes or GPUs.")
    hosts, gpus = claims.claim(len(layout.hosts), layout.per_node if shares_node else None, on_wait)
    with_gpus = f" with GPUs {','.join(map(str, gpus))}" if gpus else ""
    print_log_line(f"Claimed {abbreviate_hosts(hosts)}{with_gpus}")
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # The job script's would be every launch's.
        env.pop(name, None)
    return prepare_launch(request._replace(claimed_hosts=hosts, claimed_gpus=gpus or ()), env)


def warn_if_launches_share_node(prepared: PreparedLaunch, stack: contextlib.ExitStack) -> None:
    """Warn if another launch of the same job is already running on this one's first node."""
    context, host = prepared.context, prepared.layout.hosts[0]
    with contextlib.suppress(OSError):
        claims = ResourceClaims(context.allocation, context.env)
        stack.callback(claims.release)
        if not claims.mark_first_host_in_use(host):
            remedy = "with --claim, each takes free nodes"
            print_log_line(f"Another launch is on {host} too; {remedy}.", "W")
