"""Lets the hook's other files act when a rank's program imports a library, such as torch."""

from __future__ import annotations

import gc
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_callbacks: dict[str, list[Callable[[Any], object]]] = {}
_uncollected: set[str] = set()
_FROZEN_AT_START = gc.get_freeze_count()


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Have `callback(module)` called as soon as the module of this name has been imported."""
    if not _callbacks:
        sys.meta_path.insert(0, _Finder())
    _callbacks.setdefault(name, []).append(callback)


def import_without_collections(name: str) -> None:
    """Keep Python's garbage collector off while the module of this name is imported.

    A large import makes objects that all stay, and the collector would go through them many times.
    """
    _uncollected.add(name)
    after_import(name, id)


def _load_without_collections(load: Callable[[Any], None], module: Any) -> None:
    gc.collect(1)  # So that the program's own recent garbage does not count as old below.
    gc.disable()
    try:
        load(module)
    finally:
        if gc.get_freeze_count() <= _FROZEN_AT_START:  # What the program has frozen stays so.
            # This moves the new objects to the oldest generation, with no pass over them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


class _Finder:
    """Has the later finders on `sys.meta_path` find a watched module, and wraps its loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_call(module: Any) -> None:
                if module.__name__ in _uncollected and gc.isenabled():
                    _load_without_collections(load, module)
                else:
                    load(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    for callback in _callbacks[name]:
                        callback(module)

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec
