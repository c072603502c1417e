"""The store: the folders of EZPZ_HOME, and the images and tags in it.

An image's file is named by its SHA-256 and never changes; a tag, such as `ezpz:cpu`, points at one.
A submitted run pins the tags for its jobs, and a running job leases its file against removal.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ezpz.common import files, text
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.common.text import SETTINGS_LIMIT, LimitError
from ezpz.sif import read_sif_metadata, squashfs_offset

TAG_FORMAT = 1
REGISTRY_URI = re.compile(r"(docker|oras|library)://(.+)")
RUN_FOLDER_VARIABLE = "EZPZ_RUN_FOLDER"
"""In a job of a submitted run: that run's folder, whose `tags` overrule the store's."""

_TAG = re.compile(r"([A-Za-z0-9][\w.-]{0,99}):(\w[\w.-]{0,99})", re.ASCII)
_DIGEST_PREFIX = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")
_LEASE_RENEW_SECONDS, _LEASE_EXPIRY_SECONDS = 60, 600
_SYSTEM_FOLDERS = (
    *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "run", "sbin", "sys"),
    *("usr", "venv", "env", "ezpz", "python"),
)
_USUALLY_FILLED = ("app", "opt", "root", "var", "workspace")  # Assumed if listing an image fails.
_LISTING_DEPTH = 4


@dataclass(frozen=True)
class SifImage:
    """A container image in a SIF file, inside or outside ezpz's image store."""

    name: str
    path: Path
    sha256: str
    size: int
    metadata: Mapping[str, Any]

    @property
    def vendor(self) -> str | None:
        """The GPU vendor that the image is for, or None if ezpz did not build it."""
        return self.metadata.get("vendor")

    @property
    def is_tagged(self) -> bool:
        """Whether the image has a name other than its digest."""
        return not self.sha256.startswith(self.name)

    @property
    def is_stored(self) -> bool:
        """Whether the image's SIF file is in one of ezpz's image stores."""
        return self.path.match(f"images/{self.sha256}.sif")

    def verify(self) -> None:
        """Hash the image's file again, and raise if it has changed."""
        if (found := sha256_of(self.path)) != self.sha256:
            raise EzpzError(
                f"{self.path} has the SHA-256 {found}, not {self.sha256}; "
                "import or pull it again, or build it with --no-cache"
            )

    def inspect_facts(self) -> dict[str, Any]:
        """Return the facts about the image that `ezpz image inspect` shows."""
        identity = {"name": self.name, "path": str(self.path), "sha256": self.sha256}
        brief = {name: value for name, value in self.metadata.items() if name != "system_packages"}
        return {**identity, "vendor": None, "size": self.size, **brief}


