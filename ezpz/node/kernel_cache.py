"""Packs a node's compiled kernels for the store, and unpacks those that come from there."""

import contextlib
import hashlib
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.files import (
    atomic_write,
    free_bytes,
    make_private_folder,
    make_shared_folder,
    remove_tree,
)
from ezpz.control.messages import SaveKernelCache
from ezpz.yeet.destination import state_folder

TOO_LARGE_SUFFIX = ".too-large"

_COMPILERS = ("inductor", "triton")
# Locks, what is still being written, and headers, which are large and made again in seconds.
_LEFT_OUT = re.compile(r"locks?|.*\.lock|tmp\..*|.*\.tmp|precompiled_headers")
_SAVE_SECONDS = 120
_TAR_BYTES_PER_FILE = 2048
_DRIVERS = ("nvidia", "amdgpu", "i915", "xe")
_GPU_CLASSES = ("0x03", "0x12")
_CPU_FACT = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*", re.MULTILINE)
_ELF = struct.Struct("<4s36xQ10xHH")


def kernel_cache_folder(scratch: str, cache_name: str) -> Path:
    return make_private_folder(scratch) / "compiled" / cache_name


def key_of(folder: Path, root: Path = Path("/")) -> str:
    """Kernels suit one kind of CPU, GPU and driver, and name their own folder."""
    facts = [str(folder), *_CPU_FACT.findall(_text(root / "proc/cpuinfo").partition("\n\n")[0])]
    for driver in _DRIVERS:
        facts += [_text(root / "sys/module" / driver / name) for name in ("version", "srcversion")]
    devices = (root / "sys/bus/pci/devices").glob("*")
    gpus = (device for device in devices if _text(device / "class").startswith(_GPU_CLASSES))
    facts += sorted({_text(gpu / "vendor") + _text(gpu / "device") for gpu in gpus})
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def kernel_archive_version(pack: Path) -> str:
    status = pack.stat()
    return f"{status.st_size} {int(status.st_mtime)}"


def describe_kernel_cache(scratch: str, cache_name: str, size: int) -> tuple[str, str, str, bool]:
    """Return this node's key, its folder, its version of the pack, and whether `size` fits."""
    folder = kernel_cache_folder(scratch, cache_name)
    has_kernels = any(_files(folder))  # A site's cleaner may have taken them.
    held = _text(folder / "pack") if has_kernels else ""
    return key_of(folder), str(folder), held, free_bytes(folder.parents[1]) > 3 * size


def unpack_kernel_archive(pack: str, version: str) -> str:
    """Return why not, if it fails. Each file comes by a rename, since a job may be running."""
    from ezpz.yeet import archive

    folder, arrived = Path(pack).parent, Path(f"{pack}.unpacked")
    try:
        with Path(pack).open("rb") as stream:
            archive.unpack_tar(stream, arrived, is_gzip=False)
        for file in (sizes := _sizes(arrived)):
            if not (target := folder / file.relative_to(arrived)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
        _note_saved(folder, version, sizes)
    except (EzpzError, OSError) as error:
        return str(error)
    finally:
        Path(pack).unlink(missing_ok=True)
        for leftover in (arrived, state_folder(Path(pack))):
            remove_tree(leftover)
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


class Keeper:
    """On the first node. It saves now and then too, since many jobs end by being killed."""

    def __init__(self, order: SaveKernelCache, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._saving, self._is_over = threading.Lock(), threading.Event()

    def save_now_and_then(self) -> None:
        while not self._is_over.wait(_SAVE_SECONDS):
            self._save()

    def save_at_the_end(self) -> None:
        self._is_over.set()
        self._save()

    def _save(self) -> None:
        # A store that is full, read-only or out of sight costs only a compilation.
        with self._saving, contextlib.suppress(OSError):
            if not (sizes := _sizes(self._folder)):
                return
            pack = Path(f"{self._order.stem}{key_of(self._folder)}.tar")
            if pack.exists() and _text(self._folder / "saved") == _summary(sizes):
                return
            make_shared_folder(pack.parent, top=pack.parent.parent)
            size = sum(sizes.values()) + _TAR_BYTES_PER_FILE * len(sizes)
            if size > self._order.most_bytes:
                pack.with_suffix(TOO_LARGE_SUFFIX).write_text(str(size))
                return
            self._write(pack, sorted(sizes))
            pack.with_suffix(TOO_LARGE_SUFFIX).unlink(missing_ok=True)
            _note_saved(self._folder, kernel_archive_version(pack), sizes)
            _evict(pack, self._order.most_bytes)

    def _write(self, pack: Path, files: list[Path]) -> None:
        import io
        import tarfile

        with atomic_write(pack) as partial:
            partial.touch(mode=0o600)
            with tarfile.open(partial, "w") as archive:
                for file in files:
                    if file.is_file() and not _is_cut_short(file, content := file.read_bytes()):
                        entry = tarfile.TarInfo(str(file.relative_to(self._folder)))
                        entry.size, entry.mode = len(content), file.stat().st_mode & 0o700
                        entry.mtime = int(file.stat().st_mtime)
                        archive.addfile(entry, io.BytesIO(content))


def _evict(newest: Path, most_bytes: int) -> None:
    total = newest.stat().st_size
    packs = newest.parent.glob("*.tar")
    others = (pack for pack in packs if pack != newest and pack.stat().st_uid == os.getuid())
    for pack in sorted(others, key=lambda pack: -pack.stat().st_mtime):
        if (total := total + pack.stat().st_size) > most_bytes:
            pack.unlink()
