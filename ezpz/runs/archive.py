"""Writes and imports archives: one tar file with an image, and perhaps a run's record and files.

Its manifest has every file's digest. An archive may come from anyone, so an import checks all of
it before it changes anything.
"""

import contextlib
import json
import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz.common import files, secrets
from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_one_line
from ezpz.common.text import JSON_LIMIT, LimitError, read_format_number, read_json
from ezpz.images.contents import diff_mappings
from ezpz.runs.export import CODE, RECORD, ArchiveContents, ExportOptions, walk_files_and_links
from ezpz.runs.hf_revisions import hf_download_hints
from ezpz.runs.inputs import is_input_in_command
from ezpz.runs.record import Record, read_record
from ezpz.store import SifImage, Store, check_image_tag, is_image_tag, sha256_of
from ezpz.yeet.archive import unpack_tar

MANIFEST = "ezpz-archive.json"

_FORMAT = 1
_IMAGE = "image.sif"
_README = """\
This archive was made by ezpz. image.sif is an Apptainer image with the SHA-256
{sha256}.

    ezpz image import {file}
"""
_README_OF_A_RUN = """\
    ezpz rerun {folder}

record.json describes one run in that image, and code/ holds that run's code. The rerun compares
its numbers with those in metrics/, if the run logged any.
{lacks}
Unless git tracks them or the command names them, ezpz neither packs nor lists a project's hidden
files, logs, environments and results, or files elsewhere that the code opens by itself.
"""


@contextlib.contextmanager
def collect_archive_contents(
    image: SifImage, record: Record | None, options: ExportOptions, env: Mapping[str, str]
) -> Iterator[ArchiveContents]:
    """Gather and check the files for `ezpz image export`. Some exist only in the `with` block."""
    # The project's present names count too, so one that was forgotten can be added after the run.
    names = [*secrets.project_secret_names(record["directory"] if record else str(Path.cwd()))]
    names += record.get("secret_names", ()) if record else ()
    with files.work_folder("exports") as folder, secrets.using_secret_names(names):
        contents = ArchiveContents(options, folder, env)
        if record:
            contents.add_run(record)
        contents.refuse_secrets(image)
        yield contents


