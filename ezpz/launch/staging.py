"""Copies a launch's image, and the kernels that earlier jobs compiled in it, to the nodes."""

import collections
import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.hosts import abbreviate_hosts, summarize_host_errors
from ezpz.control.gathering import HostResults
from ezpz.control.messages import BroadcastReceived, CallResult
from ezpz.control.server import AgentGroup
from ezpz.engines import find_unsquashfs
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import NodesFailed, require_replies
from ezpz.launch.plan import LaunchPlan
from ezpz.node import kernel_cache
from ezpz.node.container import engine_has_image, load_image_into_engine
from ezpz.node.kernel_cache import kernel_cache_status, unpack_kernel_archive
from ezpz.sif import unsquashfs_command
from ezpz.store import SifImage, Store
from ezpz.yeet.destination import CopyDestination, CopyTask

_KERNELS_FAILED = "cannot send the compiled kernels (--no-kernel-cache does without) to "


def try_staging_locally(plan: LaunchPlan, log: LaunchLog) -> bool:
    """Copy or load the image from this process if that serves all nodes. Return whether it does."""
    assert plan.container
    local_host = plan.allocation.local_host
    if plan.layout.hosts != (local_host,) and not plan.container.engine.store_is_shared:
        return False
    NodeStager(plan, log).stage_image([local_host or socket.gethostname()])
    return True


