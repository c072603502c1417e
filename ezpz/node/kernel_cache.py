"""Keeps compiled kernels on a node's own disk, and carries them to later jobs through the store.

The first node saves its Inductor and Triton caches as a tar archive, called a pack below.
"""

import contextlib
import hashlib
import io
import os
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz.common import files
from ezpz.common.errors import EzpzError
from ezpz.common.processes import is_file_unused, start_daemon_thread
from ezpz.control.messages import SaveKernelCache
from ezpz.yeet.destination import broadcast_state_folder

TOO_LARGE_SUFFIX = ".too-large"
"""The suffix of the file that holds the size of an archive which was over the limit."""

# Most default to the home directory, where thousands of ranks would fight over locks.
_CACHE_VARIABLES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
    "MIOPEN_USER_DB_PATH": "miopen",
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "SYCL_CACHE_DIR": "sycl",
    "NEO_CACHE_DIR": "neo",
}
_COMPILERS = ("inductor", "triton")
# Left out are locks, what is still being written, and large headers that are quick to make.
_LEFT_OUT = re.compile(r"locks?|.*\.lock|tmp\..*|.*\.tmp|precompiled_headers")
_TAR_BYTES_PER_FILE = 2048
_DRIVERS = ("nvidia", "amdgpu", "i915", "xe")
_GPU_CLASSES = ("0x03", "0x12")
_CPU_FACT = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*", re.MULTILINE)
_ELF = struct.Struct("<4s36xQ10xHH")


def kernel_cache_folder(scratch: str, cache_name: str) -> Path:
    """Return the folder on this node's disk for an image's Triton and Inductor caches."""
    return files.make_private_folder(scratch) / "compiled" / cache_name


def prepare_compiler_caches(scratch: str, name: str, env: Mapping[str, str]) -> dict[str, str]:
    """Make node-local cache folders for Triton and other JITs. Return the variables naming them."""
    folder = kernel_cache_folder(scratch, name)
    variables = {key: str(folder / sub) for key, sub in _CACHE_VARIABLES.items() if key not in env}
    for cache in variables.values():
        Path(cache).mkdir(parents=True, exist_ok=True)
    # torch holds a lock file open while it compiles, and waits for ever on one that was left.
    for lock in folder.glob("extensions/*/lock"):
        if is_file_unused(lock):
            lock.unlink(missing_ok=True)
    return variables


def kernel_cache_key(folder: Path, root: Path = Path("/")) -> str:
    """Return a hash of what Triton and Inductor caches depend on: CPU, GPU, driver and folder."""
    first_cpu = _read_or_empty(root / "proc/cpuinfo").partition("\n\n")[0]
    facts = [str(folder), *_CPU_FACT.findall(first_cpu)]
    for driver in _DRIVERS:
        module = root / "sys/module" / driver
        facts += [_read_or_empty(module / "version"), _read_or_empty(module / "srcversion")]
    devices = (root / "sys/bus/pci/devices").glob("*")
    gpus = (one for one in devices if _read_or_empty(one / "class").startswith(_GPU_CLASSES))
    models = {_read_or_empty(gpu / "vendor") + _read_or_empty(gpu / "device") for gpu in gpus}
    return hashlib.sha256(repr(facts + sorted(models)).encode()).hexdigest()[:16]


