"""A submitted run's snapshot: copies of its files, and the rule for when a copy is read.

A job works in the user's folder, so its results go where they always do. If a file there has
changed since the submission, either the user has edited it, and the run reads the copy, or the run
wrote it, and the copy is released for good.

`snapshot_view` sees what the run's Python writes. What a shell or a C library writes is judged by
the file's kind and the time of the change, so each job keeps a timeline of what it was running.

This is copied into the ranks' Pythons, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from io import FileIO
from os import stat  # `snapshot_view` replaces the one in `os`.
from stat import S_ISREG

FOLDER_VARIABLE = "EZPZ_RUN_SNAPSHOT"
TIMELINE_VARIABLE = "EZPZ_RUN_TIMELINE"
"""Names the job's timeline if its command is no Python, so that its Pythons note their times."""

TEXT, SCRIPTED, BINARY = "text", "scripted", "binary"
"""The kinds of file. A scripted one is text that a shell script of the run may write."""

LAUNCH, PROGRAM, SHELL, PYTHON, OVER = "launch", "program", "shell", "python", "over"
"""What a job runs: ezpz alone, a command that is Python, a shell, a shell's Python, or nothing."""

HEARTBEAT_SECONDS = 30
"""How often a job touches its timeline, whose time then shows when a killed job ended."""

_LATEST_RANK_SECONDS = 120
_CLOCK_TICK = 0.02


def snapshot_copy_path(folder: str, path: str) -> str:
    """Return where the snapshot in `folder` keeps its copy of the file at an absolute path."""
    return f"{folder}/files{path}"


