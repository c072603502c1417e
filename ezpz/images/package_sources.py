"""Gets a package's source into a folder: from an archive, a local folder or a git repository.

All of this happens on the host, so none of it runs the package's code.
"""

import contextlib
import os
import shutil
import urllib.parse
import zipfile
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
from ezpz.images.recipe import normalize_package_name
from ezpz.images.steps import StepRunner
from ezpz.project.code import PROJECT_FILE, package_source_files

# MERGED ezpz.images.package_metadata
# What a wheel or a source says that it needs, read without running any of its code.


class NeedsNewerPython(EzpzError):
    """A later patch release of the same Python would do. A lock assumes the latest."""

    def __init__(self, cause: str, python: str) -> None:
        super().__init__(f"{cause}; try --no-cache, or set python or base in {PROJECT_FILE}")
        self.cause, self.minor = cause, python.rpartition(".")[0]


class PackageMetadata(NamedTuple):
    name: str
    version: str
    python: str
    requires: list[str]
    extras: list[str]

    def check_python(self, python: str, installed: set[str]) -> None:
        """Raise unless the package works with this Python, such as 3.11.2, and those packages."""
        latest = f"{python.rpartition('.')[0]}.99"
        try:
            allowed = SpecifierSet(self.python)
        except InvalidSpecifier:  # pip ignores such a one too.
            allowed = SpecifierSet()
        if python not in allowed:
            cause = f"{self.name} needs Python {allowed}, and the image has {python}"
            if latest in allowed:
                raise NeedsNewerPython(cause, python)
            raise EzpzError(f"{cause}; set python in {PROJECT_FILE}")
        backports = (
            applicable_requirements(self.requires, python).keys()
            - applicable_requirements(self.requires, latest).keys()
        )
        if missing := sorted(backports - installed):
            cause = f"{self.name} needs {missing[0]} or a Python later than the image's {python}"
            raise NeedsNewerPython(cause, python)


def applicable_requirements(lines: list[str], python: str) -> dict[str, Requirement]:
    """Return by name the requirements whose markers hold in an image, without those markers."""
    in_image = {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "implementation_version": python,
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": os.uname().machine.replace("arm64", "aarch64"),
    }
    found: dict[str, Requirement] = {}
    for line in lines:
        with contextlib.suppress(InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
            requirement = Requirement(line)
            if not requirement.marker or requirement.marker.evaluate(in_image):
                requirement.marker = None
                first = found.setdefault(normalize_package_name(requirement.name), requirement)
                first.specifier &= requirement.specifier
                first.extras |= requirement.extras
    return found


def _parse(data: bytes | str) -> PackageMetadata:
    fields, _ = parse_email(data)
    return PackageMetadata(
        normalize_package_name(fields.get("name", "")),
        fields.get("version", ""),
        fields.get("requires_python", ""),
        fields.get("requires_dist", []),
        fields.get("provides_extra", []),
    )


def read_wheel_metadata(wheel: Path) -> PackageMetadata:
    try:
        with zipfile.ZipFile(wheel) as archive:
            names = (name for name in archive.namelist() if name.count("/") == 1)
            return _parse(archive.read(next(n for n in names if n.endswith(".dist-info/METADATA"))))
    except (zipfile.BadZipFile, StopIteration):
        raise EzpzError(
            f"{wheel.name} is no wheel, or is damaged; build or copy it again"
        ) from None


def read_source_metadata(source: Path) -> PackageMetadata:
    """What only its setup.py knows is missing, unless this is an sdist, which has a PKG-INFO."""
    if not (source / "PKG-INFO").is_file():
        file = source / "pyproject.toml"
        data = read_toml(file) if file.is_file() else {}
        keys = ("name", "version", "requires-python")
        name, version, python = (str(get_nested(data, "project", key) or "") for key in keys)
        requires = list(map(str, get_nested(data, "project", "dependencies") or ()))
        return PackageMetadata(normalize_package_name(name), version, python, requires, [])
    found = _parse(read_text(source / "PKG-INFO", errors="replace"))
    # Before 2023, setuptools kept the requirements in a file of its own.
    for folder in (*source.glob("*.egg-info"), *source.glob("*/*.egg-info")):
        if not found.requires and normalize_package_name(folder.stem) == found.name:
            with contextlib.suppress(UnicodeDecodeError):
                found = found._replace(requires=PathDistribution(folder).requires or [])
    return found


# MERGED ezpz.images.source_trees
# Gets a package's source into a folder: from an archive, a local folder or a git repository.
#
# All of this happens on the host, so none of it runs the package's code.

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
"""How the small file starts that git keeps in the place of a large one."""

# The user's own git settings must not change the files, or need a git-lfs that is not there.
_PLAIN_CHECKOUT = (
    *("core.autocrlf=false", "core.eol=lf"),
    *("filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"),
)


def copy_source_folder(folder: Path, target: Path) -> Path:
    for name in package_source_files(folder):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, target / name)
    return target


