"""Gets a package's source into a folder, and reads its metadata.

All of this happens on the host, so none of it may run the package's code.
"""

import contextlib
import shutil
import urllib.parse
import zipfile
from collections.abc import Collection
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ezpz.common.commands import find_program, run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, read_text, read_toml
from ezpz.images.recipe import image_marker_values, normalize_package_name
from ezpz.images.steps import StepRunner

LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # Starts git's stand-in for a large file.
# The user's own git settings must not change the files, or need a git-lfs that is not there.
_PLAIN_CHECKOUT = (
    *("-c", "core.autocrlf=false", "-c", "core.eol=lf"),
    *("-c", "filter.lfs.smudge=", "-c", "filter.lfs.process=", "-c", "filter.lfs.required=false"),
)


class NeedsNewerPython(EzpzError):
    """A package needs a later patch release of the image's Python. ezpz.lock assumes the latest."""

    def __init__(self, cause: str, python: str) -> None:
        super().__init__(f"{cause}; try --no-cache, or set python or base in ezpz.toml")
        self.cause, self.minor = cause, python.rpartition(".")[0]


class PackageMetadata(NamedTuple):
    """The name, version and requirements that a wheel or a source distribution declares."""

    name: str
    version: str
    python: str  # Its Requires-Python.
    requires: list[str]
    extras: list[str]

    def check_python(self, python: str, installed: Collection[str]) -> None:
        """Raise unless a package suits this Python (as 3.11.2) and the `installed` packages."""
        latest = f"{python.rpartition('.')[0]}.99"
        try:
            allowed = SpecifierSet(self.python)
        except InvalidSpecifier:  # pip ignores a malformed one too.
            allowed = SpecifierSet()
        if python not in allowed:
            cause = f"{self.name} needs Python {allowed}, and the image has {python}"
            if latest in allowed:
                raise NeedsNewerPython(cause, python)
            raise EzpzError(f"{cause}; set python in ezpz.toml")
        locked = {*installed, *applicable_requirements(self.requires, latest)}
        if missing := sorted(applicable_requirements(self.requires, python).keys() - locked):
            cause = f"{self.name} needs {missing[0]} or a Python later than the image's {python}"
            raise NeedsNewerPython(cause, python)


