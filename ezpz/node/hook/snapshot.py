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
"""The job's timeline, if its command is a shell or the like, whose Pythons note their times."""

TEXT, SCRIPTED, BINARY = "text", "scripted", "binary"
"""The kinds of file. A scripted one is text that a shell script of the run may write."""

LAUNCH, PROGRAM, SHELL, PYTHON, OVER = "launch", "program", "shell", "python", "over"
"""What a job runs: ezpz alone, a command that is Python, a shell, a shell's Python, or nothing."""

HEARTBEAT_SECONDS = 30
"""How often a job touches its timeline, which so tells when one that was killed ended."""

_LATEST_RANK_SECONDS = 120
_CLOCK_TICK = 0.02


class Snapshot:
    """The copies in a snapshot's folder. Paths are absolute, with no link among their folders."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        taken, self.root, self.shared, *rows = os.fsdecode(_read(f"{folder}/index")).split("\0")
        """`shared` is the folder where a project's runs tell each other what they write."""
        self._taken = float(taken)
        self.files: dict[str, tuple[str, int, int]] = {}
        """Each file's kind, size and time of modification, as submitted."""
        for row in rows:
            kind, size, modified, path = row.split(" ", 3)
            self.files[path] = (kind, int(size), int(modified))
        self._edited_at: dict[str, float | None] = {}

    def copy_of(self, path: str) -> str:
        return f"{self.folder}/files{path}"

    def released_copy_of(self, path: str) -> str:
        return f"{self.folder}/released/{_flat_name(path)}"

    def is_released(self, path: str) -> bool:
        return not os.path.exists(self.copy_of(path))

    def is_edited(self, path: str) -> bool:
        """Return whether someone other than the run has changed or removed this file."""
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
            is_runs = (
                self._has_run_changed(path, changed) if changed else self._has_run_removed(path)
            )
            if is_runs or self._is_shared(path):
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
        if self.is_plain_file(path) and self.differs(path):
            self.note_edit(path)
            self.save_replaced(path, _read(path))

    def note_edit(self, path: str) -> None:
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
        """Compare the contents, since `git checkout` changes times for nothing."""
        with contextlib.suppress(OSError):
            is_as_long = stat(path).st_size == self.files[path][1]
            return not is_as_long or _read(path) != _read(self.copy_of(path))
        return True

    def is_plain_file(self, path: str) -> bool:
        """Whether the user's folder has it, and not as a link."""
        with contextlib.suppress(OSError):
            return S_ISREG(stat(path, follow_symlinks=False).st_mode)
        return False

    def save_replaced(self, path: str, content: bytes) -> None:
        kept = f"{self.folder}/replaced{path}"
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        with FileIO(kept, "w") as file:
            file.write(content)
        self.say_once(f"the run replaces {path}, which was edited; the edit is kept in {kept}")

    def share(self, path: str) -> None:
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

    def settle(self) -> None:
        """Judge every change now, since a later one would hide its time."""
        for path in self.files:
            self.is_edited(path)

    def _has_run_removed(self, path: str) -> bool:
        """Judge a removal by its folder's time, and remember if it was the user's."""
        if self._was_edited(path):
            return False
        folder, changed = path, None
        while changed is None:
            with contextlib.suppress(OSError):
                changed = stat(folder := os.path.dirname(folder)).st_ctime
        if self._has_run_changed(path, changed):
            return True
        self.note_edit(path)
        return False

    def _has_run_changed(self, path: str, changed: float) -> bool:
        """Judge a change that no Python of the run made, by its time."""
        kind = self.files[path][0]
        if kind == TEXT:
            return False
        timelines = f"{self.shared if kind == BINARY else self.folder}/timelines"
        # Lustre keeps only whole seconds.
        latest = changed + (_CLOCK_TICK if changed % 1 else 1)
        for state, start, end, then in _spans(timelines, since=changed):
            if start > latest or end <= changed or state in (LAUNCH, OVER):
                continue
            # Another rank's shell was still at work, until its own Python started.
            is_late_rank = state == then == PYTHON and end - start < _LATEST_RANK_SECONDS
            # torch.save and h5py write through C libraries, and nobody edits such files by hand.
            if kind == BINARY or (kind == SCRIPTED and (state == SHELL or is_late_rank)):
                return True
        return False


def _spans(timelines: str, since: float) -> list[tuple[str, float, float, str]]:
    """Return what jobs ran, each with its start, its end and what came next."""
    spans = []
    for name in os.listdir(timelines):
        with contextlib.suppress(FileNotFoundError):
            gone = stat(f"{timelines}/{name}").st_mtime + 2 * HEARTBEAT_SECONDS
            events = [*read_timeline(f"{timelines}/{name}"), (gone, OVER)] if gone > since else []
            pairs = zip(events, events[1:])  # noqa: B905, RUF007 (Python 3.8)
            spans += [(state, start, end, then) for (start, state), (end, then) in pairs]
    return spans


def write_index(folder: str, root: str, shared: str, taken: float, kinds: dict[str, str]) -> None:
    """Make a snapshot of a folder whose `files` has the copies, with their originals' times."""
    rows = [str(taken), root, shared]
    os.makedirs(f"{shared}/timelines", exist_ok=True)
    for path, kind in kinds.items():
        status = stat(f"{folder}/files{path}")
        rows.append(f"{kind} {status.st_size} {status.st_mtime_ns} {path}")
        if not path.endswith(".py"):
            with contextlib.suppress(FileExistsError):
                FileIO(mark := f"{shared}/{_flat_name(path)}", "x").close()
                os.utime(mark, (0, 0))
    for name in ("released", "edited", "timelines", "said"):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    with open(f"{folder}/index", "wb") as file:
        file.write(os.fsencode("\0".join(rows)))


def new_timeline(snapshot: Snapshot, name: str) -> str:
    """Return the path of a launch's timeline, which the project's other runs see too."""
    os.makedirs(f"{snapshot.shared}/timelines", exist_ok=True)
    FileIO(shared := f"{snapshot.shared}/timelines/{name}", "x").close()
    os.symlink(shared, own := f"{snapshot.folder}/timelines/{name}")
    return own


def read_timeline(timeline: str) -> list[tuple[float, str]]:
    events = []
    for line in _read(timeline).decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):  # NFS may mingle two nodes' lines.
            moment, state = line.split()
            events.append((float(moment), state))
    return sorted(events)


def note_state(timeline: str, state: str, moment: float | None = None) -> None:
    """Add to a timeline. Thousands of ranks that say the same add only a few lines."""
    moment = moment or time.time()
    with contextlib.suppress(OSError), FileIO(timeline, "a") as file:
        last, before = [(0.0, ""), *read_timeline(timeline)][-1]
        if state != before or (state == PYTHON and moment - last > _CLOCK_TICK):
            file.write(f"{moment} {state}\n".encode())


def note_this_python(snapshot: Snapshot, timeline: str) -> None:
    """Note the start and the end of a Python that a shell has started."""
    import atexit

    owner = os.getpid()

    def note(state: str) -> None:
        if os.getpid() == owner:
            note_state(timeline, state)
            if os.environ.get("RANK", "0") == "0":
                snapshot.settle()

    note(PYTHON)
    atexit.register(note, SHELL)


def _read(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def _flat_name(text: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
