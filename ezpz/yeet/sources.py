"""What a broadcast sends: an image, a file or a folder, as chunks that can be read in any order.

Only the head node reads a source.
"""

import bisect
import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_shared, work_folder
from ezpz.common.text import InputError, read_bytes
from ezpz.sif import squashfs_offset
from ezpz.yeet import chunks
from ezpz.yeet.chunks import DIGEST_BYTES, Chunk, ChunkProvider, FileSpan
from ezpz.yeet.destination import FAILED_NODES_FILE, CopyTask, staged_path

_EACH_NODES_OWN = re.compile(
    r"(/usr)?/(s?bin|include|lib(32|64|exec)?|share)/.*|/(etc|proc|sys)/.*|/dev/(?!shm/).*"
)


class FolderEntry(NamedTuple):
    """A file, folder or link in a folder that is being broadcast."""

    path: str
    """The path that the entry is read from."""
    name: str
    status: os.stat_result
    target: str = ""
    """For a link, its target in the copy."""


class FolderWalker:
    """Lists what a folder's copy must hold, so that its links lead to the same content on any node.

    A link that leads out of the folder gives way to what it leads to. These stay links: the
    system's files, a venv's Python, and a folder that is named by its absolute path, which may be a
    whole data set or the place for results. Sockets, pipes and devices are left out.
    """

    def __init__(self, root: Path, top: str, follows_folders: bool) -> None:
        self._root, self._top, self._follows_folders = str(root), top, follows_folders
        self._placed = {self._root: top}
        """The names in the copy of the root and of the folders that links led to."""
        self.needed: dict[str, str] = {}
        """The links that stay and that a node must be able to follow, with their targets."""

    def __iter__(self) -> Iterator[FolderEntry]:
        return self._visit(self._root, self._top, Path(self._root).stat(), self._top)

    def _visit(
        self, path: str, name: str, status: os.stat_result, top: str
    ) -> Iterator[FolderEntry]:
        """`top` is the name in the copy of the root, or of the linked folder that `path` is in."""
        if stat.S_ISLNK(status.st_mode):
            if (target := self._target_in_the_copy(path, name, top)) is not None:
                yield FolderEntry(path, name, status, target)
                return
            path, top = os.path.realpath(path), name
            status = Path(path).stat()
            if stat.S_ISDIR(status.st_mode):
                self._placed[path] = name
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            yield FolderEntry(path, name, status)
        if stat.S_ISDIR(status.st_mode):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if entry.name != FAILED_NODES_FILE:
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
        is_python = re.search(r"/bin/(python|pypy)[^/]*$", path)
        if is_python and (Path(path).parents[1] / "pyvenv.cfg").is_file():
            self.needed[name.removeprefix(f"{self._top}/")] = outside
            return outside
        is_the_systems = _EACH_NODES_OWN.fullmatch(str(real))
        if is_the_systems or Path(self._root).is_relative_to(real):  # That may be the whole disk.
            return outside
        if real.is_dir() and is_absolute and not self._follows_folders:
            self.needed[name.removeprefix(f"{self._top}/")] = outside
            return outside
        return None


_MANIFEST_HEADER = b"ezpz chunk digests, format 1\n"
_TAR_BLOCK = 512


class BroadcastSource(ChunkProvider):
    """The data that a broadcast sends, which the head node reads and hashes chunk by chunk."""

    size: int
    identity: str
    """A value that changes whenever the content may have."""

    def __init__(self) -> None:
        self.failure: EzpzError | None = None
        self.bytes_read = 0
        self.is_suspect = False
        """Set after a chunk was unreadable or damaged. The source then looks for the cause."""
        self._counting = threading.Lock()

    def _read(self, offset: int, length: int) -> bytes:
        raise NotImplementedError

    def _chunk(self, index: int) -> Chunk:
        data = self._read(*chunks.chunk_span(self.size, index))
        return Chunk(data, hashlib.sha256(data).digest())

    def get_chunk(self, index: int, patience: float = 0) -> Chunk:
        try:
            chunk = self._chunk(index)
        except (OSError, EzpzError) as error:
            unreadable = EzpzError(f"cannot read the source ({error}); check it, and run again")
            self.failure = error if isinstance(error, EzpzError) else unreadable
            raise self.failure from None
        with self._counting:
            self.bytes_read += chunks.chunk_span(self.size, index)[1]
        return chunk


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_unchanged(path: str | Path, version: tuple[int, ...], offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, length, offset)
        if _version(os.fstat(descriptor)) != version or len(data) != length:
            raise EzpzError(f"{path} changed during the broadcast; run again when it is at rest")
    finally:
        os.close(descriptor)
    return data


