"""Sets a submitted run's snapshot up in one of its jobs.

Python reads the copies through `node/hook/snapshot_view.py`. Other programs get them through a
container's mounts, or through the command's words.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ezpz.common import processes
from ezpz.common.arguments import SHELL_PATTERN, is_python
from ezpz.common.files import atomic_write
from ezpz.common.output import list_briefly
from ezpz.common.text import display_path
from ezpz.engines.base import Bind
from ezpz.launch.request import SnapshotOverrides
from ezpz.node.hook import snapshot as hook
from ezpz.node.hook.snapshot_view import View
from ezpz.node.nested import find_nested_launcher
from ezpz.project.code import PROGRAM_SUFFIXES
from ezpz.submit.snapshot import bytes_of

_MOST_MOUNTS = 200
_SETS_PYTHONPATH = re.compile(rb"(?m)^[ \t]*((export|env|exec env) )?PYTHONPATH=(?![~\s])")


class JobSnapshot:
    """A snapshot as one launch of one job uses it."""

    def __init__(self, folder: Path, job: str, say: Callable[[str, str], None]) -> None:
        self._snapshot, self._say = hook.Snapshot(str(folder)), say
        self._folder, self._job = folder, job
        self._name = f"{job}-{os.urandom(4).hex()}"
        self._timeline = os.devnull
        with contextlib.suppress(OSError):  # A full store is no reason to lose the job.
            self._timeline = hook.new_timeline(self._snapshot, self._name)
        self._state_of_ranks = hook.PROGRAM
        self._edited: list[str] = []
        self._unmounted: list[str] = []
        self._beside_originals: list[Path] = []

    @contextlib.contextmanager
    def in_use(self, shell_since: float | None, is_alone: bool) -> Iterator[None]:
        """From here on, this process too reads the submitted files, such as ezpz.toml.

        `shell_since` is when a script of the user's began to run in this job. `is_alone` says that
        no other launch of the run is at work.
        """
        if shell_since:
            earlier = (hook.read_timeline(str(one)) for one in self._folder.glob("timelines/*"))
            ends = [time for one in earlier for time, state in one if state == hook.OVER]
            hook.note_state(self._timeline, hook.SHELL, max([shell_since, *ends]))
        hook.note_state(self._timeline, hook.LAUNCH)
        for mounted in self._folder.glob("mounted/*") if is_alone else ():  # Of a killed job.
            self._publish(mounted)
        is_over = threading.Event()
        threading.Thread(target=self._beat, args=[is_over], daemon=True).start()
        changed = filter(self._snapshot.is_edited, self._snapshot.files)
        self._edited = list(filter(self._snapshot.differs, changed))
        if not hook.read_timeline(self._timeline):  # The run's own changes would pass for edits.
            for path, (kind, _, _) in self._snapshot.files.items():
                if kind != hook.TEXT and path not in self._edited:
                    self._snapshot.release(path)
        if self._edited:
            names = _names(self._edited)
            self._say(
                f"{names} changed since the submission; its Python reads the earlier files.", "I"
            )
        View(self._snapshot, is_quiet=True).install()
        try:
            yield
        finally:
            is_over.set()
            self._finish()

    def outlast_exec(self) -> None:
        """Leave a process behind, which ends this use when the one that is about to exec ends."""
        owner = os.getpid()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            if not os.fork():  # So that the command has no child that it does not know.
                os.closerange(0, 3)
                threading.Thread(target=self._beat, args=[threading.Event()], daemon=True).start()
                while processes.is_alive(owner):
                    time.sleep(0.5)
                self._finish()
        finally:
            os._exit(0)

    def _beat(self, is_over: threading.Event) -> None:
        while not is_over.wait(hook.HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._timeline)

    @property
    def has_run_changed_code(self) -> bool:
        code = (path for path in self._snapshot.files if path.endswith(PROGRAM_SUFFIXES))
        return any(map(self._snapshot.is_released, code))

    def note_start(self) -> None:
        """Note that the ranks are starting."""
        hook.note_state(self._timeline, self._state_of_ranks)

    def for_command(self, command: Sequence[str], in_image: bool) -> SnapshotOverrides:
        """Return what a launch needs in order to run a command on the submitted files."""
        variables = {hook.FOLDER_VARIABLE: str(self._folder)}
        if not (is_python(command) or find_nested_launcher(command)):
            self._state_of_ranks = hook.SHELL
            variables[hook.TIMELINE_VARIABLE] = self._timeline
        mounted = self._mount() if in_image else {}
        binds = [Bind(str(self._folder)), Bind(self._snapshot.shared)]
        binds += [Bind(copy, path) for path, copy in mounted.items()]
        self._unmounted = unmounted = [path for path in self._edited if path not in mounted]
        command = self._with_copied_script(command)
        if unmounted and self._state_of_ranks == hook.SHELL:
            self._say(
                f"Only Python and the command's own script read the earlier {_names(unmounted)}.",
                "W",
            )
        return SnapshotOverrides(command, variables, binds)

    def _mount(self) -> dict[str, str]:
        """Return a copy for each edited file that can have one mounted on it.

        It is a copy of the copy, which the ranks may write to. A database that other jobs use too
        must not be covered, so no binary file is.
        """
        mounted: dict[str, str] = {}
        texts = (path for path in self._edited if self._snapshot.files[path][0] != hook.BINARY)
        for path in itertools.islice(filter(self._snapshot.is_plain_file, texts), _MOST_MOUNTS):
            copy = Path(f"{self._folder}/mounted/{self._name}{path}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            mounted[path] = str(shutil.copy2(self._snapshot.copy_of(path), copy))
            self._snapshot.note_edit(path)  # The ranks cannot see it.
        return mounted

    def _with_copied_script(self, command: Sequence[str]) -> list[str]:
        """Have the command run the snapshot's copy of its shell script, or of its program.

        A shell reads its script as it goes, so even an edit during the job would be run.
        """
        is_shell = re.fullmatch(SHELL_PATTERN, Path(command[0]).name) and "-c" not in command[1:2]
        at = next((n for n, w in enumerate(command) if n and w[:1] != "-"), 0) if is_shell else 0
        script = Path(command[at])
        path = str(script.parent.resolve() / script.name)
        is_frozen = path in self._snapshot.files and not self._snapshot.is_released(path)
        if not (is_frozen and (at or "/" in command[0])):
            return list(command)
        copy = Path(self._snapshot.copy_of(path))
        shell = list(command[:at]) or _shebang(copy)
        if any(re.fullmatch(SHELL_PATTERN, Path(word).name) for word in shell[:2]):
            # Scripts find their neighbours through $0 or BASH_SOURCE, so those must stay right.
            if b"BASH_SOURCE" not in copy.read_bytes():
                text = shlex.quote(str(self._keeping_the_hook(copy)))
                return [*shell, "-c", f'eval "$(cat {text})"', *command[at:]]
            if path not in self._edited:
                return [*shell, "-c", '. "$0"', *command[at:]]  # bash then reads all of it first.
        if path not in self._edited:
            return list(command)
        beside = script.absolute().with_name(f".ezpz-{self._name}-{script.name}")
        shutil.copy2(copy, beside)
        self._beside_originals.append(beside)
        return [*command[:at], str(beside), *command[at + 1 :]]

    def _keeping_the_hook(self, script: Path) -> Path:
        """Return the script, with ezpz's hook put first wherever it sets PYTHONPATH."""
        text, count = _SETS_PYTHONPATH.subn(rb"\g<0>${EZPZ_NOTES}/hook:", script.read_bytes())
        if count:
            (script := self._folder / "said" / self._name).write_bytes(text)
        return script

    def _finish(self) -> None:
        hook.note_state(self._timeline, hook.OVER)
        for copy in self._beside_originals:
            copy.unlink(missing_ok=True)
        self._publish(self._folder / "mounted" / self._name)
        self._snapshot.settle()
        states = {state for _, state in hook.read_timeline(self._timeline)}
        has_only_a_shell = self._state_of_ranks == hook.SHELL and hook.PYTHON not in states
        if self._unmounted and has_only_a_shell and hook.SHELL in states:
            self._say(
                f"No Python of this job had ezpz's hook, so any that ran has read the edited "
                f"{_names(self._unmounted)}; keep $PYTHONPATH in what a script sets it to.",
                "W",
            )

    def _publish(self, mounted: Path) -> None:
        """Bring what the ranks wrote to mounted copies into the user's folder."""
        for copy in (file for file in mounted.rglob("*") if file.is_file()):
            path, status = f"/{copy.relative_to(mounted)}", copy.stat()
            if (status.st_size, status.st_mtime_ns) == self._snapshot.files[path][1:]:
                continue
            self._snapshot.release(path)
            released = Path(self._snapshot.released_copy_of(path))
            before, live, written = (bytes_of(file) for file in (released, Path(path), copy))
            if before.endswith(b"\n") and live.startswith(before) and written.startswith(before):
                with Path(path).open("ab") as file:  # Both have only added lines.
                    file.write(written[len(before) :])
                continue
            if live:
                self._snapshot.save_replaced(path, live)
            with atomic_write(Path(path), is_durable=False) as partial:
                shutil.copy2(copy, partial)
        shutil.rmtree(mounted, ignore_errors=True)


def _names(paths: Sequence[str]) -> str:
    return list_briefly([display_path(Path(path)) for path in paths])


def _shebang(script: Path) -> list[str]:
    with script.open("rb") as file:
        line = file.readline(256)
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else ["sh"] * (b"\0" not in line)