class Store:
    """The folder where ezpz keeps a user's container images, their tags, caches and run records."""

    def __init__(self, home: Path | None = None, env: Mapping[str, str] = os.environ) -> None:
        """Open the store in `home` alone, or else the one in `env` with its shared stores."""
        import platformdirs

        chosen = home or env.get("EZPZ_HOME") or platformdirs.user_data_dir("ezpz")
        self.home = expand_user(chosen).absolute()
        self.cache = self.home / "cache"
        self.runs = self.home / "runs"
        self.shared: list[Store] = []  # A group's stores, which are only read.
        self.unreadable_homes: list[Path] = []
        self._images = self.home / "images"
        self._tags = self.home / "tags"
        self._run = None if home else submitted_run_folder(env)
        for folder in [] if home else filter(None, env.get("EZPZ_SHARED_HOMES", "").split(":")):
            other = Store(Path(folder))
            if os.access(other.home, os.R_OK | os.X_OK):
                self.shared.append(other)
            else:
                self.unreadable_homes.append(other.home)

    def resolve(self, reference: str) -> SifImage:
        """Return the image for a tag, a digest's first 12 or more digits, or a SIF's path.

        Any of them may end in @sha256:DIGEST, which the image must then have.
        """
        path = expand_user(reference)
        name, has_digest, digest = reference.rpartition("@sha256:")
        if has_digest and not path.is_file():
            return self._resolve_with_digest(name, digest.lower())
        if image := self.find(reference):
            return image
        if not path.is_file():
            raise self._unknown_image_error(reference)
        metadata = read_sif_metadata(path)
        path = path.resolve()
        return SifImage(reference, path, self._cached_sha256(path), path.stat().st_size, metadata)

    def find(self, reference: str) -> SifImage | None:
        """Return the image in ezpz's store with this tag or digest, or None.

        In a job from `ezpz submit`, a tag means what it did at the submission, or at its first use.
        """
        if not (self._run and is_image_tag(reference)):
            return self._find(reference)
        if digest := read_pinned_tags(self._run).get(reference):
            if image := self._find(digest):
                return replace(image, name=reference)
            raise EzpzError(
                f"{reference} was sha256:{digest[:12]} when the run was submitted, and the "
                "store now lacks that; get it with `ezpz image import`, or submit the run again"
            )
        if image := self._find(reference):
            self._pin_for_run(reference, image.sha256)
        return image

    def images(self, on_skip: Callable[[str], None] = lambda _: None) -> list[SifImage]:
        """Return the container images, tagged ones first. `on_skip` is told of unreadable tags."""
        digests = self._read_tags(on_skip)
        stored = {file.stem for file in self._images.glob("*.sif")}
        tagged = [(digest, tag) for tag, digest in digests.items() if digest in stored]
        untagged = [(digest, digest[:12]) for digest in sorted(stored - {*digests.values()})]
        return [self._open_even_if_damaged(digest, name) for digest, name in tagged + untagged]

    def tags(self) -> list[str]:
        """Return the image tags in this ezpz store, without those of stores shared with it."""
        return sorted(f"{file.parent.name}:{file.stem}" for file in self._tags.glob("*/*.json"))

    def add(self, sif: Path, tag: str) -> SifImage:
        """Move a SIF file into ezpz's image store, and give it a tag."""
        digest = sha256_of(sif)
        with self.write(self._sif(digest)) as partial:
            shutil.move(sif, partial)
        return self.tag(digest, tag)

    def tag(self, digest: str, tag: str) -> SifImage:
        """Point a tag at the stored image with this digest."""
        with self.write(self._tag_file(tag)) as partial:
            partial.write_text(json.dumps({"format": TAG_FORMAT, "sha256": digest}) + "\n")
        _removal_marker(self._sif(digest)).unlink(missing_ok=True)
        self._pin_for_run(tag, digest)
        return self._open(digest, tag)

    def remove(self, reference: str, check: Callable[[str], None] = lambda _: None) -> str | None:
        """Remove an image tag, or a digest with all its tags. Return the digest if no tag is left.

        The SIF file is then deleted too, once no job uses it. `check` gets that digest first, and
        may raise to keep everything as it is.
        """
        unreadable: list[str] = []
        digests = self._read_tags(unreadable.append)
        if reference in digests:
            digest, doomed = digests[reference], {reference}
        elif digest := self._complete_digest(reference):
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
        if _is_leased(self._sif(digest)):
            with self.write(_removal_marker(self._sif(digest))) as partial:
                partial.touch()
        else:
            self._sif(digest).unlink(missing_ok=True)
        for cached in self.cache.glob(f"*/{digest}*"):
            with suppress(OSError):
                cached.unlink()
        return digest

    def remove_abandoned_files(self) -> None:
        """Delete the files that killed builds, imports and jobs left in ezpz's image store."""
        for folder in (self._images, self.cache / "layers"):
            files.remove_abandoned_writes(folder)
        files.clear_work_folders("imports", self.cache)
        for sif in self._images.glob("*.sif"):
            _finish_removal(sif)

    def pin_tags_for_run(self, run: Path) -> None:
        """Save every image tag's digest in a submitted run's folder, for all of its jobs to use."""
        (run / "tags").mkdir()
        tags: dict[str, str] = {}
        for store in (*reversed(self.shared), self):
            tags |= store._read_tags(lambda _: None)
        if self._run:
            tags |= read_pinned_tags(self._run)
        for tag, digest in tags.items():
            _pin_tag(run, tag, digest)

    def require_writable(self) -> None:
        """Raise unless this user can write to ezpz's image store."""
        existing = files.nearest_existing_path(self.home)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise EzpzError(f"cannot write to {existing}; point EZPZ_HOME at a folder of yours")

    def make_folder(self, folder: Path) -> None:
        """Create a folder in ezpz's image store, with the store's permissions and group."""
        files.make_shared_folder(folder, self.home)

    def write(self, file: Path, is_durable: bool = True) -> AbstractContextManager[Path]:
        """Write a file in ezpz's image store atomically, with the store's permissions and group."""
        return files.atomic_write_shared(file, self.home, is_durable)

    def _sif(self, digest: str) -> Path:
        return self._images / f"{digest}.sif"

    def _tag_file(self, tag: str) -> Path:
        name, _, version = tag.partition(":")
        return self._tags / name / f"{version}.json"

    def _find(self, reference: str) -> SifImage | None:
        if _TAG.fullmatch(reference) and os.path.lexists(self._tag_file(reference)):
            return self._open(self._read_tag(reference), reference)
        if digest := self._complete_digest(reference):
            return self._open(digest)
        return next(filter(None, (store.find(reference) for store in self.shared)), None)

    def _resolve_with_digest(self, name: str, digest: str) -> SifImage:
        if not _DIGEST_PREFIX.fullmatch(digest):
            remedy = "give at least its first 12 hex digits"
            raise EzpzError(f"{name}@sha256:{digest} has no digest; {remedy}")
        is_bare = ":" not in name and not expand_user(name).is_file()
        image = self.find(digest) if is_bare else self.resolve(name)
        if image and image.sha256.startswith(digest):
            return image
        cause = f"{name} is sha256:{image.sha256[:12]}, not" if image else "the store lacks"
        pinned = f"sha256:{digest[:12]}"
        remedy = "get that one with `ezpz image import` or `ezpz image pull`"
        if self.find(digest):
            remedy = f"`--image {pinned}` runs the pinned one, which is still in the store"
        raise EzpzError(f"{cause} the pinned {pinned}; {remedy}")

    def _complete_digest(self, prefix: str) -> str:
        match = _DIGEST_PREFIX.fullmatch(prefix)
        return next((f.stem for f in self._images.glob(f"{match[1]}*.sif")), "") if match else ""

    def _pin_for_run(self, tag: str, digest: str) -> None:
        if self._run:
            with suppress(OSError):  # The run's folder may be gone.
                _pin_tag(self._run, tag, digest)

    def _read_tags(self, on_skip: Callable[[str], None]) -> dict[str, str]:
        digests = {}
        for folder in (self._tags, *self._tags.glob("*")):
            if os.path.lexists(folder) and not os.access(folder, os.R_OK):
                on_skip(_unreadable(folder))
        for tag in self.tags():
            try:
                digests[tag] = self._read_tag(tag)
            except EzpzError as error:
                on_skip(str(error))
        return digests

    def _read_tag(self, tag: str) -> str:
        file = self._tag_file(tag)
        try:
            record = text.parse_json(text.read_bytes(file, SETTINGS_LIMIT), file)
            if (text.read_format_number(record) or record["format"]) > TAG_FORMAT:
                raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
            return str(record["sha256"])
        except OSError:
            raise EzpzError(_unreadable(file)) from None
        except LimitError:
            raise
        except (ValueError, KeyError, TypeError):
            raise EzpzError(f"{file} is damaged; delete it and build {tag} again") from None

    def _open(self, digest: str, tag: str | None = None) -> SifImage:
        sif = self._sif(digest)
        if not sif.exists():
            raise EzpzError(f"the file of {tag} is gone ({sif}); build the image again")
        return SifImage(tag or digest[:12], sif, digest, sif.stat().st_size, read_sif_metadata(sif))

    def _open_even_if_damaged(self, digest: str, name: str) -> SifImage:
        try:
            return self._open(digest, name)
        except (EzpzError, OSError):  # One bad file must not hide the rest, or block its rebuild.
            sif = self._sif(digest)
            state = "(damaged)" if os.access(sif, os.R_OK) else "(unreadable)"
            return SifImage(name, sif, digest, sif.stat().st_size, {"vendor": state})

    def _cached_sha256(self, path: Path) -> str:
        """Hash a SIF outside the store once, and not at every launch."""
        status = path.stat()
        identity = (str(path), status.st_ino, status.st_size, status.st_ctime_ns)
        cached = self.cache / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()
        with suppress(ValueError):
            return text.read_text(cached, SETTINGS_LIMIT)
        digest = sha256_of(path)
        with suppress(OSError), self.write(cached) as partial:  # The store may be read-only.
            partial.write_text(digest)
        return digest

    def _unknown_image_error(self, reference: str) -> EzpzError:
        looks_like_file = reference.endswith(".sif") or "/" in reference
        cause = f"no image file {reference}" if looks_like_file else f"unknown image {reference!r}"
        known = ", ".join(tag for store in (self, *self.shared) for tag in store.tags()) or "none"
        known += "".join(f"; {home} cannot be read" for home in self.unreadable_homes)
        name, _, vendor = reference.partition(":")
        vendor = vendor if vendor in ("cuda", "rocm", "xpu") else "cpu"
        remedy = f"`ezpz image build {vendor}` builds ezpz:{vendor}"
        in_project = any((top / "ezpz.toml").is_file() for top in (Path.cwd(), *Path.cwd().parents))
        if in_project and name != "ezpz" and not looks_like_file:
            remedy = "`ezpz lock && ezpz image build` builds this project's"
        return EzpzError(f"{cause} (known images in {self.home}: {known}); {remedy}")


