"""One node's part of a launch: prepares the node, and starts its ranks when the CLI says so."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.cpu_binding import CpuBinding, format_cpu_ranges, parse_cpu_binding
from ezpz.cluster.network import interface_with_address
from ezpz.common import processes
from ezpz.common.environment import (
    FIRST_LAUNCH_VARIABLE,
    MEMORY_VARIABLE,
    NOTES_VARIABLE,
    RESUMABLE_PREFIX,
)
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_private, file_lock, make_private_folder
from ezpz.common.processes import start_daemon_thread
from ezpz.control import messages
from ezpz.control.channel import AgentInbox
from ezpz.engines.base import ContainerEntry
from ezpz.node import FABRIC_FOLDER, HF_REVISIONS_SUFFIX, container, hook, memory, nested_launch
from ezpz.node.hf_cache import HfCacheWatcher
from ezpz.node.memory import empty_memory_folder
from ezpz.node.ranks import RankRunner, RankStartBarrier, end_shm_manager
from ezpz.node.stdio import InputRelay, OutputRelay

_PIPES_PER_RANK = 2
_STUCK_ENGINE_SECONDS = 2
_CPU_GROUP_FILES = {
    "core": "topology/thread_siblings_list",
    "socket": "topology/core_siblings_list",
    "numa": "node[0-9]*/cpulist",
}


class NodeJob:
    """One node's part of a job, from opening its container to the end of its ranks.

    If the launch may retry, the ranks can be started several times in that container. The engine
    and the ranks inherit `env`, so the job's unwanted variables are removed from it.
    """

    def __init__(
        self,
        command: list[str],
        gate: RankStartBarrier,
        inbox: AgentInbox,
        env: MutableMapping[str, str],
        memory_folder: Path | None,
    ) -> None:
        self._command, self._host_env, self._memory_folder = command, env, memory_folder
        self._gate, self._folder, self._inbox, self._client = gate, gate.folder, inbox, inbox.client
        self._node, self._launcher_env = int(env["GROUP_RANK"]), dict(env)
        self._container: messages.OpenContainer | None = None
        self._kernels: messages.SaveKernelCache | None = None
        self._gpus: messages.UseGpus | None = None
        self._output: messages.RelayOutput | None = None
        self._entry = ContainerEntry()
        self._env: dict[str, str | None] = {}
        """What the ranks' environment changes in the host's. None unsets a variable."""
        self._warnings: list[str] = []
        self._has_run = self._has_shm_manager = False
        self._attached = threading.Event()
        self._scontrol: Path | None = None
        self._finish_saving_kernels: Callable[[], None] | None = None
        self.stdin: InputRelay | None = None
        """On the first node, once its ranks have ended: what still holds the job's input."""

    def run(self, message: messages.Message | None, stack: contextlib.ExitStack) -> None:
        """Prepare this node and run its ranks as ezpz's CLI directs, starting with `message`."""
        self._stack = stack  # The container stays open until it ends.
        while True:
            with contextlib.ExitStack() as self._attempt:
                if not (start := self._wait_for_start(message)):
                    return
                runner = self._run_ranks(start)
            if not self._job.may_retry:
                return
            self._client.send(messages.NodeIdle(self._obstacle_to_restart(runner)))
            message = runner.next_request()

    def _wait_for_start(self, message: messages.Message | None) -> messages.StartRanks | None:
        """Serve the CLI until it starts the ranks. Return None if it ends the job instead."""
        with contextlib.ExitStack() as until_start:
            while not isinstance(message, messages.StartRanks):
                match message:
                    case None | messages.EndJob():
                        return None
                    case messages.OpenContainer():
                        self._container = message
                    case messages.SaveKernelCache() if self._node == 0:
                        self._kernels = message
                    case messages.UseGpus():
                        self._gpus = message
                    case messages.RelayOutput():
                        self._output = message
                    case messages.PrepareJob() if self._has_run:
                        self._client.send(self._prepare_again(message, until_start))
                    case messages.PrepareJob():
                        self._job = message
                        self._ready = self._prepare(until_start)
                        self._client.send(self._ready)
                    case messages.TryMasterAddresses(addresses, port):
                        reached = _first_reachable(addresses, port)
                        self._client.send(messages.MasterAddressReached(reached))
                message = self._inbox.next_message()
        return message

    def _obstacle_to_restart(self, runner: RankRunner) -> str:
        """Return why the ranks could not start here again as under a new launcher, or ""."""
        # Only its container's end is sure to end all that an engine has started.
        if self._entry.is_remote or not runner.has_left_nothing:
            return "processes of the last ranks may be left"
        if not self._is_pmi_unused():
            return "the ranks may have used its MPI"
        if not self._gate.wait_for_return():
            return "one of its tasks has ended, as it does once its rank has used MPI"
        has_script = (self._folder / "rank").exists()
        if (
            not has_script
            or container.run_sh_in_container(self._folder, self._entry, ":").returncode
        ):
            return "a container or an agent's folder is damaged"
        return ""

    def _is_pmi_unused(self) -> bool:
        from ezpz.node.pmi import is_pmi_unused

        return is_pmi_unused(self._launcher_env)

    def _prepare_again(
        self, job: messages.PrepareJob, until_start: contextlib.ExitStack
    ) -> messages.NodeReady:
        """Get ready for another attempt, whose job differs only in variables such as its port."""
        self._env |= {k: value for k, value in job.env.items() if value != self._job.env.get(k)}
        self._job = job
        self._gate.forget_reports()
        hook.clear_rank_notes(self._folder)
        for mark in self._folder.glob(f"{RESUMABLE_PREFIX}*"):
            mark.unlink()
        return self._ready._replace(notes=(), rendezvous=self._offer_rendezvous(until_start))

    def _prepare(self, until_start: contextlib.ExitStack) -> messages.NodeReady:
        job, folder, is_first = self._job, self._folder, self._node == 0
        self._set_up_process()
        if job.launch_id:  # A probe may run between two attempts of its launch.
            memory.remove_stale_memory_folders()
        masks, report_gpus = self._start_gpu_report()
        if self._container:
            self._open_container(self._container)
        entry = self._entry
        self._env = {**dict.fromkeys(job.unset), **job.env, **entry.env}
        container.write_command_script(folder, job.cwd, self._env)
        self._warnings += entry.notes
        unbound = container.check_rank_command(folder, entry, job.cwd, self._command, is_first)
        if self._container and self._container.shown is None:  # The user has chosen the binds.
            self._warnings += unbound
            unbound = []
        if self._container and self._container.checks_torch:
            self._warnings += container.check_torch_supports_gpus(folder, entry, self._host_env)
        self._write_rank_script()
        self._env |= {**masks, MEMORY_VARIABLE: self._memory_folder_for_ranks()}
        gpus, architectures = report_gpus(), []
        if self._gpus and self._gpus.asks_torch and is_first:
            architectures = container.query_torch_architectures(folder, entry, self._command, gpus)
        if job.nodes > 1 and self._getenv("GLOO_SOCKET_IFNAME") is None and _has_loopback_name():
            self._env["GLOO_SOCKET_IFNAME"] = interface_with_address(self._client.own_address)
        lacking = []
        if job.fabric_needs:
            from ezpz.node.fabric_libraries import link_fabric_libraries

            lacking = link_fabric_libraries(folder, entry, job.fabric_needs, job.fabric_binds)
        dangling = {}
        if self._container and is_first:  # All nodes have the same image and binds.
            dangling = container.find_dangling_path_vars(folder, entry, self._host_env, self._env)
        master = self._offer_rendezvous(until_start)
        self._gate.wait_for_tasks(job.tasks - 1, self._inbox.hung_up)
        host = socket.gethostname()
        return messages.NodeReady(
            host, self._warnings, lacking, master, dangling, gpus, architectures, unbound
        )

    def _offer_rendezvous(self, until_start: contextlib.ExitStack) -> messages.Address | None:
        if self._node != 0:
            return None
        port = int(self._job.env["MASTER_PORT"])
        listener = _reserve_master_port(port, self._job.port_is_fixed, self._attempt)
        until_start.enter_context(listener)
        return self._client.own_address, listener.getsockname()[1]

    def _set_up_process(self) -> None:
        """Set what the ranks inherit from the agent: its streams, limits, folder and variables."""
        job = self._job
        if self._output and not self._output.uses_launcher_stdio:
            # A launcher waits for its pipes to close, even after it has killed its tasks.
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            os.close(null)
        # Rank 0's TCP store holds a connection from every rank.
        connections = job.nodes * job.per_node if self._node == 0 else 0
        files = processes.open_file_limit_needed(connections + _PIPES_PER_RANK * job.tasks)
        processes.raise_open_file_limit(files)
        with contextlib.suppress(OSError):  # check_rank_command explains a missing folder.
            os.chdir(job.cwd)
        for name in job.unset:  # The image's own value, if it has one, then applies.
            self._host_env.pop(name, None)

    def _memory_folder_for_ranks(self) -> str | None:
        if not self._memory_folder:
            return None
        path, entry = str(self._memory_folder), self._entry
        test = (self._folder, entry, '[ -d "$1" ]', path)
        if entry.argv and container.run_sh_in_container(*test).returncode:
            self._warnings.append(
                "The container hides /dev/shm, so the ranks keep no state in the node's memory; "
                "add --bind /dev/shm."
            )
            return None
        return path

    def _start_gpu_report(self) -> tuple[dict[str, str], Callable[[], Sequence[Any]]]:
        """Return this node's GPU masks, and a function that waits for a thread's report on them."""
        if not (gpus := self._gpus):
            return {}, tuple
        from concurrent.futures import ThreadPoolExecutor

        from ezpz.node import gpu_masks

        masks = gpu_masks.gpu_mask_env(gpus, self._host_env, gpus.cli_host == socket.gethostname())
        if not gpus.vendor:
            return masks, tuple
        env = {**self._host_env, **masks, **self._job.env}
        if gpus.claimed:
            masks |= gpu_masks.claimed_gpu_env(gpus.vendor, gpus.claimed, env)
        arguments = (gpus.vendor, env | masks, bool(self._container))
        return masks, ThreadPoolExecutor().submit(gpu_masks.report_gpus, *arguments).result

    def _open_container(self, request: messages.OpenContainer) -> None:
        has_ended = threading.Event()

        def kill_a_stuck_engine() -> None:
            self._inbox.hung_up.wait()
            if not has_ended.wait(_STUCK_ENGINE_SECONDS):
                engine = processes.process_tree([os.getpid()]) - {os.getpid()}
                processes.send_signal(engine, signal.SIGKILL)

        start_daemon_thread(kill_a_stuck_engine)
        job, host_env = self._job, self._host_env
        try:
            opening = container.open_container(request, self._folder, job.tasks, job.env, host_env)
            self._entry = self._stack.enter_context(opening)
        finally:
            has_ended.set()

    def _getenv(self, name: str) -> str | None:
        return self._env.get(name, self._host_env.get(name))

    def _prepend(self, name: str, path: str) -> None:
        rest = self._getenv(name)
        self._env[name] = f"{path}:{rest}" if rest else path

    def _write_rank_script(self) -> None:
        job = self._job
        cpus: list[Sequence[int]] = []
        if job.binding:
            try:
                cpus = _assign_cpus(parse_cpu_binding(job.binding, job.depth), job.tasks)
            except EzpzError as error:
                self._warnings.append(str(error))
        threads = []
        if self._getenv("OMP_NUM_THREADS") is None:
            self._env.pop("OMP_NUM_THREADS", None)  # Or the command script would unset each count.
            threads = _threads_of_ranks(job, cpus)
        is_relayed = bool(self._output)
        container.write_rank_script(self._folder, self._entry, is_relayed, cpus, threads, job.umask)

    def _run_ranks(self, start: messages.StartRanks) -> RankRunner:
        job, folder, client, is_first = self._job, self._folder, self._client, self._node == 0
        prepared = dict(self._env)
        self._finish_environment(start)
        if not self._has_run:
            self._start_services()
        self._has_run, command = True, self._command
        if job.nested:
            env = {**self._host_env, **self._env}
            variables, command = nested_launch.multinode_command(job, self._node, command, env)
            self._env |= variables
        relay = stdin = None
        if self._output:
            ranks = range(self._node * job.tasks, (self._node + 1) * job.tasks)
            relay = OutputRelay(folder, self._output, start.host, ranks, client)
            stdin = InputRelay(folder, client, is_first)
            self._env |= stdin.variables
        container.write_command_script(folder, job.cwd, self._env, command, self._scontrol)
        self._env = prepared
        self._finish_saving_kernels = self._finish_saving_kernels or self._start_saving_kernels()
        runner = RankRunner(job, self._gate, self._entry, self._inbox, relay, stdin)
        if self._memory_folder:  # No retry follows, and SIGKILL may come before any cleaning.
            runner.on_ending_signal = functools.partial(empty_memory_folder, self._memory_folder)
        runner.run(self._host_env, self._attached, on_success=self._save_kernels)
        if runner.has_left_shm_manager and not self._has_shm_manager:
            self._has_shm_manager = True
            self._stack.callback(end_shm_manager, folder)  # It runs in the container.
        self.stdin = stdin if is_first and not job.may_retry else None
        return runner

    def _start_services(self) -> None:
        """Set up what serves the ranks of all attempts."""
        job, folder = self._job, self._folder
        hook.install_sitecustomize_hook(folder, job.wants_stacks, job.look_seconds > 0)
        self._scontrol = self._offer_scontrol()
        if self._node == 0 and job.metrics_note:
            notes = _StoreNotes(folder, job.metrics_note, {**self._host_env, **job.env})
            self._stack.callback(notes.finish)
        if job.may_retry:
            self._is_pmi_unused()  # This begins to watch.
        if job.untracked_by:
            with processes.without_cpu_binding():
                start_daemon_thread(self._follow_scheduler)

    def _follow_scheduler(self) -> None:
        """Stop, continue and kill the ranks when the scheduler does so to the job."""
        from ezpz.node.pbs_sentinel import watch_job_suspend_and_end

        scheduler = self._job.untracked_by
        for number in watch_job_suspend_and_end(scheduler, self._host_env, self._attached.set):
            self._gate.report_job_state(number)

    def _finish_environment(self, start: messages.StartRanks) -> None:
        job, folder = self._job, self._folder
        if "=" not in self._command[0]:  # `env`, which sets these, would take it for a variable.
            self._env = {**job.non_shell_env, **self._env}
        self._env |= start.env
        self._env[processes.RUN_MARKER_VARIABLE] = folder.name
        self._env[NOTES_VARIABLE] = str(folder)
        self._env[FIRST_LAUNCH_VARIABLE] = job.launch_id or None
        self._env["EZPZ_LAUNCH_ID"] = job.env.get("TORCHELASTIC_RUN_ID")
        if job.shows_slurm:
            self._env["TORCHELASTIC_RUN_ID"] = None
        if job.fabric_needs:
            self._prepend("LD_LIBRARY_PATH", str(folder / "lib"))
        for name in reversed(job.fabric_preload):
            # By its name alone, a program's own RPATH would find the image's library first.
            is_bound = name in job.fabric_binds
            self._prepend("LD_PRELOAD", f"{FABRIC_FOLDER}/{name}" if is_bound else name)
        # It is unset for a CPU job, which may have been launched from a rank of a GPU job.
        self._env[hook.GPU_VARIABLE] = (self._gpus.vendor or "any") if self._gpus else None
        self._prepend("PYTHONPATH", str(hook.py_hook_folder(folder)))

    def _offer_scontrol(self) -> Path | None:
        """In a container of a Slurm batch job, start a proxy for scontrol and return its folder."""
        env = self._host_env
        is_batch_job = env.get("ENVIRONMENT") == "BATCH" and "SLURM_JOB_ID" in env
        if not (self._container and is_batch_job and shutil.which("scontrol")):
            return None
        from ezpz.node.scontrol_proxy import start_scontrol_proxy

        return start_scontrol_proxy(self._folder, env)

    def _start_saving_kernels(self) -> Callable[[], None]:
        """Save the compiled kernels periodically, and return the function for the last save."""
        if not (self._kernels and self._container):
            return lambda: None
        from ezpz.node.kernel_cache import KernelCacheSaver, kernel_cache_folder

        folder = kernel_cache_folder(self._container.scratch, self._container.cache_name)
        return KernelCacheSaver(self._kernels, folder).finish

    def _save_kernels(self) -> None:
        if self._finish_saving_kernels:
            self._finish_saving_kernels()
        self._finish_saving_kernels = None


