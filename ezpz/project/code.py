"""Finds a project's folder, and decides which files are the user's code.

A run record keeps the code, a submitted run copies it with the small inputs beside it, and
`--freeze` puts its importable part in an image. In a git repository, the code is what git tracks,
and the new source and settings that it does not ignore. Elsewhere it is the command's scripts,
their neighbours, and a project's modules.
"""

import collections
import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.arguments import paths_in_argument
from ezpz.common.commands import run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above
from ezpz.common.text import get_nested, read_text, read_toml

PROJECT_FILE = "ezpz.toml"
Checkout = dict[str, Any]  # Where the code is, as in a run record: root, commit and submodules.

PROGRAM_SUFFIXES = (".py", ".pyi", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp")
# .json and .txt are missing here, since runs leave such files behind.
CONFIG_SUFFIXES = (".toml", ".yml", ".yaml", ".cfg", ".ini", "ezpz.lock")
SYSTEM_PATH = re.compile(
    r"/|/(var/)?tmp|/(s?bin|dev|env|etc|ezpz|lib(64)?|proc|sys|usr|venv)(/.*)?"
)
"""Matches the paths that, in a command, mean the image's own files or scratch space."""
FOREIGN_FOLDER_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "ezpz-archive.json"})
"""A folder with one of these is an environment or someone else's archive."""

LARGEST_INPUT, MOST_INPUTS, MOST_INPUT_BYTES = 4 << 20, 2000, 64 << 20
_MOST_IN_FOLDER, _MOST_ENTRIES = 5000, 100_000
_CHECKPOINT_MARKER = ".metadata"  # torch.distributed.checkpoint writes this file.
_LARGEST_JSON = 64 << 10
_RESULTS = re.compile(r"outputs|multirun|(lightning_)?logs|wandb|mlruns")
_ENVIRONMENTS = re.compile(r"\.?venv|site-packages|node_modules")
_LITTER = re.compile(
    r"\..*|__pycache__|.*\.(egg-info|pyc|log)|(models|datasets)--.*"
    r"|slurm-.*\.out|.*\.[oe]\d+|\d+[.\[].*\.(OU|ER)"
)
_BUILD_OUTPUT = re.compile(r"(.*/)?(\.git|build|dist|__pycache__|[^/]*\.egg-info)(/.*)?")


def find_project_root(start: Path) -> Path | None:
    """Return the nearest folder, from `start` upwards, that has an ezpz.toml."""
    return next((top for top in (start, *start.parents) if (top / PROJECT_FILE).is_file()), None)


def import_roots(root: Path) -> list[Path]:
    """Return the folders of a user's project that its Python modules are imported from."""
    if declared := _declared_root(root):
        return [declared]
    source = root / "src"
    if not source.is_dir():
        return [root]
    if not (source / "__init__.py").exists():
        has_python = any(source.glob("*.py")) or any(source.glob("*/*.py"))
        return [source] if has_python else [source, root]
    # `src` itself is the package, unless its __init__.py is there by mistake.
    return [root] if _hides_modules(source, root) else [root, source]


def _declared_root(root: Path) -> Path | None:
    """Return a folder other than `src` that pyproject.toml gives its build backend."""
    try:
        tools = read_toml(root / "pyproject.toml").get("tool")
    except EzpzError:
        return None
    where = get_nested(tools, "setuptools", "packages", "find", "where")
    hatch = get_nested(tools, "hatch", "build", "targets", "wheel", "packages")
    names = [
        get_nested(tools, "setuptools", "package-dir", ""),
        get_nested(tools, "uv", "build-backend", "module-root"),
        where[0] if isinstance(where, list) and where else None,
        Path(str(hatch[0])).parent.as_posix() if isinstance(hatch, list) and hatch else None,
    ]
    folders = (root / name for name in names if isinstance(name, str))
    return next((one for one in folders if one.is_dir() and one not in (root, root / "src")), None)


def _hides_modules(folder: Path, root: Path) -> bool:
    """Whether a folder on PYTHONPATH would shadow the standard library or a locked package."""
    lock = root / "ezpz.lock"
    text = read_text(lock, errors="replace") if lock.is_file() else ""
    taken = {*sys.stdlib_module_names, "torch", *re.findall(r"^\w+", text.replace("-", "_"), re.M)}
    return any(entry.name.removesuffix(".py") in taken for entry in folder.iterdir())


def is_code_or_config(name: str) -> bool:
    """Whether a file's name ends like source code or a configuration file."""
    return name.endswith((*PROGRAM_SUFFIXES, *CONFIG_SUFFIXES))


def is_results_folder(folder: Path) -> bool:
    """Whether a folder has a name such as `outputs` or `logs`, and is not a Python package."""
    return bool(_RESULTS.fullmatch(folder.name)) and not os.path.lexists(folder / "__init__.py")


