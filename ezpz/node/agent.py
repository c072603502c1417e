"""The keeper: prepares its node, lets the ranks go, reports their ends, and cleans up.

The node's first launcher task starts it and waits for it, so it lives and dies inside the job
step. It runs that task's rank as its child. It speaks with ezpz.launch.running:

    down: the job                     up: ready (with a free port), or error
    down: addresses to try            up: the first that it reached
    down: go                          up: output, signals that it heard, and each rank's exit
    down: a signal, credit for more output, a call for stacks, or rank 0's input, at any time.
    If the connection is lost, the keeper ends its ranks.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ezpz.cluster import processes
from ezpz.cluster.binding import Binding
from ezpz.cluster.interfaces import interface_with
from ezpz.cluster.scratch import remove_tree, work_folder
from ezpz.control import JOB_SIGNALS, Message
from ezpz.control.link import Link
from ezpz.engines.entrance import Entrance
from ezpz.errors import EzpzError, is_disk_full
from ezpz.node import LITERAL_PREFIX, checks, cores, nested, rendezvous, scripts, stacks
from ezpz.node.container import open_container
from ezpz.node.output import Relay
from ezpz.node.ranks import MARKER, Ranks, marker_of

# Longer than task.sh sleeps between two looks at the keeper's folder.
_LINGER_SECONDS = 0.3


def main(arguments: list[str]) -> int:
    folder, *command = (word.removeprefix(LITERAL_PREFIX) for word in arguments)
    # A scheduler signals every process of a job; those signals are for the ranks.
    for number in JOB_SIGNALS:
        signal.signal(number, lambda *_: None)
    if keeper := os.fork():
        os._exit(_clean_up_after(keeper, Path(folder)))
    # Out of the task's process group, which a launcher kills when it gets a signal itself.
    os.setsid()
    try:
        link = Link(int(os.environ["GROUP_RANK"]))
    except EzpzError as error:
        print(f"ezpz: {error}", file=sys.stderr)
        return 1
    sys.excepthook = lambda _, error, __: link.send(error=f"ezpz failed: {error!r}", status=1)
    with contextlib.ExitStack() as stack:
        has_run = False
        try:
            own = stack.enter_context(work_folder("runs", Path(folder).name))
            scripts.write_script(own / "keeper", [str(os.getpid())])
            if job := link.receive():
                has_run = _Node(job, command, own, link, stack).run()
        except (EzpzError, OSError) as error:
            link.send(error=_explain(error), status=getattr(error, "exit_status", 1))
        if not has_run:
            # The waiting tasks give up when they have seen the folder come and go.
            time.sleep(_LINGER_SECONDS)
    link.hang_up()
    return 0


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or not is_disk_full(error):
        return str(error)
    # A failed write names no file, and the keeper writes only to its own folder.
    place = str(error.filename or "/tmp")
    place = "/tmp" if place.startswith("/tmp/") else place
    return f"no space is left in {place}; free some there, or use other nodes"


def _clean_up_after(keeper: int, folder: Path) -> int:
    """If the keeper is killed, nobody else would end its ranks. Its container ends by itself."""
    status = os.waitpid(keeper, 0)[1]
    if os.WIFSIGNALED(status):
        processes.kill_family(marker_of(folder))
        remove_tree(folder)
        return 0
    return os.waitstatus_to_exitcode(status)


class _Node:
    def __init__(
        self,
        job: Message,
        command: list[str],
        folder: Path,
        link: Link,
        stack: contextlib.ExitStack,
    ) -> None:
        self._job, self._command, self._folder = job, command, folder
        self._link, self._stack = link, stack
        self._entrance = Entrance()
        self._env: dict[str, str | None] = {}
        self._notes: list[str] = []
        self._index = int(os.environ["GROUP_RANK"])

    def run(self) -> bool:
        """Return whether the ranks were let go."""
        job = self._job
        if job["window"] and not job["launcher_shows_output"]:
            _let_go_of_the_launcher()
        lacking = self._prepare()
        ready = {"host": socket.gethostname(), "notes": self._notes, "fabric_lacks": lacking}
        with contextlib.ExitStack() as until_go:
            if self._index == 0:
                port = int(job["env"]["MASTER_PORT"])
                listener = rendezvous.listen(port, job["port_is_fixed"], self._stack)
                port, address = until_go.enter_context(listener).getsockname()[1], self._address
                ready |= {"port": port, "address": address}
            self._link.send(ready=True, **ready)
            while (order := self._link.receive()) and "try" in order:
                self._link.send(reached=rendezvous.first_reachable(order["try"], order["port"]))
        if order:
            self._go(order)
        return bool(order)

    @property
    def _address(self) -> str:
        return str(self._link.socket.getsockname()[0])

    def _prepare(self) -> list[str]:
        """Return the libraries that the fabric lacks in the container."""
        job, folder = self._job, self._folder
        with contextlib.suppress(OSError):  # check_command explains a missing folder.
            os.chdir(job["cwd"])
        if container := job["container"]:
            self._entrance = self._stack.enter_context(
                open_container(container, folder, job["tasks"])
            )
        entrance = self._entrance
        self._env = {**entrance.env, **job["env"]}
        scripts.write_inner(folder, job["cwd"], self._env)
        self._notes += entrance.notes
        self._notes += checks.check_command(folder, entrance, job["cwd"], self._command)
        if container and container["checks_torch"]:
            self._notes += checks.check_torch(folder, entrance)
        self._write_rank_script()
        if (
            job["nodes"] > 1
            and self._is_unset("GLOO_SOCKET_IFNAME")
            and rendezvous.has_loopback_name()
        ):
            self._env["GLOO_SOCKET_IFNAME"] = interface_with(self._address)
        if job["wants_stacks"]:
            self._prepend("PYTHONPATH", stacks.install_hook(folder))
        return checks.link_fabric(folder, entrance, **job["fabric"]) if job["fabric"] else []

    def _is_unset(self, name: str) -> bool:
        return self._env.get(name, os.environ.get(name)) is None

    def _prepend(self, name: str, entry: str) -> None:
        rest = self._env.get(name, os.environ.get(name))
        self._env[name] = f"{entry}:{rest}" if rest else entry

    def _write_rank_script(self) -> None:
        job = self._job
        cpus: list[Sequence[int]] = []
        try:
            cpus = (
                cores.assign_cpus(Binding(*job["binding"]), job["tasks"]) if job["binding"] else []
            )
        except EzpzError as error:
            self._notes.append(str(error))
        threads: list[int] = []
        if self._is_unset("OMP_NUM_THREADS"):
            shares = [
                cores.threads_per_rank(job["per_node"], own) for own in cpus or [cores.own_cpus()]
            ]
            threads = shares if cpus else shares * job["tasks"]
        scripts.write_rank(self._folder, self._entrance, bool(job["window"]), cpus, threads)

    def _go(self, order: Message) -> None:
        job, folder, command = self._job, self._folder, self._command
        if order["uses_fabric"] and job["fabric"] and job["fabric"]["bound"]:
            self._prepend("LD_LIBRARY_PATH", str(folder / "lib"))
        odd = {} if "=" in command[0] else job["odd_env"]
        env = self._env | odd | order["env"] | {MARKER: folder.name}
        if job["nested"]:
            (name, at), master = job["nested"], (env["MASTER_ADDR"], env["MASTER_PORT"])
            variables, options = nested.rendezvous(
                name, job["nodes"], job["per_node"], self._index, *master
            )
            env |= {name: value for name, value in variables.items() if self._is_unset(name)}
            mode, rest = nested.with_workers(
                name, command[at:], job["nodes"] * job["per_node"], {**os.environ, **env}
            )
            env |= mode
            command = [*command[:at], *options, *rest]
        scripts.write_inner(folder, job["cwd"], env, command)
        relay = (
            Relay(folder, job["tasks"], self._link, job["window"], job["launcher_shows_output"])
            if job["window"]
            else None
        )
        ranks = Ranks(folder, job["tasks"], self._entrance, self._link, relay)
        ranks.run(feeds_input=order["stdin"] and self._index == 0)


def _let_go_of_the_launcher() -> None:
    """A launcher waits for its pipes to close, even after it has killed its tasks."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
