"""The one answer to "which files are the code".

The run record keeps the code, and so an export packs it and a rerun compares it. A submitted run
copies it, with the small inputs beside it. `--freeze` puts the part that can be imported in an
image.

In a git repository, the code is what git tracks, and the new source and settings that it does not
ignore. Elsewhere it is the command's scripts, their neighbours, and a project's modules.
"""

import collections
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.commands import run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above
from ezpz.common.text import get_nested, read_text, read_toml

# MERGED ezpz.images.checkout
# Where a project is, and which folders its modules are imported from.

PROJECT_FILE = "ezpz.toml"


def find_project_root(start: Path) -> Path | None:
    return next(
        (folder for folder in (start, *start.parents) if (folder / PROJECT_FILE).is_file()), None
    )


def import_roots(root: Path) -> list[Path]:
    """Return the folders that the project's modules are imported from."""
    if declared := _declared_root(root):
        return [declared]
    source = root / "src"
    if not source.is_dir():
        return [root]
    if not (source / "__init__.py").exists():
        has_python = any(source.glob("*.py")) or any(source.glob("*/*.py"))
        return [source] if has_python else [source, root]
    # `src` is the package, or else that file is a stray.
    return [root] if _hides_modules(source, root) else [root, source]


def _declared_root(root: Path) -> Path | None:
    """Return a folder other than `src` that pyproject.toml gives its build backend."""
    try:
        tools = read_toml(root / "pyproject.toml").get("tool")
    except EzpzError:
        return None
    where = get_nested(tools, "setuptools", "packages", "find", "where")
    hatchs = get_nested(tools, "hatch", "build", "targets", "wheel", "packages")
    names = [
        get_nested(tools, "setuptools", "package-dir", ""),
        get_nested(tools, "uv", "build-backend", "module-root"),
        where[0] if isinstance(where, list) and where else None,
        Path(str(hatchs[0])).parent.as_posix() if isinstance(hatchs, list) and hatchs else None,
    ]
    folders = (root / name for name in names if isinstance(name, str))
    return next((one for one in folders if one.is_dir() and one not in (root, root / "src")), None)


def _hides_modules(folder: Path, root: Path) -> bool:
    lock = root / "ezpz.lock"
    text = read_text(lock, errors="replace") if lock.is_file() else ""
    taken = {*sys.stdlib_module_names, "torch", *re.findall(r"^\w+", text.replace("-", "_"), re.M)}
    return any(entry.name.removesuffix(".py") in taken for entry in folder.iterdir())


# MERGED ezpz.images.project.code
# The one answer to "which files are the code".
#
# The run record keeps the code, and so an export packs it and a rerun compares it. A submitted run
# copies it, with the small inputs beside it. `--freeze` puts the part that can be imported in an
# image.
#
# In a git repository, the code is what git tracks, and the new source and settings that it does not
# ignore. Elsewhere it is the command's scripts, their neighbours, and a project's modules.

Checkout = dict[str, Any]
"""Where the code is, as a record has it: its `root`, `commit` and `submodules`."""

PROGRAM_SUFFIXES = (".py", ".pyi", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp")
# Not .json or .txt, which is what runs leave behind.
CONFIG_SUFFIXES = (".toml", ".yml", ".yaml", ".cfg", ".ini", "ezpz.lock")
SYSTEM_PATH = re.compile(
    r"/|/(var/)?tmp|/(s?bin|dev|env|etc|ezpz|lib(64)?|proc|sys|usr|venv)(/.*)?"
)
"""In a command, these mean the image's own, or scratch space."""
FOREIGN_FOLDER_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "ezpz-archive.json"})
"""A folder with one of these is an environment or someone else's archive."""

LARGEST_INPUT, MOST_INPUTS, MOST_INPUT_BYTES = 4 << 20, 2000, 64 << 20
_MOST_IN_FOLDER, _MOST_ENTRIES = 5000, 100_000
_OF_A_CHECKPOINT = ".metadata"
_LARGEST_SETTINGS = 64 << 10
_RESULTS = re.compile(r"outputs|multirun|(lightning_)?logs|wandb|mlruns")
_ENVIRONMENTS = re.compile(r"\.?venv|site-packages|node_modules")
_LITTER = re.compile(
    r"\..*|__pycache__|.*\.(egg-info|pyc|log)|(models|datasets)--.*"
    r"|slurm-.*\.out|.*\.[oe]\d+|\d+[.\[].*\.(OU|ER)"
)
_BUILD_OUTPUT = re.compile(r"(.*/)?(\.git|build|dist|__pycache__|[^/]*\.egg-info)(/.*)?")


