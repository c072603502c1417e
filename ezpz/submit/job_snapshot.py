"""Makes a job of a submitted run read the run's snapshot in place of the files edited since.

Python reads the copies through `node.hook.snapshot_view`. Other programs get them through a
container's mounts, or through a changed command.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.common.arguments import SHELL_PATTERN, runs_python
from ezpz.common.files import atomic_write
from ezpz.common.output import list_briefly, print_log_line
from ezpz.common.processes import is_alive, start_daemon_thread
from ezpz.common.text import display_path
from ezpz.engines.base import Bind
from ezpz.launch.request import SnapshotOverrides
from ezpz.node.hook import snapshot as hook
from ezpz.node.hook.snapshot_view import SnapshotView
from ezpz.node.nested import find_nested_launcher
from ezpz.project.code import PROGRAM_SUFFIXES

_MOST_MOUNTS = 200
_SETS_PYTHONPATH = rb"(?m)^[ \t]*((export|env|exec env) )?PYTHONPATH=(?![~\s])"


class JobSnapshot:
    """Makes one launch in a job read the user's files as they were copied at submission."""

    def __init__(self, folder: Path, job: str) -> None:
        self._snapshot, self._folder = hook.Snapshot(str(folder)), folder
        self._name = f"{job}-{os.urandom(4).hex()}"
        self._timeline = os.devnull
        with contextlib.suppress(OSError):  # A full store is no reason to lose the job.
            self._timeline = self._snapshot.new_job_activity_log(self._name)
        self._is_shell = False  # Whether the command is anything but Python.
        self._edited: list[str] = []
        self._unmounted: list[str] = []
        self._temporary_scripts: list[Path] = []

    @contextlib.contextmanager
    def activate(self, script_started: float | None, is_alone: bool) -> Iterator[None]:
        """Make this process read the files as copied at submission, for a `with` block.

        `script_started` is when a script of the user's began to run in this job. `is_alone` says
        that no other launch of the run is at work.
        """
        snapshot = self._snapshot
        if script_started:
            for timeline in map(str, self._folder.glob("timelines/*")):
                ends = (at for at, state in hook.read_what_job_ran(timeline) if state == hook.OVER)
                script_started = max([script_started, *ends])
            hook.log_what_job_runs(self._timeline, hook.SHELL, script_started)
        hook.log_what_job_runs(self._timeline, hook.LAUNCH)
        for mounted in self._folder.glob("mounted/*") if is_alone else ():  # Of a killed job.
            self._write_back(mounted)
        is_over = threading.Event()
        start_daemon_thread(self._heartbeat, is_over)
        self._edited = list(
            filter(snapshot.differs_from_copy, filter(snapshot.is_user_edited, snapshot.files))
        )
        if not hook.read_what_job_ran(self._timeline):  # The run's changes would pass for edits.
            for path, (kind, _, _) in snapshot.files.items():
                if kind != hook.TEXT and path not in self._edited:
                    snapshot.retire_copy(path)
        if names := _list_paths(self._edited):
            text = f"{names} changed since the submission; its Python reads the earlier files."
            print_log_line(text)
        SnapshotView(snapshot, is_quiet=True).install()
        try:
            yield
        finally:
            is_over.set()
            self._finish()

    def fork_cleanup_process(self) -> None:
        """Before an exec, fork a process that cleans up the code snapshot once this one exits."""
        owner = os.getpid()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            if not os.fork():  # So that the command has no child that it does not know.
                os.closerange(0, 3)
                start_daemon_thread(self._heartbeat, threading.Event())
                while is_alive(owner):
                    time.sleep(0.5)
                self._finish()
        finally:
            os._exit(0)

    def _heartbeat(self, is_over: threading.Event) -> None:
        while not is_over.wait(hook.HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._timeline)

    @property
    def has_run_changed_code(self) -> bool:
        """Whether the run itself has rewritten any of its source files."""
        code = (path for path in self._snapshot.files if path.endswith(PROGRAM_SUFFIXES))
        return any(map(self._snapshot.is_copy_retired, code))

    def record_ranks_start(self) -> None:
        """Log when the job's command starts, to tell its own writes from the user's edits."""
        hook.log_what_job_runs(self._timeline, hook.SHELL if self._is_shell else hook.PROGRAM)

    def launch_overrides(self, command: Sequence[str], in_image: bool) -> SnapshotOverrides:
        """Return the command, variables and mounts that make ranks read the files as submitted."""
        variables = {hook.FOLDER_VARIABLE: str(self._folder)}
        self._is_shell = not (runs_python(command) or find_nested_launcher(command))
        if self._is_shell:
            variables[hook.TIMELINE_VARIABLE] = self._timeline
        mounted = self._copies_to_mount() if in_image else {}
        binds = [Bind(str(self._folder)), Bind(self._snapshot.shared)]
        binds += [Bind(copy, path) for path, copy in mounted.items()]
        self._unmounted = [path for path in self._edited if path not in mounted]
        if self._is_shell and (names := _list_paths(self._unmounted)):
            text = f"Only Python and the command's own script read the earlier {names}."
            print_log_line(text, "W")
        return SnapshotOverrides(self._with_submitted_script(command), variables, binds)

    def _copies_to_mount(self) -> dict[str, str]:
        """Return a second copy of each edited text file, which the ranks may write to.

        Binary files are never covered, since one may be a database that other jobs use too.
        """
        mounted: dict[str, str] = {}
        texts = (path for path in self._edited if self._snapshot.files[path][0] != hook.BINARY)
        for path in itertools.islice(filter(hook.is_regular_file, texts), _MOST_MOUNTS):
            copy = Path(f"{self._folder}/mounted/{self._name}{path}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            mounted[path] = str(shutil.copy2(self._snapshot.copy_path(path), copy))
            self._snapshot.mark_user_edited(path)  # Under the mount, the ranks cannot see the edit.
        return mounted

    def _with_submitted_script(self, command: Sequence[str]) -> list[str]:
        """Have the command run the snapshot's copy of its shell script, or of its program.

        A shell reads its script as it goes, so even an edit during the job would be run.
        """
        at = 0
        if _is_shell_program(command[0]) and "-c" not in command[1:2]:
            at = next((n for n, word in enumerate(command) if n and not word.startswith("-")), 0)
        script = Path(command[at])
        path = str(script.parent.resolve() / script.name)
        is_frozen = path in self._snapshot.files and not self._snapshot.is_copy_retired(path)
        if not (is_frozen and (at or "/" in command[0])):
            return list(command)
        copy = Path(self._snapshot.copy_path(path))
        shell = list(command[:at]) or _interpreter_of(copy)
        if any(map(_is_shell_program, shell[:2])):
            # Scripts find their neighbours through $0 or BASH_SOURCE, so those must stay right.
            if b"BASH_SOURCE" not in copy.read_bytes():
                quoted = shlex.quote(str(self._keep_hook_on_path(copy)))
                return [*shell, "-c", f'eval "$(cat {quoted})"', *command[at:]]
            if path not in self._edited:
                return [*shell, "-c", '. "$0"', *command[at:]]  # bash then reads all of it first.
        if path not in self._edited:
            return list(command)
        beside = script.absolute().with_name(f".ezpz-{self._name}-{script.name}")
        shutil.copy2(copy, beside)
        self._temporary_scripts.append(beside)
        return [*command[:at], str(beside), *command[at + 1 :]]

    def _keep_hook_on_path(self, script: Path) -> Path:
        """Return the script, or a copy that puts ezpz's hook first wherever it sets PYTHONPATH."""
        text, count = re.subn(_SETS_PYTHONPATH, rb"\g<0>${EZPZ_NOTES}/hook:", script.read_bytes())
        if count:
            script = self._folder / "said" / self._name
            script.write_bytes(text)
        return script

    def _finish(self) -> None:
        hook.log_what_job_runs(self._timeline, hook.OVER)
        for script in self._temporary_scripts:
            script.unlink(missing_ok=True)
        self._write_back(self._folder / "mounted" / self._name)
        self._snapshot.decide_who_changed_files()
        states = {state for _, state in hook.read_what_job_ran(self._timeline)}
        saw_no_python = hook.SHELL in states and hook.PYTHON not in states
        if self._unmounted and self._is_shell and saw_no_python:
            print_log_line(
                f"No Python of this job had ezpz's hook, so any that ran has read the edited "
                f"{_list_paths(self._unmounted)}; keep $PYTHONPATH in what a script sets it to.",
                "W",
            )

    def _write_back(self, mounted: Path) -> None:
        """Bring what the ranks wrote to mounted copies into the user's folder."""
        for copy in filter(Path.is_file, mounted.rglob("*")):
            path, status = f"/{copy.relative_to(mounted)}", copy.stat()
            if (status.st_size, status.st_mtime_ns) == self._snapshot.files[path][1:]:
                continue
            self._snapshot.retire_copy(path)
            files = Path(self._snapshot.retired_copy_path(path)), Path(path), copy
            before, live, written = (file.read_bytes() if file.exists() else b"" for file in files)
            if before.endswith(b"\n") and live.startswith(before) and written.startswith(before):
                with Path(path).open("ab") as stream:  # The user and the run only added lines.
                    stream.write(written[len(before) :])
                continue
            if live:
                self._snapshot.back_up_before_overwrite(path, live)
            with atomic_write(Path(path), is_durable=False) as partial:
                shutil.copy2(copy, partial)
        shutil.rmtree(mounted, ignore_errors=True)


def _list_paths(paths: Sequence[str]) -> str:
    return list_briefly([display_path(Path(path)) for path in paths])


def _is_shell_program(word: str) -> bool:
    return bool(re.fullmatch(SHELL_PATTERN, Path(word).name))


def _interpreter_of(script: Path) -> list[str]:
    with script.open("rb") as file:
        line = file.readline(256)
    if line.startswith(b"#!"):
        return os.fsdecode(line[2:]).split()
    return [] if b"\0" in line else ["sh"]
