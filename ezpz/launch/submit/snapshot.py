"""A copy of the code as it was submitted, which every job of a run uses.

The job stays in the user's directory, so its results go where they always do.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.errors import EzpzError
from ezpz.images.checkout import import_roots
from ezpz.launch.planning.request import Request
from ezpz.provenance.code import SOURCE

_NOT_CODE = re.compile(r"\..*|outputs|multirun|logs|lightning_logs|wandb|mlruns|__pycache__")
_MOST_ENTRIES, _MOST_IN_FOLDER, _LARGEST_FILE = 200_000, 5000, 4 << 20
_MOST_BINDS = 200


def take(root: Path, target: Path, command: Sequence[str]) -> None:
    """Copy the source files. Beside them are links to the rest, for code that looks around."""
    named = {path for word in command for path in _paths_in(word) if path.suffix == ".json"}
    files = {*_source_files(root), *(path for path in named if path.is_relative_to(root))}
    target.mkdir()
    (target / ".gitignore").write_text("*\n")
    for file in files:
        (copy := target / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, copy)
    folders = {up for file in files for up in file.parents if up.is_relative_to(root)}
    for entry in (entry for folder in folders for entry in folder.iterdir()):
        is_ours = entry.name == "__pycache__" or entry.name.startswith(".ezpz-")
        if not is_ours and not os.path.lexists(link := target / entry.relative_to(root)):
            link.symlink_to(entry)


def _source_files(root: Path) -> Iterator[Path]:
    seen = 0
    for folder, folders, names in os.walk(root):
        seen += len(folders) + len(names)
        if seen > _MOST_ENTRIES:
            raise EzpzError(
                f"{root} has over {_MOST_ENTRIES:,} files, too many to find the code among; "
                "submit from the project's own folder, and reach its data through a link"
            )
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        is_data = len(folders) + len(names) > _MOST_IN_FOLDER
        if folder != str(root) and (is_environment or is_data):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _NOT_CODE.fullmatch(name)]
        files = (Path(folder, name) for name in names if SOURCE.fullmatch(name) and name[0] != ".")
        yield from (f for f in files if f.is_file() and f.stat().st_size <= _LARGEST_FILE)


def _paths_in(word: str) -> list[Path]:
    texts = (text for text in (word, word.partition("=")[2]) if text and os.path.isfile(text))  # noqa: PTH113 (any text)
    return [Path(os.path.normpath(Path.cwd() / text)) for text in texts]


def _copies(snapshot: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(snapshot):
        folders[:] = [name for name in folders if not _NOT_CODE.fullmatch(name)]
        files = (Path(folder, name) for name in names if name != ".gitignore")
        yield from (file.relative_to(snapshot) for file in files if not file.is_symlink())


def as_submitted(request: Request, root: Path, snapshot: Path) -> tuple[Request, str | None]:
    """Return the launch with the snapshot's code, and a warning if some may come from elsewhere."""
    if not snapshot.is_dir():
        raise EzpzError(f"the run's copy of its code, {snapshot}, is gone; submit the run again")
    copies = set(_copies(snapshot))

    def moved(word: str) -> str:
        for path in _paths_in(word):
            if path.is_relative_to(root) and path.relative_to(root) in copies:
                option = "" if os.path.isfile(word) else word.partition("=")[0] + "="  # noqa: PTH113
                return option + str(snapshot / path.relative_to(root))
        gone = Path(os.path.normpath(Path.cwd() / word))
        is_copied = gone.is_relative_to(root) and gone.relative_to(root) in copies
        return str(snapshot / gone.relative_to(root)) if is_copied else word

    command = [moved(word) for word in request.command]
    exports = {**request.exports, **_import_path(request, root, snapshot)}
    changed = sorted(
        name
        for name in copies
        if (root / name).is_file() and not filecmp.cmp(root / name, snapshot / name)
    )
    # A file that the program opens by its own name is still the live one, unless it is covered.
    coverable = [n for n in changed if not {",", ":"} & {*str(snapshot / n)}][:_MOST_BINDS]
    covered = coverable if request.image else []
    binds = [*request.binds, *(f"{snapshot / name}:{root / name}:ro" for name in covered)]
    warning = None
    if exposed := [str(name) for name in changed if name not in covered]:
        warning = (
            f"{', '.join(exposed[:5])} changed since the run was submitted. Imports and the "
            "command's arguments get the earlier files, but code that opens them by name does not"
        )
    return request._replace(command=command, exports=exports, binds=binds), warning


def _import_path(request: Request, root: Path, snapshot: Path) -> dict[str, str]:
    inherited = "" if request.image else os.environ.get("PYTHONPATH", "")
    entries = [Path.cwd() / e for e in request.exports.get("PYTHONPATH", inherited).split(":") if e]
    variables = {}
    if {"-m", "-c"} & {*request.command[1:4]} and "python" in Path(request.command[0]).name:
        entries.insert(0, Path.cwd())
        variables["PYTHONSAFEPATH"] = "1"  # Or Python puts the live directory first.
    if any((root / name).exists() for name in ("ezpz.toml", "pyproject.toml", "setup.py")):
        entries += import_roots(root)
    paths = [snapshot / e.relative_to(root) if e.is_relative_to(root) else e for e in entries]
    paths = [new if new.exists() else old for new, old in zip(paths, entries, strict=True)]
    return variables | ({"PYTHONPATH": ":".join(map(str, dict.fromkeys(paths)))} if paths else {})
