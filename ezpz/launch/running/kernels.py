"""Gets the kernels that an earlier job of this image compiled to the nodes that lack them."""

import collections
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from ezpz.cluster.startup import fold_errors
from ezpz.control.crew import Crew, Tally
from ezpz.images.store import Store
from ezpz.launch.planning.container import ContainerPlan
from ezpz.node.kernels import TOO_LARGE, describe, unpack, version_of
from ezpz.yeet.broadcast import broadcast_with
from ezpz.yeet.destination import Task
from ezpz.yeet.sources import FileSource

Say = Callable[[str], None]


def bring(container: ContainerPlan, crew: Crew, work: Path, say: Say) -> None:
    """A job can do without them, so a failure is only mentioned."""
    stem = container.kernel_stem(Store())
    for note in stem.parent.glob(f"{stem.name}*{TOO_LARGE}"):
        say(
            f"This image's compiled kernels took {int(note.read_text() or 0) / 1e6:,.0f} MB, too "
            "much to keep; raise EZPZ_KERNEL_CACHE_MB, or use --no-kernel-cache."
        )
    if not any(stem.parent.glob(f"{stem.name}*.tar")):
        return
    tally, groups = Tally(), collections.defaultdict(list)
    crew.call(crew.hosts, tally, describe, container.stage_dir, container.order().cache_name)
    for host, description in tally.values_of(crew.hosts).items():
        groups[tuple(description)].append(host)
    for (key, folder, held), hosts in groups.items():
        pack, copy = Path(f"{stem}{key}.tar"), work / f"{work.name}.tar"
        try:
            if (version := version_of(pack)) == held or pack.stat().st_uid != os.getuid():
                continue
            shutil.copyfile(pack, copy)  # Another job may replace the pack at any time.
        except FileNotFoundError:
            continue
        except OSError as error:
            say(f"The compiled kernels cannot be sent ({error}), so they are compiled again.")
            continue
        _send(copy, version, f"{folder}/{copy.name}", hosts, crew, say)
        copy.unlink()


def _send(
    pack: Path, version: str, target: str, hosts: Sequence[str], crew: Crew, say: Say
) -> None:
    source, unpacked = FileSource(pack), Tally()
    task = Task("file", target, source.size, source.identity)
    delivery = broadcast_with(crew, hosts, source, task, say, show=lambda _: None)
    crew.call(list(delivery.done), unpacked, unpack, target, version)
    if unpacked.done:
        nodes = f"{len(unpacked.done)} of {len(crew.hosts)} nodes"
        say(f"Compiled kernels: {source.size / 1e6:,.1f} MB copied to {nodes}.")
    if failed := delivery.failed | unpacked.failed:
        say(f"Kernels are compiled again on {fold_errors(hosts, failed)}")
