"""A launch's folder in a node's memory, where the ranks keep state from one attempt to the next.

An agent holds a lock on the folder, and removes it as it ends, unless it is told to leave it for
the next agent. If an agent is killed, the CLI has the folder removed. If the CLI is killed too, a
small reaper does that. If even the reaper is, the next launch on the node does.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from ezpz.common import files, processes
from ezpz.common.commands import node_module_argv
from ezpz.control import messages

_PARENT, _KIND = "/dev/shm", "memory"
_POLL_SECONDS = 0.2


def _folder_of(launch_id: str) -> Path:
    node = zlib.crc32(os.fsencode(os.uname().nodename))  # Containers may share one /dev/shm.
    return files.usable_user_folder(_PARENT) / _KIND / f"{launch_id}-{node:08x}"


class MemoryFolder:
    """An agent's hold on the folder. `path` is None until it has one."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.is_to_stay = False
        """Whether to leave the folder for the launch's next agent."""
        self._hold, self._reaper = contextlib.ExitStack(), contextlib.ExitStack()

    def overhear(self, message: messages.Message) -> bool:
        """Follow the CLI's wishes for the folder. Return whether the message has no other use."""
        match message:
            case messages.HoldMemoryFolder(launch_id, patience):
                with contextlib.suppress(OSError):  # The ranks can do without it.
                    if _has_memory_file_system():
                        self._take(launch_id, patience)
                return True
            case messages.EndJob(keeps_memory):
                self.is_to_stay = keeps_memory
        return False

    def _take(self, launch_id: str, patience: float) -> None:
        siblings = files.make_private_folder(_PARENT) / _KIND
        siblings.mkdir(exist_ok=True)
        path = _folder_of(launch_id)
        with files.file_lock(siblings, flags=os.O_RDONLY):
            path.mkdir(mode=0o700, exist_ok=True)
            self._hold.enter_context(files.file_lock(path, shared=True, flags=os.O_RDONLY))
        self.path = path
        reaper = subprocess.Popen(
            [*node_module_argv(__name__), str(path), str(patience)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        self._reaper.callback(reaper.wait)
        self._reaper.callback(reaper.kill)

    def release(self) -> bool:
        """Remove the folder, unless it is to stay and has files. Return whether it is gone."""
        with contextlib.suppress(OSError):
            if self.path and self.is_to_stay and any(self.path.iterdir()):
                if "SLURM_STEP_ID" in os.environ:  # Slurm would take seconds to kill it.
                    self._reaper.close()
                return False
        self._hold.close()
        if self.path:
            _remove_unless_held(self.path)  # A later agent may hold it by now.
        self._reaper.close()
        return True


def _has_memory_file_system() -> bool:
    with contextlib.suppress(OSError):
        rows = map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines())
        place = os.fsencode(os.path.realpath(_PARENT))
        return [row[2] for row in rows if row[1] == place][-1:] == [b"tmpfs"]
    return False


def empty_memory_folder(folder: Path) -> None:
    """Remove the files in a launch's folder, and leave the folders that its ranks may be using."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                Path(parent, name).unlink()


def remove_memory_folder(launch_id: str) -> None:
    """Remove the folder that a launch's agent has left on this node."""
    _remove_unless_held(_folder_of(launch_id))


def remove_stale_memory_folders() -> None:
    """Remove the folders that have neither an agent nor a reaper, which killed launches left."""
    with contextlib.suppress(OSError):
        for folder in (files.usable_user_folder(_PARENT) / _KIND).iterdir():
            if _is_abandoned(folder) and not _has_reaper(folder):
                _remove_unless_held(folder)


def _has_reaper(folder: Path) -> bool:
    lines = (processes.read_procfs_list(pid, "cmdline") for pid in processes.process_table())
    return any(__name__ in words and str(folder) in words for words in lines)


@contextlib.contextmanager
def _holding_alone(folder: Path) -> Iterator[None]:
    # The outer lock keeps one such look from taking another for an agent.
    with (
        files.file_lock(folder.parent, flags=os.O_RDONLY),
        files.file_lock(folder, wait=False, flags=os.O_RDONLY),
    ):
        yield


def _remove_unless_held(folder: Path) -> None:
    with contextlib.suppress(OSError), _holding_alone(folder):
        files.remove_tree(folder)


def _is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(OSError), _holding_alone(folder):
        return True
    return False


def main(arguments: list[str]) -> int:
    """Once the agent has ended, remove its folder unless another takes it: `FOLDER SECONDS`."""
    folder = Path(arguments[0])
    for number in processes.JOB_SIGNALS:  # A scheduler may send them to every process.
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    deadline = time.monotonic() + float(arguments[1])
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if not _is_abandoned(folder):
            return 0
    _remove_unless_held(folder)
    return 0
