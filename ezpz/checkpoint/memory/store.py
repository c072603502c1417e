"""Keeps every rank's latest state on its own node and on one other, and resumes from there.

A *generation* is the state of all ranks at one step. A rank has two files, and begins to overwrite
the older only once the newer is whole on every node. So at any moment, one generation survives the
loss of any one node.
"""

import collections
import contextlib
import hashlib
import operator
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ezpz.checkpoint.memory.peers import WRITING_PREFIX, PeerAddress, PeerConnection, PeerServer
from ezpz.checkpoint.memory.room import measure_memory_room, spare_memory
from ezpz.checkpoint.memory.state_file import RankState, SavedState, StateFile, file_size_for
from ezpz.checkpoint.parts import Parts, require_finite
from ezpz.common.environment import MEMORY_VARIABLE, read_positive_number
from ezpz.distributed.collective_step import AllRanksRunner
from ezpz.distributed.devices import get_torch_device_type, synchronize
from ezpz.log import get_logger

logger = get_logger(__name__)

_LIMIT_VARIABLE = "EZPZ_MEMORY_CHECKPOINT_MB"
# With this file, memory serves only the directory that it was kept for, not a new one of its name.
_DIRECTORY_ID = ".in-memory"
_FILE_NAME = re.compile(r"step-(\d+)-(\w+)-rank-(\d+)")
_LEAST_LEFT = 0.05
_ROOM_CHECK_SECONDS = 1


class _Generation(NamedTuple):
    step: int
    writer: str
    """Tells the attempts apart, which may each have come to this step with other roundings."""

    def file_name(self, rank: int) -> str:
        return f"step-{self.step}-{self.writer}-rank-{rank}"


class _Role(NamedTuple):
    """What a rank needs to know of the others."""

    writer: str
    peer: PeerAddress | None
    leads_node: bool
    files_per_node: int


_Node = tuple[str, str]
_Sources = list[tuple[_Generation, list[PeerAddress]]]


def open_memory_checkpoints(root: Path, collective: AllRanksRunner) -> "MemoryCheckpoints | None":
    """Return the memory for a checkpoint directory, if the launch gave every node a folder."""
    given = os.environ.get(MEMORY_VARIABLE, "")
    is_off = os.environ.get(_LIMIT_VARIABLE, "").strip() == "0"

    def name_folder(has_memory: bool) -> str | None:
        if not has_memory:
            return None
        root.mkdir(parents=True, exist_ok=True)
        if not (root / _DIRECTORY_ID).exists():
            (root / _DIRECTORY_ID).write_text(os.urandom(8).hex())
        identity = (root.resolve(), (root / _DIRECTORY_ID).read_bytes(), collective.size)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    name = collective.run_and_reduce(
        lambda: bool(given) and Path(given).is_dir() and not is_off, operator.and_, name_folder
    )
    return MemoryCheckpoints(Path(given, name), root, collective) if name else None


