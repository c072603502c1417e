"""pip's requirements files."""

import glob
import json
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, locate_in_file, read_text, read_toml
from ezpz.images.recipe import URL_CREDENTIALS

# MERGED ezpz.images.indexes
# Package indexes that a project names itself, beside those of pip's configuration.

_PYPI_HOSTS = ("pypi.org", "pypi.python.org")


class PackageIndex(NamedTuple):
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


def index_url_of(location: str, folder: Path) -> str:
    """Return an index's address, given that or a path from `folder`."""
    if "://" in location:
        return location
    return Path(os.path.normpath(folder / location.removeprefix("file:"))).as_uri()


def is_same_index(one: str, other: str) -> bool:
    return URL_CREDENTIALS.sub("", one).rstrip("/") == URL_CREDENTIALS.sub("", other).rstrip("/")


def is_pypi_url(url: str) -> bool:
    return _host(url) in _PYPI_HOSTS


def is_pytorch_index(url: str) -> bool:
    return _host(url) == "download.pytorch.org"


def torch_build_of_index(url: str) -> str:
    """Return the build of torch that one of PyTorch's indexes holds, as `cu126`, or nothing."""
    found = re.search(r"/whl/(cpu|xpu|cu\d+|rocm[\d.]+)(/|$)", url)
    return found[1] if found and is_pytorch_index(url) else ""


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2].lower()


def format_index_lines(indexes: Iterable[PackageIndex], root: Path) -> str:
    """Return a lock's lines for them, without credentials or this machine's paths."""
    lines = set()
    for index in indexes:
        url = URL_CREDENTIALS.sub("", index.url)
        if url.startswith("file://"):
            path = urllib.parse.unquote(url.removeprefix("file://"))
            url = "file:" + urllib.parse.quote(os.path.relpath(path, root))
        lines.add(f"# {'find-links' if index.is_flat else 'extra-index-url'}: {url}\n")
    return "".join(sorted(lines))


def pip_index_options(lock_text: str, root: Path) -> list[str]:
    """Return the options that show pip a lock's indexes. The lock's hashes choose the files."""
    found = re.findall(r"^# (find-links|extra-index-url): (\S+)$", lock_text, re.MULTILINE)
    return [
        f"--{option}={url if '://' in url else index_url_of(urllib.parse.unquote(url), root)}"
        for option, url in found
    ]


# MERGED ezpz.images.project.needs
# What a project's files ask for, in pip's terms.

_URL = re.compile(r"[a-z][a-z+]*://|file:")


@dataclass
class ListedDependencies:
    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was read otherwise than it is written."""
    python: str | None = None
    """The versions that a conda file allows."""
    name: str | None = None
    own_mentions: list[list[str]] = field(default_factory=list)
    """The extras of each mention of the project itself, whose requirements its tool lists."""
    indexes: list[PackageIndex] = field(default_factory=list)
    pylocks: list[Path] = field(default_factory=list)
    allows_prereleases: bool = False
    refusals: list[str] = field(default_factory=list)
    """Why no new lock can be made. One that exists still builds."""


def is_path_requirement(line: str) -> bool:
    return line.startswith((".", "/")) or (line.endswith((".whl", ".tar.gz")) and ":" not in line)


def as_path_requirement(path: str) -> str:
    return path if path.startswith((".", "/")) else f"./{path}"


def parse_requirement(line: str) -> Requirement | None:
    """Return None for a path or a bare URL, whose name only its metadata has."""
    return None if is_path_requirement(line) or _URL.match(line) else Requirement(line)


def requirement_name(line: str) -> str:
    requirement = parse_requirement(line)
    return canonicalize_name(requirement.name) if requirement else ""


def check_requirement(line: str, place: str) -> str:
    try:
        parse_requirement(line)
    except InvalidRequirement as error:
        cause = str(error).partition("\n")[0]
        shown = re.sub(r"(?<=://)[^@\s]+@", "", line[:4096])[:80]
        raise EzpzError(
            f"{place}: cannot read {shown!r} ({cause}); write it as NAME, NAME==1.2 or NAME @ URL"
        ) from None
    return line


def image_marker_values(python: str) -> dict[str, str]:
    """Return the values that a requirement's condition has in an image."""
    return {
        "python_version": python,
        "python_full_version": f"{python}.99",
        "implementation_name": "cpython",
        "implementation_version": f"{python}.99",
        "platform_python_implementation": "CPython",
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": os.uname().machine.replace("arm64", "aarch64"),
    }


