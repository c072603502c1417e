"""Gets a package's source into a folder: from an archive, a local folder or a git repository.

All of this happens on the host, so none of it runs the package's code.
"""

import shutil
import urllib.parse
import zipfile
from pathlib import Path

from ezpz.common.commands import find_program, run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.images.commands import Commands
from ezpz.images.project.code import source_files

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
"""How the small file starts that git keeps in the place of a large one."""

# The user's own git settings must not change the files, or need a git-lfs that is not there.
_PLAIN_CHECKOUT = (
    *("core.autocrlf=false", "core.eol=lf"),
    *("filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"),
)


def copy_folder(folder: Path, target: Path) -> Path:
    for name in source_files(folder):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, target / name)
    return target


def unpack(commands: Commands, archive: Path, target: Path, url: str = "") -> Path:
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


def check_out(commands: Commands, name: str, url: str, target: Path) -> Path:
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
