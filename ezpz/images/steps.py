"""Runs a build's commands in a scratch folder, and shows how far they are."""

import collections
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.secrets import collect_secret_values, redact_secret_values

BuildProgress = Callable[[str], AbstractContextManager[Callable[[str], None]]]
"""Given a step's title, a context whose value takes each line that the step prints."""

VERBOSE_REMEDY = "--verbose shows the whole output"
HASH_REMEDY = "check pip's index and find-links, or lock again if you trust the new file"
_STOP_SECONDS = 20
_ERROR_LINE = re.compile(
    r"^(FATAL|fatal:|ERROR|E:|error(?!: subprocess-exited)|ezpz:|\w*Error)|No space left"
    r"|^\S+:\d+(:\d+)?: (fatal )?error:"
)


def no_progress(title: str) -> AbstractContextManager[Callable[[str], None]]:
    return contextlib.nullcontext(lambda line: None)


class BuildStepFailed(EzpzError):
    def __init__(self, step: str, output: Sequence[str], remedy: str) -> None:
        errors = [line for line in output if _ERROR_LINE.search(line)]
        cause = (errors or output or ["no output"])[-1 if not errors else 0]
        if any("No space left" in line for line in output):
            remedy = "free some space, or point TMPDIR at a larger disk"
        self.is_about_hashes = any("DO NOT MATCH THE HASHES" in line for line in output)
        if self.is_about_hashes:
            named = next((line for line in output if " from " in line and "==" in line), "a file")
            cause = f"{named.split()[0]} does not have the lock's hash"
            remedy = HASH_REMEDY
        super().__init__(f"{step} failed ({cause}); {remedy}")


class StepRunner:
    def __init__(self, folder: Path, progress: BuildProgress) -> None:
        self.folder = folder
        self._progress = progress
        self._step = "The build"
        self.show: Callable[[str], None] = lambda line: None
        self._env = dict(os.environ)
        self._secrets = collect_secret_values(os.environ)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        self._step = title
        with self._progress(title) as self.show:
            yield

    def run(self, argv: Sequence[str | Path], remedy: str = VERBOSE_REMEDY) -> list[str]:
        """Run a command to its end, and return its last lines."""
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
        """Show something's output. `wait` returns its exit status."""
        tail: collections.deque[str] = collections.deque(maxlen=40)
        for line in filter(None, map(str.strip, lines)):
            tail.append(line)
            self.show(redact_secret_values(line, self._secrets))
        if wait():
            raise self.failure(list(tail), remedy)
        return list(tail)

    def failure(self, output: Sequence[str], remedy: str) -> BuildStepFailed:
        return BuildStepFailed(
            self._step, [redact_secret_values(one, self._secrets) for one in output], remedy
        )


def _stop(process: "subprocess.Popen[str]") -> None:
    # TERM first, so that bootstrap tools unmount what they mounted.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=_STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
