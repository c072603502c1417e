"""Does a launch's work on nodes that run no ranks: the spares, and those that it has left.

Each errand is a silent process with a launcher of its own. So a node that is down, and takes that
launcher with it, can neither delay the job nor harm it.
"""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ezpz.common import processes
from ezpz.common.files import work_folder
from ezpz.control.gathering import HostResults
from ezpz.control.messages import CallResult, RequestFailed
from ezpz.control.remote_calls import HostGroup, call_on_hosts, run_with_agent_restarts
from ezpz.control.server import AgentGroup
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import NodesFailed
from ezpz.launch.plan import LaunchPlan
from ezpz.node.memory import remove_memory_folder

_REMOVAL_SECONDS, _NODES_PER_SECOND = 10, 100
_STOP_SECONDS = 3
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class _EnvironPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return (dict, (dict(os.environ),)) if value is os.environ else NotImplemented


def pickle_for_errand(value: object) -> bytes:
    """Pickle a value such as a plan, with a copy of `os.environ` wherever it holds that."""
    _EnvironPickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


class Errand:
    """A call of one of this file's functions, in a process that it starts at once."""

    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        call = pickle_for_errand((function, arguments))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        processes.start_daemon_thread(self._send, call)

    def _send(self, call: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(call)
            self._process.stdin.flush()

    def wait(self) -> None:
        """Wait for an errand that limits its own time."""
        self._process.wait()

    def stop(self) -> bool:
        """End the errand, and return whether it had been done."""
        self._process.terminate()
        try:
            return self._process.wait(_STOP_SECONDS) == 0
        except subprocess.TimeoutExpired:
            self._process.kill()
            return False


def stage_spares(plan: LaunchPlan, spares: Sequence[str], sends_kernels: bool) -> None:
    """Copy the image and the compiled kernels to those spares that can take them."""
    from ezpz.launch.staging import NodeStager

    processes.start_daemon_thread(_end_with_the_cli)
    results = HostResults()

    def stage(agents: AgentGroup) -> None:
        stager = NodeStager(plan, LaunchLog(), agents)
        try:
            if plan.container and not plan.container.engine.store_is_shared:
                stager.stage_image(agents.hosts)
            if sends_kernels:
                with work_folder("runs") as scratch:
                    stager.send_compiled_kernels(agents.hosts, scratch)
        except NodesFailed as error:  # The others get another round.
            results.failures.update(dict.fromkeys(error.hosts, RequestFailed(str(error))))
        else:
            results.done.update(dict.fromkeys(agents.hosts, CallResult(None)))

    run_with_agent_restarts(_host_group(plan, spares), results, stage)


def remove_memory_folders(plan: LaunchPlan, hosts: Sequence[str], launch_id: str) -> None:
    """Remove a launch's folder from the memory of those hosts that can be reached in time."""
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    signal.alarm(_REMOVAL_SECONDS + len(hosts) // _NODES_PER_SECOND)
    call_on_hosts(_host_group(plan, hosts), remove_memory_folder, launch_id)


def _host_group(plan: LaunchPlan, hosts: Sequence[str]) -> HostGroup:
    return HostGroup(hosts, plan.allocation.local_host, lambda _: None, plan.launcher)


def _end_with_the_cli() -> None:
    os.read(0, 1)  # Nothing more comes, so this returns when the pipe closes.
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Make the call that the CLI sends on standard input."""
    processes.raise_on_termination_signals()
    function, arguments = pickle.load(sys.stdin.buffer)
    function(*arguments)