def marker_applies(
    marker: Marker | None, python: str, extras: Collection[str] = (), groups: Collection[str] = ()
) -> bool:
    """Whether a condition is true in an image that has these extras and dependency groups."""
    if marker is None:
        return True
    chosen = {canonicalize_name(extra) for extra in extras}

    def decide(match: re.Match[str]) -> str:
        is_true = (canonicalize_name(match[2]) in chosen) == (match[1] == "==")
        return f'os_name {"==" if is_true else "!="} "posix"'

    # `packaging` compares `extra` with one name, and Poetry's locks with all that are chosen.
    text = re.sub(r'\bextra ([=!]=) "([^"]*)"', decide, str(marker))
    values = {**image_marker_values(python), "extras": chosen, "dependency_groups": set(groups)}
    try:
        return Marker(text).evaluate(values, "lock_file")  # type: ignore[arg-type]
    except (UndefinedComparison, UndefinedEnvironmentName, KeyError) as error:
        raise EzpzError(f"cannot tell whether `{marker}` holds ({error}); correct it") from None


# MERGED ezpz.images.project.pyproject
# Which tool a project belongs to, and what its `pyproject.toml` states outright.
#
# Every launch reads this, also from someone else's archive, so nothing here runs a program.

PYPROJECT_FILE = "pyproject.toml"
SETUP_FILES = ("setup.py", "setup.cfg")
TOOL_LOCK_FILES = {
    "uv": ("uv.lock", "pylock.toml"),
    "poetry": ("poetry.lock", "pylock.toml"),
    "pdm": ("pdm.lock", "pylock.toml"),
    "pip": ("pylock.toml",),
}


def read_pyproject(root: Path) -> dict[str, Any]:
    return read_toml(root / PYPROJECT_FILE) if (root / PYPROJECT_FILE).is_file() else {}


def toml_table(data: Any, *keys: str) -> dict[str, Any]:
    """Return a nested table of pyproject.toml, which is empty if there is none."""
    found = get_nested(data, *keys)
    if not isinstance(found, dict | None):
        raise EzpzError(
            f"{PYPROJECT_FILE}: {'.'.join(keys)} is no table; write it as [{'.'.join(keys)}]"
        )
    return found or {}


def toml_list(data: Any, *keys: str) -> list[Any]:
    """Return a nested list of pyproject.toml, which is empty if there is none."""
    found = get_nested(data, *keys)
    if not isinstance(found, list | None):
        raise EzpzError(f'{PYPROJECT_FILE}: {".".join(keys)} is no list; write it as ["a", "b"]')
    return found or []


def is_python_package(root: Path) -> bool:
    """Whether a tool can say what the project itself requires."""
    data = read_pyproject(root)
    signs = {"setup.py": r"\b(setuptools|distutils|skbuild)\b", "setup.cfg": r"(?m)^\[options\]"}
    return (
        "project" in data
        or any(get_nested(data, "tool", *keys) for keys in (["poetry"], ["flit", "metadata"]))
        or any(
            (root / name).is_file() and re.search(sign, read_text(root / name, errors="replace"))
            for name, sign in signs.items()
        )
    )


def has_static_dependencies(data: Mapping[str, Any]) -> bool:
    """Whether `[project]` has all the requirements. A build backend may then not add to them."""
    dynamic = toml_list(data, "project", "dynamic")
    return "project" in data and not {"dependencies", "optional-dependencies"} & {*dynamic}


