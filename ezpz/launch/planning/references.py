"""Turns what follows `--image` into an image: the store's, a file, or someone else's."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.engines.base import Engine, RegistryTransfer
from ezpz.images.commands import no_progress
from ezpz.images.sources import REMOTE, remember_source, tag_for
from ezpz.images.store import Image, Store

_OCI_NAME = re.compile(r"[A-Za-z0-9][\w./:@-]*", re.ASCII)


class EngineImage(NamedTuple):
    """An image that Docker or Podman has, or will pull."""

    name: str
    sha256: str = ""
    vendor: None = None
    metadata: Mapping[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "path": None, "sha256": None, "vendor": None, "size": None}


def find_image(
    reference: str,
    gpu_vendor: str | None,
    engine: Callable[[], Engine],
    scratch: Path,
    env: Mapping[str, str],
) -> Image | EngineImage:
    """`engine` is called only for an image that is not in the store. The rest is for a download."""
    store = Store()
    if reference == "ezpz":
        reference = f"ezpz:{gpu_vendor or 'cpu'}"
    remote = REMOTE.fullmatch(reference)
    try:
        return store.resolve(reference)
    except EzpzError as error:
        name = remote[2] if remote else reference
        unpinned = reference.partition("@sha256:")[0]
        is_ours = unpinned.partition(":")[0] == "ezpz" or unpinned.endswith(".sif")
        is_ours |= unpinned.startswith("sha256:") or unpinned in store.tags()
        if (is_ours and not remote) or not _OCI_NAME.fullmatch(name) or os.path.lexists(reference):
            raise
        if (found := engine()).has_store:
            return EngineImage(name)
        if not remote:
            raise EzpzError(
                f"{error}. For a registry's image, write docker://{name}; "
                "for one in Docker or Podman, add --engine"
            ) from None
    # Once, so that all nodes and later jobs get the same bytes.
    if image := store.find(tag := tag_for(reference, store)):
        return image
    print(f"ezpz: fetching {reference} into the store as {tag}", file=sys.stderr, flush=True)
    image = found.pull(store, reference, tag, RegistryTransfer(scratch, env, no_progress))
    remember_source(reference, tag, store)
    return image
