"""The agent, the one process that ezpz starts on a node: `agent NODE_VARIABLE [RUN COMMAND...]`.

It serves the CLI's requests in turn: function calls and broadcasts, and then, in a launch, the job.
So the agent that staged the image also holds the container. It is a task of the launcher, and lives
and dies inside the job step.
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
from ezpz.common.files import remove_tree, usable_user_folder, work_folder
from ezpz.control import messages
from ezpz.control.channel import AgentInbox, ControlAddress, ControlClient
from ezpz.control.messages import CallFunction, CallResult, Message, ReceiveBroadcast, RequestFailed
from ezpz.node import LITERAL_PREFIX


def main(arguments: list[str]) -> int:
    """Connect this node's agent to the ezpz CLI, and serve its requests until it hangs up."""
    node_variable, *launch = (word.removeprefix(LITERAL_PREFIX) for word in arguments)
    if launch:
        importlib.import_module("ezpz.node.job")  # While the CLI does not yet expect a heartbeat.
        task_signals = _fork_from_task(run=launch[0])
    try:
        address = ControlAddress.parse(os.environ.pop(ADDRESS_VARIABLE))
        client = ControlClient(address, int(os.environ[node_variable]), os.environ)
    except EzpzError as error:
        from ezpz.common.output import say

        say(str(error))
        return 1
    sys.excepthook = lambda _, error, __: client.send(RequestFailed(f"ezpz failed: {error!r}"))
    if launch:
        inbox = _serve_launch(client, task_signals, run=launch[0], command=launch[1:])
    else:
        inbox = AgentInbox(client)
        _serve_calls_and_broadcasts(inbox)
    client.finish_sending()
    inbox.hung_up.wait()
    if "mpi4py" not in sys.modules:
        os._exit(0)  # The command ends with its last agent, and Python's own end takes a while.
    return 0


def _fork_from_task(run: str) -> int:
    """Go on in a child, outside the process group that a launcher kills when it gets a signal.

    Return a pipe with a byte for each signal that Slurm sends to the task, which is the parent.
    With cgroups, Slurm signals nothing else. Signals from mpiexec are not the job's, so they drop.
    """
    task = os.getpid()
    is_slurm_task = os.environ.get("SLURM_TASK_PID") == str(task)
    read_end, write_end = os.pipe()

    def pass_on(number: int, _: object) -> None:
        if is_slurm_task and os.getpid() == task:
            with contextlib.suppress(OSError):
                os.write(write_end, bytes([number]))

    for number in (*processes.JOB_SIGNALS, *processes.OTHER_FORWARDED_SIGNALS):
        signal.signal(number, pass_on)
    agent = os.fork()
    if not agent:
        os.setsid()
        os.close(write_end)
        return read_end
    # If the agent is killed, nobody else would end its ranks. Its container ends by itself.
    status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    folder = usable_user_folder("/tmp") / "runs" / run
    if status:
        processes.kill_marked_processes(processes.run_env_marker(folder))
    remove_tree(folder)
    os._exit(max(status, 0))


def _serve_launch(
    client: ControlClient, task_signals: int, run: str, command: list[str]
) -> AgentInbox:
    from ezpz.node.job import NodeJob
    from ezpz.node.memory import MemoryFolder
    from ezpz.node.ranks import RankStartBarrier

    memory, job = MemoryFolder(), None
    inbox = AgentInbox(client, memory.overhear, before_exit=memory.release)
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(work_folder("runs", run))
            Path(folder, "agent").write_text(f"{os.getpid()}\n")
            gate = stack.enter_context(contextlib.closing(RankStartBarrier(folder)))
            processes.start_daemon_thread(gate.forward_slurm_signals, task_signals, client)
            first_message = _serve_calls_and_broadcasts(inbox)
            if first_message is not None:
                job = NodeJob(command, gate, inbox, os.environ, memory.path)
                job.run(first_message, stack)
        except (EzpzError, OSError) as error:
            memory.is_to_stay |= not inbox.hung_up.is_set()  # The CLI may try this node again.
            client.send(RequestFailed(_explain(error), getattr(error, "exit_status", 1)))
            processes.kill_marked_processes(processes.run_env_marker(Path(run)))  # Ranks may be up.
    if memory.release():
        client.send(messages.MemoryFolderRemoved())
    if job and job.stdin:  # A debugger on another node may yet want a line of input.
        job.stdin.released.wait()
    return inbox


def _serve_calls_and_broadcasts(inbox: AgentInbox) -> Message | None:
    """Return the first message of another kind, or None once the CLI is gone."""
    # The launcher may have given this task only its rank's cores.
    with processes.without_cpu_binding():
        request = inbox.next_message()
        while isinstance(request, CallFunction | ReceiveBroadcast):
            with contextlib.ExitStack() as until_next_request:
                if isinstance(request, CallFunction):
                    with inbox.sending_heartbeats(request.heartbeat_seconds):
                        reply: Message = _call(request)
                else:
                    # The import can be slow: thousands of nodes may be reading one file server.
                    with inbox.sending_heartbeats(request.heartbeat_seconds):
                        from ezpz.node.broadcast_receiver import BroadcastReceiver

                    receiver = BroadcastReceiver(inbox)
                    until_next_request.callback(receiver.close)
                    with inbox.sending_heartbeats(request.heartbeat_seconds, receiver.heartbeat):
                        reply = receiver.receive(request)
                inbox.client.send(reply)
                request = inbox.next_message()
    return request


def _call(request: CallFunction) -> CallResult | RequestFailed:
    function = getattr(importlib.import_module(request.module), request.function)
    try:
        return CallResult(function(*request.arguments))
    except (EzpzError, OSError) as error:
        return RequestFailed(_explain(error))


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or not is_disk_full(error):
        return str(error)
    # A failed write names no file, and the agent writes only to its own folder.
    place = str(error.filename or "/tmp")
    place = "/tmp" if place.startswith("/tmp/") else place
    return f"no space is left in {place}; free some there, or use other nodes"
