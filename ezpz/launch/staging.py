"""Gets the kernels that an earlier job of this image compiled to the nodes that lack them."""

import collections
import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ezpz.cluster.hosts import abbreviate_hosts, summarize_host_errors
from ezpz.control.gathering import HostResults
from ezpz.control.messages import BroadcastReceived, CallResult
from ezpz.control.server import AgentGroup
from ezpz.engines import find_unsquashfs
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import NodesFailed, require_all
from ezpz.launch.plan import LaunchPlan
from ezpz.node.container import engine_has_image, load_image_into_engine
from ezpz.node.kernel_cache import (
    TOO_LARGE_SUFFIX,
    describe_kernel_cache,
    kernel_archive_version,
    unpack_kernel_archive,
)
from ezpz.sif import unsquashfs_command
from ezpz.store import SifImage, Store
from ezpz.yeet.broadcast import broadcast_progress, broadcast_with_agents, copy_to_this_node
from ezpz.yeet.destination import CopyTask
from ezpz.yeet.sources import FileSource, prepare_image_copy

# MERGED ezpz.launch.running.staging
# Gets a plan's image to its nodes, in the form that the engine needs.


def try_staging_locally(plan: LaunchPlan, voice: LaunchLog) -> bool:
    """Return whether that serves all nodes: this is the only one, or they share the store."""
    assert plan.container
    is_only_local_host = list(plan.layout.hosts) == [plan.allocation.local_host]
    if is_enough := is_only_local_host or plan.container.engine.store_is_shared:
        _Staging(plan, None, voice).run([plan.allocation.local_host or socket.gethostname()])
    return is_enough


def stage_image_on_nodes(plan: LaunchPlan, crew: AgentGroup, voice: LaunchLog, spares: int) -> None:
    _Staging(plan, crew, voice, spares).run(crew.hosts)


class _Staging:
    """Through a crew's agents, or with none in this process."""

    def __init__(
        self, plan: LaunchPlan, crew: AgentGroup | None, voice: LaunchLog, spares: int = 0
    ) -> None:
        assert plan.container
        self._spares = spares
        self._plan, self._container, self._crew = plan, plan.container, crew
        self._say = voice.say

    def run(self, hosts: Sequence[str]) -> None:
        started, container = time.monotonic(), self._container
        copies = [] if container.engine.has_store else self._copy(hosts)
        was_needed = bool(copies or (container.engine.has_store and self._load(hosts)))
        if container.engine.has_store:
            how = f"{'loaded into' if was_needed else 'already in'} {container.engine.name}"
        elif copies:
            how = f"copied to {len(copies)} of {len(hosts)} nodes"
            if reused := sum(copy.reused for copy in copies):
                share = reused / sum(copy.reused + copy.size for copy in copies)
                how += f", which had {share:.0%} of it in other images"
        else:
            how = "already staged"
        seconds = time.monotonic() - started
        self._say(f"{container.image.name}: {how} ({seconds:.1f} s)", "I" if was_needed else "D")

    def _copy(self, hosts: Sequence[str]) -> list[BroadcastReceived]:
        """Return the receipts of the hosts that lacked the file."""
        image, stage_dir = self._container.image, self._container.stage_dir
        assert isinstance(image, SifImage)
        source, task = prepare_image_copy(image.path, image.sha256, Store().cache, stage_dir)
        with broadcast_progress(image.size, len(hosts)) as show:
            if self._crew:
                delivery = broadcast_with_agents(
                    self._crew, hosts, source, task, self._say, show, self._spares
                )
            else:
                delivery = copy_to_this_node(source, task, hosts[0], show)
        self._require_all(delivery, hosts)
        return [receipt for receipt in delivery.receipts.values() if not receipt.was_warm]

    def _load(self, hosts: Sequence[str]) -> int:
        """Return how many hosts' engines lacked the image."""
        container = self._container
        engine, image = container.engine, container.image
        which = (engine.name, engine.program, container.name)
        answers = self._call(hosts, engine_has_image, *which).values_of(hosts)
        if not (lacking := [host for host, is_there in answers.items() if not is_there]):
            return 0
        unpack = staged = None
        if isinstance(image, SifImage):
            if self._crew:
                self._copy(lacking)
                staged = container.staged_path
            unpack = unsquashfs_command(find_unsquashfs(), image.path, "root", staged)
        self._say(f"{'Converting' if unpack else 'Pulling'} {image.name} for {engine.name}, once.")
        self._call(lacking, load_image_into_engine, *which, unpack, staged, container.stage_dir)
        return len(lacking)

    def _call(
        self, hosts: Sequence[str], function: Callable[..., object], *words: object
    ) -> HostResults:
        tally = HostResults()
        if self._crew:
            self._crew.call(hosts, tally, function, *words)
        else:
            tally.done[hosts[0]] = CallResult(function(*words))
        self._require_all(tally, hosts)
        return tally

    def _require_all(self, tally: HostResults, hosts: Sequence[str]) -> None:
        doing = f"cannot stage {self._container.image.name} on "
        if self._crew:
            require_all(self._crew, self._plan, tally, hosts, doing)
        elif tally.failures:
            raise NodesFailed(f"{doing}{hosts[0]}: {tally.failed[hosts[0]]}", hosts)


