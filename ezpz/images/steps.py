"""Runs the commands of a build step by step, shows their progress, and explains a failure."""

import collections
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.secrets import collect_secret_values, redact_secret_values

BuildProgress = Callable[[str], AbstractContextManager[Callable[[str], None]]]
"""Shows a build's progress: given a step's title, a context whose value takes each output line."""

VERBOSE_REMEDY = "--verbose shows the whole output"
HASH_REMEDY = "check pip's index and find-links, or lock again if you trust the new file"
_ERROR_LINE = re.compile(
    r"^(FATAL|fatal:|ERROR|E:|error(?!: subprocess-exited)|ezpz:|\w*Error)|No space left"
    r"|^\S+:\d+(:\d+)?: (fatal )?error:"
)


def hide_build_progress(title: str) -> AbstractContextManager[Callable[[str], None]]:
    """Show nothing of an image build's step. It is the progress display for a silent build."""
    return contextlib.nullcontext(lambda line: None)


class BuildStepFailed(EzpzError):
    """A command of an image build failed. The message quotes its first line of error."""

    def __init__(self, step: str, output: Sequence[str], remedy: str) -> None:
        errors = [line for line in output if _ERROR_LINE.search(line)]
        cause = errors[0] if errors else (output or ["no output"])[-1]
        if any("No space left" in line for line in output):
            remedy = "free some space, or point TMPDIR at a larger disk"
        self.is_hash_mismatch = any("DO NOT MATCH THE HASHES" in line for line in output)
        if self.is_hash_mismatch:
            named = next((line for line in output if " from " in line and "==" in line), "a file")
            cause, remedy = f"{named.split()[0]} does not have the lock's hash", HASH_REMEDY
        super().__init__(f"{step} failed ({cause}); {remedy}")


class StepRunner:
    """Runs an image build's commands on the host, and streams their output with secrets hidden."""

    def __init__(self, folder: Path, progress: BuildProgress, env: Mapping[str, str]) -> None:
        self.folder = folder  # For scratch files.
        self.env = env  # The user's.
        self._env = dict(env)  # That of the commands, which an engine's builder may change.
        self.show: Callable[[str], None] = lambda line: None
        self._progress = progress
        self._step = "The build"
        self._secrets = collect_secret_values(env)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Show the commands run inside this context as one build step with this title."""
        self._step = title
        with self._progress(title) as self.show:
            yield

    def run(self, argv: Sequence[str | Path], remedy: str = VERBOSE_REMEDY) -> list[str]:
        """Run a command and return its last lines. If it fails, the error suggests `remedy`."""
        with subprocess.Popen(
            argv,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            umask=0o022,
            process_group=0,
        ) as process:
            assert process.stdout
            try:
                return self.follow(process.stdout, process.wait, remedy)
            except BuildStepFailed:
                raise
            except BaseException:
                _stop(process)
                raise

    def follow(self, lines: Iterable[str], wait: Callable[[], int], remedy: str) -> list[str]:
        """Show a running command's output and return its last lines. `wait` gives its status."""
        tail: collections.deque[str] = collections.deque(maxlen=40)
        for line in filter(None, map(str.strip, lines)):
            tail.append(line)
            self.show(redact_secret_values(line, self._secrets))
        if wait():
            raise self.failure(list(tail), remedy)
        return list(tail)

    def failure(self, output: Sequence[str], remedy: str) -> BuildStepFailed:
        """Return the error that says that the current build step failed with this output."""
        redacted = [redact_secret_values(line, self._secrets) for line in output]
        return BuildStepFailed(self._step, redacted, remedy)


def _stop(process: "subprocess.Popen[str]") -> None:
    # SIGTERM comes first, so that bootstrap tools unmount what they mounted.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
