"""Holds what a launch keeps on its nodes between attempts: the agents and the memory folders."""

import contextlib
import time
from collections.abc import Collection
from typing import Self

from ezpz.common.processes import Interrupted
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.launch.errands import Errand, remove_memory_folders, stage_spares
from ezpz.launch.launcher_run import LauncherRun
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.request import RunOptions


class KeptNodes:
    """The nodes of a launch that may retry. When its `with` block ends, it leaves nothing on them.

    A failed attempt's agents stay until it is known what follows. So they can run the next attempt,
    and they clean their nodes if there is none, or if the CLI is killed.
    """

    def __init__(self, launch_id: str, log: LaunchLog) -> None:
        self._launch_id, self._log = launch_id, log
        self._idle: tuple[LauncherRun, LaunchOutcome] | None = None
        self._trusts_agents = True
        self.used_hosts: set[str] = set()
        """The hosts on which ranks have run."""
        self._may_have_memory: set[str] = set()
        self._removals: list[Errand] = []
        self._staging: Errand | None = None
        self._has_staged_spares = False
        self.late_signal = 0
        """An ending signal that came while the last agents were being ended."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._wait_for_removals)
            stack.callback(self._remove_memory, except_on=())
            stack.callback(self._stop_staging)
            self.late_signal = self._close_idle(keeps_memory_on=())

    def launcher_for(self, plan: LaunchPlan) -> LauncherRun | None:
        """Return the last attempt's launcher if it can run this one too, and otherwise end it."""
        hosts, was_trusted = plan.layout.hosts, self._trusts_agents
        self._trusts_agents = True
        if self._idle and was_trusted and self._idle[0].planned_hosts == hosts:
            launcher = self._idle[0]
            if not (obstacle := launcher.obstacle_to_restart()):
                self._idle = None
                return launcher
            self._log.say(f"Starting the launcher anew, since {obstacle}.")
        if number := self._close_idle(keeps_memory_on=hosts):
            raise Interrupted(number)
        self._remove_memory(except_on=hosts)
        if not self.used_hosts.issuperset(hosts):
            self._stop_staging()  # The attempt goes on with a spare's copy from where it is.
        return None

    def distrust_agents(self) -> None:
        """Have the next attempt start the launcher anew, in case the fault lies in what is kept."""
        self._trusts_agents = False

    def note_ranks_start(self, plan: LaunchPlan, options: RunOptions) -> None:
        """Note that ranks run on the plan's hosts, and have the image copied to the spares."""
        self._plan = plan
        self.used_hosts.update(plan.layout.hosts)
        self._may_have_memory.update(plan.layout.hosts)
        if plan.container and options.spares and not (self._staging or self._has_staged_spares):
            self._staging = Errand(stage_spares, plan, options.spares, bool(options.kernel_bytes))

    def end_attempt(
        self, launcher: LauncherRun, outcome: LaunchOutcome | None, may_go_on: bool
    ) -> None:
        """Keep or end an attempt's launcher. `outcome` is None if the ranks did not start."""
        if outcome and may_go_on and launcher.idle_nodes:
            self._idle = launcher, outcome
            launcher.finish_output(self._log, in_a_hurry=outcome.signal > 0)
        else:
            self._close(launcher, outcome, launcher.hosts if may_go_on else ())

    def wait(self, seconds: float) -> None:
        """Let time pass between two attempts. Raise `Interrupted` for a signal that ends ezpz."""
        if not self._idle:
            time.sleep(seconds)
            return
        launcher, deadline = self._idle[0], time.monotonic() + seconds
        while time.monotonic() < deadline:
            launcher.serve_event()
            if launcher.late_signal:
                raise Interrupted(launcher.late_signal)

    def _close_idle(self, keeps_memory_on: Collection[str]) -> int:
        """Return the ending signal that came meanwhile, or 0."""
        if not self._idle:
            return 0
        (launcher, outcome), self._idle = self._idle, None
        self._close(launcher, outcome, keeps_memory_on)
        return launcher.late_signal

    def _close(
        self, launcher: LauncherRun, outcome: LaunchOutcome | None, keeps_memory_on: Collection[str]
    ) -> None:
        launcher.close(outcome, keeps_memory_on)
        self._may_have_memory -= launcher.emptied_hosts

    def _remove_memory(self, except_on: Collection[str]) -> None:
        """Have the folders removed whose agents were killed, or had to leave them."""
        if left := self._may_have_memory.difference(except_on):
            self._may_have_memory -= left
            hosts = [host for host in self._plan.allocation.hosts if host in left]
            self._removals.append(Errand(remove_memory_folders, self._plan, hosts, self._launch_id))

    def _wait_for_removals(self) -> None:
        for removal in self._removals:
            removal.wait()

    def _stop_staging(self) -> None:
        if self._staging:
            self._has_staged_spares = self._staging.stop()
            self._staging = None
