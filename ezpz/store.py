"""The image store. Files are named by their SHA-256 and never change; tags point at them."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ezpz.common.errors import EzpzError
from ezpz.common.files import (
    atomic_write,
    clear_work_folders,
    is_abandoned,
    make_shared_folder,
    nearest_existing,
    process_tag,
    remove_abandoned_writes,
    shared_write,
)
from ezpz.common.text import (
    SETTINGS_LIMIT,
    LimitError,
    format_version,
    parse_json,
    read_bytes,
    read_text,
)
from ezpz.images.recipe import known_vendors
from ezpz.project.code import find_project_root
from ezpz.sif import read_sif_metadata, squashfs_offset

# MERGED ezpz.images.leases
# Keeps an image's file in the store while a job may need it for another attempt.

_RENEW_SECONDS, _LAPSE_SECONDS = 60, 600


def removal_note(sif: Path) -> Path:
    """It says that the file is to go with its last lease."""
    return sif.with_name(f".{sif.stem}.removed")


def is_leased(sif: Path) -> bool:
    for lease in sif.parent.glob(f".{sif.stem}.lease.*"):
        with contextlib.suppress(OSError, ValueError):
            if not is_abandoned(lease, lease.suffix[1:], _LAPSE_SECONDS):
                return True
            lease.unlink()
    return False


def finish_removal(sif: Path) -> None:
    with contextlib.suppress(OSError):
        if removal_note(sif).exists() and not is_leased(sif):
            sif.unlink(missing_ok=True)
            removal_note(sif).unlink()


@contextlib.contextmanager
def lease_image_file(sif: Path) -> Iterator[None]:
    """In a store that this user cannot write, it does nothing."""
    lease, has_ended = sif.with_name(f".{sif.stem}.lease.{process_tag()}"), threading.Event()

    def renew() -> None:
        while not has_ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                lease.touch()

    with contextlib.suppress(OSError):
        lease.touch()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        with contextlib.suppress(OSError):
            lease.unlink()
        finish_removal(sif)


# MERGED ezpz.images.store
# The image store. Files are named by their SHA-256 and never change; tags point at them.

TAG_FORMAT = 1
RUN_FOLDER_VARIABLE = "EZPZ_RUN_FOLDER"
"""In a job of a submitted run: that run's folder, whose `tags` overrule the store's."""

_TAG = re.compile(r"([A-Za-z0-9][\w.-]{0,99}):(\w[\w.-]{0,99})", re.ASCII)
_DIGEST_PREFIX = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


@dataclass(frozen=True)
class SifImage:
    name: str
    path: Path
    sha256: str
    size: int
    metadata: Mapping[str, Any]

    @property
    def vendor(self) -> str | None:
        return self.metadata.get("vendor")

    @property
    def is_tagged(self) -> bool:
        return not self.sha256.startswith(self.name)

    @property
    def is_stored(self) -> bool:
        return self.path.match(f"images/{self.sha256}.sif")

    def describe(self) -> dict[str, Any]:
        identity = {"name": self.name, "path": str(self.path), "sha256": self.sha256}
        brief = {name: value for name, value in self.metadata.items() if name != "system_packages"}
        return {**identity, "vendor": None, "size": self.size, **brief}


def is_image_tag(name: str) -> bool:
    return (
        bool(_TAG.fullmatch(name))
        and not name.endswith(".sif")
        and not _DIGEST_PREFIX.fullmatch(name)
    )


def check_image_tag(tag: str) -> None:
    if not is_image_tag(tag):
        raise EzpzError(f"{tag!r} is not an image name; write NAME:TAG, such as paper:v1")


def expand_user(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encode_run_folder(folder: Path) -> str:
    """Return the value for `RUN_FOLDER_VARIABLE`. `qsub -v` takes no commas or quotes."""
    return quote(os.fsencode(folder))


def submitted_run_folder() -> Path | None:
    value = os.environ.get(RUN_FOLDER_VARIABLE)
    return Path(unquote(value, errors="surrogateescape")) if value else None


def read_pinned_tags(run: Path) -> dict[str, str]:
    """Return the digest of each tag that the submitted run in this folder has pinned."""
    return {file.name: read_text(file) for file in (run / "tags").glob("*:*")}


def _pin(run: Path, tag: str, digest: str) -> None:
    (run / "tags").mkdir(exist_ok=True)
    with atomic_write(run / "tags" / tag, is_durable=False) as partial:
        partial.write_text(digest)


def _closed(path: Path) -> str:
    return f"{path} cannot be read; ask its owner to open it with `chmod g+rX`"


class Store:
    def __init__(self, home: Path | None = None) -> None:
        import platformdirs

        chosen = home or os.environ.get("EZPZ_HOME") or platformdirs.user_data_dir("ezpz")
        self.home = expand_user(chosen).absolute()
        self.cache = self.home / "cache"
        shared = [] if home else filter(None, os.environ.get("EZPZ_SHARED_HOMES", "").split(":"))
        self.shared: list[Store] = []
        """A group's stores, which are only read."""
        self.unreadable_homes: list[Path] = []
        for other in (Store(Path(folder)) for folder in shared):
            if os.access(other.home, os.R_OK | os.X_OK):
                self.shared.append(other)
            else:
                self.unreadable_homes.append(other.home)
        self.runs = self.home / "runs"
        self._files = self.home / "images"
        self._tags = self.home / "tags"
        self._run = None if home else submitted_run_folder()

    def resolve(self, reference: str) -> SifImage:
        """Return the image for a tag, a digest or its first 12 digits, or a SIF's path.

        Any of them may end in @sha256:DIGEST, which it must then have.
        """
        name, pinned, digest = reference.rpartition("@sha256:")
        if pinned and not expand_user(reference).is_file():
            return self._pinned(name, digest.lower())
        if image := self.find(reference):
            return image
        path = expand_user(reference)
        if path.is_file():
            metadata = read_sif_metadata(path)
            path = path.resolve()
            return SifImage(reference, path, self._digest(path), path.stat().st_size, metadata)
        raise self._unknown(reference)

    def _pinned(self, name: str, digest: str) -> SifImage:
        if not _DIGEST_PREFIX.fullmatch(digest):
            raise EzpzError(
                f"{name}@sha256:{digest} has no digest; give at least its first 12 hex digits"
            )
        is_bare = ":" not in name and not expand_user(name).is_file()
        image = self.find(digest) if is_bare else self.resolve(name)
        if image and image.sha256.startswith(digest):
            return image
        cause = f"{name} is sha256:{image.sha256[:12]}, not" if image else "the store lacks"
        remedy = (
            f"`--image sha256:{digest[:12]}` runs the pinned one, which is still in the store"
            if self.find(digest)
            else "get that one with `ezpz image import` or `ezpz image pull`"
        )
        raise EzpzError(f"{cause} the pinned sha256:{digest[:12]}; {remedy}")

    def require_writable(self) -> None:
        existing = nearest_existing(self.home)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise EzpzError(f"cannot write to {existing}; point EZPZ_HOME at a folder of yours")

    def make_folder(self, folder: Path) -> None:
        make_shared_folder(folder, self.home)

    def write(self, file: Path, is_durable: bool = True) -> AbstractContextManager[Path]:
        """Whatever the writer's umask, the store's own permissions and group hold."""
        return shared_write(file, self.home, is_durable)

    def pin_tags(self, run: Path) -> None:
        """Note in a run's folder what every tag points at now, for all of its jobs."""
        (run / "tags").mkdir()
        stores = [*reversed(self.shared), self]
        tags = {k: v for store in stores for k, v in store._digests(lambda _: None).items()}
        for tag, digest in (tags | (read_pinned_tags(self._run) if self._run else {})).items():
            _pin(run, tag, digest)

    def find(self, reference: str) -> SifImage | None:
        """In a submitted run's job, a tag means what it did at the submission or first use."""
        if not (self._run and is_image_tag(reference)):
            return self._find(reference)
        if digest := read_pinned_tags(self._run).get(reference):
            if not (image := self._find(digest)):
                raise EzpzError(
                    f"{reference} was sha256:{digest[:12]} when the run was submitted, and the "
                    "store now lacks that; get it with `ezpz image import`, or submit the run again"
                )
            return replace(image, name=reference)
        if image := self._find(reference):
            self._pin_for_run(reference, image.sha256)
        return image

    def _pin_for_run(self, tag: str, digest: str) -> None:
        with suppress(OSError):  # The run's folder may be gone.
            if self._run:
                _pin(self._run, tag, digest)

    def _find(self, reference: str) -> SifImage | None:
        if _TAG.fullmatch(reference) and os.path.lexists(self._tag_file(reference)):
            return self._stored(self._read_tag(reference), reference)
        if digest := self._complete(reference):
            return self._stored(digest)
        return next(filter(None, (store.find(reference) for store in self.shared)), None)

    def _complete(self, prefix: str) -> str:
        match = _DIGEST_PREFIX.fullmatch(prefix)
        return (
            next((file.stem for file in self._files.glob(f"{match[1]}*.sif")), "") if match else ""
        )

    def images(self, on_skip: Callable[[str], None] = lambda _: None) -> list[SifImage]:
        """Return every tagged image, then the files that rebuilds left without a tag."""
        digests = self._digests(on_skip)
        files = {file.stem for file in self._files.glob("*.sif")}
        named = [(digest, tag) for tag, digest in digests.items() if digest in files]
        unnamed = [(digest, digest[:12]) for digest in sorted(files - {*digests.values()})]
        return [self._listed(digest, name) for digest, name in named + unnamed]

    def _digests(self, on_skip: Callable[[str], None]) -> dict[str, str]:
        """Return what each readable tag points at."""
        digests = {}
        for folder in (self._tags, *self._tags.glob("*")):
            if os.path.lexists(folder) and not os.access(folder, os.R_OK):
                on_skip(_closed(folder))
        for tag in self.tags():
            try:
                digests[tag] = self._read_tag(tag)
            except EzpzError as error:
                on_skip(str(error))
        return digests

    def _listed(self, digest: str, name: str) -> SifImage:
        """One damaged file must not hide the rest, or block its own rebuild."""
        try:
            return self._stored(digest, name)
        except (EzpzError, OSError):
            path = self._files / f"{digest}.sif"
            state = "(damaged)" if os.access(path, os.R_OK) else "(unreadable)"
            return SifImage(name, path, digest, path.stat().st_size, {"vendor": state})

    def tags(self) -> list[str]:
        return sorted(f"{file.parent.name}:{file.stem}" for file in self._tags.glob("*/*.json"))

    def remove_abandoned(self) -> None:
        """Free the space that killed builds and imports took."""
        for folder in (self._files, self.cache / "layers"):
            remove_abandoned_writes(folder)
        clear_work_folders("imports", self.cache)
        for sif in self._files.glob("*.sif"):
            finish_removal(sif)

    def add(self, sif: Path, tag: str) -> SifImage:
        digest = sha256_of(sif)
        with self.write(self._files / f"{digest}.sif") as partial:
            shutil.move(sif, partial)
        return self.tag(digest, tag)

    def tag(self, digest: str, tag: str) -> SifImage:
        with self.write(self._tag_file(tag)) as partial:
            partial.write_text(json.dumps({"format": TAG_FORMAT, "sha256": digest}) + "\n")
        removal_note(self._files / f"{digest}.sif").unlink(missing_ok=True)
        self._pin_for_run(tag, digest)
        return self._stored(digest, tag)

    def remove(self, reference: str, check: Callable[[str], None] = lambda _: None) -> str | None:
        """Remove a tag, or a digest with all its tags.

        A file goes with its last tag, or later if a job still needs it, and then its digest is
        returned. `check` gets that digest first, and may raise to keep everything as it is.
        """
        unreadable: list[str] = []
        digests = self._digests(unreadable.append)
        if reference in digests:
            digest, doomed = digests[reference], {reference}
        elif digest := self._complete(reference):
            doomed = {tag for tag in digests if digests[tag] == digest}
        elif reference in self.tags():
            self._tag_file(reference).unlink()
            return None
        else:
            raise EzpzError(f"the store has no image {reference!r}; see `ezpz image list`")
        may_have_other_tag = unreadable and is_image_tag(reference)
        stays = may_have_other_tag or any(digests[tag] == digest for tag in digests.keys() - doomed)
        if not stays:
            check(digest)
        for tag in doomed:
            self._tag_file(tag).unlink()
        if stays:
            return None
        if is_leased(sif := self._files / f"{digest}.sif"):
            with self.write(removal_note(sif)) as partial:
                partial.touch()
        else:
            sif.unlink(missing_ok=True)
        for memo in self.cache.glob(f"*/{digest}*"):
            with suppress(OSError):
                memo.unlink()
        return digest

    def _tag_file(self, tag: str) -> Path:
        name, _, version = tag.partition(":")
        return self._tags / name / f"{version}.json"

    def _read_tag(self, tag: str) -> str:
        file = self._tag_file(tag)
        try:
            record = parse_json(read_bytes(file, SETTINGS_LIMIT), file)
            if (format_version(record) or record["format"]) > TAG_FORMAT:
                raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
            return str(record["sha256"])
        except OSError:
            raise EzpzError(_closed(file)) from None
        except LimitError:
            raise
        except (ValueError, KeyError, TypeError):
            raise EzpzError(f"{file} is damaged; delete it and build {tag} again") from None

    def _stored(self, digest: str, tag: str | None = None) -> SifImage:
        path = self._files / f"{digest}.sif"
        if not path.exists():
            raise EzpzError(f"the file of {tag} is gone ({path}); build the image again")
        return SifImage(
            tag or digest[:12], path, digest, path.stat().st_size, read_sif_metadata(path)
        )

    def _digest(self, path: Path) -> str:
        """Hash a SIF outside the store once, not at every launch."""
        status = path.stat()
        identity = (str(path), status.st_ino, status.st_size, status.st_ctime_ns)
        memo = self.cache / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()
        with suppress(ValueError):
            return read_text(memo, SETTINGS_LIMIT)
        digest = sha256_of(path)
        with suppress(OSError), self.write(memo) as partial:  # The home may be read-only.
            partial.write_text(digest)
        return digest

    def _unknown(self, reference: str) -> EzpzError:
        looks_like_file = reference.endswith(".sif") or "/" in reference
        cause = f"no image file {reference}" if looks_like_file else f"unknown image {reference!r}"
        known = ", ".join(tag for store in (self, *self.shared) for tag in store.tags()) or "none"
        known += "".join(f"; {home} cannot be read" for home in self.unreadable_homes)
        name, _, vendor = reference.partition(":")
        vendor = vendor if vendor in known_vendors() else "cpu"
        remedy = f"`ezpz image build {vendor}` builds ezpz:{vendor}"
        if name != "ezpz" and not looks_like_file and find_project_root(Path.cwd()):
            remedy = "`ezpz lock && ezpz image build` builds this project's"
        return EzpzError(f"{cause} (known images in {self.home}: {known}); {remedy}")