def is_source_file(name: str) -> bool:
    return name.endswith((*PROGRAM_SUFFIXES, *CONFIG_SUFFIXES))


def is_results_folder(folder: Path) -> bool:
    """Whether it has a name that runs give their results. A package may well be named `logs`."""
    return bool(_RESULTS.fullmatch(folder.name)) and not os.path.lexists(folder / "__init__.py")


def is_excluded_from_inputs(path: Path) -> bool:
    """Whether it is hidden, a log, a cache, an environment or a folder of results."""
    name = path.name
    return bool(_LITTER.fullmatch(name) or _ENVIRONMENTS.fullmatch(name) or is_results_folder(path))


def _entries(folder: Path) -> "list[os.DirEntry[str]]":
    """Return a folder's entries, but only one more than the most that are of use."""
    try:
        with os.scandir(folder) as listing:
            return list(itertools.islice(listing, _MOST_IN_FOLDER + 1))
    except OSError:
        return []


# What git knows.


def find_checkout(cwd: Path, root: Path | None = None) -> Checkout:
    """`root` is for someone else's folder, where git would run what its settings say."""
    top, commit = (None, None) if root else _find_commit(cwd)
    root = root or top or find_project_root(cwd) or cwd
    return {"root": str(root), "commit": commit, "submodules": _submodules(root) if commit else {}}


def _find_commit(cwd: Path) -> tuple[Path | None, str | None]:
    """A home that is a repository holds dotfiles, and is not the project."""
    if not (head := run_git(cwd, "rev-parse", "--show-toplevel", "HEAD")):
        return None, None
    top, _, commit = os.fsdecode(head).rstrip("\n").rpartition("\n")
    return (None, None) if is_home_or_above(Path(top)) else (Path(top), commit)


def _submodules(root: Path) -> dict[str, str]:
    """Return the commit of each one that is checked out, by its path, the outer ones first."""
    if not (root / ".gitmodules").exists():
        return {}
    found = {}
    for row in split_git_names(run_git(root, "ls-files", "-z", "--stage")):
        path = row.partition("\t")[2]
        is_checked_out = row.startswith("160000 ") and (root / path / ".git").exists()
        if is_checked_out and (head := run_git(root / path, "rev-parse", "HEAD")):
            found[path] = head.decode().strip()
            found |= {f"{path}/{inner}": one for inner, one in _submodules(root / path).items()}
    return found


def repository_commits(checkout: Checkout) -> dict[str, str]:
    """Return the commits of the code and its submodules, by what their files' names start with."""
    inner = {f"{path}/": commit for path, commit in checkout.get("submodules", {}).items()}
    return {"": checkout["commit"], **inner} if checkout["commit"] else {}


def list_git_files(checkout: Checkout, *arguments: str) -> list[str] | None:
    """Return the names that a git command lists in all the repositories, or None if it fails."""
    names = []
    for prefix in repository_commits(checkout):
        if (listing := run_git(Path(checkout["root"], prefix), *arguments)) is None:
            return None
        names += [prefix + name for name in split_git_names(listing)]
    return names


# The code.


def files_named_under(root: Path, cwd: Path, words: Iterable[str]) -> list[str]:
    """Return the words that name a file below `root`, as paths from there."""
    files = (cwd / word for word in words if os.path.isfile(cwd / word))  # noqa: PTH113 (any text)
    names = (os.path.relpath(file, root) for file in files)
    return [name for name in names if not name.startswith("../")]