class _StoreNotes:
    """Copies what the record needs from the ranks to the store, which the container may not see.

    That is where their metrics are, and which Hugging Face revisions they used.
    """

    def __init__(self, folder: Path, target: str, env: Mapping[str, str]) -> None:
        self._source, self._target, self._copied = folder / "metrics", Path(target), b""
        self._hf_cache = HfCacheWatcher(env, folder)
        start_daemon_thread(self._copy_periodically)

    def _copy(self) -> None:
        with contextlib.suppress(OSError):
            text = self._source.read_bytes()
            if text != self._copied:
                with atomic_write_private(self._target) as partial:
                    partial.write_bytes(text)
                self._copied = text

    def _copy_periodically(self) -> None:
        while True:
            time.sleep(2)
            self._copy()

    def finish(self) -> None:
        self._copy()
        with contextlib.suppress(OSError):
            if used := self._hf_cache.finish():
                import json

                with atomic_write_private(self._target.with_suffix(HF_REVISIONS_SUFFIX)) as partial:
                    partial.write_text(json.dumps(used))


def _group_cpus(cpus: Collection[int], kind: str) -> list[list[int]]:
    """Group CPUs by core, socket or NUMA domain. Where Linux does not tell, each is alone."""
    groups: dict[object, list[int]] = {}
    for cpu in cpus:
        file = next(Path(f"/sys/devices/system/cpu/cpu{cpu}").glob(_CPU_GROUP_FILES[kind]), None)
        groups.setdefault(file.read_text() if file else cpu, []).append(cpu)
    return list(groups.values())


