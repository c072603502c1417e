"""Reads how a project lists its dependencies: in pip's requirements files and pyproject.toml.

Every launch does this, even in someone else's archive, so nothing here runs a program.
"""

import glob
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, locate_in_file, read_text, read_toml
from ezpz.images.recipe import image_marker_values, normalize_package_name, without_credentials

PYPROJECT_FILE = "pyproject.toml"
SETUP_FILES = ("setup.py", "setup.cfg")
TOOL_LOCK_FILES = {
    "uv": ("uv.lock", "pylock.toml"),
    "poetry": ("poetry.lock", "pylock.toml"),
    "pdm": ("pdm.lock", "pylock.toml"),
    "pip": ("pylock.toml",),
}
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_IGNORED_OPTIONS = ("--prefer-binary", "--only-binary", "--require-hashes", "--trusted-host")
_MAX_INCLUDE_DEPTH = 50
_NumberedLines = Iterable[tuple[int, str]]

# Single requirements.


def is_path_requirement(line: str) -> bool:
    """Whether a requirement is the path of a local folder, wheel or source archive."""
    return line.startswith((".", "/")) or (line.endswith((".whl", ".tar.gz")) and ":" not in line)


def as_path_requirement(path: str) -> str:
    """Return a path in the form that pip cannot mistake for a package's name, as `./path`."""
    return path if path.startswith((".", "/")) else f"./{path}"


def parse_requirement(line: str) -> Requirement | None:
    """Parse a pip requirement. Return None for a path or a bare URL, which names no package."""
    is_unnamed = is_path_requirement(line) or re.match(r"[a-z][a-z+]*://|file:", line)
    return None if is_unnamed else Requirement(line)


def requirement_name(line: str) -> str:
    """Return the normalized package name in a pip requirement, or "" for a path or a bare URL."""
    requirement = parse_requirement(line)
    return normalize_package_name(requirement.name) if requirement else ""


def check_requirement(line: str, location: str) -> str:
    """Return a pip requirement if it is valid, or raise an error that starts with `location`."""
    try:
        parse_requirement(line)
    except InvalidRequirement as error:
        cause = str(error).partition("\n")[0]
        shown = re.sub(r"(?<=://)[^@\s]+@", "", line[:4096])[:80]
        remedy = "write it as NAME, NAME==1.2 or NAME @ URL"
        raise EzpzError(f"{location}: cannot read {shown!r} ({cause}); {remedy}") from None
    return line


def marker_applies(
    marker: Marker | None, python: str, extras: Collection[str] = (), groups: Collection[str] = ()
) -> bool:
    """Whether an environment marker is true in an image with this Python, extras and groups."""
    if marker is None:
        return True
    chosen = set(map(normalize_package_name, extras))

    def decide(match: re.Match[str]) -> str:
        is_true = (normalize_package_name(match[2]) in chosen) == (match[1] == "==")
        return f'os_name {"==" if is_true else "!="} "posix"'

    # `packaging` compares `extra` with one name, and Poetry's locks with all that are chosen.
    text = re.sub(r'\bextra ([=!]=) "([^"]*)"', decide, str(marker))
    selection = {"extras": chosen, "dependency_groups": set(groups)}
    values = image_marker_values(f"{python}.99")
    try:
        return Marker(text).evaluate({**values, **selection}, "lock_file")
    except (UndefinedComparison, UndefinedEnvironmentName, KeyError) as error:
        raise EzpzError(f"cannot tell whether `{marker}` holds ({error}); correct it") from None


# Package indexes.


class PackageIndex(NamedTuple):
    """A package index that a project names itself, besides those in pip's configuration."""

    url: str
    name: str = ""  # uv finds an index's credentials by its name.
    is_flat: bool = False  # One page or folder of files, as for pip's --find-links.
    is_explicit: bool = False  # Only the packages that are tied to it come from it.
    is_default: bool = False  # It takes PyPI's place.

    @property
    def is_find_links_page(self) -> bool:
        """Whether this is a `--find-links` web page, which often has old copies of PyPI's files."""
        return self.is_flat and not self.url.startswith("file:")


def as_index_url(location: str, folder: Path) -> str:
    """Return a package index's URL, given either that or a path relative to `folder`."""
    if "://" in location:
        return location
    return Path(os.path.normpath(folder / location.removeprefix("file:"))).as_uri()


def is_same_index(one: str, other: str) -> bool:
    """Whether two URLs name the same package index, whatever their credentials."""
    return without_credentials(one).rstrip("/") == without_credentials(other).rstrip("/")