def is_not_a_run_input(path: Path) -> bool:
    """Whether a path is no input to a run: hidden, a log, a cache, an environment or results."""
    name = path.name
    return bool(_LITTER.fullmatch(name) or _ENVIRONMENTS.fullmatch(name) or is_results_folder(path))


def _entries(folder: Path) -> "list[os.DirEntry[str]]":
    """Return a folder's entries, stopping once there are too many to be of use."""
    try:
        with os.scandir(folder) as listing:
            return list(itertools.islice(listing, _MOST_IN_FOLDER + 1))
    except OSError:
        return []


# What git knows.


def find_root_and_commit(cwd: Path, root: Path | None = None) -> Checkout:
    """Return the top folder of the user's code, with its git commit and submodules if it has any.

    Give `root` for someone else's folder, where git could run programs that its settings name.
    """
    commit = None
    if not root and (answer := run_git(cwd, "rev-parse", "--show-toplevel", "HEAD")):
        top, _, head = os.fsdecode(answer).rstrip("\n").rpartition("\n")
        if not is_home_or_above(Path(top)):  # A repository of a home's dotfiles does not count.
            root, commit = Path(top), head
    root = root or find_project_root(cwd) or cwd
    return {"root": str(root), "commit": commit, "submodules": _submodules(root) if commit else {}}


def _submodules(root: Path) -> dict[str, str]:
    """Return the commit of each checked-out submodule by its path, the outer ones first."""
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
    """Return the commits of a checkout and its submodules, by the prefix of their files' paths."""
    inner = {f"{path}/": commit for path, commit in checkout.get("submodules", {}).items()}
    return {"": checkout["commit"], **inner} if checkout["commit"] else {}


def list_git_files(checkout: Checkout, *arguments: str) -> list[str] | None:
    """Run a git command such as `ls-files` in a checkout and its submodules; None if it fails."""
    names = []
    for prefix in repository_commits(checkout):
        if (listing := run_git(Path(checkout["root"], prefix), *arguments)) is None:
            return None
        names += [prefix + name for name in split_git_names(listing)]
    return names


# The code.


def file_args_under(root: Path, cwd: Path, words: Iterable[str | Path]) -> list[str]:
    """Return the words of a command line that name files below `root`, as paths relative to it."""
    files = (cwd / word for word in words if os.path.isfile(cwd / word))  # noqa: PTH113 (any text)
    names = (os.path.relpath(file, root) for file in files)
    return [name for name in names if not name.startswith("../")]


def untracked_code_files(checkout: Checkout, cwd: Path, command: Sequence[str]) -> list[str] | None:
    """Return the source files in a user's checkout that git does not track; None if git fails."""
    root = Path(checkout["root"])
    paths = (path for word in command[:200] for path in paths_in_argument(word, cwd))
    named = [name for name in file_args_under(root, cwd, paths) if _is_code(root / name)]
    if checkout["commit"]:
        untracked = list_git_files(checkout, "ls-files", "-z", "--others", "--exclude-standard")
        if untracked is None:
            return None
        found = [name for name in untracked if is_code_or_config(name) or name in named]
    else:
        found = _code_without_git(root, named, is_project=find_project_root(cwd) == root)
    folders = {folder for name in found for folder in Path(name).parents[:-1]}
    others = {folder for folder in folders if _is_foreign_folder(root / folder)}
    own = (name for name in found if others.isdisjoint(Path(name).parents))
    return sorted({name for name in own if "/.ezpz-" not in f"/{name}"})


def _is_foreign_folder(folder: Path) -> bool:
    is_marked = any(os.path.lexists(folder / mark) for mark in FOREIGN_FOLDER_MARKERS)
    return bool(is_marked or _ENVIRONMENTS.fullmatch(folder.name) or is_results_folder(folder))


def _code_without_git(root: Path, named: Sequence[str], is_project: bool) -> list[str]:
    folders = {Path(name).parent for name in named if name.endswith(".py")}
    files = [file for folder in folders for file in (root / folder).glob("*.py")]
    if is_project:
        files += [*root.glob("ezpz.*"), *importable_files(root).values()]
    names = (os.path.relpath(file, root) for file in files if is_code_or_config(file.name))
    return [*named, *(name for name in names if not name.startswith("../"))]


def package_source_files(folder: Path) -> list[Path]:
    """Return the relative paths of a package folder's files, without .git and build output."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if not _BUILD_OUTPUT.fullmatch(str(name)))


def importable_files(root: Path) -> dict[Path, Path]:
    """Return the files of a project's modules and packages, by their paths on PYTHONPATH."""
    files = {}
    for top in import_roots(root):
        for entry in sorted(top.iterdir()):
            if entry.name.startswith((".", "__init__.")) or entry.name.endswith(".egg-info"):
                continue
            if top == root and (entry.name in ("tests", "setup.py") or _is_foreign_folder(entry)):
                continue
            if entry.suffix == ".py" and entry.is_file():
                files[Path(entry.name)] = entry
            elif entry.is_dir() and (top != root or any(entry.glob("*.py"))):
                files |= {entry.name / name: entry / name for name in package_source_files(entry)}
    return files


