"""Asks uv what `uv sync` would install in a project. None of its files is changed."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, parse_toml, read_toml
from ezpz.images.indexes import Index, as_url
from ezpz.images.pins import Pin
from ezpz.images.project import pyproject
from ezpz.images.project.pinned import Pinned, anchored, read_pinned
from ezpz.images.project.pyproject import items, table
from ezpz.images.resolver import Resolver
from ezpz.images.uv_process import Uv, UvFailed

_NO_SOLUTION = 1
"""uv's exit status when it could try, and found none."""


class UvProject:
    def __init__(
        self, root: Path, python: str, extras: Sequence[str], groups: Sequence[str], uv: Uv
    ) -> None:
        self._root, self._python, self._uv = root, python, uv
        self._top = pyproject.workspace_of(root) or root
        self._selection = [*(f"--extra={x}" for x in extras), *(f"--group={x}" for x in groups)]
        own, top = (table(pyproject.read_pyproject(one), "tool", "uv") for one in (root, self._top))
        config = read_toml(self._top / "uv.toml") if (self._top / "uv.toml").is_file() else {}
        self.settings: dict[str, Any] = top | config
        self.indexes = [*_indexes(own, root), *_indexes(self.settings, self._top)]
        self.members = pyproject.members_of(self._top)
        self.has_source_for_torch = any("torch" in table(one, "sources") for one in (own, top))

    def export(self) -> dict[str, Pinned]:
        """Return the packages that uv.lock has for the chosen extras and groups."""
        argv = ["export", "--frozen", "--format=pylock.toml", "--no-default-groups"]
        if self._top != self._root:
            argv.append(f"--package={pyproject.own_name(self._root)}")
        try:
            text = self._uv.run([*argv, *self._selection], self._top, {})
        except UvFailed as error:
            raise EzpzError(
                f"uv cannot export uv.lock ({error.cause}); run `uv lock`, or correct `extras` "
                "and `groups` in ezpz.toml"
            ) from None
        pinned = read_pinned(parse_toml(text, "uv's export"), self._top / "uv.lock", self._python)
        return anchored(pinned, self._top)

    def is_lock_stale(self) -> bool:
        """Whether uv would lock again. With no Python that suits the project it cannot tell."""
        try:
            self._uv.run(["lock", "--check", "--offline"], self._root, {})
        except UvFailed as error:
            return error.status == _NO_SOLUTION and "Failed to build" not in error.cause
        return False

    def torch(self, resolver: Resolver, preferred: Mapping[str, Pin]) -> Pinned | None:
        """Return the torch that its source in `[tool.uv.sources]` gives."""
        return self._compile(resolver, ["--no-deps"], preferred).get("torch")

    def resolve(
        self,
        resolver: Resolver,
        preferred: Mapping[str, Pin],
        without: Collection[str],
        settings: Mapping[str, Any],
    ) -> dict[str, Pinned]:
        """Return what uv resolves for the project, but for `without` and what only they need."""
        (file := self._uv.folder / "excludes.txt").write_text("\n".join(without))
        return self._compile(resolver, [f"--excludes={file}"], preferred, settings)

    def _compile(
        self,
        resolver: Resolver,
        options: Sequence[str],
        preferred: Mapping[str, Pin],
        settings: Mapping[str, Any] | None = None,
    ) -> dict[str, Pinned]:
        options = [pyproject.FILE, *self._selection, *options]
        attempts = self._uv.pips_indexes_last(any(one.is_default for one in self.indexes))
        found = resolver.compile(options, preferred, attempts, self._root, settings)
        return {
            name: Pinned(pin.version, pin.url, found.origins.get(name, ""))
            for name, pin in found.pins.items()
        }


def _indexes(settings: Mapping[str, Any], folder: Path) -> list[Index]:
    found = [
        Index(
            as_url(str(get_nested(one, "url")), folder),
            get_nested(one, "name") or "",
            is_flat=get_nested(one, "format") == "flat",
            is_explicit=bool(get_nested(one, "explicit")),
            is_default=bool(get_nested(one, "default")),
        )
        for one in items(settings, "index")
    ]
    if url := settings.get("index-url"):
        found.append(Index(as_url(str(url), folder), is_default=True))
    found += [Index(as_url(str(url), folder)) for url in items(settings, "extra-index-url")]
    links = items(settings, "find-links")
    return [*found, *(Index(as_url(str(url), folder), is_flat=True) for url in links)]
