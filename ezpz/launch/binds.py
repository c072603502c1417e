"""Finds the data that a job is likely to read or write, so that its container sees that too."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote

from ezpz.cluster.allocation import site_storage_paths
from ezpz.common.arguments import paths_in_argument
from ezpz.engines import find_unsquashfs
from ezpz.engines.base import Bind
from ezpz.launch.plan import IMAGE_SYSTEM_FOLDERS
from ezpz.launch.request import EngineImage, LaunchContext, LaunchRequest
from ezpz.node import binds as path_variables
from ezpz.node.binds import BindFinder
from ezpz.node.container_env import CA_BUNDLE_VARIABLES
from ezpz.store import ImagePaths, SifImage

# MERGED ezpz.launch.planning.visibility
# Completes a launch's binds: the project's, the targets of links, and the data that was found.

_MOST_BINDS = 64


def _sight(
    binds: Sequence[Bind],
    image: SifImage | EngineImage,
    here: LaunchContext,
    is_guest: bool = False,
) -> BindFinder:
    roots = ["/tmp", "/var/tmp"]
    if not is_guest:
        roots += [here.env.get("HOME", "/"), *site_storage_paths(here.allocation, here.env)]
    roots += [here.checkout[0]] if here.checkout else []
    roots = [root for root in roots if root not in IMAGE_SYSTEM_FOLDERS]
    roots += [bind.seen_at(here.cwd) for bind in binds]
    paths = ImagePaths(image if isinstance(image, SifImage) else None, find_unsquashfs)
    return BindFinder(roots, lambda path: path in IMAGE_SYSTEM_FOLDERS or paths.has(path))


def resolve_symlinked_binds(
    request: LaunchRequest, image: SifImage | EngineImage, here: LaunchContext
) -> list[str]:
    """A link that the container sees already cannot be mounted on, so bind where it leads."""
    binds = []
    for bind in Bind.parse_all(request.binds):
        source = Path(os.path.normpath(Path(here.cwd, bind.source)))
        if not bind.inside or Path(bind.inside) == source:
            target = _sight([Bind(here.cwd)], image, here).first_unbound_path(source)
            if target and target != source and not {",", ":"} & set(str(target)):
                bind = Bind(str(target), "", bind.options)
        binds.append(str(bind))
    return binds


def find_automatic_binds(
    request: LaunchRequest, image: SifImage | EngineImage, here: LaunchContext, project: Path | None
) -> list[str]:
    sight = _sight(binds := Bind.parse_all(request.binds), image, here)
    env = {**here.env, **request.exports}
    # A program of the host's would run in place of the image's, but a script is data.
    words = request.command[0 if request.command[0].endswith((".sh", ".py")) else 1 :]
    add_data_binds(sight, Path(here.cwd), project, words, env, list(request.exports))
    guarded = [Path(here.cwd, bind.source).resolve() for bind in binds if "ro" in bind.options]
    found = (path for path in sight.added if not any(map(Path(path).is_relative_to, guarded)))
    return list(found)[:_MOST_BINDS]


def missing_bind_hint(
    failure: str, request: LaunchRequest, image: SifImage | EngineImage, here: LaunchContext
) -> str:
    """Return how to end the last line, if the job died of a path that only the host has."""
    binds = [*Bind.parse_all(request.binds), *map(Bind, [here.cwd, *here.found_binds])]
    binds += [Bind(str(Path(request.untrusted_home).parent))] if request.untrusted_home else []
    sight = _sight(binds, image, here, is_guest=bool(request.untrusted_home))
    if path := unbound_path_in_error(failure, sight, Path(here.cwd)):
        return f"; the container does not see {path}, so add --bind {quote(path)}"
    return ""


# MERGED ezpz.launch.planning.data
# Finds the data that a job is likely to read or write, so that its container sees that too.

_MARKS_OF_ENVIRONMENTS = frozenset({"pyvenv.cfg", "conda-meta"})
_PARTS_OF_SOFTWARE = frozenset({"bin", "lib", "lib64", "libexec", "include", "modulefiles"})
_SKIPPED = frozenset({".git", "__pycache__", "node_modules"})
_EVERYONES = ("/", "/tmp", "/var/tmp")
# On Lustre each folder and each link costs a round trip.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_IN_FOLDER = 200, 20_000, 2000
_MOST_LINKS, _MOST_WORDS = 200, 200


def add_data_binds(
    sight: BindFinder,
    cwd: Path,
    project: Path | None,
    arguments: Sequence[str],
    env: Mapping[str, str],
    chosen_variables: Sequence[str],
) -> None:
    """`chosen_variables` are those that the user set for this job."""
    sight.show(cwd)
    named = [path for word in arguments[:_MOST_WORDS] for path in paths_in_argument(word, cwd)]
    for name, value in env.items():
        if (
            name in chosen_variables or path_variables.DATA_VARIABLES.fullmatch(name)
        ) and value.startswith("/"):
            named += paths_in_argument(value, cwd)
    for path in dict.fromkeys(named):
        sight.show(path, may_be_new=True)
        # A model's folder in Hugging Face's cache holds only links.
        for link in _links_in(path, levels=2 if "snapshots" in path.parts else 1):
            sight.show(link)
    cache = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache"))
    for folder in dict.fromkeys(filter(None, [project, cwd, cache])):
        sight.show(folder)
        for link in _links_in(folder, levels=2):
            sight.show(link)
    # Unseen, such a variable would be dropped, and the program would take its default instead.
    for path in _paths_in_other_variables(env):
        if sight.first_unbound_path(path) and not _is_sites_software(path):
            sight.show(path)


def _paths_in_other_variables(env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the paths outside the system's folders in variables that ezpz has no rule for."""
    known = (path_variables.SOFTWARE_VARIABLES, CA_BUNDLE_VARIABLES)
    for name, value in sorted(env.items()):
        if path_variables.is_user_path_variable(name) or any(
            kind.fullmatch(name) for kind in known
        ):
            continue
        if value.startswith("/"):
            paths = paths_in_argument(value, Path("/"))
            yield from (path for path in paths if not path_variables.SYSTEM_PATH.match(str(path)))


