"""What an agent learns beside the ranks' output: their metrics' place, models and last error."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.cpu_binding import CpuBinding, format_cpu_ranges, parse_cpu_binding
from ezpz.cluster.network import interface_with_address
from ezpz.common import processes
from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder, private_write
from ezpz.common.processes import (
    RUN_MARKER_VARIABLE,
    allow_open_files,
    on_all_cores,
    open_files_needed,
    own_cpus,
    run_marker_entry,
    start_daemon_thread,
)
from ezpz.control.channel import AgentInbox, ControlClient
from ezpz.control.messages import (
    MasterAddressReached,
    Message,
    NodeReady,
    NodeWarning,
    OpenContainer,
    PrepareJob,
    RelayOutput,
    SaveKernelCache,
    StartRanks,
    TryMasterAddresses,
    UseGpus,
)
from ezpz.engines.base import ContainerEntry
from ezpz.node import FABRIC_FOLDER, HF_REVISIONS_SUFFIX, container, hook, nested
from ezpz.node.hf_cache import HfCacheWatcher
from ezpz.node.nested import find_nested_launcher, options_of
from ezpz.node.ranks import RankRunner, TaskGate
from ezpz.node.stdio import Debuggers, Keyboard, OutputRelay

# MERGED ezpz.node.job
# A node's part of a job: opens the container, checks it, and on the CLI's word runs the ranks.

_PIPES_PER_RANK = 2
_STUCK_SECONDS = 2


class NodeJob:
    def __init__(
        self,
        command: list[str],
        folder: Path,
        tasks: TaskGate,
        link: ControlClient,
        orders: AgentInbox,
        stack: contextlib.ExitStack,
    ) -> None:
        """The container stays open until `stack` ends."""
        self._command, self._folder, self._tasks = command, folder, tasks
        self._link, self._orders, self._stack = link, orders, stack
        self._index = int(os.environ["GROUP_RANK"])
        self._container: OpenContainer | None = None
        self._kernels: SaveKernelCache | None = None
        self._gpus: UseGpus | None = None
        self._output: RelayOutput | None = None
        self._entrance = ContainerEntry()
        self._env: dict[str, str | None] = {}
        self._notes: list[str] = []
        self._keyboard: Keyboard | None = None

    def run(self, order: Message | None) -> None:
        with contextlib.ExitStack() as until_go:
            while order is not None and not isinstance(order, StartRanks):
                match order:
                    case OpenContainer():
                        self._container = order
                    case SaveKernelCache() if self._index == 0:
                        self._kernels = order
                    case UseGpus():
                        self._gpus = order
                    case RelayOutput():
                        self._output = order
                    case PrepareJob():
                        self._job = order
                        self._link.send(self._prepare(until_go))
                    case TryMasterAddresses(addresses, port):
                        self._link.send(MasterAddressReached(first_reachable(addresses, port)))
                order = self._orders.take()
        if order is not None:
            self._go(order)

    def wait_until_dismissed(self) -> None:
        """The first node holds the job's input, which a debugger on another may yet want."""
        if self._keyboard:
            self._keyboard.dismissed.wait()

    def _prepare(self, until_go: contextlib.ExitStack) -> NodeReady:
        job, folder = self._job, self._folder
        if self._output and not self._output.uses_launcher_stdio:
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
        container.write_command_script(folder, job.cwd, self._env)
        self._notes += entrance.notes
        unbound = container.check_command(folder, entrance, job.cwd, self._command)
        if self._container and self._container.shown is None:  # The user has chosen the binds.
            self._notes, unbound = [*self._notes, *unbound], []
        if self._container and self._container.checks_torch:
            self._notes += container.check_torch(folder, entrance)
        self._write_rank_script()
        self._env |= masks
        gpus, architectures = report_gpus(), []
        if self._gpus and self._gpus.asks_torch and self._index == 0:
            architectures = container.torchs_architectures(folder, entrance, self._command, gpus)
        if job.nodes > 1 and self._is_unset("GLOO_SOCKET_IFNAME") and has_loopback_name():
            self._env["GLOO_SOCKET_IFNAME"] = interface_with_address(self._link.own_address)
        lacking = []
        if job.fabric_needs:
            from ezpz.node.fabric_libraries import link_fabric_libraries

            lacking = link_fabric_libraries(folder, entrance, job.fabric_needs, job.fabric_binds)
        hidden = {}
        if self._container and self._index == 0:  # All nodes have the same image and binds.
            from ezpz.node.container import find_dangling_variables

            hidden = find_dangling_variables(folder, entrance, os.environ, settled=self._env)
        place = None
        if self._index == 0:
            port = int(job.env["MASTER_PORT"])
            listener = until_go.enter_context(listen(port, job.port_is_fixed, self._stack))
            place = (self._link.own_address, listener.getsockname()[1])
        self._tasks.wait_for(job.tasks - 1, self._orders.hung_up)
        host = socket.gethostname()
        return NodeReady(host, self._notes, lacking, place, hidden, gpus, architectures, unbound)

    def _look_at_gpus(self) -> tuple[dict[str, str], Callable[[], Sequence[Any]]]:
        """Return this node's masks, and what waits for its report, which is made meanwhile."""
        if not (order := self._gpus):
            return {}, tuple
        from concurrent.futures import ThreadPoolExecutor

        from ezpz.node import gpu_masks

        masks = gpu_masks.own_masks(order, os.environ, order.cli_host == socket.gethostname())
        env = {**os.environ, **masks, **self._job.env}
        if order.claimed and order.vendor:
            masks |= gpu_masks.claimed_mask(order.vendor, order.claimed, env)
        if not order.vendor:
            return masks, tuple
        in_image = bool(self._container)
        report = ThreadPoolExecutor().submit(gpu_masks.report, order.vendor, env | masks, in_image)
        return masks, report.result

    def _open_container(self, order: OpenContainer) -> None:
        from ezpz.node.container import open_container

        has_ended = threading.Event()

        def end_a_stuck_engine() -> None:
            self._orders.hung_up.wait()
            if not has_ended.wait(_STUCK_SECONDS):
                engine = processes.process_family([os.getpid()]) - {os.getpid()}
                processes.send_signal(engine, signal.SIGKILL)

        start_daemon_thread(end_a_stuck_engine)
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
                cpus = assign_cpus(parse_cpu_binding(job.binding, job.depth), job.tasks)
            except EzpzError as error:
                self._notes.append(str(error))
        threads: list[int] = []
        if self._is_unset("OMP_NUM_THREADS") and cpus:
            threads = [threads_per_rank(job.per_node, own) for own in cpus]
        elif self._is_unset("OMP_NUM_THREADS"):
            threads = [threads_per_rank(job.per_node, own_cpus())] * job.tasks
        if threads:  # It would undo them.
            self._env.pop("OMP_NUM_THREADS", None)
        threads = [min(count, job.max_threads or count) for count in threads]
        container.write_rank_script(
            self._folder, self._entrance, bool(self._output), cpus, threads, job.umask
        )

    def _go(self, go: StartRanks) -> None:
        job, folder, link = self._job, self._folder, self._link
        if "=" not in self._command[0]:  # `env`, which sets them, would take it for a variable.
            self._env = {**job.non_shell_env, **self._env}
        self._env.update({**go.env, RUN_MARKER_VARIABLE: folder.name, NOTES_VARIABLE: str(folder)})
        self._env["EZPZ_LAUNCH_ID"] = job.env.get("TORCHELASTIC_RUN_ID")
        if job.shows_slurm:
            self._env["TORCHELASTIC_RUN_ID"] = None
        if job.fabric_needs:
            self._prepend("LD_LIBRARY_PATH", str(folder / "lib"))
        for name in reversed(job.fabric_preload):
            # By its name alone, a program's own RPATH would find the image's first.
            is_bound = name in job.fabric_binds
            self._prepend("LD_PRELOAD", f"{FABRIC_FOLDER}/{name}" if is_bound else name)
        starter = nested.NestedLauncher(*job.nested) if job.nested else None
        command = self._join_up(starter, go) if starter else self._command
        # A launch from within a rank must not inherit it.
        self._env[hook.GPU_VARIABLE] = (self._gpus.vendor or "any") if self._gpus else None
        self._prepend("PYTHONPATH", hook.install_hook(folder, job.wants_stacks))

        relay = debuggers = None
        if self._output:
            relay = OutputRelay(
                folder, self._output, go.host, self._index * job.tasks, job.tasks, link
            )
            debuggers = Debuggers(folder, link)
            self._env.update(debuggers.variables)
        container.write_command_script(folder, job.cwd, self._env, command, self._offer_scontrol())
        keyboard = Keyboard(link) if self._output and self._index == 0 else None
        ranks = RankRunner(
            folder, job, self._tasks, self._entrance, link, self._orders, relay, keyboard, debuggers
        )
        if self._index == 0 and job.nodes > 1:
            start_daemon_thread(watch_for_loners, folder, link)
        run_notes = None
        if self._index == 0 and job.metrics_note:
            run_notes = RunNotes(folder, job.metrics_note, {**os.environ, **job.env})
            start_daemon_thread(run_notes.copy_now_and_then)
        ranks.run(on_success=self._keep_kernels())
        if run_notes:
            run_notes.finish()
        self._keyboard = keyboard

    def _offer_scontrol(self) -> Path | None:
        if not (self._container and os.environ.get("ENVIRONMENT") == "BATCH"):
            return None
        from ezpz.node import scontrol_proxy

        if not scontrol_proxy.is_offered():
            return None
        start_daemon_thread(scontrol_proxy.serve, programs := scontrol_proxy.install(self._folder))
        return programs

    def _keep_kernels(self) -> Callable[[], None]:
        """Return what saves them a last time."""
        if not (self._kernels and self._container):
            return lambda: None
        from ezpz.node.kernel_cache import Keeper, kernel_cache_folder

        folder = kernel_cache_folder(self._container.scratch, self._container.cache_name)
        keeper = Keeper(self._kernels, folder)
        start_daemon_thread(keeper.save_now_and_then)
        return keeper.save_at_the_end

    def _join_up(self, starter: nested.NestedLauncher, go: StartRanks) -> list[str]:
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