class MemoryCheckpoints:
    """The recent states of one training, in `folder` on each node. All ranks make each call."""

    def __init__(self, folder: Path, root: Path, collective: AllRanksRunner) -> None:
        self._folder, self._root, self._collective = folder, root, collective
        self._limit = read_positive_number(os.environ, _LIMIT_VARIABLE, 1e12) * 1e6
        self._files: collections.deque[StateFile] = collections.deque()
        self._server: PeerServer | None = None
        self._peer: PeerConnection | None = None
        self._sender: threading.Thread | None = None
        self._saves = self._approved_size = 0
        self._room_checked_at = 0.0
        self.problem = ""
        """Why this rank can keep no more states in memory, once that is so."""
        self.cost = 0.0
        """The seconds that the last save took from the training."""
        self._role = collective.run_and_scatter(self._introduce, _assign_roles)

    @property
    def _address(self) -> PeerAddress | None:
        return self._server.address if self._server else None

    def _introduce(self) -> tuple[_Node, PeerAddress | None]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._collective.size > 1:
            self._server = PeerServer(self._folder)
        return (socket.gethostname(), str(self._folder)), self._address

    def resume(self, parts: Parts, earliest: int) -> int | None:
        """Restore the latest step that all ranks can have, if it is `earliest` or later."""
        collective = self._collective
        sources = collective.run_and_scatter(self._list_files, _find_whole_generations)
        resumed = None
        for generation, holders in sources:
            if generation.step >= earliest and self._restore(generation, holders, parts):
                resumed = generation
                break
        self._remove_files(but=f"step-{resumed.step}-{resumed.writer}-" if resumed else None)
        return resumed.step if resumed else None

    def _list_files(self) -> tuple[PeerAddress | None, list[str]]:
        names = [path.name for path in self._folder.iterdir()] if self._role.leads_node else []
        return self._address, names

    def _restore(self, generation: _Generation, holders: list[PeerAddress], parts: Parts) -> bool:
        # A `state_dict` may be a collective, so take them before anything that can fail.
        current = {label: part.state_to_save()[0] for label, part in parts.items()}
        path, found = self._folder / generation.file_name(self._collective.rank), []

        def read() -> tuple[int, str]:
            """Return whether this rank's state came from a peer, and why it has none."""
            why = ""
            for holder in [None, *holders]:
                try:
                    if holder:
                        with contextlib.closing(PeerConnection(holder)) as connection:
                            connection.fetch(path)
                    found.append(SavedState(path, parts, current))
                    return bool(holder), ""
                except Exception as error:  # noqa: BLE001 (the disk must still get its turn)
                    why = f"rank {self._collective.rank}: {error}"
            return 0, why

        fetched, why = self._collective.run_and_reduce(
            read, lambda one, two: (one[0] + two[0], one[1] or two[1]), lambda total: total
        )
        if why:
            logger.warning("Step %d in memory cannot be used (%s).", generation.step, why)
            return False
        found[0].restore()
        whose = f"; {fetched} of {self._collective.size} ranks had it from a peer" * bool(fetched)
        logger.info("Resumed step %d from memory%s.", generation.step, whose)
        return True

    def _remove_files(self, but: str | None) -> None:
        """Remove this node's files, except those with this in their name."""
        for path in self._folder.iterdir() if self._role.leads_node else ():
            if not but or but not in path.name:
                path.unlink(missing_ok=True)

    @property
    def is_sending(self) -> bool:
        """Whether this rank's last state is still on its way to the peer."""
        return bool(self._sender and self._sender.is_alive())

    def save(self, parts: Parts, step: int, allow_nonfinite: str | Iterable[str]) -> None:
        """Copy the state to memory, and start to send it on. No rank may still be sending."""
        synchronize()  # The step's own work is no cost of the save.
        began, states = time.perf_counter(), []

        def collect() -> int:
            states.append(RankState(parts))
            require_finite(parts, states[0].tensors, allow_nonfinite, step, self._root)
            return file_size_for(states[0].size)

        largest = self._collective.run_and_reduce(collect, max, lambda size: size)
        collected = time.perf_counter()
        if self._saves == 1:  # Now that this attempt has a whole generation of its own.
            self._collective.on_every_rank(lambda: self._remove_files(but=self._role.writer))
        if largest > 1.01 * self._approved_size:
            self._approved_size = largest
            self.problem = self._collective.run_and_reduce(self._check_fit, max, lambda why: why)
        if self.problem:
            return
        name = _Generation(step, self._role.writer).file_name(self._collective.rank)
        try:
            file = self._next_file(states[0], WRITING_PREFIX + name)
            # Taking the memory is slow, but is done once and says nothing of later saves.
            allocated = time.perf_counter()
            file.write(states[0])
        except (OSError, RuntimeError) as error:
            self.problem = f"{socket.gethostname()} has no room for it ({error})"
            return
        finally:
            self._saves += 1
        self.cost = collected - began + time.perf_counter() - allocated
        self._sender = threading.Thread(None, self._send, "ezpz-sender", [file, name], daemon=True)
        self._sender.start()

    def _check_fit(self) -> str:
        """Return why this node cannot hold all its files, or nothing if it can."""
        needed, held = self._approved_size * self._role.files_per_node, 0
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                held += path.stat().st_size
        room = min(spare_memory(held), shutil.disk_usage(self._folder).free + held, self._limit)
        if needed <= room:
            return ""
        host = socket.gethostname()
        return f"it needs {needed / 1e6:,.1f} MB on {host}, which can spare {room / 1e6:,.1f} MB"

    def _next_file(self, state: RankState, name: str) -> StateFile:
        oldest = self._files.popleft() if len(self._files) == 2 else None
        if oldest and oldest.has_room_for(state):
            oldest.rename(name)
            self._files.append(oldest)
        else:
            if oldest:
                oldest.remove()
            self._files.append(StateFile(self._folder / name, state))
        return self._files[-1]

    def _send(self, file: StateFile, name: str) -> None:
        began = time.thread_time()
        try:
            content = file.seal()
            file.rename(name)
            if self._role.peer:
                self._peer = self._peer or PeerConnection(self._role.peer)
                self._peer.store(name, content)
        except OSError as error:
            where = self._role.peer.host if self._role.peer else "its own memory"
            self.problem = f"{socket.gethostname()} could not send it to {where} ({error!r})"
        if get_torch_device_type() == "cpu":  # Receiving takes about as long as sending.
            self.cost += (time.thread_time() - began) * (2 if self._role.peer else 1)

    def watch_room(self) -> None:
        """Set `problem` if the node is nearly out of memory. This waits for no other rank."""
        if self._role.leads_node and time.monotonic() > self._room_checked_at + _ROOM_CHECK_SECONDS:
            self._room_checked_at, room = time.monotonic(), measure_memory_room()
            if room.available < _LEAST_LEFT * room.total:
                left = f"{room.available / 1e6:,.0f} MB"
                self.problem = f"{socket.gethostname()} has only {left} of memory left"

    def discard(self) -> None:
        """Free the memory, once a checkpoint on disk has taken its place or it cannot be kept."""
        self._collective.on_every_rank(self._sender.join if self._sender else bool)
        self.close()
        while self._files:
            self._files.pop().remove()
        self._collective.on_rank_zero(lambda: (self._root / _DIRECTORY_ID).unlink(missing_ok=True))
        if self._role.leads_node:
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        """Close this rank's connections, and leave the files for the next attempt."""
        for end in (self._server, self._peer):
            if end:
                end.close()