# MERGED ezpz.launch.running.kernels
# Gets the kernels that an earlier job of this image compiled to the nodes that lack them.

Say = Callable[[str], None]

_DOING = "cannot send the compiled kernels (--no-kernel-cache does without) to "


def send_compiled_kernels(plan: LaunchPlan, crew: AgentGroup, work: Path, say: Say) -> None:
    """A job can do without them, but not with a node that fails while they are sent."""
    container, sizes = plan.container, []
    assert container
    stem = container.kernel_stem(Store())
    for file in stem.parent.glob(f"{stem.name}*"):
        with contextlib.suppress(OSError, ValueError):  # Another job may be writing it.
            if file.suffix != TOO_LARGE_SUFFIX:
                sizes.append(file.stat().st_size)
                continue
            say(
                f"This image's compiled kernels took {int(file.read_text()) / 1e6:,.0f} MB, too "
                "much to keep; raise EZPZ_KERNEL_CACHE_MB, or use --no-kernel-cache."
            )
    if not sizes:
        return
    tally, groups = HostResults(), collections.defaultdict(list)
    place = (container.stage_dir, container.order().cache_name)
    crew.call(crew.hosts, tally, describe_kernel_cache, *place, max(sizes))
    require_all(crew, plan, tally, crew.hosts, _DOING)
    for host, description in tally.values_of(crew.hosts).items():
        groups[tuple(description)].append(host)
    for (key, folder, held, has_room), hosts in groups.items():
        pack, copy = Path(f"{stem}{key}.tar"), work / f"{work.name}.tar"
        try:
            if (
                version := kernel_archive_version(pack)
            ) == held or pack.stat().st_uid != os.getuid():
                continue
            if not has_room:
                say(
                    f"{abbreviate_hosts(hosts)}: there is no room for the compiled kernels in {folder}."
                )
                continue
            shutil.copyfile(pack, copy)  # Another job may replace the pack at any time.
        except FileNotFoundError:
            continue
        except OSError as error:
            say(f"The compiled kernels cannot be sent ({error}), so they are compiled again.")
            continue
        source, unpacked = FileSource(copy), HostResults()
        task = CopyTask("file", f"{folder}/{copy.name}", source.size, source.identity)
        delivery = broadcast_with_agents(crew, hosts, source, task, say, show=lambda _: None)
        require_all(crew, plan, delivery, hosts, _DOING)
        crew.call(hosts, unpacked, unpack_kernel_archive, task.target, version)
        require_all(crew, plan, unpacked, hosts, _DOING)
        copy.unlink()
        if errors := {host: why for host, why in unpacked.values_of(hosts).items() if why}:
            say(
                f"The kernels in {pack} are compiled again on {summarize_host_errors(hosts, errors)}"
            )
        else:
            nodes = f"{len(hosts)} of {len(crew.hosts)} nodes"
            say(f"Compiled kernels: {source.size / 1e6:,.1f} MB copied to {nodes}.")