class PathsInImage:
    """Tells which paths exist inside an image, so that no bind mount hides them."""

    def __init__(self, image: SifImage | None, find_unsquashfs: Callable[[], str]) -> None:
        self._image, self._find_unsquashfs = image, find_unsquashfs

    def has(self, path: str) -> bool:
        """Whether the image has this absolute path. This is a guess if it cannot be listed."""
        parts = Path(path).parts[1:]
        is_runtime_state = parts[:2] in (("var", "run"), ("var", "lock"))
        if not parts or parts[0] in _SYSTEM_FOLDERS or is_runtime_state:
            return True
        if self._listing is None:
            return len(parts) == 1 or parts[0] in _USUALLY_FILLED
        return "/".join(parts[:_LISTING_DEPTH]) in self._listing

    @functools.cached_property
    def _listing(self) -> frozenset[str] | None:
        if not self._image:
            return None
        store, sif = Store(), self._image.path
        cached = store.cache / "paths" / self._image.sha256
        with suppress(OSError):
            return frozenset(cached.read_text(encoding="utf-8").split("\n"))
        try:
            argv = [self._find_unsquashfs(), "-offset", str(squashfs_offset(sif)), "-ls"]
            listed = run_command([*argv, "-dest", "top", "-excludes", sif, *_SYSTEM_FOLDERS])
        except (EzpzError, OSError):
            return None
        if listed.returncode:
            return None
        lines = (line for line in listed.stdout.split("\n") if line.count("/") <= _LISTING_DEPTH)
        paths = sorted(line.removeprefix("top/") for line in lines if line.startswith("top/"))
        with suppress(OSError), store.write(cached, is_durable=False) as partial:
            partial.write_text("\n".join(paths), encoding="utf-8")
        return frozenset(paths)