def _threads_of_ranks(job: messages.PrepareJob, cpus: Sequence[Sequence[int]]) -> list[int]:
    """Return each rank's share of the node's cores, but no more than it is bound to."""
    with processes.without_cpu_binding():
        share = len(_group_cpus(processes.own_cpus(), "core")) // job.per_node
    limit = min(share, job.max_threads or share)
    cores = [len(_group_cpus(own, "core")) for own in cpus]
    if not cores:
        cores = [len(_group_cpus(processes.own_cpus(), "core"))] * job.tasks
    return [max(1, min(limit, count)) for count in cores]


def _assign_cpus(binding: CpuBinding, ranks: int) -> list[Sequence[int]]:
    """Return each rank's CPUs. The binding's entries are used in turn, and again if too few."""
    with processes.without_cpu_binding():
        allowed = processes.own_cpus()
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
        entries = _group_cpus(allowed, binding.kind)
    if not shutil.which("taskset"):
        raise EzpzError("The ranks are not bound: --cpu-bind needs taskset, from util-linux.")
    return [entries[rank % len(entries)] for rank in range(ranks)]


def _reserve_master_port(port: int, is_fixed: bool, stack: contextlib.ExitStack) -> socket.socket:
    """Listen on this port or a later free one. The caller closes the socket as the ranks start.

    Rank 0 may need minutes to open the port again, so a lock keeps other launches off it until
    `stack` ends.
    """
    locks = make_private_folder("/tmp") / "ports"
    locks.mkdir(exist_ok=True)
    for candidate in [port] if is_fixed else [*range(port, port + 100), 0]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            listener = attempt.enter_context(socket.create_server(("", candidate)))
            lock = locks / str(listener.getsockname()[1])
            attempt.enter_context(file_lock(lock, wait=False))
            attempt.callback(lock.unlink, missing_ok=True)
            stack.enter_context(attempt.pop_all())
            return listener
    raise EzpzError(
        f"MASTER_PORT={port} is in use on this node; unset it, and ezpz finds a free one"
    )


def _first_reachable(addresses: Sequence[str], port: int) -> str | None:
    for address in addresses:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection((address, port), timeout=5).close()
            return address
    return None


def _has_loopback_name() -> bool:
    """Debian lists a machine's own name as 127.0.1.1, which gloo would then give to its peers."""
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return True
