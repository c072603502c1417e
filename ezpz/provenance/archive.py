"""One tar file with an image, and perhaps a run's record and code."""

import json
import os
import shutil
import tarfile
from pathlib import Path
from typing import Any

from ezpz.cluster.scratch import free_bytes, nearest_existing, work_folder
from ezpz.errors import EzpzError
from ezpz.files import atomic_write, remove_abandoned
from ezpz.images.contents import changes
from ezpz.images.store import Image, Store, check_tag, is_tag, sha256_of
from ezpz.provenance.code import restore_code
from ezpz.provenance.record import Record, read_record
from ezpz.yeet.archive import unpack

ARCHIVE_FORMAT = 1
MANIFEST, RECORD, CODE = "ezpz-archive.json", "record.json", "code"

_IMAGE = "image.sif"
_README = """\
This archive was made by ezpz. image.sif is an Apptainer image with the SHA-256
{sha256}.

    ezpz image import {file}
"""
_ABOUT_THE_RUN = """\
    ezpz rerun {folder}

record.json describes one run in that image, and code/ holds that run's code.
"""


def export_archive(image: Image, name: str, record: Record | None, file: Path) -> list[str]:
    """Return what the archive lacks of the run's code."""
    if file.exists():
        raise EzpzError(f"{file} exists; remove it, or choose another --output")
    _require_space(file.absolute().parent, image.size)
    if sha256_of(image.path) != image.sha256:
        raise EzpzError(f"{image.path} no longer matches its digest; copy or build it again")
    lacking = []
    with work_folder("exports") as folder:
        (top := folder / "top").mkdir()
        text = _README.format(sha256=image.sha256, file=file.name)
        if record:
            (top / RECORD).write_text(json.dumps(record, indent=2) + "\n")
            lacking = restore_code(record["code"], folder / CODE)
            (folder / CODE).rename(top / CODE)
            text += _ABOUT_THE_RUN.format(folder=file.name.removesuffix(".tar"))
        (top / "README.txt").write_text(text)
        manifest = {
            "format": ARCHIVE_FORMAT,
            "name": name if is_tag(name) else None,
            "sha256": image.sha256,
            "files": _files_in(top),
        }
        (top / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        with atomic_write(file.absolute()) as partial, tarfile.open(partial, "w") as archive:
            for path in (*sorted(top.iterdir()), image.path):
                archive.add(path, _IMAGE if path == image.path else path.name, filter=_anonymous)
    return lacking


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def _files_in(folder: Path) -> dict[str, str]:
    """Return each file's digest and each link's target. Modes follow the umask of who unpacks."""
    files = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            name = str(path.relative_to(folder))
            if path.is_symlink():
                files[name] = f"link {os.readlink(path)}"  # noqa: PTH115 (verbatim)
            elif path.is_file() and name not in (MANIFEST, _IMAGE):
                files[name] = sha256_of(path)
    return dict(sorted(files.items()))


def _require_space(folder: Path, size: int) -> None:
    remove_abandoned(existing := nearest_existing(folder))
    if (free := free_bytes(existing)) < size:
        raise EzpzError(
            f"{size / 1e6:,.0f} MB are needed and {existing} has {free / 1e6:,.0f} MB free; "
            "clear it, or use a larger disk"
        )


def import_archive(
    file: Path, store: Store, tag: str | None, into: Path | None
) -> tuple[Image, Path | None]:
    """Return the image and the run's folder. Nothing changes unless the whole archive is sound."""
    if not file.is_file():
        raise EzpzError(f"there is no archive {file}; check its path")
    into = into or Path(file.name.removesuffix(".gz").removesuffix(".tar"))
    store.require_writable()
    store.remove_abandoned()
    _require_space(store.home, file.stat().st_size)
    store.cache.mkdir(parents=True, exist_ok=True)
    with work_folder("imports", parent=store.cache) as folder, file.open("rb") as stream:
        try:
            unpack(stream, top := folder / "top", is_gzip=file.suffix == ".gz")
        except EzpzError as error:
            raise _damaged(file, str(error).rpartition("; ")[0]) from None
        manifest = _read_manifest(top, file)
        if differing := changes(manifest["files"], _files_in(top)):
            raise _damaged(file, f"{next(iter(differing))} is not as it was packed")
        sif = top / _IMAGE
        if sif.is_symlink() or not sif.is_file() or sha256_of(sif) != manifest["sha256"]:
            raise _damaged(file, "its image does not match its digest")
        check_tag(tag := tag or manifest["name"] or f"imported:{manifest['sha256'][:12]}")
        has_run = RECORD in manifest["files"]
        if has_run:
            read_record(top / RECORD)
            if os.path.lexists(into):
                raise EzpzError(f"{into} exists; remove it, or choose another with --into")
            sif = sif.rename(folder / _IMAGE)
            try:
                shutil.copytree(top, into, symlinks=True)
            except OSError:
                shutil.rmtree(into, ignore_errors=True)
                raise
            with atomic_write(
                store.runs / f"imported-{manifest['files'][RECORD][:12]}.json"
            ) as copy:
                shutil.copyfile(top / RECORD, copy)
        return store.add(sif, tag), into if has_run else None


def _damaged(file: Path, cause: str) -> EzpzError:
    return EzpzError(f"cannot import {file}: {cause}; download or export it again")


def _read_manifest(top: Path, file: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((top / MANIFEST).read_bytes())
        if manifest["format"] > ARCHIVE_FORMAT:
            raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
        return {
            "name": manifest["name"],
            "sha256": str(manifest["sha256"]),
            "files": dict(manifest["files"]),
        }
    except (OSError, ValueError, KeyError, TypeError):
        raise _damaged(file, f"it has no readable {MANIFEST}") from None


def edited_since_import(folder: Path) -> list[str]:
    """Return the files of the code that were changed or removed. New ones may be results."""
    packed = _read_manifest(folder, folder)["files"]

    def is_intact(name: str) -> bool:
        path = folder / name
        if path.is_symlink():
            return bool(packed[name] == f"link {os.readlink(path)}")  # noqa: PTH115 (verbatim)
        return path.is_file() and sha256_of(path) == packed[name]

    return [name for name in packed if name.startswith(f"{CODE}/") and not is_intact(name)]
