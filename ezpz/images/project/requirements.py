"""pip's requirements files."""

import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.text import read_text
from ezpz.images.indexes import Index, as_url
from ezpz.images.pins import URL_USER
from ezpz.images.project import pyproject
from ezpz.images.project.needs import Needs, checked, is_path, name_in, parse

_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_HARMLESS = ("--prefer-binary", "--only-binary", "--require-hashes", "--trusted-host")
_DEEPEST = 50


def read_requirements(file: Path, root: Path, needs: Needs, chain: Sequence[Path] = ()) -> None:
    add_lines(_whole_lines(read_text(file)), file, root, needs, chain)


def _whole_lines(text: str) -> Iterator[tuple[int, str]]:
    first, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first = first if joined else number
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1] + " "
        else:
            yield first, joined + line
            joined = ""


def add_lines(
    lines: Iterable[tuple[int, str]],
    file: Path,
    root: Path,
    needs: Needs,
    chain: Sequence[Path] = (),
) -> None:
    """`lines` are numbered. `chain` has the files that led here."""
    for number, line in lines:
        place = f"{file.name}, line {number}"
        if "\0" in line:
            raise EzpzError(f"{place} is not text; name a requirements file")
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip()
        match = _OPTION.fullmatch(line)
        option, value = match.groups() if match else ("-e", line)
        if not line or option in _HARMLESS:
            continue
        if option in ("-e", "--editable"):
            is_folder = match and not is_path(value) and os.path.isdir(root / value)  # noqa: PTH112
            _add_package(f"./{value}" if is_folder else value, place, root, needs)
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            other = (file.parent / value.strip("'\"")).resolve()
            if not os.path.isfile(other):  # noqa: PTH113 (any text)
                raise EzpzError(f"{place}: there is no file {other.name[:80]}; check its path")
            if len(chain) > _DEEPEST:
                raise EzpzError(f"{place}: over {_DEEPEST} files include each other; join them")
            if other not in chain:
                into = needs if option in ("-r", "--requirement") else Needs()
                read_requirements(other, root, into, [*chain, other])
                if into is not needs:
                    needs.constraints += into.packages + into.constraints
                    needs.indexes += into.indexes
        elif option in _INDEX_OPTIONS and value:
            _add_index(option, value.strip("'\""), place, file.parent, needs)
        elif option == "--pre":
            needs.allows_prereleases = True
        else:
            remedy = (
                "list that package under compile in ezpz.toml"
                if option == "--no-binary"
                else "remove it"
            )
            raise EzpzError(f"{place} has the option {option}, which a lock cannot hold; {remedy}")


def _add_index(option: str, location: str, place: str, folder: Path, needs: Needs) -> None:
    if URL_USER.search(location) or "${" in location:
        raise EzpzError(
            f"{place}: the address after {option} has a password or a variable, which a lock "
            "cannot hold; write it without, and keep your login in ~/.netrc"
        )
    is_flat, is_default = option in ("-f", "--find-links"), option in ("-i", "--index-url")
    needs.indexes.append(Index(as_url(location, folder), is_flat=is_flat, is_default=is_default))


def _own_extras(line: str, root: Path) -> list[str] | None:
    """Return None unless the line names the project itself, as `pip freeze` does in three ways."""
    text, _, extras = line.partition("[") if line.endswith("]") else (line, "", "")
    url = urllib.parse.urlsplit(text.rpartition(" @ ")[2])
    if is_path(text) or url.scheme == "file":
        is_own = (root / urllib.parse.unquote(url.path)).resolve() == root.resolve()
    else:
        egg = dict(urllib.parse.parse_qsl(url.fragment)).get("egg")
        is_own = egg is not None and canonicalize_name(egg) == pyproject.own_name(root)
    return re.findall(r"[\w.-]+", extras) if is_own else None


def _add_package(line: str, place: str, root: Path, needs: Needs) -> None:
    if (extras := _own_extras(line, root)) is not None:  # Its code is imported live.
        needs.own_mentions.append(extras)
        return
    if "/" in line and not is_path(line) and os.path.isdir(root / line):  # noqa: PTH112 (any text)
        line = f"./{line}"
    requirement = parse(checked(line, place))
    if name_in(line) == "pkg-resources":  # Ubuntu's pip freezes it, and no index has it.
        return
    if requirement and requirement.url and requirement.url.startswith("file:///"):
        # What `pip freeze` writes for a package that conda installed.
        path = Path(urllib.parse.unquote(requirement.url.removeprefix("file://")))
        if not os.path.exists(path):  # noqa: PTH110 (any text)
            needs.refusals.append(
                f"{place}: {requirement.name} is to come from {path}, which is not here; write "
                f"{requirement.name}==VERSION, as `pip list --format=freeze` does"
            )
            line = requirement.name
    needs.packages.append(line)
