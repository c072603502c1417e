"""The agent: the one process that ezpz starts on a node. `agent NODE_VARIABLE [RUN COMMAND...]`

It obeys the CLI's orders in turn: calls and broadcasts, and then, in a launch, the job. So the
agent that staged the image also holds the container. It is a launcher task, and lives and dies
inside the job step.
"""

import contextlib
import importlib
import os
import signal
import sys
from pathlib import Path

from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError, is_disk_full
from ezpz.common.files import remove_tree, unclaimed_user_folder, work_folder
from ezpz.common.processes import (
    JOB_SIGNALS,
    OTHER_FORWARDED_SIGNALS,
    on_all_cores,
    run_marker_entry,
    start_daemon_thread,
)
from ezpz.control.channel import AgentInbox, ControlAddress, ControlClient
from ezpz.control.messages import CallFunction, CallResult, Message, ReceiveBroadcast, RequestFailed
from ezpz.node import LITERAL_PREFIX


def main(arguments: list[str]) -> int:
    node_variable, *launch = (word.removeprefix(LITERAL_PREFIX) for word in arguments)
    if launch:
        importlib.import_module("ezpz.node.job")  # While the CLI does not yet expect a heartbeat.
        tasks_signals = _leave_the_task(run=launch[0])
    try:
        hub = ControlAddress.parse(os.environ.pop(ADDRESS_VARIABLE))
        link = ControlClient(hub, int(os.environ[node_variable]))
    except EzpzError as error:
        print(f"ezpz: {error}", file=sys.stderr)
        return 1
    sys.excepthook = lambda _, error, __: link.send(RequestFailed(f"ezpz failed: {error!r}"))
    orders = AgentInbox(link)
    if launch:
        _serve_a_launch(link, orders, tasks_signals, run=launch[0], command=launch[1:])
    else:
        _serve_calls_and_broadcasts(link, orders)
    link.finish_sending()
    orders.hung_up.wait()
    if "mpi4py" not in sys.modules:
        os._exit(0)  # The command ends with its last agent, and Python's own end takes a while.
    return 0


def _leave_the_task(run: str) -> int:
    """Go on in a child, outside the process group that a launcher kills when it gets a signal.

    Return a pipe with a byte for each signal that Slurm sends to the task, which is the parent.
    With cgroups, Slurm signals nothing else. What mpiexec sends is its own affair, and no job's.
    """
    is_slurms = os.environ.get("SLURM_TASK_PID") == str(task := os.getpid())
    heard, tell = os.pipe()

    def pass_on(number: int, _: object) -> None:
        if is_slurms and os.getpid() == task:
            with contextlib.suppress(OSError):
                os.write(tell, bytes([number]))

    for number in (*JOB_SIGNALS, *OTHER_FORWARDED_SIGNALS):
        signal.signal(number, pass_on)
    if not (agent := os.fork()):
        os.setsid()
        os.close(tell)
        return heard
    # If the agent is killed, nobody else would end its ranks. Its container ends by itself.
    status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    folder = unclaimed_user_folder("/tmp") / "runs" / run
    if status:
        processes.kill_family(run_marker_entry(folder))
    remove_tree(folder)
    os._exit(max(status, 0))


def _serve_a_launch(
    link: ControlClient, orders: AgentInbox, tasks_signals: int, run: str, command: list[str]
) -> None:
    from ezpz.node.job import NodeJob
    from ezpz.node.ranks import TaskGate

    job = None
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(work_folder("runs", run))
            Path(folder, "agent").write_text(f"{os.getpid()}\n")
            tasks = stack.enter_context(TaskGate(folder))
            start_daemon_thread(tasks.report_signals, tasks_signals, link)
            if (first := _serve_calls_and_broadcasts(link, orders)) is not None:
                job = NodeJob(command, folder, tasks, link, orders, stack)
                job.run(first)
        except (EzpzError, OSError) as error:
            link.send(RequestFailed(_explain(error), getattr(error, "exit_status", 1)))
            processes.kill_family(run_marker_entry(Path(run)))  # The gate may have been open.
    if job:
        job.wait_until_dismissed()


def _serve_calls_and_broadcasts(link: ControlClient, orders: AgentInbox) -> Message | None:
    """Return the first order of another kind, or None once the CLI is gone."""
    # The launcher may have given this task only its rank's cores.
    with on_all_cores():
        order = orders.take()
        while isinstance(order, CallFunction | ReceiveBroadcast):
            with contextlib.ExitStack() as until_next_order:
                if isinstance(order, CallFunction):
                    with orders.working(order.heartbeat_seconds):
                        answer: Message = _call(order)
                else:
                    # Thousands of nodes may be reading these from one file server.
                    with orders.working(order.heartbeat_seconds):
                        from ezpz.node.broadcast_receiver import Receiver

                    receiver = Receiver(link, orders)
                    until_next_order.callback(receiver.close)
                    with orders.working(order.heartbeat_seconds, receiver.heartbeat):
                        answer = receiver.receive(order)
                link.send(answer)
                order = orders.take()
    return order


def _call(order: CallFunction) -> CallResult | RequestFailed:
    function = getattr(importlib.import_module(order.module), order.function)
    try:
        return CallResult(function(*order.arguments))
    except (EzpzError, OSError) as error:
        return RequestFailed(_explain(error))


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or not is_disk_full(error):
        return str(error)
    # A failed write names no file, and the agent writes only to its own folder.
    place = str(error.filename or "/tmp")
    place = "/tmp" if place.startswith("/tmp/") else place
    return f"no space is left in {place}; free some there, or use other nodes"