def unpack_source_archive(commands: StepRunner, archive: Path, target: Path, url: str = "") -> Path:
    """Return the package's folder. `url` is where the archive came from."""
    remedy = "name a wheel or an sdist"
    target.mkdir()
    if zipfile.is_zipfile(archive):
        try:
            shutil.unpack_archive(archive, target, "zip")
        except zipfile.BadZipFile:
            raise EzpzError(f"{archive.name} is damaged; {remedy}") from None
    else:
        commands.run(["tar", "-xf", archive, "-C", target, "--no-same-owner"], remedy)
    # macOS adds files of its own beside the one folder.
    tops = [one for one in target.iterdir() if not one.name.startswith((".", "__MACOSX"))]
    source = _subdirectory(tops[0] if len(tops) == 1 and tops[0].is_dir() else target, url)
    if not any((source / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise EzpzError(f"{archive.name} has no pyproject.toml or setup.py; {remedy}")
    return source


def _subdirectory(top: Path, url: str) -> Path:
    """Return the folder that the URL's #subdirectory= names, or else `top`."""
    name = urllib.parse.parse_qs(url.partition("#")[2]).get("subdirectory", [""])[0]
    if not ((top / name).is_dir() and (top / name).resolve().is_relative_to(top.resolve())):
        raise EzpzError(f"the source has no folder {name}; correct #subdirectory= in its URL")
    return top / name


def clone_git_source(commands: StepRunner, name: str, url: str, target: Path) -> Path:
    """Check out git+URL@COMMIT with its submodules and LFS files. Return the package's folder."""
    if not (program := find_program("git")):
        raise EzpzError(f"{name} comes from a git repository, and there is no git; install it")
    address, _, commit = url.removeprefix("git+").partition("#")[0].rpartition("@")
    # A build's commands cannot use the terminal, so a question would wait for ever.
    git = ["env", "GIT_TERMINAL_PROMPT=0", program]
    plain = [*git, *(word for setting in _PLAIN_CHECKOUT for word in ("-c", setting))]
    remedy = "check the repository's address and commit, and that git may read it"
    commands.run([*plain, "clone", "--quiet", "--no-checkout", "--", address, target], remedy)
    if (
        run_git(target, "cat-file", "-e", commit) is None
    ):  # As a pull request's, it is on no branch.
        commands.run([*plain, "-C", target, "fetch", "--quiet", "origin", commit], remedy)
    commands.run([*plain, "-C", target, "checkout", "--quiet", "--detach", commit], remedy)
    commands.run([*plain, "-C", target, "submodule", "update", "--init", "--recursive"], remedy)

    for repository in sorted(marker.parent for marker in target.rglob(".git")):
        if not (pointers := _lfs_pointers(repository)):
            continue
        example = pointers[0].relative_to(target)
        if run_git(repository, "lfs", "version") is None:
            raise EzpzError(
                f"{name} keeps {example} in Git LFS, and this machine has no git-lfs; "
                "install it, or load its module"
            )
        remedy = f"check that `git lfs pull` works in a clone of {name}'s repository"
        lfs = [*git, "-C", str(repository), "lfs"]
        commands.run([*lfs, "install", "--local", "--force", "--skip-repo"], remedy)
        commands.run([*lfs, "pull", "--include=", "--exclude="], remedy)
        if left := _lfs_pointers(repository):
            raise EzpzError(f"Git LFS did not fetch {left[0].relative_to(target)}; {remedy}")
    return _subdirectory(target, url)


def _lfs_pointers(repository: Path) -> list[Path]:
    """Return the files that should come from Git LFS, and have not."""
    pointers = []
    for name in split_git_names(run_git(repository, "ls-files", "-z", ":(attr:filter=lfs)")):
        if (file := repository / name).is_file():
            with file.open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    pointers.append(file)
    return pointers