def untracked_code_files(checkout: Checkout, cwd: Path, command: Sequence[str]) -> list[str] | None:
    """Return the code's files that git does not track, or None if git fails."""
    root = Path(checkout["root"])
    named = files_named_under(
        root, cwd, (v for w in command[:200] for v in (w, w.partition("=")[2]))
    )
    named = [name for name in named if is_source_file(name) or _is_settings(root / name)]
    if checkout["commit"]:
        if (
            new := list_git_files(checkout, "ls-files", "-z", "--others", "--exclude-standard")
        ) is None:
            return None
        found = [name for name in new if is_source_file(name) or name in named]
    else:
        found = _beside(root, named, is_project=find_project_root(cwd) == root)
    folders = {folder for name in found for folder in Path(name).parents[:-1]}
    others = {folder for folder in folders if _is_no_code(root / folder)}
    own = (name for name in found if others.isdisjoint(Path(name).parents))
    return sorted({name for name in own if "/.ezpz-" not in f"/{name}"})


def _is_no_code(folder: Path) -> bool:
    is_marked = any(os.path.lexists(folder / mark) for mark in FOREIGN_FOLDER_MARKERS)
    return bool(is_marked or _ENVIRONMENTS.fullmatch(folder.name) or is_results_folder(folder))


def _is_settings(file: Path) -> bool:
    """A larger one is data."""
    return file.suffix == ".json" and file.stat().st_size <= _LARGEST_SETTINGS


def _beside(root: Path, named: Sequence[str], is_project: bool) -> list[str]:
    folders = {Path(name).parent for name in named if name.endswith(".py")}
    files = [file for folder in folders for file in (root / folder).glob("*.py")]
    if is_project:
        files += [*root.glob("ezpz.*"), *importable_files(root).values()]
    names = (os.path.relpath(file, root) for file in files if is_source_file(file.name))
    return [*named, *(name for name in names if not name.startswith("../"))]


def package_source_files(folder: Path) -> list[Path]:
    """Return a package's files, without what building it leaves behind."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if not _BUILD_OUTPUT.fullmatch(str(name)))


def importable_files(root: Path) -> dict[Path, Path]:
    """Return what `import` finds in a live checkout, by its path in the image."""
    files = {}
    for top, entry in ((t, e) for t in import_roots(root) for e in sorted(t.iterdir())):
        is_hidden = entry.name.startswith((".", "__init__.")) or entry.name.endswith(".egg-info")
        if is_hidden or (
            top == root and (entry.name in ("tests", "setup.py") or _is_no_code(entry))
        ):
            continue
        if entry.suffix == ".py" and entry.is_file():
            files[Path(entry.name)] = entry
        elif entry.is_dir() and (top != root or any(entry.glob("*.py"))):
            files |= {entry.name / name: entry / name for name in package_source_files(entry)}
    return files


# The code with its small inputs.


class RunFiles(NamedTuple):
    """What a run may read, by absolute paths with no link among their folders."""

    code: set[Path]
    tracked: set[Path]
    """All that git tracks, whether it is small or not."""
    inputs: list[Path]
    too_large: list[Path]
    """Files and folders that are over a limit."""


def collect_run_files(
    checkout: Checkout,
    cwd: Path,
    command: Sequence[str],
    named: Sequence[Path],
    import_folders: Sequence[Path],
    store: Path,
) -> RunFiles:
    """Return the code, and as many small inputs as the limits allow, the nearest first.

    `named` are the files and folders that the command names, and `import_folders` those with the
    user's other code. The `store` may lie among them.
    """
    root = Path(checkout["root"]).resolve()
    tracked = {root / name for name in list_git_files(checkout, "ls-files", "-z") or ()}
    code = {root / name for name in untracked_code_files(checkout, cwd, command) or ()}
    code |= {path for path in tracked if is_source_file(path.name)}
    files = [path.parent.resolve() / path.name for path in named if path.is_file()]
    scripts = [file.resolve() for file in files if file.name.endswith(PROGRAM_SUFFIXES)]
    folders = [path.resolve() for path in named if path.is_dir() and not is_results_folder(path)]

    groups = [[file] for file in files]
    too_large: list[Path] = []
    tops = [*folders, cwd.resolve(), root]
    code_tops = [*(script.parent for script in scripts), *import_folders]
    for folder, found in _walk(tops, code_tops, store, too_large):
        code.update(file for file in found if is_source_file(file.name))
        others = [file for file in found if not is_source_file(file.name)]
        is_top = folder in (root, cwd.resolve())
        # Half of a data set or a checkpoint, as it once was, would not fit the other half.
        groups += [[file] for file in others if is_top or file in tracked]
        groups.append([file for file in others if not is_top and file not in tracked])
    groups += [[file] for file in sorted(tracked)]

    small = {path for path in code if 0 <= _size(path) <= LARGEST_INPUT}
    inputs = _within_limits(groups, small, too_large)
    # Nor would the settings or the name of the latest step, which lie beside or above them.
    whole = {up for path in too_large for up in (path, *path.parents)} - {*tops, *root.parents}
    sure = {*files, *tracked}

    def is_part(file: Path) -> bool:
        return (
            file.parent in whole and file not in sure and not file.name.endswith(PROGRAM_SUFFIXES)
        )

    return RunFiles(
        set(itertools.filterfalse(is_part, small)),
        tracked,
        list(itertools.filterfalse(is_part, inputs)),
        [path for path in dict.fromkeys(too_large) if not os.path.lexists(path / _OF_A_CHECKPOINT)],
    )


def _walk(
    tops: Sequence[Path], code_tops: Sequence[Path], store: Path, too_large: list[Path]
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield folders with their files, breadth first.

    Below `code_tops` or a home, only source and settings count, and only while there are some.
    """
    waiting = collections.deque([*((top, False) for top in tops), *((t, True) for t in code_tops)])
    seen, room = {(store.resolve(), False)}, _MOST_ENTRIES
    while waiting:
        folder, only_source = waiting.popleft()
        only_source |= is_home_or_above(folder) or bool(SYSTEM_PATH.fullmatch(str(folder)))
        if {(folder, False), (folder, only_source)} & seen:
            continue
        seen.add((folder, only_source))
        entries = _entries(folder) if room > 0 else []
        names = {entry.name for entry in entries}
        is_top = folder in tops or folder in code_tops
        if room <= 0 or len(entries) > _MOST_IN_FOLDER:
            too_large += [] if only_source else [folder]
            continue
        room -= len(entries)
        if not is_top and _OF_A_CHECKPOINT in names:
            too_large += [] if only_source else [folder]
            continue
        if not is_top and names & FOREIGN_FOLDER_MARKERS:
            continue
        kept = sorted(
            (e for e in entries if not is_excluded_from_inputs(folder / e.name)), key=os.fspath
        )
        files = [folder / entry.name for entry in kept if _is(entry.is_file)]
        yield folder, [file for file in files if not only_source or _is_code(file)]
        # One of these may be a package with no __init__.py, or a group of Hydra's settings.
        waiting += (
            (folder / name, True) for name in sorted(names) if is_results_folder(folder / name)
        )
        if is_top or not only_source or any(map(is_source_file, names)):
            waiting += ((Path(entry).resolve(), only_source) for entry in kept if _is(entry.is_dir))


