"""A submitted run's snapshot: copies of its files, and the rule for when a copy is read.

A job works in the user's folder, so its results go where they always do. If a file there has
changed since the submission, either the user has edited it, and the run reads the copy, or the run
wrote it, and the copy is retired for good.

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
    """Return where the code snapshot in `folder` keeps its copy of the file at an absolute path."""
    return f"{folder}/files{path}"


class Snapshot:
    """The copies of the user's files that `ezpz submit` took, by their absolute and real paths."""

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

    def copy_path(self, path: str) -> str:
        """Return the path of a file's submit-time copy, kept until the run changes the file."""
        return snapshot_copy_path(self.folder, path)

    def retired_copy_path(self, path: str) -> str:
        """Return where a file's submit-time copy is moved once the run itself changes the file."""
        return f"{self.folder}/released/{_flat_name(path)}"

    def is_copy_retired(self, path: str) -> bool:
        """Whether the run has changed a file, and so no longer reads its submit-time copy."""
        return not os.path.exists(self.copy_path(path))

    def is_user_edited(self, path: str) -> bool:
        """Whether the user changed a file since `ezpz submit`. If the run did, retire its copy."""
        try:
            status = stat(path)
            if (status.st_size, status.st_mtime_ns) == self.files[path][1:]:
                return False
            changed: float | None = status.st_ctime
        except (FileNotFoundError, NotADirectoryError):
            changed = None
        except OSError:  # The program gets the same error.
            return False
        if self.is_copy_retired(path):
            return False
        if self._edited_at.get(path, 0) != changed:
            by_run = (
                self._has_run_changed(path, changed) if changed else self._has_run_removed(path)
            )
            if by_run or self._is_shared(path):
                if changed:
                    self.print_once(f"{path} is taken to be a run's own work, and is read as it is")
                self.retire_copy(path)
                return False
            self._edited_at[path] = changed
        return True

    def retire_copy(self, path: str) -> None:
        """Stop using a file's submit-time copy, so that the run's jobs read the live file."""
        with contextlib.suppress(FileNotFoundError):
            try:
                os.replace(self.copy_path(path), self.retired_copy_path(path))
            except OSError:  # Removing needs no space.
                os.unlink(self.copy_path(path))

    def back_up_user_edit(self, path: str) -> None:
        """Back up a file that the user edited after `ezpz submit`, before the run overwrites it."""
        if is_regular_file(path) and self.differs_from_copy(path):
            self.mark_user_edited(path)
            self.back_up_before_overwrite(path, _read(path))

    def mark_user_edited(self, path: str) -> None:
        """Remember that the user, and not the run, has changed or removed a file."""
        with contextlib.suppress(OSError):
            FileIO(f"{self.folder}/edited/{_flat_name(path)}", "w").close()

    def _was_edited(self, path: str) -> bool:
        return os.path.exists(f"{self.folder}/edited/{_flat_name(path)}")

    def restore_from_copy(self, path: str) -> None:
        """Write a file's submit-time copy over the user's edit, before the run modifies it."""
        with FileIO(path, "w") as file:
            file.write(_read(self.copy_path(path)))

    def differs_from_copy(self, path: str) -> bool:
        """Whether a file's content differs from its submit-time copy, whatever their times."""
        with contextlib.suppress(OSError):
            is_as_long = stat(path).st_size == self.files[path][1]
            return not is_as_long or _read(path) != _read(self.copy_path(path))
        return True

    def back_up_before_overwrite(self, path: str, content: bytes) -> None:
        """Save the user's edit of a file that the run overwrites, and print where it is kept."""
        kept = f"{self.folder}/replaced{path}"
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        with FileIO(kept, "w") as file:
            file.write(content)
        self.print_once(f"the run replaces {path}, which was edited; the edit is kept in {kept}")

    def mark_as_shared_output(self, path: str) -> None:
        """Mark a file as a run's output, so that other submitted runs read it and not their copies.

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

    def print_once(self, text: str) -> None:
        """Print a message to stderr, unless another rank or job of the run has printed it."""
        with contextlib.suppress(OSError):
            FileIO(f"{self.folder}/said/{_flat_name(text)}", "x").close()
            print(f"ezpz: {text}", file=sys.stderr)

    def decide_who_changed_files(self) -> None:
        """Decide if the user or the run changed each file, before a later change hides when."""
        for path in self.files:
            self.is_user_edited(path)

    def new_job_activity_log(self, name: str) -> str:
        """Create a shared log of when a launch runs Python or a shell, and return its path."""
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
        self.mark_user_edited(path)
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
            log = [*read_what_job_ran(f"{timelines}/{name}"), (gone, OVER)] if gone > since else []
            pairs = zip(log, log[1:])  # noqa: B905, RUF007 (Python 3.8)
            spans += [(state, start, end, then) for (start, state), (end, then) in pairs]
    return spans


def write_snapshot_index(
    folder: str, root: str, shared: str, taken: float, kinds: dict[str, str]
) -> None:
    """Write the index of the files that `ezpz submit` has copied: their kinds, sizes and times."""
    rows = [str(taken), root, shared]
    os.makedirs(f"{shared}/timelines", exist_ok=True)
    for path, kind in kinds.items():
        status = stat(snapshot_copy_path(folder, path))
        rows.append(f"{kind} {status.st_size} {status.st_mtime_ns} {path}")
        if not path.endswith(".py"):
            with contextlib.suppress(FileExistsError):  # `mark_as_shared_output` touches this file.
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


def read_what_job_ran(timeline: str) -> list[tuple[float, str]]:
    """Return a job's log of when it ran Python or a shell, as sorted pairs of time and state."""
    events = []
    for line in _read(timeline).decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):  # NFS may mingle two nodes' lines.
            moment, state = line.split()
            events.append((float(moment), state))
    return sorted(events)


def log_what_job_runs(timeline: str, state: str, moment: float | None = None) -> None:
    """Log that a job now runs Python, a shell or so on. Repeats from other ranks add few lines."""
    moment = moment or time.time()
    with contextlib.suppress(OSError), FileIO(timeline, "a") as file:
        last, before = [(0.0, ""), *read_what_job_ran(timeline)][-1]
        if state != before or (state == PYTHON and moment - last > _CLOCK_TICK):
            file.write(f"{moment} {state}\n".encode())


def log_python_start_and_exit(snapshot: Snapshot, timeline: str) -> None:
    """Log this Python's start and exit, to tell the job's file changes from the user's edits."""
    import atexit

    owner = os.getpid()

    def note(state: str) -> None:
        if os.getpid() == owner:
            log_what_job_runs(timeline, state)
            if os.environ.get("RANK", "0") == "0":
                snapshot.decide_who_changed_files()

    note(PYTHON)
    atexit.register(note, SHELL)


def _read(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def _flat_name(text: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
