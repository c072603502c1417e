"""Which paths an image has, so that no bind covers them."""

import contextlib
import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images.store import Image, Store
from ezpz.sif_table import file_system_offset

_SYSTEM = (
    *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "run", "sbin", "sys"),
    *("usr", "venv", "env", "ezpz", "python"),
)
_DEPTH = 4
# Where an image cannot be listed.
_USUALLY_FILLED = ("app", "opt", "root", "var", "workspace")


class ImagePaths:
    def __init__(self, image: Image | None, find_unsquashfs: Callable[[], str]) -> None:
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
            offset = str(file_system_offset(self._image.path))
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
