"""Where a project is, and which folders its modules are imported from."""

import re
import sys
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, read_text, read_toml

FILE = "ezpz.toml"


def find_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / FILE).is_file()), None)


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
