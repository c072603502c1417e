"""Notes the models and data sets that a rank asks Hugging Face's libraries for.

`hook` copies this file to where any Python 3.9 may import it, so it imports nothing of ezpz.
`node/hub_use.py` reads the notes.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

NOTES = "hub-calls"
"""A file beside this one. Its lines are `KIND--OWNER--NAME REVISION ASKED_FOR`."""

_FUNCTIONS = {
    "huggingface_hub.file_download": "hf_hub_download",
    "huggingface_hub._snapshot_download": "snapshot_download",
    "datasets.load": "load_dataset_builder",
}
_noted: set[str] = set()


class HubFinder:
    """On `sys.meta_path`. It has the others find those modules, and wraps their functions."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _FUNCTIONS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_wrap(module: Any) -> None:
                load(module)
                if module.__name__ == name and hasattr(module, _FUNCTIONS[name]):
                    setattr(module, _FUNCTIONS[name], _noting(getattr(module, _FUNCTIONS[name])))

            spec.loader.exec_module = load_and_wrap  # type: ignore[method-assign]
        return spec


def _noting(function: Any) -> Any:
    import contextlib
    import functools

    @functools.wraps(function)
    def call_and_note(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with contextlib.suppress(Exception):  # Another release's result must not end a training.
            _note(f"{_revision_in(result)} {kwargs.get('revision') or 'main'}\n")
        return result

    return call_and_note


def _revision_in(result: Any) -> str:
    """`result` is a path in the cache, or a data set's builder. Raise if it is of no repository."""
    if isinstance(result, str):
        parts = result.split("/")
        at = next(n for n, part in enumerate(parts) if part == "snapshots" and "--" in parts[n - 1])
        return f"{parts[at - 1]} {parts[at + 1]}"
    return f"datasets--{result.repo_id.replace('/', '--')} {result.cache_dir.rpartition('/')[2]}"


def _note(line: str) -> None:
    if line not in _noted:
        _noted.add(line)
        with open(f"{os.path.dirname(__file__)}/{NOTES}", "a", encoding="utf-8") as notes:  # noqa: PTH120, PTH123
            notes.write(line)