def detect_packaging_tool(root: Path) -> str:
    """Return uv, poetry, pdm or pip. A lock file decides, and else a table of settings."""
    data = read_pyproject(root)
    if "project" not in data:
        return "poetry" if get_nested(data, "tool", "poetry") else "pip"
    if find_uv_workspace(root):
        return "uv"
    for tool in ("uv", "poetry", "pdm"):
        if (root / TOOL_LOCK_FILES[tool][0]).is_file():
            return tool
    if toml_table(data, "tool", "poetry").keys() & {
        "dependencies",
        "group",
        "source",
        "package-mode",
    }:
        return "poetry"
    backend = str(get_nested(data, "build-system", "build-backend"))
    if (
        get_nested(data, "tool", "uv") is not None
        or (root / "uv.toml").is_file()
        or backend == "uv_build"
    ):
        return "uv"
    if toml_table(data, "tool", "pdm").keys() - {"build", "version"} or _has_pdms_pylock(root):
        return "pdm"
    return "poetry" if backend.startswith("poetry.") else "pip"


def _has_pdms_pylock(root: Path) -> bool:
    file = root / "pylock.toml"
    return file.is_file() and bool(re.search(r"""(?m)^created-by *= *["']pdm""", read_text(file)))


def find_tool_lock(root: Path) -> Path | None:
    top = find_uv_workspace(root) or root
    files = (top / name for name in TOOL_LOCK_FILES[detect_packaging_tool(root)])
    return next((file for file in files if file.is_file()), None)


def read_package_name(root: Path) -> str | None:
    data = read_pyproject(root)
    name = get_nested(data, "project", "name") or get_nested(data, "tool", "poetry", "name")
    return canonicalize_name(str(name)) if name else None


def find_uv_workspace(root: Path) -> Path | None:
    """Return the top of the uv workspace that `root` is a member of."""
    readable = (folder for folder in root.parents if os.access(folder / PYPROJECT_FILE, os.R_OK))
    return next((folder for folder in readable if root in _member_folders(folder)), None)


def uv_workspace_members(top: Path) -> set[str]:
    """Return the names of a uv workspace's packages."""
    return {name for folder in (top, *_member_folders(top)) if (name := read_package_name(folder))}


def _member_folders(top: Path) -> set[Path]:
    workspace = toml_table(read_pyproject(top), "tool", "uv", "workspace")
    members, excluded = (
        {
            Path(os.path.normpath(top / found))
            for pattern in toml_list(workspace, key)
            for found in glob.glob(str(pattern), root_dir=top, recursive=True)  # noqa: PTH207
        }
        for key in ("members", "exclude")
    )
    return members - excluded


def check_requirement_list(root: Path, lines: Any, key: str) -> list[str]:
    """Return a list of requirements from pyproject.toml, or say where it is wrong."""
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        place = locate_in_file(root / PYPROJECT_FILE, key)
        raise EzpzError(f'{place}: that is no list of texts; write ["a", "b>=1"]')
    found = []
    for line in lines:
        # PDM's and Hatch's names for the project's folder, and PDM's editable packages.
        plain = re.sub(r"file:///\$\{PROJECT_ROOT\}|\{root:uri\}", root.as_uri(), line)
        try:
            found.append(check_requirement(plain.removeprefix("-e ").strip(), PYPROJECT_FILE))
        except EzpzError:
            check_requirement(plain, locate_in_file(root / PYPROJECT_FILE, line))
    return found


def dependency_settings_json(root: Path) -> str:
    """Return all that the project's tool reads its requirements from, but for its lock."""
    data, top = read_pyproject(root), find_uv_workspace(root) or root
    project, poetry = toml_table(data, "project"), toml_table(data, "tool", "poetry")
    keys = ("name", "dependencies", "optional-dependencies", "dynamic", "requires-python")
    found: list[object] = [
        {key: project.get(key) for key in keys},
        {key: value for key, value in poetry.items() if key != "version"},
        data.get("dependency-groups"),
        *(
            get_nested(data, "tool", "pdm", key)
            for key in ("dev-dependencies", "source", "resolution")
        ),
        *(get_nested(one, "tool", "uv") for one in (data, read_pyproject(top))),
        read_toml(top / "uv.toml") if (top / "uv.toml").is_file() else None,
    ]
    if not has_static_dependencies(data):
        backends = ("setuptools", "hatch", "flit", "pdm")
        found += [data.get("build-system"), *(get_nested(data, "tool", name) for name in backends)]
        found += [read_setup_files(root)]
    return json.dumps(found, default=str, sort_keys=True)