# MERGED from ezpz.images.paths

_SYSTEM = (
    *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "run", "sbin", "sys"),
    *("usr", "venv", "env", "ezpz", "python"),
)
_DEPTH = 4
# Where an image cannot be listed.
_USUALLY_FILLED = ("app", "opt", "root", "var", "workspace")


class ImagePaths:
    def __init__(self, image: SifImage | None, find_unsquashfs: Callable[[], str]) -> None:
        self._image, self._find_unsquashfs = image, find_unsquashfs

    def has(self, path: str) -> bool:
        parts = Path(path).parts[1:]
        if not parts or parts[0] in _SYSTEM or parts[:2] in (("var", "run"), ("var", "lock")):
            return True
        if self._listing is None:
            return len(parts) == 1 or parts[0] in _USUALLY_FILLED
        return "/".join(parts[:_DEPTH]) in self._listing

    @functools.cached_property
    def _listing(self) -> frozenset[str] | None:
        if not self._image:
            return None
        cached = Store().cache / "paths" / self._image.sha256
        with contextlib.suppress(OSError):
            return frozenset(cached.read_text(encoding="utf-8").split("\n"))
        try:
            offset = str(squashfs_offset(self._image.path))
            argv = [self._find_unsquashfs(), "-offset", offset, "-ls", "-dest", "top", "-excludes"]
            listed = subprocess.run(
                [*argv, self._image.path, *_SYSTEM],
                capture_output=True,
                errors="replace",
                check=True,
            )
        except (EzpzError, OSError, subprocess.CalledProcessError):
            return None
        lines = (line for line in listed.stdout.split("\n") if line.startswith("top/"))
        paths = sorted(line.removeprefix("top/") for line in lines if line.count("/") <= _DEPTH)
        with contextlib.suppress(OSError), Store().write(cached, is_durable=False) as partial:
            partial.write_text("\n".join(paths), encoding="utf-8")
        return frozenset(paths)