def applicable_requirements(lines: list[str], python: str) -> dict[str, Requirement]:
    """Return, by name, the requirements whose markers hold in an image with this Python."""
    found: dict[str, Requirement] = {}
    for line in lines:
        with contextlib.suppress(InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
            requirement = Requirement(line)
            if not requirement.marker or requirement.marker.evaluate(image_marker_values(python)):
                requirement.marker = None
                first = found.setdefault(normalize_package_name(requirement.name), requirement)
                first.specifier &= requirement.specifier
                first.extras |= requirement.extras
    return found


def _parse_metadata(data: bytes | str) -> PackageMetadata:
    fields, _ = parse_email(data)
    return PackageMetadata(
        normalize_package_name(fields.get("name", "")),
        fields.get("version", ""),
        fields.get("requires_python", ""),
        fields.get("requires_dist", []),
        fields.get("provides_extra", []),
    )


def read_wheel_metadata(wheel: Path) -> PackageMetadata:
    """Read the METADATA file inside a wheel."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.count("/") == 1 and name.endswith(".dist-info/METADATA"):
                return _parse_metadata(archive.read(name))
    raise EzpzError(f"{wheel.name} is no wheel, or is damaged; build or copy it again")


def read_source_metadata(source: Path) -> PackageMetadata:
    """Read a source folder's PKG-INFO or pyproject.toml. What only setup.py knows is missing."""
    if not (source / "PKG-INFO").is_file():
        file = source / "pyproject.toml"
        project = read_toml(file).get("project") if file.is_file() else {}
        keys = ("name", "version", "requires-python")
        name, version, python = (str(get_nested(project, key) or "") for key in keys)
        requires = list(map(str, get_nested(project, "dependencies") or ()))
        return PackageMetadata(normalize_package_name(name), version, python, requires, [])
    found = _parse_metadata(read_text(source / "PKG-INFO", errors="replace"))
    # Before 2023, setuptools kept the requirements in a file of its own.
    for folder in (*source.glob("*.egg-info"), *source.glob("*/*.egg-info")):
        if not found.requires and normalize_package_name(folder.stem) == found.name:
            with contextlib.suppress(UnicodeDecodeError):
                found = found._replace(requires=PathDistribution(folder).requires or [])
    return found


def unpack_source_archive(runner: StepRunner, archive: Path, target: Path, url: str = "") -> Path:
    """Unpack an sdist and return the package's folder, which its `url` may name."""
    remedy = "name a wheel or an sdist"
    target.mkdir()
    if zipfile.is_zipfile(archive):
        try:
            shutil.unpack_archive(archive, target, "zip")
        except zipfile.BadZipFile:
            raise EzpzError(f"{archive.name} is damaged; {remedy}") from None
    else:
        runner.run(["tar", "-xf", archive, "-C", target, "--no-same-owner"], remedy)
    # macOS adds files of its own beside the one folder.
    tops = [one for one in target.iterdir() if not one.name.startswith((".", "__MACOSX"))]
    source = _subdirectory(tops[0] if len(tops) == 1 and tops[0].is_dir() else target, url)
    if not any((source / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise EzpzError(f"{archive.name} has no pyproject.toml or setup.py; {remedy}")
    return source


def clone_git_source(runner: StepRunner, name: str, url: str, target: Path) -> Path:
    """Check out git+URL@COMMIT with its submodules and LFS files. Return the package's folder."""
    if not (program := find_program("git")):
        raise EzpzError(f"{name} comes from a git repository, and there is no git; install it")
    address, _, commit = url.removeprefix("git+").partition("#")[0].rpartition("@")
    # A build's commands cannot use the terminal, so a prompt would wait for ever.
    git = ["env", "GIT_TERMINAL_PROMPT=0", program]
    plain = [*git, *_PLAIN_CHECKOUT]
    remedy = "check the repository's address and commit, and that git may read it"
    runner.run([*plain, "clone", "--quiet", "--no-checkout", "--", address, target], remedy)
    if run_git(target, "cat-file", "-e", commit) is None:  # A pull request's is on no branch.
        runner.run([*plain, "-C", target, "fetch", "--quiet", "origin", commit], remedy)
    runner.run([*plain, "-C", target, "checkout", "--quiet", "--detach", commit], remedy)
    runner.run([*plain, "-C", target, "submodule", "update", "--init", "--recursive"], remedy)

    for repository in sorted(marker.parent for marker in target.rglob(".git")):
        if not (pointer := _find_lfs_pointer(repository)):
            continue
        if run_git(repository, "lfs", "version") is None:
            raise EzpzError(
                f"{name} keeps {pointer.relative_to(target)} in Git LFS, and this machine has no "
                "git-lfs; install it, or load its module"
            )
        remedy = f"check that `git lfs pull` works in a clone of {name}'s repository"
        lfs = [*git, "-C", str(repository), "lfs"]
        runner.run([*lfs, "install", "--local", "--force", "--skip-repo"], remedy)
        runner.run([*lfs, "pull", "--include=", "--exclude="], remedy)
        if pointer := _find_lfs_pointer(repository):
            raise EzpzError(f"Git LFS did not fetch {pointer.relative_to(target)}; {remedy}")
    return _subdirectory(target, url)


def _subdirectory(top: Path, url: str) -> Path:
    """Return the folder that the URL's #subdirectory= names, or else `top`."""
    name = urllib.parse.parse_qs(url.partition("#")[2]).get("subdirectory", [""])[0]
    if not ((top / name).is_dir() and (top / name).resolve().is_relative_to(top.resolve())):
        raise EzpzError(f"the source has no folder {name}; correct #subdirectory= in its URL")
    return top / name


def _find_lfs_pointer(repository: Path) -> Path | None:
    """Return a file that should have come from Git LFS, and has not."""
    for name in split_git_names(run_git(repository, "ls-files", "-z", ":(attr:filter=lfs)")):
        if (repository / name).is_file():
            with (repository / name).open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    return repository / name
    return None
