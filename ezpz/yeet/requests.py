"""Turns what the user named into a source and a task."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz.cluster.scratch import work_folder
from ezpz.errors import EzpzError
from ezpz.sif_table import file_system_offset
from ezpz.yeet.cache import staged_path
from ezpz.yeet.destination import Task
from ezpz.yeet.sources import FileSource, FolderSource, ImageSource, Source
from ezpz.yeet.walk import Walk

_ARCHIVE_ENDINGS = (".tar.gz", ".tgz")
_NODE_LOCAL = (Path("/usr"), Path("/bin"))


def active_environment(env: Mapping[str, str]) -> Path:
    in_venv = sys.prefix if sys.prefix != sys.base_prefix else None
    if not (prefix := env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX") or in_venv):
        raise EzpzError("no venv or conda environment is active; activate one, or name a source")
    return Path(prefix)


def shared_interpreter(path: Path) -> Path | None:
    """Return the Python that a venv's copy would still load from where it is now."""
    if not (path / "pyvenv.cfg").is_file():
        return None
    python = (path / "bin/python").resolve()
    return (
        None
        if any(python.is_relative_to(top) for top in (path.resolve(), *_NODE_LOCAL))
        else python
    )


def changed_since(environment: Path, archive: Path) -> str | None:
    """Return a file of the environment that is newer than its archive. Bytecode does not count."""
    packed = archive.stat().st_mtime
    for entry in Walk(environment.resolve(), ".", follows_folders=False):
        is_content = stat.S_ISREG(entry.status.st_mode) and not entry.name.endswith(".pyc")
        if is_content and entry.status.st_mtime > packed:
            return entry.name.removeprefix("./")
    return None


def image_request(
    path: Path, sha256: str, cache: Path, stage_dir: str, verify: bool = False
) -> tuple[Source, Task]:
    source = ImageSource(path, sha256, cache)
    task = Task("image", str(staged_path(stage_dir, sha256)), source.size, sha256, verify)
    with contextlib.suppress(EzpzError):  # Only the reuse of a related image needs it.
        task = task._replace(file_system_offset=file_system_offset(path))
    return source, task


def target_of(path: Path, destination: Path | None) -> tuple[str, Path]:
    """Return the kind of task, and the path that will appear on each node."""
    if not (path.is_dir() or path.is_file()):
        raise EzpzError(f"{path} is no file or folder; check the path")
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its own name)
    ending = next((ending for ending in _ARCHIVE_ENDINGS if name.endswith(ending)), "")
    folder = Path(os.path.abspath(destination or "/tmp"))  # noqa: PTH100 (links are per node)
    if path.is_file() and not ending:
        return "file", folder / name
    target = folder if destination else folder / name.removesuffix(ending if path.is_file() else "")
    if len(target.parts) < 3:
        raise EzpzError(f"the copy would replace {target} itself; use --dst {target / 'NAME'}")
    real, lands = path.resolve(), target.resolve()
    if real != lands and (lands.is_relative_to(real) or real.is_relative_to(lands)):
        raise EzpzError(f"{path} and {target} lie one inside the other; choose another --dst")
    return "folder", target


@contextlib.contextmanager
def path_request(
    path: Path, destination: Path | None, compress: bool, verify: bool, follows: bool = False
) -> Iterator[tuple[Source, Task]]:
    kind, target = target_of(path, destination)
    real = path.resolve()
    source = FolderSource(real, follows_folders=follows) if real.is_dir() else FileSource(real)
    task = Task(
        *(kind, str(target), source.size, source.identity, verify),
        mode=stat.S_IMODE(real.stat().st_mode) & 0o777,
        origin=str(real),
        origin_times=(real.stat().st_ino, real.stat().st_ctime_ns),
        is_gzip=kind == "folder" and (compress or real.is_file()),
        old_paths=(str(real), str(path.absolute())) if real.is_dir() else (),
    )
    if isinstance(source, FolderSource):
        task = task._replace(outside_links=tuple(source.walk.needed.items()))
    if compress and isinstance(source, FolderSource):
        with work_folder("packs", parent=tempfile.gettempdir()) as folder:
            source.compress_to(folder / "packed", level=1)
            packed = FileSource(folder / "packed")
            yield packed, task._replace(size=packed.size)
    else:
        yield source, task
