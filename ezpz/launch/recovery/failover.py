"""`--auto-retry`: carries a job on with spare nodes."""

import itertools
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ezpz.cluster.hostlist import brief
from ezpz.cluster.schedulers import active_scheduler
from ezpz.errors import EzpzError
from ezpz.launch.job import Runner, pause, retry_delays
from ezpz.launch.running.blame import Symptom
from ezpz.launch.running.start import NodesFailed
from ezpz.launch.running.supervisor import Outcome

# With the 5 s between SIGTERM and SIGKILL, a failed job still ends within 10.
_WAIT_AFTER_FAILURE_SECONDS = 2
# Not two: a spare may be broken too, and giving up costs the job its place in the queue.
_ALIKE_ATTEMPTS = 3


class Failover:
    """The leading hosts work and the rest are spares, which replace the hosts that get blamed."""

    def __init__(self, runner: Runner, spares: int | None, max_retries: int | None) -> None:
        self._runner, self._max_retries = runner, max_retries
        hosts, self._size = runner.launch.here.allocation.hosts, len(runner.launch.layout.hosts)
        if spares is not None and self._size + spares > len(hosts):
            raise EzpzError(
                f"{self._size} working nodes and {spares} spares are more than the job's "
                f"{len(hosts)}; lower --spare-nodes, or use `auto`"
            )
        self._healthy = list(hosts if spares is None else hosts[: self._size + spares])
        scheduler = active_scheduler(os.environ)
        job_id = (scheduler and scheduler.job_id(os.environ)) or str(os.getpid())
        self._folder = Path(
            "logs", "failover-" + re.sub(r"[^\w\[\]-]", "_", job_id.partition(".")[0])
        )
        self._bad_nodes = self._folder / "bad_nodes.txt"
        self._without_progress = 0
        self._unblamed: str | None = None
        self._symptom: Symptom | None = None
        self._blamed_for_symptom: list[Sequence[str]] = []

    def run(self) -> Outcome:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._bad_nodes.touch()
        # An earlier launch of this job keeps its logs.
        first_log = len(list(self._folder.glob("attempt-*.log"))) + 1
        delays = retry_delays()
        for attempt in itertools.count():
            outcome = self._attempt(attempt, self._folder / f"attempt-{first_log + attempt}.log")
            if not (why := self._reason_to_stop(outcome, attempt)):
                self._say(f"attempt {attempt + 1} failed: {outcome.failure}", "E")
                why = self._replace(outcome.blamed)
            if not why and (number := pause(next(delays), self._say)):
                why = _why_signalled(number)
            if why:
                self._say(f"FAILOVER STOP: {why}")
                break
        return replace(outcome, status=130) if why == "interrupted" and outcome.status else outcome

    def _say(self, text: str, level: str = "I") -> None:
        self._runner.say(f"[auto-retry] {text}", level)

    def _attempt(self, attempt: int, log: Path) -> Outcome:
        """Nodes that cannot start are replaced at once, and cost no attempt."""
        runner = self._runner
        with log.open("ab", buffering=0) as file:
            while True:
                active = self._healthy[: self._size]
                (self._folder / "active.hostfile").write_text(
                    "".join(f"{host}\n" for host in active)
                )
                watch = replace(
                    runner.watch,
                    logs=[*runner.watch.logs, file],
                    wait_after_failure=_WAIT_AFTER_FAILURE_SECONDS,
                )
                try:
                    return runner.once(runner.launch.plan(active, attempt), watch)
                except NodesFailed as error:
                    if len(error.hosts) == len(active) > 1 or error.exit_status == 127:
                        raise
                    self._say(str(error), "E")
                    if self._replace(error.hosts):
                        return Outcome(error.exit_status, str(error), "start")

    def _reason_to_stop(self, outcome: Outcome, attempt: int) -> str | None:
        # A lost node explains a failure, however early it came.
        is_stuck = not outcome.made_progress and outcome.cause != "lost"
        self._without_progress = self._without_progress + 1 if is_stuck else 0
        repeats, self._unblamed = self._unblamed, None if outcome.blamed else outcome.cause
        if outcome.signal:
            return _why_signalled(outcome.signal)
        if not outcome.status:
            return "success"
        if outcome.cause in ("start", "output"):
            return "exhausted" if outcome.cause == "start" else "output_failed"
        if self._without_progress == 2:
            return "stuck_pre_training"
        if repeats and repeats == self._unblamed:
            return "no_node_to_blame"
        if self._outlasts_its_nodes(outcome):
            self._clear([host for hosts in self._blamed_for_symptom for host in hosts])
            return "no_node_to_blame"
        return "max_failover_retries" if attempt == self._max_retries else None

    def _outlasts_its_nodes(self, outcome: Outcome) -> bool:
        if not outcome.symptom or outcome.symptom != self._symptom:
            self._symptom, self._blamed_for_symptom = outcome.symptom, []
        self._blamed_for_symptom.append(outcome.blamed)
        return len(self._blamed_for_symptom) == _ALIKE_ATTEMPTS

    def _clear(self, hosts: Sequence[str]) -> None:
        self._say(f"the failure followed its rank through {brief(hosts)}, so they are not at fault")
        still_bad = [host for host in self._bad_nodes.read_text().split() if host not in hosts]
        self._bad_nodes.write_text("".join(f"{host}\n" for host in still_bad))

    def _replace(self, blamed: Sequence[str]) -> str | None:
        """Return why the job must stop, if it must."""
        if not blamed:
            self._say("no node is to blame, so the same ones try again")
            return None
        with self._bad_nodes.open("a") as file:
            file.writelines(f"{host}\n" for host in blamed)
        before, bad = set(self._healthy[: self._size]), set(blamed)
        self._healthy = [host for host in self._healthy if host not in bad]
        if len(self._healthy) < self._size:
            self._say(f"no spare is left for {brief(blamed)}")
            return "exhausted"
        spares = [host for host in self._healthy[: self._size] if host not in before]
        self._say(f"replacing {brief(blamed)} with {brief(spares)}")
        return None


def _why_signalled(number: int) -> str:
    return "interrupted" if number == signal.SIGINT else "walltime"