def is_pypi_url(url: str) -> bool:
    """Whether a URL is on PyPI."""
    return _host(url) in ("pypi.org", "pypi.python.org")


def is_pytorch_index(url: str) -> bool:
    """Whether a URL is on download.pytorch.org."""
    return _host(url) == "download.pytorch.org"


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2].lower()


def format_index_lines(indexes: Iterable[PackageIndex], root: Path) -> str:
    """Return the lines that name indexes in ezpz.lock, without credentials or absolute paths."""
    lines = set()
    for index in indexes:
        url = without_credentials(index.url)
        if url.startswith("file://"):
            url = "file:" + quote(os.path.relpath(unquote(url.removeprefix("file://")), root))
        lines.add(f"# {'find-links' if index.is_flat else 'extra-index-url'}: {url}\n")
    return "".join(sorted(lines))


def pip_index_options(lock_text: str, root: Path) -> list[str]:
    """Return the options that make pip search the indexes that ezpz.lock names."""
    found = re.findall(r"^# (find-links|extra-index-url): (\S+)$", lock_text, re.MULTILINE)
    return [
        f"--{option}={url if '://' in url else as_index_url(unquote(url), root)}"
        for option, url in found
    ]


# Requirements files.


@dataclass
class ListedDependencies:
    """What a project's requirements files and conda files ask for, in pip's terms."""

    root: Path  # The project's folder, to which paths are relative.
    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)  # Debian's packages.
    indexes: list[PackageIndex] = field(default_factory=list)
    pylocks: list[Path] = field(default_factory=list)
    allows_prereleases: bool = False
    python: str | None = None  # The versions that a conda file allows.
    name: str | None = None  # That of a conda environment.
    self_references: list[list[str]] = field(default_factory=list)  # The extras of each `-e .`.
    notes: list[str] = field(default_factory=list)  # What was not taken as it is written.
    refusals: list[str] = field(default_factory=list)  # Why no new lock can be made.


def read_requirements_file(file: Path, found: ListedDependencies, via: Sequence[Path] = ()) -> None:
    """Add a pip requirements file's entries to `found`. `via` are the files that included it."""
    parse_requirement_lines(_logical_lines(read_text(file)), file, found, via)


def _logical_lines(text: str) -> _NumberedLines:
    """Join the lines that end in a backslash, and yield each result with its first number."""
    first, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        first = first if joined else number
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1] + " "
        else:
            yield first, joined + line
            joined = ""


def parse_requirement_lines(
    lines: _NumberedLines, file: Path, found: ListedDependencies, via: Sequence[Path] = ()
) -> None:
    """Add numbered lines in the syntax of pip's requirements files to `found`."""
    for number, line in lines:
        location = f"{file.name}, line {number}"
        if "\0" in line:
            raise EzpzError(f"{location} is not text; name a requirements file")
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip()
        match = re.fullmatch(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)", line)
        option, value = match.groups() if match else ("", line)
        if not line or option in _IGNORED_OPTIONS:
            continue
        if option in ("", "-e", "--editable"):
            # os.path, unlike Path, takes any text without raising.
            if (option or "/" in value) and os.path.isdir(found.root / value):  # noqa: PTH112
                value = as_path_requirement(value)
            _add_package(value, location, found)
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            other = (file.parent / value.strip("'\"")).resolve()
            if not os.path.isfile(other):  # noqa: PTH113
                raise EzpzError(f"{location}: there is no file {other.name[:80]}; check its path")
            if len(via) > _MAX_INCLUDE_DEPTH:
                cause = f"over {_MAX_INCLUDE_DEPTH} files include each other"
                raise EzpzError(f"{location}: {cause}; join them")
            if other in via:
                continue
            if option in ("-r", "--requirement"):
                read_requirements_file(other, found, [*via, other])
            else:
                limits = ListedDependencies(found.root)
                read_requirements_file(other, limits, [*via, other])
                found.constraints += limits.packages + limits.constraints
                found.indexes += limits.indexes
        elif option in _INDEX_OPTIONS and value:
            found.indexes.append(_parse_index(option, value.strip("'\""), location, file.parent))
        elif option == "--pre":
            found.allows_prereleases = True
        else:
            cause = f"{location} has the option {option}, which a lock cannot hold"
            remedy = "list that package under compile in ezpz.toml"
            raise EzpzError(f"{cause}; {remedy if option == '--no-binary' else 'remove it'}")