def _read_or_empty(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def kernel_archive_size_mtime(pack: Path) -> str:
    """Return the size and mtime of an archive of Triton and Inductor caches, to spot a new one."""
    status = pack.stat()
    return f"{status.st_size} {int(status.st_mtime)}"


def kernel_cache_status(scratch: str, cache_name: str, size: int) -> tuple[str, str, str, bool]:
    """Return the Triton and Inductor caches' key, folder, archive version, and if `size` fits."""
    folder = kernel_cache_folder(scratch, cache_name)
    has_kernels = any(_files(folder))  # A site's cleaner may have taken them.
    held = _read_or_empty(folder / "pack") if has_kernels else ""
    fits = files.free_bytes(folder.parents[1]) > 3 * size
    return kernel_cache_key(folder), str(folder), held, fits


def unpack_kernel_archive(pack: str, version: str) -> str:
    """Unpack saved Triton and Inductor caches on this node. Return the error, or an empty string.

    Each file arrives by a rename, since another job may be using the cache.
    """
    from ezpz.yeet import archive

    folder, arrived = Path(pack).parent, Path(f"{pack}.unpacked")
    try:
        with Path(pack).open("rb") as stream:
            archive.unpack_tar(stream, arrived, is_gzip=False)
        sizes = _sizes(arrived)
        for file in sizes:
            target = folder / file.relative_to(arrived)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
        _note_saved(folder, version, sizes)
    except (EzpzError, OSError) as error:
        return str(error)
    finally:
        Path(pack).unlink(missing_ok=True)
        for leftover in (arrived, broadcast_state_folder(Path(pack))):
            files.remove_tree(leftover)
    return ""


def _note_saved(folder: Path, version: str, sizes: dict[Path, int]) -> None:
    (folder / "pack").write_text(version)
    (folder / "saved").write_text(_summary(sizes))


def _summary(sizes: dict[Path, int]) -> str:
    return f"{len(sizes)} {sum(sizes.values())}"


def _sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for file in _files(folder):
        with contextlib.suppress(OSError):
            sizes[file] = file.lstat().st_size
    return sizes


def _files(folder: Path) -> Iterator[Path]:
    for compiler in _COMPILERS:
        for parent, subfolders, names in os.walk(folder / compiler):
            subfolders[:] = (name for name in subfolders if not _LEFT_OUT.fullmatch(name))
            yield from (Path(parent, name) for name in names if not _LEFT_OUT.fullmatch(name))


def _is_cut_short(file: Path, content: bytes) -> bool:
    """A linker writes in place, and a library's table of sections comes last."""
    if file.suffix not in (".so", ".o"):
        return not content
    magic, table, entry_size, entries = _ELF.unpack_from(content.ljust(_ELF.size))
    return magic != b"\x7fELF" or not 0 < table + entry_size * entries <= len(content)


class KernelCacheSaver:
    """Archives the first node's Triton and Inductor caches every two minutes, in case of a kill."""

    def __init__(self, request: SaveKernelCache, folder: Path) -> None:
        self._request, self._folder = request, folder
        self._saving, self._is_over = threading.Lock(), threading.Event()
        start_daemon_thread(self._save_periodically)

    def _save_periodically(self) -> None:
        while not self._is_over.wait(120):
            self._save()

    def finish(self) -> None:
        """Archive the Triton and Inductor caches a last time, and stop the periodic saves."""
        self._is_over.set()
        self._save()

    def _save(self) -> None:
        # A store that is full, read-only or out of sight costs only a compilation.
        with self._saving, contextlib.suppress(OSError):
            if not (sizes := _sizes(self._folder)):
                return
            pack = Path(f"{self._request.stem}{kernel_cache_key(self._folder)}.tar")
            if pack.exists() and _read_or_empty(self._folder / "saved") == _summary(sizes):
                return
            files.make_shared_folder(pack.parent, top=pack.parent.parent)
            size = sum(sizes.values()) + _TAR_BYTES_PER_FILE * len(sizes)
            if size > self._request.most_bytes:
                pack.with_suffix(TOO_LARGE_SUFFIX).write_text(str(size))
                return
            self._write(pack, sorted(sizes))
            pack.with_suffix(TOO_LARGE_SUFFIX).unlink(missing_ok=True)
            _note_saved(self._folder, kernel_archive_size_mtime(pack), sizes)
            _evict(pack, self._request.most_bytes)

    def _write(self, pack: Path, kernels: list[Path]) -> None:
        import tarfile

        with files.atomic_write(pack) as partial:
            partial.touch(mode=0o600)
            with tarfile.open(partial, "w") as archive:
                for file in filter(Path.is_file, kernels):
                    content = file.read_bytes()
                    if not _is_cut_short(file, content):
                        entry = tarfile.TarInfo(str(file.relative_to(self._folder)))
                        entry.size, entry.mode = len(content), file.stat().st_mode & 0o700
                        entry.mtime = int(file.stat().st_mtime)
                        archive.addfile(entry, io.BytesIO(content))


def _evict(newest: Path, most_bytes: int) -> None:
    total = newest.stat().st_size
    packs = newest.parent.glob("*.tar")
    others = (pack for pack in packs if pack != newest and pack.stat().st_uid == os.getuid())
    for pack in sorted(others, key=lambda pack: -pack.stat().st_mtime):
        total += pack.stat().st_size
        if total > most_bytes:
            pack.unlink()