# MERGED ezpz.node.cores
# The cores of a node, of which a launcher may have given this task only a few.

_CPUS = Path("/sys/devices/system/cpu")
_GROUP_FILES = {
    "core": "topology/thread_siblings_list",
    "socket": "topology/core_siblings_list",
    "numa": "node[0-9]*/cpulist",
}


def _groups(cpus: Collection[int], kind: str) -> list[list[int]]:
    """Return `cpus` by core, socket or NUMA domain. Where Linux does not tell, each is alone."""
    groups: dict[object, list[int]] = {}
    for cpu in cpus:
        file = next((_CPUS / f"cpu{cpu}").glob(_GROUP_FILES[kind]), None)
        groups.setdefault(file.read_text() if file else cpu, []).append(cpu)
    return list(groups.values())


def threads_per_rank(ranks: int, cpus: Collection[int]) -> int:
    """Return a rank's share of the node's cores, but no more than it has in `cpus`."""
    with on_all_cores():
        share = len(_groups(own_cpus(), "core")) // ranks
    return max(1, min(share, len(_groups(cpus, "core"))))


def assign_cpus(binding: CpuBinding, ranks: int) -> list[Sequence[int]]:
    """Return each rank's CPUs. The entries are used in turn, and again if there are more ranks."""
    with on_all_cores():
        allowed = own_cpus()
    entries: Sequence[Sequence[int]]
    if binding.kind == "list":
        entries = binding.cpus[:ranks]
        if absent := {cpu for entry in entries for cpu in entry} - set(allowed):
            raise EzpzError(
                f"The ranks are not bound: the binding names CPUs {format_cpu_ranges(absent)}, and "
                f"this job has {format_cpu_ranges(allowed)}. Correct --cpu-bind, or ask for more."
            )
    elif binding.kind in ("depth", "thread"):
        depth = 1 if binding.kind == "thread" else binding.depth or max(1, len(allowed) // ranks)
        entries = [allowed[start : start + depth] for start in range(0, len(allowed), depth)]
    else:
        entries = _groups(allowed, binding.kind)
    if not shutil.which("taskset"):
        raise EzpzError("The ranks are not bound: --cpu-bind needs taskset, from util-linux.")
    return [entries[rank % len(entries)] for rank in range(ranks)]


# MERGED ezpz.node.rendezvous
# Chooses where the ranks meet: a port that is free, at an address that other nodes reach.

_CONNECT_SECONDS = 5


def listen(port: int, is_fixed: bool, stack: contextlib.ExitStack) -> socket.socket:
    """Return a listener, to close when the ranks go. No other launch takes its port until `stack`
    ends, though rank 0 may need minutes to open it again."""
    ports = make_private_folder("/tmp") / "ports"
    ports.mkdir(exist_ok=True)
    for candidate in [port] if is_fixed else [*range(port, port + 100), 0]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            listener = attempt.enter_context(socket.create_server(("", candidate)))
            claim = ports / str(listener.getsockname()[1])
            fcntl.flock(attempt.enter_context(claim.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            attempt.callback(claim.unlink, missing_ok=True)
            stack.enter_context(attempt.pop_all())
            return listener
    raise EzpzError(
        f"MASTER_PORT={port} is in use on this node; unset it, and ezpz finds a free one"
    )


def first_reachable(addresses: Sequence[str], port: int) -> str | None:
    for address in addresses:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection((address, port), _CONNECT_SECONDS).close()
            return address
    return None


def has_loopback_name() -> bool:
    """Debian lists a machine's own name as 127.0.1.1, which gloo would then give to its peers."""
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return True


# MERGED ezpz.node.loners
# Warns of a torchrun or Accelerate that a rank started and that knows nothing of other nodes.

# Either takes longer than this to import torch.
_FIRST_LOOK_SECONDS = 0.5
_FIRST_LOOKS = 120
_LATER_LOOK_SECONDS = 30


def watch_for_loners(folder: Path, link: ControlClient) -> None:
    for looks in itertools.count():
        time.sleep(_FIRST_LOOK_SECONDS if looks < _FIRST_LOOKS else _LATER_LOOK_SECONDS)
        for pid in processes.process_family((), run_marker_entry(folder)):
            entries = processes.read_proc_list(pid, "environ")
            env = dict(entry.partition("=")[::2] for entry in entries)
            if env and (why := why_alone(processes.read_proc_list(pid, "cmdline"), env, folder)):
                link.send(NodeWarning(why))
                return


def why_alone(words: Sequence[str], env: Mapping[str, str], folder: Path) -> str | None:
    starter = find_nested_launcher(words)
    if not starter or starter.name == "deepspeed":
        return None
    if starter.confined_by:
        return starter.warning
    if starter.name == "torchrun":
        is_told = "PET_NNODES" in env
    else:
        has_hook = str(hook.hook_folder(folder)) in env.get("PYTHONPATH", "").split(":")
        is_told = has_hook and hook.WORLD_VARIABLE in env
    options = " ".join(options_of(words[starter.options_at :]))
    if is_told or re.search(r"--(nnodes|num.machines)", options):
        return None
    return (
        f"the command started {starter.name}, which knows of no other node, so each may train "
        f"alone; put the {starter.name} line itself after `--`"
    )


# MERGED ezpz.node.notes
# What an agent learns beside the ranks' output: their metrics' place, models and last error.

_LOOK_SECONDS = 2


class RunNotes:
    """On the first node. It writes them into the store, which the container may not see."""

    def __init__(self, folder: Path, target: str, env: Mapping[str, str]) -> None:
        self._note, self._target, self._copied = folder / "metrics", Path(target), b""
        self._hub_use = HfCacheWatcher(env, folder)

    def _copy(self) -> None:
        with contextlib.suppress(OSError):
            if (text := self._note.read_bytes()) != self._copied:
                with private_write(self._target) as partial:
                    partial.write_bytes(text)
                self._copied = text

    def copy_now_and_then(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self._copy()

    def finish(self) -> None:
        self._copy()
        with contextlib.suppress(OSError):
            if used := self._hub_use.finish():
                import json

                with private_write(self._target.with_suffix(HF_REVISIONS_SUFFIX)) as partial:
                    partial.write_text(json.dumps(used))