def _parse_index(option: str, address: str, location: str, folder: Path) -> PackageIndex:
    if without_credentials(address) != address or "${" in address:
        raise EzpzError(
            f"{location}: the address after {option} has a password or a variable, which a lock "
            "cannot hold; write it without, and keep your login in ~/.netrc"
        )
    is_flat, is_default = option in ("-f", "--find-links"), option in ("-i", "--index-url")
    return PackageIndex(as_index_url(address, folder), is_flat=is_flat, is_default=is_default)


def _extras_of_self_reference(line: str, root: Path) -> list[str] | None:
    """Return the extras in a line that names the project itself, such as `.[a]`, or else None."""
    text, _, extras = line.partition("[") if line.endswith("]") else (line, "", "")
    url = urlsplit(text.rpartition(" @ ")[2])
    if is_path_requirement(text) or url.scheme == "file":
        is_self = (root / unquote(url.path)).resolve() == root.resolve()
    else:
        egg = dict(parse_qsl(url.fragment)).get("egg")
        is_self = egg is not None and normalize_package_name(egg) == read_package_name(root)
    return re.findall(r"[\w.-]+", extras) if is_self else None


def _add_package(line: str, location: str, found: ListedDependencies) -> None:
    extras = _extras_of_self_reference(line, found.root)
    if extras is not None:  # The project's own code is bound at launch, and not installed.
        found.self_references.append(extras)
        return
    requirement = parse_requirement(check_requirement(line, location))
    if requirement_name(line) == "pkg-resources":  # Ubuntu's pip freezes it, and no index has it.
        return
    if requirement and requirement.url and requirement.url.startswith("file:///"):
        # `pip freeze` writes such a path for a package that conda installed.
        path = Path(unquote(requirement.url.removeprefix("file://")))
        if not os.path.exists(path):  # noqa: PTH110 (any text)
            found.refusals.append(
                f"{location}: {requirement.name} is to come from {path}, which is not here; write "
                f"{requirement.name}==VERSION, as `pip list --format=freeze` does"
            )
            line = requirement.name
    found.packages.append(line)


# pyproject.toml, and the tool that it is for.


def read_pyproject(root: Path) -> dict[str, Any]:
    """Read a folder's pyproject.toml, or return `{}` if it has none."""
    return read_toml(root / PYPROJECT_FILE) if (root / PYPROJECT_FILE).is_file() else {}


def toml_table(data: Any, *keys: str) -> dict[str, Any]:
    """Return the table under these nested keys of pyproject.toml, or `{}` if there is none."""
    found, name = get_nested(data, *keys), ".".join(keys)
    if not isinstance(found, dict | None):
        raise EzpzError(f"{PYPROJECT_FILE}: {name} is no table; write it as [{name}]")
    return found or {}


def toml_list(data: Any, *keys: str) -> list[Any]:
    """Return the list under these nested keys of pyproject.toml, or `[]` if there is none."""
    found = get_nested(data, *keys)
    if not isinstance(found, list | None):
        raise EzpzError(f'{PYPROJECT_FILE}: {".".join(keys)} is no list; write it as ["a", "b"]')
    return found or []


def check_requirement_list(root: Path, lines: Any, key: str) -> list[str]:
    """Return a list of requirements from pyproject.toml in pip's form, or say where it is wrong."""
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        location = locate_in_file(root / PYPROJECT_FILE, key)
        raise EzpzError(f'{location}: that is no list of texts; write ["a", "b>=1"]')
    found = []
    for line in lines:
        # These are PDM's and Hatch's names for the project's folder. PDM also allows `-e`.
        plain = re.sub(r"file:///\$\{PROJECT_ROOT\}|\{root:uri\}", root.as_uri(), line)
        try:
            found.append(check_requirement(plain.removeprefix("-e ").strip(), PYPROJECT_FILE))
        except EzpzError:  # Only now is it worth finding the line's number.
            check_requirement(plain, locate_in_file(root / PYPROJECT_FILE, line))
    return found


def read_package_name(root: Path) -> str | None:
    """Return the normalized package name in a folder's pyproject.toml, if it has one."""
    data = read_pyproject(root)
    name = get_nested(data, "project", "name") or get_nested(data, "tool", "poetry", "name")
    return normalize_package_name(str(name)) if name else None


def is_python_package(root: Path) -> bool:
    """Whether a folder's pyproject.toml, setup.py or setup.cfg describes an installable package."""
    data = read_pyproject(root)
    tools = data.get("tool")
    if "project" in data or get_nested(tools, "poetry") or get_nested(tools, "flit", "metadata"):
        return True
    signs = {"setup.py": r"\b(setuptools|distutils|skbuild)\b", "setup.cfg": r"(?m)^\[options\]"}
    return any(_file_matches(root / name, sign) for name, sign in signs.items())


