"""The launcher of last resort: one ssh per host, so that one host's failure is its own."""

import os
import shlex
import subprocess
import threading
from pathlib import Path

from ezpz.cluster.launchers import Launcher, Step
from ezpz.cluster.programs import ADDRESS_VARIABLE, node_program
from ezpz.control.link import HubAddress, Link
from ezpz.control.messages import Failed
from ezpz.errors import EzpzError


class Ssh(Launcher):
    name = "ssh"
    rank_variable = "EZPZ_TASK"

    def argv(self, step: Step) -> list[str]:
        return [*node_program(__name__), self.program, str(step.hostfile)]


def main(arguments: list[str]) -> int:
    ssh, hostfile, *command = arguments
    control = os.environ[ADDRESS_VARIABLE]
    for node, host in enumerate(Path(hostfile).read_text().split()):
        threading.Thread(target=_start, args=(ssh, host, node, command, control)).start()
    return 0


def _start(ssh: str, host: str, node: int, command: list[str], control: str) -> None:
    # The secret goes through stdin, so it is on no command line.
    script = f"export {ADDRESS_VARIABLE}={shlex.quote(control)} EZPZ_TASK={node}\n"
    result = subprocess.run(
        [ssh, "-oBatchMode=yes", "-oConnectTimeout=10", "--", host, "/bin/sh"],
        input=f"{script}exec {shlex.join(command)}\n",
        capture_output=True,
        errors="replace",
    )
    cause = (result.stderr.strip().splitlines() or ["no message"])[-1].replace(host, "the node")
    try:
        link = Link(HubAddress.parse(control), node)
    except EzpzError:  # The run is over.
        return
    # In the agent's place. The CLI ignores this if the agent has had its say.
    link.send(Failed(f"ssh could not start ezpz ({cause}); check the node"))
    link.finish_sending()
    while link.receive() is not None:
        pass
