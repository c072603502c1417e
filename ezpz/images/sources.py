"""Images in registries, and their names in the store."""

import contextlib
import hashlib
import re
from pathlib import Path

from ezpz.images.store import Store

REMOTE = re.compile(r"(docker|oras|library)://(.+)")


def tag_for(source: str, store: Store) -> str:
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


def remember_source(source: str, tag: str, store: Store) -> None:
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
