"""Which of a project's files are its code."""

import re
from pathlib import Path

from ezpz.images.checkout import import_roots

_NOT_CODE = {"outputs", "logs", "wandb", "mlruns", "venv", "tests", "setup.py"}
_BUILD_OUTPUT = re.compile(r"(.*/)?(\.git|build|dist|__pycache__|[^/]*\.egg-info)(/.*)?")


def source_files(folder: Path) -> list[Path]:
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if not _BUILD_OUTPUT.fullmatch(str(name)))


def importable_files(root: Path) -> dict[Path, Path]:
    """Return what `import` finds in a live checkout, by its path in the image."""
    files = {}
    for top, entry in ((t, e) for t in import_roots(root) for e in sorted(t.iterdir())):
        is_hidden = entry.name.startswith((".", "__init__.")) or entry.name.endswith(".egg-info")
        if is_hidden or (top == root and entry.name in _NOT_CODE):
            continue
        if entry.suffix == ".py" and entry.is_file():
            files[Path(entry.name)] = entry
        elif entry.is_dir() and (top != root or any(entry.glob("*.py"))):
            files |= {entry.name / name: entry / name for name in source_files(entry)}
    return files