class FileSource(BroadcastSource):
    """A file to broadcast. The broadcast fails if the file changes meanwhile."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._version = path, _version(path.stat())
        self.size = self._version[0]
        self.identity = hashlib.sha256(repr((str(path), self._version)).encode()).hexdigest()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def _chunk(self, index: int) -> Chunk:
        if not self.is_suspect:
            digest = self._digest(index)
            if _version(os.fstat(self._descriptor)) == self._version:
                span = FileSpan(self._descriptor, *chunks.chunk_span(self.size, index))
                return Chunk(span, digest)
        return super()._chunk(index)

    def _digest(self, index: int) -> bytes:
        offset, length = chunks.chunk_span(self.size, index)
        piece = chunks.io_block_size(self.size)
        digest = hashlib.sha256()
        for start in range(0, length, piece):
            digest.update(os.pread(self._descriptor, min(piece, length - start), offset + start))
        return digest.digest()

    def _read(self, offset: int, length: int) -> bytes:
        return _read_unchanged(self._path, self._version, offset, length)


class ImageSource(FileSource):
    """A container image to broadcast. Its chunks' digests are cached, so only receivers hash."""

    def __init__(self, path: Path, sha256: str, cache: Path) -> None:
        super().__init__(path)
        self.identity = sha256
        self._file, self._store = cache / "manifests" / sha256, cache.parent
        self._manifest: bytes | None = None
        self._loading = threading.Lock()

    def _digest(self, index: int) -> bytes:
        return self.chunk_digests()[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]

    def chunk_digests(self) -> bytes:
        """Return the digests of all chunks. They are computed and stored the first time."""
        with self._loading:
            self._manifest = self._manifest or self._stored() or self._compute()
        return self._manifest

    def _stored(self) -> bytes | None:
        with contextlib.suppress(OSError, InputError):
            size = chunks.chunk_count(self.size) * DIGEST_BYTES
            stored = read_bytes(self._file, len(_MANIFEST_HEADER) + size)
            if len(digests := stored.removeprefix(_MANIFEST_HEADER)) == size:
                return digests
        return None

    def _compute(self) -> bytes:
        whole, digests = hashlib.sha256(), bytearray()
        for index in range(chunks.chunk_count(self.size)):
            data = self._read(*chunks.chunk_span(self.size, index))
            whole.update(data)
            digests += hashlib.sha256(data).digest()
        if whole.hexdigest() != self.identity:
            raise self._damaged()
        writing = atomic_write_shared(self._file, self._store, is_durable=False)
        with contextlib.suppress(OSError), writing as partial:  # The store may be read-only.
            partial.write_bytes(_MANIFEST_HEADER + digests)
        return bytes(digests)

    def _chunk(self, index: int) -> Chunk:
        chunk = super()._chunk(index)
        if chunk.digest != self._digest(index):  # Only a chunk that was hashed afresh can differ.
            raise self._damaged()
        return chunk

    def _damaged(self) -> EzpzError:
        return EzpzError(
            f"{self._path} no longer matches its digest; copy it again, or build with --no-cache"
        )


