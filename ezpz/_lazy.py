"""Imports a package's public names at first use, from the list in its `__init__.pyi`.

Editors and type checkers read the same list.
"""

import functools
import importlib
import sys
from collections.abc import Callable


@functools.cache
def _origins(package: str) -> dict[str, str]:
    import ast
    from pathlib import Path

    origins = {}
    for statement in ast.parse(Path(f"{sys.modules[package].__file__}i").read_bytes()).body:
        if isinstance(statement, ast.ImportFrom) and (source := statement.module):
            names = [alias.name for alias in statement.names]
            if names == ["*"]:
                names = importlib.import_module(source).__all__
            origins.update(dict.fromkeys(names, source))
    return origins


def lazy_import_hooks(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`, which import its public names on use."""

    def get(name: str) -> object:
        if name == "__all__":
            return sorted(name for name, source in _origins(package).items() if source != package)
        source = None if name.startswith("_") else _origins(package).get(name)
        if source is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if source == package:
            return importlib.import_module(f"{package}.{name}")
        value = getattr(importlib.import_module(source), name)
        setattr(sys.modules[package], name, value)
        return value

    return get, lambda: sorted(_origins(package))