def _is_sites_software(path: Path) -> bool:
    """Whether it is an installation or a part of one, which the user cannot change."""
    if os.access(path, os.W_OK):
        return False
    is_whole = any(os.path.isdir(path / part) for part in _PARTS_OF_SOFTWARE)  # noqa: PTH112 (never raises)
    return is_whole or not _PARTS_OF_SOFTWARE.isdisjoint(path.parts)


def _links_in(top: Path, levels: int) -> Iterator[Path]:
    if str(top) in _EVERYONES:
        return
    waiting, entries_left, links_left = [(str(top), 1)], _MOST_ENTRIES, _MOST_LINKS
    for folder, level in itertools.islice(waiting, _MOST_FOLDERS):
        most = entries_left if level == 1 else min(_MOST_IN_FOLDER, entries_left)
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, most))
        except OSError:
            continue
        entries_left -= len(entries)
        if any(entry.name in _MARKS_OF_ENVIRONMENTS for entry in entries):
            continue
        links = sorted(entry.path for entry in entries if entry.is_symlink())[:links_left]
        links_left -= len(links)
        yield from (Path(link) for link in links if not os.path.lexists(f"{link}/pyvenv.cfg"))
        if level < levels:
            below = (
                e for e in entries if e.is_dir(follow_symlinks=False) and e.name not in _SKIPPED
            )
            waiting += sorted((entry.path, level + 1) for entry in below)


def unbound_path_in_error(failure: str, sight: BindFinder, cwd: Path) -> str | None:
    """Return what to bind, if the error names a path that only the host has."""
    quoted = re.findall(r"'([^']+)'|\"([^\"]+)\"|(?<![\w.:/])([\w.~-]*/[^\s'\":,;()]+)", failure)
    for text in (text for groups in quoted for text in groups if text):
        if text.startswith("/") or os.path.lexists(cwd / text.partition("/")[0]):
            sight.show(cwd / text.rstrip("."), may_be_new="Read-only" in failure)
    return next(iter(sight.added), None)