class FolderSource(BroadcastSource):
    """A folder to broadcast, as a tar file that is never written but made up on demand."""

    def __init__(self, root: Path, top: str = ".", follows_folders: bool = False) -> None:
        super().__init__()
        self.walk = FolderWalker(root, top, follows_folders)
        self._offsets: list[int] = []
        self._entries: list[tuple[bytes, str, tuple[int, int, int] | None]] = []
        self.size, identity = 0, hashlib.sha256(os.fsencode(root))
        for entry in self.walk:
            header, path, status = _tar_header(entry), entry.path, entry.status
            version = _version(status) if stat.S_ISREG(status.st_mode) else None
            identity.update(header + repr(version).encode())
            self._offsets.append(self.size)
            self._entries.append((header, path, version))
            self.size += len(header) + (-(-version[0] // _TAR_BLOCK) * _TAR_BLOCK if version else 0)
        self.size += 2 * _TAR_BLOCK
        self.identity = identity.hexdigest()

    def _read(self, offset: int, length: int) -> bytes:
        data, end = bytearray(length), offset + length
        first = bisect.bisect_right(self._offsets, offset) - 1
        for number in range(first, bisect.bisect_left(self._offsets, end)):
            (header, path, version), start = self._entries[number], self._offsets[number]
            body = start + len(header)
            low, high = max(start, offset), min(body, end)
            if low < high:
                data[low - offset : high - offset] = header[low - start : high - start]
            low, high = max(body, offset), min(body + (version[0] if version else 0), end)
            if version and low < high:
                content = _read_unchanged(path, version, low - body, high - low)
                data[low - offset : high - offset] = content
        return bytes(data)

    def compress_to(self, file: Path, level: int) -> None:
        """Write the folder to a .tar.gz file."""
        import gzip

        # No name and no time, so that the same folder gives the same bytes.
        with file.open("wb") as raw, gzip.GzipFile("", "wb", level, raw, mtime=0) as packed:
            for index in range(chunks.chunk_count(self.size)):
                packed.write(self._read(*chunks.chunk_span(self.size, index)))


def _tar_header(entry: FolderEntry) -> bytes:
    import tarfile

    header, status = tarfile.TarInfo(entry.name), entry.status
    header.mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        header.type, header.linkname = tarfile.SYMTYPE, entry.target
    else:
        header.size, header.mtime = status.st_size, int(status.st_mtime)
    return header.tobuf(tarfile.GNU_FORMAT)


def require_active_python_env(env: Mapping[str, str]) -> Path:
    """Return the folder of the active venv or conda environment, or raise if there is none."""
    in_venv = sys.prefix if sys.prefix != sys.base_prefix else None
    if not (prefix := env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX") or in_venv):
        raise EzpzError("no venv or conda environment is active; activate one, or name a source")
    return Path(prefix)


def venv_python_on_shared_fs(path: Path) -> Path | None:
    """Return a venv's base Python, if a copied venv would load it from a shared file system."""
    if not (path / "pyvenv.cfg").is_file():
        return None
    python = (path / "bin/python").resolve()
    is_local = any(python.is_relative_to(top) for top in (path.resolve(), "/usr", "/bin"))
    return None if is_local else python


def find_file_newer_than_archive(environment: Path, archive: Path) -> str | None:
    """Return the name of a file in an environment that is newer than its archive, if any."""
    packed = archive.stat().st_mtime
    for entry in FolderWalker(environment.resolve(), ".", follows_folders=False):
        is_content = stat.S_ISREG(entry.status.st_mode) and not entry.name.endswith(".pyc")
        if is_content and entry.status.st_mtime > packed:
            return entry.name.removeprefix("./")
    return None


def prepare_image_copy(
    path: Path, sha256: str, cache: Path, stage_dir: str, verify: bool = False
) -> tuple[BroadcastSource, CopyTask]:
    """Return the data source and the nodes' instructions for copying an image to `stage_dir`."""
    source = ImageSource(path, sha256, cache)
    task = CopyTask("image", str(staged_path(stage_dir, sha256)), source.size, sha256, verify)
    with contextlib.suppress(EzpzError):  # Only the reuse of a related image needs it.
        task = task._replace(file_system_offset=squashfs_offset(path))
    return source, task


def copy_kind_and_target(path: Path, destination: Path | None) -> tuple[str, Path]:
    """Return whether a path travels as a "file" or a "folder", and where it lands on each node."""
    if not (path.is_dir() or path.is_file()):
        raise EzpzError(f"{path} is no file or folder; check the path")
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its own name)
    ending = next((ending for ending in (".tar.gz", ".tgz") if name.endswith(ending)), "")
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
def prepare_path_copy(
    path: Path, destination: Path | None, compress: bool, verify: bool, follows: bool = False
) -> Iterator[tuple[BroadcastSource, CopyTask]]:
    """Yield the data source and the nodes' instructions for copying a file, folder or .tar.gz."""
    kind, target = copy_kind_and_target(path, destination)
    real = path.resolve()
    source = FolderSource(real, follows_folders=follows) if real.is_dir() else FileSource(real)
    task = CopyTask(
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
