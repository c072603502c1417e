"""Runs `ezpz launch` as a child, so that one example's failure cannot end the benchmark."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ezpz.control.signals import ENDING_SIGNALS
from ezpz.errors import EzpzError

_LAUNCH = (sys.executable, "-P", "-m", "ezpz", "launch")


class Launches:
    """`counts` says how many ranks to start, and `flags` everything else."""

    def __init__(self, counts: Sequence[str], flags: Sequence[str]) -> None:
        self._counts, self._flags = counts, flags
        self._child: subprocess.Popen[bytes] | None = None
        self.signal: int | None = None
        """The signal that has asked the benchmark to end."""

    def pass_on_signals(self) -> None:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        self.signal = number
        if self._child:
            self._child.send_signal(number)

    def ask(self, *words: str) -> dict[str, Any]:
        """Return the JSON that a launch prints."""
        argv = [*_LAUNCH, *self._counts, *self._flags, *words]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode == 0:
            return dict(json.loads(result.stdout[result.stdout.find("{") :]))
        *details, last = result.stderr.splitlines() or [""]
        if last.startswith("ezpz: error: "):
            error = EzpzError(last.removeprefix("ezpz: error: "))
            error.exit_status = result.returncode
            raise error
        print(*details, last, sep="\n", file=sys.stderr)
        raise EzpzError("a trial launch failed, as shown above; rebuild the image if it is old")

    def run(self, module: str, arguments: Sequence[str], log: Path, one_rank: bool = False) -> int:
        counts = ["-np", "1"] if one_rank else self._counts
        argv = [*_LAUNCH, *counts, *self._flags, "-m", module, *arguments]
        with log.open("wb") as output:
            # In a group of its own, so that Ctrl-C reaches it once.
            self._child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        status = self._child.wait()
        status = 128 - status if status < 0 else status
        if status - 128 in ENDING_SIGNALS:  # As from `ezpz kill`, which finds only the launch.
            self.signal = status - 128
        return status