def _file_matches(file: Path, pattern: str) -> bool:
    return file.is_file() and bool(re.search(pattern, read_text(file, errors="replace")))


def has_static_dependencies(pyproject: Mapping[str, Any]) -> bool:
    """Whether `[project]` lists all the dependencies, so that the build backend adds none."""
    dynamic = toml_list(pyproject, "project", "dynamic")
    return "project" in pyproject and not {"dependencies", "optional-dependencies"} & {*dynamic}


def detect_packaging_tool(root: Path) -> str:
    """Return which of uv, poetry, pdm and pip a project uses, by its lock file or its settings."""
    data = read_pyproject(root)
    if "project" not in data:
        return "poetry" if get_nested(data, "tool", "poetry") else "pip"
    if find_uv_workspace(root):
        return "uv"
    for tool in ("uv", "poetry", "pdm"):
        if (root / TOOL_LOCK_FILES[tool][0]).is_file():
            return tool
    if {*toml_table(data, "tool", "poetry")} & {"dependencies", "group", "source", "package-mode"}:
        return "poetry"
    backend = str(get_nested(data, "build-system", "build-backend"))
    has_uv_settings = get_nested(data, "tool", "uv") is not None or (root / "uv.toml").is_file()
    if has_uv_settings or backend == "uv_build":
        return "uv"
    has_pdm_settings = toml_table(data, "tool", "pdm").keys() - {"build", "version"}
    if has_pdm_settings or _file_matches(root / "pylock.toml", r"""(?m)^created-by *= *["']pdm"""):
        return "pdm"
    return "poetry" if backend.startswith("poetry.") else "pip"


def find_packaging_tool_lock(root: Path) -> Path | None:
    """Return the lock file of a project's own packaging tool, such as uv.lock, if it has one."""
    top = find_uv_workspace(root) or root
    files = (top / name for name in TOOL_LOCK_FILES[detect_packaging_tool(root)])
    return next((file for file in files if file.is_file()), None)


def find_uv_workspace(root: Path) -> Path | None:
    """Return the top folder of the uv workspace that `root` is a member of, if any."""
    for top in root.parents:
        if os.access(top / PYPROJECT_FILE, os.R_OK) and root in _member_folders(top):
            return top
    return None


def uv_workspace_members(top: Path) -> set[str]:
    """Return the names of the packages in a uv workspace."""
    return set(filter(None, map(read_package_name, (top, *_member_folders(top)))))


def _member_folders(top: Path) -> set[Path]:
    workspace = toml_table(read_pyproject(top), "tool", "uv", "workspace")

    def expand(key: str) -> Iterator[Path]:
        for pattern in toml_list(workspace, key):
            for name in glob.glob(str(pattern), root_dir=top, recursive=True):  # noqa: PTH207
                yield Path(os.path.normpath(top / name))

    return set(expand("members")) - set(expand("exclude"))


def dependency_settings_json(root: Path) -> str:
    """Return, for hashing, the settings from which uv, Poetry or pip get a project's packages."""
    data, top = read_pyproject(root), find_uv_workspace(root) or root
    project, poetry = toml_table(data, "project"), toml_table(data, "tool", "poetry")
    keys = ("name", "dependencies", "optional-dependencies", "dynamic", "requires-python")
    tools = data.get("tool")
    found: list[object] = [
        {key: project.get(key) for key in keys},
        {key: value for key, value in poetry.items() if key != "version"},
        data.get("dependency-groups"),
        *(get_nested(tools, "pdm", key) for key in ("dev-dependencies", "source", "resolution")),
        *(get_nested(one, "tool", "uv") for one in (data, read_pyproject(top))),
        read_toml(top / "uv.toml") if (top / "uv.toml").is_file() else None,
    ]
    if not has_static_dependencies(data):
        backends = [get_nested(tools, name) for name in ("setuptools", "hatch", "flit", "pdm")]
        found += [data.get("build-system"), *backends, _read_setup_files(root)]
    return json.dumps(found, default=str, sort_keys=True)


def package_metadata_json(root: Path) -> str:
    """Return, for hashing, the settings that decide a project's version and console scripts."""
    data = read_pyproject(root)
    tools = [get_nested(data, "tool", name) for name in ("poetry", "flit", "setuptools", "hatch")]
    return json.dumps([data.get("project"), tools, _read_setup_files(root)], default=str)


def _read_setup_files(root: Path) -> list[str]:
    files = (root / name for name in SETUP_FILES)
    return [read_text(file, errors="replace") for file in files if file.is_file()]
