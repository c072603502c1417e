"""Locks the packages that are to be built from source, without running their code on the host.

To learn an sdist's dependencies, uv would run its setup.py, which often imports torch. So uv is
told them, from the metadata in the sdist.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ezpz.common.files import work_folder
from ezpz.images import package_metadata, source_trees
from ezpz.images.commands import Commands, no_progress
from ezpz.images.package_metadata import Metadata
from ezpz.images.pins import Pin
from ezpz.images.store import sha256_of
from ezpz.images.wheels import fetch_archives


def read_archive(name: str, pin: Pin, indexes: Sequence[str] = ()) -> tuple[Metadata, str]:
    """Download a pin's source archive, and return its metadata and its hash."""
    with work_folder("locks") as folder:
        commands = Commands(folder, no_progress)
        with commands.step(f"Downloading the source of {name}"):
            archive = fetch_archives(commands, {name: pin}, [name], indexes)[name]
            source = source_trees.unpack(commands, archive, folder / "source", pin.url)
        return package_metadata.of_source(source), f"sha256:{sha256_of(archive)}"


def resolve_without_building(
    resolve: Callable[[dict[str, Any]], dict[str, Pin]],
    from_index: Collection[str],
    pinned: Collection[str],
    indexes: Callable[[], Sequence[str]] = tuple,
) -> dict[str, Pin]:
    """Call `resolve` with settings for uv, until they describe every version that it chooses.

    `from_index` are the packages to take as sdists. `pinned` have a source of their own, and are
    only resolved because something else requires them. `indexes` gives pip's options for those
    of the project's own that the last resolution used.
    """
    # An entry with no version stands for all that have none of their own.
    entries: list[dict[str, Any]] = [{"name": name} for name in sorted({*from_index, *pinned})]
    hashes: dict[str, str] = {}
    while True:
        settings = {"dependency-metadata": entries, "pip": {"no-binary": sorted(from_index)}}
        pins = resolve(settings if entries else {})
        chosen = {name: pins[name] for name in from_index if name in pins and not pins[name].url}
        new = {name: pin for name, pin in chosen.items() if pin.requirement not in hashes}
        if not new:
            # uv has no hash for a file that it never opened, unless the index gave one.
            return pins | {
                name: pin._replace(hashes=pin.hashes or (hashes[pin.requirement],))
                for name, pin in chosen.items()
            }
        for name, pin in new.items():
            metadata, hashes[pin.requirement] = read_archive(name, pin, indexes())
            entry = {"name": name, "version": pin.version, "requires-dist": metadata.requires}
            entry |= {"provides-extras": metadata.extras}
            entries.append(
                entry | ({"requires-python": metadata.python} if metadata.python else {})
            )
