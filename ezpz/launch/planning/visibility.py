"""Completes a launch's binds: the project's, the targets of links, and the data that was found."""

import os
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from ezpz.engines import find_unsquashfs
from ezpz.engines.base import Bind
from ezpz.images.paths import ImagePaths
from ezpz.images.store import Image
from ezpz.launch.planning.container import IMAGES_OWN
from ezpz.launch.planning.data import show_data, unseen_in
from ezpz.launch.planning.references import EngineImage
from ezpz.launch.planning.request import Request, Surroundings
from ezpz.launch.planning.storage import site_paths
from ezpz.node.sight import Sight

_MOST_BINDS = 64


def _sight(
    binds: Sequence[Bind], image: Image | EngineImage, here: Surroundings, is_guest: bool = False
) -> Sight:
    roots = ["/tmp", "/var/tmp"]
    if not is_guest:
        roots += [here.env.get("HOME", "/"), *site_paths(here.allocation, here.env)]
    roots += [here.checkout[0]] if here.checkout else []
    roots = [root for root in roots if root not in IMAGES_OWN]
    roots += [bind.seen_at(here.cwd) for bind in binds]
    paths = ImagePaths(image if isinstance(image, Image) else None, find_unsquashfs)
    return Sight(roots, lambda path: path in IMAGES_OWN or paths.has(path))


def follow_links(request: Request, image: Image | EngineImage, here: Surroundings) -> list[str]:
    """A link that the container sees already cannot be mounted on, so bind where it leads."""
    binds = []
    for bind in Bind.parse_all(request.binds):
        source = Path(os.path.normpath(Path(here.cwd, bind.source)))
        if not bind.inside or Path(bind.inside) == source:
            target = _sight([Bind(here.cwd)], image, here).leaves_at(source)
            if target and target != source and not {",", ":"} & set(str(target)):
                bind = Bind(str(target), "", bind.options)
        binds.append(str(bind))
    return binds


def find_binds(
    request: Request, image: Image | EngineImage, here: Surroundings, project: Path | None
) -> list[str]:
    sight = _sight(binds := Bind.parse_all(request.binds), image, here)
    env = {**here.env, **request.exports}
    # A program of the host's would run in place of the image's, but a script is data.
    words = request.command[0 if request.command[0].endswith((".sh", ".py")) else 1 :]
    show_data(sight, Path(here.cwd), project, words, env, list(request.exports))
    guarded = [Path(here.cwd, bind.source).resolve() for bind in binds if "ro" in bind.options]
    found = (path for path in sight.added if not any(map(Path(path).is_relative_to, guarded)))
    return list(found)[:_MOST_BINDS]


def bind_advice(
    failure: str, request: Request, image: Image | EngineImage, here: Surroundings
) -> str:
    """Return how to end the last line, if the job died of a path that only the host has."""
    binds = [*Bind.parse_all(request.binds), *map(Bind, [here.cwd, *here.found_binds])]
    binds += [Bind(str(Path(request.guest_home).parent))] if request.guest_home else []
    sight = _sight(binds, image, here, is_guest=bool(request.guest_home))
    if path := unseen_in(failure, sight, Path(here.cwd)):
        return f"; the container does not see {path}, so add --bind {quote(path)}"
    return ""
