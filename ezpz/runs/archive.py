"""One tar file with an image, and perhaps a run's record, code, metrics and inputs."""

import contextlib
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.files import (
    atomic_write,
    free_bytes,
    nearest_existing,
    private_write,
    remove_abandoned_writes,
    work_folder,
)
from ezpz.common.output import escape_line
from ezpz.common.secrets import HIDDEN, project_secret_names, using_secret_names
from ezpz.common.text import JSON_LIMIT, LimitError, format_version, read_json
from ezpz.images.contents import diff_mappings
from ezpz.runs import Record, hf_revisions, inputs
from ezpz.runs.export import CODE, RECORD, ArchiveContents, ExportOptions, entries_in, frozen_files
from ezpz.runs.record import read_record
from ezpz.store import SifImage, Store, check_image_tag, is_image_tag, sha256_of
from ezpz.yeet.archive import unpack_tar

ARCHIVE_FORMAT = 1
MANIFEST = "ezpz-archive.json"

_IMAGE = "image.sif"
_README = """\
This archive was made by ezpz. image.sif is an Apptainer image with the SHA-256
{sha256}.

    ezpz image import {file}
"""
_ABOUT_THE_RUN = """\
    ezpz rerun {folder}

record.json describes one run in that image, and code/ holds that run's code. The rerun compares
its numbers with those in metrics/, if the run logged any.
"""
_NEVER_LISTED = """
Unless git tracks them or the command names them, ezpz neither packs nor lists a project's hidden
files, logs, environments and results, or files elsewhere that the code opens by itself.
"""


@contextlib.contextmanager
def collect_archive_contents(
    image: SifImage, record: Record | None, wishes: ExportOptions
) -> Iterator[ArchiveContents]:
    # The project's present names count too, so one that was forgotten can be added after the run.
    names = [*project_secret_names(record["directory"] if record else str(Path.cwd()))]
    names += record.get("secret_names", ()) if record else ()
    with work_folder("exports") as folder, using_secret_names(names):
        pack = ArchiveContents(wishes, folder)
        if record:
            pack.add_run(record)
        pack.check(frozen_files(image, folder / "image"))
        yield pack


