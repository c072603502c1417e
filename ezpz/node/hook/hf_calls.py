"""Notes the models and data sets that a rank asks Hugging Face's libraries for.

This is copied into the ranks' Pythons, so it imports nothing of ezpz, and at first little else.
`node.hf_cache` reads the notes.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False  # `typing` takes longer to import than Python takes to start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NOTES_FILE = "hub-calls"
"""A file beside this one. Its lines are `KIND--OWNER--NAME REVISION ASKED_FOR`."""

_FUNCTIONS = {
    "huggingface_hub.file_download": "hf_hub_download",
    "huggingface_hub._snapshot_download": "snapshot_download",
    "datasets.load": "load_dataset_builder",
}
_noted: set[str] = set()


def record_hf_downloads(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Wrap Hugging Face's download functions on import, to record the models and data sets used."""
    for module in _FUNCTIONS:
        after_import(module, _wrap_download)


def _wrap_download(module: Any) -> None:
    import contextlib
    import functools

    name = _FUNCTIONS.get(module.__name__, "")
    if not hasattr(module, name):
        return
    function = getattr(module, name)

    @functools.wraps(function)
    def call_and_note(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with contextlib.suppress(Exception):  # Another release's result must not end a training.
            line = f"{_revision_in(result)} {kwargs.get('revision') or 'main'}\n"
            if line not in _noted:
                _noted.add(line)
                with open(f"{os.path.dirname(__file__)}/{NOTES_FILE}", "ab") as notes:  # noqa: PTH120, PTH123
                    notes.write(line.encode())
        return result

    setattr(module, name, call_and_note)


def _revision_in(result: Any) -> str:
    """Return the repository and revision of a path in the cache, or of a data set's builder."""
    if isinstance(result, str):
        parts = result.split("/")
        at = next(n for n, part in enumerate(parts) if part == "snapshots" and "--" in parts[n - 1])
        return f"{parts[at - 1]} {parts[at + 1]}"
    return f"datasets--{result.repo_id.replace('/', '--')} {result.cache_dir.rpartition('/')[2]}"
