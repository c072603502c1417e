"""A node's part of a job: opens the container, checks it, and on the CLI's word runs the ranks."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.binding import parse_binding
from ezpz.cluster.interfaces import interface_with
from ezpz.common import processes
from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import allow_open_files, open_files_needed
from ezpz.control.link import Link, in_background
from ezpz.control.messages import (
    Go,
    HoldContainer,
    Job,
    KeepKernels,
    Message,
    Reached,
    Ready,
    RelayOutput,
    TryAddresses,
    UseGpus,
)
from ezpz.engines.base import ContainerEntry
from ezpz.node import FABRIC_FOLDER, MARKER, checks, cores, hook, nested, notes, rendezvous, scripts
from ezpz.node.keyboard import Debuggers, Keyboard
from ezpz.node.loners import watch_for_loners
from ezpz.node.orders import Orders
from ezpz.node.output import Relay
from ezpz.node.ranks import Ranks
from ezpz.node.tasks import Tasks

_PIPES_PER_RANK = 2
_STUCK_SECONDS = 2


class NodeJob:
    def __init__(
        self,
        command: list[str],
        folder: Path,
        tasks: Tasks,
        link: Link,
        orders: Orders,
        stack: contextlib.ExitStack,
    ) -> None:
        """The container stays open until `stack` ends."""
        self._command, self._folder, self._tasks = command, folder, tasks
        self._link, self._orders, self._stack = link, orders, stack
        self._index = int(os.environ["GROUP_RANK"])
        self._container: HoldContainer | None = None
        self._kernels: KeepKernels | None = None
        self._gpus: UseGpus | None = None
        self._output: RelayOutput | None = None
        self._entrance = ContainerEntry()
        self._env: dict[str, str | None] = {}
        self._notes: list[str] = []
        self._keyboard: Keyboard | None = None

    def run(self, order: Message | None) -> None:
        with contextlib.ExitStack() as until_go:
            while order is not None and not isinstance(order, Go):
                match order:
                    case HoldContainer():
                        self._container = order
                    case KeepKernels() if self._index == 0:
                        self._kernels = order
                    case UseGpus():
                        self._gpus = order
                    case RelayOutput():
                        self._output = order
                    case Job():
                        self._job = order
                        self._link.send(self._prepare(until_go))
                    case TryAddresses(addresses, port):
                        self._link.send(Reached(rendezvous.first_reachable(addresses, port)))
                order = self._orders.take()
        if order is not None:
            self._go(order)

    def wait_until_dismissed(self) -> None:
        """The first node holds the job's input, which a debugger on another may yet want."""
        if self._keyboard:
            self._keyboard.dismissed.wait()

    def _prepare(self, until_go: contextlib.ExitStack) -> Ready:
        job, folder = self._job, self._folder
        if self._output and not self._output.launcher_shows_it:
            _let_go_of_the_launcher()
        # Rank 0 inherits the limit, and its store holds a connection from every rank.
        connections = job.nodes * job.per_node if self._index == 0 else 0
        allow_open_files(open_files_needed(connections + _PIPES_PER_RANK * job.tasks))
        with contextlib.suppress(OSError):  # check_command explains a missing folder.
            os.chdir(job.cwd)
        for name in job.unset:  # The image's own value, if it has one, then applies.
            os.environ.pop(name, None)
        masks, report_gpus = self._look_at_gpus()
        if self._container:
            self._open_container(self._container)
        entrance = self._entrance
        self._env = {**dict.fromkeys(job.unset), **job.env, **entrance.env}
        scripts.write_inner(folder, job.cwd, self._env)
        self._notes += entrance.notes
        unbound = checks.check_command(folder, entrance, job.cwd, self._command)
        if self._container and self._container.shown is None:  # The user has chosen the binds.
            self._notes, unbound = [*self._notes, *unbound], []
        if self._container and self._container.checks_torch:
            self._notes += checks.check_torch(folder, entrance)
        self._write_rank_script()
        self._env |= masks
        gpus, architectures = report_gpus(), []
        if self._gpus and self._gpus.asks_torch and self._index == 0:
            architectures = checks.torchs_architectures(folder, entrance, self._command, gpus)
        if (
            job.nodes > 1
            and self._is_unset("GLOO_SOCKET_IFNAME")
            and rendezvous.has_loopback_name()
        ):
            self._env["GLOO_SOCKET_IFNAME"] = interface_with(self._link.own_address)
        lacking = []
        if job.fabric_needs:
            from ezpz.node.libraries import link_fabric

            lacking = link_fabric(folder, entrance, job.fabric_needs, job.fabric_binds)
        hidden = {}
        if self._container and self._index == 0:  # All nodes have the same image and binds.
            from ezpz.node.wall import hidden_variables

            hidden = hidden_variables(folder, entrance, os.environ, settled=self._env)
        place = None
        if self._index == 0:
            port = int(job.env["MASTER_PORT"])
            listener = until_go.enter_context(
                rendezvous.listen(port, job.port_is_fixed, self._stack)
            )
            place = (self._link.own_address, listener.getsockname()[1])
        self._tasks.wait_for(job.tasks - 1, self._orders.hung_up)
        host = socket.gethostname()
        return Ready(host, self._notes, lacking, place, hidden, gpus, architectures, unbound)

    def _look_at_gpus(self) -> tuple[dict[str, str], Callable[[], Sequence[Any]]]:
        """Return this node's masks, and what waits for its report, which is made meanwhile."""
        if not (order := self._gpus):
            return {}, tuple
        from concurrent.futures import ThreadPoolExecutor

        from ezpz.node import gpus

        masks = gpus.own_masks(order, os.environ, order.cli_host == socket.gethostname())
        env = {**os.environ, **masks, **self._job.env}
        if order.claimed and order.vendor:
            masks |= gpus.claimed_mask(order.vendor, order.claimed, env)
        if not order.vendor:
            return masks, tuple
        in_image = bool(self._container)
        report = ThreadPoolExecutor().submit(gpus.report, order.vendor, env | masks, in_image)
        return masks, report.result

    def _open_container(self, order: HoldContainer) -> None:
        from ezpz.node.container import open_container

        has_ended = threading.Event()

        def end_a_stuck_engine() -> None:
            self._orders.hung_up.wait()
            if not has_ended.wait(_STUCK_SECONDS):
                engine = processes.process_family([os.getpid()]) - {os.getpid()}
                processes.send_signal(engine, signal.SIGKILL)

        in_background(end_a_stuck_engine)
        try:
            opening = open_container(order, self._folder, self._job.tasks, self._job.env)
            self._entrance = self._stack.enter_context(opening)
        finally:
            has_ended.set()

    def _is_unset(self, name: str) -> bool:
        return self._env.get(name, os.environ.get(name)) is None

    def _prepend(self, name: str, entry: str) -> None:
        rest = self._env.get(name, os.environ.get(name))
        self._env[name] = f"{entry}:{rest}" if rest else entry

    def _write_rank_script(self) -> None:
        job = self._job
        cpus: list[Sequence[int]] = []
        if job.binding:
            try:
                cpus = cores.assign_cpus(parse_binding(job.binding, job.depth), job.tasks)
            except EzpzError as error:
                self._notes.append(str(error))
        threads: list[int] = []
        if self._is_unset("OMP_NUM_THREADS") and cpus:
            threads = [cores.threads_per_rank(job.per_node, own) for own in cpus]
        elif self._is_unset("OMP_NUM_THREADS"):
            threads = [cores.threads_per_rank(job.per_node, cores.own_cpus())] * job.tasks
        if threads:  # It would undo them.
            self._env.pop("OMP_NUM_THREADS", None)
        threads = [min(count, job.most_threads or count) for count in threads]
        scripts.write_rank(
            self._folder, self._entrance, bool(self._output), cpus, threads, job.umask
        )

    def _go(self, go: Go) -> None:
        job, folder, link = self._job, self._folder, self._link
        if "=" not in self._command[0]:  # `env`, which sets them, would take it for a variable.
            self._env = {**job.odd_env, **self._env}
        self._env.update({**go.env, MARKER: folder.name, NOTES_VARIABLE: str(folder)})
        self._env["EZPZ_LAUNCH_ID"] = job.env.get("TORCHELASTIC_RUN_ID")
        if job.shows_slurm:
            self._env["TORCHELASTIC_RUN_ID"] = None
        if job.fabric_needs:
            self._prepend("LD_LIBRARY_PATH", str(folder / "lib"))
        for name in reversed(job.fabric_preload):
            # By its name alone, a program's own RPATH would find the image's first.
            is_bound = name in job.fabric_binds
            self._prepend("LD_PRELOAD", f"{FABRIC_FOLDER}/{name}" if is_bound else name)
        starter = nested.Nested(*job.nested) if job.nested else None
        command = self._join_up(starter, go) if starter else self._command
        # A launch from within a rank must not inherit it.
        self._env[hook.GPU_VARIABLE] = (self._gpus.vendor or "any") if self._gpus else None
        self._prepend("PYTHONPATH", hook.install(folder, job.wants_stacks))

        relay = debuggers = None
        if self._output:
            relay = Relay(folder, self._output, go.host, self._index * job.tasks, job.tasks, link)
            debuggers = Debuggers(folder, link)
            self._env.update(debuggers.variables)
        scripts.write_inner(folder, job.cwd, self._env, command, self._offer_scontrol())
        keyboard = Keyboard(link) if self._output and self._index == 0 else None
        ranks = Ranks(
            folder, job, self._tasks, self._entrance, link, self._orders, relay, keyboard, debuggers
        )
        if self._index == 0 and job.nodes > 1:
            in_background(watch_for_loners, folder, link)
        run_notes = None
        if self._index == 0 and job.metrics_note:
            run_notes = notes.RunNotes(folder, job.metrics_note, {**os.environ, **job.env})
            in_background(run_notes.copy_now_and_then)
        ranks.run(on_success=self._keep_kernels())
        if run_notes:
            run_notes.finish()
        self._keyboard = keyboard

    def _offer_scontrol(self) -> Path | None:
        if not (self._container and os.environ.get("ENVIRONMENT") == "BATCH"):
            return None
        from ezpz.node import requeue

        if not requeue.is_offered():
            return None
        in_background(requeue.serve, programs := requeue.install(self._folder))
        return programs

    def _keep_kernels(self) -> Callable[[], None]:
        """Return what saves them a last time."""
        if not (self._kernels and self._container):
            return lambda: None
        from ezpz.node.kernels import Keeper, cache_folder

        folder = cache_folder(self._container.scratch, self._container.cache_name)
        keeper = Keeper(self._kernels, folder)
        in_background(keeper.save_now_and_then)
        return keeper.save_at_the_end

    def _join_up(self, starter: nested.Nested, go: Go) -> list[str]:
        """Tell torchrun or Accelerate of the other nodes. Return the command to run."""
        job, address, port = self._job, str(go.env["MASTER_ADDR"]), str(go.env["MASTER_PORT"])
        world = nested.World(job.nodes, job.per_node, self._index, address, port)
        if starter.name == "torchrun" or starter.options_at is None:
            variables = nested.torchrun_variables(world)
            self._env.update({k: v for k, v in variables.items() if self._is_unset(k)})
        if (at := starter.options_at) is None:
            self._env[hook.WORLD_VARIABLE] = " ".join(map(str, world))
            return self._command
        words, env = self._command[at:], {**os.environ, **self._env}
        variables, words = nested.with_world(starter.name, words, world, env)
        self._env.update(variables)
        return [*self._command[:at], *words]


def _let_go_of_the_launcher() -> None:
    """A launcher waits for its pipes to close, even after it has killed its tasks."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
