"""Finds the data that a job is likely to read or write, so that its container sees that too."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from shlex import quote

from ezpz.cluster.allocation import site_storage_paths
from ezpz.common.arguments import paths_in_argument
from ezpz.engines import find_unsquashfs
from ezpz.engines.base import Bind
from ezpz.launch.plan import IMAGE_SYSTEM_FOLDERS
from ezpz.launch.request import AnyImage, LaunchContext, LaunchRequest
from ezpz.node import binds as node_binds
from ezpz.node.binds import SOFTWARE_VARIABLES, BindFinder
from ezpz.node.container_env import CA_BUNDLE_VARIABLES
from ezpz.store import PathsInImage, SifImage

_PYTHON_ENV_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
_SOFTWARE_FOLDERS = frozenset({"bin", "lib", "lib64", "libexec", "include", "modulefiles"})
_SKIPPED_FOLDERS = frozenset({".git", "__pycache__", "node_modules"})
# On Lustre each folder and each link costs a round trip.
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_IN_FOLDER = 200, 20_000, 2000
_MAX_LINKS, _MAX_ARGUMENTS, _MAX_BINDS = 200, 200, 64


def resolve_symlinked_binds(
    request: LaunchRequest, image: AnyImage, context: LaunchContext
) -> list[str]:
    """Return the user's binds with symlinks replaced by their targets, where a mount needs that."""
    binds = []
    for bind in Bind.parse_all(request.binds):
        source = Path(os.path.normpath(Path(context.cwd, bind.source)))
        if not bind.inside or Path(bind.inside) == source:
            # A link that the container sees already cannot be mounted on.
            target = _bind_finder([Bind(context.cwd)], image, context).first_unbound_path(source)
            if target and target != source and not {",", ":"} & set(str(target)):
                bind = Bind(str(target), "", bind.options)
        binds.append(str(bind))
    return binds


def find_automatic_binds(
    request: LaunchRequest, image: AnyImage, context: LaunchContext, project: Path | None
) -> list[str]:
    """Return the host paths that a launch binds into its container without being asked."""
    binds, env = Bind.parse_all(request.binds), {**context.env, **request.exports}
    finder = _bind_finder(binds, image, context)
    # A program of the host's would run in place of the image's, but a script is data.
    is_script = request.command[0].endswith((".sh", ".py"))
    arguments = request.command if is_script else request.command[1:]
    add_binds_for_data_paths(finder, Path(context.cwd), project, arguments, env, request.exports)
    read_only = [Path(context.cwd, bind.source).resolve() for bind in binds if "ro" in bind.options]
    found = [path for path in finder.binds if not any(map(Path(path).is_relative_to, read_only))]
    return found[:_MAX_BINDS]


def missing_bind_hint(
    failure: str, request: LaunchRequest, image: AnyImage, context: LaunchContext
) -> str:
    """Return advice to add `--bind`, if a rank's error names a path that only the host has."""
    binds = [*Bind.parse_all(request.binds), *map(Bind, [context.cwd, *context.found_binds])]
    if request.untrusted_home:
        binds.append(Bind(str(Path(request.untrusted_home).parent)))
    finder = _bind_finder(binds, image, context, sees_home=not request.untrusted_home)
    path = unbound_path_in_error(failure, finder, Path(context.cwd))
    return f"; the container does not see {path}, so add --bind {quote(path)}" if path else ""


def _bind_finder(
    binds: Sequence[Bind], image: AnyImage, context: LaunchContext, sees_home: bool = True
) -> BindFinder:
    env, roots = context.env, ["/tmp", "/var/tmp"]
    if sees_home:
        roots += [env.get("HOME", "/"), *site_storage_paths(context.allocation, env)]
    if context.checkout:
        roots.append(context.checkout)
    roots = [root for root in roots if root not in IMAGE_SYSTEM_FOLDERS]
    roots += [bind.container_path(context.cwd) for bind in binds]
    in_image = PathsInImage(image if isinstance(image, SifImage) else None, find_unsquashfs)
    return BindFinder(roots, lambda path: path in IMAGE_SYSTEM_FOLDERS or in_image.has(path))