class Snapshot:
    """A submitted run's copies of the user's files, by their absolute and real paths."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        # `shared` is the folder where a project's runs tell each other what they write.
        taken, self.root, self.shared, *rows = os.fsdecode(_read(f"{folder}/index")).split("\0")
        self._taken = float(taken)
        self.files: dict[str, tuple[str, int, int]] = {}  # Kind, size and mtime, as submitted.
        for row in rows:
            kind, size, modified, path = row.split(" ", 3)
            self.files[path] = (kind, int(size), int(modified))
        self._edited_at: dict[str, float | None] = {}

    def copy_of(self, path: str) -> str:
        """Return the path of a file's copy, which exists until the file is released."""
        return snapshot_copy_path(self.folder, path)

    def released_copy_of(self, path: str) -> str:
        """Return where a file's copy is moved when the run takes the file over."""
        return f"{self.folder}/released/{_flat_name(path)}"

    def is_released(self, path: str) -> bool:
        """Return whether the run has taken a file over, and so no longer reads its copy."""
        return not os.path.exists(self.copy_of(path))

    def is_edited(self, path: str) -> bool:
        """Return whether the user has changed or removed a file. If the run did, release it."""
        try:
            status = stat(path)
            if (status.st_size, status.st_mtime_ns) == self.files[path][1:]:
                return False
            changed: float | None = status.st_ctime
        except (FileNotFoundError, NotADirectoryError):
            changed = None
        except OSError:  # The program gets the same error.
            return False
        if self.is_released(path):
            return False
        if self._edited_at.get(path, 0) != changed:
            by_run = (
                self._has_run_changed(path, changed) if changed else self._has_run_removed(path)
            )
            if by_run or self._is_shared(path):
                if changed:
                    self.say_once(f"{path} is taken to be a run's own work, and is read as it is")
                self.release(path)
                return False
            self._edited_at[path] = changed
        return True

    def release(self, path: str) -> None:
        """Make a file the run's own: from now on, every job reads what is in the user's folder."""
        with contextlib.suppress(FileNotFoundError):
            try:
                os.replace(self.copy_of(path), self.released_copy_of(path))
            except OSError:  # Removing needs no space.
                os.unlink(self.copy_of(path))

    def keep_edit(self, path: str) -> None:
        """Save the user's edit of a file that the run is about to replace."""
        if is_regular_file(path) and self.differs(path):
            self.mark_edited(path)
            self.save_replaced(path, _read(path))

    def mark_edited(self, path: str) -> None:
        """Remember that the user, and not the run, has changed or removed a file."""
        with contextlib.suppress(OSError):
            FileIO(f"{self.folder}/edited/{_flat_name(path)}", "w").close()

    def _was_edited(self, path: str) -> bool:
        return os.path.exists(f"{self.folder}/edited/{_flat_name(path)}")

    def put_back(self, path: str) -> None:
        """Write the copy over an edited file, which the run is about to change in place."""
        with FileIO(path, "w") as file:
            file.write(_read(self.copy_of(path)))

    def differs(self, path: str) -> bool:
        """Return whether a file's content differs from its copy's, whatever their times."""
        with contextlib.suppress(OSError):
            is_as_long = stat(path).st_size == self.files[path][1]
            return not is_as_long or _read(path) != _read(self.copy_of(path))
        return True

    def save_replaced(self, path: str, content: bytes) -> None:
        """Keep the user's edited content of a file in the store, and tell them where."""
        kept = f"{self.folder}/replaced{path}"
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        with FileIO(kept, "w") as file:
            file.write(content)
        self.say_once(f"the run replaces {path}, which was edited; the edit is kept in {kept}")

    def mark_shared(self, path: str) -> None:
        """Tell the other runs that have a copy of this file that a run writes it.

        It may collect a sweep's results, or name the latest checkpoint. A file that the user has
        edited is a setting instead, of which each run has its own.
        """
        with contextlib.suppress(OSError):
            if not (path in self.files and self._was_edited(path)):
                os.utime(f"{self.shared}/{_flat_name(path)}")

    def _is_shared(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return stat(f"{self.shared}/{_flat_name(path)}").st_mtime >= self._taken // 1
        return False

    def say_once(self, text: str) -> None:
        """Print a line, unless another rank or job of the run has."""
        with contextlib.suppress(OSError):
            FileIO(f"{self.folder}/said/{_flat_name(text)}", "x").close()
            print(f"ezpz: {text}", file=sys.stderr)

    def classify_changes(self) -> None:
        """Decide for every changed file who changed it, before a later change hides the time."""
        for path in self.files:
            self.is_edited(path)

    def new_timeline(self, name: str) -> str:
        """Create a launch's timeline, which other runs see too, and return its path."""
        shared, own = f"{self.shared}/timelines/{name}", f"{self.folder}/timelines/{name}"
        os.makedirs(os.path.dirname(shared), exist_ok=True)
        FileIO(shared, "x").close()
        os.symlink(shared, own)
        return own

    def _has_run_removed(self, path: str) -> bool:
        """Judge a removal by its folder's time, and remember if it was the user's."""
        if self._was_edited(path):
            return False
        folder, changed = path, None
        while changed is None:
            folder = os.path.dirname(folder)
            with contextlib.suppress(OSError):
                changed = stat(folder).st_ctime
        if self._has_run_changed(path, changed):
            return True
        self.mark_edited(path)
        return False

    def _has_run_changed(self, path: str, changed: float) -> bool:
        """Judge a change that no Python of the run made, by its time."""
        kind = self.files[path][0]
        if kind == TEXT:
            return False
        timelines = f"{self.shared if kind == BINARY else self.folder}/timelines"
        # Lustre keeps only whole seconds.
        latest = changed + (_CLOCK_TICK if changed % 1 else 1)
        for state, start, end, then in _timeline_spans(timelines, since=changed):
            if start > latest or end <= changed or state in (LAUNCH, OVER):
                continue
            # Another rank's shell was still at work, until its own Python started.
            is_late_rank = state == then == PYTHON and end - start < _LATEST_RANK_SECONDS
            # torch.save and h5py write through C libraries, and nobody edits such files by hand.
            if kind == BINARY or (kind == SCRIPTED and (state == SHELL or is_late_rank)):
                return True
        return False


def _timeline_spans(timelines: str, since: float) -> list[tuple[str, float, float, str]]:
    """Return each state that a job was in, with its start, its end and the next state."""
    spans = []
    for name in os.listdir(timelines):
        with contextlib.suppress(FileNotFoundError):
            gone = stat(f"{timelines}/{name}").st_mtime + 2 * HEARTBEAT_SECONDS
            events = [*read_timeline(f"{timelines}/{name}"), (gone, OVER)] if gone > since else []
            pairs = zip(events, events[1:])  # noqa: B905, RUF007 (Python 3.8)
            spans += [(state, start, end, then) for (start, state), (end, then) in pairs]
    return spans


def write_snapshot_index(
    folder: str, root: str, shared: str, taken: float, kinds: dict[str, str]
) -> None:
    """Complete a snapshot whose copies are in place, by listing their kinds, sizes and times."""
    rows = [str(taken), root, shared]
    os.makedirs(f"{shared}/timelines", exist_ok=True)
    for path, kind in kinds.items():
        status = stat(snapshot_copy_path(folder, path))
        rows.append(f"{kind} {status.st_size} {status.st_mtime_ns} {path}")
        if not path.endswith(".py"):
            with contextlib.suppress(FileExistsError):  # `mark_shared` touches this file.
                FileIO(f"{shared}/{_flat_name(path)}", "x").close()
                os.utime(f"{shared}/{_flat_name(path)}", (0, 0))
    for name in ("released", "edited", "timelines", "said"):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    with open(f"{folder}/index", "wb") as file:
        file.write(os.fsencode("\0".join(rows)))


def is_regular_file(path: str) -> bool:
    """Return whether a path is a file, and not a link to one."""
    with contextlib.suppress(OSError):
        return S_ISREG(stat(path, follow_symlinks=False).st_mode)
    return False


def read_timeline(timeline: str) -> list[tuple[float, str]]:
    """Return a job's timeline: what it was running, as pairs of a time and a state, in order."""
    events = []
    for line in _read(timeline).decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):  # NFS may mingle two nodes' lines.
            moment, state = line.split()
            events.append((float(moment), state))
    return sorted(events)


def append_to_timeline(timeline: str, state: str, moment: float | None = None) -> None:
    """Note what a job is running now. Many ranks that say the same add only a few lines."""
    moment = moment or time.time()
    with contextlib.suppress(OSError), FileIO(timeline, "a") as file:
        last, before = [(0.0, ""), *read_timeline(timeline)][-1]
        if state != before or (state == PYTHON and moment - last > _CLOCK_TICK):
            file.write(f"{moment} {state}\n".encode())


def note_this_python(snapshot: Snapshot, timeline: str) -> None:
    """Add the start and end of this Python, which a shell has started, to the timeline."""
    import atexit

    owner = os.getpid()

    def note(state: str) -> None:
        if os.getpid() == owner:
            append_to_timeline(timeline, state)
            if os.environ.get("RANK", "0") == "0":
                snapshot.classify_changes()

    note(PYTHON)
    atexit.register(note, SHELL)


def _read(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def _flat_name(text: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