class NodeStager:
    """Copies a launch's image and Triton and Inductor caches to its nodes, or only to this one."""

    def __init__(self, plan: LaunchPlan, log: LaunchLog, agents: AgentGroup | None = None) -> None:
        assert plan.container
        self._container, self._say, self._agents = plan.container, log.say, agents
        self._launcher = plan.launcher.name
        self._image_failed = f"cannot stage {plan.container.image.name} on "

    def _require_success(self, results: HostResults, hosts: Sequence[str], prefix: str) -> None:
        if self._agents:
            require_replies(self._launcher, self._agents.gathering, results, hosts, prefix)
        elif results.failures:
            raise NodesFailed(f"{prefix}{hosts[0]}: {results.failed[hosts[0]]}", hosts)

    def stage_image(self, hosts: Sequence[str], spares: int = 0) -> None:
        """Put the container image on these hosts, as a file or in Docker's or Podman's store."""
        started, image, engine = time.monotonic(), self._container.image, self._container.engine
        if engine.has_store:
            was_needed = self._load_into_engine(hosts, spares)
            how = f"{'loaded into' if was_needed else 'already in'} {engine.name}"
        else:
            copies = self._copy_image(hosts, spares)
            was_needed = bool(copies)
            how = f"copied to {len(copies)} of {len(hosts)} nodes" if copies else "already staged"
            if reused := sum(copy.reused for copy in copies):
                share = reused / sum(copy.reused + copy.size for copy in copies)
                how += f", which had {share:.0%} of it in other images"
        seconds = time.monotonic() - started
        self._say(f"{image.name}: {how} ({seconds:.1f} s)", "I" if was_needed else "D")

    def _copy_image(self, hosts: Sequence[str], spares: int) -> list[BroadcastReceived]:
        """Return the receipts of the hosts that lacked the file."""
        image, stage_dir, agents = self._container.image, self._container.stage_dir, self._agents
        assert isinstance(image, SifImage)
        here = CopyTask("image", str(self._container.staged_path), image.size, image.sha256)
        if not agents and CopyDestination(here).is_up_to_date():
            return []  # This spares a short launch the import of the broadcast.
        from ezpz.yeet.broadcast import broadcast_progress, broadcast_via_agents, copy_to_this_node
        from ezpz.yeet.sources import prepare_image_copy

        source, task = prepare_image_copy(image.path, image.sha256, Store().cache, stage_dir)
        with broadcast_progress(image.size, len(hosts)) as show:
            if agents:
                sent = broadcast_via_agents(agents, hosts, source, task, self._say, show, spares)
            else:
                sent = copy_to_this_node(source, task, hosts[0], show)
        self._require_success(sent, hosts, self._image_failed)
        return [receipt for receipt in sent.final_reports.values() if not receipt.was_warm]

    def _load_into_engine(self, hosts: Sequence[str], spares: int) -> bool:
        """Return whether the engine on any host lacked the image."""
        container, prefix = self._container, self._image_failed
        engine, image = container.engine, container.image
        which = (engine.name, engine.program, container.name)
        answers = self._call(hosts, prefix, engine_has_image, *which)
        lacking = [host for host, has_image in answers.items() if not has_image]
        if not lacking:
            return False
        unpack = staged = None
        if isinstance(image, SifImage):
            if self._agents:
                self._copy_image(lacking, spares)
                staged = container.staged_path
            unpack = unsquashfs_command(find_unsquashfs(), image.path, "root", staged)
        self._say(f"{'Converting' if unpack else 'Pulling'} {image.name} for {engine.name}, once.")
        source = (unpack, staged, container.stage_dir)
        self._call(lacking, prefix, load_image_into_engine, *which, *source)
        return True

    def _call(
        self, hosts: Sequence[str], prefix: str, function: Callable[..., object], *arguments: object
    ) -> dict[str, Any]:
        results = HostResults()
        if self._agents:
            self._agents.call(hosts, results, function, *arguments)
        else:
            results.done[hosts[0]] = CallResult(function(*arguments))
        self._require_success(results, hosts, prefix)
        return results.return_values_of(hosts)

    def send_compiled_kernels(self, wanted_by: Sequence[str], scratch: Path) -> None:
        """Send an earlier job's Triton and Inductor caches for this image to hosts without them.

        A job can do without them, but not with a node that fails while they are sent.
        """
        container, agents, sizes = self._container, self._agents, []
        assert agents
        stem = container.kernel_archive_prefix(Store())
        for file in stem.parent.glob(f"{stem.name}*"):
            with contextlib.suppress(OSError, ValueError):  # Another job may be writing it.
                if file.suffix != kernel_cache.TOO_LARGE_SUFFIX:
                    sizes.append(file.stat().st_size)
                    continue
                self._say(
                    f"This image's compiled kernels took {int(file.read_text()) / 1e6:,.0f} MB, "
                    "too much to keep; raise EZPZ_KERNEL_CACHE_MB, or use --no-kernel-cache."
                )
        if not sizes:
            return
        query = (container.stage_dir, container.as_agent_message().cache_name, max(sizes))
        caches = self._call(wanted_by, _KERNELS_FAILED, kernel_cache_status, *query)
        hosts_by_cache = collections.defaultdict(list)
        for host, cache in caches.items():
            hosts_by_cache[tuple(cache)].append(host)
        for (key, folder, their_version, has_room), hosts in hosts_by_cache.items():
            archive, copy = Path(f"{stem}{key}.tar"), scratch / f"{scratch.name}.tar"
            try:
                version = kernel_cache.kernel_archive_size_mtime(archive)
                if version == their_version or archive.stat().st_uid != os.getuid():
                    continue
                if not has_room:
                    where = abbreviate_hosts(hosts)
                    self._say(f"{where}: there is no room for the compiled kernels in {folder}.")
                    continue
                shutil.copyfile(archive, copy)  # Another job may replace the archive at any time.
            except FileNotFoundError:
                continue
            except OSError as error:
                cause = f"The compiled kernels cannot be sent ({error})"
                self._say(f"{cause}, so they are compiled again.")
                continue
            from ezpz.yeet.broadcast import broadcast_via_agents
            from ezpz.yeet.sources import FileSource

            source = FileSource(copy)
            task = CopyTask("file", f"{folder}/{copy.name}", source.size, source.identity)
            sent = broadcast_via_agents(agents, hosts, source, task, self._say, lambda _: None)
            self._require_success(sent, hosts, _KERNELS_FAILED)
            whys = self._call(hosts, _KERNELS_FAILED, unpack_kernel_archive, task.target, version)
            copy.unlink()
            if errors := {host: why for host, why in whys.items() if why}:
                where = summarize_host_errors(hosts, errors)
                self._say(f"The kernels in {archive} are compiled again on {where}")
            else:
                nodes = f"{len(hosts)} of {len(caches)} nodes"
                self._say(f"Compiled kernels: {source.size / 1e6:,.1f} MB copied to {nodes}.")