def add_binds_for_data_paths(
    finder: BindFinder,
    cwd: Path,
    project: Path | None,
    arguments: Sequence[str],
    env: Mapping[str, str],
    exported: Collection[str],
) -> None:
    """Add container binds to `finder` for the paths in arguments, variables and nearby symlinks."""
    finder.make_visible(cwd)
    words = list(arguments[:_MAX_ARGUMENTS])
    for name, value in env.items():
        names_data = name in exported or node_binds.DATA_VARIABLES.fullmatch(name)
        if names_data and value.startswith("/"):
            words.append(value)
    for path in dict.fromkeys(path for word in words for path in paths_in_argument(word, cwd)):
        finder.make_visible(path, may_be_new=True)
        # A model's folder in Hugging Face's cache holds only links.
        for link in _links_in(path, levels=2 if "snapshots" in path.parts else 1):
            finder.make_visible(link)
    cache = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache"))
    for folder in dict.fromkeys(filter(None, [project, cwd, cache])):
        for path in (folder, *_links_in(folder, levels=2)):
            finder.make_visible(path)
    # Without its path such a variable would be dropped, and the program would take its default.
    for path in _paths_in_other_variables(env):
        if finder.first_unbound_path(path) and not _is_site_software(path):
            finder.make_visible(path)


def _paths_in_other_variables(env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the paths outside the system's folders in variables that ezpz has no rule for."""
    for name, value in sorted(env.items()):
        if not value.startswith("/") or node_binds.is_data_path_variable(name):
            continue
        if not (SOFTWARE_VARIABLES.fullmatch(name) or CA_BUNDLE_VARIABLES.fullmatch(name)):
            paths = paths_in_argument(value, Path("/"))
            yield from (path for path in paths if not node_binds.SYSTEM_PATH.match(str(path)))


def _is_site_software(path: Path) -> bool:
    """Return whether a path is, or lies in, an installation that the user cannot change."""
    if os.access(path, os.W_OK):
        return False
    is_prefix = any(os.path.isdir(path / name) for name in _SOFTWARE_FOLDERS)  # noqa: PTH112 (never raises)
    return is_prefix or not _SOFTWARE_FOLDERS.isdisjoint(path.parts)


def _links_in(top: Path, levels: int) -> Iterator[Path]:
    """Yield the symlinks up to `levels` below a folder, leaving out Python environments."""
    if str(top) in ("/", "/tmp", "/var/tmp"):
        return
    waiting, entries_left, links_left = [(str(top), 1)], _MAX_ENTRIES, _MAX_LINKS
    for folder, level in itertools.islice(waiting, _MAX_FOLDERS):
        most = entries_left if level == 1 else min(_MAX_IN_FOLDER, entries_left)
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, most))
        except OSError:
            continue
        entries_left -= len(entries)
        if any(entry.name in _PYTHON_ENV_MARKERS for entry in entries):
            continue
        links = sorted(entry.path for entry in entries if entry.is_symlink())[:links_left]
        links_left -= len(links)
        yield from (Path(link) for link in links if not os.path.lexists(f"{link}/pyvenv.cfg"))
        if level < levels:
            below = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
            waiting += sorted((e.path, level + 1) for e in below if e.name not in _SKIPPED_FOLDERS)


def unbound_path_in_error(failure: str, finder: BindFinder, cwd: Path) -> str | None:
    """Return the path to bind, if an error message names one that the container does not see."""
    quoted_or_path = r"'([^']+)'|\"([^\"]+)\"|(?<![\w.:/])([\w.~-]*/[^\s'\":,;()]+)"
    for text in map("".join, re.findall(quoted_or_path, failure)):
        if text.startswith("/") or os.path.lexists(cwd / text.partition("/")[0]):
            finder.make_visible(cwd / text.rstrip("."), may_be_new="Read-only" in failure)
    return next(iter(finder.binds), None)