def _assign_roles(ranks: list[tuple[_Node, PeerAddress | None]]) -> list[_Role]:
    by_node = collections.defaultdict(list)
    for rank, (node, _) in enumerate(ranks):
        by_node[node].append(rank)
    nodes, writer, roles = list(by_node.values()), os.urandom(4).hex(), {}
    files = max(map(len, nodes)) * (4 if len(nodes) > 1 else 2)
    for number, own in enumerate(nodes):
        # Neighbours may share a blade or a power supply, so the peer is far away.
        others = nodes[(number + len(nodes) // 2) % len(nodes)]
        for place, rank in enumerate(own):
            peer = None if others is own else ranks[others[place % len(others)]][1]
            roles[rank] = _Role(writer, peer, place == 0, files)
    return [roles[rank] for rank in range(len(ranks))]


def _find_whole_generations(listings: list[tuple[PeerAddress | None, list[str]]]) -> list[_Sources]:
    """Return for each rank the whole generations, newest first, and who has its file of each."""
    holders: dict[_Generation, dict[int, list[PeerAddress]]] = collections.defaultdict(dict)
    for address, names in listings:
        for match in filter(None, map(_FILE_NAME.fullmatch, names)):
            own = holders[_Generation(int(match[1]), match[2])].setdefault(int(match[3]), [])
            own += [address] if address else []
    whole = sorted((key for key in holders if len(holders[key]) == len(listings)), reverse=True)
    if holders and not whole:
        logger.warning("No step is whole in memory, as when a node is lost with its peer.")
    return [[(key, holders[key][rank]) for key in whole] for rank in range(len(listings))]
