"""Gets a plan's image to its nodes, in the form that the engine needs."""

import dataclasses
import socket
import time
from collections.abc import Callable, Mapping

from ezpz.engines import find_unsquashfs
from ezpz.images.sif import unpack_argv
from ezpz.images.store import Image, Store
from ezpz.launch.planning.container import Container
from ezpz.node.container import has_image, load_image
from ezpz.yeet.broadcast import Fleet, ask, broadcast
from ezpz.yeet.requests import image_request


def stage(container: Container, fleet: Fleet, say: Callable[[str], None]) -> Mapping[str, str]:
    """Return the hosts that failed, each with its reason."""
    started, image = time.monotonic(), container.image
    if not container.engine.has_store:
        copies, failed = _broadcast(container, fleet)
        how = f"copied to {copies} of {len(fleet.hosts)} nodes" if copies else "already staged"
    else:
        copies, failed = _load(container, fleet, say)
        how = f"{'loaded into' if copies else 'already in'} {container.engine.name}"
    if not failed:
        say(f"{image.name}: {how} ({time.monotonic() - started:.1f} s), {container.name}")
    return failed


def _broadcast(container: Container, fleet: Fleet) -> tuple[int, dict[str, str]]:
    image = container.image
    assert isinstance(image, Image)
    tally = broadcast(
        *image_request(image.path, image.sha256, Store().cache, container.stage_dir), fleet
    )
    return sum(not answer.get("warm") for answer in tally.done.values()), tally.failed


def _load(
    container: Container, fleet: Fleet, say: Callable[[str], None]
) -> tuple[int, dict[str, str]]:
    engine, image, name = container.engine, container.image, container.name
    if engine.store_is_shared:
        fleet = dataclasses.replace(fleet, hosts=[socket.gethostname()])
    quiet = dataclasses.replace(fleet, show=lambda _: None)
    tally = ask(quiet, has_image, engine.name, engine.program, name)
    failed = tally.failed
    if not (
        hosts := [host for host in fleet.hosts if tally.done.get(host, {}).get("answer") is False]
    ):
        return 0, failed
    fleet, unpack = dataclasses.replace(fleet, hosts=hosts), None
    if isinstance(image, Image):
        there = str(image.path) if fleet.is_only_here else str(container.staged_path)
        unpack = unpack_argv(find_unsquashfs(), image.path, "root", there)
        failed |= {} if fleet.is_only_here else _broadcast(container, fleet)[1]
    say(f"{'Converting' if unpack else 'Pulling'} {image.name} for {engine.name}, once.")
    quiet = dataclasses.replace(quiet, hosts=[host for host in hosts if host not in failed])
    if quiet.hosts:
        failed |= ask(
            quiet, load_image, engine.name, engine.program, name, unpack, container.stage_dir
        ).failed
    return len(hosts), failed
