"""The launcher of last resort, which runs one ssh per host so that each fails on its own."""

import contextlib
import os
import shlex
import threading
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from ezpz.cluster.launchers import Launcher, LauncherStep
from ezpz.common.commands import node_module_argv
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import open_file_limit_needed, raise_open_file_limit
from ezpz.control.channel import ControlAddress, ControlClient
from ezpz.control.messages import RequestFailed

_LOGINS_AT_ONCE = 64
_LOGGED_IN = "ezpz-has-logged-in"


class SshLauncher(Launcher):
    """Starts one agent on each host through ssh, by running this module as a program."""

    name, rank_variable = "ssh", "EZPZ_TASK"

    def argv(self, step: LauncherStep) -> list[str]:
        return [*node_module_argv(__name__), self.program, str(step.hostfile)]


def main(arguments: list[str]) -> int:
    """Run a command on every host of a hostfile: `SSH HOSTFILE COMMAND...`."""
    ssh, hostfile, *command = arguments
    address, hosts = os.environ[ADDRESS_VARIABLE], Path(hostfile).read_text().split()
    raise_open_file_limit(open_file_limit_needed(len(hosts)))
    logins = threading.Semaphore(_LOGINS_AT_ONCE)
    for node, host in enumerate(hosts):
        logins.acquire()
        work = (ssh, host, node, command, address, logins)
        threading.Thread(target=_start_agent, args=work).start()
    return 0


def _run_ssh(argv: list[str], script: str, logins: threading.Semaphore) -> str:
    """Run one ssh and return its last line. It holds a place in `logins` until it has logged in."""
    last = "no message"
    with contextlib.ExitStack() as login:
        login.callback(logins.release)
        with Popen(argv, stdin=PIPE, stdout=PIPE, stderr=STDOUT, errors="replace") as ssh:
            assert ssh.stdin and ssh.stdout
            with contextlib.suppress(BrokenPipeError), ssh.stdin:
                ssh.stdin.write(f"echo {_LOGGED_IN}\n{script}")
            for line in filter(None, map(str.strip, ssh.stdout)):
                if line.endswith(_LOGGED_IN):
                    login.close()
                else:
                    last = line
    return last


def _start_agent(
    ssh: str, host: str, node: int, command: list[str], address: str, logins: threading.Semaphore
) -> None:
    # The secret goes through stdin, so it is on no command line.
    script = f"export {ADDRESS_VARIABLE}={shlex.quote(address)} EZPZ_TASK={node}\n"
    argv = [ssh, "-oBatchMode=yes", "-oConnectTimeout=10", "--", host, "/bin/sh"]
    try:
        cause = _run_ssh(argv, f"{script}exec {shlex.join(command)}\n", logins)
    except OSError as error:
        cause = str(error)
    cause = cause.replace(host, "the node")
    try:
        client = ControlClient(ControlAddress.parse(address), node, os.environ)
    except EzpzError:  # The run is over.
        return
    # Report in the agent's place. The CLI ignores this once the agent has replied.
    client.send(RequestFailed(f"ssh could not start ezpz ({cause}); check the node"))
    client.finish_sending()
    for _ in client.incoming():  # Wait until the CLI hangs up.
        pass
