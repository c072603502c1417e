"""Lists what a folder's copy must hold, so that its links lead to the same content on any node."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ezpz.yeet.destination import FAILED_NODES

_EACH_NODES_OWN = re.compile(
    r"(/usr)?/(s?bin|include|lib(32|64|exec)?|share)/.*|/(etc|proc|sys)/.*|/dev/(?!shm/).*"
)


class Entry(NamedTuple):
    path: str
    """Where it is read from."""
    name: str
    status: os.stat_result
    target: str = ""
    """What a link says in the copy."""


class Walk:
    """Yields a folder's files, folders and links. Sockets, pipes and devices are left out.

    A link that leads out of the folder gives way to what it leads to. These stay links: the
    system's files, a venv's Python, and a folder that is named by its absolute path, which may be
    a whole data set or the place for results.
    """

    def __init__(self, root: Path, top: str, follows_folders: bool) -> None:
        self._root, self._top, self._follows_folders = str(root), top, follows_folders
        self._placed = {self._root: top}
        """The names in the copy of the root and of the folders that links led to."""
        self.needed: dict[str, str] = {}
        """The links that stay and that a node must be able to follow, with their targets."""

    def __iter__(self) -> Iterator[Entry]:
        return self._visit(self._root, self._top, Path(self._root).stat(), self._top)

    def _visit(self, path: str, name: str, status: os.stat_result, top: str) -> Iterator[Entry]:
        """`top` names the innermost of the placed folders that it lies in."""
        if stat.S_ISLNK(status.st_mode):
            if (target := self._target_in_the_copy(path, name, top)) is not None:
                yield Entry(path, name, status, target)
                return
            path, top = os.path.realpath(path), name
            if stat.S_ISDIR((status := Path(path).stat()).st_mode):
                self._placed[path] = name
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            yield Entry(path, name, status)
        if stat.S_ISDIR(status.st_mode):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if entry.name != FAILED_NODES:
                    status = entry.stat(follow_symlinks=False)
                    yield from self._visit(entry.path, f"{name}/{entry.name}", status, top)

    def _target_in_the_copy(self, path: str, name: str, top: str) -> str | None:
        """Return None if the link is to be replaced by what it leads to."""
        text, folder = os.readlink(path), name.rpartition("/")[0]  # noqa: PTH115 (verbatim)
        is_absolute = text.startswith("/")
        reached = os.path.normpath(f".{folder.removeprefix(top)}/{text}")
        if not is_absolute and not Path(reached).is_relative_to(".."):
            return text
        real = Path(os.path.realpath(path))
        is_broken = not os.path.exists(path)  # noqa: PTH110 (never raises)
        if is_broken or Path(os.path.normpath(text)).is_relative_to(self._root):
            return text  # `relocate` moves the second kind.
        for place, placed_as in self._placed.items():
            if real.is_relative_to(place):
                return os.path.relpath(placed_as / real.relative_to(place), folder)
        outside = text if is_absolute else str(real)
        if re.search(r"/bin/(python|pypy)[^/]*$", path) and _is_in_venv(path):
            self.needed[name.removeprefix(f"{self._top}/")] = outside
            return outside
        is_the_systems = _EACH_NODES_OWN.fullmatch(str(real))
        if is_the_systems or Path(self._root).is_relative_to(real):  # That may be the whole disk.
            return outside
        if real.is_dir() and is_absolute and not self._follows_folders:
            self.needed[name.removeprefix(f"{self._top}/")] = outside
            return outside
        return None


def _is_in_venv(program: str) -> bool:
    return (Path(program).parents[1] / "pyvenv.cfg").is_file()