def write_archive(image: SifImage, name: str, pack: ArchiveContents, file: Path) -> None:
    _require_space(
        file.absolute().parent, image.size + sum(f.stat().st_size for f in pack.files.values())
    )
    if sha256_of(image.path) != image.sha256:
        raise EzpzError(f"{image.path} no longer matches its digest; copy or build it again")
    text = _README.format(sha256=image.sha256, file=file.name)
    if RECORD in pack.files:
        text += _ABOUT_THE_RUN.format(folder=file.name.removesuffix(".tar"))
        text += _about_what_it_lacks(pack.public)
    with work_folder("exports") as folder:
        (readme := folder / "README.txt").write_text(text, encoding="utf-8")
        files = {readme.name: readme, **dict(sorted(pack.files.items()))}
        digests = {inside: sha256_of(path) for inside, path in files.items()}
        digests |= {inside: f"link {target}" for inside, target in pack.links.items()}
        manifest = {
            "format": ARCHIVE_FORMAT,
            "name": name if is_image_tag(name) else None,
            "sha256": image.sha256,
            "files": dict(sorted(digests.items())),
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        if (folder / MANIFEST).stat().st_size > JSON_LIMIT:  # No import would read it.
            raise EzpzError(f"{file} would have too many files; pack its inputs in a tar file")
        with atomic_write(file.absolute()) as partial, tarfile.open(partial, "w") as archive:
            for inside, target in pack.links.items():
                link = tarfile.TarInfo(inside)
                link.type, link.linkname = tarfile.SYMTYPE, target
                archive.addfile(link)
            for inside, path in {MANIFEST: folder / MANIFEST, **files, _IMAGE: image.path}.items():
                _add_file(archive, inside, path)


def _about_what_it_lacks(record: Record) -> str:
    listed, lines = record.get("inputs") or {"named": []}, []
    for name, why in record["lacks"].items():
        is_named = inputs.is_named(listed, name) or name in record["command"]
        lines.append(f"{name}{', which the command names' * is_named}: {why}")
    lines += hf_revisions.downloads(listed.get("hub", {}))
    lines += [f"{name} as it ran: a secret was taken out" for name in record["packed_as_edited"]]
    lines += [f"the value of {k}: a secret" for k, v in record["exports"].items() if HIDDEN in v]
    if any(HIDDEN in word for word in record["command"]):
        lines.append(f"a secret in the command, where it says {HIDDEN}: give the command after --")
    if not record.get("inputs"):
        lines.append("any data and models: the record does not list them")
    items = "".join(f"- {escape_line(line)}\n" for line in lines)
    return (items and f"\nThe archive lacks:\n{items}") + _NEVER_LISTED


def _add_file(archive: tarfile.TarFile, name: str, path: Path) -> None:
    """It names no owner, and has the same mode whatever the author's umask."""
    entry, status = tarfile.TarInfo(name), path.stat()
    entry.size, entry.mtime = status.st_size, int(status.st_mtime)
    entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
    with path.open("rb") as content:
        archive.addfile(entry, content)


def _files_in(folder: Path) -> dict[str, str]:
    """Return each file's digest and each link's target."""
    files = {}
    for path in entries_in(folder):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            files[name] = f"link {os.readlink(path)}"  # noqa: PTH115 (verbatim)
        elif name not in (MANIFEST, _IMAGE):
            files[name] = sha256_of(path)
    return files


def _require_space(folder: Path, size: int) -> None:
    remove_abandoned_writes(existing := nearest_existing(folder))
    if (free := free_bytes(existing)) < size:
        raise EzpzError(
            f"{size / 1e6:,.0f} MB are needed and {existing} has {free / 1e6:,.0f} MB free; "
            "clear it, or use a larger disk"
        )


def import_archive(
    file: Path, store: Store, tag: str | None, into: Path | None
) -> tuple[SifImage, Path | None]:
    """Return the image and the run's folder. Nothing changes unless the whole archive is sound."""
    if not file.is_file():
        raise EzpzError(f"there is no archive {file}; check its path")
    into = into or Path(file.name.removesuffix(".gz").removesuffix(".tar"))
    store.require_writable()
    store.remove_abandoned()
    _require_space(store.home, file.stat().st_size)
    store.make_folder(store.cache)
    with work_folder("imports", parent=store.cache) as folder, file.open("rb") as stream:
        try:
            unpack_tar(stream, top := folder / "top", is_gzip=file.suffix == ".gz")
        except EzpzError as error:
            raise _damaged(file, str(error).rpartition("; ")[0]) from None
        if link := next((path.name for path in top.iterdir() if path.is_symlink()), None):
            raise _damaged(file, f"its {link} is a link, which may lead out of its folder")
        manifest = _read_manifest(top, file)
        if differing := diff_mappings(manifest["files"], _files_in(top)):
            raise _damaged(file, f"{next(iter(differing))} is not as it was packed")
        sif = top / _IMAGE
        if not sif.is_file() or sha256_of(sif) != manifest["sha256"]:
            raise _damaged(file, "its image does not match its digest")
        check_image_tag(tag := tag or manifest["name"] or f"imported:{manifest['sha256'][:12]}")
        has_run = RECORD in manifest["files"]
        if has_run:
            _check_run(top, file)
            if os.path.lexists(into):
                raise EzpzError(f"{into} exists; remove it, or choose another with --into")
            sif = sif.rename(folder / _IMAGE)
            try:
                shutil.copytree(top, into, symlinks=True)
            except OSError:
                shutil.rmtree(into, ignore_errors=True)
                raise
            store.make_folder(store.runs)
            name = f"imported-{manifest['files'][RECORD][:12]}-{os.getuid()}.json"
            with private_write(store.runs / name) as copy:
                shutil.copyfile(top / RECORD, copy)
        return store.add(sif, tag), into if has_run else None


def _check_run(top: Path, file: Path) -> None:
    try:
        record = read_record(top / RECORD)
    except EzpzError as error:
        raise EzpzError(str(error).replace(str(top / RECORD), f"in {file}")) from None
    if not Path(os.path.normpath(record["directory"])).is_relative_to(record["code"]["root"]):
        raise _damaged(file, "its record's directory leads out of its code")
    # git runs what a repository's settings name, as soon as a prompt or an editor looks at it.
    if any(
        name.lower() == ".git" for _, folders, names in os.walk(top) for name in (*folders, *names)
    ):
        raise _damaged(file, "it holds a .git, which no export packs")
    (top / CODE).mkdir(exist_ok=True)


def _damaged(file: Path, cause: str) -> EzpzError:
    return EzpzError(f"cannot import {file}: {cause}; download or export it again")


def _read_manifest(top: Path, file: Path) -> dict[str, Any]:
    try:
        manifest = read_json(top / MANIFEST)
        if (format_version(manifest) or manifest["format"]) > ARCHIVE_FORMAT:
            raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
        if not isinstance(manifest["name"], str | None):
            raise _damaged(file, f"the name in its {MANIFEST} is no text")
        return {
            "name": manifest["name"],
            "sha256": str(manifest["sha256"]),
            "files": dict(manifest["files"]),
        }
    except LimitError as error:
        raise _damaged(file, str(error).rpartition("/")[2].rpartition(";")[0]) from None
    except (ValueError, KeyError, TypeError):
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
