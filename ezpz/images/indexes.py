"""Package indexes that a project names itself, beside those of pip's configuration."""

import os
import re
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ezpz.images.pins import URL_USER

_PYPI_HOSTS = ("pypi.org", "pypi.python.org")


class Index(NamedTuple):
    url: str
    name: str = ""
    """uv finds an index's credentials by its name."""
    is_flat: bool = False
    """Whether it is one page or folder of files, as for pip's --find-links."""
    is_explicit: bool = False
    """Whether only the packages that are tied to it come from it."""
    is_default: bool = False
    """Whether it takes PyPI's place."""

    @property
    def is_page(self) -> bool:
        """Whether it is links on the web, which often hold old copies of PyPI's packages."""
        return self.is_flat and not self.url.startswith("file:")


def as_url(location: str, folder: Path) -> str:
    """Return an index's address, given that or a path from `folder`."""
    if "://" in location:
        return location
    return Path(os.path.normpath(folder / location.removeprefix("file:"))).as_uri()


def is_same(one: str, other: str) -> bool:
    return URL_USER.sub("", one).rstrip("/") == URL_USER.sub("", other).rstrip("/")


def is_pypi(url: str) -> bool:
    return _host(url) in _PYPI_HOSTS


def is_pytorchs(url: str) -> bool:
    return _host(url) == "download.pytorch.org"


def torch_build(url: str) -> str:
    """Return the build of torch that one of PyTorch's indexes holds, as `cu126`, or nothing."""
    found = re.search(r"/whl/(cpu|xpu|cu\d+|rocm[\d.]+)(/|$)", url)
    return found[1] if found and is_pytorchs(url) else ""


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2].lower()


def write_indexes(indexes: Iterable[Index], root: Path) -> str:
    """Return a lock's lines for them, without credentials or this machine's paths."""
    lines = set()
    for index in indexes:
        url = URL_USER.sub("", index.url)
        if url.startswith("file://"):
            path = urllib.parse.unquote(url.removeprefix("file://"))
            url = "file:" + urllib.parse.quote(os.path.relpath(path, root))
        lines.add(f"# {'find-links' if index.is_flat else 'extra-index-url'}: {url}\n")
    return "".join(sorted(lines))


def pip_options(lock_text: str, root: Path) -> list[str]:
    """Return the options that show pip a lock's indexes. The lock's hashes choose the files."""
    found = re.findall(r"^# (find-links|extra-index-url): (\S+)$", lock_text, re.MULTILINE)
    return [
        f"--{option}={url if '://' in url else as_url(urllib.parse.unquote(url), root)}"
        for option, url in found
    ]