# MERGED from ezpz.images.sources

REGISTRY_URI = re.compile(r"(docker|oras|library)://(.+)")


def tag_for_registry_image(source: str, store: Store) -> str:
    """Return a name for the store that no other registry's or project's image has there.

    org/a_b and org_a/b have the same plain name, so whichever comes second gets a longer one.
    """
    plain = _plain_tag(source)
    for one in (store, *store.shared):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if _source_file(one, plain).read_text() != _identity(source):
                name, _, version = plain.partition(":")
                mark = hashlib.sha256(_identity(source).encode()).hexdigest()[:12]
                return f"{name[-80:].lstrip('_.-')}-{mark}:{version}"
    return plain


def record_registry_source(source: str, tag: str, store: Store) -> None:
    with store.write(_source_file(store, tag)) as partial:
        partial.write_text(_identity(source))


def _source_file(store: Store, tag: str) -> Path:
    return store.home / "sources" / tag.replace(":", "/")


def _identity(source: str) -> str:
    return source.rpartition("://")[2].removesuffix(":latest")


def _plain_tag(source: str) -> str:
    match = re.fullmatch(r"(?:\w+://)?(.*?)(?:[:@]([^/]*))?", source, re.DOTALL)
    assert match
    parts = (match[1], match[2] or "latest")
    return ":".join(
        re.sub(r"[^\w.-]", "_", part, flags=re.ASCII)[-99:].lstrip("_.-") for part in parts
    )
