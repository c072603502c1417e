"""Gets the kernels that an earlier job of this image compiled to the nodes that lack them."""

import collections
import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ezpz.cluster.hostlist import brief
from ezpz.cluster.startup import fold_errors
from ezpz.control.crew import Crew, Tally
from ezpz.images.store import Store
from ezpz.launch.planning.plan import Plan
from ezpz.launch.running.start import require_all
from ezpz.node.kernels import TOO_LARGE, describe, unpack, version_of
from ezpz.yeet.broadcast import broadcast_with_agents
from ezpz.yeet.destination import CopyTask
from ezpz.yeet.sources import FileSource

Say = Callable[[str], None]

_DOING = "cannot send the compiled kernels (--no-kernel-cache does without) to "


def bring(plan: Plan, crew: Crew, work: Path, say: Say) -> None:
    """A job can do without them, but not with a node that fails while they are sent."""
    container, sizes = plan.container, []
    assert container
    stem = container.kernel_stem(Store())
    for file in stem.parent.glob(f"{stem.name}*"):
        with contextlib.suppress(OSError, ValueError):  # Another job may be writing it.
            if file.suffix != TOO_LARGE:
                sizes.append(file.stat().st_size)
                continue
            say(
                f"This image's compiled kernels took {int(file.read_text()) / 1e6:,.0f} MB, too "
                "much to keep; raise EZPZ_KERNEL_CACHE_MB, or use --no-kernel-cache."
            )
    if not sizes:
        return
    tally, groups = Tally(), collections.defaultdict(list)
    place = (container.stage_dir, container.order().cache_name)
    crew.call(crew.hosts, tally, describe, *place, max(sizes))
    require_all(crew, plan, tally, crew.hosts, _DOING)
    for host, description in tally.values_of(crew.hosts).items():
        groups[tuple(description)].append(host)
    for (key, folder, held, has_room), hosts in groups.items():
        pack, copy = Path(f"{stem}{key}.tar"), work / f"{work.name}.tar"
        try:
            if (version := version_of(pack)) == held or pack.stat().st_uid != os.getuid():
                continue
            if not has_room:
                say(f"{brief(hosts)}: there is no room for the compiled kernels in {folder}.")
                continue
            shutil.copyfile(pack, copy)  # Another job may replace the pack at any time.
        except FileNotFoundError:
            continue
        except OSError as error:
            say(f"The compiled kernels cannot be sent ({error}), so they are compiled again.")
            continue
        source, unpacked = FileSource(copy), Tally()
        task = CopyTask("file", f"{folder}/{copy.name}", source.size, source.identity)
        delivery = broadcast_with_agents(crew, hosts, source, task, say, show=lambda _: None)
        require_all(crew, plan, delivery, hosts, _DOING)
        crew.call(hosts, unpacked, unpack, task.target, version)
        require_all(crew, plan, unpacked, hosts, _DOING)
        copy.unlink()
        if errors := {host: why for host, why in unpacked.values_of(hosts).items() if why}:
            say(f"The kernels in {pack} are compiled again on {fold_errors(hosts, errors)}")
        else:
            nodes = f"{len(hosts)} of {len(crew.hosts)} nodes"
            say(f"Compiled kernels: {source.size / 1e6:,.1f} MB copied to {nodes}.")