# The code with its small inputs.


class RunFiles(NamedTuple):
    """The code and small input files that a run may read, as absolute paths without links."""

    code: set[Path]
    tracked: set[Path]  # All that git tracks, whatever its size.
    inputs: list[Path]
    too_large: list[Path]  # Files and folders that are over a limit.


def collect_run_files(
    checkout: Checkout,
    cwd: Path,
    command: Sequence[str],
    named: Sequence[Path],
    import_folders: Sequence[Path],
    store: Path,
) -> RunFiles:
    """Return a run's source files, and its small input files up to a size limit, nearest first.

    `named` are the files and folders that the command names, and `import_folders` those with the
    user's other code. `store` is ezpz's folder of images and run records, which may lie among them.
    """
    root = Path(checkout["root"]).resolve()
    tracked = {root / name for name in list_git_files(checkout, "ls-files", "-z") or ()}
    code = {root / name for name in untracked_code_files(checkout, cwd, command) or ()}
    code |= {path for path in tracked if is_code_or_config(path.name)}
    files = [path.parent.resolve() / path.name for path in named if path.is_file()]
    scripts = [file.resolve() for file in files if file.name.endswith(PROGRAM_SUFFIXES)]
    folders = [path.resolve() for path in named if path.is_dir() and not is_results_folder(path)]

    groups = [[file] for file in files]
    too_large: list[Path] = []
    tops = [*folders, cwd.resolve(), root]
    code_tops = [*(script.parent for script in scripts), *import_folders]
    for folder, found in _walk(tops, code_tops, store, too_large):
        code.update(file for file in found if is_code_or_config(file.name))
        others = [file for file in found if not is_code_or_config(file.name)]
        is_top = folder in (root, cwd.resolve())
        # A folder goes whole or not at all: half a checkpoint would not match the live other half.
        groups += [[file] for file in others if is_top or file in tracked]
        groups.append([file for file in others if not is_top and file not in tracked])
    groups += [[file] for file in sorted(tracked)]

    small = {path for path in code if 0 <= _size(path) <= LARGEST_INPUT}
    inputs = _within_limits(groups, small, too_large)
    # The files beside or above a folder that is too large, such as the name of the latest step,
    # would not match it either.
    incomplete = {up for path in too_large for up in (path, *path.parents)}
    incomplete -= {*tops, *root.parents}
    asked_for = {*files, *tracked}

    def is_kept(file: Path) -> bool:
        is_program = file.name.endswith(PROGRAM_SUFFIXES)
        return file.parent not in incomplete or file in asked_for or is_program

    # A checkpoint is expected to be large, so it is not reported.
    reported = [path for path in too_large if not os.path.lexists(path / _CHECKPOINT_MARKER)]
    code, inputs = set(filter(is_kept, small)), list(filter(is_kept, inputs))
    return RunFiles(code, tracked, inputs, list(dict.fromkeys(reported)))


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
        is_over_limit = room <= 0 or len(entries) > _MOST_IN_FOLDER
        room -= 0 if is_over_limit else len(entries)
        if is_over_limit or (not is_top and _CHECKPOINT_MARKER in names):
            too_large += [] if only_source else [folder]
            continue
        if not is_top and names & FOREIGN_FOLDER_MARKERS:
            continue
        kept = [entry for entry in entries if not is_not_a_run_input(folder / entry.name)]
        kept.sort(key=os.fspath)
        files = [folder / entry.name for entry in kept if _test_entry(entry.is_file)]
        yield folder, [file for file in files if not only_source or _is_code(file)]
        # A folder named like results may be a package with no __init__.py, or Hydra's settings.
        results = filter(is_results_folder, (folder / name for name in sorted(names)))
        waiting += ((path, True) for path in results)
        if is_top or not only_source or any(map(is_code_or_config, names)):
            folders = (Path(entry).resolve() for entry in kept if _test_entry(entry.is_dir))
            waiting += ((path, only_source) for path in folders)


def _is_code(file: Path) -> bool:
    """Whether a file is source, or JSON that is small enough to be settings and not data."""
    return is_code_or_config(file.name) or (file.suffix == ".json" and _size(file) <= _LARGEST_JSON)


def _test_entry(test: Callable[[], bool]) -> bool:
    """Call an entry's is_file or is_dir, which raise for a link into a closed folder or a loop."""
    try:
        return test()
    except OSError:
        return False


def _size(path: Path) -> int:
    """Return a file's size, or -1 for what is no file."""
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


def matches_path_pattern(name: str, pattern: str) -> bool:
    """Whether a path, or one of the folders above it, matches a pattern that may hold `*`."""
    pattern = os.path.normpath(pattern)
    paths = (name, *map(str, Path(name).parents[:-1]))
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)