def expand_user(path: str | Path) -> Path:
    """Expand `~` in a path. Unlike `Path.expanduser`, this leaves an unknown user's as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unreadable(path: Path) -> str:
    return f"{path} cannot be read; ask its owner to open it with `chmod g+rX`"


def is_image_tag(name: str) -> bool:
    """Whether an image's name has the form NAME:TAG, and is neither a file nor a digest."""
    is_file_or_digest = name.endswith(".sif") or _DIGEST_PREFIX.fullmatch(name)
    return bool(_TAG.fullmatch(name)) and not is_file_or_digest


def check_image_tag(tag: str) -> None:
    """Raise unless an image's name has the form NAME:TAG."""
    if not is_image_tag(tag):
        raise EzpzError(f"{tag!r} is not an image name; write NAME:TAG, such as paper:v1")


def tag_for_registry_image(source: str, store: Store) -> str:
    """Return the tag under which to store an image that is pulled from a registry.

    org/a_b and org_a/b would have the same tag, so whichever comes second gets a longer one.
    """
    match = re.fullmatch(r"(?:\w+://)?(.*?)(?:[:@]([^/]*))?", source, re.DOTALL)
    assert match
    name, version = (
        re.sub(r"[^\w.-]", "_", part, flags=re.ASCII)[-99:].lstrip("_.-")
        for part in (match[1], match[2] or "latest")
    )
    for one in (store, *store.shared):
        with suppress(FileNotFoundError, PermissionError):
            if (one.home / "sources" / name / version).read_text() != _registry_name(source):
                mark = hashlib.sha256(_registry_name(source).encode()).hexdigest()[:12]
                return f"{name[-80:].lstrip('_.-')}-{mark}:{version}"
    return f"{name}:{version}"