def _is_code(file: Path) -> bool:
    return is_source_file(file.name) or (
        file.suffix == ".json" and _size(file) <= _LARGEST_SETTINGS
    )


def _is(test: Any) -> bool:
    """An entry that is a link into a closed folder, or a loop of links, raises."""
    try:
        return bool(test())
    except OSError:
        return False


def _size(path: Path) -> int:
    """Return -1 for what is no file."""
    return path.stat().st_size if os.path.isfile(path) else -1  # noqa: PTH113 (never raises)


def _within_limits(
    groups: Iterable[list[Path]], taken: Collection[Path], too_large: list[Path]
) -> list[Path]:
    """Return the files of those groups that fit whole, and add the others to `too_large`."""
    inputs: dict[Path, int] = {}
    total = 0
    for group in groups:
        sizes = {file: _size(file) for file in group if file not in taken and file not in inputs}
        sizes = {file: size for file, size in sizes.items() if size >= 0}
        if not sizes:
            continue
        fits = len(inputs) + len(sizes) <= MOST_INPUTS and max(sizes.values()) <= LARGEST_INPUT
        if fits and total + sum(sizes.values()) <= MOST_INPUT_BYTES:
            inputs |= sizes
            total += sum(sizes.values())
        else:
            too_large.append(group[0].parent if len(group) > 1 else group[0])
    return list(inputs)


# MERGED from ezpz.images.freezing


def matches_path_pattern(name: str, pattern: str) -> bool:
    """A pattern is a path, which may hold *, and a folder's stands for all in it."""
    pattern = os.path.normpath(pattern)
    paths = (name, *map(str, Path(name).parents[:-1]))
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)