def read_setup_files(root: Path) -> list[str]:
    """Return their texts, which may be in any encoding."""
    files = (root / name for name in SETUP_FILES)
    return [read_text(file, errors="replace") for file in files if file.is_file()]


# MERGED ezpz.images.project.requirements
# pip's requirements files.

_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_HARMLESS = ("--prefer-binary", "--only-binary", "--require-hashes", "--trusted-host")
_DEEPEST = 50


def read_requirements_file(
    file: Path, root: Path, needs: ListedDependencies, chain: Sequence[Path] = ()
) -> None:
    add_requirement_lines(_whole_lines(read_text(file)), file, root, needs, chain)


def _whole_lines(text: str) -> Iterator[tuple[int, str]]:
    first, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first = first if joined else number
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1] + " "
        else:
            yield first, joined + line
            joined = ""


def add_requirement_lines(
    lines: Iterable[tuple[int, str]],
    file: Path,
    root: Path,
    needs: ListedDependencies,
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
            is_folder = match and not is_path_requirement(value) and os.path.isdir(root / value)  # noqa: PTH112
            _add_package(f"./{value}" if is_folder else value, place, root, needs)
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            other = (file.parent / value.strip("'\"")).resolve()
            if not os.path.isfile(other):  # noqa: PTH113 (any text)
                raise EzpzError(f"{place}: there is no file {other.name[:80]}; check its path")
            if len(chain) > _DEEPEST:
                raise EzpzError(f"{place}: over {_DEEPEST} files include each other; join them")
            if other not in chain:
                into = needs if option in ("-r", "--requirement") else ListedDependencies()
                read_requirements_file(other, root, into, [*chain, other])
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


def _add_index(
    option: str, location: str, place: str, folder: Path, needs: ListedDependencies
) -> None:
    if URL_CREDENTIALS.search(location) or "${" in location:
        raise EzpzError(
            f"{place}: the address after {option} has a password or a variable, which a lock "
            "cannot hold; write it without, and keep your login in ~/.netrc"
        )
    is_flat, is_default = option in ("-f", "--find-links"), option in ("-i", "--index-url")
    needs.indexes.append(
        PackageIndex(index_url_of(location, folder), is_flat=is_flat, is_default=is_default)
    )


def _own_extras(line: str, root: Path) -> list[str] | None:
    """Return None unless the line names the project itself, as `pip freeze` does in three ways."""
    text, _, extras = line.partition("[") if line.endswith("]") else (line, "", "")
    url = urllib.parse.urlsplit(text.rpartition(" @ ")[2])
    if is_path_requirement(text) or url.scheme == "file":
        is_own = (root / urllib.parse.unquote(url.path)).resolve() == root.resolve()
    else:
        egg = dict(urllib.parse.parse_qsl(url.fragment)).get("egg")
        is_own = egg is not None and canonicalize_name(egg) == read_package_name(root)
    return re.findall(r"[\w.-]+", extras) if is_own else None


def _add_package(line: str, place: str, root: Path, needs: ListedDependencies) -> None:
    if (extras := _own_extras(line, root)) is not None:  # Its code is imported live.
        needs.own_mentions.append(extras)
        return
    if "/" in line and not is_path_requirement(line) and os.path.isdir(root / line):  # noqa: PTH112 (any text)
        line = f"./{line}"
    requirement = parse_requirement(check_requirement(line, place))
    if requirement_name(line) == "pkg-resources":  # Ubuntu's pip freezes it, and no index has it.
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