def record_registry_source(source: str, tag: str, store: Store) -> None:
    """Record which registry image a tag was pulled from, so that no other one takes that tag."""
    with store.write(store.home / "sources" / tag.replace(":", "/")) as partial:
        partial.write_text(_registry_name(source))


def _registry_name(source: str) -> str:
    return source.rpartition("://")[2].removesuffix(":latest")


def encode_run_folder(folder: Path) -> str:
    """Encode a run's folder for EZPZ_RUN_FOLDER, since `qsub -v` takes no commas or quotes."""
    return quote(os.fsencode(folder))


def submitted_run_folder(env: Mapping[str, str] = os.environ) -> Path | None:
    """Return the folder that `ezpz submit` made for the run of the current batch job, if any."""
    value = env.get(RUN_FOLDER_VARIABLE)
    return Path(unquote(value, errors="surrogateescape")) if value else None


def read_pinned_tags(run: Path) -> dict[str, str]:
    """Return each image tag's digest as it was saved in a run's folder for its batch jobs."""
    return {file.name: text.read_text(file) for file in (run / "tags").glob("*:*")}


def _pin_tag(run: Path, tag: str, digest: str) -> None:
    (run / "tags").mkdir(exist_ok=True)
    with files.atomic_write(run / "tags" / tag, is_durable=False) as partial:
        partial.write_text(digest)


@contextmanager
def lease_image_file(sif: Path) -> Iterator[None]:
    """Keep `ezpz image rm` from deleting an image's file while a job may need it for a retry.

    This has no effect if the user cannot write to the image's folder.
    """
    lease, has_ended = sif.with_name(f".{sif.stem}.lease.{files.host_pid_tag()}"), threading.Event()

    def renew() -> None:
        while not has_ended.wait(_LEASE_RENEW_SECONDS):
            with suppress(OSError):
                lease.touch()

    with suppress(OSError):
        lease.touch()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        with suppress(OSError):
            lease.unlink()
        _finish_removal(sif)


def _removal_marker(sif: Path) -> Path:
    """Return the file whose presence says that the SIF is to go with its last lease."""
    return sif.with_name(f".{sif.stem}.removed")


def _is_leased(sif: Path) -> bool:
    for lease in sif.parent.glob(f".{sif.stem}.lease.*"):
        with suppress(OSError, ValueError):
            if not files.is_writer_dead(lease, lease.suffix[1:], _LEASE_EXPIRY_SECONDS):
                return True
            lease.unlink()
    return False


def _finish_removal(sif: Path) -> None:
    with suppress(OSError):
        if _removal_marker(sif).exists() and not _is_leased(sif):
            sif.unlink(missing_ok=True)
            _removal_marker(sif).unlink()