def write_image_archive(image: SifImage, name: str, contents: ArchiveContents, file: Path) -> None:
    """Write an image and a run's files to a tar file. Importing it tags the image as `name`."""
    size = image.size + sum(path.stat().st_size for path in contents.files.values())
    _require_space(file.absolute().parent, size)
    if sha256_of(image.path) != image.sha256:
        raise EzpzError(f"{image.path} no longer matches its digest; copy or build it again")
    readme = _README.format(sha256=image.sha256, file=file.name)
    if contents.public_record:
        lacks = _describe_lacks(contents.public_record)
        readme += _README_OF_A_RUN.format(folder=file.name.removesuffix(".tar"), lacks=lacks)
    with files.work_folder("exports") as folder:
        (folder / "README.txt").write_text(readme, encoding="utf-8")
        paths = {"README.txt": folder / "README.txt", **dict(sorted(contents.files.items()))}
        digests = {inside: sha256_of(path) for inside, path in paths.items()}
        digests |= {inside: f"link {target}" for inside, target in contents.links.items()}
        manifest = {
            "format": _FORMAT,
            "name": name if is_image_tag(name) else None,
            "sha256": image.sha256,
            "files": dict(sorted(digests.items())),
        }
        if (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n") > JSON_LIMIT:
            raise EzpzError(f"{file} would have too many files; pack its inputs in a tar file")
        with files.atomic_write(file.absolute()) as partial, tarfile.open(partial, "w") as archive:
            for inside, target in contents.links.items():
                link = tarfile.TarInfo(inside)
                link.type, link.linkname = tarfile.SYMTYPE, target
                archive.addfile(link)
            for inside, path in {MANIFEST: folder / MANIFEST, **paths, _IMAGE: image.path}.items():
                # An entry names no owner, and has the same mode whatever the author's umask.
                entry, status = tarfile.TarInfo(inside), path.stat()
                entry.size, entry.mtime = status.st_size, int(status.st_mtime)
                entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
                with path.open("rb") as content:
                    archive.addfile(entry, content)


def _describe_lacks(record: Record) -> str:
    listed, lines, hidden = record.get("inputs") or {}, [], secrets.HIDDEN
    for name, why in record["lacks"].items():
        is_named = is_input_in_command(listed, name) or name in record["command"]
        lines.append(f"{name}, which the command names: {why}" if is_named else f"{name}: {why}")
    lines += hf_download_hints(listed.get("hub", {}))
    lines += [f"{name} as it ran: a secret was taken out" for name in record["packed_as_edited"]]
    lines += [f"the value of {k}: a secret" for k, v in record["exports"].items() if hidden in v]
    if any(hidden in word for word in record["command"]):
        lines.append(f"a secret in the command, where it says {hidden}: give the command after --")
    if not listed:
        lines.append("any data and models: the record does not list them")
    items = "".join(f"- {escape_one_line(line)}\n" for line in lines)
    return f"\nThe archive lacks:\n{items}" if items else ""


def _require_space(folder: Path, size: int) -> None:
    existing = files.nearest_existing_path(folder)
    files.remove_abandoned_writes(existing)
    if (free := files.free_bytes(existing)) < size:
        raise EzpzError(
            f"{size / 1e6:,.0f} MB are needed and {existing} has {free / 1e6:,.0f} MB free; "
            "clear it, or use a larger disk"
        )


def import_archive(
    file: Path, store: Store, tag: str | None, into: Path | None
) -> tuple[SifImage, Path | None]:
    """Load a tar file from `ezpz image export`. Return its image, and its run's unpacked folder."""
    if not file.is_file():
        raise EzpzError(f"there is no archive {file}; check its path")
    into = into or Path(file.name.removesuffix(".gz").removesuffix(".tar"))
    store.require_writable()
    store.remove_abandoned_files()
    _require_space(store.home, file.stat().st_size)
    store.make_folder(store.cache)
    with files.work_folder("imports", parent=store.cache) as folder:
        top = folder / "top"
        manifest = _unpack_and_verify(file, top)
        tag = tag or manifest["name"] or f"imported:{manifest['sha256'][:12]}"
        check_image_tag(tag)
        sif = (top / _IMAGE).rename(folder / _IMAGE)
        if RECORD not in manifest["files"]:
            return store.add(sif, tag), None
        _check_run(top, file)
        if os.path.lexists(into):
            raise EzpzError(f"{into} exists; remove it, or choose another with --into")
        try:
            shutil.copytree(top, into, symlinks=True)
        except OSError:
            shutil.rmtree(into, ignore_errors=True)
            raise
        store.make_folder(store.runs)  # A record there keeps the image from `ezpz image rm`.
        name = f"imported-{manifest['files'][RECORD][:12]}-{os.getuid()}.json"
        with files.atomic_write_private(store.runs / name) as copy:
            shutil.copyfile(top / RECORD, copy)
        return store.add(sif, tag), into


def _unpack_and_verify(file: Path, top: Path) -> dict[str, Any]:
    """Unpack an archive into `top`, check every digest, and return the manifest."""
    try:
        with file.open("rb") as stream:
            unpack_tar(stream, top, is_gzip=file.suffix == ".gz")
    except EzpzError as error:
        raise _damaged(file, str(error).rpartition("; ")[0]) from None
    for link in filter(Path.is_symlink, top.iterdir()):
        raise _damaged(file, f"its {link.name} is a link, which may lead out of its folder")
    manifest = _read_manifest(top, file)
    names = {str(path.relative_to(top)) for path in walk_files_and_links(top)} - {MANIFEST, _IMAGE}
    for name in diff_mappings(manifest["files"], {name: _digest_of(top / name) for name in names}):
        raise _damaged(file, f"{name} is not as it was packed")
    if _digest_of(top / _IMAGE) != manifest["sha256"]:
        raise _damaged(file, "its image does not match its digest")
    return manifest


def _digest_of(path: Path) -> str | None:
    """Return what the manifest would say of a file or link, or None if there is neither."""
    if path.is_symlink():
        return f"link {os.readlink(path)}"  # noqa: PTH115 (verbatim)
    return sha256_of(path) if path.is_file() else None


def _check_run(top: Path, file: Path) -> None:
    try:
        record = read_record(top / RECORD)
    except EzpzError as error:
        raise EzpzError(str(error).replace(str(top / RECORD), f"in {file}")) from None
    if not Path(os.path.normpath(record["directory"])).is_relative_to(record["code"]["root"]):
        raise _damaged(file, "its record's directory leads out of its code")
    # git runs what a repository's settings name, as soon as a prompt or an editor looks at it.
    for _, folders, names in os.walk(top):
        if ".git" in map(str.lower, [*folders, *names]):
            raise _damaged(file, "it holds a .git, which no export packs")
    (top / CODE).mkdir(exist_ok=True)


def _damaged(file: Path, cause: str) -> EzpzError:
    return EzpzError(f"cannot import {file}: {cause}; download or export it again")


def _read_manifest(top: Path, file: Path) -> dict[str, Any]:
    try:
        manifest = read_json(top / MANIFEST)
        if (read_format_number(manifest) or manifest["format"]) > _FORMAT:
            raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
        if not isinstance(manifest["name"], str | None):
            raise _damaged(file, f"the name in its {MANIFEST} is no text")
        return {**manifest, "sha256": str(manifest["sha256"]), "files": dict(manifest["files"])}
    except LimitError as error:
        raise _damaged(file, str(error).rpartition("/")[2].rpartition(";")[0]) from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(file, f"it has no readable {MANIFEST}") from None


def code_edited_since_import(folder: Path) -> list[str]:
    """Return the source files changed or removed since `ezpz image import` unpacked `folder`."""
    packed = _read_manifest(folder, folder)["files"]
    code = (name for name in packed if name.startswith(f"{CODE}/"))
    return [name for name in code if _digest_of(folder / name) != packed[name]]
