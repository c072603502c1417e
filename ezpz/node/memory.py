"""A launch's folder in a node's memory, where the ranks keep state from one attempt to the next.

An agent holds a lock on the folder, and may leave it behind for the next agent. So that none is
left for good, the CLI has it removed at the launch's end. If the CLI is killed too, a small reaper
does that. If even the reaper is, the next launch on the node does.
"""

import contextlib
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

from ezpz.common import files
from ezpz.common.commands import node_module_argv

_PARENT, _KIND = "/dev/shm", "memory"
_POLL_SECONDS = 0.2


def _folder_of(launch_id: str) -> Path:
    node = zlib.crc32(os.fsencode(os.uname().nodename))  # Containers may share one /dev/shm.
    return files.usable_user_folder(_PARENT) / _KIND / f"{launch_id}-{node:08x}"


class MemoryFolder:
    """An agent's hold on the folder, which it makes if need be. That may raise `OSError`.

    If the agent ends and no other takes the folder within `patience` seconds, it is removed.
    """

    def __init__(self, launch_id: str, patience: float) -> None:
        siblings = files.make_private_folder(_PARENT) / _KIND
        siblings.mkdir(exist_ok=True)
        self.path, self._hold = _folder_of(launch_id), contextlib.ExitStack()
        with files.file_lock(siblings, flags=os.O_RDONLY):
            self.path.mkdir(mode=0o700, exist_ok=True)
            self._hold.enter_context(files.file_lock(self.path, shared=True, flags=os.O_RDONLY))
        self.path.chmod(0o700)
        self._reaper = subprocess.Popen(
            [*node_module_argv(__name__), str(self.path), str(patience)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def remove(self) -> None:
        """Remove the folder, unless a later agent of the launch holds it by now."""
        self._hold.close()
        _remove_unless_held(self.path)
        self._reaper.kill()
        self._reaper.wait()


def has_memory_file_system() -> bool:
    """Return whether this node has a /dev/shm that is held in memory."""
    with contextlib.suppress(OSError):
        rows = map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines())
        place = os.fsencode(os.path.realpath(_PARENT))
        return [row[2] for row in rows if row[1] == place][-1:] == [b"tmpfs"]
    return False


def remove_memory_folder(launch_id: str) -> None:
    """Remove the folder that a launch's agent has left on this node."""
    _remove_unless_held(_folder_of(launch_id))


def remove_stale_memory_folders() -> None:
    """Remove the folders that no agent holds, which killed launches have left."""
    with contextlib.suppress(OSError):
        files.clear_work_folders(_KIND, _PARENT)


def _remove_unless_held(folder: Path) -> None:
    with (
        contextlib.suppress(OSError),
        files.file_lock(folder.parent, flags=os.O_RDONLY),
        files.file_lock(folder, wait=False, flags=os.O_RDONLY),
    ):
        files.remove_tree(folder)


def _is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(OSError), files.file_lock(folder, wait=False, flags=os.O_RDONLY):
        return True
    return False


def main(arguments: list[str]) -> int:
    """Once the agent has ended, remove its folder unless another takes it: `FOLDER SECONDS`."""
    folder = Path(arguments[0])
    sys.stdin.read()
    deadline = time.monotonic() + float(arguments[1])
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if not _is_abandoned(folder):
            return 0
    _remove_unless_held(folder)
    return 0
