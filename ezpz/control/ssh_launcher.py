"""The launcher of last resort: one ssh per host, so that one host's failure is its own."""

import contextlib
import os
import shlex
import subprocess
import threading
from pathlib import Path

from ezpz.cluster.launchers import Launcher, LauncherStep
from ezpz.common.commands import node_module_argv
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import allow_open_files, open_files_needed
from ezpz.control.channel import ControlAddress, ControlClient
from ezpz.control.messages import RequestFailed

_LOGINS_AT_ONCE = 64
_LOGGED_IN = "ezpz-has-logged-in"


class SshLauncher(Launcher):
    name = "ssh"
    rank_variable = "EZPZ_TASK"

    def argv(self, step: LauncherStep) -> list[str]:
        return [*node_module_argv(__name__), self.program, str(step.hostfile)]


def main(arguments: list[str]) -> int:
    ssh, hostfile, *command = arguments
    control, hosts = os.environ[ADDRESS_VARIABLE], Path(hostfile).read_text().split()
    allow_open_files(open_files_needed(len(hosts)))
    logins = threading.Semaphore(_LOGINS_AT_ONCE)
    for node, host in enumerate(hosts):
        logins.acquire()
        threading.Thread(target=_start, args=(ssh, host, node, command, control, logins)).start()
    return 0


def _last_words(argv: list[str], script: str, logins: threading.Semaphore) -> str:
    """Run one ssh, which holds one descriptor, and a place in `logins` until it has logged in."""
    last, pipe = "no message", subprocess.PIPE
    with contextlib.ExitStack() as login:
        login.callback(logins.release)
        with subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(f"echo {_LOGGED_IN}\n{script}")
            for line in filter(None, map(str.strip, process.stdout)):
                if line.endswith(_LOGGED_IN):
                    login.close()
                else:
                    last = line
    return last


def _start(
    ssh: str, host: str, node: int, command: list[str], control: str, logins: threading.Semaphore
) -> None:
    # The secret goes through stdin, so it is on no command line.
    script = f"export {ADDRESS_VARIABLE}={shlex.quote(control)} EZPZ_TASK={node}\n"
    argv = [ssh, "-oBatchMode=yes", "-oConnectTimeout=10", "--", host, "/bin/sh"]
    try:
        cause = _last_words(argv, f"{script}exec {shlex.join(command)}\n", logins)
    except OSError as error:
        cause = str(error)
    cause = cause.replace(host, "the node")
    try:
        link = ControlClient(ControlAddress.parse(control), node)
    except EzpzError:  # The run is over.
        return
    # In the agent's place. The CLI ignores this if the agent has had its say.
    link.send(RequestFailed(f"ssh could not start ezpz ({cause}); check the node"))
    link.finish_sending()
    while link.receive() is not None:
        pass
